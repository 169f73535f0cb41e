import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import rawpy
from PIL import Image, ImageOps

from latentlang.image_io.boxes import BoundingBox, split_image_and_box
from latentlang.image_io.loading import load_image

encode_dng = runpy.run_path(str(Path(__file__).parents[2] / "scripts/benchmarks/dng.py"))["encode_dng"]

SCENE = Image.fromarray(np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.uint8)).resize(
    (900, 600), 0
)


def get_quadrant_colors(image):
    return (np.asarray(image.resize((2, 2), Image.Resampling.NEAREST)) > 127).tolist()


def get_upright_scene(orientation):
    image = SCENE.copy()
    image.getexif()[0x0112] = orientation
    return ImageOps.exif_transpose(image)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_raw_file_loads_upright_from_its_preview(tmp_path, orientation):
    """The sensor data is black, so the colors can come only from the preview."""
    content = encode_dng(Image.new("RGB", SCENE.size), SCENE.reduce(2), orientation)
    (tmp_path / "a.DNG").write_bytes(content)
    for source in (tmp_path / "a.DNG", content):
        assert get_quadrant_colors(load_image(source, size=224)) == get_quadrant_colors(get_upright_scene(orientation))


def test_upright_preview_is_not_rotated_again():
    assert get_quadrant_colors(load_image(encode_dng(SCENE, get_upright_scene(6), 6))) == get_quadrant_colors(
        get_upright_scene(6)
    )


def test_raw_file_with_only_a_thumbnail_is_demosaiced():
    assert get_quadrant_colors(load_image(encode_dng(SCENE, None, 6))) == get_quadrant_colors(get_upright_scene(6))


def test_raw_file_with_h265_preview_is_demosaiced(monkeypatch):
    class H265PreviewRawPy(rawpy.RawPy):
        def extract_thumb(self):
            raise NotImplementedError("thumb type: 4")

    monkeypatch.setattr(rawpy, "RawPy", H265PreviewRawPy)
    assert get_quadrant_colors(load_image(encode_dng(SCENE, Image.new("RGB", SCENE.size), 6))) == get_quadrant_colors(
        get_upright_scene(6)
    )


def test_box_on_raw_file_uses_sensor_size(tmp_path):
    (tmp_path / "a.dng").write_bytes(encode_dng(SCENE, SCENE.reduce(2), 6))
    assert split_image_and_box(f"{tmp_path}/a.dng#xywh=0,0,300,225")[1] == BoundingBox(0, 0, 0.5, 0.25)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_raw_file_with_latin_1_name_loads(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.dng")
    path.write_bytes(encode_dng(SCENE, SCENE))
    assert get_quadrant_colors(load_image(path)) == get_quadrant_colors(SCENE)


def test_unsupported_raw_file_falls_back_to_tiff_preview_or_fails(tmp_path):
    SCENE.save(tmp_path / "a.nef", "TIFF")
    assert get_quadrant_colors(load_image(tmp_path / "a.nef")) == get_quadrant_colors(SCENE)
    (tmp_path / "b.cr3").write_bytes(b"\0\0\0\x18ftypcrx " + bytes(5000))
    with pytest.raises(ValueError, match=r"cannot read .*b\.cr3: not a known image format"):
        load_image(tmp_path / "b.cr3")
