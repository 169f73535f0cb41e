"""Loading, validation and splitting of document datasets, which all have the columns of `DOCUMENT_FEATURES`."""

import logging
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentlang.utils.validation import DOCUMENT_FIELDS

from .columns import build_dataset, concatenate_datasets, get_arrow_column, parse_image_list_cell, parse_text_cell
from .deduplication import compute_signatures, format_duplicate_value_hint
from .labels import find_label_columns, has_labels, parse_name_cell, read_labels
from .shinra import SHINRA_FEATURES, build_cached_shinra
from .splits import DataSource, format_source, hash_text, parse_source_paths, read_splits, split_by_keys
from .tables import Table, TableOptions

logger = logging.getLogger(__name__)

DOCUMENT_COLUMNS = ("id", *DOCUMENT_FIELDS, "label")
DOCUMENT_FEATURES = {**SHINRA_FEATURES, "origin": datasets.Value("string")}
_TEXT_CHUNK_SIZE = 1000


def load_documents(
    source: DataSource,
    columns: Mapping[str, str] | None = None,
    split: bool = True,
    image_folder: str | Path | None = None,
    encoding: str | None = None,
) -> datasets.DatasetDict:
    """Load labeled documents.

    Args:
        source: One or more files, a directory, or a Hub id.
        columns: The file's name for each standard column name, such as `{"text": "body"}`.
        split: Whether data without a held-out split is split about 80/10/10.
        image_folder: The base directory of relative image paths. By default, the directory of each table.
        encoding: The encoding of text files. By default it is detected.

    Returns:
        The splits, with the columns `id`, `title`, `text`, `images`, `label` (a list) and `origin`.
    """
    splits, is_unsplit = read_documents(source, TableOptions(columns or {}, image_folder, encoding=encoding))
    if split and is_unsplit:
        [documents] = splits.values()
        splits = split_documents(documents, format_source(source))
    return datasets.DatasetDict(splits)


def read_documents(
    source: DataSource, options: TableOptions, needs_images: bool = False, fill_ids: bool = True
) -> tuple[dict[str, datasets.Dataset], bool]:
    """Read the labeled splits of a data source, without creating new splits.

    Args:
        source: One or more files, a directory, or a Hub id.
        options: The user's settings for reading tables.
        needs_images: Whether the column `images` is required.
        fill_ids: Whether a missing `id` becomes the row number. Otherwise it is "".

    Returns:
        The datasets by split name, and whether they are a single collection with no held-out split.
    """
    shinra_directory = build_cached_shinra(parse_source_paths(source)[0])
    split_tables = read_splits(shinra_directory or source, DOCUMENT_COLUMNS, options).drop_unlabeled_splits(has_labels)
    splits = {}
    for split_name, tables in split_tables.tables.items():
        parts = [_build_document_dataset(table, needs_images, fill_ids) for table in tables]
        splits[split_name] = concatenate_datasets(parts)
    return splits, split_tables.is_unsplit


def read_document_inputs(table: Table, needs_images: bool = False, fill_ids: bool = True) -> dict[str, list[Any]]:
    """Parse the columns that prediction needs. Invalid rows are recorded in `table.row_errors`.

    Args:
        table: A table with at least one of the columns `title`, `text` and `images`.
        needs_images: Whether the column `images` is required.
        fill_ids: Whether a missing `id` becomes the row number. Otherwise it is "".

    Returns:
        The values of `id`, `title`, `text` and `images`.
    """
    _validate_input_columns(table, needs_images)
    ids = table.read_column("id", _parse_id_cell, required=False)
    if fill_ids:
        ids = [row_number if value in ("", None) else value for row_number, value in enumerate(ids, 1)]
    parse_images = partial(parse_image_list_cell, directory=table.image_directory)
    return {
        "id": ids,
        "title": table.read_column("title", parse_text_cell, required=False),
        "text": table.read_column("text", parse_text_cell, required=False),
        "images": table.read_column("images", parse_images, required=False),
    }


def _parse_id_cell(cell: Any) -> int | str:
    return cell if type(cell) is int else parse_name_cell(cell)


def _validate_input_columns(table: Table, needs_images: bool) -> None:
    """Raise an error if a required input column is missing, and warn if an unread column may be a missing one."""
    missing_fields = [name for name in DOCUMENT_FIELDS if not table.find_column(name)]
    if not missing_fields:
        return
    if len(missing_fields) == len(DOCUMENT_FIELDS):
        raise table.make_missing_column_error("text")
    if needs_images and "images" in missing_fields:
        error = table.make_missing_column_error("images")
        raise ValueError(f"{error}. This model reads images: leave the cell empty for a document without any")
    input_columns = map(table.find_column, ("id", *DOCUMENT_FIELDS))
    if unread_columns := set(table.columns) - {*input_columns, *find_label_columns(table)}:
        logger.warning(
            "%s has no column %s, and %s is not read. To read one as another, pass --columns NAME=COLUMN",
            table.name,
            " or ".join(missing_fields),
            ", ".join(sorted(unread_columns)),
        )


def _build_document_dataset(table: Table, needs_images: bool = False, fill_ids: bool = True) -> datasets.Dataset:
    columns: dict[str, Any] = read_document_inputs(table, needs_images, fill_ids)
    columns["label"] = read_labels(table)
    columns["origin"] = table.origins
    table.raise_row_errors()
    columns["id"] = list(map(str, columns["id"]))
    # Given `str` objects, Arrow would cache a UTF-8 copy on each of them, and grow a single buffer for the column.
    text_batches = batched(columns["text"], _TEXT_CHUNK_SIZE, strict=False)
    text_chunks = [pa.array(map(str.encode, texts), pa.string()) for texts in text_batches]
    columns["text"] = pa.chunked_array(text_chunks, pa.string())
    return build_dataset(columns, DOCUMENT_FEATURES)


def as_document_dataset(dataset: datasets.Dataset) -> datasets.Dataset:
    """Validate and convert a dataset that may not come from `load_documents`.

    Args:
        dataset: Labeled documents.

    Returns:
        A dataset with `DOCUMENT_FEATURES`, which is `dataset` itself if it already has them.
    """
    if dataset.features == DOCUMENT_FEATURES:
        return dataset
    return _build_document_dataset(Table.from_dataset(dataset, str(dataset.split or "the dataset")))


def split_documents(
    documents: datasets.Dataset, name: str, inputs: Collection[str] = DOCUMENT_FIELDS
) -> dict[str, datasets.Dataset]:
    """Split documents about 80/10/10, keeping each group of near-duplicates in one split.

    The hash of a group's first document selects its split, so a document that is appended later joins its group.

    Args:
        documents: A dataset with `DOCUMENT_FEATURES`.
        name: The name of the data in messages.
        inputs: The fields that the model reads. Only these link documents.

    Returns:
        The non-empty splits among "train", "validation" and "test".
    """
    signatures = compute_signatures(documents, inputs)
    try:
        splits = split_by_keys(documents, signatures.keys[signatures.groups], name)
    except ValueError as error:
        raise ValueError(f"{error}{format_duplicate_value_hint(documents, inputs, signatures.find_links())}") from None
    if "test" not in splits:
        logger.warning(
            "%s: the test split is empty, since the %d documents form only %d groups%s",
            name,
            len(documents),
            len(set(signatures.groups)),
            format_duplicate_value_hint(documents, inputs, signatures.find_links()),
        )
    return splits


def remove_train_overlap(
    splits: Mapping[str, datasets.Dataset], inputs: Collection[str] = DOCUMENT_FIELDS
) -> dict[str, datasets.Dataset]:
    """Remove the held-out documents that share a title, text or image with a training document.

    Args:
        splits: Datasets by split name, including "train".
        inputs: The fields that the model reads. Only these link documents.

    Returns:
        The filtered splits, without any that became empty.
    """
    train_signatures = compute_signatures(splits["train"], inputs)
    filtered_splits = dict(splits)
    for split_name in sorted(splits.keys() - {"train"}):
        documents = splits[split_name]
        signatures = compute_signatures(documents, inputs)
        overlaps_train = signatures.find_overlap(train_signatures.all_keys, train_signatures.parts)
        filtered_splits[split_name] = documents.select(np.flatnonzero(~overlaps_train))
        if overlaps_train.all():
            del filtered_splits[split_name]
            logger.warning(
                "%s is not scored: all of its %d documents share a text or an image with train%s",
                split_name,
                len(documents),
                format_duplicate_value_hint(documents, inputs, signatures.find_links(train_signatures.parts)),
            )
    return filtered_splits


def validate_label_spellings(labels: Iterable[str]) -> None:
    """Raise `ValueError` if two labels differ only in case, spacing, normalization or invisible characters.

    Args:
        labels: The labels of a training set.
    """
    label_by_key: dict[int, str] = {}
    for label in labels:
        visible_text = "".join(character for character in label if character.isprintable() or character.isspace())
        first_spelling = label_by_key.setdefault(hash_text(visible_text), label)
        if first_spelling != label:
            raise ValueError(
                f"The labels {first_spelling!a} and {label!a} differ only in case, spaces or encoding. "
                "Use one spelling if they are one class, or rename one"
            )


def has_images(documents: datasets.Dataset) -> bool:
    """Check whether any document has an image.

    Args:
        documents: A dataset with the column `images`.

    Returns:
        Whether the column contains at least one image.
    """
    image_counts = pc.list_value_length(get_arrow_column(documents, "images"))
    return bool(pc.sum(image_counts).as_py())
