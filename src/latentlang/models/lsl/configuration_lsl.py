"""The configuration of LSL."""

from huggingface_hub.dataclasses import strict

from latentlang.models.prototypical.configuration_prototypical import ProposerConfig


@strict
class LSLConfig(ProposerConfig):
    """Configuration of `LSLModel`. It has the fields of `ProposerConfig`."""

    model_type = "latentlang-lsl"
