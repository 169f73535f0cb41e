"""A minimal reader of WordNet's database files, whose format `man 5 wndb` describes."""

import re
from dataclasses import dataclass
from pathlib import Path

# The usage domains for ethnic slurs, obscenities and disparagement.
_OFFENSIVE_DOMAINS = {"06718862", "07124340", "06717170"}
_OFFENSIVE_GLOSS = re.compile(r"offensive (term|name|word)|derogatory|disparag|vulgar|obscene|\bslur\b")


@dataclass
class Synset:
    offset: str
    topic: int  # the lexicographer file number
    lemmas: list[str]
    hypernym_offsets: list[str]
    is_instance: bool  # a named entity
    is_offensive: bool


def read_synsets(directory: Path, part_of_speech: str) -> dict[str, Synset]:
    """Return the synsets by offset."""
    synsets = {}
    for line in _read_records(directory / f"data.{part_of_speech}"):
        record, gloss = line.split("|", 1)
        offset, topic, _, lemma_count, *fields = record.split()
        raw_lemmas = fields[: 2 * int(lemma_count, 16) : 2]
        usage_domains = set(re.findall(r" ;u (\d{8})", record))
        definition = gloss.split('"')[0]
        synsets[offset] = Synset(
            offset,
            int(topic),
            lemmas=[re.sub(r"\(.*", "", lemma).replace("_", " ") for lemma in raw_lemmas],
            hypernym_offsets=re.findall(r" @ (\d{8})", record),
            is_instance=" @i " in record,
            is_offensive=bool(_OFFENSIVE_DOMAINS & usage_domains or _OFFENSIVE_GLOSS.search(definition)),
        )
    return synsets


def read_senses(directory: Path, part_of_speech: str) -> dict[str, list[str]]:
    """Return the synset offsets of each lemma, the most frequent sense first."""
    records = (line.split() for line in _read_records(directory / f"index.{part_of_speech}"))
    return {lemma.replace("_", " "): fields[-int(sense_count) :] for lemma, _, sense_count, *fields in records}


def find_hypernyms(synset: Synset, synsets: dict[str, Synset]) -> set[str]:
    """Return the offsets of all direct and indirect hypernyms."""
    offsets = set(synset.hypernym_offsets)
    for offset in synset.hypernym_offsets:
        offsets |= find_hypernyms(synsets[offset], synsets)
    return offsets


def _read_records(path: Path) -> list[str]:
    """Return the lines of `path` without its licence header, which is indented."""
    return [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith(" ")]
