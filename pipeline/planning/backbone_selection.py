"""The pretrained backbones and input sizes that a run can download, and has the time for."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from fsl_models.errors import WeightsUnavailableError
from fsl_models.plugins import split_backbone_name
from pipeline.core.errors import UserError
from pipeline.core.progress import format_duration
from pipeline.data.feature_cache import FeatureKind, get_feature_kind
from pipeline.distributed.executor import Executor, Task, TaskContext
from pipeline.models.timm_weights import load_shared_network, needs_download
from pipeline.planning.feature_costs import (
    FeatureCost,
    PredictionTimer,
    estimate_feature_cost,
    list_cached_feature_configs,
    list_feature_splits,
    measure_seconds_per_image,
    split_networks,
)
from pipeline.planning.inputs import ResolvedInputs
from pipeline.planning.profiler import create_scratch_job
from pipeline.schemas.config import Config
from search_spaces import Space

if TYPE_CHECKING:
    from pipeline.training.job import TrainingJob

logger = logging.getLogger(__name__)

# The rest is for the trials, the final evaluation and saving the model.
_MAX_FEATURE_TIME_FRACTION, _MIN_SECONDS_AFTER_FEATURES = 0.6, 20
_BACKBONE, _INPUT_SIZE = "model.backbone", "model.input_size"

Choice = tuple[str, Any]
"""A key and one of its values."""


class BackboneSelection(NamedTuple):
    space: Space
    dropped_choices: dict[str, float]
    """The choices that are too slow, with their cost relative to the reference."""


def select_backbones(
    inputs: ResolvedInputs, executor: Executor, seconds: float
) -> BackboneSelection:
    """Download the space's pretrained backbones, except those whose features take too long.

    Choices are admitted in the order in which the space lists them, backbones before input sizes.
    A backbone that cannot be downloaded is omitted with a warning, as is one that is slower than
    `eval.max_milliseconds`.

    Args:
        inputs: The run's inputs.
        executor: Where the features will be computed.
        seconds: The time that remains for the run.

    Raises:
        UserError: If the reference's features alone exceed `--time`, or its prediction time
            exceeds `eval.max_milliseconds`.
        ModelError: If the reference's backbone cannot be downloaded.
    """
    reference = Config.from_values(inputs.space.reference)
    if not reference.model.uses_timm_backbone:
        if reference.eval.max_milliseconds:
            raise UserError(
                "eval.max_milliseconds limits pretrained backbones, and model.backbone is "
                f"{reference.model.backbone}. Remove eval.max_milliseconds."
            )
        return BackboneSelection(inputs.space, {})
    size_parameter = inputs.space.parameters.get(_INPUT_SIZE)
    if size_parameter and size_parameter.distribution != "choice":
        raise UserError(f"each {_INPUT_SIZE} needs its own features. List a few with choice.")
    with create_scratch_job(reference, inputs.dataset) as job:
        return _Selector(inputs, executor, job).select(seconds)


class _Selector:
    """`_space` loses the backbones that turn out to be unavailable, or too slow to predict."""

    def __init__(self, inputs: ResolvedInputs, executor: Executor, job: TrainingJob) -> None:
        self._inputs, self._executor, self._job = inputs, executor, job
        self._space = inputs.space
        self._costs: dict[FeatureKind, list[FeatureCost]] = {}
        self._loaded_names: set[str] = set()
        splits = list_feature_splits(inputs.dataset)
        for kind, config in list_cached_feature_configs(self._space).items():
            if kind.backbone in _list_networks(self._space):
                jobs = [replace(job, config=config, train_split=split) for split in splits]
                self._costs[kind] = self._run_or_omit_backbone(estimate_feature_cost, jobs)

    def select(self, seconds: float) -> BackboneSelection:
        """Return the affordable space, whose backbones are all downloaded."""
        if self._job.config.eval.max_milliseconds:
            self._apply_prediction_time_limit(self._job.config.eval.max_milliseconds)
        choices, time_limit = self._list_optional_choices(), self._inputs.request.time_limit
        # With nested selection, little follows the features, so a slow start is no reason to fail.
        limit = time_limit if time_limit and self._job.config.eval.is_nested else max(0, seconds)
        if time_limit and (required := self._estimate_seconds(choices)) > limit:
            raise UserError(
                f"--time {format_duration(time_limit)} is too short here: computing the features "
                f"of {self._job.config.model.backbone} takes about {format_duration(required)}. "
                f"Increase --time, or set a smaller {_BACKBONE} or {_INPUT_SIZE}."
            )
        budget = min(_MAX_FEATURE_TIME_FRACTION * seconds, seconds - _MIN_SECONDS_AFTER_FEATURES)
        while True:
            dropped = self._find_unaffordable_choices(budget)
            space, parameters = self._remove_choices(dropped), self._space.parameters
            self._download_backbones(_list_networks(space))
            # Otherwise a backbone was unavailable, and another choice may get its time.
            if self._space.parameters == parameters:
                causes = [c for c in dropped if not _has_dropped_network(c, dropped)]
                ratios = {_format_choice(c): self._compute_cost_ratio(c) for c in causes}
                return BackboneSelection(space, ratios)

    def _apply_prediction_time_limit(self, max_milliseconds: float) -> None:
        timer, reference = PredictionTimer(self._executor, self._job), self._job.config
        if (milliseconds := timer.measure_milliseconds(reference)) > max_milliseconds:
            raise UserError(
                f"{reference.model.backbone} takes {milliseconds:.3g} ms per image here, and "
                f"eval.max_milliseconds is {max_milliseconds:g}. Increase that, or set a smaller "
                f"{_BACKBONE} or {_INPUT_SIZE}."
            )
        for values in self._space.enumerate_boundary_configs([_BACKBONE, _INPUT_SIZE]):
            keys = [key for key in (_INPUT_SIZE, _BACKBONE) if key in self._space.parameters]
            if any(values[key] not in self._space.enumerate_values(key) for key in keys):
                continue
            try:
                milliseconds = timer.measure_milliseconds(Config.from_values(values))
            except WeightsUnavailableError:
                continue  # `_download_backbones` omits it, with a warning.
            if milliseconds > max_milliseconds:
                key = next(key for key in keys if values[key] != self._space.reference[key])
                self._space = self._space.without_choice(key, values[key])
                logger.warning(
                    f"Omitting {_format_choice((key, values[key]))}: {milliseconds:.3g} ms per "
                    f"image exceeds eval.max_milliseconds={max_milliseconds:g}."
                )

    def _list_optional_choices(self) -> list[Choice]:
        if self._space.is_grid:
            return []
        choices: list[Choice] = []
        for key in (_BACKBONE, _INPUT_SIZE):
            if parameter := self._space.parameters.get(key):
                reference = self._space.reference[key]
                required = reference if parameter.contains(reference) else parameter.values[0]
                choices += [(key, value) for value in parameter.values if value != required]
        return choices

    def _remove_choices(self, choices: list[Choice]) -> Space:
        space = self._space
        for choice in choices:
            space = space.without_choice(*choice)
        return space

    def _find_unaffordable_choices(self, seconds: float) -> list[Choice]:
        dropped = self._list_optional_choices()
        # Features that are already cached fit any budget.
        seconds = max(seconds, self._estimate_seconds(dropped)) if dropped else seconds
        for choice in list(dropped):
            others = [other for other in dropped if other != choice]
            if self._estimate_seconds(others) <= seconds:
                dropped = others
        return dropped

    def _estimate_seconds(self, dropped: list[Choice]) -> float:
        """Return the time for the missing features of the space without `dropped`."""
        kinds = list_cached_feature_configs(self._remove_choices(dropped))
        costs = (cost for kind in kinds for cost in self._costs[kind])
        flops = sum(cost.flops_per_image * cost.missing_count for cost in costs)
        return flops * self._seconds_per_flop if flops else 0

    @cached_property
    def _seconds_per_flop(self) -> float:
        kind = self._get_base_kind()
        values = {_BACKBONE: kind.backbone, _INPUT_SIZE: kind.input_size}
        job = replace(self._job, config=self._job.config.with_values(values))
        seconds = self._executor.run(Task(measure_seconds_per_image, job))
        return seconds / self._costs[kind][0].flops_per_image

    def _get_base_kind(self) -> FeatureKind:
        """Return the reference's kind of feature or, if it uses no cache, the space's first."""
        kinds = list_cached_feature_configs(self._space)
        kind = get_feature_kind(split_networks(self._job.config)[0].model)
        return kind if kind in kinds else next(iter(kinds))

    def _compute_cost_ratio(self, choice: Choice) -> float:
        """Return the least cost of a configuration with `choice`, relative to the reference."""
        flops = {kind[:2]: costs[0].flops_per_image for kind, costs in self._costs.items() if costs}

        def count_flops(config: Config) -> float:
            members = (member.model for member in split_networks(config))
            return sum(flops.get((model.backbone, model.input_size), 0) for model in members)

        key, value = choice
        all_values = self._space.enumerate_boundary_configs([_BACKBONE, _INPUT_SIZE])
        cost = min(count_flops(Config.from_values(v)) for v in all_values if v[key] == value)
        return cost / (count_flops(self._job.config) or flops[self._get_base_kind()[:2]])

    def _download_backbones(self, names: list[str]) -> None:
        sizes = {k.backbone: costs[0].download_bytes for k, costs in self._costs.items() if costs}
        names = [name for name in names if name not in self._loaded_names]
        downloads = [f"{n} ({sizes[n] / 1e6:,.0f} MB)" for n in names if sizes.get(n)]
        # A backbone that is fine-tuned has no features to estimate.
        downloads += [name for name in names if name not in sizes and needs_download(name)]
        if downloads:
            logger.info(f"Downloading from huggingface.co, once: {', '.join(downloads)}")
        for name in names:
            job = replace(self._job, config=self._job.config.with_values({_BACKBONE: name}))
            self._run_or_omit_backbone(_load_backbone, [job])
            self._loaded_names.add(name)

    def _run_or_omit_backbone[Result](
        self, function: Callable[[TaskContext], Result], jobs: list[TrainingJob]
    ) -> list[Result]:
        """Run jobs of one network. If it is unavailable, drop its backbones and return []."""
        name = jobs[0].config.model.backbone
        try:
            return self._executor.run_all([Task(function, job) for job in jobs])
        except WeightsUnavailableError as error:
            if name in split_backbone_name(self._job.config.model.backbone):
                raise
            logger.warning(f"Continuing without one backbone: {error}")
            for backbone in self._space.enumerate_values(_BACKBONE):
                if name in split_backbone_name(backbone):
                    self._space = self._space.without_choice(_BACKBONE, backbone)
            return []


def _list_networks(space: Space) -> list[str]:
    backbones = space.enumerate_values(_BACKBONE)
    return list(dict.fromkeys(n for backbone in backbones for n in split_backbone_name(backbone)))


def _has_dropped_network(choice: Choice, dropped: list[Choice]) -> bool:
    """Return whether `choice` is a concatenation with a network that is itself in `dropped`."""
    names = split_backbone_name(choice[1]) if choice[0] == _BACKBONE else []
    return len(names) > 1 and any((_BACKBONE, name) in dropped for name in names)


def _load_backbone(context: TaskContext) -> None:
    load_shared_network(context.job.config.model.backbone, context.device)


def _format_choice(choice: Choice) -> str:
    key, value = choice
    return value if key == _BACKBONE else f"{key}={value}"
