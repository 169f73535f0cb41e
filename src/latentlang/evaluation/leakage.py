"""Detection of overlap between evaluation documents and a model's training data."""

import logging
from collections.abc import Mapping
from contextlib import suppress

import datasets
import numpy as np

from latentlang.data.deduplication import DocumentSignatures, compute_frequency_limit, compute_signatures
from latentlang.data.splits import hash_text, is_train_key, split_by_keys
from latentlang.models.documents.modeling_documents import DocumentModel, TrainingFingerprints
from latentlang.utils.model_directory import FINGERPRINTS_NAME

logger = logging.getLogger(__name__)


def find_training_overlap(signatures: DocumentSignatures, model: DocumentModel) -> np.ndarray:
    """Find the documents that share a text or an image with a training document.

    Args:
        signatures: The signatures of the documents to check.
        model: The model, whose `training_fingerprints` identify its training documents.

    Returns:
        A boolean mask of shape `(document_count,)`.
    """
    fingerprints = model.training_fingerprints
    if fingerprints.parts:
        return signatures.find_overlap(fingerprints.keys, fingerprints.parts)
    # A model of release 0.2.0 stores only the hashes of whole documents and whole texts.
    text_keys = signatures.text_keys
    _, distinct_indices, counts = np.unique(text_keys, return_inverse=True, return_counts=True)
    is_infrequent = counts[distinct_indices] <= compute_frequency_limit(len(text_keys))
    has_text = text_keys.view(np.uint64) != hash_text("")
    has_training_text = is_infrequent & has_text & np.isin(text_keys, fingerprints.keys)
    return _find_training_documents(signatures, model) | has_training_text


def reproduce_training_splits(splits: datasets.DatasetDict, model: DocumentModel) -> datasets.DatasetDict:
    """Partition an unsplit dataset as training did, even if it has been reordered or extended since.

    Training fingerprints that `model` lacks are restored if `splits` contains its training data.

    Args:
        splits: The data to evaluate on.
        model: The trained model.

    Returns:
        The splits that training made or, for any other data, `splits` unchanged.
    """
    fingerprints = model.training_fingerprints
    if "training_digest" in model.config.specs and not len(fingerprints.keys):
        return _recover_training_splits(splits, model)
    was_split_by_groups = bool(fingerprints.parts)
    is_already_split = len(splits) > 1
    if is_already_split and (was_split_by_groups or "train" not in splits):
        return splits

    documents = splits["train"] if is_already_split else next(iter(splits.values()))
    if "labels" in fingerprints.parts:
        signatures = compute_signatures(documents, model.config.inputs)
    else:
        signatures = compute_signatures(documents).drop_labels_and_headings()
    is_trained = _find_training_documents(signatures, model)
    is_training_data = is_trained.sum() > len(documents) / 3
    if is_training_data and not was_split_by_groups:
        # A model of release 0.2.0 stores no signatures of parts, so take them from its training documents.
        fingerprints.add_parts(signatures.select_rows(np.flatnonzero(is_trained)).parts)
    if is_already_split or not is_training_data:
        return splits

    groups = signatures.groups if was_split_by_groups else np.arange(len(documents))
    split_keys = _infer_split_keys(signatures.keys, groups, is_trained)
    if is_train_key(split_keys).all() or not is_train_key(split_keys[is_trained]).all():
        return splits
    return datasets.DatasetDict(split_by_keys(documents, split_keys, "The data"))


def _find_training_documents(signatures: DocumentSignatures, model: DocumentModel) -> np.ndarray:
    """Return a mask of shape `(document_count,)`. A training document without its images matches by its text."""
    return np.isin(signatures.keys, model.training_fingerprints.keys)


def _recover_training_splits(splits: datasets.DatasetDict, model: DocumentModel) -> datasets.DatasetDict:
    """Rebuild the fingerprints of a model that has none, such as a pushed one, if `splits` is its training data.

    Returns:
        The splits as training made them or, for any other data, `splits` unchanged.
    """
    inputs = model.config.inputs
    candidates: list[Mapping[str, datasets.Dataset]] = []
    if len(splits) == 1:
        [documents] = splits.values()
        signatures = compute_signatures(documents, inputs)
        with suppress(ValueError):  # too few documents, so training did not split them
            candidates.append(split_by_keys(documents, signatures.keys[signatures.groups], "The data"))
    candidates.append(splits)

    for candidate in candidates:
        if "train" not in candidate:
            continue
        signatures = compute_signatures(candidate["train"], inputs)
        fingerprints = TrainingFingerprints()
        fingerprints.add_keys(signatures.all_keys)
        if fingerprints.compute_digest() == model.config.specs["training_digest"]:
            fingerprints.add_parts(signatures.parts)
            model.training_fingerprints = fingerprints
            return datasets.DatasetDict(candidate)
    logger.warning(
        "%s has no %s of its own, so documents that it was trained on cannot be excluded from these scores. "
        "Evaluate the output directory of its training run, or data that it has not seen",
        model.name_or_path,
        FINGERPRINTS_NAME,
    )
    return splits


def _infer_split_keys(keys: np.ndarray, groups: np.ndarray, is_trained: np.ndarray) -> np.ndarray:
    """Return the hash that assigned each document's group to a split.

    Training used the hash of each group's first document, but the order may have changed since. So this takes the
    first hash that agrees with whether the group was trained on, or else the first hash of the group.
    """
    is_inconsistent = is_train_key(keys) != np.isin(groups, groups[is_trained])
    order = is_inconsistent.argsort(kind="stable")
    group_ids, first_indices = np.unique(groups[order], return_index=True)
    group_keys = keys[order[first_indices]]
    return group_keys[group_ids.searchsorted(groups)]
