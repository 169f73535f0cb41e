"""Retrieve-and-edit search for the descriptions that best explain a set of images."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import permutations

import torch
from torch.nn import functional as F

from latentlang.models.common.layers import pad_sequences
from latentlang.models.common.tokenization import BOS_TOKEN_ID, PAD_TOKEN_ID

type TokenIds = tuple[int, ...]  # a span, or a whole description from <s> to </s>

_MAX_SPAN_LENGTH = 5
_MAX_SPANS_PER_CONTEXT = 100  # bounds the number of span pairs, which is quadratic
_RETRIEVAL_COUNT = 48
_POSTERIOR_SIZE = 16  # candidates that an episode keeps between rounds, and at the end
_MAX_EDITS_PER_DESCRIPTION = 48
_MAX_CACHED_EDITS = 200_000
_ENCODING_BATCH_SIZE = 1024  # descriptions
_SCORING_BATCH_SIZE = 32  # episodes


class EditGrammar:
    """Span substitutions and a trigram prior, learned from training descriptions in any language.

    If two descriptions differ in one span, the two spans can replace each other. An edit is allowed only if every
    trigram that it creates occurs in the training descriptions, which preserves grammatical agreement.

    Args:
        descriptions: The distinct training descriptions.
    """

    def __init__(self, descriptions: tuple[TokenIds, ...]) -> None:
        self._log_probabilities = _fit_trigram_model(descriptions)
        # Counts are negated, so that an ascending sort puts the most frequent replacement first.
        self._replacements: dict[TokenIds, list[tuple[int, TokenIds]]] = defaultdict(list)
        for (span, replacement), count in Counter(_iter_substitutions(descriptions)).items():
            self._replacements[span].append((-count, replacement))
        self._get_valid_replacements = lru_cache(2**16)(self._find_valid_replacements)

    def compute_log_prior(self, description: TokenIds) -> float:
        """Score a description under the trigram model.

        Args:
            description: A training description, or an edit of one.

        Returns:
            Its log probability.
        """
        return sum(map(self._log_probabilities.__getitem__, _iter_trigrams((BOS_TOKEN_ID, *description))))

    def generate_edits(self, description: TokenIds, max_count: int) -> list[TokenIds]:
        """Generate the descriptions that are one substitution away.

        Args:
            description: The description to edit.
            max_count: The maximum number of results.

        Returns:
            The edited descriptions, with the substitution that is most frequent in training first.
        """
        padded_description = (BOS_TOKEN_ID, *description)
        edits = []
        for start, stop in _list_spans(description):
            span = description[start:stop]
            if span not in self._replacements:
                continue
            left_context, right_context = padded_description[start - 1 : start + 1], description[stop : stop + 2]
            for rank, replacement in self._get_valid_replacements(left_context, span, right_context, max_count):
                edits.append((rank, start, stop, replacement))
        edits.sort()
        return [description[:start] + tokens + description[stop:] for _, start, stop, tokens in edits[:max_count]]

    def _find_valid_replacements(
        self, left_context: TokenIds, span: TokenIds, right_context: TokenIds, max_count: int
    ) -> list[tuple[int, TokenIds]]:
        """Return the most frequent replacements of `span` that form only known trigrams with the context."""
        is_known = self._log_probabilities.__contains__
        valid_replacements = [
            (rank, replacement)
            for rank, replacement in self._replacements[span]
            if all(map(is_known, _iter_trigrams(left_context + replacement + right_context)))
        ]
        return sorted(valid_replacements)[:max_count]


@lru_cache(2)
def _get_cached_grammar(descriptions: tuple[TokenIds, ...]) -> EditGrammar:
    return EditGrammar(descriptions)


def _fit_trigram_model(descriptions: tuple[TokenIds, ...]) -> dict[TokenIds, float]:
    """Return log P(third token | first two tokens) for each trigram of `descriptions`."""
    trigram_counts = Counter(trigram for tokens in descriptions for trigram in _iter_trigrams((BOS_TOKEN_ID, *tokens)))
    bigram_counts: Counter[TokenIds] = Counter()
    for trigram, count in trigram_counts.items():
        bigram_counts[trigram[:2]] += count
    return {trigram: math.log(count / bigram_counts[trigram[:2]]) for trigram, count in trigram_counts.items()}


def _iter_substitutions(descriptions: tuple[TokenIds, ...]) -> Iterator[tuple[TokenIds, TokenIds]]:
    """Yield each ordered pair of spans once for every context (prefix and suffix) in which both occur."""
    spans_by_context: dict[tuple[int, int], list[TokenIds]] = defaultdict(list)
    for tokens in descriptions:
        prefix_hashes = [hash(tokens[:position]) for position in range(len(tokens))]
        suffix_hashes = [hash(tokens[position:]) for position in range(len(tokens))]
        for start, stop in _list_spans(tokens):
            if stop - start < len(tokens) - 2:  # a context without any word would pair unrelated descriptions
                spans_by_context[prefix_hashes[start], suffix_hashes[stop]].append(tokens[start:stop])

    for spans in spans_by_context.values():
        if len(spans) == 1:
            continue
        for span, replacement in permutations(spans[:_MAX_SPANS_PER_CONTEXT], 2):
            # Spans that share their first or last token are covered by a shorter pair.
            if span[:1] != replacement[:1] and span[-1:] != replacement[-1:]:
                yield span, replacement


def _iter_trigrams(tokens: TokenIds) -> Iterator[TokenIds]:
    return zip(tokens, tokens[1:], tokens[2:], strict=False)


def _list_spans(tokens: TokenIds) -> list[tuple[int, int]]:
    """Return the (start, stop) of every span of 0 to `_MAX_SPAN_LENGTH` tokens between <s> and </s>."""
    return [
        (start, stop)
        for start in range(1, len(tokens))
        for stop in range(start, min(start + _MAX_SPAN_LENGTH + 1, len(tokens)))
    ]


class DescriptionIndex:
    """The candidates of the search: the training descriptions, followed by the edits generated so far.

    A candidate's id is its row in `vectors`. Each candidate is encoded once, and edited at most once.

    Args:
        index_ids: The distinct training descriptions, of shape (descriptions, tokens).
        encode: Converts token ids (descriptions, tokens) to vectors (descriptions, width).

    Attributes:
        training_count: The number of training descriptions, which have the lowest ids.
        vectors: The encoded candidates, of shape (candidates, width).
    """

    def __init__(self, index_ids: torch.Tensor, encode: Callable[[torch.Tensor], torch.Tensor]) -> None:
        descriptions = tuple(map(_strip_padding, index_ids.tolist()))
        self.training_count = len(descriptions)
        self.vectors = torch.empty(0, device=index_ids.device)
        self._log_priors = torch.empty(0, device=index_ids.device)
        self._grammar = _get_cached_grammar(descriptions)
        self._encode = encode
        self._device = index_ids.device
        self._id_by_description = {tokens: candidate_id for candidate_id, tokens in enumerate(descriptions)}
        self._encoded_descriptions: list[TokenIds] = []
        self._edits_by_id: dict[int, list[int]] = {}
        self._encode_new_descriptions()

    @property
    def is_full(self) -> bool:
        """Whether the index has accumulated so many edits that it should be rebuilt, to bound its memory."""
        return len(self._encoded_descriptions) > self.training_count + _MAX_CACHED_EDITS

    def get_input_ids(self, candidate_ids: torch.Tensor) -> torch.Tensor:
        """Look up the tokens of candidates.

        Args:
            candidate_ids: Shape (candidates,).

        Returns:
            Padded token ids, of shape (candidates, tokens).
        """
        return self._pad_rows([self._encoded_descriptions[candidate_id] for candidate_id in candidate_ids.tolist()])

    def search_descriptions(
        self,
        upper_bounds: torch.Tensor,
        compute_log_likelihood: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        round_count: int,
        beam_size: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Retrieve the most promising training descriptions of each episode, then improve them by editing.

        Args:
            upper_bounds: Upper bounds on the log likelihoods, of shape (episodes, training_count).
            compute_log_likelihood: Takes vectors of shape (batch, candidates, width) and episode indices of shape
                (batch,), and returns log likelihoods of shape (batch, candidates).
            round_count: The number of editing rounds.
            beam_size: The number of best candidates, among those not yet edited, that each round edits.

        Returns:
            The ids of the best candidates, best first, and their log prior plus log likelihood. Both have the shape
            (episodes, candidates). Padding has the id -1 and the score -inf.
        """

        def merge_candidates(
            ids: torch.Tensor, scores: torch.Tensor, new_ids: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor]:
            log_likelihoods = []
            for episodes in torch.arange(len(new_ids), device=self._device).split(_SCORING_BATCH_SIZE):
                vectors = F.embedding(new_ids[episodes].clamp(min=0), self.vectors)
                log_likelihoods.append(compute_log_likelihood(vectors, episodes))
            new_scores = (torch.cat(log_likelihoods) + self._log_priors[new_ids]).masked_fill(new_ids < 0, -torch.inf)
            scores = torch.cat([scores, new_scores], 1)
            scores, best_columns = scores.topk(min(_POSTERIOR_SIZE, scores.shape[1]))
            return torch.cat([ids, new_ids], 1).gather(1, best_columns), scores

        score_bounds = upper_bounds + self._log_priors[: self.training_count]
        retrieved_ids = score_bounds.topk(min(_RETRIEVAL_COUNT, self.training_count)).indices
        ids, scores = merge_candidates(retrieved_ids[:, :0], upper_bounds[:, :0], retrieved_ids)
        edited_ids = ids[:, :0]
        for _ in range(round_count):
            is_edited = (ids[:, :, None] == edited_ids[:, None]).any(2)
            beam = scores.masked_fill(is_edited, -torch.inf).topk(min(beam_size, scores.shape[1]))
            parent_ids = ids.gather(1, beam.indices).masked_fill(beam.values == -torch.inf, -1)
            edited_ids = torch.cat([edited_ids, parent_ids], 1)
            new_ids = _drop_duplicate_ids(self._get_edit_ids(parent_ids), existing_ids=ids)
            ids, scores = merge_candidates(ids, scores, new_ids)
        return ids, scores

    def _get_edit_ids(self, parent_ids: torch.Tensor) -> torch.Tensor:
        """Return the ids (episodes, beam_size * edits) of the edits of `parent_ids`, padded with -1."""
        distinct_ids, inverse_indices = parent_ids.unique(return_inverse=True)
        rows = []
        for parent_id in distinct_ids.tolist():
            if parent_id not in self._edits_by_id:
                self._edits_by_id[parent_id] = self._register_edits(parent_id) if parent_id >= 0 else []
            rows.append(self._edits_by_id[parent_id])
        self._encode_new_descriptions()
        return self._pad_rows(rows, -1)[inverse_indices].flatten(1)

    def _register_edits(self, parent_id: int) -> list[int]:
        """Return the ids of a candidate's edits, after assigning ids to the new ones."""
        edits = self._grammar.generate_edits(self._encoded_descriptions[parent_id], _MAX_EDITS_PER_DESCRIPTION)
        return [self._id_by_description.setdefault(tokens, len(self._id_by_description)) for tokens in edits]

    def _encode_new_descriptions(self) -> None:
        encoded_count = len(self._encoded_descriptions)
        if encoded_count == len(self._id_by_description):
            return
        self._encoded_descriptions = list(self._id_by_description)
        new_descriptions = self._encoded_descriptions[encoded_count:]
        new_vectors = [
            self._encode(self._pad_rows(new_descriptions[start : start + _ENCODING_BATCH_SIZE]))
            for start in range(0, len(new_descriptions), _ENCODING_BATCH_SIZE)
        ]
        new_log_priors = self._log_priors.new_tensor(list(map(self._grammar.compute_log_prior, new_descriptions)))
        self.vectors = torch.cat([self.vectors.to(new_vectors[0]), *new_vectors])
        self._log_priors = torch.cat([self._log_priors, new_log_priors])

    def _pad_rows(self, rows: list[TokenIds] | list[list[int]], padding_value: int = PAD_TOKEN_ID) -> torch.Tensor:
        return pad_sequences(rows, padding_value).to(self._device)


def _strip_padding(token_ids: list[int]) -> TokenIds:
    return tuple(token_id for token_id in token_ids if token_id != PAD_TOKEN_ID)


def _drop_duplicate_ids(new_ids: torch.Tensor, existing_ids: torch.Tensor) -> torch.Tensor:
    """Return the distinct values in each row of `new_ids` that are not in `existing_ids`, padded with -1."""
    new_ids = new_ids.sort(1).values
    is_repeated = (new_ids == new_ids.roll(1, 1)).index_fill(1, new_ids.new_zeros(1), False)
    is_existing = (new_ids[:, :, None] == existing_ids[:, None]).any(2)
    new_ids = new_ids.masked_fill(is_repeated | is_existing, -1)
    max_count = max(1, int((new_ids >= 0).sum(1).max()))
    return new_ids.topk(max_count).values
