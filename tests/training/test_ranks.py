"""Distributed training with two CPU ranks."""

import json
import os
from itertools import product
from pathlib import Path

import pytest
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from doc_examples import extract_examples
from fork_server import create_call_arguments, run_forked, run_on_two_ranks
from samples import DOCUMENT_MODELS
from training import rank_worker, stock_worker
from transformers import AutoModel

ROOT = Path(__file__).parents[2]
ACCELERATE_CONFIG_DIRECTORY = ROOT / "scripts/accelerate"
pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")


def get_trained_weights(result):
    # The abstention head is fitted by ranking descriptions, which after two steps are tied to within rounding error.
    return {key: weight for key, weight in result["weights"].items() if "limits." not in key}


def get_scores(result):
    return [prediction["score"] for prediction in result["predictions"]]


def test_two_ranks_match_one_process_with_the_same_global_batch(recipes, shapeworld, documents, tmp_path, free_port):
    overrides = {
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "warmup_steps": 0,
        "per_device_train_batch_size": 4,
    }
    settings_by_name = {
        name: recipes[name] | overrides | {"data": str(documents if name in DOCUMENT_MODELS else shapeworld)}
        for name in ("retrieval", "lsl", "meta", "relational", "vlbert", "bow-sift")
    }
    settings_by_name["retrieval"] |= {"scheduled_sampling": "linear", "freeze_backbone": False}
    run_on_two_ranks(*create_call_arguments("training.rank_worker.main", settings_by_name, tmp_path), port=free_port)
    for name, settings in settings_by_name.items():
        rank_0, rank_1 = (torch.load(tmp_path / f"{name}-{rank}.pt") for rank in range(2))
        expected = rank_worker.train_recipe(settings | {"per_device_train_batch_size": 8}, tmp_path / "single" / name)
        torch.testing.assert_close(rank_0["weights"], rank_1["weights"], rtol=0, atol=0)
        torch.testing.assert_close(get_trained_weights(rank_0), get_trained_weights(expected), rtol=1e-3, atol=1e-4)
        assert get_scores(rank_0) == pytest.approx(get_scores(expected), abs=1e-3), name
        if name not in ("meta", "bow-sift"):
            assert len(rank_0["input_ids"][0]) == 4
            assert rank_0["input_ids"][0].tolist() != rank_1["input_ids"][0].tolist()


def test_accelerate_launch_runs_stock_trainer_and_train_command(recipes, shapeworld, tmp_path, free_port):
    """They share one launch, because the launcher starts each rank in a new interpreter."""
    settings = dict(recipes["retrieval"])
    recipe_path, model_directory = tmp_path / "recipe.yaml", tmp_path / "model"
    recipe_path.write_text(yaml.safe_dump({"base": settings.pop("recipe"), **settings}))
    [(_, user_code), *_] = extract_examples((ROOT / "docs/own-model.md").read_text(encoding="utf-8"))
    (tmp_path / "protonet.py").write_text(user_code, encoding="utf-8")
    worker_arguments = {
        "names": ["retrieval", "relational", "relational-photos", "protonet"],
        "backbone": settings["backbone"],
        "data": shapeworld,
        "output_directory": tmp_path,
        "user_module": "protonet",
        "cli_arguments": ["train", recipe_path, "--data", shapeworld, "--output_dir", model_directory],
    }
    command = ["-m", "accelerate.commands.launch", "--main_process_port", free_port]
    command += ["--config_file", ACCELERATE_CONFIG_DIRECTORY / "cpu_ranks.yaml"]
    command += [stock_worker.__file__, json.dumps(worker_arguments, default=str)]
    environment = os.environ | {"LATENTLANG_CACHE": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    process = run_forked(*command, env=environment)
    assert process.returncode == 0, process.stderr

    for name, rank in product(worker_arguments["names"], range(2)):
        result = torch.load(tmp_path / f"{name}-{rank}.pt")
        assert result["world_size"] == 2 and result["logits"].std() > 0
        torch.testing.assert_close(result["logits"], result["saved_model_logits"], atol=1e-4, rtol=1e-4)

    assert process.stdout.count("Test accuracy") == 1 and "n=13)" in process.stdout
    assert json.loads((model_directory / "train_results.json").read_text())["epoch"] == pytest.approx(4 * 16 / 48)
    assert len(AutoModel.from_pretrained(model_directory).index_ids) == 48
    assert sorted(file.suffix for file in (tmp_path / "cache/features").iterdir()) == [".lock", ".rows", ".sqlite"]


@pytest.mark.parametrize("path", sorted(ACCELERATE_CONFIG_DIRECTORY.iterdir()), ids=lambda path: path.name)
def test_accelerate_config_is_valid(path):
    assert load_config_from_file(str(path)).num_processes >= 1
