import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from latentlang.image_io.autocrop import AutoCropTransform
from latentlang.image_io.loading import load_image
from latentlang.image_io.transforms import ImageTransform, decode_batches
from latentlang.utils.exceptions import ImageReadError

PIXELS = np.kron(
    np.array([[[255, 0, 0], [0, 0, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8), np.ones((8, 16, 1), np.uint8)
)
IMAGE = Image.fromarray(PIXELS)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_rotated_image(image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(IMAGE.rotate(90, expand=True), image_format, exif=exif, lossless=True)


@pytest.mark.parametrize(
    "source",
    [
        PIXELS / 255,
        PIXELS.astype(int),
        torch.tensor(PIXELS).permute(2, 0, 1),
        IMAGE.quantize(),
        encode_image(IMAGE.convert("CMYK"), "TIFF"),
        encode_image(
            Image.fromarray(
                np.dstack([PIXELS | 77 * ~PIXELS.any(2, keepdims=True), 255 * PIXELS.any(2)]).astype(np.uint8)
            )
        ),
        *map(encode_rotated_image, ("PNG", "WEBP", "TIFF")),
    ],
    ids=[
        "floats",
        "integers",
        "tensor",
        "palette",
        "cmyk",
        "transparent",
        "rotated png",
        "rotated webp",
        "rotated tiff",
    ],
)
def test_all_source_types_and_modes_give_same_pixels(source):
    assert (np.asarray(load_image(source, background=(0, 0, 0))) == PIXELS).all()


def test_16_bit_values_are_scaled_not_clipped():
    assert load_image(encode_image(Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)))).getpixel((0, 0)) == (
        128,
        128,
        128,
    )


@pytest.mark.parametrize("values", [np.uint16(76 * 16), np.int32(76 * 16), np.float32(76), np.float32(76 / 255)])
def test_12_bit_and_float_values_are_scaled_to_8_bits(values):
    assert load_image(encode_image(Image.fromarray(np.full((4, 4), values)), "TIFF")).getpixel((0, 0)) == (76, 76, 76)


def test_wide_image_is_padded_with_border_color():
    image = Image.new("RGB", (200, 100), (9, 90, 9))
    image.paste("red", (75, 25, 125, 75))
    red = ImageTransform(64)(image)[0] > 128
    assert red.any(0).sum() == red.any(1).sum() == 16
    assert ImageTransform(64)(image)[:, 0, 0].tolist() == [9, 90, 9]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(encode_image(IMAGE)[:70], "truncated"), (b"words", "not a known image"), (None, "No such file")],
    ids=["truncated", "text", "missing"],
)
def test_read_error_names_file_and_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "x.png").write_bytes(content)
    with pytest.raises(ValueError, match=rf"x.png: .*{cause}"):
        load_image(tmp_path / "x.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_out_of_range_array_and_oversized_image_are_rejected():
    with pytest.raises(ValueError, match=r"must lie in 0..1"):
        load_image(PIXELS.astype(float))
    with pytest.raises(ValueError, match="exceeds the limit"):
        load_image(b"P4 17000 17000\n")


def test_icc_profile_is_applied():
    """Swapping the profile's red and blue primaries makes stored red mean blue."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    red = Image.new("RGB", (4, 4), (255, 0, 0))
    colors = [
        load_image(encode_image(red, icc_profile=icc)).getpixel((0, 0))
        for icc in (profile, swapped_profile, b"corrupt")
    ]
    assert np.allclose(colors, [(255, 0, 0), (0, 0, 255), (255, 0, 0)], atol=2)


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_is_downsampled_and_pillow_limit_is_restored():
    limit, exif = Image.MAX_IMAGE_PIXELS, Image.Exif()
    exif[0x0112] = 6
    image = load_image(encode_image(Image.new("L", (16_320, 12_240), 90), "JPEG", exif=exif), size=224)
    assert 224 < image.width < image.height < 1000
    assert image.getpixel((9, 9)) == (90, 90, 90)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_batch_decoding_returns_typed_errors_without_tracebacks():
    [batch] = decode_batches([b"words", IMAGE], [[0, 1]], ImageTransform(8))
    assert batch.indices == [1]
    assert isinstance(batch.errors[0], ImageReadError)
    assert batch.errors[0].reason == "not a known image format"
    assert batch.errors[0].__traceback__ is None


def test_transform_fingerprints_equal_those_of_released_versions():
    """Saved concepts and cache keys contain hashes of these strings."""
    transform = ImageTransform(224, fit="stretch", resample=3)
    assert transform.fingerprint == "Framing(size=224, background=(255, 255, 255), fit='stretch', resample=3)"
    autocrop = AutoCropTransform(64, (0, 0, 0), object_size=0.25)
    settings = "size=64, background=(0, 0, 0), fit='pad', resample=2"
    assert autocrop.fingerprint == f"SceneFraming({settings}, object_size=0.25)"
    assert autocrop.base_transform.fingerprint == f"Framing({settings})"
