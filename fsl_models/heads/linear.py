"""Linear classifiers that are fitted to each support set, and have no trainable parameters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_models.heads.base import Head
from fsl_models.interface import AdaptedState
from fsl_models.options import ModelOptions
from fsl_models.tensors import (
    class_means,
    compute_class_weights,
    flatten_channels_last,
    l2_normalize,
    solve_positive_definite,
    upcast_to_fp32,
)

_SOLVER_STEPS = 100
# Keeps the systems regular if the support vectors have no variance, as at one shot.
_MIN_VARIANCE = 1e-8


class LinearClassifierHead(Head):
    """Scores L2-normalized vectors with the state [center [d], weights [way, d], biases [way]]."""

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.log_scale.requires_grad_(False)

    def as_support(self, feature_maps: Tensor) -> Tensor:
        """Return L2-normalized vectors [n, h * w * c]."""
        return l2_normalize(upcast_to_fp32(flatten_channels_last(feature_maps)))

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        center, weights, biases = state
        return (queries - center) @ weights.T + biases


class LDAHead(LinearClassifierHead):
    """Linear discriminant analysis with equal priors and a shrunk covariance (Wang et al., 2024).

    With the within-class scatter S and its total variance v = tr(S) / (n - way), the precision
    is (I + S / (`model.shrinkage` * v))^-1. So the shrinkage weakens as the support set grows.
    """

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        self.shrinkage = options.shrinkage

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        means = class_means(support, labels, way)
        residuals = support - means.index_select(0, labels)
        variance = residuals.square().sum() / max(1, len(support) - way)
        center = means.mean(0)
        means = means - center
        solver = _compute_ridge_solver(residuals, self.shrinkage * variance + _MIN_VARIANCE)
        # By the Woodbury identity, this is the means times the precision.
        weights = means - (means @ residuals.T) @ solver.T
        return [center, weights, -(weights * means).sum(1) / 2]


class LogisticRegressionHead(LinearClassifierHead):
    """Multinomial logistic regression, in which every class has the same total weight.

    The vectors are centered, scaled to a mean squared norm of 1, and extended by a constant 1
    for the bias. The loss is the weighted sum of the cross-entropies, with a mean weight of 1,
    plus `model.l2_penalty` / 2 times the squared norm of the coefficients.
    """

    def __init__(self, channels: int, options: ModelOptions) -> None:
        super().__init__(channels, options)
        # The fitted logits need no scale.
        self.log_scale.zero_()
        self.l2_penalty = options.l2_penalty

    def adapt(self, support: Tensor, labels: Tensor, way: int) -> AdaptedState:
        fractions = compute_class_weights(labels, way, support.dtype).mean(0)
        center = fractions @ support
        centered = support - center
        scale = torch.rsqrt(fractions @ centered.square().sum(1) + _MIN_VARIANCE)
        inputs = F.pad(scale * centered, (0, 1), value=1.0)
        targets = F.one_hot(labels, way).to(support.dtype)
        coefficients = self._minimize_loss(inputs, targets, len(support) * fractions).T
        return [center, scale * coefficients[:, :-1], coefficients[:, -1]]

    def _minimize_loss(self, inputs: Tensor, targets: Tensor, sample_weights: Tensor) -> Tensor:
        """Return coefficients [d, way] for `inputs` [n, d] and one-hot `targets` [n, way].

        Each step is a Newton step with Böhning's constant bound on the Hessian, which makes it a
        ridge regression on working responses. One factorization serves all steps, and Nesterov
        momentum accelerates them.
        """
        root_weights = sample_weights.sqrt()
        solver = _compute_ridge_solver(inputs * root_weights[:, None], 2 * self.l2_penalty)
        solver = solver * root_weights
        # With more dimensions than vectors, steps are cheaper in the space of the logits.
        hat_matrix = inputs @ solver if inputs.shape[1] > len(inputs) else None
        previous = responses = torch.zeros_like(targets)
        for step in range(_SOLVER_STEPS):
            extrapolated = responses + step / (step + 3) * (responses - previous)
            logits = (
                inputs @ (solver @ extrapolated)
                if hat_matrix is None
                else hat_matrix @ extrapolated
            )
            previous, responses = responses, logits + 2 * (targets - logits.softmax(1))
        return solver @ responses


def _compute_ridge_solver(inputs: Tensor, penalty: Tensor | float) -> Tensor:
    """Compute (X^T X + penalty I)^-1 X^T [d, n] for `inputs` X [n, d], by the smaller system."""
    is_wide = inputs.shape[1] > len(inputs)
    factor = inputs if is_wide else inputs.T
    identity = torch.eye(len(factor), dtype=inputs.dtype, device=inputs.device)
    solution = solve_positive_definite(factor @ factor.T + penalty * identity, factor)
    return solution.T if is_wide else solution
