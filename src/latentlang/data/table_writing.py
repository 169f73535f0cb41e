"""Batched, atomic writing of a table as CSV, JSON Lines or Parquet."""

import base64
import csv
import json
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from latentlang.utils.manifest import check_overwrite, stage_files
from latentlang.utils.validation import escape_spreadsheet_formula

logger = logging.getLogger(__name__)

type TableRow = dict[str, Any]
type RowWriter = Callable[[list[TableRow]], None]
type ColumnTypes = dict[str, pa.DataType | None]

_PREDICTION_PREFIX = "predicted_"


class NumberLiteral(str):
    """A JSON float that is kept as its source text, so that the label 1.10 stays distinct from 1.1."""


def restore_numbers(cell: Any) -> Any:
    """Convert each `NumberLiteral` back to a float, where that preserves its text.

    Args:
        cell: Any cell. Lists and dicts are converted recursively.

    Returns:
        The converted cell.
    """
    if isinstance(cell, list):
        return list(map(restore_numbers, cell))
    if isinstance(cell, dict):
        return {key: restore_numbers(value) for key, value in cell.items()}
    return float(cell) if isinstance(cell, NumberLiteral) and repr(float(cell)) == cell else cell


def _encode_non_json_value(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _to_json(value: Any) -> str:
    return json.dumps(restore_numbers(value), ensure_ascii=False, default=_encode_non_json_value)


def _to_text(cell: Any) -> str | None:
    if cell is None:
        return None
    if isinstance(cell, str):
        return str(cell)  # converts a `NumberLiteral` to a plain `str`
    return _to_json(cell).strip('"')


@contextmanager
def _open_parquet_writer(path: Path, column_types: ColumnTypes) -> Iterator[RowWriter]:
    schema = pa.schema({name: data_type or pa.string() for name, data_type in column_types.items()})
    untyped_columns = [name for name, data_type in column_types.items() if data_type is None]

    def convert_row(row: TableRow) -> TableRow:
        text_cells = {name: _to_text(row.get(name)) for name in untyped_columns}
        return restore_numbers(row | text_cells)

    with pq.ParquetWriter(path, schema) as writer:
        yield lambda rows: writer.write_table(pa.Table.from_pylist(list(map(convert_row, rows)), schema))


@contextmanager
def _open_json_lines_writer(path: Path, _column_types: ColumnTypes) -> Iterator[RowWriter]:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield lambda rows: file.writelines(_to_json(row) + "\n" for row in rows)


@contextmanager
def _open_csv_writer(path: Path, column_types: ColumnTypes) -> Iterator[RowWriter]:
    """Yield a writer of UTF-8 with a BOM, which Excel needs. On exit, log the number of escaped formulas."""
    escaped_count, first_escaped_text = 0, ""

    def escape_formula(text: str) -> str:
        nonlocal escaped_count, first_escaped_text
        escaped_text = escape_spreadsheet_formula(text)
        if escaped_text != text:
            escaped_count += 1
            first_escaped_text = first_escaped_text or text
        return escaped_text

    def format_row(row: TableRow) -> list[str]:
        return [escape_formula(_to_text(row.get(name)) or "") for name in column_types]

    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, column_types))
        yield lambda rows: writer.writerows(map(format_row, rows))
    if escaped_count:
        logger.warning(
            "%s: a leading ' was added to %d %s that a spreadsheet would run as a formula, such as %.60r. "
            "A .jsonl or .parquet file keeps them unchanged",
            path.name,
            escaped_count,
            "cell" if escaped_count == 1 else "cells",
            first_escaped_text,
        )


_WRITER_BY_SUFFIX = {".csv": _open_csv_writer, ".jsonl": _open_json_lines_writer, ".parquet": _open_parquet_writer}


def validate_table_path(path: Path) -> None:
    """Check that a table can be written to `path`. Call this before a long computation, to fail early.

    Args:
        path: The output file. It must have a supported suffix, and pass `check_overwrite`.
    """
    if path.suffix.lower() not in _WRITER_BY_SUFFIX:
        raise ValueError(f"{path}: a table's name must end in .csv, .jsonl or .parquet")
    check_overwrite([path])


@contextmanager
def open_table_writer(path: Path, columns: ColumnTypes) -> Iterator[RowWriter]:
    """Open a table for writing. The file appears at `path` only when the context exits without an error.

    Args:
        path: The output file, whose suffix selects the format.
        columns: The Arrow type of each column. A column whose type is `None` is written as text.

    Yields:
        A function that appends a batch of rows.
    """
    validate_table_path(path)
    open_writer = _WRITER_BY_SUFFIX[path.suffix.lower()]
    with (
        stage_files(path.parent) as staging_directory,
        open_writer(staging_directory / path.name, columns) as write_rows,
    ):
        yield write_rows


def find_unused_prefix(added_names: Collection[str], existing_names: Collection[str]) -> str:
    """Choose a prefix for prediction columns that avoids name collisions, including with an earlier output.

    Args:
        added_names: The names of the prediction columns, without a prefix.
        existing_names: The column names of the input table.

    Returns:
        "predicted_", preceded by "new_" as many times as necessary.
    """
    prefix = _PREDICTION_PREFIX
    while any(prefix + name in existing_names for name in added_names):
        prefix = f"new_{prefix}"
    return prefix
