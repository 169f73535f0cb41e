"""Retrieval of what positive examples share and the background lacks: an image region, and candidate phrases."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from latentlang.models.common.layers import apply_linear

from .background import BackgroundPrior, BackgroundSample
from .image_features import PATCH_COUNT, ImageFeatures
from .interpreter import SIMILARITY_SCALE, PhraseIndex
from .vocabulary import COMMON_ZIPF_FREQUENCY, PhraseVocabulary

# The constants of this module were chosen on the datasets that the interpreter is fitted on.
_BACKGROUND_IMAGE_COUNT = 32  # that each patch of an example is compared with
_BACKGROUND_PENALTY = 1.1  # the weight of a patch's similarity to the background, against that to other examples
_ATTENTION_SCALE = 20  # the inverse temperature over an example's patches
_PROBE_SCALE = 10  # the inverse temperature over a query's patches
_GLOBAL_CANDIDATE_COUNT, _REGION_CANDIDATE_COUNT = 40, 24


class SharedRegion(NamedTuple):
    """A linear probe for the patches that E examples have in common."""

    probe: torch.Tensor  # (patch_width,)
    held_out_probes: torch.Tensor  # (E, patch_width): each is fitted without that example's patches
    patch_scores: torch.Tensor  # (E, PATCH_COUNT): attention logits that locate the region in each example
    boxed_share: float  # the fraction of the examples that have a box


class PhraseCandidates(NamedTuple):
    """K vocabulary phrases that may describe E examples."""

    phrase_ids: torch.Tensor  # (K,)
    z_scores: torch.Tensor  # (K, E): the phrase's logit on each example, standardized on the background
    logits: torch.Tensor  # (K,): the unnormalized log probability that the phrase is the concept

    def compute_mean_vector(self, vocabulary: PhraseVocabulary) -> torch.Tensor:
        """Average the candidates' vectors, weighted by their probabilities.

        Args:
            vocabulary: The vocabulary that `phrase_ids` index.

        Returns:
            A vector of shape (width,).
        """
        return self.logits.softmax(0) @ vocabulary.vectors[self.phrase_ids]


def fit_shared_region(
    examples: ImageFeatures, box_scores: torch.Tensor, background: BackgroundSample, prior: BackgroundPrior
) -> SharedRegion:
    """Fit a probe to the patches that have a close match in the other examples, and none in the background.

    Args:
        examples: Features of E positive examples.
        box_scores: The output of `convert_boxes_to_patch_scores`, of shape (E, PATCH_COUNT).
        background: Images that mostly lack the concept.
        prior: The whitening of patch embeddings.

    Returns:
        The probe, and the region in each example.
    """
    example_count = len(examples)
    patches = prior.whiten_patches(examples.patch_embeddings)
    background_patches = prior.whiten_patches(background.sample_images(_BACKGROUND_IMAGE_COUNT).patch_embeddings)
    background_similarities = apply_linear(patches, background_patches.flatten(0, 1))
    background_match = background_similarities.view(example_count, PATCH_COUNT, -1, PATCH_COUNT).amax(3).mean(2)

    similarities = apply_linear(patches, patches.flatten(0, 1)).view(example_count, PATCH_COUNT, -1, PATCH_COUNT)
    best_matches = (similarities + (box_scores / _ATTENTION_SCALE).clamp(min=-1)).amax(3)
    is_other_example = 1 - torch.eye(example_count, device=patches.device)
    example_match = (best_matches * is_other_example[:, None]).sum(2) / max(1, example_count - 1)
    contrast = _ATTENTION_SCALE * (example_match - _BACKGROUND_PENALTY * background_match)
    patch_scores = contrast * (1 if example_count > 1 else 0.5) + box_scores

    region_embeddings = (patch_scores.softmax(1)[:, None] @ patches)[:, 0]
    directions = F.normalize(torch.cat([region_embeddings.sum(0, keepdim=True), is_other_example @ region_embeddings]))
    # Normalizing every query patch would dominate the cost of a search, so the probe is divided by a typical norm.
    unnormalized_patches = (examples.patch_embeddings - prior.cell_mean) @ prior.cell_whitening
    mean_norm = unnormalized_patches.norm(dim=2).mean().clamp(min=1e-3)
    probes = _PROBE_SCALE * directions @ prior.cell_whitening / mean_norm
    has_box = box_scores.amin(1, keepdim=True) < -1
    return SharedRegion(probes[0], probes[1:], box_scores.where(has_box, patch_scores), float(has_box.float().mean()))


def retrieve_phrases(
    examples: ImageFeatures, region: SharedRegion, background: BackgroundSample, phrase_index: PhraseIndex
) -> PhraseCandidates:
    """Shortlist phrases by their similarity to the examples and to the shared region, and rescore the shortlist.

    Args:
        examples: Features of the positive examples.
        region: The region that they share.
        background: Images that mostly lack the concept.
        phrase_index: The interpreter and its vocabulary.

    Returns:
        The scored shortlist.
    """
    frequencies = phrase_index.vocabulary.frequencies
    global_query = examples.global_embeddings.mean(0) - 0.6 * background.weights @ background.images.global_embeddings
    mean_background_patch = background.subsample.patch_embeddings.mean((0, 1))
    mean_region = examples.pool_patches(region.patch_scores).mean(0)
    region_query = (mean_region - 0.8 * mean_background_patch) @ phrase_index.basis
    queries = torch.stack([global_query, region_query])
    global_similarities, region_similarities = SIMILARITY_SCALE * queries @ phrase_index.vocabulary.vectors.T

    global_scores = global_similarities + 0.4 * frequencies
    box_scores = 5 * region_similarities + 2 * frequencies  # with boxes, the rest of each image is irrelevant
    common_phrase_scores = region_similarities - 99 * (frequencies <= COMMON_ZIPF_FREQUENCY)
    region_scores = box_scores if region.boxed_share else common_phrase_scores
    shortlists = [
        scores.topk(min(count, len(scores))).indices
        for scores, count in ((global_scores, _GLOBAL_CANDIDATE_COUNT), (region_scores, _REGION_CANDIDATE_COUNT))
    ]
    candidates = score_candidates(torch.cat(shortlists).unique(), examples, background, phrase_index)
    return candidates._replace(logits=candidates.logits.lerp(box_scores[candidates.phrase_ids], region.boxed_share))


def score_candidates(
    phrase_ids: torch.Tensor, examples: ImageFeatures, background: BackgroundSample, phrase_index: PhraseIndex
) -> PhraseCandidates:
    """Score phrases by whether they are true of every example, rarely true of the background, and frequent in text.

    Args:
        phrase_ids: Shape (K,).
        examples: Features of the positive examples.
        background: Images that mostly lack the concept.
        phrase_index: The interpreter and its vocabulary.

    Returns:
        The scored phrases.
    """
    scorer = phrase_index.build_scorer(phrase_index.vocabulary.vectors[phrase_ids])
    example_logits = scorer.compute_logits(examples)
    background_logits = scorer.compute_logits(background.subsample)
    background_stds = background_logits.std(1, keepdim=True) + 0.1
    z_scores = (example_logits - background_logits.mean(1, keepdim=True)) / background_stds

    specificity = 1.6 * z_scores.mean(1) + 0.8 * z_scores.amin(1)
    log_likelihood = 1.6 * F.logsigmoid(example_logits).mean(1)
    log_prior = phrase_index.vocabulary.frequencies[phrase_ids]
    return PhraseCandidates(phrase_ids, z_scores, specificity + log_likelihood + log_prior)
