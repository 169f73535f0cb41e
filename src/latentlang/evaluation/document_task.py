"""Loading, encoding, prediction and metrics for document classification."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, override

import datasets
import numpy as np
import torch

from latentlang.cache.extraction import extract_table_features
from latentlang.data.columns import get_arrow_column, get_column_values, replace_columns
from latentlang.data.deduplication import DocumentSignatures, compute_signatures, format_duplicate_value_hint
from latentlang.data.documents import (
    DOCUMENT_COLUMNS,
    DOCUMENT_FEATURES,
    as_document_dataset,
    read_document_inputs,
    read_documents,
    remove_train_overlap,
    split_documents,
)
from latentlang.data.labels import normalize_integer_labels
from latentlang.data.splits import DataSource, format_source, parse_source_paths
from latentlang.data.tables import Table
from latentlang.metrics.classification import MicroF1, compute_class_scores
from latentlang.migrations.document_splits import has_format_1_checksum, split_as_format_1
from latentlang.models.common.layers import pad_sequences
from latentlang.models.documents.configuration_documents import DocumentConfig
from latentlang.models.documents.modeling_documents import DocumentModel
from latentlang.models.documents.processing_documents import Corpus, Document, DocumentProcessor, get_document_text
from latentlang.pipelines.base import Prediction
from latentlang.pipelines.document_classification import decode_labels, get_predicted_labels
from latentlang.utils.validation import add_error_context

from .leakage import find_training_overlap, reproduce_training_splits
from .tasks import EncodedSplit, Task, create_table_options

logger = logging.getLogger(__name__)

_MAX_LOGGED_CLASSES = 20


@dataclass
class DocumentSplit(EncodedSplit):
    """An encoded split of documents.

    Args:
        signatures: Hashes of the documents' texts and images, which detect overlap with the training data.
    """

    model: DocumentModel
    processor: DocumentProcessor
    encoded_data: Corpus
    signatures: DocumentSignatures = field(kw_only=True)

    def get_unseen_rows(self) -> np.ndarray:
        """Select the documents that share no text or image with the model's training data.

        Returns:
            Row indices of shape `(unseen_count,)`.

        Raises:
            ValueError: If every document overlaps the training data.
        """
        rows = np.flatnonzero(~find_training_overlap(self.signatures, self.model))
        if not len(rows):
            source_name = self.dataset["origin"][0].partition(", row")[0]
            links = self.signatures.find_links(self.model.training_fingerprints.parts)
            hint = format_duplicate_value_hint(self.dataset, self.model.config.inputs, links)
            raise ValueError(
                f"{source_name}: the model was trained on all {len(self)} of these documents, or on their texts or "
                f"images, so none can be scored{hint}"
            )
        return rows


class DocumentTask(Task[DocumentSplit]):
    """Document classification from titles, texts and images. Metrics exclude documents seen in training."""

    metric_name = "micro_f1"
    columns = DOCUMENT_COLUMNS
    data_settings: ClassVar[dict[str, Any]] = {"columns": {}, "image_folder": "", "encoding": ""}

    @override
    def load_splits(
        self, source: DataSource | None, config: DocumentConfig, training: bool = False, **settings: Any
    ) -> datasets.DatasetDict:
        if source is None:
            raise ValueError("A document model needs --data: there are no built-in documents")
        needs_images = not training and "images" in config.used_inputs
        splits, is_unsplit = read_documents(source, create_table_options(config, settings, training), needs_images)
        if is_unsplit:
            documents = next(iter(splits.values()))
            path = parse_source_paths(source)[0]
            if config.split_file and path.is_file() and has_format_1_checksum(path, config.split_file):
                splits = split_as_format_1(documents)
            elif training:
                splits = split_documents(documents, format_source(source), config.inputs)
        if training and "train" in splits and len(splits) > 1:
            # Drop only the splits that overlap `train` entirely. The others keep their overlapping rows, which
            # `compute_metrics` excludes and counts as `trained_on`.
            splits = {name: splits[name] for name in remove_train_overlap(splits, config.inputs)}
        return datasets.DatasetDict(splits)

    @override
    def read_pipeline_inputs(self, table: Table, config: DocumentConfig) -> dict[str, list[Any]]:
        return read_document_inputs(table, "images" in config.used_inputs)

    @override
    def encode_dataset(
        self, dataset: datasets.Dataset, model: DocumentModel, processor: DocumentProcessor, training: bool = False
    ) -> DocumentSplit:
        dataset = _align_numeric_labels(as_document_dataset(dataset), model.config)
        origins = get_column_values(dataset, "origin")
        text_columns = {name: get_arrow_column(dataset, name) for name in ("title", "text")}

        def get_documents(rows: Iterable[int]) -> list[Document]:
            return [{name: column[row].as_py() for name, column in text_columns.items()} for row in rows]

        for row, origin in enumerate(origins):
            with add_error_context(origin):
                for name, column in text_columns.items():
                    get_document_text({name: column[row].as_py()}, name)  # raises for an invalid text
        label_ids = _encode_labels(get_column_values(dataset, "label"), model.config, training)

        image_cells = get_column_values(dataset, "images") if "images" in processor.fields else [[]] * len(dataset)
        image_table, image_indices = processor.index_images(zip(image_cells, origins, strict=True))
        signatures = compute_signatures(dataset, model.config.inputs)
        corpus = Corpus(
            processor,
            get_documents,
            image_table,
            image_indices,
            label_ids,
            keys=torch.from_numpy(signatures.keys),
            text_keys=torch.from_numpy(signatures.text_keys),
            groups=torch.from_numpy(signatures.groups),
            parts={kind: torch.from_numpy(records) for kind, records in signatures.parts.items()},
        )
        model.encode_corpus(corpus, shared=True)
        if model.unfitted_encoders:
            # These encoders read the images only after fitting. Decode them now, so that a corrupt one fails early.
            extract_table_features(image_table, processor.framing, [], across_ranks=True)
        return DocumentSplit(dataset, model, processor, corpus, signatures=signatures)

    @override
    def predict_batch(self, split: DocumentSplit, rows: torch.Tensor, oracle: bool = False) -> list[Prediction]:
        if oracle:
            raise ValueError("Oracle mode requires a few-shot model, and this is a document model")
        logits = split.model.compute_logits(split.encoded_data, rows)
        predictions = decode_labels(logits, split.model.config)
        document_ids = get_arrow_column(split.dataset, "id").take(rows.numpy()).to_pylist()
        return [
            {"id": document_id} | prediction for document_id, prediction in zip(document_ids, predictions, strict=True)
        ]

    @override
    def compute_metrics(self, split: DocumentSplit, predictions: list[Prediction]) -> dict[str, float]:
        rows = split.get_unseen_rows()
        predicted_labels, references = _select_labels(split, predictions, rows)
        class_scores = compute_class_scores(predicted_labels, references)
        groups = split.signatures.connected_groups[rows]
        return {
            **MicroF1().compute(predictions=predicted_labels, references=references, groups=groups),
            "macro_f1": float(np.mean([scores["f1"] for scores in class_scores.values()])),
            "samples": len(rows),
            "trained_on": len(split) - len(rows),
        }

    @override
    def compute_class_metrics(self, split: DocumentSplit, predictions: list[Prediction]) -> dict[str, Any]:
        predicted_labels, references = _select_labels(split, predictions, split.get_unseen_rows())
        return {"classes": compute_class_scores(predicted_labels, references)}

    @override
    def restore_training_splits(self, splits: datasets.DatasetDict, model: DocumentModel) -> datasets.DatasetDict:
        return reproduce_training_splits(splits, model)


def _align_numeric_labels(dataset: datasets.Dataset, config: DocumentConfig) -> datasets.Dataset:
    """Return `dataset` with its numeric labels spelled as in `config.label2id`.

    A model trained on the labels "1.0" and "1.5" keeps "1.0", but a split without "1.5" is read with the label "1".
    """
    model_spellings = {}
    for label in config.label2id:
        normalized_label = normalize_integer_labels([label])[label]
        if normalized_label not in config.label2id:
            model_spellings[normalized_label] = label
    if not model_spellings:
        return dataset
    labels = [[model_spellings.get(label, label) for label in row] for row in get_column_values(dataset, "label")]
    return replace_columns(dataset, {"label": labels}, DOCUMENT_FEATURES)


def _encode_labels(labels: list[list[str]], config: DocumentConfig, training: bool) -> torch.Tensor:
    """Return label ids of shape `(document_count, max_label_count)`, padded with -1 and without unknown labels."""
    label2id = config.label2id
    unknown_labels = sorted(set().union(*labels) - set(label2id))
    if unknown_labels and training:
        raise ValueError(f"The model has no class {unknown_labels[0]!r}. To add classes, train a new model")
    if unknown_labels:
        class_names = ", ".join(unknown_labels[:_MAX_LOGGED_CLASSES])
        logger.warning("Classes that are not in the training data count as errors: %s", class_names)
    label_ids = []
    for document_labels in labels:
        label_ids.append([label2id[label] for label in document_labels if label in label2id])
    return pad_sequences(label_ids, -1)


def _select_labels(
    split: DocumentSplit, predictions: list[Prediction], rows: np.ndarray
) -> tuple[list[list[str]], list[list[str]]]:
    """Return the predicted labels and the reference labels of `rows`."""
    references = get_column_values(split.dataset, "label")
    return [get_predicted_labels(predictions[row]) for row in rows], [references[row] for row in rows]
