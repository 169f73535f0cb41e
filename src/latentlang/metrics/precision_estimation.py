"""Bayesian estimates of a search's true positives and false negatives, from a small sample that the user labels.

Each count is a posterior, represented by draws: the labeled images are known, and the rest are predicted from them.
An image is a predicted positive if its log odds are above 0.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, softmax

CREDIBLE_LEVEL = 0.9
_DRAW_COUNT = 2000
_MIN_LOG_ODDS = -12.0
# The unlabeled predicted negatives are simulated together within each bin of log odds.
_BIN_COUNT = 64
_BIN_EDGES = np.linspace(_MIN_LOG_ODDS, 0, _BIN_COUNT + 1)
BIN_CENTERS = (_BIN_EDGES[:-1] + _BIN_EDGES[1:]) / 2
# The prior of the logistic curve from an image's log odds to its probability of being positive. The intercept and the
# logarithm of the slope are normal, with a mean of 0 and these standard deviations.
_INTERCEPT_STD = 1.5
_LOG_SLOPE_STD = 0.5
_SAMPLING_EXPONENT = 0.75  # a predicted negative is sampled in proportion to its odds to this power


class CredibleInterval(NamedTuple):
    """A summary of a posterior. The field names are keys of the JSON output.

    Args:
        value: The median.
        low: The lower bound at `CREDIBLE_LEVEL`.
        high: The upper bound.
    """

    value: float
    low: float
    high: float


def select_sample(log_odds: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Select the images to label.

    Half are predicted positives, sampled uniformly. The rest favor the predicted negatives near the threshold, which
    include most false negatives.

    Args:
        log_odds: The scores of all images, of shape (N,).
        size: The sample size.
        rng: The source of randomness.

    Returns:
        The indices of at most `size` images, in random order.
    """
    positives, negatives = np.flatnonzero(log_odds > 0), np.flatnonzero(log_odds <= 0)
    positive_count = min(len(positives), max(size // 2, size - len(negatives)))
    # The largest Gumbel-perturbed log weights are a weighted sample without replacement.
    keys = _SAMPLING_EXPONENT * log_odds[negatives].clip(_MIN_LOG_ODDS) + rng.gumbel(size=len(negatives))
    sampled_negatives = negatives[np.argsort(-keys)[: size - positive_count]]
    sampled_positives = rng.permutation(positives)[:positive_count]
    return rng.permutation(np.concatenate([sampled_positives, sampled_negatives]))


def sample_true_positive_counts(
    predicted_positive_count: int, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sample the number of true positives from a beta-binomial with Jeffreys' prior, which ignores the scores.

    Args:
        predicted_positive_count: The number of predicted positives among all images.
        labels: The boolean labels of the sampled predicted positives.
        rng: The source of randomness.

    Returns:
        The posterior draws, as a one-dimensional array.
    """
    precisions = rng.beta(labels.sum() + 0.5, (~labels).sum() + 0.5, _DRAW_COUNT)
    return labels.sum() + rng.binomial(predicted_positive_count - len(labels), precisions)


def count_unlabeled_by_bin(log_odds: np.ndarray, sample_indices: np.ndarray) -> np.ndarray:
    """Compute the histogram of the log odds of the predicted negatives outside the sample.

    Args:
        log_odds: The scores of all images, of shape (N,).
        sample_indices: The indices of the labeled images.

    Returns:
        The count for each of `BIN_CENTERS`.
    """
    unlabeled_log_odds = np.delete(log_odds, sample_indices).clip(_MIN_LOG_ODDS)
    return np.histogram(unlabeled_log_odds[unlabeled_log_odds <= 0], _BIN_EDGES)[0]


def sample_false_negative_counts(
    log_odds: np.ndarray, sample_indices: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sample the number of false negatives from a Bayesian logistic regression of the labels on the log odds.

    The posterior is computed on a grid. It conditions on the scores, so sampling by score does not bias it.

    Args:
        log_odds: The scores of all images, of shape (N,).
        sample_indices: The indices of the labeled images, of shape (S,).
        labels: Their boolean labels, of shape (S,).
        rng: The source of randomness.

    Returns:
        The posterior draws, as a one-dimensional array.
    """
    log_odds = log_odds.clip(_MIN_LOG_ODDS)
    z_scores = np.linspace(-4, 4, 61)
    intercept_z_scores, slope_z_scores = (grid.ravel() for grid in np.meshgrid(z_scores, z_scores))
    intercepts = _INTERCEPT_STD * intercept_z_scores
    slopes = np.exp(_LOG_SLOPE_STD * slope_z_scores)

    is_predicted_negative = log_odds[sample_indices] <= 0
    observed_labels = labels[is_predicted_negative]
    logits = intercepts[:, None] + slopes[:, None] * log_odds[sample_indices][is_predicted_negative]
    log_likelihoods = log_expit(np.where(observed_labels, logits, -logits)).sum(1)
    posterior = softmax(log_likelihoods - (intercept_z_scores**2 + slope_z_scores**2) / 2)

    curve_indices = rng.choice(len(intercepts), _DRAW_COUNT, p=posterior)
    bin_probabilities = expit(intercepts[curve_indices, None] + slopes[curve_indices, None] * BIN_CENTERS)
    unlabeled_counts = count_unlabeled_by_bin(log_odds, sample_indices)
    return observed_labels.sum() + rng.binomial(unlabeled_counts, bin_probabilities).sum(1)


def compute_credible_interval(draws: np.ndarray) -> CredibleInterval:
    """Summarize a posterior by its median and its shortest interval at `CREDIBLE_LEVEL`.

    Small counts have many ties, so an endpoint is excluded if that brings the coverage closer to the level.

    Args:
        draws: The posterior draws, as a one-dimensional array.

    Returns:
        The median and the bounds.
    """
    draws = np.sort(draws)
    span = round(CREDIBLE_LEVEL * len(draws))
    start = int((draws[span:] - draws[:-span]).argmin())
    median, low, high = draws[[len(draws) // 2, start, start + span]]
    next_low = draws[draws > low].min(initial=median)
    previous_high = draws[draws < high].max(initial=median)

    def compute_coverage_error(bounds: tuple[float, float]) -> float:
        coverage = ((draws >= bounds[0]) & (draws <= bounds[1])).mean()
        return abs(coverage - CREDIBLE_LEVEL)

    low, high = min([(low, high), (next_low, high), (low, previous_high)], key=compute_coverage_error)
    return CredibleInterval(median.item(), low.item(), high.item())
