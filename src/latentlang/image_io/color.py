"""Conversion of decoded pixels of any mode, bit depth, color profile and transparency to 8-bit sRGB."""

import io
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import ceil
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFilter

Color = Sequence[int]

WHITE = (255, 255, 255)
GRAY = (128, 128, 128)
BLACK = (0, 0, 0)
COLOR_TOLERANCE = 32  # the per-channel difference, out of 255, that still matches. It allows for JPEG artifacts

_MAX_HIDDEN_FRACTION = 0.03  # the fraction of an image's total opacity that may be invisible on the background
_ALPHA_SAMPLE_SIDE = 128
_FRINGE_WIDTH = 2  # in pixels of the downsampled image
_RANGE_TOLERANCE = 1e-3
_DOWNSAMPLE_STRIP_PIXELS = 2**22
_NCLX_STRIP_PIXELS = 2**20

# The `transfer_characteristics` codes of ITU-T H.273.
_PQ_TRANSFER = 16
_HLG_TRANSFER = 18
# HDR reference white, from ITU-R BT.2408. It maps to sRGB white.
_PQ_WHITE_NITS = 203
_HLG_WHITE_SIGNAL = 0.75
_HLG_SYSTEM_GAMMA = 1.2
_SRGB_LUMINANCE_WEIGHTS = np.array([0.2126, 0.7152, 0.0722], np.float32)
# Linear RGB to linear sRGB, by the `color_primaries` code: 9 is BT.2020, and 12 is Display P3.
_SRGB_MATRIX_BY_PRIMARIES = {
    9: np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32),
    12: np.array([[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]], np.float32),
}


def convert_to_srgb(image: Image.Image, transpose: Image.Transpose | None, background: Color | None) -> Image.Image:
    """Convert a decoded image to upright 8-bit sRGB.

    Args:
        image: An image of any mode.
        transpose: The operation that makes it upright, if it needs one.
        background: The color to composite transparent pixels on, or `None` to keep the alpha channel.

    Returns:
        An RGB image, or an RGBA image if `image` has transparency and `background` is `None`.
    """
    icc_profile, nclx_profile = image.info.get("icc_profile"), image.info.get("nclx_profile")
    if transpose is not None:
        image = image.transpose(transpose)
    if _has_high_bit_depth(image):  # Pillow's own conversion clips these modes at 255.
        image = _scale_to_8_bits(np.asarray(image), is_16_bit=image.mode.startswith("I;16"))

    has_icc_profile = isinstance(icc_profile, bytes) and image.mode in ("RGB", "RGBA", "CMYK")
    icc_transform = _build_icc_transform(icc_profile, image.mode) if has_icc_profile else None
    if icc_transform:
        image = icc_transform.apply(image)
    elif nclx_profile:
        image = convert_nclx_to_srgb(image, nclx_profile)

    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    return image if background is None else _composite_on_background(image, background)


def convert_array_to_image(array: np.ndarray) -> Image.Image:
    """Convert an array to an 8-bit image.

    Args:
        array: Pixels of shape `(height, width)`, `(height, width, channels)` or `(channels, height, width)`. Floats
            are in 0..1, uint16 values in 0..65535, and other integers in 0..255.

    Returns:
        The image.
    """
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4) or not array.size:
        raise ValueError(f"expected the shape (height, width) or (height, width, channels), not {array.shape}")
    if array.dtype != np.uint8:
        white_level = _get_white_level(array.dtype)
        if not _is_in_range(array, white_level):
            raise ValueError(f"{array.dtype} values must lie in 0..{white_level}, not {array.min()}..{array.max()}")
        array = np.rint(array.astype(np.float32) * (255 / white_level)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def downsample_image(image: Image.Image, factor: int) -> Image.Image:
    """Apply `Image.reduce` to an image of any mode.

    Most modes must be converted first. That is done in horizontal strips, to avoid a second full-size copy.

    Args:
        image: A decoded image.
        factor: The integer by which to divide the width and the height.

    Returns:
        The smaller image, with the color profile of `image`.
    """
    if image.mode in ("RGB", "L", "CMYK", "I", "F") and not image.has_transparency_data:
        return image.reduce(factor)
    if _has_high_bit_depth(image):
        mode = "I"
    elif image.has_transparency_data:
        mode = "RGBA"
    else:
        mode = "RGB"
    result = Image.new(mode, (ceil(image.width / factor), ceil(image.height / factor)))
    strip_height = factor * max(1, _DOWNSAMPLE_STRIP_PIXELS // (factor * image.width))
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        result.paste(strip.convert(mode).reduce(factor), (0, top // factor))
    result.info |= {key: image.info.get(key) for key in ("icc_profile", "nclx_profile")}
    return result.convert("I;16") if mode == "I" else result


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _get_white_level(dtype: np.dtype) -> int:
    if dtype.kind in "fb":
        return 1
    return 65535 if dtype == np.uint16 else 255


def _is_in_range(array: np.ndarray, white_level: int) -> bool:
    return bool(-_RANGE_TOLERANCE <= array.min() <= array.max() <= white_level + _RANGE_TOLERANCE)


def _scale_to_8_bits(array: np.ndarray, is_16_bit: bool) -> Image.Image:
    """Scale by the lowest common white level that covers the values, since files do not record it.

    Scanners store 12-bit values in 16 bits, and floats range up to either 1 or 255.

    Returns:
        The 8-bit image.
    """
    white_levels = [4095, 65535] if is_16_bit else [255, 4095, 65535]
    if array.dtype.kind == "f":
        white_levels.insert(0, 1)
    for white_level in white_levels:
        if _is_in_range(array, white_level):
            return convert_array_to_image(np.divide(array, white_level, dtype=np.float32))
    raise ValueError(f"pixel values must lie in 0..65535, not {array.min()}..{array.max()}")


@lru_cache(16)
def _build_icc_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None for a corrupt or mismatched profile, which image viewers also ignore."""
    output_mode = "RGB" if mode == "CMYK" else mode
    try:
        return ImageCms.buildTransform(io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), mode, output_mode)
    except ImageCms.PyCMSError:
        return None


def compute_color_mask(pixels: np.ndarray, color: np.ndarray | Color) -> np.ndarray:
    """Find the pixels that are within `COLOR_TOLERANCE` of a color in every channel.

    Args:
        pixels: uint8 RGB or RGBA values of shape `(..., channels)`.
        color: An RGB color.

    Returns:
        A boolean mask of shape `(...)`.
    """
    # Comparing each channel separately is many times faster than reducing over the last axis.
    red_mask, green_mask, blue_mask = (
        abs(pixels[..., channel].astype(np.int16) - int(value)) <= COLOR_TOLERANCE
        for channel, value in enumerate(color)
    )
    return red_mask & green_mask & blue_mask


def _composite_on_background(image: Image.Image, background: Color) -> Image.Image:
    """Return an RGBA image as RGB. If `background` would hide the content, as white hides a white icon, use another."""
    sample_size = [min(side, _ALPHA_SAMPLE_SIDE) for side in image.size]
    sample = np.asarray(image.resize(sample_size, Image.Resampling.NEAREST))
    if sample[..., 3].min() < 255 and _compute_hidden_fraction(sample, background) > _MAX_HIDDEN_FRACTION:
        # Clamping makes all acceptable colors tie, so that the first of them is chosen.
        background = min(
            (GRAY, BLACK, WHITE), key=lambda color: max(_compute_hidden_fraction(sample, color), _MAX_HIDDEN_FRACTION)
        )
    return Image.alpha_composite(Image.new("RGBA", image.size, (*background, 255)), image).convert("RGB")


def _compute_hidden_fraction(pixels: np.ndarray, background: Color) -> float:
    """Return the fraction of opacity in the color of `background`, excluding anti-aliased fringes of visible shapes."""
    opacity = pixels[..., 3]
    matches_background = compute_color_mask(pixels, background)
    visible_opacity = Image.fromarray(np.where(matches_background, 0, opacity))
    nearby_visible_opacity = np.asarray(visible_opacity.filter(ImageFilter.MaxFilter(2 * _FRINGE_WIDTH + 1)))
    is_hidden = matches_background & (nearby_visible_opacity <= opacity // 2)
    return float(opacity[is_hidden].sum() / max(opacity.sum(), 1))


def convert_nclx_to_srgb(image: Image.Image, profile: Mapping[str, Any]) -> Image.Image:
    """Convert a wide-gamut or HDR HEIF or AVIF image to sRGB. Highlights above reference white are clipped.

    Args:
        image: The decoded 8-bit image. Its alpha channel is preserved.
        profile: pillow-heif's `nclx_profile`, with `color_primaries` and `transfer_characteristics`.

    Returns:
        An RGB or RGBA image, or `image` itself if `profile` is neither HDR nor wide-gamut.
    """
    transfer = profile["transfer_characteristics"]
    matrix = _SRGB_MATRIX_BY_PRIMARIES.get(profile["color_primaries"])
    is_hdr = transfer in (_PQ_TRANSFER, _HLG_TRANSFER)
    if matrix is None and not is_hdr:
        return image

    lookup_table = _build_linear_lookup_table(transfer).astype(np.float32)
    pixels = np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    strip_height = max(1, _NCLX_STRIP_PIXELS // image.width)
    for top in range(0, image.height, strip_height):
        strip = pixels[top : top + strip_height, :, :3]
        linear = lookup_table[strip]
        if matrix is not None:
            linear = (linear @ matrix.T).clip(min=0)
        if transfer == _HLG_TRANSFER:
            luminance = linear @ _SRGB_LUMINANCE_WEIGHTS
            linear *= luminance[..., None] ** (_HLG_SYSTEM_GAMMA - 1)
        if is_hdr:  # Dividing by the largest channel preserves the hue of a clipped highlight.
            linear /= linear.max(axis=-1, keepdims=True).clip(min=1)
        strip[:] = np.rint(255 * _encode_srgb(linear.clip(max=1)))
    return Image.fromarray(pixels)


def _build_linear_lookup_table(transfer: int) -> np.ndarray:
    """Return the linear light of each 8-bit value, with white at 1. SDR curves are read as sRGB, as browsers do."""
    signal = np.linspace(0, 1, 256)
    if transfer == _PQ_TRANSFER:
        return _decode_pq(signal) / _PQ_WHITE_NITS
    if transfer == _HLG_TRANSFER:
        return _decode_hlg(signal) / _decode_hlg(np.array(_HLG_WHITE_SIGNAL))
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """Return luminance in nits, by the PQ EOTF of ITU-R BT.2100."""
    m1, m2 = 2610 / 16384, 2523 / 32
    c1, c2, c3 = 3424 / 4096, 2413 / 128, 2392 / 128
    power = signal ** (1 / m2)
    return 10_000 * ((power - c1).clip(min=0) / (c2 - c3 * power)) ** (1 / m1)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """Return scene light in 0..1, by the inverse HLG OETF of ITU-R BT.2100."""
    a, b, c = 0.17883277, 0.28466892, 0.55991073
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)


def _encode_srgb(linear: np.ndarray) -> np.ndarray:
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
