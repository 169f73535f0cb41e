"""Metrics of document models, their exclusion of training data, and the output of `latentlang predict --data`."""

import csv
import json
from functools import partial

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import TOPICS, write_rows
from sklearn.metrics import f1_score, precision_recall_fscore_support
from transformers import pipeline

import latentlang
from latentlang.metrics.classification import compute_class_scores
from latentlang.models.linear_document.text_encoders import TransformerTextEncoder

ROWS = [
    {"text": f"own{index} {TOPICS[name].split()[index % 3]}", "label": name} for index in range(40) for name in TOPICS
]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    latentlang.train("bow", write_rows(directory / "all.jsonl", ROWS), output_dir=str(directory / "model"))
    return directory / "model"


@given(st.permutations(range(len(ROWS))), st.integers(30, len(ROWS)))
def test_split_assignment_is_invariant_to_order_subset_and_labels(tmp_path_factory, order, row_count):
    def load_assignments(rows):
        splits = latentlang.load_documents(write_rows(tmp_path_factory.mktemp("split") / "all.jsonl", rows))
        return {(text.lower(), name) for name, split in splits.items() for text in split["text"]}

    assignments = load_assignments([{"text": ROWS[row]["text"].upper(), "label": "x"} for row in order[:row_count]])
    assert len(assignments) == row_count and assignments <= load_assignments(ROWS)


def test_metrics_exclude_training_documents(model_directory, tmp_path, run_cli, run_failing_cli):
    def evaluate_rows(rows):
        data_path = write_rows(tmp_path / "new.jsonl", rows)
        return json.loads(run_cli("evaluate", model_directory, "--data", data_path, "--json"))["test"]

    splits = latentlang.load_documents(write_rows(tmp_path / "all.jsonl", ROWS))
    assert evaluate_rows(ROWS[::-1])["samples"] == len(splits["test"])
    copies = [{"text": text, "label": "wrong"} for text in splits["train"]["text"][:2]]
    metrics = evaluate_rows([*copies, *({"text": f"a new pear {index}", "label": "fruit"} for index in range(9))])
    assert (metrics["samples"], metrics["trained_on"], metrics["micro_f1"]) == (9, 2, 1)
    assert "trained on all 2" in run_failing_cli(
        "evaluate", model_directory, "--data", write_rows(tmp_path / "copies.jsonl", copies)
    )


def test_split_that_duplicates_train_is_not_scored(tmp_path, caplog):
    for split in ("train", "test"):
        write_rows(tmp_path / f"{split}.jsonl", ROWS)
    assert (
        latentlang.train("bow", tmp_path, output_dir=str(tmp_path / "model")) == {} and "all of its 120" in caplog.text
    )


def test_validation_labels_do_not_change_the_model(tmp_path):
    weights = []
    for name in ("fruit", "tool"):
        write_rows(tmp_path / "train.jsonl", ROWS)
        write_rows(tmp_path / "validation.jsonl", [{"text": f"pear {index}", "label": name} for index in range(20)])
        latentlang.train("bow", tmp_path, output_dir=str(tmp_path / name))
        weights.append((tmp_path / name / "model.safetensors").read_bytes())
    assert weights[0] == weights[1]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abc")), min_size=1, max_size=20))
def test_class_scores_match_scikit_learn(pairs):
    predictions, references = zip(*pairs, strict=True)
    scores = compute_class_scores([[label] for label in predictions], [[label] for label in references])
    expected = np.array(precision_recall_fscore_support(references, predictions, average=None, zero_division=0)).T
    assert np.array([list(row.values()) for row in scores.values()]) == pytest.approx(expected)


def test_top_k_and_threshold_filter_the_ranking(model_directory):
    classifier = pipeline("document-classification", model=model_directory)
    ranking = classifier("pear", top_k=None)
    assert sum(row["score"] for row in ranking) == pytest.approx(1) and ranking[0] == classifier("pear")
    assert classifier(["pear"], top_k=2) == [ranking[:2]] and classifier("pear", top_k=3, threshold=0.5) == ranking[:1]
    assert pipeline("document-classification", model=model_directory, threshold=0.9)("unheard of")["label"] is None


def test_explanation_has_top_words_and_image_share(model_directory, get_trained_model, documents):
    result = pipeline("document-classification", model=model_directory)(
        "Well, a Hammer and a pear; a saw.", explain=True
    )
    assert (result["label"], set(result["words"]), result["image_share"]) == ("tool", {"hammer", "saw"}, 0)
    classifier = pipeline("document-classification", model=get_trained_model("bow-sift"))
    assert classifier({"images": [documents / "images/test0-0.png"]}, explain=True)["image_share"] == 1


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_output_file_has_input_columns_and_predictions(suffix, model_directory, tmp_path, run_cli, run_failing_cli):
    rows = [
        {"Text": "pear", "note": "=1+1", "price": 1.5, "label": "original"},
        {"Text": ["bad"], "note": "x", "price": 2.5},
    ]
    data_path, output = write_rows(tmp_path / "new.jsonl", rows), tmp_path / f"out.{suffix}"
    for _ in range(2):
        with pytest.raises(SystemExit, match="1"):
            run_cli("predict", model_directory, "--data", data_path, "--output", output)
    if suffix == "csv":
        first, second = csv.DictReader(output.read_text("utf-8-sig").splitlines())
    else:
        frame = pandas.read_parquet(output) if suffix == "parquet" else pandas.read_json(output, lines=True)
        first, second = frame.to_dict("records")
    expected = {"note": "'=1+1", "price": "1.5"} if suffix == "csv" else {"note": "=1+1", "price": 1.5}
    assert first.items() >= (expected | {"Text": "pear", "label": "original", "predicted_label": "fruit"}).items()
    assert "row 2" in second["predicted_error"]
    assert "did not write" in run_failing_cli("predict", model_directory, "--data", data_path, "--output", data_path)


def test_numbers_that_do_not_round_trip_are_written_as_text(model_directory, tmp_path, run_cli):
    data_path = tmp_path / "new.jsonl"
    data_path.write_text('{"text": "pear", "price": 1.5}\n{"text": "saw", "price": 2.50}\n')
    run_cli("predict", model_directory, "--data", data_path, "--output", tmp_path / "out.parquet")
    assert pandas.read_parquet(tmp_path / "out.parquet")["price"].tolist() == ["1.5", "2.50"]


def test_csv_output_escapes_formulas_and_keeps_input_columns(model_directory, tmp_path, run_cli):
    formulas = ["=A1", "+A1", "-A1", "@SUM(A1)", "\t=A1"]
    rows = [{"text": "pear", "=note": cell, "predicted_label": "original"} for cell in [*formulas, "-1.5e3"]]
    run_cli(
        "predict", model_directory, "--data", write_rows(tmp_path / "new.jsonl", rows), "--output", tmp_path / "out.csv"
    )
    output_rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["'=note"] for row in output_rows] == [*(f"'{cell}" for cell in formulas), "-1.5e3"]
    assert (output_rows[0]["predicted_label"], output_rows[0]["new_predicted_label"]) == ("original", "fruit")


def test_macro_f1_matches_scikit_learn(model_directory, tmp_path, run_cli):
    pairs = [("pear", "fruit"), ("plum", "fruit"), ("apple", "tool"), ("saw", "tool")]
    data_path = write_rows(tmp_path / "new.jsonl", [{"text": text, "label": label} for text, label in pairs])
    expected = f1_score([label for _, label in pairs], ["fruit", "fruit", "fruit", "tool"], average="macro")
    metrics = json.loads(run_cli("evaluate", model_directory, "--data", data_path, "--json"))["test"]
    assert metrics["macro_f1"] == pytest.approx(expected)


def test_retraining_encodes_only_new_rows(recipes, tmp_path, monkeypatch, isolated_cache):
    original_forward = TransformerTextEncoder.forward
    batch_sizes = []

    def record_forward(encoder, input_ids):
        batch_sizes.append(len(input_ids))
        return original_forward(encoder, input_ids)

    monkeypatch.setattr(TransformerTextEncoder, "forward", record_forward)
    rows = [{"text": f"{'the ' * index}{name}", "label": name} for index in range(20) for name in ("pear", "saw")]
    settings = recipes["documents"] | {"label_names": False, "overwrite_output_dir": True}
    for size in (36, 40):
        batch_sizes.clear()
        latentlang.train(
            data=write_rows(tmp_path / "all.jsonl", rows[:size]), output_dir=str(tmp_path / "model"), **settings
        )
    assert sum(batch_sizes) == 4


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_escaped_cells_are_counted_and_unnamed_columns_are_kept(suffix, model_directory, tmp_path, run_cli, caplog):
    (tmp_path / "new.csv").write_text("text,,user,phone\npear,original,@bob,+44 20\nsaw,,ann,-5\n")
    output = tmp_path / f"out.{suffix}"
    run_cli("predict", model_directory, "--data", tmp_path / "new.csv", "--output", output)
    readers = {"csv": pandas.read_csv, "jsonl": partial(pandas.read_json, lines=True), "parquet": pandas.read_parquet}
    first_row = readers[suffix](output).iloc[0]
    escape = "'" if suffix == "csv" else ""
    assert list(first_row[["Unnamed: 1", "user", "phone"]]) == ["original", f"{escape}@bob", f"{escape}+44 20"]
    assert ("added to 2 cells" in caplog.text and ".jsonl or .parquet" in caplog.text) == (suffix == "csv")
