"""The images that a classifier is fitted to, and the standardization of their features."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch.nn import functional as F

from latentlang.models.common.layers import apply_linear
from latentlang.models.image_classifier.scoring import compute_statistics_gate

from .background import BackgroundPrior, BackgroundSample
from .image_features import PATCH_COUNT, ImageFeatures, convert_boxes_to_patch_scores, pack_features

RADIUS_QUANTILE = 0.98
NARROW_DOMAIN_VARIANCE, WIDE_DOMAIN_VARIANCE = 0.2, 0.33  # of the global embeddings
VARIANCE_PRIOR_COUNT = 8  # each statistic's variance is shrunk toward the mean variance, as if by this many images
# Two frames of a burst are closer than both limits. In a narrow domain, distinct images are within the first.
MAX_DUPLICATE_DISTANCE = 0.057  # squared, between unit embeddings
MAX_DUPLICATE_VARIANCE_RATIO = 0.15
DUPLICATE_BATCH_SIZE = 256


@dataclass
class LabeledFeatures:
    """One row for each label. An image with several boxes has several rows."""

    images: ImageFeatures
    targets: torch.Tensor  # (N,): a class index or, for a binary concept, 1 or 0
    boxes: torch.Tensor  # (N, 4): NaN for a label on the whole image

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def has_box(self) -> torch.Tensor:
        """Mask of shape (N,)."""
        return ~self.boxes[:, 0].isnan()

    def select_rows(self, rows: torch.Tensor | slice) -> Self:
        """Select some of the labels.

        Args:
            rows: Indices, a mask or a slice.

        Returns:
            The selected labels.
        """
        return type(self)(self.images[rows], self.targets[rows], self.boxes[rows])

    def crop_to_boxes(self, should_crop: torch.Tensor, basis: torch.Tensor) -> Self:
        """Replace the features of boxed rows by an estimate of the features of the box alone.

        Args:
            should_crop: Mask of shape (N,). Rows without a box are unchanged.
            basis: The patch basis, of shape (patch_width, width).

        Returns:
            The labels with the new features.
        """
        rows = (should_crop & self.has_box).nonzero()[:, 0]
        if not len(rows):
            return self
        images = self.images[rows]
        box_embeddings = images.pool_patches(convert_boxes_to_patch_scores(self.boxes[rows]))
        offsets = (box_embeddings - images.patch_embeddings.mean(1)) @ basis
        box_records = pack_features(
            F.normalize(images.global_embeddings + offsets), box_embeddings[:, None].expand(-1, PATCH_COUNT, -1)
        )
        records = self.images.records.index_copy(0, rows, box_records)
        return type(self)(ImageFeatures(records, images.width), self.targets, self.boxes)


@dataclass
class FeatureScaler:
    """Centers the global embedding and the token statistics, and scales each part to a mean squared norm of 1."""

    center: torch.Tensor  # (width,)
    squared_radius: torch.Tensor
    embedding_variance: torch.Tensor
    statistics_mean: torch.Tensor
    statistics_scale: torch.Tensor

    @classmethod
    def fit(cls, sample: BackgroundSample) -> Self:
        """Estimate the moments of the features.

        Args:
            sample: Weighted images.

        Returns:
            The scaler.
        """
        images, counts = sample.images, sample.counts
        center = counts @ images.global_embeddings / counts.sum()
        squared_distances = (images.global_embeddings - center).square().sum(1)
        embedding_variance = counts @ squared_distances / counts.sum()
        real_distances = squared_distances[images.has_statistics].cpu()
        squared_radius = real_distances.quantile(RADIUS_QUANTILE) if len(real_distances) else embedding_variance

        statistics, real_counts = images.token_statistics.float(), counts * images.has_statistics
        total_count = real_counts.sum()
        statistics_mean = real_counts @ statistics / total_count.clamp(min=1e-6)
        variances = real_counts @ statistics.sub_(statistics_mean).square_() / total_count.clamp(min=1e-6)
        variances = variances.lerp(variances.mean(), VARIANCE_PRIOR_COUNT / (VARIANCE_PRIOR_COUNT + total_count))
        return cls(
            center=center,
            squared_radius=squared_radius.to(center),
            embedding_variance=embedding_variance.clamp(min=1e-6),
            statistics_mean=statistics_mean,
            statistics_scale=(len(variances) * variances.clamp(min=1)).rsqrt(),  # 1 is the quantization step
        )

    @property
    def narrowness(self) -> float:
        """0 for varied photographs, rising to 1 for a narrow domain such as satellite tiles or leaves.

        In a narrow domain the token statistics are more informative, and the text encoder is less so.
        """
        variance_range = WIDE_DOMAIN_VARIANCE - NARROW_DOMAIN_VARIANCE
        return float(((WIDE_DOMAIN_VARIANCE - self.embedding_variance) / variance_range).clamp(0, 1))

    def transform(self, images: ImageFeatures) -> torch.Tensor:
        """Build the feature vectors that the classifier is linear in.

        Args:
            images: Features of N images.

        Returns:
            Shape (N, 4 * width + 1): the global embedding, the gated token statistics, and a constant 1.
        """
        scales = self._get_scales()
        features = scales.new_ones(len(images), len(scales) + 1)  # filled in place, as it may take gigabytes
        features[:, : images.width] = images.global_embeddings - self.center
        gate = compute_statistics_gate(images, self.center, self.squared_radius)
        features[:, images.width : -1].copy_(images.token_statistics).sub_(self.statistics_mean).mul_(gate)
        features[:, :-1] *= scales
        return features

    def get_weight_stds(self, variance: float, statistics_share: float, intercept_variance: float) -> torch.Tensor:
        """Compute the standard deviations of a Gaussian prior on the weights.

        Args:
            variance: The prior variance of an output, without the intercept.
            statistics_share: The fraction of `variance` that comes from the token statistics.
            intercept_variance: The prior variance of the intercept.

        Returns:
            Shape (4 * width + 1,).
        """
        part_variances = [variance * (1 - statistics_share), variance * statistics_share, intercept_variance]
        part_sizes = torch.tensor([len(self.center), len(self.statistics_mean), 1])
        return torch.tensor(part_variances).sqrt().repeat_interleave(part_sizes).to(self.center)

    def unscale_weights(self, weights: torch.Tensor) -> torch.Tensor:
        """Convert weights on the transformed features to weights on the raw ones.

        Args:
            weights: Shape (outputs, 4 * width + 1).

        Returns:
            Shape (outputs, 4 * width + 2): for the global embedding, the gated statistics, the gate, and a constant 1.
        """
        raw_weights = weights[:, :-1] * self._get_scales()
        embedding_weights, statistics_weights = raw_weights.tensor_split([len(self.center)], 1)
        gate_weight = -statistics_weights @ self.statistics_mean
        bias = weights[:, -1] - embedding_weights @ self.center
        return torch.cat([raw_weights, gate_weight[:, None], bias[:, None]], 1)

    def _get_scales(self) -> torch.Tensor:
        return torch.cat([self.embedding_variance.rsqrt().expand_as(self.center), self.statistics_scale])


class NearDuplicateGroups(NamedTuple):
    """The result of `find_near_duplicates`. Each tensor has shape (N,)."""

    sizes: torch.Tensor  # counts the image and its near-duplicates
    is_first: torch.Tensor  # whether no earlier image is a near-duplicate of it


def find_near_duplicates(embeddings: torch.Tensor, min_cosine: float) -> NearDuplicateGroups:
    """Compare each embedding with all the others.

    Args:
        embeddings: Unit vectors of shape (N, width).
        min_cosine: The similarity above which two images are near-duplicates.

    Returns:
        The size of each image's group, and whether it is the group's first.
    """
    earlier_counts, later_counts = embeddings.new_zeros(2, len(embeddings))
    for start in range(0, len(embeddings), DUPLICATE_BATCH_SIZE):
        end = start + DUPLICATE_BATCH_SIZE
        is_near = apply_linear(embeddings[start:end], embeddings[:end]).gt_(min_cosine).tril_(start - 1)
        earlier_counts[start:end] = is_near.sum(1)
        later_counts[:end] += is_near.sum(0)
    return NearDuplicateGroups(sizes=(1 + earlier_counts + later_counts).long(), is_first=earlier_counts == 0)


@dataclass
class TrainingSet:
    """The inputs of a fit. `rows` has the labeled images, then the unlabeled ones, then the synthetic samples."""

    labeled: LabeledFeatures
    unlabeled: ImageFeatures
    rows: BackgroundSample
    scaler: FeatureScaler

    @classmethod
    def build(cls, labeled: LabeledFeatures, unlabeled: ImageFeatures, background_prior: BackgroundPrior) -> Self:
        """Weight the rows, and fit the scaler. A group of unlabeled near-duplicates has a total weight of 1.

        Args:
            labeled: The labels, each of which has a weight of 1.
            unlabeled: A sample of the searched images.
            background_prior: The source of the synthetic samples.

        Returns:
            The training set.
        """
        counts = background_prior.cell_mean.new_ones(len(labeled) + len(unlabeled))
        rows = BackgroundSample.from_images(background_prior, labeled.images + unlabeled, counts)
        training_set = cls(labeled, unlabeled, rows, FeatureScaler.fit(rows))
        rows.counts[training_set.unlabeled_rows] /= training_set.find_near_duplicates(unlabeled).sizes
        return training_set

    @property
    def unlabeled_rows(self) -> slice:
        """The indices of the unlabeled images in `rows`."""
        return slice(len(self.labeled), len(self.labeled) + len(self.unlabeled))

    def find_near_duplicates(self, images: ImageFeatures) -> NearDuplicateGroups:
        """Group near-duplicates, with a threshold that is stricter in a narrow domain.

        Args:
            images: Features of N images.

        Returns:
            The groups.
        """
        max_distance = min(MAX_DUPLICATE_DISTANCE, MAX_DUPLICATE_VARIANCE_RATIO * float(self.scaler.embedding_variance))
        return find_near_duplicates(F.normalize(images.global_embeddings), min_cosine=1 - max_distance / 2)

    def find_independent_labels(self) -> torch.Tensor:
        """Find the labels that cross-validation may score, as no near-duplicate has the same target.

        Returns:
            Mask of shape (label_count,).
        """
        targets = self.labeled.targets
        is_independent = torch.zeros_like(targets, dtype=torch.bool)
        for target in targets.unique():
            has_target = targets == target
            is_independent[has_target] = self.find_near_duplicates(self.labeled.images[has_target]).sizes == 1
        return is_independent
