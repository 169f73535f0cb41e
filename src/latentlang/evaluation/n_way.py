"""N-way K-shot accuracy: the standard protocol of few-shot classification, for any few-shot model."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from tqdm.auto import tqdm

from latentlang.metrics.intervals import compute_effective_sample_size, compute_mean_interval, compute_wilson_interval
from latentlang.models.few_shot.inputs import Clues
from latentlang.models.few_shot.modeling_few_shot import ConceptModel

from .episode_task import EpisodeSplit, assign_concept_ids

logger = logging.getLogger(__name__)

EPISODE_COUNT = 600
_MAX_QUERIES_PER_CLASS = 15
_SAMPLING_SEED = 0


@dataclass
class NWayEpisodes:
    """Episodes of several classes, which index the images of one split.

    Args:
        class_indices: The classes of each episode, of shape `(episode_count, ways)`.
        support: Image indices of shape `(episode_count, ways, shots)`.
        query: Image indices of shape `(episode_count, ways, query_count)`.
    """

    class_indices: np.ndarray
    support: np.ndarray
    query: np.ndarray


def evaluate_n_way(split: EpisodeSplit, split_name: str, ways: int, shots: int) -> dict[str, float]:
    """Classify the queries of `EPISODE_COUNT` episodes, each of which has `ways` random classes.

    The model gets the support images and no class name, and cannot abstain: the class with the highest logit counts.

    Args:
        split: Encoded binary episodes. A class is a concept of theirs, with its support images and positive queries.
        split_name: The name of the split in messages.
        ways: The number of classes in an episode.
        shots: The number of support images of each class.

    Returns:
        `accuracy` with two 95% intervals. `accuracy_low` and `accuracy_high` cover the draw of the classes and their
        images. `episode_low` and `episode_high` cover only the draw of the episodes, as papers report it.
    """
    class_images = _select_classes(_group_images_by_class(split, split_name), split_name, ways, shots)
    episodes = sample_n_way_episodes(class_images, ways, shots)
    embeddings = split.model.represent_in_batches(split.encoded_data.features)
    pairs = zip(episodes.support, episodes.query, strict=True)
    progress = tqdm(pairs, f"{ways}-way episodes", total=len(episodes.query), delay=5, leave=False, disable=None)
    predictions = np.stack([_predict_classes(split.model, embeddings, support, query) for support, query in progress])
    is_correct = predictions == np.arange(ways)[:, None]  # (episode_count, ways, query_count)

    # Episodes reuse images, so the sample is no larger than the number of distinct queries.
    query_classes = np.broadcast_to(episodes.class_indices[..., None], is_correct.shape).ravel().astype(str).tolist()
    distinct_query_count = len(np.unique(episodes.query))
    sample_size = min(distinct_query_count, compute_effective_sample_size(is_correct.ravel(), query_classes))
    accuracy = float(is_correct.mean())
    low, high = compute_wilson_interval(accuracy, sample_size)
    episode_low, episode_high = compute_mean_interval(is_correct.mean((1, 2)))
    return {
        "ways": ways,
        "shots": shots,
        "class_count": len(class_images),
        "episodes": len(is_correct),
        "samples": is_correct.size,
        "accuracy": accuracy,
        "accuracy_low": low,
        "accuracy_high": high,
        "episode_low": max(0.0, episode_low),
        "episode_high": min(1.0, episode_high),
    }


def sample_n_way_episodes(class_images: list[list[int]], ways: int, shots: int) -> NWayEpisodes:
    """Sample `EPISODE_COUNT` episodes with a fixed seed, so that every model gets the same ones.

    Args:
        class_images: The image indices of at least `ways` classes, each with more than `shots` images.
        ways: The number of classes in an episode.
        shots: The number of support images of each class.

    Returns:
        Episodes with 15 queries for each class, or as many as the smallest class allows.
    """
    rng = np.random.default_rng(_SAMPLING_SEED)
    image_count = min(shots + _MAX_QUERIES_PER_CLASS, *map(len, class_images))
    class_indices = np.stack([rng.choice(len(class_images), ways, replace=False) for _ in range(EPISODE_COUNT)])
    samples = np.stack([rng.choice(class_images[index], image_count, replace=False) for index in class_indices.flat])
    images = samples.reshape(EPISODE_COUNT, ways, image_count)
    return NWayEpisodes(class_indices, support=images[..., :shots], query=images[..., shots:])


def _group_images_by_class(split: EpisodeSplit, split_name: str) -> list[list[int]]:
    """Return the indices of each concept's positive images, without any image that two concepts have."""
    column_names = split.dataset.column_names
    if "query_concepts" in column_names:
        raise ValueError(
            f"{split_name}: --ways requires mutually exclusive classes, and the concepts of captions overlap"
        )
    if "concept" not in column_names and "description" not in column_names:
        raise ValueError(f"{split_name}: --ways requires the column 'concept' or 'description' to identify classes")

    episodes = split.encoded_data
    assert episodes.labels is not None
    positive_images = torch.cat([episodes.support, episodes.query.where(episodes.labels.bool(), -1)], 1)
    images_by_class: dict[int, set[int]] = defaultdict(set)
    for class_id, images in zip(assign_concept_ids(split.dataset).tolist(), positive_images.tolist(), strict=True):
        images_by_class[class_id].update(image for image in images if image >= 0)

    class_counts = Counter(image for images in images_by_class.values() for image in images)
    shared_images = {image for image, count in class_counts.items() if count > 1}
    if shared_images:
        logger.warning("%s: %d images are excluded, as they are in several classes", split_name, len(shared_images))
    return [sorted(images - shared_images) for images in images_by_class.values()]


def _select_classes(class_images: list[list[int]], split_name: str, ways: int, shots: int) -> list[list[int]]:
    """Return the classes that have `shots` support images and a query."""
    eligible_classes = [images for images in class_images if len(images) > shots]
    if len(eligible_classes) < ways:
        raise ValueError(
            f"{split_name}: --ways {ways} --shots {shots} requires {ways} classes with {shots + 1} or more images, and "
            f"{len(eligible_classes)} of the split's {len(class_images)} have that many. Lower those values or, to "
            "evaluate on all class directories, move them into a directory named test"
        )
    if excluded_count := len(class_images) - len(eligible_classes):
        logger.warning(
            "%s: %d classes are excluded, as they have fewer than %d images", split_name, excluded_count, shots + 1
        )
    return eligible_classes


@torch.no_grad()
def _predict_classes(
    model: ConceptModel, embeddings: torch.Tensor, support: np.ndarray, query: np.ndarray
) -> np.ndarray:
    """Return the predicted row of `support` for each query of one episode, of shape `(ways, query_count)`."""
    ways = len(support)
    support_embeddings = embeddings[torch.from_numpy(support.ravel())].to(model.device)
    query_embeddings = embeddings[torch.from_numpy(query.ravel())].to(model.device)
    support_rows = torch.arange(support.size, device=model.device).view(ways, -1)
    clues = Clues(support_embeddings, support_rows, support_rows[:, :0], class_names=list(map(str, range(ways))))
    logits = model.score(model.induce(clues), query_embeddings.expand(ways, *query_embeddings.shape))
    return logits.argmax(0).cpu().numpy().reshape(query.shape)
