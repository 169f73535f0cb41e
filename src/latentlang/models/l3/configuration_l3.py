"""The configuration of L3."""

from typing import ClassVar, Literal, override

from huggingface_hub.dataclasses import strict

from latentlang.models.common.configuration_base import require_positive
from latentlang.models.prototypical.configuration_prototypical import ProposerConfig


@strict
class L3Config(ProposerConfig):
    """Configuration of `L3Model`. It also has the fields of `ProposerConfig`.

    Args:
        candidates: The number of descriptions that the proposer decodes: one greedy, and the rest sampled.
        fusion: How to combine the encoded description with the support prototype, or `None` to use only the former.
        scheduled_sampling: The decay of the probability of training the interpreter on the gold description instead of
            a proposed one, or `None` to always use the gold description.
        sampling_k: The constant k of the inverse sigmoid decay, k / (k + exp(epoch / k)).
        sampling_epoch_steps: The number of training steps in one epoch of that decay.
    """

    model_type = "latentlang-l3"
    adjustable_fields: ClassVar[tuple[str, ...]] = (
        *ProposerConfig.adjustable_fields,
        "candidates",
        "scheduled_sampling",
        "sampling_k",
        "sampling_epoch_steps",
    )

    candidates: int = require_positive(default=10)
    fusion: Literal["sum", "product", "projection", "weighted"] | None = None
    scheduled_sampling: Literal["linear", "inverse_sigmoid"] | None = None
    sampling_k: float | int = require_positive(default=15.0)
    sampling_epoch_steps: int = require_positive(default=100)

    @property
    @override
    def speaks(self) -> bool:
        return True
