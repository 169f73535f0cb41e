"""Counter-examples. Each removes what is like it and unlike the rest of the concept, and changes nothing else."""

from dataclasses import dataclass
from typing import Self

import torch

from .latentlang_common_linear import linear

MOST_VETOES = 256
# An image is placed on the line from the rest of the concept, at 0, to a counter-example, at 1.
LEAST_REACH, MOST_REACH = 0.18, 0.85
REACH_ALONE = 0.55  # from the mean photograph, where nothing else is known to fit
SPARED = 0.7  # this share of the other hits is out of a counter-example's reach,
SPARED_DEVIATIONS = 2.5  # and so are all that lie so near their median
STRENGTH = 60  # in log odds, over the whole line
SURE = 4  # a hit with higher log odds loses more, so that none is too sure to be corrected


@dataclass
class Vetoes:
    probes: torch.Tensor  # (K, width)
    limits: torch.Tensor  # (K,): an image whose product with a probe is above this loses log odds

    @classmethod
    def of(cls, refused: torch.Tensor, examples: torch.Tensor, hits: torch.Tensor, usual: torch.Tensor) -> Self:
        """All are vectors of one kind: whole images, or regions. `hits` are the folder's that fit so far."""
        rest = torch.cat([examples, hits])
        # One or two images are a poor centre, so the mean photograph keeps a say.
        centre = (rest.sum(0) + 0.5 * usual) / (len(rest) + 0.5)
        offsets = refused - centre
        probes = offsets / offsets.square().sum(1, keepdim=True).clamp(min=1e-6)
        reach = probes.new_full([len(probes)], LEAST_REACH + (REACH_ALONE - LEAST_REACH) / (1 + len(rest)))
        if len(hits):
            places = linear(probes, hits - centre).sort(1).values
            # The deviation is taken on the far side, where no image is of the counter-example's kind.
            low, median, spared = (places[:, int(share * len(hits))] for share in (0.16, 0.5, SPARED))
            spared = spared.maximum(median + SPARED_DEVIATIONS * (median - low))
            reach = reach.maximum(spared.clamp(max=REACH_ALONE))
        if len(examples):
            reach = reach.maximum((linear(probes, examples - centre).amax(1) + 0.1).clamp(max=MOST_REACH))
        return cls(probes, reach + probes @ centre)

    def lowered(self, log_odds: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        within_reach = linear(vectors, self.probes, -self.limits).amax(1).relu()
        return log_odds - STRENGTH * within_reach * (log_odds / SURE).clamp(min=1)
