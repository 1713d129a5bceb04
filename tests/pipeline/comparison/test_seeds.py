"""Retraining a winner with several seeds, in this process."""

import shutil
from dataclasses import replace

import pytest

from pipeline.core.errors import RunError
from pipeline.planning.comparison_inputs import resolve_comparison_inputs
from pipeline.planning.comparison_schedule import RetrainingBudget
from pipeline.schemas.comparison import ComparisonRequest
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.workflows.compare_seeds import SeedRunner
from pipeline.workflows.evaluate import evaluate_model
from tests.support import QUICK_OVERRIDES, format_overrides

pytestmark = pytest.mark.integration


def test_results_are_reused_restored_and_replaced_for_a_new_winner(hues, blobs, tmp_path):
    request = ComparisonRequest(
        spaces=["protonet"],
        seed_count=2,
        data=str(hues.path),
        test_data=[str(blobs.path)],
        output_directory=tmp_path,
        overrides=format_overrides(QUICK_OVERRIDES | {"model.backbone": "conv4_pooled"}),
    )
    inputs = resolve_comparison_inputs(request)
    (cell,) = inputs.cells

    def run_seeds(learning_rate):
        config = cell.reference_config.with_values({"train.lr": learning_rate, "train.episodes": 9})
        return SeedRunner(inputs, cell.inputs, cell.directory, config, None).complete_seeds()

    record, model_directory = run_seeds(0.01), cell.directory.get_model_directory(2)
    assert list(record.seeds) == [1, 2] and record.seeds[1] != record.seeds[2]
    assert run_seeds(0.01) == record
    shutil.rmtree(model_directory)
    assert run_seeds(0.01).seeds == record.seeds
    for dataset in (hues, blobs):
        accuracies = record.seeds[2]["accuracies"][dataset.fingerprint]
        expected = evaluate_model(model_directory, dataset.path)["accuracy"]
        assert sum(accuracies) / len(accuracies) == pytest.approx(expected)
    with pytest.raises(RunError, match="diverged with all 2 seeds"):
        run_seeds(1e30)
    assert not model_directory.exists()


def test_a_winner_that_does_not_fit_its_budget_is_shortened(hues, tmp_path):
    values = QUICK_OVERRIDES | {"model.backbone": "conv4_pooled"}
    del values["train.episodes"]
    request = ComparisonRequest(
        spaces=["protonet"],
        seed_count=1,
        data=str(hues.path),
        output_directory=tmp_path,
        overrides=format_overrides(values),
    )
    inputs = resolve_comparison_inputs(request)
    (cell,) = inputs.cells
    search_inputs = replace(cell.inputs, request=replace(cell.inputs.request, time_limit=600))

    def get_trained_episodes(episode_count, seconds_per_seed):
        config = cell.reference_config.with_values({"train.episodes": episode_count})
        budget = RetrainingBudget(seconds_per_seed, 0, winner_training_seconds=10)
        SeedRunner(inputs, search_inputs, cell.directory, config, None, budget).complete_seeds()
        return read_model_metadata(cell.directory.get_model_directory(1)).config.train.episodes

    assert get_trained_episodes(18, seconds_per_seed=100) == 18
    # The first ninth is measured, and each later ninth has one episode once the time has passed.
    assert get_trained_episodes(90, seconds_per_seed=0) == 10 + 8
