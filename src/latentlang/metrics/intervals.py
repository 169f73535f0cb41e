"""95% confidence intervals."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit

Z_95 = float(ndtri(0.975))


def compute_wilson_interval(proportion: float, trial_count: float) -> tuple[float, float]:
    """Compute the Wilson score interval of a binomial proportion.

    Args:
        proportion: The observed fraction of successes.
        trial_count: The number of independent trials, or an effective sample size.

    Returns:
        The lower and upper bounds.
    """
    shrinkage = Z_95**2 / trial_count
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    half_width = Z_95 * ((proportion * (1 - proportion) + shrinkage / 4) / trial_count) ** 0.5 / (1 + shrinkage)
    return max(0.0, center - half_width), min(1.0, center + half_width)


def compute_effective_sample_size(is_correct: np.ndarray, groups: Sequence[str] | None) -> float:
    """Compute how many independent trials are as informative as clustered ones.

    Args:
        is_correct: The outcome of each trial, of shape (N,).
        groups: The cluster of each trial. Clusters may differ in difficulty.

    Returns:
        N, divided by the design effect and by a correction for few clusters. With fewer than two clusters, whose
        variance cannot be estimated, it is N.
    """
    group_names, group_indices = np.unique(groups or [], return_inverse=True)
    trial_count, group_count = len(is_correct), len(group_names)
    if group_count < 2:
        return trial_count
    group_residuals = np.bincount(group_indices, is_correct - is_correct.mean())
    clustered_variance = np.square(group_residuals).sum() * group_count / (group_count - 1)
    design_effect = max(1, clustered_variance / (trial_count * is_correct.var())) if is_correct.var() else 1
    t_quantile_ratio = stdtrit(group_count - 1, 0.975) / stdtrit(trial_count - 1, 0.975)
    return float(trial_count / design_effect / t_quantile_ratio**2)


def compute_mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Compute Student's t interval of a mean.

    Args:
        values: Independent observations, of shape (N,).

    Returns:
        The lower and upper bounds. For a single value they are 1 below and above it.
    """
    count = len(values)
    half_width = stdtrit(count - 1, 0.975) * values.std(ddof=1) / count**0.5 if count > 1 else 1
    return float(values.mean() - half_width), float(values.mean() + half_width)
