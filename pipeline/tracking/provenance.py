"""The run tags that identify the code which produced a run."""

import shutil
import subprocess
from functools import cache
from importlib.metadata import version

from pipeline.core.source_files import PROJECT_ROOT, list_project_files
from pipeline.tracking.run_state import compute_content_digest


@cache
def get_provenance_tags() -> dict[str, str]:
    """Return a digest of the source files, torch's version and, in a checkout, the Git commit.

    Unlike the commit, the digest distinguishes uncommitted changes.
    """
    source_digest = compute_content_digest(list_project_files().values())
    tags = {"code.version": source_digest[:16], "code.torch": version("torch")}
    if (PROJECT_ROOT / ".git").exists() and shutil.which("git"):
        process = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=PROJECT_ROOT, capture_output=True, text=True
        )
        if process.returncode == 0:
            tags["mlflow.source.git.commit"] = process.stdout.strip()
    return tags
