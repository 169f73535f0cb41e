"""Tests of `train`, `evaluate` and `predict`, called in-process."""

import json
import shutil

import pytest
import transformers
from PIL import Image
from samples import write_rows

import latentlang
from latentlang.cli.main import main
from latentlang.utils.manifest import stage_files

FIRST_BOX_COLOR = (255, 159, 28)


def test_flags_override_the_recipe_and_stdout_has_only_results(shapeworld, tmp_path, run_cli):
    flags = ["--max_steps", 2, "--hidden-size=8", "--scorer", "bilinear", "--learning_rate", "1e-3", "--image_size", 16]
    lines = run_cli("train", *flags, "l3-conv4", "--data", shapeworld, "--output_dir", tmp_path).splitlines()
    assert [line.split()[0] for line in lines] == ["validation", "test", "test_same", "Test"]
    assert json.loads((tmp_path / "config.json").read_text())["scorer"] == "bilinear"
    metrics = json.loads(run_cli("evaluate", tmp_path, "--data", shapeworld, "--json"))
    mean_accuracy = (metrics["test"]["accuracy"] + metrics["test_same"]["accuracy"]) / 2
    assert lines[-1].startswith(f"Test accuracy: {mean_accuracy:.1%}  (95% interval ")
    assert lines[-1].endswith(", mean of test and test_same)")


def test_oracle_uses_the_gold_description(get_trained_model, shapeworld, run_cli, run_failing_cli):
    flags = ("--data", shapeworld, "--oracle")
    metrics = json.loads(run_cli("evaluate", get_trained_model("l3"), *flags, "--split", "train", "--json"))
    assert metrics["train"]["same_meaning"] == metrics["train"]["true_of_support"] == 1
    assert "true description given" in run_cli("evaluate", get_trained_model("l3"), *flags)
    assert "no oracle mode" in run_failing_cli("evaluate", get_trained_model("lsl"), *flags)


@pytest.mark.parametrize(
    ("command", "expected_substrings"),
    [
        ("train l3-vgg", ["'l3-vgg'", "l3-vgg16", "relational"]),
        ("train --hiden_size 3", ["'hiden_size'", "Did you mean 'hidden_size'"]),
        ("train l3-conv4 --scorer cubic", ["cubic", "bilinear"]),
        ("train --hidden_size 0", ["hidden_size", "above 0"]),
        ("train --max_steps many", ["max_steps", "many"]),
        ("train --data nowhere", ["nowhere", "no such file"]),
        ("train l3-conv4 --backbone resnet19 --data DATA", ["resnet19", "timm"]),
        ("train --data DATA --columns query=probe", ["'probe'", "support, query"]),
        ("train bow", ["--data"]),
        ("train bow --inputs images", ["image_features"]),
        ("evaluate --data DATA --shots 1", ["shots applies to"]),
        ("evaluate --data DATA --split dev", ["'dev'", "test_same"]),
        ("evaluate nowhere", ["nowhere: there is no such model directory"]),
        ("predict --query x.png", ["Pass support, description"]),
        ("study nothing --output_dir out", ["do-images-help"]),
    ],
)
def test_invalid_argument_gives_a_short_error_with_valid_choices(
    command, expected_substrings, run_failing_cli, shapeworld, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    message = run_failing_cli(*[shapeworld if argument == "DATA" else argument for argument in command.split()])
    for substring in expected_substrings:
        assert substring in message
    assert len(message) < 600
    assert not list(tmp_path.rglob("*.*"))


def test_corrupt_test_image_fails_before_training(episode, run_failing_cli, tmp_path):
    data_directory = episode["directory"]
    row = {"support": ["a.png"], "query": "b.png", "label": 1, "description": "x"}
    write_rows(data_directory / "train.jsonl", [row])
    write_rows(data_directory / "test.jsonl", [row, row | {"query": "c.png"}])
    (data_directory / "c.png").write_bytes(b"broken")
    message = run_failing_cli("train", "--data", data_directory, "--output_dir", tmp_path / "model")
    assert "test.jsonl, row 2: cannot read" in message
    assert not list((tmp_path / "model").glob("*"))


def test_predict_prints_the_pipeline_output_and_draws_boxes(episode, run_cli, tmp_path):
    command = ("predict", "shapeworld", "--support", *episode["support"], "--query", episode["yes"])
    pipeline = transformers.pipeline("few-shot-concept", model=latentlang.SHAPEWORLD_MODEL)
    expected = pipeline({"support": episode["support"], "query": episode["yes"]})
    assert json.loads(run_cli(*command, "--json")) == pytest.approx(expected)
    run_cli(*command, "--draw", tmp_path / "drawing.png")
    assert FIRST_BOX_COLOR in {color for _, color in Image.open(tmp_path / "drawing.png").getcolors(2**16)}


def test_predict_classifies_into_class_directories(episode, run_cli, tmp_path):
    classes_directory = tmp_path / "classes"
    for class_name, paths in {"left": episode["support"], "right": [episode["no"]]}.items():
        (classes_directory / class_name).mkdir(parents=True)
        for path in paths:
            shutil.copy(path, classes_directory / class_name)
    output = run_cli("predict", "shapeworld", "--classes", classes_directory, "--query", episode["yes"], "--json")
    assert json.loads(output)["label"] == "left"


def test_unreadable_query_or_row_does_not_affect_the_others(episode, capsys):
    data_directory = episode["directory"]
    (data_directory / "b.png").write_bytes(b"broken")
    rows = [{"support": ["a.png"], "query": name} for name in ("e.png", "b.png", "missing.png", "c.png")]
    table_path = write_rows(data_directory / "rows.jsonl", rows)
    for arguments, expected_errors in (
        (["--support", episode["yes"], "--query", str(data_directory)], [False, True, False, False, False, False]),
        (["--data", str(table_path)], [False, True, True, False]),
    ):
        with pytest.raises(SystemExit, match=r"^1$"):
            main(["predict", "shapeworld", *arguments, "--json"])
        output = capsys.readouterr()
        assert ["error" in json.loads(line) for line in output.out.splitlines()] == expected_errors
        assert "b.png: not a known image format" in output.err


@pytest.mark.parametrize("file_name", ["processor_config.json", "tokenizer.json", "config.json", "model.safetensors"])
@pytest.mark.parametrize("corruption", ["missing", "truncated"])
def test_model_with_missing_or_truncated_file_is_rejected(file_name, corruption, episode, tmp_path, run_failing_cli):
    model_directory = shutil.copytree(latentlang.SHAPEWORLD_MODEL, tmp_path / "copy")
    path = model_directory / file_name
    if corruption == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    message = run_failing_cli("predict", model_directory, "--support", episode["yes"], "--query", episode["no"])
    assert str(model_directory) in message
    assert "\n" not in message


def test_draw_overwrites_only_its_own_output(episode, run_cli, run_failing_cli, tmp_path):
    command = ("predict", "shapeworld", "--support", *episode["support"], "--query", episode["yes"], "--draw")
    assert "did not write" in run_failing_cli(*command, episode["no"])
    assert run_cli(*command, tmp_path / "drawing.png") == run_cli(*command, tmp_path / "drawing.png")


def test_diverged_run_saves_no_model(shapeworld, tmp_path, run_failing_cli):
    flags = (
        "--image_size",
        16,
        "--hidden_size",
        8,
        "--max_steps",
        5,
        "--eval_strategy",
        "no",
        "--learning_rate",
        "1e30",
    )
    assert "diverged" in run_failing_cli("train", "l3-conv4", "--data", shapeworld, "--output_dir", tmp_path, *flags)
    assert not (tmp_path / "config.json").exists()


def test_row_ids_are_escaped_in_text_output_and_preserved_in_json(get_trained_model, tmp_path, run_cli):
    row_ids = ["=SUM(A1)", "two\nlines\t\x1b[2J", "-3", "猫"]
    table_path = write_rows(tmp_path / "rows.jsonl", [{"id": row_id, "text": "pear"} for row_id in row_ids])
    command = ("predict", get_trained_model("majority"), "--data", table_path)
    first_cells = [line.split("\t")[0] for line in run_cli(*command).splitlines()]
    assert first_cells == ["'=SUM(A1)", r"two\nlines\t\x1b[2J", "-3", "猫"]
    assert [json.loads(line)["id"] for line in run_cli(*command, "--json").splitlines()] == row_ids


def test_image_path_matches_under_either_unicode_normalization(episode, run_cli):
    shutil.copy(episode["yes"], episode["directory"] / "cafe\u0301 noir.PNG")
    rows = [{"support": ["a.png"], "query": name} for name in ("caf\u00e9 noir.PNG", "e.png")]
    table_path = write_rows(episode["directory"] / "rows.jsonl", rows)
    first_line, second_line = run_cli("predict", "shapeworld", "--data", table_path).splitlines()
    assert first_line.split("\t")[1:] == second_line.split("\t")[1:]


def test_interrupted_overwrite_keeps_a_finished_model_protected(
    get_trained_model, documents, tmp_path, run_failing_cli
):
    model_directory = shutil.copytree(get_trained_model("majority"), tmp_path / "model")
    with stage_files(model_directory) as staging_directory:
        (staging_directory / "unfinished_run.json").write_text('{"model": "other"}')
    assert "finished model" in run_failing_cli("train", "bow", "--data", documents, "--output_dir", model_directory)
