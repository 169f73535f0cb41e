"""The program of each rank under `accelerate launch`: it trains, evaluates and saves models, and checks the job."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import distributed

from latentlang.training.recipes import read_recipe
from latentlang.training.run import TrainingRun


def train_recipe(recipe: str, data: Path, output_directory: Path, step_count: int) -> dict[str, float]:
    """Return the training loss and the test accuracy, after checking the precision and the weights of every rank."""
    settings = {"max_steps": step_count, "eval_steps": (step_count + 1) // 2, "per_device_train_batch_size": 8}
    run = TrainingRun(read_recipe(recipe) | settings | {"output_dir": str(output_directory)}, data)
    with run.lock_output_directory():
        run.train()
        run.save()

    accelerator = run.trainer.accelerator
    expected_precision = os.environ["ACCELERATE_MIXED_PRECISION"]
    if accelerator.mixed_precision != expected_precision:
        raise RuntimeError(f"{recipe}: mixed_precision={accelerator.mixed_precision}, expected {expected_precision}")
    if accelerator.optimizer_step_was_skipped and accelerator.scaler.get_scale() < 1:
        raise RuntimeError(f"{recipe}: the fp16 gradients overflow at every loss scale")
    weights = torch.nn.utils.parameters_to_vector(run.trainer.model.parameters()).detach()
    first_rank_weights = weights.clone()
    distributed.broadcast(first_rank_weights, 0)
    if not torch.equal(weights, first_rank_weights):
        raise RuntimeError(f"{recipe}: the weights of rank {distributed.get_rank()} are NaN, or differ from rank 0's")
    training_log = next(log for log in run.trainer.state.log_history if "train_loss" in log)
    return {"train_loss": training_log["train_loss"], "test_accuracy": run.trainer.results["test"]["accuracy"]}


def main() -> None:
    result_path, step_count, *recipes_and_data = sys.argv[1:]
    metrics = {
        recipe: train_recipe(recipe, Path(data), Path(result_path).with_name(recipe), int(step_count))
        for recipe, data in (argument.split("=", 1) for argument in recipes_and_data)
    }
    if distributed.get_rank() == 0:
        job = {"backend": distributed.get_backend(), "world_size": distributed.get_world_size()}
        Path(result_path).write_text(json.dumps(job | metrics))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
