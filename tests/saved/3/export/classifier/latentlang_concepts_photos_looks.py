"""Judging an image by its likeness to the examples."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from .latentlang_concepts_photos_interpreter import Phrases
from .latentlang_concepts_photos_regions import Compared, Photos, Verdict
from .latentlang_concepts_photos_usual import NEAR_COPY, Space


class Evidence(NamedTuple):
    """(N,) each: how an image compares with the examples."""

    likeness: torch.Tensor  # the cosine with their mean, in the folder's space
    general: torch.Tensor  # the same about the mean photograph, which holds even if the whole folder fits
    neighbours: torch.Tensor  # how like it is to an example, or to the folder's images that seem to fit
    separating: torch.Tensor  # how far it lies in the direction that best tells those from the rest of the folder
    region: torch.Tensor  # how much of it is like the region that they share
    phrase: torch.Tensor  # the log odds of the phrases that they share


class Circumstances(NamedTuple):
    """What is known of a concept before any image is judged. Evidence is in deviations above the usual."""

    is_single: float
    number: float  # of the examples
    has_boxes: float
    own: torch.Tensor  # (Evidence,): the mean of each example's, against the other examples
    agreement: torch.Tensor  # the mean cosine of two examples, about the mean photograph
    truth: torch.Tensor  # of the phrases found, in the examples
    has_folder: float
    usual_general: torch.Tensor  # the usual image's `general`
    usual_truth: torch.Tensor
    alike: torch.Tensor  # the share of the folder that is about as like the examples as they are like each other
    standing_out: torch.Tensor  # and the share that is at least halfway from usual to them
    as_good: torch.Tensor  # (2,): the shares that pass the mean example, and the worst
    best: torch.Tensor  # how far its best images stand out

    def vector(self) -> torch.Tensor:
        return torch.cat([torch.as_tensor(part, device=self.own.device).reshape(-1) for part in self])


_KINDS, _BEFORE_OWN = len(Evidence._fields), Circumstances._fields.index("own")
_OWN = slice(_BEFORE_OWN, _BEFORE_OWN + _KINDS)
CIRCUMSTANCES = len(Circumstances._fields) + _KINDS  # in their vector, of which `own` and `as_good` take several
OF_WHOLES = Evidence._fields.index("region")  # the kinds before this need no cells
# What the whole folder has in general may count against an image. No other evidence can.
_LEAST_WEIGHTS = [-0.5 if kind == "general" else 0.0 for kind in Evidence._fields]
_HIDDEN = 10


class Weighing(nn.Module):
    """From the circumstances, a weight for each kind of evidence and the cut-off."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Linear(CIRCUMSTANCES, _KINDS)
        self.cut_off = nn.Sequential(nn.Linear(CIRCUMSTANCES, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, 2))
        self.sharing = nn.Linear(CIRCUMSTANCES, 1)  # the log odds that the examples have anything in common

    def forward(self, circumstances: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(..., CIRCUMSTANCES) -> (..., Evidence) and (...)."""
        weights = F.softplus(self.weights(circumstances)) + circumstances.new_tensor(_LEAST_WEIGHTS)
        of_examples = (weights * 2 * circumstances[..., _OWN].sinh()).sum(-1)
        fixed, following = self.cut_off(circumstances).unbind(-1)
        # The cut-off lies some way from the usual image toward the examples.
        return weights, -(2 + 3 * fixed + (1 + following) / 2 * of_examples)


@dataclass
class Look:
    """All that it takes to judge an image by one set of examples."""

    space: Space
    general: Space
    prototypes: torch.Tensor  # (2, width): the mean example, placed in each of the two spaces
    separating: torch.Tensor  # (width,)
    neighbours: torch.Tensor  # (A, width), placed: the examples and the adopted images
    trust: torch.Tensor  # (A,): the probability that each of those fits
    region: torch.Tensor  # (cell width,)
    phrase: Phrases
    caps: torch.Tensor  # (Evidence,): to be more like the examples than they are themselves says no more
    weights: torch.Tensor  # (Evidence,)
    offset: torch.Tensor

    def of_wholes(self, wholes: torch.Tensor) -> torch.Tensor:
        """(N, OF_WHOLES)."""
        placed = torch.cat([self.prototypes[:1], self.neighbours])
        probes = torch.cat([self.separating[None], self.space.shrink(placed)])
        separating, likeness, nearness = self.space.along(wholes, probes).tensor_split([1, 2], 1)
        general = self.general.cosines(wholes, self.prototypes[1:])
        return torch.cat([likeness, general, _vote(nearness, self.trust)[:, None], separating], 1)

    def compare(self, photos: Photos) -> Compared:
        """(N, Evidence), and the heat (N, CELLS) of the region."""
        heat, fits_of_cells = photos.along(torch.cat([self.region[None], self.phrase.cell_vectors]))
        [phrase] = self.phrase.log_odds(photos, fits_of_cells[None])
        of_cells = torch.stack([heat.logsumexp(1), phrase], 1)
        return Compared(torch.cat([self.of_wholes(photos.wholes), of_cells], 1).minimum(self.caps), heat)

    def judge(self, photos: Photos) -> Verdict:
        evidence, heat = self.compare(photos)
        return Verdict(evidence @ self.weights + self.offset, heat)

    def rescaled(self, slope: float | torch.Tensor, shift: float | torch.Tensor = 0) -> Look:
        """With other log odds."""
        return replace(self, weights=slope * self.weights, offset=slope * self.offset + shift)

    def ceilings(self, wholes: torch.Tensor) -> torch.Tensor:
        """What the log odds would be with the best cells that there could be."""
        at_most = self.caps[OF_WHOLES:] @ self.weights[OF_WHOLES:]
        return self.of_wholes(wholes) @ self.weights[:OF_WHOLES] + at_most + self.offset


def _vote(cosines: torch.Tensor, trust: torch.Tensor) -> torch.Tensor:
    """An image has no say about itself, so it is judged alike inside the folder that taught the concept and outside."""
    nearness = cosines.relu().square() * (cosines < NEAR_COPY - 0.1)
    return nearness @ trust / (nearness.sum(1) + 1)
