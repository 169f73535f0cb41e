"""Fast rescoring of a library after a label changes, for classes of the model for photographs.

The scores of the class names depend on each image's patches, which are three quarters of its features, and no label of
a whole image changes them. With those scores cached, a refitted classifier reads only the start of each record.
"""

from dataclasses import dataclass, replace

import torch

from latentlang.cache.frozen_encoder import compute_fingerprint
from latentlang.models.few_shot.abstention import ScoreOutput, apply_label_overrides
from latentlang.models.few_shot.concept import Concept, get_label_overrides
from latentlang.models.few_shot.inputs import SCORING_BATCH_SIZE, EmbeddingSet
from latentlang.models.photos.image_features import ImageFeatures, get_record_size
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline


@dataclass
class _PrecomputedScorer:
    """The interface of a `PriorScorer`, for one batch whose scores of shape (N, P) are known."""

    scores: torch.Tensor

    @property
    def score_count(self) -> int:
        return self.scores.shape[1]

    def compute_scores(self, _images: ImageFeatures) -> torch.Tensor:
        return self.scores


class PriorScoreCache:
    """The prior scores of a set of images, for the classes that were scored last.

    Args:
        pipeline: The pipeline that scores.
        embedding_set: The images.
    """

    def __init__(self, pipeline: FewShotConceptPipeline, embedding_set: EmbeddingSet) -> None:
        self._pipeline = pipeline
        self._embedding_set = embedding_set
        self._batches_by_fingerprint: dict[str, list[torch.Tensor]] = {}  # at most one entry

    @staticmethod
    def supports_concept(concept: Concept) -> bool:
        """Check whether `score_images` accepts a concept.

        Args:
            concept: A fitted concept.

        Returns:
            Whether it has classes and a `LinearClassifier`. A binary concept's prior changes with every label.
        """
        return bool(concept.class_names and concept.classifiers)

    @torch.no_grad()
    def score_images(self, concept: Concept) -> ScoreOutput:
        """Score every image as the pipeline's `score_images` does, without localization boxes.

        Args:
            concept: A fitted concept for which `supports_concept` is true.

        Returns:
            Scores of shape (class_count, image_count), on the CPU.
        """
        [classifier] = concept.classifiers
        prefixes = self._embedding_set.iter_feature_prefixes(
            get_record_size(len(classifier.center)), SCORING_BATCH_SIZE
        )
        batch_logits = []
        for records, scores in zip(prefixes, self._get_score_batches(concept), strict=True):
            batch_classifier = replace(classifier, prior_scorer=_PrecomputedScorer(scores))
            batch_logits.append(batch_classifier.compute_logits(self._to_features(records, concept)))
        logits = torch.cat(batch_logits, 1).cpu()

        row_by_digest = self._embedding_set.row_by_digest
        digests = [digest for digest in get_label_overrides(concept.annotations) if digest in row_by_digest]
        rows = self._embedding_set.get_rows(digests)
        overrides = [get_label_overrides(concept.annotations, label) for label in concept.row_labels]
        labeled_output = ScoreOutput.from_logits(logits[:, rows])
        logits[:, rows] = apply_label_overrides(labeled_output, overrides, [digests] * len(overrides)).logits
        return ScoreOutput.from_logits(logits)

    def _get_score_batches(self, concept: Concept) -> list[torch.Tensor]:
        scorer = concept.classifiers[0].prior_scorer
        tensors = [value for value in vars(scorer).values() if isinstance(value, torch.Tensor)]
        fingerprint = compute_fingerprint([list(tensor.shape) for tensor in tensors], tensors)
        batches = self._batches_by_fingerprint.get(fingerprint)
        if batches is None:
            row_batches = torch.arange(len(self._embedding_set)).split(SCORING_BATCH_SIZE)
            records = (self._embedding_set.load_embeddings(rows, copy=False) for rows in row_batches)
            batches = [scorer.compute_scores(self._to_features(batch, concept)) for batch in records]
            self._batches_by_fingerprint = {fingerprint: batches}
        return batches

    def _to_features(self, records: torch.Tensor, concept: Concept) -> ImageFeatures:
        return ImageFeatures(records.to(self._pipeline.device), len(concept.classifiers[0].center))
