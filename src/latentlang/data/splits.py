"""Discovery of a dataset's splits in files, directories or the Hub, and hash-based splitting of data that has none."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
from xxhash import xxh3_64_intdigest

from latentlang.image_io.discovery import list_visible_entries
from latentlang.utils.hub_ids import format_hub_hint, parse_path
from latentlang.utils.text import normalize_text

from .class_directories import list_split_directories
from .dataset_loading import is_saved_dataset, load_dataset_splits, parse_dataset_id, parse_split_name, sort_split_names
from .tables import TABLE_SUFFIXES, Table, TableOptions, read_table, split_table_name

logger = logging.getLogger(__name__)

type DataSource = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

SPLIT_BY_DECILE = ("train",) * 8 + ("validation", "test")
# A file whose name starts with one of these was probably intended as a split.
_SPLIT_PREFIX_PATTERN = re.compile("train|val|dev|test|eval", re.IGNORECASE)
_SPLIT_NAME_HINT = "Expected files named train, validation, test or test_NAME"


@dataclass
class SplitTables:
    """The tables of a data source, grouped by split.

    Args:
        tables: The tables of each split, by split name.
        may_be_split: False for a directory of split files, where a single `train` file means "hold out nothing".
    """

    tables: dict[str, list[Table]]
    may_be_split: bool

    @property
    def is_unsplit(self) -> bool:
        """Whether the data is a single collection from which held-out splits may be drawn."""
        return self.may_be_split and len(self.tables) == 1

    def drop_unlabeled_splits(self, has_labels: Callable[[Table], bool]) -> SplitTables:
        """Remove the held-out splits that have no labels, such as the test data of a competition.

        Args:
            has_labels: Returns whether a table has any label.

        Returns:
            The remaining splits or, if none would remain, all of them.
        """
        labeled_tables = {
            split_name: tables
            for split_name, tables in self.tables.items()
            if split_name == "train" or any(map(has_labels, tables))
        }
        if not labeled_tables:
            return self
        for split_name in self.tables.keys() - labeled_tables.keys():
            logger.warning(
                "%s has no labels, so it is not scored. Use it with predict", self.tables[split_name][0].name
            )
        return SplitTables(labeled_tables, self.may_be_split)


def parse_source_paths(source: DataSource) -> list[Path]:
    """Convert a data source to a list of paths.

    Args:
        source: One path or Hub id, or several paths.

    Returns:
        The result of `parse_path` for each.
    """
    return [parse_path(source)] if isinstance(source, str | os.PathLike) else list(map(parse_path, source))


def format_source(source: DataSource) -> str:
    """Format a data source for a message.

    Args:
        source: One path or Hub id, or several paths.

    Returns:
        The paths, separated by commas.
    """
    return ", ".join(path.as_posix() for path in parse_source_paths(source))


def _list_table_files(directory: Path) -> list[Path]:
    entries = list_visible_entries(directory)
    return [path for path in entries if split_table_name(path)[1] in TABLE_SUFFIXES and path.is_file()]


def _find_named_split_files(directory: Path) -> dict[Path, str]:
    """Return the split of each table that is named after one. Two files for one split and shard are an error."""
    split_by_file = {}
    file_by_shard: dict[tuple[str, ...], Path] = {}
    for path in _list_table_files(directory):
        stem, _ = split_table_name(path)
        if split_name := parse_split_name(stem):
            shard_numbers = re.findall(r"\d+", stem)
            first_path = file_by_shard.setdefault((split_name, *shard_numbers), path)
            if first_path != path:
                raise ValueError(
                    f"{directory}: both {first_path.name} and {path.name} contain the split {split_name}. Keep one"
                )
            split_by_file[path] = split_name
    return split_by_file


def find_split_files(directory: Path) -> dict[Path, str]:
    """Find the tables of a directory that belong to a split.

    Args:
        directory: A directory with files named after splits, or else with a `metadata` table in it or in its split
            directories.

    Returns:
        The split name of each file. Empty if the directory has neither layout.
    """
    split_by_file = _find_named_split_files(directory)
    if split_by_file:
        return split_by_file
    for split_name, split_directory in [("train", directory), *list_split_directories(directory)]:
        for path in _list_table_files(split_directory):
            if path.stem == "metadata":
                split_by_file[path] = split_name
    return split_by_file


def read_splits(
    source: DataSource, expected_columns: Collection[str], options: TableOptions, merge_files: bool = False
) -> SplitTables:
    """Read the tables of a data source, and group them by split.

    Args:
        source: One or more files, a directory, or a Hub id. A file that is not named after a split is added to `train`
            if another file is so named, and is `test` otherwise.
        expected_columns: The standard column names of the task.
        options: The user's settings for reading tables.
        merge_files: Whether explicitly listed files all form the `test` split, regardless of their names.

    Returns:
        The tables of each split.
    """
    options.validate(expected_columns)
    paths = parse_source_paths(source)
    may_be_split = True
    if len(paths) > 1 or paths[0].is_file():
        split_by_file = _assign_files_to_splits(paths, merge_files)
    elif paths[0].is_dir() and (split_by_file := find_split_files(paths[0])):
        _warn_about_unread_files(paths[0], split_by_file)
        may_be_split = not _find_named_split_files(paths[0])
    else:
        return SplitTables(_group_by_split(_iter_dataset_tables(paths[0], options)), may_be_split)
    tables = [(split_name, read_table(path, expected_columns, options)) for path, split_name in split_by_file.items()]
    return SplitTables(_group_by_split(tables), may_be_split)


def _assign_files_to_splits(paths: list[Path], merge_files: bool) -> dict[Path, str]:
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"{path}: no such file. Pass one directory, one Hub id, or only files")
    split_by_file = {path: None if merge_files else parse_split_name(split_table_name(path)[0]) for path in paths}
    default_split = "train" if any(split_by_file.values()) else "test"
    return {path: split_name or default_split for path, split_name in split_by_file.items()}


def _group_by_split(tables: Iterable[tuple[str, Table]]) -> dict[str, list[Table]]:
    tables_by_split = defaultdict(list)
    for split_name, table in tables:
        tables_by_split["train" if split_name.startswith("train") else split_name].append(table)  # as for train_2
    return {split_name: tables_by_split[split_name] for split_name in sort_split_names(tables_by_split)}


def _warn_about_unread_files(directory: Path, read_files: Collection[Path]) -> None:
    other_names = [path.name for path in _list_table_files(directory) if path not in read_files]
    if unread_names := list(filter(_SPLIT_PREFIX_PATTERN.match, other_names)):
        logger.warning("%s: not read as splits: %s. %s", directory, ", ".join(unread_names), _SPLIT_NAME_HINT)


def _iter_dataset_tables(path: Path, options: TableOptions) -> Iterator[tuple[str, Table]]:
    """Yield each split of a `save_to_disk` directory, a clone or a Hub id. The last two may end in `:CONFIG`."""
    dataset_id = parse_dataset_id(path, TABLE_SUFFIXES)
    if dataset_id is None:
        raise FileNotFoundError(f"{path}: no such file or directory{format_hub_hint(path)}")
    source, qualifiers, is_local = dataset_id
    if len(qualifiers) > 1:
        raise ValueError(f"{path}: --data reads every split, so remove :{qualifiers[-1]}")
    directory = Path(source)
    if is_local and not (is_saved_dataset(directory) or _is_hub_clone(directory)):
        raise ValueError(
            f"{directory}: found no split. {_SPLIT_NAME_HINT}. To read other files, list them after --data"
        )
    config_name = qualifiers[0] if qualifiers else None
    for split_name, dataset in load_dataset_splits(source, config_name).items():
        table = Table.from_dataset(dataset, f"{directory.name if is_local else source} ({split_name})")
        table.options = options
        table.image_directory = Path(options.image_folder or (directory if is_local else ""))
        yield parse_split_name(split_name) or split_name, table


def _is_hub_clone(directory: Path) -> bool:
    return (directory / "data").is_dir() or any(directory.glob("*/*.parquet"))


def hash_text(text: str) -> int:
    """Hash a text, ignoring case, spacing and Unicode normalization.

    Training fingerprints store these hashes, so a change to this function requires a new format version.

    Args:
        text: Any text.

    Returns:
        An unsigned 64-bit key.
    """
    return xxh3_64_intdigest(" ".join(normalize_text(text).split()).encode())


def to_key_array(keys: Iterable[int]) -> np.ndarray:
    """Convert unsigned 64-bit keys to an array that torch can also store.

    Args:
        keys: The keys.

    Returns:
        An int64 array with the same bits, of shape `(key_count,)`.
    """
    return np.fromiter(keys, np.uint64).view(np.int64)


def _assign_splits(keys: np.ndarray) -> np.ndarray:
    return np.array(SPLIT_BY_DECILE)[keys % len(SPLIT_BY_DECILE)]


def is_train_key(keys: np.ndarray) -> np.ndarray:
    """Check which keys `split_by_keys` assigns to `train`.

    Args:
        keys: An int64 array of shape `(row_count,)`.

    Returns:
        A boolean array of the same shape.
    """
    return _assign_splits(keys) == "train"


def split_by_keys(dataset: datasets.Dataset, keys: np.ndarray, name: str) -> dict[str, datasets.Dataset]:
    """Split a dataset about 80/10/10. A row's split depends only on its key, and not on other rows.

    Args:
        dataset: The rows to split.
        keys: An int64 hash of each row, of shape `(row_count,)`. Rows with equal keys stay together.
        name: The name of the data in the error message.

    Returns:
        The non-empty splits among "train", "validation" and "test".

    Raises:
        ValueError: If there are fewer than 10 distinct keys.
    """
    group_count = len(np.unique(keys))
    if group_count < len(SPLIT_BY_DECILE):
        raise ValueError(f"{name}: {group_count} independent groups of rows are too few to split 80/10/10")
    row_splits = _assign_splits(keys)
    return {
        split_name: dataset.select(np.flatnonzero(row_splits == split_name))
        for split_name in dict.fromkeys(SPLIT_BY_DECILE)
        if split_name in row_splits
    }
