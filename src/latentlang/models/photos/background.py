"""The background distribution: a sample of the searched images, mixed with a prior over photographs in general."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import nn
from torch.nn import functional as F

from latentlang.models.common.layers import apply_linear

from .image_features import PATCH_COUNT, ImageFeatures, get_record_size, pack_features

SYNTHETIC_SAMPLE_COUNT = 96
SYNTHETIC_SAMPLE_WEIGHT = 12  # the synthetic samples together count as this many real images
_MAX_FIT_IMAGES = 2048
_WHITENING_SHRINKAGE = 3  # in multiples of the mean variance
_PATCH_NEIGHBOR_COUNT = 8
_SUBSAMPLE_SIZE = 128


class BackgroundPrior(nn.Module):
    """Statistics of photographs in general, for a collection that is small or absent.

    Args:
        width: Width of the global embedding.
        patch_width: Width of a patch embedding.
    """

    # The buffer names are checkpoint keys.
    stand_ins: torch.Tensor  # (SYNTHETIC_SAMPLE_COUNT, record_size): the synthetic samples
    cell_mean: torch.Tensor  # (patch_width,): the mean patch embedding
    cell_whitening: torch.Tensor  # (patch_width, patch_width): the whitening matrix of patch embeddings

    def __init__(self, width: int, patch_width: int) -> None:
        super().__init__()
        self.width = width
        record_size = get_record_size(width, patch_width)
        self.register_buffer("stand_ins", torch.zeros(SYNTHETIC_SAMPLE_COUNT, record_size, dtype=torch.int8))
        self.register_buffer("cell_mean", torch.zeros(patch_width))
        self.register_buffer("cell_whitening", torch.eye(patch_width))

    @property
    def images(self) -> ImageFeatures:
        """The synthetic samples."""
        return ImageFeatures(self.stand_ins, self.width)

    @property
    def mean_embedding(self) -> torch.Tensor:
        """The mean global embedding, of shape (width,)."""
        return self.images.global_embeddings.mean(0)

    def center_embeddings(self, images: ImageFeatures) -> torch.Tensor:
        """Subtract the mean global embedding, and normalize.

        Args:
            images: Features of N images.

        Returns:
            Unit vectors of shape (N, width).
        """
        return F.normalize(images.global_embeddings - self.mean_embedding)

    def whiten_patches(self, patch_embeddings: torch.Tensor) -> torch.Tensor:
        """Center, whiten and normalize patch embeddings.

        Args:
            patch_embeddings: Shape (..., patch_width).

        Returns:
            Unit vectors of the same shape.
        """
        return F.normalize(apply_linear(patch_embeddings - self.cell_mean, self.cell_whitening), dim=-1)

    def fit(self, images: ImageFeatures) -> None:
        """Estimate the statistics, and generate synthetic samples from which no single image can be recovered.

        A synthetic global embedding is a random linear combination of all the real ones. A synthetic patch is the mean
        of its nearest neighbors in different images.

        Args:
            images: Features of typical photographs.
        """
        generator = torch.Generator().manual_seed(0)
        rows = torch.randperm(len(images), generator=generator)[:_MAX_FIT_IMAGES]
        images = ImageFeatures(images.records[rows].cpu(), self.width)
        mean_embedding = images.global_embeddings.mean(0)
        coefficients = torch.randn(SYNTHETIC_SAMPLE_COUNT // 2, len(images), generator=generator) / len(images) ** 0.5
        offsets = coefficients @ (images.global_embeddings - mean_embedding)
        synthetic_embeddings = F.normalize(mean_embedding + torch.cat([offsets, -offsets]))

        patches = images.patch_embeddings.flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T.cov())
        scales = (1 + variances.clamp(min=0) / (_WHITENING_SHRINKAGE * variances.mean() + 1e-12)).rsqrt()
        whitening = directions * scales @ directions.T
        whitened_patches = F.normalize((patches - patches.mean(0)) @ whitening).view(len(images), PATCH_COUNT, -1)
        synthetic_patches = [
            _average_nearest_patches(patches, whitened_patches, sample_index % len(images))
            for sample_index in range(SYNTHETIC_SAMPLE_COUNT)
        ]
        self.stand_ins.copy_(pack_features(synthetic_embeddings, torch.stack(synthetic_patches)))
        self.cell_mean.copy_(patches.mean(0))
        self.cell_whitening.copy_(whitening)


def _average_nearest_patches(patches: torch.Tensor, whitened_patches: torch.Tensor, image_index: int) -> torch.Tensor:
    """Return (PATCH_COUNT, patch_width): for each patch of one image, the mean of its best matches in other images."""
    image_count = len(whitened_patches)
    similarities = whitened_patches.flatten(0, 1) @ whitened_patches[image_index].T
    best_similarities, best_patches = similarities.view(image_count, PATCH_COUNT, PATCH_COUNT).max(1)
    nearest_images = best_similarities.topk(min(_PATCH_NEIGHBOR_COUNT, image_count), 0).indices
    return patches[nearest_images * PATCH_COUNT + best_patches.gather(0, nearest_images)].mean(0)


@dataclass
class BackgroundSample:
    """Weighted images, on which scores are standardized.

    Args:
        images: Features of N images.
        counts: Shape (N,): the number of independent images that each one represents.
    """

    images: ImageFeatures
    counts: torch.Tensor

    @classmethod
    def from_images(cls, prior: BackgroundPrior, images: ImageFeatures, counts: torch.Tensor) -> Self:
        """Append the prior's synthetic samples to real images.

        Args:
            prior: The source of the synthetic samples.
            images: Features of N real images.
            counts: Their weights, of shape (N,).

        Returns:
            A sample of N + SYNTHETIC_SAMPLE_COUNT images.
        """
        synthetic_count = SYNTHETIC_SAMPLE_WEIGHT / SYNTHETIC_SAMPLE_COUNT
        return cls(images + prior.images, F.pad(counts, (0, SYNTHETIC_SAMPLE_COUNT), value=synthetic_count))

    @cached_property
    def weights(self) -> torch.Tensor:
        """The counts, normalized to sum to 1."""
        return self.counts / self.counts.sum()

    @cached_property
    def subsample(self) -> ImageFeatures:
        """A small unweighted sample, for computations that are too expensive on all the images."""
        return self.sample_images(_SUBSAMPLE_SIZE)

    def sample_images(self, count: int) -> ImageFeatures:
        """Draw equally weighted images by systematic resampling.

        Args:
            count: Number of images to draw, with replacement.

        Returns:
            Their features.
        """
        quantiles = (torch.arange(count, device=self.weights.device) + 0.5) / count
        rows = (self.weights.cumsum(0) < quantiles[:, None]).sum(1)
        return self.images[rows.clamp(max=len(self.weights) - 1)]

    def compute_moments(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Compute the weighted mean and standard deviation over the images.

        Args:
            values: Shape (N, K).

        Returns:
            The means and the standard deviations, each of shape (K,).
        """
        means = self.weights @ values
        return means, (self.weights @ (values - means).square() + 1e-6).sqrt()
