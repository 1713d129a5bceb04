"""MAML and Meta-SGD, which fine-tune the backbone on each support set."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fsl_models.backbones.base import Backbone
from fsl_models.interface import (
    FUNCTIONAL_CALL_LOCK,
    AdaptedState,
    Embedding,
    Features,
    FewShotModel,
    ModelInputs,
)
from fsl_models.neck import Neck
from fsl_models.options import ModelOptions
from fsl_models.support_norm import SupportNorm, patch_conv_blocks
from fsl_models.tensors import compute_class_weights, flatten_channels_last, upcast_to_fp32


class MAML(FewShotModel):
    """Model-Agnostic Meta-Learning (Finn et al., 2017).

    The linear classifier is initialized to zero in every episode, so the model works with any
    way, image size and class order. The adapted state consists of the mean support feature [d],
    the classifier [way, d], the adapted backbone weights and the batch norm statistics.
    """

    has_cacheable_embeddings = False
    layers = 1

    def __init__(self, backbone: Backbone, options: ModelOptions) -> None:
        super().__init__()
        patch_conv_blocks(backbone)
        self.backbone = backbone
        self.neck: nn.Module = Neck(backbone.widths[-1], grid_size=options.grid)
        # The log of the classifier's inner-loop learning rate.
        self.log_scale = nn.Parameter(
            torch.tensor(math.log(options.scale)), requires_grad=options.learn_scale
        )
        self.inner_steps = options.inner_steps
        self.inner_lr = options.inner_lr
        self.first_order = options.first_order
        self._weight_names = [name for name, p in backbone.named_parameters() if p.requires_grad]

    def get_inner_lrs(self, weights: list[Tensor]) -> Sequence[Tensor | float]:
        """Return the inner-loop learning rate for each backbone tensor in `weights`."""
        return [self.inner_lr] * len(weights)

    def _get_initial_weights(self) -> list[Tensor]:
        with FUNCTIONAL_CALL_LOCK:
            return [self.backbone.get_parameter(name) for name in self._weight_names]

    def _extract_features(self, weights: list[Tensor], images: Tensor, norm: SupportNorm) -> Tensor:
        """Run the backbone with `weights`, and return features [n, d] divided by sqrt(d)."""
        weights_by_name = dict(zip(self._weight_names, weights, strict=True))
        with FUNCTIONAL_CALL_LOCK, norm:
            (feature_maps,) = functional_call(self.backbone, weights_by_name, (images,))
        features = upcast_to_fp32(flatten_channels_last(self.neck(feature_maps)))
        return features / math.sqrt(features.shape[1])

    def embed(self, images: ModelInputs) -> Embedding:
        """Return the images unchanged, because the backbone weights depend on the support set."""
        assert isinstance(images, Tensor)
        return Embedding([images], [images])

    def adapt(
        self, support: Features, labels: Tensor, way: int, max_shot: int | None = None
    ) -> AdaptedState:
        is_meta_training = self.training and torch.is_grad_enabled()
        # The fused attention kernels have no second derivative.
        with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            # Autograd cannot save tensors that were created in inference mode; clones are fine.
            images, labels = support[0].clone(), labels.clone()
            class_weights = compute_class_weights(labels, way, images.dtype)
            classifier, weights = self._run_inner_loop(
                images, labels, class_weights, is_meta_training
            )
        with torch.set_grad_enabled(is_meta_training):
            norm = SupportNorm(record_statistics=True)
            support_mean = class_weights.mean(0) @ self._extract_features(weights, images, norm)
        state = [support_mean, classifier, *weights, *norm.statistics]
        return state if is_meta_training else [tensor.detach() for tensor in state]

    def _run_inner_loop(
        self, images: Tensor, labels: Tensor, class_weights: Tensor, is_meta_training: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Run gradient descent on the class-balanced cross-entropy of the support set.

        Returns:
            The classifier [way, d] and the adapted backbone weights.
        """
        way = len(class_weights)
        weights = self._get_initial_weights()
        inner_lrs, classifier_lr = self.get_inner_lrs(weights), self.log_scale.exp()
        if not is_meta_training:
            weights = [weight.detach().requires_grad_() for weight in weights]
        second_order = is_meta_training and not self.first_order
        sample_weights, classifier = class_weights.mean(0), None
        for _ in range(self.inner_steps):
            features = self._extract_features(weights, images, SupportNorm())
            features = features - sample_weights @ features
            if classifier is None:
                # The first step from a zero classifier. The backbone's gradient is zero in it.
                classifier = classifier_lr * class_weights @ features
            logits = features @ classifier.T
            logit_gradient = sample_weights[:, None] * (logits.softmax(1) - F.one_hot(labels, way))
            if not second_order:
                logit_gradient = logit_gradient.detach()
            gradients = torch.autograd.grad(
                features,
                weights,
                logit_gradient @ classifier,
                retain_graph=is_meta_training,
                create_graph=second_order,
                materialize_grads=True,
            )
            classifier_gradient = logit_gradient.T @ (
                features if second_order else features.detach()
            )
            classifier = classifier - classifier_lr * way * classifier_gradient
            weights = [
                weight - lr * gradient
                for weight, lr, gradient in zip(weights, inner_lrs, gradients, strict=True)
            ]
        assert classifier is not None
        return classifier, weights

    def score(self, state: AdaptedState, queries: Features) -> Tensor:
        support_mean, classifier, *tensors = state
        weight_count = len(self._weight_names)
        norm = SupportNorm(support_statistics=tensors[weight_count:])
        features = self._extract_features(tensors[:weight_count], queries[0], norm)
        return ((features - support_mean) @ classifier.T).log_softmax(1)

    def loss(
        self,
        images: ModelInputs,
        support_labels: Tensor,
        query_labels: Tensor,
        way: int,
        max_shot: int | None = None,
    ) -> Tensor:
        assert isinstance(images, Tensor)
        support, queries = images.split([len(support_labels), len(query_labels)])
        state = self.adapt([support], support_labels, way)
        return F.nll_loss(self.score(state, [queries]), query_labels)

    def diagnostics(self, state: AdaptedState) -> dict[str, float]:
        """Return the classifier's learning rate, and the relative norm of the backbone update."""
        initial_weights = self._get_initial_weights()
        updates = [
            adapted - initial for adapted, initial in zip(state[2:], initial_weights, strict=False)
        ]
        relative_norm = nn.utils.get_total_norm(updates) / nn.utils.get_total_norm(initial_weights)
        return {
            "classifier_rate": self.log_scale.exp().item(),
            "backbone_movement": relative_norm.item(),
        }


class MetaSGD(MAML):
    """Meta-SGD (Li et al., 2017): MAML with a learned inner-loop learning rate per weight."""

    def __init__(self, backbone: Backbone, options: ModelOptions) -> None:
        super().__init__(backbone, options)
        # Multipliers of `inner_lr`; the name is a state_dict key. They form one vector, because
        # the trainer applies weight decay to tensors of two or more dimensions.
        element_count = sum(weight.numel() for weight in self._get_initial_weights())
        self.rate_factors = nn.Parameter(torch.ones(element_count))

    def get_inner_lrs(self, weights: list[Tensor]) -> list[Tensor]:
        flat_lrs = (self.inner_lr * self.rate_factors).split([weight.numel() for weight in weights])
        return [lr.view(weight.shape) for lr, weight in zip(flat_lrs, weights, strict=True)]
