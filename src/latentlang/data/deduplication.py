"""Grouping of documents that share a part, to prevent leakage between training and held-out data.

A part is a title, a text or an image. Two documents are linked if they have the same part, or near-duplicate parts.
A high-frequency part, such as a placeholder image, links nothing unless it predicts a label.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import datasets
import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet
from scipy.special import bdtrc
from xxhash import xxh3_64_intdigest

from latentlang.utils.validation import DOCUMENT_FIELDS

from .columns import ImageCell, get_column_values
from .sketches import (
    IMAGE_SKETCH_SCHEME,
    MIN_SHINGLED_WORDS,
    TEXT_SKETCH_SCHEME,
    compute_image_sketches,
    compute_text_sketches,
    extract_words,
    extract_words_without_hashtags,
    find_connected_components,
    hash_image_cell,
)
from .splits import hash_text, to_key_array

# Maps "texts", "images" and optionally "labels" to a uint8 array with one row for each part or label of each document.
# Training fingerprints store these keys and rows, whose layout is `_get_record_dtype`.
type PartRecords = Mapping[str, np.ndarray]

_SCHEME_BY_PART_TYPE = {"texts": TEXT_SKETCH_SCHEME, "images": IMAGE_SKETCH_SCHEME}
_SIGNATURE_BATCH_SIZE = 1000

# A part is high-frequency if it occurs in more than this fraction of the documents, clipped to the two limits.
# A heading, which is a title or a text of a few words, always has the minimum limit.
_FREQUENCY_LIMIT_FRACTION = 0.1
_MIN_FREQUENCY_LIMIT = 10
_MAX_FREQUENCY_LIMIT = 500

# A part predicts a label if the label's rate among its documents reaches the minimum, exceeds the rate among the other
# documents by the margin, and is significant in a binomial test.
_MIN_PREDICTIVE_RATE = 0.8
_MIN_PREDICTIVE_MARGIN = 0.25
_MAX_PREDICTIVE_P_VALUE = 0.01

# A component with more than the first fraction of the documents would prevent splitting, so it is partitioned into
# groups of at most the second fraction. Neither size limit is below the minimum.
_GIANT_COMPONENT_FRACTION = 0.2
_PARTITION_FRACTION = 0.02
_MIN_COMPONENT_SIZE_LIMIT = 20


class DuplicateEdges(NamedTuple):
    """The edges of the bipartite graph between documents and the parts that link them.

    Args:
        owner_keys: The owner key of each edge's document, of shape `(edge_count,)`.
        part_ids: The id of each edge's part or cluster of near-duplicate parts, of shape `(edge_count,)`.
        high_frequency_keys: The keys of the parts that are too frequent to link documents.
    """

    owner_keys: np.ndarray
    part_ids: np.ndarray
    high_frequency_keys: np.ndarray


@dataclass
class DocumentSignatures:
    """Hashes and sketches that identify documents and their parts. They contain no text.

    Args:
        keys: A hash of each document's title, text and images, of shape `(document_count,)`.
        text_keys: A hash of its title and text only, which identifies a document whose images were removed.
        owner_keys: A hash of its normalized parts, which is equal for a tweet and its plain retweet.
        parts: The records of all parts and labels, each with the owner key of its document.
        heading_keys: The keys of the parts that are titles or very short texts.
    """

    keys: np.ndarray
    text_keys: np.ndarray
    owner_keys: np.ndarray
    parts: PartRecords
    heading_keys: np.ndarray

    @property
    def all_keys(self) -> np.ndarray:
        """`keys` followed by `text_keys`, of shape `(2 * document_count,)`."""
        return np.concatenate([self.keys, self.text_keys])

    @cached_property
    def groups(self) -> np.ndarray:
        """The first row index of each document's group: its connected component, or a partition of a giant one."""
        return self._compute_groups(_partition_giant_components)

    @cached_property
    def connected_groups(self) -> np.ndarray:
        """`groups` without partitioning. In a small test split a giant component is often one independent sample."""
        return self._compute_groups(find_connected_components)

    def select_rows(self, row_indices: np.ndarray) -> DocumentSignatures:
        """Take a subset of the documents.

        Args:
            row_indices: The indices of the documents.

        Returns:
            Their signatures.
        """
        owner_keys = self.owner_keys[row_indices]
        parts = {}
        for part_type, rows in self.parts.items():
            parts[part_type] = rows[np.isin(_view_records(self.parts, part_type)["owner_key"], owner_keys)]
        keys, text_keys = self.keys[row_indices], self.text_keys[row_indices]
        return DocumentSignatures(keys, text_keys, owner_keys, parts, self.heading_keys)

    def drop_labels_and_headings(self) -> DocumentSignatures:
        """Reproduce the grouping of a model whose fingerprints have no labels: one frequency limit for all parts.

        Returns:
            The signatures without label records and `heading_keys`.
        """
        parts = {part_type: self.parts[part_type] for part_type in _SCHEME_BY_PART_TYPE}
        return replace(self, parts=parts, heading_keys=self.heading_keys[:0])

    def find_links(self, other_parts: PartRecords | None = None) -> DuplicateEdges:
        """Find the parts that link documents.

        Args:
            other_parts: The records of further documents to include in the graph.

        Returns:
            The links among all of these documents.
        """
        other_parts = other_parts or {}
        parts = {
            part_type: np.concatenate([other_parts.get(part_type, rows[:0]), rows])
            for part_type, rows in self.parts.items()
        }
        return _find_links(parts, self.heading_keys)

    def find_overlap(self, other_keys: np.ndarray, other_parts: PartRecords) -> np.ndarray:
        """Check which documents equal, or are directly linked to, a document of another set.

        Args:
            other_keys: `all_keys` of the other set.
            other_parts: `parts` of the other set.

        Returns:
            A boolean array of shape `(document_count,)`.
        """
        other_records = [_view_records(other_parts, part_type) for part_type in _SCHEME_BY_PART_TYPE]
        other_owner_keys = np.concatenate([records["owner_key"] for records in other_records])
        links = self.find_links(other_parts)
        other_part_ids = links.part_ids[np.isin(links.owner_keys, other_owner_keys)]
        linked_owner_keys = links.owner_keys[np.isin(links.part_ids, other_part_ids)]
        overlapping_owner_keys = np.concatenate([other_owner_keys, linked_owner_keys])
        return np.isin(self.keys, other_keys) | np.isin(self.owner_keys, overlapping_owner_keys)

    def _compute_groups(self, find_components: Callable[[int, np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the first row index of each document's component, in a graph with one node for each owner key."""
        node_keys, document_nodes = np.unique(self.owner_keys, return_inverse=True)
        links = _find_links(self.parts, self.heading_keys)
        link_nodes = node_keys.searchsorted(links.owner_keys)
        # Each document has an edge to its first duplicate, and then to the first document with each of its parts.
        # Edges of rare parts come first, so that partitioning cuts those of frequent parts.
        link_order = np.bincount(links.part_ids)[links.part_ids].argsort(kind="stable")
        first_duplicate_nodes = document_nodes[_find_first_occurrences(self.keys)]
        first_link_nodes = link_nodes[_find_first_occurrences(links.part_ids)]
        sources = np.concatenate([document_nodes, link_nodes[link_order]])
        targets = np.concatenate([first_duplicate_nodes, first_link_nodes[link_order]])
        component_ids = find_components(len(node_keys), sources, targets)
        return _find_first_occurrences(component_ids[document_nodes])


def compute_frequency_limit(document_count: int) -> float:
    """Compute the number of documents above which a part is high-frequency.

    Args:
        document_count: The number of distinct documents.

    Returns:
        The limit for a part that is not a heading.
    """
    return float(np.clip(_FREQUENCY_LIMIT_FRACTION * document_count, _MIN_FREQUENCY_LIMIT, _MAX_FREQUENCY_LIMIT))


def _get_record_dtype(part_type: str) -> np.dtype:
    sketch_width = 0 if part_type == "labels" else _SCHEME_BY_PART_TYPE[part_type].width
    return np.dtype([("owner_key", "<i8"), ("key", "<i8"), ("sketch", "u1", (sketch_width,))])


def _view_records(parts: PartRecords, part_type: str) -> np.ndarray:
    return np.ascontiguousarray(parts[part_type]).reshape(-1).view(_get_record_dtype(part_type))


def _find_first_occurrences(values: np.ndarray) -> np.ndarray:
    """Return the index of the first equal element, for each element of `values`."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[inverse]


def _find_links(parts: PartRecords, heading_keys: np.ndarray) -> DuplicateEdges:
    owner_key_arrays, part_key_arrays, part_id_arrays = [], [], []
    part_count = 0
    for part_type, scheme in _SCHEME_BY_PART_TYPE.items():
        records = _view_records(parts, part_type)
        _, first_indices, exact_ids = np.unique(records["key"], return_index=True, return_inverse=True)
        cluster_ids = scheme.find_clusters(records["sketch"][first_indices])[exact_ids]
        # A part and its cluster are separate nodes, so that exact duplicates stay linked inside a high-frequency
        # cluster, such as emails with the same long footer.
        for ids in (exact_ids, cluster_ids):
            owner_key_arrays.append(records["owner_key"])
            part_key_arrays.append(records["key"])
            part_id_arrays.append(part_count + ids)
            part_count += len(first_indices)
    part_keys, part_ids = np.concatenate(part_key_arrays), np.concatenate(part_id_arrays)
    owner_keys, owner_ids = np.unique(np.concatenate(owner_key_arrays), return_inverse=True)
    incidence = sparse.csr_array((np.ones(len(part_ids), bool), (part_ids, owner_ids)), (part_count, len(owner_keys)))
    incidence = incidence.astype(int)

    frequencies = incidence.sum(1)
    frequency_limits = np.full(part_count, compute_frequency_limit(len(owner_keys)))
    frequency_limits[part_ids[np.isin(part_keys, heading_keys)]] = _MIN_FREQUENCY_LIMIT
    is_ignored = frequencies > frequency_limits
    is_ignored[is_ignored] = ~_find_predictive_parts(incidence[np.flatnonzero(is_ignored)], owner_keys, parts)

    edges = incidence.tocoo()
    is_link = ((frequencies > 1) & ~is_ignored)[edges.row]
    return DuplicateEdges(owner_keys[edges.col[is_link]], edges.row[is_link], part_keys[is_ignored[part_ids]])


def _find_predictive_parts(incidence: sparse.csr_array, owner_keys: np.ndarray, parts: PartRecords) -> np.ndarray:
    """Return whether each part predicts a label. Documents without label records are not counted.

    `incidence` has the shape `(part_count, owner_count)`, and `owner_keys` are the sorted keys of its columns.
    """
    is_predictive = np.zeros(incidence.shape[0], bool)
    if not incidence.nnz or "labels" not in parts:
        return is_predictive
    labels = np.unique(_view_records(parts, "labels")[["owner_key", "key"]])
    labels = labels[np.isin(labels["owner_key"], owner_keys)]
    if not len(labels):
        return is_predictive
    owner_ids = owner_keys.searchsorted(labels["owner_key"])
    label_keys, label_ids = np.unique(labels["key"], return_inverse=True)
    label_matrix_shape = (len(owner_keys), len(label_keys))
    label_matrix = sparse.csr_array((np.ones(len(labels), int), (owner_ids, label_ids)), label_matrix_shape)
    is_labeled = label_matrix.sum(1) > 0

    # Each array below has one element for each pair of a part and a label that occur together.
    cooccurrences = (incidence @ label_matrix).tocoo()
    count_with_part = (incidence @ is_labeled.astype(int))[cooccurrences.row]
    count_without_part = is_labeled.sum() - count_with_part
    rate_with_part = cooccurrences.data / count_with_part
    rate_without_part = (label_matrix.sum(0)[cooccurrences.col] - cooccurrences.data) / count_without_part.clip(1)
    min_rate = np.maximum(_MIN_PREDICTIVE_RATE, rate_without_part + _MIN_PREDICTIVE_MARGIN)
    has_high_rate = (count_without_part > 0) & (rate_with_part >= min_rate)
    is_significant = bdtrc(cooccurrences.data - 1, count_with_part, rate_without_part) < _MAX_PREDICTIVE_P_VALUE
    is_predictive[cooccurrences.row[has_high_rate & is_significant]] = True
    return is_predictive


def _partition_giant_components(node_count: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return component ids, with each giant component partitioned by keeping its earliest edges.

    `DocumentSignatures.find_overlap` still uses the edges that are cut here.
    """
    component_ids = find_connected_components(node_count, sources, targets)
    max_component_size = max(_MIN_COMPONENT_SIZE_LIMIT, _GIANT_COMPONENT_FRACTION * node_count)
    max_partition_size = max(_MIN_COMPONENT_SIZE_LIMIT, _PARTITION_FRACTION * node_count)
    is_kept = np.bincount(component_ids)[component_ids[sources]] <= max_component_size
    partitions = DisjointSet(np.concatenate([sources[~is_kept], targets[~is_kept]]).tolist())
    for edge_index in np.flatnonzero(~is_kept):
        source, target = int(sources[edge_index]), int(targets[edge_index])
        if partitions.subset_size(source) + partitions.subset_size(target) <= max_partition_size:
            is_kept[edge_index] = partitions.merge(source, target)
    return find_connected_components(node_count, sources[is_kept], targets[is_kept])


def compute_signatures(documents: datasets.Dataset, inputs: Collection[str] = DOCUMENT_FIELDS) -> DocumentSignatures:
    """Hash and sketch documents.

    Args:
        documents: A non-empty dataset with the columns `title`, `text`, `images` and `label`.
        inputs: The fields that the model reads. Only these yield parts, since it can memorize no others.

    Returns:
        The signatures, in row order.
    """
    arrow_documents = documents.select_columns([*DOCUMENT_FIELDS, "label"]).with_format("arrow")
    batches = [
        _compute_batch_signatures(batch.to_pylist(), inputs) for batch in arrow_documents.iter(_SIGNATURE_BATCH_SIZE)
    ]
    parts = {part_type: np.concatenate([batch.parts[part_type] for batch in batches]) for part_type in batches[0].parts}
    return DocumentSignatures(
        keys=np.concatenate([batch.keys for batch in batches]),
        text_keys=np.concatenate([batch.text_keys for batch in batches]),
        owner_keys=np.concatenate([batch.owner_keys for batch in batches]),
        parts=parts,
        heading_keys=np.concatenate([batch.heading_keys for batch in batches]),
    )


def _hash_words(words: list[str]) -> int:
    return xxh3_64_intdigest(" ".join(words).encode())


def _truncate_digest(digest: bytes) -> int:
    return int.from_bytes(digest[:8])


def _hash_document(text_key: int, image_digests: list[bytes]) -> int:
    if not image_digests:
        return text_key
    return xxh3_64_intdigest(text_key.to_bytes(8) + b"".join(sorted(image_digests)))


def _compute_batch_signatures(documents: list[dict[str, Any]], inputs: Collection[str]) -> DocumentSignatures:
    keys, text_keys, owner_keys, heading_keys = [], [], [], []
    # The owner key and the key of each record.
    key_pairs: dict[str, list[tuple[int, int]]] = {"texts": [], "images": [], "labels": []}
    word_lists: list[list[str]] = []
    image_digests: list[bytes] = []
    cell_by_digest: dict[bytes, ImageCell] = {}
    for document in documents:
        digests = list(map(hash_image_cell, document["images"]))
        words_by_field = {field: extract_words(document[field] or "") for field in ("title", "text")}
        text_key = hash_text(f"{document['title']} {document['text']}")
        image_keys = list(map(_truncate_digest, digests))
        field_keys = [_hash_words(words) for words in words_by_field.values() if words]
        owner_key = sum(field_keys + image_keys) % 2**64
        keys.append(_hash_document(text_key, digests))
        text_keys.append(text_key)
        owner_keys.append(owner_key)

        for field, field_words in words_by_field.items():
            if not field_words or field not in inputs:
                continue
            is_title_of_text = field == "title" and bool(words_by_field["text"])
            for words in filter(None, (field_words, extract_words_without_hashtags(document[field]))):
                part_key = _hash_words(words)
                word_lists.append(words)
                key_pairs["texts"].append((owner_key, part_key))
                if is_title_of_text or len(words) < MIN_SHINGLED_WORDS:
                    heading_keys.append(part_key)
        if "images" in inputs:
            image_digests += digests
            key_pairs["images"] += [(owner_key, image_key) for image_key in image_keys]
            cell_by_digest.update(zip(digests, document["images"], strict=True))
        key_pairs["labels"] += [(owner_key, hash_text(label)) for label in document["label"]]

    index_by_digest = {digest: index for index, digest in enumerate(cell_by_digest)}
    image_sketches = compute_image_sketches(cell_by_digest)[[index_by_digest[digest] for digest in image_digests]]
    parts = {
        "texts": _pack_records("texts", key_pairs["texts"], compute_text_sketches(word_lists)),
        "images": _pack_records("images", key_pairs["images"], image_sketches),
        "labels": _pack_records("labels", key_pairs["labels"]),
    }
    return DocumentSignatures(
        to_key_array(keys), to_key_array(text_keys), to_key_array(owner_keys), parts, to_key_array(heading_keys)
    )


def _pack_records(part_type: str, key_pairs: list[tuple[int, int]], sketches: np.ndarray | None = None) -> np.ndarray:
    """Return one uint8 row for each pair of an owner key and a key, in the layout of `_get_record_dtype`."""
    records = np.zeros(len(key_pairs), _get_record_dtype(part_type))
    records["owner_key"] = to_key_array(owner_key for owner_key, _ in key_pairs)
    records["key"] = to_key_array(key for _, key in key_pairs)
    if sketches is not None:
        records["sketch"] = sketches
    return records.view(np.uint8).reshape(-1, records.itemsize)


def format_duplicate_value_hint(documents: datasets.Dataset, inputs: Collection[str], links: DuplicateEdges) -> str:
    """Explain which part links the most documents, and how to remove that link.

    Args:
        documents: The documents that could not be split or scored.
        inputs: The fields that the model reads.
        links: The result of `DocumentSignatures.find_links`, whose high-frequency parts are ignored.

    Returns:
        Sentences to append to a message, starting with ". ". Empty if no part is repeated.
    """
    input_fields = [field for field in DOCUMENT_FIELDS if field in inputs]
    frequencies: Counter[tuple[str, int]] = Counter()
    display_text_by_key: dict[int, str] = {}
    for field in input_fields:
        for cell in filter(None, get_column_values(documents, field)):
            cell_parts = _get_display_texts(field, cell)
            frequencies.update((field, key) for key in cell_parts)
            display_text_by_key |= cell_parts

    high_frequency_keys = set(links.high_frequency_keys.view(np.uint64).tolist())
    for (field, key), frequency in frequencies.most_common():
        if frequency == 1 or key in high_frequency_keys:
            continue
        text = display_text_by_key[key]
        part_name = f"image {text}" if field == "images" else f"{field} {text[:80]!r}"
        other_inputs = [name for name in inputs if name != field and any(get_column_values(documents, name))]
        alternative = f", or train with --inputs {','.join(other_inputs)}" if other_inputs else ""
        return (
            f". {frequency:,} of them have the {part_name}. Add documents that differ in it. "
            f"If it is uninformative, clear it{alternative}"
        )
    return ""


def _get_display_texts(field: str, cell: Any) -> dict[int, str]:
    """Return the text or image path of each part in one cell, by part key."""
    if field == "images":
        return {_truncate_digest(hash_image_cell(image)): image["path"] or "(embedded)" for image in cell}
    words = extract_words_without_hashtags(cell) or extract_words(cell)
    return {_hash_words(words): cell} if words else {}
