"""Training of the few-shot models with the stock `transformers.Trainer`, on one rank or several."""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path

import torch
import transformers

import latentlang
from latentlang.models.auto import MODEL_REGISTRY, load_model


def compute_accuracy(prediction):
    return {"accuracy": ((prediction.predictions > 0) == prediction.label_ids).mean()}


def create_stock_trainer(name, backbone, data, output_directory):
    """Return a Trainer that evaluates and saves at each of its two steps, and the splits."""
    settings = {"width": 8, "image_size": 16} if name == "protonet" else {"hidden_size": 8}
    if name not in ("relational", "protonet"):
        settings |= {"backbone": backbone, "image_size": 32, "pretrained": True, "freeze_backbone": True}
    if name == "l3":
        settings["scheduled_sampling"] = "linear"
    splits = latentlang.load_episodes(data)
    transformers.set_seed(0)
    config = MODEL_REGISTRY[name.removesuffix("-photos")].config_class(**settings)
    model, processor = latentlang.create_model(config, splits["train"])
    args = transformers.TrainingArguments(
        str(output_directory),
        max_steps=2,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        eval_strategy="steps",
        eval_steps=1,
        save_steps=1,
        load_best_model_at_end=True,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        args,
        latentlang.EpisodeCollator(processor),
        splits["train"],
        splits["validation"],
        processing_class=processor,
        compute_metrics=compute_accuracy,
        callbacks=[latentlang.FewShotCallback(splits["train"].select(range(8)), processor, splits["validation"])],
    )
    return trainer, splits


def main(names, backbone, data, output_directory, user_module, cli_arguments):
    """Train each model, and save this rank's test logits with those of the saved model. Then run a command."""
    sys.path.append(output_directory)
    import_module(user_module)
    for name in names:
        trainer, splits = create_stock_trainer(name, backbone, data, Path(output_directory, name))
        trainer.train()
        trainer.save_model()
        logits = torch.from_numpy(trainer.predict(splits["test"]).predictions)
        trainer.accelerator.wait_for_everyone()
        model, processor = load_model(trainer.args.output_dir)
        result = {
            "world_size": trainer.args.world_size,
            "logits": logits,
            "saved_model_logits": model(**processor(splits["test"])).logits.detach(),
        }
        torch.save(result, Path(output_directory, f"{name}-{trainer.args.process_index}.pt"))
    sys.argv[1:] = cli_arguments
    runpy.run_module("latentlang", run_name="__main__")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
