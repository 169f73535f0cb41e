"""Training and predicting with the document models, end to end."""

import json

import pandas as pd
import pytest
from PIL import Image
from samples import DOCUMENT_MODELS, write_documents, write_rows
from transformers import pipeline

import latentlang
from latentlang.evaluation.evaluate import encode_split, predict_split
from latentlang.models.auto import load_model


@pytest.mark.parametrize("name", DOCUMENT_MODELS)
def test_evaluation_pipeline_and_cli_agree_at_any_batch_size(name, get_trained_model, documents, run_cli):
    model_directory = get_trained_model(name)
    model, processor = load_model(model_directory)
    dataset = latentlang.load_documents(documents)["test"]
    expected = [pytest.approx(row, abs=1e-4) for row in predict_split(encode_split(dataset, model, processor))]

    classifier = pipeline("document-classification", model=model_directory)
    assert [classifier(row) for row in dataset.remove_columns("label")] == expected
    output = run_cli("predict", model_directory, "--data", documents / "test.jsonl", "--json")
    assert [json.loads(line) for line in output.splitlines()] == expected
    assert 0 < classifier({"text": "", "images": [Image.new("L", (9, 9))]})["score"] <= 1


@pytest.mark.parametrize(("feature", "step_count"), [("bow", 0), ("sent2vec", 30), ("bert", 30)])
def test_each_text_feature_learns_the_topics(feature, step_count, documents, tmp_path):
    settings = {"text_features": [feature], "pretraining_steps": step_count}
    assert latentlang.train("bow", documents, output_dir=str(tmp_path), **settings)["test"]["micro_f1"] == 1


@pytest.mark.parametrize("name", ["documents", "vlbert"])
def test_model_learns_from_images_alone(name, recipes, tmp_path):
    data = write_documents(tmp_path / "data", is_text_informative=False)
    overrides = {"max_steps": 200, "eval_steps": 200, "learning_rate": 0.003} if name == "vlbert" else {}
    settings = recipes[name] | overrides
    results = latentlang.train(data=data, output_dir=str(tmp_path / "model"), inputs="images", **settings)
    assert results["test"]["micro_f1"] > 0.9


def test_majority_baseline_counts_unseen_class_as_error(tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"text": "x", "label": label} for label in "abb"])
    write_rows(tmp_path / "test.jsonl", [{"text": "y", "label": label} for label in "abbz"])
    assert latentlang.train("majority", tmp_path, output_dir=str(tmp_path / "model"))["test"]["micro_f1"] == 0.5


@pytest.mark.parametrize("multi_label", [None, False])
def test_multiple_labels_are_predicted_unless_multi_label_is_false(multi_label, tmp_path):
    rows = [{"text": " ".join(labels), "label": list(labels)} for labels in ["a", "b", "c", "ab", "bc"] * 4]
    write_rows(tmp_path / "train.jsonl", rows)
    latentlang.train("bow", tmp_path, output_dir=str(tmp_path / "model"), multi_label=multi_label)
    classifier = pipeline("document-classification", model=tmp_path / "model")
    labels = [prediction["label"] for prediction in classifier(["a", "a b"])]
    if multi_label is None:
        assert list(map(sorted, labels)) == [["a"], ["a", "b"]]
    else:
        assert labels in (["a", "a"], ["a", "b"])


def test_text_over_character_limit_is_rejected(get_trained_model):
    with pytest.raises(ValueError, match="exceeds the limit"):
        pipeline("document-classification", model=get_trained_model("majority"))("a" * 2_000_001)


def test_labels_that_differ_only_in_case_are_rejected(run_failing_cli, tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"text": "a", "label": label} for label in ("1.1", "1.10", "Bird", "bird")])
    message = run_failing_cli("train", "majority", "--data", tmp_path, "--output_dir", tmp_path / "model")
    assert "'Bird' and 'bird'" in message


def test_pipeline_accepts_column_aliases_and_missing_values(get_trained_model, documents):
    classifier = pipeline("document-classification", model=get_trained_model("bow-sift"))
    image = documents / "images/test0-0.png"
    expected = classifier({"text": "apple", "images": [image]})
    assert classifier({"title": pd.NA, "Text": "apple", "image": image}) == expected
    assert classifier("apple") != expected
