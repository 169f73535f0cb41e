"""Conventions of Hugging Face datasets: ids, split names, image references and the `objects` column.

`datasets` is imported inside functions: the import takes a second, and a search of image files never needs it.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from latentlang.image_io.discovery import get_image_suffixes
from latentlang.utils.hub_ids import get_hub_id
from latentlang.utils.validation import add_error_context, validate_choices

_ALLOWED_PROTOCOLS = ("zip://", "tar://", "hf://")
_DATA_FILE_SUFFIXES = {".parquet", ".csv", ".jsonl", ".tar", ".zip"}
_MAX_QUALIFIER_COUNT = 2
_SPLIT_NAME_PATTERN = re.compile(r"(train|validation|test)(_\w+)?")
_VALIDATION_ALIAS_PATTERN = re.compile(r"^(val|valid|dev)(?=_|$)")
_SHARD_SUFFIX_PATTERN = re.compile(r"-\d+(-of-\d+(-\w+)?)?$")
_CATEGORY_FIELDS = ("category", "categories", "label")


class DatasetId(NamedTuple):
    """A parsed dataset argument of the form `SOURCE[:QUALIFIER[:QUALIFIER]]`.

    Args:
        source: A local directory, or a Hub repository id without the `hf://` prefix.
        qualifiers: The config and split names that follow `source`.
        is_local: Whether `source` is a local directory.
    """

    source: str
    qualifiers: list[str]
    is_local: bool


class ObjectAnnotation(NamedTuple):
    """One bounding box of an `objects` cell.

    Args:
        category: The category as stored, a name or an index.
        name: The category's name if the dataset defines names, and otherwise `category`.
        bbox: Four coordinates, in the box format of the dataset.
    """

    category: Any
    name: Any
    bbox: list[float]


def parse_split_name(name: str) -> str | None:
    """Convert the name of a file, directory or Hub split to a canonical split name.

    Args:
        name: A name without a file suffix, such as "val_same" or "train-00001-of-00002".

    Returns:
        The canonical name, such as "validation_same" or "train", or `None` if `name` does not denote a split.
    """
    name = _SHARD_SUFFIX_PATTERN.sub("", name.lower())
    name = _VALIDATION_ALIAS_PATTERN.sub("validation", name)
    return name if _SPLIT_NAME_PATTERN.fullmatch(name) else None


def sort_split_names(names: Collection[str]) -> list[str]:
    """Sort split names so that training splits come first and test splits last.

    Args:
        names: Canonical split names.

    Returns:
        The sorted names.
    """
    return sorted(names, key=lambda name: (not name.startswith("train"), name.startswith("test"), name))


def parse_dataset_id(name: str | os.PathLike[str], file_suffixes: Collection[str]) -> DatasetId | None:
    """Separate a dataset argument into its directory or Hub id and its qualifiers, without making a request.

    Args:
        name: The argument. An existing path is never split, even if it contains a colon.
        file_suffixes: Lowercase suffixes that mark `name` as a file, and so not as a Hub id.

    Returns:
        The parsed id, or `None` if `name` denotes neither an existing directory nor a Hub repository.
    """
    if hub_id := get_hub_id(name, file_suffixes):
        repo_id, *qualifiers = hub_id.split(":")
        return DatasetId(repo_id, qualifiers, is_local=False)
    # Unlike pathlib, `os.path` accepts any string, such as an image in base64.
    path = os.fspath(name)
    max_qualifier_count = 0 if os.path.lexists(path) else _MAX_QUALIFIER_COUNT
    for qualifier_count in range(max_qualifier_count + 1):
        directory, *qualifiers = path.rsplit(":", qualifier_count)
        if os.path.isdir(directory):  # noqa: PTH112
            return DatasetId(directory, qualifiers, is_local=True)
    return None


def is_saved_dataset(directory: Path) -> bool:
    """Check whether a directory was written by `save_to_disk`.

    Args:
        directory: Any path.

    Returns:
        Whether it contains the metadata files of a `Dataset` or a `DatasetDict`.
    """
    is_single_split = (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file()
    return is_single_split or (directory / "dataset_dict.json").is_file()


@contextmanager
def _translate_errors(source: str) -> Iterator[None]:
    """Convert the exceptions of `datasets` to `FileNotFoundError` or `ValueError`, with `source` in the message."""
    from datasets.exceptions import DatasetsError

    try:
        yield
    except OSError as error:
        if Path(source).is_dir():
            raise FileNotFoundError(f"{source}: cannot read this as a dataset ({error})") from None
        raise FileNotFoundError(f"{source}: no such directory, and no such dataset on the Hub ({error})") from None
    except DatasetsError as error:
        raise ValueError(f"{source}: cannot read this as a dataset ({error.__cause__ or error})") from None
    except RuntimeError as error:
        if "Dataset scripts" not in str(error):
            raise
        raise ValueError(f"{source}: {error}. Use a copy of this dataset in Parquet files") from None
    except ValueError as error:
        message = " ".join(str(error).split("Example of usage")[0].split())
        hint = f" Specify one as {source}:CONFIG" if "config" in message.lower() else ""
        raise ValueError(f"{source}: {message}.{hint}") from None


def _list_config_names(source: str) -> list[str]:
    import datasets

    with _translate_errors(source):
        return [] if is_saved_dataset(Path(source)) else datasets.get_dataset_config_names(source)


def load_dataset_splits(source: str, config_name: str | None = None) -> dict[str, Any]:
    """Load every split of a dataset.

    Args:
        source: A directory that `save_to_disk` wrote, a clone of a Hub dataset, or a Hub repository id.
        config_name: The config to load, if the dataset has several.

    Returns:
        Each `Dataset` by split name. A `Dataset` that was saved without a split name is "train".
    """
    import datasets

    is_saved = is_saved_dataset(Path(source))
    if is_saved and config_name:
        raise ValueError(f"{source}: a directory from save_to_disk has no configs, so remove :{config_name}")
    with _translate_errors(source):
        loaded = datasets.load_from_disk(source) if is_saved else datasets.load_dataset(source, config_name)
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}


def load_named_split(name: str | os.PathLike[str]) -> Any:
    """Load the single split that an argument denotes.

    Args:
        name: A Parquet file, a directory that `save_to_disk` wrote, a clone of a Hub dataset, or a Hub id. The last
            three may end in `:SPLIT`, and the last two in `:CONFIG` or `:CONFIG:SPLIT`.

    Returns:
        The `Dataset`, or `None` if `name` denotes no dataset, as for an image or a directory of images.
    """
    path = os.fspath(name)
    if path.lower().endswith(".parquet") and Path(path).is_file():
        return _load_parquet_file(path)
    dataset_id = parse_dataset_id(name, {*get_image_suffixes(), *_DATA_FILE_SUFFIXES})
    if dataset_id is None or (dataset_id.is_local and not _is_dataset_directory(Path(dataset_id.source))):
        return None
    return _load_split(dataset_id.source, dataset_id.qualifiers)


def _is_dataset_directory(directory: Path) -> bool:
    """Return whether `directory` has the files of `save_to_disk`, or the Parquet shards of a clone."""
    return is_saved_dataset(directory) or any(directory.glob("data/*-of-*.parquet"))


def _load_parquet_file(path: str) -> Any:
    import datasets
    import pyarrow.parquet as pq

    with add_error_context(path):
        return datasets.Dataset(pq.read_table(path, memory_map=True), fingerprint="file")


def _load_split(source: str, qualifiers: list[str]) -> Any:
    """Return one split of `source`. `qualifiers` is `[]`, `[split]`, `[config]` or `[config, split]`."""
    config_name = None
    if len(qualifiers) == 2 or (qualifiers and qualifiers[0] in _list_config_names(source)):
        config_name, *qualifiers = qualifiers
    splits = load_dataset_splits(source, config_name)
    if qualifiers:
        with add_error_context(source):
            validate_choices(qualifiers, splits, "split")
        return splits[qualifiers[0]]
    return get_only_split(splits, f"{source}:{config_name}" if config_name else source)


def get_only_split(dataset: Any, source: str | None = None) -> Any:
    """Unwrap a dataset that has exactly one split.

    Args:
        dataset: A `Dataset`, or a mapping from split name to `Dataset`.
        source: The id that `dataset` was loaded from, for the error message.

    Returns:
        The `Dataset`.

    Raises:
        ValueError: If `dataset` has no split or several.
    """
    if not isinstance(dataset, dict):
        return dataset
    if len(dataset) != 1:
        first_name = next(iter(dataset), "train")
        example = f"{source}:{first_name}" if source else f'dataset["{first_name}"]'
        raise ValueError(f"This dataset has the splits {', '.join(dataset)}. Give one, as in {example}")
    return next(iter(dataset.values()))


def read_referenced_image(path: str) -> bytes | None:
    """Read an image that `datasets` references inside an archive or a Hub repository.

    Args:
        path: The `path` of an image cell, such as `zip://a.jpg::images.zip`.

    Returns:
        The encoded image, or `None` if `path` is an ordinary file path.

    Raises:
        ValueError: If `path` is or contains any other URL, which is never fetched, or if the image cannot be read.
    """
    urls = [component.strip() for component in path.split("::") if "://" in component]
    if not urls:
        return None
    if not all(url.startswith(_ALLOWED_PROTOCOLS) for url in urls):
        raise ValueError("URLs in a dataset are never fetched. Download the image, and give its path")
    from datasets.utils.file_utils import xopen

    try:
        with xopen(path, "rb") as file:
            return file.read()
    except Exception as error:  # each fsspec file system has its own exception types
        raise ValueError(f"cannot read the image from its archive or repository ({error!r})") from None


def _find_category_field(fields: Any) -> str:
    """Return the key that holds the category in `fields`, which is the feature or a value of `objects`."""
    field_names = list(fields) if isinstance(fields, dict) else []
    category_field = next((name for name in _CATEGORY_FIELDS if name in field_names), None)
    if category_field is None or "bbox" not in field_names:
        raise ValueError(f"The column objects needs bbox and category, and has: {', '.join(field_names)}")
    return category_field


def parse_objects_cell(cell: Any, category_names: Sequence[str] | None = None) -> list[ObjectAnnotation]:
    """Parse the bounding boxes of one image, in the Hub's format for object detection.

    Args:
        cell: `{"category": [...], "bbox": [...]}`, a list with one such dict for each box, or `None`.
        category_names: The name of each category, if `cell` stores category indices.

    Returns:
        One annotation for each box.
    """
    if not cell:
        return []
    if isinstance(cell, dict):
        categories, bboxes = cell[_find_category_field(cell)] or [], cell["bbox"] or []
    else:
        categories = [item[_find_category_field(item)] for item in cell]
        bboxes = [item["bbox"] for item in cell]
    return [
        ObjectAnnotation(category, category_names[category] if category_names else category, bbox)
        for category, bbox in zip(categories, bboxes, strict=True)
    ]


def read_object_annotations(dataset: Any) -> Iterator[list[ObjectAnnotation]]:
    """Parse the `objects` column of a dataset.

    Args:
        dataset: A `Dataset` that has the column `objects`.

    Yields:
        The annotations of each row.
    """
    fields = get_item_feature(dataset.features["objects"])
    category_field = _find_category_field(fields)
    category_names = getattr(get_item_feature(fields[category_field]), "names", None)
    for cell in dataset.with_format(None)["objects"]:
        yield parse_objects_cell(cell, category_names)


def get_item_feature(feature: Any) -> Any:
    """Unwrap a `datasets.List` feature.

    Args:
        feature: Any `datasets` feature.

    Returns:
        The feature of the list's items, or `feature` itself if it is not a list.
    """
    return getattr(feature, "feature", feature)
