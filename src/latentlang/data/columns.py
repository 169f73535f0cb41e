"""Parsers for table cells, and column operations on a `Dataset` that do not decode images."""

import io
import json
import re
import uuid
from ast import literal_eval
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any
from unicodedata import normalize
from zlib import crc32

import datasets
import numpy as np
import pyarrow as pa
from PIL import Image

from latentlang.utils.hashing import hash_content
from latentlang.utils.validation import add_error_context, is_missing

from .dataset_loading import read_referenced_image

type ImageCell = dict[str, Any]  # the storage format of `datasets.Image`: {"bytes": ..., "path": ...}

_BOOLEAN_WORDS = {"true": 1, "yes": 1, "y": 1, "false": 0, "no": 0, "n": 0}
_LIST_ITEM_PATTERN = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[\d.]++"""  # a quoted string or a number
_LIST_PATTERN = rf"\[\s*(?:(?:{_LIST_ITEM_PATTERN})(?:\s*,\s*|\s+|(?=\])))*+\]"
_NULL_PATTERN = re.compile(r"\s*(nan|null|none|n/?a)\s*", re.IGNORECASE)  # how data frames write a missing value
_UNHASHED_COLUMNS = {"origin", "support_scenes"}
_FINGERPRINT_BATCH_SIZE = 1000  # affects the fingerprint, since each batch is serialized by column


def parse_text_cell(cell: Any) -> str:
    """Convert a scalar cell to text.

    Args:
        cell: A string, a number or a missing value.

    Returns:
        The text without surrounding whitespace, or "" for a missing value.
    """
    if isinstance(cell, list | dict | bytes):
        raise ValueError(f"expected text, found a {type(cell).__name__}")
    text = "" if is_missing(cell) else str(cell).strip()
    text.encode()  # a lone surrogate from a JSON escape raises here, where its row is known, and not in a tokenizer
    return text


def parse_boolean_cell(cell: Any) -> int:
    """Convert a cell to a binary label.

    Args:
        cell: A number that equals 0 or 1, or one of true, false, yes, no, y and n, in any case.

    Returns:
        0 or 1.
    """
    text = str(cell).strip().lower()
    if text in _BOOLEAN_WORDS:
        return _BOOLEAN_WORDS[text]
    with suppress(ValueError):
        if float(text) in (0, 1):
            return int(float(text))
    raise ValueError(f"{cell!r} is not one of 0, 1, true, false, yes, no")


def _parse_list_literal(text: str) -> list[Any]:
    """Return the items of a JSON array, or of the repr of a list or a NumPy array. Floats stay strings."""
    with suppress(json.JSONDecodeError):
        return json.loads(text, parse_float=str)
    if re.fullmatch(_LIST_PATTERN, text):
        with suppress(SyntaxError):
            return [literal_eval(item) if item[0] in "'\"" else item for item in re.findall(_LIST_ITEM_PATTERN, text)]
    raise ValueError(f'{text!r:.100} is not a list. Write ["a", "b"] or a|b')


def parse_list_cell(cell: Any) -> list[Any]:
    """Convert a cell to a list.

    Args:
        cell: A list, a scalar, or a string such as `["a", "b"]`, `['a' 'b']` or `a|b`.

    Returns:
        The items that are not missing values.
    """
    if isinstance(cell, str):
        text = cell.strip()
        if text.startswith("[") and text.endswith("]"):
            items = _parse_list_literal(text)
        else:
            items = [part.strip() for part in text.split("|")]
    else:
        items = cell if isinstance(cell, list) else [cell]
    return [item for item in items if not is_missing(item)]


def _normalize_separators(file_name: str) -> str:
    return file_name.strip().replace("\\", "/")


def resolve_file(directory: Path, file_name: str) -> Path | None:
    """Find a file whose path may differ from `file_name` in its separators and Unicode normalization.

    Typed names are NFC and names from macOS are NFD. One path may mix both, so each component is resolved separately.

    Args:
        directory: The base directory of a relative `file_name`.
        file_name: The path as a table spells it.

    Returns:
        The existing file, or `None`.
    """
    file_name = _normalize_separators(file_name)
    path = directory / file_name
    if path.is_file():
        return path
    path = directory
    for component in Path(file_name).parts:
        candidates = [path / component, path / normalize("NFC", component), path / normalize("NFD", component)]
        path = next(filter(Path.exists, candidates), candidates[0])
    return path if path.is_file() else None


def make_file_cell(path: Path) -> ImageCell:
    """Create an image cell that references a file.

    Args:
        path: The image file.

    Returns:
        A cell with the absolute path and no bytes.
    """
    return {"bytes": None, "path": str(path.absolute())}


def encode_png_cell(pixels: np.ndarray) -> ImageCell:
    """Create an image cell that embeds a PNG.

    Args:
        pixels: A uint8 array of shape `(height, width, 3)`.

    Returns:
        A cell with the encoded bytes and no path.
    """
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=3)
    return {"bytes": buffer.getvalue(), "path": None}


def parse_image_cell(cell: Any, directory: Path) -> ImageCell:
    """Convert a cell to an image cell, without decoding the image.

    Args:
        cell: Encoded bytes, a path, or a dict with "bytes" or "path".
        directory: The base directory of relative paths.

    Returns:
        A cell with either the encoded bytes or the absolute path of an existing file.
    """
    if isinstance(cell, bytes):
        cell = {"bytes": cell}
    if isinstance(cell, dict) and cell.get("bytes"):
        return {"bytes": cell["bytes"], "path": None}
    file_name = cell.get("path") if isinstance(cell, dict) else cell
    if is_missing(file_name):
        raise ValueError("expected an image or its path")
    if not isinstance(file_name, str):
        raise ValueError(f"expected an image or its path, found {file_name!r:.60}")
    with add_error_context(file_name[:100]):
        if content := read_referenced_image(file_name):
            return {"bytes": content, "path": None}
    if path := resolve_file(directory, file_name):
        return make_file_cell(path)
    file_name = _normalize_separators(file_name)
    hint = "" if "/" in file_name else ". If the images are in another directory, pass it as --image_folder"
    raise ValueError(f"there is no image file {directory / file_name}{hint}")


def parse_image_list_cell(cell: Any, directory: Path) -> list[ImageCell]:
    """Convert a cell to a list of image cells.

    Args:
        cell: Any input of `parse_list_cell` whose items are images. "nan", "null", "none" and "n/a" mean no image.
        directory: The base directory of relative paths.

    Returns:
        One cell for each image.
    """
    if isinstance(cell, str) and _NULL_PATTERN.fullmatch(cell):
        return []
    return [parse_image_cell(item, directory) for item in parse_list_cell(cell)]


def build_dataset(columns: dict[str, Any], features: dict[str, Any]) -> datasets.Dataset:
    """Build a dataset as `Dataset.from_dict` does, but without encoding and hashing every cell.

    Args:
        columns: Lists or Arrow arrays by column name, with cells in their storage format.
        features: The feature of every column. Entries for absent columns are ignored.

    Returns:
        An in-memory dataset with a random `datasets` fingerprint.
    """
    column_features = datasets.Features({name: features[name] for name in columns})
    table = pa.table(columns, schema=column_features.arrow_schema)
    return datasets.Dataset(table, datasets.DatasetInfo(features=column_features), fingerprint=uuid.uuid4().hex)


def concatenate_datasets(parts: list[datasets.Dataset]) -> datasets.Dataset:
    """Concatenate datasets by row.

    Args:
        parts: One or more datasets with the same features.

    Returns:
        The concatenation. A single part is returned as is.
    """
    return parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)


def replace_columns(dataset: datasets.Dataset, changes: dict[str, Any], features: dict[str, Any]) -> datasets.Dataset:
    """Replace or add columns.

    Args:
        dataset: The dataset, which is not modified.
        changes: Lists or Arrow arrays by column name.
        features: The feature of every column of the result.

    Returns:
        A new dataset.
    """
    table = dataset.with_format("arrow")[:]
    columns = dict(zip(table.column_names, table.columns, strict=True))
    return build_dataset(columns | changes, features)


def get_arrow_column(dataset: datasets.Dataset, name: str) -> pa.ChunkedArray:
    """Get a column in Arrow format.

    Args:
        dataset: Any dataset.
        name: The column name.

    Returns:
        The column, in the dataset's current row order.
    """
    return dataset.with_format("arrow")[name]


def get_column_values(dataset: datasets.Dataset, name: str) -> list[Any]:
    """Get a column as Python values.

    Args:
        dataset: Any dataset.
        name: The column name.

    Returns:
        One value for each row. Images are undecoded `ImageCell`s.
    """
    return get_arrow_column(dataset, name).to_pylist()


def compute_dataset_fingerprint(dataset: datasets.Dataset) -> str:
    """Hash the cells of a dataset, and the content of the image files that they reference.

    Args:
        dataset: Episodes or documents. The columns `origin` and `support_scenes` are ignored.

    Returns:
        16 hexadecimal digits.
    """
    hash_file_once = cache(hash_content)  # many episodes reference the same file

    def replace_bytes_with_checksums(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(replace_bytes_with_checksums, cell))
        if isinstance(cell, dict) and "bytes" in cell:
            return crc32(cell["bytes"] or hash_file_once(cell["path"]) or b"")
        return crc32(cell) if isinstance(cell, bytes) else cell

    digest = sha256()
    hashed_columns = dataset.remove_columns(set(dataset.column_names) & _UNHASHED_COLUMNS)
    for batch in hashed_columns.with_format("arrow").iter(_FINGERPRINT_BATCH_SIZE):
        columns = list(batch.to_pydict().values())
        digest.update(json.dumps(replace_bytes_with_checksums(columns)).encode())
    return digest.hexdigest()[:16]
