"""Writing search results and tags as a table file, or as new columns of a `Dataset`."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from latentlang.data.table_writing import find_unused_prefix, open_table_writer
from latentlang.pipelines.base import Prediction

from .scoring import Tags
from .sources import ImageColumn, RowIndex, require_dataset

WRITE_BATCH_SIZE = 8192  # in rows


def write_tags(tags: Tags, path: str | os.PathLike[str]) -> None:
    """Write a table with the columns `query`, `labels`, and `score_NAME` for each name.

    Args:
        tags: The result of `Library.tag`.
        path: A `.csv`, `.jsonl` or `.parquet` file. Only an unedited table that latentlang wrote is replaced.
    """
    _write_table(_build_tags_table(tags), Path(path))


def write_hits(results: Sequence[Prediction], path: str | os.PathLike[str]) -> None:
    """Write a table with the columns `query`, `label`, `score`, `description`, and `score_NAME` for each class.

    The columns `box` and `reason` are added if any result has them.

    Args:
        results: The results of `find`, `Library.search` or `Ranking.get_table_rows`.
        path: A `.csv`, `.jsonl` or `.parquet` file. Only an unedited table that latentlang wrote is replaced.
    """
    _write_table(_build_results_table(results), Path(path))


def add_columns(dataset: Any, results: Tags | Sequence[Prediction]) -> Any:
    """Add search results to a dataset as columns whose names start with `predicted_`.

    Results are matched to rows by image. Those of another dataset, or that were saved and reloaded, are rejected.

    Args:
        dataset: The dataset that was searched. It may have been shuffled, sorted, filtered or extended since.
        results: What `find`, `Library.search` or `Library.tag` returned for it, or any subset of those results.

    Returns:
        A new `Dataset`. A row whose image has no result gets `None`.
    """
    import datasets

    dataset = require_dataset(dataset)
    if isinstance(results, Tags):
        table, queries = _build_tags_table(results), results.queries
    else:
        table, queries = _build_results_table(results), [result["query"] for result in results]
    result_indices = pa.array(_match_results_to_rows(queries, dataset), pa.int64())
    table = table.drop_columns("query").take(result_indices)
    prefix = find_unused_prefix(table.column_names, dataset.column_names)
    new_columns = datasets.Dataset(table.rename_columns([prefix + name for name in table.column_names]))
    joined_dataset = datasets.concatenate_datasets([dataset.with_format(None), new_columns], axis=1)
    return joined_dataset.with_format(dataset.format["type"], **dataset.format["format_kwargs"])


def escape_query(query: str | int) -> str | int:
    """Make a query encodable as UTF-8, which a file name need not be.

    Args:
        query: A path or a row index.

    Returns:
        The path with its surrogates backslash-escaped, or the row index.
    """
    return query.encode(errors="backslashreplace").decode() if isinstance(query, str) else query


def _match_results_to_rows(queries: Sequence[Any], dataset: Any) -> list[int | None]:
    """Return the index in `queries` of the result for the image of each row of `dataset`, or None."""
    row_indices = [query for query in queries if isinstance(query, RowIndex)]
    if len(row_indices) < len(queries):
        raise ValueError(
            "These results cannot be matched to rows: they are not from a search of a dataset, or were saved and "
            "loaded since. Search the dataset, and pass those results"
        )
    columns = {id(row_index.column): row_index.column for row_index in row_indices}
    if all(column.dataset is dataset for column in columns.values()):
        result_indices: dict[Hashable, int] = {row_index: index for index, row_index in enumerate(row_indices)}
        return list(map(result_indices.get, range(len(dataset))))

    column_names = row_indices[0].column.column_names
    has_same_columns = set(column_names) <= set(dataset.column_names)
    target_keys = ImageColumn(dataset, column_names if has_same_columns else None).compute_row_keys()
    keys_by_column = {column_id: column.compute_row_keys() for column_id, column in columns.items()}
    searched_keys = set().union(*keys_by_column.values())
    if not (searched_keys.issuperset(target_keys) or searched_keys.issubset(target_keys)):
        unknown_index = next(index for index, key in enumerate(target_keys) if key not in searched_keys)
        raise ValueError(f"These results are of another dataset: the image of row {unknown_index} was not searched")
    result_indices = {keys_by_column[id(row.column)][row]: index for index, row in enumerate(row_indices)}
    return list(map(result_indices.get, target_keys))


def _write_table(table: pa.Table, path: Path) -> None:
    column_types = dict(zip(table.column_names, table.schema.types, strict=True))
    with open_table_writer(path, column_types) as write_rows:
        for batch in table.to_batches(WRITE_BATCH_SIZE):
            write_rows(batch.to_pylist())


def _build_tags_table(tags: Tags) -> pa.Table:
    results = tags.to_results()
    columns = {
        "query": [escape_query(query) for query in tags.queries],
        "labels": pa.array([result["labels"] for result in results], pa.list_(pa.string())),
    }
    for name, scores in zip(tags.names, tags.predictions.scores.T, strict=True):
        columns[f"score_{name}"] = scores.numpy()
    return pa.table(columns | _collect_optional_columns(results, ["reason"]))


def _build_results_table(results: Sequence[Prediction]) -> pa.Table:
    if results and "label" not in results[0]:
        raise ValueError("results has no key 'label'. Pass the results of `find`, `Library.search` or `Library.tag`")
    class_names = list(results[0].get("scores", ())) if results else []
    column_types = {
        "label": pa.array(class_names).type if class_names else pa.bool_(),
        "score": pa.float64(),
        "description": pa.string(),
    }
    columns = {"query": [escape_query(result["query"]) for result in results]}
    for key, column_type in column_types.items():
        columns[key] = pa.array([result[key] for result in results], column_type)
    for name in class_names:
        columns[f"score_{name}"] = [result["scores"][name] for result in results]
    return pa.table(columns | _collect_optional_columns(results, ["source", "box", "reason"]))


def _collect_optional_columns(results: Sequence[Prediction], keys: list[str]) -> dict[str, list[Any]]:
    """Return a column for each of `keys` for which at least one result has a value."""
    columns = {}
    for key in keys:
        cells = [result.get(key) for result in results]
        if any(cells):
            columns[key] = cells
    return columns
