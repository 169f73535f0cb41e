"""The `do-images-help` study: its conclusion, its recommendation, and the pooling of languages."""

import json
import re
import shlex

import numpy as np
import pytest
import yaml
from PIL import Image
from samples import write_documents, write_rows

from latentlang.data.tables import TableOptions
from latentlang.studies.document_folds import load_folds_by_language, pool_translations
from latentlang.studies.image_gain_report import build_recommendation, classify_image_effect
from latentlang.training.recipe_catalog import list_recipe_names

SPLIT_SIZES = (("train", 45), ("validation", 9), ("test", 45))


@pytest.fixture
def run_study(recipes, tmp_path, run_cli):
    """Return a function that runs the study with one tiny system, and returns its results."""
    tiny_settings = {key: value for key, value in recipes["documents"].items() if key != "recipe"}

    def run_with_overrides(data, min_test_size=2000, **system_overrides):
        system = {"name": "<b>tiny</b>", "recipe": "documents", "settings": tiny_settings, **system_overrides}
        settings = {"study": "images", "shares": [0.5], "folds": 2, "least_test": min_test_size, "systems": [system]}
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(settings))
        run_cli("study", tmp_path / "study.yaml", "--data", data, "--output_dir", tmp_path / "out")
        return json.loads((tmp_path / "out/results.json").read_text())

    return run_with_overrides


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.iterdir()}


def test_informative_images_help_and_second_call_reuses_cached_runs(run_study, tmp_path):
    for language in ("en", "fi"):
        write_documents(tmp_path / "data" / language, SPLIT_SIZES, is_text_informative=False)
    options = {"min_test_size": 45, "curve": True, "images_only": True}

    results = run_study(tmp_path / "data", **options)

    assert results["verdict"] == "help"
    assert results["shuffled"] < 0.6 < 0.9 < results["joint"]
    assert list(results["languages"]) == ["en", "fi"]
    assert [result["documents"] for result in results["languages"].values()] == [30, 30]  # without train overlap
    assert results["documents"] == 30  # a test document and its translation count once

    report_html = (tmp_path / "out/report.html").read_text()
    assert "<h1>Use the images.</h1>" in report_html
    assert "data:image/svg" in report_html
    assert "data:image/jpeg" in report_html
    assert "<b>" not in report_html
    assert not re.search(r"https?://", report_html)

    modification_times = get_modification_times(tmp_path / "out/runs")
    assert run_study(tmp_path / "data", **options) == results
    assert get_modification_times(tmp_path / "out/runs") == modification_times


def test_uninformative_images_give_no_evidence_and_text_only_command(run_study, tmp_path, run_cli):
    results = run_study(write_documents(tmp_path / "data", SPLIT_SIZES, are_images_informative=False))

    assert results["verdict"] == "no evidence"
    assert results["gain"]["detectable"] > 0
    assert results["documents"] == 97  # cross-validation tests the distinct documents of all splits
    assert [row["images"] for row in results["languages"]["data"]["by_image_count"]] == [0, 1, 2]

    run_cli(*shlex.split(results["advice"]["command"])[1:], "--output_dir", tmp_path / "model")
    assert json.loads((tmp_path / "model/config.json").read_text())["inputs"] == ["title", "text"]


@pytest.mark.parametrize(
    ("document_count", "gain", "expected"),
    [
        (400, {"difference": 0.03, "high": 0.07, "detectable": 0.06}, {"action": "label more", "more_documents": 1200}),
        (4000, {"difference": 0.0, "high": 0.01, "detectable": 0.015}, {"action": "drop the images"}),
        (250, {"difference": 0.0, "high": 0.0, "detectable": 0.16}, {"action": "label more"}),
        (40, {"difference": 0.0, "high": 0.0, "detectable": 0.2}, {"action": "label more", "more_documents": 4000}),
    ],
)
def test_recommendation_without_evidence_depends_on_statistical_power(document_count, gain, expected):
    recommendation = build_recommendation({"verdict": "no evidence", "documents": document_count, "gain": gain})
    assert recommendation.items() >= expected.items()


@pytest.mark.parametrize(
    ("gain", "p_value", "gain_over_shuffled", "expected"),
    [
        (0.1, 0.01, 0.1, "help"),
        (0.1, 0.01, 0, "no evidence"),
        (0.1, 0.06, 0.1, "no evidence"),
        (-0.1, 0.01, 0.1, "hurt"),
    ],
)
def test_images_help_only_if_gain_is_significant_and_exceeds_control(gain, p_value, gain_over_shuffled, expected):
    effect = classify_image_effect({"difference": gain, "p_value": p_value}, {"difference": gain_over_shuffled})
    assert effect == expected


@pytest.mark.parametrize("name", list_recipe_names(studies=True))
def test_built_in_study_passes_validation_and_reports_missing_data(name, run_failing_cli, tmp_path):
    assert "no such file" in run_failing_cli("study", name, "--data", "missing", "--output_dir", tmp_path)


def write_language(directory, label_seed, has_ids, image_seed):
    """Write 30 documents with random labels and random images."""
    directory.mkdir(parents=True)
    labels = np.random.default_rng(label_seed).choice(["a", "b"], 30)
    image_rng = np.random.default_rng(image_seed)
    rows = []
    for index, label in enumerate(labels):
        pixels = image_rng.integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(pixels).resize((32, 32), Image.NEAREST).save(directory / f"{index}.png")
        row = {"text": f"{directory.name}{index}", "images": f"{index}.png", "label": label}
        rows.append(row | ({"id": index + 1} if has_ids else {}))
    write_rows(directory / "train.jsonl", rows)


@pytest.mark.parametrize(
    ("has_ids", "label_seed", "image_seed", "expected_unit_count", "expected_group_count"),
    [
        pytest.param(True, 0, 1, 30, 30, id="translations"),
        pytest.param(False, 0, 1, 60, 60, id="no ids"),
        pytest.param(True, 1, 1, 60, 60, id="coincident ids"),
        pytest.param(False, 0, 0, 60, 30, id="no ids, shared images"),
    ],
)
def test_only_translations_are_pooled(
    has_ids, label_seed, image_seed, expected_unit_count, expected_group_count, tmp_path
):
    write_language(tmp_path / "en", 0, has_ids, 0)
    write_language(tmp_path / "fi", label_seed, has_ids, image_seed)
    folds_by_language = load_folds_by_language(tmp_path, TableOptions(), fold_count=2, min_test_size=2000)

    units, groups = pool_translations(folds_by_language)

    assert (len(set(units)), len(set(groups))) == (expected_unit_count, expected_group_count)
