"""Choosing a model's registered name: `DATASET[-N][-5way-5shot][-contaminated]`.

N distinguishes unrelated collections whose directories have the same name.
"""

import re
from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

from pipeline.schemas.result import RunResult

_NAME_SUFFIX = re.compile(r"(?:-(?P<number>\d+))?(?:-\d+way-\d+shot)?(?:-contaminated)?")


class ModelName(NamedTuple):
    """The parts of a registered name."""

    dataset: str
    task_suffix: str
    number: int = 1

    def __str__(self) -> str:
        return self.dataset + (f"-{self.number}" if self.number > 1 else "") + self.task_suffix


def get_default_name(result: RunResult) -> ModelName:
    """Return the name for the dataset and task. Contaminated models get their own."""
    dataset = re.sub(r"[^\w.]+", "-", result["dataset"]["name"]).strip("-.") or "images"
    validation, suffix = result["best"]["validation"], ""
    if result["protocol"] != "closed set":
        suffix += f"-{validation['way']}way-{validation['shot']}shot"
    if result["best"]["contaminated"]:
        suffix += "-contaminated"
    return ModelName(dataset, suffix)


def parse_collection_number(registered_name: str, dataset: str) -> int | None:
    """Return N if `registered_name` is a name of `dataset` for any task, and otherwise None."""
    if not registered_name.startswith(dataset):
        return None
    match = _NAME_SUFFIX.fullmatch(registered_name.removeprefix(dataset))
    return int(match["number"] or 1) if match else None


def choose_name(default_name: ModelName, is_same_collection: Mapping[str, bool]) -> ModelName:
    """Return `default_name` with the number that the collection has, or else the first unused one.

    Args:
        default_name: The result of `get_default_name`.
        is_same_collection: For each existing name of the dataset, whether its champion is from
            the new model's collection.
    """
    numbers = {
        name: number
        for name in is_same_collection
        if (number := parse_collection_number(name, default_name.dataset))
    }
    for number in sorted(numbers[name] for name in numbers if is_same_collection[name]):
        # Release 0.1 may have given this number's name for the task to another collection.
        if is_same_collection.get(str(name := default_name._replace(number=number)), True):
            return name
    unused_number = next(number for number in count(1) if number not in numbers.values())
    return default_name._replace(number=unused_number)
