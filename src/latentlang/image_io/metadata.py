"""Reading the XMP, IPTC and EXIF metadata that is embedded in an image file, with Exiv2."""

import mmap
import re
from collections import defaultdict
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import exiv2

from .formats import open_header

# Exiv2 finds no metadata in the item layout that libheif writes, so the decoder extracts it from these formats.
_HEIF_MIME_TYPES = {"image/heic", "image/heif", "image/avif"}
_COMMENT_KEY = "Exif.Photo.UserComment"
# Exiv2 starts a comment with the name of its encoding, and replaces one that is not text.
_COMMENT_ANNOTATIONS = re.compile(r"^(charset=\w+ ?)?(binary comment$)?")
# The XMP toolkit in Exiv2 has global state.
_EXIV2_LOCK = Lock()

# Exiv2 logs a warning without a file name for each unusual maker note. It still raises its errors.
exiv2.LogMsg.setLevel(exiv2.LogMsg.Level.mute)


class EmbeddedMetadata(NamedTuple):
    """The metadata of one file.

    Attributes:
        xmp: The XMP packet, or `b""`.
        fields: The non-blank values of each IPTC and EXIF field, by Exiv2 key, such as `Exif.Image.Artist`.
    """

    xmp: bytes
    fields: dict[str, list[str]]


def read_embedded_metadata(path: str | Path, keys: Collection[str]) -> EmbeddedMetadata:
    """Read the XMP packet and selected IPTC and EXIF fields of an image file.

    Args:
        path: The image file.
        keys: The Exiv2 keys of the fields to read.

    Returns:
        The metadata, which is empty for a format that Exiv2 does not support.

    Raises:
        ValueError: The file is unreadable, or its metadata is corrupt.
    """
    try:
        with Path(path).open("rb") as file, _EXIV2_LOCK:
            # Exiv2 accepts only some file names as paths. A memory map also reads only the pages that it needs.
            image = _parse_metadata(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            if image.mimeType() not in _HEIF_MIME_TYPES:
                return EmbeddedMetadata(image.xmpPacket().encode(errors="replace"), _get_fields(image, keys))
            blocks = open_header(file).info
            exif_block = (blocks.get("exif") or b"").removeprefix(b"Exif\0\0")
            fields = _get_fields(_parse_metadata(exif_block), keys) if exif_block else {}
            return EmbeddedMetadata(blocks.get("xmp") or b"", fields)
    except (exiv2.Exiv2Error, OSError, ValueError, SyntaxError, RuntimeError) as error:
        if getattr(error, "code", None) == exiv2.ErrorCode.kerMemoryContainsUnknownImageType:
            return EmbeddedMetadata(b"", {})
        cause = getattr(error, "message", None) or getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read the metadata embedded in {Path(path).name} ({cause})") from None


def _parse_metadata(content: bytes | mmap.mmap) -> Any:
    image = exiv2.ImageFactory.open(content)
    image.readMetadata()
    return image


def _get_fields(image: Any, keys: Collection[str]) -> dict[str, list[str]]:
    exif_data = image.exifData()
    # A lookup by key is faster than iterating over the hundreds of fields in a maker note.
    exif_fields = [exif_data[key] for key in keys if key.startswith("Exif.") and key in exif_data]
    fields = defaultdict(list)
    for datum in chain(exif_fields, image.iptcData()):
        key = datum.key()
        text = _decode_value(datum) if key in keys else ""
        if text:
            fields[key].append(text)
    return dict(fields)


def _decode_value(datum: Any) -> str:
    """Return a field decoded as UTF-8 or, failing that, as Windows-1252, as the Metadata Working Group specifies."""
    text = datum.toString()
    if datum.typeId() == exiv2.TypeId.unsignedByte:  # Windows' own fields, and the comments that Pillow writes
        text = _decode_byte_array(datum.key(), bytes(map(int, text.split())))
    elif datum.key() == _COMMENT_KEY:
        text = _COMMENT_ANNOTATIONS.sub("", text)
    content = text.encode(errors="surrogateescape").replace(b"\0", b" ").strip()
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _decode_byte_array(key: str, content: bytes) -> str:
    if key != _COMMENT_KEY:
        return content.decode("utf-16-le", errors="replace")
    encoding_name, text_bytes = content[:8], content[8:]
    if encoding_name == b"UNICODE\0":
        return text_bytes.decode("utf-16-be" if text_bytes.startswith(b"\0") else "utf-16", errors="replace")
    return text_bytes.decode(errors="surrogateescape") if encoding_name.startswith(b"ASCII") else ""
