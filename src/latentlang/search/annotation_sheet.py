"""The table in which the user labels an `AnnotationSample`.

The column `key` encodes each sampled image, and the column `sample` the rest of the population. An estimate therefore
needs only the table, and the images may change between drawing and labelling.
"""

import base64
import json
import logging
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from latentlang.data.columns import parse_boolean_cell, parse_text_cell
from latentlang.data.labels import parse_name_cell
from latentlang.data.table_writing import open_table_writer
from latentlang.data.tables import Table, TableOptions, read_table
from latentlang.metrics.precision_estimation import BIN_CENTERS, count_unlabeled_by_bin
from latentlang.utils.validation import is_missing

from .library import Library, Query
from .precision_estimation import AnnotationSample
from .tables import escape_query

logger = logging.getLogger(__name__)

MIN_PRESENT_FRACTION = 0.5  # of the sampled images. Below it, the library is taken to be another collection
_COLUMN_TYPES = {
    "number": pa.int64(),
    "query": pa.string(),
    "fits": pa.string(),
    "key": pa.string(),
    "sample": pa.string(),
}
_DIGEST_PREFIX_BYTES = 8
_KEY_STRUCT = struct.Struct(f"<I{_DIGEST_PREFIX_BYTES}sd")  # the fields of `SampledImage`, in order


class SampledImage(NamedTuple):
    """The content of a cell in the column `key`.

    Attributes:
        position: The image's index in the sample.
        digest_prefix: The start of its content digest, which identifies it after a move.
        log_odds: Its predicted log odds.
    """

    position: int
    digest_prefix: bytes
    log_odds: float


@dataclass
class SampleRecord:
    """The content of the column `sample`: the sampling arguments, and statistics of the unsampled images.

    Attributes:
        concept_checksum: The concept's `compute_concept_checksum`.
        size: The requested sample size.
        seed: The random seed.
        unsampled_hit_count: The number of predicted positives outside the sample.
        unsampled_bin_counts: The histogram of the log odds of the predicted negatives outside the sample.
    """

    concept_checksum: str
    size: int
    seed: int
    unsampled_hit_count: int
    unsampled_bin_counts: list[int]


@dataclass
class AnnotationSheet:
    """A parsed sheet.

    Attributes:
        record: The content of the column `sample`.
        images: The content of the column `key`, in the order of the rows.
        table: The table, with the user's labels in the column `fits`.
    """

    record: SampleRecord
    images: list[SampledImage]
    table: Table


def save_sample(path: Path, library: Library, sample: AnnotationSample, size: int, seed: int) -> None:
    """Write a sheet with one unlabelled row per sampled image.

    Args:
        path: A `.csv`, `.jsonl` or `.parquet` file.
        library: The library from which `sample` was drawn.
        sample: The result of `draw_sample`.
        size: The `size` with which it was drawn.
        seed: The `seed` with which it was drawn.
    """
    sampled_log_odds = sample.log_odds[sample.sampled_indices]
    record = SampleRecord(
        concept_checksum=sample.concept_checksum,
        size=size,
        seed=seed,
        unsampled_hit_count=sample.match_count - int((sampled_log_odds > 0).sum()),
        unsampled_bin_counts=count_unlabeled_by_bin(sample.log_odds, sample.sampled_indices).tolist(),
    )
    images = [
        SampledImage(position, _get_digest_prefix(library, query), float(sampled_log_odds[position]))
        for position, query in enumerate(sample.queries)
    ]
    sample_cell = _encode_record(record, _compute_rows_checksum(images))
    rows = [
        {
            "number": image.position + 1,
            "query": escape_query(str(query)),
            "fits": "",
            "key": _encode_cell(_KEY_STRUCT.pack(*image)),
            "sample": sample_cell,
        }
        for image, query in zip(images, sample.queries, strict=True)
    ]
    with open_table_writer(path, _COLUMN_TYPES) as write_rows:
        write_rows(rows)


def read_sheet_table(path: Path) -> Table:
    """Read a sheet, and check that it has the required columns.

    Args:
        path: A file that `save_sample` wrote, possibly saved again by a spreadsheet program.

    Returns:
        The table. One from release 0.3.0 has no column `sample`, and needs `match_legacy_rows`.
    """
    table = read_table(path, _COLUMN_TYPES, TableOptions())
    for column_name in ("number", "fits", "key"):
        if not table.find_column(column_name):
            raise ValueError(
                f"{path}: there is no column {column_name!r}, so this is not a sheet that `latentlang trust` wrote. "
                "Name a new file to draw a sample"
            )
    return table


def parse_sheet(table: Table) -> AnnotationSheet:
    """Decode the columns `key` and `sample`.

    Args:
        table: The result of `read_sheet_table`. Its rows may have been reordered.

    Returns:
        The parsed sheet.

    Raises:
        ValueError: A row was added or removed, or one of those columns was edited.
    """
    images = table.read_column("key", _parse_key_cell)
    sample_cells = table.read_column("sample", parse_text_cell)
    table.raise_row_errors()
    try:
        record, rows_checksum = _decode_record(sample_cells[0])
    except ValueError, KeyError, TypeError, zlib.error:
        raise ValueError(f"{table.origins[0]}: the column 'sample' has been edited. Edit only 'fits'") from None
    if rows_checksum != _compute_rows_checksum(images):
        raise ValueError(
            f"{table.name}: these are not the rows of this sample, as some were removed, added or edited. "
            "An estimate needs every row, since omitting difficult images would bias it"
        )
    return AnnotationSheet(record, images, table)


def read_sheet_labels(table: Table) -> list[bool]:
    """Parse the user's labels.

    Args:
        table: The result of `read_sheet_table`.

    Returns:
        The column `fits`, in the order of the rows.
    """
    labels = table.read_column("fits", _parse_label_cell)
    table.raise_row_errors()
    return labels


def restore_sample(sheet: AnnotationSheet) -> AnnotationSample:
    """Rebuild a sample from its sheet, without the library.

    Args:
        sheet: The result of `parse_sheet`.

    Returns:
        A sample that gives the same estimates as the original. Its `queries` are the images' positions.
    """
    record, images = sheet.record, sorted(sheet.images)
    sampled_log_odds = [image.log_odds for image in images]
    unsampled_hit_log_odds = np.ones(record.unsampled_hit_count)  # only their count affects an estimate
    unsampled_other_log_odds = np.repeat(BIN_CENTERS, record.unsampled_bin_counts)
    log_odds = np.concatenate([sampled_log_odds, unsampled_hit_log_odds, unsampled_other_log_odds])
    return AnnotationSample(list(range(len(images))), log_odds, np.arange(len(images)), record.concept_checksum)


def locate_sampled_images(sheet: AnnotationSheet, library: Library) -> list[Query | None]:
    """Find the sampled images in a library by their content.

    Args:
        sheet: The result of `parse_sheet`.
        library: The library, which may have changed since the sample was drawn.

    Returns:
        The current query of each image by position, or None for one that `library` no longer contains.

    Raises:
        ValueError: Less than `MIN_PRESENT_FRACTION` of the images are present.
    """
    query_by_prefix = {_get_digest_prefix(library, query): query for query in library.queries}
    queries = [query_by_prefix.get(image.digest_prefix) for image in sorted(sheet.images)]
    missing_count = queries.count(None)
    present_count = len(queries) - missing_count
    if present_count < MIN_PRESENT_FRACTION * len(queries):
        raise ValueError(
            f"{sheet.table.name}: only {present_count} of this sample's {len(queries)} images were found. "
            "Pass the directories that it was drawn from, or name a new file to draw another sample"
        )
    if missing_count:
        logger.warning("%d of the sample's images are missing. Their labels still count", missing_count)
    return queries


def match_legacy_rows(table: Table, library: Library, sample: AnnotationSample) -> list[Query]:
    """Match the rows of a sheet from release 0.3.0, whose `key` is only a digest, to a redrawn sample.

    The order of a sample depends on which images are hits, so it identifies the concept even if the sample contains
    every image of a small library.

    Args:
        table: The result of `read_sheet_table`.
        library: The library from which `sample` was drawn.
        sample: A sample drawn with the arguments of the original.

    Returns:
        The query of each row.
    """
    query_by_row = {
        (str(number), f"k{_get_digest_prefix(library, query).hex()}"): query
        for number, query in enumerate(sample.queries, 1)
    }
    numbers = table.read_column("number", parse_name_cell)
    keys = table.read_column("key", parse_text_cell)
    table.raise_row_errors()
    rows = list(zip(numbers, keys, strict=True))
    if sorted(rows) != sorted(query_by_row):
        raise ValueError(
            f"{table.name}: these are not the rows of this sample. The sheet has no column 'sample', so pass the same "
            "images, concept, --size and --seed as when it was drawn, or name a new file to draw another"
        )
    return [query_by_row[row] for row in rows]


def _get_digest_prefix(library: Library, query: Query) -> bytes:
    return library.get_digest(query)[:_DIGEST_PREFIX_BYTES]


def _compute_rows_checksum(images: Sequence[SampledImage]) -> str:
    return xxh3_64_hexdigest(b"".join(_KEY_STRUCT.pack(*image) for image in sorted(images)))


def _encode_record(record: SampleRecord, rows_checksum: str) -> str:
    saved = {
        "concept_checksum": record.concept_checksum,
        "size": record.size,
        "seed": record.seed,
        "unmarked_hit_count": record.unsampled_hit_count,
        "unmarked_band_counts": record.unsampled_bin_counts,
        "rows_checksum": rows_checksum,
    }
    return _encode_cell(zlib.compress(json.dumps(saved, separators=(",", ":")).encode()))


def _decode_record(cell: str) -> tuple[SampleRecord, str]:
    """Return the two arguments of `_encode_record`."""
    saved = json.loads(zlib.decompress(_decode_cell(cell)))
    record = SampleRecord(
        concept_checksum=saved["concept_checksum"],
        size=saved["size"],
        seed=saved["seed"],
        unsampled_hit_count=saved["unmarked_hit_count"],
        unsampled_bin_counts=saved["unmarked_band_counts"],
    )
    return record, saved["rows_checksum"]


def _encode_cell(content: bytes) -> str:
    """Return `content` in base32. The leading letter keeps a spreadsheet from parsing the cell as a number."""
    return "k" + base64.b32encode(content).decode().rstrip("=").lower()


def _decode_cell(cell: Any) -> bytes:
    text = parse_text_cell(cell)[1:]
    return base64.b32decode(text + "=" * (-len(text) % 8), casefold=True)


def _parse_key_cell(cell: Any) -> SampledImage:
    try:
        return SampledImage(*_KEY_STRUCT.unpack(_decode_cell(cell)))
    except ValueError, struct.error:
        raise ValueError(f"{cell!r} is not the key that was written. Edit only the column 'fits'") from None


def _parse_label_cell(cell: Any) -> bool:
    if is_missing(cell):
        raise ValueError("the cell is empty. Write yes or no")
    return bool(parse_boolean_cell(cell))
