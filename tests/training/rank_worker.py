"""Trains recipes on one rank, and saves that rank's inputs, weights and predictions."""

import os

import torch
from transformers import set_seed

from latentlang import Trainer
from latentlang.evaluation.evaluate import get_task, predict_split
from latentlang.training.initialization import create_model
from latentlang.training.recipes import Recipe, read_recipe


def train_recipe(settings, output_directory):
    settings = dict(settings)
    data = settings.pop("data")
    recipe = Recipe.from_values(read_recipe(settings.pop("recipe")) | settings | {"output_dir": str(output_directory)})
    config, args = recipe.create_config(), recipe.create_training_arguments()
    splits = get_task(config).load_splits(data, config)
    set_seed(0)
    model, processor = create_model(config, splits["train"])
    for module in model.modules():  # each rank would draw its own dropout masks
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    trainer = Trainer(model, args, splits["train"], splits["validation"], processing_class=processor)
    input_ids = []
    model.register_forward_pre_hook(lambda _, __, inputs: input_ids.append(inputs.get("input_ids")), with_kwargs=True)
    trainer.train()
    predictions = predict_split(trainer.encode_dataset(splits["test"]))
    return {"weights": model.state_dict(), "input_ids": input_ids, "predictions": predictions}


def main(settings_by_name, output_directory):
    for name, settings in settings_by_name.items():
        result = train_recipe(settings, output_directory / name)
        torch.save(result, output_directory / f"{name}-{os.environ['RANK']}.pt")
