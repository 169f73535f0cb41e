"""Phrases that are significantly more often true of one set of images than of another, by a permutation test."""

from math import comb
from typing import Any

import torch
from torch.nn import functional as F

from latentlang.models.common.layers import apply_linear
from latentlang.models.few_shot.inputs import EmbeddingSet

from .background import BackgroundPrior
from .image_features import ImageFeatures
from .interpreter import SIMILARITY_SCALE, PhraseIndex
from .training_set import find_near_duplicates

TOO_FEW_IMAGES_NOTE = "These are too few images to rule out chance"

_SCREENING_IMAGE_COUNT = 384  # of each set, on which all the candidates are scored
_CANDIDATE_COUNT, _SHORTLIST_SIZE = 700, 64  # the shortlist is then scored on all the images
_PERMUTATION_COUNT, _SIGNIFICANCE_LEVEL = 400, 0.08
_MIN_VARIANCE = 0.01  # keeps the statistic small for a phrase that is true of no image
_MIN_PARTITION_COUNT = 100  # with fewer possible partitions of the images, the test has no power
_MAX_NEGATIVE_SHARE = 0.5
_MIN_SYNONYM_CORRELATION, _MIN_SYNONYM_COSINE, _MIN_RELATED_COSINE = 0.75, 0.7, 0.15
_STATISTIC_WEIGHT, _RANKING_FREQUENCY_WEIGHT, _CANDIDATE_FREQUENCY_WEIGHT = 10, 0.7, 1.5
_MAX_RESULTS = 8
_BATCH_SIZE, _MAX_DEDUPLICATED_IMAGES = 1024, 8192
_MIN_DUPLICATE_COSINE = 0.94  # between embeddings that are centered on photographs in general


def describe_differences(
    positives: EmbeddingSet, negatives: EmbeddingSet, prior: BackgroundPrior, phrase_index: PhraseIndex
) -> list[dict[str, Any]]:
    """Find the phrases that separate two sets. The candidates are chosen without using the set labels.

    Args:
        positives: The images to describe.
        negatives: The images to contrast them with.
        prior: The mean embedding, for detecting near-duplicates.
        phrase_index: The interpreter and its vocabulary.

    Returns:
        One dict for each group of synonyms, best first, with the keys that `latentlang.describe` documents.
    """
    vocabulary, device = phrase_index.vocabulary, phrase_index.basis.device
    if not len(vocabulary):
        return []

    def load_features(images: EmbeddingSet, rows: torch.Tensor) -> ImageFeatures:
        return ImageFeatures(images.load_embeddings(rows).to(device), prior.width)

    def compute_probabilities(phrase_ids: list[int], images: EmbeddingSet) -> torch.Tensor:
        batches = (load_features(images, rows) for rows in torch.arange(len(images)).split(_BATCH_SIZE))
        return torch.cat([phrase_index.compute_logits(phrase_ids, batch).sigmoid().cpu() for batch in batches], 1)

    # Screen many candidates on a sample of the images.
    positive_rows, negative_rows = _select_distinct_rows(positives, prior), _select_distinct_rows(negatives, prior)
    sample = load_features(positives, positive_rows[:_SCREENING_IMAGE_COUNT])
    sample_positive_count = len(sample)
    sample += load_features(negatives, negative_rows[:_SCREENING_IMAGE_COUNT])
    candidate_ids = _select_candidates(sample, phrase_index)
    sample_probabilities = phrase_index.compute_logits(candidate_ids.tolist(), sample).sigmoid().cpu()
    frequencies = vocabulary.frequencies[candidate_ids].cpu()
    screening_scores = _compute_observed_statistics(sample_probabilities, sample_positive_count) + 0.3 * frequencies
    shortlist = screening_scores.topk(min(_SHORTLIST_SIZE, len(candidate_ids))).indices
    phrase_ids = candidate_ids.cpu()[shortlist].tolist()

    # Test the shortlist on all the images.
    positive_probabilities = compute_probabilities(phrase_ids, positives)
    groups = [positive_probabilities[:, positive_rows], compute_probabilities(phrase_ids, negatives)[:, negative_rows]]
    probabilities = torch.cat(groups, 1)
    statistics = _compute_observed_statistics(probabilities, len(positive_rows))
    positive_shares, negative_shares = ((group > 0.5).float().mean(1) for group in groups)
    can_test = comb(len(sample), sample_positive_count) >= _MIN_PARTITION_COUNT
    if can_test:
        is_accepted = statistics > _compute_critical_value(sample_probabilities, sample_positive_count)
        is_accepted &= (negative_shares < _MAX_NEGATIVE_SHARE) & (positive_shares > negative_shares)
        is_accepted &= positive_shares * len(positive_rows) > 1.5  # true of at least two images
    else:
        is_accepted = (positive_shares == 1) & (negative_shares == 0)

    # Among phrases that select the same images, rank first the one that is most similar to those images.
    vectors = vocabulary.get_vectors(phrase_ids)
    positive_embeddings, negative_embeddings = sample.global_embeddings.tensor_split([sample_positive_count])
    image_weights = F.normalize(sample_probabilities[shortlist, :sample_positive_count].to(device), p=1)
    directions = image_weights @ positive_embeddings - negative_embeddings.mean(0)
    similarities = (SIMILARITY_SCALE * directions * vectors).sum(1).cpu()
    scores = _STATISTIC_WEIGHT * statistics / statistics.max().clamp(min=1) + similarities
    scores += _RANKING_FREQUENCY_WEIGHT * frequencies[shortlist]
    ranking = [index for index in scores.argsort(descending=True).tolist() if is_accepted[index]]

    texts = [vocabulary.entries[phrase_id].phrase for phrase_id in phrase_ids]
    results = []
    for index, synonym_indices in _group_synonyms(ranking, probabilities, vectors.cpu()).items():
        positive_share, negative_share = float(positive_shares[index]), float(negative_shares[index])
        result = {
            "description": texts[index],
            "score": positive_share - negative_share,
            "true_of": positive_probabilities[index].tolist(),
            "share": positive_share,
            "share_of_negatives": negative_share,
            "synonyms": [texts[synonym_index] for synonym_index in synonym_indices],
        }
        results.append(result if can_test else result | {"note": TOO_FEW_IMAGES_NOTE})
    return results[:_MAX_RESULTS]


def _select_distinct_rows(images: EmbeddingSet, prior: BackgroundPrior) -> torch.Tensor:
    """Return the rows in shuffled order, without near-duplicates, which are not independent observations."""
    rows, remaining_rows = images.shuffled_rows.tensor_split([_MAX_DEDUPLICATED_IMAGES])
    records = torch.cat(list(images.iter_feature_prefixes(2 * prior.width, _BATCH_SIZE)))[rows]
    embeddings = prior.center_embeddings(ImageFeatures(records.to(prior.cell_mean.device), prior.width))
    is_first = find_near_duplicates(embeddings, _MIN_DUPLICATE_COSINE).is_first
    return torch.cat([rows[is_first.cpu()], remaining_rows])


def _select_candidates(images: ImageFeatures, phrase_index: PhraseIndex) -> torch.Tensor:
    """Return the ids of the phrases that are most similar to a few of the images, favoring frequent ones."""
    vocabulary = phrase_index.vocabulary
    similarities = SIMILARITY_SCALE * apply_linear(vocabulary.vectors, images.global_embeddings)
    top_count = max(1, min(3, len(images) // 3))
    scores = similarities.topk(top_count, 1).values.mean(1) + _CANDIDATE_FREQUENCY_WEIGHT * vocabulary.frequencies
    return scores.topk(min(_CANDIDATE_COUNT, len(scores))).indices


def _compute_z_statistics(probabilities: torch.Tensor, is_positive: torch.Tensor) -> torch.Tensor:
    """Return two-sample z statistics (K, P), from `probabilities` (K, N) and P partitions `is_positive` (P, N)."""
    positive_count, negative_count = is_positive.sum(1, keepdim=True), (~is_positive).sum(1, keepdim=True)
    mean_differences = probabilities @ torch.where(is_positive, 1 / positive_count, -1 / negative_count).T
    variances = probabilities.var(1, correction=0, keepdim=True) + _MIN_VARIANCE
    return mean_differences / (variances * (1 / positive_count + 1 / negative_count).T).sqrt()


def _compute_observed_statistics(probabilities: torch.Tensor, positive_count: int) -> torch.Tensor:
    is_positive = torch.arange(probabilities.shape[1]) < positive_count
    return _compute_z_statistics(probabilities, is_positive[None])[:, 0]


def _compute_critical_value(probabilities: torch.Tensor, positive_count: int) -> torch.Tensor:
    """Return the upper quantile of the maximum statistic over the phrases, under random permutations of the labels."""
    noise = torch.rand(_PERMUTATION_COUNT, probabilities.shape[1], generator=torch.Generator().manual_seed(0))
    is_positive = noise.argsort(1) < positive_count
    return _compute_z_statistics(probabilities, is_positive).amax(0).quantile(1 - _SIGNIFICANCE_LEVEL)


def _group_synonyms(ranking: list[int], probabilities: torch.Tensor, vectors: torch.Tensor) -> dict[int, list[int]]:
    """Return the index of each group's best phrase, mapped to the indices of its synonyms."""
    standardized = F.normalize(probabilities - probabilities.mean(1, keepdim=True))
    vectors = F.normalize(vectors)
    cosines = vectors @ vectors.T
    # On a few images any two phrases may correlate, so their embeddings must be related too.
    is_correlated = (standardized @ standardized.T > _MIN_SYNONYM_CORRELATION) & (cosines > _MIN_RELATED_COSINE)
    is_synonym = (cosines > _MIN_SYNONYM_COSINE) | is_correlated
    groups: dict[int, list[int]] = {}
    for index in ranking:
        best_index = next((best_index for best_index in groups if is_synonym[best_index, index]), None)
        if best_index is None:
            groups[index] = []
        else:
            groups[best_index].append(index)
    return groups
