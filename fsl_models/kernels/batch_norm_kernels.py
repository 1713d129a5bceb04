"""The kernels of `leaky_relu(max_pool(batch_norm(conv(inputs)) + residual))`, and its gradients.

Every step is optional. Tensors are channels-last, and are treated as matrices [pixels, channels].
A program handles one block of channels, and loops over tiles of pooling windows; without pooling,
a window is one pixel. The convolution is only for images, whose 3x3 patches are so small that
recomputing it in each kernel is faster than reading its output. Nothing is added atomically, so
the results are deterministic.
"""

from typing import NamedTuple

import triton
import triton.language as tl

PATCH_BLOCK = tl.constexpr(32)
"""The maximum number of values in a 3x3 patch."""

# Otherwise Triton compiles another variant whenever a size changes its divisibility by 16.
_jit_kernel = triton.jit(do_not_specialize=["window_count", "height", "width"])


class Operands(NamedTuple):
    """The tensors that define the forward pass. None skips a step.

    The launcher passes torch tensors, which a kernel receives as pointers.
    """

    inputs: tl.tensor
    """[n, h, w, c] or, with `conv_weight`, zero-padded images [n, h + 2, w + 2, in_channels]."""
    conv_weight: tl.tensor | None
    """[c, 3, 3, in_channels]."""
    statistics: tl.tensor | None
    """The mean and the reciprocal standard deviation, [2, c]."""
    norm_weight: tl.tensor | None
    norm_bias: tl.tensor | None
    residual: tl.tensor | None
    """[n, h, w, c]. Only without batch norm, so that it has the gradient of `inputs`."""


@triton.jit
def _locate_pixels(
    windows: tl.tensor, sizes: tl.tuple, OFFSET: tl.constexpr, POOL: tl.constexpr
) -> tl.tuple:
    """For pixel OFFSET of each window: its index, that in the padded image, and a validity mask."""
    window_count, height, width, _ = sizes
    column_count, row_count = tl.cdiv(width, POOL), tl.cdiv(height, POOL)
    x = windows % column_count * POOL + OFFSET % POOL
    y = windows // column_count % row_count * POOL + OFFSET // POOL
    image = windows // column_count // row_count
    pixels, is_valid = windows, windows < window_count
    if POOL > 1:
        pixels = (image * height + y) * width + x
        is_valid &= (y < height) & (x < width)
    return pixels, (image * (height + 2) + y) * (width + 2) + x, is_valid[:, None]


@triton.jit
def _locate_outputs(
    windows: tl.tensor, channels: tl.tensor, sizes: tl.tuple, POOL: tl.constexpr
) -> tl.tuple:
    """Return output offsets [windows, channels] and a mask. An incomplete window has no output."""
    window_count, height, width, channel_count = sizes
    outputs, is_valid = windows, windows < window_count
    if POOL > 1:
        column_count, row_count = tl.cdiv(width, POOL), tl.cdiv(height, POOL)
        x, y = windows % column_count, windows // column_count % row_count
        image = windows // column_count // row_count
        outputs = (image * (height // POOL) + y) * (width // POOL) + x
        is_valid &= (y < height // POOL) & (x < width // POOL)
    return outputs[:, None] * channel_count + channels, is_valid[:, None]


@triton.jit
def _load_conv_weight(
    operands: Operands, channels: tl.tensor, IN_CHANNELS: tl.constexpr
) -> tl.tensor:
    """Return [PATCH_BLOCK, channels], or an unused scalar without a convolution."""
    weight = 0.0
    if IN_CHANNELS:
        taps = tl.arange(0, PATCH_BLOCK)[:, None]
        pointers = operands.conv_weight + channels * (9 * IN_CHANNELS) + taps
        weight = tl.load(pointers, taps < 9 * IN_CHANNELS, 0).to(operands.inputs.dtype.element_ty)
    return weight


@triton.jit
def _load_norm(operands: Operands, channels: tl.tensor, channel_count: tl.tensor) -> tl.tuple:
    """Return the mean, the reciprocal standard deviation, the scale and the shift [1, channels]."""
    mean, reciprocal_std, scale, shift = 0.0, 1.0, 1.0, 0.0
    if operands.statistics is not None:
        mean = tl.load(operands.statistics + channels)
        reciprocal_std = tl.load(operands.statistics + channel_count + channels)
        scale = reciprocal_std * tl.load(operands.norm_weight + channels)
        shift = tl.load(operands.norm_bias + channels) - mean * scale
    return mean, reciprocal_std, scale, shift


@triton.jit
def _load_pixels(
    operands: Operands,
    weight: tl.tensor,
    windows: tl.tensor,
    channels: tl.tensor,
    sizes: tl.tuple,
    OFFSET: tl.constexpr,
    POOL: tl.constexpr,
    IN_CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Return batch norm's fp32 input at pixel OFFSET, what was loaded, its offsets and its mask."""
    _, _, width, channel_count = sizes
    pixels, padded_pixels, is_valid = _locate_pixels(windows, sizes, OFFSET, POOL)
    offsets = pixels[:, None] * channel_count + channels
    if IN_CHANNELS:
        # The taps past the end of the patch repeat its last value, and have zero weights.
        taps = tl.minimum(tl.arange(0, PATCH_BLOCK), 9 * IN_CHANNELS - 1)[None, :]
        taps += taps // (3 * IN_CHANNELS) * (width - 1) * IN_CHANNELS
        loaded = tl.load(operands.inputs + padded_pixels[:, None] * IN_CHANNELS + taps, is_valid, 0)
        values = tl.dot(loaded, weight, input_precision="ieee")
    else:
        loaded = tl.load(operands.inputs + offsets, is_valid, 0)
        values = loaded.to(tl.float32)
    return values, loaded, offsets, is_valid


@triton.jit
def _find_maxima(
    operands: Operands,
    weight: tl.tensor,
    norm: tl.tuple,
    windows: tl.tensor,
    channels: tl.tensor,
    sizes: tl.tuple,
    POOL: tl.constexpr,
    IN_CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Return each window's maximum, the pixel that first has it, and batch norm's input there."""
    _, _, scale, shift = norm
    for offset in tl.static_range(POOL * POOL):
        values, _, offsets, is_valid = _load_pixels(
            operands, weight, windows, channels, sizes, offset, POOL, IN_CHANNELS
        )
        candidates = values * scale + shift
        if operands.residual is not None:
            candidates += tl.load(operands.residual + offsets, is_valid, 0)
        if offset == 0:
            maxima, argmax, selected = candidates, tl.zeros(values.shape, tl.int32), values
        else:
            is_larger = candidates > maxima
            # NaN must reach the loss, from which the trainer detects divergence.
            maxima = tl.maximum(maxima, candidates, propagate_nan=tl.PropagateNan.ALL)
            argmax = tl.where(is_larger, offset, argmax)
            selected = tl.where(is_larger, values, selected)
    return maxima, argmax, selected


@triton.jit
def _store_partial_sums(
    partial_sums: tl.tensor, first: tl.tensor, second: tl.tensor, channel_count: tl.tensor
) -> None:
    """Sum two tiles over their windows, into this program's part of [2, c, programs]."""
    channels = tl.program_id(1) * first.shape[1] + tl.arange(0, first.shape[1])
    pointers = partial_sums + channels * tl.num_programs(0) + tl.program_id(0)
    tl.store(pointers, tl.sum(first, 0))
    tl.store(pointers + channel_count * tl.num_programs(0), tl.sum(second, 0))


@_jit_kernel
def sum_moments(
    operands: Operands,
    partial_sums: tl.tensor,
    window_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel_count: tl.tensor,
    POOL: tl.constexpr,
    IN_CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write partial sums [2, c, programs] of batch norm's input and of its square."""
    sizes = window_count, height, width, channel_count
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight = _load_conv_weight(operands, channels, IN_CHANNELS)
    sums, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, window_count, tl.num_programs(0) * ROWS):
        windows = start + tl.arange(0, ROWS)
        for offset in tl.static_range(POOL * POOL):
            values = _load_pixels(
                operands, weight, windows, channels, sizes, offset, POOL, IN_CHANNELS
            )[0]
            sums += values
            squares += values * values
    _store_partial_sums(partial_sums, sums, squares, channel_count)


@triton.jit(do_not_specialize=["pixel_count", "program_count"])
def update_statistics(
    partial_sums: tl.tensor,
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    batch_count: tl.tensor,
    pixel_count: tl.tensor,
    program_count: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    MAX_PROGRAMS: tl.constexpr,
) -> None:
    """For one channel, write `Operands.statistics` and update batch norm's buffers."""
    channel, channel_count = tl.program_id(0), tl.num_programs(0)
    programs = tl.arange(0, MAX_PROGRAMS)
    pointers, is_valid = partial_sums + channel * program_count + programs, programs < program_count
    mean = tl.sum(tl.load(pointers, is_valid, 0)) / pixel_count
    square_sum = tl.sum(tl.load(pointers + channel_count * program_count, is_valid, 0))
    variance = tl.maximum(square_sum / pixel_count - mean * mean, 0)
    tl.store(statistics + channel, mean)
    tl.store(statistics + channel_count + channel, tl.rsqrt(variance + eps))
    unbiased_variance = variance * pixel_count / (pixel_count - 1)
    old_mean, old_variance = tl.load(running_mean + channel), tl.load(running_variance + channel)
    old_count = tl.load(batch_count, channel == 0)
    # Every thread must read the old values before one overwrites them.
    tl.debug_barrier()
    tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean))
    tl.store(
        running_variance + channel, old_variance + momentum * (unbiased_variance - old_variance)
    )
    tl.store(batch_count, old_count + 1, channel == 0)


@_jit_kernel
def compute_outputs(
    operands: Operands,
    outputs: tl.tensor,
    negative_slope: tl.tensor,
    window_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel_count: tl.tensor,
    POOL: tl.constexpr,
    IN_CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write `outputs` [n, h // POOL, w // POOL, c]."""
    sizes = window_count, height, width, channel_count
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight = _load_conv_weight(operands, channels, IN_CHANNELS)
    norm = _load_norm(operands, channels, channel_count)
    for start in range(tl.program_id(0) * ROWS, window_count, tl.num_programs(0) * ROWS):
        windows = start + tl.arange(0, ROWS)
        maxima = _find_maxima(operands, weight, norm, windows, channels, sizes, POOL, IN_CHANNELS)[
            0
        ]
        offsets, is_valid = _locate_outputs(windows, channels, sizes, POOL)
        tl.store(outputs + offsets, tl.where(maxima > 0, maxima, maxima * negative_slope), is_valid)


@triton.jit
def _load_maxima_gradient(
    output_gradient: tl.tensor,
    maxima: tl.tensor,
    negative_slope: tl.tensor,
    windows: tl.tensor,
    channels: tl.tensor,
    sizes: tl.tuple,
    POOL: tl.constexpr,
) -> tl.tensor:
    """Return the gradient [windows, channels] of the leaky ReLU's input."""
    offsets, is_valid = _locate_outputs(windows, channels, sizes, POOL)
    gradient = tl.load(output_gradient + offsets, is_valid, 0).to(tl.float32)
    return tl.where(maxima > 0, gradient, gradient * negative_slope)


@_jit_kernel
def sum_norm_gradients(
    operands: Operands,
    output_gradient: tl.tensor,
    partial_sums: tl.tensor,
    negative_slope: tl.tensor,
    window_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel_count: tl.tensor,
    POOL: tl.constexpr,
    IN_CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write partial sums [2, c, programs] of the gradients of batch norm's weight and bias."""
    sizes = window_count, height, width, channel_count
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight = _load_conv_weight(operands, channels, IN_CHANNELS)
    norm = _load_norm(operands, channels, channel_count)
    mean, reciprocal_std, _, _ = norm
    products, sums = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, window_count, tl.num_programs(0) * ROWS):
        windows = start + tl.arange(0, ROWS)
        maxima, _argmax, selected = _find_maxima(
            operands, weight, norm, windows, channels, sizes, POOL, IN_CHANNELS
        )
        gradient = _load_maxima_gradient(
            output_gradient, maxima, negative_slope, windows, channels, sizes, POOL
        )
        products += gradient * (selected - mean)
        sums += gradient
    _store_partial_sums(partial_sums, products * reciprocal_std, sums, channel_count)


@_jit_kernel
def compute_input_gradients(
    operands: Operands,
    output_gradient: tl.tensor,
    norm_gradients: tl.tensor,
    input_gradient: tl.tensor,
    reciprocal_pixel_count: tl.tensor,
    negative_slope: tl.tensor,
    window_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel_count: tl.tensor,
    POOL: tl.constexpr,
    IN_CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write `input_gradient` [n, h, w, c].

    With a convolution, `input_gradient` receives partial sums [programs, c, 3, 3, in_channels] of
    its weight's gradient instead. `norm_gradients` [2, c] are the totals of `sum_norm_gradients`.
    """
    sizes = window_count, height, width, channel_count
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight = _load_conv_weight(operands, channels, IN_CHANNELS)
    norm = _load_norm(operands, channels, channel_count)
    mean, reciprocal_std, scale, _ = norm
    # Through the batch statistics, every input gets the gradient -(slope * input + intercept).
    slope, intercept = 0.0, 0.0
    if norm_gradients is not None:
        factor = scale * reciprocal_pixel_count
        slope = factor * reciprocal_std * tl.load(norm_gradients + channels)
        intercept = factor * tl.load(norm_gradients + channel_count + channels) - slope * mean
    weight_gradient = tl.zeros((COLUMNS, PATCH_BLOCK), tl.float32)
    for start in range(tl.program_id(0) * ROWS, window_count, tl.num_programs(0) * ROWS):
        windows = start + tl.arange(0, ROWS)
        maxima, argmax, _selected = _find_maxima(
            operands, weight, norm, windows, channels, sizes, POOL, IN_CHANNELS
        )
        maxima_gradient = _load_maxima_gradient(
            output_gradient, maxima, negative_slope, windows, channels, sizes, POOL
        )
        for offset in tl.static_range(POOL * POOL):
            values, loaded, offsets, is_valid = _load_pixels(
                operands, weight, windows, channels, sizes, offset, POOL, IN_CHANNELS
            )
            sum_gradient = tl.where(argmax == offset, maxima_gradient, 0)
            gradient = (scale * sum_gradient - (slope * values + intercept)).to(loaded.dtype)
            if IN_CHANNELS:
                weight_gradient = tl.dot(
                    gradient.T, loaded, weight_gradient, input_precision="ieee"
                )
            else:
                tl.store(input_gradient + offsets, gradient, is_valid)
    if IN_CHANNELS:
        taps = tl.arange(0, PATCH_BLOCK)[None, :]
        offsets = (tl.program_id(0) * channel_count + channels.T) * (9 * IN_CHANNELS) + taps
        tl.store(input_gradient + offsets, weight_gradient, taps < 9 * IN_CHANNELS)
