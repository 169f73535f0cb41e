"""What examples share and usual images lack: a region, and the phrases for it."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from .latentlang_common_linear import linear

from .latentlang_concepts_photos_interpreter import SHARPNESS
from .latentlang_concepts_photos_lexicon import Lexicon
from .latentlang_concepts_photos_regions import CELLS, Photos
from .latentlang_concepts_photos_usual import Usual, World
from .latentlang_concepts_photos_vocabulary import COMMON, Vocabulary

# These were chosen on the sets that the model is fitted on.
COMPARED_WITH = 32  # usual images, for each cell of an example
RARITY = 1.1  # how much a cell's likeness to them counts against its likeness to the other examples
CELL_FOCUS = 20  # in choosing among an example's cells
PROBE_FOCUS = 10  # and among those of an image that is judged
FOR_THE_WHOLE, FOR_THE_REGION = 40, 24  # phrases that are tried


class Region(NamedTuple):
    probe: torch.Tensor  # (cell width,): its product with a cell is that cell's heat
    held_out_probes: torch.Tensor  # (examples, cell width): each without that example's own cells
    heat: torch.Tensor  # (examples, CELLS): where in each it lies
    boxed: float  # the share of the examples in which the user said where


def shared_region(examples: Photos, box_heat: torch.Tensor, usual: Usual, world: World) -> Region:
    """A cell counts as far as the other examples have one like it, and usual images have none."""
    count, cells = len(examples), world.place_cells(examples.cells)
    others = world.place_cells(usual.drawn(COMPARED_WITH).cells)
    in_usual = linear(cells, others.flatten(0, 1)).view(count, CELLS, -1, CELLS).amax(3).mean(2)
    likeness = linear(cells, cells.flatten(0, 1)).view(count, CELLS, count, CELLS)
    in_each = (likeness + (box_heat / CELL_FOCUS).clamp(min=-1)).amax(3)
    is_other = 1 - torch.eye(count, device=cells.device)
    in_others = (in_each * is_other[:, None]).sum(2) / max(1, count - 1)
    heat = CELL_FOCUS * (in_others - RARITY * in_usual) * (1 if count > 1 else 0.5) + box_heat
    parts = (heat.softmax(1)[:, None] @ cells)[:, 0]
    directions = F.normalize(torch.cat([parts.sum(0, keepdim=True), is_other @ parts]))
    # An image's cells are not normalised, which would cost more than all the rest of a search.
    usual_length = ((examples.cells - world.cell_mean) @ world.cell_whitening).norm(dim=2).mean().clamp(min=1e-3)
    probes = PROBE_FOCUS * directions @ world.cell_whitening / usual_length
    has_box = box_heat.amin(1, keepdim=True) < -1
    return Region(probes[0], probes[1:], box_heat.where(has_box, heat), float(has_box.float().mean()))


class Candidates(NamedTuple):
    """(K, ...) each: phrases that may be what the examples share."""

    numbers: torch.Tensor  # in the vocabulary
    truth: torch.Tensor  # (K, examples): the log odds that it is true of each
    distinction: torch.Tensor  # (K, examples): how far that is above usual images, in their deviations
    merit: torch.Tensor  # the log odds that it is the concept

    def blend(self, vocabulary: Vocabulary) -> torch.Tensor:
        """One vector in place of them all."""
        return self.merit.softmax(0) @ vocabulary.vectors[self.numbers]


def shared_phrases(examples: Photos, region: Region, usual: Usual, lexicon: Lexicon) -> Candidates:
    """The vocabulary is narrowed by two products, and the interpreter judges what is left."""
    vocabulary, few = lexicon.vocabulary, usual.few
    whole = examples.wholes.mean(0) - 0.6 * usual.weights @ usual.photos.wholes
    part = (examples.seen_at(region.heat).mean(0) - 0.8 * few.cells.mean((0, 1))) @ lexicon.basis
    by_whole, by_part = SHARPNESS * torch.stack([whole, part]) @ vocabulary.vectors.T
    frequencies = vocabulary.frequencies
    of_boxes = 5 * by_part + 2 * frequencies  # the rest of those images is beside the point
    for_the_region = of_boxes if region.boxed else by_part - 99 * (frequencies <= COMMON)
    promises = [(by_whole + 0.4 * frequencies, FOR_THE_WHOLE), (for_the_region, FOR_THE_REGION)]
    best = [promise.topk(min(count, len(promise))).indices for promise, count in promises]
    candidates = judged(torch.cat(best).unique(), examples, usual, lexicon)
    return candidates._replace(merit=candidates.merit.lerp(of_boxes[candidates.numbers], region.boxed))


def judged(numbers: torch.Tensor, examples: Photos, usual: Usual, lexicon: Lexicon) -> Candidates:
    """A good phrase is true of every example, of little else, and is a common thing to say."""
    phrases = lexicon.phrases(lexicon.vocabulary.vectors[numbers])
    truth, usually = phrases.log_odds(examples), phrases.log_odds(usual.few)
    distinction = (truth - usually.mean(1, keepdim=True)) / (usually.std(1, keepdim=True) + 0.1)
    distinct = 1.6 * distinction.mean(1) + 0.8 * distinction.amin(1)
    merit = distinct + 1.6 * F.logsigmoid(truth).mean(1) + lexicon.vocabulary.frequencies[numbers]
    return Candidates(numbers, truth, distinction, merit)
