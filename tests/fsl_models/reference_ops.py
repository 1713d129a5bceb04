"""Unoptimized operations and assertions for the models' reference implementations."""

import torch
import torch.nn.functional as F

# Unsorted, and with unequal shots.
LABELS = torch.tensor([2, 0, 1, 0, 2, 2])
WAY = 3


def conv2d(inputs, weight, bias=None):
    """Convolve with stride 1 and "same" padding."""
    padding = weight.shape[-1] // 2
    padded = F.pad(inputs, (padding,) * 4)
    height, width = inputs.shape[2:]
    outputs = 0 if bias is None else bias[:, None, None]
    for dy in range(weight.shape[2]):
        for dx in range(weight.shape[3]):
            window = padded[:, :, dy : dy + height, dx : dx + width]
            outputs = outputs + torch.einsum("nchw,oc->nohw", window, weight[:, :, dy, dx])
    return outputs


def batch_norm(inputs, norm):
    """Apply the `nn.BatchNorm2d` module `norm` without updating its running statistics."""
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        mean, variance = inputs.mean((0, 2, 3)), inputs.var((0, 2, 3), unbiased=False)
    standardized = (inputs.permute(0, 2, 3, 1) - mean) / (variance + 1e-5).sqrt()
    return (standardized * norm.weight + norm.bias).permute(0, 3, 1, 2)


def leaky_relu(inputs, negative_slope):
    return torch.where(inputs > 0, inputs, negative_slope * inputs)


def max_pool(inputs):
    height, width = (size // 2 * 2 for size in inputs.shape[2:])
    window_elements = [inputs[:, :, y:height:2, x:width:2] for y in (0, 1) for x in (0, 1)]
    return torch.stack(window_elements).amax(0)


def list_descriptors(feature_map):
    """Return the vector [c] at each spatial position of `feature_map` [c, h, w]."""
    _, height, width = feature_map.shape
    return [feature_map[:, y, x] for y in range(height) for x in range(width)]


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


def perturb_parameters(module, noise_scale=1):
    """Convert `module` to float64, and add noise to its scalar and vector parameters and buffers.

    Their initial values of 0 and 1 would hide errors. Some batch norm weights become negative.
    """
    module = module.double()
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim < 2:
                noise = torch.rand_like(tensor) if "var" in name else torch.randn_like(tensor)
                tensor.add_(noise_scale * noise)
    return module


def assert_values_and_gradients_close(actual, expected, module, *inputs):
    """Compare two outputs, and their gradients with respect to `module` and `inputs`."""
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(expected)
    leaves = [p for p in module.parameters() if p.requires_grad] + list(inputs)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(
            output, leaves, output_gradient, materialize_grads=True, retain_graph=True
        )
        for output in (actual, expected)
    )
    assert any(gradient.any() for gradient in expected_gradients)
    torch.testing.assert_close(actual_gradients, expected_gradients)
