"""The train, validation and test splits that document models of format 1 were trained on."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

# Format 1 fixes these values, so they do not follow the constants of the current format.
_HASHED_COLUMNS = ("title", "text", "images")
_SPLIT_BY_DECILE = ("train",) * 8 + ("validation", "test")


def has_format_1_checksum(path: Path, checksum: str) -> bool:
    """Check whether a file is the one that a format 1 model split for training.

    Args:
        path: A data file.
        checksum: `config.split_file`, a prefix of that file's SHA-256 digest.

    Returns:
        Whether the digest of `path` starts with `checksum`.
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(checksum)


def split_as_format_1(documents: Any) -> dict[str, Any]:
    """Split documents as format 1 did: exact duplicates form a group, and a fixed permutation assigns the groups.

    Args:
        documents: A `datasets.Dataset` of documents, in the row order of the original file.

    Returns:
        The non-empty splits among "train", "validation" and "test".
    """
    table = documents.with_format("arrow")[:]
    columns = [table[name].to_pylist() for name in _HASHED_COLUMNS]
    group_id_by_digest: dict[bytes, int] = {}
    group_ids = []
    for content in zip(*columns, strict=True):
        digest = hashlib.sha256(repr(content).encode()).digest()
        group_ids.append(group_id_by_digest.setdefault(digest, len(group_id_by_digest)))

    group_ranks = np.random.default_rng(0).permutation(len(group_id_by_digest))
    row_splits = np.array(_SPLIT_BY_DECILE)[group_ranks[group_ids] % len(_SPLIT_BY_DECILE)]
    return {
        split_name: documents.select(np.flatnonzero(row_splits == split_name))
        for split_name in dict.fromkeys(_SPLIT_BY_DECILE)
        if split_name in row_splits
    }
