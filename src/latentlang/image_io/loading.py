"""Loading an image from any source as upright sRGB, and hashing its content."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from math import ceil, sqrt
from typing import BinaryIO
from zlib import crc32

import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_128_digest

from latentlang.utils.hashing import hash_file_metadata, hash_stream

from .color import WHITE, Color, convert_array_to_image, convert_to_srgb, downsample_image
from .formats import (
    MAX_CONCURRENT_DECODE_PIXELS,
    StoredImage,
    decode_pixels,
    get_exif_transpose,
    limit_decode_memory,
    open_stored_image,
    validate_image_size,
)
from .sources import (
    ImageSource,
    MediaFragment,
    normalize_source,
    open_source,
    parse_media_fragment,
    translate_read_errors,
)

MAX_FULL_RESOLUTION_PIXELS = 1_000_000  # a larger image is downsampled while loading, if a target size is given

_DECODE_ERRORS = (OSError, ValueError, SyntaxError)
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK_OVERHEAD_BYTES = 12  # the length, type and CRC fields
_PNG_CRITICAL_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"fdAT"}
_PNG_RENDERING_CHUNKS = {b"tRNS", b"eXIf", b"iCCP", b"acTL", b"fcTL"}
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_PADDINGS = (bytes(2048), bytes(range(255)) * 8)


def to_image_list(images: ImageSource | Sequence[ImageSource]) -> list[ImageSource]:
    """Normalize an argument that accepts one image or several.

    Args:
        images: One image source, a list or tuple of them, a 1-D array of them, or a 4-D batch of pixels.

    Returns:
        A list of image sources.
    """
    is_batch = isinstance(images, np.ndarray | torch.Tensor) and images.ndim in (1, 4)
    return list(images) if is_batch or isinstance(images, list | tuple) else [images]


def load_image(source: ImageSource, background: Color | None = WHITE, size: int | None = None) -> Image.Image:
    """Decode an image to upright 8-bit sRGB.

    Args:
        source: Any image source without a box.
        background: The color to composite transparent pixels on, or `None` to keep the alpha channel.
        size: The side to which the caller will resize the image. A large image is then downsampled, but normally
            stays at least 1.5 times this size.

    Returns:
        An RGB image, or an RGBA image if it has transparency and `background` is `None`.

    Raises:
        ImageReadError: The image is missing, corrupt or too large.
    """
    source = normalize_source(source)
    with translate_read_errors(source):
        if isinstance(source, torch.Tensor):
            source = source.numpy(force=True)
        if isinstance(source, np.ndarray):
            source = convert_array_to_image(source)
        if isinstance(source, Image.Image):
            validate_image_size(source.size)
            decode_pixels(source)
            return convert_to_srgb(source, get_exif_transpose(source), background)
        with open_source(source) as (file, fragment):
            return _decode_with_repair(file, fragment, background, size)


def _decode_stored_image(stored_image: StoredImage, background: Color | None, size: int | None) -> Image.Image:
    image, transpose = stored_image.image, stored_image.transpose
    validate_image_size(image.size, image.format)
    full_size = image.size
    min_side = None
    if size and image.width * image.height > MAX_FULL_RESOLUTION_PIXELS:
        min_side = max(3 * size // 2, 256)
        image.draft(None, (min_side, min_side))
    # A progressive JPEG is decoded at full resolution, even in draft mode.
    allocated_size = full_size if image.info.get("progressive") else image.size
    with limit_decode_memory(allocated_size, image.mode):
        decode_pixels(image)
        if image.format == "PNG":  # Its EXIF chunk may follow the pixel data.
            transpose = get_exif_transpose(image)
        factor = _compute_downsampling_factor(image, min_side) if min_side else 1
        if factor > 1:
            image = downsample_image(image, factor)
        return convert_to_srgb(image, transpose, background)


def _compute_downsampling_factor(image: Image.Image, min_side: int) -> int:
    """Return the factor that keeps the shorter side at `min_side`, or a larger one if the area requires it."""
    area_factor = ceil(sqrt(image.width * image.height / MAX_CONCURRENT_DECODE_PIXELS))
    return max(min(image.size) // min_side, area_factor)


def _decode_with_repair(
    file: BinaryIO, fragment: MediaFragment, background: Color | None, size: int | None
) -> Image.Image:
    """Return the decoded image, even if Pillow rejects the file, provided that all of its pixel data is present."""
    try:
        return _decode_stored_image(open_stored_image(file, fragment), background, size)
    except _DECODE_ERRORS as error:
        original_error = error.with_traceback(None)  # The traceback would keep the pixels in memory.
    with suppress(*_DECODE_ERRORS):
        images = [
            _decode_stored_image(open_stored_image(io.BytesIO(content), fragment), background, size)
            for content in _generate_repaired_copies(file)
        ]
        if images and images[0].tobytes() == images[-1].tobytes():
            return images[0]
    raise original_error


def _generate_repaired_copies(file: BinaryIO) -> Iterator[bytes]:
    """Yield repaired copies of a PNG or JPEG. Its pixel data is complete if they all decode to the same image.

    A JPEG without an end marker is padded in two ways. The copies differ only if the decoder consumes the padding.
    """
    file.seek(0)
    signature = file.read(8)
    if not signature.startswith((_PNG_SIGNATURE, _JPEG_SIGNATURE)):
        return
    content = signature + file.read()
    if signature == _PNG_SIGNATURE:
        yield _strip_png_metadata(content)
    elif not content.endswith(_JPEG_END_MARKER):
        content = content.rstrip(b"\0")  # An interrupted download leaves trailing zeros.
        stuffing_byte = b"\0" if content.endswith(b"\xff") else b""
        for padding in _JPEG_PADDINGS:
            yield content + stuffing_byte + padding + _JPEG_END_MARKER


def _strip_png_metadata(content: bytes) -> bytes:
    """Return a PNG with only its critical chunks, and those rendering chunks whose CRC is valid."""
    chunks = [_PNG_SIGNATURE]
    offset = len(_PNG_SIGNATURE)
    while offset < len(content):
        chunk_length = _PNG_CHUNK_OVERHEAD_BYTES + int.from_bytes(content[offset : offset + 4])
        chunk = content[offset : offset + chunk_length]
        offset += chunk_length
        chunk_type = chunk[4:8]
        is_valid_rendering_chunk = chunk_type in _PNG_RENDERING_CHUNKS and _has_valid_crc(chunk)
        if chunk_type in _PNG_CRITICAL_CHUNKS or is_valid_rendering_chunk:
            chunks.append(chunk)
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            break
    return b"".join(chunks)


def _has_valid_crc(chunk: bytes) -> bool:
    return crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def hash_image_file_metadata(source: ImageSource) -> bytes | None:
    """Hash the path, size and timestamps of an image file, as in `FileListing.metadata_hashes`.

    Args:
        source: Any image source.

    Returns:
        A 16-byte digest, or `None` unless `source` is an existing file or a page of one.
    """
    source = normalize_source(source)
    if not isinstance(source, str):
        return None
    try:
        file_stat = os.stat(parse_media_fragment(source).path)  # noqa: PTH116  (pathlib is three times slower)
    except OSError, ValueError:
        return None  # The error is reported when the image is decoded.
    return hash_file_metadata(source, file_stat)


def hash_image(source: ImageSource) -> bytes:
    """Hash an image's content, so that a file has one digest whether it is given as a path, bytes or base64.

    Args:
        source: Any image source without a box.

    Returns:
        A 16-byte digest of the encoded bytes and the page number or, for a decoded image, of its sRGB pixels.
    """
    source = normalize_source(source)
    if isinstance(source, np.ndarray | torch.Tensor | Image.Image):
        image = load_image(source, background=None)  # applies the palette, the color profile and the orientation
        return xxh3_128_digest(f"{image.mode} {image.size}".encode() + image.tobytes())
    with translate_read_errors(source), open_source(source) as (file, fragment):
        if fragment.number == 1:
            return hash_stream(file)
        metadata_hash = hash_image_file_metadata(fragment.path)
        file_digest = _hash_multipage_file(fragment.path, metadata_hash) if metadata_hash else hash_stream(file)
        return xxh3_128_digest(file_digest + str(fragment.number).encode())


@lru_cache(16)
def _hash_multipage_file(path: str, _metadata_hash: bytes) -> bytes:
    """Return the file's digest, memoized so that a long scan is not read once for each page."""
    with open_source(path) as (file, _):
        return hash_stream(file)
