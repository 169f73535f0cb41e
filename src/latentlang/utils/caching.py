"""The cache directory, and a persistent key-value cache in it."""

import logging
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path

from huggingface_hub.constants import HF_HOME
from xxhash import xxh3_64_digest

logger = logging.getLogger(__name__)

# A writer holds a lock for a fraction of this. It is short because Ctrl-C cannot interrupt SQLite's wait.
LOCK_TIMEOUT_SECONDS = 2
_MAX_QUERY_PARAMETERS = 999  # the limit that every SQLite version supports
# Corruption can change the type of a column.
_SELECT_ENTRIES = "SELECT CAST(key AS BLOB), CAST(ifnull(value, '') AS BLOB), CAST(checksum AS BLOB) FROM entries"
_CORRUPTION_ERROR_NAMES = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


def get_cache_directory(name: str, create: bool = True) -> Path:
    """Return a subdirectory of `$LATENTLANG_CACHE`, which defaults to `$HF_HOME/latentlang`.

    Args:
        name: The subdirectory's name.
        create: Whether to create the directory if it does not exist.

    Returns:
        The directory's path.
    """
    cache_root = os.environ.get("LATENTLANG_CACHE") or Path(HF_HOME) / "latentlang"
    directory = Path(cache_root).expanduser() / name
    if create:
        directory.mkdir(parents=True, exist_ok=True)
    return directory


class KeyValueCache:
    """A SQLite table from byte keys to byte values, which several processes can share.

    A corrupt entry is a cache miss. So is every key while the database is locked or unwritable: no method raises.

    Args:
        file_name: The name of the database file in the `features` cache directory.

    Attributes:
        is_unavailable: Whether an operation has failed since the last successful write. Later operations are still
            attempted, but do not wait for a lock.
    """

    def __init__(self, file_name: str) -> None:
        self.directory = get_cache_directory("features", create=False)
        self.path = self.directory / file_name
        self.is_unavailable = False
        self._has_warned = False

    def get_many(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Look up several keys.

        Args:
            keys: The keys to look up.

        Returns:
            The value of each key that is present and has a valid checksum.
        """
        entries: dict[bytes, bytes] = {}
        if not keys:
            return entries
        with self.suppress_errors(), self._open_connection() as database:
            for key_batch in batched(keys, _MAX_QUERY_PARAMETERS, strict=False):
                placeholders = ",".join("?" * len(key_batch))
                rows = database.execute(f"{_SELECT_ENTRIES} WHERE key IN ({placeholders})", key_batch)
                entries |= {key: value for key, value, checksum in rows if xxh3_64_digest(key + value) == checksum}
        return entries

    def set_many(self, entries: Mapping[bytes, bytes]) -> None:
        """Insert or replace several entries in one transaction.

        Args:
            entries: The value of each key.
        """
        if not entries:
            return
        rows = [(key, value, xxh3_64_digest(key + value)) for key, value in entries.items()]
        with self.suppress_errors(), self._open_connection() as database:
            with database:
                database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)
            self.is_unavailable = False

    def can_write(self) -> bool:
        """Check whether a write is likely to succeed. After a failure, this tests the write lock without waiting.

        Returns:
            False if the database is still locked or read-only.
        """
        if self.is_unavailable:
            with self.suppress_errors(), self._open_connection() as database:
                database.execute("BEGIN IMMEDIATE")
                self.is_unavailable = False
        return not self.is_unavailable

    @contextmanager
    def suppress_errors(self) -> Iterator[None]:
        """Suppress SQLite and OS errors from the block, log the first, and delete the database if it is corrupt."""
        try:
            try:
                yield
            except sqlite3.DatabaseError as error:
                if not getattr(error, "sqlite_errorname", "").startswith(_CORRUPTION_ERROR_NAMES):
                    raise
                self.path.unlink(missing_ok=True)
                logger.warning("Deleted the corrupt cache database %s", self.path)
        except (sqlite3.Error, OSError) as error:
            if not self._has_warned:
                logger.warning("%s: the cache is unavailable (%s), so features will be recomputed", self.path, error)
            self.is_unavailable = self._has_warned = True

    @contextmanager
    def _open_connection(self) -> Iterator[sqlite3.Connection]:
        """Yield a SQLite connection. Close it on exit, so that Windows can delete a corrupt database."""
        self.directory.mkdir(parents=True, exist_ok=True)
        timeout = 0 if self.is_unavailable else LOCK_TIMEOUT_SECONDS
        with closing(sqlite3.connect(self.path, timeout=timeout)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB, checksum BLOB)")
            yield database
