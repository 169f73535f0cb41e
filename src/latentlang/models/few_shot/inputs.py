"""Tensor containers that few-shot models take as input: `EpisodeTensors`, `Clues` and `EmbeddingSet`."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from xxhash import xxh3_128_digest

from latentlang.cache.feature_cache import FeatureCache, to_byte_rows
from latentlang.models.common.tokenization import PAD_TOKEN_ID
from latentlang.utils.exceptions import ContradictoryLabelsError

SCORING_BATCH_SIZE = 2048  # the number of images that are read from the cache and scored together


@dataclass
class EpisodeTensors:
    """A batch of episodes that index one table of distinct images, so that each image is encoded once.

    Attributes:
        features: The output of `ConceptModel.extract_features`, of shape (images, ...). On the CPU for a whole split.
        support: Indices of the support images, of shape (episodes, shots), padded with -1.
        query: Indices of the query images, of shape (episodes, queries).
        input_ids: Token ids of the descriptions, of shape (episodes, tokens).
        labels: 1 for a query that matches its concept and 0 otherwise, of shape (episodes, queries).
    """

    features: torch.Tensor
    support: torch.Tensor
    query: torch.Tensor
    input_ids: torch.Tensor | None = None
    labels: torch.Tensor | None = None

    def to(self, device: torch.device) -> EpisodeTensors:
        """Move all tensors to a device.

        Args:
            device: The target device. Copies to a CUDA device are asynchronous.

        Returns:
            The episodes on `device`.
        """
        tensors = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        non_blocking = device.type == "cuda"
        return EpisodeTensors(
            **{name: tensor.to(device, non_blocking=non_blocking) for name, tensor in tensors.items()}
        )

    def select(self, rows: torch.Tensor | slice) -> EpisodeTensors:
        """Select episodes, and drop the images that they do not use.

        Args:
            rows: Indices of the episodes.

        Returns:
            The episodes, with `support` and `query` renumbered.
        """
        support, query = self.support[rows], self.query[rows]
        shot_count = support.shape[1]
        # Padding points at the first query, so that it adds no image.
        image_indices = torch.cat([support.where(support >= 0, query[:, :1]), query], 1)
        used_images, new_indices = image_indices.unique(return_inverse=True)
        return EpisodeTensors(
            features=self.features[used_images],
            support=new_indices[:, :shot_count].where(support >= 0, -1),
            query=new_indices[:, shot_count:],
            input_ids=None if self.input_ids is None else self.input_ids[rows],
            labels=None if self.labels is None else self.labels[rows],
        )

    def sample(self, max_count: int) -> EpisodeTensors:
        """Sample episodes without replacement, with a fixed seed.

        Args:
            max_count: The maximum number of episodes.

        Returns:
            The episodes, shuffled.
        """
        permutation = torch.randperm(len(self.query), generator=torch.Generator().manual_seed(0))
        return self.select(permutation[:max_count])

    def iter_batches(self, batch_size: int, device: torch.device) -> Iterator[EpisodeTensors]:
        """Split the episodes into consecutive batches.

        Args:
            batch_size: The number of episodes in a batch.
            device: The device to move each batch to.

        Yields:
            Each batch.
        """
        for rows in torch.arange(len(self.query)).split(batch_size):
            yield self.select(rows).to(device)


class CollatedEpisodes(EpisodeTensors):
    """Episodes from a processor's `pixel_values`, which hold only the images that the episodes use."""


def validate_batch(
    episodes: EpisodeTensors, negatives: torch.Tensor | None = None, description: torch.Tensor | None = None
) -> None:
    """Raise `ValueError` if the tensors of a batch do not belong together.

    Args:
        episodes: The batch. The indices of `CollatedEpisodes` are checked too, which waits for their device.
        negatives: Indices of the negative examples, of shape (episodes, negatives).
        description: Token ids of the user's descriptions, of shape (episodes, tokens).
    """
    advice = "Build a batch with latentlang.EpisodeCollator, or by passing the list of its episodes to the processor"
    tensors = vars(episodes) | {"features": None, "negatives": negatives, "description": description}
    for name, tensor in tensors.items():
        if tensor is not None and (tensor.ndim != 2 or len(tensor) != len(episodes.support)):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, and needs one row for each episode. {advice}")
    if episodes.labels is not None and episodes.labels.shape != episodes.query.shape:
        raise ValueError(f"labels has shape {tuple(episodes.labels.shape)}, and query {tuple(episodes.query.shape)}")
    if not isinstance(episodes, CollatedEpisodes):
        return
    indices = torch.cat([episodes.support, episodes.query, *([] if negatives is None else [negatives])], 1)
    if set(indices.flatten().tolist()) - {-1} != set(range(len(episodes.features))):
        raise ValueError(
            f"support and query must index each of the {len(episodes.features)} images in pixel_values, and no other. "
            f"Concatenating or splitting a processor's outputs breaks their indices. {advice}"
        )


def concatenate_episodes(batches: list[EpisodeTensors]) -> EpisodeTensors:
    """Concatenate batches of episodes, and their image tables.

    Args:
        batches: The batches, which can differ in their numbers of shots and tokens.

    Returns:
        One batch. Its `input_ids` or `labels` are `None` if those of any batch are.
    """
    support, query, offset = [], [], 0
    for batch in batches:
        support.append((batch.support + offset).where(batch.support >= 0, -1))
        query.append(batch.query + offset)
        offset += len(batch.features)
    return EpisodeTensors(
        features=torch.cat([batch.features for batch in batches]),
        support=_pad_and_concatenate(support, -1),
        query=_pad_and_concatenate(query, -1),
        input_ids=_pad_and_concatenate([batch.input_ids for batch in batches], PAD_TOKEN_ID),
        labels=_pad_and_concatenate([batch.labels for batch in batches], 0),
    )


def _pad_and_concatenate(matrices: list[Any], padding_value: int) -> Any:
    if any(matrix is None for matrix in matrices):
        return None
    width = max(matrix.shape[1] for matrix in matrices)
    return torch.cat([F.pad(matrix, (0, width - matrix.shape[1]), value=padding_value) for matrix in matrices])


def support_mean(values: torch.Tensor, support: torch.Tensor) -> torch.Tensor:
    """Average a vector over each episode's support images, which gives its prototype.

    Args:
        values: One vector for each image, of shape (images, width).
        support: Indices into `values`, of shape (episodes, shots), padded with -1.

    Returns:
        The means, of shape (episodes, width). An episode with no support image gets zeros.
    """
    mask = (support >= 0)[..., None]
    return (F.embedding(support.clamp(min=0), values) * mask).sum(1) / mask.sum(1).clamp(min=1)


@dataclass
class Clues:
    """The input of `ConceptModel.induce`: the labelled images and the text that define a batch of concepts.

    The concepts index one table of embeddings, so that each image is embedded once.

    Attributes:
        embeddings: Image embeddings, of shape (images, ...).
        support: Indices of the positive examples, of shape (concepts, shots), padded with -1.
        negatives: Indices of the negative examples, of shape (concepts, negatives), padded with -1.
        input_ids: Token ids of the user's descriptions, of shape (concepts, tokens).
        without: Phrases that a matching image must not show.
        boxes: The labelled region of each image, of shape (images, 4). NaN means the whole image.
        collection: The unlabelled images being searched, which show the background distribution.
        labelled_digests: Content hashes of the labelled images, to exclude them from `collection`.
        class_names: The name of each concept, if the concepts are mutually exclusive classes.
        previous_description: The description of the concept that these inputs extend.
    """

    embeddings: torch.Tensor
    support: torch.Tensor
    negatives: torch.Tensor
    input_ids: torch.Tensor | None = None
    without: Sequence[str] = ()
    boxes: torch.Tensor | None = None
    collection: EmbeddingSet | None = None
    labelled_digests: Set[bytes | None] = frozenset()
    class_names: Sequence[str] = ()
    previous_description: str | None = None

    def drop_duplicates(self) -> Clues:
        """Keep one example of each distinct embedding and box. A negative takes precedence over a positive.

        Returns:
            A copy in which the duplicates in `support` and `negatives` are -1.

        Raises:
            ContradictoryLabelsError: If that removes every positive example of a concept.
        """
        if not len(self.embeddings):
            return self
        byte_rows = to_byte_rows(self.embeddings.detach())
        keys = [blake2b(row.data).digest() for row in byte_rows]  # a saved model runs this without xxhash
        if self.boxes is not None:
            keys = [key + box.tobytes() for key, box in zip(keys, to_byte_rows(self.boxes), strict=True)]
        first_row_by_key: dict[bytes, int] = {}
        first_rows = [first_row_by_key.setdefault(key, row) for row, key in enumerate(keys)]
        canonical_rows = self.support.new_tensor([*first_rows, -1])  # the last entry maps padding to itself

        indices = _mask_repeated_indices(canonical_rows[torch.cat([self.negatives, self.support], 1)])
        negatives, support = indices.split([self.negatives.shape[1], self.support.shape[1]], 1)
        had_positives, has_positives = (self.support >= 0).any(1), (support >= 0).any(1)
        if (had_positives & ~has_positives).any():
            raise ContradictoryLabelsError("Every image in support is also in negatives")
        return replace(self, support=support, negatives=negatives)


def _mask_repeated_indices(indices: torch.Tensor) -> torch.Tensor:
    """Return the matrix `indices` with -1 for each value that occurs earlier in its row."""
    sorted_indices, order = indices.sort(dim=1, stable=True)
    is_repeated = sorted_indices[:, 1:] == sorted_indices[:, :-1]
    sorted_indices[:, 1:] = sorted_indices[:, 1:].masked_fill(is_repeated, -1)
    return indices.scatter(1, order, sorted_indices)


def hash_embeddings(embeddings: torch.Tensor) -> list[bytes]:
    """Hash the bytes of each embedding.

    Args:
        embeddings: A tensor of shape (images, ...).

    Returns:
        One 16-byte digest for each image.
    """
    return [xxh3_128_digest(row.data) for row in to_byte_rows(embeddings)]


class EmbeddingSet:
    """The embeddings of a set of images, loaded from the feature cache on demand.

    Identical images share one row, so duplicates do not affect anything that is fitted on the set.

    Args:
        cache: The cache that holds the images' features.
        digests: The content hash of each image.
        represent: Converts a batch of cached features to embeddings.

    Attributes:
        digests: The content hash of each row.
        row_by_digest: The inverse of `digests`.
    """

    def __init__(
        self, cache: FeatureCache, digests: Iterable[bytes], represent: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self.digests = list(dict.fromkeys(digests))
        self.row_by_digest = {digest: row for row, digest in enumerate(self.digests)}
        self._cache = cache
        self._cache_rows = cache.get_row_indices(self.digests)
        self._represent = represent

    def __len__(self) -> int:
        return len(self.digests)

    @cached_property
    def shuffled_rows(self) -> torch.Tensor:
        """All rows, sorted by digest: a pseudorandom order that does not depend on file names or locations."""
        digest_prefixes = np.frombuffer(b"".join(self.digests), ">u8")[::2]
        return torch.from_numpy(digest_prefixes.argsort())

    def get_rows(self, digests: Iterable[Any]) -> torch.Tensor:
        """Look up images by content hash.

        Args:
            digests: Hashes of images in the set.

        Returns:
            Their rows, of shape (images,).
        """
        return torch.tensor([self.row_by_digest[digest] for digest in digests], dtype=torch.long)

    def get_sample_rows(self, count: int, excluded: Container[bytes | None] = ()) -> torch.Tensor:
        """Draw a deterministic sample of images, in the order of `shuffled_rows`.

        Args:
            count: The maximum sample size.
            excluded: Hashes of images to skip.

        Returns:
            The rows of the sample, of shape (images,).
        """
        rows = (row for row in self.shuffled_rows.numpy() if self.digests[row] not in excluded)
        return torch.tensor(list(islice(rows, count)), dtype=torch.long)

    def select_subset(self, digests: Iterable[bytes]) -> EmbeddingSet:
        """Create a set of some of the images.

        Args:
            digests: Hashes of the images to include.

        Returns:
            A set on the same cache, with rows in the order of `digests`.
        """
        return EmbeddingSet(self._cache, digests, self._represent)

    def load_embeddings(self, rows: torch.Tensor | slice = slice(None), copy: bool = True) -> torch.Tensor:
        """Read features from the cache, and convert them to embeddings.

        Args:
            rows: The rows to load. By default, all.
            copy: If false, the features may be a read-only view of the cache.

        Returns:
            Embeddings on the CPU, of shape (images, ...).
        """
        cache_rows = self._cache_rows[rows if isinstance(rows, slice) else rows.numpy()]
        return self._represent(self._cache.read_rows(cache_rows, copy=copy)) if len(cache_rows) else torch.zeros(0)

    def iter_feature_prefixes(self, width: int, batch_size: int) -> Iterator[torch.Tensor]:
        """Read only the leading values of every image's cached features.

        Args:
            width: The number of values to read for each image.
            batch_size: The number of images in a batch.

        Yields:
            Consecutive read-only batches, of shape (images, width).
        """
        for start in range(0, len(self), batch_size):
            yield self._cache.read_rows(self._cache_rows[start : start + batch_size], width, copy=False)
