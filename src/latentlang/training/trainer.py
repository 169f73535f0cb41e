"""The `Trainer` for every model of this package."""

import json
import logging
import math
import shutil
import time
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import datasets
import torch
import transformers
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, ProcessorMixin, TrainerCallback, TrainerControl, TrainerState, set_seed
from transformers.trainer_utils import EvalPrediction, PredictionOutput, TrainOutput

from latentlang.data.columns import get_column_values
from latentlang.evaluation.evaluate import (
    SplitMetrics,
    compute_mean_metric,
    encode_split,
    evaluate_split,
    get_task,
    predict_split,
)
from latentlang.evaluation.tasks import EncodedSplit
from latentlang.hub.cards import write_model_card
from latentlang.hub.push import push_directory
from latentlang.pipelines.base import Prediction
from latentlang.utils.disk_space import translate_write_errors
from latentlang.utils.manifest import read_json_object, register_directory, stage_files
from latentlang.utils.model_directory import GITIGNORE_NAME, add_fingerprints_to_gitignore

from .arguments import TrainingArguments
from .callbacks import broadcast_buffers
from .checkpoints import (
    CHECKPOINT_PREFIX,
    TRAINER_STATE_NAME,
    check_no_finished_model,
    check_no_untracked_files,
    find_last_checkpoint,
    is_complete,
    list_tracked_model_files,
    mark_complete,
    prune_checkpoints,
)
from .openmp import limit_spin_waiting
from .sampling import BatchDataset, create_batch_builder

logger = logging.getLogger(__name__)

type EvalDatasets = datasets.Dataset | Mapping[str, datasets.Dataset | EncodedSplit]

_UNSUPPORTED_ARGUMENTS = ("data_collator", "compute_loss_func", "preprocess_logits_for_metrics", "model_init")
_LEGACY_FINGERPRINT_KEYS = ("trained_keys", "trained_parts.")  # in checkpoints of releases up to 0.3.0


class _StatelessEarlyStoppingCallback(TrainerCallback):
    """Early stopping that reads only `TrainerState`, so that a resumed run stops where an uninterrupted one would."""

    @override
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not (args.early_stopping_patience and state.best_global_step):
            return
        evaluation_steps = [log["step"] for log in state.log_history if "eval_score" in log]
        evaluations_since_best = sum(step > state.best_global_step for step in evaluation_steps)
        if evaluations_since_best >= args.early_stopping_patience:
            control.should_training_stop = True
            control.should_evaluate = False
            control.should_save = False


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` for few-shot episodes and documents, which encodes each distinct image once.

    The best checkpoint is selected by `eval_score`: the task's main metric, averaged over the validation splits.

    `compute_metrics` receives the pipeline's dicts as `predictions`, and the labels as `label_ids`. Callbacks,
    `report_to` and `auto_find_batch_size` are supported, as is `activation_checkpointing` for a trainable transformers
    or timm network. `label_smoothing_factor` and `dataloader_*` are rejected. Only `train` modifies the model.

    Args:
        model: A few-shot or document model.
        args: A `latentlang.TrainingArguments`.
        train_dataset: The training episodes or documents.
        eval_dataset: One validation dataset, or several by name.
        processing_class: The model's processor.
        **kwargs: Other arguments of `transformers.Trainer`, except `data_collator`, `compute_loss_func`,
            `preprocess_logits_for_metrics` and `model_init`.

    Attributes:
        results: The latest metrics of each split, for the model card.
        predictions: The predictions from the latest evaluation of each split.
        card_fields: Keyword arguments for `write_model_card`.
        validation_splits: The encoded validation splits that `evaluate` scores by default.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        train_dataset: datasets.Dataset | EncodedSplit | None = None,
        eval_dataset: EvalDatasets | None = None,
        *,
        processing_class: ProcessorMixin,
        **kwargs: Any,
    ) -> None:
        if not isinstance(args, TrainingArguments):
            raise TypeError("args must be a latentlang.TrainingArguments, which takes the arguments of transformers'")
        for name in _UNSUPPORTED_ARGUMENTS:
            if kwargs.get(name) is not None:
                raise ValueError(f"{name} is not supported: this Trainer builds its own batches and losses")
        if not eval_dataset:
            args.eval_strategy = transformers.IntervalStrategy.NO
            args.load_best_model_at_end = False
        super().__init__(
            model,
            args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            **kwargs,
        )
        model.to(args.device)  # transformers defers this if `fp16_full_eval` or `bf16_full_eval` is set
        self.add_callback(_StatelessEarlyStoppingCallback)
        self.results: SplitMetrics = {}
        self.predictions: dict[str, list[Prediction]] = {}
        self.card_fields: dict[str, Any] = {}
        self._task = get_task(model.config)
        self._is_index_stale = False
        self._train_split = None if train_dataset is None else self.encode_dataset(train_dataset, training=True)
        eval_datasets = _as_named_datasets(eval_dataset or {}, "validation")
        self.validation_splits = {name: self.encode_dataset(dataset) for name, dataset in eval_datasets.items()}
        # The held-out data that the model's `fit` methods receive.
        self._calibration_data = [split.encoded_data for split in self.validation_splits.values()]

    def encode_dataset(self, dataset: datasets.Dataset | EncodedSplit, training: bool = False) -> EncodedSplit:
        """Validate and encode a dataset for the model. In a distributed run, every rank must call this.

        Args:
            dataset: Episodes or documents. A split that is already encoded is returned unchanged.
            training: Whether the model will be trained on `dataset`.

        Returns:
            The encoded split, which every method accepts in place of `dataset`.
        """
        if isinstance(dataset, EncodedSplit):
            return dataset
        return encode_split(dataset, self.model, self.processing_class, training)

    # Training

    @override
    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> TrainOutput:
        """Train the model, and then fit its index and calibration.

        Args:
            resume_from_checkpoint: A checkpoint directory, or True for the last complete one in `args.output_dir`.
            **kwargs: Other arguments of `transformers.Trainer.train`.

        Returns:
            The step count, the mean loss and the metrics of training.
        """
        if self._train_split is None:
            raise ValueError("Training needs a train_dataset")
        output_directory = Path(self.args.output_dir)
        with self.args.main_process_first(local=False, desc="checking the output directory"):
            check_no_untracked_files(output_directory)
        if not self.args.overwrite_output_dir:
            check_no_finished_model(output_directory)
        checkpoint = _resolve_checkpoint(resume_from_checkpoint, output_directory)

        set_seed(self.args.seed)
        if self.model.fits_held_out_labels:
            self._split_off_calibration_data()
        train_data = self._train_split.encoded_data
        self._is_index_stale = True
        self.model.begin_training(train_data)
        output = self._fit_model(train_data, checkpoint, **kwargs)
        self._refresh_index()
        self.model.end_training(train_data, self._calibration_data)
        return output

    def _split_off_calibration_data(self) -> None:
        """Reserve the first half of each validation split for fitting, so that only the second half is scored."""
        self._calibration_data = []
        for name, split in _as_named_datasets(self.eval_dataset or {}, "validation").items():
            dataset = split.dataset if isinstance(split, EncodedSplit) else split
            if midpoint := len(dataset) // 2:
                self._calibration_data.append(self.encode_dataset(dataset.select(range(midpoint))).encoded_data)
                self.validation_splits[name] = self.encode_dataset(dataset.select(range(midpoint, len(dataset))))

    def _fit_model(self, train_data: Any, checkpoint: Path | None, **kwargs: Any) -> TrainOutput:
        """Return the output of a closed-form fit, or of the training loop of transformers."""
        start_time = time.perf_counter()
        if self.model.closed_form:
            self.model.fit(train_data, self._calibration_data)
        elif not self.model.name_or_path:  # a loaded model keeps the statistics that its weights were trained with
            self.model.fit_inputs(train_data)
        if self.model.closed_form or self.args.max_steps == 0:
            return TrainOutput(0, 0.0, {"train_runtime": time.perf_counter() - start_time})
        if checkpoint:
            self._refresh_index()  # resizes a user's index buffers to match the checkpoint's
            if self._restore_finished_run(checkpoint):
                return TrainOutput(self.state.global_step, 0.0, {"train_runtime": time.perf_counter() - start_time})
        with limit_spin_waiting():
            output = super().train(str(checkpoint) if checkpoint else None, **kwargs)
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)  # removes autocast, as reloading would
        return output

    def _restore_finished_run(self, checkpoint: Path) -> bool:
        """Return whether `checkpoint` is from the last step, and if so load the final weights.

        Resuming from that checkpoint, transformers would take one step too many.
        """
        state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)
        *_, max_steps = self.set_initial_training_values(self.args, self.get_train_dataloader())
        if state.global_step < max_steps:
            return False
        self.state: TrainerState = state
        if self.args.load_best_model_at_end and state.best_model_checkpoint:
            checkpoint = checkpoint.with_name(Path(state.best_model_checkpoint).name)
        self._load_from_checkpoint(str(checkpoint))
        return True

    def _refresh_index(self) -> None:
        """Put the model in evaluation mode, and rebuild its index if the weights have changed. Runs on every rank."""
        self.model.eval()
        if not (self._train_split and self._is_index_stale):
            return
        broadcast_buffers(self.model, self.args.world_size)
        self.model.fit_index(self._train_split.encoded_data, self._calibration_data)
        self._is_index_stale = False

    @override
    def get_train_dataloader(self) -> DataLoader[dict[str, Any]]:
        assert self._train_split
        batches = BatchDataset(
            len(self._train_split),
            create_batch_builder(self._train_split),
            self._train_batch_size,
            self.args,
            get_progress=lambda: (self.state.global_step, self.state.max_steps),
        )
        return batches.create_dataloader()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._is_index_stale = True
        return super().training_step(*args, **kwargs)

    @override
    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        loss = logs.get("loss", logs.get("train_loss", 0))
        if not math.isfinite(loss):
            raise ValueError(f"Training diverged by step {self.state.global_step}: loss={loss}. Lower --learning_rate")
        super().log(logs, *args, **kwargs)

    @override
    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        """Return the norm from clipping, if any. transformers would compute it at every step, only for logging."""
        return grad_norm

    # Evaluation

    @override
    def evaluate(
        self,
        eval_dataset: EvalDatasets | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        oracle: bool = False,
    ) -> dict[str, float]:
        """Score the model on one dataset or several, and log the metrics.

        Args:
            eval_dataset: One dataset, or several by name. By default, `validation_splits`.
            ignore_keys: Unused. It keeps the signature of transformers.
            metric_key_prefix: The prefix of each returned key.
            oracle: Whether a few-shot model receives the reference description instead of inferring one.

        Returns:
            `PREFIX_score`, the mean of the main metric, and the metrics of each split. These are named `PREFIX_METRIC`
            or, with several splits, `PREFIX_SPLIT_METRIC`.
        """
        self._refresh_index()
        splits = self.validation_splits
        if eval_dataset is not None:
            splits = _as_named_datasets(eval_dataset, metric_key_prefix)
        if not splits:
            raise ValueError("Evaluation needs an eval_dataset")
        results = {}
        for name, dataset in splits.items():
            split = self._prepare_for_evaluation(dataset)
            split_metrics, predictions = evaluate_split(split, self.args.per_device_eval_batch_size, oracle)
            self.predictions[name] = predictions
            results[name] = split_metrics | self._compute_custom_metrics(split, predictions)
        if not oracle:
            self.results |= results

        score = compute_mean_metric(results, self._task.metric_name)
        metrics = _add_key_prefix({"score": score, self._task.metric_name: score}, metric_key_prefix)
        for name, split_metrics in results.items():
            prefix = metric_key_prefix if len(results) == 1 else f"{metric_key_prefix}_{name}"
            metrics |= _add_key_prefix(split_metrics, prefix)
        self.log(dict(metrics))
        self.control: TrainerControl = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    @override
    def predict(
        self,
        test_dataset: datasets.Dataset,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        oracle: bool = False,
    ) -> PredictionOutput:
        """Predict and score every row of a dataset.

        Args:
            test_dataset: Labelled episodes or documents.
            ignore_keys: Unused. It keeps the signature of transformers.
            metric_key_prefix: The prefix of each key of the metrics.
            oracle: Whether a few-shot model receives the reference description instead of inferring one.

        Returns:
            `predictions` as the dicts that the pipeline returns, the dataset's labels as `label_ids`, and `metrics`.
        """
        self._refresh_index()
        split = self._prepare_for_evaluation(test_dataset)
        predictions = predict_split(split, self.args.per_device_eval_batch_size, oracle)
        metrics = self._task.compute_metrics(split, predictions) | self._compute_custom_metrics(split, predictions)
        labels = get_column_values(split.dataset, "label")
        return PredictionOutput(predictions, labels, _add_key_prefix(metrics, metric_key_prefix))

    def _prepare_for_evaluation(self, dataset: datasets.Dataset | EncodedSplit) -> EncodedSplit:
        """Return the encoded split. For 16-bit evaluation it holds a copy of the model, to keep the weights intact."""
        split = self.encode_dataset(dataset)
        if not (self.args.fp16_full_eval or self.args.bf16_full_eval):
            return split
        if self.model.closed_form:
            raise ValueError("fp16_full_eval and bf16_full_eval are not supported for closed-form models")
        dtype = torch.float16 if self.args.fp16_full_eval else torch.bfloat16
        return replace(split, model=deepcopy(self.model).to(dtype))

    def _compute_custom_metrics(self, split: EncodedSplit, predictions: list[Prediction]) -> dict[str, float]:
        if self.compute_metrics is None:
            return {}
        return self.compute_metrics(EvalPrediction(predictions, get_column_values(split.dataset, "label")))

    # Saving and loading

    @property
    def _checkpoint_name(self) -> str:
        return f"{CHECKPOINT_PREFIX}{self.state.global_step}"

    @override
    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        # Disable rotation: transformers would delete the previous checkpoint before every rank has saved this one.
        save_total_limit = self.args.save_total_limit
        self.args.save_total_limit = None
        output_directory = Path(self._get_output_dir(trial))
        checkpoint = output_directory / self._checkpoint_name
        if self.args.should_save:
            register_directory(checkpoint)
            shutil.rmtree(checkpoint, ignore_errors=True)  # an interrupted run may have left part of it
        self.accelerator.wait_for_everyone()
        with translate_write_errors(checkpoint):
            super()._save_checkpoint(model, trial)
        self.args.save_total_limit = save_total_limit

        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            mark_complete(checkpoint)
            keep_count = save_total_limit or self.state.global_step  # without a limit, keep all
            prune_checkpoints(output_directory, keep_count, self.state.best_model_checkpoint)

    @override
    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Save the model, processor and card, but not the pickled arguments, which hold the token and local paths."""
        self._refresh_index()
        if not self.args.should_save:
            return
        output_directory = Path(output_dir or self.args.output_dir)
        is_checkpoint = Path(output_dir or "").name == self._checkpoint_name
        previous_files = list_tracked_model_files(output_directory)
        with stage_files(output_directory) as staging_directory:
            # transformers renames some networks' weights on saving, but does not reverse that when it resumes.
            self.model.save_pretrained(staging_directory, save_original_format=not is_checkpoint)
            self.processing_class.save_pretrained(staging_directory)
            self._write_card(staging_directory)
            staged_gitignore = staging_directory / GITIGNORE_NAME
            if staged_gitignore.exists():  # extend the user's file instead of replacing it
                staged_gitignore.unlink()
                add_fingerprints_to_gitignore(output_directory)
            stale_files = [path for path in previous_files if not (staging_directory / path.name).exists()]
        for path in stale_files:  # such as a tokenizer of the previous training data, which a push would upload
            path.unlink(missing_ok=True)

    @override
    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Raise `ValueError` for missing or unexpected keys, about which transformers only warns."""
        unexpected_keys = [key for key in load_result.unexpected_keys if not key.startswith(_LEGACY_FINGERPRINT_KEYS)]
        mismatched_keys = [*load_result.missing_keys, *unexpected_keys]
        if mismatched_keys:
            raise ValueError(f"The checkpoint has missing or unexpected keys: {', '.join(mismatched_keys[:4])}")

    def _write_card(self, directory: Path) -> None:
        model_name = self.args.hub_model_id or Path(self.args.output_dir).resolve().name
        card_fields: dict[str, Any] = {"name": model_name} | self.card_fields
        write_model_card(directory, self.model, self.results, self._task.metric_name, **card_fields)

    @override
    def create_model_card(self, *_: Any, **__: Any) -> None:
        if self.args.should_save:
            with stage_files(Path(self.args.output_dir)) as staging_directory:
                self._write_card(staging_directory)

    @override
    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        if not self.is_world_process_zero():
            return
        output_directory = Path(self.args.output_dir)
        with stage_files(output_directory) as staging_directory:
            contents = {f"{split}_results.json": metrics}
            if combined:
                contents["all_results.json"] = read_json_object(output_directory / "all_results.json") | metrics
            for name, content in contents.items():
                (staging_directory / name).write_text(json.dumps(content, indent=4, sort_keys=True))

    @override
    def save_state(self) -> None:
        if self.is_world_process_zero():
            with stage_files(Path(self.args.output_dir)) as staging_directory:
                self.state.save_to_json(staging_directory / TRAINER_STATE_NAME)

    @override
    def push_to_hub(
        self,
        commit_message: str = "End of training",
        token: str | None = None,
        private: bool | None = None,
        *,
        revision: str | None = None,
        create_pr: bool = False,
        commit_description: str | None = None,
        **unused_kwargs: Any,
    ) -> str | None:
        """Save the model, its processor and its card, and upload them in one commit to `args.hub_model_id`.

        Args:
            commit_message: The subject of the commit.
            token: A Hub token with write access. By default, `args.hub_token`.
            private: Whether the repository is private. By default, `args.hub_private_repo`.
            revision: The branch to commit to. By default, `args.hub_revision`.
            create_pr: Whether to open a pull request in place of committing to the branch.
            commit_description: The body of the commit.
            **unused_kwargs: transformers' `blocking` and model card fields, which are reported and not used.

        Returns:
            The URL of the repository or pull request, or `None` on ranks other than the first.
        """
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        if unused_kwargs:
            logger.warning("push_to_hub does not use these keywords: %s", ", ".join(unused_kwargs))
        output_directory = Path(self.args.output_dir)
        return push_directory(
            output_directory,
            self.args.hub_model_id or output_directory.resolve().name,
            private=self.args.hub_private_repo if private is None else private,
            token=token or self.args.hub_token,
            commit_message=commit_message,
            commit_description=commit_description,
            revision=revision or self.args.hub_revision,
            create_pr=create_pr,
        )


def _as_named_datasets(eval_datasets: EvalDatasets, default_name: str) -> dict[str, datasets.Dataset | EncodedSplit]:
    return dict(eval_datasets) if isinstance(eval_datasets, Mapping) else {default_name: eval_datasets}


def _add_key_prefix(metrics: Mapping[str, float], prefix: str) -> dict[str, float]:
    return {f"{prefix}_{key}": value for key, value in metrics.items()}


def _resolve_checkpoint(resume_from_checkpoint: str | bool | None, output_directory: Path) -> Path | None:
    """Return the complete checkpoint that `resume_from_checkpoint` selects, or `None` to start from the first step."""
    if not resume_from_checkpoint:
        return None
    if resume_from_checkpoint is True:
        return find_last_checkpoint(output_directory)
    checkpoint = Path(resume_from_checkpoint)
    if not is_complete(checkpoint):
        raise ValueError(f"resume_from_checkpoint={checkpoint}: this checkpoint is missing or incomplete")
    return checkpoint
