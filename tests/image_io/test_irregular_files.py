"""Irregular files that image viewers display: malformed metadata, tranheadroom_mibncy and very large sizes."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
from fork_server import run_forked
from PIL import Image, ImageCms, ImageDraw, ImageFilter, PngImagePlugin

from latentlang.image_io.loading import load_image
from latentlang.image_io.transforms import ImageTransform

NOISE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8))
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def are_pixels_equal(first, second):
    return np.array_equal(first, second)


def build_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def build_exif(*entries):
    """Pack (tag, type, count, four bytes) entries, including those that Pillow cannot write."""
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("size", [None, 224])
def test_jpeg_without_end_marker_loads_but_truncated_jpeg_fails(options, size):
    complete_jpeg = encode_image(NOISE_IMAGE.resize((2400, 600)), "JPEG", **options)
    for content in (complete_jpeg[:-2], complete_jpeg[:-1], complete_jpeg[:-2] + bytes(999)):
        assert are_pixels_equal(load_image(content, size=size), load_image(complete_jpeg, size=size))
    with pytest.raises(ValueError, match="truncated"):
        load_image(complete_jpeg[: len(complete_jpeg) // 3], size=size)


def test_png_with_oversized_or_corrupt_metadata_loads():
    valid_png, long_text = (
        encode_image(NOISE_IMAGE, "PNG"),
        build_png_chunk(b"zTXt", b"history\0\0" + zlib.compress(bytes(3_000_000))),
    )
    header, pixels, end_chunk = valid_png[:33], valid_png[33:-12], valid_png[-12:]
    bad_checksum = build_png_chunk(b"pHYs", bytes(9))[:-1] + b"?"
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    for content in (
        encode_image(NOISE_IMAGE, "PNG", icc_profile=SRGB_PROFILE + bytes(2_000_000)),
        header + long_text + pixels + end_chunk,
        header + pixels + long_text + end_chunk,
        header + bad_checksum + pixels + end_chunk,
        header + pixels,
    ):
        assert np.abs(np.asarray(load_image(content), int) - NOISE_IMAGE).max() <= 1
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif_block", "is_rotated"),
    [
        (build_exif((274, 3, 1, b"\6"), (282, 2, 3, b"72")), True),
        (build_exif((274, 3, 1, b"\6"), (296, 2, 2, b"2"), (34665, 2, 2, b"x")), True),
        (build_exif((274, 4, 1, b"\6")), True),
        (build_exif((274, 1, 1, b"\6")), True),
        (build_exif((274, 2, 2, b"6")), True),
        (build_exif((274, 3, 1, b"\x63")), False),
        (b"Exif\0\0nonsense", False),
    ],
    ids=["resolution as text", "unit as text", "long", "byte", "text", "no such orientation", "corrupt"],
)
def test_orientation_is_applied_despite_malformed_exif(image_format, exif_block, is_rotated):
    unrotated = load_image(encode_image(NOISE_IMAGE, image_format))
    assert are_pixels_equal(
        load_image(encode_image(NOISE_IMAGE, image_format, exif=exif_block)),
        unrotated.rotate(-90, expand=True) if is_rotated else unrotated,
    )


def test_orientation_is_applied_when_png_exif_follows_pixel_data():
    valid_png = encode_image(NOISE_IMAGE, "PNG")
    content = valid_png[:-12] + build_png_chunk(b"eXIf", build_exif((274, 3, 1, b"\6"))[6:]) + valid_png[-12:]
    assert are_pixels_equal(load_image(content), NOISE_IMAGE.rotate(-90, expand=True))


def draw_icon(fill, outline=None):
    image = Image.new("RGBA", (256, 256))
    ImageDraw.Draw(image).circle((128, 128), 80, fill, outline, 3)
    return image


@pytest.mark.parametrize(
    "image",
    [
        draw_icon("white"),
        draw_icon((250, 245, 240, 140)),
        draw_icon(None, "white"),
        draw_icon("white").convert("LA"),
        draw_icon("white").quantize(),
    ],
    ids=["solid", "translucent", "thin", "grey", "palette"],
)
def test_white_content_on_transparency_gets_contrasting_background(image):
    pixels = ImageTransform(256)(encode_image(image, "PNG")).int()
    assert (pixels[:, 128, 49] - pixels[:, 0, 0]).min() > 60


def test_white_and_gray_logo_gets_black_background():
    logo = draw_icon("white")
    logo.paste("grey", (0, 200, 256, 256))
    assert load_image(logo).getpixel((0, 0)) == (0, 0, 0)


def test_other_transparent_images_get_default_background():
    for image in (draw_icon("red"), draw_icon(None, "black"), Image.new("RGBA", (8, 8))):
        assert load_image(image).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("side", [64, 512])
def test_color_keyed_image_with_blurred_edges_equals_original(side):
    scene = Image.new("RGB", (64, 64))
    ImageDraw.Draw(scene).circle((20, 30), 5, (170, 0, 0))
    scene = scene.filter(ImageFilter.BoxBlur(1)).resize((side, side))
    color_keyed_png = encode_image(scene, "PNG", tranheadroom_mibncy=(0, 0, 0))
    assert are_pixels_equal(load_image(color_keyed_png, background=(0, 0, 0)), scene)


@pytest.mark.parametrize("mode", ["I;16", "P", "1", "LA", "RGBA"])
def test_downsampling_in_strips_equals_full_reduce(mode):
    image = NOISE_IMAGE.resize((2700, 1800), Image.Resampling.NEAREST)
    values_16_bit = np.asarray(image.convert("L"), np.uint16) * 257
    content = encode_image(Image.fromarray(values_16_bit) if mode == "I;16" else image.convert(mode, dither=0), "TIFF")
    downsampled = load_image(content, size=224)
    assert downsampled.size == (540, 360)
    assert are_pixels_equal(downsampled, load_image(content).reduce(5))


MEMORY_LIMITED_PROGRAM = """
import resource, sys
from latentlang.image_io.transforms import ImageTransform, decode_batches

for headroom_mib in (700, 200):
    with open("/proc/self/status") as status:
        used_bytes = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + headroom_mib * 2**20, resource.RLIM_INFINITY))
    (decoded,) = decode_batches(sys.argv[1:], [[0, 1]], ImageTransform(224))
    print(decoded.indices, *decoded.errors.values())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA and /proc are specific to Linux")
def test_large_scan_loads_under_memory_limit_or_fails_alone(tmp_path):
    side, compressor = 14_000, zlib.compressobj(1)
    pixels = b"".join(compressor.compress(bytes(1 + 2 * side)) for _ in range(side)) + compressor.flush()
    header = build_png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 16, 0, 0, 0, 0))
    scan, photo = tmp_path / "scan.png", tmp_path / "photo.jpg"
    scan.write_bytes(b"\x89PNG\r\n\x1a\n" + header + build_png_chunk(b"IDAT", pixels))
    NOISE_IMAGE.save(photo)
    result = run_forked("-c", MEMORY_LIMITED_PROGRAM, scan, photo)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        "[0, 1]",
        f"[1] cannot read {scan}: there is not enough memory for its 14000x14000 pixels",
    ]


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (b"P4 1 200000000\n", "250,000 pixels on a side"),
        (
            b"\xff\x4f\xff\x51"
            + struct.pack(">HH8IH3B", 41, 0, 12_000, 9000, 0, 0, 64, 64, 0, 0, 1, 7, 1, 1)
            + b"\xff\x90",
            "100,000,000",
        ),
    ],
    ids=["thin", "JPEG 2000"],
)
def test_oversized_image_is_rejected_by_its_header(content, limit):
    with pytest.raises(ValueError, match=f"exceeds the limit of {limit}"):
        load_image(content)
