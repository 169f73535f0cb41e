"""L3's interpreter for photographs: the probability that a phrase is true of an image, from its regions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from .latentlang_common_linear import linear

from .latentlang_concepts_photos_regions import Photos

# Cosines between images and texts differ by hundredths. This brings them to the scale of log odds.
SHARPNESS = 50
USUAL_LENGTH = 0.33  # of a phrase's vector. General words have shorter ones, and fit everything weakly


class Fits(NamedTuple):
    """(K, N) each: how well phrases fit images."""

    whole: torch.Tensor
    peak: torch.Tensor  # a soft maximum over the cells
    mean: torch.Tensor  # over the cells
    anything: torch.Tensor  # of the average phrase. An image that fits every caption says little by fitting this one


@dataclass
class Phrases:
    """K phrases, with all that it takes to judge them."""

    vectors: torch.Tensor  # (K + 1, width). The last is the average phrase
    cell_vectors: torch.Tensor  # (K, cell width)
    weights: torch.Tensor  # (K, Fits)
    offsets: torch.Tensor  # (K,)

    def fits(self, photos: Photos, cells: torch.Tensor | None = None) -> Fits:
        """A caller that has the `cells`, which are `photos.along(cell_vectors)`, saves a pass over them."""
        wholes = linear(photos.wholes, self.vectors).T
        cells = photos.along(self.cell_vectors) if cells is None else cells
        peak = (2 * cells).logsumexp(2) / 2
        return Fits(wholes[:-1], peak, cells.mean(2), wholes[-1].expand_as(peak))

    def weigh(self, fits: Fits) -> torch.Tensor:
        return sum(map(torch.mul, self.weights.T[..., None], fits, strict=True), self.offsets[:, None])

    def log_odds(self, photos: Photos, cells: torch.Tensor | None = None) -> torch.Tensor:
        """(K, N): that each phrase is true of each image."""
        return self.weigh(self.fits(photos, cells))


class Interpreter(nn.Module):
    """A logistic regression on the `Fits`, with an offset for each phrase."""

    usual_whole: torch.Tensor  # the mean photograph and the mean cell, which some phrases fit better than others
    usual_cell: torch.Tensor
    landmarks: torch.Tensor  # unit vectors of phrases whose offsets were fitted. Others borrow from those near them

    def __init__(self, width: int, cell_width: int, landmarks: int) -> None:
        super().__init__()
        self.register_buffer("usual_whole", torch.zeros(width))
        self.register_buffer("usual_cell", torch.zeros(cell_width))
        self.register_buffer("landmarks", torch.zeros(landmarks, cell_width, dtype=torch.half))
        self.weights = nn.Linear(1, len(Fits._fields))  # from the phrase's length
        self.offset = nn.Linear(3, 1)  # from its length, and its fits to the mean photograph and the mean cell
        self.landmark_offsets = nn.Parameter(torch.zeros(landmarks))

    def nearness(self, meanings: torch.Tensor) -> torch.Tensor:
        """(K, cell width) -> (K, landmarks)."""
        return (F.normalize(meanings) @ self.landmarks.float().T) ** 3

    def forward(self, vectors: torch.Tensor, average: torch.Tensor, basis: torch.Tensor) -> Phrases:
        """`vectors` (K, width) are offsets from the `average` phrase."""
        meanings = vectors @ basis.T  # which leaves out most of what marks a phrase's language
        length = 10 * (meanings.norm(dim=1, keepdim=True) - USUAL_LENGTH)
        sharp, in_cells = SHARPNESS * torch.cat([vectors, average[None]]), SHARPNESS * meanings
        traits = torch.stack([length[:, 0], sharp[:-1] @ self.usual_whole, in_cells @ self.usual_cell], 1)
        offsets = self.offset(traits)[:, 0] + self.nearness(meanings) @ self.landmark_offsets
        return Phrases(sharp, in_cells, self.weights(length.clamp(-2, 2)), offsets)
