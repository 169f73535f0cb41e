"""Conversion of episodes to one batch for a few-shot model."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import BatchFeature, ProcessorMixin
from transformers.image_utils import load_image

from latentlang.image_io.color import convert_array_to_image, convert_to_srgb
from latentlang.image_io.loading import to_image_list
from latentlang.image_io.sources import ImageSource, normalize_source
from latentlang.image_io.transforms import ImageTransform
from latentlang.models.common.layers import pad_sequences

from .contrast import build_negative_mask

type Episode = Mapping[str, Any]


class StandaloneEpisodeProcessor(ProcessorMixin):
    """The part of a few-shot processor that is saved with a model. It decodes images with Pillow alone.

    Attributes:
        ending: The final punctuation of decoded descriptions.
    """

    ending = ""

    def __call__(
        self,
        support: Any = (),
        query: ImageSource | Sequence[ImageSource] = (),
        description: str | None = None,
        return_tensors: str = "pt",
        negatives: Sequence[ImageSource] = (),
    ) -> BatchFeature:
        """Convert one episode, or a batch of episodes, to keyword arguments of the model's `forward`.

        Args:
            support: Positive examples, or a mapping from class name to examples. Without `query`, a batch: dataset
                rows, or a mapping of their columns. A row has `support` and `query`, and optionally `negatives`,
                `label`, the gold `description`, `concept` and `query_concepts`.
            query: One or more images to classify.
            description: The user's description, which the model applies in place of its own.
            return_tensors: The tensor type, as in transformers.
            negatives: Negative examples.

        Returns:
            uint8 `pixel_values` of shape (images, 3, height, width), and indices into it: `support` of shape
            (rows, shots), `query` of shape (rows, queries) and, if there are any, `negatives`. There is one row for
            each episode or class. The rows' `label` becomes `labels`, and their `description` becomes `input_ids`. The
            user's `description` keeps its name, as do the `concept` and `query_concepts` of rows with a `label`.
        """
        if not isinstance(description, str | None):
            raise ValueError("description must be one string. Give gold descriptions in the rows of a batch")
        if to_image_list(query):
            episodes: list[Episode] = [{"support": support, "query": query, "negatives": negatives}]
        elif to_image_list(negatives):
            raise ValueError("negatives needs a query. In a batch, give each row its own negatives")
        else:
            episodes = _list_episodes(support)
        for episode in episodes:
            self.validate_episode(episode, description)
        inputs = self._index_images(episodes) | self._encode_targets(episodes)
        if description is not None:
            self.validate_user_description(description)
            inputs["description"] = self.encode_descriptions([description] * len(episodes))
        return BatchFeature(inputs, return_tensors)

    def batch_decode(self, sequences: torch.Tensor, skip_special_tokens: bool = True) -> list[str]:
        """Convert the result of `generate` to text.

        Args:
            sequences: Token ids of shape (descriptions, tokens).
            skip_special_tokens: Whether to leave out `<s>`, `</s>` and padding, and restore the original spelling.

        Returns:
            One text for each row.
        """
        return self.decode_descriptions(sequences) if skip_special_tokens else self.tokenizer.batch_decode(sequences)

    def validate_episode(self, episode: Episode, description: str | None) -> None:
        """Raise `ValueError` if an episode does not define a concept.

        Args:
            episode: An episode dict.
            description: The user's description.
        """
        if description is None and not _list_images(episode.get("support")):
            raise ValueError("Pass support images, a description, or both")

    def validate_user_description(self, description: str) -> None:
        """Raise `ValueError` if the model would misinterpret a description at inference time.

        Args:
            description: The user's description of a concept.
        """
        self.validate_description(description)

    def load_images(self, sources: Sequence[ImageSource]) -> tuple[torch.Tensor, list[int]]:
        """Decode and resize images.

        Args:
            sources: Paths, URLs, encoded bytes, PIL images or arrays.

        Returns:
            uint8 pixels of shape (images, 3, image_size, image_size), and the index in them of each source.
        """
        transform = ImageTransform(self.image_size)
        images = (convert_to_srgb(_open_image(source), None, self.background) for source in sources)
        return torch.stack([transform.resize_to_tensor(image) for image in images]), list(range(len(sources)))

    def _index_images(self, episodes: list[Episode]) -> dict[str, torch.Tensor]:
        """Return `pixel_values` and the index tensors. Trainers take the length of the first for the batch size."""
        sources: list[ImageSource] = []
        rows: dict[str, list[range]] = {"support": [], "query": [], "negatives": []}
        for episode in episodes:
            support = episode.get("support")
            if isinstance(support, Mapping) and len(episodes) > 1:
                raise ValueError("An episode with named classes cannot be part of a batch")
            for examples in support.values() if isinstance(support, Mapping) else [support]:
                for name in rows:
                    images = _list_images(examples if name == "support" else episode.get(name))
                    rows[name].append(range(len(sources), len(sources) + len(images)))
                    sources += images
        query_counts = set(map(len, rows["query"]))
        if len(query_counts) > 1 or 0 in query_counts:
            raise ValueError(f"Every episode needs the same positive number of queries, not {sorted(query_counts)}")
        if not any(rows["negatives"]):
            del rows["negatives"]

        pixel_values, image_indices = self.load_images(sources)
        index_table = torch.tensor([*image_indices, -1])  # the last entry maps padding to itself
        inputs = {name: index_table[pad_sequences(row, -1)[:, : max(map(len, row))]] for name, row in rows.items()}
        return inputs | {"pixel_values": pixel_values}

    def _encode_targets(self, episodes: list[Episode]) -> dict[str, torch.Tensor]:
        """Return `labels` if the episodes have labels, and `input_ids` if all of them have a description."""
        targets = {}
        labels = [episode.get("label", episode.get("labels")) for episode in episodes]
        if any(label is not None for label in labels):
            for index, label in enumerate(labels):
                if not np.isin(np.asarray(label, object), (0, 1)).all():
                    raise ValueError(f"Episode {index} of the batch has label={label!r}. Expected 0 or 1")
            targets["labels"] = torch.from_numpy(np.array(labels, np.int64).reshape(len(episodes), -1))
            targets |= _encode_concepts(episodes, targets["labels"][:, 0].tolist())
        descriptions = [episode.get("description") for episode in episodes]
        if all(descriptions):
            for description in descriptions:
                self.validate_description(description, require_known_words=False)
            targets["input_ids"] = self.encode_descriptions(descriptions)
        return targets


def _encode_concepts(episodes: list[Episode], labels: list[int]) -> dict[str, torch.Tensor]:
    """Return the `concept` and `query_concepts` arguments of `forward`, for those columns that the episodes have."""
    if all(episode.get("concept") is None for episode in episodes):
        return {}
    concepts = [episode.get("concept") or episode.get("description") for episode in episodes]
    concept_ids = list(map(concepts.index, concepts))
    inputs = {"concept": torch.tensor(concept_ids)}
    if any("query_concepts" in episode for episode in episodes):
        query_concepts = [episode.get("query_concepts") for episode in episodes]
        inputs["query_concepts"] = ~build_negative_mask(concept_ids, concepts, query_concepts, labels).T
    return inputs


def _list_episodes(batch: Any) -> list[Episode]:
    """Return the rows of a dataset, of a list, or of a mapping of columns."""
    if isinstance(batch, Mapping) and isinstance(batch.get("query"), Sequence):
        batch = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    episodes = list(batch) if isinstance(batch, Iterable) else []
    if not episodes or not all(isinstance(episode, Mapping) and "query" in episode for episode in episodes):
        raise ValueError('query must contain at least one image. For a batch, pass rows with "support" and "query"')
    return episodes


def _list_images(images: Any) -> list[ImageSource]:
    return [] if images is None else to_image_list(images)


def _open_image(source: ImageSource) -> Image.Image:
    source = normalize_source(source)
    if isinstance(source, torch.Tensor | np.ndarray):
        return convert_array_to_image(source.numpy(force=True) if isinstance(source, torch.Tensor) else source)
    if isinstance(source, Image.Image):
        return ImageOps.exif_transpose(source)
    if isinstance(source, str) and not os.path.exists(source):  # noqa: PTH110  (pathlib rejects a long base64 string)
        return load_image(source)
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
        return ImageOps.exif_transpose(image)


@dataclass
class EpisodeCollator:
    """Converts dataset rows to one batch, as a `data_collator` of a Trainer or the `collate_fn` of a `DataLoader`.

    Args:
        processor: The model's processor.
    """

    processor: StandaloneEpisodeProcessor

    def __call__(self, rows: Iterable[Episode]) -> BatchFeature:
        """Collate episodes.

        Args:
            rows: Dicts with `support` and `query`, and optionally `negatives`, `label`, the gold `description`,
                `concept` and `query_concepts`.

        Returns:
            The keyword arguments of the model's `forward` and `generate`.
        """
        return self.processor(rows)
