"""The `find-photos` study, its metrics, and the labeled image sets that it reads."""

import json

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import write_rows
from sklearn.metrics import average_precision_score, f1_score

from latentlang.data.labeled_images import load_labeled_images
from latentlang.studies.search_simulation import compute_average_precision, compute_binary_f1, sample_with_prevalence

RED, GREEN, BLUE = (190, 0, 0), (0, 190, 0), (0, 0, 190)


def write_noisy_image(path, seed, color=(0, 0, 0)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(60, size=(4, 4, 3)) + color
    Image.fromarray(pixels.astype(np.uint8)).save(path)


@pytest.fixture
def run_study(get_trained_model, recipes, tmp_path, run_cli):
    """Return a function that runs the study on `tmp_path / "data"`, and returns its stdout and its results."""

    def run_with_overrides(**overrides):
        second_encoder = {key: recipes["prototype"][key] for key in ("backbone", "image_size")}
        settings = {"base": "find-photos", "model": str(get_trained_model("photos")), "second_encoder": second_encoder}
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(settings | overrides))
        stdout = run_cli(
            "study", tmp_path / "study.yaml", "--data", tmp_path / "data", "--output_dir", tmp_path / "out"
        )
        return stdout, json.loads((tmp_path / "out/results.json").read_text())

    return run_with_overrides


@given(st.lists(st.sampled_from([1, 0, -1]), min_size=2, max_size=20).filter(lambda labels: 1 in labels))
def test_metrics_match_sklearn_on_known_labels(labels):
    labels = np.array(labels)
    scores = np.random.default_rng(0).normal(size=len(labels))
    is_known = labels >= 0
    expected_average_precision = average_precision_score(labels[is_known], scores[is_known])
    assert compute_average_precision(scores, labels) == pytest.approx(expected_average_precision)
    assert compute_binary_f1(scores > 0, labels) == pytest.approx(f1_score(labels[is_known], scores[is_known] > 0))


@pytest.mark.parametrize(
    ("prevalence", "expected_counts"), [(0.05, (5, 95)), (0.5, (18, 18)), (0.9, (18, 2)), (0.0, (0, 95))]
)
def test_sampled_subset_has_requested_prevalence(prevalence, expected_counts):
    labels = np.array([1] * 18 + [0] * 95 + [-1] * 9)
    sampled_labels = labels[sample_with_prevalence(labels, prevalence, 500, np.random.default_rng(0))].tolist()
    assert (sampled_labels.count(1), sampled_labels.count(0)) == expected_counts
    assert -1 not in sampled_labels


def test_caption_word_is_positive_where_majority_of_captions_use_it(tmp_path):
    captions = {"a": ["dogs jump", "a dog", "it jumps"], "b": ["the dog", "Dog jumping", "snow"], "c": ["jumped"] * 3}
    for name in captions:
        write_noisy_image(tmp_path / "images" / f"{name}.png", 0)
    rows = [f"{name}.png,{text}" for name, texts in captions.items() for text in texts]
    (tmp_path / "captions.txt").write_text("\n".join(["image,caption", *rows]))

    dog, jump = load_labeled_images(tmp_path, shots=1).concepts

    assert dog.name == "dog"
    assert dog.labels.tolist() == [1, 1, 0]
    assert jump.labels.tolist() == [1, -1, 1]


def test_study_samples_examples_from_train_and_searches_test(run_study, tmp_path):
    for class_index, color in enumerate([RED, GREEN, BLUE]):
        for seed in range(12):
            split_name = "train" if seed < 5 else "test"
            write_noisy_image(tmp_path / "data" / split_name / "all" / f"<{class_index}>" / f"{seed}.png", seed, color)

    stdout, results = run_study(sortings=1, searches=2)

    assert "better cosine" in stdout
    assert (results["images"], results["concepts"]) == (21, 3)
    assert results["measures"]["ap"]["value"] > 0.95
    assert "&lt;1&gt;" in (tmp_path / "out/report.html").read_text()
    assert str(tmp_path.parent) not in json.dumps(results)


def test_study_reads_boxes_and_treats_unsure_labels_as_unknown(run_study, tmp_path):
    rows = []
    for index in range(17):
        category, color = [("red", RED), ("blue", BLUE)][index % 2]
        write_noisy_image(tmp_path / "data" / f"{index}.png", index, color)
        rows.append({"file_name": f"{index}.png", "objects": {"bbox": [[0, 0, 4, 4]], "category": [category]}})
    rows[-1] = {"file_name": "16.png", "unsure": ["red"]}
    write_rows(tmp_path / "data/metadata.jsonl", rows)

    blue, red = load_labeled_images(tmp_path / "data").concepts
    assert red.labels[-3:].tolist() == [1, 0, -1]
    assert blue.labels[-3:].tolist() == [0, 1, 0]
    assert red.boxes[0] == [[0, 0, 4, 4]]

    _, results = run_study(searches=1)
    assert results["measures"]["ap_boxes"]["worst"] > 0.9
    assert results["measures"]["f1_share_50"]["worst_concept"] in ("red", "blue")
