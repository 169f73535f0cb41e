"""The equations from a vision encoder's hidden states to the logits of a fitted concept.

`PhotosModel` applies them to cached int8 features, and an exported classifier to differentiable ones. This file is
copied into each export, so it imports only torch. `docs/classifier.md` explains the equations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch.nn import functional as F

GRID_SIZE = 7
MAX_PRIOR_SCORE = 60.0  # its exponential is within the range of float32
MAX_MATCH_LOGIT = 29.0  # a search reserves a higher logit for the images that the user labeled
MAX_COMPANDED_STATISTIC = 127
# A token statistic s is companded to 36 asinh(2 s), which as an int8 is precise near 0 and saturates at 8.5.
_STATISTIC_GAIN, _STATISTIC_SCALE = 2, 36
_MAX_SERIES_ARGUMENT = 0.02  # up to this magnitude, three terms of the series of expm1 are as precise as float32


class VisionOutput(NamedTuple):
    """The pooled output of a vision encoder for N images.

    Args:
        embeddings: Unit vectors of the image, then of each patch in row-major order: (N, 1 + grid ** 2, width).
        token_statistics: The result of `compute_token_statistics`, of shape (N, 3, width).
    """

    embeddings: torch.Tensor
    token_statistics: torch.Tensor


def pool_vision_output(
    network: Any, output: Any, grid_size: int, linear: Callable[..., torch.Tensor] = F.linear
) -> VisionOutput:
    """Pool a vision transformer's tokens into the features of each image.

    Args:
        network: A module with a `vision_model`, and a `visual_projection` if that has no pooling `head`.
        output: The `hidden_states` of `network.vision_model`, and its `last_hidden_state` or, without a `head`, its
            `pooler_output`.
        grid_size: The number of patches along each side. With 0, only the whole image is embedded.
        linear: An implementation of `F.linear`.

    Returns:
        The float32 embeddings and token statistics.
    """
    head = getattr(network.vision_model, "head", None)
    if head is None:  # CLIP has no attention pooling, so each patch gets the embedding of the whole image
        projection = network.visual_projection
        embeddings = projection(output.pooler_output.to(projection.weight.dtype))
        embeddings = embeddings[:, None].expand(-1, 1 + grid_size**2, -1)
    else:
        tokens = output.last_hidden_state.to(head.probe.dtype)
        token_count = tokens.shape[1]
        masks = torch.cat([torch.ones(1, token_count), compute_patch_masks(isqrt(token_count), grid_size)])
        embeddings = pool_windows(head, tokens, masks.to(tokens), linear)
    statistics = compute_token_statistics(output.hidden_states)
    # CLIP's blocks are wider than its embeddings, so only their first channels are kept.
    statistics = F.pad(statistics, (0, embeddings.shape[2] - statistics.shape[2]))
    return VisionOutput(F.normalize(embeddings.float(), dim=2), statistics)


def compute_patch_masks(tokens_per_side: int, grid_size: int) -> torch.Tensor:
    """Compute how much of each token's area lies in each patch of a coarser grid. Both are in row-major order.

    Args:
        tokens_per_side: The side length of the vision transformer's token grid.
        grid_size: The number of patches along each side of the image.

    Returns:
        Fractions from 0 to 1, of shape (grid_size ** 2, tokens_per_side ** 2).
    """
    edges = torch.linspace(0, tokens_per_side, grid_size + 1)[:, None]
    token_starts = torch.arange(tokens_per_side)
    overlaps = (torch.minimum(edges[1:], token_starts + 1) - torch.maximum(edges[:-1], token_starts)).clamp(min=0)
    return torch.kron(overlaps, overlaps)


def pool_windows(
    head: Any, tokens: torch.Tensor, masks: torch.Tensor, linear: Callable[..., torch.Tensor] = F.linear
) -> torch.Tensor:
    """Apply SigLIP's attention pooling head to several windows of each image, as if it attended to each alone.

    The head's single query is constant, so it is folded into the key projection. This also avoids
    `nn.MultiheadAttention`, whose transposed input is a hundred times slower in bfloat16.

    Args:
        head: A `SiglipMultiheadAttentionPoolingHead`.
        tokens: The last hidden states, of shape (N, T, width).
        masks: The weight of each token in each of W windows, of shape (W, T).
        linear: An implementation of `F.linear`.

    Returns:
        The pooled vectors, of shape (N, W, width).
    """
    attention = head.attention
    head_count = attention.num_heads
    query_weight, key_weight, value_weight = attention.in_proj_weight.chunk(3)
    query_bias, _, value_bias = attention.in_proj_bias.chunk(3)  # the key bias shifts all logits equally
    query = F.linear(head.probe.flatten(), query_weight, query_bias).view(head_count, 1, -1)
    head_size = query.shape[2]
    logit_weight = (query @ key_weight.view(head_count, head_size, -1))[:, 0] / head_size**0.5
    logits = (tokens @ logit_weight.T).mT  # (N, head_count, T)
    attention_weights = (logits[:, :, None] + masks.log()).softmax(3)
    values = linear(tokens, value_weight, value_bias).unflatten(2, (head_count, -1)).transpose(1, 2)
    attention_output = (attention_weights @ values).transpose(1, 2).flatten(2)
    pooled_output = linear(attention_output, attention.out_proj.weight, attention.out_proj.bias)
    return pooled_output + head.mlp(head.layernorm(pooled_output))


def compute_token_statistics(hidden_states: Sequence[torch.Tensor]) -> torch.Tensor:
    """Pool the intermediate blocks of a vision transformer, which keep the texture and color that the last discards.

    Args:
        hidden_states: The input of the first block, then the output of each block, each of shape (N, T, width).

    Returns:
        (N, 3, width): the mean token at one third and at two thirds of the depth, and the standard deviation of the
        tokens at half the depth. Tokens are normalized first, or the few with huge norms would dominate.
    """
    depth = len(hidden_states) - 1

    def normalize_tokens(depth_fraction: float) -> torch.Tensor:
        tokens = hidden_states[round(depth_fraction * depth)]
        return F.layer_norm(tokens.float(), tokens.shape[-1:])

    early_mean = normalize_tokens(1 / 3).mean(1)
    late_mean = normalize_tokens(2 / 3).mean(1)
    central_std = normalize_tokens(1 / 2).std(1, correction=0)
    return torch.stack([early_mean, late_mean, central_std], 1)


def compand_statistics(token_statistics: torch.Tensor) -> torch.Tensor:
    """Map token statistics to the range of int8, in which a classifier's weights apply to them.

    Args:
        token_statistics: The result of `compute_token_statistics`.

    Returns:
        Unrounded values of the same shape, whose magnitude is at most `MAX_COMPANDED_STATISTIC`.
    """
    companded_statistics = _STATISTIC_SCALE * torch.asinh(_STATISTIC_GAIN * token_statistics)
    return companded_statistics.clamp(-MAX_COMPANDED_STATISTIC, MAX_COMPANDED_STATISTIC)


class FeatureBatch(Protocol):
    """The features of N images. Each representation of them implements these products in its own fastest way."""

    @property
    def global_embeddings(self) -> torch.Tensor:
        """Unit vectors of shape (N, width)."""

    @property
    def has_statistics(self) -> torch.Tensor:
        """Mask of shape (N,), which is false for an image without token statistics."""

    def project_embeddings(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Apply a linear layer to the global embeddings.

        Args:
            weight: Shape (K, width).
            bias: Shape (K,).

        Returns:
            Outputs of shape (N, K).
        """

    def project_statistics(self, weight: torch.Tensor) -> torch.Tensor:
        """Apply a linear layer to the companded token statistics.

        Args:
            weight: Shape (K, 3 * width).

        Returns:
            Outputs of shape (N, K).
        """

    def compute_patch_scores(self, probes: torch.Tensor) -> torch.Tensor:
        """Compute the dot product of each patch with each probe.

        Args:
            probes: Shape (K, patch_width).

        Returns:
            Scores of shape (K, N, GRID_SIZE ** 2).
        """


class PhraseSimilarities(NamedTuple):
    """The interpreter's input features for K phrases and N images, each of shape (K, N)."""

    global_similarity: torch.Tensor
    max_patch_similarity: torch.Tensor  # a soft maximum
    mean_patch_similarity: torch.Tensor
    average_phrase_similarity: torch.Tensor  # discounts an image that is similar to every caption


@dataclass
class PhraseScorer:
    """One logistic regression on `PhraseSimilarities` for each of K phrases.

    Args:
        vectors: Scaled text embeddings of shape (K + 1, width). The last row is the average phrase.
        patch_vectors: Their projections onto the patch basis, of shape (K, patch_width).
        weights: Shape (K, 4).
        offsets: Biases of shape (K,).
    """

    vectors: torch.Tensor
    patch_vectors: torch.Tensor
    weights: torch.Tensor
    offsets: torch.Tensor

    def compute_similarities(
        self, images: FeatureBatch, patch_scores: torch.Tensor | None = None
    ) -> PhraseSimilarities:
        """Compare each phrase with each image.

        Args:
            images: Features of N images.
            patch_scores: `images.compute_patch_scores(self.patch_vectors)`, if the caller has already computed it.

        Returns:
            The similarities.
        """
        global_similarities = images.project_embeddings(self.vectors).T
        if patch_scores is None:
            patch_scores = images.compute_patch_scores(self.patch_vectors)
        max_similarities = (2 * patch_scores).logsumexp(2) / 2
        return PhraseSimilarities(
            global_similarity=global_similarities[:-1],
            max_patch_similarity=max_similarities,
            mean_patch_similarity=patch_scores.mean(2),
            average_phrase_similarity=global_similarities[-1].expand_as(max_similarities),
        )

    def combine_similarities(self, similarities: PhraseSimilarities) -> torch.Tensor:
        """Apply each phrase's weights and bias.

        Args:
            similarities: The output of `compute_similarities`.

        Returns:
            Logits of shape (K, N).
        """
        logits = self.offsets[:, None]
        for weight, similarity in zip(self.weights.T, similarities, strict=True):
            logits = logits + weight[:, None] * similarity
        return logits

    def compute_logits(self, images: FeatureBatch, patch_scores: torch.Tensor | None = None) -> torch.Tensor:
        """Compute the logit that each phrase is true of each image.

        Args:
            images: Features of N images.
            patch_scores: See `compute_similarities`.

        Returns:
            Logits of shape (K, N).
        """
        return self.combine_similarities(self.compute_similarities(images, patch_scores))


# Conjunctive normal form: a description holds if each of its clauses does, and a clause if any of its phrases does.
type Description = Sequence[PhraseScorer]


@dataclass
class PriorScorer:
    """Computes P prior scores in one pass over the patches: the logit of each description, then each region's score."""

    phrase_vectors: torch.Tensor  # (K + 1, width). This and the next three are the fields of `PhraseScorer`
    phrase_patch_vectors: torch.Tensor
    phrase_weights: torch.Tensor
    phrase_offsets: torch.Tensor
    phrase_clauses: torch.Tensor  # (K, clauses): 1 where a phrase is in a clause
    clause_descriptions: torch.Tensor  # (clauses, descriptions): 1 where a clause is in a description
    region_probes: torch.Tensor  # (regions, patch_width)

    @classmethod
    def build(cls, descriptions: Sequence[Description], region_probes: torch.Tensor, width: int) -> Self:
        """Concatenate the phrases of several descriptions.

        Args:
            descriptions: The descriptions, of which there may be none.
            region_probes: Shape (regions, patch_width).
            width: Width of a text embedding.

        Returns:
            A scorer with `len(descriptions) + regions` outputs.
        """
        clauses = [clause for description in descriptions for clause in description]
        empty = region_probes.new_zeros(0)

        def build_membership(group_sizes: list[int]) -> torch.Tensor:
            identity = torch.eye(len(group_sizes))
            return identity.repeat_interleave(torch.tensor(group_sizes, dtype=torch.long), 0).to(empty)

        average_phrase = clauses[0].vectors[-1:] if clauses else empty.new_zeros(1, width)
        return cls(
            phrase_vectors=torch.cat([*(clause.vectors[:-1] for clause in clauses), average_phrase]),
            phrase_patch_vectors=torch.cat([region_probes[:0], *(clause.patch_vectors for clause in clauses)]),
            phrase_weights=torch.cat([empty.view(0, 4), *(clause.weights for clause in clauses)]),
            phrase_offsets=torch.cat([empty, *(clause.offsets for clause in clauses)]),
            phrase_clauses=build_membership([len(clause.offsets) for clause in clauses]),
            clause_descriptions=build_membership(list(map(len, descriptions))),
            region_probes=region_probes,
        )

    @property
    def score_count(self) -> int:
        """P, the number of descriptions and regions."""
        return self.clause_descriptions.shape[1] + len(self.region_probes)

    def compute_scores(self, images: FeatureBatch) -> torch.Tensor:
        """Score each description and each region.

        Args:
            images: Features of N images.

        Returns:
            Scores of shape (N, P).
        """
        probes = torch.cat([self.phrase_patch_vectors, self.region_probes])
        image_count, phrase_count = images.global_embeddings.shape[0], len(self.phrase_offsets)
        if not len(probes) or image_count == 0:
            return probes.new_zeros(image_count, self.score_count)
        patch_scores = images.compute_patch_scores(probes)
        # No operator gets an empty tensor, as ONNX Runtime does not support that in all of them.
        scores = [self._score_descriptions(images, patch_scores[:phrase_count])] if phrase_count else []
        if len(self.region_probes):
            scores.append(patch_scores[phrase_count:].logsumexp(2).T)
        return torch.cat(scores, 1)

    def _score_descriptions(self, images: FeatureBatch, patch_scores: torch.Tensor) -> torch.Tensor:
        phrases = PhraseScorer(self.phrase_vectors, self.phrase_patch_vectors, self.phrase_weights, self.phrase_offsets)
        phrase_logits = phrases.compute_logits(images, patch_scores).T.clamp(-MAX_PRIOR_SCORE, MAX_PRIOR_SCORE)
        clause_logits = (phrase_logits.exp() @ self.phrase_clauses).log()
        return _convert_to_logits(_compute_log_sigmoid(clause_logits) @ self.clause_descriptions)


@dataclass
class LinearScorer:
    """R linear outputs of an image's features and of its P prior scores, and the logits that follow from them.

    The outputs are in three groups. The second is the prior's logit of each class, and the first corrects its softmax.
    The odds of the third add up to the odds that the image matches at all. A binary concept has only that group.
    With classes, only the first group has weights on the token statistics.
    """

    weight: torch.Tensor  # (R, 4 * width + 2): see `FeatureScaler.unscale_weights`. (R, 1), a bias, without labels
    prior_weight: torch.Tensor  # (R, P)
    prior_bounds: torch.Tensor  # (2, P): prior scores are clamped to this range
    class_prior_weight: torch.Tensor
    center: torch.Tensor  # (width,): see `compute_statistics_gate`
    squared_radius: torch.Tensor
    prior_scorer: PriorScorer
    exclusion_scorer: PriorScorer  # the descriptions that a match must not satisfy

    def compute_log_odds(self, images: FeatureBatch, class_count: int, class_output_count: int) -> torch.Tensor:
        """Compute the log odds of each class, or of the binary concept, against no match.

        Args:
            images: Features of N images.
            class_count: The number of classes.
            class_output_count: The size of each of the first two groups of outputs, which is 0 for a binary concept.

        Returns:
            Logits of shape (N, class_count), or (N, 1) for a binary concept.
        """
        # The images are along the last axis, since reductions over a short last axis are not vectorized.
        outputs = self._apply_weight(images, class_output_count or len(self.weight))
        if self.prior_scorer.score_count:
            prior_scores = self.prior_scorer.compute_scores(images).clamp(*self.prior_bounds)
            outputs = outputs + self.prior_weight @ prior_scores.T
        match_outputs = outputs[2 * class_output_count :]
        log_match = _compute_log_sigmoid(squash_logits(match_outputs.logsumexp(0, keepdim=True)))
        if self.exclusion_scorer.score_count:
            exclusion_logits = self.exclusion_scorer.compute_scores(images)
            log_match = log_match + _compute_log_sigmoid(-exclusion_logits).sum(1)
        if not class_output_count:
            return _convert_to_logits(log_match).T

        corrections, class_prior_logits = outputs[: 2 * class_output_count].chunk(2)
        class_outputs = self.class_prior_weight * class_prior_logits.softmax(0) + corrections
        log_outputs = log_match + class_outputs.log_softmax(0)  # the classes, then one output for any negatives
        log_no_match = log_match - _convert_to_logits(log_match)
        log_no_class = torch.cat([log_no_match, log_outputs[class_count:]]).logsumexp(0, keepdim=True)
        return (log_outputs[:class_count] - log_no_class).T

    def _apply_weight(self, images: FeatureBatch, statistics_output_count: int) -> torch.Tensor:
        """Return outputs of shape (R, N), of which the first `statistics_output_count` use the token statistics."""
        bias = self.weight[:, -1]
        image_count, width = images.global_embeddings.shape
        if self.weight.shape[1] == 1:
            return bias[:, None].expand(-1, image_count)
        statistics_weight = self.weight[:statistics_output_count, width:-1]
        statistics_terms = images.project_statistics(statistics_weight[:, :-1]) + statistics_weight[:, -1]
        gate = compute_statistics_gate(images, self.center, self.squared_radius)
        embedding_terms = images.project_embeddings(self.weight[:, :width], bias)
        padding = (0, len(self.weight) - statistics_output_count)
        return (embedding_terms + F.pad(gate * statistics_terms, padding)).T.contiguous()


def compute_statistics_gate(images: FeatureBatch, center: torch.Tensor, squared_radius: torch.Tensor) -> torch.Tensor:
    """Compute the factor on the token statistics, which extrapolate badly to images from another domain.

    Args:
        images: Features of N images.
        center: The mean global embedding of the training images, of shape (width,).
        squared_radius: The squared distance from `center` that covers most training images.

    Returns:
        Shape (N, 1): 1 within the radius, decaying outside it, and 0 for an image without token statistics.
    """
    squared_distances = 1 - images.global_embeddings @ (2 * center) + center @ center
    gate = (squared_radius / squared_distances.clamp(min=1e-6)).clamp(max=1)
    return (gate * images.has_statistics)[:, None]


def squash_logits(logits: torch.Tensor) -> torch.Tensor:
    """Map logits monotonically to magnitudes below `MAX_MATCH_LOGIT`.

    Args:
        logits: Any shape.

    Returns:
        Logits of the same shape, which are nearly unchanged around 0.
    """
    return logits * torch.rsqrt(1 + (logits / MAX_MATCH_LOGIT).square())


def _convert_to_logits(log_probabilities: torch.Tensor) -> torch.Tensor:
    """Return log odds, without losing the precision of probabilities near 1."""
    return log_probabilities - (-_compute_expm1(log_probabilities)).clamp(min=1e-30).log()


# ONNX has neither of these two operators. The exporter's log(sigmoid(x)) and exp(x) - 1 round a probability near 1
# to 1, which would corrupt every logit above about 10.
def _compute_log_sigmoid(logits: torch.Tensor) -> torch.Tensor:
    return -F.softplus(-logits) if torch.onnx.is_in_onnx_export() else F.logsigmoid(logits)


def _compute_expm1(values: torch.Tensor) -> torch.Tensor:
    if not torch.onnx.is_in_onnx_export():
        return torch.expm1(values)
    series = values * (1 + values / 2 * (1 + values / 3))
    return torch.where(values.abs() < _MAX_SERIES_ARGUMENT, series, values.exp() - 1)
