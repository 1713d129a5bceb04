"""A saved view of MLflow's run table: one search's runs, best first, with the searched keys.

MLflow's default view collapses child runs and shows no metric. Its UI stores saved views in
experiment tags, and opens the one that a URL names. The format is private, so pyproject.toml pins
MLflow's minor version, and a browser test checks it.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pipeline.schemas.config import Config
from search_spaces import Space

_TAG_PREFIX = "mlflow.sharedViewState."
_SHARE_KEY_PREFIX = "plan-"
_NAME_COLUMN = "attributes.`Run Name`"
_NAME_WIDTH = 170
_BACKBONE_COLUMN, _BACKBONE_WIDTH = "tags.`backbone`", 270
# In pixels: a column's padding, and one character of its header.
_PADDING_WIDTH, _CHARACTER_WIDTH = 28, 6.4
_CURVE_METRICS = ("val_accuracy", "train_loss")


class SavedView(NamedTuple):
    """The view of one plan's runs. Views sort by `start_time`, a Unix time."""

    start_time: float
    name: str
    plan_id: str

    def to_experiment_tags(self, space: Space, metric: str, *, is_ranked: bool) -> dict[str, str]:
        """Serialize the view.

        Args:
            space: The plan's space, whose searched keys become columns.
            metric: The test metric to show.
            is_ranked: Sort by `rank`, which exists once the search has ended, and not by `score`.
        """
        config = Config.from_values(space.reference)
        last_metrics = [f"test_{metric}", "fresh_val_accuracy", "rank"]
        if config.eval.is_closed_set:
            # Its final validation repeats `score`.
            last_metrics.remove("fresh_val_accuracy")
        if config.eval.is_nested:
            last_metrics.insert(0, "log_loss")
        if config.model.uses_timm_backbone:
            last_metrics.insert(1, "ms_per_image")
        # The searched keys precede the rank, which is the row order, and the finalists' metrics.
        headers = [
            ("metrics", "score"),
            *(_get_key_column(key, config) for key in space.parameters),
            *(("metrics", name) for name in last_metrics),
        ]
        order = {
            "orderByKey": "metrics.`rank`" if is_ranked else "metrics.`score`",
            "orderByAsc": is_ranked,
        }
        return self._serialize_view(
            headers, (_create_chart_state() if config.train.episodes else {}) | order
        )

    def to_comparison_tags(self, metrics: Iterable[str]) -> dict[str, str]:
        """Serialize the view of a comparison, which shows `metrics` for each of its cells."""
        order = {"orderByKey": "attributes.start_time", "orderByAsc": True}
        return self._serialize_view([("metrics", name) for name in metrics], order)

    def _serialize_view(
        self, headers: list[tuple[str, str]], state: dict[str, Any]
    ) -> dict[str, str]:
        widths = {
            f"{kind}.`{name}`": round(_PADDING_WIDTH + _CHARACTER_WIDTH * max(len(name), 6))
            for kind, name in headers
        }
        if _BACKBONE_COLUMN in widths:
            widths[_BACKBONE_COLUMN] = _BACKBONE_WIDTH
        columns = list(widths)
        state = state | {
            "searchFilter": f"tags.`plan.id` = '{self.plan_id}'",
            "selectedColumns": columns,
            "columnOrder": [_NAME_COLUMN, *columns],
            "columnWidths": widths | {_NAME_COLUMN: _NAME_WIDTH},
        }
        view = {"name": self.name, "createdAt": 1000 * self.start_time, "state": json.dumps(state)}
        return {f"{_TAG_PREFIX}{_SHARE_KEY_PREFIX}{self.plan_id}": json.dumps(view)}

    def get_url(self, experiment_url: str) -> str:
        """Return the URL that opens this view, given the result of `get_experiment_url`."""
        return f"{experiment_url}&viewStateShareKey={_SHARE_KEY_PREFIX}{self.plan_id}"


def _get_key_column(key: str, config: Config) -> tuple[str, str]:
    """Full names of pretrained backbones are too long for a column, so a tag abbreviates them."""
    is_abbreviated = key == "model.backbone" and config.model.uses_timm_backbone
    return ("tags", "backbone") if is_abbreviated else ("params", key)


def list_saved_views(experiment_tags: Mapping[str, str]) -> list[SavedView]:
    """Parse the views that this project saved, ignoring those that users saved in the UI."""
    prefix = _TAG_PREFIX + _SHARE_KEY_PREFIX
    views = {
        tag.removeprefix(prefix): json.loads(value)
        for tag, value in experiment_tags.items()
        if tag.startswith(prefix)
    }
    return [
        SavedView(view["createdAt"] / 1000, view["name"], plan_id)
        for plan_id, view in views.items()
    ]


def _create_chart_state() -> dict[str, Any]:
    """Put the learning curves first. MLflow appends a chart for each other metric."""
    section = {"uuid": "curves", "name": "Learning curves", "display": True, "columns": 2}
    chart = {"type": "LINE", "metricSectionId": "curves", "xAxisKey": "step", "lineSmoothness": 0}
    return {
        "compareRunSections": [section | {"isReordered": True}],
        "compareRunCharts": [chart | {"uuid": name, "metricKey": name} for name in _CURVE_METRICS],
        "isAccordionReordered": True,
    }
