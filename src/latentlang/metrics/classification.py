"""Classification metrics with confidence intervals, a paired test of two systems, and the detection of label issues."""

import inspect
from collections.abc import Sequence
from itertools import chain
from typing import Any, ClassVar, TypedDict, override

import datasets
import evaluate
import numpy as np
from datasets import List, Value
from scipy.special import ndtri
from sklearn.metrics import precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from .intervals import Z_95, compute_effective_sample_size, compute_wilson_interval

# Thresholds of `find_label_issues`, relative to the mean probability that a label gets on its own documents.
DEFAULT_CONFIDENCE_RATIO = 0.5
STRICT_CONFIDENCE_RATIO = 0.2
_MIN_LEARNED_RECALL = 0.1
_RESAMPLE_COUNT = 4000
_TEST_POWER = 0.8
_MIN_SIGNIFICANT_GROUP_COUNT = 8  # about so many groups must favor one system, even if all others are tied


class OfflineMetric(evaluate.Metric):
    """A metric that needs neither the Hub nor a cache file.

    Args:
        **kwargs: The keywords of `evaluate.Metric`.

    Attributes:
        input_features: The `datasets` features of `predictions` and `references`.
    """

    input_features: ClassVar[dict[str, Any]]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"keep_in_memory": True} | kwargs)

    @override
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(inspect.getdoc(self), citation="", features=datasets.Features(self.input_features))


class Accuracy(OfflineMetric):
    """Accuracy with its 95% Wilson interval. With the keyword `groups`, the interval accounts for clustering."""

    input_features: ClassVar[dict[str, Any]] = {"predictions": Value("int64"), "references": Value("int64")}

    @override
    def _compute(
        self, predictions: list[int], references: list[int], groups: list[str] | None = None
    ) -> dict[str, float]:
        is_correct = np.equal(list(predictions), list(references))
        accuracy = float(is_correct.mean())
        low, high = compute_wilson_interval(accuracy, compute_effective_sample_size(is_correct, groups))
        return {"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high}


class CalibrationError(OfflineMetric):
    """The expected calibration error of the probabilities of the positive class, over ten bins of equal width."""

    input_features: ClassVar[dict[str, Any]] = {"predictions": Value("float64"), "references": Value("int64")}

    @override
    def _compute(self, predictions: list[float], references: list[int]) -> dict[str, float]:
        probabilities = np.array(list(predictions))
        bin_indices = np.minimum(probabilities * 10, 9).astype(int)
        bin_errors = np.bincount(bin_indices, probabilities - list(references))
        return {"calibration_error": float(abs(bin_errors).sum() / len(probabilities))}


class MicroF1(OfflineMetric):
    """F1 over (document, label) pairs, with its 95% interval. With the keyword `groups`, it accounts for clustering."""

    input_features: ClassVar[dict[str, Any]] = {
        "predictions": List(Value("string")),
        "references": List(Value("string")),
    }

    @override
    def _compute(
        self, predictions: list[list[str]], references: list[list[str]], groups: np.ndarray | None = None
    ) -> dict[str, float]:
        counts = count_label_matches(predictions, references)
        low, high = _compute_f1_interval(counts, np.arange(len(counts)) if groups is None else groups)
        return {"micro_f1": float(compute_micro_f1(counts)), "micro_f1_low": low, "micro_f1_high": high}


class ClassScores(TypedDict):
    """The metrics of one class. The keys appear in the results of `evaluate`.

    Attributes:
        precision: 0 if the class is never predicted.
        recall: 0 if no document has the class.
        f1: Their harmonic mean.
        count: The number of documents that have the class.
    """

    precision: float
    recall: float
    f1: float
    count: int


def compute_class_scores(
    predictions: Sequence[Sequence[str]], references: Sequence[Sequence[str]]
) -> dict[str, ClassScores]:
    """Compute precision, recall and F1 for each class.

    Args:
        predictions: The predicted labels of each document.
        references: The true labels of each document.

    Returns:
        The scores of each class that is predicted or true, in sorted order.
    """
    labels = sorted(set(chain(*predictions, *references)))
    if not labels:
        return {}
    # scikit-learn would read a single column as a binary target, so an unused class is appended.
    binarize = MultiLabelBinarizer(classes=[*labels, object()], sparse_output=True).fit_transform
    scores = precision_recall_fscore_support(
        binarize(references), binarize(predictions), labels=range(len(labels)), average=None, zero_division=0
    )
    return {
        label: ClassScores(precision=float(precision), recall=float(recall), f1=float(f1), count=int(count))
        for label, precision, recall, f1, count in zip(labels, *scores, strict=True)
    }


def count_label_matches(predictions: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Compute each document's contribution to the numerator and the denominator of micro-F1.

    Args:
        predictions: The predicted labels of each of N documents.
        references: The true labels of each.

    Returns:
        Twice the number of correct labels, and the number of predicted plus true labels, of shape (N, 2).
    """
    label_sets = zip(map(set, predictions), map(set, references), strict=True)
    counts = [(2 * len(predicted & expected), len(predicted) + len(expected)) for predicted, expected in label_sets]
    return np.array(counts, float)


def compute_micro_f1(counts: np.ndarray) -> Any:
    """Compute micro-F1 from counts. Without any label it is 0, as in scikit-learn.

    Args:
        counts: Results of `count_label_matches`, of shape (..., N, 2).

    Returns:
        The scores, of shape (...).
    """
    return counts[..., 0].sum(-1) / counts[..., 1].sum(-1).clip(1)


def sum_by_group(counts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Sum counts within groups of near-duplicates, which are independent where their documents are not.

    Args:
        counts: The result of `count_label_matches`, of shape (N, 2).
        groups: The group of each document, of shape (N,).

    Returns:
        The sums, of shape (group_count, 2).
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    return np.stack([np.bincount(group_indices, column) for column in counts.T], 1)


def _compute_f1_interval(counts: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Return the Wilson interval at the sample size whose binomial variance equals the variance between groups."""
    numerators, denominators = sum_by_group(counts, groups).T
    if not denominators.any():
        return 0.0, 1.0
    score = float(compute_micro_f1(counts))
    variance = np.square(numerators - score * denominators).sum() / denominators.sum() ** 2
    if variance > 1e-12:
        sample_size = min(len(counts), score * (1 - score) / variance)
    else:  # Kish's effective sample size, which assumes that a group's documents are perfectly correlated
        sample_size = denominators.sum() ** 2 / np.square(denominators).sum()
    return compute_wilson_interval(score, float(sample_size))


def _compute_f1_difference(totals: np.ndarray) -> np.ndarray:
    first_numerator, first_denominator, second_numerator, second_denominator = totals.T
    return second_numerator / second_denominator - first_numerator / first_denominator


def compute_paired_difference(
    first: np.ndarray, second: np.ndarray, groups: np.ndarray | None = None
) -> dict[str, float]:
    """Compare the micro-F1 of two systems on the same documents.

    Args:
        first: The first system's result of `count_label_matches`, of shape (N, 2).
        second: The second system's, of shape (N, 2).
        groups: The group of each document, of shape (N,). Groups are resampled as units.

    Returns:
        `difference` (second minus first), its 95% bootstrap interval `low` and `high`, the two-sided `p_value` of a
        permutation test, and `detectable`, the difference that this test detects with a power of 80%.
    """
    if groups is not None:
        first, second = sum_by_group(first, groups), sum_by_group(second, groups)
    group_count = len(first)
    # Groups with equal counts are interchangeable, so only the few distinct rows are resampled.
    distinct_rows, frequencies = np.unique(np.hstack([first, second]), axis=0, return_counts=True)
    difference = float(_compute_f1_difference(frequencies @ distinct_rows))
    rng = np.random.default_rng(0)

    bootstrap_frequencies = rng.multinomial(group_count, frequencies / group_count, _RESAMPLE_COUNT)
    bootstrap_differences = _compute_f1_difference(bootstrap_frequencies @ distinct_rows)
    low, high = np.percentile(bootstrap_differences, [2.5, 97.5]).tolist()

    swap_counts = rng.binomial(frequencies, 0.5, (_RESAMPLE_COUNT, len(frequencies)))
    swapped_rows = np.roll(distinct_rows, 2, 1)
    null_differences = _compute_f1_difference((frequencies - swap_counts) @ distinct_rows + swap_counts @ swapped_rows)
    extreme_count = (abs(null_differences) >= abs(difference) - 1e-12).sum()

    detectable = float((Z_95 + ndtri(_TEST_POWER)) * null_differences.std())
    return {
        "difference": difference,
        "low": low,
        "high": high,
        "p_value": float((1 + extreme_count) / (1 + _RESAMPLE_COUNT)),
        "detectable": min(1.0, max(detectable, _MIN_SIGNIFICANT_GROUP_COUNT / group_count)),
    }


def find_low_recall_classes(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Find the classes whose recall is below 10%.

    Args:
        probabilities: Out-of-fold probabilities, of shape (N, num_labels).
        targets: Boolean indicators of the given labels, of shape (N, num_labels).

    Returns:
        A boolean mask, of shape (num_labels,).
    """
    is_predicted = (probabilities == probabilities.max(1, keepdims=True)) | (probabilities > 0.5)
    return np.asarray((is_predicted & targets).sum(0) < _MIN_LEARNED_RECALL * targets.sum(0))


def find_label_issues(
    probabilities: np.ndarray, targets: np.ndarray, confidence_ratio: float = DEFAULT_CONFIDENCE_RATIO
) -> np.ndarray:
    """Find probably mislabeled documents by their self-confidence (Northcutt et al. 2021).

    A document is flagged if another label is more probable, and its own label's probability is low for that class. So a
    class is not flagged merely for being difficult. Documents of an unlearned class are never flagged.

    Args:
        probabilities: Out-of-fold probabilities, of shape (N, num_labels).
        targets: Boolean indicators of the given labels, of shape (N, num_labels).
        confidence_ratio: The maximum ratio of a flagged label's probability to the mean over that class's documents.

    Returns:
        The row indices, in ascending order of self-confidence.
    """
    label_probabilities = probabilities * targets
    class_means = label_probabilities.sum(0) / targets.sum(0).clip(1)
    self_confidence = label_probabilities.max(1)
    is_low_for_class = (label_probabilities <= confidence_ratio * class_means).all(1)
    has_likelier_label = self_confidence < probabilities.max(1)
    has_unlearned_class = (targets & find_low_recall_classes(probabilities, targets)).any(1)
    rows = np.flatnonzero(is_low_for_class & has_likelier_label & ~has_unlearned_class)
    return rows[self_confidence[rows].argsort(kind="stable")]
