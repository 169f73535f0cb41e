"""Grouped cross-validation folds of documents, and the matching of translations between languages."""

import logging
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import datasets
import numpy as np
from sklearn.model_selection import PredefinedSplit

from latentlang.data.columns import concatenate_datasets, get_arrow_column, get_column_values, replace_columns
from latentlang.data.deduplication import compute_signatures
from latentlang.data.documents import DOCUMENT_FEATURES, has_images, read_documents, remove_train_overlap
from latentlang.data.sketches import find_connected_components
from latentlang.data.splits import DataSource, find_split_files, format_source, parse_source_paths
from latentlang.data.tables import TableOptions
from latentlang.image_io.discovery import list_visible_entries

from .base import DatasetSplits

logger = logging.getLogger(__name__)

_MIN_GROUPS_PER_FOLD = 4
_MIN_KAPPA = 0.5  # Cohen's kappa between the labels of documents with equal ids. Coincidental ids give about 0

type _DocumentKey = tuple[str, int]  # an id, and the number of its occurrence within the language
type _LabelsByKey = dict[_DocumentKey, frozenset[str]]


@dataclass
class DocumentFolds:
    """The train/test partitions of one document collection. No document is tested twice.

    Args:
        source: The data source of the collection.
        fold_splits: The `train` and `test` splits of each fold. If the source's own splits are used, there is a single
            fold, which may also have `validation`.
    """

    source: DataSource
    fold_splits: list[DatasetSplits]

    @cached_property
    def test_documents(self) -> datasets.Dataset:
        """The test splits of all folds, concatenated."""
        return concatenate_datasets([splits["test"] for splits in self.fold_splits])

    @cached_property
    def groups(self) -> np.ndarray:
        """The near-duplicate group of each row of `test_documents`, as the index of a representative row."""
        return compute_signatures(self.test_documents).connected_groups


def load_folds_by_language(
    data: DataSource, table_options: TableOptions, fold_count: int, min_test_size: int
) -> dict[str, DocumentFolds]:
    """Load one document collection, or one per language, and partition each into folds.

    Args:
        data: A collection, or a directory with a subdirectory of split files for each language.
        table_options: Options for reading `data`.
        fold_count: Number of cross-validation folds.
        min_test_size: A collection's own test split is used if it has this many documents. Otherwise folds are added
            until this many documents are tested, or all of them.

    Returns:
        The folds of each collection, by the name of its directory or file.
    """
    return {
        language: _load_folds(source, table_options, fold_count, min_test_size)
        for language, source in _find_language_sources(data).items()
    }


def _find_language_sources(data: DataSource) -> dict[str, DataSource]:
    """Return the subdirectories of `data` that contain split files, or else `data` itself, by name."""
    path, *other_paths = parse_source_paths(data)
    subdirectories = []
    if not other_paths and path.is_dir() and not find_split_files(path):
        subdirectories = [entry for entry in list_visible_entries(path) if entry.is_dir()]
    sources: dict[str, DataSource] = {entry.name: entry for entry in subdirectories if find_split_files(entry)}
    sources.pop("data", None)  # a clone of a Hub dataset stores its shards in data/
    if not sources:
        return {path.resolve().stem: data}
    if skipped_names := [entry.name for entry in subdirectories if entry.name not in sources]:
        logger.warning("Skipping directories without a train, validation or test file: %s", ", ".join(skipped_names))
    return sources


def _load_folds(source: DataSource, table_options: TableOptions, fold_count: int, min_test_size: int) -> DocumentFolds:
    splits, _ = read_documents(source, table_options, fill_ids=False)
    documents = concatenate_datasets(list(splits.values()))
    if not has_images(documents):
        raise ValueError(f"{format_source(source)}: no document has an image")
    if "train" in splits and len(splits.get("test", ())) >= max(1, min_test_size):
        disjoint_splits = remove_train_overlap(splits)
        if "test" in disjoint_splits:
            return DocumentFolds(source, [disjoint_splits])
    return DocumentFolds(source, _split_into_folds(documents, fold_count, min_test_size, format_source(source)))


def _split_into_folds(
    documents: datasets.Dataset, fold_count: int, min_test_size: int, source_name: str
) -> list[DatasetSplits]:
    """Return folds in which no test document shares a text or an image with a training document."""
    signatures = compute_signatures(documents)
    _, unique_rows = np.unique(signatures.keys, return_index=True)  # exact duplicates count once
    # Groups are numbered in the order of their hashes, and assigned to the folds round-robin.
    group_keys, group_indices = np.unique(signatures.keys[signatures.groups[unique_rows]], return_inverse=True)
    if len(group_keys) < _MIN_GROUPS_PER_FOLD * fold_count:
        raise ValueError(
            f"{source_name}: folds={fold_count} requires at least {_MIN_GROUPS_PER_FOLD * fold_count} documents "
            f"that share no text or image, found {len(group_keys)}"
        )

    fold_splits: list[DatasetSplits] = []
    test_size = 0
    for train_indices, test_indices in PredefinedSplit(group_indices % fold_count).split():
        train_rows = np.sort(unique_rows[train_indices])
        test_rows = np.sort(unique_rows[test_indices])
        # A giant component is split into several groups, so test rows can still overlap the training rows.
        train_signatures = signatures.select_rows(train_rows)
        is_overlapping = signatures.select_rows(test_rows).find_overlap(
            train_signatures.all_keys, train_signatures.parts
        )
        test_rows = test_rows[~is_overlapping]
        if len(test_rows):
            fold_splits.append({"train": documents.select(train_rows), "test": documents.select(test_rows)})
        test_size += len(test_rows)
        if 0 < min_test_size <= test_size:
            break
    if not fold_splits:
        raise ValueError(f"{source_name}: no test documents remain, as each shares a text or image with another fold")
    return fold_splits


def shuffle_images(splits: DatasetSplits) -> DatasetSplits:
    """Permute the `images` column within each split, as a control in which images carry no label information.

    Args:
        splits: Document splits.

    Returns:
        The same splits, with a fixed random permutation of their images.
    """
    shuffled_splits = {}
    for name, split in splits.items():
        permutation = np.random.default_rng(0).permutation(len(split))
        images = get_arrow_column(split, "images").take(permutation)
        shuffled_splits[name] = replace_columns(split, {"images": images}, DOCUMENT_FEATURES)
    return shuffled_splits


def pool_translations(folds_by_language: Mapping[str, DocumentFolds]) -> tuple[np.ndarray, np.ndarray]:
    """Assign the test documents of all languages to units of observation, so that translations count once.

    Args:
        folds_by_language: The folds of each language.

    Returns:
        The unit of each document, which it shares with its translations, and the group of each unit. Units that
        share a text or an image, in any languages, are in one group. A document without an id is its own unit.
    """
    document_units, unit_count = _assign_document_indices(folds_by_language)
    # A value can link documents within one language, yet be too frequent to link any in the pooled data. So the
    # groups within each language and the groups of the pooled data both contribute edges.
    test_sets = [folds.test_documents for folds in folds_by_language.values()]
    offsets = np.cumsum([0, *map(len, test_sets)])[:-1]
    language_groups = [offset + folds.groups for offset, folds in zip(offsets, folds_by_language.values(), strict=True)]
    pooled_groups = compute_signatures(concatenate_datasets(test_sets)).connected_groups
    representative_units = document_units[np.concatenate([*language_groups, pooled_groups])]
    return document_units, find_connected_components(unit_count, np.tile(document_units, 2), representative_units)


def _assign_document_indices(folds_by_language: Mapping[str, DocumentFolds]) -> tuple[np.ndarray, int]:
    """Return the unit index of each test document, and the number of units."""
    id_namespaces: list[_LabelsByKey] = []  # languages that are translations of each other share a namespace
    unit_indices: dict[Hashable, int] = {}
    document_units: list[int] = []
    for language, folds in folds_by_language.items():
        keys = _get_document_keys(folds.test_documents)
        label_lists = get_column_values(folds.test_documents, "label")
        labels_by_key = {key: frozenset(labels) for key, labels in zip(keys, label_lists, strict=True) if key[0]}
        matches = (index for index, known in enumerate(id_namespaces) if _is_translation(known, labels_by_key))
        namespace_index = next(matches, len(id_namespaces))
        if namespace_index == len(id_namespaces):
            if any(known.keys() & labels_by_key.keys() for known in id_namespaces):
                logger.warning("%s: ids are not matched, as another language uses them with other labels", language)
            id_namespaces.append({})
        id_namespaces[namespace_index] |= labels_by_key
        for document_id, occurrence in keys:
            unit_key = (namespace_index if document_id else language, document_id, occurrence)
            document_units.append(unit_indices.setdefault(unit_key, len(unit_indices)))
    return np.array(document_units), len(unit_indices)


def _get_document_keys(documents: datasets.Dataset) -> list[_DocumentKey]:
    occurrences: Counter[str] = Counter()
    keys = []
    for document_id in get_column_values(documents, "id"):
        occurrences[document_id] += 1
        keys.append((document_id, occurrences[document_id]))
    return keys


def _is_translation(first: _LabelsByKey, second: _LabelsByKey) -> bool:
    """Return whether the documents with equal ids agree on their labels far more often than by chance."""
    shared_keys = first.keys() & second.keys()
    if not shared_keys:
        return False
    first_counts = Counter(first[key] for key in shared_keys)
    second_counts = Counter(second[key] for key in shared_keys)
    matching_pair_count = sum(count * second_counts[labels] for labels, count in first_counts.items())
    chance_agreement = matching_pair_count / len(shared_keys) ** 2
    observed_agreement = sum(first[key] == second[key] for key in shared_keys) / len(shared_keys)
    return observed_agreement >= chance_agreement + _MIN_KAPPA * (1 - chance_agreement)
