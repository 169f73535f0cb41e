"""Loading of every supported file format, text encoding and directory layout."""

import gzip
import json

import datasets
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import draw_scene, write_rows

import latentlang
from latentlang.data.columns import get_column_values
from latentlang.data.documents import load_documents
from latentlang.data.labeled_images import load_labeled_images

ROWS = [{"text": f"café crème, façade {index}", "label": ["fruit", "tool"][index % 2]} for index in range(60)]
FRAME = pandas.DataFrame(ROWS)


def get_sorted_rows(splits):
    return sorted((row["text"], *row["label"]) for split in splits.values() for row in split.remove_columns("images"))


def write_hub_clone(directory):
    for shard_index in range(2):
        shard = datasets.Dataset.from_list(ROWS[shard_index::2])
        shard.to_parquet(directory / f"data/train-0000{shard_index}-of-00002.parquet")


WRITER_BY_FILE_NAME = {
    "cp1252.csv": lambda path: FRAME.to_csv(path, index=False, encoding="cp1252", sep=";"),
    "utf16.csv": lambda path: FRAME.to_csv(path, index=False, encoding="utf-16", sep="\t"),
    "workbook.xlsx": lambda path: FRAME.to_excel(path, index=False, startrow=2),
    "records.json": lambda path: FRAME.to_json(path, orient="records", indent=1),
    "columns.json": FRAME.to_json,
    "wrapped.json": lambda path: path.write_text(json.dumps({"data": ROWS})),
    "lines.json": lambda path: write_rows(path, ROWS),
    "rows.jsonl.gz": lambda path: path.write_bytes(gzip.compress(FRAME.to_json(orient="records", lines=True).encode())),
    "saved": lambda path: datasets.Dataset.from_list(ROWS).class_encode_column("label").save_to_disk(path),
    "clone": write_hub_clone,
}


@pytest.mark.parametrize("file_name", WRITER_BY_FILE_NAME)
def test_every_format_yields_the_same_documents_and_splits(file_name, tmp_path, caplog):
    WRITER_BY_FILE_NAME[file_name](tmp_path / file_name)
    splits = load_documents(tmp_path / file_name)
    reference_splits = load_documents(write_rows(tmp_path / "reference.jsonl", ROWS))
    assert get_sorted_rows(splits) == sorted((row["text"], row["label"]) for row in ROWS)
    assert set(splits["test"]["text"]) == set(reference_splits["test"]["text"])
    assert ("read as Windows-1252" in caplog.text) == (file_name == "cp1252.csv")


@pytest.mark.parametrize(
    ("text", "encoding", "ascii_row_count"),
    [
        ("I don’t know", "cp1252", 500),
        ("it cost £5", "cp1252", 500),
        ("a café", "utf-8", 10_000),
        ("我喜欢北京的天气，今天下雨了", "gbk", 0),
        ("Zásilka přišla pozdě, děkuji", "cp1250", 0),
        ("Посылка пришла поздно", "cp1251", 0),
    ],
)
def test_encoding_is_detected(text, encoding, ascii_row_count, tmp_path):
    texts = ["We ordered on Monday and the parcel should have been here by the weekend"] * ascii_row_count + [text] * 2
    (tmp_path / "train.csv").write_text("text;label\n" + "".join(f"{text};a\n" for text in texts), encoding)
    assert get_column_values(load_documents(tmp_path)["train"], "text") == texts


def test_encoding_flag_is_applied_and_validated(tmp_path, run_cli, run_failing_cli):
    path, model_directory = tmp_path / "train.csv", tmp_path / "model"
    path.write_text("id,text,label\nè,pear,é\n2,saw,b\n", "mac_roman")
    run_cli("train", "bow", "--data", tmp_path, "--output_dir", model_directory, "--encoding", "mac_roman")
    arguments = (model_directory, "--data", path, "--encoding")
    assert run_cli("predict", *arguments, "mac_roman").startswith("è\té\t")
    assert "train.csv: the file is not utf-8" in run_failing_cli("predict", *arguments, "utf-8")
    assert "'rot13' is not an encoding" in run_failing_cli("evaluate", *arguments, "rot13")


@given(st.text("ab é😀我Ж→\x07\ufffdÃ©", min_size=1).filter(str.strip))
def test_valid_utf_8_is_never_detected_as_another_encoding(tmp_path_factory, text):
    directory = tmp_path_factory.mktemp("utf8")
    write_rows(directory / "train.jsonl", [{"text": text, "label": "a"}])
    assert get_sorted_rows(load_documents(directory)) == [(text.strip(), "a")]


def test_image_paths_are_relative_to_the_metadata_file_or_image_folder(tmp_path, run_cli, run_failing_cli):
    image_directory = tmp_path / "data/train"
    image_directory.mkdir(parents=True)
    for index in range(len(ROWS)):
        Image.new("L", (2, 2), index).save(image_directory / f"{index}.png")
    frame = FRAME.assign(file_name=[f"{index}.png" for index in range(len(ROWS))])
    frame.to_csv(image_directory / "metadata.csv", index=False)
    assert all(get_column_values(load_documents(tmp_path / "data")["test"], "images"))

    frame.to_csv(tmp_path / "external.csv", index=False)
    train_command = ("train", "bow", "--data", tmp_path / "external.csv", "--output_dir", tmp_path / "model")
    assert "--image_folder" in run_failing_cli(*train_command)
    assert "Test micro-F1" in run_cli(*train_command, "--image_folder", image_directory)


def test_second_sheet_is_rejected_only_if_it_has_the_expected_columns(tmp_path):
    def write_workbook(second_frame):
        with pandas.ExcelWriter(tmp_path / "workbook.xlsx") as writer:
            FRAME.to_excel(writer, sheet_name="May", index=False)
            second_frame.to_excel(writer, sheet_name="June", index=False)
        return tmp_path / "workbook.xlsx"

    splits = load_documents(write_workbook(pandas.DataFrame({"notes": ["none"]})))
    assert len(get_sorted_rows(splits)) == len(ROWS)
    with pytest.raises(ValueError, match="'May' and 'June' both contain a table"):
        load_documents(write_workbook(FRAME))


def test_indicator_columns_are_selected_or_detected(tmp_path):
    (tmp_path / "train.csv").write_text("id,text,fruit,tool,checked\n1,a,1,0,1\n0,b,1,1,1\n1,c,0,,0\n")
    documents = load_documents(tmp_path, {"label": "fruit,tool"})["train"]
    assert get_column_values(documents, "label") == [["fruit"], ["fruit", "tool"], ["(none)"]]
    assert get_column_values(load_documents(tmp_path)["train"], "label")[0] == ["fruit", "checked"]


@pytest.mark.parametrize("test_label", [{}, {"label": -1}])
def test_files_are_merged_and_unlabeled_split_is_used_only_by_predict(test_label, tmp_path, run_cli):
    train_path = write_rows(tmp_path / "train.jsonl", ROWS[::2])
    extra_path = write_rows(tmp_path / "extra.jsonl", ROWS[1::2])
    test_path = write_rows(tmp_path / "test.jsonl", [{"text": text, **test_label} for text in ("one", "two")])
    run_cli("train", "bow", "--data", train_path, extra_path, test_path, "--output_dir", tmp_path / "model")
    assert len(run_cli("predict", tmp_path / "model", "--data", tmp_path).splitlines()) == 2
    assert len(run_cli("predict", tmp_path / "model", "--data", test_path, extra_path).splitlines()) == 32


def test_model_reads_both_its_saved_column_names_and_the_standard_ones(tmp_path, run_cli):
    renamed_path, model_directory = tmp_path / "renamed.csv", tmp_path / "model"
    FRAME.rename(columns={"text": "body"}).to_csv(renamed_path, index=False)
    train_output = run_cli(
        "train", "bow", "--data", renamed_path, "--columns", "text=body", "--output_dir", model_directory
    )
    evaluate_output = run_cli("evaluate", model_directory, "--data", renamed_path)
    assert evaluate_output.splitlines()[-1] == train_output.splitlines()[-1]

    standard_path = write_rows(tmp_path / "standard.jsonl", ROWS)
    expected = run_cli("predict", model_directory, "--data", renamed_path)
    assert run_cli("predict", model_directory, "--data", standard_path) == expected


def test_missing_column_error_lists_the_header_despite_multiline_cells(tmp_path):
    (tmp_path / "train.csv").write_text('headline,topic\n"one\na, b, c, d\nend",x\n')
    with pytest.raises(ValueError, match="The columns are: headline, topic"):
        load_documents(tmp_path)


def test_split_directories_may_have_the_same_classes(tmp_path):
    for index in range(12):
        class_directory = tmp_path / ("train", "val")[index % 2] / "ab"[index // 6]
        class_directory.mkdir(parents=True, exist_ok=True)
        draw_scene(10 + 2 * index, 50, 8 + 4 * index).save(class_directory / f"{index}.png")
    assert set(latentlang.load_episodes(tmp_path)["validation"]["concept"]) == {"a", "b"}


@pytest.mark.parametrize(
    "objects",
    [
        {"category": ["cat", "dog"], "bbox": [[0, 0, 2, 2], [1, 1, 3, 3]]},
        [{"label": "cat", "bbox": [0, 0, 2, 2]}, {"label": "dog", "bbox": [1, 1, 3, 3]}],
    ],
)
def test_metadata_objects_are_parsed_as_columns_or_as_records(objects, tmp_path):
    rows = [{"file_name": f"{index}.png", "objects": objects if index else None} for index in range(8)]
    write_rows(tmp_path / "metadata.jsonl", rows)
    cat, dog = load_labeled_images(tmp_path).concepts
    assert (cat.name, cat.labels.tolist(), cat.boxes[1]) == ("cat", [0] + [1] * 7, [[0, 0, 2, 2]])
    assert (dog.name, dog.boxes[7]) == ("dog", [[1, 1, 3, 3]])


def test_one_error_lists_the_corrupt_images_of_all_splits(tmp_path, run_failing_cli):
    for split in ("train", "test"):
        for index in range(2):
            (tmp_path / f"{split}{index}.png").write_text(f"corrupt {split} {index}")
        rows = [{"images": f"{split}{index}.png", "label": index} for index in range(2)]
        write_rows(tmp_path / f"{split}.jsonl", rows)
    message = run_failing_cli("train", "bow-sift", "--data", tmp_path, "--output_dir", tmp_path / "model")
    assert message.count("not a known image format") == 4
