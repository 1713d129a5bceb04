"""Helpers for tests of a study without workers."""

from pipeline.schemas.config import SCHEMA
from pipeline.schemas.run_directory import RunDirectory
from pipeline.schemas.validation_record import MAX_RESOURCE, ValidationRecord
from pipeline.tuning.study import Study
from pipeline.tuning.study_storage import StudyStorage
from search_spaces import load_space

LEARNING_RATE_SPACE = "reference: {train.lr: 0.0001}\nsearch: {train.lr: {log: [0.00001, 0.1]}}"


def open_study(directory, space_yaml=LEARNING_RATE_SPACE):
    """Create the study in `directory`, or load it as a resumed search does."""
    (space_file := directory / "space.yaml").write_text(space_yaml)
    space = load_space(str(space_file), SCHEMA)
    return Study(StudyStorage(RunDirectory(directory), plan_id="test"), space)


def make_validation(score, resource_step=MAX_RESOURCE):
    return ValidationRecord(resource_step, resource_step, score, {}, seconds=1, timestamp=0)
