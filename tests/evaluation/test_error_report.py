"""The error report of `latentlang evaluate --html`."""

import html
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
from browsers import CHROMIUM_PATH, needs_chromium
from playwright.sync_api import sync_playwright
from samples import write_rows

import latentlang
from latentlang.evaluation import error_analysis
from latentlang.evaluation.error_analysis import BaselineResult, ErrorAnalyzer, SplitResult
from latentlang.evaluation.error_report import format_headline
from latentlang.evaluation.evaluate import encode_split, evaluate_model
from latentlang.metrics.classification import find_label_issues
from latentlang.models.auto import load_model


def generate_rows(topics_by_label, row_count, vocabulary_size=6):
    """Return texts of four words from one topic of their label. Each also has the unique word `own{index}`."""
    rng = random.Random(0)
    labels = list(topics_by_label)
    rows = []
    for index in range(row_count):
        label = labels[index % len(labels)]
        topic = rng.choice(topics_by_label[label].split())
        text = " ".join(f"{topic}{rng.randrange(vocabulary_size)}" for _ in range(4))
        rows.append({"text": f"own{index} {text}", "label": label})
    return rows


def train_and_render_report(rows, directory, recipe="bow", **settings):
    data_path = write_rows(directory / "all.jsonl", rows)
    latentlang.train(recipe, data_path, output_dir=str(directory / "model"), **settings)
    evaluate_model(directory / "model", data_path, html=directory / "report.html")
    return html.unescape((directory / "report.html").read_text())


def parse_recommendations(report):
    return re.findall("<li>(.*?)</li>", report)


def parse_label_issue_rows(report):
    section = report.partition("<h3>Labels that")[2].partition("<h2>")[0]
    return [int(index) for index in re.findall(r"own(\d+)", section)]


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    """A model, a test file `new.jsonl` with one wrong label, and the report on that file."""
    directory = tmp_path_factory.mktemp("report")
    rows = generate_rows({"fruit": "pear", "tool": "saw"}, 120)
    latentlang.train("bow", write_rows(directory / "train.jsonl", rows[:80]), output_dir=str(directory / "model"))
    mislabeled_row = {"text": f"<script>own999 pear1 pear2 pear3 {'x' * 200}", "label": "tool"}
    test_path = write_rows(directory / "new.jsonl", [*rows[80:], mislabeled_row])
    evaluate_model(directory / "model", test_path, html=directory / "report.html")
    return directory


def test_model_of_uninformative_labels_is_no_better_than_majority_baseline(tmp_path):
    rows = generate_rows({"x": "pear"}, 300)
    for index, row in enumerate(rows):
        row["label"] = "rare" if index % 3 == 0 else "usual"
    report = train_and_render_report(rows, tmp_path)
    recommendations = parse_recommendations(report)
    assert "<h1>This model is no better than always answering “usual”.</h1>" in report
    assert "95% interval" in report
    assert any(text.startswith("Nothing shows that more labels") for text in recommendations)
    assert "recipe “documents”" in recommendations[0] and "probably wrong" not in report


@pytest.mark.parametrize(
    ("difference", "out_of_fold_difference", "expected"),
    [
        (0.027, None, "is no better than always answering “x”."),
        (-0.1, None, "is no better than always answering “x”."),
        (0.187, None, "too few test documents to tell whether this model beats always answering “x”."),
        (0.055, {"difference": 0.05, "p_value": 0.001}, "it is better than that baseline."),
        (0.055, {"difference": 0.001, "p_value": 0.9}, "it is no better than that baseline."),
    ],
)
def test_insignificant_difference_is_inconclusive_only_if_large(difference, out_of_fold_difference, expected):
    baseline = BaselineResult(micro_f1=0.6, difference={"difference": difference, "p_value": 0.2})
    result = SplitResult(None, {"samples": 50}, "x", baseline, bag_of_words_baseline=None, max_group_size=1)
    cross_validation = None
    if out_of_fold_difference:
        cross_validation = SimpleNamespace(difference_from_majority=out_of_fold_difference, uses_surrogate=False)
    assert format_headline({"test": result}, cross_validation).endswith(expected)


def test_recommendation_and_table_have_the_same_label_issue_count(tmp_path):
    rows = generate_rows({"fruit": "pear", "tool": "saw"}, 480)
    for row in rows[::40]:
        row["label"] = "tool"
    report = train_and_render_report(rows, tmp_path)
    assert re.findall(r"(\d+) of 480 stand out", report) == ["12", "12"]
    assert len(parse_label_issue_rows(report)) == 12 and "<summary>Show the 12 documents" in report
    percentages = list(map(float, re.findall(r'of the label">([\d.]+)%', report)))
    assert percentages == sorted(percentages) and 0 < percentages[-1] < 50


def test_dominant_duplicate_group_is_reported_and_widens_the_interval(report_directory):
    rows = [
        {"title": f"reply{index}", "text": "saw1 saw2 and a new word or two", "label": "tool"} for index in range(40)
    ]
    rows += [{"title": "", "text": f"new{index} sea{index}", "label": "fruit"} for index in range(20)]
    data_path, report_path = write_rows(report_directory / "group.jsonl", rows), report_directory / "group.html"
    metrics = evaluate_model(report_directory / "model", data_path, html=report_path)["test"]
    assert "40 of them share a text" in report_path.read_text()
    assert metrics["micro_f1_high"] - metrics["micro_f1_low"] > 0.35


def test_cli_logs_headline_and_report_path(report_directory, run_cli, caplog):
    report_path = report_directory / "cli.html"
    command = ("evaluate", report_directory / "model", "--data", report_directory / "new.jsonl")
    output = run_cli(*command, "--html", report_path, "--json")
    assert f"This model is better than guessing. The report is in {report_path}" in caplog.text
    assert "guessing" not in output


@pytest.mark.parametrize(("recipe", "max_fold_documents"), [("bow", 10_000), ("majority", 150)])
def test_label_issues_cover_all_rows_and_exclude_unlearned_classes(recipe, max_fold_documents, tmp_path, monkeypatch):
    monkeypatch.setattr(error_analysis, "MAX_FOLD_DOCUMENTS", max_fold_documents)
    rows = generate_rows({"fruit": "pear", "tool": "saw"}, 300)
    flipped_rows = range(0, 300, 40)
    for index in flipped_rows:
        rows[index]["label"] = "tool"
    for index in range(7, 300, 14):
        rows[index]["label"] = "unsure"
    report = train_and_render_report(rows, tmp_path, recipe)
    assert sorted(parse_label_issue_rows(report)) == list(flipped_rows)
    assert "cannot be checked: “unsure”" in report
    assert ("as a surrogate" in report) == (recipe == "majority")


def test_merge_is_recommended_for_indistinguishable_classes(tmp_path):
    rows = generate_rows({"fruit": "pear", "food": "pear", "tool": "saw", "water": "sea"}, 240)
    report = train_and_render_report(rows, tmp_path)
    assert parse_recommendations(report)[0].startswith("Merge “food” and “fruit”")
    assert "better than guessing, but no better than a bag of words" in report


def test_merge_that_only_improves_majority_baseline_is_not_recommended(tmp_path):
    topics_by_label = dict.fromkeys(["good", "bad", "fine", "odd"], "pear saw")
    rows = [row | {"label": row["label"].replace("fine", "good")} for row in generate_rows(topics_by_label, 400)]
    assert "no two classes that it would help to merge" in train_and_render_report(rows, tmp_path)


def test_more_labels_are_recommended_for_large_vocabulary(tmp_path):
    rows = generate_rows({"fruit": "pear", "tool": "saw"}, 300, vocabulary_size=400)
    recommendations = parse_recommendations(train_and_render_report(rows, tmp_path))
    assert recommendations[0].startswith("Label more documents. Going from 60 to 240")


def test_duplicates_do_not_leak_into_folds_or_baseline(tmp_path):
    """The labels are random, and each text occurs four times."""
    rng = random.Random(0)
    rows = [{"text": f"own{index}", "label": rng.choice("ab")} for index in range(300)] * 4
    report = train_and_render_report(rows, tmp_path)
    assert float(re.search(r"and a bag of words ([\d.]+)\.", report)[1]) < 75
    [documents] = latentlang.load_documents(tmp_path / "all.jsonl", split=False).values()
    analyzer = ErrorAnalyzer(encode_split(documents, *load_model(tmp_path / "model")), {"test": len(rows)})
    assert analyzer.run_cross_validation().predictions.is_correct.mean() < 0.75


def test_multi_label_report_lists_label_issue(tmp_path):
    rows = generate_rows({"a": "pear", "b": "saw", "a b": "sea"}, 150)
    rows = [row | {"label": row["label"].split()} for row in rows]
    rows[0]["label"] = ["b"]
    assert parse_label_issue_rows(train_and_render_report(rows, tmp_path, multi_label=True)) == [0]


def test_label_issue_threshold_is_relative_to_class_mean():
    # The mean probability of class 1 is (0.7 + 0.6 + 0.3 + 0.1) / 4, half of which is 0.21.
    class_1_probabilities = np.array([0.02, 0.1, 0.7, 0.6, 0.3, 0.1, 0.95])
    probabilities = np.stack([1 - class_1_probabilities, class_1_probabilities], 1)
    targets = np.eye(2, dtype=bool)[[0, 0, 1, 1, 1, 1, 0]]
    assert find_label_issues(probabilities, targets).tolist() == [6, 5]


def test_report_is_self_contained_and_escapes_text(report_directory):
    report = (report_directory / "report.html").read_text()
    assert parse_label_issue_rows(report) == [999]
    assert "&lt;script&gt;" in report and "<script" not in report
    assert "cross-validated on these documents" in report
    assert "data:image/svg" in report and not re.search("https?://", report)


def test_cli_prints_class_metrics_and_does_not_overwrite_data(report_directory, run_cli, run_failing_cli):
    command = ("evaluate", report_directory / "model", "--data", report_directory / "new.jsonl")
    assert re.search(r"100\.0% +95\.2% +21  tool", run_cli(*command))
    assert "did not write" in run_failing_cli(*command, "--html", report_directory / "new.jsonl")


@needs_chromium
def test_report_does_not_overflow_mobile_viewport(report_directory):
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM_PATH) as browser,
    ):
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.goto((report_directory / "report.html").as_uri())
        script = "elements => elements.map(element => element.getBoundingClientRect().right)"
        right_edges = page.eval_on_selector_all("td, img, p, li", script)
    assert 300 < max(right_edges) <= 390
