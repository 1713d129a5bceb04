import os
import signal
import subprocess
import sys

import pytest

import pipeline
from tests.support import QUICK_OVERRIDES, ROOT

pytestmark = pytest.mark.integration


def test_importing_the_package_imports_no_large_library():
    code = "import sys, pipeline; print(*{'numpy', 'torch', 'rich'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "\n"


def test_invalid_input_raises_with_the_command_message(tmp_path):
    with pytest.raises(pipeline.UserError, match=r"Did you mean 'model\.prototypes'"):
        pipeline.run_search("lmpnet", out=tmp_path, pins={"model.prototype": 5})


def get_process_state():
    return dict(os.environ), signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)


@pytest.mark.slow
def test_search_registers_a_model_without_changing_the_calling_process(
    blobs, blobs_source, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    initial_state = get_process_state()

    search = pipeline.run_search("lmpnet", blobs.path, out="out", trials=2, pins=QUICK_OVERRIDES)

    assert get_process_state() == initial_state
    assert len(search.result["trials"]) == 2
    assert search.report.is_file()
    assert f"{search.result['best']['test']['accuracy']:.2f}%" in capsys.readouterr().err
    images = blobs_source / "test"
    best = pipeline.load_model(search.model).with_support(images)
    champion = pipeline.load_model("models:/blobs-5way-5shot@champion").with_support(images)
    assert champion.predict(images) == best.predict(images)
    assert champion.metadata.calibration == search.result["best"]["calibration"]
