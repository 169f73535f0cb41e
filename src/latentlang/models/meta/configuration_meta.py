"""The configuration of the Meta baseline."""

from huggingface_hub.dataclasses import strict

from latentlang.models.prototypical.configuration_prototypical import PrototypicalConfig


@strict
class MetaConfig(PrototypicalConfig):
    """Configuration of `MetaModel`. It has the fields of `PrototypicalConfig`."""

    model_type = "latentlang-meta"
