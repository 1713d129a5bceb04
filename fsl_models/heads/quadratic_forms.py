"""The sum of x^T A x over an image's descriptors x, for each class's matrix A.

The sum equals the inner product of A with the image's Gram matrix, the sum of x x^T. The Gram
matrix does not depend on labels, so it is computed once per image, unless it would be more than
twice the size of the descriptors.
"""

from torch import Tensor

from fsl_models.tensors import map_in_chunks, upcast_to_fp32


def compress_descriptors(descriptors: Tensor) -> Tensor:
    """Convert `descriptors` [n, positions, c] to the input of `sum_quadratic_forms`.

    Returns:
        Flattened Gram matrices [n, c * c], or `descriptors` itself if c > 2 * positions.
    """
    _, position_count, channels = descriptors.shape
    if channels > 2 * position_count:
        return descriptors
    descriptors = upcast_to_fp32(descriptors)
    return (descriptors.mT @ descriptors).flatten(1)


def sum_quadratic_forms(matrices: Tensor, compressed: Tensor) -> Tensor:
    """Sum x^T A x over each image's descriptors x, for each matrix A.

    Args:
        matrices: One matrix per class, [way, c, c].
        compressed: The result of `compress_descriptors` for n images.

    Returns:
        The sums [n, way].
    """
    if compressed.ndim == 2:
        return compressed @ matrices.flatten(1).T

    def compute_forms(descriptors: Tensor) -> Tensor:
        return ((descriptors @ matrices) * descriptors).sum(2).T

    image_count, position_count, channels = compressed.shape
    descriptors = upcast_to_fp32(compressed).flatten(0, 1)
    forms = map_in_chunks(compute_forms, descriptors, len(matrices) * channels)
    return forms.view(image_count, position_count, -1).sum(1)
