"""Opening image files of every supported format: size limits, orientation, camera raw files, pages and frames.

Opening reads only the header, so that the size can be checked before any pixel is decoded. This module does not import
torch.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from threading import RLock
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from latentlang.utils.import_utils import import_optional_module

from .sources import MediaFragment, open_source, translate_read_errors

MAX_PIXELS = 256_000_000
MAX_SIDE = 250_000
# These decoders allocate several copies of the pixels. At its limit, no image needs much more than 2 GB.
MAX_PIXELS_BY_FORMAT = {"WEBP": 160_000_000, "JPEG2000": 100_000_000}
MAX_CONCURRENT_DECODE_PIXELS = 16_000_000  # larger images are decoded one at a time
MAX_METADATA_BYTES = 2**26  # the decompressed size of a PNG's ICC profile or text chunk
MAX_PAGES = 1000
MAX_FRAMES = 8  # sampled evenly from the first frame of an animation to the last
MIN_RAW_PREVIEW_SIDE = 224  # a smaller preview is only a thumbnail, so the sensor data is demosaiced instead

# fmt: off
RAW_SUFFIXES = frozenset({
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".iiq", ".k25", ".kdc", ".mef", ".mos",
    ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f",
})
# fmt: on
# The additional images in a JPEG, a HEIC, an icon or a Photoshop file are previews, depth maps, sizes or layers.
MULTIPAGE_SUFFIXES = frozenset(
    {".tif", ".tiff", ".dcx", ".gif", ".png", ".apng", ".webp", ".avif", ".avifs", ".fli", ".flc"}
)
_MULTIPAGE_FORMATS = {"TIFF", "DCX"}
_ANIMATED_FORMATS = {"GIF", "PNG", "WEBP", "AVIF", "FLI"}
_TIFF_PREVIEW_OR_MASK_BITS = 0b101  # in a page's NewSubfileType tag
_WEBP_ANIMATION_BIT = 0b10  # in the flags of the VP8X chunk

_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_AVIF_HEADER_BYTES = 2**16
# An `nclx` box with BT.2020 or Display P3 primaries, or with the PQ or HLG transfer function.
_NON_SRGB_NCLX_PATTERN = re.compile(rb"colrnclx\x00(?:[\x09\x0c]|.\x00[\x10\x12])", re.DOTALL)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_RAW_SIGNATURE_PATTERN = re.compile(
    rb"II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILM|\0MRM|FOVb|....ftypcrx|II....HEAPCCDR", re.DOTALL
)

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_TRANSPOSES = {_TRANSPOSE_BY_ORIENTATION[orientation] for orientation in (5, 6, 7, 8)}
_ORIENTATION_BY_LIBRAW_FLIP = {0: 1, 1: 2, 2: 4, 3: 3, 4: 5, 5: 8, 6: 6, 7: 7}

_BYTES_PER_PIXEL_BY_MODE = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2}  # all other modes take 4
_MEMORY_HEADROOM_BYTES = 2**26

_PILLOW_LIMITS_LOCK = RLock()
_LARGE_IMAGE_LOCK = RLock()


class StoredImage(NamedTuple):
    """An image in the orientation in which its file stores it.

    Attributes:
        image: The image, which may not be decoded yet. For a raw file, it is the embedded preview.
        transpose: The operation that makes `image` upright, if it needs one.
        upright_size: The full-resolution width and height after `transpose`.
    """

    image: Image.Image
    transpose: Image.Transpose | None
    upright_size: tuple[int, int]

    @classmethod
    def from_image(cls, image: Image.Image) -> Self:
        """Read an image's orientation.

        Args:
            image: An opened image.

        Returns:
            The image with its transpose and upright size.
        """
        transpose = get_exif_transpose(image)
        return cls(image, transpose, _transpose_size(image.size, transpose))


class AdditionalPages(NamedTuple):
    """The pages or frames of a file after the first.

    Attributes:
        fragments: The pages or frames to search.
        skipped_count: The number that `MAX_PAGES` or `MAX_FRAMES` excludes.
    """

    fragments: tuple[MediaFragment, ...] = ()
    skipped_count: int = 0


def get_suffix(file_name: str) -> str:
    """Return a file's extension. This is several times faster than pathlib, which matters in a large directory.

    Args:
        file_name: The file's name.

    Returns:
        The lowercase extension with its dot, or "".
    """
    dot_index = file_name.rfind(".")
    return file_name[dot_index:].lower() if dot_index >= 0 else ""


def validate_image_size(size: tuple[int, int], image_format: str | None = None) -> None:
    """Check an image's dimensions before it is decoded.

    Args:
        size: The width and height.
        image_format: Pillow's name for the format, which may have a lower limit.

    Raises:
        ValueError: The pixel count or the longer side exceeds its limit.
    """
    width, height = size
    max_pixels = MAX_PIXELS_BY_FORMAT.get(image_format or "", MAX_PIXELS)
    if width * height > max_pixels:
        raise ValueError(f"{width}x{height} exceeds the limit of {max_pixels:,} pixels")
    if max(size) > MAX_SIDE:
        raise ValueError(f"{width}x{height} exceeds the limit of {MAX_SIDE:,} pixels on a side")


@contextmanager
def limit_decode_memory(size: tuple[int, int], mode: str = "RGB") -> Iterator[None]:
    """Decode large images one at a time across threads, and report a `MemoryError` as an error of that image alone.

    Args:
        size: The width and height that the decoder will allocate.
        mode: The image's Pillow mode.
    """
    width, height = size
    if width * height <= MAX_CONCURRENT_DECODE_PIXELS:
        yield
        return
    try:
        with _LARGE_IMAGE_LOCK:
            # Fail in one allocation. Pillow allocates in blocks until none is left, which would crash other threads.
            np.empty(width * height * _BYTES_PER_PIXEL_BY_MODE.get(mode, 4) + _MEMORY_HEADROOM_BYTES, np.uint8)
            yield
    except MemoryError:
        raise ValueError(f"there is not enough memory for its {width}x{height} pixels") from None


def decode_pixels(image: Image.Image) -> None:
    """Decode an image in place.

    Args:
        image: An opened image that has passed `validate_image_size`.
    """
    # The TIFF and AVIF decoders check Pillow's own pixel limit again.
    is_large = image.width * image.height > MAX_CONCURRENT_DECODE_PIXELS
    with _override_pillow_limits() if is_large and image.format in ("TIFF", "AVIF") else nullcontext():
        image.load()


@contextmanager
def _override_pillow_limits() -> Iterator[None]:
    """Lift Pillow's process-wide limits, which reject a 200-megapixel photograph and 1 MB of XMP."""
    with _PILLOW_LIMITS_LOCK:
        original_limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = None, MAX_METADATA_BYTES
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = original_limits


def open_header(file: BinaryIO) -> Image.Image:
    """Open an image with Pillow or pillow-heif, without decoding its pixels.

    Args:
        file: A seekable binary stream, which must stay open until the image is decoded.

    Returns:
        The lazily decoded image.
    """
    file.seek(0)
    if file.read(12)[4:] in _HEIF_BRANDS and not _has_avif_brand(file):
        file.seek(0)
        with suppress(SyntaxError):
            return import_optional_module("pillow_heif", "pillow-heif").HeifImageFile(file)
    with _override_pillow_limits():
        image = Image.open(file)
    if image.format == "AVIF":
        image.info["nclx_profile"] = _read_avif_nclx_profile(file)
    return image


def _has_avif_brand(file: BinaryIO) -> bool:
    """Return whether a `mif1` or `msf1` file is AVIF, which pillow-heif can parse but has no decoder for."""
    file.seek(0)
    header = file.read(_AVIF_HEADER_BYTES)
    file_type_box = header[: int.from_bytes(header[:4])]
    return b"avif" in file_type_box or b"avis" in file_type_box


def _read_avif_nclx_profile(file: BinaryIO) -> dict[str, Any] | None:
    """Return the primary image's `nclx` profile, which Pillow does not expose, or None if the file is plain sRGB."""
    file.seek(0)
    if _NON_SRGB_NCLX_PATTERN.search(file.read(_AVIF_HEADER_BYTES)):
        # The matching box may belong to another item, such as a gain map.
        with suppress(ValueError, SyntaxError, RuntimeError, EOFError):
            return import_optional_module("pillow_heif", "pillow-heif").open_heif(file).info.get("nclx_profile")
    return None


def has_image_header(path: str) -> bool:
    """Detect an image by its content.

    Args:
        path: A regular file.

    Returns:
        Whether the file starts with the header of a supported format.
    """
    with Path(path).open("rb") as file:
        try:
            open_header(file)
        except Exception:  # Pillow's plugins raise exceptions of any type for other formats
            return False
    return True


def get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Read the EXIF orientation. Unlike `ImageOps.exif_transpose`, this is unaffected by other malformed tags.

    Args:
        image: An opened image.

    Returns:
        The operation that makes the image upright, or `None` if it needs none.
    """
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself.
        return None
    if image.format == "PNG" and not {"exif", "xmp", "Raw profile type exif"} & set(image.info):
        return None  # Parsing absent EXIF is as slow as decoding a small PNG.
    try:
        # The PNG plugin's override of `getexif` may decode the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        return _TRANSPOSE_BY_ORIENTATION.get(orientation[0] if isinstance(orientation, bytes) else int(orientation))
    except Exception:  # Image viewers also ignore corrupt EXIF.
        return None


def _transpose_size(size: tuple[int, int], transpose: Image.Transpose | None) -> tuple[int, int]:
    width, height = size
    return (height, width) if transpose in _AXIS_SWAPPING_TRANSPOSES else (width, height)


def open_stored_image(file: BinaryIO, fragment: MediaFragment) -> StoredImage:
    """Open one page or frame of a file in any supported format, including camera raw.

    Args:
        file: A seekable binary stream.
        fragment: The file's name, and the page or frame to select.

    Returns:
        The image with its orientation.
    """
    if fragment.number == 1 and _is_raw_candidate(file, fragment.path):
        raw_image = _open_raw_image(file)
        if raw_image:
            return raw_image
    image = open_header(file)
    _seek_page(image, fragment)
    return StoredImage.from_image(image)


def read_image_size(source: str | bytes) -> tuple[int, int]:
    """Read an image's dimensions from its header.

    Args:
        source: A path, a URL or encoded bytes.

    Returns:
        The full-resolution width and height of the upright image. For a raw file, they are those of the sensor.
    """
    with translate_read_errors(source), open_source(source) as (file, fragment):
        return open_stored_image(file, fragment).upright_size


def _is_raw_candidate(file: BinaryIO, file_name: str) -> bool:
    """Return whether to try LibRaw. Content counts too, so that bytes without a name decode to the same image."""
    file.seek(0)
    signature = file.read(16)
    if get_suffix(file_name) in RAW_SUFFIXES or _RAW_SIGNATURE_PATTERN.match(signature):
        return True
    if not signature.startswith(_TIFF_SIGNATURES):
        return False
    try:
        tags = open_header(file).getexif()
    except Image.UnidentifiedImageError:
        return True
    starts_with_preview = tags.get(ExifTags.Base.NewSubfileType) == 1
    return ExifTags.Base.DNGVersion in tags or starts_with_preview


def _open_raw_image(file: BinaryIO) -> StoredImage | None:
    """Open a raw file's embedded preview, which is much faster than demosaicing the sensor data.

    Returns:
        The image, or `None` if LibRaw cannot read the file. Many raw files are TIFFs, so Pillow may find a preview.
    """
    rawpy = import_optional_module("rawpy", "rawpy")
    file.seek(0)
    path = getattr(file, "name", "")
    # Given a path, LibRaw reads only the bytes that it needs. rawpy rejects a path that is not valid Unicode.
    with suppress(rawpy.LibRawError), rawpy.imread(path if path and path.isprintable() else file) as raw:
        sizes = raw.sizes
        validate_image_size((sizes.raw_width, sizes.raw_height))
        image = _extract_raw_preview(raw, rawpy)
        if image is None or min(image.size) < MIN_RAW_PREVIEW_SIDE:
            with suppress(rawpy.LibRawError), limit_decode_memory((sizes.width, sizes.height)):
                image = Image.fromarray(raw.postprocess(half_size=True, use_camera_wb=True, user_flip=0).squeeze())
        if image is not None:
            transpose = _TRANSPOSE_BY_ORIENTATION.get(_ORIENTATION_BY_LIBRAW_FLIP.get(sizes.flip, 1))
            width, height = _transpose_size((sizes.width, sizes.height), transpose)
            is_upright = transpose in _AXIS_SWAPPING_TRANSPOSES and image.height > image.width and height > width
            return StoredImage(image, None if is_upright else transpose, (width, height))
    return None


def _extract_raw_preview(raw: Any, rawpy: Any) -> Image.Image | None:
    """Return None if the preview is missing or unsupported. rawpy raises NotImplementedError for H.265 and JPEG XL."""
    try:
        preview = raw.extract_thumb()
        if preview.format == rawpy.ThumbFormat.JPEG:
            return open_header(io.BytesIO(preview.data))
        return Image.fromarray(preview.data.squeeze())
    except rawpy.LibRawError, NotImplementedError, Image.UnidentifiedImageError:
        return None


def list_additional_pages(path: str) -> AdditionalPages:
    """List the pages or frames after the first, without decoding any pixels.

    Args:
        path: An image file.

    Returns:
        The pages or frames. A file that cannot be opened has none: its error is reported when it is decoded.
    """
    with suppress(Exception):
        if not _has_single_frame_header(path):
            with Path(path).open("rb") as file:
                image = open_header(file)
                if image.format in _MULTIPAGE_FORMATS:
                    return _list_pages(path, image)
                if image.format in _ANIMATED_FORMATS:
                    return _sample_frames(path, image)
    return AdditionalPages()


def _has_single_frame_header(path: str) -> bool:
    """Return whether a PNG, WebP or AVIF is not animated. Every listing calls this, and Pillow is ten times slower."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        header = os.read(descriptor, 4096)
    finally:
        os.close(descriptor)
    if header.startswith(b"\x89PNG"):
        return b"IDAT" in header and b"acTL" not in header
    if header.startswith(b"RIFF"):
        return not (header[12:16] == b"VP8X" and header[20] & _WEBP_ANIMATION_BIT)
    return header[4:8] == b"ftyp" and b"avis" not in header[:64]


def _list_pages(path: str, image: Any) -> AdditionalPages:
    page_numbers = []
    for page_number in count(2):
        try:
            image.seek(page_number - 1)
        except EOFError:
            break
        except Exception:  # A corrupt page is listed, so that decoding reports it.
            page_numbers.append(page_number)
            break
        subfile_type = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) if image.format == "TIFF" else 0
        if not subfile_type & _TIFF_PREVIEW_OR_MASK_BITS:
            page_numbers.append(page_number)
    fragments = tuple(MediaFragment(path, page_number) for page_number in page_numbers[: MAX_PAGES - 1])
    return AdditionalPages(fragments, len(page_numbers) - len(fragments))


def _sample_frames(path: str, image: Any) -> AdditionalPages:
    validate_image_size(image.size, image.format)
    additional_count = image.n_frames - 1
    sample_count = min(additional_count, MAX_FRAMES - 1)
    frame_numbers = [1 + round(step * additional_count / sample_count) for step in range(1, sample_count + 1)]
    fragments = tuple(MediaFragment(path, frame_number, "frame") for frame_number in frame_numbers)
    return AdditionalPages(fragments, additional_count - sample_count)


def _seek_page(image: Image.Image, fragment: MediaFragment) -> None:
    if fragment.number == 1:
        return
    if image.format in _ANIMATED_FORMATS:  # Seeking decodes all the preceding frames.
        validate_image_size(image.size, image.format)
    try:
        image.seek(fragment.number - 1)
    except EOFError:
        raise ValueError(f"the file has no {fragment.unit} {fragment.number}") from None
