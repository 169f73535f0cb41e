"""The phrases that the model retrieves descriptions from, with their text embeddings."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import nn

# An "action" needs a person or an animal as its subject, and an "activity" does not. Checkpoints store the index.
PHRASE_CATEGORIES = (
    *("thing", "people", "animal", "activity", "action", "scene"),
    *("color", "material", "quality", "style", "phrase"),
)
COMMON_ZIPF_FREQUENCY = 3.5
_BODY_PARTS = {"a beard", "a face", "a hand", "a smile", "a tattoo", "an eye", "feet", "hair"}  # in category "people"


class VocabularyEntry(NamedTuple):
    """One phrase of a `PhraseVocabulary`."""

    phrase: str
    category: str
    frequency: float  # on the Zipf scale: 3 is once in a million words, and 6 is once in a thousand
    hyponyms: tuple[str, ...] = ()  # phrases that imply this one, as "a boy" implies "a person"


class PhraseVocabulary(nn.Module):
    """Phrases and their embeddings, each of which is stored as an int8 offset from the mean embedding.

    Args:
        phrase_count: Number of phrases.
        width: Width of a text embedding.
        text_size: Size in bytes of the serialized phrases.
    """

    mean: torch.Tensor  # (width,)
    offsets: torch.Tensor  # (phrase_count, width)
    scales: torch.Tensor  # (phrase_count,): the quantization scale of each offset
    kinds: torch.Tensor  # (phrase_count,): indices into PHRASE_CATEGORIES
    frequencies: torch.Tensor  # (phrase_count,)
    text: torch.Tensor  # UTF-8, with one line for each phrase: the phrase and its hyponyms, separated by tabs

    def __init__(self, phrase_count: int, width: int, text_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("offsets", torch.zeros(phrase_count, width, dtype=torch.int8))
        self.register_buffer("scales", torch.zeros(phrase_count))
        self.register_buffer("kinds", torch.zeros(phrase_count, dtype=torch.uint8))
        self.register_buffer("frequencies", torch.zeros(phrase_count))
        self.register_buffer("text", torch.zeros(text_size, dtype=torch.uint8))
        self._vectors = torch.zeros(0, device="cpu")

    @classmethod
    def from_entries(cls, entries: list[VocabularyEntry], offsets: torch.Tensor, mean: torch.Tensor) -> Self:
        """Build a vocabulary by quantizing embeddings.

        Args:
            entries: The phrases.
            offsets: Their embeddings minus `mean`, of shape (phrase_count, width).
            mean: The mean embedding, of shape (width,).

        Returns:
            The vocabulary, on the CPU.
        """
        text = "\n".join("\t".join([entry.phrase, *entry.hyponyms]) for entry in entries).encode()
        offsets = offsets.cpu()
        vocabulary = cls(len(offsets), len(mean), len(text))
        vocabulary.mean.copy_(mean)
        vocabulary.scales.copy_(offsets.abs().amax(1).clamp(min=1e-9) / 127)
        vocabulary.offsets.copy_((offsets / vocabulary.scales[:, None]).round())
        vocabulary.kinds.copy_(torch.tensor([PHRASE_CATEGORIES.index(entry.category) for entry in entries]))
        vocabulary.frequencies.copy_(torch.tensor([entry.frequency for entry in entries]))
        vocabulary.text.copy_(torch.tensor(list(text)))
        return vocabulary

    @classmethod
    def from_model_weights(cls, weights: dict[str, torch.Tensor]) -> Self:
        """Load the vocabulary of a `PhotosModel` checkpoint.

        Args:
            weights: The state dict of the whole model.

        Returns:
            The vocabulary.
        """
        prefix = "vocabulary."
        state_dict = {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
        phrase_count, width = state_dict["offsets"].shape
        vocabulary = cls(phrase_count, width, len(state_dict["text"]))
        vocabulary.load_state_dict(state_dict)
        return vocabulary

    def __len__(self) -> int:
        return len(self.offsets)

    @cached_property
    def entries(self) -> list[VocabularyEntry]:
        """The entries, in the order of their ids."""
        lines = self.text.cpu().numpy().tobytes().decode().split("\n")
        entries = []
        for line, category_index, frequency in zip(lines, self.kinds.tolist(), self.frequencies.tolist(), strict=False):
            phrase, *hyponyms = line.split("\t")
            entries.append(VocabularyEntry(phrase, PHRASE_CATEGORIES[category_index], frequency, tuple(hyponyms)))
        return entries

    @cached_property
    def phrase_ids(self) -> dict[str, int]:
        """The id of each phrase."""
        return {entry.phrase: phrase_id for phrase_id, entry in enumerate(self.entries)}

    @cached_property
    def animate_phrases(self) -> set[str]:
        """The phrases that name a person or an animal."""
        phrases = {entry.phrase for entry in self.entries if entry.category in ("people", "animal")}
        return phrases - _BODY_PARTS

    @property
    def vectors(self) -> torch.Tensor:
        """The dequantized offsets from `mean`, of shape (phrase_count, width)."""
        if self._vectors.shape != self.offsets.shape or self._vectors.device != self.offsets.device:
            self._vectors = self.get_vectors(slice(None))
        return self._vectors

    def get_vectors(self, phrase_ids: list[int] | slice) -> torch.Tensor:
        """Dequantize the offsets of some phrases only.

        Args:
            phrase_ids: The ids of K phrases.

        Returns:
            Offsets from `mean`, of shape (K, width).
        """
        return self.offsets[phrase_ids] * self.scales[phrase_ids, None]

    def get_hyponym_ids(self, phrase_id: int) -> list[int]:
        """Look up the phrases that imply a phrase.

        Args:
            phrase_id: The id of the more general phrase.

        Returns:
            The ids of its hyponyms that are in the vocabulary.
        """
        return [self.phrase_ids[phrase] for phrase in self.entries[phrase_id].hyponyms if phrase in self.phrase_ids]

    def get_hypernym_ids(self, phrase_id: int) -> list[int]:
        """Look up the phrases that a phrase implies.

        Args:
            phrase_id: The id of the more specific phrase.

        Returns:
            The ids of its hypernyms.
        """
        return self._hypernym_ids.get(self.entries[phrase_id].phrase, [])

    def find_nearest(self, vector: torch.Tensor, count: int) -> list[int]:
        """Find the phrases with the highest cosine similarity to a vector.

        Args:
            vector: An offset from `mean`, of shape (width,).
            count: Maximum number of phrases.

        Returns:
            Their ids, nearest first.
        """
        unnormalized_cosines = self.vectors @ vector / self._vector_norms.to(vector.device)
        return unnormalized_cosines.topk(min(count, len(self))).indices.tolist()

    @cached_property
    def _hypernym_ids(self) -> dict[str, list[int]]:
        hypernym_ids = defaultdict(list)
        for phrase_id, entry in enumerate(self.entries):
            for hyponym in entry.hyponyms:
                hypernym_ids[hyponym].append(phrase_id)
        return hypernym_ids

    @cached_property
    def _vector_norms(self) -> torch.Tensor:
        return self.vectors.norm(dim=1).clamp(min=1e-9)
