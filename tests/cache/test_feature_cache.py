"""Concurrent writers and corruption in one rows file."""

import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from latentlang.cache.feature_cache import FeatureCache, FeatureIndex

pytestmark = pytest.mark.usefixtures("isolated_cache")

ROW_BYTES = 24  # three int64 values


def open_cache():
    return FeatureCache(FeatureIndex(), "test")


def get_rows_path():
    return FeatureIndex().directory / "test.rows"


def add_rows(cache, keys):
    cache.add_features([key.to_bytes(16) for key in keys], torch.tensor([[key] * 3 for key in keys]))


def read_loaded_rows(cache):
    rows = cache.read_rows(cache.get_row_indices(cache.row_by_digest)).tolist()
    return {int.from_bytes(digest): row for digest, row in zip(cache.row_by_digest, rows, strict=True)}


def read_persisted_rows(keys):
    cache = open_cache()
    cache.load_entries(key.to_bytes(16) for key in keys)
    return read_loaded_rows(cache)


def build_expected_rows(keys):
    return {key: [key] * 3 for key in keys}


@pytest.mark.parametrize("keys", [[1, 2, 3], [2], [1, 3], [3, 2], [2, 2], [3, 9]])
@pytest.mark.parametrize("width", [None, 2])
def test_rows_without_a_copy_have_the_same_values(keys, width):
    cache = open_cache()
    add_rows(cache, range(5))
    cache.add_features([(9).to_bytes(16)], torch.tensor([[9] * 3]), persist=False)
    row_indices = cache.get_row_indices(key.to_bytes(16) for key in keys)
    assert cache.read_rows(row_indices, width, copy=False).tolist() == [[key] * (width or 3) for key in keys]


def test_concurrent_writers_lose_no_rows():
    def write_rows(start):
        cache = open_cache()
        for key in range(start, 80, 4):
            add_rows(cache, [key, key + 1])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_rows, (0, 2)))
    assert read_persisted_rows(range(80)) == build_expected_rows(range(80))


@pytest.mark.parametrize(
    ("truncated_bytes", "expected_keys"), [(1, [1, 2, 4, 5]), (ROW_BYTES, [1, 2, 4, 5]), (ROW_BYTES + 6, [1, 4, 5])]
)
def test_truncated_rows_are_misses_after_their_indices_are_reused(truncated_bytes, expected_keys):
    add_rows(open_cache(), [1, 2, 3])
    path = get_rows_path()
    path.write_bytes(path.read_bytes()[:-truncated_bytes])
    add_rows(open_cache(), [4, 5])
    assert read_persisted_rows(range(6)) == build_expected_rows(expected_keys)


def test_hosts_with_stale_nfs_attributes_never_overwrite_each_other(monkeypatch):
    """Simulate close-to-open consistency: a descriptor reports the size that its file had when it was opened."""
    first_host, second_host = open_cache(), open_cache()
    add_rows(first_host, [1])
    add_rows(second_host, [2])
    cached_size = get_rows_path().stat().st_size

    class NfsFile(io.FileIO):
        def seek(self, offset, whence=os.SEEK_SET):
            if whence == os.SEEK_END and self.fileno() in (first_host._descriptor, second_host._descriptor):
                return super().seek(cached_size + offset)
            return super().seek(offset, whence)

    monkeypatch.setattr("latentlang.cache.feature_cache.open", NfsFile, raising=False)
    add_rows(first_host, [3])
    add_rows(second_host, [4])
    assert read_loaded_rows(first_host) == build_expected_rows([1, 3])
    assert read_persisted_rows(range(5)) == build_expected_rows(range(1, 5))


def test_row_overwritten_by_unlocked_writer_is_not_indexed(monkeypatch, caplog):
    cache, path = open_cache(), get_rows_path()
    map_rows = cache._map_rows

    def overwrite_and_map_rows():
        path.write_bytes(path.read_bytes()[:-ROW_BYTES] + torch.tensor([9] * 3).numpy().tobytes())
        map_rows()

    monkeypatch.setattr(cache, "_map_rows", overwrite_and_map_rows)
    add_rows(cache, [1])
    assert read_loaded_rows(cache) == build_expected_rows([1])
    assert "must support locks" in caplog.text
    reader = open_cache()
    reader.load_entries([(1).to_bytes(16)])
    assert not reader.row_by_digest


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot delete an open file")
def test_clear_command_does_not_affect_open_cache(run_cli):
    cache = open_cache()
    add_rows(cache, [1])
    run_cli("cache", "--clear")
    add_rows(cache, [2])
    add_rows(open_cache(), [7, 8, 9])
    add_rows(cache, [3])
    assert read_loaded_rows(cache) == build_expected_rows([1, 2, 3])
