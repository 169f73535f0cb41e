"""Selection of the negatives of a contrastive loss, for `latentlang.Trainer` and for collated batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .inputs import EpisodeTensors


def build_negative_mask(
    concept_ids: Sequence[int],
    concepts: Sequence[Any],
    query_concepts: Sequence[Sequence[str] | None],
    labels: Sequence[int],
) -> torch.Tensor:
    """Find the queries that are known negatives of each concept, for concepts that overlap.

    Args:
        concept_ids: The id of each episode's concept.
        concepts: The name of each episode's concept.
        query_concepts: The names of the concepts that each query may match. `None` means any concept.
        labels: Whether each query matches the concept of its own episode.

    Returns:
        A mask of shape (concepts, episodes).
    """
    id_by_name = dict(zip(concepts, concept_ids, strict=True))
    negative_mask = np.ones((max(concept_ids) + 1, len(concepts)), bool)
    for row, names in enumerate(query_concepts):
        matching_ids = slice(None) if names is None else [id_by_name[name] for name in names if name in id_by_name]
        negative_mask[matching_ids, row] = False
    negative_mask[concept_ids, np.arange(len(concepts))] = np.equal(labels, 0)
    return torch.from_numpy(negative_mask)


def select_contrast_images(
    episodes: EpisodeTensors, concept_ids: torch.Tensor, negative_mask: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    """Select one image of each episode, and mark the episodes of which it is a negative.

    Args:
        episodes: The batch.
        concept_ids: The concept of each episode, of shape (episodes,).
        negative_mask: The result of `build_negative_mask` for these episodes. Without it, concepts are mutually
            exclusive, and the images are support images instead of queries.

    Returns:
        The `schedule` of a contrastive `loss`: `contrast`, the features of the images, and `others`, a mask of shape
        (episodes, images).
    """
    if negative_mask is None:
        return {"contrast": episodes.features[episodes.support[:, 0]], "others": concept_ids[:, None] != concept_ids}
    return {"contrast": episodes.features[episodes.query[:, 0]], "others": negative_mask[concept_ids]}
