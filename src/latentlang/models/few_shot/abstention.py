"""Post-processing of few-shot logits: abstention, confidence scaling and the user's label overrides."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from latentlang.models.common.layers import fit_logistic_regression

MAX_LOGIT = 30.0  # represents certainty
MAX_SCALED_SHOTS = 3  # logits are scaled down for support sets up to this size
_CORRELATION_SHRINKAGE = 0.1  # added to the eigenvalues of the traits' correlation matrix
_RADIUS_MARGIN = 2.0  # the out-of-distribution radius, as a multiple of the 99.9th percentile of held-out distances
_FALSE_ABSTENTION_RATE = 0.002  # the fraction of real support sets whose fit is below the threshold
_SMALL_SAMPLE_SIZE = 20  # a threshold that is fitted on this many samples is made twice as lenient


class AbstentionReason(IntEnum):
    """The reason why a model makes no prediction. `NONE` means that it makes one."""

    NONE = 0
    SUPPORT_OUT_OF_DISTRIBUTION = 1
    NO_DESCRIPTION = 2
    QUERY_OUT_OF_DISTRIBUTION = 3
    NO_DIFFERENCE = 4


ABSTENTION_MESSAGES = {
    AbstentionReason.SUPPORT_OUT_OF_DISTRIBUTION: "An example is unlike the images that this model was trained on",
    AbstentionReason.NO_DESCRIPTION: "These examples share nothing that the model can name",
    AbstentionReason.QUERY_OUT_OF_DISTRIBUTION: "This image is unlike the images that this model was trained on",
    AbstentionReason.NO_DIFFERENCE: "No phrase is true of more of these images than of the others, by more than chance",
}


class ScoreOutput(NamedTuple):
    """The scores of queries against each row of a concept.

    Attributes:
        logits: Log odds of a match, of shape (rows, queries). 0 where the model abstains.
        reasons: The `AbstentionReason` of each logit, of shape (rows, queries).
        boxes: Localization boxes of shape (rows, queries, 4), if the model computes them.
    """

    logits: torch.Tensor
    reasons: torch.Tensor
    boxes: torch.Tensor | None = None

    @classmethod
    def from_logits(cls, logits: torch.Tensor, boxes: torch.Tensor | None = None) -> ScoreOutput:
        """Create the output of a model that never abstains.

        Args:
            logits: Log odds of shape (rows, queries).
            boxes: Localization boxes of shape (rows, queries, 4).

        Returns:
            An output whose `reasons` are all `NONE`.
        """
        return cls(logits, torch.zeros_like(logits, dtype=torch.long), boxes)

    @classmethod
    def concatenate(cls, outputs: list[ScoreOutput]) -> ScoreOutput:
        """Concatenate outputs along the query dimension.

        Args:
            outputs: One or more outputs with the same rows.

        Returns:
            One output, on the CPU.
        """
        boxes = [output.boxes for output in outputs if output.boxes is not None]
        return cls(
            logits=torch.cat([output.logits for output in outputs], 1).cpu(),
            reasons=torch.cat([output.reasons for output in outputs], 1).cpu(),
            boxes=torch.cat(boxes, 1).cpu() if boxes else None,
        )

    def select_queries(self, indices: torch.Tensor) -> ScoreOutput:
        """Select or reorder queries.

        Args:
            indices: Indices along the query dimension.

        Returns:
            The scores of those queries.
        """
        boxes = None if self.boxes is None else self.boxes[:, indices]
        return ScoreOutput(self.logits[:, indices], self.reasons[:, indices], boxes)


def apply_label_overrides(
    output: ScoreOutput, overrides: Sequence[dict[bytes, bool]], digests: Sequence[Sequence[bytes]]
) -> ScoreOutput:
    """Set the logit of each query that the user labelled to `MAX_LOGIT` or its negative, unless the model abstains.

    Args:
        output: Scores of shape (rows, queries).
        overrides: For each row, whether an image is positive, by content hash.
        digests: For each row, the content hash of each query.

    Returns:
        The updated scores.
    """
    rows, columns, override_logits = [], [], []
    for row, (label_by_digest, row_digests) in enumerate(zip(overrides, digests, strict=True)):
        if not label_by_digest:
            continue
        for column, digest in enumerate(row_digests):
            if digest in label_by_digest:
                rows.append(row)
                columns.append(column)
                override_logits.append(MAX_LOGIT if label_by_digest[digest] else -MAX_LOGIT)
    if not rows:
        return output
    logits = output.logits.index_put((torch.tensor(rows), torch.tensor(columns)), torch.tensor(override_logits))
    return output._replace(logits=logits.where(output.reasons == int(AbstentionReason.NONE), output.logits))


class ConfidenceScaling(NamedTuple):
    """A monotonic, sign-preserving calibration of each concept's logits.

    Attributes:
        scale: The factor on the logits, of shape (concepts,).
        max_logit: The bound that the absolute logits approach asymptotically, of shape (concepts,).
    """

    scale: torch.Tensor
    max_logit: torch.Tensor

    def scale_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Scale logits, and saturate them at `max_logit`.

        Args:
            logits: Log odds of shape (concepts, queries).

        Returns:
            Calibrated log odds of the same shape.
        """
        max_logit = self.max_logit[:, None]
        scaled_logits = logits * self.scale[:, None]
        return scaled_logits * max_logit / torch.hypot(scaled_logits, max_logit)


class AbstentionHead(nn.Module):
    """Out-of-distribution detection and confidence calibration, fitted after training without query labels.

    An image's "traits" are the vector from `ConceptModel.traits`. The "fit" of a support set is the score from
    `ConceptModel.examples_fit`. A support set is "coherent" if its images share a concept.

    Args:
        width: The number of traits.

    Attributes:
        mean: The mean traits of the training images.
        whitening: A matrix that maps the centered traits of in-distribution images into the unit ball.
        least_fit: The fit below which the model can abstain.
        belief: The bias and slope that map a fit to the log odds that the support set is coherent.
        sharpness: The logit scale for 1 to `MAX_SCALED_SHOTS` shots.
    """

    mean: torch.Tensor
    whitening: torch.Tensor
    least_fit: torch.Tensor
    belief: torch.Tensor
    sharpness: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        # The buffer names are checkpoint keys, and their order is hashed into concept fingerprints.
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whitening", torch.zeros(width, width))
        self.register_buffer("least_fit", torch.tensor(-1e4))
        self.register_buffer("belief", torch.tensor([MAX_LOGIT, 0]))
        self.register_buffer("sharpness", torch.ones(MAX_SCALED_SHOTS))

    def is_out_of_distribution(self, traits: torch.Tensor) -> torch.Tensor:
        """Threshold the Mahalanobis distance from the training images.

        Args:
            traits: Image traits of shape (..., width).

        Returns:
            A boolean tensor of shape (...).
        """
        return self._compute_distances(traits) > 1

    def compute_confidence_scaling(self, fit_scores: torch.Tensor, shot_counts: torch.Tensor) -> ConfidenceScaling:
        """Compute the calibration of each concept from its support set.

        Args:
            fit_scores: The fit of each support set, of shape (concepts,).
            shot_counts: The size of each support set, of shape (concepts,).

        Returns:
            A scaling that reduces confidence for small or incoherent support sets.
        """
        bias, slope = self.belief.float()
        scale_by_shot_count = F.pad(self.sharpness.float(), (1, 1), value=1)
        scale = scale_by_shot_count[shot_counts.clamp(max=MAX_SCALED_SHOTS + 1)]
        coherence_logits = (bias + slope * fit_scores).where(shot_counts > 1, MAX_LOGIT)
        # An incoherent support set leaves a query at even odds. So if the set is coherent with probability p, the
        # confidence is at most (1 + p) / 2, whose odds are 1 + 2 p / (1 - p).
        max_logit = (2 * coherence_logits.clamp(-3, MAX_LOGIT).exp()).log1p()
        return ConfidenceScaling(scale, max_logit)

    def fit_distribution(self, traits: torch.Tensor, held_out_traits: torch.Tensor) -> None:
        """Fit `mean` and `whitening`.

        In high dimensions, the images that determine the covariance have smaller distances than new images, so the
        radius is fitted on held-out images.

        Args:
            traits: Traits that determine the mean and covariance, of shape (images, width).
            held_out_traits: Traits that determine the radius, of shape (images, width).
        """
        traits = traits.cpu().double()
        std = traits.std(0, correction=0)
        std += 0.01 * std.mean() + 1e-9
        standardized = (traits - traits.mean(0)) / std
        eigenvalues, eigenvectors = torch.linalg.eigh(standardized.T @ standardized / len(traits))
        whitening = eigenvectors * (eigenvalues + _CORRELATION_SHRINKAGE).rsqrt() @ eigenvectors.T
        self.mean.copy_(traits.mean(0).float())
        self.whitening.copy_((whitening / std[:, None]).float())

        distance_quantile = float(self._compute_distances(held_out_traits).cpu().quantile(0.999).clamp(min=1))
        self.whitening /= _RADIUS_MARGIN * distance_quantile * (1 + _SMALL_SAMPLE_SIZE / len(held_out_traits))

    def fit_coherence(self, real_scores: torch.Tensor, unrelated_scores: torch.Tensor) -> None:
        """Fit `least_fit`, and the logistic regression `belief`.

        Args:
            real_scores: The fit of real support sets, of shape (sets,).
            unrelated_scores: The fit of sets of unrelated images, of shape (sets,).
        """
        real_scores, unrelated_scores = real_scores.float().cpu(), unrelated_scores.float().cpu()
        low_quantile = real_scores.quantile(_FALSE_ABSTENTION_RATE)
        margin = (real_scores.median() - low_quantile + 1) * _SMALL_SAMPLE_SIZE / len(real_scores)
        self.least_fit.fill_(float(low_quantile - margin))

        scores = torch.cat([real_scores, unrelated_scores]).clamp(min=float(self.least_fit))
        design_matrix = F.pad(scores[:, None], (1, 0), value=1)
        is_real = torch.arange(len(scores)) < len(real_scores)
        self.belief.copy_(fit_logistic_regression(design_matrix, is_real, torch.zeros(2)))

    def fit_logit_scale(self, shot_count: int, logits: torch.Tensor) -> None:
        """Fit the entry of `sharpness` for one support size, by temperature scaling.

        Args:
            shot_count: The support size, from 1 to `MAX_SCALED_SHOTS`.
            logits: The logits of a held-out support image and of an unrelated image, of shape (episodes, 2).
        """
        labels = torch.tensor([1.0, 0]).repeat(len(logits))
        scale = fit_logistic_regression(logits.reshape(-1, 1), labels, torch.ones(1))
        self.sharpness[shot_count - 1] = float(scale.clamp(0.05, 1))

    def _compute_distances(self, traits: torch.Tensor) -> torch.Tensor:
        return ((traits.float() - self.mean.float()) @ self.whitening.float()).norm(dim=-1)
