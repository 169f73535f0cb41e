"""Sampling of episodes from image classes, which come from class directories or table labels."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from latentlang.image_io.discovery import list_distinct_images, list_visible_entries

from .class_directories import NO_SPLIT, find_class_directories, warn_about_unread_images
from .columns import ImageCell, make_file_cell, parse_image_cell, parse_text_cell
from .labels import read_single_labels
from .sketches import cluster_duplicate_images
from .tables import Table

logger = logging.getLogger(__name__)

type EpisodeColumnsBySplit = dict[str, dict[str, list[Any]]]

EPISODE_COUNTS = {"train": 4000, "validation": 1000, "test": 2000}
_HELD_OUT_CLASS_FRACTION = 0.2  # for each of validation and test
_MIN_CLASSES_PER_SPLIT = 2  # negative queries come from a second class
_MIN_IMAGES_PER_SPLIT_CLASS = 10  # so that each held-out split gets two images of the class
_SPLIT_BY_QUINTILE = ("train", "train", "train", "validation", "test")
_SAMPLING_SEED = 1


@dataclass
class ImageClass:
    """The images of one class.

    Args:
        name: The class name.
        images: The positive images.
        descriptions: One description for each of `images`.
    """

    name: str
    images: list[ImageCell]
    descriptions: list[str]

    def select_images(self, indices: Iterable[int]) -> ImageClass:
        """Take a subset of the positive images.

        Args:
            indices: Indices into `images`.

        Returns:
            A class with only those images and their descriptions.
        """
        indices = list(indices)
        images = [self.images[index] for index in indices]
        descriptions = [self.descriptions[index] for index in indices]
        return replace(self, images=images, descriptions=descriptions)


def read_table_classes(tables: list[Table]) -> list[ImageClass]:
    """Group the rows of labeled image tables into classes.

    Args:
        tables: Tables with the columns `image` and `label`. A row without a `description` is described by its label.

    Returns:
        The classes, sorted by name.
    """
    class_by_name: dict[str, ImageClass] = {}
    for table in tables:
        images = table.read_column("image", partial(parse_image_cell, directory=table.image_directory))
        labels = read_single_labels(table)
        descriptions = table.read_column("description", parse_text_cell, required=False)
        table.raise_row_errors()
        for image, label, description in zip(images, labels, descriptions, strict=True):
            image_class = class_by_name.setdefault(label, ImageClass(label, [], []))
            image_class.images.append(image)
            image_class.descriptions.append(description or label.replace("_", " "))
    return [class_by_name[name] for name in sorted(class_by_name)]


def validate_shots(shots: int) -> None:
    """Raise `ValueError` unless episodes can be sampled with a number of support images.

    Args:
        shots: The number of support images.
    """
    if shots < 1:
        raise ValueError(f"shots must be 1 or more, not {shots}")


def _read_description_file(path: Path) -> str:
    try:
        return " ".join(path.read_text(encoding="utf-8-sig").split())
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: the file is not UTF-8 ({error.reason}). Save it as UTF-8") from None


def _normalize_stem(path: Path) -> str:
    return normalize("NFC", path.stem).lower()  # file names from macOS are NFD


def _read_directory_class(directory: Path) -> ImageClass:
    """Return a class whose images are described by `STEM.txt`, else `description.txt`, else the directory name."""
    text_files = [path for path in list_visible_entries(directory) if path.suffix.lower() == ".txt"]
    description_by_stem = {_normalize_stem(path): _read_description_file(path) for path in text_files}
    default_description = description_by_stem.get("description") or directory.name.replace("_", " ")
    image_files = list_distinct_images(directory)
    descriptions = [description_by_stem.get(_normalize_stem(path)) or default_description for path in image_files]
    return ImageClass(directory.name, list(map(make_file_cell, image_files)), descriptions)


def sample_directory_episodes(root: Path, shots: int) -> EpisodeColumnsBySplit:
    """Sample episodes from class directories.

    Args:
        root: A directory of class directories, or of split directories that contain them.
        shots: The number of support images in an episode.

    Returns:
        The episode columns of each split.
    """
    directories_by_split = find_class_directories(root)
    warn_about_unread_images(root, set(chain.from_iterable(directories_by_split.values())))
    classes_by_split = {
        split_name: list(map(_read_directory_class, directories))
        for split_name, directories in directories_by_split.items()
    }
    return sample_episodes(root, classes_by_split, shots)


def sample_episodes(
    source: str | Path, classes_by_split: dict[str, list[ImageClass]], shots: int
) -> EpisodeColumnsBySplit:
    """Sample `EPISODE_COUNTS` episodes with a fixed seed, so that every model gets the same ones.

    Args:
        source: The name of the data in messages.
        classes_by_split: The classes of each split. Classes under `NO_SPLIT` are first divided into three splits.
        shots: The number of support images in an episode. A smaller class gives fewer.

    Returns:
        The episode columns of each split.
    """
    validate_shots(shots)
    if NO_SPLIT in classes_by_split:
        classes_by_split = _split_classes(source, classes_by_split[NO_SPLIT])
    if len(classes_by_split) > 1:
        classes_by_split = _remove_train_duplicates(source, classes_by_split)
    columns_by_split = {}
    for split_name, classes in classes_by_split.items():
        episode_count = EPISODE_COUNTS.get(split_name.split("_")[0], EPISODE_COUNTS["test"])
        columns_by_split[split_name] = _sample_split(f"{source} ({split_name})", classes, episode_count, shots)
    return columns_by_split


def _cluster_class_images(classes: list[ImageClass]) -> list[list[int]]:
    """Return the cluster id of each image of each class. Near-duplicates have the same id, even across classes."""
    cluster_ids = cluster_duplicate_images([image for image_class in classes for image in image_class.images])
    class_boundaries = np.cumsum([len(image_class.images) for image_class in classes])[:-1]
    return [class_cluster_ids.tolist() for class_cluster_ids in np.split(cluster_ids, class_boundaries)]


def _remove_train_duplicates(
    source: str | Path, classes_by_split: dict[str, list[ImageClass]]
) -> dict[str, list[ImageClass]]:
    """Return the splits without the held-out images that have a near-duplicate in `train`."""
    class_clusters = iter(_cluster_class_images(list(chain.from_iterable(classes_by_split.values()))))
    clusters_by_split = {name: [next(class_clusters) for _ in classes] for name, classes in classes_by_split.items()}
    train_clusters = set(chain.from_iterable(clusters_by_split.get("train", ())))
    filtered_splits = dict(classes_by_split)
    for split_name, classes in classes_by_split.items():
        if split_name == "train":
            continue
        filtered_classes, duplicate_count = [], 0
        for image_class, cluster_ids in zip(classes, clusters_by_split[split_name], strict=True):
            unseen_indices = [index for index, cluster_id in enumerate(cluster_ids) if cluster_id not in train_clusters]
            duplicate_count += len(cluster_ids) - len(unseen_indices)
            if unseen_indices:
                filtered_classes.append(image_class.select_images(unseen_indices))
        filtered_splits[split_name] = filtered_classes
        if duplicate_count:
            logger.warning(
                "%s (%s): %d images are excluded as duplicates of train", source, split_name, duplicate_count
            )
            if not _can_sample_episodes(filtered_classes):
                logger.warning("%s (%s) is not scored: too few of its images remain", source, split_name)
                del filtered_splits[split_name]
    return filtered_splits


def _split_classes(source: str | Path, classes: list[ImageClass]) -> dict[str, list[ImageClass]]:
    """Return three splits with disjoint classes or, if there are too few classes, with disjoint images."""
    multi_image_classes = [image_class for image_class in classes if len(image_class.images) > 1]
    if len(multi_image_classes) < 3 * _MIN_CLASSES_PER_SPLIT:
        has_enough_images = all(len(image_class.images) >= _MIN_IMAGES_PER_SPLIT_CLASS for image_class in classes)
        if len(classes) >= _MIN_CLASSES_PER_SPLIT and has_enough_images:
            return _split_images(source, classes)
        raise ValueError(
            f"{source}: {len(multi_image_classes)} classes have two or more images, but training, validation and test "
            f"need {_MIN_CLASSES_PER_SPLIT} each. Add classes, give each {_MIN_IMAGES_PER_SPLIT_CLASS} images, "
            f"or move them all to {Path(source, 'train')} to train without held-out splits"
        )
    # The order is by a hash of the name, so that adding a class moves few others to another split.
    multi_image_classes.sort(key=lambda image_class: sha256(os.fsencode(image_class.name)).digest())
    held_out_count = max(_MIN_CLASSES_PER_SPLIT, round(_HELD_OUT_CLASS_FRACTION * len(multi_image_classes)))
    single_image_classes = [image_class for image_class in classes if len(image_class.images) == 1]
    return {
        "train": multi_image_classes[2 * held_out_count :] + single_image_classes,
        "validation": multi_image_classes[:held_out_count],
        "test": multi_image_classes[held_out_count : 2 * held_out_count],
    }


def _split_images(source: str | Path, classes: list[ImageClass]) -> dict[str, list[ImageClass]]:
    """Return three splits that each have every class, with 60/20/20 of its images. Near-duplicates stay together."""
    split_by_cluster: dict[int, str] = {}
    classes_by_split: dict[str, list[ImageClass]] = {split_name: [] for split_name in _SPLIT_BY_QUINTILE}
    for image_class, cluster_ids in zip(classes, _cluster_class_images(classes), strict=True):
        indices_by_cluster = defaultdict(list)
        for index, cluster_id in enumerate(cluster_ids):
            indices_by_cluster[cluster_id].append(index)
        if len(indices_by_cluster) < _MIN_IMAGES_PER_SPLIT_CLASS:
            raise ValueError(
                f"{source}: the class {image_class.name!r} has {len(indices_by_cluster)} images that are not copies of "
                f"each other, and needs {_MIN_IMAGES_PER_SPLIT_CLASS}. Add images, or move the classes to "
                f"{Path(source, 'train')} to train without held-out splits"
            )
        # Image indices are assigned round-robin, and a cluster takes the split of one member. That member rotates:
        # with five consecutive copies of each image, the first members would all be in the same quintile.
        for cluster_rank, (cluster_id, indices) in enumerate(indices_by_cluster.items()):
            representative_index = indices[cluster_rank % len(indices)]
            split_by_cluster.setdefault(cluster_id, _SPLIT_BY_QUINTILE[representative_index % len(_SPLIT_BY_QUINTILE)])
        image_splits = np.array([split_by_cluster[cluster_id] for cluster_id in cluster_ids])
        for split_name, split_classes in classes_by_split.items():
            split_classes.append(image_class.select_images(np.flatnonzero(image_splits == split_name)))
    return classes_by_split


def _can_sample_episodes(classes: list[ImageClass]) -> bool:
    return len(classes) >= _MIN_CLASSES_PER_SPLIT and any(len(image_class.images) > 1 for image_class in classes)


def _sample_split(name: str, classes: list[ImageClass], episode_count: int, shots: int) -> dict[str, list[Any]]:
    """Return the columns of `episode_count` episodes, whose queries alternate between negative and positive."""
    classes = [image_class for image_class in classes if image_class.images]
    if not _can_sample_episodes(classes):
        raise ValueError(f"{name}: episodes need two classes, one with two or more images")
    if single_image_names := [image_class.name for image_class in classes if len(image_class.images) == 1]:
        logger.warning("Classes with one image are used only as negative queries: %s", ", ".join(single_image_names))
    eligible_indices = [index for index, image_class in enumerate(classes) if len(image_class.images) > 1]

    rng = np.random.default_rng(_SAMPLING_SEED)
    episodes = []
    for episode_index in range(episode_count):
        class_index = eligible_indices[rng.integers(len(eligible_indices))]
        image_class = classes[class_index]
        images = image_class.images
        *support_indices, query_index = rng.choice(len(images), min(shots + 1, len(images)), replace=False)
        negative_images = classes[(class_index + rng.integers(1, len(classes))) % len(classes)].images
        label = episode_index % 2
        episodes.append(
            {
                "support": [images[index] for index in support_indices],
                "query": images[query_index] if label else negative_images[rng.integers(len(negative_images))],
                "label": label,
                "description": image_class.descriptions[support_indices[0]],
                "concept": image_class.name,
                "origin": image_class.name,
            }
        )
    return {column_name: [episode[column_name] for episode in episodes] for column_name in episodes[0]}
