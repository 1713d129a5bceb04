"""The base class of all heads, including plug-ins."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.plugins import Hyperparameter


class Head(nn.Module, ABC):
    """A few-shot classifier for the feature maps of one output layer.

    A subclass defines `as_support`, `adapt` and `similarity`, which are called like this:

        state = head.adapt(head.as_support(support_maps), labels, way)
        logits = scale * head.similarity(state, head.as_query(query_maps))

    Evaluation caches the results of `as_support` and `as_query` across episodes, so they should
    do all the work that does not depend on labels. A head must not store anything about an
    episode in its attributes.

    Args:
        channels: The number of channels of the input feature maps.
        options: The model configuration.

    Attributes:
        log_scale: The log of the factor that `forward` applies; initially `log(model.scale)`.
        use_mean: Whether `model.reduce` asks for a mean, not a sum, over descriptors or dimensions.
    """

    hyperparameters: ClassVar[Mapping[str, Hyperparameter]] = {}
    """A plug-in's own keys, `head.NAME`. Its constructor gets each as the argument NAME."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(
            torch.tensor(math.log(options.scale)), requires_grad=options.learn_scale
        )
        self.use_mean = options.reduce == "mean"

    @abstractmethod
    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Compute the features of support images, each independently of the others.

        Args:
            feature_maps: A batch [n, channels, h, w], in float32 or bf16.

        Returns:
            Features [n, ...] for `adapt`.
        """

    def as_query(self, feature_maps: Tensor) -> Tensor:
        """Compute the features of query images. The default is `as_support`.

        Args:
            feature_maps: A batch [n, channels, h, w], in float32 or bf16.

        Returns:
            Features [n, ...] for `similarity`.
        """
        return self.as_support(feature_maps)

    @abstractmethod
    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Fit the classifier to a support set.

        Args:
            support: The `as_support` features [n, ...].
            labels: Labels [n] in [0, way), in any order. Every class has at least one image, and
                classes may have different numbers of images.
            way: The number of classes.

        Returns:
            A list of finite tensors, whose length is the same on every call.
        """

    @abstractmethod
    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        """Score each query against each class, independently of the other queries.

        Args:
            state: The result of `adapt`.
            queries: The `as_query` features [queries, ...].

        Returns:
            Unscaled logits [queries, way]. The default `model.scale` suits a range of about
            [-1, 1].
        """

    def forward(self, state: AdaptedState, queries: Tensor) -> Tensor:
        """Return logits [queries, way]: `similarity` times the logit scale."""
        return self.log_scale.exp() * self.similarity(state, queries)

    def penalty(self, state: AdaptedState) -> Tensor | float:
        """Compute a regularization term for the training loss.

        Args:
            state: The result of `adapt`.

        Returns:
            A scalar; 0 by default.
        """
        return 0.0

    def diagnostics(self, state: AdaptedState) -> dict[str, float]:
        """Compute metrics to log at each validation.

        Args:
            state: The result of `adapt` for the last validation episode.

        Returns:
            Metric values by name. The logged names get the suffix `/blockN`.
        """
        return {"logit_scale": self.log_scale.exp().item()}


class PaddedSupportHead(Head):
    """A head whose `adapt` pads every class to the size of the largest, with `group_by_class`.

    Its tensor shapes depend on the labels, so its `adapt` also receives that size.
    """

    @abstractmethod
    def adapt(
        self, support: Tensor, labels: Tensor, way: int, max_shot: int | None = None
    ) -> AdaptedState:
        """Fit the classifier to a support set, like `Head.adapt`.

        Args:
            support: The `as_support` features [n, ...].
            labels: Labels [n] in [0, way).
            way: The number of classes.
            max_shot: The number of images in the largest class. If it is given, this method
                must not synchronize with the GPU.

        Returns:
            A list of finite tensors, whose length is the same on every call.
        """
