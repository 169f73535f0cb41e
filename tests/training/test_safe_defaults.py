"""Defaults that must not give a wrong result, lose a file or keep training data where a push would find it."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from samples import TOPICS, draw_scene, write_rows

import latentlang
from latentlang.data.episode_sampling import EPISODE_COUNTS
from latentlang.data.shapeworld.episodes import SPLIT_SIZES
from latentlang.evaluation.evaluate import evaluate_model, get_task
from latentlang.hub.cards import has_built_in_dataset_results
from latentlang.models.auto import load_model, load_pipeline
from latentlang.search.concept_spec import resolve_pipeline
from latentlang.training.arguments import should_use_cpu
from latentlang.utils.model_directory import FINGERPRINTS_NAME

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
ROWS = [{"text": f"item{index} {words}", "label": label} for index in range(30) for label, words in TOPICS.items()]


def save_copy(source, output_directory):
    load_pipeline(source).save_pretrained(output_directory)
    return output_directory


def count_scored_rows(model_directory, data):
    metrics = evaluate_model(model_directory, data)["test"]
    return metrics["samples"], metrics["trained_on"]


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("documents") / "all.jsonl", ROWS)


@pytest.fixture(scope="module")
def document_model(data_path):
    latentlang.train("bow", data_path, output_dir=str(data_path.with_name("model")))
    return data_path.with_name("model")


@pytest.mark.parametrize("name", ["2/bow", "3/documents-model"])
def test_older_document_model_moves_its_fingerprints_out_of_the_weights(name, tmp_path):
    old_weights = load_file(SAVED_DIRECTORY / name / "model.safetensors")
    save_copy(SAVED_DIRECTORY / name, tmp_path)
    assert not [key for key in load_file(tmp_path / "model.safetensors") if key.startswith("trained_")]
    for directory in (SAVED_DIRECTORY / name, tmp_path):
        fingerprints = load_model(directory)[0].training_fingerprints
        restored = {f"trained_parts.{kind}": records for kind, records in fingerprints.parts.items()}
        assert {key: array.tolist() for key, array in (restored | {"trained_keys": fingerprints.keys}).items()} == {
            key: tensor.tolist() for key, tensor in old_weights.items() if key.startswith("trained_")
        }


def test_model_without_fingerprints_recognizes_its_training_data(document_model, data_path, tmp_path, caplog):
    downloaded = shutil.copytree(document_model, tmp_path / "model", ignore=shutil.ignore_patterns(FINGERPRINTS_NAME))
    expected = count_scored_rows(document_model, data_path)
    assert count_scored_rows(downloaded, data_path) == expected and expected[0] < len(ROWS) / 4
    assert FINGERPRINTS_NAME not in caplog.text
    evaluate_model(downloaded, write_rows(tmp_path / "subset.jsonl", ROWS[:20]))
    assert "cannot be excluded" in caplog.text


def test_fingerprints_of_other_data_are_ignored_and_corrupt_file_is_reported(
    document_model, get_trained_model, tmp_path
):
    directory = shutil.copytree(document_model, tmp_path / "model")
    shutil.copy(get_trained_model("majority") / FINGERPRINTS_NAME, directory)
    assert not len(load_model(directory)[0].training_fingerprints.keys)
    (directory / FINGERPRINTS_NAME).write_bytes(b"truncated")
    with pytest.raises(ValueError, match=f"{FINGERPRINTS_NAME} is corrupt"):
        load_model(directory)


@pytest.mark.parametrize("name", ["README.md", "eval_results.json"])
def test_users_file_beside_a_saved_model_is_kept(name, document_model, data_path, tmp_path, run_cli, run_failing_cli):
    path = save_copy(document_model, tmp_path) / name
    path.write_text("user content")
    (tmp_path / ".gitignore").write_text("user content")
    command = ("train", "majority", "--data", data_path, "--output_dir", tmp_path, "--overwrite_output_dir")
    for _ in range(2):
        assert f"did not write {name}" in run_failing_cli(*command)
    assert path.read_text() == "user content"
    path.unlink()
    for _ in range(2):
        run_cli(*command)
        assert (tmp_path / ".gitignore").read_text() == f"user content\n{FINGERPRINTS_NAME}\n"


def test_saving_adds_fingerprints_to_users_gitignore(document_model, tmp_path):
    (tmp_path / ".gitignore").write_bytes(b"*.log\r\n")
    save_copy(document_model, tmp_path)
    assert (tmp_path / ".gitignore").read_bytes() == b"*.log\r\n" + FINGERPRINTS_NAME.encode() + b"\n"


def test_overwriting_deletes_the_previous_models_files(document_model, recipes, shapeworld, tmp_path):
    save_copy(document_model, tmp_path)
    [modeling_file] = tmp_path.glob("latentlang_*modeling_documents.py")
    (tmp_path / "latentlang_demo.py").write_text("user content")
    latentlang.train(data=shapeworld, output_dir=str(tmp_path), overwrite_output_dir=True, **recipes["prototype"])
    names = {path.name for path in tmp_path.iterdir()}
    assert names.isdisjoint({"tokenizer.json", FINGERPRINTS_NAME, modeling_file.name})
    assert "latentlang_demo.py" in names and load_model(tmp_path)


def test_from_model_needs_data_unless_it_was_trained_on_the_default(
    get_trained_model, tmp_path, run_cli, run_failing_cli, monkeypatch
):
    for source in (get_trained_model("relational"), save_copy(get_trained_model("l3"), tmp_path / "no-card"), "photos"):
        assert f"{source} needs --data" in run_failing_cli(
            "train", "--from_model", source, "--output_dir", tmp_path / "new"
        )
    assert not (tmp_path / "new").exists()
    monkeypatch.setenv("LATENTLANG_CACHE", str(tmp_path / "cache"))
    for split in SPLIT_SIZES:
        monkeypatch.setitem(SPLIT_SIZES, split, 8)
    run_cli("train", "--from_model", "shapeworld", "--output_dir", tmp_path / "new")
    assert has_built_in_dataset_results((tmp_path / "new/README.md").read_text())


@pytest.mark.parametrize("directory_name", ["my-model", "shapeworld_model"])
def test_concept_of_custom_relational_model_needs_that_model(
    directory_name, episode, tmp_path, run_cli, run_failing_cli
):
    custom_model = save_copy("shapeworld", tmp_path / directory_name)
    expected_message = f"{directory_name}, which is not a shipped one"
    concepts = [load_pipeline(model).induce(support=episode["support"]) for model in ("shapeworld", custom_model)]
    for name, concept in zip(("shipped", "custom"), concepts, strict=True):
        concept.save(tmp_path / f"{name}.safetensors")
    query = ("--query", episode["yes"])
    assert "\tfits\t" in run_cli("predict", "--concept", tmp_path / "shipped.safetensors", *query)
    custom_concept = ("--concept", tmp_path / "custom.safetensors")
    assert "\tfits\t" in run_cli("predict", custom_model, *custom_concept, *query)
    assert expected_message in run_failing_cli("predict", *custom_concept, *query)
    assert expected_message in run_failing_cli("find", episode["directory"], *custom_concept)
    with pytest.raises(ValueError, match=expected_message):
        resolve_pipeline(None, concepts)


@pytest.mark.parametrize(
    ("environment", "is_rejected"),
    [
        ({"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "LOCAL_RANK": "0"}, True),
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "3"}, True),
        ({"WORLD_SIZE": "4"}, True),
        ({"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}, False),
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "1"}, False),
    ],
)
def test_more_ranks_than_gpus_are_rejected(environment, is_rejected, monkeypatch, run_failing_cli, tmp_path):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if is_rejected:
        message = run_failing_cli("train", "--output_dir", tmp_path)
        assert "4 processes" in message and "GPU count is 2" in message
    else:
        assert not should_use_cpu()


def test_trained_classes_that_moved_to_a_held_out_split_are_not_scored(recipes, tmp_path, monkeypatch, caplog):
    def add_classes(indices):
        for index in indices:
            directory = data / class_names[index]
            directory.mkdir(parents=True)
            for image_index in range(2):
                color = (12 * index, 255 - 12 * index, 200 * image_index)
                draw_scene(10 + 2 * index, 54, 10 + 40 * image_index, color).save(directory / f"{image_index}.png")

    def list_classes(splits, *names):
        return {concept for name in names for concept in splits[name]["concept"]}

    for split in EPISODE_COUNTS:
        monkeypatch.setitem(EPISODE_COUNTS, split, 40)
    data = tmp_path / "classes"
    # Classes are partitioned in this order, so the later ones enlarge the held-out splits at the expense of train.
    class_names = sorted((f"class{index}" for index in range(14)), key=lambda name: sha256(name.encode()).digest())
    add_classes(range(8))
    trained_classes = list_classes(latentlang.load_episodes(data), "train")
    latentlang.train(data=data, output_dir=str(tmp_path / "model"), **recipes["prototype"])
    add_classes(range(8, 14))
    held_out_classes = list_classes(latentlang.load_episodes(data), "validation", "test")
    assert held_out_classes & trained_classes

    config = latentlang.PhotosConfig.from_dict(json.loads((tmp_path / "model/config.json").read_bytes()))
    scored_classes = list_classes(get_task(config).load_splits(data, config), "validation", "test")
    assert scored_classes == held_out_classes - trained_classes and "are excluded" in caplog.text
