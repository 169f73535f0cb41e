"""The measurements of the error report: baselines, and cross-validation of linear SVMs on the labelled documents."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import torch
from scipy import sparse

from latentlang.data.columns import get_column_values
from latentlang.metrics.classification import compute_micro_f1, compute_paired_difference, count_label_matches
from latentlang.models.documents.modeling_documents import DocumentModel
from latentlang.models.documents.processing_documents import DOCUMENT_BATCH_SIZE, Corpus
from latentlang.models.documents.text_encoding import TermBatch, TermVocabulary, hash_words, split_document_words
from latentlang.models.linear_document.configuration_linear_document import LinearDocumentConfig
from latentlang.models.linear_document.modeling_linear_document import LinearDocumentModel
from latentlang.models.linear_document.svm import Hyperplane, SvmProblem, fit_calibration, fit_svm, to_scipy
from latentlang.pipelines.document_classification import compute_probabilities, decode_labels, get_predicted_labels

from .document_task import DocumentSplit

MAX_FOLD_DOCUMENTS = 10_000  # in all folds together. Further documents are predicted, but not trained on
_FOLD_COUNT = 5
_MIN_GROUP_COUNT = 4 * _FOLD_COUNT  # groups of near-duplicates that cross-validation needs
_SVM_TOLERANCE = 0.1
_LEARNING_CURVE_FRACTIONS = (0.125, 0.25, 0.5)  # of the training documents. The last point uses all of them
_MAX_BASELINE_DOCUMENTS = 50_000  # that the bag-of-words baseline is trained on

type FeatureFunction = Callable[[np.ndarray], sparse.csr_matrix]  # row indices -> (row_count, feature_count)


@dataclass
class LabeledPredictions:
    """A classifier's probabilities for some documents, with their reference labels.

    Args:
        documents: The documents.
        references: The reference labels of each document.
        class_names: The class of each column of `targets` and `probabilities`.
        targets: Multi-hot reference labels of shape `(document_count, class_count)`.
        probabilities: Predicted probabilities of shape `(document_count, class_count)`.

    Attributes:
        top_class_ids: The most probable class of each document, of shape `(document_count,)`.
        confidences: The probability of that class.
        is_correct: Whether that class is a reference label.
    """

    documents: datasets.Dataset
    references: list[list[str]]
    class_names: list[str]
    targets: np.ndarray
    probabilities: np.ndarray

    def __post_init__(self) -> None:
        self.top_class_ids = self.probabilities.argmax(1)
        self.confidences = self.probabilities.max(1)
        self.is_correct = self.targets[np.arange(len(self.top_class_ids)), self.top_class_ids]

    def get_label_pairs(self) -> list[tuple[str, str]]:
        """Pair one reference label of each document with its most probable class.

        Returns:
            `(reference, predicted)` pairs. Of several references, the predicted one is used, or else the first.
        """
        pairs = []
        for references, class_id in zip(self.references, self.top_class_ids, strict=True):
            predicted = self.class_names[class_id]
            pairs.append((predicted if predicted in references else references[0], predicted))
        return pairs


@dataclass
class BaselineResult:
    """The score of a baseline on the documents that the model was scored on.

    Args:
        micro_f1: The baseline's score.
        difference: The model's score minus the baseline's, from `compute_paired_difference`.
        train_size: How many of the model's training documents the baseline was trained on, if any.
    """

    micro_f1: float
    difference: Mapping[str, float]
    train_size: int | None = None


@dataclass
class SplitResult:
    """The results of the model and the baselines on one held-out split.

    Args:
        predictions: The model's predictions for the documents that do not overlap its training data.
        metrics: The model's metrics, including the per-class ones.
        majority_class: The most frequent class.
        majority_baseline: The result of always predicting `majority_class`.
        bag_of_words_baseline: The result of TF-IDF with a linear SVM, or `None` with too few documents.
        max_group_size: The size of the largest group of documents that share texts or images.
    """

    predictions: LabeledPredictions
    metrics: Mapping[str, Any]
    majority_class: str
    majority_baseline: BaselineResult
    bag_of_words_baseline: BaselineResult | None
    max_group_size: int


@dataclass
class CrossValidationResult:
    """The results of cross-validating a linear SVM on all labelled documents.

    Args:
        predictions: The out-of-fold predictions.
        learning_curve: Micro-F1 by number of training documents, in increasing order.
        learning_curve_gain: The paired difference over the last two doublings of the training documents.
        difference_from_majority: The paired difference from always predicting the most frequent class.
        uses_surrogate: Whether the SVM uses a bag of words in place of the model's own features.
        lacks_text_encoder: Whether the model is linear and has no pretrained text encoder.
    """

    predictions: LabeledPredictions
    learning_curve: dict[int, float]
    learning_curve_gain: Mapping[str, float]
    difference_from_majority: Mapping[str, float]
    uses_surrogate: bool
    lacks_text_encoder: bool


@dataclass
class CrossValidator:
    """Grouped k-fold cross-validation of a linear SVM, which predicts each document without training on it.

    Args:
        compute_features: Maps row indices to their feature matrix.
        config: The SVM's settings.
        targets: Multi-hot labels of shape `(document_count, class_count)`.
        groups: Group ids of shape `(document_count,)`. The documents of a group are in one fold.
    """

    compute_features: FeatureFunction
    config: LinearDocumentConfig
    targets: np.ndarray
    groups: np.ndarray

    @cached_property
    def sample_rows(self) -> np.ndarray:
        """The rows that the folds are trained on, ordered by shuffled group. At most `MAX_FOLD_DOCUMENTS`."""
        return self._shuffled_group_ids.argsort(kind="stable")[:MAX_FOLD_DOCUMENTS]

    def predict_out_of_fold(self) -> np.ndarray:
        """Predict every document with the SVM that was trained on the other folds.

        Returns:
            Probabilities of shape `(document_count, class_count)`.
        """
        hyperplanes = self._fit_folds(train_fraction=1)
        margins = np.zeros(self.targets.shape, np.float32)
        margins[self.sample_rows] = self._compute_margins(hyperplanes, self.sample_rows, self._sample_problem.matrix)
        remaining_rows = np.setdiff1d(np.arange(len(margins)), self.sample_rows)
        if len(remaining_rows):
            for rows in _split_into_batches(remaining_rows):
                margins[rows] = self._compute_margins(hyperplanes, rows, self.compute_features(rows))
        return self._calibrate_margins(margins, sample_margins=margins[self.sample_rows])

    def predict_sample(self, train_fraction: float) -> np.ndarray:
        """Predict `sample_rows` out of fold with less training data, for one point of a learning curve.

        Args:
            train_fraction: The fraction of the other folds to train on.

        Returns:
            Probabilities of shape `(len(sample_rows), class_count)`.
        """
        hyperplanes = self._fit_folds(train_fraction)
        margins = self._compute_margins(hyperplanes, self.sample_rows, self._sample_problem.matrix)
        return self._calibrate_margins(margins, sample_margins=margins)

    def predict_holdout(self, train_rows: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        """Train a single SVM on some rows, and apply it to others.

        Args:
            train_rows: Indices of the rows to train on.
            test_rows: Indices of the rows to predict.

        Returns:
            SVM margins of shape `(len(test_rows), class_count)`.
        """
        hyperplane = fit_svm(self._build_problem(train_rows), self.config, _SVM_TOLERANCE)
        batches = _split_into_batches(test_rows)
        return np.concatenate([self.compute_features(rows) @ hyperplane.weights + hyperplane.bias for rows in batches])

    def count_matches(self, scores: np.ndarray, rows: np.ndarray, threshold: float = 0.5) -> np.ndarray:
        """Compare the classes that scores select with the targets.

        Args:
            scores: Probabilities or margins of shape `(len(rows), class_count)`. The top class is always selected.
            rows: The row index of each row of `scores`.
            threshold: With `config.multi_label`, every class that scores above this is selected too.

        Returns:
            The per-document counts of `count_label_matches`.
        """
        is_predicted = np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
        if self.config.multi_label:
            is_predicted |= scores > threshold
        return count_label_matches(_decode_multi_hot(is_predicted), _decode_multi_hot(self.targets[rows]))

    @cached_property
    def _shuffled_group_ids(self) -> np.ndarray:
        """Each document's group, renumbered in a fixed random order. Its remainder by `_FOLD_COUNT` is the fold."""
        group_ids, group_indices = np.unique(self.groups, return_inverse=True)
        return np.random.default_rng(0).permutation(len(group_ids))[group_indices]

    @cached_property
    def _sample_problem(self) -> SvmProblem:
        return self._build_problem(self.sample_rows)

    def _build_problem(self, rows: np.ndarray) -> SvmProblem:
        matrices = [self.compute_features(batch) for batch in _split_into_batches(rows)]
        return SvmProblem(sparse.vstack(matrices, "csr"), self.targets[rows])

    def _get_fold_ids(self, rows: np.ndarray) -> np.ndarray:
        return self._shuffled_group_ids[rows] % _FOLD_COUNT

    def _fit_folds(self, train_fraction: float) -> list[Hyperplane]:
        """Return one SVM per fold, trained on `train_fraction` of the other folds."""
        fold_ids = self._get_fold_ids(self.sample_rows)
        matrix, targets = self._sample_problem
        hyperplanes = []
        for fold in range(_FOLD_COUNT):
            other_rows = np.flatnonzero(fold_ids != fold)
            train_rows = other_rows[: max(1, round(train_fraction * len(other_rows)))]
            problem = SvmProblem(matrix[train_rows], targets[train_rows])
            hyperplanes.append(fit_svm(problem, self.config, _SVM_TOLERANCE))
        return hyperplanes

    def _compute_margins(
        self, hyperplanes: list[Hyperplane], rows: np.ndarray, matrix: sparse.csr_matrix
    ) -> np.ndarray:
        """Return margins of shape `(len(rows), class_count)`, each from the hyperplane of the row's fold."""
        margins = np.zeros((len(rows), self.targets.shape[1]), np.float32)
        fold_ids = self._get_fold_ids(rows)
        for fold, hyperplane in enumerate(hyperplanes):
            is_in_fold = fold_ids == fold
            margins[is_in_fold] = matrix[is_in_fold] @ hyperplane.weights + hyperplane.bias
        return margins

    def _calibrate_margins(self, margins: np.ndarray, sample_margins: np.ndarray) -> np.ndarray:
        """Return `margins` as probabilities, with a shift and scale fitted to the margins of `sample_rows`."""
        shift, scale = fit_calibration(
            torch.from_numpy(sample_margins).double(),
            torch.from_numpy(self._sample_problem.targets).double(),
            bool(self.config.multi_label),
        )
        return compute_probabilities(torch.from_numpy(scale * margins + shift), self.config).float().numpy()


class ErrorAnalyzer:
    """Fits baselines and cross-validates on all labelled documents of a dataset.

    Args:
        all_documents: Every split of the dataset, concatenated and encoded for the model.
        split_sizes: The number of documents in each split, in the order of concatenation.

    Attributes:
        targets: Multi-hot labels of shape `(document_count, class_count)`.
    """

    def __init__(self, all_documents: DocumentSplit, split_sizes: Mapping[str, int]) -> None:
        self._all_documents = all_documents
        self._rows_by_split: dict[str, np.ndarray] = {}
        start = 0
        for name, size in split_sizes.items():
            self._rows_by_split[name] = np.arange(start, start + size)
            start += size
        self._references = get_column_values(all_documents.dataset, "label")
        self._class_names: list[str] = sorted(set().union(*self._references))
        self._groups = all_documents.signatures.groups
        self.targets = _encode_multi_hot(self._references, self._class_names)

    def analyze_split(self, name: str, split: DocumentSplit, metrics: Mapping[str, Any]) -> SplitResult:
        """Compare the model with the baselines on the documents of a split that it was not trained on.

        Args:
            name: A key of `split_sizes`.
            split: That split, encoded on its own.
            metrics: The model's metrics on it.

        Returns:
            The model's predictions and the baselines' results.
        """
        config = split.model.config
        rows = split.get_unseen_rows()
        documents = split.dataset.select(rows)
        references = get_column_values(documents, "label")
        class_names = [config.id2label[class_id] for class_id in range(config.num_labels)]
        logits = split.model.compute_logits(split.encoded_data, torch.from_numpy(rows))
        probabilities = compute_probabilities(logits, config).numpy()
        predicted_labels = [get_predicted_labels(prediction) for prediction in decode_labels(logits, config)]
        model_counts = count_label_matches(predicted_labels, references)
        groups = split.signatures.connected_groups[rows]

        def compare_with_model(counts: np.ndarray, train_size: int | None = None) -> BaselineResult:
            difference = compute_paired_difference(counts, model_counts, groups)
            return BaselineResult(float(compute_micro_f1(counts)), difference, train_size)

        test_rows = self._rows_by_split[name][rows]
        train_rows = self._rows_by_split.get("train") if name != "train" else None
        class_counts = self.targets[test_rows if train_rows is None else train_rows].sum(0)
        majority_class = self._class_names[class_counts.argmax()]
        majority_counts = count_label_matches([[majority_class]] * len(rows), references)
        bag_of_words_result = self._evaluate_bag_of_words(train_rows, test_rows)
        return SplitResult(
            LabeledPredictions(
                documents, references, class_names, _encode_multi_hot(references, class_names), probabilities
            ),
            metrics,
            majority_class,
            majority_baseline=compare_with_model(majority_counts),
            bag_of_words_baseline=compare_with_model(*bag_of_words_result) if bag_of_words_result else None,
            max_group_size=int(np.bincount(groups).max()),
        )

    def run_cross_validation(self) -> CrossValidationResult | None:
        """Compute out-of-fold predictions and a learning curve from all documents.

        Returns:
            The results, or `None` if there are too few groups or classes to make folds.
        """
        if not self._has_enough_groups() or len(self._class_names) < 2:
            return None
        validator = self.create_cross_validator()
        probabilities = validator.predict_out_of_fold()
        sample_rows = validator.sample_rows
        counts_by_fraction = {
            fraction: validator.count_matches(validator.predict_sample(fraction), sample_rows)
            for fraction in _LEARNING_CURVE_FRACTIONS
        }
        counts_by_fraction[1] = validator.count_matches(probabilities[sample_rows], sample_rows)
        train_size = len(sample_rows) * (_FOLD_COUNT - 1) / _FOLD_COUNT
        learning_curve = {
            round(fraction * train_size): float(compute_micro_f1(counts))
            for fraction, counts in counts_by_fraction.items()
        }

        class_frequencies = np.broadcast_to(self.targets.mean(0), (len(sample_rows), len(self._class_names)))
        majority_counts = validator.count_matches(class_frequencies, sample_rows, threshold=1)
        groups = self._groups[sample_rows]
        dataset, model = self._all_documents.dataset, self._all_documents.model
        return CrossValidationResult(
            LabeledPredictions(dataset, self._references, self._class_names, self.targets, probabilities),
            learning_curve,
            learning_curve_gain=compute_paired_difference(counts_by_fraction[0.25], counts_by_fraction[1], groups),
            difference_from_majority=compute_paired_difference(majority_counts, counts_by_fraction[1], groups),
            uses_surrogate=not _has_linear_features(model),
            lacks_text_encoder=isinstance(model, LinearDocumentModel) and not model.config.passage_encoder,
        )

    def create_cross_validator(self) -> CrossValidator:
        """Set up cross-validation with the model's own features, if it is linear.

        Retraining any other model would take too long, so a bag of words is its surrogate.

        Returns:
            A cross-validator over all documents.
        """
        model, corpus = self._all_documents.model, self._all_documents.encoded_data
        if not _has_linear_features(model):
            return self._bag_of_words_validator
        return self._create_validator(
            lambda rows: model.build_feature_matrix(corpus, torch.from_numpy(rows)),
            svm_c=model.config.svm_c,
            balance=model.config.balance,
        )

    @cached_property
    def _bag_of_words_validator(self) -> CrossValidator:
        all_rows = np.arange(len(self._references))
        return self._create_validator(_fit_tfidf(self._all_documents.encoded_data, all_rows))

    def _create_validator(self, compute_features: FeatureFunction, **svm_settings: Any) -> CrossValidator:
        multi_label = any(len(labels) > 1 for labels in self._references)
        config = LinearDocumentConfig(multi_label=multi_label, **svm_settings)
        return CrossValidator(compute_features, config, self.targets, self._groups)

    def _has_enough_groups(self) -> bool:
        return len(set(self._groups)) >= _MIN_GROUP_COUNT

    def _evaluate_bag_of_words(
        self, train_rows: np.ndarray | None, test_rows: np.ndarray
    ) -> tuple[np.ndarray, int | None] | None:
        """Return the baseline's label match counts on `test_rows`, and the number of `train_rows` that it used.

        Without `train_rows` the baseline is cross-validated. The result is `None` if there are too few groups for that.
        """
        if train_rows is not None:
            train_rows = np.random.default_rng(0).permutation(train_rows)[:_MAX_BASELINE_DOCUMENTS]
            validator = self._create_validator(_fit_tfidf(self._all_documents.encoded_data, train_rows))
            margins = validator.predict_holdout(train_rows, test_rows)
            return validator.count_matches(margins, test_rows, threshold=0), len(train_rows)
        if not self._has_enough_groups():
            return None
        probabilities = self._bag_of_words_validator.predict_out_of_fold()[test_rows]
        return self._bag_of_words_validator.count_matches(probabilities, test_rows), None


def _has_linear_features(model: DocumentModel) -> bool:
    return isinstance(model, LinearDocumentModel) and bool(model.config.features)


def _fit_tfidf(corpus: Corpus, train_rows: np.ndarray) -> FeatureFunction:
    """Return TF-IDF features of title and text, even if the model reads neither, fitted on `train_rows`."""

    def extract_terms(rows: np.ndarray) -> TermBatch:
        texts = (f"{document['title']}\n{document['text']}" for document in corpus.get_documents(rows.tolist()))
        return TermBatch.from_documents([hash_words(split_document_words(text)) for text in texts])

    vocabulary = TermVocabulary(1)
    vocabulary.fit(map(extract_terms, _split_into_batches(train_rows)), LinearDocumentConfig().max_vocabulary)
    return lambda rows: to_scipy(vocabulary(extract_terms(rows), binary=False))


def _split_into_batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(DOCUMENT_BATCH_SIZE, len(rows), DOCUMENT_BATCH_SIZE))


def _encode_multi_hot(labels: list[list[str]], class_names: list[str]) -> np.ndarray:
    """Return a mask of shape `(document_count, class_count)`. Labels outside `class_names` are ignored."""
    multi_hot = np.zeros((len(labels), len(class_names)), bool)
    class_ids = {name: class_id for class_id, name in enumerate(class_names)}
    for row, document_labels in enumerate(labels):
        multi_hot[row, [class_ids[label] for label in document_labels if label in class_ids]] = True
    return multi_hot


def _decode_multi_hot(multi_hot: np.ndarray) -> list[list[str]]:
    """Return the class ids of each row, as strings."""
    return [list(map(str, np.flatnonzero(row))) for row in multi_hot]
