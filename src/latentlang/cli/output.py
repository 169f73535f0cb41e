"""Formatting and printing of predictions and metrics, as tab-separated text or as JSON lines."""

import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from latentlang.utils.validation import NO_CLASS_NAME, escape_spreadsheet_formula

ABSTENTION_LABEL = "cannot tell"
_LABEL_NAMES = {True: "fits", False: "does not fit", None: NO_CLASS_NAME}
_PRIMARY_METRIC_NAMES = {"accuracy": "accuracy", "micro_f1": "micro-F1"}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def escape_cell(text: str) -> str:
    """Escape untrusted text for tab-separated output.

    Args:
        text: A file name, label or other user-supplied value.

    Returns:
        Text that cannot start a new row or column, send a terminal escape sequence, or run as a spreadsheet formula.
    """
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    if text.lstrip().startswith('"'):  # A spreadsheet would parse a quoted field, which can contain a formula.
        return f"'{text}"
    return escape_spreadsheet_formula(text)


def format_row(cells: Iterable[str]) -> str:
    """Escape cells and join them with tabs.

    Args:
        cells: The unescaped values.

    Returns:
        One line, without a line terminator.
    """
    return "\t".join(map(escape_cell, cells))


def print_line(content: str | Mapping[str, Any], file: TextIO) -> None:
    """Print one line, escaping the surrogates that represent a file name's undecodable bytes.

    Args:
        content: Text, or a mapping to print as JSON.
        file: The output stream.
    """
    line = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    print(line.encode(errors="backslashreplace").decode(), file=file)


def _format_label(prediction: Mapping[str, Any]) -> str:
    if "reason" in prediction:
        return ABSTENTION_LABEL
    label = prediction["label"]
    if label is None or isinstance(label, bool):
        return _LABEL_NAMES[label]
    return str(label)


def _format_prediction(name: str, prediction: Mapping[str, Any]) -> str:
    scores = prediction["score"] if isinstance(prediction["score"], list) else [prediction["score"]]
    cells = [
        name,
        _format_label(prediction),
        " ".join(f"{score:.3f}" for score in scores),
        prediction.get("description") or prediction.get("reason"),
    ]
    if "words" in prediction:
        cells.append(f"words: {', '.join(prediction['words']) or 'none'}")
    if "image_share" in prediction:
        cells.append(f"images: {prediction['image_share']:.0%}")
    return format_row(filter(None, cells))


def print_prediction(name: str, prediction: Mapping[str, Any], as_json: bool, file: TextIO) -> None:
    """Print one prediction as a tab-separated row or a JSON object.

    Args:
        name: The query's path or the row's id, for the first column. JSON output omits it.
        prediction: A pipeline's result.
        as_json: Whether to print JSON.
        file: The output stream.
    """
    print_line(prediction if as_json else _format_prediction(name, prediction), file)


def print_notes(prediction: Mapping[str, Any], printed_notes: set[str]) -> None:
    """Print a prediction's parsed description (`reading`) and its `note` to standard error, without repeats.

    Args:
        prediction: A pipeline's result.
        printed_notes: The texts that were already printed. This function adds to it.
    """
    for key, prefix in (("reading", "Read as: "), ("note", "")):
        if key in prediction and prediction[key] not in printed_notes:
            printed_notes.add(prediction[key])
            print(escape_cell(prefix + prediction[key]), file=sys.stderr)


def _print_split_metrics(split: str, metrics: Mapping[str, Any], metric_key: str, file: TextIO) -> None:
    value = f"{_PRIMARY_METRIC_NAMES[metric_key]} {metrics[metric_key]:.1%}"
    interval = f"95% interval {metrics[f'{metric_key}_low']:.1%} to {metrics[f'{metric_key}_high']:.1%}"
    print(f"{split:<16} {value}  ({interval}, n={metrics['samples']})", file=file)
    excluded_count = metrics.get("trained_on")
    if excluded_count:
        print(f"  {excluded_count:,} more are excluded, as they or their text or image were trained on", file=file)
    if "classes" in metrics:
        print(f"  macro-F1 {metrics['macro_f1']:.1%}\n  precision  recall   count  class", file=file)
        for class_name, row in metrics["classes"].items():
            columns = f"{row['precision']:9.1%}{row['recall']:8.1%}{row['count']:8}"
            print(f"  {columns}  {escape_cell(class_name)}", file=file)


def _compute_mean_margin(split_metrics: Sequence[Mapping[str, Any]], metric_key: str, bound: str) -> float:
    """Return the "low" or "high" margin of the splits' mean. They are independent, so margins add in quadrature."""
    margins = [metrics[f"{metric_key}_{bound}"] - metrics[metric_key] for metrics in split_metrics]
    return math.hypot(*margins) / len(margins)


def _get_primary_metric_key(metrics: Mapping[str, Any]) -> str:
    return next(key for key in _PRIMARY_METRIC_NAMES if key in metrics)


def print_metrics(metrics_by_split: Mapping[str, Mapping[str, Any]], file: TextIO) -> None:
    """Print each split's accuracy or micro-F1 with its 95% interval, and then the mean over the test splits.

    Args:
        metrics_by_split: The result of training or evaluation.
        file: The output stream.
    """
    for split, metrics in metrics_by_split.items():
        _print_split_metrics(split, metrics, _get_primary_metric_key(metrics), file)

    test_splits = [split for split in metrics_by_split if split.startswith("test")]
    if not test_splits:
        return
    test_metrics = [metrics_by_split[split] for split in test_splits]
    metric_key = _get_primary_metric_key(test_metrics[0])
    mean = sum(metrics[metric_key] for metrics in test_metrics) / len(test_metrics)
    low = mean - _compute_mean_margin(test_metrics, metric_key, "low")
    high = mean + _compute_mean_margin(test_metrics, metric_key, "high")
    source = f"mean of {' and '.join(test_splits)}" if len(test_splits) > 1 else f"{test_splits[0]} only"
    details = f"95% interval {low:.1%} to {high:.1%}, {source}"
    print(f"Test {_PRIMARY_METRIC_NAMES[metric_key]}: {mean:.1%}  ({details})", file=file)
