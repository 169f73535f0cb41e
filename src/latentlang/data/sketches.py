"""Near-duplicate detection for texts and images, in linear time by locality-sensitive hashing.

A sketch is a row of bytes, most of which a near-duplicate shares. Only sketches that agree on a band of a few bytes are
compared. Training fingerprints store sketches, so a change to their computation requires a new format version.

- Text: MinHash (Broder 1997) of word trigrams, which survives a retweet or a small edit.
- Image: three perceptual hashes and an 8 x 8 color thumbnail, which survive resizing and compression. The hashes only
  select candidates, since they ignore color and are unstable on uniform images. The thumbnails decide.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import imagehash
import numpy as np
import regex
from PIL import Image
from rensa import RMinHash
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from xxhash import xxh3_128_digest

from latentlang.utils.hashing import hash_file
from latentlang.utils.text import find_words, normalize_text

from .columns import ImageCell

if TYPE_CHECKING:
    import torch

_BAND_BYTES = 3
_MAX_BUCKET_NEIGHBORS = 8  # in a large bucket each sketch is compared with this many others, not with all
_COMPARISON_BATCH_SIZE = 20_000

MIN_SHINGLED_WORDS = 6  # a shorter text is hashed as one shingle, so it matches only exact duplicates
_MINHASH_COUNT = 96  # only the lowest byte of each hash is stored
_MIN_JACCARD_SIMILARITY = 0.5
_MAX_SKETCHED_CHARACTERS = 20_000
_MIN_CONTENT_WORDS = 3  # a text with fewer keeps its links, mentions and hashtags
_RETWEET_PREFIX_PATTERN = re.compile(r"(?:\s*+(?:@\w++[\s:]*+)*+rt\b[\s:]*+(?:@\w++[\s:]*+)?)*")
_HASHTAG_PATTERN = regex.compile(r"(?<!\S)#\w+")
_LINK_OR_MENTION_PATTERN = re.compile(r"https?://\S+|(?<!\w)@\w+")

_RESIZED_IMAGE_SIZE = 32
_THUMBNAIL_SIZE = 8
_IMAGE_HASH_FUNCTIONS = (imagehash.phash, imagehash.dhash, imagehash.average_hash)
_IMAGE_HASH_BYTES = 8 * len(_IMAGE_HASH_FUNCTIONS)
_IMAGE_SKETCH_BYTES = _IMAGE_HASH_BYTES + 3 * _THUMBNAIL_SIZE**2
# The RMS difference of near-duplicate thumbnails is at most a fraction of their contrast, plus compression noise.
_RELATIVE_TOLERANCE = 0.15
_ABSOLUTE_TOLERANCE = 1.0  # on a scale of 0..255


@dataclass(frozen=True)
class SketchScheme:
    """The layout and the similarity test of one type of sketch.

    Args:
        width: The number of bytes in a sketch.
        band_offsets: The byte offset of each band.
        compare: Maps two arrays of shape `(pair_count, width)` to whether each pair is a near-duplicate.
    """

    width: int
    band_offsets: range
    compare: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def find_clusters(self, sketches: np.ndarray) -> np.ndarray:
        """Cluster sketches by the transitive closure of the near-duplicate relation.

        Args:
            sketches: A uint8 array of shape `(sketch_count, width)`.

        Returns:
            Cluster ids of shape `(sketch_count,)`.
        """
        cluster_ids = np.arange(len(sketches))
        for offset in self.band_offsets:
            bucket_ids = sketches[:, offset : offset + _BAND_BYTES] @ 256 ** np.arange(_BAND_BYTES)
            first, second = _find_candidate_pairs(bucket_ids)
            is_unmerged = cluster_ids[first] != cluster_ids[second]
            first, second = first[is_unmerged], second[is_unmerged]
            is_duplicate = self._compare_in_batches(sketches, first, second)
            if is_duplicate.any():
                sources, targets = cluster_ids[first[is_duplicate]], cluster_ids[second[is_duplicate]]
                cluster_ids = find_connected_components(len(cluster_ids), sources, targets)[cluster_ids]
        return cluster_ids

    def _compare_in_batches(self, sketches: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        is_duplicate = np.zeros(len(first), bool)
        for start in range(0, len(first), _COMPARISON_BATCH_SIZE):
            batch = slice(start, start + _COMPARISON_BATCH_SIZE)
            is_duplicate[batch] = self.compare(sketches[first[batch]], sketches[second[batch]])
        return is_duplicate


def _find_candidate_pairs(bucket_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two index arrays that pair each item with the next `_MAX_BUCKET_NEIGHBORS` items of its bucket."""
    order = bucket_ids.argsort(kind="stable")
    sorted_ids = bucket_ids[order]
    first_indices, second_indices = [], []
    for distance in range(1, _MAX_BUCKET_NEIGHBORS + 1):
        positions = np.flatnonzero(sorted_ids[distance:] == sorted_ids[:-distance])
        first_indices.append(order[positions])
        second_indices.append(order[positions + distance])
    return np.concatenate(first_indices), np.concatenate(second_indices)


def find_connected_components(node_count: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Label the connected components of an undirected graph.

    Args:
        node_count: The number of nodes.
        sources: The first node of each edge, of shape `(edge_count,)`.
        targets: The second node of each edge, of shape `(edge_count,)`.

    Returns:
        int64 component ids of shape `(node_count,)`.
    """
    adjacency = sparse.coo_array((np.ones(len(sources), bool), (sources, targets)), (node_count, node_count))
    _, component_ids = connected_components(adjacency, directed=False)
    return component_ids.astype(np.int64)


def _preprocess_text(text: str) -> str:
    text = normalize_text(text[:_MAX_SKETCHED_CHARACTERS])
    return _RETWEET_PREFIX_PATTERN.sub("", text, count=1) or text


def _find_content_words(normalized_text: str) -> list[str]:
    if "@" in normalized_text or "://" in normalized_text:
        normalized_text = _LINK_OR_MENTION_PATTERN.sub(" ", normalized_text)
    return find_words(normalized_text)


def extract_words(text: str) -> list[str]:
    """Tokenize a text for sketching, without its retweet prefix, links, mentions and punctuation.

    Args:
        text: A title or a text.

    Returns:
        The normalized words. If fewer than three remain, the whitespace-separated tokens instead.
    """
    text = _preprocess_text(text)
    words = _find_content_words(text)
    return words if len(words) >= _MIN_CONTENT_WORDS else text.split()


def extract_words_without_hashtags(text: str) -> list[str]:
    """Tokenize a text as `extract_words` does, but also without its hashtags.

    Args:
        text: A title or a text.

    Returns:
        The normalized words. Empty if `text` has no hashtag, or if fewer than three words remain.
    """
    if "#" not in text and "\N{FULLWIDTH NUMBER SIGN}" not in text:
        return []
    text, hashtag_count = _HASHTAG_PATTERN.subn(" ", _preprocess_text(text))
    words = _find_content_words(text) if hashtag_count else []
    return words if len(words) >= _MIN_CONTENT_WORDS else []


def _make_shingles(words: list[str]) -> list[str]:
    if len(words) < MIN_SHINGLED_WORDS:
        return [" ".join(words)]
    return list(map(" ".join, zip(words, words[1:], words[2:], strict=False)))


def compute_text_sketches(word_lists: list[list[str]]) -> np.ndarray:
    """Compute the MinHash sketches of texts.

    Args:
        word_lists: The result of `extract_words` for each text.

    Returns:
        A uint8 array of shape `(text_count, TEXT_SKETCH_SCHEME.width)`.
    """
    shingles = list(map(_make_shingles, word_lists))
    digests = np.array(RMinHash.digests_from_token_sets(shingles, _MINHASH_COUNT, 0), np.uint32)
    return digests.astype(np.uint8).reshape(-1, _MINHASH_COUNT)


def _compare_text_sketches(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first == second).mean(1) >= _MIN_JACCARD_SIMILARITY


TEXT_SKETCH_SCHEME = SketchScheme(_MINHASH_COUNT, range(0, _MINHASH_COUNT, _BAND_BYTES), _compare_text_sketches)


def hash_image_cell(cell: ImageCell) -> bytes:
    """Hash the encoded bytes of an image, whether they are embedded or in a file.

    Args:
        cell: An image cell.

    Returns:
        A 16-byte digest.
    """
    return xxh3_128_digest(cell["bytes"]) if cell["bytes"] else hash_file(cell["path"])


def _compute_image_sketch(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(pixels)
    hashes = [np.packbits(hash_function(image).hash) for hash_function in _IMAGE_HASH_FUNCTIONS]
    thumbnail = np.asarray(image.reduce(_RESIZED_IMAGE_SIZE // _THUMBNAIL_SIZE))
    return np.concatenate([*hashes, thumbnail.ravel()])


def _compute_batch_sketches(pixels: torch.Tensor) -> torch.Tensor:
    """Return sketches of shape `(batch_size, width)` for uint8 pixels of shape `(batch_size, 3, size, size)`."""
    images = pixels.permute(0, 2, 3, 1).numpy()
    return pixels.new_tensor(np.stack(list(map(_compute_image_sketch, images))))


def compute_image_sketches(cell_by_digest: dict[bytes, ImageCell]) -> np.ndarray:
    """Compute the sketches of images, through the feature cache.

    Args:
        cell_by_digest: Distinct images, by their `hash_image_cell` digest.

    Returns:
        A uint8 array of shape `(image_count, IMAGE_SKETCH_SCHEME.width)`. The sketch of an unreadable image is its
        repeated digest, which matches no other image.
    """
    sketches = np.zeros((len(cell_by_digest), _IMAGE_SKETCH_BYTES), np.uint8)
    if not cell_by_digest:
        return sketches
    # These modules import torch, which data without images never needs.
    from latentlang.cache.extraction import extract_image_features
    from latentlang.cache.frozen_encoder import FrozenEncoder
    from latentlang.image_io.transforms import ImageTransform

    sources = [cell["bytes"] or cell["path"] for cell in cell_by_digest.values()]
    transform = ImageTransform(_RESIZED_IMAGE_SIZE, fit="stretch")
    extraction = extract_image_features(sources, transform, [FrozenEncoder(_compute_batch_sketches, "sketch")])
    if extraction.features:
        sketches = extraction.features[0].numpy()
    digests = list(cell_by_digest)
    for index in extraction.errors:
        sketches[index] = np.resize(np.frombuffer(digests[index], np.uint8), _IMAGE_SKETCH_BYTES)
    return sketches


def _unpack_thumbnails(sketches: np.ndarray) -> np.ndarray:
    return sketches[:, _IMAGE_HASH_BYTES:].reshape(-1, _THUMBNAIL_SIZE**2, 3).astype("f4")


def _compare_image_sketches(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first_pixels, second_pixels = _unpack_thumbnails(first), _unpack_thumbnails(second)
    contrast = np.sqrt(np.minimum(first_pixels.var(1).mean(1), second_pixels.var(1).mean(1)))
    rms_difference = np.sqrt(np.square(first_pixels - second_pixels).mean((1, 2)))
    return rms_difference <= _RELATIVE_TOLERANCE * contrast + _ABSOLUTE_TOLERANCE


IMAGE_SKETCH_SCHEME = SketchScheme(
    _IMAGE_SKETCH_BYTES, range(_IMAGE_HASH_BYTES - _BAND_BYTES + 1), _compare_image_sketches
)


def cluster_duplicate_images(cells: list[ImageCell]) -> np.ndarray:
    """Group images that are duplicates or near-duplicates of each other.

    Args:
        cells: The images.

    Returns:
        int64 cluster ids of shape `(image_count,)`.
    """
    digests = list(map(hash_image_cell, cells))
    cell_by_digest = dict(zip(digests, cells, strict=True))
    cell_by_digest = dict(sorted(cell_by_digest.items()))  # the clusters must not depend on the order of `cells`
    cluster_ids = IMAGE_SKETCH_SCHEME.find_clusters(compute_image_sketches(cell_by_digest))
    cluster_id_by_digest = dict(zip(cell_by_digest, cluster_ids, strict=True))
    return np.array([cluster_id_by_digest[digest] for digest in digests], np.int64)
