"""Parsing of class labels that are stored as names, numbers, lists, multi-hot vectors or indicator columns."""

import json
import logging
import re
from ast import literal_eval
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import compress
from typing import Any

from latentlang.utils.validation import DOCUMENT_FIELDS, is_missing, match_field_names

from .columns import parse_boolean_cell, parse_list_cell, parse_text_cell
from .tables import Table

logger = logging.getLogger(__name__)

_NO_LABEL = "(none)"  # the class of a row whose multi-hot vector or indicator columns are all zero
_WITHHELD_LABELS = frozenset(("-1", "-1.0"))  # the Hub's convention for an unpublished label
# What pandas, R, Excel and databases write for a missing value. Lowercase "none" is a common class name, so not here.
_MISSING_VALUE_MARKERS = frozenset(
    ("nan", "NaN", "NAN", "None", "null", "NULL", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaT", "\\N", "undefined")
)
_BIT_BY_TEXT = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "False": 0, "True": 1}
_INTEGER_PATTERN = re.compile(r"-?\d+(\.0+)?")
_DOCCANO_SEPARATOR = "#"
_WHITESPACE_SEPARATOR = r"\s+"
_SEPARATOR_PATTERNS = (r"[,;，；、]", r"[\r\n\t]", _DOCCANO_SEPARATOR, "/", r"\+", "&", ":+", _WHITESPACE_SEPARATOR)
# A dict or set in JSON or Python, a Python tuple, or an R vector.
_COLLECTION_PATTERN = re.compile(r"""\{.*\}|c?\(\s*['"].*\)""", re.DOTALL)


def read_labels(table: Table) -> list[list[str]]:
    """Read the labels of every row. Invalid rows are recorded in `table.row_errors`.

    Args:
        table: A table with a `label` column, or with one indicator column for each class.

    Returns:
        The distinct labels of each row.
    """
    if indicator_columns := _find_indicator_columns(table):
        return _read_indicator_columns(table, indicator_columns)
    label_column = table.find_column("label")
    if label_column and len(table.origins) > 1 and not table.row_errors and not has_labels(table):
        raise ValueError(f"{table.name}: every label is empty or -1. Use such a file with predict")
    rows = _read_class_names(table) if label_column in table.class_label_columns else _parse_labels(table)
    for row_index, row in enumerate(rows):
        if not row:
            _add_row_error(table, row_index, "the label is empty")
    normalized_names = normalize_integer_labels(name for row in rows for name in row)
    return [list(dict.fromkeys(normalized_names[name] for name in row)) for row in rows]


def read_single_labels(table: Table) -> list[str]:
    """Read the one label of every row. A row with none or several is recorded in `table.row_errors`.

    Args:
        table: A table of labeled images.

    Returns:
        The first label of each row, or "" if it has none.
    """
    rows = read_labels(table)
    for row_index, row in enumerate(rows):
        if len(row) > 1:
            _add_row_error(table, row_index, f"an image has one class, and this has the labels {row!r:.80}")
    return [row[0] if row else "" for row in rows]


def has_labels(table: Table) -> bool:
    """Check whether any row of a table is labeled.

    Args:
        table: Any table.

    Returns:
        False if there is no label column, or if all of its cells are missing or -1.
    """
    if _find_indicator_columns(table):
        return True
    label_column = table.find_column("label")
    if not label_column:
        return False
    placeholders = _WITHHELD_LABELS
    if label_column not in table.class_label_columns:
        placeholders |= _MISSING_VALUE_MARKERS
    return not all(is_missing(cell) or str(cell) in placeholders for cell in table.get_cells(label_column))


def find_label_columns(table: Table) -> list[str]:
    """Find the columns that `read_labels` reads.

    Args:
        table: Any table.

    Returns:
        The names in the file of the indicator columns or of the label column. Empty if there are none.
    """
    if indicator_columns := _find_indicator_columns(table):
        return indicator_columns
    label_column = table.find_column("label")
    return [label_column] if label_column else []


def parse_name_cell(cell: Any) -> str:
    """Convert a label or an id to text.

    Args:
        cell: A scalar. A data frame stores the integers of a column with missing values as floats.

    Returns:
        The text, in which the float 1.0 is "1".
    """
    return parse_text_cell(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def normalize_integer_labels(names: Iterable[str]) -> dict[str, str]:
    """Map "1.0" to "1" if every label is an integer. Among labels such as "1.0" and "1.10", nothing changes.

    Args:
        names: All labels of a dataset.

    Returns:
        The normalized form of each distinct label.
    """
    names = set(names)
    are_integers = all(map(_INTEGER_PATTERN.fullmatch, names))
    return {name: name.partition(".")[0] if are_integers else name for name in names}


def _add_row_error(table: Table, row_index: int, cause: str) -> None:
    message = f"{table.origins[row_index]}, column {table.find_column('label')!r}: {cause}"
    table.row_errors.setdefault(row_index, message)


def _find_indicator_columns(table: Table) -> list[str]:
    """Return the columns of `--columns label=a,b` or, if there is no label column, two or more boolean columns."""
    label_option = table.options.columns.get("label") or table.options.default_columns.get("label", "")
    if "," in label_option:
        matches = [match_field_names(name, table.columns) for name in label_option.split(",")]
        if all(matches):
            return [names[0] for names in matches]
    if table.find_column("label"):
        return []
    input_columns = set(map(table.find_column, ("id", *DOCUMENT_FIELDS)))
    other_columns = [name for name in table.columns if name not in input_columns]
    indicator_columns = [name for name in other_columns if _is_indicator_column(table.get_cells(name))]
    return indicator_columns if len(indicator_columns) > 1 else []


def _parse_indicator_cell(cell: Any) -> int | None:
    return None if is_missing(cell) else parse_boolean_cell(cell)


def _is_indicator_column(cells: list[Any]) -> bool:
    """Return whether every cell is boolean or missing, and at least one is true."""
    try:
        values = list(map(_parse_indicator_cell, cells))
    except ValueError:
        return False
    return any(values)


def _read_indicator_columns(table: Table, column_names: list[str]) -> list[list[str]]:
    if "label" not in table.options.columns:
        logger.warning(
            "%s: reading each of %s as a label. To choose, pass --columns label=A,B", table.name, column_names
        )
    columns = [table.read_column(name, _parse_indicator_cell) for name in column_names]
    rows = list(zip(*columns, strict=True))
    if any(0 in column for column in columns):  # otherwise this table writes 0 as an empty cell
        for row_index, row in enumerate(rows):
            if all(value is None for value in row):
                table.row_errors.setdefault(row_index, f"{table.origins[row_index]}: every label column is empty")
    return [list(compress(column_names, row)) or [_NO_LABEL] for row in rows]


def _read_class_names(table: Table) -> list[list[str]]:
    """Return the names in a `ClassLabel` column, which are never parsed."""

    def to_name_list(cell: Any) -> list[str]:
        names = cell if isinstance(cell, list) else [cell]
        return [name for name in names if name is not None]

    return table.read_column("label", to_name_list)


def _parse_labels(table: Table) -> list[list[str]]:
    rows = [row or [] for row in table.read_column("label", _parse_label_cell)]
    is_explicit_list = table.read_column("label", _is_explicit_list)
    rows = _decode_multi_hot_vectors(table, rows)
    rows = _split_doccano_labels(rows, is_explicit_list)
    _report_ambiguous_labels(table, rows, is_explicit_list)
    return rows


def _is_explicit_list(cell: Any) -> bool:
    """Return whether `cell` delimits its labels itself, so that each item is exactly one label."""
    if not isinstance(cell, str):
        return True
    text = cell.strip()
    return (text.startswith("[") and text.endswith("]")) or bool(_COLLECTION_PATTERN.fullmatch(text))


def _parse_label_cell(cell: Any) -> list[str]:
    """Return the labels in a list cell, a tuple, a set, or Label Studio's `{"choices": [...]}`."""
    if isinstance(cell, str) and _COLLECTION_PATTERN.fullmatch(cell.strip()):
        cell = _parse_collection_literal(cell.strip())
    if isinstance(cell, dict):
        if cell.keys() != {"choices"}:
            raise ValueError(f'expected a label, a list or {{"choices": [...]}}, found the keys {list(cell)}')
        cell = cell["choices"] if isinstance(cell["choices"], list) else [cell["choices"]]
    return list(map(parse_name_cell, parse_list_cell(cell)))


def _parse_collection_literal(text: str) -> list[Any] | dict[Any, Any]:
    with suppress(json.JSONDecodeError):
        return json.loads(text, parse_float=str)
    try:
        value = literal_eval(text.removeprefix("c"))
    except SyntaxError, ValueError, TypeError:
        raise ValueError(f'{text!r:.100} is not a list. Write ["a", "b"] or a|b') from None
    if isinstance(value, set):
        return sorted(value, key=str)
    if isinstance(value, dict):
        return value
    return list(value) if isinstance(value, tuple) else [value]


def _is_multi_hot(rows: list[list[str]]) -> bool:
    """Return whether `rows` are multi-hot vectors, and not lists of the classes "0" and "1".

    As lists of classes, such rows would all have the same length above 1, or one of them would repeat a class.
    """
    widths = set(map(len, rows))
    is_binary = all(text in _BIT_BY_TEXT for row in rows for text in row)
    return is_binary and min(widths, default=0) > 1 and (len(widths) == 1 or max(widths) > 2)


def _decode_multi_hot_vector(vector: list[str]) -> list[str]:
    return [str(index) for index, text in enumerate(vector) if _BIT_BY_TEXT[text]] or [_NO_LABEL]


def _decode_multi_hot_vectors(table: Table, rows: list[list[str]]) -> list[list[str]]:
    """Return the indices of each row's ones if `rows` are multi-hot vectors, and otherwise `rows`."""
    non_empty_rows = list(filter(None, rows))
    if not _is_multi_hot(non_empty_rows):
        return rows
    width = len(non_empty_rows[0])
    for row_index, row in enumerate(rows):
        if row and len(row) != width:
            _add_row_error(table, row_index, f"a multi-hot vector of length {len(row)}, but the first has {width}")
    return [_decode_multi_hot_vector(row) if row else [] for row in rows]


def _split_label(name: str, separator_pattern: str) -> list[str]:
    return [part.strip() for part in re.split(separator_pattern, name) if part.strip()]


def _find_joined_labels(names: Collection[str], separator_pattern: str) -> dict[str, list[str]]:
    """Return the parts of each name that consists of two or more other labels, joined by `separator_pattern`.

    A part is a label if it is in `names`. Unless the separator is whitespace, it also is one if it occurs at different
    positions, as in `a#b` and `b#a`, which the levels of a hierarchy such as `animal/dog` do not.
    """
    parts_by_name = {}
    for name in names:
        parts = _split_label(name, separator_pattern)
        if len(parts) > 1:
            parts_by_name[name] = parts
    labels = set(names)
    if separator_pattern != _WHITESPACE_SEPARATOR:
        positions_by_part = defaultdict(set)
        for parts in parts_by_name.values():
            for position, part in enumerate(parts):
                positions_by_part[part].add(position)
        labels |= {part for part, positions in positions_by_part.items() if len(positions) > 1}
    return {name: parts for name, parts in parts_by_name.items() if labels.issuperset(parts)}


def _split_doccano_labels(rows: list[list[str]], is_explicit_list: list[bool]) -> list[list[str]]:
    """Return `rows` with doccano's `a#b` split, if some such label consists of other labels. `C#` is never split."""
    names = {name for row in rows for name in row}
    if not _find_joined_labels(names, _DOCCANO_SEPARATOR):
        return rows

    def split_row(row: list[str]) -> list[str]:
        labels = []
        for name in row:
            parts = [part.strip() for part in name.split(_DOCCANO_SEPARATOR)]
            labels += parts if all(parts) else [name]
        return labels

    return [row if is_explicit else split_row(row) for row, is_explicit in zip(rows, is_explicit_list, strict=True)]


def _report_ambiguous_labels(table: Table, rows: list[list[str]], is_explicit_list: list[bool]) -> None:
    """Record a row error for each label that may be a missing value or several labels, unless it is inside a list."""
    names = {name for row in rows for name in row}
    cause_by_name = {
        name: f'{name!r} usually denotes a missing value. Label or remove this row, or write ["{name}"] '
        "for a class of that name"
        for name in names & _MISSING_VALUE_MARKERS
    }
    for separator_pattern in _SEPARATOR_PATTERNS:
        for name, parts in _find_joined_labels(names, separator_pattern).items():
            hint = f'Write {"|".join(parts)} for several, or ["{name}"] for one'
            cause_by_name.setdefault(name, f"{name!r} may be one label or several. {hint}")
    for row_index, (row, is_explicit) in enumerate(zip(rows, is_explicit_list, strict=True)):
        for name in row:
            if name in cause_by_name and not is_explicit:
                _add_row_error(table, row_index, cause_by_name[name])
