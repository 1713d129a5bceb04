"""The division of the time budget between pre-training, trials and the final evaluation."""

import math
from dataclasses import dataclass, replace

from pipeline.planning.timings import ModelTimings, SpaceTimings
from pipeline.schemas.config import Config
from pipeline.schemas.options import STANDARD_TEST_EPISODES
from pipeline.schemas.plan import TimeEstimate
from pipeline.schemas.validation_record import MAX_RESOURCE, VALIDATION_STEPS
from search_spaces import ConfigValues

FINALIST_COUNT = 3
"""How many of the best trials are validated again. The reference joins them."""

TRIAL_TIME_MARGIN = 1.1
"""A trial that times out cannot win, so each is allowed this multiple of its estimate."""

_SCORING_FRACTION = 0.12
# A short search spends up to this fraction to approach the standard test length.
_MAX_SCORING_FRACTION = 0.25
_TEST_LENGTHS = (40, 60, 100, 200, 400, STANDARD_TEST_EPISODES, 1000, 2000, 4000, 10_000)
_CALIBRATION_IMAGES, _CALIBRATION_SECONDS = 600, 3
_MIN_TRIAL_FRACTION = 0.5
# The final training leaves the trials at least this, since their processes take seconds to start.
_MIN_TRIALS_SECONDS = 25
_VALIDATION_FRACTION = 0.03
# If a final training follows, a trial spends at most this fraction of its time on validations.
_MAX_VALIDATION_FRACTION = 0.25
_MAX_EPOCHS = 100
# With an explicit train.episodes, pre-training sees at most this multiple of its images.
_MAX_PRETRAINING_IMAGE_RATIO = 4
_MAX_EPISODES = 100_000
# More would only overfit a closed set's few images.
_MAX_CLOSED_SET_EPISODES = 1000
# Until each trial gets this many episodes, expensive choices are dropped, and then trials.
_TARGET_EPISODES = 2000
_EXPENSIVE_BACKBONE_RATIO, _EXPENSIVE_HEAD_RATIO = 2, 4
# A closed set's winner and reference are retrained on the test folds, and the winner on all images.
_CLOSED_SET_RETRAININGS = 2.5
_GRID_POINT_RETRAININGS = 1.5


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The time, the hardware and the constraints that a budget must satisfy."""

    seconds: float
    """The time for pre-training, the trials and the final evaluation together."""
    trial_count: int
    min_trial_count: int
    concurrency: int
    parallel_speedup: float
    contention_factor: float
    final_seeds: int
    pretrainings_per_backbone: int
    """The number of sequential pre-trainings. 0 if `pretrain.epochs=auto` means none."""
    pretraining_fraction: float
    """Pre-training's fraction of the time that the final evaluation leaves."""
    split_sizes: dict[str, int]
    allow_dropping_choices: bool
    is_hard_limit: bool
    """If False, stages with long explicit lengths may exceed `seconds`."""
    is_grid: bool = False
    allow_trial_timeout: bool = False
    """Whether an expensive trial may time out, so that all others can be longer."""
    final_training_fraction: float = 0
    """The final training's fraction of the time that pre-training and scoring leave."""


@dataclass(frozen=True)
class BudgetAllocation:
    values: ConfigValues
    """The lengths of the stages, including those that were `auto`."""
    estimate: TimeEstimate
    trial_count: int
    dropped_choices: dict[tuple[str, str], float]
    """The relative cost of each (key, value) that does not fit the budget."""


def allocate_budget(config: Config, timings: SpaceTimings, workload: Workload) -> BudgetAllocation:
    """Choose the lengths that `config` leaves as `auto`, so that `workload` fits its time."""
    expensive = (
        _find_expensive_choices(config, timings, workload)
        if workload.allow_dropping_choices
        else {}
    )
    dropped = {}
    while True:
        allocator = _BudgetAllocator(config, timings, workload)
        values, estimate = allocator.values, allocator.estimate
        if config.train.episodes is None:
            fits_budget = values["train.episodes"] >= min(_TARGET_EPISODES, allocator.max_episodes)
        else:
            final_seconds = estimate.get_final_seconds(workload.final_seeds, workload.concurrency)
            min_seconds = estimate.pretraining + final_seconds + 2 * estimate.worst_case_trial
            fits_budget = min_seconds <= workload.seconds
        if expensive and not fits_budget:
            most_expensive = max(expensive, key=expensive.__getitem__)
            dropped[most_expensive] = expensive.pop(most_expensive)
            timings = timings.without_choice(*most_expensive)
        elif not fits_budget and workload.trial_count > workload.min_trial_count:
            trial_count = max(workload.min_trial_count, 2 * workload.trial_count // 3)
            workload = replace(workload, trial_count=trial_count)
        else:
            return BudgetAllocation(values, estimate, workload.trial_count, dropped)


def _find_expensive_choices(
    config: Config, timings: SpaceTimings, workload: Workload
) -> dict[tuple[str, str], float]:
    def get_test_seconds(head: ModelTimings) -> float:
        # About a tenth of a test episode's images are not cached yet.
        uncached_images = 0.1 * config.eval.episode_shape.image_count
        return head.episode_seconds + uncached_images * head.embedding_seconds

    # Even a cheap backbone would take pre-training time from the reference's.
    shares_pretraining_time = workload.pretrainings_per_backbone and config.pretrain.epochs is None
    min_ratio = 0 if shares_pretraining_time else _EXPENSIVE_BACKBONE_RATIO
    expensive = {
        ("model.backbone", name): ratio
        for name, ratio in timings.backbone_ratios.items()
        if ratio >= min_ratio and name != config.model.backbone
    }
    reference = timings.heads[config.model.head]
    for name, head in timings.heads.items():
        step_ratio = head.step_seconds / reference.step_seconds
        ratio = max(step_ratio, get_test_seconds(head) / get_test_seconds(reference))
        if ratio >= _EXPENSIVE_HEAD_RATIO:
            expensive["model.head", name] = ratio
    return expensive


class _BudgetAllocator:
    """Computes `values` and `estimate` for a fixed trial count and set of choices."""

    def __init__(self, config: Config, timings: SpaceTimings, workload: Workload) -> None:
        self._config, self._timings, self._workload = config, timings, workload
        self._reference = timings.reference
        self._typical, self._worst_case = timings.estimate_typical(), timings.estimate_worst_case()
        self.max_episodes = _MAX_CLOSED_SET_EPISODES if config.eval.is_closed_set else _MAX_EPISODES
        max_finalists = workload.trial_count if workload.is_grid else FINALIST_COUNT + 1
        self._finalist_count = min(workload.trial_count, max_finalists)
        self._episode_images = config.eval.episode_shape.image_count
        self.values: ConfigValues = {}
        scoring_seconds = self._allocate_scoring()
        remaining_seconds = workload.seconds - max(1, workload.final_seeds) * scoring_seconds
        pretraining_seconds = self._allocate_pretraining(remaining_seconds)
        remaining_seconds -= pretraining_seconds
        if not workload.is_hard_limit:
            remaining_seconds = max(remaining_seconds, _MIN_TRIAL_FRACTION * workload.seconds)
        final_training_seconds = min(
            workload.final_training_fraction * remaining_seconds,
            max(0, remaining_seconds - _MIN_TRIALS_SECONDS),
        )
        trial_seconds = self._allocate_trials(remaining_seconds - final_training_seconds)
        # Trials have a minimum length, which takes precedence.
        spare_seconds = max(0, remaining_seconds - TRIAL_TIME_MARGIN * max(trial_seconds))
        self.estimate = replace(
            self._make_estimate(pretraining_seconds, trial_seconds, scoring_seconds),
            final_training=min(final_training_seconds, spare_seconds),
            reference_test=self._estimate_reference_test(),
        )

    def _make_estimate(
        self, pretraining_seconds: float, trial_seconds: list[float], scoring_seconds: float
    ) -> TimeEstimate:
        """`trial_seconds` are those of the reference, a typical trial and the worst case."""
        workload, (reference, typical, worst_case) = self._workload, trial_seconds
        if self._config.eval.is_closed_set:
            speedup = workload.contention_factor * workload.parallel_speedup
            # A grid also retrains each other point, on the test folds and on all images.
            other_points = max(0, self._finalist_count - 2) if workload.is_grid else 0
            retraining_count = _CLOSED_SET_RETRAININGS + _GRID_POINT_RETRAININGS * other_points
            scoring_seconds += retraining_count * worst_case / speedup
            if self._config.eval.is_nested:
                fit_count = workload.trial_count * math.comb(self._config.eval.folds + 2, 2)
                scoring_seconds += fit_count * self._typical.episode_seconds / speedup
        return TimeEstimate(
            pretraining=pretraining_seconds,
            reference_trial=reference,
            typical_trial=typical,
            worst_case_trial=worst_case,
            scoring=scoring_seconds,
            finalist_count=self._finalist_count,
            uses_early_stopping=not workload.is_grid,
        )

    def _resolve_length(self, key: str, affordable: float, minimum: int, maximum: int) -> int:
        """Set `key` to its explicit value, or to `affordable` clipped and cut to two digits."""
        clipped = int(min(max(affordable, minimum), maximum))
        rounded = clipped - clipped % 10 ** max(0, len(str(clipped)) - 2)
        explicit = self._config.to_values()[key]
        self.values[key] = max(minimum, rounded) if explicit is None else explicit
        return int(self.values[key])

    def _estimate_evaluation(
        self, model: ModelTimings, image_count: int, episode_count: int
    ) -> float:
        """Return the seconds for `episode_count` episodes sampled from `image_count` images."""
        scoring_seconds = episode_count * model.episode_seconds
        if self._config.eval.is_closed_set or not episode_count:
            return scoring_seconds
        used_images = image_count * -math.expm1(-episode_count * self._episode_images / image_count)
        pass_count = 1 if used_images <= model.cache_capacity else 2
        return pass_count * used_images * model.embedding_seconds + scoring_seconds

    def _estimate_reference_test(self) -> float:
        image_count, episode_count = (
            self._workload.split_sizes["test"],
            self.values["eval.test_episodes"],
        )
        seconds = self._estimate_evaluation(self._reference, image_count, episode_count)
        return seconds / self._workload.parallel_speedup

    def _estimate_scoring(self, test_episodes: int) -> float:
        workload, options = self._workload, replace(self._config.eval, test_episodes=test_episodes)
        val_size, test_size = workload.split_sizes["val"], workload.split_sizes["test"]
        # A final training is shortened if its finalists are slower than this.
        challenger = self._typical if workload.final_training_fraction else self._worst_case
        winner = challenger if workload.trial_count > 1 else self._reference
        finalists = [self._reference, *[challenger] * (self._finalist_count - 1)]
        evaluations = [(model, val_size, options.final_validation_episodes) for model in finalists]
        tested = finalists if workload.is_grid else finalists[:2]
        evaluations += [(model, test_size, test_episodes) for model in tested]
        evaluations.append((winner, test_size, options.other_shot_episodes))
        if workload.final_training_fraction:
            evaluations.append((winner, val_size, options.final_validation_episodes))
            evaluations.append((self._reference, test_size, test_episodes))
        seconds = sum(self._estimate_evaluation(*evaluation) for evaluation in evaluations)
        calibration_seconds = _CALIBRATION_IMAGES * winner.embedding_seconds + _CALIBRATION_SECONDS
        seconds += (len(tested) if workload.is_grid else 1) * calibration_seconds
        return seconds / workload.parallel_speedup

    def _allocate_scoring(self) -> float:
        workload = self._workload

        def fits_budget(episodes: int) -> bool:
            is_long = episodes > STANDARD_TEST_EPISODES
            budget = (_SCORING_FRACTION if is_long else _MAX_SCORING_FRACTION) * workload.seconds
            return self._estimate_scoring(episodes) <= budget / max(1, workload.final_seeds)

        affordable = max(filter(fits_budget, _TEST_LENGTHS), default=0)
        minimum = _TEST_LENGTHS[0] if workload.is_hard_limit else STANDARD_TEST_EPISODES
        length = self._resolve_length("eval.test_episodes", affordable, minimum, _TEST_LENGTHS[-1])
        return self._estimate_scoring(length)

    def _allocate_pretraining(self, available_seconds: float) -> float:
        timings, workload = self._timings, self._workload
        relative_cost = sum(timings.backbone_ratios.values()) * workload.pretrainings_per_backbone
        epoch_seconds = timings.epoch_seconds * relative_cost / workload.parallel_speedup
        budget = workload.pretraining_fraction * max(available_seconds, 0)
        affordable = budget / epoch_seconds if epoch_seconds else 0
        if episodes := self._config.train.episodes:
            max_images = _MAX_PRETRAINING_IMAGE_RATIO * episodes * self._episode_images
            affordable = min(affordable, max_images / workload.split_sizes["train"])
        epochs = self._config.pretrain.epochs
        if epochs is None:
            epochs = (
                min(int(affordable), _MAX_EPOCHS) if affordable >= 10 else int(10 * affordable) / 10
            )
            epochs = epochs if epochs >= 0.2 else 0
        self.values["pretrain.epochs"] = epochs
        return epoch_seconds * epochs

    def _allocate_trials(self, available_seconds: float) -> list[float]:
        """Return the seconds of the reference, a typical trial and the worst case."""
        workload, contention = self._workload, self._workload.contention_factor
        models = [self._reference, self._typical, self._worst_case]
        if workload.trial_count == 1:
            model = self._reference
        elif workload.allow_trial_timeout or workload.trial_count > workload.concurrency:
            model = self._typical
        else:
            model = self._worst_case
        affordable_steps = available_seconds / self._estimate_seconds_per_episode(models)
        step_seconds = contention * model.step_seconds
        step_count = min(affordable_steps, self._config.train.episodes or self.max_episodes)
        trial_seconds = step_count * step_seconds

        # Each validation spends half of its time on embedding, and half on episodes.
        half_seconds = _VALIDATION_FRACTION * trial_seconds / 2 / contention
        val_size = workload.split_sizes["val"]
        episodes = self._resolve_length(
            "eval.episodes", half_seconds / model.episode_seconds, 50, 2000
        )
        pool_size = self._resolve_length(
            "eval.pool", half_seconds / model.embedding_seconds, min(600, val_size), val_size
        )

        max_count = affordable_count = len(VALIDATION_STEPS)
        if workload.final_training_fraction:
            seconds = contention * self._estimate_evaluation(model, pool_size, episodes)
            affordable_count = int(_MAX_VALIDATION_FRACTION * trial_seconds / seconds)
        validation_count = self._resolve_length("eval.validations", affordable_count, 1, max_count)

        def get_validation_seconds(timings: ModelTimings) -> float:
            seconds = self._estimate_evaluation(timings, pool_size, episodes)
            return validation_count * contention * seconds

        affordable = (trial_seconds - get_validation_seconds(model)) / step_seconds
        length = self._resolve_length("train.episodes", affordable, MAX_RESOURCE, self.max_episodes)
        return [length * contention * m.step_seconds + get_validation_seconds(m) for m in models]

    def _estimate_seconds_per_episode(self, models: list[ModelTimings]) -> float:
        """Return how much longer the run takes if every trial trains for one more episode."""
        workload = self._workload
        step_seconds = [workload.contention_factor * model.step_seconds for model in models]
        one_step = trial_step = self._make_estimate(0, step_seconds, 0)
        if workload.allow_trial_timeout:
            trial_step = replace(
                one_step, worst_case_trial=TRIAL_TIME_MARGIN * one_step.typical_trial
            )
        seconds = trial_step.get_trials_seconds(workload.trial_count, workload.concurrency)
        return seconds + one_step.get_final_seconds(workload.final_seeds, workload.concurrency)
