"""The grammar, truth conditions and sampling of ShapeWorld concepts such as `a red cross is below a square .`."""

import re
from typing import NamedTuple

import numpy as np

from .scenes import COLORS, SHAPES, sample_scenes

COLOR_NAMES = tuple(COLORS)
# The axis of each relation, and the sign of the subject's offset from the object along it.
RELATIONS = {"to the left of": ("x", -1), "to the right of": ("x", 1), "above": ("y", -1), "below": ("y", 1)}
_CANONICAL_CONVERSES = {"to the right of": "to the left of", "below": "above"}
_MIN_RELATION_OFFSET = 0.1
_SCENE_BATCH_SIZE = 1024

_NOUN_PHRASE_PATTERN = rf"an? (?:({'|'.join(COLORS)}) )?(?:({'|'.join(SHAPES)})|shape)"
_SENTENCE_PATTERN = re.compile(rf"{_NOUN_PHRASE_PATTERN} is ({'|'.join(RELATIONS)}) {_NOUN_PHRASE_PATTERN} ?\.?")


class NounPhrase(NamedTuple):
    """A description of one figure, such as `a red shape`.

    Args:
        color: One of `COLOR_NAMES`, or `None` for any color.
        shape: One of `SHAPES`, or `None` for any shape.
    """

    color: str | None
    shape: str | None

    def __str__(self) -> str:
        words = " ".join(filter(None, (self.color, self.shape or "shape")))
        article = "an" if words[0] in "aeiou" else "a"
        return f"{article} {words}"

    def match_figures(self, figures: np.ndarray) -> np.ndarray:
        """Check which figures this phrase describes.

        Args:
            figures: A `FIGURE_DTYPE` array of any shape.

        Returns:
            A boolean array of the same shape.
        """
        is_match = figures["present"]
        if self.color:
            is_match = is_match & (figures["color"] == COLOR_NAMES.index(self.color))
        if self.shape:
            is_match = is_match & (figures["shape"] == SHAPES.index(self.shape))
        return is_match


class SpatialConcept(NamedTuple):
    """A spatial relation between two figures. Its `str` is the description of an episode.

    Args:
        subject: The first figure.
        relation: A key of `RELATIONS`.
        object: The second figure.
    """

    subject: NounPhrase
    relation: str
    object: NounPhrase

    def __str__(self) -> str:
        return f"{self.subject} is {self.relation} {self.object} ."

    @classmethod
    def parse(cls, sentence: str) -> SpatialConcept | None:
        """Parse a description, ignoring case, spacing and the final period.

        Args:
            sentence: Any text.

        Returns:
            The concept, or `None` if `sentence` is not in ShapeWorld's grammar.
        """
        match = _SENTENCE_PATTERN.fullmatch(" ".join(sentence.lower().split()))
        return cls(NounPhrase(*match.group(1, 2)), match[3], NounPhrase(*match.group(4, 5))) if match else None

    @property
    def canonical_form(self) -> SpatialConcept:
        """The equivalent concept that uses "above" or "to the left of": `b is above a` for `a is below b`."""
        converse = _CANONICAL_CONVERSES.get(self.relation)
        return SpatialConcept(self.object, converse, self.subject) if converse else self

    def match_scenes(self, scenes: np.ndarray) -> np.ndarray:
        """Check which scenes have a pair of figures that satisfies this concept.

        Args:
            scenes: A `FIGURE_DTYPE` array of shape `(scene_count, figure_count)`.

        Returns:
            A boolean array of shape `(scene_count,)`.
        """
        is_subject, is_object = self.subject.match_figures(scenes), self.object.match_figures(scenes)
        is_match = np.asarray(is_subject.any(1) & is_object.any(1))  # only these scenes need the pairwise test
        is_described_pair = is_subject[is_match, :, None] & is_object[is_match, None, :]
        is_match[is_match] = (is_described_pair & _match_relation(scenes[is_match], self.relation)).any((1, 2))
        return is_match


def _match_relation(scenes: np.ndarray, relation: str) -> np.ndarray:
    """Return whether `relation` is true of each pair of figures, indexed by scene, subject and object."""
    axis, sign = RELATIONS[relation]
    other_axis = "y" if axis == "x" else "x"
    offsets = scenes[axis][:, :, None] - scenes[axis][:, None, :]
    other_offsets = scenes[other_axis][:, :, None] - scenes[other_axis][:, None, :]
    return sign * offsets > np.maximum(abs(other_offsets), _MIN_RELATION_OFFSET)


def sample_concepts(count: int, rng: np.random.Generator) -> list[SpatialConcept]:
    """Sample distinct concepts by describing random scenes.

    Args:
        count: The number of concepts.
        rng: The random generator.

    Returns:
        The concepts, in random order.
    """
    distinct_concepts: dict[SpatialConcept, None] = {}  # an ordered set
    while len(distinct_concepts) < count:
        scenes = sample_scenes(_SCENE_BATCH_SIZE, rng)
        # The figures of a scene are exchangeable, so the first two are a random pair.
        for relation in RELATIONS:
            for scene in scenes[_match_relation(scenes, relation)[:, 0, 1]]:
                subject_phrase = _sample_noun_phrase(scene[0], rng, allow_no_attributes=True)
                object_phrase = _sample_noun_phrase(scene[1], rng, allow_no_attributes=False)
                distinct_concepts[SpatialConcept(subject_phrase, relation, object_phrase)] = None
    concepts = list(distinct_concepts)
    return [concepts[index] for index in rng.permutation(len(concepts))[:count]]


def _sample_noun_phrase(figure: np.void, rng: np.random.Generator, allow_no_attributes: bool) -> NounPhrase:
    color, shape = COLOR_NAMES[figure["color"]], SHAPES[figure["shape"]]
    if rng.random() < 0.5:
        return NounPhrase(color, shape)
    phrases = [NounPhrase(color, None), NounPhrase(None, shape)]
    if allow_no_attributes:
        phrases.append(NounPhrase(None, None))
    return phrases[rng.integers(len(phrases))]
