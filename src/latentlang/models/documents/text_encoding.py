"""The encodings of a document's text.

For sparse features, words and character n-grams become 64-bit hashes, which a `TermVocabulary` counts. For a pretrained
text encoder, tokens are split into windows, in the format that its sentence-transformers files specify.
"""

import json
import math
import re
from collections.abc import Callable, Iterable
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import regex
import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoConfig

from latentlang.models.common.layers import pad_sequences
from latentlang.models.common.pretrained import (
    cache_by_hub_id,
    fetch_optional_file,
    load_from_cache_first,
    wrap_download_errors,
)
from latentlang.utils.import_utils import import_optional_module
from latentlang.utils.text import CHARACTER_SEGMENTED_SCRIPTS, WORD_CHARACTERS, normalize_text

_WORD_CHARACTER_PATTERN = regex.compile(rf"[{WORD_CHARACTERS}\p{{Han}}{CHARACTER_SEGMENTED_SCRIPTS}]")
_UNSPACED_RUN_PATTERN = regex.compile(rf"(?P<chinese>\p{{Han}}+)|[{CHARACTER_SEGMENTED_SCRIPTS}]\p{{M}}*")
_ARABIC_OPTIONAL_MARK_PATTERN = regex.compile("[\u064b-\u0652\u0640]")  # the vowel marks and the tatweel
_MAX_NGRAM_LENGTH = 4
_HASH_BASE = 1_099_511_628_211
_MAX_LOOKUP_TABLE_SIZE = 2**20
_MAX_WINDOW_LENGTH = 512

# By their names in a sentence-transformers config. Each maps states (B, T, D) and a mask (B, T, 1) to vectors (B, D).
POOLINGS = {
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1),
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(~mask, -torch.inf).amax(1),
    "lasttoken": lambda states, mask: states.take_along_dim(mask.sum(1, keepdim=True) - 1, 1)[:, 0],
}


class _LazyLookupTable(dict[Any, Any]):
    """A memoized function as a dict, which `str.translate` and `map` can index without a Python call."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __missing__(self, key: Any) -> Any:
        if len(self) > _MAX_LOOKUP_TABLE_SIZE:
            self.clear()
        return self.setdefault(key, self.function(key))


def _map_character(code_point: int) -> str | None:
    """Return a word character unchanged, `None` to delete an optional mark, or a space for any other character."""
    character = chr(code_point)
    if _ARABIC_OPTIONAL_MARK_PATTERN.match(character):
        return None
    return character if _WORD_CHARACTER_PATTERN.match(character) else " "


def _hash_word(word: str) -> int:
    return int.from_bytes(blake2b(word.encode(), digest_size=8).digest(), "little", signed=True)


_CHARACTER_TABLE = _LazyLookupTable(_map_character)
_WORD_HASH_TABLE = _LazyLookupTable(_hash_word)


def _insert_word_spaces(run: regex.Match[str]) -> str:
    words = import_optional_module("rjieba", "rjieba", "documents").cut(run[0]) if run["chinese"] else [run[0]]
    return f" {' '.join(words)} "


def split_document_words(text: str) -> list[str]:
    """Split a text into words. Chinese is segmented with jieba, and `CHARACTER_SEGMENTED_SCRIPTS` by character.

    Args:
        text: A text in any script.

    Returns:
        The case-folded words, without punctuation.
    """
    text = normalize_text(text).translate(_CHARACTER_TABLE)
    if not text.isascii():
        text = _UNSPACED_RUN_PATTERN.sub(_insert_word_spaces, text)
    return text.split()


def hash_words(words: list[str]) -> np.ndarray:
    """Hash each word.

    Args:
        words: T words.

    Returns:
        int64 hashes, of shape (T,).
    """
    return np.fromiter(map(_WORD_HASH_TABLE.__getitem__, words), np.int64, len(words))


def hash_ngrams(words: list[str], max_characters: int | None = None) -> np.ndarray:
    """Hash the character n-grams of lengths 1 to 4. An n-gram may start or end with a space, but not contain one.

    Args:
        words: The words of one document.
        max_characters: The number of leading characters to use. `None` uses all.

    Returns:
        A one-dimensional array of int64 hashes.
    """
    if not words:
        return np.zeros(0, np.int64)
    text = f" {' '.join(words)[:max_characters]} "
    code_points = np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.int64)
    is_letter = code_points != ord(" ")
    hashes_by_length = [code_points[is_letter]]
    rolling_hashes = code_points
    is_within_word = np.ones_like(is_letter)
    for length in range(2, _MAX_NGRAM_LENGTH + 1):
        rolling_hashes = rolling_hashes[:-1] * _HASH_BASE + code_points[length - 1 :]
        # The previous last character is now an inner one, except in a bigram.
        is_within_word = is_within_word[:-1] & (is_letter[length - 2 : -1] | (length == 2))
        hashes_by_length.append(rolling_hashes[is_within_word])
    return np.concatenate(hashes_by_length)


class TermBatch(NamedTuple):
    """The hashed words or n-grams of B documents.

    Args:
        hashes: The terms of all documents, concatenated, of shape (T,).
        lengths: The number of terms of each document, of shape (B,).
    """

    hashes: torch.Tensor
    lengths: torch.Tensor

    @classmethod
    def from_documents(cls, documents: list[np.ndarray]) -> TermBatch:
        """Concatenate the terms of several documents.

        Args:
            documents: For each document, the result of `hash_words` or `hash_ngrams`.

        Returns:
            The batch.
        """
        return cls(torch.from_numpy(np.concatenate(documents)), torch.tensor([len(terms) for terms in documents]))

    @property
    def document_indices(self) -> torch.Tensor:
        """The index of each term's document, of shape (T,)."""
        return torch.repeat_interleave(self.lengths)

    def to_bigrams(self) -> TermBatch:
        """Combine each term with the previous one. A document's first term is combined with 0.

        Returns:
            A batch with the same lengths.
        """
        document_indices = self.document_indices
        previous_hashes = self.hashes.roll(1) * (document_indices == document_indices.roll(1))
        previous_hashes[:1] = 0
        return TermBatch((previous_hashes + 1) * _HASH_BASE + self.hashes, self.lengths)


class SparseRows(NamedTuple):
    """A sparse matrix in coordinate format, sorted by row. torch's sparse tensors do not work on every device.

    Args:
        rows: The row index of each nonzero entry, of shape (nnz,).
        columns: The column index of each, of shape (nnz,).
        values: The value of each, of shape (nnz,).
        shape: The numbers of rows and columns.
    """

    rows: torch.Tensor
    columns: torch.Tensor
    values: torch.Tensor
    shape: tuple[int, int]

    def __matmul__(self, weight: torch.Tensor) -> torch.Tensor:
        """Multiply by a dense matrix.

        Args:
            weight: Of shape (column_count, D).

        Returns:
            The product, of shape (row_count, D).
        """
        offsets = torch.searchsorted(self.rows, torch.arange(self.shape[0], device=self.rows.device))
        return F.embedding_bag(self.columns, weight, offsets, mode="sum", per_sample_weights=self.values)


def _merge_term_counts(
    hashes: np.ndarray, counts: np.ndarray, new_hashes: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct hashes and their counts, after adding 1 for each of `new_hashes`."""
    merged_hashes, inverse = np.unique(np.concatenate([hashes, *new_hashes]), return_inverse=True)
    weights = np.pad(counts, (0, len(inverse) - len(counts)), constant_values=1)
    return merged_hashes, np.bincount(inverse, weights)


class TermVocabulary(nn.Module):
    """The sorted hashes of the known terms, with their inverse document frequencies.

    Args:
        size: The number of terms of a saved vocabulary. `fit` resizes the buffers.
    """

    hashes: torch.Tensor
    idf: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("hashes", torch.zeros(size, dtype=torch.long))
        self.register_buffer("idf", torch.ones(size))

    def fit(self, batches: Iterable[TermBatch], max_size: int) -> None:
        """Keep the terms with the highest document frequencies.

        Args:
            batches: The terms of the training documents, on the CPU.
            max_size: The maximum number of terms.
        """
        hashes, counts = np.zeros(0, np.int64), np.zeros(0)
        document_count = 0
        pending_hashes: list[np.ndarray] = []
        for batch in batches:
            document_count += len(batch.lengths)
            documents = batch.hashes.split(batch.lengths.tolist())
            pending_hashes.append(np.concatenate([np.unique(document.numpy()) for document in documents]))
            if sum(map(len, pending_hashes)) > 4 * len(hashes):  # merging this rarely keeps the total time linear
                hashes, counts = _merge_term_counts(hashes, counts, pending_hashes)
                pending_hashes = []
        hashes, counts = _merge_term_counts(hashes, counts, pending_hashes)
        kept_indices = np.sort(np.argsort(-counts, kind="stable")[:max_size])
        if len(kept_indices):
            hashes, counts = hashes[kept_indices], counts[kept_indices]
        else:  # a placeholder, so that `lookup` can always return a valid index
            hashes, counts = np.zeros(1, np.int64), np.ones(1)
        self.hashes = torch.from_numpy(hashes).to(self.hashes)
        self.idf = torch.from_numpy(1 + np.log((1 + document_count) / (1 + counts))).to(self.idf)

    def get_term_indices(self, terms: TermBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Find terms in the vocabulary.

        Args:
            terms: T terms.

        Returns:
            The index of each term (T,), which is arbitrary for an unknown term, and whether each is known (T,).
        """
        indices = torch.searchsorted(self.hashes, terms.hashes).clamp(max=len(self.hashes) - 1)
        return indices, self.hashes[indices] == terms.hashes

    def forward(self, terms: TermBatch, binary: bool) -> SparseRows:
        """Vectorize documents.

        Args:
            terms: The terms of B documents.
            binary: Whether the values are indicators of presence. Otherwise they are sublinear TF-IDF.

        Returns:
            A matrix of shape (B, size), whose nonzero rows have unit norm.
        """
        indices, is_known = self.get_term_indices(terms)
        document_count, size = len(terms.lengths), len(self.hashes)
        flat_indices, counts = (terms.document_indices * size + indices)[is_known].unique(return_counts=True)
        rows, columns = flat_indices // size, flat_indices % size
        values = torch.ones_like(counts).float() if binary else (1 + counts.log()) * self.idf[columns]
        norms = values.new_zeros(document_count).index_add(0, rows, values.square()).sqrt()
        return SparseRows(rows, columns, values / norms[rows], (document_count, size))


class PassageSpec(TypedDict):
    """The input format of a pretrained text encoder. The keys are saved in a model's config.

    Attributes:
        prefix: The prompt that precedes each text.
        pooling: A key of `POOLINGS`.
        window: The maximum sequence length that the encoder was trained on.
        head: The number of tokens before the text: the start token and the prefix.
        tail: The number of tokens after the text.
    """

    prefix: str
    pooling: str
    window: int
    head: int
    tail: int


def _fetch_optional_json(name: str, file_name: str) -> dict[str, Any]:
    path = fetch_optional_file(name, file_name)
    return json.loads(Path(path).read_bytes()) if path else {}


def _fetch_pooling_mode(name: str) -> str:
    settings = _fetch_optional_json(name, "1_Pooling/config.json")
    enabled_flags = [key for key, value in settings.items() if value is True and key != "include_prompt"]
    modes = [re.sub(r"^pooling_mode_|_tokens?$", "", flag) for flag in enabled_flags]
    modes = modes or [settings.get("pooling_mode", "mean")]
    if len(modes) > 1 or str(modes[0]) not in POOLINGS:
        raise ValueError(f"{name} has the pooling modes {modes}. latentlang supports one of: {', '.join(POOLINGS)}")
    return modes[0]


def _fetch_prefix(name: str) -> str:
    settings = _fetch_optional_json(name, "config_sentence_transformers.json")
    prompts = settings.get("prompts") or {}
    if prompt := prompts.get(settings.get("default_prompt_name")) or prompts.get("classification"):
        return prompt
    is_e5 = re.search(r"\be5\b", Path(name).name.lower())  # only the model card of E5 states its prefix
    return "query: " if is_e5 else ""


@cache_by_hub_id
def fetch_passage_spec(name: str, tokenizer: Any) -> PassageSpec:
    """Read a text encoder's input format from its config and its sentence-transformers files.

    Args:
        name: The Hub id or directory of an encoder-only text model.
        tokenizer: Its tokenizer.

    Returns:
        The format.
    """
    with wrap_download_errors(name):
        config = load_from_cache_first(AutoConfig.from_pretrained, name)
        if config.is_encoder_decoder or hasattr(config, "vision_config"):
            raise ValueError(
                f"{name} is a {config.model_type} model. encoder must be an encoder-only text model, such as BERT"
            )
        # RoBERTa's positions start at 2.
        position_count = getattr(config, "max_position_embeddings", _MAX_WINDOW_LENGTH + 2) - 2
        max_seq_length = _fetch_optional_json(name, "sentence_bert_config.json").get("max_seq_length")
        prefix, pooling = _fetch_prefix(name), _fetch_pooling_mode(name)
    window_length = min(max_seq_length or _MAX_WINDOW_LENGTH, position_count, _MAX_WINDOW_LENGTH)
    one_word_ids = tokenizer(f"{prefix}a")["input_ids"]
    tail_length = int(one_word_ids[-1] in tokenizer.all_special_ids)
    head_length = len(one_word_ids) - tail_length - 1
    return PassageSpec(prefix=prefix, pooling=pooling, window=window_length, head=head_length, tail=tail_length)


def split_into_windows(input_ids: torch.Tensor, spec: PassageSpec) -> tuple[torch.Tensor, torch.Tensor]:
    """Split each passage into the fewest windows of equal length that fit. Each repeats the head and tail tokens.

    Args:
        input_ids: Of shape (B, T), padded with -1.
        spec: The encoder's input format.

    Returns:
        The windows, of shape (W, at most `spec["window"]`) and padded with -1, and the passage index of each (W,).
    """
    max_body_length = spec["window"] - spec["head"] - spec["tail"]
    windows, passage_indices = [], []
    for passage_index, padded_ids in enumerate(input_ids.tolist()):
        token_ids = [token_id for token_id in padded_ids if token_id >= 0]
        tail_start = len(token_ids) - spec["tail"]
        head, body, tail = token_ids[: spec["head"]], token_ids[spec["head"] : tail_start], token_ids[tail_start:]
        window_count = max(1, math.ceil(len(body) / max_body_length))
        for window_index in range(window_count):
            start = window_index * len(body) // window_count
            end = (window_index + 1) * len(body) // window_count
            windows.append(head + body[start:end] + tail)
            passage_indices.append(passage_index)
    return pad_sequences(windows, -1).to(input_ids.device), torch.tensor(passage_indices, device=input_ids.device)
