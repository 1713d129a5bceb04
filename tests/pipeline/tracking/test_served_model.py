"""The code and the requirements that are packaged with an MLflow model."""

import json
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from PIL import Image

from pipeline.core.source_files import list_project_files
from pipeline.tracking.served_model import write_mlflow_model
from tests.support import run_module

pytestmark = pytest.mark.integration

# Prints the packages that the model's own code imports while it loads and predicts.
RECORD_IMPORTS_SCRIPT = """
import builtins, json, pathlib
import mlflow.pyfunc, pandas

code_directory, packages = str(pathlib.Path("package/code").resolve()), set()
original_import = builtins.__import__

def record_import(name, globals=None, locals=None, fromlist=(), level=0):
    if str((globals or {}).get("__file__")).startswith(code_directory):
        packages.add(name.partition(".")[0])
    return original_import(name, globals, locals, fromlist, level)

builtins.__import__ = record_import
images = [path.read_bytes() for path in sorted(pathlib.Path().glob("image.*"))]
rows = pandas.DataFrame({"image": images * 2, "label": ["a", "b", None, None]})
assert len(mlflow.pyfunc.load_model("package").predict(rows)) == 2
print(json.dumps(sorted(packages)))
"""


def test_package_has_all_source_files_and_requires_what_they_import(search, tmp_path, recwarn):
    write_mlflow_model(search.run.directory.best_model_directory, package := tmp_path / "package")
    assert not [warning for warning in recwarn if "input example" in str(warning.message)]
    code_directory = package / "code"
    files = [path.relative_to(code_directory) for path in code_directory.rglob("*.*")]
    assert set(files) == set(map(Path, list_project_files()))

    for suffix, color in (("jpg", "red"), ("png", "blue")):
        Image.new("RGB", (16, 16), color).save(tmp_path / f"image.{suffix}")
    (tmp_path / "record_imports.py").write_text(RECORD_IMPORTS_SCRIPT)
    output = run_module("record_imports", cwd=tmp_path, env={"PYTHONPATH": None}).stdout
    libraries = set(json.loads(output)) - sys.stdlib_module_names - {f.parts[0] for f in files}
    assert {"torch", "PIL"} <= libraries
    lines = (package / "requirements.txt").read_text().splitlines()
    required = {line.partition("==")[0] for line in lines}
    distributions = packages_distributions()
    assert not {
        library
        for library in libraries
        if required.isdisjoint(name.lower().replace("_", "-") for name in distributions[library])
    }
