"""HEIF and AVIF files: HDR and wide-gamut color, large sizes and shared brands."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from latentlang.image_io.color import convert_nclx_to_srgb
from latentlang.image_io.loading import load_image

BT709, BT2020, DISPLAY_P3 = 1, 9, 12
SRGB, PQ, HLG = 13, 16, 18


def encode_avif(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, "AVIF", speed=10, **options)
    return buffer.getvalue()


def encode_color(image_format, signal, primaries, transfer):
    """Return a file of one color. `signal` is its nonlinear RGB in 0..1."""
    pixels = np.full((64, 64, 3), signal)
    if image_format == "AVIF":
        content = encode_avif(Image.fromarray(np.rint(255 * pixels).astype(np.uint8)), quality=100)
        srgb_box = b"nclx" + struct.pack(">HH", BT709, SRGB)
        assert srgb_box in content
        return content.replace(srgb_box, b"nclx" + struct.pack(">HH", primaries, transfer))
    heif_file = pillow_heif.from_bytes("RGB;16", (64, 64), np.rint(65535 * pixels).astype(np.uint16).tobytes())
    buffer = io.BytesIO()
    heif_file.save(buffer, quality=-1, color_primaries=primaries, transfer_characteristics=transfer)
    return buffer.getvalue()


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "signal", "expected"),
    [
        # The signal levels of reference white and of an 18% grey card are from ITU-R BT.2408.
        (BT2020, PQ, (0.58, 0.58, 0.58), (255, 255, 255)),
        (BT2020, PQ, (0.38, 0.38, 0.38), (100, 100, 100)),
        (BT2020, PQ, (0.9, 0.9, 0.9), (255, 255, 255)),
        (BT2020, HLG, (0.75, 0.75, 0.75), (255, 255, 255)),
        (BT2020, HLG, (0.38, 0.38, 0.38), (100, 100, 100)),
        (BT2020, PQ, (0.4469, 0.3892, 0.2936), (160, 100, 50)),
        (DISPLAY_P3, SRGB, (0.5941, 0.4029, 0.2329), (160, 100, 50)),
        (BT709, SRGB, (0.58, 0.38, 0.2), (148, 97, 51)),
    ],
)
def test_nclx_color_is_converted_to_srgb(image_format, primaries, transfer, signal, expected):
    image = load_image(encode_color(image_format, signal, primaries, transfer))
    assert image.getpixel((32, 32)) == pytest.approx(expected, abs=4)
    assert load_image(image).tobytes() == image.tobytes()


@given(st.sampled_from([BT709, BT2020, DISPLAY_P3]), st.sampled_from([SRGB, PQ, HLG]), st.integers(0, 255))
def test_conversion_keeps_grey_ramp_neutral_and_alpha_unchanged(primaries, transfer, alpha):
    ramp = Image.linear_gradient("L").convert("RGB")
    ramp.putalpha(alpha)
    converted = convert_nclx_to_srgb(ramp, {"color_primaries": primaries, "transfer_characteristics": transfer})
    column = np.asarray(converted)[:, 0].astype(int)
    assert (column[:, 3] == alpha).all()
    assert np.ptp(column[:, :3], axis=1).max() <= 1
    assert (np.diff(column[:, 0]) >= 0).all()
    assert (column[0, 0], column[-1, 0]) == (0, 255)


def test_48_megapixel_avif_is_read_and_pillow_limit_is_restored():
    pixel_limit = Image.MAX_IMAGE_PIXELS
    content = encode_avif(Image.new("L", (8000, 6000), 200))
    assert load_image(content, size=224).getpixel((9, 9)) == pytest.approx((200, 200, 200), abs=3)
    assert pixel_limit == Image.MAX_IMAGE_PIXELS


def test_avif_with_generic_major_brand_is_read():
    content = encode_avif(Image.new("RGB", (64, 64), "white")).replace(b"ftypavif", b"ftypmif1")
    assert load_image(content).getpixel((9, 9)) == (255, 255, 255)
