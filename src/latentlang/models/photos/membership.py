"""Open-set rejection: an image belongs to some class if it is near a class's examples, or a name is true of it."""

import torch
from torch.nn import functional as F

from .image_features import ImageFeatures

# A variance is a mean squared distance between unit embeddings. Two unrelated photographs are about 1 apart.
MIN_VARIANCE, MAX_VARIANCE, DEFAULT_VARIANCE, DOMAIN_VARIANCE = 0.05, 0.45, 0.35, 0.3
VARIANCE_PRIOR_COUNT = 3  # a class's variance is shrunk toward that of all classes, as if by this many examples
NEIGHBOR_COUNT, NEIGHBOR_DISTANCE_TO_VARIANCE = 3, 1.6
RADIUS_SLOPE, RADIUS_OFFSET = 1.2, 0.08  # the distance at which the logit is 0, as a function of the variance
LOGITS_PER_RADIUS = 7.0
MIN_NAMED_MATCHES = 16  # so that their centroid reveals no single image
DEFAULT_OFFSET, MIN_OFFSET, MAX_OFFSET = 2.0, -1.5, 6.0
EM_STEP_COUNT = 50


def fit_example_outputs(class_embeddings: list[torch.Tensor], unlabeled: ImageFeatures) -> torch.Tensor:
    """Fit the logit that an image is near each class's centroid.

    Args:
        class_embeddings: Shape (examples, width), for each of C classes that has examples.
        unlabeled: A sample of the searched images. With one example per class, it gives the variance.

    Returns:
        Weights and a bias, of shape (C, width + 1).
    """
    centroids = torch.stack([embeddings.mean(0) for embeddings in class_embeddings])
    counts = centroids.new_tensor([len(embeddings) for embeddings in class_embeddings])
    # The distance from an example to the centroid of the others is n / (n - 1) times that to the centroid of all.
    held_out_counts = counts * (counts > 1)
    variances = (1 - centroids.square().sum(1)) * (counts / (counts - 1).clamp(min=1)).square()
    if held_out_counts.any():
        pooled_variance = held_out_counts @ variances / held_out_counts.sum()
    elif len(unlabeled) >= NEIGHBOR_COUNT:
        distances = torch.cdist(centroids, unlabeled.global_embeddings).square()
        neighbor_distances = distances.topk(NEIGHBOR_COUNT, largest=False).values
        pooled_variance = NEIGHBOR_DISTANCE_TO_VARIANCE * neighbor_distances.mean(1).median()
    else:
        pooled_variance = centroids.new_tensor(DEFAULT_VARIANCE)
    variances = variances.lerp(pooled_variance, VARIANCE_PRIOR_COUNT / (VARIANCE_PRIOR_COUNT + held_out_counts))
    return _build_distance_outputs(centroids, variances.clamp(MIN_VARIANCE, MAX_VARIANCE))


def fit_domain_output(unlabeled: ImageFeatures, is_named: torch.Tensor) -> torch.Tensor:
    """Fit the logit that an image is in the domain of the searched images, if that is narrow and the names fit it.

    Among satellite tiles, for example, the interpreter misses many members that are similar to those that it finds.

    Args:
        unlabeled: A sample of N searched images.
        is_named: Shape (N,): whether the name of a class without examples is true of each image.

    Returns:
        Weights and a bias, of shape (1, width + 1), or no row for a wide domain.
    """
    centroid = unlabeled.global_embeddings[is_named].mean(0, keepdim=True)
    other_distances = (unlabeled.global_embeddings[~is_named] - centroid).square().sum(1)
    if is_named.sum() < MIN_NAMED_MATCHES or not other_distances.median() < DOMAIN_VARIANCE:
        return F.pad(centroid[:0], (0, 1))
    return _build_distance_outputs(centroid, centroid.new_tensor([DOMAIN_VARIANCE]))


def estimate_match_offset(match_logits: torch.Tensor) -> torch.Tensor:
    """Estimate the prior log odds that a searched image belongs to some class, by expectation-maximization.

    Args:
        match_logits: The log likelihood ratio of each unlabeled image, of shape (N,).

    Returns:
        A scalar.
    """
    offset = match_logits.new_tensor(DEFAULT_OFFSET)
    prior_share = offset.sigmoid()
    for _ in range(EM_STEP_COUNT):
        share = (torch.sigmoid(match_logits + offset).sum() + prior_share) / (len(match_logits) + 1)
        offset = share.logit().clamp(MIN_OFFSET, MAX_OFFSET)
    return offset


def _build_distance_outputs(centroids: torch.Tensor, variances: torch.Tensor) -> torch.Tensor:
    """Return weights and biases of logits that fall with |x - c|^2, which is 1 - 2 x.c + |c|^2 for a unit vector x."""
    radii = (RADIUS_SLOPE * variances + RADIUS_OFFSET)[:, None]
    negated_distance = torch.cat([2 * centroids, -1 - centroids.square().sum(1, keepdim=True)], 1)
    return LOGITS_PER_RADIUS * (negated_distance / radii + F.pad(torch.ones_like(radii), (centroids.shape[1], 0)))
