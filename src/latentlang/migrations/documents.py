"""Document models of releases up to 0.3.0, which saved their training fingerprints among their weights."""

from typing import Any

import torch
from torch import nn


def has_legacy_fingerprints(specs: dict[str, Any]) -> bool:
    """Check whether a config describes weights that include the training fingerprints.

    Args:
        specs: The `specs` field of the config.

    Returns:
        Whether `specs` holds the shapes of those weights.
    """
    return "trained_keys" in specs


def register_legacy_fingerprint_buffers(model: nn.Module, specs: dict[str, Any]) -> None:
    """Register the buffers in which the fingerprints were saved, so that the weights load without unexpected keys.

    Args:
        model: The model that is being constructed.
        specs: The `specs` field of its config.
    """
    model.register_buffer("trained_keys", torch.zeros(specs["trained_keys"], dtype=torch.long))
    part_buffers = nn.Module()
    for kind, shape in specs.get("trained_parts", {}).items():
        part_buffers.register_buffer(kind, torch.zeros(shape, dtype=torch.uint8))
    model.add_module("trained_parts", part_buffers)


def pop_legacy_fingerprints(model: nn.Module, specs: dict[str, Any]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Remove the fingerprint buffers and their shapes, so that they are never saved with the weights again.

    Args:
        model: A model with the buffers of `register_legacy_fingerprint_buffers`.
        specs: The `specs` field of its config, which is modified in place.

    Returns:
        The int64 hashes of the training documents, and the uint8 records of their parts, by kind.
    """
    keys = model.get_buffer("trained_keys")
    parts = dict(model.get_submodule("trained_parts").named_buffers())
    for name in ("trained_keys", "trained_parts"):
        delattr(model, name)
        specs.pop(name, None)
    return keys, parts
