"""Loading of few-shot episodes, whose datasets all have columns from `EPISODE_FEATURES`.

This includes the array format of the L3 and LSL authors' code: one directory per split, with `.npy` or `.npz` files.
"""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

import datasets
import numpy as np

from latentlang.data.shapeworld.builder import SHAPEWORLD_FEATURES, load_shapeworld

from .caption_episodes import sample_caption_episodes
from .class_directories import NO_SPLIT, find_class_directories
from .columns import (
    ImageCell,
    build_dataset,
    concatenate_datasets,
    encode_png_cell,
    get_column_values,
    parse_boolean_cell,
    parse_image_cell,
    parse_image_list_cell,
    parse_list_cell,
    parse_text_cell,
)
from .dataset_loading import parse_split_name, sort_split_names
from .episode_sampling import read_table_classes, sample_directory_episodes, sample_episodes
from .labeled_images import find_caption_file
from .labels import has_labels
from .splits import (
    DataSource,
    SplitTables,
    find_split_files,
    format_source,
    hash_text,
    parse_source_paths,
    read_splits,
    split_by_keys,
    to_key_array,
)
from .tables import Table, TableOptions, shorten_path

EPISODE_COLUMNS = ("support", "query", "label", "description", "concept", "query_concepts")
EPISODE_FEATURES = {
    **SHAPEWORLD_FEATURES,
    "concept": datasets.Value("string"),
    # For concepts that overlap: those that the query matches or may match. It is a negative of all the others.
    "query_concepts": datasets.List(datasets.Value("string")),
    "origin": datasets.Value("string"),
    "support_features": datasets.List(datasets.Value("binary")),
    "query_features": datasets.Value("binary"),
}
DEFAULT_SHOTS = 4
_MAX_DESCRIPTION_CHARACTERS = 10_000
_MAX_ARRAY_ROW_BYTES = 2**28
_MAX_ARRAY_BYTES = 2**38
_PIXEL_TOLERANCE = 1e-3


def load_episodes(
    source: DataSource | None = None,
    columns: Mapping[str, str] | None = None,
    authors_features: bool = False,
    shots: int | None = None,
    image_folder: str | Path | None = None,
    encoding: str | None = None,
) -> datasets.DatasetDict:
    """Load few-shot episodes, or sample them from labeled images.

    Args:
        source: Episode tables, a Hub id, the L3 or LSL authors' directories, class directories, a table of labeled
            images, or captions. By default, ShapeWorld.
        columns: The file's name for each standard column name, such as `{"query": "probe"}`.
        authors_features: Whether to read the authors' `*.feats` arrays, where they exist, in place of images.
        shots: The number of support images in a sampled episode, by default 4. Invalid for stored episodes.
        image_folder: The base directory of relative image paths. By default, the directory of each table.
        encoding: The encoding of text files. By default it is detected.

    Returns:
        The splits, with the columns `support`, `query` and `label`, and any others of `EPISODE_FEATURES` in the source.
    """
    return read_episodes(source, TableOptions(columns or {}, image_folder, encoding=encoding), authors_features, shots)


def read_episodes(
    source: DataSource | None, options: TableOptions, authors_features: bool = False, shots: int | None = None
) -> datasets.DatasetDict:
    """Detect the layout of a data source, and read or sample its episodes.

    Args:
        source: As for `load_episodes`.
        options: The user's settings for reading tables.
        authors_features: As for `load_episodes`.
        shots: As for `load_episodes`.

    Returns:
        The splits.
    """
    shot_count = DEFAULT_SHOTS if shots is None else shots
    if source is None:
        return load_shapeworld(shots=shot_count)
    path, *other_paths = parse_source_paths(source)
    source_name = format_source(source)

    if not other_paths and (caption_path := find_caption_file(path)):
        return _build_splits(sample_caption_episodes(caption_path, options, shot_count))
    if is_sampled_source(source):
        return _build_splits(sample_directory_episodes(path, shot_count))
    if path.is_dir() and not find_split_files(path) and (array_directories := _find_array_splits(path)):
        _check_shots_unset(shots, source_name)
        return _build_splits(
            {name: _read_array_split(directory, authors_features) for name, directory in array_directories.items()}
        )

    split_tables = read_splits(source, (*EPISODE_COLUMNS, "image"), options).drop_unlabeled_splits(has_labels)
    all_tables = [table for tables in split_tables.tables.values() for table in tables]
    if all_tables and all(map(_is_labeled_image_table, all_tables)):
        return _sample_table_episodes(split_tables, source_name, shot_count)
    _check_shots_unset(shots, source_name)
    splits = {
        split_name: concatenate_datasets(list(map(_build_episode_dataset, tables)))
        for split_name, tables in split_tables.tables.items()
    }
    if split_tables.is_unsplit and "train" in splits and not path.is_file():
        splits = split_by_keys(splits["train"], _compute_concept_keys(splits["train"]), source_name)
    return datasets.DatasetDict(splits)


def is_sampled_source(source: DataSource | None) -> bool:
    """Check whether a source is ShapeWorld, captions or class directories, which are sampled with any `shots`.

    Args:
        source: As for `load_episodes`.

    Returns:
        True for `None`, for captions and for a directory of class directories.
    """
    if source is None:
        return True
    path, *other_paths = parse_source_paths(source or "")
    if not other_paths and find_caption_file(path):
        return True
    if other_paths or not path.is_dir() or find_split_files(path) or _find_array_splits(path):
        return False
    return bool(find_class_directories(path))


def _check_shots_unset(shots: int | None, source_name: str) -> None:
    if shots is not None:
        raise ValueError(
            f"shots applies to classes of images and the built-in ShapeWorld, and {source_name} is neither"
        )


def _is_labeled_image_table(table: Table) -> bool:
    return bool(table.find_column("image")) and not (table.find_column("support") or table.find_column("text"))


def _sample_table_episodes(split_tables: SplitTables, source_name: str, shots: int) -> datasets.DatasetDict:
    has_splits = len(split_tables.tables) > 1
    classes_by_split = {
        split_name if has_splits else NO_SPLIT: read_table_classes(tables)
        for split_name, tables in split_tables.tables.items()
    }
    return _build_splits(sample_episodes(source_name, classes_by_split, shots))


def _build_splits(columns_by_split: Mapping[str, dict[str, Any]]) -> datasets.DatasetDict:
    return datasets.DatasetDict(
        {split_name: build_dataset(columns, EPISODE_FEATURES) for split_name, columns in columns_by_split.items()}
    )


def _compute_concept_keys(episodes: datasets.Dataset) -> np.ndarray:
    """Return an int64 key for each episode, which is equal for the episodes of one concept."""
    column_name = next(name for name in ("concept", "description", "origin") if name in episodes.column_names)
    return to_key_array(map(hash_text, get_column_values(episodes, column_name)))


def read_episode_inputs(table: Table) -> dict[str, list[Any]]:
    """Parse the columns that prediction needs. Invalid rows are recorded in `table.row_errors`.

    Args:
        table: A table of episodes.

    Returns:
        The image cells of `support` and `query`.
    """
    if table.find_column("text") and not table.find_column("support"):
        error = table.make_missing_column_error("support")
        raise ValueError(f"{error}. If these are documents, use a document recipe or model")
    return {
        "support": table.read_column("support", partial(_parse_support_cell, directory=table.image_directory)),
        "query": table.read_column("query", partial(parse_image_cell, directory=table.image_directory)),
    }


def _parse_support_cell(cell: Any, directory: Path) -> list[ImageCell]:
    images = parse_image_list_cell(cell, directory)
    if not images:
        raise ValueError("an episode needs at least one support image")
    return images


def _parse_concept_list_cell(cell: Any) -> list[str]:
    return list(map(parse_text_cell, parse_list_cell(cell)))


def _parse_scenes_cell(cell: Any) -> list[list[dict[str, Any]]]:
    def parse_figure(figure: dict[str, Any]) -> dict[str, Any]:
        return figure | {"x": float(figure["x"]), "y": float(figure["y"])}

    try:
        return [list(map(parse_figure, scene)) for scene in parse_list_cell(cell)]
    except TypeError, KeyError:
        raise ValueError("expected a list of scenes, each a list of shapes with x and y") from None


def _build_episode_dataset(table: Table) -> datasets.Dataset:
    columns: dict[str, Any] = read_episode_inputs(table)
    columns["label"] = table.read_column("label", parse_boolean_cell)
    columns["origin"] = table.origins
    for name in ("description", "concept"):
        if table.find_column(name):
            columns[name] = table.read_column(name, parse_text_cell)
    if table.find_column("query_concepts"):
        if "concept" not in columns:
            raise ValueError(f"{table.make_missing_column_error('concept')}. The column 'query_concepts' requires it")
        columns["query_concepts"] = table.read_column("query_concepts", _parse_concept_list_cell)
    if scenes_column := table.find_column("support_scenes"):
        scenes = table.columns[scenes_column]
        needs_parsing = isinstance(scenes, list)  # an Arrow column is already typed
        columns["support_scenes"] = table.read_column("support_scenes", _parse_scenes_cell) if needs_parsing else scenes
    table.raise_row_errors()
    return build_dataset(columns, EPISODE_FEATURES)


def as_episode_dataset(dataset: datasets.Dataset) -> datasets.Dataset:
    """Validate and convert a dataset that may not come from `load_episodes`.

    Args:
        dataset: Labeled episodes.

    Returns:
        A dataset with features from `EPISODE_FEATURES`, which is `dataset` itself if it already has them.
    """
    has_standard_features = all(EPISODE_FEATURES.get(name) == feature for name, feature in dataset.features.items())
    if has_standard_features and "origin" in dataset.features:
        return dataset
    return _build_episode_dataset(Table.from_dataset(dataset, str(dataset.split or "the dataset")))


def get_descriptions(episodes: datasets.Dataset, required_by: str | None = None) -> list[str] | None:
    """Get the description of every episode.

    Args:
        episodes: A dataset from `load_episodes`.
        required_by: The operation that needs the descriptions, for the error message. If it is set, a missing or
            overlong description raises `ValueError`.

    Returns:
        The descriptions, or `None` if any is missing.
    """
    texts = get_column_values(episodes, "description") if "description" in episodes.column_names else [""]
    if not required_by:
        return texts if all(texts) else None
    for row_index, text in enumerate(texts):
        if not text:
            origin = episodes["origin"][row_index]
            raise ValueError(f"{origin}: the column 'description' is empty or missing, and {required_by} needs it")
    # The model's own limit is in words, and tokenizing a very long text to apply it would take many seconds.
    longest_text = max(texts, key=len, default="")
    if len(longest_text) > _MAX_DESCRIPTION_CHARACTERS:
        origin = episodes["origin"][texts.index(longest_text)]
        raise ValueError(
            f"{origin}: a description of {len(longest_text):,} characters exceeds the limit of "
            f"{_MAX_DESCRIPTION_CHARACTERS:,}"
        )
    return texts


def _find_array_file(directory: Path, array_name: str) -> Path | None:
    candidates = (directory / f"{array_name}.npy", directory / f"{array_name}.npz")
    return next(filter(Path.is_file, candidates), None)


def _find_array_splits(root: Path) -> dict[str, Path]:
    """Return the directory of each split in the authors' format, or an empty dict for any other layout."""
    if (root / "shapeworld").is_dir():
        root /= "shapeworld"
    directory_by_split = {}
    for path in root.iterdir():
        split_name = parse_split_name(path.name)
        if split_name and _find_array_file(path, "labels"):
            directory_by_split[split_name] = path
    return {split_name: directory_by_split[split_name] for split_name in sort_split_names(directory_by_split)}


def _iter_array_rows(directory: Path, array_name: str) -> Iterator[np.ndarray]:
    """Yield the slices of an array along its first axis, without loading it: `examples` is 3.5 GB of float64."""
    path = _find_array_file(directory, array_name)
    if path is None:
        raise FileNotFoundError(f"{directory}: there is no {array_name}.npy or {array_name}.npz")
    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if path.suffix == ".npz":
                file = stack.enter_context(zipfile.ZipFile(file).open("arr_0.npy"))
            is_version_1 = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            (row_count, *row_shape), is_fortran_order, dtype = read_header(file)
            row_bytes = math.prod(row_shape) * dtype.itemsize
            if dtype.kind not in "biuf" or (is_fortran_order and row_shape):
                raise ValueError("expected numbers in C order")
            if row_bytes > _MAX_ARRAY_ROW_BYTES or row_bytes * row_count > _MAX_ARRAY_BYTES:
                raise ValueError("the uncompressed array exceeds the limit of 256 MiB per episode or 256 GiB in total")
            for row_index in range(row_count):
                buffer = file.read(row_bytes)
                if len(buffer) < row_bytes:
                    raise ValueError(f"the file ends in row {row_index + 1} of {row_count}")
                yield np.frombuffer(buffer, dtype).reshape(row_shape)
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from None


def _read_array_split(directory: Path, use_features: bool) -> dict[str, list[Any]]:
    """Return the episode columns of one split in the authors' format."""
    columns: dict[str, list[Any]] = {"label": _read_array_labels(directory)}
    if use_features and _find_array_file(directory, "examples.feats"):
        columns |= _read_array_features(directory)
    else:
        columns |= _read_array_images(directory)
    hints_path = directory / "hints.json"
    if hints_path.is_file():
        columns["description"] = _read_descriptions(hints_path)
    row_counts = {name: len(values) for name, values in columns.items()}
    if len(set(row_counts.values())) > 1:
        raise ValueError(f"{directory}: the files contain different numbers of episodes: {row_counts}")
    short_path = shorten_path(directory)
    columns["origin"] = [f"{short_path}, row {row_index + 1}" for row_index in range(row_counts["label"])]
    return columns


def _read_array_labels(directory: Path) -> list[int]:
    labels = []
    for row_number, label in enumerate(_iter_array_rows(directory, "labels"), 1):
        try:
            labels.append(parse_boolean_cell(label.item()))
        except ValueError as error:
            raise ValueError(f"{directory / 'labels'}, row {row_number}: {error}") from None
    return labels


def _read_array_features(directory: Path) -> dict[str, list[Any]]:
    """Return the feature columns, in which each vector is stored as float32 bytes."""

    def encode_vector(vector: np.ndarray) -> bytes:
        return vector.astype("f4").tobytes()

    return {
        "support_features": [list(map(encode_vector, row)) for row in _iter_array_rows(directory, "examples.feats")],
        "query_features": list(map(encode_vector, _iter_array_rows(directory, "inputs.feats"))),
    }


def _read_array_images(directory: Path) -> dict[str, list[Any]]:
    """Return the image columns. An image that occurs in several episodes is encoded once."""
    cell_by_digest: dict[bytes, ImageCell] = {}

    def encode_image(pixels: np.ndarray) -> ImageCell:
        if pixels.ndim != 3 or pixels.shape[2] != 3:
            raise ValueError(f"{directory}: expected images of shape (height, width, 3), found {pixels.shape}")
        if pixels.dtype != np.uint8:
            if not -_PIXEL_TOLERANCE <= pixels.min() <= pixels.max() <= 1 + _PIXEL_TOLERANCE:
                raise ValueError(f"{directory}: expected pixel values in 0..1, found {pixels.min()}..{pixels.max()}")
            pixels = np.rint(pixels * 255).astype(np.uint8)
        digest = blake2b(pixels.tobytes(), digest_size=16).digest()
        if digest not in cell_by_digest:
            cell_by_digest[digest] = encode_png_cell(pixels)
        return cell_by_digest[digest]

    return {
        "support": [list(map(encode_image, row)) for row in _iter_array_rows(directory, "examples")],
        "query": list(map(encode_image, _iter_array_rows(directory, "inputs"))),
    }


def _read_descriptions(path: Path) -> list[str]:
    try:
        descriptions = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: malformed JSON ({error})") from None
    if not isinstance(descriptions, list) or not all(isinstance(text, str) for text in descriptions):
        raise ValueError(f"{path}: expected a list of descriptions")
    return descriptions
