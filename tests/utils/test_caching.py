"""An unavailable cache database causes recomputation, and never an error."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

from latentlang.cache.feature_cache import FeatureIndex
from latentlang.cache.frozen_encoder import FrozenEncoder, extract_text_features
from latentlang.utils.caching import KeyValueCache

pytestmark = pytest.mark.usefixtures("isolated_cache")


@pytest.fixture
def connections(monkeypatch):
    """Each connection that is opened, with its requested lock timeout."""

    def connect(path, timeout=0):
        connection = original_connect(path, timeout=min(timeout, 0.05))
        opened_connections.append((connection, timeout))
        return connection

    opened_connections, original_connect = [], sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", connect)
    return opened_connections


def create_corrupt_cache():
    cache = KeyValueCache("test.sqlite")
    cache.set_many({b"key": b"value"})
    cache.path.write_bytes(b"junk" * 999)
    return cache


# An IMMEDIATE lock allows reads, so the two lookups succeed before the write times out.
@pytest.mark.parametrize(("lock_type", "connections_until_timeout"), [("EXCLUSIVE", 1), ("IMMEDIATE", 3)])
def test_locked_database_causes_one_timeout_and_one_warning(lock_type, connections_until_timeout, connections, caplog):
    def encode_tokens(input_ids):
        encoded_tokens.extend(input_ids.flatten().tolist())
        return 2 * input_ids

    def extract_features(*tokens):
        return extract_text_features(torch.tensor(tokens)[:, None], encoder).flatten().tolist()

    encoded_tokens = []
    encoder = FrozenEncoder(encode_tokens, "double")
    extract_features(1)
    with closing(sqlite3.connect(FeatureIndex().path)) as other_connection:
        other_connection.execute(f"BEGIN {lock_type}")
        connections.clear()
        assert [extract_features(2) for _ in range(5)] == [[4]] * 5
    assert sum(timeout > 0 for _, timeout in connections) == connections_until_timeout
    assert caplog.text.count("the cache is unavailable") == 1

    assert extract_features(1, 2) == extract_features(1, 2) == [2, 4]
    assert encoded_tokens == [1] + [2] * 6
    _, last_timeout = connections[-1]
    assert last_timeout > 0


def test_corrupt_database_is_closed_before_deletion(connections, monkeypatch):
    def unlink_if_closed(path, **options):
        for connection, _ in connections:
            with pytest.raises(sqlite3.ProgrammingError, match="closed"):
                connection.cursor()
        original_unlink(path, **options)

    cache = create_corrupt_cache()
    original_unlink = Path.unlink
    monkeypatch.setattr(Path, "unlink", unlink_if_closed)
    assert cache.get_many([b"key"]) == {}
    cache.set_many({b"key": b"value"})
    assert cache.get_many([b"key"]) == {b"key": b"value"}


def test_undeletable_corrupt_database_only_logs_warning(monkeypatch, caplog):
    def raise_permission_error(*_, **__):
        raise PermissionError("used by another process")

    cache = create_corrupt_cache()
    monkeypatch.setattr(Path, "unlink", raise_permission_error)
    assert cache.get_many([b"key"]) == {}
    assert "used by another process" in caplog.text
