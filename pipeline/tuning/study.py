"""The Optuna study, which is the only record of a search's trials."""

import warnings
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial
from optuna.trial import TrialState as OptunaState

from pipeline.planning.initial_trials import list_initial_params
from pipeline.schemas.config import Config
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord, TrialState
from pipeline.tuning.sampler import MutationSampler
from pipeline.tuning.study_storage import StudyStorage
from pipeline.tuning.windowed_tpe import WindowedTpeSampler
from search_spaces import Space

# Before TPE has this many trials, sampling near the best one finds good configurations sooner.
_STARTUP_TRIALS = 12
# One start-up trial in this many is uniform, so that a search can leave a poor reference.
_UNIFORM_TRIAL_INTERVAL = 3
# All other states become PRUNED. TPE ignores FAIL, but ranks a pruned trial without values last.
# So it avoids configurations that fail, and learns nothing from a timeout.
_OPTUNA_STATES = {TrialState.COMPLETE: OptunaState.COMPLETE, TrialState.TIMED_OUT: OptunaState.FAIL}


class _TrialIds(NamedTuple):
    """Optuna's ids of a trial's latest attempt."""

    in_database: int
    in_memory: int


class Study:
    """Samples and stores trials. A requeued trial spans several Optuna trials.

    TPE works on an in-memory copy. On the database it would need several queries per parameter,
    and a crash could leave a trial partly sampled.
    """

    def __init__(self, storage: StudyStorage, space: Space) -> None:
        self._space = space
        self.grid_points = space.enumerate_grid_points() if space.is_grid else []
        self._initial_params = self.grid_points or list_initial_params(space)
        self.trials: dict[int, TrialRecord] = {}
        self._translate_errors = storage.translate_errors
        self._database, self._stored_study = storage.open()
        self._memory = optuna.storages.InMemoryStorage()
        self._memory_study = optuna.create_study(storage=self._memory, direction="maximize")
        self._memory_id = self._memory.get_study_id_from_name(self._memory_study.study_name)
        self._trial_ids: dict[int, _TrialIds] = {}
        with self._translate_errors():
            self._database_id = self._database.get_study_id_from_name(storage.study_name)
            self._user_attrs = self._stored_study.user_attrs
            for frozen in self._stored_study.get_trials():
                self._restore_trial(frozen)

    def _restore_trial(self, frozen: FrozenTrial) -> None:
        trial = TrialRecord.from_json(frozen.user_attrs.pop("record"))
        self.trials[trial.number] = trial
        self._trial_ids[trial.number] = _TrialIds(
            self._database.get_trial_id_from_study_id_trial_number(
                self._database_id, frozen.number
            ),
            self._memory.create_new_trial(self._memory_id, frozen),
        )
        # The process crashed between the two writes of `finish_trial`.
        if trial.state != TrialState.RUNNING and not frozen.state.is_finished():
            self._set_optuna_state(trial)

    def get_user_attr(self, name: str) -> Any:
        """Return a study attribute, or None."""
        return self._user_attrs.get(name)

    def set_user_attr(self, name: str, value: Any) -> None:
        """Store a JSON-serializable study attribute."""
        with self._translate_errors():
            self._stored_study.set_user_attr(name, value)
        self._user_attrs[name] = value

    def get_trials(self, *states: TrialState) -> list[TrialRecord]:
        """Return the trials that are in one of `states`, by number."""
        return [trial for trial in self.trials.values() if trial.state in states]

    def is_required(self, number: int) -> bool:
        """Return whether a trial is the reference or a grid point: never pruned, and retried."""
        return number == REFERENCE_TRIAL or bool(self.grid_points)

    def get_resumable_trials(self) -> list[TrialRecord]:
        """Return the trials that may continue from their checkpoints."""
        return [
            trial
            for trial in self.get_trials(
                TrialState.RUNNING, TrialState.TIMED_OUT, TrialState.FAILED
            )
            if trial.state != TrialState.FAILED or self.is_required(trial.number)
        ]

    def create_trial(self) -> TrialRecord:
        """Sample and store the next trial."""
        number = len(self.trials)
        if number < len(self._initial_params):
            self._memory_study.enqueue_trial(self._initial_params[number])
        self._memory_study.sampler = self._create_sampler(number)
        optuna_trial = self._memory_study.ask()
        values = self._space.sample(optuna_trial)
        assert number != REFERENCE_TRIAL or values == self._space.reference
        trial = TrialRecord(number, Config.from_values(values))
        memory_id = self._memory.get_trial_id_from_study_id_trial_number(
            self._memory_id, optuna_trial.number
        )
        self._insert_trial(trial, memory_id)
        self.trials[number] = trial
        return trial

    def _create_sampler(self, number: int) -> optuna.samplers.BaseSampler:
        # One seed per trial: with one per study, a resumed search would repeat its samples.
        seed = (self._space.reference["seed"] * 1_000_003 + number) % 2**32
        if number >= _STARTUP_TRIALS:
            with warnings.catch_warnings(
                action="ignore", category=optuna.exceptions.ExperimentalWarning
            ):
                return WindowedTpeSampler(
                    n_startup_trials=5, seed=seed, multivariate=True, group=True
                )
        if self.is_required(number) or number % _UNIFORM_TRIAL_INTERVAL == 1:
            return optuna.samplers.RandomSampler(seed)
        complete_trials = self.get_trials(TrialState.COMPLETE) or [self.trials[REFERENCE_TRIAL]]
        parent = max(complete_trials, key=lambda trial: trial.score or 0)
        memory_id = self._trial_ids[parent.number].in_memory
        return MutationSampler(self._memory.get_trial(memory_id), seed)

    def requeue_trial(self, trial: TrialRecord) -> None:
        """Make a finished trial RUNNING again, as a new Optuna trial with the same params."""
        trial.state, trial.reason = TrialState.RUNNING, ""
        template = self._copy_as_running(self._trial_ids[trial.number].in_memory)
        self._insert_trial(trial, self._memory.create_new_trial(self._memory_id, template))

    def _insert_trial(self, trial: TrialRecord, memory_id: int) -> None:
        template = self._copy_as_running(memory_id)
        template.user_attrs["record"] = trial.to_json()
        with self._translate_errors():
            database_id = self._database.create_new_trial(self._database_id, template)
        self._trial_ids[trial.number] = _TrialIds(database_id, memory_id)

    def _copy_as_running(self, memory_id: int) -> FrozenTrial:
        original = self._memory.get_trial(memory_id)
        return optuna.trial.create_trial(
            state=OptunaState.RUNNING, params=original.params, distributions=original.distributions
        )

    def save_trial(self, trial: TrialRecord) -> None:
        """Store the current record of a running trial."""
        database_id = self._trial_ids[trial.number].in_database
        with self._translate_errors():
            self._database.set_trial_user_attr(database_id, "record", trial.to_json())

    def finish_trial(self, trial: TrialRecord, state: TrialState, reason: str) -> None:
        """Store a trial's final state, and report it to TPE."""
        trial.state, trial.reason = state, reason
        self.save_trial(trial)
        with self._translate_errors():
            self._set_optuna_state(trial)

    def _set_optuna_state(self, trial: TrialRecord) -> None:
        state = _OPTUNA_STATES.get(trial.state, OptunaState.PRUNED)
        values = None if trial.score is None or state == OptunaState.FAIL else [trial.score]
        ids = self._trial_ids[trial.number]
        for storage, trial_id in ((self._database, ids.in_database), (self._memory, ids.in_memory)):
            if trial.state == TrialState.STOPPED:
                # TPE ranks pruned trials by their last step, and then by their value there.
                last = trial.validations[-1]
                storage.set_trial_intermediate_value(trial_id, last.resource_step, last.score)
            storage.set_trial_state_values(trial_id, state, values)
