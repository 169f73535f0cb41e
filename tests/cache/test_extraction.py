"""Feature extraction through the cache, for images and for texts."""

import io
import os
import shutil
import signal
import struct
import sys

import pytest
import torch
from fork_server import run_forked
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from xxhash import xxh3_128_digest

from latentlang.cache.extraction import extract_image_features
from latentlang.cache.feature_cache import FeatureIndex
from latentlang.cache.frozen_encoder import FrozenEncoder, extract_text_features
from latentlang.image_io.transforms import ImageTransform

pytestmark = pytest.mark.usefixtures("isolated_cache")

TWO_IMAGE_BATCH_SIDE = 1024  # the transform size at which a batch has two images


class RecordingEncoder(FrozenEncoder):
    """Encodes an image as the red value of its first pixel, and records each value that it computes."""

    def __init__(self, fingerprint="red"):
        self.fingerprint = fingerprint
        self.encoded_values = []

    def encode(self, pixels):
        self.encoded_values += pixels[:, 0, 0, 0].tolist()
        return pixels[:, :1, 0, 0].float()


def write_image(destination, red):
    Image.new("RGB", (8, 8), (red, 0, 0)).save(destination, "BMP")
    return str(destination)


def extract_red_values(sources, encoder=None, size=8):
    """Return the features, and those of them that were cache misses."""
    encoder = encoder or RecordingEncoder()
    [features] = extract_image_features(sources, ImageTransform(size), [encoder]).features
    return features[:, 0].tolist(), encoder.encoded_values


def test_only_modified_files_are_encoded_and_unchanged_files_are_not_opened(tmp_path):
    def record_open(event, arguments):
        if event == "open" and str(arguments[0]) in paths:
            opened_paths.append(arguments[0])

    paths = [write_image(tmp_path / f"{red}.bmp", red) for red in (1, 2, 3)]
    copy_path = str(shutil.copy(paths[0], tmp_path / "copy.bmp"))
    assert extract_red_values([*paths, copy_path]) == ([1, 2, 3, 1], [1, 2, 3])

    opened_paths = []
    sys.addaudithook(record_open)
    assert extract_red_values(paths) == ([1, 2, 3], [])
    assert not opened_paths

    original_stat = os.stat(paths[1])  # noqa: PTH116
    write_image(paths[1], 9)
    os.utime(paths[1], ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))  # Only the ctime differs now.
    paths[2] = str(shutil.move(paths[2], tmp_path / "moved.bmp"))
    assert extract_red_values(paths) == ([1, 9, 3], [9])
    assert opened_paths


def test_cache_is_keyed_by_encoder_and_transform(tmp_path):
    paths = [write_image(tmp_path / "a.bmp", 5)]
    assert extract_red_values(paths) == ([5], [5])
    assert extract_red_values(paths, RecordingEncoder("other")) == ([5], [5])
    assert extract_red_values(paths, size=4) == ([5], [5])


def test_cache_name_equals_that_of_released_versions():
    assert RecordingEncoder().get_cache_name(ImageTransform(8).fingerprint) == "bcdf2d09e3f5d700284f9b4ec7fe6b02"


def test_image_is_decoded_once_for_all_encoders(tmp_path, monkeypatch):
    def record_call(transform, source):
        decoded_sources.append(source)
        return original_call(transform, source)

    paths = [write_image(tmp_path / f"{red}.bmp", red) for red in (1, 2)]
    extract_red_values(paths[:1])
    original_call, decoded_sources = ImageTransform.__call__, []
    monkeypatch.setattr(ImageTransform, "__call__", record_call)
    encoders = [RecordingEncoder(), RecordingEncoder("other")]
    extract_image_features(paths, ImageTransform(8), encoders)
    assert decoded_sources == paths
    assert [encoder.encoded_values for encoder in encoders] == [[2], [1, 2]]


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(["bytes", "decoded", "corrupt"])), min_size=1, max_size=9))
def test_each_source_gets_its_own_features_or_error(source_specs):
    def create_source(red, source_type):
        buffer = io.BytesIO()
        write_image(buffer, red)
        return {"bytes": buffer.getvalue(), "decoded": Image.open(buffer), "corrupt": bytes([red])}[source_type]

    sources = [create_source(*spec) for spec in source_specs]
    result = extract_image_features(sources, ImageTransform(TWO_IMAGE_BATCH_SIDE), [RecordingEncoder()])
    for index, (red, source_type) in enumerate(source_specs):
        assert (index in result.errors) == (source_type == "corrupt")
        if source_type != "corrupt":
            assert result.features[0][index] == red


@pytest.mark.parametrize("corruption", ["value", "partial row", "header", "empty file", "index"])
def test_corrupt_entry_is_recomputed(corruption, tmp_path):
    paths = [write_image(tmp_path / "a.bmp", 7)]
    extract_red_values(paths)
    [rows_path] = FeatureIndex().directory.glob("*.rows")
    content = rows_path.read_bytes()
    assert content.endswith(struct.pack("f", 7))
    corrupt_path, corrupt_content = {
        "value": (rows_path, content[:-1] + b"\1"),
        "partial row": (rows_path, content[:-2]),
        "header": (rows_path, b"junk" + content[4:]),
        "empty file": (rows_path, b""),
        "index": (FeatureIndex().path, b"junk" * 999),
    }[corruption]
    corrupt_path.write_bytes(corrupt_content)
    assert extract_red_values(paths) == ([7], [7])
    assert extract_red_values(paths) == ([7], [])


def test_killed_extraction_resumes_after_last_complete_batch(tmp_path):
    paths = [write_image(tmp_path / f"{red}.bmp", red) for red in range(6)]
    program = f"""
import os, signal, sys
from latentlang.cache.extraction import extract_image_features
from latentlang.cache.frozen_encoder import FrozenEncoder
from latentlang.image_io.transforms import ImageTransform

def encode(pixels):
    if pixels[0, 0, 0, 0] == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return pixels[:, :1, 0, 0].float()

extract_image_features(sys.argv[1:], ImageTransform({TWO_IMAGE_BATCH_SIDE}), [FrozenEncoder(encode, "red")])
"""
    assert run_forked("-c", program, *paths).returncode == -signal.SIGKILL
    assert extract_red_values(paths, size=TWO_IMAGE_BATCH_SIDE) == ([0, 1, 2, 3, 4, 5], [4, 5])


def test_text_cache_key_ignores_padding():
    def encode_texts(input_ids):
        encoded_texts.extend(input_ids)
        return input_ids[:, :1] * 2.0

    encoded_texts = []
    encoder = FrozenEncoder(encode_texts, "double")
    assert extract_text_features(torch.tensor([[1, -1], [2, 5], [1, -1]]), encoder).tolist() == [[2], [4], [2]]
    assert extract_text_features(torch.tensor([[1, -1, -1], [3, 3, 3]]), encoder).tolist() == [[2], [6]]
    assert len(encoded_texts) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_cached_text_features_keep_dtype_shape_and_values(dtype):
    expected = torch.arange(24.0).view(2, 3, 4).to(dtype) / 7
    input_ids = torch.tensor([[1], [2]])
    extract_text_features(input_ids, FrozenEncoder(lambda _: expected, "constant"))
    cached = extract_text_features(input_ids, FrozenEncoder(lambda _: pytest.fail("cache miss"), "constant"))
    torch.testing.assert_close(cached, expected, rtol=0, atol=0)


def test_text_features_cached_by_released_versions_are_used():
    legacy_key = xxh3_128_digest(b"2 double " + struct.pack("q", 1))
    FeatureIndex().set_many({legacy_key: b"float32 2\n" + struct.pack("ff", 7, 8)})
    encoder = FrozenEncoder(lambda input_ids: input_ids * 2.0, "double")
    assert extract_text_features(torch.tensor([[3, 4], [1, -1]]), encoder).tolist() == [[6, 8], [7, 8]]


def test_cache_command_reports_size_and_deletes_only_cache_files(run_cli, tmp_path):
    index = FeatureIndex()
    index.set_many({b"key": bytes(2_000_000)})
    extract_red_values([write_image(tmp_path / "a.bmp", 7)])
    (index.directory / "notes.txt").write_text("user data")
    assert "2.0 MB" in run_cli("cache")
    assert index.get_many([b"key"])
    assert "deleted 2.0 MB" in run_cli("cache", "--clear")
    assert [path.name for path in index.directory.iterdir()] == ["notes.txt"]
