"""Parsing of the columns of a document table."""

import datasets
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import write_rows

from latentlang.data.columns import get_column_values, parse_list_cell
from latentlang.data.documents import load_documents


def test_label_text_and_missing_images_are_equal_in_every_format(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "train.csv").write_text("ID;Text;Images;Label\n7;one;a.png;1.10\n8;;NaN;1.1|0\n")
    (tmp_path / "validation.jsonl").write_text(
        '{"id": 7, "text": "one", "images": "a.png", "label": 1.10}\n'
        '{"id": 8, "text": null, "images": NaN, "label": [1.1, 0]}\n'
    )
    columns = {"id": [7, 8], "text": ["one", None], "images": [["a.png"], None], "label": [["1.10"], ["1.1", "0"]]}
    pandas.DataFrame(columns).to_parquet(tmp_path / "test.parquet")
    image_cell = {"bytes": None, "path": str(tmp_path / "a.png")}
    expected = {
        "id": ["7", "8"],
        "title": ["", ""],
        "text": ["one", ""],
        "images": [[image_cell], []],
        "label": columns["label"],
    }
    actual = [split.remove_columns("origin").data.to_pydict() for split in load_documents(tmp_path).values()]
    assert actual == [expected] * 3


def test_class_label_column_is_decoded_to_names(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features).to_parquet(tmp_path / "train.parquet")
    assert get_column_values(load_documents(tmp_path)["train"], "label") == [["yes"], ["no"]]


def test_class_label_list_is_decoded_to_names(tmp_path):
    label_feature = datasets.List(datasets.ClassLabel(names=["x", "y"]))
    features = datasets.Features(text=datasets.Value("string"), label=label_feature)
    datasets.Dataset.from_dict({"text": ["a"], "label": [[1, 0]]}, features).to_parquet(tmp_path / "train.parquet")
    assert get_column_values(load_documents(tmp_path)["train"], "label") == [["y", "x"]]


def test_single_class_is_rejected_until_a_second_train_file_adds_one(tmp_path, run_cli, run_failing_cli):
    write_rows(tmp_path / "train.jsonl", [{"text": "pear", "label": "fruit"}] * 3)
    write_rows(tmp_path / "test.jsonl", [{"text": "a saw", "label": "tool"}])
    train_command = ("train", "bow", "--data", tmp_path, "--output_dir", tmp_path / "model")
    assert "needs two classes" in run_failing_cli(*train_command)
    write_rows(tmp_path / "train_2.jsonl", [{"text": "saw", "label": "tool"}] * 3)
    assert "micro-F1: 100.0%" in run_cli(*train_command)


@pytest.mark.parametrize("command", ["evaluate", "predict"])
def test_image_model_requires_the_images_column(command, get_trained_model, tmp_path, run_failing_cli):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "pear", "label": "fruit"}])
    assert "no column 'images'" in run_failing_cli(command, get_trained_model("documents"), "--data", path)


def test_error_lists_malformed_row_and_empty_label(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"text": "a", "label": ""}\n\n{"text": \n')
    with pytest.raises(ValueError, match=r"train.jsonl, row 1, column 'label': the label is empty\n.*row 3: malformed"):
        load_documents(tmp_path)


def test_unbalanced_quotes_do_not_join_tsv_rows(tmp_path):
    texts = ['"I said hello', '"Jaws" is a film', 'she said bye"']
    (tmp_path / "train.tsv").write_text("text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
    assert get_column_values(load_documents(tmp_path)["train"], "text") == texts


@given(st.lists(st.text(min_size=1).filter(str.strip), max_size=4))
def test_list_and_array_reprs_round_trip(items):
    assert parse_list_cell(str(items)) == parse_list_cell(str(np.array(items, object))) == items


def test_column_aliases_are_read_and_identify_the_header(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "test.csv").write_text("image,labels\na.png,photo\na.png,text\n")
    documents = load_documents(tmp_path)["test"]
    assert get_column_values(documents, "label") == [["photo"], ["text"]]
    assert all(get_column_values(documents, "images"))


def test_json_keys_that_differ_in_case_are_merged_unless_a_row_has_both(tmp_path):
    rows = [{"text": "one", "label": "a"}, {"Text": "two", "label": "b"}]
    write_rows(tmp_path / "train.jsonl", rows)
    assert get_column_values(load_documents(tmp_path)["train"], "text") == ["one", "two"]
    write_rows(tmp_path / "train.jsonl", [*rows, {"text": "three", "Text": "four", "label": "a"}])
    with pytest.raises(ValueError, match="differ only in case"):
        load_documents(tmp_path)
