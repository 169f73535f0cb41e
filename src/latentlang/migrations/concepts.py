"""Conversion of older concept files, and of older few-shot configs, to the current format."""

from typing import Any

import torch

_FORMAT_2_SCORER_PREFIX = "fitted./"


def migrate_concept_file(
    header: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Convert the contents of a concept file to the current format.

    Args:
        header: The file's JSON header, which includes `format_version`.
        tensors: The file's tensors, by key.

    Returns:
        The header and the tensors, with the keys of the current format.
    """
    if header["format_version"] == 1:
        return _convert_format_1(header, tensors)
    if header["format_version"] == 2:
        return header, _drop_format_2_scorer(tensors)
    return header, tensors


def _convert_format_1(
    header: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Return the contents of a format 1 file, which has no checksum and no image digests, in the current format."""
    positives, negatives = tensors["examples"], tensors["negatives"]
    if not (positives.isfinite().all() and negatives.isfinite().all()):
        raise ValueError("the embeddings contain NaN or infinity")
    labels = [True] * len(positives) + [False] * len(negatives)
    new_keys: dict[str, Any] = {
        "marks": [{"digest": None, "fits": label, "box": None, "label": None} for label in labels],
        "name": None,
        "without": [],
        "names": None,
        "class_descriptions": None,
        "remarks": {},
        "layout": "",
    }
    return header | new_keys, {"embeddings": torch.cat([positives, negatives])}


def _drop_format_2_scorer(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return `tensors` without the photograph scorer, so that the concept is refitted from its labels.

    That scorer contains embeddings of unlabelled images, which must not be saved or pushed again.
    """
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(_FORMAT_2_SCORER_PREFIX)}


def migrate_relational_config(config_dict: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Remove the format 1 key `prototype_only` from a relational config.

    In format 1, the `prototype` recipe saved a relational model that used only its backbone.

    Args:
        config_dict: The contents of `config.json`.

    Returns:
        The remaining values, and whether they describe such a prototype model.
    """
    values = dict(config_dict)
    is_prototype = bool(values.pop("prototype_only", False))
    return values, is_prototype
