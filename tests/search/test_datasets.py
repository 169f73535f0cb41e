"""Searching a `Dataset`, and adding the results to it as columns."""

import copy
import io
import json
import pickle
import shutil
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import datasets
import pytest
from PIL import Image
from samples import create_color_image, write_rows

import latentlang


def encode_png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def create_image_dataset(cells, **columns):
    return datasets.Dataset.from_dict({"photo": cells, **columns}).cast_column("photo", datasets.Image())


@pytest.fixture
def image_paths(color_directory):
    return sorted(color_directory.rglob("*.png"))


@pytest.mark.parametrize("cell_format", ["paths", "bytes", "text", "archive"])
def test_dataset_rows_get_same_scores_as_files(
    cell_format, color_directory, image_paths, pipeline, get_color_concept, tmp_path
):
    archive = shutil.make_archive(tmp_path / "images", "zip", color_directory)
    dataset = {
        "paths": lambda: create_image_dataset(list(map(str, image_paths))),
        "bytes": lambda: create_image_dataset([file.read_bytes() for file in image_paths]).with_format("torch"),
        "text": lambda: datasets.Dataset.from_dict({"file_name": list(map(str, image_paths))}),
        "archive": lambda: create_image_dataset(
            [f"zip://{file.relative_to(color_directory)}::{archive}" for file in image_paths]
        ),
    }[cell_format]().select(range(17, -1, -1))
    expected = {
        row["query"]: row["score"]
        for row in latentlang.find(color_directory, concept=get_color_concept("red"), model=pipeline)
    }
    joined = latentlang.add_columns(dataset, latentlang.find(dataset, concept=get_color_concept("red"), model=pipeline))
    assert joined.format["type"] == dataset.format["type"]
    joined = joined.with_format(None)
    assert list(joined["predicted_score"]) == pytest.approx(
        [expected[str(file)] for file in image_paths[::-1]], abs=1e-5
    )
    assert list(joined["predicted_label"]) == [True] * 6 + [False] * 12


def test_unreadable_row_is_skipped_and_existing_columns_are_kept(pipeline, get_color_concept):
    cells = [encode_png(create_color_image("red", 1)), b"not an image", None, encode_png(create_color_image("blue", 1))]
    dataset = create_image_dataset(cells, predicted_labels=list("abcd"))
    library = latentlang.Library(datasets.DatasetDict(train=dataset), pipeline)
    assert [problem[:5] for problem in library.problems] == ["row 1", "row 2"]
    tags = library.tag({"warm": get_color_concept("red")})
    joined = latentlang.add_columns(library.dataset, tags)
    assert list(joined["new_predicted_labels"]) == [["warm"], None, None, []]
    assert list(joined["predicted_labels"]) == list("abcd") and isinstance(joined[0]["photo"], Image.Image)
    with pytest.raises(ValueError, match="require image files"):
        latentlang.write_keywords(tags)
    assert list(latentlang.add_columns(dataset.select([3, 1]), tags)["new_predicted_labels"]) == [[], None]


def test_dataset_supplies_describe_inputs_examples_and_classes(color_directory, image_paths, pipeline):
    labels = datasets.ClassLabel(names=["blue", "green", "red", "unused"])
    dataset = create_image_dataset(list(map(str, image_paths)), label=[row // 6 for row in range(18)]).cast_column(
        "label", labels
    )
    red_rows = dataset.select(range(12, 18))
    assert latentlang.describe(red_rows, among=dataset, model=pipeline) == latentlang.describe(
        color_directory / "red", among=color_directory, model=pipeline
    )
    library = latentlang.Library(color_directory, pipeline)
    assert library.search(library.teach(red_rows)) == library.search(library.teach(color_directory / "red"))
    assert library.search(library.teach(classes=dataset)) == library.search(library.teach(classes=color_directory))


@pytest.mark.parametrize("layout", ["lists", "records"])
def test_boxes_are_read_from_the_column_objects(layout, pipeline):
    category, bbox = datasets.ClassLabel(names=["cat", "dog"]), datasets.List(datasets.Value("float32"))
    rows = [[(1, [16, 12, 32, 24]), (0, [0, 0, 8, 8])], [], [(1, [32, 0, 33, 48])]]
    if layout == "lists":
        objects_feature = {"category": datasets.List(category), "bbox": datasets.List(bbox)}
        objects = [
            {"category": [category_index for category_index, _ in row], "bbox": [box for _, box in row]} for row in rows
        ]
    else:
        objects_feature = datasets.List({"category": category, "bbox": bbox})
        objects = [[{"category": category_index, "bbox": box} for category_index, box in row] for row in rows]
    images = [encode_png(create_color_image("red", seed)) for seed in range(3)]
    features = datasets.Features(image=datasets.Image(), objects=objects_feature)
    dataset = datasets.Dataset.from_dict({"image": images, "objects": objects}, features)
    dog_examples = [{"image": images[0], "box": [0.25, 0.25, 0.75, 0.75]}, {"image": images[2], "box": [0.5, 0, 1, 1]}]
    assert latentlang.examples_in(dataset, "dog") == latentlang.examples_in(dataset, 1) == dog_examples
    assert len(latentlang.Library(dataset, pipeline).teach(dataset).annotations) == 3
    with pytest.raises(ValueError, match="Choose from: cat, dog"):
        latentlang.examples_in(dataset, "dgo")


def test_ambiguous_or_invalid_dataset_is_rejected_with_cause(pipeline):
    dataset = create_image_dataset(
        [encode_png(create_color_image("red", 1))], objects=[{"category": ["dog"], "bbox": [[40, 0, 60, 48]]}]
    )
    with pytest.raises(ValueError, match="row 0"):
        latentlang.examples_in(dataset)
    for images, cause in (
        (datasets.DatasetDict(train=dataset, test=dataset), "the splits train, test"),
        (dataset.remove_columns("photo"), "one column of images"),
        (dataset.to_iterable_dataset(), "streamed"),
    ):
        with pytest.raises(ValueError, match=cause):
            latentlang.Library(images, pipeline)


@pytest.fixture
def color_dataset():
    colors = ["red", "blue", "green"] * 3
    return create_image_dataset(
        [encode_png(create_color_image(color, seed)) for seed, color in enumerate(colors)], color=colors
    )


@pytest.fixture
def find_red_rows(pipeline, get_color_concept):
    def find_rows(images):
        return sorted(
            row["query"]
            for row in latentlang.find(images, concept=get_color_concept("red"), model=pipeline)
            if row["label"]
        )

    return find_rows


def test_results_follow_their_images_through_any_reordering(color_dataset, pipeline, get_color_concept):
    searched_dataset = color_dataset.shuffle(seed=1)
    library = latentlang.Library(searched_dataset, pipeline)
    results, tags = library.search(get_color_concept("red")), library.tag({"red": get_color_concept("red")})
    for dataset in (
        color_dataset,
        searched_dataset.shuffle(seed=0),
        searched_dataset.select(range(8, -1, -1)).flatten_indices().rename_column("photo", "picture"),
        searched_dataset.select([8, 2, 2, 5]),
    ):
        expected = [color == "red" for color in dataset["color"]]
        assert list(latentlang.add_columns(dataset, copy.deepcopy(results))["predicted_label"]) == expected
        assert list(map(bool, latentlang.add_columns(dataset, tags)["predicted_labels"])) == expected
    hits = [result for result in results if result["label"]]
    assert list(latentlang.add_columns(color_dataset, hits)["predicted_label"]) == [True, None, None] * 3


def test_results_that_cannot_be_matched_are_rejected(color_dataset, pipeline, get_color_concept):
    results = latentlang.find(color_dataset.select(range(5)), concept=get_color_concept("red"), model=pipeline)
    assert list(latentlang.add_columns(color_dataset, results)["predicted_label"])[3:6] == [True, False, None]
    with pytest.raises(ValueError, match="another dataset: the image of row 1"):
        latentlang.add_columns(color_dataset.select(range(4, 9)), results)
    for reloaded in (json.loads(json.dumps(results)), pickle.loads(pickle.dumps(results))):
        assert reloaded == results
        with pytest.raises(ValueError, match="cannot be matched to rows"):
            latentlang.add_columns(color_dataset.shuffle(seed=0), reloaded)


@pytest.fixture
def image_server():
    """Serve one image on loopback, and record each request in `requested_paths`."""

    class ImageRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(encode_png(create_color_image("red", 0)))

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), ImageRequestHandler) as server:
        server.requested_paths, server.url = [], f"http://127.0.0.1:{server.server_port}/a.png"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_urls_in_cells_are_never_fetched(image_server, image_paths, pipeline, get_color_concept, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    cells = [str(image_paths[0]), image_server.url, f"zip://a.png::{image_server.url}"]
    untyped_dataset = datasets.Dataset.from_dict({"image": cells, "label": ["a", "b", "b"]})
    for dataset in (untyped_dataset, create_image_dataset(cells), create_image_dataset(cells)["photo"]):
        library = latentlang.Library(dataset, pipeline)
        assert library.queries == [0] and all("never fetched" in problem for problem in library.problems)
    for teach_kwargs in ({"support": untyped_dataset}, {"classes": untyped_dataset}):
        with pytest.raises(ValueError, match="never fetched"):
            library.teach(**teach_kwargs)
    with pytest.raises(ValueError, match=r"row 2.*never fetched"):
        latentlang.load_documents(write_rows(tmp_path / "train.jsonl", untyped_dataset))
    assert image_server.requested_paths == []
    assert len(latentlang.Library([create_color_image("blue", 0), image_server.url], pipeline)) == 2
    assert image_server.requested_paths


BBOXES = {
    "coco": [16, 12, 16, 24],
    "pascal_voc": [16, 12, 32, 36],
    "yolo": [0.375, 0.5, 0.25, 0.5],
    "albumentations": [0.25, 0.25, 0.5, 0.75],
}


def create_box_dataset(*bboxes):
    return create_image_dataset(
        [encode_png(create_color_image("red", 0))], objects=[{"category": ["dog"] * len(bboxes), "bbox": bboxes}]
    )


@pytest.mark.parametrize("box_format", BBOXES)
def test_each_box_format_gives_the_same_box(box_format):
    examples = latentlang.examples_in(create_box_dataset(*[BBOXES[box_format]] * 10), "dog", box_format=box_format)
    assert [example["box"] for example in examples] == [[0.25, 0.25, 0.5, 0.75]] * 10


@pytest.mark.parametrize(
    ("bboxes", "box_format", "cause"),
    [
        ([BBOXES["yolo"]], None, 'not in pixels.*"yolo"'),
        ([BBOXES["pascal_voc"]] * 10, None, 'also valid.*"pascal_voc"'),
        ([[40, 10, 60, 40]], None, "row 0.*outside the image.*box_format"),
        ([BBOXES["yolo"]], "coco", "row 0.*under one pixel"),
        ([BBOXES["coco"]], "pascal_voc", "row 0.*reversed"),
        ([BBOXES["coco"]], "yolo", "row 0.*outside the image"),
        ([[1, 2, 3]], None, "row 0.*not four numbers"),
        ([BBOXES["coco"]], "voc", "Unknown box_format"),
    ],
)
def test_invalid_or_ambiguous_box_is_rejected(bboxes, box_format, cause):
    with pytest.raises(ValueError, match=cause):
        latentlang.examples_in(create_box_dataset(*bboxes), "dog", box_format)


def test_webdataset_with_several_image_formats_is_fully_searched(find_red_rows, tmp_path):
    for suffix, image_format in (("jpg", "JPEG"), ("png", "PNG")):
        with tarfile.open(tmp_path / f"{suffix}.tar", "w") as archive:
            for color in ("blue", "red"):
                create_color_image(color, 0).save(tmp_path / "image", image_format)
                archive.add(tmp_path / "image", f"photos/{color}.{suffix}")
    shards = [str(tmp_path / "jpg.tar"), str(tmp_path / "png.tar")]
    assert find_red_rows(datasets.load_dataset("webdataset", data_files=shards)) == [1, 3]


def test_image_columns_are_merged_if_exclusive_and_otherwise_selected(find_red_rows):
    red, blue = encode_png(create_color_image("red", 0)), encode_png(create_color_image("blue", 0))
    exclusive = create_image_dataset([red, None, None], png=[None, blue, red]).cast_column("png", datasets.Image())
    assert find_red_rows(exclusive) == [0, 2]
    pairs = create_image_dataset([red, blue], other=[blue, red]).cast_column("other", datasets.Image())
    assert (find_red_rows(pairs["photo"]), find_red_rows(pairs["other"])) == ([0], [1])
    lists = datasets.Dataset.from_dict({"images": [[red]]}).cast_column("images", datasets.List(datasets.Image()))
    for dataset, cause in ((pairs, r'dataset\["COLUMN"\]'), (lists, "list of images"), (lists["images"], "is a list")):
        with pytest.raises(ValueError, match=cause):
            find_red_rows(dataset)


def test_datasets_on_disk_are_searched(color_dataset, find_red_rows, tmp_path):
    color_dataset.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=color_dataset.select([1]), test=color_dataset).save_to_disk(tmp_path / "splits")
    color_dataset.to_parquet(tmp_path / "clone/data/train-00000-of-00001.parquet")
    for name in ("saved", "splits:test", "clone", "clone:train", "clone/data/train-00000-of-00001.parquet"):
        assert find_red_rows(tmp_path / name) == [0, 3, 6]
    with pytest.raises(ValueError, match=r"Give one, as in .*splits:train"):
        find_red_rows(tmp_path / "splits")


def test_config_is_selected_and_loading_script_is_rejected(color_dataset, find_red_rows, tmp_path, run_failing_cli):
    clone = tmp_path / "clone"
    for config_name, row_indices in (("first", [0, 1]), ("second", [1, 0])):
        color_dataset.select(row_indices).to_parquet(clone / f"data/{config_name}-00000-of-00001.parquet")
    configs = [{"config_name": name, "data_files": f"data/{name}-*"} for name in ("first", "second")]
    (clone / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert (find_red_rows(f"{clone}:first"), find_red_rows(f"{clone}:second:train")) == ([0], [1])
    assert f"Specify one as {clone}:CONFIG" in run_failing_cli("find", clone, "--description", "red")
    (clone / "clone.py").write_text("")
    for command in (("find", "--description", "red"), ("train", "bow", "--output_dir", tmp_path / "model", "--data")):
        assert "scripts are no longer supported" in run_failing_cli(*command, clone)


def test_class_named_zero_is_counted_in_the_report_and_the_columns(color_dataset, color_directory, pipeline, tmp_path):
    classes = {0: color_directory / "red", 1: color_directory / "blue", 2: color_directory / "green"}
    results = latentlang.find(color_dataset, classes=classes, model=pipeline, html=tmp_path / "report.html")
    html_path = (tmp_path / "report.html").read_text()
    assert "9 of 9 images fit" in html_path and "None of these" not in html_path
    assert list(latentlang.add_columns(color_dataset, results)["predicted_label"]) == [0, 1, 2] * 3
