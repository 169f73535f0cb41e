"""Loading, encoding, prediction and metrics for few-shot episodes."""

import io
import logging
import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, override
from zlib import crc32

import datasets
import numpy as np
import torch
from PIL import Image

from latentlang.cache.extraction import extract_table_features
from latentlang.cache.frozen_encoder import FrozenEncoder
from latentlang.data.columns import get_column_values
from latentlang.data.episodes import (
    DEFAULT_SHOTS,
    EPISODE_COLUMNS,
    as_episode_dataset,
    get_descriptions,
    is_sampled_source,
    read_episode_inputs,
    read_episodes,
)
from latentlang.data.shapeworld.concepts import SpatialConcept
from latentlang.data.splits import DataSource
from latentlang.data.tables import Table
from latentlang.image_io.sources import ImageTable
from latentlang.metrics.classification import Accuracy, CalibrationError
from latentlang.metrics.descriptions import Bleu, ShapeWorldDescriptions
from latentlang.models.common.layers import pad_sequences
from latentlang.models.common.tokenization import FULL_STOPS, create_word_splitter, split_words
from latentlang.models.few_shot.configuration_few_shot import ConceptConfig
from latentlang.models.few_shot.inputs import EpisodeTensors
from latentlang.models.few_shot.modeling_few_shot import ConceptModel
from latentlang.models.few_shot.processing_few_shot import EpisodeProcessor, format_logits
from latentlang.pipelines.base import Prediction
from latentlang.utils.validation import add_error_context

from .tasks import EncodedSplit, Task, create_table_options

logger = logging.getLogger(__name__)

_JPEG_QUALITIES = range(60, 96)
_MAX_SUPPORT_SIZE = 1024  # limits memory, because every episode of a dataset is padded to the largest support set


@dataclass
class EpisodeSplit(EncodedSplit):
    """An encoded split of few-shot episodes."""

    model: ConceptModel
    processor: EpisodeProcessor
    encoded_data: EpisodeTensors


class EpisodeTask(Task[EpisodeSplit]):
    """Few-shot classification: predict whether a query image matches the concept of a support set."""

    metric_name = "accuracy"
    columns = EPISODE_COLUMNS
    data_settings: ClassVar[dict[str, Any]] = {
        "columns": {},
        "image_folder": "",
        "encoding": "",
        "shots": DEFAULT_SHOTS,
        "authors_features": True,
    }

    @override
    def load_splits(
        self, source: DataSource | None, config: ConceptConfig, training: bool = False, **settings: Any
    ) -> datasets.DatasetDict:
        options = create_table_options(config, settings, training)
        is_requested = settings.get("authors_features", True) or config.feature_source == "authors"
        use_authors_features = config.uses_authors_features and is_requested
        splits = read_episodes(source, options, use_authors_features, settings.get("shots"))
        if source and is_sampled_source(source):
            _exclude_trained_classes(splits, config, training)
        return splits

    @override
    def read_pipeline_inputs(self, table: Table, config: ConceptConfig) -> dict[str, list[Any]]:
        return read_episode_inputs(table)

    @override
    def encode_dataset(
        self, dataset: datasets.Dataset, model: ConceptModel, processor: EpisodeProcessor, training: bool = False
    ) -> EpisodeSplit:
        dataset = as_episode_dataset(dataset)
        config = model.config
        origins = get_column_values(dataset, "origin")
        has_precomputed_features = "query_features" in dataset.column_names
        if has_precomputed_features and config.feature_source != "authors":
            raise ValueError(
                f"{origins[0]}: a model with feature_source={config.feature_source!r} encodes images itself, "
                "and cannot use the authors' features"
            )
        image_table, support, query = _index_images(dataset, origins, has_precomputed_features)

        descriptions = get_descriptions(dataset, "training" if training and config.learns_from_language else None)
        input_ids = None
        if descriptions and (config.learns_from_language or config.speaks):
            input_ids = _tokenize_descriptions(descriptions, origins, processor, training)

        if has_precomputed_features:
            features = torch.from_numpy(np.stack([np.frombuffer(data, np.float32) for data in image_table.sources]))
        else:
            if training and config.jpeg_copies:
                encoder = FrozenEncoder(lambda pixels: model.extract_features(_apply_jpeg_augmentation(pixels)))
            else:
                encoder = model.get_frozen_encoder()
            [features] = extract_table_features(image_table, processor.framing, [encoder], across_ranks=True)

        labels = torch.tensor(get_column_values(dataset, "label"))[:, None]
        return EpisodeSplit(dataset, model, processor, EpisodeTensors(features, support, query, input_ids, labels))

    @override
    def predict_batch(self, split: EpisodeSplit, rows: torch.Tensor, oracle: bool = False) -> list[Prediction]:
        model, episodes = split.model, split.encoded_data
        if oracle and not model.config.speaks:
            raise ValueError("This model does not use descriptions to predict, so it has no oracle mode")
        if oracle and episodes.input_ids is None:
            get_descriptions(split.dataset, "the oracle")  # raises the error that locates the missing description
        inputs = replace(episodes, input_ids=episodes.input_ids if oracle else None, labels=None)
        output = model.predict_episodes(inputs.select(rows).to(model.device))
        assert output.logits is not None and output.reasons is not None
        predictions = format_logits(
            output.logits, output.reasons, output.description_ids, class_names=None, processor=split.processor
        )
        return [query_predictions[0] for query_predictions in predictions]  # each episode has one query

    @override
    def compute_metrics(self, split: EpisodeSplit, predictions: list[Prediction]) -> dict[str, float]:
        labels = _get_optional_column(split.dataset, "label")
        concepts = _get_optional_column(split.dataset, "concept")
        predicted_labels = [int(prediction["label"]) for prediction in predictions]
        scores = [prediction["score"] for prediction in predictions]
        metrics = Accuracy().compute(predictions=predicted_labels, references=labels, groups=concepts)
        metrics |= CalibrationError().compute(predictions=scores, references=labels)
        if split.model.config.speaks:
            metrics |= _compute_description_metrics(split, predictions)
        return metrics


def assign_concept_ids(dataset: datasets.Dataset) -> torch.Tensor:
    """Identify the episodes that share a concept.

    Args:
        dataset: Episodes with features from `EPISODE_FEATURES`.

    Returns:
        Consecutive ids of shape `(episode_count,)`, equal for the same `concept` or else the same description words.
    """
    splitter = create_word_splitter()

    @cache
    def normalize_description(description: str | None) -> str:
        return " ".join(split_words(splitter, description or ""))

    def get_column_or_blanks(name: str) -> list[str]:
        return get_column_values(dataset, name) if name in dataset.column_names else [""] * len(dataset)

    rows = zip(*map(get_column_or_blanks, ("concept", "description", "origin")), strict=True)
    keys = [concept or normalize_description(description) or origin for concept, description, origin in rows]
    id_by_key = {key: concept_id for concept_id, key in enumerate(sorted(set(keys)))}
    return torch.tensor([id_by_key[key] for key in keys])


def _exclude_trained_classes(splits: datasets.DatasetDict, config: ConceptConfig, training: bool) -> None:
    """Record the classes of `train`, and remove from the other splits those that have moved there since training.

    Adding a class directory or captions changes how the classes are partitioned. Trained classes that the user
    chose to evaluate, which are in `train` too or make up the whole split, stay and are reported.
    """
    concepts = {name: get_column_values(split, "concept") for name, split in splits.items()}
    train_classes = set(concepts.pop("train", ()))
    if training:
        config.trained_classes = sorted({*config.trained_classes, *map(_hash_class_name, train_classes)})
    for name, column in concepts.items():
        trained_classes = {concept for concept in set(column) if _hash_class_name(concept) in config.trained_classes}
        moved_classes = trained_classes - train_classes if train_classes else set()
        if moved_classes and moved_classes != set(column):
            splits[name] = splits[name].select([row for row, value in enumerate(column) if value not in moved_classes])
            trained_classes -= moved_classes
            class_names = ", ".join(sorted(moved_classes))
            logger.warning("These classes of %s are excluded, as the model was trained on them: %s", name, class_names)
        if trained_classes:
            class_names = ", ".join(sorted(trained_classes))
            logger.warning(
                "The model was trained on these classes of %s, so they are not unseen: %s", name, class_names
            )


def _hash_class_name(name: str) -> int:
    return crc32(os.fsencode(name))


def _index_images(
    dataset: datasets.Dataset, origins: list[str], has_precomputed_features: bool
) -> tuple[ImageTable, torch.Tensor, torch.Tensor]:
    """Return the table of distinct images, and the indices in it of the support sets and the queries.

    The indices have shapes `(episode_count, max_support_size)`, padded with -1, and `(episode_count, 1)`.
    """
    suffix = "_features" if has_precomputed_features else ""
    support_sets = get_column_values(dataset, f"support{suffix}")
    queries = get_column_values(dataset, f"query{suffix}")
    image_table = ImageTable()
    support_indices, query_indices = [], []
    for support, query, origin in zip(support_sets, queries, origins, strict=True):
        if len(support) > _MAX_SUPPORT_SIZE:
            raise ValueError(f"{origin}: {len(support)} support images exceed the limit of {_MAX_SUPPORT_SIZE}")
        support_indices.append(image_table.add_images(support, origin))
        query_indices.append(image_table.add_images([query], origin))
    return image_table, pad_sequences(support_indices, -1), torch.tensor(query_indices)


def _apply_jpeg_augmentation(pixel_values: torch.Tensor) -> torch.Tensor:
    """Return a copy of uint8 images of shape `(batch_size, 3, height, width)` with about half of them JPEG-compressed.

    The sum of an image's pixels selects whether it is compressed, and at what quality, so the result does not depend
    on the batch or the rank.
    """
    images = pixel_values.permute(0, 2, 3, 1).numpy().copy()
    for pixels in images:
        quality_index = int(pixels.sum()) % (2 * len(_JPEG_QUALITIES))
        if quality_index < len(_JPEG_QUALITIES):
            buffer = io.BytesIO()
            Image.fromarray(pixels).save(buffer, "JPEG", quality=_JPEG_QUALITIES[quality_index])
            pixels[:] = np.asarray(Image.open(buffer))
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def _tokenize_descriptions(
    descriptions: list[str], origins: list[str], processor: EpisodeProcessor, training: bool
) -> torch.Tensor:
    """Return token ids of shape `(episode_count, max_length)`. Only held-out descriptions may have unknown words."""
    first_origins: dict[str, str] = {}
    for description, origin in zip(descriptions, origins, strict=True):
        first_origins.setdefault(description, origin)
    for description, origin in first_origins.items():
        with add_error_context(origin):
            processor.validate_description(description, require_known_words=training)
    distinct_input_ids = processor.encode_descriptions(list(first_origins))
    index_by_description = {description: index for index, description in enumerate(first_origins)}
    return distinct_input_ids[[index_by_description[description] for description in descriptions]]


def _get_optional_column(dataset: datasets.Dataset, name: str) -> list[Any] | None:
    return get_column_values(dataset, name) if name in dataset.column_names else None


def _compute_description_metrics(split: EpisodeSplit, predictions: list[Prediction]) -> dict[str, float]:
    """Return BLEU and, if every reference is a ShapeWorld sentence, the semantic metrics. Both need references."""
    descriptions = get_descriptions(split.dataset)
    if not descriptions:
        return {}
    references = [text.rstrip(FULL_STOPS).rstrip() + split.processor.ending for text in descriptions]
    generated = [prediction["description"] or "" for prediction in predictions]
    metrics = Bleu().compute(predictions=generated, references=references)
    if all(map(SpatialConcept.parse, set(descriptions))):
        scenes = _get_optional_column(split.dataset, "support_scenes")
        metrics |= ShapeWorldDescriptions().compute(predictions=generated, references=references, support_scenes=scenes)
    return metrics
