"""Telling apart classes that are known by examples."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch.nn import functional as F

from .latentlang_concepts_photos_interpreter import Phrases
from .latentlang_concepts_photos_regions import CELLS, Compared, Photos, heat_of
from .latentlang_concepts_photos_sharing import shared_phrases, shared_region
from .latentlang_concepts_photos_teaching import Marked, Teacher
from .latentlang_concepts_photos_usual import Space, Usual

MOST_STUDIED = 8  # of a class's examples, for its region and its phrases
ROUNDS = 5
FOCUS = 15  # from cosines to log odds, while the folder's images refine the centres


@dataclass
class Views:
    """An image three ways: whole, by what words can tell of the whole, and by its mean cell."""

    basis: torch.Tensor
    spaces: list[Space]

    @staticmethod
    def _vectors(photos: Photos, basis: torch.Tensor) -> list[torch.Tensor]:
        return [photos.wholes, photos.wholes @ basis.T, photos.seen_at(basis.new_zeros(len(photos), CELLS))]

    @classmethod
    def of(cls, examples: Photos, folder: Photos, basis: torch.Tensor, usual: Photos) -> Self:
        """About the examples' mean: a folder that is all of one class must not take that class for the usual."""
        spaces = []
        for own, others, general in zip(
            *(cls._vectors(part, basis) for part in (examples, folder, usual)), strict=True
        ):
            vectors = torch.cat([own, others, general])
            weights = F.pad(vectors.new_ones(len(own) + len(others)), (0, len(general)), value=0.1)
            space = Space.of(vectors, weights / weights.sum(), whitening=60)
            space.mean = 0.75 * own.mean(0) + 0.2 * space.mean + 0.05 * general.mean(0)
            spaces.append(space)
        return cls(basis, spaces)

    def place(self, photos: Photos) -> torch.Tensor:
        views = zip(self.spaces, self._vectors(photos, self.basis), strict=True)
        return F.normalize(torch.cat([space.place(vectors) for space, vectors in views], 1))


class ClassEvidence(NamedTuple):
    """(N, classes) each."""

    refined: torch.Tensor  # the cosine with the class's centre, once the folder's images have joined it
    likeness: torch.Tensor  # and with its examples alone
    general: torch.Tensor  # the mean cosine with them, about the mean photograph
    region: torch.Tensor  # in deviations above the usual, as is the next
    phrase: torch.Tensor


@dataclass
class Classes:
    views: Views
    general: Space
    refined: torch.Tensor  # (classes, the views' width)
    centres: torch.Tensor
    general_centres: torch.Tensor
    regions: torch.Tensor  # (classes, cell width)
    phrases: Phrases
    usual: torch.Tensor  # (2, classes): the mean of the last two kinds of evidence
    deviations: torch.Tensor

    def by_cells(self, photos: Photos) -> Compared:
        """(N, 2, classes), and each class's heat (classes, N, CELLS)."""
        heat, fits_of_cells = photos.along(torch.cat([self.regions, self.phrases.cell_vectors])).chunk(2)
        return Compared(torch.stack([heat.logsumexp(2).T, self.phrases.log_odds(photos, fits_of_cells).T], 1), heat)

    def compare(self, photos: Photos) -> Compared:
        """(N, classes, ClassEvidence), and the heat."""
        placed, (by_cells, heat) = self.views.place(photos), self.by_cells(photos)
        region, phrase = ((by_cells - self.usual) / self.deviations).unbind(1)
        evidence = ClassEvidence(
            refined=10 * placed @ self.refined.T,
            likeness=10 * placed @ self.centres.T,
            general=10 * self.general.cosines(photos.wholes, self.general_centres),
            region=region,
            phrase=phrase,
        )
        return Compared(torch.stack(evidence, 2), heat)


def learn_classes(
    examples: list[Marked], names: list[torch.Tensor | None], folder: Photos, views: Views, teacher: Teacher
) -> Classes:
    """`names` are the vectors of those that say something of their examples."""
    world, lexicon = teacher.world, teacher.lexicon
    sums = torch.stack([views.place(marked.photos).sum(0) for marked in examples])
    placed, refined = views.place(folder), F.normalize(sums)
    for _ in range(ROUNDS):  # as in k-means
        shares = (FOCUS * placed @ refined.T).softmax(1)
        refined = F.normalize(sums + 0.5 * shares.T @ placed)

    # Each class counts alike in what is usual, however much of the folder it is.
    studied = [marked.take(slice(MOST_STUDIED)) for marked in examples]
    images = sum((marked.photos for marked in studied), folder)
    weights = (shares * (20 / (shares.sum(0) + 20))).sum(1)
    usual = Usual.of(world, images, F.pad(weights, (0, len(images) - len(folder)), value=1))
    regions, blends = [], []
    for marked, name in zip(studied, names, strict=True):
        region = shared_region(marked.photos, heat_of(marked.boxes), usual, world)
        blend = shared_phrases(marked.photos, region, usual, lexicon).blend(lexicon.vocabulary)
        regions.append(region.probe)
        blends.append(blend if name is None else (blend + name) / 2)
    general, unset = world.space, sums.new_zeros(0)
    classes = Classes(
        views,
        general,
        refined,
        centres=F.normalize(sums),
        general_centres=torch.stack([general.place(marked.photos.wholes).mean(0) for marked in examples]),
        regions=torch.stack(regions),
        phrases=lexicon.phrases(torch.stack(blends)),
        usual=unset,
        deviations=unset,
    )
    mean, deviation = usual.moments(classes.by_cells(usual.photos).evidence.flatten(1))
    classes.usual, classes.deviations = mean.view(2, -1), deviation.view(2, -1)
    return classes
