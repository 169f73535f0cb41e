"""Telling when much of the folder fits. Examples cannot stand out there, so they are set against all photographs.

They then have two looks: a narrow one from their study in the folder, and a broad one from their study alone. The broad
one is not always right. For four hats in a folder of outfits, it finds every outfit.
"""

import torch

from .latentlang_concepts_photos_lexicon import Lexicon
from .latentlang_concepts_photos_looks import Weighing
from .latentlang_concepts_photos_regions import Photos
from .latentlang_concepts_photos_studying import Study

# These were chosen on validation sets.
LEAST_ALIKE = 0.08  # with less of the folder about as alike as the examples are, the narrow look is enough
COMMON = 0.25  # the share of the folder that the broad look must find
CONFIRMED = 0.4  # the share of those that the narrow look finds too, if it has only cut through one kind
OWN_KIND = 2.0  # four examples that stand so far above the usual are a kind of their own, as beagles are among dogs


def is_common(in_folder: Study, alone: Study, folder: Photos, weighing: Weighing, lexicon: Lexicon) -> bool:
    log_odds = alone.weighed(weighing).judge(folder).log_odds
    if len(hits := folder[log_odds > 0]) < COMMON * len(folder):
        return False
    if _share(in_folder.weighed(weighing).judge(hits).log_odds > 0) > CONFIRMED:
        return True
    examples = alone.candidates.truth.shape[1]
    if in_folder.standing > OWN_KIND * max(1, (4 / examples) ** 0.5):  # fewer stand out more by chance
        return False
    return _splits_cleanly(log_odds) or (examples > 1 and _are_one_thing(alone, hits, lexicon))


def _share(answers: torch.Tensor) -> float:
    return float(answers.float().mean())


def _splits_cleanly(log_odds: torch.Tensor) -> bool:
    """Some images surely fail, and few are in doubt."""
    return _share(log_odds < -3) > 0.04 and _share(log_odds.abs() < 2) < 0.15 * _share(log_odds > 0)


def _are_one_thing(alone: Study, hits: Photos, lexicon: Lexicon) -> bool:
    """One phrase, such as "an elephant", is surely true of the examples and of most of the hits."""
    in_hits = lexicon.phrases(lexicon.vocabulary.vectors[alone.candidates.numbers]).log_odds(hits)
    return bool((torch.minimum(alone.candidates.truth.mean(1), in_hits.quantile(0.5, 1)) > 2.6).any())
