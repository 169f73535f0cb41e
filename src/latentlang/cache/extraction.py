"""Batched extraction of image features, through the feature cache and across distributed ranks.

Training, evaluation, the pipelines and search all get their image features here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import distributed
from tqdm.auto import tqdm

from latentlang.image_io.loading import hash_image, hash_image_file_metadata
from latentlang.image_io.sources import ImageSource, ImageTable, create_read_error
from latentlang.image_io.transforms import DecodedBatch, ImageTransform, decode_batches, split_decode_batches

from .feature_cache import FeatureCache, FeatureIndex
from .frozen_encoder import FrozenEncoder

_CACHE_READ_BATCH_SIZE = 4096

type ProgressCallback = Callable[[int, int], None]  # takes the number of images completed, and the total


@dataclass
class ExtractedFeatures:
    """The result of `extract_image_features`.

    Attributes:
        image_count: The number of image sources.
        features: For each encoder, a CPU tensor of shape `(image_count, ...)`. The row of an unreadable image is zero.
            The list is empty if no image was readable.
        errors: The error of each unreadable image, by source index.
    """

    image_count: int
    features: list[torch.Tensor] = field(default_factory=list)
    errors: dict[int, ValueError] = field(default_factory=dict)

    def set_rows(self, indices: Sequence[int], batch_features: Sequence[torch.Tensor]) -> None:
        """Store the features of one batch, allocating `features` on the first call.

        Args:
            indices: The source indices of the batch.
            batch_features: For each encoder, a tensor of shape `(len(indices), ...)`.
        """
        if not self.features:
            self.features = [batch.new_zeros(self.image_count, *batch.shape[1:]) for batch in batch_features]
        for features, batch in zip(self.features, batch_features, strict=False):
            features[list(indices)] = batch


class CachedImages(NamedTuple):
    """The result of `CachedFeatureExtractor.cache_images`.

    Attributes:
        digests: The content digest of each image whose features are cached, by source index and in source order.
        errors: The error of every other image, by source index.
    """

    digests: dict[int, bytes]
    errors: dict[int, ValueError]


def get_rank_and_world_size(across_ranks: bool = True) -> tuple[int, int]:
    """Return this process's position in the distributed process group.

    Args:
        across_ranks: Whether the caller's work is distributed.

    Returns:
        The rank and the world size, which are 0 and 1 without a process group or without `across_ranks`.
    """
    if across_ranks and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def gather_from_ranks[Value](value: Value, across_ranks: bool = True) -> list[Value]:
    """All-gather a picklable object. Every rank must make this call.

    Args:
        value: This rank's object.
        across_ranks: Whether the caller's work is distributed.

    Returns:
        The object of each rank, in rank order.
    """
    _, world_size = get_rank_and_world_size(across_ranks)
    values: list[Any] = [value] * world_size
    if world_size > 1:
        distributed.all_gather_object(values, value)
    return values


def extract_table_features(
    table: ImageTable, transform: ImageTransform, encoders: Sequence[FrozenEncoder], across_ranks: bool = False
) -> list[torch.Tensor]:
    """Run `extract_image_features` on a table, in which every image must be readable.

    Args:
        table: The images.
        transform: The preprocessing that all the encoders share.
        encoders: The encoders.
        across_ranks: Whether every rank makes this call and encodes a shard.

    Returns:
        For each encoder, a CPU tensor of shape `(len(table), ...)`.

    Raises:
        ImageReadError: An image is unreadable.
    """
    result = extract_image_features(table.sources, transform, encoders, across_ranks)
    table.raise_read_errors(result.errors)
    return result.features


def extract_image_features(
    sources: Sequence[ImageSource],
    transform: ImageTransform,
    encoders: Sequence[FrozenEncoder],
    across_ranks: bool = False,
) -> ExtractedFeatures:
    """Compute the features of images in memory. The cache is used if every encoder has a fingerprint.

    Args:
        sources: The images.
        transform: The preprocessing that all the encoders share.
        encoders: The encoders.
        across_ranks: Whether every rank makes this call, encodes a shard, and receives all the features.

    Returns:
        The features, and the error of each unreadable image.
    """
    result = ExtractedFeatures(len(sources))
    if encoders and all(encoder.fingerprint for encoder in encoders):
        extractor = CachedFeatureExtractor(transform, encoders)
        digests, result.errors = extractor.cache_images(sources, across_ranks=across_ranks)
        for indices in batched(digests, _CACHE_READ_BATCH_SIZE, strict=False):
            result.set_rows(indices, extractor.read_features([digests[index] for index in indices]))
        return result

    batches = _shard_batches(range(len(sources)), transform, across_ranks)
    for decoded in _report_progress(decode_batches(sources, batches, transform), batches, across_ranks):
        local_features = [encoder.encode(decoded.pixels).cpu() for encoder in encoders] if decoded.indices else []
        rank_results = gather_from_ranks((decoded.indices, local_features, decoded.errors), across_ranks)
        for rank_indices, rank_features, rank_errors in rank_results:
            result.set_rows(rank_indices, rank_features)
            result.errors |= rank_errors
    return result


def _shard_batches(indices: Sequence[int], transform: ImageTransform, across_ranks: bool) -> list[list[int]]:
    """Return this rank's batches. All ranks get as many and synchronize after each, so that no collective times out."""
    rank, world_size = get_rank_and_world_size(across_ranks)
    batches = []
    for offsets in split_decode_batches(range(0, len(indices), world_size), transform):
        batches.append([indices[offset + rank] for offset in offsets if offset + rank < len(indices)])
    return batches


def _report_progress(
    results: Iterator[DecodedBatch],
    batches: list[list[int]],
    across_ranks: bool,
    callback: ProgressCallback | None = None,
) -> Iterator[DecodedBatch]:
    rank, world_size = get_rank_and_world_size(across_ranks)
    total_count = world_size * sum(map(len, batches))
    disable = True if rank else None  # With None, tqdm shows the bar only on a terminal.
    with tqdm(desc="Encoding images", total=total_count, unit="image", delay=2, leave=False, disable=disable) as bar:
        completed_count = 0
        for batch, result in zip(batches, results, strict=True):
            if callback:
                callback(completed_count, total_count)
            yield result
            bar.update(world_size * len(batch))
            completed_count += world_size * len(batch)


class CachedFeatureExtractor:
    """Fills one `FeatureCache` for each encoder. An image is decoded at most once, and only on a cache miss.

    Features are keyed by content digest, so they survive a move or a copy. The index also maps each file's metadata
    hash to its digest, so an unchanged file is not even opened.

    Args:
        transform: The preprocessing that all the encoders share.
        encoders: The encoders.

    Attributes:
        caches: The cache of each encoder.
    """

    def __init__(self, transform: ImageTransform, encoders: Sequence[FrozenEncoder]) -> None:
        self.transform = transform
        self.encoders = encoders
        self._index = FeatureIndex()
        self.caches = [FeatureCache(self._index, encoder.get_cache_name(transform.fingerprint)) for encoder in encoders]

    def cache_images(
        self,
        sources: Sequence[ImageSource],
        metadata_hashes: Sequence[bytes | None] | None = None,
        across_ranks: bool = False,
        progress: ProgressCallback | None = None,
    ) -> CachedImages:
        """Encode the images whose features are not cached.

        Args:
            sources: The images.
            metadata_hashes: The `FileListing.metadata_hashes` of `sources`, to avoid a second `stat` of each file.
            across_ranks: Whether every rank makes this call, encodes a shard, and receives all the features.
            progress: A function to call before each batch is encoded.

        Returns:
            The digest of each readable image, and the error of each other image.
        """
        if not any(encoder.fingerprint for encoder in self.encoders):
            metadata_hashes = [None] * len(sources)  # Nothing is persisted, so every file must be read.
        elif metadata_hashes is None:
            metadata_hashes = [hash_image_file_metadata(source) for source in sources]
        digests = self._load_unchanged_digests(metadata_hashes)
        local_misses = set(range(len(sources))).difference(self._select_cached(digests))
        all_misses = set().union(*gather_from_ranks(local_misses, across_ranks))
        batches = _shard_batches(sorted(all_misses), self.transform, across_ranks)

        # This generator is lazy, so that each file is hashed just before it is decoded and is read from disk once.
        scheduled_digests: set[bytes] = set()
        batches_to_decode = (self._select_uncached(sources, batch, digests, scheduled_digests) for batch in batches)
        decoded_batches = decode_batches(sources, batches_to_decode, self.transform)
        decoded_batches = _report_progress(decoded_batches, batches, across_ranks, progress)

        _, world_size = get_rank_and_world_size(across_ranks)
        errors: dict[int, ValueError] = {}
        for batch, decoded in zip(batches, decoded_batches, strict=True):
            batch_digests = {index: digests[index] for index in batch if index in digests}
            self._cache_batch(sources, metadata_hashes, decoded, batch_digests)
            errors |= decoded.errors
            if world_size > 1:
                digests |= self._gather_batch(batch_digests)
        for rank_errors in gather_from_ranks(errors, across_ranks):
            errors |= rank_errors

        cached_digests = dict(sorted(self._select_cached(digests).items()))
        failed_indices = [index for index in range(len(sources)) if index not in cached_digests]
        errors |= self._collect_errors(sources, [index for index in failed_indices if index not in errors])
        return CachedImages(cached_digests, {index: errors[index] for index in failed_indices})

    def read_features(self, digests: Sequence[bytes]) -> list[torch.Tensor]:
        """Copy features out of the caches.

        Args:
            digests: Digests that `cache_images` returned.

        Returns:
            For each encoder, a CPU tensor of shape `(len(digests), ...)`.
        """
        return [cache.read_rows(cache.get_row_indices(digests)) for cache in self.caches]

    def _select_cached(self, digests: dict[int, bytes]) -> dict[int, bytes]:
        for cache in self.caches:
            digests = {index: digest for index, digest in digests.items() if digest in cache.row_by_digest}
        return digests

    def _load_entries(self, digests: Sequence[bytes]) -> None:
        for cache in self.caches:
            cache.load_entries(digests)

    def _load_unchanged_digests(self, metadata_hashes: Sequence[bytes | None]) -> dict[int, bytes]:
        """Return the digest, by source index, of each file that is unchanged since it was last hashed."""
        digest_by_metadata = self._index.get_many(list(filter(None, metadata_hashes)))
        digests = {
            index: digest_by_metadata[metadata_hash]
            for index, metadata_hash in enumerate(metadata_hashes)
            if metadata_hash in digest_by_metadata
        }
        self._load_entries(list(digests.values()))
        return digests

    def _select_uncached(
        self, sources: Sequence[ImageSource], batch: list[int], digests: dict[int, bytes], scheduled_digests: set[bytes]
    ) -> list[int]:
        """Hash a batch into `digests`, and add the digests that must be encoded to `scheduled_digests`.

        Returns:
            The source indices to decode, without cached images and duplicates of scheduled ones.
        """
        for index in batch:
            with suppress(ValueError):  # The error is reported when the image is decoded.
                digests[index] = digests.get(index) or hash_image(sources[index])
        batch_digests = {index: digests[index] for index in batch if index in digests}
        self._load_entries(list(batch_digests.values()))
        cached_digests = self._select_cached(batch_digests)
        selected_indices = []
        for index in batch:
            digest = digests.get(index)
            if digest is None:
                selected_indices.append(index)
            elif index not in cached_digests and digest not in scheduled_digests:
                scheduled_digests.add(digest)
                selected_indices.append(index)
        return selected_indices

    def _cache_batch(
        self,
        sources: Sequence[ImageSource],
        metadata_hashes: Sequence[bytes | None],
        decoded: DecodedBatch,
        batch_digests: dict[int, bytes],
    ) -> None:
        """Encode a batch, and persist the features of unchanged files and of byte strings.

        If a file changed while it was being read, its pixels may not match its digest, so it stays in memory.
        """
        digest_by_metadata = {}
        persistent_indices = set()
        for index, digest in batch_digests.items():
            metadata_hash = metadata_hashes[index]
            if metadata_hash and hash_image_file_metadata(sources[index]) == metadata_hash:
                digest_by_metadata[metadata_hash] = digest
                persistent_indices.add(index)
            elif isinstance(sources[index], bytes):
                persistent_indices.add(index)

        for encoder, cache in zip(self.encoders, self.caches, strict=True):
            for persist in (True, False):
                position_by_digest = {}
                for position, index in enumerate(decoded.indices):
                    is_uncached = index in batch_digests and batch_digests[index] not in cache.row_by_digest
                    if is_uncached and (index in persistent_indices) == persist:
                        position_by_digest[batch_digests[index]] = position
                if position_by_digest:
                    features = encoder.encode(decoded.pixels[list(position_by_digest.values())]).cpu()
                    cache.add_features(list(position_by_digest), features, persist)
        self._index.set_many(digest_by_metadata)

    def _gather_batch(self, batch_digests: dict[int, bytes]) -> dict[int, bytes]:
        """Exchange one batch's features with the other ranks.

        Returns:
            The digests of every rank's batch, by source index.
        """
        cached_digests = list(self._select_cached(batch_digests).values())
        local_features = self.read_features(cached_digests) if cached_digests else []
        rank_results = gather_from_ranks((batch_digests, cached_digests, local_features))
        all_digests: dict[int, bytes] = {}
        for rank_digests, feature_digests, rank_features in rank_results:
            all_digests |= rank_digests
            self._load_entries(feature_digests)  # A rank on the same machine has already persisted them.
            for cache, features in zip(self.caches, rank_features, strict=False):
                position_by_digest = {
                    digest: position
                    for position, digest in enumerate(feature_digests)
                    if digest not in cache.row_by_digest
                }
                cache.add_features(list(position_by_digest), features[list(position_by_digest.values())], persist=False)
        return all_digests

    def _collect_errors(self, sources: Sequence[ImageSource], indices: list[int]) -> dict[int, ValueError]:
        """Return an error for each image that was skipped as a duplicate of an unreadable one, under its own name."""
        errors: dict[int, ValueError] = {
            index: create_read_error(sources[index], "the file changed while it was being read") for index in indices
        }
        for decoded in decode_batches(sources, split_decode_batches(indices, self.transform), self.transform):
            errors |= decoded.errors
        return errors
