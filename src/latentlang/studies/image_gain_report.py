"""The conclusion, the recommendation and the HTML report of the `do-images-help` study."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import datasets

from latentlang.data.splits import DataSource, parse_source_paths
from latentlang.data.tables import TableOptions
from latentlang.metrics.comparison import ComparisonOutcome, classify_difference
from latentlang.reports.html_report import (
    ReportCell,
    ReportSection,
    create_document_cells,
    format_percent,
    quote_shell_argument,
    render_report,
)
from latentlang.training.recipes import read_recipe

from .base import ResultDict

DROP_IMAGES_ACTION = "drop the images"
MAX_IMAGE_COUNT_BIN = 4  # documents with more images are counted in this bin

_USE_IMAGES_ACTION = "use the images"
_LABEL_MORE_ACTION = "label more"
_MIN_USEFUL_GAIN = 0.02  # in micro-F1
_REPORTED_CLASS_COUNT = 6  # at each end of the ranking by gain
_MIN_DOCUMENTS_PER_ROW = 30  # table rows that are based on fewer documents are omitted
_GAIN_HEADER = ["Gain", "95% interval", "p"]
_MODE_TITLES = {"text": "text", "joint": "text and images", "images": "images"}
_CONCLUSIONS = {
    "help": "The images help",
    "hurt": "The images hurt",
    "no evidence": "There is no evidence that the images help",
}
_GLOSSARY: list[list[ReportCell]] = [
    ["Micro-F1", "The percentage of labels that are right. With one label for each document, it is the accuracy."],
    ["Gain", "The points of micro-F1 that the images add, on the same documents."],
    ["95% interval", "The range of gains that fit these documents."],
    ["p", "How often chance alone would give so large a difference. Under 0.05 counts as evidence."],
    ["Shuffled", "The score when each document gets another's images. Useful images beat it."],
    ["Detectable", "The smallest gain that so many documents would reveal four times in five."],
    ["Folds", "With few documents, they are dealt into parts. Each is tested by a model trained on the others."],
]


def classify_image_effect(gain: Mapping[str, float], gain_over_shuffled: Mapping[str, float]) -> str:
    """Decide whether the images help. A significant gain counts only if the model also beats the shuffled control.

    Args:
        gain: Paired difference between the joint model and the text model.
        gain_over_shuffled: Paired difference between the joint model and the same model with shuffled images.

    Returns:
        "help", "hurt" or "no evidence".
    """
    outcome = classify_difference(gain)
    if outcome is ComparisonOutcome.WORSE:
        return "hurt"
    if outcome is ComparisonOutcome.BETTER and gain_over_shuffled["difference"] > 0:
        return "help"
    return "no evidence"


def build_recommendation(results: ResultDict) -> ResultDict:
    """Recommend whether to use the images, to drop them, or to label more documents.

    Args:
        results: The pooled `verdict`, `gain` and number of `documents`.

    Returns:
        The `action` and its `text`. For "label more", `more_documents` is the estimated number to add.
    """
    gain = results["gain"]
    if results["verdict"] == "help":
        return {"action": _USE_IMAGES_ACTION, "text": "Use the images."}
    # With few groups, two models that always agree give a zero-width interval, so the test's power is checked too.
    if results["verdict"] == "hurt" or max(gain["high"], gain["detectable"]) < _MIN_USEFUL_GAIN:
        text = f"Drop the images: they add under {100 * _MIN_USEFUL_GAIN:.0f} points."
        return {"action": DROP_IMAGES_ACTION, "text": text}

    # The minimum detectable gain is inversely proportional to the square root of the document count.
    document_count = results["documents"]
    target_gain = max(gain["difference"], _MIN_USEFUL_GAIN)
    estimate = max(document_count * ((gain["detectable"] / target_gain) ** 2 - 1), document_count / 4)
    additional_count = int(round(estimate, 1 - math.floor(math.log10(estimate))))  # two significant digits
    text = (
        f"Label about {additional_count:,} more documents. "
        f"That would show whether the images add {100 * target_gain:.0f} points."
    )
    return {"action": _LABEL_MORE_ACTION, "more_documents": additional_count, "text": text}


def format_training_command(
    recipe_name: str, recipe_values: Mapping[str, Any], source: DataSource, table_options: TableOptions
) -> str:
    """Format the `latentlang train` command that reproduces a system.

    Args:
        recipe_name: Name or path of the system's recipe.
        recipe_values: The system's values. Those that differ from the recipe become flags.
        source: The training data.
        table_options: Options for reading `source`.

    Returns:
        A command line, quoted for the current platform's shell.
    """
    arguments = ["latentlang", "train", recipe_name, "--data"]
    arguments += [path.as_posix() for path in parse_source_paths(source)]
    if table_options.columns:
        arguments += ["--columns", *(f"{field}={column}" for field, column in table_options.columns.items())]
    if table_options.image_folder:
        arguments.append(f"--image_folder={table_options.image_folder}")
    if table_options.encoding:
        arguments.append(f"--encoding={table_options.encoding}")
    default_values = read_recipe(recipe_name)
    for name, value in recipe_values.items():
        if name not in default_values or default_values[name] != value:
            arguments.append(f"--{name}={_format_flag_value(value)}")
    return " ".join(map(quote_shell_argument, arguments))


def _format_flag_value(value: Any) -> str:
    if isinstance(value, list) and value:
        return ",".join(value)
    return value if isinstance(value, str) else json.dumps(value)


def summarize_image_gain(results: ResultDict) -> str:
    """Describe the recommendation and the evidence for it.

    Args:
        results: The pooled results, including `advice`.

    Returns:
        One paragraph, which starts with the text of the recommendation.
    """
    points = {key: 100 * value for key, value in results["gain"].items()}
    return (
        f"{results['advice']['text']} {_CONCLUSIONS[results['verdict']]}: the strongest text model scores "
        f"{100 * results['text']:.1f} micro-F1 without them and {100 * results['joint']:.1f} with them, "
        f"{points['difference']:+.1f} points "
        f"(95% interval {points['low']:+.1f} to {points['high']:+.1f}, p = {results['gain']['p_value']:.2g}). "
        f"With the images shuffled between documents it scores {100 * results['shuffled']:.1f}. "
        f"These {results['documents']:,} tested documents could detect a gain of {points['detectable']:.1f} points. "
        f"The images add {results['milliseconds_for_images']:.0f} ms to each prediction."
    )


def render_image_gain_report(results: ResultDict, test_documents: Mapping[str, datasets.Dataset]) -> str:
    """Render the study's report.

    Args:
        results: The results of `ModalityComparison.run`.
        test_documents: The test documents of each language, which the `row` of each example indexes.

    Returns:
        A self-contained HTML page.
    """
    language_results, advice = results["languages"], results["advice"]
    note_prefix = "Until then, this" if advice["action"] == _LABEL_MORE_ACTION else "This"
    note = f"{note_prefix} trains the model that we recommend."
    sections = [ReportSection("The model to train", note, command=advice["command"])]
    if len(language_results) > 1:
        sections.append(_build_overview_section(language_results))
    for language, result in language_results.items():
        detail_sections = [
            _build_learning_curve_section(result),
            _build_image_count_section(result),
            _build_class_section(result),
            _build_example_section(result, test_documents[language]),
        ]
        sections.append(build_systems_section(language, result))
        sections += [section for section in detail_sections if section.rows or section.lines]
    sections.append(ReportSection("Terms", "", ["Term", "Meaning"], _GLOSSARY))
    summary = results["summary"].removeprefix(advice["text"])
    return render_report("Do the images help?", advice["text"], summary, sections)


def build_systems_section(title: str, result: ResultDict) -> ReportSection:
    """Build the table of each system's micro-F1 in each input mode.

    Args:
        title: Heading of the section.
        result: The results for one language.

    Returns:
        A section with one row per system.
    """
    rows: list[list[ReportCell]] = []
    for row in result["table"]:
        scores = [format_percent(row.get(mode)) for mode in ("images", "text", "joint")]
        rows.append([row["system"], *scores, *_format_gain_cells(row["gain"])])
    fold_noun = "folds" if result["folds"] > 1 else "fold"
    note = (
        f"Micro-F1 on {result['documents']:,} documents, in {result['folds']} {fold_noun} with "
        f"{result['table'][0]['size']:,} to train on. "
        f"The majority class scores {format_percent(result['majority'])}."
    )
    return ReportSection(title, note, ["System", "Images", "Text", "Both", *_GAIN_HEADER], rows)


def _format_gain_cells(gain: Mapping[str, float]) -> list[ReportCell]:
    return [
        f"{100 * gain['difference']:+.1f}",
        f"{100 * gain['low']:+.1f} to {100 * gain['high']:+.1f}",
        f"{gain['p_value']:.2g}",
    ]


def _build_overview_section(language_results: Mapping[str, ResultDict]) -> ReportSection:
    rows: list[list[ReportCell]] = []
    for language, result in language_results.items():
        scores = [format_percent(result[mode]) for mode in ("text", "joint", "shuffled")]
        gain_cells = [*_format_gain_cells(result["gain"]), format_percent(result["gain"]["detectable"])]
        rows.append([language, result["system"], *scores, *gain_cells, result["verdict"]])
    header = ["Data", "Strongest text model", "Text", "Both", "Shuffled", *_GAIN_HEADER, "Detectable", "Verdict"]
    return ReportSection("Each collection", "", header, rows)


def _build_learning_curve_section(result: ResultDict) -> ReportSection:
    lines = defaultdict(list)
    for point in result["curve"]:
        for mode, mode_title in _MODE_TITLES.items():
            if mode in point:
                lines[f"{point['system']}: {mode_title}"].append((point["size"], 100 * point[mode]))
    note = "If the lines are still rising, more labelled documents would help."
    return ReportSection("Learning curve", note, lines=lines, x_label="training documents", level=3)


def _build_image_count_section(result: ResultDict) -> ReportSection:
    """Return the gain by number of images. The table is empty unless there are at least two rows to compare."""
    rows: list[list[ReportCell]] = []
    for row in result["by_image_count"]:
        if row["documents"] >= _MIN_DOCUMENTS_PER_ROW:
            label = f"{row['images']} or more" if row["images"] == MAX_IMAGE_COUNT_BIN else str(row["images"])
            rows.append([label, str(row["documents"]), *_format_gain_cells(row["gain"])])
    if "first_image_only" in result:
        rows.append(["the first alone", str(result["documents"]), *_format_gain_cells(result["first_image_only"])])
    header = ["Images", "Documents", *_GAIN_HEADER]
    return ReportSection("By number of images", "", header, rows if len(rows) > 1 else [], level=3)


def _build_class_section(result: ResultDict) -> ReportSection:
    classes = [row for row in result["classes"] if row["documents"] >= _MIN_DOCUMENTS_PER_ROW]
    top_classes = classes[:_REPORTED_CLASS_COUNT]
    bottom_classes = classes[_REPORTED_CLASS_COUNT:][-_REPORTED_CLASS_COUNT:]
    rows: list[list[ReportCell]] = [
        [str(row["label"]), str(row["documents"]), str(row["text"]), str(row["joint"])]
        for row in top_classes + bottom_classes
    ]
    note = "The documents of each class that were labelled rightly."
    return ReportSection("Classes that gain and lose", note, ["Class", "Documents", "Text", "Both"], rows, level=3)


def _build_example_section(result: ResultDict, test_documents: datasets.Dataset) -> ReportSection:
    rows: list[list[ReportCell]] = []
    for example in result["examples"]:
        label_cells = [", ".join(example[key]) for key in ("label", "text", "joint")]
        rows.append([*create_document_cells(test_documents, example["row"]), *label_cells, example["effect"]])
    note = "Drawn at random from the documents that the images fixed or broke."
    header = ["Row", "Images", "Document", "True label", "Text", "Both", "Effect"]
    return ReportSection("Examples", note, header, rows, level=3)
