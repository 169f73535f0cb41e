"""Selection of the concept, scenes and label of each ShapeWorld episode, before any rendering."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .concepts import SpatialConcept, sample_concepts
from .scenes import sample_scenes

SPLIT_SIZES = {"train": 9000, "validation": 500, "validation_same": 500, "test": 2000, "test_same": 2000}
_CONCEPT_COUNT = 3000
_CONCEPT_RANGES = {"train": slice(0, 2000), "validation": slice(2000, 2500), "test": slice(2500, 3000)}
_POOL_BLOCK_SIZE = 4096


@dataclass
class EpisodePlan:
    """The unrendered episodes of one split.

    Args:
        concepts: The concept of each episode.
        scenes: The distinct scenes, a `FIGURE_DTYPE` array of shape `(scene_count, figure_count)`.
        scene_ids: Indices into `scenes`, of shape `(episode_count, shots + 1)`. The last column is the query.
        labels: 1 for each episode whose query was sampled from its concept, and otherwise 0.
    """

    concepts: list[SpatialConcept]
    scenes: np.ndarray
    scene_ids: np.ndarray
    labels: list[int]


class _ScenePool:
    """The lazily sampled scenes of a split. Each concept consumes its matching scenes in order, without replacement."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.blocks: list[np.ndarray] = []
        self._rng = rng
        self._matches_by_concept: dict[SpatialConcept, Iterator[int]] = {}

    def get_next_match(self, concept: SpatialConcept) -> int:
        """Return the index of the next scene that matches `concept`."""
        if concept not in self._matches_by_concept:
            self._matches_by_concept[concept] = self._iter_matches(concept)
        return next(self._matches_by_concept[concept])

    def is_match(self, concept: SpatialConcept, scene_index: int) -> bool:
        """Return whether the scene at `scene_index` matches `concept`."""
        block_index, offset = divmod(scene_index, _POOL_BLOCK_SIZE)
        return bool(concept.match_scenes(self.blocks[block_index][offset : offset + 1])[0])

    def _iter_matches(self, concept: SpatialConcept) -> Iterator[int]:
        for block_index in itertools.count():
            if block_index == len(self.blocks):
                self.blocks.append(sample_scenes(_POOL_BLOCK_SIZE, self._rng))
            offsets = np.flatnonzero(concept.match_scenes(self.blocks[block_index]))
            yield from (block_index * _POOL_BLOCK_SIZE + offsets).tolist()


@functools.lru_cache(maxsize=4)
def _sample_dataset_concepts(seed: int) -> tuple[SpatialConcept, ...]:
    """Return the concepts of all splits of the dataset with this `seed`."""
    return tuple(sample_concepts(_CONCEPT_COUNT, np.random.default_rng([seed, 0])))


def plan_episodes(split: str, size: int, seed: int, shots: int, checked_negatives: bool) -> EpisodePlan:
    """Sample the episodes of one split.

    Args:
        split: A key of `SPLIT_SIZES`. The `*_same` splits use the training concepts.
        size: The number of episodes.
        seed: The seed of the whole dataset.
        shots: The number of support scenes in an episode.
        checked_negatives: Whether to resample a negative query that matches the episode's concept by chance.

    Returns:
        The episodes.
    """
    concepts = _sample_dataset_concepts(seed)[_CONCEPT_RANGES["train" if split.endswith("_same") else split]]
    rng, pool_rng = np.random.default_rng([seed, 1 + list(SPLIT_SIZES).index(split)]).spawn(2)
    pool = _ScenePool(pool_rng)

    def sample_negative_query(concept: SpatialConcept) -> int:
        while True:
            other_concept = concepts[rng.integers(len(concepts))]
            if other_concept != concept:
                scene_index = pool.get_next_match(other_concept)
                if not (checked_negatives and pool.is_match(concept, scene_index)):
                    return scene_index

    episode_concepts = [concepts[index] for index in rng.integers(len(concepts), size=size)]
    labels = rng.integers(2, size=size).tolist()
    pool_indices = []
    for concept, label in zip(episode_concepts, labels, strict=True):
        support_indices = [pool.get_next_match(concept) for _ in range(shots)]
        query_index = pool.get_next_match(concept) if label else sample_negative_query(concept)
        pool_indices.append([*support_indices, query_index])
    used_indices, scene_ids = np.unique(pool_indices, return_inverse=True)
    scenes = np.concatenate(pool.blocks)[used_indices]
    return EpisodePlan(episode_concepts, scenes, scene_ids.reshape(size, shots + 1), labels)
