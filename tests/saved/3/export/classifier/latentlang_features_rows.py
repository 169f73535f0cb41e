"""Features as rows of bytes, and the header by which they are read again."""

from contextlib import suppress
from math import prod
from typing import NamedTuple, Self

import numpy as np
import torch


def byte_rows(features: torch.Tensor) -> np.ndarray:
    """(N, ...) -> a copy as (N, bytes)."""
    rows = features.detach().cpu().clone(memory_format=torch.contiguous_format)
    return rows.view(len(rows), prod(rows.shape[1:])).view(torch.uint8).numpy()


class Layout(NamedTuple):
    """Of one row."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, features: torch.Tensor) -> Self:
        return cls(features.dtype, tuple(features.shape[1:]))

    @classmethod
    def parse(cls, header: bytes) -> Self | None:
        """None for a damaged one."""
        with suppress(ValueError, AttributeError):
            dtype, *shape = header.decode().split()
            if (layout := cls(getattr(torch, dtype), tuple(map(int, shape)))).row_bytes > 0:
                return layout
        return None

    @property
    def header(self) -> bytes:
        return " ".join([str(self.dtype).removeprefix("torch."), *map(str, self.shape)]).encode()

    @property
    def row_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize
