"""Compare `--space pretrained` with a short script, on photos that neither has seen.

The script fits scikit-learn's LogisticRegression to DINOv2-small's class token. Each draw gives
every method the same few photos of each class, and scores it on the rest of a fixed pool.
Features are cached and `--results` keeps each finished search, so the same command resumes.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from PIL import Image
from sklearn.linear_model import LogisticRegression
from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform

from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.photo_pools import Draw, Pool, copy_photo, create_pool_parser, select_best_index
from data_prep.cache import compute_digest, get_cache_directory
from pipeline import load_model, run_search
from pipeline.core.atomic_io import write_atomically
from pipeline.core.devices import configure_training_process
from pipeline.data.episodes import Indices
from pipeline.evaluation.embedded_split import EmbeddedSplit

SCRIPT_MODEL = "vit_small_patch14_dinov2.lvd142m"

Method = Callable[[Draw], Indices]
"""Returns the predicted labels of a draw's queries."""


@cache
def load_script_model() -> torch.nn.Module:
    """Return the script's network, whose output is the class token."""
    return timm.create_model(SCRIPT_MODEL, pretrained=True, num_classes=0, img_size=224).eval()


@torch.no_grad()
def embed_files(paths: Sequence[Path]) -> NDArray[np.float32]:
    """Embed image files as the script does, with timm's own transform."""
    model = load_script_model()
    transform = create_transform(**resolve_data_config({"input_size": (3, 224, 224)}, model=model))
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    return torch.cat([model(batch) for batch in images.split(8)]).numpy()


def create_script_method(pool: Pool) -> Method:
    """Return the script. Its features are stored for later runs."""
    key = compute_digest(SCRIPT_MODEL, pool.split.digest)
    path = get_cache_directory() / "features" / f"script-{key[:24]}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, embed_files(pool.paths))
    features = np.load(path)

    def classify_queries(draw: Draw) -> Indices:
        classifier = LogisticRegression(max_iter=1000)
        classifier.fit(features[draw.support], pool.labels[draw.support])
        return np.asarray(classifier.predict(features[draw.queries]))

    return classify_queries


def select_and_classify(pool: Pool, variants: Sequence[EmbeddedSplit], draw: Draw) -> Indices:
    """Label the queries with the variant that the search's cross-validation selects."""
    scores = [pool.cross_validate(variant.classify_rows, draw) for variant in variants]
    winner = variants[select_best_index(scores)]
    return np.asarray(winner.classify_rows(draw.support, draw.queries).argmax(1))


def search_and_classify(
    pool: Pool, time_limit: str | None, results_file: Path, draw: Draw
) -> Indices:
    """Run the whole command on the support photos, unless `results_file` has its predictions.

    With a `time_limit`, the search starts with an empty feature cache.
    """
    results = json.loads(results_file.read_text()) if results_file.exists() else {}
    key = compute_digest(pool.split.digest, draw.support.tolist(), time_limit)
    if key not in results:
        results[key] = _run_search(pool, time_limit, draw)
        write_atomically(results_file, json.dumps(results).encode())
    return np.array(results[key])


def _run_search(pool: Pool, time_limit: str | None, draw: Draw) -> list[int]:
    with tempfile.TemporaryDirectory() as name:
        photos, cache_directory = Path(name, "photos"), Path(name, "cache")
        for row in draw.support:
            copy_photo(pool.paths[row], photos)
        cache_directory.mkdir()
        # Under a time limit, cached features would let the search afford every backbone.
        for shared_name in ["backbones"] if time_limit else ["backbones", "features"]:
            (cache_directory / shared_name).symlink_to(get_cache_directory() / shared_name)
        variables = {
            "FEWSHOT_CACHE": str(cache_directory),
            "MLFLOW_TRACKING_URI": f"sqlite:///{name}/mlflow.db",
        }
        with patch.dict("os.environ", variables):
            result = run_search("pretrained", photos, out=Path(name, "run"), time=time_limit)
        classifier = load_model(result.model)
        if classifier.image_shape[0] == pool.dataset.size:
            embedded = EmbeddedSplit(classifier.model, pool.split, classifier.metadata.config)
            scores = embedded.classify_rows(draw.support, draw.queries)
            return [int(label) for label in scores.argmax(1)]
        predictions = classifier.predict(pool.paths[row] for row in draw.queries)
    return [pool.split.classes.index(prediction.label) for prediction in predictions]


def main() -> None:
    parser = create_pool_parser(__spec__.name, __doc__, pool_size=20, draw_count=5)
    parser.add_argument("--search", action="store_true", help="run the whole search on each draw")
    parser.add_argument("--time", help="as --search, with this --time and no cached features")
    parser.add_argument("--results", type=Path, default=Path("runs/pretrained-vs-script.json"))
    arguments = parser.parse_args()
    configure_training_process()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.draws)
    means: defaultdict[str, list[float]] = defaultdict(list)
    print_table_header("Collection", "Method", "Accuracy", "Minus the script", "Its standard error")
    for pattern in arguments.collections:
        with tempfile.TemporaryDirectory() as name:
            pool = Pool(pattern, arguments.pool, Path(name, "pool"))
            variants = {v or "reference": pool.embed_variant(v) for v in ["", *arguments.variant]}
            methods = {"script": create_script_method(pool)}
            methods |= {n: partial(select_and_classify, pool, [v]) for n, v in variants.items()}
            if arguments.variant:
                methods["selection"] = partial(select_and_classify, pool, list(variants.values()))
            if arguments.search or arguments.time:
                methods["search"] = partial(
                    search_and_classify, pool, arguments.time, arguments.results
                )
            draws = [pool.draw_rows(arguments.photos, seed) for seed in seeds]
            scores = {
                title: np.array([pool.score_queries(method(draw), draw) for draw in draws])
                for title, method in methods.items()
            }
        for title, accuracies in scores.items():
            means[title].append(accuracies.mean())
            gains = accuracies - scores["script"]
            cells = f"{accuracies.mean():.1f}", f"{gains.mean():+.1f}"
            print_table_row(pattern, title, *cells, f"{gains.std() / len(gains) ** 0.5:.1f}")
    for title, values in means.items():
        gain = np.mean(values) - np.mean(means["script"])
        print_table_row("Mean", title, f"{np.mean(values):.1f}", f"{gain:+.1f}", "")


if __name__ == "__main__":
    main()
