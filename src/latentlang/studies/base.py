"""The base classes of a study, and the runner that trains each distinct run once and caches its result."""

import json
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from transformers import PrinterCallback, TrainerCallback

import latentlang
from latentlang.data.columns import compute_dataset_fingerprint
from latentlang.data.splits import DataSource
from latentlang.data.tables import TableOptions
from latentlang.evaluation.evaluate import compute_mean_metric, filter_splits, get_task
from latentlang.training.recipes import apply_overrides, read_recipe
from latentlang.training.run import TrainingRun
from latentlang.utils.hashing import hash_file
from latentlang.utils.manifest import stage_files

RUN_ID_LENGTH = 16  # hexadecimal digits

type DatasetSplits = dict[str, datasets.Dataset]
type ResultDict = dict[str, Any]


class StudySettings(BaseModel):
    """Base class for a mapping in a study's YAML file. Unknown keys are rejected."""

    model_config = ConfigDict(extra="forbid")


class SystemSpec(StudySettings):
    """One of the systems that a study compares: a training recipe with overrides.

    Args:
        recipe: Name of a built-in recipe, or path of a YAML file.
        settings: Overrides of the recipe's values.
    """

    recipe: str
    settings: dict[str, Any] = Field(default_factory=dict)

    def resolve_recipe(self, shared_overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Read the recipe and apply the overrides.

        Args:
            shared_overrides: Study-wide overrides. The system's own `settings` take precedence over them.

        Returns:
            The recipe's values.
        """
        recipe_values = apply_overrides(read_recipe(self.recipe), shared_overrides or {})
        return apply_overrides(recipe_values, self.settings)


class Study(StudySettings, ABC):
    """Base class of all studies. The fields of a subclass are the keys of its YAML file."""

    @abstractmethod
    def run(self, runner: StudyRunner) -> tuple[ResultDict, str]:
        """Run the experiment.

        Args:
            runner: Provides the data source and the device, and trains the models.

        Returns:
            The JSON-serializable results, which include a `summary` string, and the report as HTML.
        """


class StudyRunner:
    """Trains recipes and caches each result on disk, so that an interrupted study resumes.

    A run is identified by its recipe values, its data, its initial weights and the package's source code.

    Args:
        runs_directory: Directory for the cached results and the checkpoints.
        data: The study's data source, or None for the built-in ShapeWorld.
        table_options: Options for reading `data`.
        use_cpu: Whether to use the CPU even if an accelerator is available.
    """

    def __init__(
        self, runs_directory: Path, data: DataSource | None, table_options: TableOptions, use_cpu: bool = False
    ) -> None:
        self.runs_directory = runs_directory
        self.data = data
        self.table_options = table_options
        self.device = "cpu" if use_cpu else None
        self._content_fingerprints: dict[str, str] = {}  # keyed by the cheap `Dataset._fingerprint`

    def train_recipe(
        self,
        name: str,
        recipe_values: Mapping[str, Any],
        splits: DatasetSplits,
        collect_extra_results: Callable[[TrainingRun], ResultDict] | None = None,
        callback_factories: Sequence[Callable[[TrainingRun], TrainerCallback]] = (),
        keep_model: bool = False,
        parent_run_id: str | None = None,
    ) -> ResultDict:
        """Train and evaluate a recipe, or load the cached result of an identical run.

        Args:
            name: Display name of the run.
            recipe_values: The recipe with all overrides applied.
            splits: Training, validation and test data.
            collect_extra_results: Called after training. The keys that it returns are added to the result.
            callback_factories: Each creates a trainer callback for the run.
            keep_model: Whether to save the trained model in `runs_directory`, under the run's id.
            parent_run_id: Id of an earlier run with `keep_model=True`, whose model provides the initial weights.

        Returns:
            The run's `id`, `name`, `recipe`, mean `validation` score, `metrics` and test `predictions`.
        """
        run_id = self._compute_run_id(recipe_values, splits, parent_run_id, collect_extra_results is not None)
        model_directory = self.runs_directory / run_id
        result_path = self.runs_directory / f"{run_id}.json"
        if not result_path.exists() or (keep_model and not model_directory.exists()):
            print(f"Running {name}", file=sys.stderr)
            run = self._create_training_run(recipe_values, splits, model_directory, parent_run_id)
            for create_callback in callback_factories:
                run.trainer.add_callback(create_callback(run))
            with run.lock_output_directory():
                run.train()
                result = {"id": run_id, "name": name, "recipe": recipe_values} | _collect_run_results(run)
                if collect_extra_results:
                    result |= collect_extra_results(run)
                if keep_model:
                    run.trainer.card_fields["name"] = name
                    run.save()
            with stage_files(self.runs_directory) as staging_directory:
                (staging_directory / result_path.name).write_text(json.dumps(result))
        if not keep_model:
            shutil.rmtree(model_directory, ignore_errors=True)
        return json.loads(result_path.read_text())

    def _compute_run_id(
        self,
        recipe_values: Mapping[str, Any],
        splits: DatasetSplits,
        parent_run_id: str | None,
        has_extra_results: bool,
    ) -> str:
        fingerprints = {name: self._get_content_fingerprint(split) for name, split in splits.items()}
        identity = [
            _compute_source_checksum(),
            recipe_values,
            parent_run_id,
            has_extra_results,
            fingerprints,
            *_hash_local_weights(recipe_values),
        ]
        return sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:RUN_ID_LENGTH]

    def _get_content_fingerprint(self, split: datasets.Dataset) -> str:
        if split._fingerprint not in self._content_fingerprints:
            self._content_fingerprints[split._fingerprint] = compute_dataset_fingerprint(split)
        return self._content_fingerprints[split._fingerprint]

    def _create_training_run(
        self, recipe_values: Mapping[str, Any], splits: DatasetSplits, model_directory: Path, parent_run_id: str | None
    ) -> TrainingRun:
        overrides = {"output_dir": str(model_directory), "overwrite_output_dir": True, "disable_tqdm": True}
        if self.device == "cpu":
            overrides["use_cpu"] = True
        initial_model = str(self.runs_directory / parent_run_id) if parent_run_id else None
        run = TrainingRun({**recipe_values, **overrides}, self.data, initial_model, splits)
        run.trainer.remove_callback(PrinterCallback)
        return run


def subsample_train_split(splits: DatasetSplits, row_count: int) -> DatasetSplits:
    """Reduce the training split to a fixed random subset. A smaller subset is contained in every larger one.

    Args:
        splits: Splits that include `train`.
        row_count: Maximum number of training rows to keep.

    Returns:
        A copy of `splits` with the reduced training split, whose rows keep their order.
    """
    train_split = splits["train"]
    row_indices = np.random.default_rng(0).permutation(len(train_split))[:row_count]
    return splits | {"train": train_split.select(np.sort(row_indices))}


def _collect_run_results(run: TrainingRun) -> ResultDict:
    trainer = run.trainer
    validation_metrics = filter_splits(trainer.results, "validation")
    metric_name = get_task(trainer.model.config).metric_name
    return {
        "validation": compute_mean_metric(validation_metrics, metric_name) if validation_metrics else None,
        "metrics": trainer.results,
        "predictions": filter_splits(trainer.predictions, "test"),
    }


def _hash_local_weights(recipe_values: Mapping[str, Any]) -> list[str]:
    """Return the digests of the safetensors files in each local directory that a recipe value names."""
    directories = [Path(value) for value in recipe_values.values() if isinstance(value, str)]
    weight_files = [file for directory in directories for file in directory.glob("*.safetensors")]
    return [hash_file(file).hex() for file in sorted(weight_files)]


@cache
def _compute_source_checksum() -> str:
    """Return a hash of the package's Python files, so that a code change invalidates the cached results."""
    source_files = sorted(Path(latentlang.__file__).parent.rglob("*.py"))
    return sha256(b"".join(file.read_bytes() for file in source_files)).hexdigest()
