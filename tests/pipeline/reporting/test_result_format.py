"""docs/result-format.md against the TypedDicts of result.json."""

import re
from typing import is_typeddict

from pipeline.schemas import result
from tests.support import ROOT

TYPES_BY_SECTION = {
    "Top level": [result.RunResult, result.TrainingResult, result.SearchResultData],
    "Dataset": [result.DatasetIdentity],
    "Model": [result.ModelEntry, result.BestModelEntry, result.ImageReview],
    "Suspect label": [result.SuspectLabel],
    "Shot score": [result.ShotScore],
    "Score": [result.ScoreSummary, result.ImageAccuracy],
    "Difference": [result.PairedDifference],
    "Confusion": [result.Confusion],
    "Calibration": [result.TaskCalibration, result.Calibration],
    "Validation samples": [result.ValidationEpisodes],
    "Finalist": [result.FinalistEntry],
    "Grid point": [result.GridPointEntry],
    "Trial": [result.TrialEntry],
    "Attempt": [result.AttemptEntry],
    "Validation": [result.ValidationEntry],
}


def test_every_typed_dict_has_a_section():
    documented_types = {type_ for types in TYPES_BY_SECTION.values() for type_ in types}
    assert documented_types == set(filter(is_typeddict, vars(result).values()))


def test_each_section_lists_exactly_the_keys_of_its_types():
    sections = (ROOT / "docs/result-format.md").read_text().split("\n## ")[1:]
    documented_keys = {
        section.partition("\n")[0]: set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE))
        for section in sections
    }
    expected_keys = {
        title: {key for type_ in types for key in type_.__annotations__}
        for title, types in TYPES_BY_SECTION.items()
    }
    expected_keys["Top level"].add("format_version")
    assert documented_keys == expected_keys
