"""The interface of a protocol: how a job is trained, validated, tested and finalized."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from fsl_models.interface import FewShotModel
from pipeline.data.episodes import ALL_EPISODES, EpisodeShard
from pipeline.evaluation.scores import Score
from pipeline.models.factory import StateDict
from pipeline.schemas.result import Calibration, ImageReview, ProtocolName
from pipeline.schemas.support_set import SupportSet
from pipeline.training.job import TrainingJob
from pipeline.training.trainer import EpisodeSource, load_trained_models

if TYPE_CHECKING:
    from data_prep import Split


class FinalModel(NamedTuple):
    """The parts of the model that a run saves."""

    state_dict: StateDict
    calibration: Calibration
    support: SupportSet | None
    review: ImageReview | None = None


class TrainingProtocol(EpisodeSource):
    """One job's protocol. The methods that this class adds require finished training."""

    name: ProtocolName

    def __init__(self, job: TrainingJob) -> None:
        self.job = job

    @property
    def max_shard_count(self) -> int:
        """Into how many shards `score_validation` and `score_test` can be divided."""
        return 1

    def load_trained_models(self, device: torch.device) -> list[FewShotModel]:
        """Return the job's `model_count` models, with the weights that its checkpoint keeps."""
        return load_trained_models(self.job, self.model_count, device)

    @abstractmethod
    def score_validation(self, device: torch.device, shard: EpisodeShard = ALL_EPISODES) -> Score:
        """Return the score that selects the winner among the finalists."""

    @abstractmethod
    def score_test(
        self, test_split: Split, device: torch.device, shard: EpisodeShard = ALL_EPISODES
    ) -> Score:
        """Return the reported score, on data that did not influence the selection."""

    def merge_scores(self, shard_scores: Sequence[Score]) -> Score:
        """Combine the scores of all shards, in order."""
        (score,) = shard_scores
        return score

    def score_other_shot(self, test_split: Split, device: torch.device) -> Score | None:
        """Return the test score at the other standard shot, if the protocol has one."""
        return None

    @abstractmethod
    def fit_final_model(self, test_score: Score, device: torch.device) -> FinalModel:
        """Return the model to save, given the result of `score_test`."""
