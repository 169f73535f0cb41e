"""The `do-images-help` study: text-only, image-only and joint models on the same documents (after Ma et al. 2021)."""

import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self, override

import numpy as np
import torch
from pydantic import Field, model_validator

from latentlang.data.columns import get_column_values
from latentlang.metrics.classification import (
    compute_micro_f1,
    compute_paired_difference,
    count_label_matches,
    sum_by_group,
)
from latentlang.pipelines.document_classification import get_predicted_labels
from latentlang.training.recipes import Recipe
from latentlang.training.run import TrainingRun
from latentlang.utils.validation import DOCUMENT_FIELDS

from .base import DatasetSplits, ResultDict, Study, StudyRunner, SystemSpec, subsample_train_split
from .document_folds import DocumentFolds, load_folds_by_language, pool_translations, shuffle_images
from .image_gain_report import (
    DROP_IMAGES_ACTION,
    MAX_IMAGE_COUNT_BIN,
    build_recommendation,
    classify_image_effect,
    format_training_command,
    render_image_gain_report,
    summarize_image_gain,
)

# "joint" uses text and images. "shuffled" is "joint" with the images permuted between documents.
type InputMode = Literal["text", "images", "joint", "shuffled"]

_COMPARED_MODES: tuple[InputMode, ...] = ("text", "joint", "shuffled")
_TIMED_DOCUMENT_COUNT = 8
_EXAMPLES_PER_EFFECT = 4
_IMAGE_SETTINGS = (
    "image_features",
    "image_pooling",
    "image_size",
    "max_images",
    "backbone",
    "detector",
    "detector_size",
    "regions",
)
_TEXT_SETTINGS = ("text_features", "encoder", "encoder_precision")


class DocumentSystemSpec(SystemSpec):
    """A document recipe that is trained on text alone, and on text with images.

    Args:
        name: Display name.
        images_only: Whether to also train it on the images alone.
        curve: Whether to measure its learning curve, at each of the study's `shares`.
    """

    name: str
    images_only: bool = False
    curve: bool = False

    def resolve_recipe_for_mode(self, mode: InputMode) -> dict[str, Any]:
        """Restrict the recipe to the inputs of one mode.

        The settings of an unused modality are removed, so that systems that differ only in them share a cached run.

        Args:
            mode: The modalities that the model receives.

        Returns:
            The recipe's values, with `inputs` set.
        """
        recipe_values = self.resolve_recipe()
        text_inputs = [name for name in recipe_values.get("inputs", DOCUMENT_FIELDS) if name != "images"]
        unused_settings: tuple[str, ...]
        if mode == "text":
            inputs, unused_settings = text_inputs, _IMAGE_SETTINGS
        elif mode == "images":
            inputs, unused_settings = ["images"], _TEXT_SETTINGS
        else:
            inputs, unused_settings = [*text_inputs, "images"], ()
        used_values = {key: value for key, value in recipe_values.items() if key not in unused_settings}
        return used_values | {"inputs": inputs}


class ImageGainStudy(Study):
    """Measures how much micro-F1 the images add to the strongest text model, and recommends a model to train.

    Args:
        systems: The systems to compare.
        shares: Fractions of the training data at which learning curves are measured.
        folds: Number of cross-validation folds.
        least_test: Minimum size of a test split. With a smaller one, or none, the documents are cross-validated.
    """

    systems: list[DocumentSystemSpec] = Field(min_length=1)
    shares: list[Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=list)
    folds: int = Field(5, ge=2)
    least_test: int = Field(2000, ge=0)

    @model_validator(mode="after")
    def _validate_systems(self) -> Self:
        """Return the study if all systems are valid, so that errors precede any training."""
        names = [system.name for system in self.systems]
        if len(set(names)) < len(names):
            raise ValueError(f"system names must be unique, got {names}")
        for system in self.systems:
            config = Recipe.from_values(system.resolve_recipe_for_mode("joint")).create_config()
            if "images" not in config.used_inputs:
                raise ValueError(f"{system.name} does not use images. Set `image_features` in its settings")
        return self

    @override
    def run(self, runner: StudyRunner) -> tuple[ResultDict, str]:
        if runner.data is None:
            raise ValueError("This study requires --data: there is no built-in document dataset")
        folds_by_language = load_folds_by_language(runner.data, runner.table_options, self.folds, self.least_test)
        results = ModalityComparison(self, folds_by_language, runner).run()
        test_documents = {language: folds.test_documents for language, folds in folds_by_language.items()}
        return results, render_image_gain_report(results, test_documents)


class ModalityComparison:
    """Cross-validates the systems of an `ImageGainStudy` in each input mode, and compares their predictions.

    Args:
        study: Provides the systems and the points of the learning curve.
        folds_by_language: The folds of each document collection.
        runner: Trains the models.
        measure_latency: Whether to time the predictions. `run` requires it.
    """

    def __init__(
        self,
        study: ImageGainStudy,
        folds_by_language: Mapping[str, DocumentFolds],
        runner: StudyRunner,
        measure_latency: bool = True,
    ) -> None:
        self.systems = study.systems
        self.train_fractions = sorted({*study.shares, 1.0})
        self.folds_by_language = folds_by_language
        self.runner = runner
        self.measure_latency = measure_latency

    def run(self) -> ResultDict:
        """Evaluate each language, and test the gain on all languages pooled.

        Returns:
            The pooled `verdict`, `gain` and `advice`, and the results of each language under `languages`.
        """
        language_results = {}
        language_counts = []
        for language in self.folds_by_language:
            language_results[language], counts_by_mode = self._evaluate_language(language)
            language_counts.append(counts_by_mode)

        units, groups = pool_translations(self.folds_by_language)
        pooled_counts = {}
        for mode in _COMPARED_MODES:
            pooled_counts[mode] = sum_by_group(np.concatenate([counts[mode] for counts in language_counts]), units)
        results = _compare_modes(pooled_counts, groups)
        latencies = [result["milliseconds_for_images"] for result in language_results.values()]
        results["milliseconds_for_images"] = float(np.mean(latencies))
        results["advice"] = build_recommendation(results)
        results["advice"]["command"] = self._format_training_commands(results, language_results)
        summary = summarize_image_gain(results)
        return {"verdict": results["verdict"], "summary": summary, **results, "languages": language_results}

    def cross_validate(
        self, language: str, system: DocumentSystemSpec, mode: InputMode, train_fraction: float = 1, **overrides: Any
    ) -> ResultDict:
        """Train one model per fold, and pool the test predictions.

        Args:
            language: Key of `folds_by_language`.
            system: The system to train.
            mode: The modalities that the model receives.
            train_fraction: Fraction of each fold's training documents to use.
            **overrides: Further recipe values.

        Returns:
            The first fold's result and its training `size`, with the pooled predicted `labels`, their label `counts`
            of shape (document_count, 2), and `micro_f1`.
        """
        folds = self.folds_by_language[language]
        recipe_values = system.resolve_recipe_for_mode(mode) | overrides
        is_timed = self.measure_latency and train_fraction == 1 and mode in ("text", "joint")
        runs: list[dict[str, Any]] = []
        for fold_number, full_splits in enumerate(folds.fold_splits, 1):
            train_size = max(2, round(train_fraction * len(full_splits["train"])))
            if mode == "shuffled":
                splits = shuffle_images(full_splits)
            else:
                splits = subsample_train_split(full_splits, train_size)
            fold_name = f"fold {fold_number} of {len(folds.fold_splits)}"
            name = f"{language}: {system.name}, {mode}, {train_size} documents, {fold_name}"
            collect_latency = partial(_measure_latency, splits) if is_timed and fold_number == 1 else None
            runs.append(self.runner.train_recipe(name, recipe_values, splits, collect_latency) | {"size": train_size})
        labels = [get_predicted_labels(prediction) for run in runs for prediction in run["predictions"]["test"]]
        counts = count_label_matches(labels, get_column_values(folds.test_documents, "label"))
        return runs[0] | {"labels": labels, "counts": counts, "micro_f1": float(compute_micro_f1(counts))}

    def _evaluate_language(self, language: str) -> tuple[ResultDict, dict[InputMode, np.ndarray]]:
        """Return the results for one language, and the label counts of its strongest text system in each mode."""
        folds = self.folds_by_language[language]
        table = [self._evaluate_system(language, system, 1) for system in self.systems]
        learning_curve = []
        for system in self.systems:
            if system.curve:
                learning_curve += [
                    self._evaluate_system(language, system, fraction) for fraction in self.train_fractions
                ]

        best_system = max(self.systems, key=partial(self._compute_text_score, language))
        runs = {mode: self.cross_validate(language, best_system, mode) for mode in _COMPARED_MODES}
        text_run, joint_run = runs["text"], runs["joint"]
        counts_by_mode = {mode: run["counts"] for mode, run in runs.items()}

        image_counts = np.array([len(images) for images in get_column_values(folds.test_documents, "images")])
        first_image_result = {}
        if image_counts.max() > 1:
            first_image_run = self.cross_validate(language, best_system, "joint", max_images=1)
            gain = compute_paired_difference(text_run["counts"], first_image_run["counts"], folds.groups)
            first_image_result["first_image_only"] = gain
        majority_system = DocumentSystemSpec(name="majority class", recipe="majority")
        majority_run = self.cross_validate(language, majority_system, "text")

        references = get_column_values(folds.test_documents, "label")
        results = _compare_modes(counts_by_mode, folds.groups) | {
            "system": best_system.name,
            "folds": len(folds.fold_splits),
            "majority": majority_run["micro_f1"],
            "milliseconds_for_text": text_run["milliseconds"],
            "milliseconds_for_images": max(0.0, joint_run["milliseconds"] - text_run["milliseconds"]),
            "table": table,
            "curve": learning_curve,
            "by_image_count": _compute_gain_by_image_count(image_counts, counts_by_mode, folds.groups),
            **first_image_result,
            "classes": _list_changed_classes(references, text_run, joint_run),
            "examples": _sample_changed_documents(references, text_run, joint_run),
        }
        return results, counts_by_mode

    def _evaluate_system(self, language: str, system: DocumentSystemSpec, train_fraction: float) -> ResultDict:
        """Return the system's micro-F1 in each mode, and the gain of the joint model over the text model."""
        modes: list[InputMode] = ["text", "joint"]
        if system.images_only and train_fraction == 1:
            modes.append("images")
        runs = {mode: self.cross_validate(language, system, mode, train_fraction) for mode in modes}
        groups = self.folds_by_language[language].groups
        return {
            "system": system.name,
            "size": runs["text"]["size"],
            **{mode: run["micro_f1"] for mode, run in runs.items()},
            "gain": compute_paired_difference(runs["text"]["counts"], runs["joint"]["counts"], groups),
        }

    def _compute_text_score(self, language: str, system: DocumentSystemSpec) -> float:
        """Return the text model's validation score, or its test score if there is no validation split.

        Selecting on the test score can only bias the comparison in favour of the text model.
        """
        run = self.cross_validate(language, system, "text")
        return run["micro_f1"] if run["validation"] is None else run["validation"]

    def _format_training_commands(self, results: ResultDict, language_results: Mapping[str, ResultDict]) -> str:
        """Return one command per language. An inconclusive result keeps the images if their gain is positive."""
        drop_images = results["advice"]["action"] == DROP_IMAGES_ACTION or results["gain"]["difference"] <= 0
        mode: InputMode = "text" if drop_images else "joint"
        commands = []
        for language, language_result in language_results.items():
            scores = {row["system"]: row[mode] for row in language_result["table"]}
            best_system = max(self.systems, key=lambda system: scores[system.name])
            inputs = best_system.resolve_recipe_for_mode(mode)["inputs"]
            recipe_values = best_system.resolve_recipe() | {"inputs": inputs}
            source = self.folds_by_language[language].source
            commands.append(
                format_training_command(best_system.recipe, recipe_values, source, self.runner.table_options)
            )
        return "\n".join(commands)


def _measure_latency(splits: DatasetSplits, run: TrainingRun) -> ResultDict:
    """Return the `milliseconds` per document from files to logits, with warm models and no cached features."""
    warmup_document, *documents = splits["test"].with_format("arrow")[: 1 + _TIMED_DOCUMENT_COUNT].to_pylist()
    documents = documents or [warmup_document]
    model, processor = run.trainer.model, run.trainer.processing_class

    @torch.no_grad()
    def compute_logits(batch: list[dict[str, Any]]) -> torch.Tensor:
        return model(**processor(batch).to(model.device)).logits.cpu()

    compute_logits([warmup_document])
    start_time = time.perf_counter()
    compute_logits(documents)
    return {"milliseconds": 1000 * (time.perf_counter() - start_time) / len(documents)}


def _compare_modes(counts_by_mode: Mapping[InputMode, np.ndarray], groups: np.ndarray) -> ResultDict:
    """Return each mode's micro-F1, and the joint model's gains over the text model and over the shuffled control."""
    gain = compute_paired_difference(counts_by_mode["text"], counts_by_mode["joint"], groups)
    gain_over_shuffled = compute_paired_difference(counts_by_mode["shuffled"], counts_by_mode["joint"], groups)
    return {
        "verdict": classify_image_effect(gain, gain_over_shuffled),
        **{mode: float(compute_micro_f1(counts)) for mode, counts in counts_by_mode.items()},
        "gain": gain,
        "gain_over_shuffled": gain_over_shuffled,
        "documents": len(counts_by_mode["text"]),
    }


def _compute_gain_by_image_count(
    image_counts: np.ndarray, counts_by_mode: Mapping[InputMode, np.ndarray], groups: np.ndarray
) -> list[ResultDict]:
    bins = np.minimum(image_counts, MAX_IMAGE_COUNT_BIN)
    rows = []
    for image_count in np.unique(bins):
        mask = bins == image_count
        gain = compute_paired_difference(counts_by_mode["text"][mask], counts_by_mode["joint"][mask], groups[mask])
        rows.append({"images": int(image_count), "documents": int(mask.sum()), "gain": gain})
    return rows


def _list_changed_classes(references: list[list[str]], text_run: ResultDict, joint_run: ResultDict) -> list[ResultDict]:
    """Return the classes whose true positive count differs between the two runs, with the largest increase first."""
    class_sizes = Counter(label for labels in references for label in labels)
    text_counts = _count_true_positives(text_run["labels"], references)
    joint_counts = _count_true_positives(joint_run["labels"], references)
    changed_labels = [label for label in class_sizes if text_counts[label] != joint_counts[label]]
    changed_labels.sort(key=lambda label: text_counts[label] - joint_counts[label])
    return [
        {"label": label, "documents": class_sizes[label], "text": text_counts[label], "joint": joint_counts[label]}
        for label in changed_labels
    ]


def _count_true_positives(predictions: list[list[str]], references: list[list[str]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for predicted_labels, reference_labels in zip(predictions, references, strict=True):
        counts.update(label for label in reference_labels if label in predicted_labels)
    return counts


def _sample_changed_documents(
    references: list[list[str]], text_run: ResultDict, joint_run: ResultDict
) -> list[ResultDict]:
    """Return a fixed random sample of the documents whose F1 the images increased, and of those they decreased."""
    f1_changes = compute_micro_f1(joint_run["counts"][:, None]) - compute_micro_f1(text_run["counts"][:, None])
    examples = []
    for effect, mask in (("fixed", f1_changes > 0), ("broken", f1_changes < 0)):
        for row in np.random.default_rng(0).permutation(np.flatnonzero(mask))[:_EXAMPLES_PER_EFFECT]:
            examples.append(
                {
                    "row": int(row),
                    "effect": effect,
                    "label": references[row],
                    "text": text_run["labels"][row],
                    "joint": joint_run["labels"][row],
                }
            )
    return examples
