"""Device placement and 16-bit precision, tested without a GPU."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from fork_server import create_call_arguments, run_forked
from samples import DOCUMENT_MODELS, FEW_SHOT_MODELS, TOPICS
from transformers import PreTrainedModel, pipeline

import latentlang
from latentlang.hub.datasets import save_shapeworld
from latentlang.models.auto import load_model

ACCELERATE_CONFIG_DIRECTORY = Path(__file__).parents[2] / "scripts/accelerate"


@pytest.mark.skipif(torch.accelerator.is_available(), reason="test_gpu.py covers a real accelerator")
def test_mock_device_scores_match_cpu_for_every_model(recipes, documents, tmp_path):
    shapeworld = tmp_path / "shapeworld"
    save_shapeworld(shapeworld, sizes={"train": 12, "validation": 6, "test": 3})
    settings_by_name = {
        name: recipes[name] | {"data": str(documents if name in DOCUMENT_MODELS else shapeworld)}
        for name in FEW_SHOT_MODELS + DOCUMENT_MODELS
    }
    for settings in settings_by_name.values():
        settings |= {"max_steps": 1, "eval_strategy": "no", "optim": "sgd"}
    settings_by_name["l3"] |= {
        "scheduled_sampling": "linear",
        "backbone": "conv4",
        "pretrained": False,
        "freeze_backbone": False,
    }
    settings_by_name["photos"] |= {"precision": "float32"}  # otherwise only the CPU would use int8
    process = run_forked(*create_call_arguments("training.device_worker.main", settings_by_name, tmp_path))
    assert process.returncode == 0, process.stderr
    scores_by_name = json.loads((tmp_path / "scores.json").read_text())
    assert scores_by_name.keys() == settings_by_name.keys()
    for name, (device_scores, cpu_scores) in scores_by_name.items():
        assert device_scores == pytest.approx(cpu_scores, abs=0.05 if name == "documents" else 1e-3), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", FEW_SHOT_MODELS + DOCUMENT_MODELS)
def test_16_bit_pipeline_scores_are_close_to_float32(name, dtype, get_trained_model, episode):
    images = [episode["yes"], episode["no"], episode["support"][0]]
    task, inputs = "few-shot-concept", [{"support": episode["support"], "query": image} for image in images]
    if name in DOCUMENT_MODELS:
        texts = [*TOPICS.values(), "a note"]
        task, inputs = "document-classification", [{"text": text, "images": images[:1]} for text in texts]
    half_pipeline = pipeline(task, model=get_trained_model(name), dtype=dtype)
    float32_pipeline = pipeline(task, model=get_trained_model(name), dtype=torch.float32)
    scores = [prediction["score"] for prediction in half_pipeline(inputs)]
    expected = [prediction["score"] for prediction in float32_pipeline(inputs)]
    assert half_pipeline.model.dtype == (torch.float32 if name in ("photos", "prototype") else dtype)
    # A tiny model's scores have a narrow range, so a fixed tolerance would also pass a model that ignored its input.
    tolerance = max((max(expected) - min(expected)) / 4, torch.finfo(dtype).eps)
    assert scores == pytest.approx(expected, abs=tolerance)


def test_fp16_full_eval_keeps_model_in_float32(shapeworld, tmp_path):
    model, processor = load_model(latentlang.SHAPEWORLD_MODEL)
    args = latentlang.TrainingArguments(str(tmp_path), fp16_full_eval=True)
    trainer = latentlang.Trainer(model, args, processing_class=processor)
    assert trainer.evaluate(latentlang.load_episodes(shapeworld)["test"])["eval_accuracy"] > 0.9
    assert model.dtype == torch.float32


def test_hub_kernels_are_never_enabled(get_trained_model, recipes, documents, tmp_path, monkeypatch):
    model_directory = get_trained_model("vlbert")
    use_kernels_values = []
    monkeypatch.setattr(
        PreTrainedModel, "set_use_kernels", lambda _, value, *args, **kwargs: use_kernels_values.append(value)
    )
    load_model(model_directory)
    latentlang.train(data=documents, output_dir=str(tmp_path), **recipes["vlbert"] | {"max_steps": 0})
    assert len(use_kernels_values) > 2 and not any(use_kernels_values)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("name", ["multi_gpu", "multi_node"])
def test_gpu_launch_does_not_fall_back_to_cpu(name, run_failing_cli, monkeypatch, tmp_path):
    config = yaml.safe_load((ACCELERATE_CONFIG_DIRECTORY / f"{name}.yaml").read_text())
    assert config["num_processes"] > config["num_machines"]
    monkeypatch.setenv("WORLD_SIZE", str(config["num_processes"]))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", config["mixed_precision"])
    assert "--device cpu" in run_failing_cli("train", "--output_dir", tmp_path)


@pytest.mark.parametrize("command", ["evaluate", "train", "describe a.png", "predict --query a.png --support a.png"])
def test_unavailable_device_is_rejected(command, run_failing_cli, episode, shapeworld, monkeypatch):
    monkeypatch.chdir(episode["directory"])
    data_flags = ["--data", shapeworld] if command == "evaluate" else []
    assert "no device 'tpu' here. Choose from: cpu" in run_failing_cli(*command.split(), *data_flags, "--device", "tpu")


@pytest.mark.parametrize(
    ("flag", "launcher_value", "expected"), [("no", "bf16", "no"), (None, "no", "no"), ("bf16", "no", "bf16")]
)
def test_mixed_precision_flag_takes_precedence_over_launcher(flag, launcher_value, expected, monkeypatch, tmp_path):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher_value)
    args = latentlang.TrainingArguments(str(tmp_path), mixed_precision=flag)
    assert (args.mixed_precision, args.bf16) == (expected, expected == "bf16")
