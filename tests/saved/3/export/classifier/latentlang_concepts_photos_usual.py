"""What images are usually like: a sample of the folder, with a little of photographs in general."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import nn
from torch.nn import functional as F

from .latentlang_common_linear import linear

from .latentlang_concepts_photos_regions import CELLS, Photos, pack, record_bytes

STAND_INS = 96
STAND_IN_WEIGHT = 12  # of them all, in images of the folder
NEAR_COPY = 0.94  # as a cosine about the mean photograph
DIRECTIONS = 32
_CELL_WHITENING = 3
_BLURRED_OVER = 8


@dataclass
class Space:
    """Unit vectors about a mean, once the directions in which images vary most are shrunk."""

    mean: torch.Tensor  # (width,)
    directions: torch.Tensor  # (DIRECTIONS, width)
    shrinkage: torch.Tensor  # (DIRECTIONS,): the share of each that is taken away

    @classmethod
    def about(cls, mean: torch.Tensor) -> Self:
        """With nothing shrunk."""
        return cls(mean, mean.new_zeros(0, len(mean)), mean.new_zeros(0))

    @classmethod
    def of(cls, vectors: torch.Tensor, weights: torch.Tensor, whitening: float) -> Self:
        """A direction is shrunk once its variance nears `whitening` times the mean. More would only amplify noise."""
        mean = weights @ vectors
        spread = ((vectors - mean) * weights.sqrt()[:, None]).cpu()
        # Subspace iteration from a fixed start: a tenth of the time of a full decomposition, and the same on each run.
        basis = torch.randn(len(mean), DIRECTIONS, generator=torch.Generator().manual_seed(0))
        for _ in range(3):
            basis = torch.linalg.qr(spread.T @ (spread @ basis)).Q
        along = spread @ basis
        variances, rotation = torch.linalg.eigh(along.T @ along)
        mean_variance = spread.square().sum() / len(mean) + 1e-12
        shrinkage = 1 - (1 + variances.clamp(min=0) / (whitening * mean_variance)).rsqrt()
        return cls(mean, (basis @ rotation).T.contiguous().to(mean), shrinkage.to(mean))

    def shrink(self, offsets: torch.Tensor) -> torch.Tensor:
        return offsets - (offsets @ self.directions.T * self.shrinkage) @ self.directions

    def place(self, vectors: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.shrink(vectors - self.mean), dim=-1)

    def cosines(self, unit_vectors: torch.Tensor, placed: torch.Tensor) -> torch.Tensor:
        """`place(unit_vectors) @ placed.T`."""
        return self.along(unit_vectors, self.shrink(placed))

    def along(self, unit_vectors: torch.Tensor, probes: torch.Tensor) -> torch.Tensor:
        """Offsets from the mean times the probes, over their shrunk lengths. One product reads a large folder once."""
        every = torch.cat([self.mean[None], self.directions, probes])
        products = linear(unit_vectors, every, -every @ self.mean)
        along_mean, along_directions, wanted = products.split([1, len(self.directions), len(probes)], 1)
        centred = 1 - 2 * along_mean - self.mean.square().sum()
        squared_lengths = centred - along_directions.square() @ (1 - (1 - self.shrinkage).square())[:, None]
        return wanted * squared_lengths.clamp(min=1e-6).rsqrt()


class World(nn.Module):
    """Photographs in general."""

    stand_ins: torch.Tensor  # made-up records, for a folder that is small or absent
    cell_mean: torch.Tensor
    cell_whitening: torch.Tensor

    def __init__(self, width: int, cell_width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("stand_ins", torch.zeros(STAND_INS, record_bytes(width, cell_width), dtype=torch.int8))
        self.register_buffer("cell_mean", torch.zeros(cell_width))
        self.register_buffer("cell_whitening", torch.eye(cell_width))

    @property
    def photos(self) -> Photos:
        return Photos(self.stand_ins, self.width)

    @property
    def space(self) -> Space:
        return Space.about(self.photos.wholes.mean(0))

    def place_cells(self, cells: torch.Tensor) -> torch.Tensor:
        return F.normalize(linear(cells - self.cell_mean, self.cell_whitening), dim=-1)

    def distinct(self, photos: Photos) -> torch.Tensor:
        """The rows that are no near-copy of an earlier one."""
        placed = self.space.place(photos.wholes)
        return (~(linear(placed, placed) > NEAR_COPY).tril(-1).any(1)).nonzero()[:, 0]

    def are_near_copies(self, photos: Photos, of: Photos) -> torch.Tensor:
        space = self.space
        return space.cosines(photos.wholes, space.place(of.wholes)).amax(1) > NEAR_COPY

    def fit(self, photos: Photos) -> None:
        """The stand-ins hold no image. Each whole is a random mix of them all, and each cell the mean of like ones."""
        generator = torch.Generator().manual_seed(0)
        photos = Photos(photos.records[torch.randperm(len(photos), generator=generator)[:2048]].cpu(), self.width)
        mean, cells = photos.wholes.mean(0), photos.cells.flatten(0, 1)
        mixing = torch.randn(STAND_INS // 2, len(photos), generator=generator) / len(photos) ** 0.5
        offsets = mixing @ (photos.wholes - mean)
        variances, directions = torch.linalg.eigh(cells.T.cov())
        scales = (1 + variances.clamp(min=0) / (_CELL_WHITENING * variances.mean() + 1e-12)).rsqrt()
        whitening = directions * scales @ directions.T
        placed = F.normalize((cells - cells.mean(0)) @ whitening).view(len(photos), CELLS, -1)
        blurred = []
        for image in torch.arange(STAND_INS) % len(photos):
            likeness, best_cells = (placed.flatten(0, 1) @ placed[image].T).view(len(photos), CELLS, CELLS).max(1)
            others = likeness.topk(min(_BLURRED_OVER, len(photos)), 0).indices
            blurred.append(cells[others * CELLS + best_cells.gather(0, others)].mean(0))
        self.stand_ins.copy_(pack(F.normalize(mean + torch.cat([offsets, -offsets])), torch.stack(blurred)))
        self.cell_mean.copy_(cells.mean(0))
        self.cell_whitening.copy_(whitening)


@dataclass
class Usual:
    """The images against which a concept stands out."""

    photos: Photos
    weights: torch.Tensor  # which sum to 1

    @classmethod
    def of(cls, world: World, folder: Photos, weights: torch.Tensor) -> Self:
        weights = F.pad(weights, (0, STAND_INS), value=STAND_IN_WEIGHT / STAND_INS)
        return cls(folder + world.photos, weights / weights.sum())

    def drawn(self, count: int) -> Photos:
        """Evenly through the weights, so that the images drawn count alike."""
        steps = (torch.arange(count, device=self.weights.device) + 0.5) / count
        return self.photos[(self.weights.cumsum(0) < steps[:, None]).sum(1).clamp(max=len(self.weights) - 1)]

    @cached_property
    def few(self) -> Photos:
        """For what would cost too much on them all."""
        return self.drawn(128)

    def moments(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the deviation of values (images, K)."""
        mean = self.weights @ values
        return mean, (self.weights @ (values - mean).square() + 1e-6).sqrt()
