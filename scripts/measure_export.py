"""Measure an exported classifier on datasets of the form DIR/{train,test}/CLASS/IMAGE.

`agreement` compares its scores with those of `find` and of ONNX Runtime, and writes results/export-agreement.json.
`fine-tuning` compares one dataset's accuracy before and after `transformers.Trainer`, and adds that to
results/export-fine-tuning.json. It selects the training settings on images held out from DIR/train.
"""

import argparse
import json
import random
import time
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
import transformers
from scipy.stats import binomtest, ttest_1samp
from transformers.image_utils import load_image
from xxhash import xxh3_128_digest

import latentlang
from latentlang.models.auto import load_pipeline

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"
ONNX_IMAGE_COUNT = 4  # of each dataset

type ImagesByClass = dict[str, list[Path]]


class FrozenBlockCache:
    """Memoizes the first blocks of one encoder for each image, across models. It takes 0.6 MB per block and image."""

    def __init__(self) -> None:
        self.outputs: dict[tuple[int, bytes], torch.Tensor] = {}
        self.digests: list[bytes] = []

    def attach(self, model: Any, block_count: int) -> None:
        """Freeze and memoize the patch embedding and the first `block_count` blocks of an exported model."""
        embeddings = model.vision_model.embeddings.requires_grad_(False)
        embeddings.register_forward_pre_hook(self._record_digests)
        for index, block in enumerate(model.vision_model.encoder.layers[:block_count]):
            block.requires_grad_(False)
            block.forward = partial(self._run_block, index, block.forward)

    def _record_digests(self, _: Any, inputs: tuple[torch.Tensor]) -> None:
        self.digests = [xxh3_128_digest(pixels.numpy(force=True).tobytes()) for pixels in inputs[0]]

    def _run_block(self, index: int, forward: Any, tokens: torch.Tensor, *args: Any) -> torch.Tensor:
        keys = [(index, digest) for digest in self.digests]
        if not all(key in self.outputs for key in keys):
            self.outputs.update(zip(keys, forward(tokens, *args).cpu(), strict=True))
        return torch.stack([self.outputs[key] for key in keys]).to(tokens.device)


class ScoreComparison(NamedTuple):
    differences: np.ndarray  # (N,): the largest absolute difference between the scores of each image
    is_changed: np.ndarray  # (N,): whether its predicted labels differ

    def summarize(self) -> dict[str, float]:
        return {
            "images": len(self.differences),
            "median": float(np.median(self.differences)),
            "max": float(self.differences.max()),
            "changed": int(self.is_changed.sum()),
        }


class Evaluation(NamedTuple):
    is_correct: np.ndarray  # (N,): whether each image's best class is its own
    cross_entropy: float  # the mean, among the classes other than "none of these"

    def summarize(self) -> dict[str, float]:
        return {"accuracy": float(self.is_correct.mean()), "cross_entropy": self.cross_entropy}


class Candidate(NamedTuple):
    classify: Any  # the fine-tuned pipeline
    settings: dict[str, float]  # its arguments of `TrainingArguments`
    validation: Evaluation


def sample_images(directory: Path, count_per_class: int, seed: int) -> ImagesByClass:
    rng = random.Random(seed)
    paths_by_class = {path.name: sorted(path.iterdir()) for path in sorted(directory.iterdir())}
    return {name: rng.sample(paths, min(count_per_class, len(paths))) for name, paths in paths_by_class.items()}


def flatten_images(images: ImagesByClass) -> list[Path]:
    return [path for paths in images.values() for path in paths]


def load_export(directory: str) -> Any:
    return transformers.pipeline("image-classification", model=directory, trust_remote_code=True)


def compute_export_scores(classify: Any, paths: Sequence[Path]) -> np.ndarray:
    """Return the pipeline's scores, of shape (N, num_labels)."""
    config = classify.model.config
    predictions = classify(list(map(str, paths)), top_k=config.num_labels)
    rows = [sorted(row, key=lambda entry: config.label2id[entry["label"]]) for row in predictions]
    return np.array([[entry["score"] for entry in row] for row in rows])


def compute_search_scores(library: Any, concepts: Sequence[Any], paths: Sequence[Path]) -> np.ndarray:
    """Return the scores of `find`, in the layout of `compute_export_scores`."""
    columns = []
    for concept in concepts:
        result_by_query = {result["query"]: result for result in library.search(concept)}
        results = [result_by_query[str(path)] for path in paths]
        if concept.class_names:
            columns += [[result["scores"][name] for result in results] for name in concept.class_names]
            columns.append(1 - np.sum(columns, 0))
        else:
            columns.append([result["score"] for result in results])
    return np.transpose(columns)


def compare_scores(first: np.ndarray, second: np.ndarray, has_classes: bool) -> ScoreComparison:
    is_changed = first.argmax(1) != second.argmax(1) if has_classes else ((first > 0.5) != (second > 0.5)).any(1)
    return ScoreComparison(np.abs(first - second).max(1), is_changed)


def measure_onnx_difference(classify: Any, paths: Sequence[Path], directory: str) -> float:
    """Return the largest absolute difference between the logits of torch and of ONNX Runtime."""
    pixel_values = classify.image_processor([load_image(str(path)) for path in paths], return_tensors="pt").pixel_values
    session = onnxruntime.InferenceSession(Path(directory, "model.onnx"))
    [onnx_logits] = session.run(["logits"], {"pixel_values": pixel_values.numpy()})
    with torch.no_grad():
        logits = classify.model(pixel_values.to(classify.device)).logits
    return float(np.abs(logits.numpy(force=True) - onnx_logits).max())


def measure_agreement(args: argparse.Namespace) -> dict[str, Any]:
    """Fit each dataset's classes, and a binary concept for each, at the default precision, and score test images."""
    default_pipeline = load_pipeline("photos")
    pipelines = {default_pipeline.model.dual_encoder.precision: default_pipeline}
    pipelines["float32"] = load_pipeline("photos", precision="float32")
    cache = FrozenBlockCache()
    comparisons: dict[tuple[str, str], list[ScoreComparison]] = {}
    onnx_differences = {}
    for directory in args.datasets:
        examples = dict(list(sample_images(directory / "train", args.shots, args.seed).items())[: args.max_classes])
        test_images = sample_images(directory / "test", args.test_images_per_class, args.seed)
        paths = flatten_images({name: test_images[name] for name in examples})
        library = latentlang.Library(directory / "test", default_pipeline)
        concepts_by_kind = {
            "classes": {"classes": library.teach(classes=examples)},
            "binary": {name: library.teach(support) for name, support in examples.items()},
        }
        for kind, concepts in concepts_by_kind.items():
            has_onnx = kind not in onnx_differences  # the conversion is slow, so each kind is converted once
            with TemporaryDirectory() as export_directory:
                latentlang.export(concepts, export_directory, default_pipeline, onnx=has_onnx)
                classify = load_export(export_directory)
                cache.attach(classify.model, classify.model.config.vision_config.num_hidden_layers)
                export_scores = compute_export_scores(classify, paths)
                if has_onnx:
                    onnx_paths = paths[:: max(1, len(paths) // ONNX_IMAGE_COUNT)][:ONNX_IMAGE_COUNT]
                    onnx_differences[kind] = measure_onnx_difference(classify, onnx_paths, export_directory)
            for precision, pipeline in pipelines.items():
                scores = compute_search_scores(latentlang.Library(paths, pipeline), list(concepts.values()), paths)
                comparison = compare_scores(export_scores, scores, has_classes=kind == "classes")
                comparisons.setdefault((kind, precision), []).append(comparison)
    rows = []
    for (kind, precision), parts in comparisons.items():
        comparison = ScoreComparison(*map(np.concatenate, zip(*parts, strict=True)))
        rows.append({"kind": kind, "precision": precision, **comparison.summarize()})
    return {"comparisons": rows, "max_onnx_logit_difference": onnx_differences}


def fine_tune(classify: Any, paths: Sequence[Path], **training_arguments: Any) -> None:
    model, processor = classify.model, classify.image_processor

    def collate_images(batch: list[Path]) -> dict[str, torch.Tensor]:
        inputs = processor([load_image(str(path)) for path in batch], return_tensors="pt")
        labels = [model.config.label2id[path.parent.name] for path in batch]
        return {"pixel_values": inputs.pixel_values, "labels": torch.tensor(labels)}

    with TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(output_directory, save_strategy="no", **training_arguments)
        transformers.Trainer(model, arguments, collate_images, train_dataset=paths).train()
    model.eval()


def evaluate_classes(classify: Any, paths: Sequence[Path]) -> Evaluation:
    class_scores = compute_export_scores(classify, paths)[:, :-1]  # every image has a class
    targets = np.array([classify.model.config.label2id[path.parent.name] for path in paths])
    probabilities = class_scores[np.arange(len(paths)), targets] / class_scores.sum(1)
    return Evaluation(class_scores.argmax(1) == targets, float(-np.log(probabilities).mean()))


def compare_evaluations(exported: Evaluation, fine_tuned: Evaluation) -> dict[str, Any]:
    """Summarize two evaluations on the same images, with a paired 95% confidence interval of the accuracy gain."""
    gains = fine_tuned.is_correct.astype(int) - exported.is_correct
    fixed_count, changed_count = int((gains > 0).sum()), int((gains != 0).sum())
    return {
        "images": len(gains),
        "exported": exported.summarize(),
        "fine_tuned": fine_tuned.summarize(),
        "gain": float(gains.mean()),
        "gain_interval": list(ttest_1samp(gains, 0).confidence_interval()) if changed_count else [0, 0],
        "fixed": fixed_count,
        "broken": changed_count - fixed_count,
        "mcnemar_p": binomtest(fixed_count, changed_count).pvalue if changed_count else 1,
    }


def measure_fine_tuning(args: argparse.Namespace) -> dict[str, Any]:
    """Export classes, fine-tune on the same examples with each setting, and test the best by validation."""
    [directory] = args.datasets
    train_images = sample_images(directory / "train", args.shots + args.validation_images_per_class, args.seed)
    examples = {name: paths[: args.shots] for name, paths in train_images.items()}
    train_paths = flatten_images(examples)
    validation_paths = [path for paths in train_images.values() for path in paths[args.shots :]]
    test_paths = flatten_images(sample_images(directory / "test", args.test_images_per_class, args.seed))
    cache = FrozenBlockCache()

    def load_partly_frozen_export(export_directory: str) -> Any:
        classify = load_export(export_directory)
        frozen_block_count = classify.model.config.vision_config.num_hidden_layers - args.trainable_blocks
        if frozen_block_count > 0:
            cache.attach(classify.model, frozen_block_count)
        return classify

    def train_candidate(export_directory: str, settings: dict[str, float]) -> Candidate:
        classify = load_partly_frozen_export(export_directory)
        fine_tune(classify, train_paths, num_train_epochs=args.epochs, seed=args.seed, **settings)
        candidate = Candidate(classify, settings, evaluate_classes(classify, validation_paths))
        print(settings, candidate.validation.summarize(), flush=True)
        return candidate

    grid = [
        {"learning_rate": learning_rate, "label_smoothing_factor": smoothing_factor}
        for learning_rate, smoothing_factor in product(args.learning_rates, args.label_smoothing_factors)
    ]
    with TemporaryDirectory() as export_directory:
        latentlang.export(None, export_directory, classes=examples)
        exported = load_partly_frozen_export(export_directory)
        candidates = [train_candidate(export_directory, settings) for settings in grid]
        best = min(candidates, key=lambda item: (-item.validation.is_correct.sum(), item.validation.cross_entropy))
        return {
            "train": {"images": len(train_paths), "exported": evaluate_classes(exported, train_paths).summarize()},
            "validation": {
                "images": len(validation_paths),
                "exported": evaluate_classes(exported, validation_paths).summarize(),
                "candidates": [candidate.settings | candidate.validation.summarize() for candidate in candidates],
            },
            "selected": best.settings,
            "test": compare_evaluations(*(evaluate_classes(model, test_paths) for model in (exported, best.classify))),
        }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="measurement", required=True)
    agreement, fine_tuning = subparsers.add_parser("agreement"), subparsers.add_parser("fine-tuning")
    agreement.add_argument("datasets", nargs="+", type=Path, metavar="DIR")
    fine_tuning.add_argument("datasets", nargs=1, type=Path, metavar="DIR")
    for subparser, shot_count, test_image_count in ((agreement, 4, 2), (fine_tuning, 16, 10)):
        subparser.add_argument("--shots", type=int, default=shot_count, help="examples per class")
        subparser.add_argument("--test_images_per_class", type=int, default=test_image_count)
        subparser.add_argument("--seed", type=int, default=0)
    agreement.add_argument("--max_classes", type=int, default=8, help="use only each dataset's first classes")
    fine_tuning.add_argument("--trainable_blocks", type=int, default=1, help="the encoder has 12")
    fine_tuning.add_argument("--epochs", type=int, default=1)
    fine_tuning.add_argument("--validation_images_per_class", type=int, default=10, help="held out from DIR/train")
    fine_tuning.add_argument("--learning_rates", type=float, nargs="+", default=[1e-5, 1e-4])
    fine_tuning.add_argument("--label_smoothing_factors", type=float, nargs="+", default=[0.0])
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    results = measure_agreement(args) if args.measurement == "agreement" else measure_fine_tuning(args)
    results["settings"] = vars(args) | {"datasets": [directory.name for directory in args.datasets]}
    path = RESULTS_DIRECTORY / f"export-{args.measurement}.json"
    if args.measurement == "agreement":
        results["cpu_seconds"] = round(time.process_time())
    else:
        other_results = json.loads(path.read_bytes()) if path.exists() else {}
        results = dict(sorted((other_results | {args.datasets[0].name: results}).items()))
    path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
