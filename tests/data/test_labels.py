"""Parsing of labels in the export formats of annotation tools and data frames."""

import csv
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import write_rows

import latentlang
from latentlang.data.columns import get_column_values

EXPECTED_LABELS = [["fruit"], ["tool"], ["fruit", "tool"], ["rare", "tool"]]
LIST_FORMATTERS = {
    "doccano": "#".join,
    "label_studio": lambda labels: json.dumps({"choices": labels}),
    "python_dict": lambda labels: str({"choices": labels}),
    "python_tuple": lambda labels: str(tuple(labels)),
    "python_set": lambda labels: str(set(labels)),
    "r_vector": lambda labels: f"c({json.dumps(labels)[1:-1]})",
}


def write_label_cells(directory, cells):
    with (directory / "train.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [(f"text {index}", cell) for index, cell in enumerate(cells)]
        csv.writer(file).writerows([("text", "label"), *rows])
    return directory


def load_labels(source):
    return get_column_values(latentlang.load_documents(source)["train"], "label")


def load_json_labels(directory, cells):
    write_rows(directory / "train.jsonl", [{"text": "a", "label": cell} for cell in cells])
    return load_labels(directory)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[0, 1, 0], [1, 0, 1]], [["1"], ["0", "2"]]),
        (["[0.0, 1.0]", "[1.0, 1.0]"], [["1"], ["0", "1"]]),
        ([[True, False], [False, True]], [["0"], ["1"]]),
        ([[0, 1, 0], [0, 0, 0]], [["1"], ["(none)"]]),
        ([[0], [0, 1], [1]], [["0"], ["0", "1"], ["1"]]),
        ([1.0, 1, "2.00"], [["1"], ["1"], ["2"]]),
        (["1.0", "1.10"], [["1.0"], ["1.10"]]),
        (["fruit", "tool", '["fruit, tool"]', "fruit bat"], [["fruit"], ["tool"], ["fruit, tool"], ["fruit bat"]]),
    ],
)
def test_vectors_numbers_and_names_are_parsed(cells, expected, tmp_path):
    assert load_json_labels(tmp_path, cells) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["fruit", "tool", "fruit, tool"], r"row 3.*Write fruit\|tool for several"),
        (["fruit", "tool", "tool fruit"], "row 3.*may be one label or several"),
        ([[0, 1, 0], [1, 0]], "row 2.*multi-hot vector of length 2"),
    ],
)
def test_joined_names_and_ragged_vectors_are_rejected(cells, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_json_labels(tmp_path, cells)


@pytest.mark.parametrize("export_format", LIST_FORMATTERS)
def test_exported_label_lists_are_parsed(export_format, tmp_path):
    cells = [labels[0] if len(labels) == 1 else LIST_FORMATTERS[export_format](labels) for labels in EXPECTED_LABELS]
    assert load_labels(write_label_cells(tmp_path, cells)) == EXPECTED_LABELS


def test_choices_object_in_json_is_parsed(tmp_path):
    assert load_json_labels(tmp_path, [{"choices": labels} for labels in EXPECTED_LABELS]) == EXPECTED_LABELS


def test_hash_separator_is_detected_without_single_labels(tmp_path):
    assert load_labels(write_label_cells(tmp_path, ["a#b", "b#a", "C#"])) == [["a", "b"], ["b", "a"], ["C#"]]


@pytest.mark.parametrize(
    "names",
    [
        ["C", "C#", "F#", "C++"],
        ["animal/dog", "animal/cat", "plant/tree", "animal"],
        ["1", "5", "1.5", "1-5"],
        ["good", "very good", "not very good"],
        ["none", "issue#1", "(none)", "Sci/Tech"],
    ],
)
def test_class_names_with_punctuation_are_not_split(names, tmp_path):
    assert load_labels(write_label_cells(tmp_path, names)) == [[name] for name in names]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        *((marker, "missing value") for marker in ("nan", "NaN", "None", "NULL", "NA", "#N/A", "<NA>", "fruit|nan")),
        *((f"fruit{separator}tool", "one label or several") for separator in ("/", " + ", " & ", "\n", ":::", "；")),
        ("{fruit,tool}", "is not a list"),
        ('{"taxonomy": ["fruit"]}', "found the keys"),
        ('{"choices": []}', "the label is empty"),
    ],
)
def test_ambiguous_label_is_rejected_with_its_row_number(cell, cause, tmp_path, run_failing_cli):
    write_label_cells(tmp_path, ["fruit", "tool", cell])
    message = run_failing_cli("train", "bow", "--data", tmp_path, "--output_dir", tmp_path / "model")
    assert "train.csv, row 4, column 'label'" in message and cause in message


@given(st.lists(st.sampled_from(["a", "b", "nan", "a#b", "a, b", "a|b", "{a}", "None"]), min_size=1, max_size=8))
def test_label_inside_a_list_is_never_reinterpreted(tmp_path_factory, names):
    directory = write_label_cells(tmp_path_factory.mktemp("labels"), [json.dumps([name]) for name in names])
    assert load_labels(directory) == [[name] for name in names]


def test_class_label_names_are_never_reinterpreted(tmp_path):
    names = ["a", "b", "a#b", "a|b", "nan", "[c]"]
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    datasets.Dataset.from_dict({"text": names, "label": range(6)}, features).to_parquet(tmp_path / "train.parquet")
    assert load_labels(tmp_path) == [[name] for name in names]


def test_test_split_of_missing_value_markers_is_dropped(tmp_path):
    (write_label_cells(tmp_path, ["fruit", "tool"]) / "test.csv").write_text("text,label\nx,nan\ny,nan\n")
    assert list(latentlang.load_documents(tmp_path)) == ["train"]


def test_blank_indicator_cells_mean_zero_only_in_a_table_without_zeros(tmp_path):
    (tmp_path / "train.csv").write_text("text,fruit,tool\na,1,\nb,,1\nc,,\n")
    assert load_labels(tmp_path) == [["fruit"], ["tool"], ["(none)"]]
    (tmp_path / "train.csv").write_text("text,fruit,tool\na,1,0\nb,0,1\nc,,\n")
    with pytest.raises(ValueError, match="row 4: every label column is empty"):
        load_labels(tmp_path)


@pytest.mark.parametrize(("cell", "cause"), [("nan", "missing value"), ("cat#dog", "an image has one class")])
def test_image_labels_are_validated_like_document_labels(cell, cause, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    rows = [{"image": str(tmp_path / "a.png"), "label": label} for label in ("cat", "dog", cell)]
    with pytest.raises(ValueError, match=f"row 3.*{cause}"):
        latentlang.load_episodes(write_rows(tmp_path / "train.jsonl", rows))
    with pytest.raises(ValueError, match=f"row 2.*{cause}"):
        latentlang.find(tmp_path, classes=datasets.Dataset.from_list(rows))


@pytest.mark.parametrize("character", ["\0", "\u200b", "\ufeff"])
def test_labels_that_differ_by_an_invisible_character_are_rejected(character, tmp_path, run_failing_cli):
    write_rows(tmp_path / "train.jsonl", [{"text": "a", "label": label} for label in ("fruit", f"fruit{character}")])
    assert "differ only in" in run_failing_cli("train", "bow", "--data", tmp_path, "--output_dir", tmp_path / "model")
