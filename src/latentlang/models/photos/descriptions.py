"""Ranking of the phrases that describe a set of examples. Each phrase is verified on every example."""

import re
from collections.abc import Iterable
from itertools import compress
from typing import Any, NamedTuple

import torch

from .background import BackgroundSample
from .image_features import ImageFeatures
from .interpreter import SIMILARITY_SCALE, PhraseIndex
from .retrieval import PhraseCandidates, score_candidates

_SHORTLIST_SIZE = 32
_MAX_DESCRIPTIONS = 5
_MAX_LISTED_EXAMPLES = 12
# The weights of a phrase's logit, which were chosen on the datasets that the interpreter is fitted on.
_Z_SCORE_WEIGHT = 2.2
_SIMILARITY_WEIGHT = 3.5
_FREQUENCY_WEIGHT = 0.7
_ALL_EXAMPLES_BONUS = 3.0
_MAX_NEGATIVE_MARGIN = 1.0  # by which a description's mean logit on the negatives may exceed that on the examples


class RankedPhrase(NamedTuple):
    """A description of a set of examples."""

    text: str
    probability: float  # that this phrase is the concept
    example_probabilities: list[float]  # that it is true of each example

    @property
    def matched_example_numbers(self) -> list[int]:
        """The 1-based indices of the examples that the phrase is true of."""
        return [index for index, probability in enumerate(self.example_probabilities, 1) if probability > 0.5]

    @property
    def matched_fraction(self) -> float:
        """The fraction of the examples that the phrase is true of."""
        return len(self.matched_example_numbers) / len(self.example_probabilities)


def rank_phrases(
    examples: ImageFeatures,
    negatives: ImageFeatures,
    mean_embedding: torch.Tensor,
    candidates: PhraseCandidates,
    background: BackgroundSample,
    phrase_index: PhraseIndex,
) -> list[RankedPhrase]:
    """Rank the best candidates and their hypernyms as descriptions of the examples.

    Args:
        examples: Features of the positive examples.
        negatives: Features of the negative examples, of which there may be none.
        mean_embedding: The mean embedding of the examples, or of their boxes, of shape (width,).
        candidates: The retrieved phrases.
        background: Images that mostly lack the concept.
        phrase_index: The interpreter and its vocabulary.

    Returns:
        The phrases that are true of at least half of the examples, and do not describe the negatives clearly better,
        most probable first.
    """
    vocabulary = phrase_index.vocabulary

    def compute_base_logits(phrases: PhraseCandidates) -> torch.Tensor:
        similarities = SIMILARITY_SCALE * vocabulary.vectors[phrases.phrase_ids] @ mean_embedding
        frequencies = vocabulary.frequencies[phrases.phrase_ids]
        z_scores = phrases.z_scores.mean(1)
        return _Z_SCORE_WEIGHT * z_scores + _SIMILARITY_WEIGHT * similarities + _FREQUENCY_WEIGHT * frequencies

    best_indices = compute_base_logits(candidates).argsort(descending=True)[:_SHORTLIST_SIZE]
    shortlist = candidates.phrase_ids[best_indices].tolist()
    hypernym_ids = [hypernym_id for phrase_id in shortlist for hypernym_id in vocabulary.get_hypernym_ids(phrase_id)]
    phrase_ids = list(dict.fromkeys(shortlist + hypernym_ids))
    if not phrase_ids:
        return []
    example_logits = phrase_index.compute_logits(phrase_ids, examples)
    if len(negatives):
        margins = phrase_index.compute_logits(phrase_ids, negatives).mean(1) - example_logits.mean(1)
        is_kept = margins <= _MAX_NEGATIVE_MARGIN
        phrase_ids, example_logits = list(compress(phrase_ids, is_kept.tolist())), example_logits[is_kept]
        if not phrase_ids:
            return []

    texts = [vocabulary.entries[phrase_id].phrase for phrase_id in phrase_ids]
    rescored = score_candidates(candidates.phrase_ids.new_tensor(phrase_ids), examples, background, phrase_index)
    logits = compute_base_logits(rescored)
    log_overlaps = _compute_expected_overlaps(texts, logits.div(3).softmax(0).tolist()).log().to(logits)
    logits += log_overlaps + _ALL_EXAMPLES_BONUS * (example_logits.amin(1) > 0)

    phrases = map(RankedPhrase, texts, logits.softmax(0).tolist(), example_logits.sigmoid().tolist(), strict=True)
    ranked_phrases = _sort_phrases(phrase for phrase in phrases if phrase.matched_fraction >= 0.5)
    return _sort_phrases(_merge_partial_matches(ranked_phrases))


def describe_examples(
    ranked_phrases: list[RankedPhrase], examples: ImageFeatures, phrase_index: PhraseIndex
) -> list[dict[str, Any]]:
    """Format the best phrases as the results of `describe`, after verifying them on every example.

    Args:
        ranked_phrases: The output of `rank_phrases`, which may have used a subset of the examples.
        examples: Features of all the positive examples, near-duplicates included.
        phrase_index: The interpreter and its vocabulary.

    Returns:
        One dict for each phrase, with `description`, `score`, `true_of` and possibly `note`.
    """
    phrases = ranked_phrases[:_MAX_DESCRIPTIONS]
    if not phrases:
        return []
    phrase_ids = [phrase_index.vocabulary.phrase_ids[phrase.text] for phrase in phrases]
    all_probabilities = phrase_index.compute_logits(phrase_ids, examples).sigmoid().tolist()
    results = []
    for phrase, probabilities in zip(phrases, all_probabilities, strict=True):
        result = {"description": phrase.text, "score": phrase.probability, "true_of": probabilities}
        results.append(result | report_partial_match(phrase._replace(example_probabilities=probabilities)))
    return results


def report_partial_match(phrase: RankedPhrase) -> dict[str, Any]:
    """Report the examples that a phrase is true of, unless it is true of all of them.

    Args:
        phrase: The phrase.

    Returns:
        A dict with a `note`, or an empty dict.
    """
    if phrase.matched_fraction == 1:
        return {}
    matched = phrase.matched_example_numbers
    note = f"{phrase.text!r} is true of {len(matched)} of the {len(phrase.example_probabilities)} examples"
    if len(matched) <= _MAX_LISTED_EXAMPLES:
        note += f": {', '.join(map(str, matched))}"
    return {"note": note}


def _extract_stems(phrase: str) -> set[str]:
    content_words = set(re.findall(r"\w{3,}", phrase)) - {"the", "something"}
    return {word.removesuffix("ing").removesuffix("s") for word in content_words}


def _sort_phrases(phrases: Iterable[RankedPhrase]) -> list[RankedPhrase]:
    return sorted(phrases, key=lambda phrase: -phrase.probability)


def _merge_partial_matches(phrases: list[RankedPhrase]) -> Iterable[RankedPhrase]:
    """Return `phrases` with "a dog playing" merged into "a dog", if only the latter is true of every example."""
    phrase_by_text = {phrase.text: phrase for phrase in phrases}
    full_matches = [phrase.text for phrase in phrases if phrase.matched_fraction == 1]
    for phrase in phrases:
        if phrase.matched_fraction == 1:
            continue
        stems = _extract_stems(phrase.text)
        general_text = next((text for text in full_matches if set() < _extract_stems(text) < stems), None)
        if general_text:
            general_phrase = phrase_by_text[general_text]
            probability = general_phrase.probability + phrase_by_text.pop(phrase.text).probability
            phrase_by_text[general_text] = general_phrase._replace(probability=probability)
    return phrase_by_text.values()


def _compute_expected_overlaps(texts: list[str], probabilities: list[float]) -> torch.Tensor:
    """Return the expected fraction of each text's stems that the true description has.

    This ranks "a bottle" above "a pop bottle" when "a glass bottle" is also probable.
    """
    all_stems = [_extract_stems(text) or {text} for text in texts]
    overlaps = [[len(stems & other_stems) / len(stems) for other_stems in all_stems] for stems in all_stems]
    return torch.tensor(overlaps) @ torch.tensor(probabilities)
