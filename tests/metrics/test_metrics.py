import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from latentlang.metrics.classification import (
    Accuracy,
    CalibrationError,
    MicroF1,
    compute_class_scores,
    compute_paired_difference,
    count_label_matches,
)
from latentlang.metrics.descriptions import Bleu, ShapeWorldDescriptions


def test_accuracy_interval_matches_scipy_wilson_interval():
    low, high = binomtest(17, 20).proportion_ci(method="wilson")
    result = Accuracy().compute(predictions=[1] * 20, references=[1] * 17 + [0] * 3)
    assert result == pytest.approx({"accuracy": 0.85, "accuracy_low": low, "accuracy_high": high})


def test_grouped_interval_keeps_coverage_when_groups_differ_in_difficulty():
    rng, groups = np.random.default_rng(0), list("abcdefghij") * 30
    coverage_counts = {True: 0, False: 0}
    for _ in range(60):
        is_correct = rng.random(300) < np.tile(rng.beta(3, 1, 10), 30)
        for is_grouped in coverage_counts:
            options = {"groups": groups} if is_grouped else {}
            result = Accuracy().compute(predictions=is_correct.astype(int), references=[1] * 300, **options)
            coverage_counts[is_grouped] += result["accuracy_low"] < 0.75 < result["accuracy_high"]
    assert coverage_counts[True] >= 53 and coverage_counts[False] < 45


def test_calibration_error_weights_bins_by_size():
    result = CalibrationError().compute(predictions=[0.25] * 4 + [1.0], references=[1, 1, 0, 0, 1])
    assert result["calibration_error"] == pytest.approx(0.8 * 0.25)


def test_bleu_clips_repeats_and_penalizes_brevity():
    penalty = math.exp(1 - 5 / 4)
    result = Bleu().compute(predictions=["a red red cross"], references=["a red cross is here"])
    assert result == pytest.approx({"bleu_1": penalty * 3 / 4, "bleu_2": penalty * 2 / 3})


def test_reversed_relation_has_same_meaning_and_general_description_is_only_true():
    scene = [
        {"shape": "cross", "color": "red", "x": 0.5, "y": 0.9},
        {"shape": "square", "color": "blue", "x": 0.5, "y": 0.2},
    ]
    predictions = [
        "a square is above a red cross .",
        "a shape is below a square .",
        "a cross is above a square .",
        "a a .",
    ]
    result = ShapeWorldDescriptions().compute(
        predictions=predictions, references=["a red cross is below a square ."] * 4, support_scenes=[[scene]] * 4
    )
    assert result == {"well_formed": 0.75, "same_meaning": 0.25, "true_of_support": 0.5}


@given(st.lists(st.tuples(*[st.lists(st.sampled_from(["0", "9", "1.1", "1.10"]), unique=True)] * 2), min_size=1))
@example([([], ["9"]), (["0"], ["0"])])
@example([([], [])])
def test_micro_f1_equals_scikit_learn(pairs):
    predictions, references = map(list, zip(*pairs, strict=True))
    binarize = MultiLabelBinarizer(classes=["0", "9", "1.1", "1.10"]).fit_transform
    expected = f1_score(binarize(references), binarize(predictions), average="micro", zero_division=0)
    assert MicroF1().compute(predictions=predictions, references=references)["micro_f1"] == pytest.approx(expected)


def test_class_scores_cover_predicted_and_true_classes():
    scores = compute_class_scores(predictions=[["a"], ["a", "c"], []], references=[["a"], ["b"], ["b"]])
    assert scores == {
        "a": {"precision": 0.5, "recall": 1, "f1": pytest.approx(2 / 3), "count": 1},
        "b": {"precision": 0, "recall": 0, "f1": 0, "count": 2},
        "c": {"precision": 0, "recall": 0, "f1": 0, "count": 0},
    }


def test_class_scores_accept_a_single_class():
    scores = compute_class_scores(predictions=[["a"], []], references=[["a"], ["a"]])
    assert scores == {"a": {"precision": 1, "recall": 0.5, "f1": pytest.approx(2 / 3), "count": 2}}


def create_counts(is_correct):
    return count_label_matches([["a" if value else "b"] for value in is_correct], [["a"]] * len(is_correct))


def test_paired_test_matches_exact_sign_test():
    result = compute_paired_difference(
        create_counts([0] * 14 + [1] * 5 + [1] * 81), create_counts([1] * 14 + [0] * 5 + [1] * 81)
    )
    assert result["difference"] == pytest.approx(0.09)
    assert result["p_value"] == pytest.approx(binomtest(14, 19).pvalue, abs=0.01)
    assert (result["low"], result["high"]) == pytest.approx((0.006, 0.174), abs=0.015)


def test_paired_test_has_nominal_false_positive_rate_and_power():
    rng = np.random.default_rng(0)

    def compare_systems(gain):
        return compute_paired_difference(
            create_counts(rng.random(300) < 0.5), create_counts(rng.random(300) < 0.5 + gain)
        )

    null_results = [compare_systems(0) for _ in range(100)]
    assert np.mean([result["p_value"] < 0.05 for result in null_results]) <= 0.08
    assert 0.65 < np.mean([compare_systems(null_results[0]["detectable"])["p_value"] < 0.05 for _ in range(100)]) < 0.92


def test_duplicate_documents_change_neither_interval_nor_p_value():
    rng, groups = np.random.default_rng(0), np.arange(40).repeat(5)
    first, second = create_counts(rng.random(40) < 0.5), create_counts(rng.random(40) < 0.7)
    assert compute_paired_difference(first[groups], second[groups], groups) == pytest.approx(
        compute_paired_difference(first, second)
    )
    for correct_count in (25, 40):
        predictions = [["a" if group < correct_count else "b"] for group in groups]
        result = MicroF1().compute(predictions=predictions, references=[["a"]] * 200, groups=groups)
        expected = binomtest(correct_count, 40).proportion_ci(method="wilson")
        assert (result["micro_f1_low"], result["micro_f1_high"]) == pytest.approx(expected)
