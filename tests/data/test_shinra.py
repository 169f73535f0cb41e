"""Conversion of SHINRA2020-ML files, and its submission format."""

import gzip
import io
import json

import pytest
from PIL import Image
from samples import write_rows

from latentlang.data.documents import load_documents

LABELS_FILE_NAME = "en_ENEW_LIST.json"
DUMP_FILE_NAME = "enwiki-1-cirrussearch-content.json.gz"


def make_label_row(page_id, label):
    return {"pageid": page_id, "title": f"Page {page_id}", "ENEs": [{"ENE_id": label, "ENE_name": "Name"}]}


@pytest.fixture
def shinra_command(tmp_path):
    """Write a label list and a dump to `tmp_path`, and return the command that converts them."""
    label_rows = [make_label_row(page_id, ["1.1", "1.10"][page_id % 2]) for page_id in range(40)]
    write_rows(tmp_path / LABELS_FILE_NAME, [*label_rows, make_label_row(0, "0")])

    pages = [{"title": f"Page {page_id}", "text": ["even", "odd"][page_id % 2]} for page_id in range(45)]
    pages[0]["source_text"] = "{{Infobox\n| image = café (1).png\n}} [[Tiedosto:Flag.svg|thumb|x]] [[File:Gone.jpg]]"
    pages[1]["title"] = "Other name"
    del pages[2]["title"], pages[2]["text"]
    pages[3]["source_text"] = "[[File:New.png]]"
    lines = []
    for page_id, page in enumerate(pages):
        lines += [json.dumps({"index": {"_type": "_doc", "_id": str(page_id)}}), json.dumps(page)]
    (tmp_path / DUMP_FILE_NAME).write_bytes(gzip.compress("\n".join(lines).encode()))
    return ["data", "shinra", "--labels", tmp_path / LABELS_FILE_NAME, "--pages", tmp_path / DUMP_FILE_NAME]


def encode_png(width):
    buffer = io.BytesIO()
    Image.new("RGB", (width, 1)).save(buffer, "PNG")
    return buffer.getvalue()


def write_zim_archive(path):
    writer = pytest.importorskip("libzim.writer")

    def make_item(item_path, mimetype, content):
        values = {
            "path": item_path,
            "title": "",
            "mimetype": mimetype,
            "hints": {},
            "contentprovider": writer.StringProvider(content),
        }
        getters = {f"get_{name}": lambda _, value=value: value for name, value in values.items()}
        return type("Item", (writer.Item,), getters)()

    with writer.Creator(path) as archive:
        archive.add_item(make_item("I/m/Café_(1).png", "image/png", encode_png(width=1)))
        archive.add_item(make_item("I/m/Flag.svg.png", "image/png", encode_png(width=2)))
        archive.add_item(make_item("_assets_/0c70/New.png", "image/png", encode_png(width=2)))
        archive.add_item(make_item("Page_3", "text/html", '<img src="./_assets_/0c70/New.png">'))
        archive.add_item(make_item("A/Page.html", "text/html", '<img class="x" src="../I/m/Caf%C3%A9_(1).png">'))
        archive.add_redirection("A/Other_name.html", "Other name", "A/Page.html", {})


def test_pages_are_joined_with_labels_and_zim_images(shinra_command, tmp_path, run_cli):
    write_zim_archive(tmp_path / "wiki.zim")
    run_cli(*shinra_command, "--zim", tmp_path / "wiki.zim", "--output_dir", tmp_path / "output")
    splits = load_documents(tmp_path / "output")
    page_by_id = {row["id"]: row for split in splits.values() for row in split}
    assert splits.num_rows == {"train": 32, "validation": 4, "test": 4}
    image_widths = [[image.width for image in page_by_id[page_id]["images"]] for page_id in "0123"]
    assert image_widths == [[1, 2], [1], [], [2]]
    assert [page_by_id[page_id]["label"] for page_id in "01"] == [["1.1", "0"], ["1.10"]]


def test_sample_flag_limits_the_page_count(shinra_command, tmp_path, run_cli):
    assert "train.parquet  16 rows" in run_cli(*shinra_command, "--sample", 20, "--output_dir", tmp_path / "sample")


@pytest.mark.usefixtures("shinra_command")
def test_model_trains_on_raw_files_and_predicts_in_submission_format(tmp_path, run_cli):
    run_cli("train", "bow", "--data", tmp_path, "--output_dir", tmp_path / "model")
    path = write_rows(tmp_path / "new.jsonl", [{"id": 77, "title": "Foo", "text": "odd"}])
    predict_command = ("predict", tmp_path / "model", "--data", path, "--shinra", "en")
    submission = json.loads(run_cli(*predict_command))
    assert submission["ENEs"][0].pop("prob") > 0.5
    assert submission == {"pageid": "77", "title": "Foo", "lang": "en", "ENEs": [{"ENE_id": "1.10"}]}
    assert json.loads(run_cli(*predict_command, "--threshold", 1))["ENEs"] == []


def test_truncated_dump_leaves_no_output_files(shinra_command, tmp_path, run_failing_cli):
    dump_path = tmp_path / DUMP_FILE_NAME
    dump_path.write_bytes(dump_path.read_bytes()[:-20])
    assert "truncated" in run_failing_cli(*shinra_command, "--output_dir", tmp_path / "output")
    assert not list((tmp_path / "output").iterdir())
