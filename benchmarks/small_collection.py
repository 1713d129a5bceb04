"""Check that a closed-set search's reported accuracy holds on new photos of the same classes.

This samples a few photos of a few classes, runs the `pretrained` space on them with default
options, and classifies all remaining photos of those classes with the resulting model.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.subprocesses import get_child_environment
from pipeline import load_model
from pipeline.reporting.formatting import format_score
from pipeline.schemas.result import read_result
from pipeline.schemas.run_directory import RunDirectory

# With this many classes and photos of each, the search would hold out whole classes by default.
_MIN_HELD_OUT_CLASS_SIZE = 20


def split_photos(arguments: argparse.Namespace, output_directory: Path) -> None:
    """Copy the sampled photos to `sampled`/CLASS, and the others to `held_out`/CLASS."""
    rng = random.Random(arguments.seed)
    class_directories = sorted(path for path in arguments.source.iterdir() if path.is_dir())
    start_index = rng.randrange(len(class_directories) - arguments.classes + 1)
    if arguments.adjacent:
        selected = class_directories[start_index : start_index + arguments.classes]
    else:
        selected = rng.sample(class_directories, arguments.classes)
    for class_directory in selected:
        photos = sorted(class_directory.glob("[!.]*.jpg"))
        rng.shuffle(photos)
        for index, photo in enumerate(photos):
            subset = "sampled" if index < arguments.photos else "held_out"
            destination = output_directory / subset / class_directory.name
            destination.mkdir(parents=True, exist_ok=True)
            shutil.copy(photo, destination)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.small_collection", description=__doc__
    )
    add = parser.add_argument
    add("source", type=Path, help="a directory of CLASS/*.jpg")
    add("--classes", type=int, default=15)
    add("--photos", type=int, default=8, help="photos per class for the search")
    add("--seed", type=int, default=0)
    add("--adjacent", action="store_true", help="use consecutive classes: related species in CUB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_name:
        directory = Path(temp_name)
        split_photos(arguments, directory)
        start_time = time.time()
        options = ["--space=pretrained", "--data=sampled", "--out=out"]
        if min(arguments.classes, arguments.photos) >= _MIN_HELD_OUT_CLASS_SIZE:
            options.append("--set=eval.folds=4")
        subprocess.run(
            [sys.executable, "-m", "pipeline.search", *options],
            cwd=directory,
            env=get_child_environment(),
            stdout=sys.stderr,
            check=True,
        )
        search_seconds, run_directory = time.time() - start_time, RunDirectory(directory / "out")
        score = read_result(run_directory.result_file)["best"]["test"]
        predictions = load_model(run_directory.best_model_directory).predict(directory / "held_out")
    correct_count = sum(Path(str(p.path)).parent.name == p.label for p in predictions)
    print(f"Reported after {search_seconds:.0f} s: {format_score(score)}")
    print(f"On {len(predictions)} held-out photos: {correct_count / len(predictions):.1%}")


if __name__ == "__main__":
    main()
