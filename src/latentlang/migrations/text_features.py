"""Text features that releases up to 0.3.0 cached as SQLite values instead of as rows of a file."""

from collections.abc import Sequence

import torch

from latentlang.utils.caching import KeyValueCache


def read_legacy_text_features(database: KeyValueCache, digests: Sequence[bytes]) -> dict[bytes, torch.Tensor]:
    """Look up texts in the legacy format: a line with the dtype and shape, followed by the tensor's bytes.

    Args:
        database: The feature cache's database.
        digests: The digests of the texts, which are the legacy keys.

    Returns:
        The features of each text that has a legacy entry.
    """
    features = {}
    for digest, value in database.get_many(digests).items():
        header, _, content = value.partition(b"\n")
        dtype_name, *dimensions = header.decode().split()
        values = torch.frombuffer(bytearray(content), dtype=getattr(torch, dtype_name))
        features[digest] = values.view(tuple(map(int, dimensions)))
    return features
