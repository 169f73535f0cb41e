"""The pages of a scan and the frames of an animation: which are searched, and turning to one."""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from .latentlang_images_headers import open_header
from .latentlang_images_limits import check_size
from .latentlang_images_parts import Part

MOST_PAGES = 1000
MOST_FRAMES = 8  # of one animation, spread from its first to its last
# The further images of a JPEG, a HEIC, an icon or a Photoshop file are previews, depth maps, sizes or layers.
PAGED_SUFFIXES = frozenset(
    {".tif", ".tiff", ".dcx", ".gif", ".png", ".apng", ".webp", ".avif", ".avifs", ".fli", ".flc"}
)
_WITH_PAGES, _WITH_FRAMES = {"TIFF", "DCX"}, {"GIF", "PNG", "WEBP", "AVIF", "FLI"}
_PREVIEW_OR_MASK = 0b101  # bits of a TIFF page's NewSubfileType


class LaterPages(NamedTuple):
    parts: tuple[Part, ...] = ()
    left_out: int = 0


def later_pages(path: str) -> LaterPages:
    """Those after the first. No pixel is decoded, and a file that cannot be opened has none: decoding will name it."""
    with suppress(Exception):
        if not _is_plainly_still(path):
            with Path(path).open("rb") as file:
                image = open_header(file)
                if image.format in _WITH_PAGES:
                    return _pages(path, image)
                if image.format in _WITH_FRAMES:
                    return _frames(path, image)
    return LaterPages()


def _is_plainly_still(path: str) -> bool:
    """Every search asks this of every PNG, WebP and AVIF, and Pillow takes ten times as long to say."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        start = os.read(descriptor, 4096)
    finally:
        os.close(descriptor)
    if start.startswith(b"\x89PNG"):
        return b"IDAT" in start and b"acTL" not in start
    if start.startswith(b"RIFF"):
        return not (start[12:16] == b"VP8X" and start[20] & 2)
    return start[4:8] == b"ftyp" and b"avis" not in start[:64]


def _pages(path: str, image: Any) -> LaterPages:
    numbers = []
    for number in count(2):
        try:
            image.seek(number - 1)
        except EOFError:
            break
        except Exception:  # a damaged page is listed, so that decoding names it
            numbers.append(number)
            break
        if not (image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK):
            numbers.append(number)
    parts = tuple(Part(path, number) for number in numbers[: MOST_PAGES - 1])
    return LaterPages(parts, len(numbers) - len(parts))


def _frames(path: str, image: Any) -> LaterPages:
    check_size(image.size, image.format)
    later = image.n_frames - 1
    taken = min(later, MOST_FRAMES - 1)
    numbers = [1 + round(step * later / taken) for step in range(1, taken + 1)]
    return LaterPages(tuple(Part(path, number, "frame") for number in numbers), later - taken)


def turn_to(image: Image.Image, part: Part) -> None:
    if part.number > 1:
        if image.format in _WITH_FRAMES:  # the frames before it are decoded on the way
            check_size(image.size, image.format)
        try:
            image.seek(part.number - 1)
        except EOFError:
            raise ValueError(f"the file has no {part.unit} {part.number}") from None
