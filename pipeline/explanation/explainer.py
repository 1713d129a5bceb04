"""The content of the figures. Each omitted section is replaced by the reason."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from data_prep.images.preprocessing import Pixels
from pipeline.explanation.canvas import (
    Canvas,
    Heatmap,
    Tile,
    concatenate_images,
    render_heatmap,
    render_pixels,
    render_signed_values,
)
from pipeline.explanation.grad_cam import ForwardTrace
from pipeline.explanation.prototypes import compute_attention_maps, compute_match_maps
from pipeline.prediction.classifier import Classifier

# Tile sizes in pixels.
_LARGE_TILE, _MEDIUM_TILE, _SMALL_TILE = 252, 168, 68
_MAX_SUPPORT_IMAGES = 5
_TOP_PROTOTYPE_COUNT = 3
_RUNNER_UP_COUNT = 3


class Explanation(NamedTuple):
    """The result for one image."""

    figure: Image.Image
    class_name: str
    """The class that the figure explains."""
    summary: str
    """The prediction, as a phrase that follows the image's name."""
    omissions: list[str]
    """One sentence for each section that does not apply to the model."""


class Explainer:
    """Draws explanations for a classifier, which needs fp32 and its support images."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._options = classifier.metadata.config.model

    def explain_image(
        self, pixels: Pixels, image_name: str, class_name: str | None = None
    ) -> Explanation:
        """Classify one image, and draw the evidence for a class.

        Args:
            pixels: The preprocessed image [size, size, channels].
            image_name: The image's name, for the title.
            class_name: The class to explain. The default is the predicted class.
        """
        classifier, classes = self._classifier, self._classifier.classes
        probabilities = classifier.classify_pixels(pixels[None])[0]
        predicted, *runners_up = np.argsort(-probabilities, kind="stable").tolist()
        label = predicted if class_name is None else classes.index(class_name)

        def format_class(index: int) -> str:
            return f"{classes[index]} ({probabilities[index]:.1%})"

        summary = f"is classified as {format_class(predicted)}"
        if label != predicted:
            summary += f"; showing the evidence for {format_class(label)}"
        canvas = Canvas(f"{image_name} {summary}")
        canvas.add_paragraph(
            f"Runners-up: {', '.join(map(format_class, runners_up[:_RUNNER_UP_COUNT]))}."
        )
        image = classifier.to_model_input(pixels[None])
        trace = ForwardTrace(classifier.model, classifier.adaptation.state, image)
        omissions = []
        # Each method returns the reason for anything that it could not draw.
        for add_section in (self._add_grad_cam, self._add_contributions, self._add_matches):
            if omission := add_section(canvas, trace, pixels, label):
                canvas.add_section("Not shown", omission)
                omissions.append(omission)
        return Explanation(canvas.render(), classes[label], summary, omissions)

    def draw_prototypes(self, class_name: str) -> Image.Image | None:
        """Draw the attention maps of a class's prototypes, or return None if the model has none."""
        label = self._classifier.classes.index(class_name)
        support = self._get_support_images(label)
        layer_maps = self._compute_attention_maps(support)
        first_block = len(self._classifier.model.backbone.widths) - len(layer_maps) + 1
        maps_by_block = {
            block: maps for block, maps in enumerate(layer_maps, first_block) if maps.shape[-1] > 1
        }
        if not maps_by_block:
            return None
        canvas = Canvas(f"The prototypes of {class_name}")
        shot_count = self._classifier.support.shot_counts[label]
        canvas.add_paragraph(f"The class's support images ({len(support)} of {shot_count}):")
        images = [render_pixels(pixels, _MEDIUM_TILE) for pixels in support]
        canvas.add_tiles([Tile(concatenate_images(images))])
        for block, maps in maps_by_block.items():
            canvas.add_section(
                f"Block {block}",
                "Each strip is one prototype: the sum of the spatial positions, weighted by its "
                "gate. Gates range from 0 to 1, and red is this gate's maximum on these images.",
            )
            tiles = [
                Tile(
                    concatenate_images(_render_attention(support, attention, _SMALL_TILE)),
                    f"{number}: maximum {attention.max():.2f}",
                )
                for number, attention in enumerate(maps, 1)
            ]
            canvas.add_tiles(tiles)
        return canvas.render()

    def _add_grad_cam(
        self, canvas: Canvas, trace: ForwardTrace, pixels: Pixels, label: int
    ) -> str | None:
        cam = _to_numpy(trace.compute_grad_cam(label))
        canvas.add_section(
            "Grad-CAM",
            f"Red marks where block {trace.block_numbers[-1]} contributes most to the class "
            "score. Guided Grad-CAM shows the image detail in those regions.",
        )
        tiles = [Tile(render_pixels(pixels, _LARGE_TILE), "The preprocessed image")]
        if len(cam) == 1:
            canvas.add_tiles(tiles)
            return "No Grad-CAM: at this image size, the last block's feature map is 1x1."
        resolution = f"{len(cam)}x{len(cam)}" if cam.any() else "no positive contribution"
        tiles.append(Tile(render_heatmap(pixels, cam, _LARGE_TILE), f"Grad-CAM, {resolution}"))
        if trace.supports_guided_backprop:
            guided_cam = _to_numpy(trace.compute_guided_grad_cam(label).permute(1, 2, 0))
            tiles.append(Tile(render_signed_values(guided_cam, _LARGE_TILE), "Guided Grad-CAM"))
        example = render_pixels(self._get_support_images(label)[0], _LARGE_TILE)
        canvas.add_tiles([*tiles, Tile(example, "A support image of the class")])
        if trace.supports_guided_backprop:
            return None
        return (
            "No Guided Grad-CAM: it is defined for ReLU networks, and "
            f"{self._options.backbone} has other activations."
        )

    def _add_contributions(
        self, canvas: Canvas, trace: ForwardTrace, pixels: Pixels, label: int
    ) -> str | None:
        if len(trace.block_numbers) == 1:
            return f"No layer contributions: this model uses only block {trace.block_numbers[0]}."
        if not (contributions := trace.compute_layer_contributions(label)):
            return "No layer contributions: this model fuses embeddings, not probabilities."
        canvas.add_section(
            "Layer contributions",
            "A block's contribution is its weight times its own probability for the class, "
            "normalized over the blocks. Each heatmap is the Grad-CAM of that block's own score.",
        )
        tiles = []
        for layer, (weight, probability, fraction) in enumerate(contributions):
            cam = _to_numpy(trace.compute_grad_cam(label, layer))
            caption = (
                f"Block {trace.block_numbers[layer]}: {fraction:.0%}\n"
                f"weight {weight:.2f}, probability {probability:.2f}"
            )
            tiles.append(Tile(render_heatmap(pixels, cam, _LARGE_TILE), caption, fraction))
        canvas.add_tiles(tiles)
        return None

    def _add_matches(
        self, canvas: Canvas, trace: ForwardTrace, pixels: Pixels, label: int
    ) -> str | None:
        if not trace.lmpnet_head_calls:
            return f"No prototype attention: the {self._options.head} head has no gates."
        match_maps = _to_numpy(compute_match_maps(trace.lmpnet_head_calls[-1], label))
        if match_maps.shape[-1] == 1:
            return "No prototype attention: each feature map is pooled to 1x1 before the gates."
        support = self._get_support_images(label)
        attention_maps = self._compute_attention_maps(support)[-1]
        canvas.add_section(
            "Most frequently matched prototypes",
            "Left: the positions of the image that are nearest to a prototype of block "
            f"{trace.block_numbers[-1]}, and their fraction of all positions. Right: that "
            "prototype's attention on the support images.",
        )
        fractions = (match_maps != 0).mean((1, 2))
        for index in np.argsort(-fractions, kind="stable")[:_TOP_PROTOTYPE_COUNT]:
            if fractions[index]:
                matches = render_heatmap(pixels, np.abs(match_maps[index]), _MEDIUM_TILE)
                caption = f"Prototype {index + 1}: {fractions[index]:.0%}"
                attention = _render_attention(support, attention_maps[index], _MEDIUM_TILE)
                canvas.add_tiles([Tile(matches, caption), *map(Tile, attention)])
        return None

    def _get_support_images(self, label: int) -> Pixels:
        """Return the first `_MAX_SUPPORT_IMAGES` images of a class."""
        support = self._classifier.support
        return support.pixels[np.flatnonzero(support.labels == label)[:_MAX_SUPPORT_IMAGES]]

    def _compute_attention_maps(self, support: Pixels) -> list[Heatmap]:
        images = self._classifier.to_model_input(support)
        return [_to_numpy(maps) for maps in compute_attention_maps(self._classifier.model, images)]


def _render_attention(support: Pixels, attention: Heatmap, tile_size: int) -> list[Image.Image]:
    """Render one prototype's `attention` [n, h, w], with one color scale for all n images."""
    return [
        render_heatmap(pixels, heatmap, tile_size, float(attention.max()))
        for pixels, heatmap in zip(support, attention, strict=True)
    ]


def _to_numpy(values: Tensor) -> Heatmap:
    return values.detach().float().cpu().numpy()
