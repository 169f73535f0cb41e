"""Learning a look from examples. They set their own cut-off, by how well each is found from the rest."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn import functional as F

from .latentlang_concepts_photos_interpreter import Phrases
from .latentlang_concepts_photos_lexicon import Lexicon
from .latentlang_concepts_photos_looks import OF_WHOLES, Circumstances, Evidence, Look, Weighing
from .latentlang_concepts_photos_regions import Photos
from .latentlang_concepts_photos_sharing import Candidates, Region, shared_phrases, shared_region
from .latentlang_concepts_photos_usual import STAND_IN_WEIGHT, Space, Usual, World

MOST_STUDIED = 16  # examples whose cells are compared with each other
MOST_COMPARED = 128  # examples that an image is compared with, one by one
ADOPTED = 32  # of the folder's best images
# An image of the folder that is this share as like the examples as they are like each other may well fit.
ALIKE = 0.9
LEAST_WEIGHT = 0.25  # of such an image, in what is usual
RARE = 0.2  # with no more of the folder than this alike, all of it counts in full
WHITENING = 15
RIDGE = 2.0
VOTES_DEVIATION = 0.08
LEAST_CAP = 4.0  # in deviations above the usual
_NEIGHBOURS, _SEPARATING = map(Evidence._fields.index, ("neighbours", "separating"))


class Study(NamedTuple):
    """What was learned of one set of examples."""

    look: Look  # whose evidence is not weighed yet
    mean: torch.Tensor  # (Evidence,), of usual images
    deviation: torch.Tensor
    circumstances: torch.Tensor
    candidates: Candidates
    usual: Usual
    alike: torch.Tensor  # the share of the folder that is about as like the examples as they are like each other
    standing: torch.Tensor  # of the mean example above the usual, in deviations. It is 0 for one example

    def weighed(self, weighing: Weighing) -> Look:
        weights, offset = weighing(self.circumstances)
        weights = weights / self.deviation
        return replace(self.look, weights=weights, offset=offset - self.mean @ weights)


def study(examples: Photos, box_heat: torch.Tensor, folder: Photos, world: World, lexicon: Lexicon) -> Study:
    """The examples hold no near-copies, and the `folder`, which may be empty, holds none of them."""
    count, studied, size = len(examples), examples[:MOST_STUDIED], max(1, len(folder))
    agreement, is_alike = _likeness(examples, folder, world.space)
    usual = _usual(world, folder, is_alike)
    region = shared_region(studied, box_heat[:MOST_STUDIED], usual, world)
    candidates = shared_phrases(studied, region, usual, lexicon)
    look = _first_look(examples, usual, world, region, lexicon.phrases(candidates.blend(lexicon.vocabulary)[None]))

    # How far the folder's images stand above the usual, and how far each example does by the others.
    seen = look.compare(usual.photos).evidence
    mean, deviation = usual.moments(seen)
    rough = _roughly((seen[: len(folder)] - mean) / deviation)
    held_out = _held_out(look, examples, region)
    standings = _roughly((held_out - mean) / deviation) * (count > 1)
    levels = torch.stack([standings.mean(), standings.amin()]) + 3 * (count == 1)
    halfway = (levels[0] / 2).clamp(min=1)

    _adopt(look, examples, usual, rough - halfway, lexicon.basis)
    seen[:, :OF_WHOLES] = look.of_wholes(usual.photos.wholes)
    mean, deviation = usual.moments(seen)
    deviation[_NEIGHBOURS] = VOTES_DEVIATION  # most images have no votes at all
    of_examples = look.compare(studied).evidence
    held_out[:, _SEPARATING] = of_examples[:, _SEPARATING]
    look.caps[OF_WHOLES:] = torch.maximum(of_examples.mean(0), mean + LEAST_CAP * deviation)[OF_WHOLES:]

    usually, alike = Evidence(*mean), is_alike.sum() / size
    circumstances = Circumstances(
        is_single=float(count == 1),
        number=min(count, 16) ** 0.5 - 2,
        has_boxes=region.boxed,
        own=((held_out.mean(0) - mean) / deviation * (count > 1) / 2).asinh(),
        agreement=3 * agreement,
        truth=Evidence(*of_examples.T).phrase.mean().div(4).asinh(),
        has_folder=min(len(folder), 100) ** 0.5 / 10,
        usual_general=3 * usually.general,
        usual_truth=usually.phrase.div(4).asinh(),
        alike=2 * alike,
        standing_out=2 * (torch.sigmoid(3 * (rough - halfway)).sum() / size).sqrt(),
        as_good=2 * (torch.sigmoid(3 * (rough[:, None] - levels)).sum(0) / size).sqrt(),
        best=(rough.topk(min(3, len(rough))).values.sum() / 6).asinh(),
    )
    return Study(look, mean, deviation, circumstances.vector(), candidates, usual, alike, standings.mean())


def _likeness(examples: Photos, folder: Photos, general: Space) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean cosine of two examples, and for each image of the folder, whether it is about as like them."""
    placed, count = general.place(examples.wholes), len(examples)
    agreement = (placed.sum(0).square().sum() - count) / max(1, count * (count - 1))
    level = ALIKE * agreement + 0.03 if count > 1 else 0.5
    return agreement, torch.sigmoid(25 * (general.place(folder.wholes) @ placed.mean(0) - level))


def _usual(world: World, folder: Photos, is_alike: torch.Tensor) -> Usual:
    """Images that may well fit say little of what is usual. Else a common concept would be subtracted from itself."""
    is_common = ((is_alike.mean() - RARE) / RARE).clamp(0, 1)
    weights = 1 - (1 - LEAST_WEIGHT) * is_alike * is_common
    return Usual.of(world, folder, weights / weights.mean())


def _first_look(examples: Photos, usual: Usual, world: World, region: Region, phrase: Phrases) -> Look:
    """From the examples alone, with no weights and no caps."""
    space, general = Space.of(usual.photos.wholes, usual.weights, WHITENING), world.space
    placed = space.place(examples.wholes)
    neighbours, unset = placed[:MOST_COMPARED], placed.new_full([len(Evidence._fields)], torch.inf)
    return Look(
        space,
        general,
        prototypes=F.normalize(torch.stack([placed.sum(0), general.place(examples.wholes).sum(0)])),
        separating=torch.zeros_like(space.mean),
        neighbours=neighbours,
        trust=placed.new_ones(len(neighbours)),
        region=region.probe,
        phrase=phrase,
        caps=unset.clone(),
        weights=unset,
        offset=unset[0],
    )


def _roughly(standard: torch.Tensor) -> torch.Tensor:
    """(N, Evidence) -> (N,): a score before any weights are known."""
    evidence = Evidence(*standard.T)
    return (evidence.likeness + evidence.region + evidence.phrase) / 3


def _held_out(look: Look, examples: Photos, region: Region) -> torch.Tensor:
    """(studied, Evidence): each example's, against the other examples."""

    def with_the_others(space: Space) -> torch.Tensor:
        placed = space.place(examples.wholes)
        return (placed * F.normalize(placed.sum(0) - placed)).sum(1)[:MOST_STUDIED]

    studied = examples[:MOST_STUDIED]
    evidence = Evidence(*look.compare(studied).evidence.T)._replace(
        likeness=with_the_others(look.space),
        general=with_the_others(look.general),
        region=(studied.cells @ region.held_out_probes[..., None])[..., 0].logsumexp(1),
    )
    return torch.stack(evidence, 1)


def _adopt(look: Look, examples: Photos, usual: Usual, lead: torch.Tensor, basis: torch.Tensor) -> None:
    """The folder's best images become weak examples. Each has a `lead` over one that is halfway to the examples."""
    best, adopted = lead.topk(min(ADOPTED, len(lead)))
    look.neighbours = torch.cat([look.neighbours, look.space.place(usual.photos.wholes[adopted])])
    look.trust = torch.cat([look.trust, torch.sigmoid(3 * (best - 1))])

    # A ridge regression of their chances, among the directions that words can tell.
    images = F.normalize((torch.cat([usual.photos.wholes, examples.wholes]) - look.space.mean) @ basis.T)
    of_usual = F.pad(torch.sigmoid(2 * lead - 1), (0, len(usual.photos) - len(lead)))
    chances = F.pad(of_usual, (0, len(examples)), value=1.3)
    weights = F.pad(usual.weights * (len(lead) + STAND_IN_WEIGHT), (0, len(examples)), value=1)
    weighted = images.T * weights
    spread = weighted @ images + RIDGE * torch.eye(len(basis), device=basis.device)
    direction = torch.linalg.solve(spread, weighted @ (chances - weights @ chances / weights.sum())) @ basis
    look.separating = F.normalize(direction, dim=0)
