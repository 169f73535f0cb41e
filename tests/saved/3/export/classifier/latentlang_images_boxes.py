"""A part of an image as an example: `photo.jpg#xywh=percent:10,20,30,40`, or `{"image": ..., "box": ...}`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .latentlang_checks_errors import blaming
from .latentlang_checks_fields import refuse_unknown

from .latentlang_images_opening import full_size
from .latentlang_images_parts import parse_part
from .latentlang_images_sources import ImageSource, name_of, unwrap

_NUMBER = r"\s*(-?\d*\.?\d+)\s*"
_XYWH = re.compile(rf"(?:(pixel|percent):)?{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}")
_ROUNDING = 1e-6


class Box(NamedTuple):
    """In 0..1 of the upright image."""

    left: float
    top: float
    right: float
    bottom: float


def split_box(source: ImageSource) -> tuple[ImageSource, Box | None]:
    """The whole image, which keeps its page, and the box in it. A source with no box comes back as it is."""
    if isinstance(source, Mapping) and ("image" in source or "box" in source):
        return _split_mapping(source)
    if not isinstance(name := unwrap(source), str) or (part := parse_part(name)).xywh is None:
        return source, None
    if not (match := _XYWH.fullmatch(part.xywh)):
        raise ValueError(f"{name_of(name)}: a box is four numbers: xywh=X,Y,WIDTH,HEIGHT, or xywh=percent:10,20,30,40")
    is_percent = match[1] == "percent"
    across, down = (100, 100) if is_percent else full_size(part.name)
    x, y, width, height = map(float, match.groups()[1:])
    if 0 < min(width, height) < 1 and max(x, y, width, height) <= 1:
        raise ValueError(
            f"{name_of(name)}: this box is a speck. For shares of the image, write xywh=percent:10,20,30,40"
        )
    box = Box(x / across, y / down, (x + width) / across, (y + height) / down)
    with blaming(name_of(name)):
        return part.name, _checked(box, "0 to 100 percent" if is_percent else f"{across}x{down} pixels when upright")


def _split_mapping(source: Mapping[str, Any]) -> tuple[ImageSource, Box | None]:
    if source.get("image") is None:
        raise ValueError('A box needs its image: give {"image": ..., "box": [left, top, right, bottom]}')
    image, named_box = split_box(source["image"])
    with blaming(name_of(source["image"])):
        refuse_unknown(source, ("image", "box"), "key")
        if (sides := source.get("box")) is None:
            return image, named_box
        if named_box:
            raise ValueError("it has one box in its name and another beside it")
        return image, _checked(_as_box(sides), "0 to 1")


def _as_box(sides: Any) -> Box:
    try:
        if not isinstance(sides, str | bytes):
            return Box(*map(float, sides))
    except TypeError, ValueError:
        pass
    raise ValueError(f"a box is four numbers, [left, top, right, bottom], and not {sides!r}")


def _checked(box: Box, extent: str) -> Box:
    if not all(-_ROUNDING <= side <= 1 + _ROUNDING for side in box):
        raise ValueError(f"the box reaches outside the image, which is {extent}")
    box = Box(*(min(max(side, 0.0), 1.0) for side in box))
    if box.right <= box.left or box.bottom <= box.top:
        raise ValueError("the box is empty or reversed: it needs a width and a height above 0")
    return box
