"""The HTML report of `latentlang evaluate --html`: a document model's scores, its errors and how to improve it."""

import logging
from collections import Counter
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np

from latentlang.data.columns import concatenate_datasets
from latentlang.metrics.classification import STRICT_CONFIDENCE_RATIO, find_label_issues, find_low_recall_classes
from latentlang.metrics.comparison import ComparisonOutcome, classify_difference
from latentlang.reports.html_report import (
    ReportCell,
    ReportSection,
    create_document_cells,
    format_percent,
    render_report,
)
from latentlang.utils.manifest import FileKind, write_output_file

from .document_task import DocumentTask
from .error_analysis import BaselineResult, CrossValidationResult, ErrorAnalyzer, LabeledPredictions, SplitResult

logger = logging.getLogger(__name__)

MAX_LISTED_LABEL_ISSUES = 50
_MAX_LISTED_ERRORS = 20
_MAX_LISTED_MERGES = 5
_MAX_LISTED_CLASS_NAMES = 8
_MAX_CONFUSION_MATRIX_CLASSES = 15
_CONFIDENCE_THRESHOLDS = (0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_DOMINANT_GROUP_FRACTION = 0.25  # of a split's scored documents
_NEGLIGIBLE_DIFFERENCE = 0.03  # in micro-F1
_MIN_DOUBLING_GAIN = 0.005  # in micro-F1, below which the learning curve has plateaued
_MIN_MERGE_CONFUSION = 0.3  # confusions between two classes, as a fraction of the smaller class
_MIN_MERGE_GAIN = 0.01  # as a fraction of all documents


class _RelativePerformance(StrEnum):
    """The model's performance relative to a baseline. The values are inserted into sentences."""

    BETTER = "better than"
    WORSE = "worse than"
    NO_BETTER = "no better than"
    INCONCLUSIVE = "inconclusive"


class _Recommendation(NamedTuple):
    expected_gain: float  # in micro-F1. Recommendations are sorted by it
    text: str
    evidence: list[ReportSection]


class _ClassMerge(NamedTuple):
    adjusted_gain: float  # as a fraction of all documents, after discounting the gain of the majority baseline
    classes: tuple[str, str]
    error_count: int


def write_error_report(
    path: Path,
    encoded_splits: Mapping[str, Any],
    metrics: Mapping[str, Mapping[str, Any]],
    all_splits: Mapping[str, datasets.Dataset],
) -> None:
    """Analyze the errors of a document model, write the report as one HTML file, and log its headline.

    Args:
        path: The output file.
        encoded_splits: The `DocumentSplit`s that the model was scored on, by name.
        metrics: The model's metrics on each of `encoded_splits`.
        all_splits: Every split of the dataset. Baselines and cross-validation use all of them.
    """
    first_split = next(iter(encoded_splits.values()))
    dataset = concatenate_datasets(list(all_splits.values()))
    all_documents = DocumentTask().encode_dataset(dataset, first_split.model, first_split.processor)
    analyzer = ErrorAnalyzer(all_documents, {name: len(split) for name, split in all_splits.items()})
    results = {name: analyzer.analyze_split(name, split, metrics[name]) for name, split in encoded_splits.items()}
    cross_validation = analyzer.run_cross_validation()

    headline = format_headline(results, cross_validation)
    summary = " ".join(_format_summary(name, result) for name, result in results.items())
    is_at_baseline = _is_at_majority_baseline(results[_get_largest_split_name(results)], cross_validation)
    sections = _create_recommendation_sections(cross_validation, is_at_baseline)
    for name, result in results.items():
        sections += _create_split_sections(name, result)
    html = render_report("latentlang error report", headline, summary, sections)
    write_output_file(path, html.encode(), FileKind.ERROR_REPORT)
    logger.warning("%s The report is in %s", headline, path)


def format_headline(results: Mapping[str, SplitResult], cross_validation: CrossValidationResult | None) -> str:
    """State how the model compares with the baselines on the split with the most documents.

    Args:
        results: The results of each scored split, by name.
        cross_validation: Results from all documents, which are added if that split is too small to be conclusive.

    Returns:
        One or two sentences.
    """
    split_name = _get_largest_split_name(results)
    result = results[split_name]
    majority_phrase = f"always answering “{result.majority_class}”"
    too_few_phrase = f"There are too few {split_name} documents to tell whether"

    versus_majority = _classify_performance(result.majority_baseline.difference)
    if versus_majority is _RelativePerformance.INCONCLUSIVE:
        headline = f"{too_few_phrase} this model beats {majority_phrase}."
        out_of_fold = _classify_cross_validation(cross_validation)
        if out_of_fold is _RelativePerformance.INCONCLUSIVE:
            return headline
        return f"{headline} In cross-validation on all the documents, it is {out_of_fold} that baseline."
    if versus_majority is not _RelativePerformance.BETTER:
        return f"This model is {versus_majority} {majority_phrase}."

    bag_of_words = result.bag_of_words_baseline
    if not (bag_of_words and bag_of_words.train_size):  # a baseline trained on other documents is not comparable
        return "This model is better than guessing."
    versus_bag_of_words = _classify_performance(bag_of_words.difference)
    if versus_bag_of_words is _RelativePerformance.INCONCLUSIVE:
        return f"This model is better than guessing. {too_few_phrase} it beats a bag of words."
    conjunction = "and" if versus_bag_of_words is _RelativePerformance.BETTER else "but"
    return f"This model is better than guessing, {conjunction} {versus_bag_of_words} a bag of words."


def _get_largest_split_name(results: Mapping[str, SplitResult]) -> str:
    return max(results, key=lambda name: results[name].metrics["samples"])


def _classify_performance(difference: Mapping[str, float]) -> _RelativePerformance:
    """Return the outcome of a paired test. A difference that is neither significant nor large is `NO_BETTER`."""
    outcome = classify_difference(difference)
    if outcome is ComparisonOutcome.BETTER:
        return _RelativePerformance.BETTER
    if outcome is ComparisonOutcome.WORSE:
        return _RelativePerformance.WORSE
    if difference["difference"] < _NEGLIGIBLE_DIFFERENCE:
        return _RelativePerformance.NO_BETTER
    return _RelativePerformance.INCONCLUSIVE


def _classify_cross_validation(cross_validation: CrossValidationResult | None) -> _RelativePerformance:
    """Return the out-of-fold performance of the model's own features relative to the majority baseline."""
    if cross_validation is None or cross_validation.uses_surrogate:
        return _RelativePerformance.INCONCLUSIVE
    return _classify_performance(cross_validation.difference_from_majority)


def _is_at_majority_baseline(result: SplitResult, cross_validation: CrossValidationResult | None) -> bool:
    performance = _classify_performance(result.majority_baseline.difference)
    if performance is _RelativePerformance.INCONCLUSIVE:
        performance = _classify_cross_validation(cross_validation)
    return performance in (_RelativePerformance.NO_BETTER, _RelativePerformance.WORSE)


def _format_summary(split_name: str, result: SplitResult) -> str:
    metrics, majority, bag_of_words = result.metrics, result.majority_baseline, result.bag_of_words_baseline
    summary = (
        f"On {metrics['samples']:,} {split_name} documents it scores {format_percent(metrics['micro_f1'])} "
        f"(95% interval {format_percent(metrics['micro_f1_low'])} to {format_percent(metrics['micro_f1_high'])}). "
        f"Always predicting the most frequent class, “{result.majority_class}”, scores "
        f"{format_percent(majority.micro_f1)}"
    )
    summary += f", and a bag of words {format_percent(bag_of_words.micro_f1)}." if bag_of_words else "."
    difference = majority.difference["difference"]
    if difference > 0 and classify_difference(majority.difference) is not ComparisonOutcome.BETTER:
        summary += f" On so few documents, a difference of {format_percent(difference)} points is not significant."
    if result.max_group_size > max(10, _DOMINANT_GROUP_FRACTION * metrics["samples"]):
        summary += f" {result.max_group_size:,} of them share a text or an image, so that group dominates the score."
    if excluded_count := metrics["trained_on"]:
        summary += (
            f" Another {excluded_count:,} are excluded, as they share a text or an image with its training documents."
        )
    return summary


def _create_recommendation_sections(
    cross_validation: CrossValidationResult | None, is_at_baseline: bool
) -> list[ReportSection]:
    """Return the ranked list of recommendations, followed by the evidence for them."""
    title = "What would help"
    if cross_validation is None:
        return [ReportSection(title, "Too few documents to tell. Label more, and evaluate on them all.")]
    predictions = cross_validation.predictions
    beats_majority = classify_difference(cross_validation.difference_from_majority) is ComparisonOutcome.BETTER
    recommendations = [
        _recommend_more_labels(cross_validation),
        _recommend_class_merge(predictions),
        _recommend_label_review(predictions, is_at_baseline or not beats_majority),
    ]
    if is_at_baseline:
        recommendations.append(_recommend_other_model(cross_validation))

    classifier = "a model like this one"
    if cross_validation.uses_surrogate:
        classifier = "a bag of words, as a surrogate for the model"
    note = (
        f"All {len(predictions.references):,} documents were partitioned into folds, and each fold was predicted by "
        f"{classifier}, trained on the others. The most promising step is first."
    )
    ranking = sorted(recommendations, key=lambda recommendation: -recommendation.expected_gain)
    sections = [ReportSection(title, note, steps=[recommendation.text for recommendation in ranking])]
    for recommendation in recommendations:
        sections += recommendation.evidence
    return sections


def _recommend_more_labels(cross_validation: CrossValidationResult) -> _Recommendation:
    curve, gain = cross_validation.learning_curve, cross_validation.learning_curve_gain
    *_, quarter_size, half_size, full_size = curve
    last_gain = curve[full_size] - curve[half_size]
    measurement = (
        f"Going from {quarter_size:,} to {full_size:,} training documents changed the score by "
        f"{100 * gain['difference']:+.1f} points (95% interval {100 * gain['low']:+.1f} to {100 * gain['high']:+.1f}), "
        f"and the last doubling by {100 * last_gain:+.1f}."
    )
    points = [(float(size), 100 * score) for size, score in curve.items()]
    chart = ReportSection("Learning curve", lines={"micro-F1": points}, x_label="training documents", level=3)
    if gain["low"] > 0 and last_gain >= _MIN_DOUBLING_GAIN:
        text = f"Label more documents. {measurement} The next doubling usually gains a little less."
        return _Recommendation(last_gain, text, [chart])
    if gain["low"] > 0:
        return _Recommendation(0, f"More labels have helped, but the gain is levelling off. {measurement}", [chart])
    return _Recommendation(0, f"Nothing shows that more labels would help. {measurement}", [chart])


def _find_class_merges(predictions: LabeledPredictions) -> list[_ClassMerge]:
    """Return the pairs of classes whose merge would reduce the errors, best first.

    A larger class also improves the majority baseline, so the errors after a merge are scaled by that improvement.
    """
    pairs = predictions.get_label_pairs()
    document_count = len(pairs)
    class_sizes = Counter(reference for reference, _ in pairs)
    confusions = Counter((min(pair), max(pair)) for pair in pairs if pair[0] != pair[1])
    error_count = int((~predictions.is_correct).sum())
    baseline_error_count = document_count - max(class_sizes.values())

    merges = []
    for classes, confusion_count in confusions.items():
        smaller_size, larger_size = sorted(class_sizes[name] for name in classes)
        merged_baseline_error_count = min(baseline_error_count, document_count - smaller_size - larger_size)
        min_confusion_count = max(3, _MIN_MERGE_GAIN * document_count, _MIN_MERGE_CONFUSION * smaller_size)
        if not merged_baseline_error_count or confusion_count < min_confusion_count:
            continue
        scaled_error_count = (error_count - confusion_count) * baseline_error_count / merged_baseline_error_count
        adjusted_gain = (error_count - scaled_error_count) / document_count
        if adjusted_gain >= _MIN_MERGE_GAIN:
            merges.append(_ClassMerge(adjusted_gain, classes, confusion_count))
    return sorted(merges, reverse=True)


def _recommend_class_merge(predictions: LabeledPredictions) -> _Recommendation:
    merges = _find_class_merges(predictions)[:_MAX_LISTED_MERGES]
    if not merges:
        return _Recommendation(0, "There are no two classes that it would help to merge.", [])
    best_merge = merges[0]
    document_count = len(predictions.references)
    text = (
        f"Merge “{best_merge.classes[0]}” and “{best_merge.classes[1]}”, if you do not need to distinguish them. "
        f"Out of fold, over all {document_count:,} documents, {best_merge.error_count:,} of one are predicted as the "
        f"other, so the score would rise by about {format_percent(best_merge.error_count / document_count)} points."
    )
    rows: list[list[ReportCell]] = [
        [", ".join(merge.classes), f"{merge.error_count:,}", format_percent(merge.error_count / document_count)]
        for merge in merges
    ]
    note = f"Counted out of fold, over all {document_count:,} documents."
    table = ReportSection("Classes that it confuses", note, ["Classes", "Errors", "Points if merged"], rows, level=3)
    return _Recommendation(best_merge.adjusted_gain, text, [table])


def _recommend_label_review(predictions: LabeledPredictions, is_at_baseline: bool) -> _Recommendation:
    probabilities, targets = predictions.probabilities, predictions.targets
    document_count = len(predictions.references)
    issue_count = len(find_label_issues(probabilities, targets, STRICT_CONFIDENCE_RATIO))
    listed_rows = find_label_issues(probabilities, targets)[: min(issue_count, MAX_LISTED_LABEL_ISSUES)]
    count_sentence = f"{issue_count:,} of {document_count:,} stand out."

    note = f"Of all {document_count:,} labels, none stands out."
    if issue_count:
        note = f"{count_sentence} The least likely is first"
        if issue_count > len(listed_rows):
            note += f", and these are the first {len(listed_rows)}"
        if is_at_baseline:
            note += ". The model has learned too little to check them, so expect most to be correct."
        else:
            note += ". Stop reading where most prove to be correct."
    note += _format_unlearned_classes(predictions)
    title = "Labels that the model disagrees with" if is_at_baseline else "Labels that are probably wrong"
    reference_probabilities = (probabilities * targets).max(1)
    table = _create_document_table(
        title, note, predictions, listed_rows, "Probability of the label", reference_probabilities
    )

    if is_at_baseline:
        return _Recommendation(0, "A model that has learned so little cannot detect wrong labels.", [table])
    if not issue_count:
        return _Recommendation(0, "No label stands out as wrong.", [table])
    text = (
        f"Check the labels that are probably wrong, from the top of the list below. {count_sentence} They count as "
        f"errors, so correcting them would add up to {format_percent(issue_count / document_count)} points."
    )
    return _Recommendation(issue_count / document_count / 2, text, [table])  # assumes that half are false positives


def _format_unlearned_classes(predictions: LabeledPredictions) -> str:
    class_ids = np.flatnonzero(find_low_recall_classes(predictions.probabilities, predictions.targets))
    if not len(class_ids):
        return ""
    names = ", ".join(f"“{predictions.class_names[class_id]}”" for class_id in class_ids[:_MAX_LISTED_CLASS_NAMES])
    if len(class_ids) > _MAX_LISTED_CLASS_NAMES:
        names += ", and others"
    return f" Labels of a class that the model has not learned cannot be checked: {names}."


def _recommend_other_model(cross_validation: CrossValidationResult) -> _Recommendation:
    if cross_validation.lacks_text_encoder:
        text = "Train the recipe “documents”, whose pretrained encoders need fewer labelled documents."
    else:
        text = "Check that a person could infer each label from the title, text and images that the model reads."
    return _Recommendation(1, text, [])


def _create_split_sections(split_name: str, result: SplitResult) -> list[ReportSection]:
    return [
        ReportSection(f"The {split_name} documents"),
        _create_baseline_table(result),
        _create_class_table(result.metrics),
        _create_confusion_matrix(result.predictions),
        _create_coverage_section(result.predictions),
        _create_error_table(result.predictions),
    ]


def _create_baseline_table(result: SplitResult) -> ReportSection:
    rows = [_create_baseline_row("The most frequent class", result.majority_baseline)]
    note = "The score is micro-F1: with one label for each document, the percentage that are correct."
    if bag_of_words := result.bag_of_words_baseline:
        rows.append(_create_baseline_row("A bag of words", bag_of_words))
        note += " The bag of words is TF-IDF with a linear SVM, "
        if bag_of_words.train_size:
            note += f"from {bag_of_words.train_size:,} training documents."
        else:
            note += "cross-validated on these documents. To train it on the model's data, pass the training data too."
    return ReportSection("Baselines", note, ["Baseline", "Score", "Model minus baseline (95% interval)"], rows, level=3)


def _create_baseline_row(name: str, baseline: BaselineResult) -> list[ReportCell]:
    difference, low, high = (100 * baseline.difference[key] for key in ("difference", "low", "high"))
    return [name, format_percent(baseline.micro_f1), f"{difference:+.1f} ({low:+.1f} to {high:+.1f})"]


def _create_class_table(metrics: Mapping[str, Any]) -> ReportSection:
    rows: list[list[ReportCell]] = []
    for name, scores in metrics["classes"].items():
        percentages = [format_percent(scores[key]) for key in ("precision", "recall", "f1")]
        rows.append([name, *percentages, str(scores["count"])])
    note = (
        "Precision is how often a predicted label is true, and recall how often a true label is predicted. F1 combines "
        f"the two. Its mean over the classes, the macro-F1, is {format_percent(metrics['macro_f1'])}."
    )
    return ReportSection("Each class", note, ["Class", "Precision", "Recall", "F1", "Count"], rows, level=3)


def _create_confusion_matrix(predictions: LabeledPredictions) -> ReportSection:
    pair_counts = Counter(predictions.get_label_pairs())
    error_counts: Counter[str] = Counter()
    for (reference, predicted), count in pair_counts.items():
        for name in (reference, predicted):
            error_counts[name] += 0 if reference == predicted else count  # adding 0 lists a class without errors
    class_names = sorted(name for name, _ in error_counts.most_common(_MAX_CONFUSION_MATRIX_CLASSES))
    note = "A row is a true label, and a column the most probable label."
    if len(class_names) < len(error_counts):
        note += f" These are the {len(class_names)} classes with the most errors."
    rows: list[list[ReportCell]] = []
    for reference in class_names:
        cells = [str(pair_counts[reference, predicted] or "") for predicted in class_names]
        rows.append([reference, *cells])
    return ReportSection("Confusion matrix", note, ["", *class_names], rows, level=3)


def _create_coverage_section(predictions: LabeledPredictions) -> ReportSection:
    rows: list[list[ReportCell]] = []
    points = []
    for threshold in _CONFIDENCE_THRESHOLDS:
        is_covered = predictions.confidences >= threshold
        if not is_covered.any():
            continue
        coverage = is_covered.mean()
        accuracy = predictions.is_correct[is_covered].mean()
        rows.append([str(threshold), str(is_covered.sum()), format_percent(coverage), format_percent(accuracy)])
        points.append((100 * coverage, 100 * accuracy))
    return ReportSection(
        "Accuracy against coverage",
        "With --threshold, predict returns a label only if it has at least this probability.",
        ["Threshold", "Documents", "Kept, %", "Correct, %"],
        rows,
        lines={"accuracy": points},
        x_label="percent of documents kept",
        level=3,
    )


def _create_error_table(predictions: LabeledPredictions) -> ReportSection:
    error_rows = np.flatnonzero(~predictions.is_correct)
    listed_rows = error_rows[np.argsort(-predictions.confidences[error_rows])][:_MAX_LISTED_ERRORS]
    note = f"{len(error_rows):,} in all."
    return _create_document_table(
        "The most confident errors", note, predictions, listed_rows, "Probability", predictions.confidences
    )


def _create_document_table(
    title: str,
    note: str,
    predictions: LabeledPredictions,
    rows: np.ndarray,
    probability_header: str,
    probabilities: np.ndarray,
) -> ReportSection:
    """Return a table of the documents in `rows`. Its last column shows `probabilities`, which has all documents."""
    table_rows: list[list[ReportCell]] = [
        [
            *create_document_cells(predictions.documents, row),
            ", ".join(predictions.references[row]),
            predictions.class_names[predictions.top_class_ids[row]],
            f"{format_percent(probabilities[row])}%",
        ]
        for row in rows.tolist()
    ]
    header = ["Row", "Images", "Document", "Label", "Predicted", probability_header]
    return ReportSection(title, note, header, table_rows, level=3)
