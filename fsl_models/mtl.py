"""MTL, meta-transfer learning with hard tasks (Sun et al., 2019)."""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from fsl_models.backbones.base import Backbone
from fsl_models.heads.base import Head
from fsl_models.interface import FUNCTIONAL_CALL_LOCK, AdaptedState, ModelInputs
from fsl_models.metric import MetricModel
from fsl_models.options import ModelOptions
from fsl_models.tensors import (
    LOG_ZERO,
    compute_class_weights,
    flatten_channels_last,
    l2_normalize,
    upcast_to_fp32,
)


class MTLHead(Head):
    """Trains a linear classifier from zero on each support set, by gradient descent."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.inner_steps, self.inner_lr = options.inner_steps, options.inner_lr

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return L2-normalized vectors [n, h * w * c]."""
        return l2_normalize(upcast_to_fp32(flatten_channels_last(feature_maps)))

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        """Fit the classifier [way, d]."""
        is_allowed = torch.ones(len(labels), way, dtype=torch.bool, device=labels.device)
        return [self.fit_classifier(support, labels, is_allowed)]

    def fit_classifier(self, support: Tensor, labels: Tensor, is_allowed: Tensor) -> Tensor:
        """Minimize the sum over classes of the mean cross-entropy, by gradient descent.

        The classifier stays in the span of the support, so each step needs only its Gram matrix.
        The logit scale is not applied, because a growing one would make the steps unstable.

        Args:
            support: Vectors [n, d].
            labels: Their labels [n].
            is_allowed: [n, way], the classes of each image's task. A row that allows only the
                image's own class has no effect.

        Returns:
            The classifier [way, d].
        """
        way = is_allowed.shape[1]
        step_sizes = self.inner_lr * compute_class_weights(labels, way, support.dtype).sum(0)
        targets, gram = F.one_hot(labels, way), support @ support.T
        coefficients = support.new_zeros(is_allowed.shape)
        for _ in range(self.inner_steps):
            probabilities = (gram @ coefficients).masked_fill(~is_allowed, LOG_ZERO).softmax(1)
            coefficients = coefficients - step_sizes[:, None] * (probabilities - targets)
        return coefficients.T @ support

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        (classifier,) = state
        return queries @ classifier.T


class MTLModel(MetricModel):
    """Learns a scale for each of the backbone's 2-D kernels, and a shift for each of its biases."""

    def __init__(
        self,
        backbone: Backbone,
        build_head: Callable[[int, ModelOptions], Head],
        options: ModelOptions,
    ) -> None:
        super().__init__(backbone, build_head, options)
        self.task_way, self.uses_hard_tasks = options.task_way, options.hard_tasks
        parameters = dict(backbone.named_parameters())
        self._kernel_sizes = {n: len(p) * p.shape[1] for n, p in parameters.items() if p.ndim == 4}
        self._bias_sizes = {n: p.numel() for n, p in parameters.items() if n.endswith("bias")}
        # Each is one vector, because the trainer applies weight decay to matrices.
        self.kernel_scales = nn.Parameter(torch.ones(sum(self._kernel_sizes.values())))
        self.bias_shifts = nn.Parameter(torch.zeros(sum(self._bias_sizes.values())))

    def _call_backbone(self, images: Tensor) -> list[Tensor]:
        scales = self.kernel_scales.split(list(self._kernel_sizes.values()))
        shifts = self.bias_shifts.split(list(self._bias_sizes.values()))
        with FUNCTIONAL_CALL_LOCK:
            weights = dict[str, Tensor](self.backbone.named_parameters())
            for name, scale in zip(self._kernel_sizes, scales, strict=True):
                weights[name] = weights[name] * scale.view(len(weights[name]), -1, 1, 1)
            for name, shift in zip(self._bias_sizes, shifts, strict=True):
                weights[name] = weights[name] + shift.view(weights[name].shape)
            outputs: list[Tensor] = functional_call(self.backbone, weights, (images, self.layers))
        return outputs

    def loss(
        self,
        images: ModelInputs,
        support_labels: Tensor,
        query_labels: Tensor,
        way: int,
        max_shot: int | None = None,
    ) -> Tensor:
        """Return the mean cross-entropy of the episode's tasks, plus that of its hard task.

        With `model.hard_tasks`, the classes are divided into tasks of about `eval.way`. The hard
        task consists of the `eval.way` classes that had the highest loss in their own tasks.
        """
        if not self.uses_hard_tasks or way < 2 * self.task_way:
            return super().loss(images, support_labels, query_labels, way, max_shot)
        features = [
            (cast("MTLHead", head), head.as_support(feature_maps))
            for head, feature_maps in self._compute_head_inputs(images)
        ]

        def compute_query_losses(task_indices: Tensor) -> Tensor:
            """Return the losses [queries], given the index of each class's task [way]."""
            is_same_task, logits = task_indices[:, None] == task_indices, []
            for head, vectors in features:
                support, queries = vectors.split([len(support_labels), len(query_labels)])
                classifier = head.fit_classifier(
                    support, support_labels, is_same_task[support_labels]
                )
                head_logits = head([classifier], queries)
                logits.append(head_logits.masked_fill(~is_same_task[query_labels], LOG_ZERO))
            return F.nll_loss(self._fuse_logits(logits), query_labels, reduction="none")

        classes = torch.arange(way, device=query_labels.device)
        losses = compute_query_losses(classes % (way // self.task_way))
        class_losses = compute_class_weights(query_labels, way, losses.dtype) @ losses.detach()
        is_hard = class_losses.argsort(descending=True).argsort() < self.task_way
        # Every other class is alone in its task, and so has a loss of zero.
        hard_losses = compute_query_losses(classes.masked_fill(is_hard, -1))
        return losses.mean() + hard_losses.sum() / is_hard[query_labels].sum()
