"""Encoders of regions and descriptions, and the probability that a description is true of an image.

A description is encoded as a subject phrase, an object phrase and a relation. The probability of an ordered pair of
regions is the product of three sigmoids, one for each of them. The probability of an image is that of its best pair.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from latentlang.models.common.tokenization import PAD_TOKEN_ID
from latentlang.models.few_shot.gru import run_gru

from .region_extraction import GEOMETRY_SIZE

RELATION_SIZE = 8


class SceneEmbeddings(NamedTuple):
    """The encoded regions of images. The leading dimensions index the images.

    Attributes:
        regions: Region embeddings, of shape (..., regions, concept_size).
        relations: Embeddings of (subject, object) pairs, of shape (..., regions, regions, RELATION_SIZE).
        geometry: The mask, x, y and radius of each region, of shape (..., regions, GEOMETRY_SIZE).
    """

    regions: torch.Tensor
    relations: torch.Tensor
    geometry: torch.Tensor

    def select_images(self, indices: torch.Tensor) -> SceneEmbeddings:
        """Gather images along the first dimension.

        Args:
            indices: Image indices, of any shape.

        Returns:
            Embeddings whose leading dimensions are `indices.shape`.
        """
        flat_indices = indices.flatten()
        return SceneEmbeddings(*(tensor.index_select(0, flat_indices).unflatten(0, indices.shape) for tensor in self))


class SceneEncoder(nn.Module):
    """Embeds the appearance of each region, and the spatial relation of each pair of regions.

    Args:
        appearance_size: The number of appearance features of a region.
        hidden_size: Half the width of the appearance MLP.
        concept_size: The size of a region embedding.
    """

    def __init__(self, appearance_size: int, hidden_size: int, concept_size: int) -> None:
        super().__init__()
        self.appearance = _build_mlp(appearance_size, 2 * hidden_size, 2 * hidden_size, concept_size - 1)
        self.relation = _build_mlp(5, 4 * RELATION_SIZE, RELATION_SIZE - 1)

    def forward(self, geometry: torch.Tensor, appearance: torch.Tensor) -> SceneEmbeddings:
        """Encode the regions of a batch of images.

        Args:
            geometry: Shape (images, regions, GEOMETRY_SIZE).
            appearance: Standardized features, of shape (images, regions, appearance_size).

        Returns:
            Embeddings with the leading dimension (images,).
        """
        offsets = 4 * (geometry[:, :, None, 1:] - geometry[:, None, :, 1:])  # of x, y and radius
        directions = offsets[..., :2] / (offsets[..., :2].norm(dim=-1, keepdim=True) + 0.1)
        relations = self.relation(torch.cat([offsets, 2 * directions], -1))
        regions = self.appearance(appearance)
        # With a constant last entry, the last entry of a phrase or relation vector acts as its bias.
        return SceneEmbeddings(F.pad(regions, (0, 1), value=1), F.pad(relations, (0, 1), value=1), geometry)


class DescriptionEncoder(nn.Module):
    """A bidirectional GRU that softly assigns each token to the subject, the object and the relation.

    Args:
        vocab_size: The number of tokens.
        hidden_size: The size of the token embeddings and GRU states.
        concept_size: The size of a phrase vector, which equals that of a region embedding.
    """

    def __init__(self, vocab_size: int, hidden_size: int, concept_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.forward_gru = nn.GRU(hidden_size, hidden_size, batch_first=True)
        self.backward_gru = nn.GRU(hidden_size, hidden_size, batch_first=True)
        self.roles = nn.Linear(3 * hidden_size, 3)
        self.meaning = nn.Linear(3 * hidden_size, hidden_size)
        self.phrase = _build_mlp(hidden_size, 2 * hidden_size, concept_size)
        self.relation = nn.Linear(hidden_size, RELATION_SIZE)
        self.log_rate = _build_mlp(3 * hidden_size, hidden_size, 1)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Encode descriptions.

        Args:
            input_ids: Right-padded token ids, of shape (descriptions, tokens).

        Returns:
            Shape (descriptions, width). A row concatenates the subject vector, the object vector, the relation vector
            and the log of the base rate, which is the fraction of all images that the description is true of.
        """
        mask = input_ids != PAD_TOKEN_ID
        positions = torch.arange(mask.shape[1], device=mask.device)
        reversed_positions = (mask.sum(1, keepdim=True) - 1 - positions).clamp(min=0)
        reversed_ids = input_ids.gather(1, reversed_positions).where(mask, PAD_TOKEN_ID)
        backward_states = run_gru(self.backward_gru, self.embedding, reversed_ids)
        backward_states = backward_states.gather(1, reversed_positions[..., None].expand_as(backward_states))
        token_embeddings = self.embedding(input_ids)
        forward_states = run_gru(self.forward_gru, self.embedding, input_ids)
        token_states = torch.cat([token_embeddings, forward_states, backward_states], 2)

        # The loss is symmetric in the two phrases. A positional bias makes the first-mentioned one the subject.
        position_bias = (reversed_positions / reversed_positions[:, :1] - 0.5).to(token_states)
        role_logits = self.roles(token_states) + 4 * torch.stack([position_bias, -position_bias, 0 * position_bias], 2)
        role_weights = role_logits.sigmoid() * mask[..., None]
        role_states = self.meaning(role_weights.transpose(1, 2) @ token_states / 4)
        log_rate = self.log_rate(role_states.detach().flatten(1)) - 2
        return torch.cat([self.phrase(role_states[:, :2]).flatten(1), self.relation(role_states[:, 2]), log_rate], 1)


def match_region_pairs(descriptions: torch.Tensor, scenes: SceneEmbeddings) -> torch.Tensor:
    """Compute the probability that each ordered pair of regions satisfies each description.

    Args:
        descriptions: Encoded descriptions, of shape (episodes, candidates, width).
        scenes: Embeddings with the leading dimensions (episodes, images).

    Returns:
        Probabilities of shape (episodes, images, regions, regions, candidates), with the subject region first.
    """
    subject_probabilities, object_probabilities = _match_phrases(descriptions, scenes)
    relation_logits = scenes.relations.flatten(1, 3) @ descriptions[..., -1 - RELATION_SIZE : -1].mT
    relation_probabilities = relation_logits.unflatten(1, scenes.relations.shape[1:4]).sigmoid()
    return relation_probabilities * subject_probabilities[:, :, :, None] * object_probabilities[:, :, None]


def match_descriptions(descriptions: torch.Tensor, scenes: SceneEmbeddings) -> torch.Tensor:
    """Compute the probability that each description is true of each image, as the maximum over region pairs.

    Args:
        descriptions: Encoded descriptions, of shape (episodes, candidates, width).
        scenes: Embeddings with the leading dimensions (episodes, images).

    Returns:
        Probabilities of shape (episodes, images, candidates).
    """
    return match_region_pairs(descriptions, scenes).flatten(2, 3).amax(2)


def compute_match_upper_bound(descriptions: torch.Tensor, scenes: SceneEmbeddings) -> torch.Tensor:
    """Bound `match_descriptions` from above by ignoring the relation, in time linear in the number of regions.

    Args:
        descriptions: Encoded descriptions, of shape (episodes, candidates, width).
        scenes: Embeddings with the leading dimensions (episodes, images).

    Returns:
        Bounds of shape (episodes, images, candidates).
    """
    subject_probabilities, object_probabilities = _match_phrases(descriptions, scenes)
    return subject_probabilities.amax(2) * object_probabilities.amax(2)


def compute_matched_boxes(descriptions: torch.Tensor, scenes: SceneEmbeddings) -> torch.Tensor:
    """Compute the bounding boxes of the best-matching pair of regions in each image.

    Args:
        descriptions: One encoded description for each episode, of shape (episodes, width).
        scenes: Embeddings with the leading dimensions (episodes, images).

    Returns:
        The subject and object boxes, of shape (episodes, images, 2, 4), as left, top, right and bottom in [0, 1].
    """
    best_pairs = match_region_pairs(descriptions[:, None], scenes).flatten(2).argmax(2)
    region_count = scenes.geometry.shape[2]
    region_indices = torch.stack([best_pairs // region_count, best_pairs % region_count], 2)
    geometry = scenes.geometry.gather(2, region_indices[..., None].expand(-1, -1, -1, GEOMETRY_SIZE))
    _, center, radius = geometry.split([1, 2, 1], 3)
    return torch.cat([center - radius, center + radius], 3).clamp(0, 1)


def _match_phrases(descriptions: torch.Tensor, scenes: SceneEmbeddings) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each region's probability (episodes, images, regions, candidates) as the subject, and as the object."""
    concept_size, region_mask = scenes.regions.shape[-1], scenes.geometry[..., :1]
    regions = scenes.regions.flatten(1, 2)

    def match_phrase(offset: int) -> torch.Tensor:
        logits = regions @ descriptions[..., offset : offset + concept_size].mT
        return logits.unflatten(1, region_mask.shape[1:3]).sigmoid() * region_mask

    return match_phrase(0), match_phrase(concept_size)


def _build_mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for input_size, output_size in pairwise(sizes):
        layers += [nn.Linear(input_size, output_size), nn.SiLU()]
    return nn.Sequential(*layers[:-1])
