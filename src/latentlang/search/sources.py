"""The inputs of a `Library`: paths, in-memory images, or the rows of a Hugging Face `Dataset`."""

import os
import sys
import tarfile
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from xxhash import xxh3_128_digest

from latentlang.data.dataset_loading import (
    get_only_split,
    load_named_split,
    read_object_annotations,
    read_referenced_image,
)
from latentlang.image_io.boxes import convert_bbox, infer_box_format, validate_bbox, validate_box_format
from latentlang.image_io.discovery import get_image_suffixes, list_images
from latentlang.image_io.formats import get_suffix, read_image_size
from latentlang.image_io.loading import to_image_list
from latentlang.image_io.sources import ImageSource, UnreadableImage, normalize_source, parse_media_fragment
from latentlang.utils.hub_ids import format_hub_hint
from latentlang.utils.validation import add_error_context, is_missing, match_field_names, validate_choices

_READ_BATCH_SIZE = 64  # `datasets` reads a slice of this many rows about as fast as one row
_WEBDATASET_COLUMNS = ["__url__", "__key__"]  # the shard of each row, and its file stem there


class ImageColumn(Sequence[ImageSource]):
    """A lazy sequence of the image path or bytes in each row of a dataset. It never decodes an image.

    Args:
        dataset: A `datasets.Dataset`.
        column_names: The image columns, of which each row fills one. By default they are detected.
    """

    def __init__(self, dataset: Any, column_names: list[str] | None = None) -> None:
        self.dataset = dataset
        self.column_names = column_names or _find_image_columns(dataset)
        is_webdataset = set(_WEBDATASET_COLUMNS) <= set(dataset.column_names)
        selected_names = self.column_names + (_WEBDATASET_COLUMNS if is_webdataset else [])
        self._table = dataset.select_columns(selected_names).with_format("arrow")
        self._get_batch = lru_cache(2)(self._read_batch)
        self._get_shard_images = lru_cache(1)(self._read_shard_images)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row_index: Any) -> ImageSource:
        return self._get_source(self._get_row(row_index))

    def __iter__(self) -> Iterator[ImageSource]:
        return map(self.__getitem__, range(len(self)))

    def compute_row_keys(self) -> list[Hashable]:
        """Identify each row's image without opening a file.

        Returns:
            One key per row. Equal cells have equal keys, in any dataset.
        """
        keys: list[Hashable] = []
        for row in map(self._get_row, range(len(self))):
            cell = self._get_cell(row)
            if cell is None:
                cell = tuple(map(row.get, _WEBDATASET_COLUMNS))
            keys.append(xxh3_128_digest(cell) if isinstance(cell, bytes) else repr(cell))
        return keys

    def _read_batch(self, batch_index: int) -> Any:
        start = batch_index * _READ_BATCH_SIZE
        return self._table[start : start + _READ_BATCH_SIZE]

    def _get_row(self, row_index: int) -> dict[str, Any]:
        batch_index, offset = divmod(range(len(self))[row_index], _READ_BATCH_SIZE)
        batch = self._get_batch(batch_index)
        return {name: batch[name][offset].as_py() for name in batch.column_names}

    def _get_cell(self, row: dict[str, Any]) -> Any:
        for name in self.column_names:
            if row[name] is not None:
                return normalize_source(row[name])
        return None

    def _get_source(self, row: dict[str, Any]) -> ImageSource:
        cell = self._get_cell(row)
        if cell is None and row.get("__url__"):
            cell = self._get_shard_images(row["__url__"]).get(row["__key__"])
        if cell is None:
            return UnreadableImage("the image", f"its cell in {' and '.join(self.column_names)} is empty")
        if isinstance(cell, list):
            return UnreadableImage("the image", "its cell is a list. Give one image for each row")
        if not isinstance(cell, str):
            return cell
        try:
            return read_referenced_image(cell) or cell
        except ValueError as error:
            return UnreadableImage(cell, str(error))

    def _read_shard_images(self, shard_path: str) -> dict[str, bytes]:
        """Return the images of a WebDataset shard that `datasets` dropped, by `__key__`.

        `datasets` infers the columns from the first samples, so it drops `b.png` if those are all `.jpg`.
        """
        if not Path(shard_path).is_file():
            return {}
        images: dict[str, bytes] = {}
        with suppress(tarfile.TarError), tarfile.open(shard_path) as archive:
            for member in archive:
                field_name = member.name.rpartition("/")[2].partition(".")[2]
                is_image = member.isfile() and get_suffix(member.name) in get_image_suffixes()
                is_dropped = field_name not in self.dataset.column_names
                if is_image and is_dropped and (file := archive.extractfile(member)):
                    images.setdefault(member.name.removesuffix(f".{field_name}"), file.read())
        return images


class RowIndex(int):
    """A row number that references its `ImageColumn`, so that `add_columns` can find the row in a reordered dataset."""

    column: ImageColumn

    @classmethod
    def create(cls, row_index: int, column: ImageColumn) -> Self:
        """Create the `query` of one dataset row.

        Args:
            row_index: The index of the row in `column`.
            column: The column that was searched.

        Returns:
            An integer equal to `row_index`.
        """
        instance = cls(row_index)
        instance.column = column
        return instance

    def __reduce__(self) -> tuple[Any, ...]:
        """Return the reduction of a plain `int`, so that pickled results do not contain the dataset."""
        return int, (int(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _find_image_columns(dataset: Any) -> list[str]:
    """Return the one column of images or, if no row has an image in two of them, all such columns."""
    import datasets

    typed_names = [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]
    column_names = match_field_names("image", typed_names or dataset.column_names) or typed_names
    if len(column_names) == 1 or (column_names and _are_mutually_exclusive(dataset, column_names)):
        return column_names
    for name, feature in dataset.features.items():
        if isinstance(getattr(feature, "feature", None), datasets.Image):
            raise ValueError(f"The column {name!r} has a list of images in each row. Give one image for each row")
    raise ValueError(
        f"Expected one column of images, or one named image, among: {', '.join(dataset.column_names)}. "
        'In Python, select one as dataset["COLUMN"]'
    )


def _are_mutually_exclusive(dataset: Any, column_names: list[str]) -> bool:
    for batch in dataset.select_columns(column_names).with_format("arrow").iter(_READ_BATCH_SIZE):
        image_counts = np.sum([column.is_valid().to_numpy() for column in batch.columns], axis=0)
        if image_counts.max() > 1:
            return False
    return True


def resolve_dataset(value: Any) -> Any:
    """Convert a dataset object or name to a single split.

    Args:
        value: A `Dataset`, a `DatasetDict`, a column such as `dataset["image"]`, a Parquet file, a directory that
            `save_to_disk` wrote, a clone of a Hub dataset, or a Hub id. The last three may end in `:SPLIT`, and the
            last two in `:CONFIG` or `:CONFIG:SPLIT`.

    Returns:
        A `datasets.Dataset`, or None if `value` is not a dataset.
    """
    if datasets := sys.modules.get("datasets"):  # importing it takes a second
        if isinstance(value, datasets.IterableDataset | datasets.IterableDatasetDict | datasets.IterableColumn):
            raise ValueError("A streamed dataset has no row indices. Load it without streaming=True")
        if isinstance(value, datasets.Dataset | datasets.DatasetDict):
            return get_only_split(value)
        if isinstance(value, datasets.Column):
            return _select_image_column(value)
    name = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
    return load_named_split(name) if isinstance(name, str | os.PathLike) else None


def _select_image_column(column: Any) -> Any:
    import datasets

    if not isinstance(column.source, datasets.Dataset):
        raise ValueError(f"The column {column.column_name!r} is nested. Call flatten() on its dataset first")
    dataset = column.source.with_format(None).select_columns([column.column_name])
    is_typed = isinstance(column.features, datasets.Image) or column.column_name == "image"
    return dataset if is_typed else dataset.rename_column(column.column_name, "image")


def require_dataset(value: Any) -> Any:
    """Convert a dataset object or name to a single split, and reject any other value.

    Args:
        value: Anything that `resolve_dataset` accepts.

    Returns:
        A `datasets.Dataset`.

    Raises:
        ValueError: `value` is not a dataset.
    """
    dataset = resolve_dataset(value)
    if dataset is None:
        raise ValueError(f"Expected a Dataset or its Hub id, not {value!r:.80}")
    return dataset


def read_dataset_classes(dataset: Any) -> dict[str, list[ImageSource]]:
    """Group the images of a dataset by its column `label`.

    Args:
        dataset: A `datasets.Dataset`. A row whose label is missing or -1 is in no class.

    Returns:
        The images of each class, sorted by class name.
    """
    from latentlang.data.labels import read_single_labels
    from latentlang.data.tables import Table

    column_names = match_field_names("label", dataset.column_names)
    if len(column_names) != 1:
        raise ValueError(f"Expected one column named label, among: {', '.join(dataset.column_names)}")
    label_column = dataset.select_columns(column_names).with_format(None)
    cells = label_column[column_names[0]]
    row_indices = [index for index, cell in enumerate(cells) if not (is_missing(cell) or cell == -1)]
    if not row_indices:
        raise ValueError("No row of this dataset has a label")
    table = Table.from_dataset(label_column.select(row_indices), "the dataset")
    table.origins = [f"row {index}" for index in row_indices]
    labels = read_single_labels(table)
    table.raise_row_errors()

    images = ImageColumn(dataset)
    classes: dict[str, list[ImageSource]] = {}
    for row_index, label in zip(row_indices, labels, strict=True):
        classes.setdefault(label, []).append(images[row_index])
    return dict(sorted(classes.items()))


def examples_in(dataset: Any, category: str | int | None = None, box_format: str | None = None) -> list[ImageSource]:
    """Convert the bounding boxes of a dataset to examples. Without a column `objects`, use its whole images.

    The box formats are "coco" (left, top, width and height in pixels), "pascal_voc" (left, top, right and bottom in
    pixels), "yolo" (center x, center y, width and height in 0..1) and "albumentations" (left, top, right and bottom in
    0..1). A box that is reversed, under one pixel, or over 2% outside its image is rejected, with its row index.
    `box_format` is required if all boxes are within 0..1, or if there are ten or more and all are valid "pascal_voc".
    Fewer such boxes are read as "coco", with a warning.

    Args:
        dataset: A `Dataset`, its directory or its Hub id.
        category: The name or index of the category whose boxes to return. By default, all categories.
        box_format: The format of `objects.bbox`: "coco", "pascal_voc", "yolo" or "albumentations". By default it is
            "coco", and boxes that appear to have another format are rejected.

    Returns:
        For each box, a dict with its `image` and its `box` as left, top, right and bottom in 0..1.
    """
    if box_format is not None:
        validate_box_format(box_format)
    images = ImageColumn(require_dataset(dataset))
    if category is None and box_format is None and "objects" not in images.dataset.column_names:
        return list(images)
    validate_choices(["objects"], images.dataset.column_names, "column")
    objects_by_row = list(read_object_annotations(images.dataset))
    all_objects = [annotation for objects in objects_by_row for annotation in objects]
    box_format = box_format or infer_box_format([annotation.bbox for annotation in all_objects])

    examples = []
    for row_index, objects in enumerate(objects_by_row):
        bboxes = [annotation.bbox for annotation in objects if category in (None, annotation.name, annotation.category)]
        if not bboxes:
            continue
        with add_error_context(f"row {row_index}"):
            image = images[row_index]
            image_size = read_image_size(image)
            for bbox in bboxes:
                validate_bbox(bbox, image_size, box_format)
                examples.append({"image": image, "box": convert_bbox(bbox, image_size, box_format)})
    if not examples:
        names = sorted({str(annotation.name) for annotation in all_objects})
        raise ValueError(f"No box has the category {category!r}. Choose from: {', '.join(names)}")
    return examples


class PathList(list[str]):
    """Directories and files, which are listed again on each refresh. The query of an image is its path."""


class _ImageList(tuple[ImageSource, ...]):
    """Images that are not all paths. The query of an image is its index."""


type LibrarySource = PathList | _ImageList | ImageColumn


@dataclass
class SourceListing:
    """The images of a `LibrarySource` at the time of listing.

    Attributes:
        images: The images, not yet opened.
        queries: The identifier of each image in results: its path or its row index.
        metadata_hashes: The hash of each file's path, size and times. None unless the source is a `PathList`.
        errors: A message for each directory or link that could not be read.
        skip_messages: A message for each kind of skipped file.
    """

    images: Sequence[ImageSource]
    queries: Sequence[str | int]
    metadata_hashes: list[bytes | None] | None = None
    errors: list[str] = field(default_factory=list)
    skip_messages: list[str] = field(default_factory=list)


def resolve_library_source(images: Any) -> LibrarySource:
    """Classify the `images` argument of a `Library`, without listing any directory.

    Args:
        images: One or more directories, files or images, or anything that `resolve_dataset` accepts.

    Returns:
        The source. One that is already resolved is returned as it is.
    """
    if isinstance(images, PathList | _ImageList | ImageColumn):
        return images
    if hasattr(images, "__next__"):
        images = list(images)
    dataset = resolve_dataset(images)
    if dataset is not None:
        return ImageColumn(dataset)
    image_list = to_image_list(images)
    if all(isinstance(image, str | os.PathLike) for image in image_list):
        return PathList(map(os.fspath, image_list))
    return _ImageList(map(normalize_source, image_list))


def list_source_images(source: LibrarySource) -> SourceListing:
    """List the images that a source currently contains.

    Args:
        source: The result of `resolve_library_source`.

    Returns:
        A listing with at least one image.

    Raises:
        FileNotFoundError: A path of `source` does not exist.
        ValueError: `source` contains no images.
    """
    if not len(source):
        raise ValueError("There are no images to search")
    if isinstance(source, ImageColumn):
        return SourceListing(source, [RowIndex.create(row_index, source) for row_index in range(len(source))])
    if not isinstance(source, PathList):
        return SourceListing(source, range(len(source)))

    for path in source:
        if not os.path.lexists(parse_media_fragment(path).path):
            raise FileNotFoundError(f"{path}: no such file or directory{format_hub_hint(path)}")
    listing = list_images(source)
    errors, skip_messages = list(listing.errors.values()), listing.format_skip_messages()
    if not listing.files:
        no_images_message = " ".join([f"{', '.join(source)}: found no images.", *skip_messages])
        raise ValueError(errors[0] if errors else no_images_message)
    return SourceListing(listing.files, listing.files, listing.metadata_hashes, errors, skip_messages)
