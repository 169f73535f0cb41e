"""Automatic cropping for models that were trained on objects against a uniform background."""

from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from .color import compute_color_mask
from .loading import load_image
from .sources import ImageSource
from .transforms import ImageTransform

# An image has no border if more than this fraction of its edge pixels have the background color.
_MIN_BORDERLESS_EDGE_FRACTION = 0.95
# A canvas is a rectangle of one color with something drawn on it. The fractions are of pixels with that color.
_MIN_CANVAS_SIDE = 24
_MIN_CANVAS_EDGE_FRACTION = 0.7
_MIN_CANVAS_AREA_FRACTION = 0.6
_MAX_CANVAS_AREA_FRACTION = 0.998
# An image has margins if its largest object is smaller than this, relative to the training images.
_MIN_OBJECT_SCALE = 0.7
_CONTENT_PADDING_FACTOR = 1.1


@dataclass(frozen=True)
class AutoCropTransform(ImageTransform):
    """An `ImageTransform` that first crops away borders, title bars and margins, as in a screenshot.

    Args:
        object_size: The typical result of `measure_largest_object` on the training images.
        training_side: The shorter side of the decoded training images, if it exceeds `size`. Only a larger image can
            have margins.
    """

    object_size: float = 0.0
    training_side: int | None = None

    @override
    def __call__(self, source: ImageSource) -> torch.Tensor:
        image = self._crop_border(load_image(source, self.background, self.size))
        if min(image.size) > (self.training_side or self.size):
            image = self._crop_margins(image)
        return self.resize_to_tensor(image)

    @property
    @override
    def fingerprint(self) -> str:
        suffix = f", training_side={self.training_side!r}" if self.training_side else ""
        return f"SceneFraming({self._format_settings()}, object_size={self.object_size!r}{suffix})"

    def _crop_border(self, image: Image.Image) -> Image.Image:
        """Return the canvas in the background color or, failing that, in the median color of the image's center."""
        pixels = np.asarray(image)
        if compute_color_mask(_get_edge_values(pixels), self.background).mean() > _MIN_BORDERLESS_EDGE_FRACTION:
            return image
        height, width = pixels.shape[:2]
        center = pixels[height // 4 : height - height // 4, width // 4 : width - width // 4]
        box = _find_canvas(pixels, self.background) or _find_canvas(pixels, np.median(center, (0, 1)))
        return image.crop(box) if box else image

    def _crop_margins(self, image: Image.Image) -> Image.Image:
        """Return the image without margins in the background color, which only the size of the objects reveals."""
        pixels = np.asarray(image)
        object_scale = measure_largest_object(pixels, self.background) / self.object_size
        if not 0 < object_scale < _MIN_OBJECT_SCALE:
            return image
        rows, columns = np.nonzero(~compute_color_mask(pixels, self.background))
        content_side = _CONTENT_PADDING_FACTOR * max(np.ptp(rows), np.ptp(columns))
        radius = max(object_scale * max(image.size), content_side, self.size) / 2
        center_x, center_y = (columns.min() + columns.max()) / 2, (rows.min() + rows.max()) / 2
        box = np.clip([center_x - radius, center_y - radius, center_x + radius, center_y + radius], 0, image.size * 2)
        return image.crop(tuple(box.round().tolist()))


def measure_largest_object(pixels: np.ndarray, background: tuple[int, ...]) -> float:
    """Measure the largest connected component that differs from the background.

    Args:
        pixels: uint8 values of shape `(height, width, 3)`.
        background: The RGB background color.

    Returns:
        The longer side of the component's bounding box, divided by that of the image, or 0 if there is none.
    """
    component_labels, _ = ndimage.label(~compute_color_mask(pixels, background))
    boxes = ndimage.find_objects(component_labels)
    side_lengths = [extent.stop - extent.start for box in boxes for extent in box]
    return max(side_lengths, default=0) / max(pixels.shape[:2])


def _get_edge_values(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])


def _find_canvas(pixels: np.ndarray, color: np.ndarray | tuple[int, ...]) -> tuple[int, int, int, int] | None:
    """Return the left, top, right and bottom of the largest connected component of `color`, if it is a canvas."""
    color_mask = compute_color_mask(pixels, color)
    component_labels, component_count = ndimage.label(color_mask)
    if not component_count:
        return None
    component_areas = np.bincount(component_labels.ravel())[1:]
    rows, columns = ndimage.find_objects(component_labels)[component_areas.argmax()]
    box_mask = color_mask[rows, columns]
    is_rectangle = _get_edge_values(box_mask).mean() >= _MIN_CANVAS_EDGE_FRACTION
    has_content = _MIN_CANVAS_AREA_FRACTION < box_mask.mean() < _MAX_CANVAS_AREA_FRACTION
    if min(box_mask.shape) < _MIN_CANVAS_SIDE or not is_rectangle or not has_content:
        return None
    return columns.start, rows.start, columns.stop, rows.stop
