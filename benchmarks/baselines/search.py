"""The baseline search: plain PyTorch under Tune's own OptunaSearch, ASHA and MLflow callback.

Call `configure_ray_environment` and `configure_mlflow_environment` before importing this module.
"""

import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.baselines.data import build_transform, get_pretraining_area_range, iter_episodes
from benchmarks.baselines.model import BaselineModel, build_classifier, make_query_labels
from pipeline.core.devices import select_device
from pipeline.distributed.ray_runtime import start_local_ray
from pipeline.models.factory import StateDict
from pipeline.planning.inputs import ResolvedInputs
from pipeline.planning.resources import allocate_local_resources
from pipeline.schemas.config import Config
from pipeline.schemas.options import EvalOptions
from pipeline.schemas.validation_record import MAX_RESOURCE, VALIDATION_STEPS
from pipeline.training.lr_schedules import cosine_with_warmup
from pipeline.training.optimizer import Optimizer, ParameterGroup
from pipeline.training.pretrainer import get_crop_size
from pipeline.training.step_schedule import StepSchedule
from search_spaces import Space

# These divide the time between the stages in about the same proportions as `pipeline.search`.
_FULL_TRIALS_PER_WORKER = 4
_TRAINING_TIME_FRACTION = 0.85
_PRETRAINING_TIME_FRACTION = 0.35
_TRAINING_EPISODES_PER_VALIDATION_EPISODE = 15

_ASHA_RUNGS = (1, 3, MAX_RESOURCE)
_PRETRAINING_WEIGHT_DECAY = 0.05
_PRETRAINING_WARMUP_FRACTION = 0.15
# Pre-training runs for a fixed time, which its schedule divides into this many steps.
_PRETRAINING_SCHEDULE_STEPS = 1000
_WEIGHTS_FILE = "weights.pt"


class BaselineSearchResult(NamedTuple):
    """The best of the trials that trained longest, and the number of trials with a score."""

    config: Config
    state_dict: StateDict
    trial_count: int


def _create_muon(
    config: Config, backbone: nn.Module, learning_rate: float, weight_decay: float
) -> Optimizer:
    """Return this project's Muon, since torch's rejects convolutions. It is empty under AdamW."""
    uses_muon = config.train.optimizer == "muon"
    kernels = [parameter for parameter in backbone.parameters() if uses_muon and parameter.ndim > 1]
    return Optimizer([ParameterGroup(kernels, learning_rate)], weight_decay, kernels)


def _update_parameters(
    muon: Optimizer, adamw: torch.optim.Optimizer, loss: Tensor, lr_multiplier: float
) -> None:
    adamw.zero_grad()
    loss.backward()
    # Muon sets its parameters' gradients to None, so AdamW then skips them.
    muon.step(lr_multiplier)
    adamw.step()


def _iter_training_steps(
    model: BaselineModel, config: Config, image_directory: Path
) -> Iterator[int]:
    """Train for `train.episodes` episodes, yielding the number completed after each."""
    options, shape, device = config.train, config.train.episode_shape, select_device()
    head_parameters = [p for name, p in model.named_parameters() if not name.startswith("backbone")]
    param_groups: list[dict[str, Any]] = [
        {"params": model.backbone.parameters(), "weight_decay": options.weight_decay},
        {"params": head_parameters, "lr": options.lr * options.head_lr_factor, "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(param_groups, lr=options.lr)
    get_lr_multiplier = partial(cosine_with_warmup, schedule=StepSchedule(options.episodes))
    lr_scheduler = torch.optim.lr_scheduler.LambdaLR(adamw, get_lr_multiplier)
    muon = _create_muon(config, model.backbone, options.lr, options.weight_decay)
    transform = build_transform(options.augment, options.size)
    dataset = ImageFolder(image_directory / "train", transform, loader=Image.open)
    labels = make_query_labels(shape.way, shape.query, device)
    for step, images in enumerate(iter_episodes(dataset, shape, options.episodes, config.seed)):
        loss = F.nll_loss(model.train()(images.to(device), shape.way, shape.shot), labels)
        _update_parameters(muon, adamw, loss, get_lr_multiplier(step))
        lr_scheduler.step()
        yield step + 1


@torch.no_grad()
def _compute_accuracy(model: BaselineModel, dataset: ImageFolder, options: EvalOptions) -> float:
    shape, device = options.episode_shape, select_device()
    labels = make_query_labels(shape.way, shape.query, device)
    is_correct = [
        model.eval()(images.to(device), shape.way, shape.shot).argmax(1) == labels
        for images in iter_episodes(dataset, shape, options.episodes, seed=0)
    ]
    return 100 * torch.cat(is_correct).float().mean().item()


def _sample_tune_config(space: Space, optuna_trial: Any) -> dict[str, str]:
    return {"values": json.dumps(space.sample(optuna_trial))}


def _run_trial(
    tune_config: dict[str, Any],
    image_directory: Path,
    channels: int,
    backbone_state_dict: StateDict | None,
) -> None:
    config = Config.from_values(json.loads(tune_config["values"]))
    torch.manual_seed(config.seed)
    model = BaselineModel(config.model, channels).to(select_device())
    if backbone_state_dict:
        model.backbone.load_state_dict(backbone_state_dict)
    transform = build_transform("none", config.data.size)
    val_dataset = ImageFolder(image_directory / "val", transform, loader=Image.open)
    milestones = StepSchedule(config.train.episodes).milestones
    resource_steps = {milestones[step - 1]: step for step in VALIDATION_STEPS}
    for episode in _iter_training_steps(model, config, image_directory):
        if resource_steps.get(episode) in _ASHA_RUNGS:
            score = _compute_accuracy(model, val_dataset, config.eval)
            with tempfile.TemporaryDirectory() as checkpoint_directory:
                torch.save(model.export_state_dict(), Path(checkpoint_directory, _WEIGHTS_FILE))
                tune.report(
                    {"score": score, "resource_step": resource_steps[episode]},
                    checkpoint=tune.Checkpoint.from_directory(checkpoint_directory),
                )


def _pretrain_backbone(
    config: Config, image_directory: Path, channels: int, seconds: float
) -> StateDict:
    def build_crop_transform(progress: float) -> Any:
        crop_size = get_crop_size(config.pretrain, progress)
        area_range = get_pretraining_area_range(crop_size, config.data.size)
        return build_transform(config.train.augment, crop_size, area_range)

    device, total_steps = select_device(), _PRETRAINING_SCHEDULE_STEPS
    dataset = ImageFolder(image_directory / "train", build_crop_transform(0), loader=Image.open)
    model = build_classifier(config.model.backbone, len(dataset.classes), channels).to(device)
    backbone = model[0]
    adamw = torch.optim.AdamW(model.parameters(), weight_decay=_PRETRAINING_WEIGHT_DECAY)
    muon = _create_muon(config, backbone, config.pretrain.lr, _PRETRAINING_WEIGHT_DECAY)
    loader = DataLoader(dataset, config.pretrain.batch, shuffle=True, drop_last=True)
    start_time = time.time()
    for images, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        step = int(total_steps * (time.time() - start_time) / seconds)
        if step >= total_steps:
            break
        dataset.transform = build_crop_transform(step / total_steps)
        lr_multiplier = cosine_with_warmup(
            step, StepSchedule(total_steps), _PRETRAINING_WARMUP_FRACTION
        )
        adamw.param_groups[0]["lr"] = config.pretrain.lr * lr_multiplier
        loss = F.cross_entropy(model(images.to(device)), labels.to(device), label_smoothing=0.1)
        _update_parameters(muon, adamw, loss, lr_multiplier)
    return backbone.cpu().state_dict()


def _measure_step_seconds(
    config: Config, image_directory: Path, channels: int, thread_count: int
) -> float:
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    model = BaselineModel(config.model, channels).to(select_device())
    steps = _iter_training_steps(model, config.with_values({"train.episodes": 4}), image_directory)
    end_times = [time.time() for _ in steps]
    torch.set_num_threads(original_thread_count)
    return (end_times[-1] - end_times[0]) / (len(end_times) - 1)


def run_baseline_search(
    inputs: ResolvedInputs, image_directory: Path, seconds: float, *, use_pretraining: bool
) -> BaselineSearchResult:
    """Search `inputs.space` for `seconds`, on the images in `image_directory`/{train,val}/CLASS."""
    allocation, channels = allocate_local_resources(inputs), inputs.dataset.channels
    reference = Config.from_values(inputs.space.reference)
    # Not counted in `seconds`, since a user would know the step time from an earlier run.
    step_seconds = _measure_step_seconds(
        reference, image_directory, channels, allocation.cpus_per_trial
    )
    deadline, backbone_state_dict = time.time() + seconds, None
    if use_pretraining:
        backbone_state_dict = _pretrain_backbone(
            reference, image_directory, channels, _PRETRAINING_TIME_FRACTION * seconds
        )
    trial_seconds = _TRAINING_TIME_FRACTION * (deadline - time.time()) / _FULL_TRIALS_PER_WORKER
    episode_count = max(MAX_RESOURCE, int(trial_seconds / step_seconds))
    validation_episode_count = max(5, episode_count // _TRAINING_EPISODES_PER_VALIDATION_EPISODE)
    space = inputs.space.with_overrides(
        {"train.episodes": episode_count, "eval.episodes": validation_episode_count}
    )
    with (
        tempfile.TemporaryDirectory() as storage_directory,
        start_local_ray(allocation.cpus_per_node, allocation.gpus_per_node),
    ):
        trainable = tune.with_parameters(
            _run_trial,
            image_directory=image_directory,
            channels=channels,
            backbone_state_dict=backbone_state_dict,
        )
        resources = {"cpu": allocation.cpus_per_trial, "gpu": allocation.gpus_per_trial}
        tracking_uri = f"sqlite:///{storage_directory}/mlflow.db"
        results: Any = tune.Tuner(
            tune.with_resources(trainable, resources),
            tune_config=tune.TuneConfig(
                search_alg=OptunaSearch(
                    partial(_sample_tune_config, space),
                    metric="score",
                    mode="max",
                    points_to_evaluate=[space.get_reference_params()],
                    seed=reference.seed,
                ),
                scheduler=ASHAScheduler(
                    "resource_step", "score", "max", max_t=MAX_RESOURCE, reduction_factor=3
                ),
                num_samples=-1,
                time_budget_s=deadline - time.time(),
            ),
            run_config=tune.RunConfig(
                storage_path=storage_directory,
                callbacks=[MLflowLoggerCallback(tracking_uri, experiment_name="baseline")],
                verbose=0,
            ),
        ).fit()
        scored = [result for result in results if result.metrics and "score" in result.metrics]
        best = max(scored, key=lambda r: (r.metrics["resource_step"], r.metrics["score"]))
        state_dict = torch.load(Path(best.checkpoint.path, _WEIGHTS_FILE), map_location="cpu")
    best_config = Config.from_values(json.loads(best.config["values"]))
    return BaselineSearchResult(best_config, state_dict, len(scored))
