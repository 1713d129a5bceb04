"""The model interface that training, evaluation and prediction depend on."""

import threading
from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from fsl_models.backbones.base import Backbone

Features = list[Tensor]
"""Per-image features. The first dimension of every tensor indexes the images."""

ModelInputs = Tensor | list[Tensor]
"""A batch of images or, for a frozen backbone, the feature maps that it returned for them."""

AdaptedState = list[Tensor]
"""The result of adapting to a support set, such as class prototypes. All values are finite."""

FUNCTIONAL_CALL_LOCK = threading.Lock()
"""For `functional_call`, which replaces a module's parameters while model servers use threads."""


class Embedding(NamedTuple):
    """The features of a batch of images, for use as support images and as queries."""

    as_support: Features
    as_query: Features


class FewShotModel(nn.Module, ABC):
    """Base class of all few-shot classifiers.

    Training calls `loss`. Inference has three stages, so that each result can be reused:

        support = model.embed(support_images).as_support
        state = model.adapt(support, support_labels, way)
        log_probabilities = model.score(state, model.embed(query_images).as_query)

    The model stores nothing about an episode: `adapt` returns it instead. Images are float
    tensors [n, channels, height, width] in [-1, 1]. Labels are int64 tensors [n] in [0, way).
    """

    backbone: Backbone

    layers: int
    """The number of output layers: the last backbone blocks whose feature maps are used."""

    has_cacheable_embeddings: bool
    """Whether `embed` runs the backbone, so that its eval-mode result is worth caching."""

    mirror: bool = False
    """Whether eval mode averages the feature maps of each image and its horizontal flip."""

    fixed_way: int | None = None
    """The only way that `adapt` and `loss` accept, or None for any. They raise ModelError for
    another. Such a model has an output for each label, so it depends on the order of the classes.
    """

    supports_cuda_graph: bool = False
    """Whether all computation after the backbone can be captured in a CUDA graph.

    This covers `embed`, `adapt`, `score`, `loss` and their backward passes, provided that the
    caller passes `max_shot`. A captured graph is valid only for the same `way` and `max_shot`.
    """

    supports_vmap: bool = False
    """Whether `torch.func.vmap` can batch `adapt` and `score` over episodes.

    This holds in eval mode without gradients, for batched features and shared labels.
    """

    @abstractmethod
    def embed(self, images: ModelInputs) -> Embedding:
        """Compute the per-image features, which do not depend on labels.

        Args:
            images: Images [n, channels, height, width], or a frozen backbone's feature maps.

        Returns:
            The support features and the query features of all n images.
        """

    @abstractmethod
    def adapt(
        self, support: Features, labels: Tensor, way: int, max_shot: int | None = None
    ) -> AdaptedState:
        """Fit a classifier to a support set.

        Args:
            support: The `as_support` features of n images.
            labels: Their labels [n], in any order. Every class needs at least one image, and
                classes may have different numbers of images. The order affects only `snail`.
            way: The number of classes.
            max_shot: The number of images in the largest class. Some tensor shapes depend on it,
                so CUDA graph capture requires it. If None, it may be computed from `labels`,
                which synchronizes with the GPU.

        Returns:
            The state to pass to `score`.
        """

    @abstractmethod
    def score(self, state: AdaptedState, queries: Features) -> Tensor:
        """Classify queries, each independently of the others.

        Args:
            state: The result of `adapt`.
            queries: The `as_query` features of the query images.

        Returns:
            Log-probabilities [queries, way].
        """

    @abstractmethod
    def loss(
        self,
        images: ModelInputs,
        support_labels: Tensor,
        query_labels: Tensor,
        way: int,
        max_shot: int | None = None,
    ) -> Tensor:
        """Compute the training loss of one episode.

        Args:
            images: The support images followed by the query images, or their feature maps.
            support_labels: Labels [support images].
            query_labels: Labels [query images].
            way: The number of classes.
            max_shot: The number of support images in the largest class, as for `adapt`.

        Returns:
            A scalar. If the model has diverged, it is not finite, and nothing is raised.
        """

    @abstractmethod
    def diagnostics(self, state: AdaptedState) -> dict[str, float]:
        """Compute metrics to log with the validation accuracy.

        Args:
            state: The result of `adapt`.

        Returns:
            Metric values by name.
        """
