"""Accuracies that papers report, and the conditions under which a result is comparable."""

from typing import NamedTuple

from pipeline.reporting.formatting import is_closed_set
from pipeline.schemas.config import Config
from pipeline.schemas.result import BestModelEntry, SearchResultData

LMPNET_CITATION = (
    "“Local descriptor-based multi-prototype network for few-shot learning”, Pattern Recognition, "
    "2021, which tests on 10,000 episodes and tabulates the other methods"
)
THESIS_CITATION = (
    "Yejin Joo, “Adaptive Layerwise Prototype Networks”, master's thesis, Seoul National "
    "University, 2020, which does not state its class split or its training"
)
PROTONET_CITATION = "Snell, Swersky and Zemel, “Prototypical networks for few-shot learning”, 2017"
LEADERBOARD_CITATION = "Yaoyao Liu's few-shot classification leaderboard, which links to the paper"
PUBLISHED_SHOTS = (1, 5)


class PublishedResult(NamedTuple):
    """A method's test accuracies in percent, with the citation of their source."""

    method: str
    one_shot: float
    five_shot: float
    source: str = LMPNET_CITATION

    def get_accuracy(self, shot: int) -> float:
        """Return the accuracy at one of `PUBLISHED_SHOTS`."""
        return {1: self.one_shot, 5: self.five_shot}[shot]


class BenchmarkTask(NamedTuple):
    """The settings that a comparable result must share with a paper."""

    dataset: str
    """A dataset has a benchmark's exact name only if it is complete and has the published split."""
    way: int
    image_size: int


# A result's `method` is one of these names, optionally followed by a comma and its setting.
_METHODS_BY_HEAD = {
    "lmpnet": "LMPNet",
    "protonet": "ProtoNet",
    "matching": "Matching Nets",
    "relation": "Relation Net",
    "covamnet": "CovaMNet",
    "gnn": "GNN",
    "maml": "MAML",
    "mtl": "MTL",
    "shot_free": "Shot-free",
    "variational": "Variational",
}
_RESULTS_BY_TASK = {
    BenchmarkTask("miniimagenet", 5, 84): [
        PublishedResult("LMPNet, ResNet-12", 62.74, 80.23),
        PublishedResult("LMPNet, Conv-4", 49.87, 68.81),
        PublishedResult("CovaMNet", 51.19, 67.65),
        PublishedResult("GNN", 50.33, 66.41),
        PublishedResult("Relation Net", 50.44, 65.32),
        PublishedResult("MAML", 48.70, 63.11),
        PublishedResult("Matching Nets", 43.56, 55.31),
        PublishedResult("ProtoNet, trained with more than 5 ways", 49.42, 68.20, PROTONET_CITATION),
        PublishedResult("Layerwise prototypes", 50.14, 66.30, THESIS_CITATION),
        PublishedResult("ProtoNet, the thesis's own run", 48.32, 66.93, THESIS_CITATION),
        PublishedResult("MTL, ResNet-12", 61.2, 75.5, LEADERBOARD_CITATION),
        PublishedResult("Shot-free, ResNet-12", 60.71, 77.64, LEADERBOARD_CITATION),
        PublishedResult("Shot-free, Conv-4", 49.07, 65.73, LEADERBOARD_CITATION),
        PublishedResult("Variational, ResNet-12", 61.23, 77.69, LEADERBOARD_CITATION),
        PublishedResult("Variational, Conv-4", 57.15, 71.54, LEADERBOARD_CITATION),
    ],
    BenchmarkTask("miniimagenet", 20, 84): [PublishedResult("LMPNet, Conv-4", 29.03, 40.12)],
    BenchmarkTask("tieredimagenet", 5, 84): [
        PublishedResult("LMPNet, ResNet-12", 70.21, 79.45),
        PublishedResult("LMPNet, Conv-4", 47.50, 72.65),
        PublishedResult("Relation Net", 54.48, 71.31),
        PublishedResult("MAML", 51.67, 70.30),
        PublishedResult("ProtoNet", 48.58, 69.57),
    ],
    BenchmarkTask("stanford_dogs", 5, 84): [
        PublishedResult("LMPNet, ResNet-12", 61.89, 68.21),
        PublishedResult("LMPNet, Conv-4", 51.17, 64.06),
        PublishedResult("CovaMNet", 49.10, 63.04),
        PublishedResult("GNN", 46.98, 62.27),
        PublishedResult("ProtoNet", 37.59, 48.19),
        PublishedResult("Matching Nets", 35.80, 47.50),
    ],
    BenchmarkTask("stanford_cars", 5, 84): [
        PublishedResult("LMPNet, ResNet-12", 68.31, 80.27),
        PublishedResult("LMPNet, Conv-4", 62.52, 78.44),
        PublishedResult("CovaMNet", 56.65, 71.33),
        PublishedResult("GNN", 55.85, 71.25),
        PublishedResult("ProtoNet", 40.90, 52.93),
        PublishedResult("Matching Nets", 34.80, 44.70),
    ],
    BenchmarkTask("cub200_2010", 5, 84): [
        PublishedResult("LMPNet, ResNet-12", 65.59, 68.19),
        PublishedResult("LMPNet, Conv-4", 53.50, 66.60),
        PublishedResult("CovaMNet", 52.42, 63.76),
        PublishedResult("GNN", 51.83, 63.69),
        PublishedResult("Matching Nets", 45.30, 59.50),
        PublishedResult("ProtoNet", 37.36, 45.28),
    ],
    BenchmarkTask("omniglot", 20, 28): [
        PublishedResult("ProtoNet, trained 60-way", 96.0, 98.9, PROTONET_CITATION)
    ],
    BenchmarkTask("omniglot", 20, 64): [
        PublishedResult("Layerwise prototypes", 96.29, 98.87, THESIS_CITATION),
        PublishedResult("ProtoNet, the thesis's own run", 95.12, 98.09, THESIS_CITATION),
    ],
}


def get_comparable_results(result: SearchResultData) -> list[PublishedResult]:
    """Return the published results for the same dataset, class split and way.

    Results on larger images are included and labeled with their size, because smaller images give
    this run no advantage. A closed set or a timm backbone has no comparable result.
    """
    if is_closed_set(result) or _uses_timm_backbone(result):
        return []
    way, image_size = result["best"]["test"]["way"], result["best"]["config"]["data.size"]
    return _find_task_results(BenchmarkTask(result["dataset"]["name"], way, image_size))


def find_method_results(dataset_name: str, config: Config) -> list[PublishedResult]:
    """Return the results of `get_comparable_results` that are for the method of `config`."""
    model = config.model
    method = _METHODS_BY_HEAD.get(model.head)
    if model.layers > 1:
        method = "Layerwise prototypes" if model.head == "protonet" else None
    task = BenchmarkTask(dataset_name, config.eval.way, config.data.size)
    results = [] if model.uses_timm_backbone else _find_task_results(task)
    return [published for published in results if published.method.partition(",")[0] == method]


def _find_task_results(own_task: BenchmarkTask) -> list[PublishedResult]:
    return [
        published
        if task.image_size == own_task.image_size
        else published._replace(method=f"{published.method}, at {task.image_size} px")
        for task, task_results in _RESULTS_BY_TASK.items()
        if (task.dataset, task.way) == (own_task.dataset, own_task.way)
        and task.image_size >= own_task.image_size
        for published in task_results
    ]


def explain_missing_baselines(result: SearchResultData) -> str:
    """Return a sentence on why `get_comparable_results` is empty."""
    if _uses_timm_backbone(result):
        return "No published result is shown: those papers' models used no external training data."
    tasks = [
        f"{task.way}-way at {task.image_size} px"
        for task in _RESULTS_BY_TASK
        if task.dataset == result["dataset"]["name"]
    ]
    if tasks:
        return f"No published result is shown: the available ones are for {' and '.join(tasks)}."
    return "No published result is available for this dataset and split."


def _uses_timm_backbone(result: SearchResultData) -> bool:
    entries = [entry for entry in (result["best"], result["reference"]) if entry]
    return any(Config.from_values(entry["config"]).model.uses_timm_backbone for entry in entries)


def describe_setup_differences(best: BestModelEntry) -> list[str]:
    """Return one paragraph for each way in which the winner's setup differs from the papers'."""
    config = best["config"]
    tests = [test for test in (best["test"], best["other_shot"]) if test]
    episodes = " and ".join(f"{test['episodes']:,} {test['shot']}-shot" for test in tests)
    training = f"{config['train.episodes']:,} episodes"
    if epochs := config["pretrain.epochs"]:
        training = f"{epochs:g} epochs of supervised classification and then {training}"
    augmentation = "" if config["train.augment"] == "none" else ", with augmentation"
    views = " It averages each image with its flip." if config["model.mirror"] else ""
    return [
        f"The winner has the {config['model.head']} head on {config['model.backbone']}, at "
        f"{config['data.size']} px. It was trained for {training}{augmentation}.{views} Published "
        "models usually train for tens of thousands of episodes or more.",
        f"The same model is tested at every shot. It was trained {config['train.way']}-way "
        f"{config['train.shot']}-shot, and selected on {config['eval.shot']}-shot validation.",
        f"It was tested on {episodes} episodes, with {config['eval.query']} queries of each class.",
        "Queries are scored independently. Some published results (MAML, Relation Net) are "
        "transductive: batch norm uses all of an episode's queries.",
        "Classes, splits and image counts were checked, but not pixels. A copy that was cropped "
        "to the object, or recompressed, scores differently.",
    ]
