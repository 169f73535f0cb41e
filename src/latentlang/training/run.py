"""A complete training run, from a recipe and a dataset to a saved model. This implements `latentlang train`."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import datasets
from filelock import FileLock, Timeout
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin, set_seed

from latentlang.data.columns import compute_dataset_fingerprint
from latentlang.data.splits import DataSource, format_source, parse_source_paths
from latentlang.evaluation.evaluate import SplitMetrics, encode_splits, filter_splits, get_task
from latentlang.hub.cards import has_built_in_dataset_results
from latentlang.migrations.methods import METHOD_MODEL_TYPES
from latentlang.models.auto import get_registry_name, load_config, load_model, read_model_card
from latentlang.models.common.modeling_base import strip_local_path
from latentlang.utils.hub_ids import format_hub_hint, get_hub_id
from latentlang.utils.hub_upload import require_token
from latentlang.utils.manifest import is_tracked, read_json_object, stage_files

from .arguments import TrainingArguments
from .checkpoints import (
    RESULT_FILE_NAMES,
    RUN_RECORD_NAME,
    check_no_finished_model,
    check_no_untracked_files,
    find_last_checkpoint,
    prune_checkpoints,
)
from .initialization import create_model
from .recipes import DEFAULT_RECIPE, Recipe, apply_overrides, read_recipe
from .trainer import Trainer

logger = logging.getLogger(__name__)

_LOCK_NAME = ".latentlang.lock"
_PRETRAINED_NETWORK_KEYS = ("backbone", "bert", "encoder", "detector", "text_encoder")
# These arguments affect neither the model nor its results. Model cards omit them, and they may differ on resuming.
_UNRECORDED_ARGUMENT_PREFIXES = (
    "output_dir",
    "overwrite_output_dir",
    "resume_from_checkpoint",
    "push_to_hub",
    "hub_",
    "report_to",
    "run_name",
    "log",
    "disable_tqdm",
    "project",
    "trackio_",
    "deepspeed",
    "fsdp_config",
    "accelerator_config",
    "local_rank",
    "use_cpu",
)


def train(
    recipe: str | Path | None = None,
    data: DataSource | None = None,
    from_model: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> SplitMetrics:
    """Train a model, evaluate it on every validation and test split, and save it.

    An unfinished run with the same settings in the output directory is resumed.

    Args:
        recipe: The name of a built-in recipe, or the path of a YAML file. By default, "relational".
        data: Files, a directory or a Hub id. By default, the recipe's `data`, or else the built-in ShapeWorld.
        from_model: A saved model to start from. Without `recipe`, its weights are kept and only its index is rebuilt.
            It requires `data`, unless that model was trained on the built-in ShapeWorld.
        **overrides: Model settings, data settings and `TrainingArguments` fields that replace the recipe's.

    Returns:
        The metrics of each split, by split name.
    """
    if isinstance(data, os.PathLike):
        data = Path(data)
    if not isinstance(data, str | Path | list | tuple | None):
        raise TypeError(
            f"data must be a path, a list of paths or a Hub id, not {type(data).__name__}. "
            "For datasets that are already loaded, use latentlang.Trainer"
        )
    initial_model = os.fspath(from_model) if from_model else None
    if initial_model and not recipe:
        run_name = f"{Path(initial_model).name}-reindexed"
        values = {"max_steps": 0}
    else:
        run_name = Path(recipe or DEFAULT_RECIPE).stem
        values = read_recipe(recipe or DEFAULT_RECIPE)
    overrides = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in overrides.items()}
    settings = {"output_dir": f"runs/{run_name}"} | apply_overrides(values, _resolve_network_names(overrides))
    recipe_data = settings.pop("data", None)
    data = data or recipe_data
    if initial_model and not data:
        _validate_default_data(initial_model)

    run = TrainingRun(settings, data, initial_model)
    with run.lock_output_directory():
        run.train()
        run.save()
    return run.trainer.results


class TrainingRun:
    """One run of a recipe. The constructor validates the settings and the output directory, and encodes the data.

    Call `train` and `save` inside `lock_output_directory`.

    Args:
        values: The recipe's values, with any overrides.
        data: Files, a directory or a Hub id. `None` is the built-in ShapeWorld.
        from_model: The directory or Hub id of a saved model to start from.
        splits: Datasets that are already loaded. If given, `data` only names them in the model card.

    Attributes:
        recipe: The parsed `values`.
        trainer: The trainer, which holds the model and the training and validation splits.
        test_splits: The encoded test splits, by name.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        data: DataSource | None,
        from_model: str | None = None,
        splits: Mapping[str, datasets.Dataset] | None = None,
    ) -> None:
        if from_model:
            saved_config = load_config(from_model)
            saved_settings = {name: getattr(saved_config, name) for name in saved_config.get_setting_names()}
            values = {"model": get_registry_name(saved_config), **saved_settings, **values}
        self.recipe = Recipe.from_values(values)
        config = self.recipe.create_config()
        args = self.recipe.create_training_arguments()
        _validate_outputs(args)
        if str(args.resume_from_checkpoint).lower() in ("true", "false"):
            args.resume_from_checkpoint = None  # an unfinished run is always resumed

        set_seed(args.seed)
        if from_model:
            model, processor = _load_initial_model(from_model, saved_config, self.recipe)
            config = model.config
        with args.main_process_first(desc="loading data"):
            if not splits:
                splits = get_task(config).load_splits(data or None, config, training=True, **self.recipe.data_settings)
            if "train" not in splits:
                raise ValueError(
                    f"{format_source(data or '')}: there is no train split, only {', '.join(splits)}. "
                    "Name the training file `train`"
                )
            if not from_model:
                model, processor = create_model(config, splits["train"])

        settings = _collect_recorded_settings(get_registry_name(config), self.recipe, args)
        self._run_record = settings | {
            "data": compute_dataset_fingerprint(splits["train"]),
            "from_model": from_model,
            "ranks": args.world_size,
        }
        self._should_resume = False
        self._metrics_by_stage: dict[str, dict[str, float]] = {}

        used_splits = {name: splits[name] for name in splits if name.startswith(("train", "validation", "test"))}
        encoded_splits = encode_splits(used_splits, model.to(args.device), processor, train_split_name="train")
        validation_splits = filter_splits(encoded_splits, "validation")
        self.test_splits = filter_splits(encoded_splits, "test")
        self.trainer = Trainer(model, args, encoded_splits["train"], validation_splits, processing_class=processor)
        dataset_names = [strip_local_path(str(path)) for path in parse_source_paths(data)] if data else []
        self.trainer.card_fields = {
            "recipe": settings,
            "dataset_name": ", ".join(dataset_names) or None,
            "initial_model": from_model and strip_local_path(from_model),
        }

    @contextmanager
    def lock_output_directory(self) -> Iterator[None]:
        """Exclude other runs from the output directory, and record this run's settings in it.

        Yields:
            Nothing. The lock is released on exit.

        Raises:
            FileExistsError: If the directory is locked, or contains a model or a run with other settings.
        """
        args = self.trainer.args
        output_directory = Path(args.output_dir)
        output_directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            if args.should_save:
                try:
                    stack.enter_context(FileLock(output_directory / _LOCK_NAME, timeout=0))
                except Timeout:
                    message = f"Another run is using {output_directory}. Choose another --output_dir"
                    raise FileExistsError(message) from None
            with args.main_process_first(local=False, desc="recording the run's settings"):
                _write_run_record(args, self._run_record)
            last_checkpoint = find_last_checkpoint(output_directory)
            if last_checkpoint:
                logger.warning("Resuming from %s", last_checkpoint)
            self._should_resume = last_checkpoint is not None
            self.trainer.accelerator.wait_for_everyone()
            args.overwrite_output_dir = True  # an interrupted attempt of this run may already have saved a model
            yield

    def train(self) -> None:
        """Train or resume, and evaluate on every validation and test split."""
        trainer = self.trainer
        output = trainer.train(trainer.args.resume_from_checkpoint or self._should_resume)
        self._metrics_by_stage["train"] = output.metrics
        if trainer.eval_dataset:
            self._metrics_by_stage["eval"] = trainer.evaluate()
        if self.test_splits:
            self._metrics_by_stage["test"] = trainer.evaluate(self.test_splits, metric_key_prefix="test")

    def save(self) -> None:
        """Save the model and its metrics, mark the run as finished, and push the model if `push_to_hub` is set."""
        trainer = self.trainer
        output_directory = Path(trainer.args.output_dir)
        trainer.save_model(_internal_call=True)
        if trainer.args.should_save:
            for name in RESULT_FILE_NAMES:  # those of a replaced model
                if is_tracked(output_directory / name):
                    (output_directory / name).unlink()
            for stage, metrics in self._metrics_by_stage.items():
                trainer.save_metrics(stage, metrics)
            trainer.save_state()
            (output_directory / RUN_RECORD_NAME).unlink()
            if "save_total_limit" not in self.recipe.training_settings:
                prune_checkpoints(output_directory, keep_count=0)
        if trainer.args.push_to_hub:
            trainer.push_to_hub()
        trainer.accelerator.wait_for_everyone()


def _resolve_network_names(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides` without `hf://` prefixes. A network's mistyped path raises before any request to the Hub."""
    resolved = dict(overrides)
    for key in _PRETRAINED_NETWORK_KEYS:
        name = overrides.get(key)
        if isinstance(name, str) and "/" in name and not Path(name).exists():
            if not (hub_id := get_hub_id(name)):
                raise FileNotFoundError(f"{key}={name}: there is no such directory{format_hub_hint(name)}")
            resolved[key] = hub_id
    return resolved


def _validate_default_data(from_model: str) -> None:
    """Raise `ValueError` unless the card of `from_model` shows that it was trained on the built-in ShapeWorld."""
    load_config(from_model)  # raises a more specific error if the model does not load
    card = read_model_card(from_model)
    if not (card and has_built_in_dataset_results(card)):
        raise ValueError(
            f"--from_model {from_model} needs --data: its card does not show that it was trained on the built-in "
            "ShapeWorld, which is the default. Pass its training data, or new data to train it on"
        )


def _validate_outputs(args: TrainingArguments) -> None:
    """Raise, before any expensive work, if the model could not be saved to `output_dir` or pushed."""
    output_directory = Path(args.output_dir)
    check_no_untracked_files(output_directory)
    has_unfinished_run = (output_directory / RUN_RECORD_NAME).exists()
    if not (args.overwrite_output_dir or has_unfinished_run):
        check_no_finished_model(output_directory)
    if args.push_to_hub:
        require_token(args.hub_token)


def _load_initial_model(
    path: str, saved_config: PreTrainedConfig, recipe: Recipe
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """Return a saved model and its processor. `recipe` may change only the config's `adjustable_fields`."""
    overrides = {}
    if type(saved_config) is not recipe.config_class and {
        saved_config.model_type,
        recipe.config_class.model_type,
    } <= set(METHOD_MODEL_TYPES):
        overrides = {
            "method": get_registry_name(recipe.config_class)
        }  # loading fails unless the weights fit that method
        saved_config = load_config(path, **overrides)
    adjustable_fields = saved_config.adjustable_fields
    if type(saved_config) is not recipe.config_class or adjustable_fields is None:
        raise ValueError(f"{path}: this {saved_config.model_type} model cannot be trained further with that recipe")
    for name, value in recipe.model_settings.items():
        saved_value = getattr(saved_config, name)
        # Configs are saved without local paths.
        accepted_values = [value, strip_local_path(value)] if isinstance(value, str) else [value]
        if name not in adjustable_fields and saved_value not in accepted_values:
            raise ValueError(
                f"{path} has {name} {saved_value!r}, which cannot become {value!r} without training a new model"
            )
    overrides |= {name: value for name, value in recipe.model_settings.items() if name in adjustable_fields}
    return load_model(path, **overrides)


def _collect_recorded_settings(model_name: str, recipe: Recipe, args: TrainingArguments) -> dict[str, Any]:
    """Return the recipe's settings that affect the model, without local paths, for the card and the run record."""
    settings = {"model": model_name, **recipe.model_settings, **recipe.data_settings}
    argument_values = args.to_dict()
    for key in recipe.training_settings:
        if not key.startswith(_UNRECORDED_ARGUMENT_PREFIXES):
            settings[key] = argument_values[key]
    return {key: strip_local_path(value) if isinstance(value, str) else value for key, value in settings.items()}


def _write_run_record(args: TrainingArguments, run_record: dict[str, Any]) -> None:
    """Record which run owns `output_dir`. Replacing another run's model or checkpoints needs `overwrite_output_dir`."""
    output_directory = Path(args.output_dir)
    run_record = json.loads(json.dumps(run_record))  # converts tuples to lists, as in the saved record
    previous_record = read_json_object(output_directory / RUN_RECORD_NAME)
    if previous_record == run_record:
        return
    if not args.overwrite_output_dir:
        check_no_finished_model(output_directory)
        if find_last_checkpoint(output_directory):
            all_keys = sorted(previous_record | run_record)
            changed_keys = [key for key in all_keys if previous_record.get(key) != run_record.get(key)]
            raise FileExistsError(
                f"output_dir={output_directory} contains an unfinished run with another {', '.join(changed_keys)}. "
                "Repeat its command to resume it, or pass --overwrite_output_dir"
            )
    if args.should_save:
        if not args.resume_from_checkpoint:
            prune_checkpoints(output_directory, keep_count=0)
        with stage_files(output_directory) as staging_directory:
            (staging_directory / RUN_RECORD_NAME).write_text(json.dumps(run_record))
