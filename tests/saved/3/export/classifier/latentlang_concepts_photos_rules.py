"""What a taught concept is: a function of one image, which no folder and no other image can change."""

from dataclasses import dataclass, field

import torch
from torch.nn import functional as F

from .latentlang_concepts_limits import MOST_LOG_ODDS

from .latentlang_concepts_photos_interpreter import Phrases
from .latentlang_concepts_photos_looks import Look
from .latentlang_concepts_photos_regions import CELLS, Photos, Verdict
from .latentlang_concepts_photos_vetoes import Vetoes

BROAD_LOG_ODDS = 1.5


def any_is_true(phrases: Phrases, photos: Photos) -> Verdict:
    cells = photos.along(phrases.cell_vectors)
    log_odds = phrases.log_odds(photos, cells)
    return Verdict(log_odds.logsumexp(0), cells[log_odds.argmax(0), torch.arange(len(photos), device=cells.device)])


def all_are_true(log_odds: list[torch.Tensor]) -> torch.Tensor:
    """The log odds of the product of the probabilities: 1 / odds = (1 + 1 / a)(1 + 1 / b) - 1."""
    joint = log_odds[0]
    for other in log_odds[1:]:
        joint = -torch.stack([-joint, -other, -joint - other]).logsumexp(0)
    return joint


def widened(by_words: torch.Tensor, by_looks: torch.Tensor, joining: torch.Tensor) -> torch.Tensor:
    """Examples only ever add to what the words find. They add most where the words nearly hold."""
    of_words, of_looks, offset = joining
    return torch.logaddexp(by_words, of_words * by_words + of_looks * by_looks + offset)


def broadened(narrow: torch.Tensor, broad: torch.Tensor) -> torch.Tensor:
    """The broad look lifts its hits over the cut-off, and leaves them in the narrow one's order."""
    return narrow.maximum(broad.minimum(BROAD_LOG_ODDS + F.softplus(narrow)))


@dataclass
class Search:
    """The rule of one concept."""

    joining: torch.Tensor  # (3,): see `widened`
    wanted: list[Phrases] = field(default_factory=list)  # each must hold, and does if any of its phrases is true
    unwanted: list[Phrases] = field(default_factory=list)
    looks: list[Look] = field(default_factory=list)  # one, or one for each example if they share nothing
    broad: Look | None = None  # if much of the folder that taught the concept fits
    vetoes: Vetoes | None = None
    region_vetoes: Vetoes | None = None  # from counter-examples with a box

    def judge(self, photos: Photos) -> Verdict:
        log_odds, heat = self._by_words_and_looks(photos)
        log_odds = all_are_true([log_odds, *(-any_is_true(phrases, photos).log_odds for phrases in self.unwanted)])
        if self.vetoes:
            log_odds = self.vetoes.lowered(log_odds, photos.wholes)
        if self.region_vetoes:
            log_odds = self.region_vetoes.lowered(log_odds, photos.seen_at(heat))
        return Verdict(within_marks(log_odds), heat)

    def _by_words_and_looks(self, photos: Photos) -> Verdict:
        by_words = by_looks = None
        if self.wanted:
            parts = [any_is_true(phrases, photos) for phrases in self.wanted]
            by_words = Verdict(all_are_true([part.log_odds for part in parts]), parts[0].heat)
        if self.looks:
            log_odds, heat = map(torch.stack, zip(*(look.judge(photos) for look in self.looks), strict=True))
            best, which = log_odds.max(0)
            best = broadened(best, self.broad.judge(photos).log_odds) if self.broad else best
            by_looks = Verdict(best, heat[which, torch.arange(len(photos), device=best.device)])
        if by_words and by_looks:
            return Verdict(widened(by_words.log_odds, by_looks.log_odds, self.joining), by_words.heat)
        everything = Verdict(
            self.joining.new_full([len(photos)], MOST_LOG_ODDS), self.joining.new_zeros(len(photos), CELLS)
        )
        return by_words or by_looks or everything

    def ceilings(self, wholes: torch.Tensor) -> torch.Tensor:
        """For a concept with no wanted words. All else can only lower an image's log odds."""
        best = torch.stack([look.ceilings(wholes) for look in self.looks]).amax(0)
        return within_marks(broadened(best, self.broad.ceilings(wholes)) if self.broad else best)


def within_marks(log_odds: torch.Tensor) -> torch.Tensor:
    """In the same order, and never as sure as the user's own Yes or No."""
    return log_odds * torch.rsqrt(1 + (log_odds / (MOST_LOG_ODDS - 1)).square())


@dataclass
class Prototype:
    """The baseline: the cosine with the mean example, with a fitted threshold."""

    mean: torch.Tensor
    offset: torch.Tensor
    slope: torch.Tensor

    def log_odds(self, queries: torch.Tensor) -> torch.Tensor:
        return self.offset + self.slope * (F.normalize(queries.float()) @ self.mean)
