"""Precision and recall estimates from a labelled sample, and `latentlang trust`."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import create_color_image, write_color_images
from scipy.special import expit
from scipy.stats import betabinom

import latentlang
from latentlang.search.precision_estimation import AnnotationSample, PrecisionRecallEstimate


def draw_and_estimate(log_odds, labels, seed=0):
    sample = AnnotationSample.draw(range(len(labels)), log_odds, 40, seed)
    return sample, sample.estimate({row: bool(labels[row]) for row in sample.queries})


def test_precision_follows_beta_binomial_distribution():
    sample = AnnotationSample.draw(range(2000), np.repeat([3.0, -3], 1000), 40, 0)
    hits = [row for row in sample.queries if row < 1000]
    estimate = sample.estimate({row: row in hits[:15] for row in sample.queries})
    median, low, high = betabinom(980, 15.5, 5.5).cdf(np.multiply(estimate.precision, 1000) - 15)
    assert len(hits) == 20 and (median, high - low) == pytest.approx((0.5, 0.9), abs=0.03)


def test_intervals_have_nominal_coverage_with_miscalibrated_scores():
    rng, is_covered = np.random.default_rng(0), []
    for seed in range(100):
        log_odds = rng.normal(-4, 3, 3000)
        labels = rng.random(3000) < expit(rng.uniform(0.5, 1.5) * log_odds + rng.normal(0, 1.2))
        _, estimate = draw_and_estimate(log_odds, labels, seed)
        true_values = {"precision": labels[log_odds > 0].mean(), "missed": labels[log_odds <= 0].sum()}
        is_covered.append(
            [
                getattr(estimate, name).low <= true_value <= getattr(estimate, name).high
                for name, true_value in true_values.items()
            ]
        )
    assert np.mean(is_covered, 0) == pytest.approx([0.9, 0.9], abs=0.08)


@given(st.lists(st.tuples(st.floats(-29, 29), st.booleans()), min_size=1, max_size=80))
def test_estimate_is_consistent_with_labels_and_exact_when_all_are_labeled(images):
    log_odds, labels = map(np.array, zip(*images, strict=True))
    sample, estimate = draw_and_estimate(log_odds, labels)
    assert len(set(sample.queries)) == min(40, len(images))
    labeled_miss_count = sum(labels[row] and log_odds[row] <= 0 for row in sample.queries)
    assert (
        labeled_miss_count
        <= estimate.missed.low
        <= estimate.missed.value
        <= estimate.missed.high
        <= (log_odds <= 0).sum()
    )
    if len(images) <= 40:
        assert estimate.missed == (labeled_miss_count,) * 3
        assert estimate.precision == ((labels[log_odds > 0].mean(),) * 3 if sample.match_count else None)


def test_sample_excludes_duplicates_and_concept_examples(color_directory, pipeline, get_color_concept):
    (color_directory / "copy.png").write_bytes((color_directory / "blue/0.png").read_bytes())
    library = latentlang.Library(color_directory, pipeline)
    sample = latentlang.draw_sample(
        library, library.teach(color_directory / "red/0.png", concept=get_color_concept("red"))
    )
    assert len(sample.queries) == 17 and str(color_directory / "red/0.png") not in sample.queries
    with pytest.raises(ValueError, match="16 of the sample's images"):
        sample.estimate({sample.queries[0]: True})


def test_command_reads_sheet_resaved_by_spreadsheet(
    color_directory, save_color_concept, model_directory, run_cli, run_failing_cli, tmp_path
):
    sheet_path, html_path = tmp_path / "marks.csv", tmp_path / "sample.html"
    options = ("--concept", save_color_concept("red"), "--marks", sheet_path, "--model", model_directory)
    run_cli("trust", color_directory, *options, "--html", html_path)
    assert html_path.read_text().count("<img") == 18
    assert "row 2, column 'fits'" in run_failing_cli("trust", color_directory, *options)
    rows = list(csv.DictReader(sheet_path.read_text(encoding="utf-8-sig").splitlines()))
    for row in rows:
        row["fits"] = "Yes" if row["query"].endswith(("red/0.png", "red/1.png", "red/2.png", "blue/0.png")) else "no "
    sheet_path.write_text("\r\n".join(";".join(row) for row in [rows[0], *(row.values() for row in rows[::-1])]))
    estimate = json.loads(run_cli("trust", color_directory.rename(tmp_path / "moved"), *options, "--json"))
    assert [estimate[name]["value"] for name in ("precision", "missed", "recall")] == [0.5, 1, 0.75]
    assert "drawn with --size 40, not 10" in run_failing_cli("trust", tmp_path / "moved", *options, "--size", 10)


def read_rows(sheet_path):
    return list(csv.DictReader(sheet_path.read_text(encoding="utf-8-sig").splitlines()))


def write_sheet_rows(sheet_path, rows):
    with sheet_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def is_true_match(query):
    """Disagree with the concept on some hits and some other images."""
    return ("/red/" in query) != query.endswith(("1.png", "2.png"))


def fill_sheet(sheet_path):
    write_sheet_rows(sheet_path, [row | {"fits": is_true_match(row["query"])} for row in read_rows(sheet_path)])


def compute_expected_estimate(color_directory, concept, pipeline, size):
    sample = latentlang.draw_sample(latentlang.Library(color_directory, pipeline), concept, size)
    return sample.estimate({query: is_true_match(query) for query in sample.queries}).to_dict()


def test_labels_survive_changes_to_directory(
    save_color_concept, get_color_concept, model_directory, pipeline, run_cli, run_failing_cli, tmp_path
):
    image_directory = write_color_images(tmp_path / "large", range(12))
    sheet_path = tmp_path / "marks.csv"
    html_path = tmp_path / "sample.html"
    options = (
        "--concept",
        save_color_concept("red"),
        "--marks",
        sheet_path,
        "--html",
        html_path,
        "--model",
        model_directory,
        "--json",
    )
    expected = compute_expected_estimate(image_directory, get_color_concept("red"), pipeline, size=10)
    first_query = json.loads(run_cli("trust", image_directory, *options, "--size", 10))["queries"][0]
    original_html = html_path.read_bytes()
    fill_sheet(sheet_path)

    create_color_image("red", 99).save(image_directory / "new.png")
    assert json.loads(run_cli("trust", image_directory, *options)) == expected
    assert html_path.read_bytes() == original_html
    (image_directory / first_query).unlink()
    assert json.loads(run_cli("trust", image_directory, *options)) == expected
    assert html_path.read_bytes() == original_html
    assert "only 0 of this sample's 10" in run_failing_cli("trust", image_directory / "new.png", *options)

    first_row, *other_rows = read_rows(sheet_path)
    for rows, cause in (
        (other_rows, "some were removed"),
        ([first_row | {"key": "k1"}, *other_rows], "row 2, column 'key'"),
        ([first_row | {"sample": "kaaaa"}, *other_rows], "'sample' has been edited"),
    ):
        write_sheet_rows(sheet_path, rows)
        assert cause in run_failing_cli("trust", image_directory, *options)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_sheet_of_another_concept_is_rejected(
    is_legacy,
    color_directory,
    save_color_concept,
    get_color_concept,
    model_directory,
    pipeline,
    run_cli,
    run_failing_cli,
    tmp_path,
):
    """Every image of this small directory is in the sample of both concepts."""
    sheet_path, html_path = tmp_path / "marks.csv", tmp_path / "sample.html"
    command = (
        "trust",
        color_directory,
        "--marks",
        sheet_path,
        "--html",
        html_path,
        "--model",
        model_directory,
        "--json",
        "--concept",
    )
    run_cli(*command, save_color_concept("red"))
    original_html = html_path.read_bytes()
    if is_legacy:  # the columns that release 0.3.0 wrote
        library = latentlang.Library(color_directory, pipeline)
        rows = [row | {"key": f"k{library.get_digest(row['query'])[:8].hex()}"} for row in read_rows(sheet_path)]
        write_sheet_rows(sheet_path, [{name: row[name] for name in ("number", "query", "fits", "key")} for row in rows])
    fill_sheet(sheet_path)
    assert "concept" in run_failing_cli(*command, save_color_concept("green"))
    assert html_path.read_bytes() == original_html
    renamed_concept = save_color_concept("red", "renamed")
    assert json.loads(run_cli(*command, renamed_concept)) == compute_expected_estimate(
        color_directory, get_color_concept("red"), pipeline, 40
    )


def test_saved_estimate_keeps_its_json_keys(tmp_path):
    _, estimate = draw_and_estimate(np.array([2.0, -2.0]), [True, False])
    saved = estimate.to_dict()
    assert list(saved) == ["precision", "missed", "recall", "hits", "images", "marks", "concept"]
    assert saved["precision"] == {"value": 1, "low": 1, "high": 1}
    (tmp_path / "estimate.json").write_text(json.dumps(saved))
    assert PrecisionRecallEstimate.load(tmp_path / "estimate.json") == estimate
