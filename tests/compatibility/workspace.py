"""A working directory with a release's files. Shared by the tests and by generate_fixtures.py."""

import json
import os
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

ARCHIVE_DIRECTORY = Path(__file__).parent / "releases"
USER_CODE_DIRECTORY = Path(__file__).parent / "user_code"
PROJECT_ROOT = Path(__file__).parents[2]
PATH_PLACEHOLDER = "/@WORKSPACE@"
TEXT_SUFFIXES = ("", ".html", ".json", ".yaml")
TIMEOUT_SECONDS = 600


class Workspace:
    """Runs Python in `directory`, with the project's packages imported from `checkout`."""

    def __init__(self, directory: Path, checkout: Path = PROJECT_ROOT) -> None:
        self.directory = directory
        self.tracking_uri = f"sqlite:///{directory}/mlflow.db"
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (checkout, USER_CODE_DIRECTORY))),
            "FEWSHOT_CACHE": str(directory.parent / "cache"),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }
        for name in ("MLFLOW_TRACKING_URI", "FEWSHOT_STUDY_URL"):
            self.environment.pop(name, None)

    def run_python(self, *arguments: str) -> str:
        """Run the interpreter with `arguments`, require exit status 0, and return its stdout."""
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.directory,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert process.returncode == 0, f"exit status {process.returncode}:\n{process.stderr}"
        return process.stdout

    def run_script(self, file_name: str, *arguments: str):
        """Run `file_name` from user_code/, and return its stdout parsed as JSON."""
        return json.loads(self.run_python(str(USER_CODE_DIRECTORY / file_name), *arguments))

    def read_json(self, relative_path: str):
        return json.loads((self.directory / relative_path).read_bytes())


def extract_archive(archive_path: Path, directory: Path) -> Workspace:
    """Extract `archive_path` into `directory`, and point its stored paths at `directory`."""
    with tarfile.open(archive_path) as archive:
        archive.extractall(directory, filter="data")
    replace_text(directory, PATH_PLACEHOLDER, str(directory))
    return Workspace(directory)


def replace_text(directory: Path, old: str, new: str) -> None:
    """Replace `old` with `new` in the text files and SQLite databases under `directory`."""
    for path in directory.rglob("*"):
        if path.suffix == ".db":
            replace_in_database(path, old, new)
        elif path.suffix in TEXT_SUFFIXES and path.is_file():
            content = path.read_bytes()
            if old.encode() in content:
                path.write_bytes(content.replace(old.encode(), new.encode()))


def replace_in_database(path: Path, old: str, new: str) -> None:
    with closing(sqlite3.connect(path)) as connection:
        columns = connection.execute(
            "SELECT tables.name, columns.name FROM sqlite_master AS tables, "
            "pragma_table_info(tables.name) AS columns WHERE tables.type = 'table'"
        ).fetchall()
        for table, column in columns:
            connection.execute(
                f'UPDATE "{table}" SET "{column}" = replace("{column}", :old, :new) '
                f'WHERE instr("{column}", :old)',
                {"old": old, "new": new},
            )
        connection.commit()
        # Free pages would otherwise keep the old text.
        connection.execute("VACUUM")
