"""Estimating a concept's precision and recall in a library from a small sample that the user labels.

A hit is a predicted positive. The statistics are in `latentlang.metrics.precision_estimation`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from latentlang.cache.frozen_encoder import compute_fingerprint
from latentlang.metrics.precision_estimation import (
    CredibleInterval,
    compute_credible_interval,
    sample_false_negative_counts,
    sample_true_positive_counts,
    select_sample,
)
from latentlang.models.few_shot.concept import Concept, get_label_overrides, resolve_concept

from .concept_spec import ConceptSource
from .library import Library, Query

MIN_SAMPLE_SIZE = 10
MAX_SAMPLE_SIZE = 2000


@dataclass
class PrecisionRecallEstimate:
    """Estimates with 90% credible intervals. Duplicates count once, and the concept's own examples are excluded.

    Attributes:
        precision: The fraction of hits that are true positives, or None if there are no hits.
        missed: The number of false negatives.
        recall: The fraction of positives that are hits, or None if the sample has no positive label.
        match_count: The number of hits in the library.
        image_count: The number of images from which the sample was drawn.
        label_count: The size of the sample.
        concept_checksum: The concept's `compute_concept_checksum`.
    """

    precision: CredibleInterval | None
    missed: CredibleInterval
    recall: CredibleInterval | None
    match_count: int
    image_count: int
    label_count: int
    concept_checksum: str

    def format_sentences(self) -> list[str]:
        """Describe the estimate for the terminal or a model card.

        Returns:
            A heading, and one sentence per defined quantity.
        """
        sentences = [f"From {self.label_count} marks among {self.image_count:,} images:"]
        if self.precision:
            sentences.append(f"{_format_interval(self.precision, '.0%')} of the {self.match_count:,} hits are right.")
        else:
            sentences.append("There are no hits.")
        sentences.append(f"{_format_interval(self.missed, ',.0f')} of the other images fit, and were missed.")
        if self.precision and self.recall:
            sentences.append(f"{_format_interval(self.recall, '.0%')} of all that fit were found.")
        return sentences

    def to_dict(self) -> dict[str, Any]:
        """Serialize the estimate.

        Returns:
            The object that `latentlang trust --json` prints, and that `load` reads.
        """
        return {
            "precision": self.precision and _serialize_interval(self.precision),
            "missed": _serialize_interval(self.missed),
            "recall": self.recall and _serialize_interval(self.recall),
            "hits": self.match_count,
            "images": self.image_count,
            "marks": self.label_count,
            "concept": self.concept_checksum,
        }

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a saved estimate.

        Args:
            path: A JSON file with the result of `to_dict`.

        Returns:
            The estimate.
        """
        try:
            saved = json.loads(path.read_bytes())
            return cls(
                precision=saved["precision"] and _parse_interval(saved["precision"]),
                missed=_parse_interval(saved["missed"]),
                recall=saved["recall"] and _parse_interval(saved["recall"]),
                match_count=saved["hits"],
                image_count=saved["images"],
                label_count=saved["marks"],
                concept_checksum=saved["concept"],
            )
        except ValueError, KeyError, TypeError:
            raise ValueError(f"{path}: this is not an estimate, as `latentlang trust --json` prints it") from None


def _format_interval(interval: CredibleInterval, format_spec: str) -> str:
    value, low, high = (format(number, format_spec) for number in interval)
    return value if low == high else f"About {value} ({low} to {high})"


def _serialize_interval(interval: CredibleInterval) -> dict[str, float]:
    return {"value": interval.value, "low": interval.low, "high": interval.high}


def _parse_interval(saved: dict[str, float]) -> CredibleInterval:
    return CredibleInterval(saved["value"], saved["low"], saved["high"])


def compute_concept_checksum(concept: Concept) -> str:
    """Hash the description, annotations and fitted tensors of a concept.

    Args:
        concept: A binary concept.

    Returns:
        A checksum that changes when the concept is refitted, and not when it is renamed.
    """
    overrides = get_label_overrides(concept.annotations)
    labels = sorted((digest.hex(), is_positive) for digest, is_positive in overrides.items())
    tensors = [concept.fitted[name] for name in sorted(concept.fitted)]
    return compute_fingerprint([concept.user_description, labels], tensors)


@dataclass
class AnnotationSample:
    """A sample of images for the user to label.

    Attributes:
        queries: The sampled images, shuffled so that their order does not reveal the predictions.
        log_odds: The predicted log odds of every image in the population, of shape `(image_count,)`.
        sampled_indices: The index in `log_odds` of each query, of shape `(sample_size,)`.
        concept_checksum: The concept's `compute_concept_checksum`.
    """

    queries: list[Query]
    log_odds: np.ndarray = field(repr=False)
    sampled_indices: np.ndarray = field(repr=False)
    concept_checksum: str = field(repr=False)

    @classmethod
    def draw(
        cls, queries: Sequence[Query], log_odds: np.ndarray, size: int, seed: int, concept_checksum: str = ""
    ) -> Self:
        """Draw a sample that is stratified into hits and other images.

        Args:
            queries: The population.
            log_odds: The predicted log odds of each query, of shape `(image_count,)`.
            size: The maximum number of images.
            seed: The random seed.
            concept_checksum: The checksum of the concept that predicted `log_odds`.

        Returns:
            The sample.
        """
        sampled_indices = select_sample(log_odds, size, np.random.default_rng(seed))
        return cls([queries[index] for index in sampled_indices], log_odds, sampled_indices, concept_checksum)

    @property
    def match_count(self) -> int:
        """The number of predicted positives in the population."""
        return int((self.log_odds > 0).sum())

    def estimate(self, marks: Mapping[Query, bool]) -> PrecisionRecallEstimate:
        """Estimate precision, false negatives and recall from the user's labels.

        Args:
            marks: The true label of every query. Omitting difficult images would bias the estimate.

        Returns:
            The estimate. The same labels give the same result.
        """
        if unknown_queries := marks.keys() - set(self.queries):
            raise ValueError(f"marks has the key {min(unknown_queries, key=str)!r}, which is not in this sample")
        unlabeled_queries = [query for query in self.queries if marks.get(query) not in (True, False)]
        if unlabeled_queries:
            raise ValueError(
                f"{len(unlabeled_queries)} of the sample's images have no True or False in marks, "
                f"such as {unlabeled_queries[0]!r}"
            )
        labels = np.array([marks[query] for query in self.queries], bool)
        is_hit = self.log_odds[self.sampled_indices] > 0
        rng = np.random.default_rng(0)
        true_positives = sample_true_positive_counts(self.match_count, labels[is_hit], rng)
        false_negatives = sample_false_negative_counts(self.log_odds, self.sampled_indices, labels, rng)
        positives = true_positives + false_negatives
        return PrecisionRecallEstimate(
            precision=compute_credible_interval(true_positives / self.match_count) if self.match_count else None,
            missed=compute_credible_interval(false_negatives),
            recall=compute_credible_interval(true_positives / positives) if labels.any() else None,
            match_count=self.match_count,
            image_count=len(self.log_odds),
            label_count=len(labels),
            concept_checksum=self.concept_checksum,
        )


def validate_sample_arguments(concept: Concept, size: int) -> None:
    """Raise `ValueError` unless `concept` is binary and `size` is within the limits.

    Args:
        concept: The concept to evaluate.
        size: The requested number of images.
    """
    if not MIN_SAMPLE_SIZE <= size <= MAX_SAMPLE_SIZE:
        raise ValueError(f"size must be from {MIN_SAMPLE_SIZE} to {MAX_SAMPLE_SIZE:,}, not {size}")
    if concept.class_names:
        raise ValueError("A sample requires a binary concept. For classes, see the cross-validated expected_accuracy")


def draw_sample(library: Library, concept: ConceptSource, size: int = 40, seed: int = 0) -> AnnotationSample:
    """Draw images to label, from which a concept's precision and recall are estimated.

    Args:
        library: The population. Duplicates count once, and the concept's own examples are excluded.
        concept: A binary concept, or its path.
        size: The maximum number of images, from 10 to 2,000.
        seed: The random seed.

    Returns:
        The sample. It depends only on the arguments and the images' content, not on their paths or order.
    """
    concept = resolve_concept(concept)
    validate_sample_arguments(concept, size)
    fitted_concept = library.fit_concept(concept)
    tags = library.tag({"sampled": fitted_concept})
    label_overrides = get_label_overrides(fitted_concept.annotations)
    index_by_digest = {digest: index for index, digest in enumerate(tags.digests)}
    indices = [index for digest, index in sorted(index_by_digest.items()) if digest not in label_overrides]
    if not indices:
        raise ValueError("Every image is an example of the concept, so none is left to sample")
    queries = [tags.queries[index] for index in indices]
    log_odds = tags.predictions.scores[indices, 0].logit().numpy()
    return AnnotationSample.draw(queries, log_odds, size, seed, compute_concept_checksum(concept))
