"""The on-disk cache of image and text features.

Each encoder has an append-only `.rows` file, which is memory-mapped: a 128-byte header with the dtype and shape,
followed by one fixed-size row for each input. A SQLite index, which all encoders share, maps an input's digest to its
row index and the row's checksum.
"""

import mmap
import os
import struct
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched
from math import prod
from typing import BinaryIO, NamedTuple, Self, cast

import numpy as np
import torch
from filelock import FileLock
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from latentlang.utils.caching import LOCK_TIMEOUT_SECONDS, KeyValueCache

_HEADER_BYTES = 128
_INDEX_ENTRY = struct.Struct("<QQ")  # the row index and the row's checksum
_LOOKUP_BATCH_SIZE = 4096


def to_byte_rows(features: torch.Tensor) -> np.ndarray:
    """Copy features to the CPU as raw bytes.

    Args:
        features: A tensor of shape `(row_count, ...)`.

    Returns:
        A uint8 array of shape `(row_count, bytes_per_row)`.
    """
    rows = features.detach().cpu().clone(memory_format=torch.contiguous_format)
    return rows.view(len(rows), prod(rows.shape[1:])).view(torch.uint8).numpy()


class RowLayout(NamedTuple):
    """The dtype and shape of the features of one input."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def from_header(cls, header: bytes) -> Self | None:
        """Parse the header of a rows file.

        Args:
            header: The dtype's name and the dimensions, separated by spaces.

        Returns:
            The layout, or `None` if the header is corrupt.
        """
        with suppress(ValueError, AttributeError):
            dtype_name, *dimensions = header.decode().split()
            layout = cls(getattr(torch, dtype_name), tuple(map(int, dimensions)))
            if layout.byte_count > 0:
                return layout
        return None

    @property
    def header(self) -> bytes:
        """The serialized layout, such as `b"float16 50 768"`."""
        return " ".join([str(self.dtype).removeprefix("torch."), *map(str, self.shape)]).encode()

    @property
    def byte_count(self) -> int:
        """The size of one row in bytes."""
        return prod(self.shape) * self.dtype.itemsize


class FeatureIndex(KeyValueCache):
    """The database that maps file metadata hashes to content digests, and content digests to cached rows."""

    def __init__(self) -> None:
        super().__init__("store.sqlite")


class FeatureCache:
    """One encoder's features, keyed by the digest of each input. A corrupt row is a cache miss.

    Features that should not or cannot be persisted are kept in memory, under negative row indices.

    Args:
        index: The database of row indices.
        name: The stem of the rows file, or `None` to keep all features in memory.

    Attributes:
        row_by_digest: The row index of every input that has been loaded or added.
    """

    def __init__(self, index: FeatureIndex, name: str | None) -> None:
        self.row_by_digest: dict[bytes, int] = {}
        self._index = index
        self._name = name
        self._is_writable = name is not None
        self._path = index.directory / f"{name}.rows"
        self._layout: RowLayout | None = None
        self._descriptor: int | None = None  # kept open, so that the rows stay readable if the cache is cleared
        self._mapped_rows = np.zeros((0, 0), np.uint8)
        self._memory_rows: list[np.ndarray] = []

    def load_entries(self, digests: Iterable[bytes]) -> None:
        """Look up inputs on disk, and add those with a valid row to `row_by_digest`.

        Args:
            digests: The digests of the inputs.
        """
        if self._name is None:
            return
        new_digests = (digest for digest in digests if digest not in self.row_by_digest)
        for digest_batch in batched(new_digests, _LOOKUP_BATCH_SIZE, strict=False):
            digest_by_key = {self._compute_index_key(digest): digest for digest in digest_batch}
            entries = self._index.get_many(list(digest_by_key))
            if entries:
                with self._index.suppress_errors():
                    self._map_rows()
            for key, entry in entries.items():
                row_index, checksum = _INDEX_ENTRY.unpack(entry)
                is_in_file = row_index < len(self._mapped_rows)
                if is_in_file and xxh3_64_intdigest(self._mapped_rows[row_index].data) == checksum:
                    self.row_by_digest[digest_by_key[key]] = row_index

    def add_features(self, digests: Sequence[bytes], features: torch.Tensor, persist: bool = True) -> None:
        """Add the features of new inputs.

        Args:
            digests: The digests of the inputs.
            features: A tensor of shape `(len(digests), ...)`.
            persist: Whether to write the features to disk. If that fails, they are kept in memory.
        """
        if not digests:
            return
        layout = RowLayout(features.dtype, tuple(features.shape[1:]))
        rows = to_byte_rows(features)
        if persist and self._is_writable and self._index.can_write():
            with self._index.suppress_errors():
                self._append_rows(digests, rows, layout)
                return
            self._is_writable = False
        self._layout = layout
        for digest, row in zip(digests, rows, strict=True):
            self._memory_rows.append(row)
            self.row_by_digest[digest] = -len(self._memory_rows)

    def get_row_indices(self, digests: Iterable[bytes]) -> np.ndarray:
        """Convert digests to the indices that `read_rows` takes.

        Args:
            digests: Keys of `row_by_digest`.

        Returns:
            An int64 array with one index for each digest.
        """
        return np.fromiter(map(self.row_by_digest.__getitem__, digests), np.int64)

    def read_rows(self, row_indices: np.ndarray, width: int | None = None, copy: bool = True) -> torch.Tensor:
        """Read features from the cache.

        Args:
            row_indices: The result of `get_row_indices`.
            width: The number of leading values to read from each flattened row. By default, the entire row is read.
            copy: If false, consecutive rows are a view of the read-only memory map. Writing to it crashes the process.

        Returns:
            A tensor of shape `(len(row_indices), ...)`, or `(len(row_indices), width)`.
        """
        assert self._layout
        layout = self._layout if width is None else RowLayout(self._layout.dtype, (width,))
        byte_count = layout.byte_count
        is_mapped = row_indices >= 0
        if not copy and len(row_indices) and is_mapped.all() and (np.diff(row_indices) == 1).all():
            view = self._mapped_rows[row_indices[0] : row_indices[-1] + 1, :byte_count]
            return torch.from_dlpack(view).view(layout.dtype).view(len(row_indices), *layout.shape)
        if is_mapped.all():
            rows = self._mapped_rows[row_indices, :byte_count]
        else:
            rows = np.empty((len(row_indices), byte_count), np.uint8)
            rows[~is_mapped] = [self._memory_rows[-index - 1][:byte_count] for index in row_indices[~is_mapped]]
            if is_mapped.any():
                rows[is_mapped] = self._mapped_rows[row_indices[is_mapped], :byte_count]
        return torch.from_numpy(rows).reshape(-1).view(layout.dtype).view(len(row_indices), *layout.shape)

    def _compute_index_key(self, digest: bytes) -> bytes:
        return xxh3_128_digest(f"{self._name}".encode() + digest)

    def _open_descriptor(self) -> int:
        if self._descriptor is None:
            self._index.directory.mkdir(parents=True, exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT if os.access(self._index.directory, os.W_OK) else os.O_RDONLY
            self._descriptor = os.open(self._path, flags | getattr(os, "O_BINARY", 0), 0o666)
            weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor

    def _reopen_file(self, mode: str) -> BinaryIO:
        """Return a new file object for the rows, which the caller closes.

        NFS revalidates the cached size and content on open, and flushes writes on close. Through the long-lived
        descriptor, the rows that another host appended would be invisible, and would be overwritten.
        """
        descriptor = self._open_descriptor()
        with suppress(FileNotFoundError):
            file = open(self._path, mode)  # noqa: PTH123, SIM115
            if os.path.sameopenfile(file.fileno(), descriptor):
                return cast(BinaryIO, file)
            file.close()
        # The cache was cleared, and `row_by_digest` refers to the unlinked file.
        return cast(BinaryIO, open(descriptor, mode, closefd=False))

    def _map_rows(self) -> None:
        """Memory-map the file again, to include the rows that this or another process has appended."""
        with self._reopen_file("rb") as file:
            if os.fstat(file.fileno()).st_size < _HEADER_BYTES:
                return
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        layout = RowLayout.from_header(content[:_HEADER_BYTES])
        if layout:
            row_count = (len(content) - _HEADER_BYTES) // layout.byte_count
            rows = np.frombuffer(content, np.uint8, row_count * layout.byte_count, _HEADER_BYTES)
            self._layout = layout
            self._mapped_rows = rows.reshape(row_count, layout.byte_count)

    def _append_rows(self, digests: Sequence[bytes], rows: np.ndarray, layout: RowLayout) -> None:
        self._open_descriptor()  # creates the directory of the lock file
        lock = FileLock(self._path.with_suffix(".lock"), LOCK_TIMEOUT_SECONDS)
        with lock, self._reopen_file("r+b") as file:
            # Rounding down overwrites any partial row that a killed process or a full disk left.
            start_index = max(0, file.seek(0, os.SEEK_END) - _HEADER_BYTES) // layout.byte_count
            file.seek(0)
            file.write(layout.header.ljust(_HEADER_BYTES))
            file.seek(_HEADER_BYTES + start_index * layout.byte_count)
            file.write(rows.data)
        self._map_rows()
        end_index = start_index + len(rows)
        if not np.array_equal(self._mapped_rows[start_index:end_index], rows):
            raise OSError(f"another writer overwrote rows of {self._path.name}: the file system must support locks")

        row_by_digest = dict(zip(digests, range(start_index, end_index), strict=True))
        entries = {}
        for digest, row_index in row_by_digest.items():
            checksum = xxh3_64_intdigest(rows[row_index - start_index].data)
            entries[self._compute_index_key(digest)] = _INDEX_ENTRY.pack(row_index, checksum)
        self._index.set_many(entries)
        self.row_by_digest |= row_by_digest
