"""Tests of argument parsing, help output and the standard streams."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from latentlang.cli.main import main
from latentlang.cli.model_commands import StudyCommand


def test_entry_point_imports_no_heavy_library():
    script = "import sys, latentlang.cli.main; assert not {'torch', 'numpy', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_train_help_lists_recipes_or_the_settings_of_one_recipe(run_cli, capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "l3-vgg16" in capsys.readouterr().out
    settings = run_cli("train", "l3-vgg16", "--help")
    assert '--scorer "dot"' in settings
    assert "--max_steps 1000" in settings
    assert "svm_c" not in settings


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("find album --concept a --concept b", "--concept"),
        ("find album --description a --top 1 --description=b", "--description"),
        ("describe a.png --device cpu --device cuda", "--device"),
        ("predict --data a.csv --output b.csv --output c.csv", "--output"),
        ("evaluate --columns text=a --columns label=b text=c", "--columns text"),
        ("data shapeworld --output_dir a --seed 0 --seed 1", "--seed"),
        ("data shapeworld --output_dir a --sizes train=1 train=2", "--sizes train"),
        ("train --output_dir a --output-dir b", "--output_dir"),
        ("train --max_steps 1 --max-steps=2", "--max_steps"),
        ("train --bf16 --bf16 false", "--bf16"),
    ],
)
def test_duplicate_flag_is_rejected(command, flag, run_cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        run_cli(*command.split())
    assert f"{flag} is given twice" in capsys.readouterr().err


def test_repeated_list_flag_accumulates_values(run_cli, monkeypatch):
    monkeypatch.setattr(StudyCommand, "run", lambda self: print(self.args.seeds, self.args.data, file=self.stdout))
    command = "study any --output_dir a --seeds 1 --data b --seeds 2 3 --data c"
    assert run_cli(*command.split()) == "[1, 2, 3] ['b', 'c']\n"


def test_only_allocation_failures_are_reported_as_out_of_memory(run_cli, run_failing_cli, monkeypatch):
    command = ("study", "any", "--output_dir", "a")
    monkeypatch.setattr(StudyCommand, "run", lambda self: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in run_failing_cli(*command)
    monkeypatch.setattr(StudyCommand, "run", lambda self: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError, match="size of tensor"):
        run_cli(*command)


def test_piped_stdout_is_utf_8_and_piped_stderr_is_empty(episode, tmp_path):
    query = shutil.copy(episode["yes"], tmp_path / "猫.png")
    # An in-process command may have set the first, and the second would load the test suite's sitecustomize.py.
    excluded_variables = ("HF_HUB_DISABLE_PROGRESS_BARS", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in excluded_variables}
    process = subprocess.run(
        [
            sys.executable,
            "-m",
            "latentlang",
            "predict",
            "shapeworld",
            "--support",
            *episode["support"],
            "--query",
            query,
        ],
        env=environment | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    assert process.stdout.split("\t")[:2] == [str(query), "fits"]
    assert process.stderr == ""
