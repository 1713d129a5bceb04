"""Compare the images per second of the feature cache and of `predict` with plain timm in fp32.

All three get the same photos. timm and `predict` decode the files, and the cache reads shards.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.photo_pools import Pool
from benchmarks.pretrained_vs_script import embed_files
from data_prep.cache import get_cache_directory
from pipeline.core.devices import configure_training_process
from pipeline.data.feature_cache import open_feature_cache
from pipeline.models.factory import create_model
from pipeline.planning.auto_config import resolve_auto_values
from pipeline.prediction.classifier import Classifier
from pipeline.schemas.config import SCHEMA, Config
from pipeline.schemas.model_metadata import ModelMetadata
from pipeline.schemas.support_set import SupportSet
from search_spaces import load_space

_SUPPORT_PHOTOS = 3


def create_classifier(pool: Pool, precision: str) -> Classifier:
    """Return the `pretrained` space's reference on the CPU, with a few photos of each class."""
    space = load_space("pretrained", SCHEMA, [f"train.precision={precision}"])
    dataset, rows = pool.dataset, pool.draw_rows(_SUPPORT_PHOTOS, 0).support
    config = Config.from_values(resolve_auto_values(space, dataset).reference)
    metadata = ModelMetadata(
        config, dataset.channels, dataset.preprocessing, {"name": "", "fingerprint": ""}, []
    )
    model = create_model(config, dataset.channels, torch.device("cpu")).eval()
    support = SupportSet(pool.split.classes, pool.labels[rows], pool.split.take(rows))
    return Classifier(model, metadata, support)


def measure_rate[Result](function: Callable[[], Result], image_count: int) -> tuple[float, Result]:
    """Return the images per second of one call, and its result."""
    start_time = time.perf_counter()
    result = function()
    return image_count / (time.perf_counter() - start_time), result


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("collection", metavar="PATTERN", help="class directories, as in 'steel/*'")
    parser.add_argument("--pool", type=int, default=20, help="photos of each class")
    arguments = parser.parse_args()
    configure_training_process()
    with tempfile.TemporaryDirectory() as name:
        pool = Pool(arguments.collection, arguments.pool, Path(name, "pool"))
        classifier, image_count = create_classifier(pool, "auto"), len(pool.paths)
        os.environ["FEWSHOT_CACHE"] = name
        assert not (get_cache_directory() / "features").exists()
        embed_files(pool.paths[:8])
        timm_rate, _ = measure_rate(lambda: embed_files(pool.paths), image_count)
        cache_rate, _ = measure_rate(
            lambda: open_feature_cache(classifier.model, pool.split), image_count
        )
        classifier.predict(pool.paths[:1])
        predict_rate, actual = measure_rate(lambda: classifier.predict(pool.paths), image_count)
        expected = actual
        if classifier.model.backbone.bf16:
            expected = create_classifier(pool, "fp32").predict(pool.paths)
    agreement = np.mean([a.label == e.label for a, e in zip(actual, expected, strict=True)])
    print_table_header("", "Images/s", "Times timm's")
    for title, rate in (("timm", timm_rate), ("Features", cache_rate), ("predict", predict_rate)):
        print_table_row(title, f"{rate:.1f}", f"{rate / timm_rate:.2f}")
    precision = "bf16" if classifier.model.backbone.bf16 else "fp32"
    print(f"In {precision}, {agreement:.1%} of {image_count} labels equal those of fp32.")


if __name__ == "__main__":
    main()
