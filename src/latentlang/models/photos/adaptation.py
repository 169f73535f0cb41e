"""Initialization of a `PhotosModel` from the shipped checkpoint, and its adaptation to a dataset."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional as F

from latentlang.models.common.layers import fit_logistic_regression
from latentlang.models.few_shot.inputs import EpisodeTensors, concatenate_episodes

from .image_features import ImageFeatures, compute_patch_basis
from .processing_photos import decode_texts
from .query_parser import is_affirmative
from .vocabulary import COMMON_ZIPF_FREQUENCY, PhraseVocabulary, VocabularyEntry

logger = logging.getLogger(__name__)

type PhotosModel = Any  # its module imports this one, and remote code cannot have an import cycle

VALIDATION_EPISODE_COUNT = 400
USER_PHRASE_FREQUENCY = 5.0  # on the Zipf scale, which is that of a common word
MAX_USER_PHRASES, MAX_PHRASE_BYTES = 5000, 150
ERROR_TOLERANCE = 0.01  # held-out classes cannot gain from the phrases of other classes, so their error is only noise


def initialize_from_pretrained(model: PhotosModel, source: PhotosModel, vocabulary: PhraseVocabulary | None) -> None:
    """Build the submodules of a new model, and copy every weight that is valid for its encoder.

    Args:
        model: The new model.
        source: The shipped model.
        vocabulary: The new model's phrases. The default is the source's `max_phrases` most frequent ones.
    """
    is_same_encoder = source.compute_embedding_fingerprint() == model.compute_embedding_fingerprint()
    if vocabulary is None:
        vocabulary = _select_frequent_phrases(model, source.vocabulary, is_same_encoder)
    if is_same_encoder:
        basis = source.basis
    else:
        basis = compute_patch_basis(vocabulary.vectors[vocabulary.frequencies > COMMON_ZIPF_FREQUENCY])
    model.config.cell_width = len(basis)
    model.config.landmarks = source.config.landmarks if is_same_encoder else 0
    model.build_submodules()
    model.load_state_dict(_get_transferable_weights(model, source, is_same_encoder) | {"basis": basis}, strict=False)
    model.set_vocabulary(vocabulary)


def _select_frequent_phrases(model: PhotosModel, source: PhraseVocabulary, is_same_encoder: bool) -> PhraseVocabulary:
    ranking = source.frequencies.argsort(descending=True, stable=True)
    phrase_ids = sorted(ranking[: model.config.max_phrases].tolist())
    entries = [source.entries[phrase_id] for phrase_id in phrase_ids]
    if is_same_encoder:
        return PhraseVocabulary.from_entries(entries, source.get_vectors(phrase_ids), source.mean)
    embeddings = model.encode_phrases([entry.phrase for entry in entries] or ["something"])
    mean = embeddings.mean(0)
    return PhraseVocabulary.from_entries(entries, embeddings[: len(entries)] - mean, mean)


def _get_transferable_weights(
    model: PhotosModel, source: PhotosModel, is_same_encoder: bool
) -> dict[str, torch.Tensor]:
    """Return all but the vocabulary or, for another encoder, only the parameters that are not embeddings."""
    if is_same_encoder:
        return {key: tensor for key, tensor in source.state_dict().items() if not key.startswith("vocabulary.")}
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    return {key: parameter.detach() for key, parameter in source.named_parameters() if parameter.shape == shapes[key]}


def adapt_model(model: PhotosModel, train: EpisodeTensors, validation: list[EpisodeTensors]) -> None:
    """Add a dataset's images to the background prior and its descriptions to the vocabulary.

    Each change is reverted if it increases the validation error. The cosine baseline only fits its calibration.

    Args:
        model: The model to update in place.
        train: The training episodes.
        validation: Held-out episodes. If there are none, `train` is used.
    """
    episodes = replace(concatenate_episodes(validation or [train]).sample(VALIDATION_EPISODE_COUNT), input_ids=None)
    assert episodes.labels is not None
    labels = episodes.labels.flatten().bool()

    def compute_logits() -> torch.Tensor:
        return model.predict_episodes(episodes.to(model.device))["logits"].flatten().cpu()

    def compute_error() -> float:
        logits = compute_logits()
        is_misordered = logits[labels, None] <= logits[~labels]  # for each pair of a positive and a negative
        return float(is_misordered.float().mean().nan_to_num())

    if model.config.speaks:
        _adapt_background(model, ImageFeatures(train.features, model.world.width), compute_error)
        _adapt_vocabulary(model, [] if train.input_ids is None else decode_texts(train.input_ids), compute_error)
    else:
        model.calibration.copy_(torch.tensor([0.0, 1.0]))
        features = F.pad(compute_logits()[:, None], (1, 0), value=1)
        model.calibration.copy_(fit_logistic_regression(features, labels, torch.zeros(2)))


def _adapt_background(model: PhotosModel, images: ImageFeatures, compute_error: Callable[[], float]) -> None:
    """Replace half of the synthetic samples, so that concepts unlike the training images still work."""
    prior = model.world
    if not prior.stand_ins.any():  # a new encoder has no prior yet
        model.fit_background(images)
        return
    initial_error = compute_error()
    initial_state = {key: tensor.clone() for key, tensor in prior.state_dict().items()}
    prior.fit(images)
    prior.stand_ins[::2] = initial_state["stand_ins"][::2]
    prior.cell_mean.lerp_(initial_state["cell_mean"], 0.5)
    prior.cell_whitening.lerp_(initial_state["cell_whitening"], 0.5)
    if compute_error() > initial_error:
        prior.load_state_dict(initial_state)


def _adapt_vocabulary(model: PhotosModel, descriptions: list[str], compute_error: Callable[[], float]) -> None:
    unique_texts = list(dict.fromkeys(descriptions))
    valid_texts = [text for text in unique_texts if len(text.encode()) <= MAX_PHRASE_BYTES and is_affirmative(text)]
    valid_texts = valid_texts[:MAX_USER_PHRASES]
    vocabulary: PhraseVocabulary = model.vocabulary
    new_texts = [text for text in valid_texts if text not in vocabulary.phrase_ids]
    if new_texts:
        initial_error = compute_error()
        entries = vocabulary.entries + [VocabularyEntry(text, "phrase", USER_PHRASE_FREQUENCY) for text in new_texts]
        vectors = torch.cat([vocabulary.vectors, model.encode_phrases(new_texts) - vocabulary.mean])
        model.set_vocabulary(PhraseVocabulary.from_entries(entries, vectors, vocabulary.mean.cpu()))
        if compute_error() > initial_error + ERROR_TOLERANCE:
            logger.warning("The descriptions increase the validation error, so they are not added to the vocabulary")
            model.set_vocabulary(vocabulary)
            return
    skipped_count = len(unique_texts) - len(valid_texts)
    if skipped_count:
        logger.warning(
            "%d descriptions are not added to the vocabulary: they contain a negation, exceed %d bytes, "
            "or come after the first %d",
            skipped_count,
            MAX_PHRASE_BYTES,
            MAX_USER_PHRASES,
        )
