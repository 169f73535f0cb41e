"""Putting what examples share into words. A phrase is checked against each example before it is said."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

from .latentlang_concepts_photos_interpreter import SHARPNESS
from .latentlang_concepts_photos_lexicon import Lexicon
from .latentlang_concepts_photos_regions import Photos
from .latentlang_concepts_photos_sharing import Candidates, judged
from .latentlang_concepts_photos_usual import Usual

CONTENDERS = 32
# What a phrase gains, as log odds of being the name. These were chosen on the sets that the model is fitted on.
DISTINCTION = 2.2  # for each deviation above the usual
FIT = 3.5  # for fitting the examples as a caption would
PLAINNESS = 0.7  # for being ten times as common
TRUE_OF_ALL = 3.0
AGREEMENT = 1.0


class Name(NamedTuple):
    text: str
    chance: float  # that it is what was meant
    true_of: list[float]  # its probability for each example

    @property
    def holds_of(self) -> list[int]:
        """The examples' numbers, from 1."""
        return [number for number, truth in enumerate(self.true_of, 1) if truth > 0.5]

    @property
    def holds_of_most(self) -> bool:
        return 2 * len(self.holds_of) >= len(self.true_of)


def stems(phrase: str) -> set[str]:
    return {
        word.removesuffix("ing").removesuffix("s")
        for word in re.findall(r"\w{3,}", phrase)
        if word not in ("the", "something")
    }


def names_for(
    examples: Photos, meant: torch.Tensor, candidates: Candidates, usual: Usual, lexicon: Lexicon
) -> list[Name]:
    """Best first. `meant` (width,) is the mean example, or the mean of what their boxes hold.

    The contenders are the likeliest phrases, and the plainer ones that cover them.
    """
    vocabulary = lexicon.vocabulary

    def worth_of(phrases: Candidates) -> torch.Tensor:
        fits = SHARPNESS * vocabulary.vectors[phrases.numbers] @ meant
        frequencies = vocabulary.frequencies[phrases.numbers]
        return DISTINCTION * phrases.distinction.mean(1) + FIT * fits + PLAINNESS * frequencies

    likeliest = candidates.numbers[worth_of(candidates).argsort(descending=True)[:CONTENDERS]].tolist()
    numbers = list(dict.fromkeys([*likeliest, *(one for number in likeliest for one in vocabulary.broader(number))]))
    if not numbers:
        return []
    texts, truth = [vocabulary.entries[number].phrase for number in numbers], lexicon.truth(numbers, examples)
    worth = worth_of(judged(candidates.numbers.new_tensor(numbers), examples, usual, lexicon))
    worth += _agreement(texts, worth.div(3).softmax(0).tolist()).to(worth) + TRUE_OF_ALL * (truth.amin(1) > 0)
    names = map(Name, texts, worth.softmax(0).tolist(), truth.sigmoid().tolist(), strict=True)
    return _best_first(_plainer_for_partial(_best_first(name for name in names if name.holds_of_most)))


def _best_first(names: Iterable[Name]) -> list[Name]:
    return sorted(names, key=lambda name: -name.chance)


def _plainer_for_partial(names: list[Name]) -> Iterable[Name]:
    """If "a dog playing" is false of an example and "a dog" of none, the second takes the place of the first."""
    kept = {name.text: name for name in names}
    of_all = [name.text for name in names if len(name.holds_of) == len(name.true_of)]
    for name in (name for name in names if name.text not in of_all):
        if plainer := next((text for text in of_all if set() < stems(text) < stems(name.text)), None):
            kept[plainer] = kept[plainer]._replace(chance=kept[plainer].chance + kept.pop(name.text).chance)
    return kept.values()


def _agreement(texts: list[str], chances: list[float]) -> torch.Tensor:
    """So "a bottle" goes before "a pop bottle", if "a glass bottle" is likely too."""
    words = [stems(text) or {text} for text in texts]
    shares = [[len(own & other) / len(own) for other in words] for own in words]
    return AGREEMENT * (torch.tensor(shares) @ torch.tensor(chances)).log()
