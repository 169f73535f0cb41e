"""Training overwrites only files that latentlang wrote, and a model directory is loadable at every moment."""

import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from samples import write_rows
from transformers import pipeline

import latentlang


@pytest.fixture
def model_directory(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def train_command(tmp_path, model_directory):
    write_rows(tmp_path / "train.jsonl", [{"text": label, "label": label} for label in "ab"])
    return ("train", "majority", "--data", tmp_path, "--output_dir", model_directory)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("flags", [(), ("--overwrite_output_dir",), ("--resume_from_checkpoint",)])
@pytest.mark.parametrize(
    "name", ["checkpoint-500/optimizer.pt", "README.md", "config.json", "tokenizer.json", "eval_results.json"]
)
def test_untracked_file_is_never_overwritten(name, flags, train_command, model_directory, run_failing_cli):
    path = model_directory / name
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    assert "other work" in run_failing_cli(*train_command, *flags)
    assert read_files(model_directory) == {path: b"{}"}


def test_overwrite_keeps_user_files_and_rejects_edited_ones(train_command, model_directory, run_cli, run_failing_cli):
    model_directory.mkdir()
    (model_directory / "images.py").write_text("user code")
    original_umask = os.umask(0o022)
    run_cli(*train_command)
    run_cli(*train_command, "--overwrite_output_dir")
    os.umask(original_umask)
    assert (model_directory / "images.py").read_text() == "user code"
    assert (model_directory / "model.safetensors").stat().st_mode & 0o777 == 0o644

    (model_directory / "README.md").write_text("edited card")
    assert "README.md, or it has been edited" in run_failing_cli(*train_command, "--overwrite_output_dir")


def test_format_1_model_without_manifest_can_be_overwritten(train_command, model_directory, run_cli):
    shutil.copytree(Path(__file__).parents[1] / "saved/1/linear", model_directory)
    run_cli(*train_command, "--overwrite_output_dir")
    assert pipeline("document-classification", model=model_directory)("a")["label"] in "ab"


def test_directory_locked_by_another_run_is_rejected(train_command, model_directory, run_failing_cli):
    model_directory.mkdir()
    with FileLock(model_directory / ".latentlang.lock"):
        assert "Another run is using" in run_failing_cli(*train_command, "--overwrite_output_dir")


def test_old_or_new_model_loads_after_every_rename_of_an_overwrite(tmp_path, model_directory, monkeypatch):
    def train_model(labels):
        write_rows(tmp_path / "train.jsonl", [{"text": label, "label": label} for label in labels])
        latentlang.train("bow", tmp_path, output_dir=str(model_directory), overwrite_output_dir=True)

    def replace_and_predict(source, target):
        original_replace(source, target)
        if Path(target).suffix != ".py":
            predictions.append(pipeline("document-classification", model=model_directory)("a x")["label"])

    train_model("ab")
    original_replace, predictions = Path.replace, []
    monkeypatch.setattr(Path, "replace", replace_and_predict)
    train_model("xyz")
    assert predictions == sorted(predictions)
    assert set(predictions) == {"a", "x"}
    assert predictions.count("x") > 5
