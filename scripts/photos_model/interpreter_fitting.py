"""Fit the phrase interpreter, which gives the probability that a phrase is true of an image."""

from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from latentlang.data.labeled_images import (
    NEGATIVE_LABEL,
    POSITIVE_LABEL,
    UNKNOWN_LABEL,
    LabeledConcept,
    LabeledImageSet,
)
from latentlang.models.image_classifier.scoring import PhraseSimilarities
from latentlang.models.photos.image_features import ImageFeatures
from latentlang.models.photos.modeling_photos import PhotosModel
from latentlang.studies.search_simulation import find_largest_box

MAX_SMALL_OBJECT_AREA = 0.06  # as a fraction of the image
MIN_SMALL_OBJECT_IMAGES = 4
MIN_COOCCURRENCE_IMAGES = 8
POSITIVE_WEIGHT = 2.7  # relative to a negative image. This approximately maximizes F1
FREQUENCY_EXPONENT = 0.5  # a phrase's weight is its number of positives to this power
LANDMARK_L2_PENALTY = 2.4e-3

type LabelsByPhrase = dict[str, np.ndarray]  # each array has one label per image


class EncodedImageSet(NamedTuple):
    image_set: LabeledImageSet
    features: ImageFeatures
    has_captions: bool


class PhraseTask(NamedTuple):
    """Phrases with their labels on one image set, and the weight of their loss."""

    data: EncodedImageSet
    labels: LabelsByPhrase
    weight: float


class EncodedPhraseTask(NamedTuple):
    vectors: torch.Tensor  # (vector_count, width): each phrase, followed by its hyponyms
    similarities: PhraseSimilarities
    phrase_indices: torch.Tensor  # (vector_count,): the phrase that each vector belongs to
    targets: torch.Tensor  # (phrase_count, image_count)
    weights: torch.Tensor  # (phrase_count, image_count)


def _find_vocabulary_phrase(name: str, phrase_ids: Mapping[str, int]) -> str:
    """Return the vocabulary's form of `name`, such as "a dog" for "dog", or else `name`."""
    return next((phrase for phrase in (name, f"a {name}", f"an {name}") if phrase in phrase_ids), name)


def _build_tasks(datasets: list[EncodedImageSet], phrase_ids: Mapping[str, int]) -> list[PhraseTask]:
    tasks = []
    for data in datasets:
        concepts = data.image_set.concepts
        labels = {_find_vocabulary_phrase(concept.name, phrase_ids): concept.labels for concept in concepts}
        # Scenes get more weight than class directories, as they contain the hard phrases.
        tasks.append(PhraseTask(data, labels, weight=1 if data.image_set.has_classes else 3))
        if any(concept.boxes for concept in concepts):
            tasks.append(PhraseTask(data, _build_small_object_labels(data.image_set, phrase_ids), weight=6))
            tasks.append(PhraseTask(data, _build_cooccurrence_labels(labels), weight=2))
    return tasks


def _build_small_object_labels(image_set: LabeledImageSet, phrase_ids: Mapping[str, int]) -> LabelsByPhrase:
    labels_by_phrase = {}
    for concept in image_set.concepts:
        labels = _mask_large_objects(image_set, concept)
        if (labels == POSITIVE_LABEL).sum() >= MIN_SMALL_OBJECT_IMAGES:
            labels_by_phrase[_find_vocabulary_phrase(concept.name, phrase_ids)] = labels
    return labels_by_phrase


def _mask_large_objects(image_set: LabeledImageSet, concept: LabeledConcept) -> np.ndarray:
    """Return the concept's labels, with `UNKNOWN_LABEL` for the images in which it has a large box."""
    labels = concept.labels.copy()
    for image_index in concept.boxes:
        left, top, right, bottom = find_largest_box(image_set, concept, image_index)
        if (right - left) * (bottom - top) > MAX_SMALL_OBJECT_AREA:
            labels[image_index] = UNKNOWN_LABEL
    return labels


def _build_cooccurrence_labels(labels: LabelsByPhrase) -> LabelsByPhrase:
    """Return labels for two-object phrases, such as "a person with a dog"."""
    phrases_by_frequency = sorted(labels, key=lambda phrase: -(labels[phrase] == POSITIVE_LABEL).sum())
    pair_labels = {}
    for first, second in combinations(phrases_by_frequency, 2):
        stacked_labels = np.array([labels[first], labels[second]])
        is_positive = (stacked_labels == POSITIVE_LABEL).all(0)
        is_negative = (stacked_labels == NEGATIVE_LABEL).any(0)
        if is_positive.sum() >= MIN_COOCCURRENCE_IMAGES:
            pair_labels[f"{first} with {second}"] = np.select(
                [is_positive, is_negative], [POSITIVE_LABEL, NEGATIVE_LABEL], UNKNOWN_LABEL
            )
    return pair_labels


def _compute_loss_weights(task: PhraseTask, labels: torch.Tensor, annotated_phrases: set[str]) -> torch.Tensor:
    """Return weights of shape (phrase_count, image_count)."""
    positive_counts = (labels == POSITIVE_LABEL).sum(1, keepdim=True)
    phrase_weights = positive_counts**FREQUENCY_EXPONENT
    if task.data.has_captions:  # captions give false negatives: one that says "a man" omits "a person"
        excluded_phrases = {*annotated_phrases, "people"}
        phrase_weights *= torch.tensor([phrase not in excluded_phrases for phrase in task.labels])[:, None]
    class_weights = 1 + (POSITIVE_WEIGHT - 1) * (labels == POSITIVE_LABEL)
    image_weights = (labels != UNKNOWN_LABEL) * class_weights / positive_counts / POSITIVE_WEIGHT
    return task.weight * image_weights * phrase_weights / phrase_weights.sum()


def _encode_task(model: PhotosModel, task: PhraseTask, annotated_phrases: set[str]) -> EncodedPhraseTask:
    phrases = list(task.labels)
    vector_groups = [
        model.phrase_index.expand_with_hyponyms([phrase], vector[None])
        for phrase, vector in zip(phrases, model.encode_query_phrases(phrases), strict=True)
    ]
    vectors = torch.cat(vector_groups)
    group_sizes = torch.tensor([len(group) for group in vector_groups])
    labels = torch.from_numpy(np.array(list(task.labels.values())))
    return EncodedPhraseTask(
        vectors=vectors,
        similarities=model.phrase_index.build_scorer(vectors).compute_similarities(task.data.features),
        phrase_indices=torch.arange(len(phrases)).repeat_interleave(group_sizes),
        targets=(labels == POSITIVE_LABEL).float(),
        weights=_compute_loss_weights(task, labels, annotated_phrases),
    )


def _run_lbfgs(compute_loss: Callable[[], torch.Tensor], parameters: Iterable[torch.Tensor]) -> None:
    optimizer = torch.optim.LBFGS(list(parameters), max_iter=400, line_search_fn="strong_wolfe")

    def compute_gradients() -> torch.Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    optimizer.step(compute_gradients)


def compute_landmarks(model: PhotosModel, datasets: list[EncodedImageSet]) -> torch.Tensor:
    """Return the unit vector of each concept's phrase, in the patch basis."""
    names = {concept.name for data in datasets for concept in data.image_set.concepts}
    phrases = {_find_vocabulary_phrase(name, model.vocabulary.phrase_ids) for name in names}
    return F.normalize(model.encode_query_phrases(sorted(phrases)) @ model.basis.T)


def fit_interpreter(model: PhotosModel, datasets: list[EncodedImageSet]) -> None:
    """Fit `model.interpreter` in place. The odds of a phrase are the sum of its own and those of its hyponyms."""
    interpreter, phrase_index = model.interpreter, model.phrase_index
    tasks = _build_tasks(datasets, model.vocabulary.phrase_ids)
    annotated_phrases = set[str]().union(*(task.labels for task in tasks if not task.data.has_captions))
    encoded_tasks = [_encode_task(model, task, annotated_phrases) for task in tasks]

    # In whitened coordinates, the L2 penalty on the offsets is a Gaussian process prior, and L-BFGS converges quickly.
    kernel = interpreter.compute_landmark_similarities(interpreter.landmarks.float())
    eigenvalues, eigenvectors = torch.linalg.eigh(kernel)
    whitening = eigenvectors * eigenvalues.clamp(min=1e-3).rsqrt()
    whitened_offsets = torch.zeros(len(eigenvalues), requires_grad=True)
    landmark_features = [
        interpreter.compute_landmark_similarities(task.vectors @ model.basis.T) @ whitening for task in encoded_tasks
    ]
    interpreter.landmark_offsets.zero_()

    def compute_loss() -> torch.Tensor:
        loss = LANDMARK_L2_PENALTY * whitened_offsets.square().sum()
        for task, features in zip(encoded_tasks, landmark_features, strict=True):
            vector_logits = phrase_index.build_scorer(task.vectors).combine_similarities(task.similarities)
            vector_odds = (vector_logits + (features @ whitened_offsets)[:, None]).clamp(-30, 30).exp()
            logits = torch.zeros_like(task.targets).index_add(0, task.phrase_indices, vector_odds).log()
            loss = loss + F.binary_cross_entropy_with_logits(logits, task.targets, task.weights, reduction="sum")
        return loss

    parameters = [*interpreter.weights.parameters(), *interpreter.offset.parameters()]
    for parameter in parameters:
        parameter.zero_()
    _run_lbfgs(compute_loss, [*parameters, whitened_offsets])
    interpreter.landmark_offsets.copy_(whitening @ whitened_offsets)
