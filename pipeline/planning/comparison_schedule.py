"""The time for each cell's retraining, such that a comparison ends within `--time`."""

import math
import time
from dataclasses import dataclass

from pipeline.core.errors import UserError
from pipeline.core.progress import format_duration
from pipeline.planning.comparison_inputs import Cell, ComparisonInputs
from pipeline.planning.comparison_plan import get_retraining_ratio
from pipeline.schemas.comparison import CellRecord, ComparisonPlan
from pipeline.schemas.plan import Plan
from pipeline.schemas.result import SearchResultData

# A late comparison shortens a retraining to no less than this, or the last methods would lose.
_MIN_RETRAINING_SCALE = 0.5
_MAX_TEST_FRACTION = 0.5
# A winner keeps its exact lengths if they fit with this margin.
_LENGTH_MARGIN = 1.25
_SAVING_SECONDS_PER_MODEL = 4
_REPORT_SECONDS, _REPORT_SECONDS_PER_CELL = 8, 2


@dataclass(frozen=True)
class RetrainingBudget:
    """The time to train one seed of a winner, and what its search's training took, in seconds."""

    seconds_per_seed: float
    winner_pretraining_seconds: float
    winner_training_seconds: float

    @property
    def _winner_seconds(self) -> float:
        return self.winner_pretraining_seconds + self.winner_training_seconds

    @property
    def fits_winner(self) -> bool:
        """Whether there is ample time for the winner's own numbers of epochs and episodes."""
        return _LENGTH_MARGIN * self._winner_seconds <= self.seconds_per_seed

    @property
    def pretraining_fraction(self) -> float:
        return self.winner_pretraining_seconds / self._winner_seconds


class ComparisonSchedule:
    """Divides one command's `--time`. Every search keeps its budget, and retraining absorbs delays.

    Args:
        inputs: The command's inputs.
        plan: A plan that has `search_seconds` and `test_episodes`.
        worker_count: How many seeds can be retrained concurrently.
    """

    def __init__(self, inputs: ComparisonInputs, plan: ComparisonPlan, worker_count: int) -> None:
        assert plan.time_limit and plan.search_seconds and plan.test_episodes
        self._inputs, self._worker_count = inputs, worker_count
        self._search_seconds, self._test_episodes = plan.search_seconds, plan.test_episodes
        # An extension can add more work than the first command had.
        seconds = max(plan.time_limit, sum(self._get_planned_seconds(inputs.cells)))
        report_seconds = _REPORT_SECONDS + _REPORT_SECONDS_PER_CELL * len(inputs.cells)
        self._deadline = inputs.cells[0].inputs.request.start_time + seconds - report_seconds

    def _count_missing_seeds(self, cell: Cell) -> int:
        record = CellRecord.read(cell.directory.record_file)
        return max(0, self._inputs.request.seed_count - len(record.seeds))

    def _get_planned_seconds(self, cells: list[Cell]) -> tuple[float, float]:
        """Return the time for the unfinished searches of `cells`, and for their missing seeds."""
        search_count = sum(not cell.directory.search.is_complete() for cell in cells)
        ratio = sum(
            get_retraining_ratio(self._count_missing_seeds(cell), self._worker_count)
            for cell in cells
        )
        return search_count * self._search_seconds, ratio * self._search_seconds

    def _estimate_test_seconds(self, search_plan: Plan) -> float:
        """Return the time to test one model on every dataset."""
        length_ratio = self._test_episodes / search_plan.reference_config.eval.test_episodes
        dataset_count = 1 + len(self._inputs.other_datasets)
        return dataset_count * max(1, length_ratio) * search_plan.estimate.reference_test

    def _get_planned_seed_seconds(self) -> float:
        return get_retraining_ratio(1, 1) * self._search_seconds

    def check_test_length(self, search_plan: Plan) -> None:
        """Raise UserError if the tests would leave a cell's seeds too little time to train."""
        test_seconds = self._estimate_test_seconds(search_plan)
        if test_seconds > _MAX_TEST_FRACTION * self._get_planned_seed_seconds():
            raise UserError(
                f"--time leaves {format_duration(self._get_planned_seed_seconds())} to train and "
                f"test each seed, and {self._test_episodes:,} test episodes take about "
                f"{format_duration(test_seconds)}. Increase --time, or reduce eval.test_episodes."
            )

    def get_retraining_budget(
        self, cell_index: int, search_plan: Plan, search: SearchResultData
    ) -> RetrainingBudget:
        """Return the budget of a cell whose search has just ended with the result `search`."""
        cells = self._inputs.cells[cell_index:]
        search_seconds, retraining_seconds = self._get_planned_seconds(cells)
        available_seconds = self._deadline - time.time() - search_seconds
        scale = available_seconds / retraining_seconds if retraining_seconds else math.inf
        # No cell gets more than its share, so that the methods are compared at equal time.
        seconds = min(1, max(_MIN_RETRAINING_SCALE, scale)) * self._get_planned_seed_seconds()
        seconds -= self._estimate_test_seconds(search_plan) + _SAVING_SECONDS_PER_MODEL

        estimate, best = search_plan.estimate, search["best"]
        training_seconds = search["trials"][best["number"]]["seconds"]
        if search.get("winning_trial"):
            training_seconds = estimate.final_training
        backbones = list(cells[0].directory.search.pretrained_directory.glob("*.safetensors"))
        pretraining_seconds = estimate.pretraining / max(1, len(backbones))
        return RetrainingBudget(seconds, pretraining_seconds, training_seconds)
