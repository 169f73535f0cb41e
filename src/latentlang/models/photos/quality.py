"""Calibration and cross-validated metrics from held-out predictions, and the note that reports them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

MIN_LABELS_PER_CLASS = 2  # a class's only label cannot be predicted from the others
MIN_MEASURABLE_SHARE = 0.8  # of the classes. The accuracy of a few says little about the rest
MIN_BINARY_LABELS = 8
MAX_REPORTED_CONFUSIONS, MAX_REPORTED_NAMES = 3, 5
UNCERTAINTY_SCALE = 2.0  # sharpens the logits, whose temperature is fitted to labels that are mostly hard
MIN_UNCERTAINTY_Z_SCORE = 1.5  # a smaller difference between the labels and the other images may be sampling noise


def estimate_logit_scale(
    held_out_logits: torch.Tensor, targets: torch.Tensor, prior_median: float, prior_log_std: float
) -> torch.Tensor:
    """Estimate the inverse temperature that calibrates held-out predictions, under a log-normal prior.

    Args:
        held_out_logits: Shape (N, C). N may be 0.
        targets: Class indices of shape (N,).
        prior_median: The median of the prior.
        prior_log_std: The standard deviation of its logarithm.

    Returns:
        The geometric mean of the posterior, as a scalar.
    """
    log_factors = torch.linspace(-2.5, 1.5, 33, device=held_out_logits.device)
    scales = prior_median * log_factors.exp()
    losses = torch.stack([F.cross_entropy(scale * held_out_logits, targets, reduction="sum") for scale in scales])
    posterior = (-losses - (log_factors / prior_log_std).square() / 2).softmax(0)
    return prior_median * (posterior @ log_factors).exp()


def estimate_error_ratio(held_out_logits: torch.Tensor, unlabeled_logits: torch.Tensor) -> float:
    """Estimate the error rate on the unlabeled images, as a fraction of the cross-validated one.

    Suggested images and corrections are harder than a random sample. This is the ratio estimator, with the model's
    predicted error rate as the auxiliary variable.

    Args:
        held_out_logits: The labels' held-out predictions, of shape (N, C).
        unlabeled_logits: Shape (M, C).

    Returns:
        A ratio in (0, 1], which is 1 unless the model is significantly less certain of the labels.
    """
    if len(held_out_logits) < MIN_BINARY_LABELS or not len(unlabeled_logits):
        return 1.0
    label_uncertainties = 1 - (UNCERTAINTY_SCALE * held_out_logits).softmax(1).amax(1)
    standard_error = label_uncertainties.std() / len(label_uncertainties) ** 0.5
    label_uncertainty = float(label_uncertainties.mean() - MIN_UNCERTAINTY_Z_SCORE * standard_error)
    unlabeled_uncertainty = float(1 - (UNCERTAINTY_SCALE * unlabeled_logits).softmax(1).amax(1).mean())
    return unlabeled_uncertainty / label_uncertainty if label_uncertainty > unlabeled_uncertainty else 1.0


def compute_confusion_matrix(targets: torch.Tensor, predictions: torch.Tensor, class_count: int) -> torch.Tensor:
    """Count the pairs of a true and a predicted class.

    Args:
        targets: Class indices of shape (N,).
        predictions: Class indices of shape (N,).
        class_count: The number of classes, C.

    Returns:
        Integer counts of shape (C, C), on the CPU, with a row for each true class.
    """
    counts = torch.bincount((targets * class_count + predictions).cpu(), minlength=class_count**2)
    return counts.view(class_count, class_count)


def report_binary_quality(
    targets: torch.Tensor, held_out_logits: torch.Tensor, error_ratio: float = 1.0
) -> dict[str, Any]:
    """Report the cross-validated metrics of a binary concept.

    Args:
        targets: 1 or 0, of shape (N,).
        held_out_logits: Shape (N,).
        error_ratio: The result of `estimate_error_ratio`.

    Returns:
        The `expected_*` result keys and a `note`, or an empty dict if either class has too few labels.
    """
    positive_count = int(targets.sum())
    if len(targets) < MIN_BINARY_LABELS or min(positive_count, len(targets) - positive_count) < MIN_LABELS_PER_CLASS:
        return {}
    confusion = compute_confusion_matrix(targets.long(), (held_out_logits > 0).long(), class_count=2)
    return _report_metrics(confusion, averaged_classes=torch.tensor([False, True]), error_ratio=error_ratio)


def report_class_quality(
    targets: torch.Tensor, held_out_logits: torch.Tensor, names: Sequence[str], error_ratio: float = 1.0
) -> dict[str, Any]:
    """Report the cross-validated metrics of a multiclass concept, with macro-averaged precision and recall.

    Args:
        targets: Class indices of shape (N,).
        held_out_logits: Shape (N, C).
        names: The C class names.
        error_ratio: The result of `estimate_error_ratio`.

    Returns:
        A `note` and, if enough classes have two labels, the `expected_*` result keys.
    """
    is_measurable = torch.bincount(targets.cpu(), minlength=len(names)) >= MIN_LABELS_PER_CLASS
    measurable_count = int(is_measurable.sum())
    unmeasurable_names = _format_names([names[index] for index in (~is_measurable).nonzero()[:, 0].tolist()])
    if measurable_count < max(2, MIN_MEASURABLE_SHARE * len(names)):
        return {"note": f"Cross-validation needs two or more distinct examples of {unmeasurable_names}"}
    confusion = compute_confusion_matrix(targets, held_out_logits.argmax(1), len(names)) * is_measurable[:, None]
    report = _report_metrics(confusion, averaged_classes=is_measurable, error_ratio=error_ratio)
    if measurable_count < len(names):
        report["note"] += f". There are too few labels to score {unmeasurable_names}"
    errors = confusion.fill_diagonal_(0).flatten()
    most_frequent_errors = errors.argsort(descending=True, stable=True)[:MAX_REPORTED_CONFUSIONS]
    pairs = (divmod(index, len(names)) for index in most_frequent_errors.tolist() if errors[index])
    confusions = [
        f"{names[true]!r} as {names[predicted]!r} ({confusion[true, predicted]:d})" for true, predicted in pairs
    ]
    if confusions:
        report["note"] += f". Labels most often misclassified: {', '.join(confusions)}"
    return report


def _format_names(names: list[str]) -> str:
    listed_names = ", ".join(map(repr, names[:MAX_REPORTED_NAMES]))
    remaining_count = len(names) - MAX_REPORTED_NAMES
    return f"{listed_names} and {remaining_count} more" if remaining_count > 0 else listed_names


def _report_metrics(confusion: torch.Tensor, averaged_classes: torch.Tensor, error_ratio: float) -> dict[str, Any]:
    confusion = confusion.double()
    correct, label_count = confusion.diagonal(), confusion.sum()
    accuracy = float(correct.sum() / label_count)
    precision = float((correct / confusion.sum(0).clamp(min=1))[averaged_classes].mean())
    recall = float((correct / confusion.sum(1).clamp(min=1))[averaged_classes].mean())
    note = (
        f"Cross-validated on {int(label_count):,} labels: "
        f"accuracy {accuracy:.0%}, precision {precision:.0%}, recall {recall:.0%}"
    )
    majority_accuracy = float(confusion.sum(1).max() / label_count)
    standard_error = (majority_accuracy * (1 - majority_accuracy) / float(label_count)) ** 0.5
    if accuracy < min(1, majority_accuracy + standard_error):
        note += f". That is no better than predicting the majority class, which scores {majority_accuracy:.0%}"
    expected_accuracy = 1 - error_ratio * (1 - accuracy)
    if round(expected_accuracy, 2) != round(accuracy, 2):
        note += f". The labels are harder than the other images, on which the accuracy is about {expected_accuracy:.0%}"
    return {
        "expected_accuracy": expected_accuracy,
        "expected_precision": precision,
        "expected_recall": recall,
        "note": note,
    }
