from dataclasses import replace

import pytest

from data_prep.catalog.benchmarks import BENCHMARKS
from pipeline.evaluation.contamination import get_contamination_warning
from pipeline.schemas.config import Config


@pytest.mark.parametrize(
    ("backbone", "dataset_name", "expects_warning"),
    [
        ("timm/resnet18", "miniimagenet", True),
        ("timm/resnet18", "cub200_2010-incomplete-resplit", True),
        ("timm/resnet18", "stanford_cars", True),
        ("timm/resnet18", "cifar_fs", True),
        ("timm/resnet18", "my_photos", False),
        ("timm/resnet18", "omniglot", False),
        ("conv4", "miniimagenet", False),
    ],
)
def test_only_timm_backbones_on_photo_benchmarks_get_a_warning(
    backbone, dataset_name, expects_warning
):
    config = Config.from_values({"model.backbone": backbone})
    assert (get_contamination_warning(config, dataset_name) is not None) == expects_warning


def test_a_new_photo_benchmark_in_the_catalog_gets_a_warning(monkeypatch):
    monkeypatch.setitem(BENCHMARKS, "flowers", replace(BENCHMARKS["cifar_fs"], name="flowers"))
    config = Config.from_values({"model.backbone": "timm/resnet18"})
    assert "flowers" in get_contamination_warning(config, "flowers")
