"""Sampling of training batches.

A batch is a pure function of the seed and the step. So all ranks agree on it, and a resumed run is exact.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from latentlang.data.columns import get_column_values
from latentlang.evaluation.document_task import DocumentSplit
from latentlang.evaluation.episode_task import assign_concept_ids
from latentlang.evaluation.tasks import EncodedSplit
from latentlang.models.few_shot.contrast import build_negative_mask, select_contrast_images
from latentlang.models.few_shot.inputs import EpisodeTensors

from .arguments import TrainingArguments

_NEGATIVE_CANDIDATE_COUNT = 32  # draws per episode in rejection sampling
_MAX_FEATURE_MEMORY_FRACTION = 0.1  # of the free GPU memory, for a copy of the training features


class BatchSpec(NamedTuple):
    """Everything that determines one training batch.

    Args:
        rows: The row indices of the global batch, of shape `(global_batch_size,)`.
        shard: This rank's slice of `rows`.
        generator: The source of random draws, with the same state on every rank.
        step: The number of optimizer steps taken so far.
        max_steps: The total number of optimizer steps.
    """

    rows: torch.Tensor
    shard: slice
    generator: torch.Generator
    step: int
    max_steps: int


type BatchBuilder = Callable[[BatchSpec], dict[str, Any]]  # returns the model's inputs on this rank


class BatchDataset(Dataset[dict[str, Any]]):
    """A dataset whose items are the batches of the current epoch. Its length is in rows, as transformers logs it.

    Args:
        row_count: The number of training rows.
        build_batch: Converts a `BatchSpec` to the model's inputs.
        batch_size: Rows per batch on each rank.
        args: The training arguments, for the seed, the ranks and gradient accumulation.
        get_progress: Returns the current optimizer step and the total number of steps.
    """

    def __init__(
        self,
        row_count: int,
        build_batch: BatchBuilder,
        batch_size: int,
        args: TrainingArguments,
        get_progress: Callable[[], tuple[int, int]],
    ) -> None:
        self._row_count = row_count
        self._build_batch = build_batch
        self._args = args
        self._get_progress = get_progress
        self._global_batch_size = min(batch_size, math.ceil(row_count / args.world_size)) * args.world_size
        self._batch_count = math.ceil(row_count / self._global_batch_size)

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, batch_index: int) -> dict[str, Any]:
        args = self._args
        step, max_steps = self._get_progress()
        steps_per_epoch = math.ceil(self._batch_count / args.gradient_accumulation_steps)
        seed = args.seed if args.data_seed is None else args.data_seed
        batch_rows, batch_seeds = _shuffle_epoch(
            seed, step // steps_per_epoch, self._row_count, self._batch_count, self._global_batch_size
        )
        shard = slice(args.process_index, None, args.world_size)
        generator = torch.Generator().manual_seed(batch_seeds[batch_index])
        rows = torch.from_numpy(batch_rows[batch_index])
        return self._build_batch(BatchSpec(rows, shard, generator, step, max_steps))

    def create_dataloader(self) -> DataLoader[dict[str, Any]]:
        """Create a loader that yields each item as one batch.

        Returns:
            A loader with its own generator. A draw from the global one would change the dropout masks after a resume.
        """
        batch_sampler = [[batch_index] for batch_index in range(self._batch_count)]
        return DataLoader(self, batch_sampler=batch_sampler, collate_fn=itemgetter(0), generator=torch.Generator())


@lru_cache(1)
def _shuffle_epoch(
    seed: int, epoch: int, row_count: int, batch_count: int, batch_size: int
) -> tuple[np.ndarray, list[int]]:
    """Return the rows of each batch, of shape `(batch_count, batch_size)`, and a seed for each batch.

    The last batch is padded with rows of the first, so that every rank gets an equal shard.
    """
    rng = np.random.default_rng([seed, epoch])
    batch_rows = np.resize(rng.permutation(row_count), (batch_count, batch_size))
    return batch_rows, rng.integers(2**63, size=batch_count).tolist()


def create_batch_builder(split: EncodedSplit) -> BatchBuilder:
    """Select the function that builds training batches from a split of either task.

    Args:
        split: The encoded training split.

    Returns:
        A function from a `BatchSpec` to the keyword arguments of the model's `forward`.
    """
    if isinstance(split, DocumentSplit):
        return partial(_build_document_batch, split)
    return EpisodeBatchBuilder(split)


def _build_document_batch(split: DocumentSplit, batch: BatchSpec) -> dict[str, Any]:
    # Targets may be random, so draw them for the global batch and then take this rank's shard.
    labels = split.model.get_targets(split.encoded_data, batch.rows, batch.generator)[batch.shard].float()
    return split.model.prepare_inputs(split.encoded_data, batch.rows[batch.shard]) | {"labels": labels}


class EpisodeBatchBuilder:
    """Builds the training batches of a few-shot model.

    A batch has the fields of `EpisodeTensors`, and a `schedule` for the model's `loss`:

    - For a contrastive model, `contrast` has the features of one positive image per episode of the global batch, and
      `others`, of shape `(batch_size, global_batch_size)`, marks those that belong to a different concept. If
      concepts overlap, the images are the queries, and `others` marks the known negatives.
    - For any other model, `draws` has uniform random numbers of shape `(batch_size, description_length)` for
      scheduled sampling, and `step` and `steps` give the progress of training.

    Args:
        split: The encoded training episodes.
    """

    def __init__(self, split: EncodedSplit) -> None:
        self._model = split.model
        self._features = _move_to_gpu_if_small(split.encoded_data.features, self._model.device)
        # Sampling runs on the CPU with row indices in place of features, which `_gather_features` then looks up.
        self._episodes: EpisodeTensors = replace(split.encoded_data, features=torch.arange(len(self._features)))
        self._concept_ids = assign_concept_ids(split.dataset)
        self._negative_mask = _build_negative_mask(split.dataset, self._concept_ids)
        self._query_sampler = QuerySampler(self._episodes, self._concept_ids, self._negative_mask)

    def __call__(self, batch: BatchSpec) -> dict[str, Any]:
        """Build this rank's shard of one batch.

        Args:
            batch: The rows and the random state of the global batch.

        Returns:
            The keyword arguments of the model's `forward`, on the model's device.
        """
        resampled = self._query_sampler.resample_episodes(batch.rows, batch.generator)
        schedule: dict[str, Any]
        if self._model.contrastive:
            episodes = self._episodes.select(batch.rows[batch.shard])
            negative_mask = None if self._negative_mask is None else self._negative_mask[:, batch.rows]
            candidates = replace(resampled, query=self._episodes.query[batch.rows])  # the queries of `negative_mask`
            selection = select_contrast_images(candidates, self._concept_ids[batch.rows], negative_mask)
            schedule = {
                "contrast": self._gather_features(selection["contrast"]),
                "others": self._to_device(selection["others"][batch.shard].contiguous()),
            }
        else:
            episodes = resampled.select(batch.shard)
            description_length = 0 if resampled.input_ids is None else resampled.input_ids.shape[1]
            draws = torch.rand(len(batch.rows), description_length, generator=batch.generator)
            schedule = {"draws": self._to_device(draws[batch.shard]), "step": batch.step, "steps": batch.max_steps}
        episodes = replace(episodes, features=self._gather_features(episodes.features))
        return vars(episodes.to(self._model.device)) | {"schedule": schedule}

    def _gather_features(self, image_indices: torch.Tensor) -> torch.Tensor:
        if self._features.is_cuda:  # indexing would copy `image_indices` synchronously
            image_indices = self._to_device(image_indices)
        return self._to_device(self._features[image_indices])

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        device = self._model.device
        return tensor.to(device=device, non_blocking=device.type == "cuda")


def _move_to_gpu_if_small(features: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `features` on a CUDA `device` with enough free memory, so that a step copies only indices."""
    if device.type != "cuda":
        return features
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return features.to(device) if features.nbytes <= _MAX_FEATURE_MEMORY_FRACTION * free_bytes else features


def _build_negative_mask(dataset: datasets.Dataset, concept_ids: torch.Tensor) -> torch.Tensor | None:
    """Return whether each episode's query is a negative of each concept, of shape `(concept_count, episode_count)`.

    The result is `None` without the column `query_concepts`, which means that the concepts are mutually exclusive.
    """
    if "query_concepts" not in dataset.column_names:
        return None
    columns = (get_column_values(dataset, name) for name in ("concept", "query_concepts", "label"))
    return build_negative_mask(concept_ids.tolist(), *columns)


class QuerySampler:
    """Draws a new query and label for each training episode, as the authors of L3 and LSL do.

    Args:
        episodes: All training episodes, with labels.
        concept_ids: The concept of each episode, of shape `(episode_count,)`.
        negative_mask: For concepts that overlap, whether each episode's query is a negative of each concept, of shape
            `(concept_count, episode_count)`. By default, any image of another concept is a negative.
    """

    def __init__(
        self, episodes: EpisodeTensors, concept_ids: torch.Tensor, negative_mask: torch.Tensor | None = None
    ) -> None:
        assert episodes.labels is not None
        self._episodes = episodes
        self._labels = episodes.labels
        self._concept_ids = concept_ids
        self._negative_mask = negative_mask
        positive_queries = episodes.query.where(episodes.labels.bool(), -1)
        self._positive_images = torch.cat([episodes.support, positive_queries], 1)  # padded with -1
        self._rows_sorted_by_concept = concept_ids.argsort(stable=True)
        self._concept_sizes = concept_ids.bincount()
        self._concept_offsets = self._concept_sizes.cumsum(0) - self._concept_sizes

    def resample_episodes(self, rows: torch.Tensor, generator: torch.Generator) -> EpisodeTensors:
        """Hold out one positive image per episode. The query is that image, or else a negative of the concept.

        The support set loses the image under both labels, so that its size does not leak the label.

        Args:
            rows: Episode indices of shape `(batch_size,)`.
            generator: The source of random draws.

        Returns:
            The `batch_size` new episodes, which index the same features.
        """
        episodes = self._episodes
        positives = self._shuffle_positive_images(rows, generator)
        negatives, has_negative = self._sample_negatives(rows, generator)
        labels = torch.randint(2, (len(rows), 1), generator=generator)
        queries = positives[:, :1].where(labels.bool(), negatives)
        # An episode is unchanged if it has no negative to draw, or a single support image, which cannot be held out.
        support_sizes = (episodes.support[rows] >= 0).sum(1)
        can_resample = ((support_sizes > 1) & has_negative)[:, None]
        return EpisodeTensors(
            episodes.features,
            support=positives[:, 1:].where(can_resample, episodes.support[rows]),
            query=queries.where(can_resample, episodes.query[rows]),
            input_ids=None if episodes.input_ids is None else episodes.input_ids[rows],
            labels=labels.where(can_resample, self._labels[rows]),
        )

    def _sample_negatives(self, rows: torch.Tensor, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        """Return an image for each row, of shape `(batch_size, 1)`, and whether it is a negative: `(batch_size,)`."""
        concept_ids = self._concept_ids[rows]
        episode_count = len(self._concept_ids)
        if self._negative_mask is not None:
            candidate_rows = torch.randint(episode_count, (len(rows), _NEGATIVE_CANDIDATE_COUNT), generator=generator)
            has_negative, columns = self._negative_mask[concept_ids[:, None], candidate_rows].max(1)
            return self._episodes.query[candidate_rows.gather(1, columns[:, None]), 0], has_negative

        # Draw a uniform index among the episodes of other concepts, and skip over the range of this episode's concept.
        other_counts = episode_count - self._concept_sizes[concept_ids]
        indices = (torch.rand(len(rows), generator=generator, dtype=torch.double) * other_counts).long()
        indices += self._concept_sizes[concept_ids] * (indices >= self._concept_offsets[concept_ids])
        other_rows = self._rows_sorted_by_concept[indices % episode_count]
        return self._shuffle_positive_images(other_rows, generator)[:, :1], other_counts > 0

    def _shuffle_positive_images(self, rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Return the positive images of each row in a random order, with the padding last."""
        images = self._positive_images[rows]
        sort_keys = torch.rand(images.shape, generator=generator) + (images < 0)
        return images.gather(1, sort_keys.argsort(1))
