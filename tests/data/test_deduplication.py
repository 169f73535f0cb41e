"""Near-duplicate texts and images stay in one generated split, and are excluded from held-out metrics."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import write_rows
from xxhash import xxh3_64_hexdigest

import latentlang
from latentlang.data.columns import get_column_values
from latentlang.data.deduplication import compute_signatures
from latentlang.data.tables import TableOptions
from latentlang.studies.document_folds import load_folds_by_language

ENGLISH_TEXT = "the council has voted to close the old bridge for two years while its rusted cables are replaced"
CHINESE_TEXT = "市议会投票决定将老桥关闭两年以便更换生锈的钢缆"


def make_text(seed, word_count=8):
    return " ".join(f"w{word_id}" for word_id in random.Random(seed).choices(range(5000), k=word_count))


def make_image(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((96, 72), Image.BICUBIC)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """A directory in which `N.jpg` is a resized and compressed copy of `N.png`."""
    directory = tmp_path_factory.mktemp("images")
    for seed in range(120):
        image = make_image(seed)
        image.save(directory / f"{seed}.png")
        image.resize((60, 45)).save(directory / f"{seed}.jpg", quality=70)
    return directory


def load_rows(rows, directory, split=True):
    path = write_rows(directory / "all.jsonl", [{"label": "x"} | row for row in rows])
    return latentlang.load_documents(path, split=split)


def compute_row_signatures(rows, directory):
    return compute_signatures(load_rows(rows, directory, split=False)["test"])


def compute_groups(rows, directory):
    return compute_row_signatures(rows, directory).groups


def compute_split_by_id(rows, directory):
    splits = load_rows(rows, directory)
    return {row_id: split_name for split_name, split in splits.items() for row_id in split["id"]}


def train_model(data, directory, **settings):
    return latentlang.train("bow", data, output_dir=str(directory / "model"), **settings)


@pytest.fixture
def evaluate_model(tmp_path, run_cli):
    """Return a function that evaluates the output of `train_model(data, tmp_path)`."""
    return lambda data, *flags: json.loads(run_cli("evaluate", tmp_path / "model", "--data", data, "--json", *flags))


@pytest.mark.parametrize(
    ("first", "second", "is_linked"),
    [
        ({"text": ENGLISH_TEXT}, {"text": f"RT @paper: {ENGLISH_TEXT.upper()}! https://t.co/x1"}, True),
        ({"text": ENGLISH_TEXT}, {"text": f"at last {ENGLISH_TEXT[:-12]}…"}, True),
        ({"text": ENGLISH_TEXT, "title": "Bridge"}, {"text": ENGLISH_TEXT, "title": "Works"}, True),
        ({"text": make_text(1), "title": "Bridge"}, {"text": make_text(2), "title": "bridge"}, True),
        ({"text": CHINESE_TEXT}, {"text": f"转发：{CHINESE_TEXT}。"}, True),
        ({"text": ENGLISH_TEXT}, {"text": "the council has voted to open a new school in the old town hall"}, False),
        ({"text": "https://a.example/1"}, {"text": "https://a.example/2"}, False),
        ({"text": "bridge shut again"}, {"text": "RT @a: RT @b: rt @c bridge shut again"}, True),
        ({"text": "good morning"}, {"text": "@a RT @b: RT @c: Good morning"}, True),
        ({"text": "the bridge is shut #roads"}, {"text": "#news the bridge is shut"}, True),
        ({"text": "the #bridge is shut"}, {"text": "the bridge is shut"}, True),
        ({"text": "so very #happy"}, {"text": "so very #sad"}, False),
        ({"text": "😀"}, {"text": "😡"}, False),
    ],
)
def test_near_duplicate_texts_are_grouped(first, second, is_linked, tmp_path):
    assert compute_groups([first, second], tmp_path).tolist() == [0, 0 if is_linked else 1]


def test_resized_image_is_a_duplicate_but_recolored_and_unreadable_images_are_not(image_directory, tmp_path):
    Image.merge("RGB", make_image(0).split()[::-1]).save(tmp_path / "recolored.png")
    for color in ("red", "black"):
        Image.new("RGB", (9, 9), color).save(tmp_path / f"{color}.png")
        (tmp_path / f"{color}.gif").write_text(color)
    paths = [*(image_directory / name for name in ("0.png", "0.jpg", "1.png")), *sorted(tmp_path.iterdir())]
    assert compute_groups([{"images": str(path)} for path in paths], tmp_path).tolist() == [0, 0, *range(2, 8)]


def test_text_records_match_the_saved_format(tmp_path):
    parts = compute_row_signatures([{"text": ENGLISH_TEXT, "title": CHINESE_TEXT}], tmp_path).parts
    assert xxh3_64_hexdigest(parts["texts"].tobytes()) == "5dda17a68c9d9a1c"


def test_high_frequency_parts_do_not_link_documents(image_directory, tmp_path):
    footer, placeholder_path = make_text(1000, 60), str(image_directory / "0.png")
    rows = [
        {"title": "Untitled", "text": f"{make_text(index // 2)} {footer}", "images": placeholder_path}
        for index in range(200)
    ]
    rows += [{"title": "", "text": "", "images": str(image_directory / f"{index}.png")} for index in range(1, 41)]
    assert len(set(compute_groups(rows, tmp_path))) == 140


def test_giant_component_is_partitioned_without_separating_equal_texts(tmp_path):
    # Each text has four rows, and the titles of the first two connect all texts.
    title_ids = [index % 23 if index % 4 < 2 else index + 23 for index in range(400)]
    rows = [{"title": f"title{title_id}", "text": make_text(index // 4)} for index, title_id in enumerate(title_ids)]
    groups = compute_groups(rows, tmp_path)
    assert np.bincount(groups).max() <= 20
    assert (groups == groups[::4].repeat(4)).all()


def test_section_titles_have_the_minimum_frequency_limit(tmp_path):
    rng = random.Random(0)
    rows = [
        {"title": f"Desk {index % 15}", "text": make_text(index % 290), "label": rng.choice("ab")}
        for index in range(300)
    ]
    assert len(set(compute_groups(rows, tmp_path))) == 290
    metrics = train_model(write_rows(tmp_path / "all.jsonl", rows), tmp_path)["test"]
    assert metrics["samples"] > 15
    assert metrics["trained_on"] == 0


def test_field_outside_inputs_does_not_link_documents(tmp_path, evaluate_model, caplog):
    rows = [
        {"title": f"Desk {index % 4}", "text": make_text(index), "label": "abcd"[index % 4]} for index in range(200)
    ]
    for row in rows[:40]:
        row.update(title="Desk 0", label="a")
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    write_rows(data_directory / "train.jsonl", rows[20:])
    write_rows(data_directory / "test.jsonl", rows[:20])
    assert "test" not in train_model(data_directory, tmp_path / "all_inputs")
    assert "20 of them have the title 'Desk 0'" in caplog.text
    assert "--inputs text" in caplog.text

    path = write_rows(tmp_path / "all.jsonl", rows)
    training_metrics = train_model(path, tmp_path, inputs=["text"])["test"]
    metrics = evaluate_model(path)["test"]
    assert (metrics["samples"], metrics["trained_on"]) == (training_metrics["samples"], 0)


@pytest.mark.parametrize("field", ["text", "images"])
def test_high_frequency_part_links_documents_only_if_it_predicts_a_label(field, image_directory, tmp_path):
    values = [make_text(1000 + seed) if field == "text" else str(image_directory / f"{seed}.png") for seed in range(8)]
    rows = [{"title": make_text(index), field: values[index % 8], "label": "abcd"[index % 4]} for index in range(160)]
    with pytest.raises(ValueError, match=rf"8 independent groups.* 20 of them have the {field.removesuffix('s')}"):
        load_rows(rows, tmp_path)
    for labels in ("abc", "a" * 18 + "b"):  # a placeholder occurs with every label, or with the majority label
        relabeled_rows = [row | {"label": labels[index % len(labels)]} for index, row in enumerate(rows)]
        assert len(set(compute_groups(relabeled_rows, tmp_path))) == 160


def test_saved_fingerprints_identify_label_predicting_parts(tmp_path, evaluate_model):
    texts = [ENGLISH_TEXT if index % 3 == 0 else make_text(-index - 999) for index in range(90)]
    rows = [{"title": make_text(index), "text": text, "label": "abc"[index % 3]} for index, text in enumerate(texts)]
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    write_rows(data_directory / "train.jsonl", rows[3:])
    train_model(data_directory, tmp_path)
    metrics = evaluate_model(write_rows(tmp_path / "new.jsonl", rows[:3]))["test"]
    assert (metrics["samples"], metrics["trained_on"]) == (2, 1)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 59), st.booleans()), max_size=20))
def test_appended_rows_join_the_split_of_their_duplicate_and_move_no_other_row(tmp_path_factory, additions):
    directory = tmp_path_factory.mktemp("appended")
    rows = [{"id": f"old{index}", "title": f"title{index}", "text": make_text(index)} for index in range(60)]
    new_rows = [
        {"id": f"new{index}", "text": make_text(old_index if is_duplicate else 100 + index)}
        for index, (old_index, is_duplicate) in enumerate(additions)
    ]
    old_splits, new_splits = compute_split_by_id(rows, directory), compute_split_by_id(rows + new_rows, directory)
    assert old_splits.items() <= new_splits.items()
    assert len(set(old_splits.values())) == 3
    for index, (old_index, is_duplicate) in enumerate(additions):
        if is_duplicate:
            assert new_splits[f"new{index}"] == old_splits[f"old{old_index}"]


@pytest.fixture(params=["text", "image"])
def paired_rows_path(request, image_directory, tmp_path):
    """A file of 60 pairs of rows with random labels. The rows of a pair have a near-duplicate text or image."""
    rng, rows = random.Random(0), []
    for pair_id in range(60):
        label, text = rng.choice("abcd"), make_text(pair_id)
        if request.param == "text":
            second_text, second_image_name = f"RT {text} wow", f"{60 + pair_id}.png"
        else:
            second_text, second_image_name = make_text(1000 + pair_id), f"{pair_id}.jpg"
        first_image, second_image = str(image_directory / f"{pair_id}.png"), str(image_directory / second_image_name)
        rows.append({"id": f"{pair_id}-0", "text": text, "images": first_image, "label": label})
        rows.append({"id": f"{pair_id}-1", "text": second_text, "images": second_image, "label": label})
    return write_rows(tmp_path / "all.jsonl", rows)


def get_pair_ids(split):
    return {row_id.partition("-")[0] for row_id in split["id"]}


def test_splits_and_folds_keep_near_duplicates_together(paired_rows_path):
    assert sum(len(get_pair_ids(split)) for split in latentlang.load_documents(paired_rows_path).values()) == 60
    [folds] = load_folds_by_language(paired_rows_path, TableOptions(), 5, 2000).values()
    assert len(folds.test_documents) == 120
    assert len(set(folds.groups)) == 60
    assert not any(get_pair_ids(splits["train"]) & get_pair_ids(splits["test"]) for splits in folds.fold_splits)


def test_reordered_file_is_evaluated_on_the_same_rows(paired_rows_path, tmp_path, evaluate_model):
    training_metrics = train_model(paired_rows_path, tmp_path)
    paired_rows_path.write_text("".join(reversed(paired_rows_path.read_text().splitlines(keepends=True))))
    metrics = evaluate_model(paired_rows_path, "--split", "validation", "test")
    expected_count = sum(split["samples"] for split in training_metrics.values())
    assert sum(split["samples"] for split in metrics.values()) == expected_count
    assert metrics["test"]["trained_on"] == 0


def test_user_test_rows_that_overlap_train_are_excluded_and_counted(paired_rows_path, tmp_path, evaluate_model):
    lines = paired_rows_path.read_text().splitlines(keepends=True)
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    (data_directory / "train.jsonl").write_text("".join(lines[:100:2]))
    (data_directory / "test.jsonl").write_text("".join(lines[1::2]))
    training_metrics = train_model(data_directory, tmp_path)["test"]
    evaluation_metrics = evaluate_model(data_directory / "test.jsonl")["test"]
    for metrics in (training_metrics, evaluation_metrics):
        assert (metrics["samples"], metrics["trained_on"]) == (10, 50)


def test_model_without_sketches_is_evaluated_on_its_original_split(run_cli):
    """Release 0.2.0 trained this model on `titles.jsonl`, in which each text has three titles."""
    saved_directory = Path(__file__).parents[1] / "saved/2"
    expected = json.loads((saved_directory / "bow/test_results.json").read_text())
    output = run_cli("evaluate", saved_directory / "bow", "--data", saved_directory / "titles.jsonl", "--json")
    metrics = json.loads(output)["test"]
    assert metrics["samples"] + metrics["trained_on"] == expected["test_samples"]
    assert metrics["trained_on"] > 0


def get_image_seeds(episodes):
    support_cells = [cell for cells in get_column_values(episodes, "support") for cell in cells]
    paths = {cell["path"] for cell in support_cells + get_column_values(episodes, "query")}
    return {int(Path(path).stem) for path in paths}


@pytest.mark.parametrize("class_count", [2, 6])
def test_duplicate_images_in_class_directories_are_in_one_split(class_count, image_directory, tmp_path):
    for class_index in range(class_count):
        class_directory = tmp_path / f"class{class_index}"
        class_directory.mkdir()
        for seed in range(12 * class_index, 12 * class_index + 12):
            shutil.copy(image_directory / f"{seed}.png", class_directory)
            shutil.copy(image_directory / f"{seed}.jpg", class_directory)
        shutil.copy(image_directory / "119.png", class_directory)
    train, validation, test = map(get_image_seeds, latentlang.load_episodes(tmp_path).values())
    assert not train & (validation | test)
    assert len(train | validation | test) == 12 * class_count + 1
