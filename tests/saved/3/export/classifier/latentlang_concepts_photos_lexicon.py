"""The interpreter with the words that it knows."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.nn import functional as F

from .latentlang_concepts_photos_interpreter import Interpreter, Phrases
from .latentlang_concepts_photos_regions import Photos
from .latentlang_concepts_photos_vocabulary import Vocabulary

SAME_MEANING = 0.8  # as a cosine, at the least
COMPARED = 8  # of the phrases nearest to a text


class Lexicon(NamedTuple):
    interpreter: Interpreter
    vocabulary: Vocabulary
    basis: torch.Tensor  # of the cells

    def phrases(self, vectors: torch.Tensor) -> Phrases:
        """From offsets (K, width) from the vocabulary's mean."""
        return self.interpreter(vectors, self.vocabulary.mean, self.basis)

    def synonym_of(self, text: str, vector: torch.Tensor) -> int | None:
        """The phrase that means what this text does, whatever its language or its form.

        English lies almost wholly in the basis, and must be very near: "a red car" is not "a car". Another language
        lies partly outside it, and may be as much further off.
        """
        if (number := self.vocabulary.numbers.get(text.lower())) is not None or not len(self.vocabulary):
            return number
        nearest, meaning = self.vocabulary.nearest(vector, COMPARED), self.basis @ vector
        cosine, place = F.cosine_similarity(self.vocabulary.vectors_of(nearest) @ self.basis.T, meaning).max(0)
        share_in_basis = float(meaning.norm() / vector.norm())
        return nearest[place] if cosine > max(SAME_MEANING, share_in_basis - 0.02) else None

    def covering(self, texts: Iterable[str], vectors: torch.Tensor) -> torch.Tensor:
        """The vectors of these texts, and of the narrower phrases that they cover."""
        vocabulary = self.vocabulary
        synonyms = {self.synonym_of(text, vector) for text, vector in zip(texts, vectors, strict=True)}
        narrower = {number for synonym in synonyms if synonym is not None for number in vocabulary.narrower(synonym)}
        return torch.cat([vectors, vocabulary.vectors_of(sorted(narrower))])

    def any_of(self, texts: Iterable[str], vectors: torch.Tensor) -> Phrases:
        """Their odds add up to the odds that any is true."""
        return self.phrases(self.covering(texts, vectors))

    def truth(self, numbers: list[int], photos: Photos) -> torch.Tensor:
        """(K, N): the log odds of the vocabulary's phrases, each with the narrower ones that it covers."""
        groups = [[number, *self.vocabulary.narrower(number)] for number in numbers]
        places = {number: place for place, number in enumerate(sorted({one for group in groups for one in group}))}
        phrases = self.phrases(self.vocabulary.vectors_of(list(places)))
        at_once = max(1, 2**16 // len(places))
        parts = [phrases.log_odds(photos[start : start + at_once]) for start in range(0, len(photos), at_once)]
        log_odds = torch.cat(parts, 1)
        return torch.stack([log_odds[[places[number] for number in group]].logsumexp(0) for group in groups])
