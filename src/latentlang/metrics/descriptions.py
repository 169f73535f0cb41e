"""Metrics of generated descriptions."""

from typing import Any, ClassVar, override

import numpy as np
from datasets import Value
from sacrebleu.metrics.bleu import BLEU

from latentlang.data.shapeworld.builder import parse_scenes
from latentlang.data.shapeworld.concepts import SpatialConcept

from .classification import OfflineMetric

_TEXT_FEATURES = {"predictions": Value("string"), "references": Value("string")}


class Bleu(OfflineMetric):
    """Corpus BLEU of unigrams alone and of bigrams alone: the clipped precision times the brevity penalty."""

    input_features: ClassVar[dict[str, Any]] = _TEXT_FEATURES

    @override
    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        # The zh tokenizer splits Chinese into characters, and other text as the default tokenizer does.
        scorer = BLEU(lowercase=True, force=True, tokenize="zh", smooth_method="none", max_ngram_order=2)
        bleu = scorer.corpus_score(list(predictions), [list(references)])
        return {f"bleu_{order}": bleu.bp * precision / 100 for order, precision in enumerate(bleu.precisions, 1)}


class ShapeWorldDescriptions(OfflineMetric):
    """The fractions of ShapeWorld descriptions that pass each of three checks.

    - `well_formed`: the description parses.
    - `same_meaning`: it equals the reference, or the reference with its relation reversed.
    - `true_of_support`: it is true of every support image. This needs the keyword `support_scenes`.
    """

    input_features: ClassVar[dict[str, Any]] = _TEXT_FEATURES

    @override
    def _compute(
        self, predictions: list[str], references: list[str], support_scenes: list[Any] | None = None
    ) -> dict[str, float]:
        predicted_concepts = [SpatialConcept.parse(text) for text in predictions]
        reference_concepts = [SpatialConcept.parse(text) for text in references]
        checks = {
            "well_formed": [concept is not None for concept in predicted_concepts],
            "same_meaning": [
                bool(predicted and reference and predicted.canonical_form == reference.canonical_form)
                for predicted, reference in zip(predicted_concepts, reference_concepts, strict=True)
            ],
        }
        if support_scenes:
            checks["true_of_support"] = [
                bool(concept and concept.match_scenes(parse_scenes(scenes)).all())
                for concept, scenes in zip(predicted_concepts, support_scenes, strict=True)
            ]
        return {name: float(np.mean(outcomes)) for name, outcomes in checks.items()}
