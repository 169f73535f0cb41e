"""`TrainingArguments`, and the selection of the training device and precision."""

import logging
import os
import shutil
from dataclasses import dataclass, field, fields

import torch
import transformers

from latentlang.models.common.pretrained import has_fast_bf16

logger = logging.getLogger(__name__)

_PRECISIONS = ["no", "fp16", "bf16"]
_UNSUPPORTED_ARGUMENT_PREFIXES = (
    "dataloader_",
    "label_smoothing_factor",
    "train_sampling_strategy",
    "neftune_",
    "batch_eval_metrics",
)


@dataclass
class TrainingArguments(transformers.TrainingArguments):
    """`transformers.TrainingArguments` with defaults for this package's models and for the current hardware.

    The arguments below are new, or have a default that depends on others. Those that configure the data loader or the
    loss of transformers raise `ValueError`, because `latentlang.Trainer` builds its own batches.

    Args:
        bf16: Whether to train in bfloat16. By default, it does if the hardware is faster with it.
        mixed_precision: "no", "fp16" or "bf16", as in accelerate. It takes precedence over `bf16` and `fp16`.
        save_steps: Steps between checkpoints. By default, `eval_steps`.
        load_best_model_at_end: By default, true if a checkpoint is saved at every evaluation.
        early_stopping_patience: Stop after this many evaluations without a new best score.
        overwrite_output_dir: Whether to replace a finished model or an unfinished run in `output_dir`.
    """

    per_device_eval_batch_size: int = 1000
    bf16: bool | None = field(default=None, metadata={"help": "By default, on where the hardware gains from it."})
    mixed_precision: str | None = field(default=None, metadata={"choices": _PRECISIONS, "help": "As accelerate's."})
    eval_strategy: str = "steps"
    eval_steps: float | None = 500
    logging_steps: float = 100
    save_steps: float | None = field(default=None, metadata={"help": "By default, eval_steps."})
    save_total_limit: int | None = 1
    load_best_model_at_end: bool | None = field(default=None, metadata={"help": "By default, on if it can be."})
    hub_strategy: str = "end"
    hub_private_repo: bool | None = True
    # Checking each loss for NaN would synchronize the GPU with the host, and hide a run that has diverged.
    logging_nan_inf_filter: bool = False
    ddp_broadcast_buffers: bool | None = False
    ddp_find_unused_parameters: bool | None = True
    early_stopping_patience: int | None = field(
        default=None, metadata={"help": "Stop after this many evaluations without a new best."}
    )
    overwrite_output_dir: bool = field(default=False, metadata={"help": "Replace a model or run in output_dir."})

    def __post_init__(self) -> None:
        self.use_cpu: bool = self.use_cpu or should_use_cpu()
        self.hub_private_repo = self.hub_private_repo is not False  # with None, transformers creates a public one
        requested_precision = self.mixed_precision
        self._resolve_precision()
        self._resolve_checkpoint_defaults()
        self._validate_arguments()
        super().__post_init__()  # overwrites `mixed_precision`
        if self.bf16:
            self.mixed_precision = "bf16"
        elif self.fp16:  # type: ignore[has-type]
            self.mixed_precision = "fp16"
        elif requested_precision:
            self.mixed_precision = requested_precision
        self._n_gpu: int = min(self._n_gpu, 1)  # a batch indexes one table of images, which DataParallel would split

    def _resolve_precision(self) -> None:
        """Set `bf16` and `fp16` from `mixed_precision`, or else from accelerate's launcher, or else the hardware."""
        precision = self.mixed_precision
        if precision and precision not in _PRECISIONS:
            raise ValueError(f"mixed_precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
        if not precision and self.bf16 is None and not self.fp16:  # type: ignore[has-type]
            precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
            if not precision:
                precision = "bf16" if has_fast_bf16(self.use_cpu) else "no"
        if precision:
            self.bf16 = precision == "bf16"
            self.fp16 = precision == "fp16"
        self.bf16 = bool(self.bf16)

    def _resolve_checkpoint_defaults(self) -> None:
        """Default to saving a checkpoint at each evaluation, and to loading the best one at the end."""
        if self.save_steps is None:
            self.save_steps = self.eval_steps or 500
        if self.eval_strategy == "epoch" and self.save_strategy == "steps":  # type: ignore[has-type]
            self.save_strategy = "epoch"
        if self.load_best_model_at_end is None:
            has_same_interval = self.save_steps == self.eval_steps or self.eval_strategy == "epoch"
            has_same_strategy = self.eval_strategy == self.save_strategy
            self.load_best_model_at_end = has_same_interval and has_same_strategy and self.save_strategy != "no"
        if self.metric_for_best_model is None:  # type: ignore[has-type]
            self.metric_for_best_model = "score"

    def _validate_arguments(self) -> None:
        for argument in fields(self):
            is_unsupported = argument.name.startswith(_UNSUPPORTED_ARGUMENT_PREFIXES)
            if is_unsupported and getattr(self, argument.name) not in (argument.default, False):
                raise ValueError(f"{argument.name} is not supported: this Trainer builds its own batches and losses")
        if self.hub_strategy != "end":
            raise ValueError("hub_strategy must be 'end': the others upload optimizer state and pickled arguments")
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be 1 or more, not {getattr(self, name)}")


def should_use_cpu() -> bool:
    """Decide whether this process must run on the CPU.

    Ranks without a GPU each need `use_cpu`. Otherwise every one would train independently, in the same directory.

    Returns:
        True if there is no accelerator, or if several ranks would have to share a Mac's GPU.

    Raises:
        ValueError: If several ranks were launched for GPUs, and torch has none or too few.
    """
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if world_size == 1:
        return accelerator is None
    if accelerator and accelerator.type != "mps":
        _validate_gpu_count(torch.accelerator.device_count())
        return False
    # The launcher does not pass on the intended device, but the accelerate configs for GPUs set mixed precision.
    if shutil.which("nvidia-smi") or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        raise ValueError(
            f"These {world_size} processes were launched for GPUs, and torch {torch.__version__} can use none here. "
            "Check the driver and torch's build. To run them on the CPU, pass --device cpu"
        )
    logger.warning("There is no GPU for each of the %d processes, so they run on the CPU", world_size)
    return True


def _validate_gpu_count(gpu_count: int) -> None:
    """Raise `ValueError` if this machine has more ranks than `gpu_count`, and warn if it has fewer."""
    if "LOCAL_WORLD_SIZE" not in os.environ and "LOCAL_RANK" in os.environ:
        # Such a launcher may span machines, so only a lower bound on this machine's ranks is known.
        rank_count = max(int(os.environ["LOCAL_RANK"]) + 1, gpu_count)
    else:
        rank_count = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"])
    if rank_count > gpu_count:
        raise ValueError(
            f"{rank_count} processes were launched on this machine, and its GPU count is {gpu_count}. "
            f"Lower --num_processes or --nproc_per_node to {gpu_count} for each machine, or pass --device cpu"
        )
    if rank_count < gpu_count:
        logger.warning("This job uses %d of this machine's %d GPUs. Raise --num_processes", rank_count, gpu_count)
