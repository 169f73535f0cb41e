"""Compare the package's outputs with results/golden-outputs.json, to show that a refactoring changes no behaviour.

It uses only the public interface. Floats are compared exactly by default, which needs the recording machine's
processor and libraries: elsewhere, pass --record before the change, or a --tolerance.
"""

import argparse
import hashlib
import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor

import latentlang
from latentlang.cli.main import main as run_cli

ROOT = Path(__file__).parents[1]
SAVED_DIRECTORY = ROOT / "tests/saved"
SAMPLE_DIRECTORY = Path(latentlang.__file__).parent / "demo/samples"
COMMANDS = (
    *("", "cache", "data", "data shapeworld", "data shinra", "demo", "describe", "evaluate", "export", "find"),
    *("predict", "push", "study", "tag", "train", "trust"),
)
FEW_SHOT_MODELS = ("1/l3", "1/lsl", "1/retrieval", "1/relational", "1/prototype", "1/timm-vit", "2/l3", "3/l3")
DOCUMENT_MODELS = ("1/linear", "1/vlbert", "1/documents-model", "2/bow", "3/documents-model")
TRAINING_RUNS: dict[str, dict[str, Any]] = {
    "l3": {"from_model": str(SAVED_DIRECTORY / "1/l3")},
    "lsl": {"from_model": str(SAVED_DIRECTORY / "1/lsl")},
    "retrieval": {"from_model": str(SAVED_DIRECTORY / "1/retrieval")},
    "l3-conv4": {"recipe": "l3-conv4", "image_size": 16, "hidden_size": 16},
    "relational": {"recipe": "relational", "hidden_size": 8, "concept_size": 8},
}
SEARCHES = {
    "examples": "find . --support peaks.jpg ridge.jpg",
    "negative": "find . --support peaks.jpg ridge.jpg --negatives summit.jpg",
    "words": "find . --description animal --without cat",
    "describe": "describe peaks.jpg ridge.jpg summit.jpg",
}


def capture_output(command: str) -> str:
    """Run `latentlang COMMAND` in this process, and return its standard output."""
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        run_cli(command.split())
    if not output.getvalue():
        raise RuntimeError(f"`latentlang {command}` printed nothing")
    return output.getvalue()


def record_flags() -> dict[str, Any]:
    """Return the flags that each command's --help lists."""
    help_texts = {command: capture_output(f"{command} --help") for command in COMMANDS}
    return {command: sorted(set(re.findall(r"--[a-z]\w+", text))) for command, text in help_texts.items()}


def record_shapeworld() -> dict[str, Any]:
    """Return the SHA-256 of each split of a small ShapeWorld, images included."""
    splits = latentlang.load_shapeworld(sizes={"train": 32, "validation": 8, "test": 8, "test_same": 8})
    return {name: hashlib.sha256(repr(split.data.to_pylist()).encode()).hexdigest() for name, split in splits.items()}


def record_few_shot_outputs(directory: str | Path) -> dict[str, Any]:
    """Return a model's logits, descriptions and loss on one saved episode."""
    episode = datasets.Dataset.from_parquet(str(SAVED_DIRECTORY / "1/shapeworld/train.parquet"))[0]
    model, processor = AutoModel.from_pretrained(directory), AutoProcessor.from_pretrained(directory)
    inputs = processor(support=episode["support"], query=episode["query"])
    output = model(**inputs)
    record = {"logits": output.logits.tolist()}
    if output.description_ids is not None:
        record["descriptions"] = processor.decode_descriptions(output.description_ids)
    if not model.closed_form:
        input_ids = processor.encode_descriptions([episode["description"]])
        torch.manual_seed(0)
        record["loss"] = model.train()(**inputs, input_ids=input_ids, labels=torch.ones(1, 1)).loss.item()
    return record


def record_document_outputs(directory: Path) -> list[list[float]]:
    """Return a model's logits on two documents."""
    documents = [{"title": "a note", "text": "the red ball"}, {"text": "a goal", "images": ["cat.jpg"]}]
    model, processor = AutoModel.from_pretrained(directory), AutoProcessor.from_pretrained(directory)
    with chdir(SAMPLE_DIRECTORY):
        return model(**processor(documents)).logits.tolist()


def record_models() -> dict[str, Any]:
    """Return the outputs of the saved models of each class, and of the shipped ShapeWorld model."""
    record: dict[str, Any] = {name: record_few_shot_outputs(SAVED_DIRECTORY / name) for name in FEW_SHOT_MODELS}
    record["shapeworld"] = record_few_shot_outputs(latentlang.SHAPEWORLD_MODEL)
    return record | {name: record_document_outputs(SAVED_DIRECTORY / name) for name in DOCUMENT_MODELS}


def record_training_runs() -> dict[str, Any]:
    """Return the test metrics, and the norm of each weight, after 20 steps of each run."""
    record = {}
    for name, settings in TRAINING_RUNS.items():
        with TemporaryDirectory() as output_directory, redirect_stdout(io.StringIO()):
            metrics = latentlang.train(
                data=str(SAVED_DIRECTORY / "1/shapeworld"),
                output_dir=output_directory,
                max_steps=20,
                per_device_train_batch_size=4,
                bf16=False,
                disable_tqdm=True,
                **settings,
            )
            weights = load_file(Path(output_directory, "model.safetensors"))
        record[name] = {
            "metrics": {key: value for key, value in metrics["test"].items() if "second" not in key},
            "weight_norms": {key: weight.double().norm().item() for key, weight in sorted(weights.items())},
        }
    return record


def record_searches() -> dict[str, Any]:
    """Return the results of searching the sample photographs with the pretrained encoder."""
    with chdir(SAMPLE_DIRECTORY):
        outputs = {name: capture_output(f"{command} --json") for name, command in SEARCHES.items()}
        record = {name: list(map(json.loads, output.splitlines())) for name, output in outputs.items()}
        record["classes"] = latentlang.find(".", classes={"mountain": ["peaks.jpg"], "animal": ["dogs.jpg"]})
    return json.loads(json.dumps(record, default=str).replace(f"{SAMPLE_DIRECTORY}/", ""))


SECTIONS: dict[str, Callable[[], dict[str, Any]]] = {
    "flags": record_flags,
    "shapeworld": record_shapeworld,
    "models": record_models,
    "training": record_training_runs,
    "searches": record_searches,
}


def find_differences(expected: Any, actual: Any, tolerance: float, path: str) -> Iterator[str]:
    """Yield a line for each value that differs between two JSON values."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected | actual:
            yield from find_differences(expected.get(key), actual.get(key), tolerance, f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, (expected_item, actual_item) in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(expected_item, actual_item, tolerance, f"{path}/{index}")
    else:
        are_floats = isinstance(expected, float) and isinstance(actual, float)
        if expected != actual and not (are_floats and abs(expected - actual) <= tolerance):
            yield f"{path}: expected {expected!r}, got {actual!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="default: all")
    parser.add_argument("--record", action="store_true", help="replace these sections of the file")
    parser.add_argument("--tolerance", type=float, default=0.0, help="the largest absolute difference of two floats")
    parser.add_argument("--file", type=Path, default=ROOT / "results/golden-outputs.json")
    args = parser.parse_args()

    torch.set_num_threads(1)
    golden = json.loads(args.file.read_bytes()) if args.file.exists() else {}
    difference_count = 0
    for section in args.sections or SECTIONS:
        actual = json.loads(json.dumps(SECTIONS[section]()))
        if args.record:
            golden[section] = actual
            args.file.write_text(json.dumps(golden, indent=1) + "\n")
            continue
        differences = list(find_differences(golden[section], actual, args.tolerance, section))
        print("\n".join(differences) or f"{section}: equal")
        difference_count += len(differences)
    sys.exit(1 if difference_count else 0)


if __name__ == "__main__":
    main()
