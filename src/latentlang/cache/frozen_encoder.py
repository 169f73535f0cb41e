"""A frozen encoder, and the fingerprint under which its features are cached."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from xxhash import xxh3_128, xxh3_128_digest

from latentlang.migrations.text_features import read_legacy_text_features

from .feature_cache import FeatureCache, FeatureIndex

# Increment this when the code that computes any cached feature changes its output.
FEATURE_VERSION = 2
_TEXT_INPUT_FINGERPRINT = "tokens"  # the counterpart, for texts, of an image transform's fingerprint


def compute_fingerprint(settings: Any, tensors: nn.Module | Iterable[torch.Tensor] | None = None) -> str:
    """Hash settings and weights.

    Args:
        settings: A JSON-serializable value.
        tensors: Tensors, or a module whose `state_dict` is hashed in order.

    Returns:
        A hexadecimal digest.
    """
    if isinstance(tensors, nn.Module):
        tensors = tensors.state_dict().values()
    hasher = xxh3_128(json.dumps(settings, sort_keys=True).encode())  # SHA-256 would take a second per gigabyte
    for tensor in tensors or ():
        hasher.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


@dataclass
class FrozenEncoder:
    """A deterministic function from inputs to features, whose results can be cached.

    Args:
        encode: Maps a batch of inputs to a tensor with one row for each.
        fingerprint: A hash of everything else that the output depends on. `None` disables caching, for an encoder
            that is faster than the cache.
        index_by_path: The index that this encoder has used in each cache directory.
    """

    encode: Callable[[torch.Tensor], torch.Tensor]
    fingerprint: str | None = None
    index_by_path: dict[Path, FeatureIndex] = field(default_factory=dict, repr=False)

    def get_index(self) -> FeatureIndex:
        """Return the index of the current cache directory.

        Returns:
            The same instance on every call, so that a locked database causes one timeout and one warning.
        """
        index = FeatureIndex()
        return self.index_by_path.setdefault(index.path, index)

    def get_cache_name(self, input_fingerprint: str) -> str | None:
        """Return the name of this encoder's `FeatureCache`.

        Args:
            input_fingerprint: The identity of the preprocessing, such as `ImageTransform.fingerprint`.

        Returns:
            A hexadecimal digest, or `None` if caching is disabled.
        """
        return self.fingerprint and compute_fingerprint([FEATURE_VERSION, self.fingerprint, input_fingerprint])


def extract_text_features(input_ids: torch.Tensor, encoder: FrozenEncoder) -> torch.Tensor:
    """Encode tokenized texts through the feature cache, so that each distinct text is encoded once.

    Args:
        input_ids: Token ids of shape `(text_count, sequence_length)`, padded with -1.
        encoder: The text encoder.

    Returns:
        Features on the CPU, of shape `(text_count, ...)`.
    """
    if not encoder.fingerprint:
        return encoder.encode(input_ids).cpu()
    prefix = f"{FEATURE_VERSION} {encoder.fingerprint} ".encode()
    digests = [xxh3_128_digest(prefix + token_ids[token_ids >= 0].tobytes()) for token_ids in input_ids.numpy()]
    index = encoder.get_index()
    cache = FeatureCache(index, encoder.get_cache_name(_TEXT_INPUT_FINGERPRINT))
    cache.load_entries(digests)

    uncached_digests = [digest for digest in digests if digest not in cache.row_by_digest]
    legacy_features = read_legacy_text_features(index, uncached_digests)
    if legacy_features:
        cache.add_features(list(legacy_features), torch.stack(list(legacy_features.values())), persist=False)

    uncached_rows = {digest: row for row, digest in enumerate(digests) if digest not in cache.row_by_digest}
    if uncached_rows:
        cache.add_features(list(uncached_rows), encoder.encode(input_ids[list(uncached_rows.values())]))
    return cache.read_rows(cache.get_row_indices(digests))
