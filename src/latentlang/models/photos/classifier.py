"""The fitted classifier of a binary or multiclass concept. It scores each image independently of all others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from latentlang.models.image_classifier.scoring import MAX_PRIOR_SCORE, LinearScorer, PriorScorer, squash_logits

from .image_features import PATCH_COUNT, ImageFeatures, convert_patch_scores_to_boxes

# The keys in concept files, each mapped to the attribute that it is loaded into.
_CLASSIFIER_ATTRIBUTES = {
    "weight": "weight",
    "prior_weight": "prior_weight",
    "prior_bounds": "prior_bounds",
    "class_output_count": "class_output_count",
    "class_prior_weight": "class_prior_weight",
    "center": "center",
    "squared_radius": "squared_radius",
    "box_probes": "box_probes",
    "box_probe_classes": "box_probe_classes",
}
_SCORER_PREFIXES = {"prior_scorer/": "prior_scorer", "exclusion_scorer/": "exclusion_scorer"}
_SCORER_ATTRIBUTES = {
    "phrase_vectors": "phrase_vectors",
    "phrase_cell_vectors": "phrase_patch_vectors",
    "phrase_weights": "phrase_weights",
    "phrase_offsets": "phrase_offsets",
    "phrase_clauses": "phrase_clauses",
    "clause_descriptions": "clause_descriptions",
    "region_probes": "region_probes",
}


@dataclass
class LinearClassifier(LinearScorer):
    """A `LinearScorer` of cached features, which also localizes matches and is saved in a concept's file."""

    class_output_count: torch.Tensor  # the number of classes, and one more for any negatives. 0 for a binary concept
    box_probes: torch.Tensor  # (M, patch_width): they localize a match, and change no score
    box_probe_classes: torch.Tensor  # (M,): every class has at least one

    @classmethod
    def from_description(
        cls, prior_scorer: PriorScorer, exclusion_scorer: PriorScorer, box_probes: torch.Tensor
    ) -> Self:
        """Build a zero-shot binary classifier.

        Args:
            prior_scorer: Has one score, which becomes the logit. With no score, every image matches.
            exclusion_scorer: The descriptions that a match must not satisfy.
            box_probes: Shape (M, patch_width).

        Returns:
            The classifier.
        """
        score_count = prior_scorer.clause_descriptions.shape[1]
        return cls(
            weight=box_probes.new_full((1, 1), 0 if score_count else MAX_PRIOR_SCORE),
            prior_weight=box_probes.new_ones(1, score_count),
            prior_bounds=box_probes.new_tensor([[-MAX_PRIOR_SCORE], [MAX_PRIOR_SCORE]]).repeat(1, score_count),
            class_output_count=torch.tensor(0),
            class_prior_weight=box_probes.new_zeros(()),
            center=box_probes.new_zeros(0),
            squared_radius=box_probes.new_zeros(()),
            box_probes=box_probes,
            box_probe_classes=box_probes.new_zeros(len(box_probes), dtype=torch.long),
            prior_scorer=prior_scorer,
            exclusion_scorer=exclusion_scorer,
        )

    @property
    def class_count(self) -> int:
        """The number of classes, or 1 for a binary concept."""
        return int(self.box_probe_classes.max()) + 1

    def compute_logits(self, images: ImageFeatures) -> torch.Tensor:
        """Compute the log odds of each class, or of the binary concept, against no match.

        Args:
            images: Features of N images.

        Returns:
            Logits of shape (class_count, N). A binary concept matches where its logit is positive.
        """
        return self.compute_log_odds(images, self.class_count, int(self.class_output_count)).T

    def compute_upper_bounds(self, images: ImageFeatures) -> torch.Tensor:
        """Bound the logit of a binary concept, without reading the patch embeddings.

        Args:
            images: Features of N images, whose records may be truncated before the patch embeddings.

        Returns:
            Upper bounds of shape (N,).
        """
        max_prior_terms = (self.prior_weight[:, None] * self.prior_bounds).amax(1).sum(1)
        embedding_weight, statistics_weight, gate_weight, bias = self.weight.tensor_split([images.width, -2, -1], 1)
        # The gate is between 0 and 1, so the bound need not compute it.
        max_statistics_terms = (images.project_statistics(statistics_weight) + gate_weight.T).relu()
        outputs = images.compute_projection_upper_bounds(embedding_weight) + max_statistics_terms
        return squash_logits((outputs + bias.T + max_prior_terms).logsumexp(1))

    def compute_boxes(self, images: ImageFeatures, class_indices: torch.Tensor) -> torch.Tensor:
        """Localize a class in each image.

        Args:
            images: Features of N images.
            class_indices: The class to localize in each, of shape (N,).

        Returns:
            Left, top, right and bottom in [0, 1], of shape (N, 4).
        """
        best_patch_scores = self.weight.new_zeros(len(images), PATCH_COUNT)
        for class_index in class_indices.unique().tolist():
            is_member = class_indices == class_index
            probes = self.box_probes[self.box_probe_classes == class_index]
            patch_scores = images[is_member].compute_patch_scores(probes)
            best_probes = patch_scores.logsumexp(2).argmax(0)
            best_patch_scores[is_member] = patch_scores.take_along_dim(best_probes[None, :, None], 0)[0]
        return convert_patch_scores_to_boxes(best_patch_scores)

    def to_tensors(self) -> dict[str, torch.Tensor]:
        """Serialize the classifier.

        Returns:
            Every tensor, by its saved key.
        """
        tensors = {key: getattr(self, attribute) for key, attribute in _CLASSIFIER_ATTRIBUTES.items()}
        for prefix, scorer_attribute in _SCORER_PREFIXES.items():
            scorer = getattr(self, scorer_attribute)
            tensors |= {prefix + key: getattr(scorer, attribute) for key, attribute in _SCORER_ATTRIBUTES.items()}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> Self:
        """Deserialize a classifier.

        Args:
            tensors: The output of `to_tensors`.

        Returns:
            The classifier.
        """
        arguments: dict[str, Any] = {attribute: tensors[key] for key, attribute in _CLASSIFIER_ATTRIBUTES.items()}
        for prefix, scorer_attribute in _SCORER_PREFIXES.items():
            scorer_arguments = {attribute: tensors[prefix + key] for key, attribute in _SCORER_ATTRIBUTES.items()}
            arguments[scorer_attribute] = PriorScorer(**scorer_arguments)
        return cls(**arguments)
