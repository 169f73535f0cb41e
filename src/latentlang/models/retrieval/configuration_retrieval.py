"""The configuration of L3 with concept retrieval."""

from typing import Literal

from huggingface_hub.dataclasses import strict

from latentlang.models.l3.configuration_l3 import L3Config


@strict
class RetrievalConfig(L3Config):
    """Configuration of `RetrievalModel`. It also has the fields of `L3Config`.

    Args:
        retrieval_distance: The metric between support prototypes: "l2", "cosine" or "dot".
    """

    model_type = "latentlang-retrieval"
    adjustable_fields = (*L3Config.adjustable_fields, "retrieval_distance")

    retrieval_distance: Literal["dot", "cosine", "l2"] = "l2"
