"""Conversion of `PhotosModel` checkpoints before format 4, and of the label features in their concepts."""

from typing import Any

import torch
from torch.nn import functional as F

from latentlang.cache.frozen_encoder import compute_fingerprint
from latentlang.models.image_classifier.scoring import GRID_SIZE
from latentlang.models.photos.background import SYNTHETIC_SAMPLE_COUNT
from latentlang.models.photos.image_features import (
    PATCH_COUNT,
    STATISTIC_COUNT,
    ImageFeatures,
    pack_features,
    unpack_global_embeddings,
)
from latentlang.models.photos.vocabulary import PhraseVocabulary

type StateDict = dict[str, torch.Tensor]

_CONSTANT_COLUMN, _COSINE_COLUMN = 0, 3  # of the relational model's calibration
_REMOVED_IN_FORMAT_4 = ("weighing.", "class_weighing.", "joining")  # the gating networks


def convert_prototype_settings(values: dict[str, Any], setting_names: list[str]) -> dict[str, Any]:
    """Convert the config of a format 1 `prototype` model, which was a relational config.

    Args:
        values: The saved config.
        setting_names: The settings of `PhotosConfig`.

    Returns:
        Keyword arguments for `PhotosConfig`.
    """
    names = {*setting_names, "backbone_spec", "vocab_size", "trained_classes", "dtype", "format_version"}
    return {name: value for name, value in values.items() if name in names} | {"prototype_only": True}


def is_outdated_format(config: Any) -> bool:
    """Check whether a checkpoint needs `convert_weights`.

    Args:
        config: Its `PhotosConfig`.

    Returns:
        True for formats 1 to 3, except for a cosine baseline of format 2 or 3, which is unchanged.
    """
    is_format_1 = config.architectures is None and bool(config.backbone_spec)
    return is_format_1 or (config.speaks and not config.has_token_statistics)


def convert_weights(model_class: Any, config: Any, weights: StateDict) -> StateDict:
    """Convert a checkpoint to the current format.

    Args:
        model_class: `PhotosModel`, or a subclass.
        config: The checkpoint's config, which is updated in place.
        weights: The saved tensors.

    Returns:
        The state dict.
    """
    if not config.speaks:
        return _convert_format_1_weights(weights)
    if not config.cell_width:
        return _convert_format_2_weights(model_class, config, weights)
    return _convert_format_3_weights(model_class.load_shipped_model(), config, weights)


def _convert_format_1_weights(weights: StateDict) -> StateDict:
    """Return the backbone and the calibration of a relational model, which are all that `prototype` used."""
    backbone = {key: tensor for key, tensor in weights.items() if key.startswith("backbone.")}
    return backbone | {"calibration": weights["calibration"][0, [_CONSTANT_COLUMN, _COSINE_COLUMN]]}


def _convert_format_2_weights(model_class: Any, config: Any, weights: StateDict) -> StateDict:
    """Return the saved phrases and background, with the hyponyms, patches and interpreter of the shipped model."""
    shipped_model = model_class.load_shipped_model()
    vocabulary = PhraseVocabulary.from_model_weights(weights)
    hyponyms = {entry.phrase: entry.hyponyms for entry in shipped_model.vocabulary.entries}
    entries = [entry._replace(hyponyms=hyponyms.get(entry.phrase, ())) for entry in vocabulary.entries]
    model = model_class(config, PhraseVocabulary.from_entries(entries, vocabulary.vectors, vocabulary.mean))

    prior = model.world
    background = ImageFeatures(_pack_without_patches(weights["searcher.background"], model.basis), prior.width)
    if model.compute_embedding_fingerprint() == shipped_model.compute_embedding_fingerprint():
        # The samples were generated in pairs that are symmetric about their mean, and only whole pairs are kept.
        pairs = background.global_embeddings.unflatten(0, (2, -1))[:, : SYNTHETIC_SAMPLE_COUNT // 2]
        prior.stand_ins.copy_(pack_features(pairs.flatten(0, 1), prior.images.patch_embeddings))
    else:
        model.fit_background(background)
    return model.state_dict()


def _convert_format_3_weights(shipped_model: Any, config: Any, weights: StateDict) -> StateDict:
    """Return the weights without the gating networks, and with wider records for the synthetic samples."""
    width = weights["basis"].shape[1]
    is_same_encoder = shipped_model.config.encoder_spec == config.encoder_spec
    kept_weights = {key: tensor for key, tensor in weights.items() if not key.startswith(_REMOVED_IN_FORMAT_4)}
    return kept_weights | {
        "gibberish_direction": shipped_model.gibberish_direction if is_same_encoder else torch.zeros(width),
        "world.stand_ins": _insert_empty_statistics(weights["world.stand_ins"], width),
    }


def convert_label_features(features: torch.Tensor, layout: str, basis: torch.Tensor) -> torch.Tensor:
    """Convert the features of a concept's labels from another layout.

    Args:
        features: One row for each of N labels.
        layout: The fingerprint of their layout. It is empty in format 1, which holds plain embeddings.
        basis: The current model's patch basis, of shape (patch_width, width).

    Returns:
        int8 records of shape (N, record_size).
    """
    width = basis.shape[1]
    if layout == compute_fingerprint(GRID_SIZE, [basis]):  # format 2, which has no token statistics
        return _insert_empty_statistics(features, width)
    # Any other layout has its patch embeddings in another basis.
    global_embeddings = unpack_global_embeddings(features, width) if layout else features
    return _pack_without_patches(global_embeddings, basis)


def _pack_without_patches(global_embeddings: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    """Return records in which every patch embedding is the projection of the global embedding."""
    patch_embeddings = (global_embeddings.float() @ basis.T)[:, None].expand(-1, PATCH_COUNT, -1)
    return pack_features(global_embeddings, patch_embeddings)


def _insert_empty_statistics(records: torch.Tensor, width: int) -> torch.Tensor:
    float16_bytes, patches = records.tensor_split([2 * (width + 1)], 1)
    return torch.cat([F.pad(float16_bytes, (0, STATISTIC_COUNT * width)), patches], 1)
