"""Bounding boxes: on an example image, and in the `bbox` column of a detection dataset.

An example's box is written as `photo.jpg#xywh=percent:10,20,30,40`, or as `{"image": ..., "box": ...}`.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from latentlang.utils.validation import add_error_context, validate_choices

from .formats import read_image_size
from .sources import ImageSource, get_source_name, normalize_source, parse_media_fragment

logger = logging.getLogger(__name__)

# The formats have the names that Albumentations gives them.
BOX_FORMATS = {
    "coco": "left, top, width and height in pixels",
    "pascal_voc": "left, top, right and bottom in pixels",
    "yolo": "centre x, centre y, width and height in 0..1",
    "albumentations": "left, top, right and bottom in 0..1",
}
OUT_OF_BOUNDS_TOLERANCE = 0.02  # a fraction of the image's side. Annotations often extend slightly outside their image
MIN_BOXES_FOR_INFERENCE = 10  # fewer COCO boxes may all be valid corner pairs by chance

_NUMBER = r"\s*(-?\d*\.?\d+)\s*"
_XYWH_PATTERN = re.compile(rf"(?:(pixel|percent):)?{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}")
_ROUNDING_TOLERANCE = 1e-6


class BoundingBox(NamedTuple):
    """A rectangle whose coordinates are fractions, in 0..1, of the upright image's width and height."""

    left: float
    top: float
    right: float
    bottom: float


def split_image_and_box(source: ImageSource) -> tuple[ImageSource, BoundingBox | None]:
    """Separate an image source from its box.

    Args:
        source: Any image source, a path with an `xywh` fragment, or a mapping with the keys "image" and "box".

    Returns:
        The source of the entire image, which keeps any page or frame fragment, and the box or `None`.

    Raises:
        ValueError: The box is malformed, empty or outside the image.
    """
    if isinstance(source, Mapping) and ("image" in source or "box" in source):
        return _split_mapping(source)
    path = normalize_source(source)
    if not isinstance(path, str):
        return source, None
    fragment = parse_media_fragment(path)
    if fragment.xywh is None:
        return source, None

    source_name = get_source_name(path)
    match = _XYWH_PATTERN.fullmatch(fragment.xywh)
    if not match:
        raise ValueError(f"{source_name}: xywh must be four numbers: xywh=X,Y,WIDTH,HEIGHT or xywh=percent:10,20,30,40")
    is_percent = match[1] == "percent"
    x_range, y_range = (100, 100) if is_percent else read_image_size(fragment.name)
    x, y, width, height = map(float, match.groups()[1:])
    if 0 < min(width, height) < 1 and max(x, y, width, height) <= 1:
        raise ValueError(
            f"{source_name}: the box is too small, as xywh is not in 0..1. For relative coordinates, use "
            "xywh=percent:10,20,30,40"
        )
    box = BoundingBox(x / x_range, y / y_range, (x + width) / x_range, (y + height) / y_range)
    image_extent = "0 to 100 percent" if is_percent else f"{x_range}x{y_range} pixels when upright"
    with add_error_context(source_name):
        return fragment.name, _validate_and_clip_box(box, image_extent)


def _split_mapping(source: Mapping[str, Any]) -> tuple[ImageSource, BoundingBox | None]:
    if source.get("image") is None:
        raise ValueError('The key "image" is missing: pass {"image": ..., "box": [left, top, right, bottom]}')
    image, fragment_box = split_image_and_box(source["image"])
    with add_error_context(get_source_name(source["image"])):
        validate_choices(source, ("image", "box"), "key")
        coordinates = source.get("box")
        if coordinates is None:
            return image, fragment_box
        if fragment_box:
            raise ValueError('it has both an xywh fragment and a "box" key. Pass only one box')
        return image, _validate_and_clip_box(_parse_box(coordinates), "0 to 1")


def _parse_box(coordinates: Any) -> BoundingBox:
    if not isinstance(coordinates, str | bytes):
        with suppress(TypeError, ValueError):
            return BoundingBox(*map(float, coordinates))
    raise ValueError(f"box={coordinates!r} must be four numbers: [left, top, right, bottom]")


def _validate_and_clip_box(box: BoundingBox, image_extent: str) -> BoundingBox:
    if not all(-_ROUNDING_TOLERANCE <= coordinate <= 1 + _ROUNDING_TOLERANCE for coordinate in box):
        raise ValueError(f"the box extends outside the image, which is {image_extent}")
    box = BoundingBox(*(min(max(coordinate, 0.0), 1.0) for coordinate in box))
    if box.right <= box.left or box.bottom <= box.top:
        raise ValueError("the box is empty or reversed: its width and height must be positive")
    return box


def validate_box_format(box_format: str) -> None:
    """Check the name of a box format.

    Args:
        box_format: The name, which must be a key of `BOX_FORMATS`.
    """
    validate_choices([box_format], BOX_FORMATS, "box_format")


def convert_bbox(bbox: Sequence[float], image_size: tuple[int, int], box_format: str) -> list[float]:
    """Convert a dataset's box to relative corner coordinates.

    Args:
        bbox: Four numbers in `box_format`.
        image_size: The image's width and height in pixels.
        box_format: A key of `BOX_FORMATS`.

    Returns:
        Left, top, right and bottom. Those within `OVERHANG_TOLERANCE` of 0..1 are clipped to that range.
    """
    if box_format == "coco":
        left, top, width, height = bbox
        corners = [left, top, left + width, top + height]
    elif box_format == "yolo":
        x, y, width, height = bbox
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    else:
        corners = list(bbox)
    if box_format in ("coco", "pascal_voc"):
        corners = [coordinate / side for coordinate, side in zip(corners, image_size * 2, strict=True)]
    return [_clamp_coordinate(coordinate) for coordinate in corners]


def _clamp_coordinate(coordinate: float) -> float:
    is_within_tolerance = -OUT_OF_BOUNDS_TOLERANCE < coordinate < 1 + OUT_OF_BOUNDS_TOLERANCE
    return min(max(coordinate, 0), 1) if is_within_tolerance else coordinate


def _has_four_numbers(bbox: Any) -> bool:
    return isinstance(bbox, Sequence) and len(bbox) == 4 and all(isinstance(value, int | float) for value in bbox)


def validate_bbox(bbox: Any, image_size: tuple[int, int], box_format: str) -> None:
    """Check a dataset's box against its image.

    Args:
        bbox: The value of the `bbox` cell.
        image_size: The image's width and height in pixels.
        box_format: A key of `BOX_FORMATS`.

    Raises:
        ValueError: The box is malformed, extends outside the image, or covers less than a pixel.
    """
    if not _has_four_numbers(bbox):
        raise ValueError(f"bbox={bbox!r:.80} is not four numbers")
    image_width, image_height = image_size
    corners = convert_bbox(bbox, image_size, box_format)
    left, top, right, bottom = corners
    if not all(0 <= coordinate <= 1 for coordinate in corners):
        cause = f"extends outside the image, which is {image_width}x{image_height} pixels"
    elif round(min((right - left) * image_width, (bottom - top) * image_height), 3) < 1:
        cause = "is reversed, or under one pixel wide or high"
    else:
        return
    raise ValueError(
        f"bbox={[round(value, 3) for value in bbox]} {cause}, when read as {BOX_FORMATS[box_format]}. "
        f"For another format, set box_format in examples_in to one of: {', '.join(BOX_FORMATS)}"
    )


def infer_box_format(bboxes: Sequence[Any]) -> str:
    """Choose the box format of a dataset for which the user specified none.

    Args:
        bboxes: The dataset's `bbox` values.

    Returns:
        "coco", the default.

    Raises:
        ValueError: The boxes suggest another format.
    """
    bboxes = list(filter(_has_four_numbers, bboxes))
    if not bboxes:
        return "coco"
    if all(max(bbox) <= 1 + OUT_OF_BOUNDS_TOLERANCE for bbox in bboxes):
        raise ValueError(
            'Every bbox is within 0..1, so it is not in pixels. Set box_format in examples_in to "yolo" '
            f'({BOX_FORMATS["yolo"]}) or "albumentations" ({BOX_FORMATS["albumentations"]})'
        )
    are_valid_corners = all(left < right and top < bottom for left, top, right, bottom in bboxes)
    formats_agree = all(left == top == 0 for left, top, _, _ in bboxes)
    if are_valid_corners and not formats_agree:
        message = (
            f'Every bbox is also valid as {BOX_FORMATS["pascal_voc"]}. Set box_format in examples_in to "pascal_voc" '
            f'for that, or to "coco" for {BOX_FORMATS["coco"]}'
        )
        if len(bboxes) >= MIN_BOXES_FOR_INFERENCE:
            raise ValueError(message)
        logger.warning('Reading the boxes as "coco". %s', message)
    return "coco"
