"""The Meta-Learner LSTM (Ravi and Larochelle, 2017), which learns the update rule of a network."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.backbones.base import Backbone
from fsl_models.errors import check_fixed_way
from fsl_models.interface import AdaptedState, Features
from fsl_models.maml import MAML
from fsl_models.options import ModelOptions
from fsl_models.support_norm import SupportNorm

_HIDDEN_SIZE = 20
_ENCODING_EXPONENT = 10
_INITIAL_WEIGHT_RANGE = 0.01
# With these biases, the first updates are those of gradient descent with a small learning rate.
_FORGET_BIAS_RANGE, _INPUT_BIAS_RANGE = (4, 5), (-5, -4)


def encode_magnitude_and_sign(values: Tensor) -> Tensor:
    """Map `values` [n] to [n, 2]: (log|x| / 10, sign x) or, below e^-10, (-1, e^10 x)."""
    magnitudes = (values.abs().log() / _ENCODING_EXPONENT).clamp_min(-1)
    return torch.stack([magnitudes, (math.exp(_ENCODING_EXPONENT) * values).clamp(-1, 1)], 1)


class MetaLearnerLSTM(MAML):
    """Updates each weight of a backbone and a linear classifier with gates from a shared LSTM.

    It shares the features, the batch norm and the adapted state of `MAML`. The classifier's initial
    weights are learned, so the way is fixed.
    """

    def __init__(self, backbone: Backbone, options: ModelOptions) -> None:
        super().__init__(backbone, options)
        # The classifier needs an input of one size, even if the feature map is smaller.
        grid_size = options.grid or 1
        self.neck = nn.AdaptiveAvgPool2d(grid_size)
        feature_count = backbone.widths[-1] * grid_size**2
        self.classifier = nn.Parameter(torch.zeros(options.task_way, feature_count))
        self.lstm = nn.LSTMCell(4, _HIDDEN_SIZE)
        # Both gates read the LSTM, the weight, and their own previous logit.
        self.gates = nn.Linear(_HIDDEN_SIZE, 2)
        self.weight_coefficients = nn.Parameter(torch.empty(2))
        self.recurrent_coefficients = nn.Parameter(torch.empty(2))
        coefficients = (self.weight_coefficients, self.recurrent_coefficients)
        with torch.no_grad():
            for parameter in (*self.lstm.parameters(), self.gates.weight, *coefficients):
                parameter.uniform_(-_INITIAL_WEIGHT_RANGE, _INITIAL_WEIGHT_RANGE)
            self.gates.bias[0].uniform_(*_FORGET_BIAS_RANGE)
            self.gates.bias[1].uniform_(*_INPUT_BIAS_RANGE)

    def adapt(
        self, support: Features, labels: Tensor, way: int, max_shot: int | None = None
    ) -> AdaptedState:
        check_fixed_way("meta_lstm", len(self.classifier), way)
        return super().adapt(support, labels, way, max_shot)

    def _run_inner_loop(
        self, images: Tensor, labels: Tensor, class_weights: Tensor, is_meta_training: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Run the learned updates. Their inputs, the loss and its gradient, are constants."""
        initial_weights = [self.classifier, *self._get_initial_weights()]

        def unflatten_weights(flat: Tensor) -> list[Tensor]:
            parts = flat.split([weight.numel() for weight in initial_weights])
            return [p.view(weight.shape) for p, weight in zip(parts, initial_weights, strict=True)]

        with torch.set_grad_enabled(is_meta_training):
            flat_weights = torch.cat([weight.flatten() for weight in initial_weights])
            gate_logits, lstm_state = flat_weights.new_zeros(len(flat_weights), 2), None
            for _ in range(self.inner_steps):
                with torch.enable_grad():
                    leaf = flat_weights.detach().requires_grad_()
                    loss = self._compute_support_loss(
                        unflatten_weights(leaf), images, labels, class_weights
                    )
                    (gradient,) = torch.autograd.grad(loss, leaf)
                encoded_loss = encode_magnitude_and_sign(loss.detach()[None]).expand(len(leaf), 2)
                inputs = torch.cat([encoded_loss, encode_magnitude_and_sign(gradient)], 1)
                lstm_state = self.lstm(inputs, lstm_state)
                gate_logits = (
                    self.gates(lstm_state[0])
                    + flat_weights[:, None] * self.weight_coefficients
                    + gate_logits * self.recurrent_coefficients
                )
                forget_gate, input_gate = gate_logits.sigmoid().unbind(1)
                flat_weights = forget_gate * flat_weights - input_gate * gradient
            classifier, *weights = unflatten_weights(flat_weights)
            return self.log_scale.exp() * classifier, weights

    def _compute_support_loss(
        self, weights: list[Tensor], images: Tensor, labels: Tensor, class_weights: Tensor
    ) -> Tensor:
        """Return the class-balanced cross-entropy. `weights` starts with the classifier."""
        sample_weights = class_weights.mean(0)
        features = self._extract_features(weights[1:], images, SupportNorm())
        logits = self.log_scale.exp() * (features - sample_weights @ features) @ weights[0].T
        return sample_weights @ F.cross_entropy(logits, labels, reduction="none")

    def diagnostics(self, state: AdaptedState) -> dict[str, float]:
        """Return the logit scale, and the relative norm of the backbone update."""
        metrics = super().diagnostics(state)
        return {"logit_scale": metrics.pop("classifier_rate"), **metrics}
