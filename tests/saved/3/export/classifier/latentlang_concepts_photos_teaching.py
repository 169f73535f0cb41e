"""From examples, counter-examples and words to a rule. Teaching may use the folder, and the rule never does."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from .latentlang_concepts_collection import Collection

from .latentlang_concepts_photos_commonness import LEAST_ALIKE, is_common
from .latentlang_concepts_photos_interpreter import Phrases
from .latentlang_concepts_photos_lexicon import Lexicon
from .latentlang_concepts_photos_looks import Weighing
from .latentlang_concepts_photos_naming import Name, names_for
from .latentlang_concepts_photos_regions import Photos, heat_of
from .latentlang_concepts_photos_rules import Search
from .latentlang_concepts_photos_studying import Study, study
from .latentlang_concepts_photos_usual import World
from .latentlang_concepts_photos_vetoes import MOST_VETOES, Vetoes

SAMPLE = 512  # of the folder's images show what is usual there
SEARCHED_FOR_HITS, MOST_HITS = 8192, 256
MOST_EXAMPLES = 2048  # more change the rule no further. Every mark is still obeyed
MOST_NAMED = 64  # examples that a name is chosen by
MOST_UNRELATED = 8  # so many examples that share nothing are each searched for


class Marked(NamedTuple):
    photos: Photos
    boxes: torch.Tensor  # (N, 4), and NaN for a whole image

    @classmethod
    def whole(cls, photos: Photos) -> Marked:
        return cls(photos, torch.full((len(photos), 4), torch.nan, device=photos.records.device))

    def take(self, rows: torch.Tensor | slice) -> Marked:
        return Marked(self.photos[rows], self.boxes[rows])

    @property
    def has_box(self) -> torch.Tensor:
        return ~self.boxes[:, 0].isnan()

    def regions(self, heat: torch.Tensor) -> torch.Tensor:
        """What each box holds or, without one, what is at the `heat`."""
        return self.photos.seen_at(heat_of(self.boxes).where(self.has_box[:, None], heat))


@dataclass
class Taught:
    rule: Search
    names: list[Name] = field(default_factory=list)  # for what the examples share, best first
    share_nothing: bool = False


@dataclass
class Teacher:
    world: World
    lexicon: Lexicon
    weighing: Weighing
    joining: torch.Tensor
    collection: Collection | None = None

    def sample(self, start: int, stop: int) -> Photos:
        """A part of the folder, in an order that does not depend on the files' names."""
        if not self.collection or start >= len(self.collection):
            return self.world.photos[:0]
        records = self.collection.take(self.collection.shuffled[start:stop])
        return Photos(records.to(self.joining.device), self.world.width)

    def folder_without(self, examples: Photos) -> Photos:
        """A sample with no near-copies, of each other or of the examples."""
        if not len(folder := self.sample(0, SAMPLE)):
            return folder
        folder = folder[self.world.distinct(folder)]
        return folder[~self.world.are_near_copies(folder, examples)] if len(examples) else folder

    def distinct(self, examples: Marked) -> Marked:
        """Near-copies count as one example. Two boxes in one image are two."""
        examples = examples.take(slice(-MOST_EXAMPLES, None))
        is_kept = examples.has_box.index_fill(0, self.world.distinct(examples.photos), True)
        return examples.take(is_kept)

    def study(self, examples: Marked, folder: Photos) -> Study:
        return study(examples.photos, heat_of(examples.boxes), folder, self.world, self.lexicon)

    def teach(
        self, examples: Marked, refused: Marked, wanted: list[Phrases], unwanted: list[Phrases], is_named: bool = False
    ) -> Taught:
        """A concept that `is_named` already is known to be one concept, whatever examples join it."""
        taught = Taught(Search(self.joining, wanted, unwanted))
        if len(examples.photos):
            distinct = self.distinct(examples)
            folder = self.folder_without(distinct.photos)
            together = self.study(distinct, folder)
            may_be_unrelated = 1 < len(distinct.photos) <= MOST_UNRELATED and not (wanted or is_named)
            taught.share_nothing = may_be_unrelated and bool(self.weighing.sharing(together.circumstances) < 0)
            if taught.share_nothing:
                singles = (distinct.take(slice(row, row + 1)) for row in range(len(distinct.photos)))
                taught.rule.looks = [self.study(single, folder).weighed(self.weighing) for single in singles]
            else:
                taught.rule.looks = [together.weighed(self.weighing)]
                if alone := self._alone_if_common(distinct, folder, together):
                    taught.rule.broad = alone.weighed(self.weighing)
                if not wanted:
                    taught.names = self._names(distinct.take(slice(MOST_NAMED)), alone or together)
        if len(refused.photos):
            taught.rule = self._corrected(taught.rule, examples.take(slice(-MOST_EXAMPLES, None)), refused)
        return taught

    def _alone_if_common(self, examples: Marked, folder: Photos, in_folder: Study) -> Study | None:
        """Their study with no folder, if so much of the folder fits that they do not stand out in it."""
        if in_folder.alike < LEAST_ALIKE:
            return None
        alone = self.study(examples, folder[:0])
        return alone if is_common(in_folder, alone, folder, self.weighing, self.lexicon) else None

    def _names(self, examples: Marked, studied: Study) -> list[Name]:
        in_boxes = examples.photos.seen_at(heat_of(examples.boxes)) @ self.lexicon.basis
        meant = in_boxes.where(examples.has_box[:, None], examples.photos.wholes).mean(0)
        return names_for(examples.photos, meant, studied.candidates, studied.usual, self.lexicon)

    def _corrected(self, rule: Search, examples: Marked, refused: Marked) -> Search:
        """The counter-examples that the rule likes best matter most."""
        parts = [refused.photos[start : start + SAMPLE] for start in range(0, len(refused.photos), SAMPLE)]
        liking = torch.cat([rule.judge(part).log_odds for part in parts])
        refused = refused.take(liking.topk(min(MOST_VETOES, len(liking))).indices)
        hits = self._hits(rule, refused.photos)
        whole, boxed = refused.take(~refused.has_box), refused.take(refused.has_box)
        if len(whole.photos):
            vetoes = Vetoes.of(whole.photos.wholes, examples.photos.wholes, hits.wholes, self.world.space.mean)
            rule = replace(rule, vetoes=vetoes)
        if len(boxed.photos):
            in_boxes, in_examples = (marked.regions(rule.judge(marked.photos).heat) for marked in (boxed, examples))
            vetoes = Vetoes.of(in_boxes, in_examples, hits.seen_at(rule.judge(hits).heat), self.world.cell_mean)
            rule = replace(rule, region_vetoes=vetoes)
        return rule

    def _hits(self, rule: Search, refused: Photos) -> Photos:
        """Distinct images of the folder that fit the rule, and are no copy of a counter-example."""
        hits = self.world.photos[:0]
        for start in range(0, min(SEARCHED_FOR_HITS, len(self.collection or ())), SAMPLE):
            part = self.sample(start, start + SAMPLE)
            hits += part[(rule.judge(part).log_odds > 0) & ~self.world.are_near_copies(part, refused)]
            if len(hits) >= MOST_HITS:
                break
        return hits[self.world.distinct(hits)]
