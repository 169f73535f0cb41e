"""Fitting a binary concept: a description and examples give a prior logit, and logistic regression corrects it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn import functional as F

from latentlang.models.image_classifier.scoring import MAX_PRIOR_SCORE, Description, PhraseScorer, PriorScorer

from .background import BackgroundPrior
from .classifier import LinearClassifier
from .example_prior import ExamplePrior, fit_example_prior
from .interpreter import PhraseIndex
from .quality import estimate_error_ratio, estimate_logit_scale
from .solvers import LogisticSolution, RidgeRegression, solve_logistic_regression
from .training_set import TrainingSet

DESCRIPTION_COLUMN = -2  # of the example prior's scorer
EXCLUSION_ONLY_LOGIT = 4.0  # the prior of a concept that has only exclusions and negatives
# These change with the pair count, which is the number of labels of the rarer class after its first.
DESCRIPTION_HALF_LIFE = 6
PRIOR_HALF_LIFE = 30
FEATURE_VARIANCE, INTERCEPT_VARIANCE = 20.0, 0.3
ANCHOR_WEIGHT = 0.3
# A label's weight grows with the logit by which the prior contradicts it, so that any prior can be corrected.
PRIOR_ERROR_WEIGHT, MIN_PRIOR_ERROR = 0.7, 2.0

SCORE_VARIANCE = 0.1
STATISTICS_SHARE, STATISTICS_HALF_COUNT = 0.3, 10
POSITIVE_WEIGHT = 2.0  # a false negative costs more than a false positive, which puts the threshold near the best F1
PSEUDO_LABEL_WEIGHT, PSEUDO_LABEL_SCALE = 0.2, 2.0
SELF_TRAINING_ROUNDS = 2
MAX_SELF_TRAINING_LABELS = 1000
# With few labels of both classes the fit is overconfident, so the prior on the scale of its logits is below 1.
LOGIT_SCALE_DISCOUNT, LOGIT_SCALE_HALF_LIFE, LOGIT_SCALE_LOG_STD = 0.55, 60, 0.3
NEGATIVE_HALF_COUNT = 3
FIRST_STEP_COUNT, LATER_STEP_COUNT = 6, 2


class BinaryFit(NamedTuple):
    """The result of `fit_binary`."""

    classifier: LinearClassifier
    held_out_logits: torch.Tensor  # (label_count,): each predicted from the other labels
    example_prior: ExamplePrior | None  # None without positives
    error_ratio: float  # see `estimate_error_ratio`


def fit_binary(
    training_set: TrainingSet,
    description: Description,
    exclusions: list[PhraseScorer],
    background_prior: BackgroundPrior,
    phrase_index: PhraseIndex,
    may_be_unrelated: bool = False,
) -> BinaryFit:
    """Fit a binary concept.

    Args:
        training_set: Its targets are 1 or 0. It may have no labels.
        description: What a match must show. It may be empty.
        exclusions: What a match must not show.
        background_prior: Statistics of photographs in general.
        phrase_index: The interpreter and its vocabulary.
        may_be_unrelated: Whether to test that the positives share anything.

    Returns:
        The classifier, and its cross-validated predictions.
    """
    labeled, no_regions, width = training_set.labeled, phrase_index.basis.T[:0], background_prior.width
    classifier = LinearClassifier.from_description(
        PriorScorer.build([description] if description else [], no_regions, width),
        exclusion_scorer=PriorScorer.build([[clause] for clause in exclusions], no_regions, width),
        box_probes=description[0].patch_vectors if description else torch.zeros_like(phrase_index.basis.T[:1]),
    )
    if not len(labeled):
        return BinaryFit(classifier, no_regions.new_zeros(0), None, 1.0)

    features = training_set.scaler.transform(training_set.rows.images)
    prior = None
    if labeled.targets.any():
        may_be_unrelated = may_be_unrelated and not description
        prior = fit_example_prior(training_set, features, description, background_prior, phrase_index, may_be_unrelated)
        classifier = replace(classifier, prior_scorer=prior.scorer, prior_bounds=prior.scorer_bounds)
        if not description:
            classifier.box_probes = prior.scorer.region_probes
    scores = prior.row_scores if prior else classifier.prior_scorer.compute_scores(training_set.rows.images)
    scores = scores.clamp(*classifier.prior_bounds)
    weight, row_logits = _fit_weight(training_set, features, scores, prior, bool(description))
    held_out_logits, unlabeled_logits = row_logits[: len(labeled)], row_logits[training_set.unlabeled_rows]
    logit_scale = _estimate_binary_logit_scale(held_out_logits, labeled.targets)
    error_ratio = estimate_error_ratio(_to_class_logits(held_out_logits), _to_class_logits(unlabeled_logits))

    feature_weight, prior_weight = (logit_scale * weight[None]).tensor_split([features.shape[1]], 1)
    classifier = replace(
        classifier,
        weight=training_set.scaler.unscale_weights(feature_weight),
        prior_weight=prior_weight,
        center=training_set.scaler.center,
        squared_radius=training_set.scaler.squared_radius,
    )
    is_excluded = (classifier.exclusion_scorer.compute_scores(labeled.images) > 0).any(1)
    return BinaryFit(classifier, held_out_logits.masked_fill(is_excluded, -MAX_PRIOR_SCORE), prior, error_ratio)


def _fit_weight(
    training_set: TrainingSet,
    features: torch.Tensor,
    scores: torch.Tensor,
    prior: ExamplePrior | None,
    has_description: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weights on `features` and `scores` together, and the held-out logit of each row."""
    targets = training_set.labeled.targets.float()
    pair_count = max(0, int(min(targets.sum(), (1 - targets).sum())) - 1)
    inputs = torch.cat([features, scores], 1)
    intercept_column = features.shape[1] - 1

    # The prior logit is `base_weight` on the inputs, plus `score_weights` on the standardized scores.
    base_weight = inputs.new_zeros(inputs.shape[1])
    if prior:
        description_share = prior.description_share * _compute_decay(pair_count, DESCRIPTION_HALF_LIFE)
        base_weight[DESCRIPTION_COLUMN] = description_share
        base_weight[intercept_column] = (1 - description_share) * prior.logit_bias
        score_weights, score_coefficients = (1 - description_share) * prior.logit_weights, prior.coefficients
        z_scores = (inputs @ score_coefficients.T).index_copy(0, prior.example_rows, prior.held_out_scores)
    else:
        # The last input is the description's logit, or else the constant feature.
        base_weight[-1] = 1 if has_description else EXCLUSION_ONLY_LOGIT
        score_weights, score_coefficients, z_scores = base_weight[:0], inputs[:0], inputs[:, :0]
    prior_strength = _compute_decay(pair_count, PRIOR_HALF_LIFE)
    offsets = prior_strength * (inputs @ base_weight + z_scores @ score_weights)

    background_count = len(training_set.unlabeled) + int((1 - targets).sum())
    statistics_share = STATISTICS_SHARE * (1 - _compute_decay(background_count, STATISTICS_HALF_COUNT))
    weight_stds = training_set.scaler.get_weight_stds(
        FEATURE_VARIANCE + pair_count, statistics_share, intercept_variance=INTERCEPT_VARIANCE + pair_count
    )
    weight_stds = F.pad(weight_stds, (0, len(score_weights)), value=SCORE_VARIANCE**0.5)
    design = torch.cat([features, z_scores], 1).mul_(weight_stds)
    correction, held_out_logits = _fit_correction(design, offsets, targets, training_set.rows.counts, pair_count)

    feature_correction, score_correction = (weight_stds * correction).tensor_split([features.shape[1]])
    weight = prior_strength * base_weight + (prior_strength * score_weights + score_correction) @ score_coefficients
    return weight + F.pad(feature_correction, (0, scores.shape[1])), held_out_logits


def _fit_correction(
    design: torch.Tensor, offsets: torch.Tensor, targets: torch.Tensor, counts: torch.Tensor, pair_count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weights on `design`, and the held-out logit of each row. The first rows are the labels.

    The other rows are pseudo-labeled. At first their targets are the prior's, so that one negative cannot remove what
    the other matches share. Then each row takes its own leave-one-out prediction. The held-out logits are from the
    first fit, in which no pseudo-label depends on the labels.
    """
    label_count, ridge = len(targets), RidgeRegression(design)
    prior_errors = ((1 - 2 * targets) * offsets[:label_count] - MIN_PRIOR_ERROR).clamp(min=0)
    label_weights = 1 + (POSITIVE_WEIGHT - 1) * targets + PRIOR_ERROR_WEIGHT / (1 + pair_count) * prior_errors

    def fit_round(
        pseudo_logits: torch.Tensor, pseudo_weight: float, initial_logits: torch.Tensor, step_count: int
    ) -> LogisticSolution:
        all_targets = torch.cat([targets, torch.sigmoid(PSEUDO_LABEL_SCALE * pseudo_logits[label_count:])])
        sample_weights = torch.cat([label_weights, pseudo_weight * counts[label_count:]])
        return solve_logistic_regression(ridge, offsets, all_targets, sample_weights, initial_logits, step_count)

    solution = fit_round(offsets, ANCHOR_WEIGHT / (1 + pair_count) ** 2, offsets, FIRST_STEP_COUNT)
    held_out_logits = solution.held_out_logits
    if targets.any() and label_count <= MAX_SELF_TRAINING_LABELS:
        for _ in range(SELF_TRAINING_ROUNDS):
            solution = fit_round(solution.held_out_logits, PSEUDO_LABEL_WEIGHT, solution.logits, LATER_STEP_COUNT)
    return solution.coefficients @ design, held_out_logits


def _estimate_binary_logit_scale(held_out_logits: torch.Tensor, targets: torch.Tensor) -> float:
    """Return the factor that calibrates the logits. It changes no ranking, and no label."""
    negative_count = int((targets == 0).sum())
    if negative_count in (0, len(targets)):
        return 1.0
    negative_share = 1 - _compute_decay(negative_count - 1, NEGATIVE_HALF_COUNT)
    prior_median = 1 - LOGIT_SCALE_DISCOUNT * negative_share * _compute_decay(len(targets), LOGIT_SCALE_HALF_LIFE)
    if negative_count <= NEGATIVE_HALF_COUNT:  # the first negatives are usually the prior's worst errors
        return prior_median
    return float(estimate_logit_scale(_to_class_logits(held_out_logits), targets, prior_median, LOGIT_SCALE_LOG_STD))


def _to_class_logits(logits: torch.Tensor) -> torch.Tensor:
    return F.pad(logits[:, None], (1, 0))


def _compute_decay(count: int, half_life: int) -> float:
    """Return 1 at a `count` of 0, and 0.5 at `half_life`."""
    return half_life / (half_life + count)
