"""Select the vocabulary: nouns and verbs from WordNet, actions from Kinetics, and the lists in extra_phrases.yaml."""

import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import yaml
from timm.data import ImageNetInfo
from torchvision.models.video import R3D_18_Weights
from wordfreq import zipf_frequency
from wordnet import Synset, find_hypernyms, read_senses, read_synsets

from latentlang.models.photos.vocabulary import VocabularyEntry

# WordNet's lexicographer file numbers.
ACT, ANIMAL, ARTIFACT, FOOD, OBJECT, PERSON, PLANT, SUBSTANCE = 4, 5, 6, 13, 17, 18, 20, 27
CATEGORY_BY_TOPIC = {ANIMAL: "animal", ACT: "activity"}
VISUAL_NOUN_TOPICS = {ANIMAL, ARTIFACT, FOOD, OBJECT, PLANT}
VISUAL_VERB_TOPICS = {29, 34, 35, 36, 38, 43}  # body, consumption, contact, creation, motion and weather
VISUAL_HYPERNYMS = {"sport", "dancing", "athletic game", "atmospheric phenomenon", "plane figure", "building material"}
EXCLUDED_HYPERNYMS = {"person", "drug", "microorganism", "undergarment", "contraceptive"}
TAXONOMIC_RANKS = {"genus", "family", "order"}
# Zipf frequencies: 3 is once per million words, and 2 is once per ten million.
MIN_NOUN_FREQUENCY = 1.5
MIN_SUBSTANCE_FREQUENCY = 3.2
MIN_VERB_FREQUENCY = 3.3
MIN_ACTIVITY_FREQUENCY = 3.6  # rarer ones, such as "coursing", have many false positives
MAX_NOUN_FREQUENCY = 5.6  # words as frequent as "can" and "well" are mostly function words


def _get_frequency(words: str) -> float:
    return zipf_frequency(words, "en")


def _get_plural_frequency(noun: str) -> float:
    return max(_get_frequency(form) for form in (f"{noun}s", f"{noun}es", re.sub(r"y$|$", "ies", noun, count=1)))


def _add_article(noun: str) -> str:
    """Return `noun` with an indefinite article, unless it is a plural, or a mass noun (one with a rare plural)."""
    head = noun.split()[-1]
    is_plural = re.search(r"[^sui]s$", head)
    is_mass_noun = _get_frequency(head) > 3 and _get_plural_frequency(head) < _get_frequency(head) - 1.4
    if is_plural or is_mass_noun:
        return noun
    article = "an" if re.match(r"[aeio]|u[mnpr](?!i)", noun) else "a"
    return f"{article} {noun}"


def _load_imagenet_offsets(subset: str) -> set[str]:
    return {label.removeprefix("n") for label in ImageNetInfo(subset).label_names()}


def _is_excluded(synset: Synset, hypernyms: set[str]) -> bool:
    is_taxon = any(TAXONOMIC_RANKS.intersection(lemma.split()) for lemma in synset.lemmas)
    return synset.is_instance or synset.topic == PERSON or is_taxon or bool(hypernyms & EXCLUDED_HYPERNYMS)


def _generate_nouns(wordnet_directory: Path) -> Iterator[tuple[str, str]]:
    """Yield the category and the phrase of each selected noun."""
    synsets = read_synsets(wordnet_directory, "noun")
    senses = read_senses(wordnet_directory, "noun")
    imagenet_12k_offsets = _load_imagenet_offsets("imagenet-12k")
    imagenet_22k_offsets = _load_imagenet_offsets("imagenet-22k")
    for synset in synsets.values():
        hypernyms = {synsets[offset].lemmas[0] for offset in (synset.offset, *find_hypernyms(synset, synsets))}
        if _is_excluded(synset, hypernyms):
            continue
        for lemma_index, lemma in enumerate(synset.lemmas):
            noun = lemma.lower()
            frequency = _get_frequency(lemma)
            top_senses = senses[noun][:3]
            if any(synsets[sense].is_offensive for sense in top_senses):
                continue
            is_first_lemma = lemma_index == 0
            is_primary_sense = top_senses[0] == synset.offset
            is_single_word = " " not in noun
            if synset.offset in imagenet_12k_offsets and is_first_lemma:
                # A frequent word is not selected for a rare sense, such as "fly" for a part of a tent.
                is_selected = synset.offset in top_senses or frequency < 4
            elif synset.topic in VISUAL_NOUN_TOPICS or hypernyms & VISUAL_HYPERNYMS:
                min_frequency = MIN_NOUN_FREQUENCY if is_first_lemma else MIN_NOUN_FREQUENCY + 0.7
                is_common_word = is_single_word and lemma.islower()
                is_imagenet_name = synset.offset in imagenet_22k_offsets and is_first_lemma
                is_selected = is_primary_sense and (is_common_word or is_imagenet_name) and frequency >= min_frequency
            else:
                is_substance = synset.topic == SUBSTANCE and is_primary_sense and is_single_word
                is_selected = is_substance and frequency >= MIN_SUBSTANCE_FREQUENCY
            is_rare_activity = synset.topic == ACT and frequency < MIN_ACTIVITY_FREQUENCY
            is_function_word = is_single_word and frequency >= MAX_NOUN_FREQUENCY
            if is_selected and len(noun) > 2 and not is_rare_activity and not is_function_word:
                phrase = noun if synset.topic in (ACT, SUBSTANCE) else _add_article(noun)
                yield CATEGORY_BY_TOPIC.get(synset.topic, "thing"), phrase


def _generate_activities(wordnet_directory: Path) -> Iterator[str]:
    synsets = read_synsets(wordnet_directory, "verb")
    for verb, senses in read_senses(wordnet_directory, "verb").items():
        primary_sense = synsets[senses[0]]
        if verb.isalpha() and primary_sense.topic in VISUAL_VERB_TOPICS and not primary_sense.is_offensive:
            gerund = max((f"{verb}ing", f"{verb.removesuffix('e')}ing", f"{verb}{verb[-1]}ing"), key=_get_frequency)
            if _get_frequency(gerund) >= MIN_VERB_FREQUENCY:
                yield gerund
    yield from (re.sub(r" \(.*", "", name) for name in R3D_18_Weights.KINETICS400_V1.meta["categories"])


def _estimate_phrase_frequency(phrase: str, is_wordnet_noun: bool) -> float:
    """Return the Zipf frequency of the phrase's content words, less 1 for a second word and 1 for a third."""
    words = re.sub(r"^(something|(in|on|at) (an?|the)|in|on|at|an?|the) ", "", phrase).replace("-", " ")
    frequency = _get_frequency(words)
    if is_wordnet_noun:  # "keep" and "local" are frequent words but rare nouns, as their plurals show
        frequency = min(frequency, max(_get_plural_frequency(words), 2.7) + 0.7)
    return round(max(frequency - min(words.count(" "), 2), 1), 1)


def _load_extra_phrases() -> tuple[dict[str, list[str]], set[str]]:
    """Return the phrases of extra_phrases.yaml by category, and its blocklist of words."""
    texts = yaml.safe_load(Path(__file__).with_name("extra_phrases.yaml").read_bytes())
    del texts["hyponyms"]
    lists = {name: [phrase.strip() for phrase in text.split(",")] for name, text in texts.items()}
    blocklist = set(lists.pop("blocklist"))
    # The lists `colored`, `made` and `subjects` are only used in combinations.
    color_pairs = product(lists["color"][:11], lists.pop("colored"))
    material_pairs = product(lists["material"][:7], lists.pop("made"))
    clause_pairs = product(lists.pop("subjects"), lists["action"] + lists["scene"])
    lists["phrase"] = [
        *(_add_article(f"{adjective} {noun.split()[1]}") for adjective, noun in (*color_pairs, *material_pairs)),
        *(f"{subject} {predicate}" for subject, predicate in clause_pairs),
    ]
    for category in ("color", "material", "quality"):
        lists[category] = [f"something {adjective}" for adjective in lists[category]]
    return lists, blocklist


def select_phrases(wordnet_directory: Path) -> list[VocabularyEntry]:
    """Return the entries, sorted. Of phrases that differ only in their article, the first candidate is kept."""
    extra_phrases, blocklist = _load_extra_phrases()
    other_candidates = [(category, phrase) for category, phrases in extra_phrases.items() for phrase in phrases]
    other_candidates += [("activity", phrase) for phrase in _generate_activities(wordnet_directory)]
    noun_candidates = list(_generate_nouns(wordnet_directory))
    entries: dict[str, VocabularyEntry] = {}
    for is_wordnet_noun, candidates in ((False, other_candidates), (True, noun_candidates)):
        for category, phrase in candidates:
            if re.fullmatch(r"[a-z0-9' -]+", phrase) and blocklist.isdisjoint(re.findall(r"[a-z]+", phrase)):
                entry = VocabularyEntry(phrase, category, _estimate_phrase_frequency(phrase, is_wordnet_noun))
                entries.setdefault(re.sub(r"^(an?|the) ", "", phrase), entry)
    return sorted(entries.values(), key=lambda entry: (entry.category, entry.phrase))
