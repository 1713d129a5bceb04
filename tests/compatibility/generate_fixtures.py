"""Write one release's fixture archive, using that release's own code.

    python -m tests.compatibility.generate_fixtures CHECKOUT ARCHIVE

The *_SOURCE strings run inside CHECKOUT and use the internal names of release 0.1.0.
"""

import argparse
import json
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from tests.compatibility.workspace import (
    PATH_PLACEHOLDER,
    PROJECT_ROOT,
    TIMEOUT_SECONDS,
    Workspace,
    replace_text,
)

SPACE_FILE = """\
format_version: 1

reference:
  model.head: lmpnet
  model.standardise: true
  model.prototypes: 3
  model.layers: 2
  train.lr: 0.00001
  train.weight_decay: 0.01

search:
  model.head: {choice: [lmpnet, protonet]}
  model.prototypes:
    int: [2, 4]
    when: {model.head: lmpnet}
  model.layer_weights: {choice: [learned, searched]}
  model.standardise: {choice: [true, false]}
  train.lr: {log: [0.00001, 0.02]}
  train.weight_decay: {uniform: [0, 0.1]}
"""

COMMON_OVERRIDES = {"data.size": 16, "model.width": 6, "train.precision": "fp32"}
HELD_OUT_OVERRIDES = COMMON_OVERRIDES | {
    "pretrain.epochs": 1,
    "pretrain.batch": 16,
    "train.episodes": 9,
    "train.way": 5,
    "eval.way": 3,
    "eval.shot": 2,
    "eval.query": 4,
    "eval.episodes": 20,
    "eval.pool": 40,
    "eval.test_episodes": 80,
}
PLUGIN_OVERRIDES = {
    "model.head": "custom_models:WeightedDistanceHead",
    "model.backbone": "custom_models:TwoBlocks",
}

# Every head and backbone, and every option that adds state_dict keys. Keys omit "model.".
SAVED_MODELS = {
    **{
        f"head-{head}": {"head": head}
        for head in (
            *("lmpnet", "protonet", "kmeans", "matching", "relation", "covamnet", "dn4"),
            *("gnn", "imp", "baselinepp", "frn", "maml", "meta_sgd"),
        )
    },
    **{
        f"backbone-{backbone.replace('/', '-')}": {"backbone": backbone}
        for backbone in (
            *("conv4", "conv4_pooled", "conv3", "conv3_wide", "resnet8", "resnet10", "resnet12"),
            *("resnet12_wide", "resnet18", "timm/test_vit", "timm/test_resnet"),
        )
    },
    "paper-gates": {"head": "lmpnet", "gates": "paper", "reduce": "sum"},
    "matching-context": {"head": "matching", "context": True, "grid": 2, "projection": 8},
    "fused-embeddings": {"layers": 3, "fusion": "embeddings", "grid": 2, "projection": 8},
    "fused-probabilities": {"head": "lmpnet", "layers": 2, "standardise": True, "mirror": True},
    "plugin": {key.removeprefix("model."): value for key, value in PLUGIN_OVERRIDES.items()},
}

# Imported by every process, Ray's workers included. It blocks the process that has just written
# the checkpoint PAUSE_PATTERN for the PAUSE_COUNT-th time, so that the kill is reproducible.
SITECUSTOMIZE_SOURCE = """
import fnmatch, os, pathlib, socket, time

socket.gethostname = lambda: "localhost"
original_replace, write_count = os.replace, 0

def replace_and_pause(source, target, **options):
    global write_count
    original_replace(source, target, **options)
    if fnmatch.fnmatch(str(target), os.environ.get("PAUSE_PATTERN", "")):
        write_count += 1
        if write_count == int(os.environ["PAUSE_COUNT"]):
            pathlib.Path(os.environ["PAUSE_MARKER"]).touch()
            time.sleep(3600)

os.replace = replace_and_pause
"""

# pipeline.train, with a pre-training that saves every 16 steps and starts from negated weights.
# Without the negation, ignoring the checkpoint and restarting would give the same result.
PRETRAINING_SOURCE = """
import runpy
from pipeline.training import loop, pretraining

def take_step(self):
    if self.step == 0:
        for parameter in self.module.parameters():
            if parameter.ndim > 1:
                parameter.data.neg_()
    loop.Loop.take_step(self)

loop._CHECKPOINT_SECONDS = 0
pretraining.Pretrainer.take_step = take_step
runpy.run_module("pipeline.train", run_name="__main__")
"""

SAVED_MODELS_SOURCE = """
import dataclasses, json, pathlib, sys
import data_prep, numpy, torch
from fsl_models import BACKBONES, HEADS, ModelOptions, build_model
from pipeline.training.model_card import read_card
from pipeline.training.models import weights_of
from pipeline.training.saved_model import save_model
from search_spaces import defaults

models = json.loads(sys.argv[1])
assert set(HEADS) <= {options.get("head") for options in models.values()}
assert set(BACKBONES) <= {options.get("backbone") for options in models.values()}
card = read_card(pathlib.Path("runs/finished-search/best"))
base = card.config | {key: value for key, value in defaults().items() if key.startswith("model.")}
base |= {"model.head": "protonet", "model.distance": "cosine", "model.width": 4}
base |= {"model.prototypes": 3, "model.scale": 5.0, "data.size": 32, "train.size": 32}
preprocessing = card.preprocessing | {"sizes": card.preprocessing["sizes"][:1]}
pixels = data_prep.load("shards/collection").split("train").take(numpy.arange(24))
images = torch.tensor(pixels).view(3, 2, 4, 32, 32, 3).transpose(0, 1).flatten(0, 2)
images = images.permute(0, 3, 1, 2) / 127.5 - 1
labels = torch.arange(3).repeat_interleave(4)
for name, options in models.items():
    config = base | {f"model.{key}": value for key, value in options.items()}
    # Some seeds leave every ReLU of the relation head inactive.
    torch.manual_seed(7)
    model = build_model(ModelOptions.of(config), 3, pretrained=False)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            values = tensor.view(-1)
            # No tensor keeps its initial value, so one that is not loaded changes the predictions.
            noise = 0.5 if "log_" in key else 0.02
            values.mul_(1 + 0.1 * torch.randn_like(values)).add_(noise * torch.randn_like(values))
            # Large tensors repeat with a prime period, which xz compresses.
            values.copy_(values[torch.arange(len(values)) % 251])
    # Update the batch norm statistics, without which deep networks ignore their input.
    for _ in range(40):
        model.train().loss(images, labels, labels, 3)
    changes = dict(config=config, preprocessing=preprocessing, calibration=None)
    model_card = dataclasses.replace(card, **changes)
    save_model(pathlib.Path("models", name), weights_of(model), model_card)
"""

PROBABILITIES_SOURCE = """
import json, sys
from pipeline import load_model

results = {}
for name, support in json.loads(sys.argv[1]).items():
    classifier = load_model(name, device="cpu")
    classifier = classifier.with_support(support) if support else classifier
    probabilities = classifier.probabilities("images/queries").tolist()
    results[name] = dict(support=support, classes=classifier.classes, probabilities=probabilities)
print(json.dumps(results))
"""


def build_command(module: str, space: str, data: str, overrides: dict, *options: str) -> list[str]:
    """Return the interpreter's arguments for `pipeline.search` or `pipeline.train`."""
    inputs = ["--space", space, "--data", f"shards/{data}", "--device", "cpu"]
    settings = [f"--set={key}={value}" for key, value in overrides.items()]
    return ["-m", f"pipeline.{module}", *inputs, *settings, *options]


COMMANDS = {
    "finished_search": build_command(
        *("search", "space.yaml", "patterns", HELD_OUT_OVERRIDES),
        *("--out", "runs/finished-search", "--trials", "3"),
    ),
    "finished_training": build_command(
        "train", "lmpnet", "patterns", HELD_OUT_OVERRIDES | {"model.prototypes": 3, "eval.shot": 1}
    ),
    "finished_closed_set": build_command(
        *("train", "protonet", "collection", COMMON_OVERRIDES | {"train.episodes": 5}),
        *("--out", "runs/finished-closed-set"),
    ),
    # With this seed, trial 1 wins with its last weights, by a margin that rounding cannot undo.
    "interrupted_search": build_command(
        *("search", "space.yaml", "patterns"),
        HELD_OUT_OVERRIDES | {"train.episodes": 18, "seed": 9},
        *("--trials", "2"),
    ),
    "interrupted_pretraining": build_command(
        *("train", "space.yaml", "patterns"),
        HELD_OUT_OVERRIDES | {"pretrain.epochs": 6, "train.episodes": 0, "eval.shot": 3},
        *("--out", "runs/interrupted-pretraining"),
    ),
    "interrupted_closed_set": build_command(
        *("train", "space.yaml", "collection"),
        COMMON_OVERRIDES | {"train.episodes": 9, "train.lr": 0.004, "eval.folds": 2},
        *("--out", "runs/interrupted-closed-set"),
    ),
    "plugin_training": build_command(
        *("train", "protonet", "patterns", HELD_OUT_OVERRIDES | PLUGIN_OVERRIDES),
        *("--out", "runs/plugin"),
    ),
}

# Run name to the checkpoint's glob pattern, and the number of writes after which it is killed.
INTERRUPTIONS = {
    "interrupted_search": ("*/checkpoints/trial-1-seed-9.pt", 3),
    "interrupted_pretraining": ("*/pretrained/*.pt", 1),
    "interrupted_closed_set": ("*/checkpoints/trial-0-seed-0.pt", 3),
}


def write_images(directory: Path) -> None:
    """Write 32 px images. Each class is two horizontal bands, plus 8x8 noise for each image."""
    random = np.random.default_rng(0)
    patterns = random.normal(128, 30, (23, 2, 1, 3)).repeat(4, 1).repeat(8, 2)

    def write_class(relative_path: str, class_index: int, image_count: int) -> None:
        (directory / relative_path).mkdir(parents=True, exist_ok=True)
        for index in range(image_count):
            pixels = patterns[class_index] + random.normal(0, 40, (8, 8, 3))
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8).repeat(4, 0).repeat(4, 1))
            image.save(directory / relative_path / f"{class_index}-{index}.png")

    for class_index in range(20):
        write_class(f"patterns/class_{class_index:02}", class_index, 8)
    for class_index, label in enumerate(("alpha", "beta", "gamma"), 20):
        write_class(f"collection/{label}", class_index, 8)
        write_class(f"support/{label}", class_index, 3)
        write_class("queries", class_index, 2)


def run_until_checkpoint(workspace: Workspace, arguments: list[str], pattern: str, count: int):
    """Send SIGKILL to the command and its descendants after write `count` of `pattern`."""
    marker = workspace.directory.parent / "paused"
    variables = {"PAUSE_PATTERN": pattern, "PAUSE_COUNT": str(count), "PAUSE_MARKER": str(marker)}
    process = psutil.Popen(
        [sys.executable, *arguments],
        cwd=workspace.directory,
        env=workspace.environment | variables,
        stdout=subprocess.DEVNULL,
    )
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        while not marker.exists():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{arguments} did not write {pattern} {count} times")
            time.sleep(0.2)
        # MLflow is written from a background thread, at most once a second.
        time.sleep(5)
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()
    marker.unlink()


def create_workspace(directory: Path, checkout: Path) -> Workspace:
    hook_directory = directory.parent / "hooks"
    hook_directory.mkdir(exist_ok=True)
    (hook_directory / "sitecustomize.py").write_text(SITECUSTOMIZE_SOURCE)
    directory.mkdir()
    workspace = Workspace(directory, checkout)
    workspace.environment["PYTHONPATH"] += f":{hook_directory}"
    package_file = workspace.run_python("-c", "import pipeline; print(pipeline.__file__)")
    if not Path(package_file.strip()).is_relative_to(checkout):
        raise RuntimeError(f"pipeline was imported from {package_file}, not from {checkout}")
    write_images(directory / "images")
    (directory / "space.yaml").write_text(SPACE_FILE)
    for name in ("patterns", "collection"):
        workspace.run_python("-m", "data_prep", f"images/{name}", "--out", f"shards/{name}")
        # Nothing reads it, and it would double the archive's size.
        (directory / f"shards/{name}/contact_sheet.png").unlink()
    return workspace


def write_runs(workspace: Workspace, uninterrupted: Workspace) -> dict[str, dict]:
    """Write each run, and under expected/ the outcome of each interrupted run's full command."""
    runs = {"plugin_training": {"directory": "runs/plugin"}}
    for name, command in COMMANDS.items():
        if name == "plugin_training":
            continue
        print(f"Writing {name}", file=sys.stderr)
        arguments = command
        if name == "interrupted_pretraining":
            arguments = ["-c", PRETRAINING_SOURCE, *command[2:]]
        if "pipeline.search" in command:
            # One trial at a time, so that the trials' order is reproducible.
            arguments = [*command, "--cpus-per-trial", str(len(psutil.Process().cpu_affinity()))]
        existing = set(workspace.directory.glob("runs/*"))
        if name in INTERRUPTIONS:
            run_until_checkpoint(workspace, arguments, *INTERRUPTIONS[name])
        else:
            workspace.run_python(*arguments)
        (directory,) = set(workspace.directory.glob("runs/*")) - existing
        runs[name] = {"directory": str(directory.relative_to(workspace.directory))}
        if name in INTERRUPTIONS:
            uninterrupted.run_python(*arguments)
            shutil.copytree(
                uninterrupted.directory / runs[name]["directory"],
                workspace.directory / "expected" / name,
                ignore=shutil.ignore_patterns("checkpoints", "study.*", "*.html", "plan.json"),
            )
    return {name: run | {"command": COMMANDS[name]} for name, run in runs.items()}


def record_expected_values(workspace: Workspace, runs: dict[str, dict]) -> dict:
    support = "images/support"
    supports = {f"models/{name}": support for name in SAVED_MODELS} | {
        "runs/finished-search/best": support,
        f"{runs['finished_training']['directory']}/best": support,
        "runs/finished-closed-set/best": None,
        "exported/mlflow": None,
        "models:/patterns-3way-2shot@champion": support,
        "models:/collection/1": None,
    }
    commands = {
        "predict": [
            "pipeline.predict",
            "models:/collection@champion",
            "images/queries",
            "--top-k=2",
        ],
        "evaluate": ["pipeline.evaluate", "runs/finished-search/best", "--data=shards/patterns"],
    }
    expected = {
        "runs": runs,
        "overrides": HELD_OUT_OVERRIDES,
        "models": json.loads(
            workspace.run_python("-c", PROBABILITIES_SOURCE, json.dumps(supports))
        ),
        "script": workspace.run_script("script.py", json.dumps(HELD_OUT_OVERRIDES)),
        "served": workspace.run_script("serve.py", "exported/mlflow", "pipeline"),
    }
    for name, command in commands.items():
        arguments = ["-m", *command, "--device=cpu", "--json"]
        output = json.loads(workspace.run_python(*arguments))
        expected[name] = {"command": arguments, "output": output}
    shutil.rmtree(workspace.directory / "bound")
    return expected


def write_archive(directory: Path, checkout: Path, archive_path: Path) -> None:
    """Archive `directory` without absolute paths, owners or bytecode."""
    for cache_directory in list(directory.rglob("__pycache__")):
        shutil.rmtree(cache_directory)
    replace_text(directory, str(directory), PATH_PLACEHOLDER)
    # MLflow records the path of resized shards, which are in the cache beside the workspace.
    replace_text(directory, str(directory.parent), f"{PATH_PLACEHOLDER}/..")
    forbidden = [str(path) for path in (directory.parent, checkout, PROJECT_ROOT, sys.prefix)]
    paths = [path for path in sorted(directory.rglob("*")) if path.is_file()]
    for path in paths:
        if found := [text for text in forbidden if text.encode() in path.read_bytes()]:
            raise RuntimeError(f"{path} contains the absolute paths {found}")
    with tarfile.open(archive_path, "x:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for path in paths:
            member = tarfile.TarInfo(str(path.relative_to(directory)))
            member.size, member.mtime = path.stat().st_size, int(path.stat().st_mtime)
            with path.open("rb") as file:
                archive.addfile(member, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of the release")
    parser.add_argument("archive", type=Path, help="the .tar.xz file to create")
    arguments = parser.parse_args()
    if arguments.archive.exists():
        parser.error(f"{arguments.archive} exists, and an archive is never regenerated")
    checkout = arguments.checkout.resolve()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory).resolve()
        workspace = create_workspace(root / "workspace", checkout)
        runs = write_runs(workspace, create_workspace(root / "uninterrupted", checkout))
        workspace.run_python("-c", SAVED_MODELS_SOURCE, json.dumps(SAVED_MODELS))
        export = ["-m", "pipeline.export", "runs/finished-search/best", "--support=images/support"]
        workspace.run_python(*export, "--mlflow", "exported/mlflow")
        expected = record_expected_values(workspace, runs)
        (workspace.directory / "expected/values.json").write_text(json.dumps(expected, indent=1))
        write_archive(workspace.directory, checkout, arguments.archive)


if __name__ == "__main__":
    main()
