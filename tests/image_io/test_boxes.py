import base64
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from xxhash import xxh3_128_digest

from latentlang.image_io.boxes import BoundingBox, split_image_and_box
from latentlang.image_io.loading import hash_image, load_image
from latentlang.image_io.sources import MediaFragment, parse_media_fragment


def write_rotated_image(path, **options):
    """Write an image that is stored as 200x100, and is 100x200 when upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 100), "red").save(path, exif=exif, **options)
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("xywh", ["percent:10,20,30,40", "10,40,30,80", "pixel:10,40,30,80"])
def test_box_coordinates_refer_to_upright_image(tmp_path, suffix, xywh):
    path = write_rotated_image(tmp_path / f"a.{suffix}")
    for source in (f"{path}#xywh={xywh}", tmp_path / f"a.{suffix}#xywh={xywh}"):
        assert split_image_and_box(source) == (str(path), BoundingBox(0.1, 0.2, 0.4, 0.6))


def test_box_on_page_uses_size_of_that_page(tmp_path):
    scan = tmp_path / "scan.tif"
    Image.new("RGB", (10, 10)).save(scan, append_images=[Image.new("RGB", (40, 20))])
    for fragment in ("page=2&xywh=20,0,20,5", "xywh=20,0,20,5&page=2"):
        assert split_image_and_box(f"{scan}#{fragment}") == (f"{scan}#page=2", BoundingBox(0.5, 0, 1, 0.25))


def test_mapping_attaches_box_to_any_source():
    image, cell = Image.new("RGB", (4, 4)), {"bytes": b"x", "path": None}
    assert split_image_and_box({"image": image, "box": np.array([0, 0.25, 0.5, 1])}) == (
        image,
        BoundingBox(0, 0.25, 0.5, 1),
    )
    assert split_image_and_box({"image": cell, "box": None}) == split_image_and_box(cell) == (cell, None)


def test_existing_file_name_is_not_parsed_as_fragment(tmp_path):
    for name in ("a.jpg#xywh=percent:1,2,3,4", "a.jpg#page=2", "#1 dog.jpg"):
        path = write_rotated_image(tmp_path / name, format="JPEG")
        assert split_image_and_box(path) == (path, None)
        assert load_image(path).size == (100, 200)
        assert split_image_and_box(f"{path}#xywh=0,0,50,50") == (str(path), BoundingBox(0, 0, 0.5, 0.25))


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ("xywh=10,10,0,5", "empty"),
        ("xywh=percent:50,50,-10,10", "reversed"),
        ("xywh=90,0,20,20", "outside the image, which is 100x200"),
        ("xywh=percent:-1,0,20,20", "outside"),
        ("xywh=a,b,c,d", "four numbers"),
        ("xywh=0.1,0.2,0.3,0.4", "too small"),
        ("xywh=percent:0,0,0.5,1", "too small"),
        ("xywh=1,2,3", "four numbers"),
        ("xywh=1,2,3,4&xywh=1,2,3,4", "one box"),
        ("page=0&xywh=1,2,3,4", "the first is 1"),
        ("page=2&xywh=1,2,3,4", "no page 2"),
        ([0.5, 0, 0.4, 1], "reversed"),
        ([0, 0, 30, 40], "outside"),
        ([0, 0, float("nan"), 1], "outside"),
        ([0, 0, 1], "four numbers"),
        ([0, 0, "one", 1], "four numbers"),
    ],
)
def test_invalid_box_error_names_file_and_cause(tmp_path, box, cause):
    path = write_rotated_image(tmp_path / "a.jpg")
    with pytest.raises(ValueError, match=rf"a\.jpg.*{cause}"):
        split_image_and_box(f"{path}#{box}" if isinstance(box, str) else {"image": path, "box": box})


@settings(derandomize=True, deadline=None)
@given(st.text("ab#&=/. é", min_size=1), st.integers(2, 10**6), st.sampled_from(["page", "frame"]))
def test_media_fragment_name_round_trips(path, number, unit):
    assert parse_media_fragment(MediaFragment(path, number, unit).name) == MediaFragment(path, number, unit)


def test_file_has_same_digest_as_path_bytes_and_base64(tmp_path):
    path = write_rotated_image(tmp_path / "a.png")
    content = path.read_bytes()
    base64_text = base64.b64encode(content).decode()
    sources = [path, str(path), content, {"bytes": content}, {"bytes": None, "path": str(path)}, f"{path}#page=1"]
    assert set(map(hash_image, [*sources, base64_text, f"data:image/png;base64,{base64_text}"])) == {
        xxh3_128_digest(content)
    }
    assert len({hash_image(f"{path}#page={number}") for number in (1, 2, 3)}) == 3
    with pytest.raises(ValueError, match=r"cannot read .*b\.png: No such file"):
        hash_image(tmp_path / "b.png")


def test_decoded_images_are_hashed_by_srgb_pixels():
    pixels = np.zeros((6, 8, 3), np.uint8)
    assert hash_image(pixels) == hash_image(Image.fromarray(pixels)) != hash_image(pixels.reshape(8, 6, 3))
    red, blue = (Image.new("RGB", (4, 4), color).quantize() for color in ("red", "blue"))
    assert red.tobytes() == blue.tobytes()
    assert hash_image(red) != hash_image(blue)
    with pytest.raises(ValueError, match="cannot read the image: expected a path"):
        hash_image(io.StringIO())
