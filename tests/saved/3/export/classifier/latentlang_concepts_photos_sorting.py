"""Sorting images into classes that exclude each other, or into none of them. The classes measure themselves."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from .latentlang_concepts_photos_classes import Classes, ClassEvidence, Views, learn_classes
from .latentlang_concepts_photos_interpreter import Phrases
from .latentlang_concepts_photos_regions import CELLS, Photos, Verdict
from .latentlang_concepts_photos_rules import all_are_true, any_is_true, within_marks
from .latentlang_concepts_photos_teaching import Marked, Teacher

FOLDS = 5
NEAREST = 3
BENEFIT_OF_DOUBT = 0.4  # for a look-alike, as log odds. Users sort folders that mostly hold their classes
MOST_HELD_OUT = 16  # of each class, in each fold
TEMPERATURE_DOUBT = 0.5  # the deviation of its logarithm, before the examples are seen
# The log odds that an image is of some class, before it is seen. A folder shows how much of it is.
PRIOR_ALONE, LEAST_PRIOR, MOST_PRIOR = 1.0, -1.5, 6.0


class ClassCircumstances(NamedTuple):
    is_single: bool  # one example of each class, so that none can be held out
    own: torch.Tensor  # (ClassEvidence,): of a held-out example, for its own class
    between: torch.Tensor  # the mean cosine of two classes, about the mean photograph
    has_folder: bool
    nearest: torch.Tensor  # the likeness of the folder's images that are nearest a class, which shows how tight it is

    def vector(self) -> torch.Tensor:
        rest = [1.0, 10 * float(self.between), float(self.has_folder), float(self.nearest)]
        return torch.cat([self.own, self.own.new_tensor(rest)])


class ClassWeighing(nn.Module):
    """Three logistic regressions: which class an image is nearest, and two tests of whether it is of any.

    One test is against look-alikes, and the other against photographs of anything. Each has a row for several examples
    of each class, and a row for one.
    """

    def __init__(self) -> None:
        super().__init__()
        kinds = len(ClassEvidence._fields)
        self.choice = nn.Parameter(torch.ones(2, kinds) / kinds)
        self.tests = nn.Parameter(torch.zeros(2, 2, kinds))
        self.thresholds = nn.Parameter(torch.zeros(2, 2, kinds + 4))

    def forward(self, circumstances: ClassCircumstances) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A sorter's `choice`, `tests` and `thresholds`."""
        row = int(circumstances.is_single)
        return self.choice[row], self.tests[row], self.thresholds[row] @ circumstances.vector()


def tested(evidence: torch.Tensor, shares: torch.Tensor, tests: torch.Tensor, thresholds: torch.Tensor) -> torch.Tensor:
    """(2, N): the log odds of passing each test, by the evidence for the classes that an image is nearest."""
    return ((shares[..., None] * evidence).sum(1) @ tests.T - thresholds).T


@dataclass
class Sorter:
    """Its rows are the classes that have examples, and then those that are only a name."""

    order: torch.Tensor  # each class's row
    named: list[Phrases]
    telling: list[Phrases]  # the names that are true of their classes' examples
    telling_rows: torch.Tensor
    classes: Classes | None
    choice: torch.Tensor  # (ClassEvidence,)
    tests: torch.Tensor  # (2, ClassEvidence)
    thresholds: torch.Tensor  # (2,)
    prior: torch.Tensor

    def judge(self, photos: Photos) -> Verdict:
        """(classes, N) and (classes, N, CELLS). The log odds are of each class against none."""
        log_odds, heat = self.prior.new_zeros(0, len(photos)), self.prior.new_zeros(0, len(photos), CELLS)
        if self.classes:
            evidence, heat = self.classes.compare(photos)
            log_shares = (evidence @ self.choice).log_softmax(1)
            is_no_look_alike, is_no_stranger = tested(evidence, log_shares.exp(), self.tests, self.thresholds)
            # A folder that is all of these classes gives look-alikes the benefit of the doubt, and strangers none.
            belongs = all_are_true([is_no_look_alike + self.prior, is_no_stranger]).repeat(len(heat), 1)
            for row, phrases in zip(self.telling_rows.tolist(), self.telling, strict=True):
                belongs[row] = belongs[row].maximum(any_is_true(phrases, photos).log_odds)  # examples add to a name
            log_odds = log_shares.T + belongs
        by_name = [any_is_true(phrases, photos) for phrases in self.named]
        log_odds = torch.cat([log_odds, *(verdict.log_odds[None] + self.prior for verdict in by_name)])
        heat = torch.cat([heat, *(verdict.heat[None] for verdict in by_name)])
        best = log_odds.amax(0)  # the differences between the classes stay as they are
        return Verdict((log_odds - best + within_marks(best))[self.order], heat[self.order])


class HeldOut(NamedTuple):
    evidence: torch.Tensor  # (N, classes, ClassEvidence), each from the classes as they are without that example
    truth: torch.Tensor  # (N,)


class Measured(NamedTuple):
    """How the held-out examples were sorted."""

    accuracy: float
    examples: int
    confusions: Counter[tuple[int, int]]  # of each true class with another


class Lesson(NamedTuple):
    classes: Classes
    held_out: HeldOut
    circumstances: ClassCircumstances


def study_classes(examples: list[Marked], names: list[torch.Tensor | None], folder: Photos, teacher: Teacher) -> Lesson:
    everyone = sum((marked.photos[:64] for marked in examples), folder[:0])
    views = Views.of(everyone, folder, teacher.lexicon.basis, teacher.world.photos)
    classes = learn_classes(examples, names, folder, views, teacher)
    held_out = _held_out(examples, names, folder, views, teacher)
    measured, count = len(held_out.truth), len(examples)
    own = held_out.evidence[torch.arange(measured).to(held_out.truth), held_out.truth].sum(0) / max(1, measured)
    cosines = classes.general_centres @ classes.general_centres.T
    between = (cosines.sum() - cosines.trace()) / max(1, count * (count - 1))
    in_folder = ClassEvidence(*classes.compare(folder).evidence.unbind(2)).likeness
    nearest = in_folder.topk(min(NEAREST, len(folder)), 0).values.mean().nan_to_num()
    return Lesson(classes, held_out, ClassCircumstances(not measured, own, between, len(folder) > 0, nearest))


def _held_out(
    examples: list[Marked], names: list[torch.Tensor | None], folder: Photos, views: Views, teacher: Teacher
) -> HeldOut:
    device = folder.records.device
    rows = [torch.arange(len(marked.photos), device=device) for marked in examples]
    evidence, truth = [folder.wholes.new_zeros(0, len(examples), len(ClassEvidence._fields))], []
    for fold in range(FOLDS):
        held = [(row % FOLDS == fold) & (row < FOLDS * MOST_HELD_OUT) & (len(row) > 1) for row in rows]
        if len(unseen := sum((marked.photos[part] for marked, part in zip(examples, held, strict=True)), folder[:0])):
            rest = [marked.take(~part) for marked, part in zip(examples, held, strict=True)]
            # They join the folder, as the images that will be sorted are in it.
            without = learn_classes(rest, names, folder + unseen if len(folder) else folder, views, teacher)
            evidence.append(without.compare(unseen).evidence)
            truth += [number for number, part in enumerate(held) for _ in range(int(part.sum()))]
    return HeldOut(torch.cat(evidence), torch.tensor(truth, dtype=torch.long, device=device))


def teach_sorter(
    examples: list[Marked],
    names: list[torch.Tensor | None],
    words: list[Phrases | None],
    teacher: Teacher,
    weighing: ClassWeighing,
) -> tuple[Sorter, Measured | None]:
    """A class whose name says something of it has that name's vector and its `words`."""
    has_examples = torch.tensor([len(marked.photos) > 0 for marked in examples])
    numbers = has_examples.nonzero()[:, 0].tolist()
    order = (~has_examples).int().argsort(stable=True).argsort().to(weighing.choice.device)
    examples = [teacher.distinct(examples[number]) for number in numbers]
    folder = teacher.folder_without(sum((marked.photos for marked in examples), teacher.world.photos[:0]))
    telling = {row: phrases for row, number in enumerate(numbers) if (phrases := words[number])}
    unset, measured = weighing.choice.new_zeros(()), None
    sorter = Sorter(
        order,
        named=[phrases for number, phrases in enumerate(words) if phrases and number not in numbers],
        telling=list(telling.values()),
        telling_rows=order.new_tensor(list(telling)),
        classes=None,
        choice=unset,
        tests=unset,
        thresholds=unset,
        prior=unset,
    )
    if examples:
        lesson = study_classes(examples, [names[number] for number in numbers], folder, teacher)
        sorter.classes = lesson.classes
        sorter.choice, sorter.tests, thresholds = weighing(lesson.circumstances)
        sorter.thresholds = thresholds - thresholds.new_tensor([BENEFIT_OF_DOUBT, 0])
        if len(lesson.held_out.truth) and len(examples) > 1:
            scores = lesson.held_out.evidence @ sorter.choice
            sorter.choice = sorter.choice * _sharpness(scores, lesson.held_out.truth)
            measured = _measured(scores.argmax(1).tolist(), lesson.held_out.truth.tolist(), numbers)
    belongs = sorter.judge(folder).log_odds.logsumexp(0) if len(folder) else unset.new_zeros(0)
    sorter.prior = _prior(belongs)
    return sorter, measured


def _sharpness(scores: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """The factor that makes the held-out examples' probabilities honest: its mean under their likelihood."""
    logarithms = torch.linspace(-2, 1, 31, device=scores.device)
    surprises = torch.stack([F.cross_entropy(scores * log.exp(), truth, reduction="sum") for log in logarithms])
    posterior = (-surprises - (logarithms / TEMPERATURE_DOUBT).square() / 2).softmax(0)
    return (posterior @ logarithms).exp()


def _measured(chosen: list[int], truth: list[int], numbers: list[int]) -> Measured:
    confusions = Counter(
        (numbers[right], numbers[one]) for one, right in zip(chosen, truth, strict=True) if one != right
    )
    return Measured(1 - confusions.total() / len(truth), len(truth), confusions)


def _prior(belongs: torch.Tensor) -> torch.Tensor:
    """By expectation and maximisation. A few images move it little."""
    prior = belongs.new_tensor(PRIOR_ALONE)
    for _ in range(30):
        share = ((belongs + prior).sigmoid().sum() + 2 * prior.new_tensor(PRIOR_ALONE).sigmoid()) / (len(belongs) + 2)
        prior = share.logit().clamp(LEAST_PRIOR, MOST_PRIOR)
    return prior
