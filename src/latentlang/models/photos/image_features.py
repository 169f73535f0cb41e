"""The cached features of a photograph: a global embedding, token statistics, and an embedding for each patch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self, override

import torch
from torch.nn import functional as F

from latentlang.models.common.layers import apply_linear
from latentlang.models.common.quantization import apply_linear_to_int8
from latentlang.models.image_classifier.scoring import GRID_SIZE, FeatureBatch, VisionOutput, compand_statistics

PATCH_COUNT = GRID_SIZE**2
MAX_PATCH_WIDTH = 224  # with a global embedding of width 768, a record has 14,818 bytes
STATISTIC_COUNT = 3  # vectors from the encoder's middle blocks
_MAX_FLOAT16_COSINE_ERROR = 2**-9  # twice the sum of the rounding errors of one operand and of the result
_NEIGHBOR_WEIGHT = 0.07
_BOX_THRESHOLD = 0.45  # a box covers patches within this fraction of the range from the peak to the lower quartile


@dataclass
class ImageFeatures(FeatureBatch):
    """A batch of records from `pack_features`. Each part is unpacked on first access.

    Args:
        records: int8 tensor of shape (N, record_size). It may be truncated before the patch embeddings.
        width: Width of the global embedding.
    """

    records: torch.Tensor
    width: int

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: torch.Tensor | slice) -> Self:
        if isinstance(rows, slice):
            return type(self)(self.records[rows], self.width)
        indices = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
        records = self.records.index_select(0, indices.to(self.records.device))  # much faster than advanced indexing
        return type(self)(records, self.width)

    def __add__(self, other: Self) -> Self:
        return type(self)(torch.cat([self.records, other.records]), self.width)

    @cached_property
    def global_embeddings(self) -> torch.Tensor:
        """Unit vectors of shape (N, width)."""
        return unpack_global_embeddings(self.records, self.width)

    @property
    def token_statistics(self) -> torch.Tensor:
        """Quantized statistics of shape (N, STATISTIC_COUNT * width)."""
        return self.records[:, 2 * (self.width + 1) : get_record_size(self.width)]

    @cached_property
    def has_statistics(self) -> torch.Tensor:
        """Mask of shape (N,), which is false for synthetic samples and for labels saved before format 4."""
        standard_deviations = self.token_statistics[:, -self.width :]
        return standard_deviations.amax(1) > 0

    @property
    def patch_embeddings(self) -> torch.Tensor:
        """Dequantized embeddings of shape (N, PATCH_COUNT, patch_width), in row-major order."""
        return self._quantized_patches * self._patch_scales[..., None]

    @override
    def project_embeddings(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return apply_linear(self.global_embeddings, weight, bias)

    def compute_projection_upper_bounds(self, weight: torch.Tensor) -> torch.Tensor:
        """Bound `project_embeddings(weight)` from above, in float16, which is twice as fast.

        Args:
            weight: Shape (K, width).

        Returns:
            Upper bounds of shape (N, K).
        """
        embeddings = _view_float16(self.records, start=0, count=self.width)
        products = [embeddings @ direction for direction in F.normalize(weight).half()]
        return (torch.stack(products, 1).float() + _MAX_FLOAT16_COSINE_ERROR) * weight.norm(dim=1)

    @override
    def project_statistics(self, weight: torch.Tensor) -> torch.Tensor:
        return apply_linear_to_int8(self.token_statistics[:, None], weight)[:, 0]

    @override
    def compute_patch_scores(self, probes: torch.Tensor) -> torch.Tensor:
        products = apply_linear_to_int8(self._quantized_patches, probes)
        return products.permute(2, 0, 1).contiguous() * self._patch_scales

    def pool_patches(self, patch_scores: torch.Tensor) -> torch.Tensor:
        """Average each image's patch embeddings, weighted by the softmax of their scores.

        Args:
            patch_scores: Shape (N, PATCH_COUNT).

        Returns:
            Embeddings of shape (N, patch_width).
        """
        attention = patch_scores.softmax(1)[:, None]
        return (attention @ self._quantized_patches.float())[:, 0] * self._patch_scales

    @cached_property
    def _patch_scales(self) -> torch.Tensor:
        return _view_float16(self.records, start=self.width, count=1).float()

    @property
    def _quantized_patches(self) -> torch.Tensor:
        patches = self.records[:, get_record_size(self.width) :]
        return patches.unflatten(1, (PATCH_COUNT, patches.shape[1] // PATCH_COUNT))


def compute_patch_basis(phrase_vectors: torch.Tensor) -> torch.Tensor:
    """Find the principal directions of phrases, onto which patch embeddings are projected to save space.

    Args:
        phrase_vectors: Shape (N, width).

    Returns:
        Orthonormal rows of shape (patch_width, width).
    """
    if phrase_vectors.shape[1] <= MAX_PATCH_WIDTH:
        return torch.eye(phrase_vectors.shape[1])
    unit_vectors = F.normalize(phrase_vectors.cpu().double())
    eigenvectors = torch.linalg.eigh(unit_vectors.T @ unit_vectors).eigenvectors
    return eigenvectors.T.flip(0)[:MAX_PATCH_WIDTH].float().contiguous()


def pack_features(
    global_embeddings: torch.Tensor, patch_embeddings: torch.Tensor, token_statistics: torch.Tensor | None = None
) -> torch.Tensor:
    """Pack each image's features into one record of bytes.

    Args:
        global_embeddings: Shape (N, width), stored as float16.
        patch_embeddings: Shape (N, PATCH_COUNT, patch_width), stored as int8 with one float16 scale per image.
        token_statistics: Shape (N, STATISTIC_COUNT, width), stored as int8. The default is zeros.

    Returns:
        int8 records of shape (N, record_size).
    """
    if token_statistics is None:
        image_count, width = global_embeddings.shape
        token_statistics = patch_embeddings.new_zeros(image_count, STATISTIC_COUNT, width)
    quantized_statistics = compand_statistics(token_statistics).round().to(torch.int8)
    patch_scales = (patch_embeddings.abs().amax((1, 2)).clamp(min=1e-2) / 126).half()
    quantized_patches = (patch_embeddings / patch_scales[:, None, None]).round().to(torch.int8)
    float16_bytes = torch.cat([global_embeddings.half(), patch_scales[:, None]], 1).view(torch.int8)
    return torch.cat([float16_bytes, quantized_statistics.flatten(1), quantized_patches.flatten(1)], 1)


def pack_vision_output(output: VisionOutput, basis: torch.Tensor) -> torch.Tensor:
    """Project the vision encoder's patch embeddings onto `basis`, and pack its output.

    Args:
        output: The vision encoder's output for N images.
        basis: Shape (patch_width, width).

    Returns:
        int8 records of shape (N, record_size).
    """
    return pack_features(output.embeddings[:, 0], output.embeddings[:, 1:] @ basis.T, output.token_statistics)


def get_record_size(width: int, patch_width: int = 0) -> int:
    """Compute the size of one image's record.

    Args:
        width: Width of the global embedding.
        patch_width: Width of a patch embedding. With 0, the result is the offset of the patch embeddings.

    Returns:
        The size in bytes.
    """
    return 2 * (width + 1) + STATISTIC_COUNT * width + PATCH_COUNT * patch_width


def unpack_global_embeddings(records: torch.Tensor, width: int) -> torch.Tensor:
    """Read the global embeddings, which are at the start of each record.

    Args:
        records: int8 tensor with N rows of at least `2 * width` bytes.
        width: Width of the global embedding.

    Returns:
        Unit vectors of shape (N, width).
    """
    return _view_float16(records, start=0, count=width).float()


def _view_float16(records: torch.Tensor, start: int, count: int) -> torch.Tensor:
    half_bytes = records[:, 2 * start : 2 * (start + count)]
    is_aligned = half_bytes.stride(0) % 2 == half_bytes.storage_offset() % 2 == 0
    return (half_bytes if is_aligned else half_bytes.flatten().clone().view(-1, 2 * count)).view(torch.half)


def convert_boxes_to_patch_scores(boxes: torch.Tensor) -> torch.Tensor:
    """Convert boxes to attention logits over the patches.

    Args:
        boxes: Left, top, right and bottom in [0, 1], of shape (N, 4). A row of NaN selects the whole image.

    Returns:
        Shape (N, PATCH_COUNT): 0 for the patches with the largest overlap, and strongly negative outside the box.
    """
    edges = torch.arange(GRID_SIZE, device=boxes.device)
    left, top, right, bottom = (GRID_SIZE * boxes).T[..., None]
    column_overlaps = (torch.minimum(right, edges + 1) - torch.maximum(left, edges)).clamp(min=0)
    row_overlaps = (torch.minimum(bottom, edges + 1) - torch.maximum(top, edges)).clamp(min=0)
    overlaps = (row_overlaps[:, :, None] * column_overlaps[:, None]).flatten(1)
    return 2 * (overlaps / overlaps.amax(1, keepdim=True) + 1e-6).log().nan_to_num(0)


def convert_patch_scores_to_boxes(patch_scores: torch.Tensor) -> torch.Tensor:
    """Fit a box to the mean and variance of the high-scoring patches around each image's peak.

    Args:
        patch_scores: Shape (N, PATCH_COUNT).

    Returns:
        Left, top, right and bottom in [0, 1], of shape (N, 4).
    """
    indices = torch.arange(PATCH_COUNT, device=patch_scores.device)
    positions = torch.stack([indices % GRID_SIZE, indices // GRID_SIZE], 1) + 0.5
    distances = (positions[:, None] - positions).abs().amax(2)

    # The encoder stores global information in a few isolated tokens, so the peak is found on smoothed scores.
    centered_scores = patch_scores - patch_scores.mean(1, keepdim=True)
    peak_indices = (patch_scores + _NEIGHBOR_WEIGHT * centered_scores @ (distances == 1).float()).argmax(1)
    peak_scores = patch_scores.gather(1, peak_indices[:, None])
    lower_quartiles = patch_scores.kthvalue(PATCH_COUNT // 4 + 1, 1, keepdim=True).values
    thresholds = peak_scores.lerp(lower_quartiles, _BOX_THRESHOLD)
    weights = (patch_scores - thresholds).relu() * (distances[peak_indices] <= 1)

    # An encoder without patch outputs gives constant scores, for which the box is the whole image.
    weights = F.normalize(weights.where(peak_scores - lower_quartiles > 1e-3, 1), p=1)
    centers = weights @ positions
    variances = weights @ positions.square() - centers.square()
    sizes = (12 * variances + 1).sqrt()  # the length of a discrete uniform distribution with this variance
    return (torch.cat([centers - sizes / 2, centers + sizes / 2], 1) / GRID_SIZE).clamp(0, 1)
