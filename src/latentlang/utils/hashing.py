"""Hashes that detect whether a file has changed.

A metadata hash needs only `stat`, and keys caches. A content hash reads the file, so it survives a move or a copy.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xxhash import xxh3_128, xxh3_128_digest

MAX_FILE_BYTES = 2**31


def hash_file_metadata(path: object, file_stat: os.stat_result | None = None) -> bytes | None:
    """Hash a file's absolute path, size and timestamps.

    Both timestamps are included: `st_ctime` detects an edit that preserves `st_mtime`, but on Windows it is the
    creation time.

    Args:
        path: The file's path, or any other value.
        file_stat: The result of `os.stat`, if the caller already has it.

    Returns:
        A 16-byte digest, or `None` unless `path` is the path of an existing file.
    """
    if not isinstance(path, str | os.PathLike):
        return None
    try:
        file_stat = file_stat or os.stat(path)  # noqa: PTH116  (pathlib is three times slower)
    except OSError, ValueError:
        return None  # The error is reported when the file is opened.
    absolute_path = os.path.abspath(path)  # noqa: PTH100
    metadata = f"{absolute_path} {file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"
    return xxh3_128_digest(os.fsencode(metadata))


def hash_file_set_metadata(paths: Iterable[Path]) -> str:
    """Hash the metadata of several files, in any order.

    Args:
        paths: The files. Missing ones are ignored.

    Returns:
        A hexadecimal digest that changes when a file is modified, added or removed.
    """
    metadata_hashes = filter(None, map(hash_file_metadata, paths))
    return xxh3_128(b"".join(sorted(metadata_hashes))).hexdigest()


def hash_stream(stream: Any) -> bytes:
    """Hash the content of an open file.

    Args:
        stream: A binary file object at position 0.

    Returns:
        A 16-byte digest.
    """
    return hashlib.file_digest(stream, xxh3_128).digest()


def hash_file(path: str | os.PathLike[str]) -> bytes:
    """Hash the content of a file.

    Args:
        path: The file's path.

    Returns:
        A 16-byte digest.
    """
    with Path(path).open("rb") as file:
        return hash_stream(file)


def hash_content(source: object) -> bytes | None:
    """Hash a byte string or the content of a file, without raising on other input.

    Args:
        source: Bytes, a path, or any other value.

    Returns:
        A 16-byte digest, or `None` for other values and for a file that is unreadable or over `MAX_FILE_BYTES`.
    """
    if isinstance(source, bytes):
        return xxh3_128_digest(source)
    if not isinstance(source, str | os.PathLike):
        return None
    try:
        return hash_file(source) if Path(source).stat().st_size <= MAX_FILE_BYTES else None
    except OSError, ValueError:
        return None
