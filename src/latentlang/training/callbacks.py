"""The callback that adapts `transformers.Trainer` to the few-shot models."""

from collections.abc import Iterable, Mapping
from typing import Any, override

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from latentlang.models.few_shot.modeling_few_shot import ConceptModel
from latentlang.models.few_shot.processing_few_shot import EpisodeProcessor


class FewShotCallback(TrainerCallback):
    """Calls `build_index` before each evaluation and checkpoint of `transformers.Trainer`, and when training ends.

    It also tells the model the current step, which scheduled sampling needs. `latentlang.Trainer` does both itself.

    Args:
        train_dataset: The training episodes.
        processor: The model's processor.
        eval_dataset: Held-out episodes, as for `ConceptModel.build_index`.
    """

    def __init__(
        self,
        train_dataset: Iterable[Mapping[str, Any]],
        processor: EpisodeProcessor,
        eval_dataset: Iterable[Mapping[str, Any]] | None = None,
    ) -> None:
        self._index_arguments = (train_dataset, processor, eval_dataset)
        self._is_index_stale = True

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.eval_on_start:
            self._refresh_index(args, kwargs["model"])

    @override
    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        kwargs["model"].training_progress = {"step": state.global_step, "steps": state.max_steps}
        self._is_index_stale = True

    @override
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if control.should_evaluate or control.should_save:
            self._refresh_index(args, kwargs["model"])

    on_epoch_end = on_step_end

    @override
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        kwargs["model"].training_progress = {}
        self._refresh_index(args, kwargs["model"])

    def _refresh_index(self, args: TrainingArguments, model: ConceptModel) -> None:
        if self._is_index_stale:
            broadcast_buffers(model, args.world_size)
            model.build_index(*self._index_arguments)
            self._is_index_stale = False


def broadcast_buffers(model: torch.nn.Module, world_size: int) -> None:
    """Give every rank the buffers of rank 0, which are the ones that are saved. Batch-norm statistics differ by rank.

    Args:
        model: This rank's model.
        world_size: The number of ranks.
    """
    if world_size > 1:
        for buffer in model.buffers():
            torch.distributed.broadcast(buffer, 0)
