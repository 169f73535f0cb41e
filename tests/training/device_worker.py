"""Trains recipes on the mock device, and saves the scores that each model gives there and on the CPU."""

import json

import torch
from mock_device import DEVICE, use_mock_device
from transformers import pipeline

from latentlang import Library
from latentlang.evaluation.evaluate import encode_split, predict_split
from latentlang.training.recipes import read_recipe
from latentlang.training.run import TrainingRun


def compute_scores(model, processor, dataset):
    rows = dataset.with_format("arrow")[:2].to_pylist()
    classifier = pipeline(model.config.task, model=model, processor=processor, device=model.device)
    results = [*predict_split(encode_split(dataset, model, processor)), *classifier(rows)]
    if model.config.task == "few-shot-concept":
        library = Library([*rows[0]["support"], rows[0]["query"]], classifier)
        requests = [{"support": rows[1]["support"], "negatives": rows[1]["query"] if model.takes_negatives else None}]
        if model.takes_boxes:
            first, second, third, fourth = rows[1]["support"]
            boxed_third, boxed_fourth = ({"image": image, "box": [0, 0, 0.5, 1]} for image in (third, fourth))
            requests += [
                {"classes": {"red": [first, boxed_third], "blue": [second], "a man": []}, "negatives": [boxed_fourth]},
                {"support": [first, boxed_third], "negatives": [boxed_fourth], "description": "red without a man"},
            ]
        for request in requests:
            results += sorted(library.search(library.teach(**request)), key=lambda result: result["query"])
    return [result["score"] for result in results]


def main(settings_by_name, output_directory):
    torch.autograd.set_multithreading_enabled(False)  # an error in the device's own thread would abort the process
    scores_by_name = {}
    for name, settings in settings_by_name.items():
        data = settings.pop("data")
        values = read_recipe(settings.pop("recipe")) | settings
        with use_mock_device():
            run = TrainingRun(values | {"output_dir": str(output_directory / name), "save_strategy": "no"}, data)
            run.trainer.train()
            model, processor = run.trainer.model, run.trainer.processing_class
            test_dataset = run.test_splits["test"].dataset
            assert model.device == DEVICE
            device_scores = compute_scores(model, processor, test_dataset)
            weights = {key: weight.cpu() for key, weight in model.state_dict().items()}
        model.config.name_or_path = "trained"
        cpu_model = type(model)(model.config).eval()
        cpu_model.load_state_dict(weights)
        with torch.no_grad():
            scores_by_name[name] = [device_scores, compute_scores(cpu_model, processor, test_dataset)]
    (output_directory / "scores.json").write_text(json.dumps(scores_by_name))
