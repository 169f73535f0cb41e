"""The `language-on-photos` study, and its folds of caption episodes."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import latentlang
from latentlang.data.caption_episodes import FOLD_COUNT, CaptionedImages
from latentlang.data.columns import get_column_values
from latentlang.data.tables import TableOptions
from latentlang.studies.base import StudyRunner
from latentlang.studies.run import load_study

WORD_FORMS = [("man", "men"), ("dog", "dogs"), ("run", "ran"), ("jump", "jumping"), ("child", "children")]
WORD_FORMS += [(word, word) for word in ("snow", "beach", "ball", "hat", "rock", "tree", "boat")]
DUPLICATE_COUNT = 60


@pytest.fixture(scope="module")
def caption_directory(tmp_path_factory):
    """Return 360 images that each encode one word as a colour pattern. `N_copy.jpg` is a near-duplicate of `N.png`."""
    directory = tmp_path_factory.mktemp("<captioned>")
    rng = np.random.default_rng(0)
    patterns = rng.integers(180, size=(len(WORD_FORMS), 4, 4, 3))
    lines = ["image,caption"]
    for index in range(360):
        occurrence, word_index = divmod(index, len(WORD_FORMS))
        pixels = (patterns[word_index] + rng.integers(70, size=(4, 4, 3))).astype(np.uint8)
        image = Image.fromarray(pixels).resize((32, 32), Image.Resampling.NEAREST)
        file_names = [f"{index}.png", f"{index}_copy.jpg"] if index < DUPLICATE_COUNT else [f"{index}.png"]
        for file_name in file_names:
            image.save(directory / file_name, quality=95, subsampling=0)
            lines.append(f"{file_name},The {WORD_FORMS[word_index][occurrence % 2]}")
    (directory / "captions.txt").write_text("\n".join(lines))
    return directory


def get_image_indices(episode):
    """Return the indices of the support images and the query. A duplicate has the index of its original."""
    return [int(Path(cell["path"]).stem.removesuffix("_copy")) for cell in [*episode["support"], episode["query"]]]


def assert_pairwise_disjoint(sets):
    assert all(first.isdisjoint(second) for first, second in combinations(sets, 2))


def test_splits_share_no_concept_or_image(caption_directory, caplog):
    images = CaptionedImages.from_file(caption_directory / "captions.txt", TableOptions(), min_image_count=3)
    assert f"{DUPLICATE_COUNT} duplicate images" in caplog.text
    study = load_study("language-on-photos").model_copy(update={"shots": 2, "max_train_episodes": 300})

    tested_words = []
    for fold_index in range(FOLD_COUNT):
        splits = study.build_fold(images, fold_index)
        assert 280 < len(splits["train"]) <= 300
        assert len(splits["test"]) == 2 * study.test_pairs * len(WORD_FORMS) / FOLD_COUNT
        images_by_split = {name: set() for name in splits}
        words_by_split = {}
        for name, split in splits.items():
            for episode in split.with_format("arrow")[:].to_pylist():
                image_indices = get_image_indices(episode)
                is_positive = [episode["concept"] in WORD_FORMS[index % len(WORD_FORMS)] for index in image_indices]
                assert is_positive == [True, True, episode["label"]]
                assert image_indices[-1] not in image_indices[:-1]
                images_by_split[name].update(image_indices)
            assert np.mean(get_column_values(split, "label")) == 0.5
            concept_names = set(get_column_values(split, "concept"))
            words_by_split[name] = {forms for forms in WORD_FORMS if concept_names.intersection(forms)}
        assert_pairwise_disjoint(images_by_split.values())
        assert_pairwise_disjoint(words_by_split.values())
        tested_words += words_by_split["test"]
    assert sorted(tested_words) == sorted(WORD_FORMS)


def test_study_compares_all_systems_on_held_out_concepts(
    caption_directory, get_trained_model, recipes, tmp_path, run_cli, monkeypatch
):
    train_splits = {}
    train_recipe = StudyRunner.train_recipe

    def record_train_split(runner, name, recipe_values, splits, *args):
        train_splits[name] = splits["train"]
        return train_recipe(runner, name, recipe_values, splits, *args)

    monkeypatch.setattr(StudyRunner, "train_recipe", record_train_split)
    tiny_settings = {key: value for key, value in recipes["l3"].items() if key != "recipe"} | {"max_steps": 2}
    settings = {
        "base": "language-on-photos",
        "model": str(get_trained_model("photos")),
        "settings": {"l3-photos": tiny_settings},
        "systems": [
            {"name": "Control", "settings": {"method": "lsl"}, "shuffle_captions": True},
            {"name": "L3", "settings": {"method": "l3"}, "retrieval": True, "baselines": ["Control"]},
        ],
        "tuning": [{}],
        "seeds": [1],
        "shots": 2,
        "train_pairs": 4,
        "validation_pairs": 4,
        "test_pairs": 2,
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(settings))

    stdout = run_cli("study", tmp_path / "study.yaml", "--data", caption_directory, "--output_dir", tmp_path)

    assert "12 unseen concepts" in stdout
    assert "No trained method clearly beats chance" in stdout
    results = json.loads((tmp_path / "results.json").read_text())
    accuracies = {name: system["value"] for name, system in results["systems"].items()}
    assert len(accuracies) == 6
    assert accuracies["Nearest mean"] > 0.7  # even with a randomly initialized backbone
    expected_difference = accuracies["L3"] - accuracies["Control"]
    assert results["leads"]["L3 − Control"]["value"] == pytest.approx(expected_difference, abs=2e-4)
    intact_split, shuffled_split = train_splits["L3, fold 1, seed 1"], train_splits["Control, fold 1, seed 1"]
    assert sorted(shuffled_split["description"]) == sorted(intact_split["description"])
    assert np.mean(np.equal(list(shuffled_split["description"]), list(intact_split["description"]))) < 0.4
    assert get_column_values(shuffled_split, "support") == get_column_values(intact_split, "support")
    assert results["systems"]["L3 with retrieval"]["named"] == 0  # its index contains only training captions
    assert "&lt;captioned&gt;" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("system", "message"),
    [
        ({"name": "A", "settings": {"method": "meta"}, "baselines": ["B"]}, "Unknown baseline of A: 'B'"),
        ({"name": "Nearest mean"}, "two systems have the name 'Nearest mean'"),
        ({"name": "A", "settings": {"method": "lsl"}, "retrieval": True}, "cannot have retrieval=true"),
        ({"name": "A", "settings": {"method": "meta"}, "shuffle_captions": True}, "cannot have shuffle_captions=true"),
        ({"name": "A", "settings": {"freeze_backbone": False}}, "requires freeze_backbone=true"),
        ({"name": "A"}, "the nearest mean requires"),
    ],
)
def test_invalid_system_is_rejected_before_training(system, message, tmp_path, run_failing_cli):
    (tmp_path / "study.yaml").write_text(yaml.safe_dump({"base": "language-on-photos", "systems": [system]}))
    assert message in run_failing_cli("study", tmp_path / "study.yaml", "--output_dir", tmp_path)


def test_caption_file_accepts_column_mapping_and_image_folder(caption_directory, tmp_path, run_failing_cli):
    rows = (caption_directory / "captions.txt").read_text().splitlines()[1:]
    caption_path = tmp_path / "captions.csv"
    caption_path.write_text("\n".join(["file,sentence", *rows]))
    columns = {"image": "file", "caption": "sentence"}
    splits = latentlang.load_episodes(caption_path, columns, image_folder=caption_directory)
    assert splits["test"]["concept"] == latentlang.load_episodes(caption_directory)["test"]["concept"]

    caption_path.write_text("\n".join(["file,sentence", *rows[:40]]))
    flags = ("--data", caption_path, "--columns", "image=file", "caption=sentence", "--image_folder", caption_directory)
    message = run_failing_cli("study", "language-on-photos", "--output_dir", tmp_path / "out", *flags)
    assert "Of 20 distinct images" in message


def test_study_rejects_missing_captions_and_too_few_images(caption_directory, tmp_path, run_failing_cli):
    command = ("study", "language-on-photos", "--output_dir", tmp_path / "out", "--data", tmp_path)
    assert "expected a directory with a captions.txt" in run_failing_cli(*command)

    (tmp_path / "images").symlink_to(caption_directory)
    lines = (caption_directory / "captions.txt").read_text().splitlines()
    (tmp_path / "captions.txt").write_text("\n".join(lines[:41]))
    assert "too few images or concepts. Of 20 distinct images" in run_failing_cli(*command)
