"""Pushes for `test_privacy.py`. The Hub client reads its endpoint on import, so they need a process of their own.

Usage: push_worker.py FUNCTION PATHS, where PATHS is a JSON object of the function's keywords.
"""

import json
import sys

import transformers
from huggingface_hub import HfApi
from transformers import pipeline

import latentlang
from latentlang.cli.main import main
from latentlang.models.auto import load_model, load_pipeline


def create_trainer(directory, repo_id, **arguments):
    model, processor = load_model(directory)
    args = latentlang.TrainingArguments(f"trainers/{repo_id}", hub_model_id=repo_id, **arguments)
    return latentlang.Trainer(model, args, processing_class=processor)


def push_pipeline_with_each_api(name, directory, loaded_pipeline):
    main(["push", directory, f"user/{name}.cli"])
    components = {
        "model": loaded_pipeline.model,
        "config": loaded_pipeline.model.config,
        "pipeline": loaded_pipeline,
    }
    if loaded_pipeline.processor:  # an export has only an image processor, which is a class of transformers
        components["processor"] = loaded_pipeline.processor
    for kind, component in components.items():
        component.push_to_hub(f"user/{name}.{kind}")
        component.save_pretrained(f"saved/{name}.{kind}", push_to_hub=True, repo_id=f"user/{name}.{kind}-saved")


def push_with_defaults(models, export, concept, dataset, documents):
    for name, directory in models.items():
        push_pipeline_with_each_api(name, directory, load_pipeline(directory))
        create_trainer(directory, f"user/{name}.trainer").push_to_hub()
    push_pipeline_with_each_api("export", export, pipeline("image-classification", export, trust_remote_code=True))
    create_trainer(models["few-shot"], "user/few-shot.autosave", push_to_hub=True, hub_private_repo=None).save_model()
    main(["train", "bow", "--data", documents, "--push_to_hub", "--hub_model_id", "user/documents.train"])
    main(["push", concept, "user/concept.cli"])
    latentlang.Concept.load(concept).push_to_hub("user/concept.method")
    main(["push", dataset, "user/dataset.cli"])

    # These two upload a whole directory, and create repositories by their own libraries' defaults.
    model, processor = load_model(models["documents"])
    args = transformers.TrainingArguments("stock", hub_model_id="user/stock.trainer", hub_private_repo=True)
    transformers.Trainer(model, args, processing_class=processor).push_to_hub()
    HfApi().create_repo("user/stock.folder", private=True)
    HfApi().upload_folder(repo_id="user/stock.folder", folder_path=models["documents"])


def push_with_options(first, second, concept, dataset, export):
    first_pipeline, second_pipeline = load_pipeline(first), load_pipeline(second)
    urls = {"trainer": create_trainer(first, "user/trainer").push_to_hub(revision="x", create_pr=True)}
    create_trainer(first, "user/trainer").push_to_hub(revision="y")
    first_pipeline.model.save_pretrained("saved", push_to_hub=True, repo_id="user/model", create_pr=True)
    first_pipeline.processor.push_to_hub("user/model", revision="refs/pr/1")
    first_pipeline.save_pretrained("pipeline", push_to_hub=True, repo_id="user/pipeline", revision="x", private=False)
    try:
        first_pipeline.model.push_to_hub("user/pipeline")
    except PermissionError as error:
        urls["error"] = str(error)
    try:
        pipeline("image-classification", export, trust_remote_code=True).push_to_hub("user/pipeline")
    except PermissionError as error:
        urls["export error"] = str(error)
    main(["push", concept, "user/concept", "--create_pr"])
    main(["push", dataset, "user/dataset", "--revision", "x"])

    main(["push", second, "user/replaced"])
    main(["push", second, "user/foreign"])
    main(["push", second, "user/fresh"])
    second_pipeline.model.push_to_hub("user/stepwise", tags="mine", max_shard_size="1KB")
    second_pipeline.processor.push_to_hub("user/stepwise")
    urls["loaded"] = type(load_model("user/stepwise")[0]).__name__
    print(json.dumps(urls))


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
