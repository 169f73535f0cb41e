"""The interface through which evaluation and training handle both few-shot episodes and documents.

`evaluate.get_task` returns the implementation for a model: `EpisodeTask` or `DocumentTask`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import datasets
import torch
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from latentlang.data.splits import DataSource
from latentlang.data.tables import Table, TableOptions
from latentlang.pipelines.base import Prediction


@dataclass
class EncodedSplit:
    """A dataset split that has been validated and encoded for one model.

    Args:
        dataset: The rows of the split.
        model: The model that the split is encoded for.
        processor: That model's processor.
        encoded_data: The tensors that the model's `fit` methods take.
        encoding_seconds: Time spent encoding, which counts towards `samples_per_second`.
    """

    dataset: datasets.Dataset
    model: PreTrainedModel
    processor: ProcessorMixin
    encoded_data: Any
    encoding_seconds: float = 0.0

    def __len__(self) -> int:
        return len(self.dataset)


class Task[SplitT: EncodedSplit](ABC):
    """Data loading, encoding, prediction and metrics for one family of models.

    Attributes:
        metric_name: The main metric, which selects the best checkpoint.
        columns: The dataset columns that the task reads.
        data_settings: The settings that `load_splits` accepts, with their defaults.
    """

    metric_name: ClassVar[str]
    columns: ClassVar[tuple[str, ...]]
    data_settings: ClassVar[dict[str, Any]]

    @abstractmethod
    def load_splits(
        self, source: DataSource | None, config: Any, training: bool = False, **settings: Any
    ) -> datasets.DatasetDict:
        """Load the splits of a dataset for a model.

        Args:
            source: Files, a directory or a Hub id. `None` selects the task's built-in dataset.
            config: The model's configuration.
            training: Whether the model will be trained on the data. If so, `config` records facts about the data.
            **settings: Values for keys of `data_settings`.

        Returns:
            The splits, by name.
        """

    @abstractmethod
    def read_pipeline_inputs(self, table: Table, config: Any) -> dict[str, list[Any]]:
        """Read the columns that the pipeline takes, which exclude labels and descriptions.

        Args:
            table: The rows to predict.
            config: The model's configuration.

        Returns:
            The values of each input column, by name.
        """

    @abstractmethod
    def encode_dataset(self, dataset: datasets.Dataset, model: Any, processor: Any, training: bool = False) -> SplitT:
        """Validate a dataset, and compute its frozen features. In a distributed run, every rank must call this.

        Args:
            dataset: The rows of one split.
            model: The model to encode the rows for.
            processor: That model's processor.
            training: Whether the model will be trained on these rows.

        Returns:
            The encoded split.
        """

    @abstractmethod
    def predict_batch(self, split: SplitT, rows: torch.Tensor, oracle: bool = False) -> list[Prediction]:
        """Run the split's model on some of its rows.

        Args:
            split: The encoded split.
            rows: Row indices of shape `(batch_size,)`.
            oracle: Whether a few-shot model receives the reference description instead of inferring one.

        Returns:
            One prediction per row, in the pipeline's format.
        """

    @abstractmethod
    def compute_metrics(self, split: SplitT, predictions: list[Prediction]) -> dict[str, float]:
        """Compute the scalar metrics of a split.

        Args:
            split: The encoded split, which holds the labels.
            predictions: One prediction per row of `split`.

        Returns:
            The metrics by name, including `metric_name`.
        """

    def compute_class_metrics(self, split: SplitT, predictions: list[Prediction]) -> dict[str, Any]:
        """Compute the per-class metrics that `latentlang evaluate` reports. By default there are none.

        Args:
            split: The encoded split, which holds the labels.
            predictions: One prediction per row of `split`.

        Returns:
            Entries to add to the result of `compute_metrics`.
        """
        return {}

    def restore_training_splits(self, splits: datasets.DatasetDict, model: Any) -> datasets.DatasetDict:
        """Repeat any partition of the data that training made. By default there is none.

        Args:
            splits: The result of `load_splits`.
            model: The trained model.

        Returns:
            The splits to evaluate on.
        """
        return splits


def create_table_options(config: PreTrainedConfig, settings: Mapping[str, Any], training: bool) -> TableOptions:
    """Convert data settings to the options of the table reader.

    Args:
        config: The model's configuration, whose `data_columns` is the default column mapping.
        settings: Values for keys of `Task.data_settings`.
        training: Whether to record the column mapping of `settings` in `config`.

    Returns:
        The options for reading the model's data files.
    """
    options = TableOptions(
        settings.get("columns") or {}, settings.get("image_folder"), encoding=settings.get("encoding")
    )
    if training:
        config.data_columns = {**config.data_columns, **options.columns}
    return apply_saved_column_mapping(config, options)


def apply_saved_column_mapping(config: PreTrainedConfig, options: TableOptions) -> TableOptions:
    """Make the column mapping that a model was trained with the default for reading tables.

    Args:
        config: The model's configuration.
        options: The user's table options.

    Returns:
        A copy of `options` whose `default_columns` is `config.data_columns`.
    """
    return replace(options, default_columns=config.data_columns)
