"""Generate the tables and the plot of measured results in docs/ from the JSON files in results/."""

import argparse
import io
import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from statistics import mean

import matplotlib.style
from matplotlib.figure import Figure

from latentlang.reports.html_report import ReportCell, ReportSection, format_percent
from latentlang.studies.ablations import build_ablation_sections
from latentlang.studies.base import ResultDict
from latentlang.studies.few_shot_benchmark import BINARY_METRIC_TITLES, CALIBRATION_METRIC_TITLES, CLASSIFIER_TITLES
from latentlang.studies.find_photos import LOWER_IS_BETTER_METRICS, SEARCH_METRIC_TITLES_BY_TABLE
from latentlang.studies.image_gain_report import build_systems_section
from latentlang.studies.language_on_photos import build_language_sections
from latentlang.studies.paper import build_paper_sections

REPOSITORY_ROOT = Path(__file__).parents[1]
GENERATED_BLOCK = re.compile(r"(?P<start><!-- results/(?P<name>[\w-]+)\.json -->\n).*?(?P<end><!-- end -->)", re.DOTALL)

# The benchmark case of latentlang, the baseline's name and the baseline's case, for each task.
SPEED_COMPARISONS = {
    "Encode photographs": ("photos: first search (command)", "transformers loop", "photos: plain loop (command)"),
    "Fit four examples, return the top 50": (
        "photos: the best 50, from examples (Python)",
        "scikit-learn cosine search",
        "photos: the best 50, by scikit-learn (Python)",
    ),
    "The same, against faiss": (
        "photos: the best 50, from examples (Python)",
        "faiss flat index",
        "photos: the best 50, by faiss (Python)",
    ),
    "L3 training step": ("paper: l3 step (Trainer)", "Authors' code", "paper: l3 step, authors' code (command)"),
    "L3, against plain PyTorch": ("paper: l3 step (Trainer)", "Plain PyTorch", "paper: l3 step, plain PyTorch (model)"),
    "LSL training step": ("paper: lsl step (Trainer)", "Authors' code", "paper: lsl step, authors' code (command)"),
    "LSL, against plain PyTorch": (
        "paper: lsl step (Trainer)",
        "Plain PyTorch",
        "paper: lsl step, plain PyTorch (model)",
    ),
    "L3 evaluation, ten candidates": (
        "paper: l3 evaluation (Python)",
        "Authors' code",
        "paper: l3 evaluation, authors' code (command)",
    ),
}
TOWER_CASE_PATTERN = re.compile(r"tower: (?P<runtime>.+) \(\w+\)")
SPEED_CASES_BY_OPERATION = {
    "Open a `Library` of cached images": "photos: open a library (Python)",
    "Score every image from examples": "photos: every answer, from examples (Python)",
    "Score every image from a description": "photos: every answer, from words (Python)",
    "Score every image from examples, large collection": "scale: every answer, from examples (Python)",
    "Fit 100 classes": "photos: fit 100 classes (Python)",
    "Web app: add a binary label and rank again": "page: a Yes, and the new ranking (HTTP)",
    "Web app: add a label among ten classes and rank again": (
        "page: a label among ten classes, and the new ranking (HTTP)"
    ),
    "`latentlang find --description`, including imports": "photos: find by new words (command)",
    "Relational training step": "step relational (Trainer)",
    "ResNet18 training step, 64 px": "paper: resnet18 step, 64 px (Trainer)",
    "Few-shot pipeline, one episode": "predict an episode (pipeline)",
    "Document pipeline": "predict documents (pipeline)",
    "Fit `documents` on cached features": "scale: fit documents, stored features (Trainer)",
}


def load_results(name: str) -> ResultDict:
    return json.loads((REPOSITORY_ROOT / "results" / f"{name}.json").read_bytes())


def format_percents(result: ResultDict, keys: Iterable[str]) -> list[ReportCell]:
    return [format_percent(result[key]) for key in keys]


def build_image_gain_sections(results: ResultDict) -> list[ReportSection]:
    [result] = results["languages"].values()
    return [build_systems_section(f"{result['documents']:,} tweets", result)]


def build_document_sections(results: ResultDict) -> list[ReportSection]:
    baseline_titles = {"words": "TF-IDF words", "characters": "TF-IDF characters"}
    score_rows: list[list[ReportCell]] = []
    control_rows: list[list[ReportCell]] = []
    for name, result in results.items():
        best_baseline_score = max(result[key] for key in baseline_titles)
        error_reduction = 1 - (1 - result["documents"]) / (1 - best_baseline_score)
        sizes = f"{result['train']:,} / {result['test']:,}"
        scores = format_percents(result, [*baseline_titles, "text", "documents"])
        score_rows.append([name, sizes, str(result["left_out"]), *scores, f"{error_reduction:.0%}"])
        for size, control in result["controls"].items():
            control_rows.append([name, f"{int(size):,}", *format_percents(control, ("text", "real", "shuffled"))])
    header = ["Dataset", "Train / test", "Excluded", *baseline_titles.values(), "Ours, text only", "Ours"]
    return [
        ReportSection("Accuracy against TF-IDF baselines", "", [*header, "Error reduction"], score_rows),
        ReportSection(
            "Shuffled-image control", "", ["Dataset", "Train", "No images", "Real", "Shuffled"], control_rows
        ),
    ]


def build_label_noise_sections(results: ResultDict) -> list[ReportSection]:
    rows: list[list[ReportCell]] = []
    for name, trials in results["sets"].items():
        row: list[ReportCell] = [name, f"{trials[0]['flipped']} of {trials[0]['documents']:,}"]
        for method in ("ours", "self_confidence", "normalized_margin"):
            detected_counts = [trial[method] for trial in trials]
            row.append(f"{mean(detected_counts):.1f} ({min(detected_counts)})")
        rows.append(row)
    header = ["Dataset", "Flipped", "Ours", f"cleanlab {results['cleanlab']}, `self_confidence`", "`normalized_margin`"]
    return [ReportSection("Flipped labels in the top 50: mean (minimum)", "", header, rows)]


def build_shapeworld_sections(results: ResultDict) -> list[ReportSection]:
    split_rows: list[list[ReportCell]] = []
    for name, metrics in results["splits"].items():
        if name.startswith("test"):
            accuracy, low, high = format_percents(metrics, ("accuracy", "accuracy_low", "accuracy_high"))
            other_cells = format_percents(metrics, ("same_meaning", "true_of_support", "calibration_error"))
            split_rows.append([f"`{name}`", f"{accuracy} ({low} to {high})", *other_cells])
    case_rows: list[list[ReportCell]] = [
        [name, f"{metrics['episodes']:,}", *format_percents(metrics, ("accuracy", "cannot_tell", "sure_and_wrong"))]
        for name, metrics in results["cases"].items()
    ]
    split_header = [
        "Split",
        "Accuracy (95% interval)",
        "Equivalent to the gold description",
        "True of the support set",
        "Calibration error",
    ]
    case_header = ["Images", "Episodes", "Accuracy", "Abstention rate", "Confident errors"]
    return [
        ReportSection("The bundled model", "", split_header, split_rows),
        ReportSection("Perturbed and out-of-distribution images", "", case_header, case_rows),
    ]


def format_duration(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def format_case_size(case: ResultDict) -> str:
    return f"{case['runs'][-1]['size']:,} {case['unit']}"


def format_processors(*cases: ResultDict) -> str:
    return " / ".join(dict.fromkeys(f"{case['processor']}, {case['version']}" for case in cases))


def build_speed_sections(results: ResultDict) -> list[ReportSection]:
    """Return the tables of the selected cases, each at its largest size."""
    comparison_rows: list[list[ReportCell]] = []
    for task, (case_name, baseline_title, baseline_name) in SPEED_COMPARISONS.items():
        case, baseline = results[case_name], results[baseline_name]
        seconds, baseline_seconds = case["runs"][-1]["seconds"], baseline["runs"][-1]["seconds"]
        timings = [format_duration(seconds), baseline_title, format_duration(baseline_seconds)]
        speedup = f"{baseline_seconds / seconds:.1f}x"
        comparison_rows.append([task, format_case_size(case), *timings, speedup, format_processors(case, baseline)])
    operation_rows: list[list[ReportCell]] = []
    for operation, case_name in SPEED_CASES_BY_OPERATION.items():
        case = results[case_name]
        costs = [format_duration(case["runs"][-1]["seconds"]), f"{case['runs'][-1]['gigabytes']:.1f}"]
        operation_rows.append([operation, format_case_size(case), *costs, format_processors(case)])
    tower_rows: list[list[ReportCell]] = []
    for case_name, case in results.items():
        if match := TOWER_CASE_PATTERN.fullmatch(case_name):
            run = case["runs"][-1]
            figures = [f"{run['size'] / run['seconds']:.1f}", f"{run['mean_cosine']:.3f}", f"{run['min_cosine']:.3f}"]
            tower_rows.append([match["runtime"], *figures, format_processors(case)])
    tower_header = ["Runtime", "Images/s", "Mean cosine", "Lowest cosine", "Processor, release"]
    comparison_header = ["Task", "Size", "latentlang", "Baseline", "Baseline time", "Speedup", "Processor, release"]
    return [
        ReportSection("Comparison with baselines", "", comparison_header, comparison_rows),
        ReportSection("The vision tower alone", "", tower_header, tower_rows),
        ReportSection(
            "Main operations", "", ["Operation", "Size", "Time", "Peak GB", "Processor, release"], operation_rows
        ),
    ]


def get_curves(results: ResultDict, task: str) -> ResultDict:
    """Return the learning curve of each dataset that has `task`, which is "classes" or "binary"."""
    return {name: result[task] for name, result in results.items() if result[task]}


def compute_mean_curve(curves: ResultDict, metric: str) -> dict[str, float]:
    """Return the mean of `metric` over the datasets, for each training set size at which it was measured."""
    sizes = [size for size, metrics in next(iter(curves.values())).items() if metric in metrics]
    return {size: mean(curve[size][metric]["mean"] for curve in curves.values()) for size in sizes}


def build_curve_section(title: str, size_title: str, curves: ResultDict, titles: dict[str, str]) -> ReportSection:
    rows: list[list[ReportCell]] = []
    for size, metrics in next(iter(curves.values())).items():
        for metric in filter(metrics.__contains__, titles):
            scores = [curve[size][metric] for curve in curves.values()]
            means = [score["mean"] for score in scores]
            values = [*means, mean(means), min(score["min"] for score in scores)]
            rows.append([size, titles[metric], *map(format_percent, values)])
    return ReportSection(title, "", [size_title, "Result", *curves, "Mean", "Worst run"], rows)


def build_learning_curve_sections(results: ResultDict) -> list[ReportSection]:
    multiclass_curves, binary_curves = get_curves(results, "classes"), get_curves(results, "binary")
    return [
        build_curve_section("Multiclass accuracy", "Shots", multiclass_curves, CLASSIFIER_TITLES),
        build_curve_section("Binary concepts", "Labels", binary_curves, BINARY_METRIC_TITLES),
        build_curve_section("Multiclass calibration", "Shots", multiclass_curves, CALIBRATION_METRIC_TITLES),
        build_curve_section("Binary calibration", "Labels", binary_curves, CALIBRATION_METRIC_TITLES),
    ]


def render_learning_curves(results: ResultDict) -> str:
    """Return an SVG plot of the mean learning curves, independent of the date and the user's matplotlib settings."""
    styles = {  # The colors are from the colorblind-safe palette of Okabe and Ito.
        "latentlang": ("#0072B2", "o-"),
        "latentlang, no unlabelled images": ("#56B4E9", "o--"),
        "ProKeR": ("#D55E00", "s-"),
        "GDA": ("#E69F00", "^-"),
        "Logistic regression": ("#666666", "D-"),
        "Zero-shot cosine": ("#000000", "x"),
    }
    binary_titles = {"average_precision": "latentlang", "baseline_average_precision": "Logistic regression"}
    panels = [
        ("classes", CLASSIFIER_TITLES, "Multiclass", "Examples per class (0: class names only)", "Accuracy (%)"),
        ("binary", binary_titles, "Binary concepts", "Labelled images", "Average precision (%)"),
    ]
    with matplotlib.style.context(["default", {"svg.hashsalt": "latentlang", "svg.fonttype": "none"}]):
        figure = Figure(figsize=(9.5, 4.8))
        figure.subplots_adjust(left=0.07, right=0.98, top=0.93, bottom=0.23)
        for axes, (task, titles, title, x_label, y_label) in zip(figure.subplots(1, 2), panels, strict=True):
            curves = get_curves(results, task)
            sizes = [size for size in next(iter(curves.values())) if size.isdigit()]
            # The numbers of examples per class grow geometrically, so they are evenly spaced.
            positions = {size: index if task == "classes" else int(size) for index, size in enumerate(sizes)}
            for metric, label in titles.items():
                curve = compute_mean_curve(curves, metric)
                points = [(positions[size], 100 * curve[size]) for size in sizes if size in curve]
                color, line_format = styles[label]
                axes.plot(*zip(*points, strict=True), line_format, color=color, label=label, markersize=5)
            axes.set(title=f"{title}, mean of {len(curves)} datasets", xlabel=x_label, ylabel=y_label)
            axes.set_xticks(list(positions.values()), sizes)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", color="#E5E5E5")
        figure.legend(handles=figure.axes[0].get_lines(), loc="lower center", ncols=3, frameon=False)
        output = io.StringIO()
        figure.savefig(output, format="svg", metadata={"Date": None, "Creator": None})
    return output.getvalue()


def build_reproduction_sections(results: ResultDict) -> list[ReportSection]:
    claims, *tables = build_paper_sections(results)
    header = ["Claim", "Verdict", "Comparison", "Difference (95% interval)", "Result"]
    return [replace(claims, note="", header=header), *tables]


def build_search_metric_row(results: ResultDict, metric: str, title: str) -> list[ReportCell]:
    """Return the metric for each dataset, its mean over the datasets, and its worst value for any concept."""
    scores = [result["measures"].get(metric) for result in results.values()]
    available_scores = [score for score in scores if score]
    select_worst = max if metric in LOWER_IS_BETTER_METRICS else min
    worst_score = select_worst(available_scores, key=lambda score: score["worst"])
    worst_cell = format_percent(worst_score["worst"])
    if not metric.startswith("sorting"):  # multiclass metrics are per episode, not per concept
        worst_cell += f" ({worst_score['worst_concept']})"
    dataset_cells = [format_percent(score["value"]) if score else "" for score in scores]
    return [title, *dataset_cells, format_percent(mean(score["value"] for score in available_scores)), worst_cell]


def build_search_sections(results: ResultDict) -> list[ReportSection]:
    available_metrics = {metric for result in results.values() for metric in result["measures"]}
    header = ["Metric", *results, "Mean", "Worst"]
    sections = []
    for table_title, metric_titles in SEARCH_METRIC_TITLES_BY_TABLE.items():
        metrics = [metric for metric in metric_titles if metric in available_metrics]
        rows = [build_search_metric_row(results, metric, metric_titles[metric]) for metric in metrics]
        sections.append(ReportSection(table_title, "", header, rows))
    return sections


def build_language_sections_by_dataset(results: ResultDict) -> list[ReportSection]:
    return [section for name, result in results.items() for section in build_language_sections(result | {"data": name})]


def build_interpreter_ablation_sections(results: ResultDict) -> list[ReportSection]:
    metrics_by_ablation = results["words"]
    metric_names = list(next(iter(metrics_by_ablation.values())))
    titles = {"Whole": "Full model", "Without cells": "Without patches"}
    rows: list[list[ReportCell]] = [
        [titles.get(name, name), *format_percents(metrics, metric_names)]
        for name, metrics in metrics_by_ablation.items()
    ]
    return [ReportSection("Interpreter ablations", "", ["Model", *metric_names], rows)]


def build_coverage_sections(results: ResultDict) -> list[ReportSection]:
    rows: list[list[ReportCell]] = []
    for name, result in results.items():
        coverages = [format_percent(result[key]["coverage"]) for key in ("precision", "missed", "recall")]
        widths = [f"{result[key]['median_width']:.0f}" for key in ("missed", "missed_at_random")]
        rows.append([name, str(result["searches"]), *coverages, *widths])
    header = ["Dataset", "Searches", "Precision", "False negatives", "Recall", "Width", "Width, uniform sample"]
    return [ReportSection("Coverage of the 90% intervals, from 40 labels", "", header, rows)]


def build_export_agreement_sections(results: ResultDict) -> list[ReportSection]:
    rows: list[list[ReportCell]] = [
        [
            row["kind"],
            row["precision"],
            f"{row['median']:.4f}",
            f"{row['max']:.3f}",
            f"{row['changed']} of {row['images']}",
        ]
        for row in results["comparisons"]
    ]
    header = ["Export", "Precision of `find`", "Median", "Maximum", "Changed predictions"]
    onnx_difference = max(results["max_onnx_logit_difference"].values())
    note = f"The logits of ONNX Runtime differed from those of torch by at most {onnx_difference:.1e}."
    return [ReportSection("Largest score difference from `find`, per image", note, header, rows)]


def format_training_settings(settings: ResultDict) -> str:
    return f"learning rate {settings['learning_rate']:.0e}, label smoothing {settings['label_smoothing_factor']:g}"


def format_evaluation(evaluation: ResultDict) -> str:
    return f"{format_percent(evaluation['accuracy'])} ({evaluation['cross_entropy']:.2f})"


def build_fine_tuning_sections(results: ResultDict) -> list[ReportSection]:
    test_rows: list[list[ReportCell]] = []
    validation_cells: defaultdict[str, list[ReportCell]] = defaultdict(list)
    for name, result in results.items():
        test = result["test"]
        lower, upper = test["gain_interval"]
        test_rows.append(
            [
                name,
                format_evaluation(test["exported"]),
                format_evaluation(test["fine_tuned"]),
                f"{100 * test['gain']:+.1f} ({100 * lower:+.1f} to {100 * upper:+.1f})",
                f"{test['fixed']} / {test['broken']} of {test['images']}",
                f"{test['mcnemar_p']:.2g}",
            ]
        )
        validation_cells["no fine-tuning"].append(format_evaluation(result["validation"]["exported"]))
        for candidate in result["validation"]["candidates"]:
            suffix = ", selected" if result["selected"].items() <= candidate.items() else ""
            validation_cells[format_training_settings(candidate)].append(format_evaluation(candidate) + suffix)
    validation_rows: list[list[ReportCell]] = [[title, *cells] for title, cells in validation_cells.items()]
    header = ["Dataset", "Exported", "Fine-tuned", "Gain in points (95% CI)", "Errors fixed / added", "McNemar's p"]
    return [
        ReportSection("Test accuracy (cross-entropy) before and after fine-tuning", "", header, test_rows),
        ReportSection("Validation accuracy (cross-entropy) by setting", "", ["Setting", *results], validation_rows),
    ]


SECTION_BUILDERS: dict[str, Callable[[ResultDict], list[ReportSection]]] = {
    "few-shot-paper": build_reproduction_sections,
    "few-shot-ablations": build_ablation_sections,
    "shapeworld-model": build_shapeworld_sections,
    "documents": build_document_sections,
    "wrong-labels": build_label_noise_sections,
    "do-images-help": build_image_gain_sections,
    "find-photos": build_search_sections,
    "few-shot-benchmark": build_learning_curve_sections,
    "language-on-photos": build_language_sections_by_dataset,
    "photos-parts": build_interpreter_ablation_sections,
    "export-agreement": build_export_agreement_sections,
    "export-fine-tuning": build_fine_tuning_sections,
    "trust": build_coverage_sections,
    "benchmark": build_speed_sections,
}


def format_markdown_row(cells: Iterable[ReportCell]) -> str:
    return f"| {' | '.join(map(str, cells))} |\n"


def render_markdown(section: ReportSection) -> str:
    heading = f"{'#' * max(3, section.level)} {section.title}"
    separator = "|---" * len(section.header) + "|\n"
    table = format_markdown_row(section.header) + separator + "".join(map(format_markdown_row, section.rows))
    return "\n\n".join(filter(None, [heading, section.note, table]))


def render_block(match: re.Match[str]) -> str:
    sections = SECTION_BUILDERS[match["name"]](load_results(match["name"]))
    return "\n".join([match["start"], *map(render_markdown, sections), match["end"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a page is out of date")
    args = parser.parse_args()
    docs_directory = REPOSITORY_ROOT / "docs"
    texts = {
        page: GENERATED_BLOCK.sub(render_block, page.read_text(encoding="utf-8"))
        for page in sorted(docs_directory.glob("*.md"))
    }
    texts[docs_directory / "learning-curves.svg"] = render_learning_curves(load_results("few-shot-benchmark"))
    for path, text in texts.items():
        if path.exists() and path.read_text(encoding="utf-8") == text:
            continue
        if args.check:
            sys.exit(f"{path} differs from results/. Run scripts/write_tables.py")
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
