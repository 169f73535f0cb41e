"""The prior logit of a binary concept, with its threshold, from the positive examples.

Five scores z_j are standardized on the background: the similarity to the mean example by global embedding and by token
statistics, the logits of the retrieved phrase and of the user's description, and the score of the shared region. The
effect size L_j is the mean of z_j over the examples, each held out from the others. With weights a_j that sum to 1,

    logit = LOGIT_SLOPE * (sum_j a_j z_j - threshold)

where `_compute_score_weights` gives a_j, and `_compute_threshold` the threshold. `binary.py` then corrects this logit.
A description alone has no fitted threshold: the interpreter's logit is calibrated. The constants were chosen by search
on simulated queries (see docs/results.md).
"""

from dataclasses import dataclass
from math import ceil

import torch
from torch.nn import functional as F

from latentlang.models.image_classifier.scoring import MAX_PRIOR_SCORE, Description, PriorScorer

from .background import SYNTHETIC_SAMPLE_WEIGHT, BackgroundPrior, BackgroundSample
from .image_features import ImageFeatures, convert_boxes_to_patch_scores
from .interpreter import PhraseIndex
from .retrieval import PhraseCandidates, fit_shared_region, retrieve_phrases
from .solvers import RidgeRegression
from .training_set import TrainingSet

MAX_EXAMPLES, MAX_REGION_EXAMPLES, MAX_BACKGROUND_NEGATIVES = 256, 16, 512
MIN_STATISTICS_BACKGROUND = 5  # real images, without which the token statistics cannot be standardized
WHITENING_WEIGHT = 0.1  # of each background image, in the ridge regression that whitens a similarity
SCORE_RANGE = 4.0  # in standard deviations. A score is clamped to this, or to its effect size if that is higher

EMBEDDING, STATISTICS, PHRASE, DESCRIPTION, REGION = range(5)
BASE_LOG_WEIGHTS = (0.45, -0.6, 0.2, 0.2, 0.45)
NARROW_STATISTICS_LOG_WEIGHT, MIN_STATISTICS_EFFECT_SIZE = 2.2, 0.3
SINGLE_EXAMPLE_EFFECT_SIZES = (2.6, 2.6, 2.0, 2.0, 1.0)
BOX_LOG_WEIGHTS = (2.5, 2.5, 1.5)  # added to the last three if the examples have boxes
EFFECT_SIZE_GAIN, PHRASE_LOGIT_GAIN = 2.2, 1.0
LOGIT_SLOPE = 3.0
THRESHOLD_OFFSET, THRESHOLD_SLOPE, SYNTHETIC_BACKGROUND_OFFSET = -0.45, 0.8, -1.2
TOP_IMAGE_COUNT, TOP_EXCESS_SLOPE = 5, 0.27
SINGLE_EXAMPLE_OFFSET, SINGLE_EXAMPLE_EXCESS_SLOPE = -0.45, 0.9
DESCRIPTION_SHARE_LOGIT, DESCRIPTION_GAP_GAIN, DESCRIPTION_NARROWNESS_PENALTY = 1.0, 1.1, 3.2

# An unlabeled image is a likely match if it is this fraction as similar to the examples as they are to each other.
LIKELY_MATCH_FRACTION = 0.9
MIN_LIKELY_MATCH_COUNT = 0.25  # the weight of such an image in the background
RARE_PREVALENCE = 0.2  # up to this fraction of likely matches, every unlabeled image has full weight
MAX_UNRELATED_COUNT, MAX_UNRELATED_COSINE, MAX_UNRELATED_EFFECT_SIZE = 8, 0.3, 0.5


@dataclass
class ExamplePrior:
    """Five standardized scores, each linear in the features and in the outputs of `scorer`, and their weighted sum."""

    scorer: PriorScorer  # of the retrieved phrase, the user's description, and the region
    scorer_bounds: torch.Tensor  # (2, 3)
    row_scores: torch.Tensor  # (rows, 3): the scorer's outputs on the training set
    coefficients: torch.Tensor  # (5, features + 3): each standardized score
    logit_weights: torch.Tensor  # (5,)
    logit_bias: torch.Tensor
    description_share: float  # of the prior logit that is the description's own logit. 0 without a description
    example_rows: torch.Tensor  # (examples,): the labels that it was fitted to
    held_out_scores: torch.Tensor  # (examples, 5): each one's standardized scores, from the other examples
    background: BackgroundSample  # the images that the scores are standardized on
    candidates: PhraseCandidates  # the phrases that the examples may share
    are_unrelated: bool


def fit_example_prior(
    training_set: TrainingSet,
    features: torch.Tensor,
    description: Description,
    background_prior: BackgroundPrior,
    phrase_index: PhraseIndex,
    may_be_unrelated: bool,
) -> ExamplePrior:
    """Fit the prior to the positive examples.

    Args:
        training_set: Has at least one positive.
        features: The transformed features of its rows, of shape (rows, 4 * width + 1).
        description: The user's description. It may be empty.
        background_prior: Statistics of photographs in general.
        phrase_index: The interpreter and its vocabulary.
        may_be_unrelated: Whether to test that the positives share anything.

    Returns:
        The prior.
    """
    example_rows = _select_examples(training_set)
    examples = training_set.labeled.select_rows(example_rows)
    background, is_background = _build_background(training_set, examples.images, background_prior)

    region_examples = examples.select_rows(slice(MAX_REGION_EXAMPLES))
    box_scores = convert_boxes_to_patch_scores(region_examples.boxes)
    region = fit_shared_region(region_examples.images, box_scores, background, background_prior)
    candidates = retrieve_phrases(region_examples.images, region, background, phrase_index)
    phrase = [phrase_index.build_scorer(candidates.compute_mean_vector(phrase_index.vocabulary)[None])]
    scorer = PriorScorer.build([phrase, description or phrase], region.probe[None], background_prior.width)
    row_scores = scorer.compute_scores(training_set.rows.images)

    background_features = features[is_background]
    directions, similarities = _fit_similarities(features[example_rows], background_features, background)
    background_scores = torch.cat([background_features @ directions.T, row_scores[is_background]], 1)
    means, stds = background.compute_moments(background_scores)
    held_out_scores = torch.cat([similarities, row_scores[example_rows]], 1)
    held_out_patch_scores = (region_examples.images.patch_embeddings @ region.held_out_probes[..., None])[..., 0]
    held_out_scores[: len(region_examples), REGION] = held_out_patch_scores.logsumexp(1)
    effect_sizes = (held_out_scores.mean(0) - means) / stds

    synthetic_share = SYNTHETIC_SAMPLE_WEIGHT / background.counts.sum()
    are_unrelated = (
        may_be_unrelated
        and 1 < len(examples) <= MAX_UNRELATED_COUNT
        and bool(held_out_scores[:, PHRASE].min() < 0)
        and bool(_compute_mean_cosine(examples.images, background_prior) < MAX_UNRELATED_COSINE)
        and bool(effect_sizes[[EMBEDDING, REGION]].mean() < MAX_UNRELATED_EFFECT_SIZE + synthetic_share)
    )
    can_standardize = int(background.images.has_statistics.sum()) >= MIN_STATISTICS_BACKGROUND
    is_used = [True, can_standardize and bool(examples.images.has_statistics.any()), True, bool(description), True]
    if are_unrelated:  # a match is then similar to one of the examples
        is_used = [score == EMBEDDING for score in range(len(is_used))]
    can_hold_out = len(examples) > 1 and not are_unrelated
    if not can_hold_out:  # no example can be predicted from the others
        effect_sizes = means.new_tensor(SINGLE_EXAMPLE_EFFECT_SIZES)
        fitted_scores = [EMBEDDING, STATISTICS, REGION]
        held_out_scores[:, fitted_scores] = (means + stds * effect_sizes)[fitted_scores]
    mean_scores, narrowness = held_out_scores.mean(0), training_set.scaler.narrowness
    weights = _compute_score_weights(effect_sizes, mean_scores, region.boxed_share, narrowness, is_used)

    bounds = _compute_score_bounds(means, stds, effect_sizes)
    background_sums = (background_scores.clamp(*bounds) - means) / stds @ weights
    is_unlabeled = is_background.nonzero()[:, 0] >= len(training_set.labeled)
    is_unlabeled &= background.images.has_statistics
    top_score = _compute_top_score(background_sums[is_unlabeled], training_set.rows.counts[is_background][is_unlabeled])
    threshold = _compute_threshold(weights @ effect_sizes, top_score, synthetic_share, can_hold_out)

    coefficients = torch.block_diag(directions, torch.eye(3, device=means.device))
    coefficients[:, features.shape[1] - 1] = -means  # that feature is the constant 1
    scales = means.new_tensor(is_used) / stds
    return ExamplePrior(
        scorer=scorer,
        scorer_bounds=bounds[:, PHRASE:],
        row_scores=row_scores,
        coefficients=coefficients * scales[:, None],
        logit_weights=LOGIT_SLOPE * weights,
        logit_bias=-LOGIT_SLOPE * threshold,
        description_share=_compute_description_share(effect_sizes, mean_scores, narrowness) if description else 0.0,
        example_rows=example_rows,
        held_out_scores=(held_out_scores.clamp(*bounds) - means) * scales,
        background=background,
        candidates=candidates,
        are_unrelated=are_unrelated,
    )


def _compute_score_weights(
    effect_sizes: torch.Tensor, mean_scores: torch.Tensor, boxed_share: float, narrowness: float, is_used: list[bool]
) -> torch.Tensor:
    """Return weights that sum to 1. They grow with a score's effect size, and with a phrase's logit on the examples."""
    log_weights = effect_sizes.new_tensor(BASE_LOG_WEIGHTS) + EFFECT_SIZE_GAIN * torch.asinh(effect_sizes / 2)
    # A collection in which most images match also looks narrow, but there the statistics do not separate the examples.
    separation = (effect_sizes[STATISTICS] - MIN_STATISTICS_EFFECT_SIZE).clamp(0, 1)
    log_weights[STATISTICS] += NARROW_STATISTICS_LOG_WEIGHT * narrowness * separation
    log_weights[PHRASE:REGION] += PHRASE_LOGIT_GAIN * torch.asinh(mean_scores[PHRASE:REGION] / 4)
    log_weights[PHRASE:] += boxed_share * effect_sizes.new_tensor(BOX_LOG_WEIGHTS)
    return (log_weights + effect_sizes.new_tensor(is_used).log()).softmax(0)


def _compute_top_score(scores: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Return the mean of the `TOP_IMAGE_COUNT` highest scores, with near-duplicates counted once, or 0 for none."""
    scores, order = scores.sort(descending=True)
    cumulative_counts = counts[order].cumsum(0).clamp(max=TOP_IMAGE_COUNT)
    return cumulative_counts.diff(prepend=counts.new_zeros(1)) @ scores / TOP_IMAGE_COUNT


def _compute_threshold(
    effect_size: torch.Tensor, top_score: torch.Tensor, synthetic_share: torch.Tensor, can_hold_out: bool
) -> torch.Tensor:
    """Return the decision threshold on the weighted score, in standard deviations above the background.

    It is a little below `effect_size`, the mean score of the held-out examples. It rises if the best unlabeled images
    score higher than that, and follows them almost fully for a single example, whose effect size is only a default.
    It is lower if the background is mostly synthetic.
    """
    threshold = THRESHOLD_OFFSET + THRESHOLD_SLOPE * effect_size + SYNTHETIC_BACKGROUND_OFFSET * synthetic_share
    top_excess = (top_score - effect_size).relu()
    if can_hold_out:
        return threshold + TOP_EXCESS_SLOPE * top_excess
    return threshold + SINGLE_EXAMPLE_OFFSET * (1 - synthetic_share) + SINGLE_EXAMPLE_EXCESS_SLOPE * top_excess


def _compute_description_share(effect_sizes: torch.Tensor, mean_scores: torch.Tensor, narrowness: float) -> float:
    """Return the weight of the description's own logit in the prior.

    It is low in a narrow domain, and if the description is true of the examples but separates them from the background
    less well than their similarity does. Examples that it is false of extend the concept, and do not lower its weight.
    """
    gap = effect_sizes[DESCRIPTION] - effect_sizes[:PHRASE].max()
    gap_term = DESCRIPTION_GAP_GAIN * gap * mean_scores[DESCRIPTION].sigmoid()
    return float(torch.sigmoid(DESCRIPTION_SHARE_LOGIT + gap_term - DESCRIPTION_NARROWNESS_PENALTY * narrowness))


def _compute_score_bounds(means: torch.Tensor, stds: torch.Tensor, effect_sizes: torch.Tensor) -> torch.Tensor:
    """Return (2, 5): the range that each score is clamped to, which lets a search for the best images skip patches."""
    bounds = means + stds * torch.stack([torch.full_like(means, -SCORE_RANGE), effect_sizes.clamp(min=SCORE_RANGE)])
    bounds[:, :PHRASE] = bounds.new_tensor([[-torch.inf], [torch.inf]])
    bounds[:, DESCRIPTION] = bounds.new_tensor([-MAX_PRIOR_SCORE, MAX_PRIOR_SCORE])
    return bounds


def _select_examples(training_set: TrainingSet) -> torch.Tensor:
    """Return rows of positives, boxes first, with one frame of each burst. All the positives remain labels."""
    labeled = training_set.labeled
    rows = labeled.targets.nonzero()[:, 0]
    rows = rows[:: ceil(len(rows) / MAX_EXAMPLES)]
    has_box = labeled.has_box[rows]
    is_first = training_set.find_near_duplicates(labeled.images[rows]).is_first
    return torch.cat([rows[has_box], rows[is_first & ~has_box]])


def _build_background(
    training_set: TrainingSet, examples: ImageFeatures, prior: BackgroundPrior
) -> tuple[BackgroundSample, torch.Tensor]:
    """Return the rows that are not positives, and their mask.

    Likely matches have less weight when they are many, or a prevalent concept would be subtracted from itself.
    """
    cosines = prior.center_embeddings(training_set.unlabeled) @ prior.center_embeddings(examples).mean(0)
    min_match_cosine = LIKELY_MATCH_FRACTION * _compute_mean_cosine(examples, prior)
    match_probabilities = torch.sigmoid(25 * (cosines - min_match_cosine - 0.03))
    discount_strength = ((match_probabilities.mean() - RARE_PREVALENCE) / RARE_PREVALENCE).clamp(0, 1)
    discounts = 1 - (1 - MIN_LIKELY_MATCH_COUNT) * match_probabilities * discount_strength
    counts = training_set.rows.counts.clone()
    counts[training_set.unlabeled_rows] *= discounts / discounts.mean()

    is_negative = training_set.labeled.targets == 0
    is_negative &= is_negative.cumsum(0) <= MAX_BACKGROUND_NEGATIVES
    is_background = F.pad(is_negative, (0, len(counts) - len(is_negative)), value=True)
    return BackgroundSample(training_set.rows.images[is_background], counts[is_background]), is_background


def _compute_mean_cosine(examples: ImageFeatures, prior: BackgroundPrior) -> torch.Tensor:
    """Return the mean pairwise cosine of the centered examples, or 0.5 for a single example."""
    embeddings, count = prior.center_embeddings(examples), len(examples)
    if count == 1:
        return embeddings.new_tensor(0.5)
    return (embeddings.sum(0).square().sum() - count) / (count * (count - 1))


def _fit_similarities(
    examples: torch.Tensor, background_features: torch.Tensor, background: BackgroundSample
) -> tuple[torch.Tensor, torch.Tensor]:
    """Whiten the mean example by the background, once for the global embedding and once for the token statistics.

    Returns:
        The directions (2, features), and each example's scores (examples, 2) along those of the other examples.
    """
    counts, width = background.counts, background.images.width
    real_count = (counts * background.images.has_statistics).sum()
    directions, held_out_scores = [], []
    parts = ((slice(width), counts), (slice(width, -1), counts * background.images.has_statistics))
    for columns, part_counts in parts:
        mean = part_counts @ background_features[:, columns] / part_counts.sum().clamp(min=1e-6)
        ridge = RidgeRegression(background_features[:, columns] - mean)
        ridge.factorize((WHITENING_WEIGHT * part_counts).clamp(min=1e-6))
        centered = examples[:, columns] - mean
        whitened = centered - ridge.solve(ridge.features @ centered.T).coefficients.T @ ridge.features
        held_out_directions = (whitened.sum(0) - whitened) / max(1, len(examples) - 1)
        directions.append(whitened.mean(0, keepdim=True))
        # A background image lowers its own score through `mean`, so the held-out scores are lowered by as much.
        self_weight = real_count / part_counts.sum().clamp(min=1).square()
        held_out_scores.append(
            (centered * (held_out_directions - self_weight * whitened)).sum(1) + whitened.mean(0) @ mean
        )
    return F.pad(torch.block_diag(*directions), (0, 1)), torch.stack(held_out_scores, 1)
