"""The image size and the test-time flip that the planner chooses for photos."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import data_prep
from pipeline.core.errors import UserError
from pipeline.distributed.executor import LocalExecutor
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.photo_settings import apply_photo_settings
from pipeline.planning.resources import allocate_local_resources
from pipeline.planning.run_context import open_run

EPISODE_OVERRIDES = ["eval.way=2", "eval.shot=1", "eval.query=2", "model.width=4"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    source, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for label in range(3):
            (directory := source / split / f"{split}{label}").mkdir(parents=True)
            for index in range(8):
                pixels = rng.integers(0, 256, (84, 84, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(directory / f"{index}.png")
    return data_prep.prepare(source, tmp_path_factory.mktemp("shards") / "photos", size=84)


@pytest.fixture
def photo_request(run_request, photos):
    return replace(
        run_request,
        command="train",
        trials=None,
        data=str(photos.path),
        overrides=EPISODE_OVERRIDES,
        device="cpu",
    )


def choose_values(request, seconds, *overrides, **allocation_fields):
    inputs = resolve_inputs(replace(request, overrides=[*request.overrides, *overrides]))
    allocation = replace(allocate_local_resources(inputs), cpus_per_node=2, **allocation_fields)
    before, after = inputs.space, apply_photo_settings(inputs, allocation, seconds).space
    names = ("data.size", "model.mirror", "model.backbone", "model.width")
    assert after.parameters == before.parameters
    return {n: after.reference[n] for n in names if after.reference[n] != before.reference[n]}


@pytest.mark.parametrize(("seconds", "size"), [(240, 48), (1800, 56), (10_000, 64)])
def test_the_size_grows_with_the_time(photo_request, seconds, size):
    assert choose_values(photo_request, seconds) == {"model.mirror": True, "data.size": size}


def test_the_small_budget_reference_applies_unless_one_of_its_keys_is_set(photo_request):
    request = replace(photo_request, command="search", overrides=EPISODE_OVERRIDES[:-1])
    photo_values = {"model.mirror": True, "data.size": 48}
    expected = photo_values | {"model.backbone": "resnet8", "model.width": 32}
    assert choose_values(request, 240) == expected
    assert choose_values(request, 50_000) == {"model.mirror": True}
    assert choose_values(request, 240, "model.backbone=resnet12") == photo_values


def test_a_gpu_a_long_time_or_an_explicit_crop_keeps_the_default_size(photo_request):
    assert choose_values(photo_request, 50_000) == {"model.mirror": True}
    assert choose_values(photo_request, 240, gpus_per_node=1) == {"model.mirror": True}
    assert choose_values(photo_request, 240, "train.size=72") == {"model.mirror": True}


@pytest.mark.parametrize("override", ["train.episodes=100", "train.augment=drawing"])
def test_an_explicit_length_or_other_augmentation_is_unchanged(photo_request, override):
    assert choose_values(photo_request, 240, override) == {}


@pytest.mark.integration
def test_a_resumed_run_keeps_its_size_under_a_different_time_limit(photo_request):
    def open_and_close(time_limit, *overrides):
        all_overrides = [*photo_request.overrides, *overrides]
        request = replace(photo_request, time_limit=time_limit, overrides=all_overrides)
        inputs = resolve_inputs(request)
        allocation = replace(allocate_local_resources(inputs), cpus_per_node=2)
        with open_run(inputs, LocalExecutor(allocation)) as run:
            return run

    first_run = open_and_close(240, "model.mirror=false")
    config = first_run.plan.reference_config
    assert (config.data.size, config.train.size, config.model.mirror) == (48, 40, False)
    first_run.directory.checkpoint_directory.mkdir()
    resumed_run = open_and_close(50_000, "model.mirror=false")
    assert resumed_run.plan == first_run.plan
    assert resumed_run.inputs.dataset.fingerprint == first_run.plan.dataset["fingerprint"]
    assert resumed_run.inputs.dataset.size == 48
    with pytest.raises(UserError, match=r"model\.mirror was false, now auto"):
        open_and_close(240)
