"""Selecting an MLflow store, and logging a finished search to it."""

from contextlib import chdir, contextmanager

import pytest

from pipeline.tracking.tracker import Tracker


@contextmanager
def use_store(directory):
    """Make `directory` the working directory, and its mlflow.db the store."""
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


def log_search(search):
    """Log a `FinishedSearch` to the current store, and return the URL of its view."""
    with Tracker(search.run) as tracker:
        for trial in search.trials:
            tracker.log_trial(trial)
        tracker.finish_search(search.result)
    return tracker.get_url()
