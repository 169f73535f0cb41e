"""Simulated searches of labeled images through a `Library`, and the metrics of each search scenario."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from latentlang.data.labeled_images import (
    NEGATIVE_LABEL,
    POSITIVE_LABEL,
    UNKNOWN_LABEL,
    LabeledConcept,
    LabeledImageSet,
    has_common_stem,
)
from latentlang.image_io.boxes import convert_bbox
from latentlang.image_io.formats import read_image_size
from latentlang.pipelines.base import Prediction
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline
from latentlang.search.library import Library

type SearchMetrics = dict[str, float]  # NaN marks a metric that is undefined for a trial

THRESHOLD_SEPARATOR = "@"  # between a metric's name and the index of its threshold

_DECISION_THRESHOLD = 0.5
_TEXT_COSINE_THRESHOLDS = np.arange(0, 0.2, 0.002)
_IMAGE_COSINE_THRESHOLDS = np.arange(0.2, 1, 0.005)
_MIN_POSITIVES_FOR_RECALL = 20
_MIN_TRUE_POSITIVES_FOR_FEEDBACK = 4
_MIN_IMAGES_FOR_EXCLUSION = 5  # positives of the concept, both with and without the excluded concept
_MIN_EXCLUDED_RATIO = 0.1  # positives with the excluded concept, relative to those without it
_PREVALENCE_PERCENTS = (5, 50, 90)
_SMALL_LIBRARY_SIZES = (20, 100)
_SMALL_LIBRARY_PREVALENCE = 0.1
_THEME_PERCENTS = (40, 20, 0)
_THEME_TARGET_SIZE = 30
_THEME_REFERENCE_SIZE = 100
_WAY_COUNT = 5


@dataclass
class SearchSimulation:
    """Simulates users who search a labeled image set, and scores the results against the labels.

    Each `measure_` method is one trial of a scenario. Its keys are the metric names of the `find-photos` study.

    Args:
        pipeline: The photos model's pipeline.
        image_set: The images and their labels.
        baseline_embeddings: Unit embeddings of shape (image_count, width) for each cosine-similarity baseline. The key
            "cosine" holds those of the pipeline's own encoder.
        shots: Number of support images in a search by examples.
        rng: Source of all sampling.
    """

    pipeline: FewShotConceptPipeline
    image_set: LabeledImageSet
    baseline_embeddings: dict[str, torch.Tensor]
    shots: int
    rng: np.random.Generator

    @cached_property
    def library(self) -> Library:
        """A library of all searched images."""
        return self._create_library(np.flatnonzero(self.image_set.is_searched))

    def get_files(self, image_indices: Iterable[int]) -> list[str]:
        """Look up the paths of images.

        Args:
            image_indices: Indices into `image_set.files`.

        Returns:
            One path per index.
        """
        return [str(self.image_set.files[index]) for index in image_indices]

    def sample_support(self, concept: LabeledConcept, shots: int) -> tuple[np.ndarray, np.ndarray]:
        """Sample positive examples of a concept.

        Args:
            concept: The concept to search for.
            shots: Number of examples.

        Returns:
            The examples' indices, and evaluation labels of shape (image_count,) in which the examples are unknown.
        """
        support_indices = self.rng.permutation(concept.example_indices)[:shots]
        labels = self._get_evaluation_labels(concept)
        labels[support_indices] = UNKNOWN_LABEL
        return support_indices, labels

    def measure_text_search(self, concept: LabeledConcept) -> SearchMetrics:
        """Search by the concept's name, and then add one negative example.

        Args:
            concept: The concept to search for.

        Returns:
            Ranking and classification metrics of the model and of the text-image cosine.
        """
        labels = self._get_evaluation_labels(concept)
        scores = self._compute_scores(description=concept.name)
        similarities = self._compute_text_similarities(concept.name)
        predictions = scores > _DECISION_THRESHOLD
        is_positive = labels == POSITIVE_LABEL
        has_enough_positives = is_positive.sum() >= _MIN_POSITIVES_FOR_RECALL
        return {
            "ap_word_alone": compute_average_precision(scores, labels),
            "ap_word_cosine": compute_average_precision(similarities, labels),
            "f1_words": compute_binary_f1(predictions, labels),
            "recall_words": _compute_rate(predictions[is_positive]) if has_enough_positives else np.nan,
            **_compute_f1_at_thresholds("f1_words_cosine", similarities, labels, _TEXT_COSINE_THRESHOLDS),
            **self._measure_negative_feedback("words", scores, labels, description=concept.name),
        }

    def measure_exclusion_search(self, concept: LabeledConcept) -> SearchMetrics:
        """Search for "A without B", for each concept B that occurs in some but not all images of A.

        Args:
            concept: The concept A.

        Returns:
            The mean average precision of the model and of the cosine with the whole query. Empty if there is no B.
        """
        concept_labels = self._get_evaluation_labels(concept)
        is_positive = concept_labels == POSITIVE_LABEL
        model_precisions = []
        baseline_precisions = []
        for excluded in self.image_set.concepts:
            has_excluded = excluded.labels == POSITIVE_LABEL
            is_match = is_positive & (excluded.labels == NEGATIVE_LABEL)
            excluded_count = (is_positive & has_excluded).sum()
            match_count = is_match.sum()
            if min(excluded_count, match_count) < _MIN_IMAGES_FOR_EXCLUSION:
                continue
            if excluded_count < _MIN_EXCLUDED_RATIO * match_count:
                continue
            is_mismatch = (concept_labels == NEGATIVE_LABEL) | has_excluded
            labels = np.select([is_match, is_mismatch], [POSITIVE_LABEL, NEGATIVE_LABEL], UNKNOWN_LABEL)
            query = f"{concept.name} without {excluded.name}"
            model_precisions.append(compute_average_precision(self._compute_scores(description=query), labels))
            baseline_precisions.append(compute_average_precision(self._compute_text_similarities(query), labels))
        if not model_precisions:
            return {}
        return {
            "ap_without": float(np.mean(model_precisions)),
            "ap_without_cosine": float(np.mean(baseline_precisions)),
        }

    def measure_example_search(self, concept: LabeledConcept) -> SearchMetrics:
        """Search by `shots` positive examples.

        Args:
            concept: The concept to search for.

        Returns:
            Ranking and classification metrics of the model and the baselines, and whether the generated description
            names the concept.
        """
        support_indices, labels = self.sample_support(concept, self.shots)
        results = self._run_search(support=self.get_files(support_indices))
        scores = self._extract_scores(results)
        similarities = self._compute_prototype_similarities(support_indices)
        description = next(iter(results.values()))["description"]
        return {
            "ap": compute_average_precision(scores, labels),
            **{f"ap_{name}": compute_average_precision(values, labels) for name, values in similarities.items()},
            "f1": compute_binary_f1(scores > _DECISION_THRESHOLD, labels),
            **_compute_f1_at_thresholds("f1_cosine", similarities["cosine"], labels, _IMAGE_COSINE_THRESHOLDS),
            "named": has_common_stem(description, concept.name),
        }

    def measure_request_variants(self, concept: LabeledConcept) -> SearchMetrics:
        """Vary a search by examples: add the concept's name, use only one example, or add one negative example.

        Args:
            concept: The concept to search for.

        Returns:
            The metrics of each variant.
        """
        support_indices, labels = self.sample_support(concept, self.shots)
        support = self.get_files(support_indices)
        scores = self._compute_scores(support=support)
        scores_with_name = self._compute_scores(support=support, description=concept.name)
        metrics = {
            "ap_word": compute_average_precision(scores_with_name, labels),
            "f1_word": compute_binary_f1(scores_with_name > _DECISION_THRESHOLD, labels),
            "ap_one": compute_average_precision(self._compute_scores(support=support[:1]), labels),
        }
        for name, similarities in self._compute_prototype_similarities(support_indices[:1]).items():
            metrics[f"ap_one_{name}"] = compute_average_precision(similarities, labels)
        return metrics | self._measure_negative_feedback("examples", scores, labels, support=support)

    def measure_library_variants(self, concept: LabeledConcept) -> SearchMetrics:
        """Fit and apply a concept in subsets of the images that differ in prevalence and in size.

        Args:
            concept: The concept to search for.

        Returns:
            The F1 in each subset, and as `false_hits` the false positive rate in a subset without positives.
        """
        support_indices, labels = self.sample_support(concept, self.shots)
        support = self.get_files(support_indices)
        variants = {f"f1_share_{percent}": (percent / 100, len(labels)) for percent in _PREVALENCE_PERCENTS}
        variants |= {f"f1_size_{size}": (_SMALL_LIBRARY_PREVALENCE, size) for size in _SMALL_LIBRARY_SIZES}
        variants["false_hits"] = (0.0, len(labels))
        metrics = {}
        for name, (prevalence, max_size) in variants.items():
            indices = sample_with_prevalence(labels, prevalence, max_size, self.rng)
            if not len(indices):
                continue
            scores = self._compute_scores(self._create_library(indices), support=support)
            predictions = scores[indices] > _DECISION_THRESHOLD
            if prevalence:
                metrics[name] = compute_binary_f1(predictions, labels[indices])
            else:
                metrics[name] = _compute_rate(predictions)
        return metrics

    def measure_box_search(self, concept: LabeledConcept) -> SearchMetrics:
        """Search by examples that each have a bounding box.

        Args:
            concept: The concept to search for.

        Returns:
            The average precision, and as `box_on_it` the fraction of true positives whose predicted box is centered
            in a ground-truth box. Empty if a sampled example has no box.
        """
        support_indices, labels = self.sample_support(concept, self.shots)
        if not all(index in concept.boxes for index in support_indices):
            return {}
        support = [
            {"image": file, "box": find_largest_box(self.image_set, concept, index)}
            for file, index in zip(self.get_files(support_indices), support_indices, strict=True)
        ]
        results = self._run_search(support=support)
        is_localized = []
        for index in concept.boxes:
            if labels[index] == POSITIVE_LABEL and results[index]["label"]:
                target_boxes = _get_relative_boxes(self.image_set, concept, index)
                is_localized.append(any(_contains_center(box, results[index]["box"]) for box in target_boxes))
        return {
            "ap_boxes": compute_average_precision(self._extract_scores(results), labels),
            "box_on_it": _compute_rate(np.array(is_localized)),
        }

    def measure_theme_detection(self, concept: LabeledConcept) -> SearchMetrics:
        """Describe the difference between a target set, part of which shows the concept, and a set that does not.

        Args:
            concept: The concept that distinguishes the two sets.

        Returns:
            For each prevalence in the target set, whether the model and the baseline name the concept. For prevalence
            0, `no_theme` is whether the model reports no difference.
        """
        positives = self.rng.permutation(np.flatnonzero(concept.labels == POSITIVE_LABEL))
        negatives = self.rng.permutation(np.flatnonzero(concept.labels == NEGATIVE_LABEL))
        if len(negatives) < _THEME_TARGET_SIZE + _THEME_REFERENCE_SIZE // 2:
            return {}
        reference_indices = negatives[_THEME_TARGET_SIZE : _THEME_TARGET_SIZE + _THEME_REFERENCE_SIZE]
        metrics: SearchMetrics = {}
        for percent in _THEME_PERCENTS:
            positive_count = _THEME_TARGET_SIZE * percent // 100
            if len(positives) < positive_count:
                continue
            negative_count = _THEME_TARGET_SIZE - positive_count
            target_indices = np.concatenate([positives[:positive_count], negatives[:negative_count]])
            top_result, *_ = self.pipeline.describe(self.get_files(target_indices), self.get_files(reference_indices))
            if not positive_count:
                metrics["no_theme"] = top_result["description"] is None
                continue
            phrases = " ".join([top_result["description"] or "", *top_result.get("synonyms", ())])
            baseline_phrase = self._find_difference_phrase(target_indices, reference_indices)
            metrics[f"theme_{percent}"] = has_common_stem(phrases, concept.name)
            metrics[f"theme_{percent}_cosine"] = has_common_stem(baseline_phrase, concept.name)
        return metrics

    def measure_multiclass_episode(self, shots: int) -> SearchMetrics:
        """Classify the images of five random classes, and then all images, including those of the other classes.

        Args:
            shots: Number of examples per class.

        Returns:
            The model's accuracy, confidence and expected accuracy, each nearest-mean baseline's accuracy, and the
            fraction of images of other classes that are assigned a class.
        """
        concept_indices = self.rng.permutation(len(self.image_set.concepts))[:_WAY_COUNT]
        samples = [self.sample_support(self.image_set.concepts[index], shots) for index in concept_indices]
        class_supports = [support_indices for support_indices, _ in samples]
        class_labels = np.array([labels for _, labels in samples])
        is_member = class_labels == POSITIVE_LABEL
        query_indices = np.flatnonzero(is_member.any(0))
        if not len(query_indices):
            return {}
        targets = is_member.argmax(0)[query_indices]
        classes = {str(class_index): self.get_files(support) for class_index, support in enumerate(class_supports)}

        results = self._run_search(self._create_library(query_indices), classes=classes)
        predicted_labels = [results[index]["label"] for index in query_indices.tolist()]
        metrics = {
            "accuracy": np.mean(
                [label == str(target) for label, target in zip(predicted_labels, targets, strict=True)]
            ),
            "confidence": np.mean([result["score"] for result in results.values()]),
            "expected": next(iter(results.values())).get("expected_accuracy", np.nan),
        }
        class_similarities = [self._compute_prototype_similarities(support) for support in class_supports]
        for name in self.baseline_embeddings:
            similarities = np.array([by_baseline[name] for by_baseline in class_similarities])
            metrics[name] = np.mean(similarities.argmax(0)[query_indices] == targets)

        out_of_class_indices = np.flatnonzero((class_labels == NEGATIVE_LABEL).all(0)).tolist()
        if out_of_class_indices:
            all_results = self._run_search(classes=classes)
            metrics["strangers"] = np.mean([all_results[index]["label"] is not None for index in out_of_class_indices])
        return {f"sorting_{shots}_{name}": float(value) for name, value in metrics.items()}

    def _measure_negative_feedback(
        self, key_suffix: str, scores: np.ndarray, labels: np.ndarray, **request: Any
    ) -> SearchMetrics:
        """Return the effect of adding the top-scoring false positive to `request` as a negative example."""
        predictions = scores > _DECISION_THRESHOLD
        true_positives = np.flatnonzero(predictions & (labels == POSITIVE_LABEL))
        false_positives = np.flatnonzero(predictions & (labels == NEGATIVE_LABEL))
        if len(true_positives) < _MIN_TRUE_POSITIVES_FOR_FEEDBACK or not len(false_positives):
            return {}
        negative_index = int(false_positives[scores[false_positives].argmax()])
        other_false_positives = false_positives[false_positives != negative_index]
        new_scores = self._compute_scores(negatives=self.get_files([negative_index]), **request)
        new_predictions = new_scores > _DECISION_THRESHOLD
        return {
            f"kept_{key_suffix}": _compute_rate(new_predictions[true_positives]),
            f"removed_{key_suffix}": _compute_rate(~new_predictions[other_false_positives]),
        }

    @cached_property
    def _index_by_file(self) -> dict[str, int]:
        return {str(file): index for index, file in enumerate(self.image_set.files)}

    def _create_library(self, image_indices: Iterable[int]) -> Library:
        return Library(self.get_files(image_indices), self.pipeline)

    def _get_evaluation_labels(self, concept: LabeledConcept) -> np.ndarray:
        """Return a copy of the concept's labels in which the images that are not searched are unknown."""
        return np.where(self.image_set.is_searched, concept.labels, UNKNOWN_LABEL)

    def _run_search(self, library: Library | None = None, **request: Any) -> dict[int, Prediction]:
        """Return the predictions, by image index, of a concept that is fitted to `request` in `library`."""
        library = library or self.library
        results = library.search(library.teach(**request))
        return {self._index_by_file[result["query"]]: result for result in results}

    def _extract_scores(self, results: dict[int, Prediction]) -> np.ndarray:
        """Return scores of shape (image_count,), with 0 for each image that has no result."""
        scores = np.zeros(len(self.image_set.files))
        scores[list(results)] = [result["score"] for result in results.values()]
        return scores

    def _compute_scores(self, library: Library | None = None, **request: Any) -> np.ndarray:
        return self._extract_scores(self._run_search(library, **request))

    def _compute_prototype_similarities(self, support_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the cosine of every image with the mean support embedding, for each baseline."""
        similarities = {}
        for name, embeddings in self.baseline_embeddings.items():
            prototype = F.normalize(embeddings[support_indices].mean(0), dim=0)
            similarities[name] = (embeddings @ prototype).numpy()
        return similarities

    def _compute_text_similarities(self, text: str) -> np.ndarray:
        text_embedding = self.pipeline.model.encode_phrases([text])[0].cpu()
        return (self.baseline_embeddings["cosine"] @ text_embedding).numpy()

    def _find_difference_phrase(self, target_indices: np.ndarray, reference_indices: np.ndarray) -> str:
        """Return the vocabulary phrase that is most similar to the difference of the two sets' mean embeddings."""
        embeddings = self.baseline_embeddings["cosine"]
        difference = embeddings[target_indices.tolist()].mean(0) - embeddings[reference_indices.tolist()].mean(0)
        vocabulary = self.pipeline.model.vocabulary
        return vocabulary.entries[int((vocabulary.vectors.cpu() @ difference).argmax())].phrase


def compute_average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    """Compute the average precision over the images whose label is known.

    Tied scores are ranked by image index, whereas scikit-learn treats them as one threshold.

    Args:
        scores: Ranking scores of shape (image_count,).
        labels: `POSITIVE_LABEL`, `NEGATIVE_LABEL` or `UNKNOWN_LABEL` for each image.

    Returns:
        The average precision, or NaN if there is no positive image.
    """
    is_known = labels != UNKNOWN_LABEL
    ranking = np.argsort(-scores[is_known], kind="stable")
    is_positive = labels[is_known][ranking] == POSITIVE_LABEL
    if not is_positive.any():
        return np.nan
    precision_at_rank = is_positive.cumsum() / np.arange(1, len(is_positive) + 1)
    return float(precision_at_rank[is_positive].mean())


def compute_binary_f1(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Compute F1 over the images whose label is known.

    Args:
        predictions: Boolean array of shape (image_count,).
        labels: `POSITIVE_LABEL`, `NEGATIVE_LABEL` or `UNKNOWN_LABEL` for each image.

    Returns:
        The F1 score, or NaN if there is no positive image.
    """
    # This runs for each of up to 160 thresholds per search, where sklearn's input validation would dominate the time.
    is_predicted = predictions & (labels != UNKNOWN_LABEL)
    is_positive = labels == POSITIVE_LABEL
    if not is_positive.any():
        return np.nan
    return float(2 * (is_predicted & is_positive).sum() / (is_predicted.sum() + is_positive.sum()))


def _compute_f1_at_thresholds(
    name: str, scores: np.ndarray, labels: np.ndarray, thresholds: np.ndarray
) -> SearchMetrics:
    """Return F1 at each threshold. The study keeps the best for the whole dataset, which favours the baseline."""
    return {
        f"{name}{THRESHOLD_SEPARATOR}{index}": compute_binary_f1(scores > threshold, labels)
        for index, threshold in enumerate(thresholds)
    }


def _compute_rate(mask: np.ndarray) -> float:
    """Return the fraction of true values, or NaN if `mask` is empty."""
    return float(mask.mean()) if len(mask) else np.nan


def sample_with_prevalence(
    labels: np.ndarray, prevalence: float, max_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample the largest subset of the images that has a given fraction of positives.

    Args:
        labels: `POSITIVE_LABEL`, `NEGATIVE_LABEL` or `UNKNOWN_LABEL` for each image. Unknown images are excluded.
        prevalence: Target fraction of positives. A class with a nonzero fraction gets at least one image.
        max_size: Maximum size of the subset.
        rng: Random number generator.

    Returns:
        The indices of the sampled positives, followed by those of the negatives.
    """
    positives = rng.permutation(np.flatnonzero(labels == POSITIVE_LABEL))
    negatives = rng.permutation(np.flatnonzero(labels == NEGATIVE_LABEL))
    has_positives, has_negatives = prevalence > 0, prevalence < 1
    size: float = max_size
    if has_positives:
        size = min(size, len(positives) / prevalence)
    if has_negatives:
        size = min(size, len(negatives) / (1 - prevalence))
    positive_count = max(round(size * prevalence), int(has_positives))
    negative_count = max(round(size) - positive_count, int(has_negatives))
    return np.concatenate([positives[:positive_count], negatives[:negative_count]])


def find_largest_box(image_set: LabeledImageSet, concept: LabeledConcept, image_index: int) -> list[float]:
    """Find the concept's ground-truth box with the largest area in an image.

    Args:
        image_set: The images and their labels.
        concept: A concept that has a box in the image.
        image_index: Index into `image_set.files`.

    Returns:
        The box's left, top, right and bottom edges, as fractions of the image size.
    """
    boxes = _get_relative_boxes(image_set, concept, image_index)
    return max(boxes, key=lambda box: (box[2] - box[0]) * (box[3] - box[1]))


def _get_relative_boxes(image_set: LabeledImageSet, concept: LabeledConcept, image_index: int) -> list[list[float]]:
    image_size = read_image_size(str(image_set.files[image_index]))
    return [convert_bbox(bbox, image_size, "coco") for bbox in concept.boxes[image_index]]


def _contains_center(target_box: list[float], predicted_box: list[float]) -> bool:
    left, top, right, bottom = target_box
    center_x = (predicted_box[0] + predicted_box[2]) / 2
    center_y = (predicted_box[1] + predicted_box[3]) / 2
    return left <= center_x <= right and top <= center_y <= bottom
