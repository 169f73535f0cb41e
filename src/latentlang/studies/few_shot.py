"""The base class of the studies that train few-shot models, and accuracy statistics over seeds and episodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import Field, field_validator
from scipy.special import stdtrit

from latentlang.data.columns import get_column_values
from latentlang.data.episodes import read_episodes
from latentlang.data.splits import format_source
from latentlang.evaluation.evaluate import filter_splits
from latentlang.metrics.intervals import compute_effective_sample_size, compute_wilson_interval
from latentlang.training.recipes import Recipe, read_recipe

from .base import DatasetSplits, ResultDict, Study, StudyRunner, SystemSpec


class FewShotStudy(Study):
    """Base class of the studies that train few-shot recipes on one set of episodes.

    Args:
        seeds: Each system is trained once per seed. The default is the seed of `latentlang train`.
        settings: Overrides by recipe name. They apply to every system that uses the recipe.
    """

    seeds: list[int] = Field([42], min_length=1)
    settings: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @field_validator("settings")
    @classmethod
    def _validate_recipe_names(cls, settings: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Return `settings` if every key is a recipe. A misspelled key would otherwise be silently ignored."""
        for recipe_name in settings:
            read_recipe(recipe_name)
        return settings

    def resolve_recipe(self, system: SystemSpec) -> dict[str, Any]:
        """Apply the study's and the system's overrides to the system's recipe, and validate the result.

        Args:
            system: One of the study's systems.

        Returns:
            The recipe's values.

        Raises:
            ValueError: If the recipe is not for a few-shot model, or has its own data settings.
        """
        recipe_values = system.resolve_recipe(self.settings.get(system.recipe))
        recipe = Recipe.from_values(recipe_values)
        if recipe.create_config().task != "few-shot-concept":
            raise ValueError(f"{system.recipe} is not a few-shot recipe")
        if recipe.data_settings:
            raise ValueError(f"a system cannot set `{min(recipe.data_settings)}`: all systems share the study's data")
        return recipe_values


def load_episode_splits(runner: StudyRunner, shots: int | None = None) -> DatasetSplits:
    """Load the study's episodes.

    Args:
        runner: Provides the data source.
        shots: Number of support images, for a source from which episodes are sampled.

    Returns:
        The splits by name.

    Raises:
        ValueError: If there is no train, validation or test split, or a train or test split has no descriptions.
    """
    splits = dict(read_episodes(runner.data, runner.table_options, shots=shots))
    source_name = format_source(runner.data or "")
    for name in ("train", "validation", "test"):
        if not filter_splits(splits, name):
            raise ValueError(f"{source_name}: the study requires a {name} split. Found: {', '.join(splits)}")
    for name, split in splits.items():
        if "description" not in split.column_names and not name.startswith("validation"):
            raise ValueError(f"{source_name}: the study requires the column 'description' in the {name} split")
    return splits


def concatenate_test_column(splits: DatasetSplits, column_name: str) -> list[Any]:
    """Concatenate one column over all test splits.

    Args:
        splits: The study's splits.
        column_name: A column that every test split has.

    Returns:
        One value per test episode.
    """
    test_splits = filter_splits(splits, "test").values()
    return [value for split in test_splits for value in get_column_values(split, column_name)]


def concatenate_predictions(predictions_by_split: Mapping[str, list[dict[str, Any]]], key: str) -> list[Any]:
    """Concatenate one field of a run's predictions over all test splits.

    Args:
        predictions_by_split: The predictions for each test split.
        key: The field to extract, such as "label".

    Returns:
        One value per test episode.
    """
    return [prediction[key] for predictions in predictions_by_split.values() for prediction in predictions]


def get_test_concepts(splits: DatasetSplits) -> list[str] | None:
    """Get the concept of each test episode. Confidence intervals treat the episodes of one concept as a cluster.

    Args:
        splits: The study's splits.

    Returns:
        One name per test episode, or None if a test split has no `concept` column.
    """
    if all("concept" in split.column_names for split in filter_splits(splits, "test").values()):
        return concatenate_test_column(splits, "concept")
    return None


def compute_correctness(
    runs: Sequence[ResultDict], splits: DatasetSplits, predictions_key: str = "predictions"
) -> np.ndarray:
    """Compare each run's predicted labels with the test labels.

    Args:
        runs: Results of `StudyRunner.train_recipe`, one per seed.
        splits: The splits on which the runs were evaluated.
        predictions_key: The key of each result that contains the predictions.

    Returns:
        A boolean array of shape (run_count, episode_count), which is True where the prediction is correct.
    """
    predicted_labels = np.array([concatenate_predictions(run[predictions_key], "label") for run in runs])
    return predicted_labels == concatenate_test_column(splits, "label")


def summarize_accuracy(is_correct: np.ndarray, concepts: list[str] | None) -> ResultDict:
    """Compute the mean accuracy over seeds, with its 95% Wilson interval.

    Args:
        is_correct: Boolean array of shape (seed_count, episode_count).
        concepts: The cluster of each episode, or None if the episodes are independent.

    Returns:
        The accuracy as `value`, its bounds `low` and `high`, and each seed's accuracy as `by_seed`.
    """
    accuracy = float(is_correct.mean())
    low, high = compute_wilson_interval(accuracy, compute_effective_sample_size(is_correct.mean(0), concepts))
    return {"value": accuracy, "low": low, "high": high, "by_seed": is_correct.mean(1).tolist()}


def compute_accuracy_difference(
    first: np.ndarray, second: np.ndarray, baseline: np.ndarray | None, concepts: list[str] | None = None
) -> dict[str, float]:
    """Compute the paired difference in accuracy between two systems, with its 95% interval.

    The interval covers both the sampling of the episodes and the variance between seeds.

    Args:
        first: Correctness of the first system, of shape (seed_count, episode_count).
        second: Correctness of the second system on the same episodes.
        baseline: Correctness of a system whose between-seed variance is used for a system with only one seed.
            Pass None if `first` and `second` are paired by seed, as two systems with the same weights are.
        concepts: The cluster of each episode, or None if the episodes are independent.

    Returns:
        The accuracy of `first` minus that of `second` as `value`, and its bounds `low` and `high`.
    """
    episode_differences = first.mean(0) - second.mean(0)
    variances = [episode_differences.var() / compute_effective_sample_size(episode_differences, concepts)]
    degrees_of_freedom = [len(episode_differences)]

    if baseline is None:
        seed_variance_terms = [(first.astype(float) - second, 1 / len(first))]
    else:
        seed_variance_terms = [(system, 1 / len(system)) for system in (first, second) if len(system) > 1]
        single_seed_count = sum(len(system) == 1 for system in (first, second))
        seed_variance_terms.append((baseline, float(single_seed_count)))
    for scores, weight in seed_variance_terms:
        if len(scores) > 1:
            variances.append(weight * scores.mean(1).var(ddof=1))
            degrees_of_freedom.append(len(scores) - 1)

    total_variance = sum(variances)
    half_width = 0.0
    if total_variance:
        # Student's t distribution, with Welch-Satterthwaite degrees of freedom.
        pooled_degrees_of_freedom = total_variance**2 / (np.square(variances) / degrees_of_freedom).sum()
        half_width = float(stdtrit(pooled_degrees_of_freedom, 0.975) * total_variance**0.5)
    difference = float(episode_differences.mean())
    return {"value": difference, "low": difference - half_width, "high": difference + half_width}


def format_difference(difference: Mapping[str, float]) -> str:
    """Format an accuracy difference and its interval in percentage points.

    Args:
        difference: A result of `compute_accuracy_difference`.

    Returns:
        Text such as "+1.2 (-0.3 to +2.7)".
    """
    return f"{100 * difference['value']:+.1f} ({100 * difference['low']:+.1f} to {100 * difference['high']:+.1f})"
