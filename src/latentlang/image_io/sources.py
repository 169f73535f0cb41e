"""The forms in which an image can be specified, and access to the bytes behind each.

A path may end in a media fragment that selects a page, a frame or a box, such as `scan.tif#page=2` or
`fade.gif#frame=2&xywh=percent:10,20,30,40`. This module does not import torch.
"""

import io
import os
import re
from base64 import b64decode
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import Any, BinaryIO
from urllib.request import urlopen

from PIL import Image

from latentlang.utils.exceptions import ImageReadError
from latentlang.utils.validation import format_errors

# A path, a URL, base64, encoded bytes, a `datasets.Image` cell, a PIL image, or an array of uint8 or of floats in 0..1.
ImageSource = Any

MAX_DOWNLOAD_BYTES = 2**28
DOWNLOAD_TIMEOUT_SECONDS = 30
MAX_SOURCE_NAME_LENGTH = 400

_BASE64_PATTERN = re.compile(r"[A-Za-z0-9+/\r\n]{80,}={0,2}\s*")
_FRAGMENT_FIELD = r"(?:page|frame|xywh)=[^#&/\\]*"
_FRAGMENT_PATTERN = re.compile(rf"{_FRAGMENT_FIELD}(?:&{_FRAGMENT_FIELD})*")
_PAGE_NUMBER_PATTERN = re.compile(r"0*[1-9][0-9]{0,8}")


@dataclass(frozen=True)
class MediaFragment:
    """A page or frame of an image file, with an optional box.

    Attributes:
        path: The file's path or URL.
        number: The 1-based number of the page or frame.
        unit: "page" or "frame".
        xywh: The unparsed value of the `xywh` field, which `split_image_and_box` parses.
    """

    path: str
    number: int = 1
    unit: str = "page"
    xywh: str | None = None

    @property
    def name(self) -> str:
        """The path with the page or frame fragment, but without the box. A first page has no fragment."""
        return self.path if self.number == 1 else f"{self.path}#{self.unit}={self.number}"


@dataclass(frozen=True)
class UnreadableImage:
    """An image source that raises when it is opened, such as a URL in a dataset's cell.

    Attributes:
        name: The name to show in the error message.
        cause: The reason to show in the error message.
    """

    name: str
    cause: str


def parse_media_fragment(source: str | os.PathLike[str]) -> MediaFragment:
    """Split a path from its media fragment.

    Args:
        source: A path. If a file with exactly this name exists, any `#` is part of its name.

    Returns:
        The file, and the page or frame and box that the fragment selects.

    Raises:
        ImageReadError: The fragment repeats a field, or has an invalid page number.
    """
    name = os.fspath(source)
    path, _, fragment = name.rpartition("#")
    if not (path and _FRAGMENT_PATTERN.fullmatch(fragment)) or os.path.lexists(name):
        return MediaFragment(name)
    key_value_pairs = [field.split("=", 1) for field in fragment.split("&")]
    fields = dict(key_value_pairs)
    has_repeated_key = len(fields) < len(key_value_pairs)
    xywh = fields.pop("xywh", None)
    if has_repeated_key or len(fields) > 1:
        raise create_read_error(name, "specify at most one page or frame, and one box")
    unit, number = next(iter(fields.items()), ("page", "1"))
    if not _PAGE_NUMBER_PATTERN.fullmatch(number):
        raise create_read_error(name, f"{unit}={number} must be an integer, and the first is 1")
    return MediaFragment(path, int(number), unit, xywh)


def normalize_source(source: ImageSource) -> ImageSource:
    """Reduce an image source to its simplest type.

    Args:
        source: Any image source.

    Returns:
        The bytes or path of a `datasets.Image` cell, a path as a `str`, or else `source`.
    """
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path", source)
    return os.fspath(source) if isinstance(source, os.PathLike) else source


def get_source_name(source: ImageSource) -> str:
    """Return the name of an image source for error messages.

    Args:
        source: Any image source.

    Returns:
        The path or URL, truncated to `MAX_SOURCE_NAME_LENGTH`, or "the image" for an in-memory source.
    """
    source = source.name if isinstance(source, UnreadableImage) else normalize_source(source)
    return source[:MAX_SOURCE_NAME_LENGTH] if isinstance(source, str) else "the image"


def get_source_byte_count(source: ImageSource) -> int:
    """Return the encoded size of an image.

    Args:
        source: Any image source.

    Returns:
        The size in bytes, or 0 for a decoded image and for a missing file.
    """
    source = normalize_source(source)
    try:
        if isinstance(source, str):
            return Path(parse_media_fragment(source).path).stat().st_size
    except OSError, ValueError:
        return 0
    return len(source) if isinstance(source, bytes) else 0


def create_read_error(source: ImageSource, reason: str) -> ImageReadError:
    """Create the error for an unreadable image.

    Args:
        source: The image.
        reason: Why it cannot be read.

    Returns:
        An error with the message "cannot read NAME: REASON".
    """
    return ImageReadError(f"cannot read {get_source_name(source)}: {reason}", reason)


@contextmanager
def translate_read_errors(source: ImageSource) -> Iterator[None]:
    """Convert any exception from the block, except `MemoryError`, to an `ImageReadError`.

    Args:
        source: The image that the block reads, which the error message names.
    """
    try:
        yield
    except MemoryError, ImageReadError:
        raise
    except Image.UnidentifiedImageError:
        raise create_read_error(source, "not a known image format") from None
    except Exception as error:  # decoders raise exceptions of any type for a corrupt file
        raise create_read_error(source, str(getattr(error, "strerror", None) or error)) from None


@contextmanager
def open_source(source: ImageSource) -> Iterator[tuple[BinaryIO, MediaFragment]]:
    """Open an encoded image.

    Args:
        source: Bytes, a path, a URL or base64, as returned by `normalize_source`. It must not have a box.

    Yields:
        The entire file as a binary stream, and the page or frame that `source` selects.
    """
    if isinstance(source, bytes):
        yield io.BytesIO(source), MediaFragment("")
        return
    if isinstance(source, UnreadableImage):
        raise ValueError(source.cause)
    if not isinstance(source, str):
        raise ValueError(f"expected a path, a PIL image or an array, not {type(source).__name__}")
    fragment = parse_media_fragment(source)
    if fragment.xywh is not None:
        raise ValueError("a box (#xywh=) is not supported here: pass the entire image")
    with _open_stream(fragment.path) as file:
        yield file, fragment


def _open_stream(location: str) -> BinaryIO:
    """Return a stream over the content of a URL, a base64 string or a local file."""
    if location.startswith(("http://", "https://", "data:image/")):
        with urlopen(location, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
            content = response.read(MAX_DOWNLOAD_BYTES + 1)
        if len(content) > MAX_DOWNLOAD_BYTES:
            raise ValueError(f"the download exceeds the limit of {MAX_DOWNLOAD_BYTES // 2**20} MiB")
        return io.BytesIO(content)
    if _BASE64_PATTERN.fullmatch(location) and not os.path.lexists(location):
        return io.BytesIO(b64decode(location))
    if not S_ISREG(Path(location).stat().st_mode):  # reading a pipe or a device can block forever
        raise ValueError("it is a directory, a pipe or a device, not a regular file")
    return Path(location).open("rb")


class ImageTable:
    """The distinct images of a split or of a call, which rows refer to by index.

    Two sources are the same image if they are equal paths, equal bytes or the same object.

    Attributes:
        sources: The distinct image sources, in order of first occurrence.
        origins: For each source, the location that first referred to it, for error messages.
    """

    def __init__(self) -> None:
        self.sources: list[ImageSource] = []
        self.origins: list[str] = []
        self._index_by_key: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self.sources)

    def add_images(self, images: Iterable[ImageSource], origin: str = "") -> list[int]:
        """Append the images that are not yet in the table.

        Args:
            images: The image sources.
            origin: The location that refers to them, such as "train.jsonl, row 3".

        Returns:
            The index in `sources` of each image.
        """
        indices = []
        for source in map(normalize_source, images):
            key = source if isinstance(source, str | bytes) else id(source)
            if key not in self._index_by_key:
                self._index_by_key[key] = len(self.sources)
                self.sources.append(source)
                self.origins.append(origin)
            indices.append(self._index_by_key[key])
        return indices

    def raise_read_errors(self, errors: Mapping[int, ValueError]) -> None:
        """Raise one error that lists every unreadable image with its origin, if there are any.

        Args:
            errors: The error of each unreadable image, by its index in `sources`.

        Raises:
            ImageReadError: `errors` is not empty. Its `reason` is that of the first image.
        """
        if not errors:
            return
        messages = []
        for index in sorted(errors):
            origin = self.origins[index]
            messages.append(f"{origin}: {errors[index]}" if origin else str(errors[index]))
        raise ImageReadError(format_errors(messages), getattr(errors[min(errors)], "reason", ""))
