"""The `few-shot-paper` and `few-shot-ablations` studies, their statistics, and the cache of runs."""

import json
import re

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from latentlang.studies.ablations import corrupt_descriptions
from latentlang.studies.few_shot import compute_accuracy_difference, summarize_accuracy
from latentlang.studies.paper import combine_claim_statuses, evaluate_difference_claim, evaluate_drift_claim
from latentlang.training.trainer import Trainer

SMALL_PAPER_SETTINGS = {
    "systems": {
        "L3": {"recipe": "l3-vgg16", "least_seeds": 2},
        "<b>again</b>": {"recipe": "l3-vgg16"},
        "retrieval": {"weights": "<b>again</b>", "settings": {"method": "retrieval"}},
        "oracle": {"weights": "<b>again</b>", "oracle": True},
        "sum": {"recipe": "l3-vgg16", "settings": {"fusion": "sum", "max_steps": 5}},
    },
    "tables": [
        {"title": "One", "chart": True, "rows": {"L3": 70.13, "<b>again</b>": None, "oracle": 75}},
        {"title": "Two", "metric": "bleu_2", "rows": {"retrieval": 45}},
    ],
    "claims": [{"claim": "Twins", "matches": [["<b>again</b>", "<b>again</b>"]]}, {"claim": "Drift", "drifts": True}],
    "signs": {"system": "sum", "image": [1] * 5, "description": [0] * 5},
    "examples_from": "L3",
}
SINGLE_STEP_SYSTEMS = {
    "LSL": {"recipe": "lsl-vgg16", "settings": {"max_steps": 1, "eval_strategy": "no", "save_strategy": "no"}}
}


@pytest.fixture
def build_study_command(recipes, shapeworld, tmp_path):
    """Return a function that gives the CLI arguments of a built-in study, with overrides and tiny models."""
    tiny_settings = {}
    for name in ("l3", "lsl", "relational"):
        settings = dict(recipes[name])
        tiny_settings[settings.pop("recipe")] = settings

    def build_command(base, **overrides):
        study_path = tmp_path / "study.yaml"
        study_path.write_text(yaml.safe_dump({"base": base, "settings": tiny_settings, **overrides}, sort_keys=False))
        return "study", study_path, "--data", shapeworld, "--output_dir", tmp_path / "out"

    return build_command


def count_cached_runs(output_directory):
    return len(list((output_directory / "runs").glob("[!.]*")))


def test_interrupted_paper_study_resumes_and_matches_evaluate_command(
    build_study_command, run_cli, shapeworld, tmp_path, monkeypatch
):
    step_count = 0
    original_training_step = Trainer.training_step

    def count_and_interrupt_step(*args, **kwargs):
        nonlocal step_count
        step_count += 1
        if step_count == 7:  # just after the second model's first checkpoint
            raise KeyboardInterrupt
        return original_training_step(*args, **kwargs)

    monkeypatch.setattr(Trainer, "training_step", count_and_interrupt_step)
    command = build_study_command("few-shot-paper", **SMALL_PAPER_SETTINGS)
    with pytest.raises(SystemExit):
        run_cli(*command)
    assert "2 claims" in run_cli(*command)
    assert step_count == 4 + 4 + 5 + 1  # three distinct models, and the interrupted step

    results = json.loads((tmp_path / "out/results.json").read_text())
    systems = results["systems"]
    assert [run["recipe"]["seed"] for run in systems["L3"]["runs"]] == [42, 1]
    assert results["seed_spread"] == pytest.approx(np.std(systems["L3"]["accuracy"]["by_seed"], ddof=1))
    assert [entry["progress"] for entry in results["signs"]["ours"]] == [0.2, 0.4, 0.6, 0.8, 1]
    for name, flags in (("<b>again</b>", []), ("retrieval", []), ("oracle", ["--oracle"])):
        model_directory = tmp_path / "out/runs" / systems[name]["runs"][0]["id"]
        split_metrics = json.loads(run_cli("evaluate", model_directory, "--data", shapeworld, "--json", *flags))
        correct_count = sum(metrics["accuracy"] * metrics["samples"] for metrics in split_metrics.values())
        assert systems[name]["accuracy"]["value"] == pytest.approx(correct_count / 20)

    report_html = (tmp_path / "out/report.html").read_text()
    assert "data:image/svg" in report_html
    assert "Table 7" in report_html
    assert "<b>" not in report_html
    assert not re.search(r"https?://", report_html)


def test_ablations_train_default_condition_once_per_seed(build_study_command, run_cli, tmp_path):
    factors = {"episodes": [20, 5000], "shots": [1, 8], "language": ["colour words only"]}

    run_cli(*build_study_command("few-shot-ablations", systems=SINGLE_STEP_SYSTEMS, **factors), "--seeds", 3, 4)

    results = json.loads((tmp_path / "out/results.json").read_text())
    levels = {factor: [point["at"] for point in results[factor]] for factor in factors}
    assert levels == {"episodes": [20, 48], "shots": [1, 4], "language": ["whole", "colour words only"]}
    assert len(results["shots"][0]["systems"]["LSL"]["by_seed"]) == 2
    assert count_cached_runs(tmp_path / "out") == 4 * 2


def test_source_change_invalidates_cached_runs(build_study_command, run_cli, tmp_path, monkeypatch):
    command = build_study_command("few-shot-ablations", systems=SINGLE_STEP_SYSTEMS, episodes=[], shots=[], language=[])
    for checksum, expected_run_count in (("old", 1), ("old", 1), ("new", 2)):
        monkeypatch.setattr("latentlang.studies.base._compute_source_checksum", lambda checksum=checksum: checksum)
        run_cli(*command)
        assert count_cached_runs(tmp_path / "out") == expected_run_count


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"examples_from": "L4"}, "no system named 'L4'"),
        ({"systems": {"L3": {"recipe": "l3-vgg16", "setings": {}}}}, "systems: L3: setings"),
        ({"systems": {"L3": {"recipe": "bow"}}}, "not a few-shot recipe"),
        ({"settings": {"l3-vg16": {}}}, "Unknown recipe 'l3-vg16'"),
        ({"examples_from": "LSL"}, "LSL generates no descriptions"),
        ({"systems": {"L3": {"weights": "L3"}}}, "a system with a recipe"),
    ],
)
def test_invalid_settings_are_reported_before_training(
    build_study_command, run_failing_cli, tmp_path, overrides, expected_message
):
    assert expected_message in run_failing_cli(*build_study_command("few-shot-paper", **overrides))
    assert not (tmp_path / "out").exists()


def test_color_corruptions_keep_or_remove_color_words():
    descriptions = ["A red cross is below a Blue shape.", "a circle is above a square ."]
    assert corrupt_descriptions(descriptions, "colour words only", ["red", "blue"]) == ["red blue", "-"]
    assert corrupt_descriptions(descriptions, "no colour words", ["red", "blue"])[0] == "a cross is below a shape"
    with pytest.raises(ValueError, match="color_words"):
        corrupt_descriptions(descriptions, "no colour words", ["rojo"])


def test_shuffled_words_are_a_permutation():
    descriptions = ["A red cross is below a Blue shape.", "a circle is above a square ."]
    original_words = descriptions[1].split()[:-1]
    shuffled_words = corrupt_descriptions(descriptions, "shuffled words", [])[1].split()
    assert shuffled_words != original_words
    assert sorted(shuffled_words) == sorted(original_words)


def test_shuffled_descriptions_are_a_permutation():
    descriptions = list("abcdef")
    shuffled_descriptions = corrupt_descriptions(descriptions, "shuffled descriptions", [])
    assert shuffled_descriptions != descriptions
    assert sorted(shuffled_descriptions) == descriptions


@pytest.mark.parametrize("seed_count", [1, 3])
def test_seed_variance_limits_false_positives_for_equal_systems(seed_count):
    rng = np.random.default_rng(0)
    trials = rng.random((300, 3, 3, 2000)) < rng.normal(0.7, 0.02, (300, 3, 3, 1))  # trial, system, seed, episode
    statuses_with_variance = [
        evaluate_difference_claim(compute_accuracy_difference(first[:seed_count], second[:seed_count], baseline))
        for first, second, baseline in trials
    ]
    statuses_without_variance = [
        evaluate_difference_claim(compute_accuracy_difference(first[:1], second[:1], None))
        for first, second, _ in trials
    ]
    assert statuses_with_variance.count("within error") > 265 > statuses_without_variance.count("within error")


@given(st.floats(-0.1, 0.1), st.floats(0.001, 0.05))
def test_superiority_is_antisymmetric_and_implies_non_inferiority(value, half_width):
    difference = {"low": value - half_width, "high": value + half_width}
    reversed_difference = {"low": -value - half_width, "high": -value + half_width}
    is_superior = evaluate_difference_claim(difference) == "holds"
    non_inferiority_status = evaluate_difference_claim(difference, margin=0.02)
    assert is_superior == (evaluate_difference_claim(reversed_difference) == "fails")
    assert not is_superior or non_inferiority_status == "holds"
    assert (non_inferiority_status == "fails") == (value + half_width < -0.02)


@pytest.mark.parametrize(("description_rate", "expected"), [(0, "holds"), (0.5, "fails")])
def test_drift_claim_requires_opposite_signs(description_rate, expected):
    assert evaluate_drift_claim({"image": 0.93, "description": description_rate}) == expected


def test_combined_claim_has_worst_status():
    assert combine_claim_statuses(["holds", "within error"]) == "within error"
    assert combine_claim_statuses(["within error", "fails"]) == "fails"


def test_clustering_by_concept_widens_intervals():
    is_correct = np.repeat([[1, 1, 1, 0]], 100, 1).astype(bool)
    concepts = sorted("abcd" * 100)
    independent = summarize_accuracy(is_correct, None)
    clustered = summarize_accuracy(is_correct, concepts)
    assert clustered["high"] - clustered["low"] > 5 * (independent["high"] - independent["low"])
    assert compute_accuracy_difference(is_correct, ~is_correct, None)["low"] > 0
    assert compute_accuracy_difference(is_correct, ~is_correct, None, concepts)["low"] < 0
