"""Creation of an untrained model and its processor from a configuration and the training data."""

import logging
from collections import Counter
from contextlib import suppress
from statistics import median
from typing import Any

import datasets
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from latentlang.cache.extraction import extract_image_features
from latentlang.cache.frozen_encoder import FrozenEncoder
from latentlang.data.columns import get_column_values
from latentlang.data.documents import as_document_dataset, has_images, validate_label_spellings
from latentlang.data.episodes import as_episode_dataset, get_descriptions
from latentlang.evaluation.document_task import DocumentTask
from latentlang.evaluation.evaluate import get_task
from latentlang.image_io.autocrop import measure_largest_object
from latentlang.image_io.color import WHITE, Color
from latentlang.image_io.loading import load_image
from latentlang.image_io.sources import ImageSource, ImageTable
from latentlang.image_io.transforms import ImageTransform, get_border_pixels
from latentlang.models.auto import get_model_class
from latentlang.models.common.dual_encoder import fetch_encoder_spec
from latentlang.models.common.pretrained import cache_by_hub_id, load_from_cache_first, wrap_download_errors
from latentlang.models.common.tokenization import train_word_tokenizer
from latentlang.models.documents.configuration_documents import DocumentConfig
from latentlang.models.documents.processing_documents import DocumentProcessor
from latentlang.models.documents.text_encoding import fetch_passage_spec
from latentlang.models.few_shot.configuration_few_shot import ConceptConfig
from latentlang.models.few_shot.processing_few_shot import ConceptProcessor, EpisodeProcessor

logger = logging.getLogger(__name__)

# For estimating the background color and the object size of few-shot images.
_SAMPLE_IMAGE_COUNT = 64
_SAMPLE_IMAGE_SIZE = 64
_MIN_BACKGROUND_FRACTION = 0.8  # of the border pixels, that must have one color
_MAX_OBJECT_SIZE = 0.5  # as a fraction of the image's side

# For a document tokenizer that is trained from scratch.
_VOCABULARY_SIZE = 30_000
_MAX_TOKENIZER_CHARACTERS = 2000  # of each text, from which the vocabulary is counted


def create_model(config: PreTrainedConfig, train_dataset: datasets.Dataset) -> tuple[PreTrainedModel, ProcessorMixin]:
    """Create an untrained model of either task.

    Args:
        config: The model's configuration. Fields that depend on the data are set in place.
        train_dataset: The training episodes or documents.

    Returns:
        The model and its processor.
    """
    if isinstance(get_task(config), DocumentTask):
        return create_document_model(config, train_dataset)
    return _create_few_shot_model(config, train_dataset)


def _create_few_shot_model(
    config: ConceptConfig, train_dataset: datasets.Dataset
) -> tuple[PreTrainedModel, EpisodeProcessor]:
    train_dataset = as_episode_dataset(train_dataset)
    descriptions = get_descriptions(train_dataset, "training" if config.learns_from_language else None) or []
    if "query_features" in train_dataset.column_names:
        config.feature_source = "authors"
    background, object_size = _estimate_background_and_object_size(train_dataset)
    model_class = get_model_class(config)
    processor = model_class.processor_class.create_for_model(config, descriptions, background)
    if isinstance(processor, ConceptProcessor) and object_size:
        processor.object_size = object_size
        processor.training_side = _measure_training_side(train_dataset, config.image_size)
    model = model_class(config)
    model.initialize_vocabulary(processor)
    return model, processor


def _list_sample_images(dataset: datasets.Dataset) -> list[ImageSource]:
    image_table = ImageTable()
    for row in dataset.with_format("arrow")[:_SAMPLE_IMAGE_COUNT].to_pylist():
        image_table.add_images([row["query"]], row["origin"])
    return list(image_table.sources)


def _measure_training_side(dataset: datasets.Dataset, image_size: int) -> int | None:
    """Return the largest shorter side of the first queries, as they are decoded, if it exceeds `image_size`."""
    side = 0
    for source in _list_sample_images(dataset):
        with suppress(ValueError):  # encoding the whole split will report the unreadable images
            side = max(side, min(load_image(source, size=image_size).size))
    return side if side > image_size else None


def _estimate_background_and_object_size(dataset: datasets.Dataset) -> tuple[Color, float | None]:
    """Return the dominant border color of the first queries, or white, and the median size of the objects on it.

    The size is a fraction of the image's side. It is `None` unless the images are small objects on a plain background.
    """
    if "query" not in dataset.column_names:
        return WHITE, None
    identity_encoder = FrozenEncoder(lambda pixels: pixels)
    output = extract_image_features(
        _list_sample_images(dataset), ImageTransform(_SAMPLE_IMAGE_SIZE), [identity_encoder]
    )
    if not output.features:  # encoding the whole split will report the unreadable images
        return WHITE, None

    images = output.features[0]
    border_pixels = get_border_pixels(images).transpose(1, 2).flatten(0, 1)  # (pixel_count, 3)
    [(color, color_count)] = Counter(map(tuple, border_pixels.tolist())).most_common(1)
    if color_count <= _MIN_BACKGROUND_FRACTION * len(border_pixels):
        return WHITE, None
    object_size = median(measure_largest_object(image.permute(1, 2, 0).numpy(), color) for image in images)
    if not 0 < object_size < _MAX_OBJECT_SIZE:
        return color, None
    return color, round(object_size, 2)


def create_document_model(
    config: DocumentConfig, train_dataset: datasets.Dataset
) -> tuple[PreTrainedModel, DocumentProcessor]:
    """Create an untrained document classifier.

    Args:
        config: The model's configuration. Its labels, inputs, token ids and encoder specs are set in place.
        train_dataset: The training documents.

    Returns:
        The model and its processor.
    """
    train_dataset = as_document_dataset(train_dataset)
    _configure_labels(config, get_column_values(train_dataset, "label"))
    if "images" in config.inputs and not has_images(train_dataset):
        if config.inputs == ["images"]:
            raise ValueError("inputs=['images'], but no training document has an image")
        logger.warning("No training document has an image, so this model will use only text")
        config.inputs = [name for name in config.inputs if name != "images"]

    tokenizer = _create_tokenizer(config, train_dataset)
    config.specs["tokens"] = len(tokenizer)
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):  # otherwise the Trainer sets them, with a warning
        setattr(config, name, getattr(tokenizer, name))
    processor_kwargs = _configure_frozen_encoders(config, tokenizer)
    for name in ("image_size", "max_images", "max_tokens", "ngram_characters"):
        processor_kwargs[name] = getattr(config, name)
    model = get_model_class(config)(config)
    return model, DocumentProcessor(tokenizer, config.used_inputs, config.text_forms, **processor_kwargs)


def _configure_labels(config: DocumentConfig, labels: list[list[str]]) -> None:
    """Set `id2label`, `label2id` and, unless the user has, `multi_label` from the labels of each document."""
    config.id2label = dict(enumerate(sorted(set().union(*labels))))
    config.label2id = {label: class_id for class_id, label in config.id2label.items()}
    if len(config.label2id) < 2:
        raise ValueError(
            f"Every training document has the label {config.id2label[0]!r}. A classifier needs two classes"
        )
    validate_label_spellings(config.label2id)
    if config.multi_label is None:
        config.multi_label = any(len(document_labels) > 1 for document_labels in labels)


def _create_tokenizer(config: DocumentConfig, train_dataset: datasets.Dataset) -> PreTrainedTokenizerBase:
    """Return the pretrained tokenizer that `config` names, or else a word tokenizer trained on `train_dataset`."""
    if config.tokenizer_name:
        return _fetch_tokenizer(config.tokenizer_name)
    text_columns = [name for name in config.used_inputs if name != "images"]
    if "tokens" not in config.text_forms:
        text_columns = []  # the model takes no token ids, so the vocabulary needs only the special tokens
    texts = (
        text[:_MAX_TOKENIZER_CHARACTERS] for name in text_columns for text in get_column_values(train_dataset, name)
    )
    return train_word_tokenizer(texts, _VOCABULARY_SIZE)


@cache_by_hub_id
def _fetch_tokenizer(name: str) -> PreTrainedTokenizerBase:
    with wrap_download_errors(name):
        return load_from_cache_first(AutoTokenizer.from_pretrained, name)


def _configure_frozen_encoders(config: DocumentConfig, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Return the processor arguments for the frozen encoders, and record their input formats in `config.specs`."""
    processor_kwargs: dict[str, Any] = {}
    if config.passage_encoder:
        config.specs["passages"] = fetch_passage_spec(config.passage_encoder, tokenizer)
        processor_kwargs["prefix"] = config.specs["passages"]["prefix"]
    uses_backbone_features = "backbone" in getattr(config, "features", ())  # only linear models have `features`
    if uses_backbone_features and (spec := fetch_encoder_spec(config.backbone)):
        config.specs["image_text_encoder"] = spec
        config.image_size = spec["size"]
        processor_kwargs |= {"fit": spec["fit"], "resample": spec["resample"]}
    return processor_kwargs
