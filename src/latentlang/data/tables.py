"""The `Table` class, and its readers for Parquet, JSON, CSV and spreadsheet files."""

import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError

from latentlang.utils.validation import (
    FIELD_ALIASES,
    format_errors,
    is_missing,
    match_field_names,
    normalize_field_name,
)

from .dataset_loading import get_item_feature
from .table_writing import NumberLiteral

logger = logging.getLogger(__name__)

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
TABLE_SUFFIXES = (".parquet", *_JSON_SUFFIXES, ".csv", ".tsv", *_SPREADSHEET_SUFFIXES)
_OPENER_BY_COMPRESSION_SUFFIX: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_CSV_DELIMITERS = ",;\t"
_MAX_HEADER_SEARCH_ROWS = 20
_MAX_TEXT_BYTES = 2**32
_READ_BLOCK_BYTES = 2**24
_JSON_DECODER = json.JSONDecoder(parse_float=NumberLiteral)

type _RowOrError = Sequence[Any] | csv.Error


@dataclass(frozen=True)
class TableOptions:
    """User settings for reading tables.

    Args:
        columns: The file's name for each standard column name, from `--columns`. Each must exist in the file.
        image_folder: The base directory of relative image paths. By default, the directory of the table.
        default_columns: The `columns` that a model was trained with. Each is used only if it exists in the file.
        encoding: The encoding of text files. By default it is detected.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    image_folder: str | Path | None = None
    default_columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None

    def validate(self, expected_columns: Collection[str]) -> None:
        """Raise an error for an unknown column name, a missing image directory or an unknown encoding.

        Args:
            expected_columns: The standard column names of the task.
        """
        if unknown_names := set(self.columns) - set(expected_columns):
            choices = ", ".join(expected_columns)
            raise ValueError(f"--columns: {min(unknown_names)!r} is not a standard column name. Choose from: {choices}")
        if self.image_folder and not Path(self.image_folder).is_dir():
            raise FileNotFoundError(f"--image_folder: there is no directory {self.image_folder}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError, UnicodeError:
            raise ValueError(f"--encoding: {self.encoding!r} is not an encoding, such as utf-8 or cp1252") from None

    def get_header_names(self, expected_columns: Collection[str]) -> set[str]:
        """Get the column names by which a header row is recognized.

        Args:
            expected_columns: The standard column names of the task.

        Returns:
            Those names, their aliases and the mapped names, all normalized.
        """
        aliases = [alias for name in expected_columns for alias in FIELD_ALIASES.get(name, ())]
        names = [*expected_columns, *aliases, *self.default_columns.values(), *self.columns.values()]
        return set(map(normalize_field_name, names))


@dataclass
class Table:
    """Named columns of unparsed cells, with the source location and the first error of each row.

    Args:
        name: The name of the table in error messages.
        image_directory: The base directory of relative image paths.
        origins: The location of each row, such as "train.csv, row 12".
        columns: Lists or Arrow arrays, by the column names in the file.
        options: The user's settings, which map standard column names to those in the file.
        row_errors: The error message of each invalid row, by row index.
        class_label_columns: The `ClassLabel` columns, whose indices have been replaced by class names.
    """

    name: str
    image_directory: Path
    origins: list[str]
    columns: Mapping[str, Any]
    options: TableOptions = field(default_factory=TableOptions)
    row_errors: dict[int, str] = field(default_factory=dict)
    class_label_columns: set[str] = field(default_factory=set)

    @classmethod
    def from_dataset(cls, dataset: datasets.Dataset, name: str) -> Table:
        """Wrap a dataset, without decoding its images.

        Args:
            dataset: Any dataset.
            name: The name of the table in error messages.

        Returns:
            A table whose image paths are relative to the working directory.
        """
        arrow_table = dataset.with_format("arrow")[:]
        columns = dict(zip(arrow_table.column_names, arrow_table.columns, strict=True))
        class_label_columns = set()
        for column_name, feature in dataset.features.items():
            item_feature = get_item_feature(feature)
            if isinstance(item_feature, datasets.ClassLabel):
                columns[column_name] = _decode_class_labels(columns[column_name].to_pylist(), item_feature.names)
                class_label_columns.add(column_name)
        origins = [f"{name}, row {row_index + 1}" for row_index in range(len(dataset))]
        return cls(name, Path(), origins, columns, class_label_columns=class_label_columns)

    def find_column(self, standard_name: str) -> str | None:
        """Resolve a standard column name, through `options` and the aliases, ignoring case.

        Args:
            standard_name: A name such as "text" or "label".

        Returns:
            The column's name in the file, or `None` if there is no such column.

        Raises:
            ValueError: If several columns match, or if `options.columns` maps it to a column that does not exist.
        """
        explicit_name = self.options.columns.get(standard_name)
        default_name = self.options.default_columns.get(standard_name)
        matches = match_field_names(explicit_name or default_name or standard_name, self.columns)
        if not matches and explicit_name:
            raise self.make_missing_column_error(explicit_name)
        matches = matches or match_field_names(standard_name, self.columns)
        if len(matches) > 1:
            raise ValueError(f"{self.name}: the columns {matches} differ only in case or spaces. Rename one")
        return matches[0] if matches else None

    def make_missing_column_error(self, column_name: str) -> ValueError:
        """Create the error for a required column that does not exist.

        Args:
            column_name: The missing column.

        Returns:
            An error that lists the existing columns.
        """
        return ValueError(
            f"{self.name}: there is no column {column_name!r}. The columns are: {', '.join(map(str, self.columns))}. "
            "To use one under another name, pass --columns NAME=COLUMN"
        )

    def get_cells(self, column_name: str, rows: slice = slice(None)) -> list[Any]:
        """Get the unparsed cells of a column.

        Args:
            column_name: The column's name in the file.
            rows: The rows to return.

        Returns:
            Python values.
        """
        cells = self.columns[column_name][rows]
        return cells if isinstance(cells, list) else cells.to_pylist()

    def read_column(self, standard_name: str, parse_cell: Callable[[Any], Any], required: bool = True) -> list[Any]:
        """Parse every cell of a column, and record each failure in `row_errors`.

        Args:
            standard_name: The column, as for `find_column`.
            parse_cell: Converts one cell, or raises `ValueError` or `OSError`.
            required: Whether a missing column is an error. Otherwise it is parsed as a column of `None`.

        Returns:
            The parsed value of each row, or `None` where parsing failed.
        """
        column_name = self.find_column(standard_name)
        if column_name is None and required:
            raise self.make_missing_column_error(standard_name)
        cells = [None] * len(self.origins) if column_name is None else self.get_cells(column_name)
        values = []
        for row_index, cell in enumerate(cells):
            try:
                values.append(parse_cell(cell))
            except (ValueError, OSError, RecursionError) as error:
                values.append(None)
                message = f"{self.origins[row_index]}, column {column_name!r}: {error!s:.300}"
                self.row_errors.setdefault(row_index, message)
        return values

    @staticmethod
    def to_rows(columns: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
        """Transpose columns into rows.

        Args:
            columns: Lists of equal length, by column name.

        Returns:
            One dict for each row.
        """
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def raise_row_errors(self) -> None:
        """Raise one `ValueError` that lists the `row_errors` in row order, if there are any."""
        if self.row_errors:
            raise ValueError(format_errors([self.row_errors[row_index] for row_index in sorted(self.row_errors)]))


def _decode_class_labels(cell: Any, class_names: list[str]) -> Any:
    """Return `cell` with each class index replaced by its name, and each negative index by `None`."""
    if isinstance(cell, list):
        return [_decode_class_labels(item, class_names) for item in cell]
    return None if cell is None or cell < 0 else class_names[cell]


def shorten_path(path: Path) -> str:
    """Shorten a path for the `origin` column, which may be pushed to the Hub with its dataset.

    Args:
        path: A file or directory.

    Returns:
        The last two components of the absolute path.
    """
    return "/".join(path.absolute().parts[-2:])


def split_table_name(path: Path) -> tuple[str, str]:
    """Split a file name into its stem and format suffix, ignoring a compression suffix.

    Args:
        path: A file such as `Train.JSONL.gz`.

    Returns:
        The stem and the lowercase suffix, such as `("Train", ".jsonl")`.
    """
    if path.suffix.lower() in _OPENER_BY_COMPRESSION_SUFFIX:
        path = path.with_suffix("")
    return path.stem, path.suffix.lower()


def read_table(
    path: Path, expected_columns: Collection[str], options: TableOptions, suffix: str | None = None
) -> Table:
    """Read one file as a table.

    Args:
        path: A file with one of `TABLE_SUFFIXES`. A text file may be compressed.
        expected_columns: The standard column names of the task, which identify the header row.
        options: The user's settings.
        suffix: Overrides the file's suffix in selecting the format.

    Returns:
        A table with at least one row. Malformed rows are recorded in its `row_errors`.
    """
    suffix = suffix or split_table_name(path)[1]
    if suffix not in TABLE_SUFFIXES:
        raise ValueError(f"{path}: cannot read this file type. Use one of: {', '.join(TABLE_SUFFIXES)}")
    header_names = options.get_header_names(expected_columns)
    try:
        if suffix == ".parquet":
            table = Table.from_dataset(datasets.Dataset(pq.read_table(path), fingerprint="file"), shorten_path(path))
        elif suffix in _SPREADSHEET_SUFFIXES:
            table = _read_spreadsheet(path, header_names)
        elif suffix in _JSON_SUFFIXES:
            table = _parse_json_table(path, _read_lines(path, options.encoding), suffix)
        else:
            table = _parse_csv_table(path, _read_lines(path, options.encoding), header_names)
    except (pa.ArrowInvalid, CalamineError, EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path}: the file is corrupt, or is not a {suffix} file ({error})") from None
    if not table.origins:
        raise ValueError(f"{path}: the file has no rows")
    table.options = options
    table.image_directory = Path(options.image_folder or path.parent)
    return table


def _read_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the decompressed and decoded lines of `path`, with their line endings and without any BOM."""
    open_file = _OPENER_BY_COMPRESSION_SUFFIX.get(path.suffix.lower(), open)
    max_block_count = 1 + _MAX_TEXT_BYTES // _READ_BLOCK_BYTES
    with open_file(path, "rb") as file:
        blocks = iter(lambda: file.read(_READ_BLOCK_BYTES), b"")
        content = b"".join(islice(blocks, max_block_count))
    if len(content) > _MAX_TEXT_BYTES:
        raise ValueError(f"{path}: its text exceeds the limit of 4 GiB. Split it into several files")
    encoding = encoding or _detect_encoding(path, content)
    try:
        return [line.removeprefix("\ufeff") for line in io.TextIOWrapper(io.BytesIO(content), encoding, newline="")]
    except UnicodeError as error:
        raise ValueError(f"{path}: the file is not {encoding} ({error}). Set its encoding with --encoding") from None


def _detect_encoding(path: Path, content: bytes) -> str:
    # With legacy encodings allowed, chardet reports Mac Roman for English text that has one curly quote.
    encoding = chardet.detect(
        content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=max(1, len(content)), prefer_superset=True
    )["encoding"]
    if encoding is None:
        raise ValueError(f"{path}: the file is not text in any common encoding. Set its encoding with --encoding")
    if not (content.isascii() or encoding.lower().startswith("utf")):
        logger.warning("%s: read as %s. If that is wrong, set its encoding with --encoding", path, encoding)
    return encoding


def _parse_json_document(text: str) -> list[Any]:
    """Return the rows of an array, of an object of columns, or of either under a single key such as "data"."""
    document = _JSON_DECODER.decode(text)
    if isinstance(document, dict) and len(document) == 1:
        [document] = document.values()
    return document if isinstance(document, list) else pandas.DataFrame(document, dtype=object).to_dict("records")


def _iter_json_rows(lines: list[str], suffix: str) -> Iterator[tuple[int, Any]]:
    """Yield each row's number, and its value or the exception from parsing it."""
    if suffix == ".json":
        with suppress(ValueError, RecursionError):  # a .json file may contain JSON Lines
            yield from enumerate(_parse_json_document("".join(lines)), 1)
            return
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield line_number, _JSON_DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield line_number, error


def _parse_json_table(path: Path, lines: list[str], suffix: str) -> Table:
    short_path = shorten_path(path)
    rows: list[dict[str, Any]] = []
    origins, row_errors = [], {}
    for row_number, row in _iter_json_rows(lines, suffix):
        origins.append(f"{short_path}, row {row_number}")
        if not isinstance(row, dict):
            cause = getattr(row, "msg", "expected one JSON object for each row")
            row_errors[len(rows)] = f"{origins[-1]}: malformed JSON ({cause})"
            row = {}
        rows.append(row)
    if row_errors and not any(rows):
        raise ValueError(f"{row_errors[0]}. JSON Lines has one complete object on each line")
    return Table(str(path), path.parent, origins, _collect_json_columns(rows), row_errors=row_errors)


def _collect_json_columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the columns of `rows`. Keys that differ only in case are merged, unless one row has several of them."""
    keys_by_normalized_name = defaultdict(list)
    for key in dict.fromkeys(key for row in rows for key in row):
        keys_by_normalized_name[normalize_field_name(key)].append(key)
    columns: dict[str, list[Any]] = {}
    for keys in keys_by_normalized_name.values():
        if len(keys) == 1 or any(len(row.keys() & keys) > 1 for row in rows):
            for key in keys:
                columns[key] = [row.get(key) for row in rows]
        else:
            columns[keys[0]] = [_get_first_value(row, keys) for row in rows]
    return columns


def _get_first_value(row: dict[str, Any], keys: list[str]) -> Any:
    return next((row[key] for key in keys if key in row), None)


class _HeaderCandidate(NamedTuple):
    """A row that may be the header. A greater tuple is a more likely header."""

    match_count: int  # of cells that are expected column names
    position_score: int  # prefers earlier rows. It is 0 without matches, so that the widest row then ranks first
    width: int
    row_index: int


def _find_header(rows: Iterable[_RowOrError], header_names: set[str]) -> _HeaderCandidate:
    candidates = [_HeaderCandidate(0, 0, 0, 0)]
    with suppress(csv.Error):
        for row_index, cells in enumerate(islice(rows, _MAX_HEADER_SEARCH_ROWS)):
            names = [] if isinstance(cells, csv.Error) else list(filter(None, map(normalize_field_name, cells)))
            match_count = len(header_names.intersection(names))
            candidates.append(_HeaderCandidate(match_count, -row_index if match_count else 0, len(names), row_index))
    return max(candidates, key=attrgetter("match_count", "position_score", "width"))  # ties go to the first row


def _read_spreadsheet(path: Path, header_names: set[str]) -> Table:
    frames = pandas.read_excel(path, None, header=None, dtype=object, keep_default_na=False, engine="calamine")
    rows_by_sheet = {sheet: frame.to_numpy().tolist() for sheet, frame in frames.items()}
    header_by_sheet = {sheet: _find_header(rows, header_names) for sheet, rows in rows_by_sheet.items()}
    best_sheet = max(header_by_sheet, key=header_by_sheet.__getitem__)
    best_header = header_by_sheet.pop(best_sheet)
    for sheet, header in header_by_sheet.items():
        if header.match_count == best_header.match_count > 0:
            raise ValueError(
                f"{path}: the sheets {best_sheet!r} and {sheet!r} both contain a table. Save each as a separate file"
            )
    return _build_table(path, iter(rows_by_sheet[best_sheet]), best_header.row_index, header_names)


def _split_tsv_line(line: str) -> list[str]:
    """Return the cells of one TSV row. An unbalanced quotation mark is plain text, and never joins two lines."""
    try:
        return next(csv.reader([line], delimiter="\t", strict=True), [])
    except csv.Error:
        return line.rstrip("\r\n").split("\t")


def _iter_csv_rows(lines: Sequence[str], delimiter: str) -> Iterator[_RowOrError]:
    """Yield each row, or its error. An error that spans several lines is raised, since it has consumed other rows."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while reader.line_num < len(lines):
        previous_line_number = reader.line_num
        try:
            yield next(reader)
        except csv.Error as error:
            if reader.line_num > previous_line_number + 1:
                raise
            yield error


@contextmanager
def _disable_csv_field_limit() -> Iterator[None]:
    """Allow cells of any size. The limit is global to the process, so it is restored on exit."""
    previous_limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


@_disable_csv_field_limit()
def _parse_csv_table(path: Path, lines: list[str], header_names: set[str]) -> Table:
    """Return the table for the delimiter that gives the best header.

    pandas pads a short row silently and cannot report its number. The sniffers of DuckDB and CleverCSV take a title
    row for the header, since they do not know `header_names`.
    """
    header_by_delimiter = {
        delimiter: _find_header(_iter_csv_rows(lines, delimiter), header_names) for delimiter in _CSV_DELIMITERS
    }
    delimiter = max(header_by_delimiter, key=header_by_delimiter.__getitem__)
    header_index = header_by_delimiter[delimiter].row_index
    rows = _iter_csv_rows(lines, delimiter)
    if delimiter == "\t":
        tab_counts = {line.count("\t") for line in lines[header_index:] if line.strip()}
        if len(tab_counts) == 1:  # every line is a complete row
            rows = map(_split_tsv_line, lines)
    return _build_table(path, rows, header_index, header_names)


def _build_table(path: Path, reader: Iterator[_RowOrError], header_index: int, header_names: set[str]) -> Table:
    """Return the table whose header is row `header_index` of `reader`. Empty rows are skipped."""
    short_path = shorten_path(path)
    rows: list[list[Any]] = []
    origins, row_errors = [], {}
    row_number = header_index + 1
    try:
        header_cells = next(islice(reader, header_index, None), [])
        if isinstance(header_cells, csv.Error):
            raise ValueError(f"{path}, row {row_number}: malformed CSV ({header_cells})")
        header = [str(cell).strip() for cell in header_cells]
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        for cells in reader:
            row_number += 1
            origin = f"{short_path}, row {row_number}"
            if isinstance(cells, csv.Error):
                row_errors[len(rows)] = f"{origin}: malformed CSV ({cells})"
                cells = []
            elif all(map(is_missing, cells)):
                continue
            elif len(cells) < width or not all(map(is_missing, cells[len(header) :])):
                row_errors[len(rows)] = f"{origin}: {len(cells)} cells, but the header has {width}"
            origins.append(origin)
            padding = [""] * (len(header) - len(cells))
            rows.append([*cells, *padding])
    except csv.Error as error:
        raise ValueError(f"{path}, row {row_number + 1}: malformed CSV ({error})") from None
    for name in header:
        if normalize_field_name(name) in header_names and header.count(name) > 1:
            raise ValueError(f"{path}: the column {name!r} appears twice")
    return Table(str(path), path.parent, origins, _collect_columns(header, rows), row_errors=row_errors)


def _collect_columns(header: list[str], rows: list[list[Any]]) -> dict[str, list[Any]]:
    """Return the columns of `rows`. Unnamed and duplicate ones get a name, so that `predict --output` keeps them."""
    columns = {}
    previous_names = set()
    for index, name in enumerate(header):
        cells = [row[index] for row in rows]
        if not name and all(map(is_missing, cells)):
            continue
        name = name or f"Unnamed: {index}"  # as in pandas
        columns[f"{name} {index + 1}" if name in previous_names else name] = cells
        previous_names.add(name)
    return columns
