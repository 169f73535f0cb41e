"""Few-shot accuracy with fewer training episodes, fewer support images, or corrupted descriptions (Mu et al. 2020)."""

from collections.abc import Mapping
from typing import Any, Literal, Self, override

import numpy as np
import pyarrow.compute as pc
from pydantic import Field, PositiveInt, model_validator

from latentlang.data.columns import get_arrow_column, get_column_values, replace_columns
from latentlang.data.episodes import EPISODE_FEATURES, is_sampled_source
from latentlang.data.shapeworld.concepts import COLOR_NAMES
from latentlang.models.common.tokenization import create_word_splitter, split_words
from latentlang.reports.html_report import ReportCell, ReportSection, format_percent, render_report

from .base import DatasetSplits, ResultDict, StudyRunner, SystemSpec, subsample_train_split
from .few_shot import FewShotStudy, compute_correctness, get_test_concepts, load_episode_splits, summarize_accuracy

DescriptionCorruption = Literal["colour words only", "no colour words", "shuffled words", "shuffled descriptions"]

_EMPTY_DESCRIPTION_PLACEHOLDER = "-"  # training rejects an empty description
_FACTOR_TITLES = {"episodes": "Training episodes", "shots": "Support images", "language": "Descriptions"}


class AblationStudy(FewShotStudy):
    """Varies one factor at a time. The default condition has all episodes, `usual_shots` and intact descriptions.

    Args:
        systems: The systems to train, by display name.
        episodes: Training set sizes to evaluate.
        shots: Support set sizes to evaluate.
        usual_shots: Support set size of the default condition.
        language: Corruptions of the training descriptions to evaluate.
        color_words: The words that the colour corruptions keep or remove.
    """

    systems: dict[str, SystemSpec] = Field(min_length=1)
    episodes: list[PositiveInt] = Field(default_factory=list)
    shots: list[PositiveInt] = Field(default_factory=list)
    usual_shots: PositiveInt = 4
    language: list[DescriptionCorruption] = Field(default_factory=list)
    color_words: list[str] = Field(default_factory=lambda: list(COLOR_NAMES))

    @model_validator(mode="after")
    def _validate_systems(self) -> Self:
        for system in self.systems.values():
            self.resolve_recipe(system)
        return self

    @override
    def run(self, runner: StudyRunner) -> tuple[ResultDict, str]:
        results: ResultDict = {}
        for factor, splits_by_level in self._build_conditions(runner).items():
            results[factor] = [
                {"at": level, "systems": self._evaluate_condition(f"{factor}: {level}", splits, runner)}
                for level, splits in splits_by_level.items()
            ]
        default_accuracies = results["language"][0]["systems"]
        scores = ", ".join(f"{name} {format_percent(score['value'])}%" for name, score in default_accuracies.items())
        results["summary"] = f"Test accuracy with all the episodes and whole descriptions: {scores}."
        results["recipes"] = {name: self.resolve_recipe(system) for name, system in self.systems.items()}
        title = "What few-shot accuracy depends on"
        return results, render_report(title, title, results["summary"], build_ablation_sections(results))

    def _build_conditions(self, runner: StudyRunner) -> dict[str, dict[Any, DatasetSplits]]:
        """Return the splits for each level of each factor."""
        shot_counts = sorted({*self.shots, self.usual_shots})
        full_splits = load_episode_splits(runner, shot_counts[-1] if is_sampled_source(runner.data) else None)
        max_shots = pc.max(pc.list_value_length(get_arrow_column(full_splits["train"], "support"))).as_py()
        splits_by_shots = {min(shots, max_shots): _truncate_support(full_splits, shots) for shots in shot_counts}
        default_splits = splits_by_shots[min(self.usual_shots, max_shots)]
        train_split = default_splits["train"]

        descriptions = get_column_values(train_split, "description")
        # Corrupted descriptions cannot identify the episodes that share a concept, so the intact ones do that.
        concept_column = {} if "concept" in train_split.column_names else {"concept": descriptions}
        splits_by_corruption = {"whole": default_splits}
        for corruption in self.language:
            columns = concept_column | {"description": corrupt_descriptions(descriptions, corruption, self.color_words)}
            corrupted_split = replace_columns(train_split, columns, EPISODE_FEATURES)
            splits_by_corruption[corruption] = default_splits | {"train": corrupted_split}

        train_sizes = [size for size in sorted(self.episodes) if size < len(train_split)]
        splits_by_size = {size: subsample_train_split(default_splits, size) for size in train_sizes}
        splits_by_size[len(train_split)] = default_splits
        return {"episodes": splits_by_size, "shots": splits_by_shots, "language": splits_by_corruption}

    def _evaluate_condition(self, condition_name: str, splits: DatasetSplits, runner: StudyRunner) -> ResultDict:
        """Return the test accuracy of each system, trained on `splits` once per seed."""
        accuracies = {}
        for name, system in self.systems.items():
            recipe_values = self.resolve_recipe(system)
            runs = [
                runner.train_recipe(f"{name}, {condition_name}", recipe_values | {"seed": seed}, splits)
                for seed in self.seeds
            ]
            accuracies[name] = summarize_accuracy(compute_correctness(runs, splits), get_test_concepts(splits))
        return accuracies


def corrupt_descriptions(
    descriptions: list[str], corruption: DescriptionCorruption, color_words: list[str]
) -> list[str]:
    """Apply one of the language ablations of Mu et al. 2020, with a fixed seed.

    Args:
        descriptions: The description of each training episode.
        corruption: The ablation to apply.
        color_words: The words that "colour words only" keeps and "no colour words" removes.

    Returns:
        One non-empty description per episode.

    Raises:
        ValueError: If the corruption filters colour words, and no description contains one.
    """
    rng = np.random.default_rng(0)
    if corruption == "shuffled descriptions":
        return [descriptions[index] for index in rng.permutation(len(descriptions))]

    splitter = create_word_splitter()
    tokenized_descriptions = [split_words(splitter, description) for description in descriptions]
    if corruption == "shuffled words":
        return [" ".join(rng.permutation(words)) for words in tokenized_descriptions]

    colors = {word for color in color_words for word in split_words(splitter, color)}
    if not any(colors.intersection(words) for words in tokenized_descriptions):
        raise ValueError(f"No training description contains any of color_words={color_words}")
    keep_colors = corruption == "colour words only"
    corrupted_descriptions = []
    for words in tokenized_descriptions:
        kept_words = [word for word in words if (word in colors) == keep_colors]
        corrupted_descriptions.append(" ".join(kept_words) or _EMPTY_DESCRIPTION_PLACEHOLDER)
    return corrupted_descriptions


def _truncate_support(splits: DatasetSplits, shots: int) -> DatasetSplits:
    """Return `splits` with the first `shots` support images of each episode, and without `support_scenes`."""
    truncated_splits = {}
    for name, split in splits.items():
        support = pc.list_slice(get_arrow_column(split, "support"), 0, shots)
        without_scenes = split.remove_columns({"support_scenes"}.intersection(split.column_names))
        truncated_splits[name] = replace_columns(without_scenes, {"support": support}, EPISODE_FEATURES)
    return truncated_splits


def build_ablation_sections(results: ResultDict) -> list[ReportSection]:
    """Build the report of an ablation study.

    Args:
        results: The results of `AblationStudy.run`.

    Returns:
        A table for each factor, with a line chart if its levels are numeric.
    """
    system_names = list(results["recipes"])
    sections = []
    for factor, title in _FACTOR_TITLES.items():
        points = results[factor]
        rows: list[list[ReportCell]] = [
            [str(point["at"]), *map(_format_accuracy, point["systems"].values())] for point in points
        ]
        lines = {}
        if factor != "language":
            for name in system_names:
                lines[name] = [(point["at"], 100 * point["systems"][name]["value"]) for point in points]
        sections.append(ReportSection(title, "", [title, *system_names], rows, lines=lines, x_label=title.lower()))
    return sections


def _format_accuracy(accuracy: Mapping[str, float]) -> str:
    half_width = (accuracy["high"] - accuracy["low"]) / 2
    return f"{format_percent(accuracy['value'])} ± {format_percent(half_width)}"
