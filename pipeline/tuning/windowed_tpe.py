"""TPE whose cost for each sample stops growing with the number of trials."""

import heapq
from collections.abc import Container
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

WINDOW_SIZE = 250
"""With this many trials, TPE models its maximum of `_BEST_COUNT` as the good ones."""
_BEST_COUNT = 25


class WindowedTpeSampler(optuna.samplers.TPESampler):
    """Models the best trials and the latest `WINDOW_SIZE`. Until there are more, it equals TPE.

    TPE already weights the other trials less as they age. Create one sampler for each trial.
    """

    _window: Any = None

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return super().infer_relative_search_space(self._get_window(study), trial)

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return super().sample_relative(self._get_window(study), trial, search_space)

    def _get_window(self, study: optuna.Study) -> Any:
        self._window = self._window or _StudyWindow(study)
        return self._window


class _StudyWindow:
    """A view of a study that maximizes its value, with a bounded number of finished trials."""

    def __init__(self, study: optuna.Study) -> None:
        self._study = study
        trials = study.get_trials(deepcopy=False)
        complete = (trial for trial in trials if trial.state == TrialState.COMPLETE)
        scored = [t for t in trials if t.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        best = heapq.nlargest(_BEST_COUNT, complete, key=lambda trial: trial.value or 0)
        numbers = {trial.number for trial in (*best, *scored[-WINDOW_SIZE:])}
        self._trials = [t for t in trials if t.number in numbers or t.state == TrialState.RUNNING]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._study, name)

    def _get_trials(self, *, states: Container[TrialState], **options: bool) -> list[FrozenTrial]:
        """Replace the private method through which Optuna's samplers read a study."""
        return [trial for trial in self._trials if trial.state in states]
