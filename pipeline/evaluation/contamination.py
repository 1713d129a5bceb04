"""Detection of scores on classes that a timm backbone has probably been trained on."""

from data_prep.catalog.benchmarks import BENCHMARKS
from pipeline.schemas.config import Config

_DEFAULT_REASON = "its photos are public, and pre-training sets are collected from the web"
_SPECIFIC_REASONS = {
    "miniimagenet": "its classes are ImageNet classes",
    "tieredimagenet": "its classes are ImageNet classes",
    "stanford_dogs": "its classes are ImageNet classes",
    "cub200_2010": "some of its species are ImageNet classes",
    "cub200_2011": "some of its species are ImageNet classes",
}


def get_contamination_warning(config: Config, dataset_name: str) -> str | None:
    """Return a warning if `config` has a timm backbone and the dataset is a photo benchmark."""
    # A subset or another split of a benchmark has the benchmark's name with a suffix.
    benchmark = BENCHMARKS.get(dataset_name.partition("-")[0].lower())
    if not config.model.uses_timm_backbone or benchmark is None or benchmark.kind != "photo":
        return None
    reason = _SPECIFIC_REASONS.get(benchmark.name, _DEFAULT_REASON)
    return (
        f"Contaminated: {config.model.backbone} was pretrained on external images, and has "
        f"probably seen {benchmark.name}: {reason}. Do not compare this with a paper."
    )
