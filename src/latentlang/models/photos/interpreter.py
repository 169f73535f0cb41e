"""L3's interpreter for photographs, which gives the probability that a phrase is true of an image."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from latentlang.models.image_classifier.scoring import PhraseScorer, PhraseSimilarities

from .image_features import ImageFeatures
from .vocabulary import PhraseVocabulary

SIMILARITY_SCALE = 50  # image-text cosines differ by hundredths, and this factor brings them to the scale of logits
TYPICAL_PHRASE_NORM = 0.33  # general words have a smaller norm, and match every image weakly
_MIN_SYNONYM_COSINE = 0.8
_SYNONYM_CANDIDATE_COUNT = 8
_MAX_PAIRS_PER_BATCH = 2**16  # of phrases and images


class PhraseInterpreter(nn.Module):
    """A hypernetwork that maps text embeddings to the weights and biases of a `PhraseScorer`.

    Args:
        width: Width of a text embedding.
        patch_width: Width of a patch embedding.
        landmark_count: Number of phrases with a fitted bias, which other phrases interpolate.
    """

    # The names of the buffers, parameters and submodules are checkpoint keys.
    usual_whole: torch.Tensor  # (width,): the mean global embedding of photographs
    usual_cell: torch.Tensor  # (patch_width,): their mean patch embedding
    landmarks: torch.Tensor  # (landmark_count, patch_width): unit vectors

    def __init__(self, width: int, patch_width: int, landmark_count: int) -> None:
        super().__init__()
        self.register_buffer("usual_whole", torch.zeros(width))
        self.register_buffer("usual_cell", torch.zeros(patch_width))
        self.register_buffer("landmarks", torch.zeros(landmark_count, patch_width, dtype=torch.half))
        self.weights = nn.Linear(1, len(PhraseSimilarities._fields))
        self.offset = nn.Linear(3, 1)
        self.landmark_offsets = nn.Parameter(torch.zeros(landmark_count))

    def compute_landmark_similarities(self, projected_vectors: torch.Tensor) -> torch.Tensor:
        """Evaluate a cubic kernel between phrases and the landmarks.

        Args:
            projected_vectors: Shape (K, patch_width).

        Returns:
            Similarities of shape (K, landmark_count).
        """
        return (F.normalize(projected_vectors) @ self.landmarks.float().T) ** 3

    def forward(self, vectors: torch.Tensor, average_vector: torch.Tensor, basis: torch.Tensor) -> PhraseScorer:
        """Build the scorer of K phrases.

        Args:
            vectors: Text embeddings minus `average_vector`, of shape (K, width).
            average_vector: The mean text embedding, of shape (width,).
            basis: The patch basis, of shape (patch_width, width).

        Returns:
            The scorer.
        """
        projected_vectors = vectors @ basis.T  # the projection removes most of what identifies a phrase's language
        norms = 10 * (projected_vectors.norm(dim=1, keepdim=True) - TYPICAL_PHRASE_NORM)
        scaled_vectors = SIMILARITY_SCALE * torch.cat([vectors, average_vector[None]])
        patch_vectors = SIMILARITY_SCALE * projected_vectors

        phrase_statistics = [norms[:, 0], scaled_vectors[:-1] @ self.usual_whole, patch_vectors @ self.usual_cell]
        base_bias = self.offset(torch.stack(phrase_statistics, 1))[:, 0]
        landmark_bias = self.compute_landmark_similarities(projected_vectors) @ self.landmark_offsets
        return PhraseScorer(scaled_vectors, patch_vectors, self.weights(norms.clamp(-2, 2)), base_bias + landmark_bias)


class PhraseIndex(NamedTuple):
    """The interpreter together with its vocabulary. All vectors are offsets from the vocabulary's mean."""

    interpreter: PhraseInterpreter
    vocabulary: PhraseVocabulary
    basis: torch.Tensor  # (patch_width, width)

    def build_scorer(self, vectors: torch.Tensor) -> PhraseScorer:
        """Build a scorer with one output for each vector.

        Args:
            vectors: Shape (K, width).

        Returns:
            The scorer.
        """
        return self.interpreter(vectors, self.vocabulary.mean, self.basis)

    def build_disjunction(self, texts: Iterable[str], vectors: torch.Tensor) -> PhraseScorer:
        """Build a scorer of phrases and their hyponyms, whose odds sum to the odds that any of them is true.

        Args:
            texts: K phrases.
            vectors: Their vectors, of shape (K, width).

        Returns:
            The scorer.
        """
        return self.build_scorer(self.expand_with_hyponyms(texts, vectors))

    def find_synonym(self, text: str, vector: torch.Tensor) -> int | None:
        """Find the vocabulary phrase with the same meaning as a text, in any language or inflection.

        An English vector lies almost entirely in the span of `basis`, and needs a high cosine, since "a red car" is not
        "a car". In another language it lies partly outside that span, and the threshold is lower by as much.

        Args:
            text: The phrase to look up.
            vector: Its vector, of shape (width,).

        Returns:
            The synonym's id, or None.
        """
        phrase_id = self.vocabulary.phrase_ids.get(text.lower())
        if phrase_id is not None or not len(self.vocabulary):
            return phrase_id
        candidate_ids = self.vocabulary.find_nearest(vector, _SYNONYM_CANDIDATE_COUNT)
        projected_vector = self.basis @ vector
        projected_candidates = self.vocabulary.get_vectors(candidate_ids) @ self.basis.T
        best_cosine, best_index = F.cosine_similarity(projected_candidates, projected_vector).max(0)
        norm_ratio = float(projected_vector.norm() / vector.norm())
        return candidate_ids[best_index] if best_cosine > max(_MIN_SYNONYM_COSINE, norm_ratio - 0.02) else None

    def expand_with_hyponyms(self, texts: Iterable[str], vectors: torch.Tensor) -> torch.Tensor:
        """Append the vectors of the phrases' hyponyms.

        Args:
            texts: K phrases.
            vectors: Their vectors, of shape (K, width).

        Returns:
            Vectors of shape (K + hyponym_count, width).
        """
        hyponym_ids: set[int] = set()
        for text, vector in zip(texts, vectors, strict=True):
            synonym_id = self.find_synonym(text, vector)
            if synonym_id is not None:
                hyponym_ids.update(self.vocabulary.get_hyponym_ids(synonym_id))
        return torch.cat([vectors, self.vocabulary.get_vectors(sorted(hyponym_ids))])

    def compute_logits(self, phrase_ids: list[int], images: ImageFeatures) -> torch.Tensor:
        """Compute the logit that each vocabulary phrase, or one of its hyponyms, is true of each image.

        Args:
            phrase_ids: The ids of K phrases.
            images: Features of N images.

        Returns:
            Logits of shape (K, N).
        """
        groups = [[phrase_id, *self.vocabulary.get_hyponym_ids(phrase_id)] for phrase_id in phrase_ids]
        unique_ids = sorted(set().union(*groups))
        row_by_id = {phrase_id: row for row, phrase_id in enumerate(unique_ids)}
        scorer = self.build_scorer(self.vocabulary.get_vectors(unique_ids))

        batch_size = max(1, _MAX_PAIRS_PER_BATCH // len(unique_ids))
        batches = (images[start : start + batch_size] for start in range(0, len(images), batch_size))
        logits = torch.cat([scorer.compute_logits(batch) for batch in batches], 1)
        group_rows = ([row_by_id[phrase_id] for phrase_id in group] for group in groups)
        return torch.stack([logits[rows].logsumexp(0) for rows in group_rows])
