"""Assign hyponyms to the vocabulary's phrases: the more specific phrases that a search for each also matches."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import yaml
from torch.nn import functional as F
from wordnet import find_hypernyms, read_senses, read_synsets

from latentlang.models.photos.vocabulary import PhraseVocabulary, VocabularyEntry

ACTION_SUBJECTS = ("a man", "a woman", "a child", "people", "a dog")
MAX_HYPONYM_COUNT = 6
MIN_HYPONYM_COSINE = 0.4  # WordNet lists "a gig" as a boat, but the encoder does not embed it as one
MIN_SINGULAR_COSINE = 0.72  # "glasses" is not the plural of "a glass"
MIN_HYPERNYM_ZIPF_FREQUENCY = 3.3
MIN_HYPONYM_ZIPF_FREQUENCY = 2.6
SINGULARIZATION_RULES = (("s$", ""), ("es$", ""), ("ies$", "y"), ("men$", "man"), ("^children$", "child"))


def _generate_singular_forms(phrase: str) -> set[str]:
    noun, separator, remainder = phrase.partition(" ")
    stems = {re.sub(pattern, replacement, noun) for pattern, replacement in SINGULARIZATION_RULES} - {noun}
    return {f"{article} {stem}{separator}{remainder}" for stem in stems for article in ("a", "an")}


def _find_noun_hyponyms(
    entries: list[VocabularyEntry], wordnet_directory: Path, compute_cosine: Callable[[str, str], float]
) -> dict[str, list[str]]:
    """Return each frequent noun's most frequent WordNet hyponyms. Every noun is taken in its primary sense."""
    synsets = read_synsets(wordnet_directory, "noun")
    senses = read_senses(wordnet_directory, "noun")
    nouns = {entry: re.sub(r"^an? ", "", entry.phrase) for entry in entries if entry.category in ("thing", "animal")}
    primary_senses = {entry: senses[noun][0] for entry, noun in nouns.items() if noun in senses}

    descendants: dict[str, dict[str, str]] = defaultdict(dict)  # hypernym offset -> hyponym offset -> phrase
    for entry in sorted(primary_senses, key=lambda entry: -entry.frequency):
        if entry.frequency >= MIN_HYPONYM_ZIPF_FREQUENCY and " " not in nouns[entry]:
            for offset in find_hypernyms(synsets[primary_senses[entry]], synsets):
                descendants[offset].setdefault(primary_senses[entry], entry.phrase)

    hyponyms = {}
    for entry, sense in primary_senses.items():
        if entry.frequency >= MIN_HYPERNYM_ZIPF_FREQUENCY:
            candidates = descendants[sense].values()
            similar = [phrase for phrase in candidates if compute_cosine(phrase, entry.phrase) > MIN_HYPONYM_COSINE]
            hyponyms[entry.phrase] = similar[:MAX_HYPONYM_COUNT]
    return hyponyms


def add_hyponyms(vocabulary: PhraseVocabulary, wordnet_directory: Path) -> list[VocabularyEntry]:
    """Return the vocabulary's entries with `hyponyms` set. Those of an action combine it with `ACTION_SUBJECTS`."""
    phrase_ids = vocabulary.phrase_ids
    vectors = F.normalize(vocabulary.vectors)

    def compute_cosine(first: str, second: str) -> float:
        return float(vectors[phrase_ids[first]] @ vectors[phrase_ids[second]])

    hyponyms = _find_noun_hyponyms(vocabulary.entries, wordnet_directory, compute_cosine)
    for entry in vocabulary.entries:
        if entry.category == "action":
            hyponyms[entry.phrase] = [f"{subject} {entry.phrase}" for subject in ACTION_SUBJECTS]
    overrides = yaml.safe_load(Path(__file__).with_name("extra_phrases.yaml").read_bytes())["hyponyms"]
    hyponyms |= {phrase: text.split(", ") for phrase, text in overrides.items()}
    for phrase in phrase_ids:  # a search for "dogs in the snow" must also match a single dog
        for singular in _generate_singular_forms(phrase) & phrase_ids.keys():
            if compute_cosine(singular, phrase) > MIN_SINGULAR_COSINE:
                hyponyms[phrase] = [singular, *hyponyms.get(singular, ())]

    updated_entries = []
    for entry in vocabulary.entries:
        candidates = hyponyms.get(entry.phrase, ())
        known_hyponyms = tuple(phrase for phrase in candidates if phrase in phrase_ids and phrase != entry.phrase)
        updated_entries.append(entry._replace(hyponyms=known_hyponyms))
    return updated_entries
