"""Loading of episodes from tables and the authors' arrays, and sampling of episodes from image classes."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from samples import draw_scene, write_rows
from transformers import AutoConfig, AutoProcessor, pipeline

import latentlang
from latentlang.data.columns import get_column_values
from latentlang.data.episode_sampling import EPISODE_COUNTS
from latentlang.data.episodes import load_episodes

REFERENCE_CSV = "support,query,label,description\na.png|b.png,e.png,1,left\nc.png,no.png,0,right\n"
RGB_BY_CLASS = {"crimson": (200, 0, 0), "lime": (0, 200, 0), "navy": (0, 0, 200)}


@pytest.fixture
def episode_directory(episode):
    return Path(episode["support"][0]).parent


@pytest.fixture
def small_episode_counts(monkeypatch):
    for split, count in {"train": 60, "validation": 20, "test": 40}.items():
        monkeypatch.setitem(EPISODE_COUNTS, split, count)


def load_test_columns(path, **options):
    return load_episodes(path, **options)["test"].remove_columns("origin").data.to_pydict()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
        REFERENCE_CSV.replace(",", ";"),
        REFERENCE_CSV.replace(",", "\t"),
        REFERENCE_CSV.replace(",", ", "),
        "My episodes, version 2\n\n" + REFERENCE_CSV.replace("left\n", "left\n,,,\n\n"),
        "My episodes,,,\n,,,\n" + REFERENCE_CSV,
        REFERENCE_CSV.replace("support,query", " Support ,QUERY"),
        REFERENCE_CSV.replace(",1,", ",Yes,").replace(",0,", ",FALSE,"),
        REFERENCE_CSV.replace(",1,", ",1.00E+00,").replace(",0,", ",0.00,"),
        REFERENCE_CSV.replace("a.png|b.png", "\"['a.png', 'b.png']\""),
        REFERENCE_CSV.replace("a.png|b.png", "['a.png' 'b.png']").replace("label", "labels"),
        REFERENCE_CSV.replace("a.png|b.png", '"[""a.png"", ""b.png""]"'),
    ],
)
def test_csv_variants_equal_json_lines(episode_directory, text):
    rows = [
        {"support": ["a.png", "b.png"], "query": "e.png", "label": True, "description": "left"},
        {"support": ["c.png"], "query": "no.png", "label": 0, "description": "right"},
    ]
    expected = load_test_columns(write_rows(episode_directory / "reference.jsonl", rows))
    (episode_directory / "variant.csv").write_bytes(text.encode())
    assert load_test_columns(episode_directory / "variant.csv") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (REFERENCE_CSV.replace(",0,", ",maybe,"), r"test.csv, row 3, column 'label': 'maybe'"),
        (REFERENCE_CSV.replace("c.png", "gone.png"), r"row 3, column 'support': there is no image file .*gone.png"),
        (REFERENCE_CSV.replace("query", "probe"), r"no column 'query'. The columns are: support, probe"),
        (REFERENCE_CSV.replace("left", "left,over"), r"row 2: 5 cells, but the header has 4"),
        (REFERENCE_CSV.replace(",left", ""), r"row 2: 3 cells, but the header has 4"),
        (REFERENCE_CSV.replace("left", '"far" left'), r"row 2: malformed CSV [^(]*\([^(]*$"),
        (REFERENCE_CSV.replace("left", '"left'), "row 2: malformed CSV"),
        ("", "no rows"),
    ],
)
def test_invalid_table_error_has_row_number_and_cause(episode_directory, text, message):
    (episode_directory / "test.csv").write_bytes(text.encode())
    with pytest.raises(ValueError, match=message):
        load_episodes(episode_directory)


def test_columns_option_maps_column_names(episode_directory):
    (episode_directory / "test.csv").write_text(REFERENCE_CSV.replace("query", "probe"))
    columns = load_test_columns(episode_directory, columns={"query": "probe"})
    assert columns["query"][0]["path"] == str(episode_directory / "e.png")


@pytest.fixture
def authors_directory(tmp_path):
    rng = np.random.default_rng(0)
    for split, save_array, suffix in (("train", np.save, "npy"), ("val_same", np.savez_compressed, "npz")):
        directory = tmp_path / "authors/shapeworld" / split
        directory.mkdir(parents=True)
        save_array(directory / f"examples.{suffix}", rng.integers(0, 256, (6, 4, 16, 16, 3)) / 255)
        save_array(directory / f"inputs.{suffix}", np.full((6, 16, 16, 3), 0.2, "f4"))
        save_array(directory / f"labels.{suffix}", np.arange(6.0) % 2)
        save_array(directory / f"examples.feats.{suffix}", rng.random((6, 4, 4608)))
        save_array(directory / f"inputs.feats.{suffix}", rng.random((6, 4608)))
        (directory / "hints.json").write_text(json.dumps(["a red shape", "a square"] * 3))
    return tmp_path / "authors"


def test_authors_arrays_are_converted_to_images(authors_directory):
    splits = load_episodes(authors_directory)
    assert splits.num_rows == {"train": 6, "validation_same": 6}
    expected_pixels = np.load(authors_directory / "shapeworld/train/examples.npy")[5, 3]
    assert (np.asarray(splits["train"][5]["support"][3]) / 255 == expected_pixels).all()
    assert np.unique(splits["validation_same"][0]["query"]) == [51]


def test_pickled_array_is_rejected(authors_directory):
    np.save(authors_directory / "shapeworld/train/labels.npy", np.array([{}] * 6))
    with pytest.raises(ValueError, match=r"labels.npy: expected numbers"):
        load_episodes(authors_directory)


def test_model_trained_on_authors_features_rejects_images(
    authors_directory, episode_directory, shapeworld, tmp_path, run_cli, run_failing_cli
):
    model_directory = tmp_path / "model"
    size_flags = ("--max_steps", 2, "--hidden_size", 8)
    run_cli("train", "l3-vgg16", "--data", authors_directory, "--output_dir", model_directory, *size_flags)
    assert AutoConfig.from_pretrained(model_directory).feature_source == "authors"
    metrics = json.loads(run_cli("evaluate", model_directory, "--data", authors_directory, "--json"))
    assert metrics["validation_same"]["samples"] == 6
    assert "*.feats" in run_failing_cli("evaluate", model_directory, "--data", shapeworld)
    image_flags = ("--support", episode_directory / "a.png", "--query", episode_directory / "e.png")
    assert "*.feats" in run_failing_cli("predict", model_directory, *image_flags)


def test_model_with_a_backbone_reads_authors_images_instead_of_features(authors_directory, get_trained_model, run_cli):
    assert "validation_same" in run_cli("evaluate", get_trained_model("l3"), "--data", authors_directory)


def test_case_and_final_period_of_descriptions_do_not_affect_metrics(shapeworld, tmp_path, recipes):
    def train_on_descriptions(directory, transform_description):
        directory.mkdir()
        for split in ("train", "test"):
            table = pq.read_table(shapeworld / f"{split}.parquet")
            table = table.take([0, 0, *range(len(table))])
            texts = [transform_description(index, text) for index, text in enumerate(table["description"].to_pylist())]
            table = table.drop_columns("description").append_column("description", [texts])
            pq.write_table(table, directory / f"{split}.parquet")
        metrics = latentlang.train(data=directory, output_dir=str(directory / "model"), **recipes["l3"])["test"]
        return metrics | {"samples_per_second": 0}

    expected = train_on_descriptions(tmp_path / "original", lambda index, text: text)
    actual = train_on_descriptions(tmp_path / "edited", lambda index, text: text if index % 4 else text[:-2].upper())
    assert actual == expected


@pytest.fixture
def class_root(tmp_path):
    for class_index, name in enumerate(["gato", "perro", "बिल्ली", "猫", "قطة", "red fox", "single"]):
        directory = tmp_path / "classes" / name
        directory.mkdir(parents=True)
        for image_index in range(1 if name == "single" else 3 + class_index % 4):
            draw_scene(10 + 5 * class_index, 50, 10 + 6 * image_index).save(directory / f"foto é {image_index}.PNG")
        (directory / "description.txt").write_text(f"\ufeffUn {name}\r\n", encoding="utf-8")
        (directory / ".hidden.png").write_text("not an image")
    return tmp_path / "classes"


def test_class_directories_are_split_by_class(class_root):
    query_classes = []
    for split in load_episodes(class_root).values():
        rows = split.with_format("arrow")[:].to_pylist()
        query_classes += {Path(row["query"]["path"]).parent.name for row in rows}
        for row in rows:
            assert row["query"] not in row["support"]
            assert row["description"] == f"Un {row['concept']}"
            assert (Path(row["query"]["path"]).parent.name == row["concept"]) == row["label"]
    assert len(query_classes) == len(set(query_classes)) == 7


@pytest.mark.usefixtures("small_episode_counts")
def test_images_below_a_class_directory_are_logged_as_unread(class_root, caplog):
    load_episodes(class_root)
    assert "not read" not in caplog.text
    (class_root / "gato/nested").mkdir()
    draw_scene(10, 40).save(class_root / "gato/nested/1.png")
    load_episodes(class_root)
    assert "gato/nested" in caplog.text


def test_misnamed_split_files_are_logged_as_unread(episode_directory, caplog):
    (episode_directory / "train.csv").write_text(REFERENCE_CSV)
    load_episodes(episode_directory)
    assert "not read" not in caplog.text
    (episode_directory / "Test (1).csv").write_text(REFERENCE_CSV)
    (episode_directory / "validation copy.xlsx").touch()
    load_episodes(episode_directory)
    assert "Test (1).csv, validation copy.xlsx" in caplog.text


@pytest.mark.usefixtures("small_episode_counts")
def test_training_class_in_a_test_split_is_logged(class_root, tmp_path, recipes, run_cli, caplog):
    latentlang.train(data=class_root, output_dir=str(tmp_path / "model"), **recipes["prototype"])
    assert "not unseen" not in caplog.text
    (tmp_path / "moved").mkdir()
    class_root.rename(tmp_path / "moved/test")
    run_cli("evaluate", tmp_path / "model", "--data", tmp_path / "moved")
    assert "not unseen" in caplog.text


@pytest.mark.usefixtures("small_episode_counts")
def test_model_trained_on_class_directories_generates_their_descriptions(class_root, tmp_path, recipes):
    model_directory = tmp_path / "model"
    settings = recipes["relational-photos"] | {"eval_steps": 4}
    latentlang.train(data=class_root, output_dir=str(model_directory), **settings)
    descriptions = set(get_column_values(load_episodes(class_root)["train"], "description"))
    processor = AutoProcessor.from_pretrained(model_directory)
    assert set(processor.decode_descriptions(processor.encode_descriptions(list(descriptions)))) == descriptions
    image = Image.new("RGB", (90, 50))
    prediction = pipeline("few-shot-concept", model=model_directory)({"support": [image], "query": image})
    assert prediction["description"] in descriptions


def write_color_classes(directory):
    """Write three class directories of ten images, and return one `path,class` line for each image."""
    lines = []
    for index, name in enumerate([*RGB_BY_CLASS] * 10):
        relative_path = f"{name}/{index:02}.png"
        (directory / name).mkdir(parents=True, exist_ok=True)
        color = tuple(channel + index for channel in RGB_BY_CLASS[name])
        Image.new("RGB", (8, 8), color).save(directory / relative_path)
        lines.append(f"{relative_path},{name}")
    return lines


@pytest.mark.usefixtures("small_episode_counts")
def test_labeled_image_table_yields_the_episodes_of_class_directories(tmp_path):
    lines = write_color_classes(tmp_path)
    expected = load_episodes(tmp_path).data
    (tmp_path / "photos.csv").write_text("\n".join(["image,label", *lines]))
    assert load_episodes(tmp_path / "photos.csv").data == expected


@pytest.mark.usefixtures("small_episode_counts")
@pytest.mark.parametrize("has_captions", [False, True])
def test_photos_model_learns_class_names_from_three_classes(has_captions, tmp_path, recipes):
    source, model_directory = tmp_path / "data", tmp_path / "model"
    lines = write_color_classes(source)
    if has_captions:
        source /= "captions.txt"
        source.write_text("\n".join(["image,caption", *lines]))
    splits = load_episodes(source)

    def get_support_paths(split):
        return {cell["path"] for cells in get_column_values(splits[split], "support") for cell in cells}

    assert not get_support_paths("train") & get_support_paths("test")
    metrics = latentlang.train(data=source, output_dir=str(model_directory), **recipes["photos"])
    assert metrics["test"]["accuracy"] > 0.9
    assert set(RGB_BY_CLASS) < set(pipeline("few-shot-concept", model=model_directory).model.vocabulary.phrase_ids)
