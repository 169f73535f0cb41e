"""Episodes from a captions file, as `load_episodes` samples them and as the Trainer resamples them."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import latentlang
from latentlang.data.columns import get_column_values
from latentlang.data.episode_sampling import EPISODE_COUNTS
from latentlang.evaluation.evaluate import encode_split
from latentlang.training.initialization import create_model
from latentlang.training.sampling import BatchSpec, EpisodeBatchBuilder

WORDS = ["dog", "snow", "beach", "ball", "hat", "rock", "tree", "boat", "bike", "lake", "grass", "road"]
IMAGE_COUNT = 200
# The first two words of an image are in both of its captions. The third is in one, so the image is not its negative.
WORDS_BY_IMAGE = [np.random.default_rng(index).permutation(WORDS)[:3].tolist() for index in range(IMAGE_COUNT)]


def get_captions(image_index):
    first, second, third = WORDS_BY_IMAGE[image_index]
    return [f"There was a {first} by the {second} .", f"There was a {second} with a {first} and a {third} ."]


def write_captions(path, image_indices, extra_lines=()):
    lines = [f"{index}.png,{caption}" for index in image_indices for caption in get_captions(index)]
    path.write_text("\n".join(["image,caption", *lines, *extra_lines]))
    return path


@pytest.fixture(scope="module")
def caption_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("captions")
    for index in range(IMAGE_COUNT):
        pixels = np.random.default_rng(index).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    write_captions(directory / "captions.txt", range(IMAGE_COUNT))
    return directory


@pytest.fixture(autouse=True)
def small_episode_counts(monkeypatch):
    for split_name, count in {"train": 200, "validation": 20, "test": 80}.items():
        monkeypatch.setitem(EPISODE_COUNTS, split_name, count)


def list_rows(split):
    return split.with_format("arrow")[:].to_pylist()


def get_image_index(cell):
    return int(Path(cell["path"]).stem)


def get_image_indices(split):
    return {get_image_index(cell) for row in list_rows(split) for cell in [*row["support"], row["query"]]}


def test_episodes_have_whole_captions_true_labels_and_disjoint_splits(caption_directory):
    splits = latentlang.load_episodes(caption_directory)
    for split in splits.values():
        for row in list_rows(split):
            assert row["concept"] in WORDS
            assert row["description"] == get_captions(get_image_index(row["support"][0]))[0]
            assert row["query"] not in row["support"]
            assert all(row["concept"] in WORDS_BY_IMAGE[get_image_index(cell)][:2] for cell in row["support"])
            query_words = WORDS_BY_IMAGE[get_image_index(row["query"])]
            assert row["concept"] in query_words[:2] if row["label"] else row["concept"] not in query_words
        assert np.mean(get_column_values(split, "label")) == 0.5
    for first, second in combinations(splits.values(), 2):
        assert get_image_indices(first).isdisjoint(get_image_indices(second))
        assert set(first["concept"]).isdisjoint(second["concept"])


def test_splits_are_stable_under_other_shots_and_added_images(caption_directory, tmp_path):
    splits = latentlang.load_episodes(caption_directory)
    one_shot_splits = latentlang.load_episodes(caption_directory, shots=1)
    assert list(one_shot_splits["test"]["concept"]) == list(splits["test"]["concept"])
    subset_path = write_captions(tmp_path / "captions.txt", range(30, IMAGE_COUNT))
    subset_splits = latentlang.load_episodes(subset_path, image_folder=caption_directory)
    assert get_image_indices(subset_splits["train"]).isdisjoint(get_image_indices(splits["test"]))


def test_image_without_a_caption_is_not_a_negative(caption_directory, tmp_path, caplog):
    path = write_captions(tmp_path / "captions.txt", range(20, IMAGE_COUNT), [f"{index}.png," for index in range(20)])
    splits = latentlang.load_episodes(path, image_folder=caption_directory)
    assert "skipping 20 images with no caption" in caplog.text
    assert min(get_image_indices(splits["train"])) >= 20


@pytest.mark.parametrize("config_class", [latentlang.L3Config, latentlang.RelationalConfig])
def test_training_batches_have_only_true_negatives(config_class, caption_directory, tmp_path):
    """The episodes go through a Parquet file, which must keep what the sampler needs."""
    original_dataset = latentlang.load_episodes(caption_directory)["train"]
    original_dataset.to_parquet(tmp_path / "train.parquet")
    dataset = latentlang.load_episodes(tmp_path)["train"]
    split = encode_split(dataset, *create_model(config_class(image_size=16, hidden_size=8), dataset), training=True)
    episodes, rows = split.encoded_data, list_rows(original_dataset)
    image_indices = torch.full((len(episodes.features),), -1)
    image_indices[episodes.query[:, 0]] = torch.tensor([get_image_index(row["query"]) for row in rows])
    image_indices[episodes.support] = torch.tensor([list(map(get_image_index, row["support"])) for row in rows])
    build_batch = EpisodeBatchBuilder(replace(split, encoded_data=replace(episodes, features=image_indices)))

    batch = build_batch(BatchSpec(torch.arange(len(rows)), slice(None), torch.Generator(), step=0, max_steps=1))

    queries = batch["features"][batch["query"][:, 0]].tolist()
    for row, query, label in zip(rows, queries, batch["labels"][:, 0].tolist(), strict=True):
        assert (row["concept"] in WORDS_BY_IMAGE[query]) == label
    if split.model.contrastive:
        contrast_images = batch["schedule"]["contrast"].tolist()
        expected = [[row["concept"] not in WORDS_BY_IMAGE[image] for image in contrast_images] for row in rows]
        assert batch["schedule"]["others"].tolist() == expected
    else:
        assert 0.35 < batch["labels"].float().mean() < 0.65
        assert np.mean(np.equal(queries, [get_image_index(row["query"]) for row in rows])) < 0.3


@pytest.mark.parametrize("has_query_concepts", [True, False])
def test_stock_trainer_contrasts_only_with_negatives(has_query_concepts, caption_directory, tmp_path, monkeypatch):
    dataset = latentlang.load_episodes(caption_directory)["train"].select(range(0, 190, 7))
    dataset = dataset if has_query_concepts else dataset.remove_columns("query_concepts")
    model, processor = create_model(latentlang.RelationalConfig(image_size=16, hidden_size=8), dataset)
    calls, compute_loss = [], model.loss
    monkeypatch.setattr(model, "loss", lambda *arguments: calls.append(arguments) or compute_loss(*arguments))
    args = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=1,
        per_device_train_batch_size=len(dataset),
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=True,
    )
    transformers.Trainer(model, args, latentlang.EpisodeCollator(processor), dataset).train()

    [(episodes, schedule)], rows = calls, list_rows(dataset)
    if has_query_concepts:
        image_indices = episodes.query[:, 0]
        query_words = [WORDS_BY_IMAGE[get_image_index(row["query"])] for row in rows]
        expected = [[row["concept"] not in words for words in query_words] for row in rows]
    else:
        image_indices = episodes.support[:, 0]
        expected = [[row["concept"] != other["concept"] for other in rows] for row in rows]
    assert torch.equal(schedule["contrast"], episodes.features[image_indices])
    assert schedule["others"].tolist() == expected


def test_l3_trains_on_captions_and_rejects_ways(caption_directory, recipes, tmp_path, run_failing_cli):
    metrics = latentlang.train(data=caption_directory, output_dir=tmp_path, **recipes["l3"])
    assert "bleu_1" in metrics["test"]
    assert "there" in (tmp_path / "tokenizer.json").read_text()
    assert "overlap" in run_failing_cli("evaluate", tmp_path, "--data", caption_directory, "--ways", 2)
