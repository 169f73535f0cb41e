"""Sampling of episodes from captioned images, for `train` and for the study `language-on-photos`.

A concept is a caption word. Concepts overlap, so a negative query is an image whose captions never contain the word,
and the column `query_concepts` lets the Trainer keep to such images when it resamples queries.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from .columns import ImageCell, make_file_cell
from .episode_sampling import EPISODE_COUNTS, EpisodeColumnsBySplit, validate_shots
from .labeled_images import (
    NEGATIVE_LABEL,
    POSITIVE_LABEL,
    LabeledConcept,
    has_common_stem,
    label_images_by_captions,
    read_captions,
)
from .sketches import cluster_duplicate_images, hash_image_cell
from .tables import TableOptions

logger = logging.getLogger(__name__)

type ConceptsBySplit = dict[str, list[LabeledConcept]]

FOLD_COUNT = 3

_IMAGE_SPLIT_BY_DECILE = ("train",) * 5 + ("validation",) * 2 + ("test",) * 3
_MIN_CONCEPTS_PER_SPLIT = 2
_MIN_CONCEPT_IMAGES = 5  # for `train` and `evaluate`, whose splits must not depend on `shots`
_MIN_EPISODE_IMAGES = 2  # one support image and one query
# The stemmer handles only regular inflections.
_IRREGULAR_FORMS = """
    men:man women:woman children:child people:person feet:foot teeth:tooth geese:goose mice:mouse leaves:leaf
    knives:knife shelves:shelf wolves:wolf calves:calf scarves:scarf buses:bus ran:run sat:sit stood:stand held:hold
    caught:catch threw:throw thrown:throw worn:wear wore:wear rode:ride swam:swim flew:fly hung:hang ate:eat
"""
_LEMMAS = dict(pair.split(":") for pair in _IRREGULAR_FORMS.split())


@dataclass
class CaptionedImages:
    """Distinct captioned images, each in one split, with the concepts of their captions.

    Args:
        path: The captions file, for messages.
        image_cells: The images, without near-duplicates.
        captions: The captions of each image.
        image_splits: The name of each image's split, of shape `(image_count,)`. It is the same in every fold.
        concepts: The caption words with their image labels, the most frequent first.
        min_image_count: The number of positive images, and of negative images, that a concept needs in its split.
    """

    path: Path
    image_cells: list[ImageCell]
    captions: list[list[str]]
    image_splits: np.ndarray
    concepts: list[LabeledConcept]
    min_image_count: int

    @classmethod
    def from_file(cls, path: Path, options: TableOptions, min_image_count: int = _MIN_CONCEPT_IMAGES) -> Self:
        """Read a captions file, merge near-duplicate images, and assign each image to a split.

        The split is a hash of the image's content, so adding or renaming images moves no other image.

        Args:
            path: A table with the columns `image` and `caption`.
            options: The user's settings for reading tables.
            min_image_count: The number of positive images, and of negative images, that a concept needs in its split.

        Returns:
            The file's images.
        """
        captions_by_file = _merge_duplicates(path, _drop_empty_captions(path, read_captions(path, options)))
        normalized_captions = {file: list(map(_normalize_caption, texts)) for file, texts in captions_by_file.items()}
        concepts = label_images_by_captions(normalized_captions, min_image_count).concepts
        image_cells = list(map(make_file_cell, captions_by_file))
        deciles = [int.from_bytes(hash_image_cell(cell)) % len(_IMAGE_SPLIT_BY_DECILE) for cell in image_cells]
        return cls(
            path=path,
            image_cells=image_cells,
            captions=list(captions_by_file.values()),
            image_splits=np.array(_IMAGE_SPLIT_BY_DECILE)[deciles],
            concepts=sorted(concepts, key=lambda concept: -len(concept.example_indices)),
            min_image_count=min_image_count,
        )

    def partition_concepts(self, fold_index: int) -> ConceptsBySplit:
        """Assign disjoint concepts to the splits. Each concept with enough test images is tested in exactly one fold.

        Args:
            fold_index: An index below `FOLD_COUNT`.

        Returns:
            The concepts of `train`, `validation` and `test`.

        Raises:
            ValueError: If a split gets too few concepts.
        """

        def find_concepts(split_name: str, excluded: list[LabeledConcept]) -> list[LabeledConcept]:
            excluded_names = {concept.name for concept in excluded}
            concepts = self.find_eligible_concepts(split_name, self.min_image_count)
            return [concept for concept in concepts if concept.name not in excluded_names]

        test_concepts = find_concepts("test", [])[fold_index::FOLD_COUNT]
        validation_concepts = find_concepts("validation", test_concepts)[1::3]
        train_concepts = find_concepts("train", test_concepts + validation_concepts)
        concepts_by_split = {"train": train_concepts, "validation": validation_concepts, "test": test_concepts}
        for split_name, concepts in concepts_by_split.items():
            if len(concepts) < _MIN_CONCEPTS_PER_SPLIT:
                raise ValueError(
                    f"{self.path}: too few images or concepts. Of {len(self.image_cells)} distinct images, "
                    f"{(self.image_splits == split_name).sum()} are in the {split_name} split. It requires "
                    f"{_MIN_CONCEPTS_PER_SPLIT} caption words that no other split uses, each with "
                    f"{self.min_image_count} positive and {self.min_image_count} negative images, and has "
                    f"{len(concepts)}. Add images: 300 are usually enough"
                )
        return concepts_by_split

    def find_eligible_concepts(self, split_name: str, min_image_count: int) -> list[LabeledConcept]:
        """Select the concepts that have enough images in a split.

        Args:
            split_name: The split whose images are counted.
            min_image_count: The minimum number of positive images, and of negative images.

        Returns:
            The concepts, the most frequent first.
        """
        is_in_split = self.image_splits == split_name

        def count_images(concept: LabeledConcept) -> int:
            return min((concept.labels[is_in_split] == label).sum() for label in (POSITIVE_LABEL, NEGATIVE_LABEL))

        return [concept for concept in self.concepts if count_images(concept) >= min_image_count]

    def sample_episodes(
        self,
        concepts_by_split: ConceptsBySplit,
        shots: int,
        max_episode_counts: Mapping[str, int],
        max_pair_counts: Mapping[str, int] | None = None,
    ) -> EpisodeColumnsBySplit:
        """Sample, with a fixed seed, equally many pairs of a negative and a positive episode for each concept.

        Args:
            concepts_by_split: The concepts of each split.
            shots: The number of support images in an episode. A concept with too few images gives fewer.
            max_episode_counts: The maximum size of each split. It is exceeded only to give each concept one pair.
            max_pair_counts: For each split, the maximum number of pairs of one concept.

        Returns:
            The episode columns of each split.
        """
        columns_by_split = {}
        for split_name, concepts in concepts_by_split.items():
            pair_count = max(1, max_episode_counts[split_name] // (2 * len(concepts)))
            if max_pair_counts:
                pair_count = min(pair_count, max_pair_counts[split_name])
            columns_by_split[split_name] = self._sample_split(split_name, concepts, shots, pair_count)
        return columns_by_split

    def _sample_split(
        self, split_name: str, concepts: list[LabeledConcept], shots: int, pair_count: int
    ) -> dict[str, list[Any]]:
        """Return the columns of one split. The concepts alternate, so that any part of the split has all of them."""
        is_in_split = self.image_splits == split_name
        labels = np.stack([concept.labels for concept in concepts])  # (concept_count, image_count)
        names = np.array([concept.name for concept in concepts])
        positive_indices = [np.flatnonzero(is_in_split & (row == POSITIVE_LABEL)) for row in labels]
        negative_indices = [np.flatnonzero(is_in_split & (row == NEGATIVE_LABEL)) for row in labels]

        rng = np.random.default_rng(0)
        columns: dict[str, list[Any]] = defaultdict(list)
        for _ in range(pair_count):
            for name, positives, negatives in zip(names.tolist(), positive_indices, negative_indices, strict=True):
                for label in (0, 1):
                    *support, positive_query = rng.choice(positives, min(shots + 1, len(positives)), replace=False)
                    query = positive_query if label else rng.choice(negatives)
                    columns["support"].append([self.image_cells[index] for index in support])
                    columns["query"].append(self.image_cells[query])
                    columns["label"].append(label)
                    columns["description"].append(self._select_description(int(support[0]), name))
                    columns["concept"].append(name)
                    columns["query_concepts"].append(names[labels[:, query] != NEGATIVE_LABEL].tolist())
                    columns["origin"].append(f"{self.path.name}, {Path(self.image_cells[support[0]]['path']).name}")
        return dict(columns)

    def _select_description(self, image_index: int, word: str) -> str:
        """Return the image's shortest caption that contains `word`, which has the least unrelated content.

        The word alone would not do: a model trained on single words cannot describe a held-out concept.
        """
        return next(caption for caption in sorted(self.captions[image_index], key=len) if contains_word(caption, word))


def sample_caption_episodes(path: Path, options: TableOptions, shots: int) -> EpisodeColumnsBySplit:
    """Sample up to `EPISODE_COUNTS` episodes from a captions file, in splits that share no image.

    The splits share no concept either, unless there are too few concepts to hold any out.

    Args:
        path: A table with the columns `image` and `caption`.
        options: The user's settings for reading tables.
        shots: The number of support images in an episode. A concept with too few images gives fewer.

    Returns:
        The episode columns of each split.
    """
    validate_shots(shots)
    images = CaptionedImages.from_file(path, options)
    try:
        concepts_by_split = images.partition_concepts(fold_index=0)
    except ValueError:
        concepts_by_split = {name: images.find_eligible_concepts(name, _MIN_EPISODE_IMAGES) for name in EPISODE_COUNTS}
        if len(concepts_by_split["train"]) < _MIN_CONCEPTS_PER_SPLIT:
            raise
        logger.warning("%s: too few concepts to hold any out, so the splits have the same concepts", path)
        for split_name in [name for name, concepts in concepts_by_split.items() if not concepts]:
            logger.warning("%s (%s) is not scored: no concept has enough images in it", path, split_name)
            del concepts_by_split[split_name]
    return images.sample_episodes(concepts_by_split, shots, EPISODE_COUNTS)


def contains_word(caption: str, word: str) -> bool:
    """Check whether a caption contains a concept's word, in any regular or irregular form.

    Args:
        caption: English text.
        word: The name of a concept.

    Returns:
        Whether a word of `caption` has the stem of `word`.
    """
    return has_common_stem(_normalize_caption(caption), word)


def _normalize_caption(caption: str) -> str:
    """Return `caption` in lower case, with each irregular form replaced by its lemma."""
    return re.sub(r"\w+", lambda match: _LEMMAS.get(match[0], match[0]), caption.lower())


def _drop_empty_captions(path: Path, captions_by_file: dict[Path, list[str]]) -> dict[Path, list[str]]:
    """Return the non-empty captions. An image with none would be a negative of every concept, so it is skipped."""
    empty_names = [file.name for file, captions in captions_by_file.items() if not any(captions)]
    if len(empty_names) == len(captions_by_file):
        raise ValueError(f"{path}: the column 'caption' is empty")
    if empty_names:
        logger.warning("%s: skipping %d images with no caption, such as %s", path, len(empty_names), empty_names[0])
    return {file: list(filter(None, captions)) for file, captions in captions_by_file.items() if any(captions)}


def _merge_duplicates(path: Path, captions_by_file: dict[Path, list[str]]) -> dict[Path, list[str]]:
    """Return the first file of each cluster of near-duplicates, with the captions of the whole cluster."""
    cluster_ids = cluster_duplicate_images(list(map(make_file_cell, captions_by_file)))
    first_file_by_cluster: dict[int, Path] = {}
    merged_captions: dict[Path, list[str]] = defaultdict(list)
    for cluster_id, (file, captions) in zip(cluster_ids.tolist(), captions_by_file.items(), strict=True):
        merged_captions[first_file_by_cluster.setdefault(cluster_id, file)] += captions
    if duplicate_count := len(captions_by_file) - len(merged_captions):
        logger.warning("%s: %d duplicate images are merged with their originals", path, duplicate_count)
    return dict(merged_captions)
