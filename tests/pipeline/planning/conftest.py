import time

import pytest

from pipeline.schemas.request import RunRequest
from tests.support import QUICK_OVERRIDES, format_overrides


@pytest.fixture
def run_request(blobs, tmp_path, monkeypatch):
    """The parsed command line of a short search."""
    monkeypatch.chdir(tmp_path)
    return RunRequest(
        command="search",
        start_time=time.time(),
        space="lmpnet",
        data=str(blobs.path),
        output_directory=tmp_path / "run directory",
        overrides=format_overrides(QUICK_OVERRIDES),
        trials=4,
    )
