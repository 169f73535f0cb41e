"""Encoding, predicting and scoring whole splits, on one rank or several."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import datasets
import torch
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from latentlang.cache.extraction import gather_from_ranks, get_rank_and_world_size
from latentlang.data.episode_sampling import validate_shots
from latentlang.data.episodes import DEFAULT_SHOTS, is_sampled_source
from latentlang.data.splits import DataSource
from latentlang.models.auto import choose_device, get_model_class, load_model
from latentlang.models.documents.modeling_documents import DocumentModel
from latentlang.pipelines.base import Prediction
from latentlang.utils.manifest import FileKind, check_overwrite
from latentlang.utils.validation import validate_choices

from .document_task import DocumentTask
from .episode_task import EpisodeSplit, EpisodeTask
from .error_report import write_error_report
from .n_way import evaluate_n_way
from .tasks import EncodedSplit, Task

type SplitMetrics = dict[str, dict[str, float]]  # split name -> metric name -> value


def get_task(config: PreTrainedConfig | type[PreTrainedConfig]) -> Task[Any]:
    """Select the task that a model solves.

    Args:
        config: The configuration of a registered model, or its class.

    Returns:
        A `DocumentTask` for a document model, and an `EpisodeTask` for a few-shot model.
    """
    if issubclass(get_model_class(config), DocumentModel):
        return DocumentTask()
    return EpisodeTask()


def encode_split(
    dataset: datasets.Dataset, model: PreTrainedModel, processor: ProcessorMixin, training: bool = False
) -> EncodedSplit:
    """Validate and encode a dataset for a model, and record the time that this takes.

    Args:
        dataset: Episodes or documents.
        model: The model to encode them for.
        processor: That model's processor.
        training: Whether the model will be trained on `dataset`.

    Returns:
        The encoded split.
    """
    start_time = time.perf_counter()
    split = get_task(model.config).encode_dataset(dataset, model, processor, training)
    split.encoding_seconds = time.perf_counter() - start_time
    return split


def encode_splits(
    splits: Mapping[str, datasets.Dataset],
    model: PreTrainedModel,
    processor: ProcessorMixin,
    train_split_name: str | None = None,
) -> dict[str, EncodedSplit]:
    """Validate and encode several datasets for a model.

    Args:
        splits: The datasets, by split name.
        model: The model to encode them for.
        processor: That model's processor.
        train_split_name: The split that the model will be trained on, if any.

    Returns:
        The encoded splits, by name.

    Raises:
        ValueError: One error that lists the invalid images of every split.
    """
    encoded_splits = {}
    error_messages = []
    for name, dataset in splits.items():
        try:
            encoded_splits[name] = encode_split(dataset, model, processor, training=name == train_split_name)
        except ValueError as error:
            error_messages.append(str(error))
    if error_messages:
        raise ValueError("\n".join(dict.fromkeys(error_messages)))
    return encoded_splits


def predict_split(split: EncodedSplit, batch_size: int = 1000, oracle: bool = False) -> list[Prediction]:
    """Predict every row of a split. In a distributed run, each rank predicts one shard.

    Args:
        split: The encoded split.
        batch_size: Rows per forward pass.
        oracle: Whether a few-shot model receives the reference description instead of inferring one.

    Returns:
        The predictions of all rows in order, on every rank.
    """
    task = get_task(split.model.config)
    rank, world_size = get_rank_and_world_size()
    local_rows = torch.arange(len(split)).tensor_split(world_size)[rank]
    local_predictions = []
    for rows in local_rows.split(batch_size):
        if len(rows):
            local_predictions += task.predict_batch(split, rows, oracle)
    return [prediction for shard in gather_from_ranks(local_predictions) for prediction in shard]


def evaluate_split(
    split: EncodedSplit, batch_size: int = 1000, oracle: bool = False
) -> tuple[dict[str, float], list[Prediction]]:
    """Predict and score every row of a split.

    Args:
        split: The encoded split.
        batch_size: Rows per forward pass.
        oracle: Whether a few-shot model receives the reference description instead of inferring one.

    Returns:
        The metrics and the predictions. `samples_per_second` covers both encoding and prediction.
    """
    start_time = time.perf_counter()
    predictions = predict_split(split, batch_size, oracle)
    elapsed_seconds = time.perf_counter() - start_time + split.encoding_seconds
    metrics = get_task(split.model.config).compute_metrics(split, predictions)
    return {"samples": len(split), **metrics, "samples_per_second": len(split) / elapsed_seconds}, predictions


def evaluate_model(
    model_path: str | Path | None,
    data: DataSource | None = None,
    splits: list[str] | None = None,
    oracle: bool = False,
    data_settings: Mapping[str, Any] | None = None,
    html: Path | None = None,
    device: str | None = None,
    ways: int | None = None,
) -> dict[str, dict[str, Any]]:
    """Load a saved model and a dataset, and score the model. This implements `latentlang evaluate`.

    Args:
        model_path: A model directory or Hub id. By default the shipped `photos` model or, without `data`, `shapeworld`.
        data: Files, a directory or a Hub id. By default, the built-in ShapeWorld.
        splits: The splits to score. By default the test splits, or else the validation splits, or else all.
        oracle: Whether a few-shot model receives the reference description instead of inferring one.
        data_settings: Values for keys of the task's `data_settings`.
        html: Output path of the error report of a document model.
        device: The device to run on. By default, a GPU if there is one.
        ways: The number of classes in an episode, for N-way accuracy with `data_settings["shots"]` support images each.

    Returns:
        The metrics of each split, by split name.
    """
    data_settings = dict(data_settings or {})
    model_device = choose_device(device)
    model, processor = load_model(model_path or ("photos" if data else "shapeworld"))
    model.to(model_device)
    task = get_task(model.config)
    validate_choices(data_settings, task.data_settings, "setting for this kind of data:")
    if html:
        if not isinstance(task, DocumentTask):
            raise ValueError("--html requires a document model")
        check_overwrite([html], FileKind.ERROR_REPORT)
    shots = data_settings.get("shots", DEFAULT_SHOTS)
    if ways is not None:
        _validate_n_way_arguments(task, ways, shots, oracle)
        # The binary episodes only supply each class's images, so they need more shots only to supply enough.
        data_settings.pop("shots", None)
        if shots > DEFAULT_SHOTS and is_sampled_source(data):
            data_settings["shots"] = shots

    all_splits = task.restore_training_splits(task.load_splits(data, model.config, **data_settings), model)
    encoded_splits = encode_splits(_select_splits(all_splits, splits), model, processor)
    results = {}
    for name, split in encoded_splits.items():
        if ways is None:
            metrics, predictions = evaluate_split(split, oracle=oracle)
            results[name] = {**metrics, **task.compute_class_metrics(split, predictions)}
        else:
            results[name] = evaluate_n_way(cast(EpisodeSplit, split), name, ways, shots)
    if html:
        write_error_report(html, encoded_splits, results, all_splits)
    return results


def _validate_n_way_arguments(task: Task[Any], ways: int, shots: int, oracle: bool) -> None:
    if not isinstance(task, EpisodeTask):
        raise ValueError("--ways requires a few-shot model")
    if oracle:
        raise ValueError("--ways classifies by support images alone, so it cannot be combined with --oracle")
    if ways < 2:
        raise ValueError(f"ways must be 2 or more, not {ways}")
    validate_shots(shots)


def _select_splits(splits: Mapping[str, datasets.Dataset], names: list[str] | None) -> Mapping[str, datasets.Dataset]:
    if not names:
        return filter_splits(splits, "test") or filter_splits(splits, "validation") or splits
    for name in names:
        if name not in splits:
            raise ValueError(f"The data has no split {name!r}. Choose from: {', '.join(splits)}")
    return {name: splits[name] for name in names}


def filter_splits[T](splits: Mapping[str, T], prefix: str) -> dict[str, T]:
    """Select the splits whose names start with a prefix.

    Args:
        splits: Any values, by split name.
        prefix: For example "test", which selects both `test` and `test_same`.

    Returns:
        The selected entries of `splits`.
    """
    return {name: split for name, split in splits.items() if name.startswith(prefix)}


def compute_mean_metric(results: SplitMetrics, metric: str) -> float:
    """Average one metric over splits, with equal weights.

    Args:
        results: The metrics of each split.
        metric: The name of the metric.

    Returns:
        The mean value.
    """
    return sum(metrics[metric] for metrics in results.values()) / len(results)
