"""A rule as named tensors, for a file, and back again. A rule is a dataclass of tensors, rules and lists of rules."""

from collections.abc import Mapping
from dataclasses import fields
from itertools import count, takewhile
from typing import Any, get_args, get_origin, get_type_hints

import torch


def flatten(rule: Any, path: str = "") -> dict[str, torch.Tensor]:
    if rule is None or isinstance(rule, torch.Tensor):
        return {} if rule is None else {path: rule.detach()}
    parts = enumerate(rule) if isinstance(rule, list) else ((one.name, getattr(rule, one.name)) for one in fields(rule))
    return {key: tensor for name, part in parts for key, tensor in flatten(part, f"{path}/{name}").items()}


def rebuild(kind: Any, tensors: Mapping[str, torch.Tensor], path: str = "") -> Any:
    def is_there(path: str) -> bool:
        return any(f"{name}/".startswith(f"{path}/") for name in tensors)

    if get_origin(kind) is list:
        paths = takewhile(is_there, (f"{path}/{place}" for place in count()))
        return [rebuild(get_args(kind)[0], tensors, part) for part in paths]
    if type(None) in get_args(kind):
        return rebuild(get_args(kind)[0], tensors, path) if is_there(path) else None
    if kind is torch.Tensor:
        return tensors[path]
    return kind(**{name: rebuild(hint, tensors, f"{path}/{name}") for name, hint in get_type_hints(kind).items()})
