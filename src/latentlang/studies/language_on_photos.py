"""The `language-on-photos` study: language as a bottleneck (L3) or as auxiliary supervision (LSL), on photographs."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, Self, override

import datasets
import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch.nn import functional as F

from latentlang.data.caption_episodes import FOLD_COUNT, CaptionedImages, contains_word
from latentlang.data.columns import build_dataset, get_column_values, replace_columns
from latentlang.data.episodes import EPISODE_FEATURES
from latentlang.data.labeled_images import find_caption_file
from latentlang.evaluation.evaluate import encode_splits, predict_split
from latentlang.evaluation.tasks import EncodedSplit
from latentlang.models.common.layers import fit_logistic_regression
from latentlang.models.common.modeling_base import strip_local_path
from latentlang.models.few_shot.inputs import EpisodeTensors, concatenate_episodes, support_mean
from latentlang.models.photos.image_features import unpack_global_embeddings
from latentlang.models.retrieval.modeling_retrieval import RetrievalModel
from latentlang.pipelines.base import Prediction
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline
from latentlang.reports.html_report import ReportCell, ReportSection, format_percent, render_report
from latentlang.training.recipes import Recipe
from latentlang.training.run import TrainingRun
from latentlang.utils.validation import validate_choices

from .ablations import corrupt_descriptions
from .base import DatasetSplits, ResultDict, StudyRunner, StudySettings, SystemSpec
from .few_shot import FewShotStudy, compute_accuracy_difference, format_difference
from .find_photos import get_data_directory, load_photos_pipeline

# System names, which are keys of the results.
_RETRIEVAL = "L3 with retrieval"
_NEAREST_MEAN = "Nearest mean"
_PHOTOS = "`photos`"
_PHOTOS_NEAREST_MEAN = "Nearest mean, on the encoder of `photos`"

type _PredictionsBySystem = dict[str, list[list[Prediction]]]  # indexed by system, seed and episode


class CaptionSystem(StudySettings):
    """A system that the study trains.

    Args:
        name: Its name in the results.
        settings: Overrides of the study's recipe and of the tuned hyperparameters.
        shuffle_captions: Whether each training episode gets the description of a random one, as a control.
        retrieval: Whether to report its weights with retrieval too, as "NAME with retrieval".
        baselines: The names of the systems to compare it with, besides the nearest mean.
    """

    name: str
    settings: dict[str, Any] = Field(default_factory=dict)
    shuffle_captions: bool = False
    retrieval: bool = False
    baselines: list[str] = Field(default_factory=list)

    @property
    def retrieval_name(self) -> str:
        """The name in the results of its weights with retrieval."""
        return f"{self.name} with retrieval"

    @property
    def result_names(self) -> list[str]:
        """The names under which it is in the results."""
        return [self.name, self.retrieval_name] if self.retrieval else [self.name]


class LanguageOnPhotosStudy(FewShotStudy):
    """Compares trained systems on held-out caption concepts, with nearest-mean baselines and the photos model.

    Args:
        recipe: The recipe of all trained systems. Its backbone must be frozen.
        systems: The trained systems. The nearest mean uses the features of the first that generates no descriptions.
        model: Name or path of the pretrained photos model.
        tuning: Candidate hyperparameters. Each system uses those with the best validation accuracy.
        shots: Number of support images per episode.
        train_pairs: Pairs of a positive and a negative episode per training concept.
        validation_pairs: Pairs per validation concept.
        test_pairs: Pairs per test concept.
        max_train_episodes: Limit for the training split of a fold. With many concepts, each gets fewer pairs.
        max_validation_episodes: Limit for the validation split of a fold.
        max_test_episodes: Limit for the test split of a fold.
    """

    recipe: str
    systems: list[CaptionSystem] = Field(min_length=1)
    model: str = "photos"
    tuning: list[dict[str, Any]] = Field(min_length=1)
    shots: PositiveInt = 4
    train_pairs: PositiveInt
    validation_pairs: PositiveInt
    test_pairs: PositiveInt
    max_train_episodes: PositiveInt = 20_000
    max_validation_episodes: PositiveInt = 1000
    max_test_episodes: PositiveInt = 2000

    @model_validator(mode="after")
    def _validate_system_names(self) -> Self:
        names = [name for system in self.systems for name in system.result_names]
        for name, count in Counter([*names, _NEAREST_MEAN, _PHOTOS_NEAREST_MEAN, _PHOTOS]).items():
            if count > 1:
                raise ValueError(f"systems: two systems have the name {name!r}")
        for system in self.systems:
            validate_choices(system.baselines, names, f"baseline of {system.name}:")
        return self

    @model_validator(mode="after")
    def _validate_system_recipes(self) -> Self:
        has_nearest_mean = False
        for system, hyperparameters in product(self.systems, self.tuning):
            config = Recipe.from_values(self._resolve_system_recipe(system, hyperparameters)).create_config()
            if not config.freeze_backbone:
                raise ValueError("this study requires freeze_backbone=true, so that all methods use the same features")
            if system.retrieval and not config.speaks:
                raise ValueError(f"systems: {system.name} generates no descriptions, so it cannot have retrieval=true")
            if system.shuffle_captions and not config.learns_from_language:
                raise ValueError(f"systems: {system.name} reads no captions, so it cannot have shuffle_captions=true")
            has_nearest_mean |= not config.speaks
        if not has_nearest_mean:
            raise ValueError("systems: the nearest mean requires a system that generates no descriptions, such as Meta")
        return self

    @override
    def run(self, runner: StudyRunner) -> tuple[ResultDict, str]:
        directory = get_data_directory(runner, "a captions.txt")
        caption_path = find_caption_file(directory)
        if not caption_path:
            raise ValueError(f"{directory}: expected a directory with a captions.txt, whose columns are image,caption")
        images = CaptionedImages.from_file(caption_path, runner.table_options, min_image_count=self.shots + 1)
        folds = [self.build_fold(images, fold_index) for fold_index in range(FOLD_COUNT)]
        pipeline = load_photos_pipeline(self.model, runner)
        runs_by_fold = [
            {system.name: self._train_system(system, fold_number, splits, runner) for system in self.systems}
            for fold_number, splits in enumerate(folds, 1)
        ]

        predictions = self._collect_predictions(folds, runs_by_fold, pipeline)
        recipe_values = self._resolve_system_recipe(self.systems[0], self.tuning[0])
        results: dict[str, Any] = _compare_systems(self.systems, predictions, folds) | {
            "data": strip_local_path(str(caption_path.parent)),
            "images": len(images.image_cells),
            "backbone": strip_local_path(recipe_values["backbone"]),
            "steps": recipe_values.get("max_steps"),
            "seeds": self.seeds,
            "folds": [_describe_fold(splits, runs) for splits, runs in zip(folds, runs_by_fold, strict=True)],
        }
        title = "Does language help on photographs?"
        return results, render_report(title, title, results["summary"], build_language_sections(results))

    def build_fold(self, images: CaptionedImages, fold_index: int) -> DatasetSplits:
        """Sample the episodes of one fold, in splits that share neither a concept nor an image.

        Args:
            images: The study's data.
            fold_index: An index below `FOLD_COUNT`.

        Returns:
            The `train`, `validation` and `test` episodes.
        """
        pair_counts = {"train": self.train_pairs, "validation": self.validation_pairs, "test": self.test_pairs}
        episode_counts = {
            "train": self.max_train_episodes,
            "validation": self.max_validation_episodes,
            "test": self.max_test_episodes,
        }
        concepts_by_split = images.partition_concepts(fold_index)
        columns_by_split = images.sample_episodes(concepts_by_split, self.shots, episode_counts, pair_counts)
        return {name: build_dataset(columns, EPISODE_FEATURES) for name, columns in columns_by_split.items()}

    def _resolve_system_recipe(self, system: CaptionSystem, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
        return self.resolve_recipe(SystemSpec(recipe=self.recipe, settings={**hyperparameters, **system.settings}))

    def _train_system(
        self, system: CaptionSystem, fold_number: int, splits: DatasetSplits, runner: StudyRunner
    ) -> list[ResultDict]:
        """Return one run per seed. Hyperparameters are selected on validation with the first seed."""
        if system.shuffle_captions:
            splits = splits | {"train": _shuffle_descriptions(splits["train"])}

        def train_once(hyperparameters: dict[str, Any], seed: int) -> ResultDict:
            recipe_values = self._resolve_system_recipe(system, hyperparameters) | {"seed": seed}
            name = f"{system.name}, fold {fold_number}, seed {seed}"
            speaks = Recipe.from_values(recipe_values).create_config().speaks
            collect_predictions = _predict_derived_system if system.retrieval or not speaks else None
            run = runner.train_recipe(name, recipe_values, splits, collect_predictions)
            return run | {"hyperparameters": hyperparameters}

        first_seed, *other_seeds = self.seeds
        tuning_runs = [train_once(hyperparameters, first_seed) for hyperparameters in self.tuning]
        best_run = max(tuning_runs, key=lambda run: run["validation"])
        return [best_run, *(train_once(best_run["hyperparameters"], seed) for seed in other_seeds)]

    def _collect_predictions(
        self,
        folds: list[DatasetSplits],
        runs_by_fold: list[dict[str, list[ResultDict]]],
        pipeline: FewShotConceptPipeline,
    ) -> _PredictionsBySystem:
        """Return the test predictions of all folds, concatenated. An untrained system's are the same for each seed."""

        def get_global_embeddings(features: torch.Tensor) -> torch.Tensor:
            return unpack_global_embeddings(features, pipeline.model.world.width)

        predictions: _PredictionsBySystem = defaultdict(lambda: [[] for _ in self.seeds])
        for fold_number, (splits, runs) in enumerate(zip(folds, runs_by_fold, strict=True), 1):
            print(f"Running photos, fold {fold_number}", file=sys.stderr)
            # Encoding the training images, which are half of all, would serve only to fit one threshold.
            held_out_splits = {name: splits[name] for name in ("validation", "test")}
            encoded_splits = encode_splits(held_out_splits, pipeline.model, pipeline.processor)
            untrained_predictions = {
                _NEAREST_MEAN: next(run[_NEAREST_MEAN] for run, *_ in runs.values() if _NEAREST_MEAN in run),
                _PHOTOS_NEAREST_MEAN: _predict_nearest_mean(encoded_splits, get_global_embeddings),
                _PHOTOS: predict_split(encoded_splits["test"]),
            }
            for seed_index in range(len(self.seeds)):
                for system in self.systems:
                    run = runs[system.name][seed_index]
                    predictions[system.name][seed_index] += run["predictions"]["test"]
                    if system.retrieval:
                        predictions[system.retrieval_name][seed_index] += run[_RETRIEVAL]
                for name, fold_predictions in untrained_predictions.items():
                    predictions[name][seed_index] += fold_predictions
        return dict(predictions)


def _shuffle_descriptions(episodes: datasets.Dataset) -> datasets.Dataset:
    descriptions = corrupt_descriptions(get_column_values(episodes, "description"), "shuffled descriptions", [])
    return replace_columns(episodes, {"description": descriptions}, EPISODE_FEATURES)


def _predict_derived_system(run: TrainingRun) -> ResultDict:
    """Return the test predictions of retrieval, which reuses L3's weights, or else of the nearest-mean baseline."""
    model = run.trainer.model
    train_split = run.trainer.train_dataset
    validation_split = run.trainer.validation_splits["validation"]
    if not model.config.speaks:
        splits = {"train": train_split, "validation": validation_split, **run.test_splits}
        return {_NEAREST_MEAN: _predict_nearest_mean(splits)}
    model = RetrievalModel.from_l3(model)
    model.fit_index(train_split.encoded_data, [validation_split.encoded_data])
    model.end_training(train_split.encoded_data, [validation_split.encoded_data])
    return {_RETRIEVAL: predict_split(replace(run.test_splits["test"], model=model))}


def _predict_nearest_mean(
    splits: Mapping[str, EncodedSplit], get_embeddings: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.float
) -> list[Prediction]:
    """Return test predictions that threshold the cosine between the query and the support prototype.

    The threshold is fitted on the episodes of the other splits.
    """

    def compute_similarities(episodes: EpisodeTensors) -> torch.Tensor:
        embeddings = F.normalize(get_embeddings(episodes.features))
        return F.cosine_similarity(support_mean(embeddings, episodes.support), embeddings[episodes.query[:, 0]])

    train_episodes = concatenate_episodes([split.encoded_data for name, split in splits.items() if name != "test"])
    assert train_episodes.labels is not None
    train_similarities = compute_similarities(train_episodes)
    test_similarities = compute_similarities(splits["test"].encoded_data)
    std, mean = torch.std_mean(train_similarities)

    def build_design_matrix(similarities: torch.Tensor) -> torch.Tensor:
        """Return an intercept column and the standardized similarities, so that L2 cannot shift the threshold."""
        return F.pad((similarities[:, None] - mean) / std, (1, 0), value=1)

    train_labels = train_episodes.labels[:, 0]
    weights = fit_logistic_regression(build_design_matrix(train_similarities), train_labels, torch.zeros(2))
    logits = build_design_matrix(test_similarities) @ weights
    return [{"label": is_positive} for is_positive in (logits > 0).tolist()]


def _describe_fold(splits: DatasetSplits, runs_by_system: Mapping[str, list[ResultDict]]) -> ResultDict:
    """Return the concept names of each split, and the hyperparameters that were selected for each system."""
    description: ResultDict = {}
    for split_name, episodes in splits.items():
        description[split_name] = " ".join(sorted(set(get_column_values(episodes, "concept"))))
    description["chosen"] = {name: runs[0]["hyperparameters"] for name, runs in runs_by_system.items()}
    return description


def _compare_systems(
    systems: list[CaptionSystem], predictions: _PredictionsBySystem, folds: list[DatasetSplits]
) -> ResultDict:
    """Return each system's accuracy, its differences from its baselines, and a summary."""
    labels = [label for splits in folds for label in get_column_values(splits["test"], "label")]
    concepts = [concept for splits in folds for concept in get_column_values(splits["test"], "concept")]
    correctness = {}
    accuracies = {}
    for name, runs in predictions.items():
        predicted_labels = np.array([[prediction["label"] for prediction in run] for run in runs])
        correctness[name] = predicted_labels == labels
        # Accuracy is the difference from a system that is never correct.
        accuracies[name] = _summarize_difference(correctness[name], np.zeros_like(correctness[name]), concepts)
        if any(prediction.get("description") is not None for run in runs for prediction in run):
            accuracies[name]["named"] = _compute_mention_rate(runs, concepts)

    def compute_differences(pairs: list[tuple[str, str]]) -> ResultDict:
        return {
            f"{name} − {baseline}": _summarize_difference(correctness[name], correctness[baseline], concepts)
            for name, baseline in pairs
        }

    trained_names = [name for system in systems for name in system.result_names]
    trained_differences = compute_differences(
        [pair for system in systems for pair in product(system.result_names, system.baselines)]
    )
    nearest_mean_differences = compute_differences(
        [*product([*trained_names, _PHOTOS], [_NEAREST_MEAN]), (_PHOTOS, _PHOTOS_NEAREST_MEAN)]
    )

    concept_count = len(set(concepts))
    best_name = max(accuracies, key=lambda name: accuracies[name]["value"])
    best_accuracy = format_percent(accuracies[best_name]["value"])
    summary = f"On {concept_count} unseen concepts, the best system is {best_name}, at {best_accuracy}%."
    if trained_differences:
        texts = [f"{name}: {format_difference(difference)}" for name, difference in trained_differences.items()]
        summary += f" Differences in points are {'; '.join(texts)}."
    if all(accuracies[name]["low"] <= 0.5 for name in trained_names):
        summary += " No trained method clearly beats chance, so their differences say little. Add steps or images."
    differences = trained_differences | nearest_mean_differences
    return {"summary": summary, "concepts": concept_count, "systems": accuracies, "leads": differences}


def _summarize_difference(first: np.ndarray, second: np.ndarray, concepts: list[str]) -> ResultDict:
    """Return the accuracy difference of two correctness arrays, and the concept for which it is lowest."""
    episode_differences = first.astype(float) - second
    concept_array = np.array(concepts)
    concept_differences = {name: episode_differences[:, concept_array == name].mean() for name in sorted(set(concepts))}
    worst_concept = min(concept_differences, key=concept_differences.__getitem__)
    statistics = compute_accuracy_difference(first, second, None, concepts)
    statistics["worst"] = concept_differences[worst_concept]
    return {key: round(float(value), 4) for key, value in statistics.items()} | {"worst_concept": worst_concept}


def _compute_mention_rate(runs: list[list[Prediction]], concepts: list[str]) -> float:
    """Return the fraction of generated descriptions that contain their episode's concept word."""
    is_mentioned = []
    for run in runs:
        for prediction, word in zip(run, concepts, strict=True):
            is_mentioned.append(contains_word(prediction["description"] or "", word))
    return round(float(np.mean(is_mentioned)), 4)


def build_language_sections(results: ResultDict) -> list[ReportSection]:
    """Build the report of the study.

    Args:
        results: The results of `LanguageOnPhotosStudy.run`.

    Returns:
        A table of each system's accuracy, and a table of the differences between systems.
    """
    accuracy_rows: list[list[ReportCell]] = [
        [
            name,
            f"{format_percent(score['value'])} ({format_percent(score['low'])} to {format_percent(score['high'])})",
            f"{format_percent(score['worst'])} ({score['worst_concept']})",
            format_percent(score.get("named")),
        ]
        for name, score in results["systems"].items()
    ]
    difference_rows: list[list[ReportCell]] = [
        [name, format_difference(difference), f"{100 * difference['worst']:+.1f} ({difference['worst_concept']})"]
        for name, difference in results["leads"].items()
    ]
    note = f"{results['concepts']} concepts in {results['images']:,} images. Chance is 50%."
    accuracy_header = ["System", "Accuracy (95% interval)", "Worst concept", "Descriptions with the word, %"]
    difference_header = ["Comparison", "Points (95% interval)", "Worst concept"]
    return [
        ReportSection(f"Accuracy on {results['data']}", note, accuracy_header, accuracy_rows),
        ReportSection(f"Differences on {results['data']}", "", difference_header, difference_rows),
    ]
