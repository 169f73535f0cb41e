"""`latentlang predict --data`: running a pipeline on the rows of data files, and writing the predictions.

An invalid row yields `{"error": message}`, and does not affect the others.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import transformers
from transformers import PreTrainedConfig

from latentlang.data.columns import parse_text_cell
from latentlang.data.shinra import format_shinra_submission
from latentlang.data.splits import DataSource, read_splits
from latentlang.data.table_writing import TableRow, find_unused_prefix, open_table_writer, restore_numbers
from latentlang.data.tables import Table, TableOptions
from latentlang.pipelines.base import Prediction
from latentlang.utils.validation import validate_choices

from .document_task import DocumentTask
from .evaluate import get_task
from .predict import NamedPrediction
from .tasks import apply_saved_column_mapping

_ROW_BATCH_SIZE = 1024

type _PredictionWriter = Callable[[Table, slice, Iterable[TableRow]], None]  # (table, rows, their predictions)


@dataclass
class TableSource:
    """The data files whose rows are to be predicted.

    Args:
        source: Files, a directory or a Hub id.
        options: How to read the files.
        split: The split to read. By default all the named files or, of a directory or Hub id, `test` or the only split.
    """

    source: DataSource
    options: TableOptions
    split: str | None = None

    def read_tables(self, config: PreTrainedConfig) -> list[Table]:
        """Read the files of the selected split.

        Args:
            config: The configuration of the model, which determines the columns to read.

        Returns:
            One table per file.
        """
        options = apply_saved_column_mapping(config, self.options)
        tables = read_splits(self.source, get_task(config).columns, options, merge_files=self.split is None).tables
        default_split = "test" if len(tables) > 1 else next(iter(tables))
        split = self.split or default_split
        validate_choices([split], tables, "--split")
        return tables[split]


def predict_rows(
    pipeline: transformers.Pipeline,
    source: TableSource,
    output_path: Path | None = None,
    shinra_language: str | None = None,
    **pipeline_kwargs: Any,
) -> Iterator[NamedPrediction]:
    """Run a pipeline on every row of some data files.

    Args:
        pipeline: A few-shot or document pipeline.
        source: The files to read.
        output_path: A table to write, with the input columns followed by the predictions.
        shinra_language: If set, predictions are yielded as SHINRA2020-ML submission records for this language.
        **pipeline_kwargs: Options of the document pipeline, such as `top_k`.

    Yields:
        The id or location of each row, and its prediction or error.
    """
    config = pipeline.model.config
    if (shinra_language or pipeline_kwargs) and not isinstance(get_task(config), DocumentTask):
        raise ValueError(f"--{next(iter(pipeline_kwargs), 'shinra')} requires a document model")
    pipeline([], **pipeline_kwargs)  # validates the options, whose errors would otherwise be attributed to rows
    tables = source.read_tables(config)
    prediction_types = _get_prediction_types(config, pipeline_kwargs)
    writer = _open_prediction_writer(output_path, tables, prediction_types) if output_path else nullcontext()
    with writer as write_predictions:
        for table in tables:
            titles = table.read_column("title", parse_text_cell, required=False) if shinra_language else []
            for rows, predictions in _predict_table(pipeline, table, pipeline_kwargs):
                if write_predictions:
                    write_predictions(table, rows, predictions)
                for row, prediction in enumerate(predictions, rows.start):
                    name = str(prediction.get("id", table.origins[row]))
                    if shinra_language and "label" in prediction:
                        prediction = format_shinra_submission(prediction, titles[row], shinra_language)
                    yield name, prediction


def _predict_table(
    pipeline: transformers.Pipeline, table: Table, pipeline_kwargs: dict[str, Any]
) -> Iterator[tuple[slice, list[Prediction]]]:
    """Yield each batch of rows of `table`, with one prediction or error per row."""
    config = pipeline.model.config
    inputs = table.to_rows(get_task(config).read_pipeline_inputs(table, config))

    def predict_with_bisection(rows: list[int]) -> list[Prediction]:
        """Return predictions for `rows`. A failing batch is halved until the invalid rows are isolated."""
        try:
            outputs = pipeline([inputs[row] for row in rows], **pipeline_kwargs)
        except ValueError as error:
            if len(rows) == 1:
                return [{"error": f"{table.origins[rows[0]]}: {error}"}]
            middle = len(rows) // 2
            return predict_with_bisection(rows[:middle]) + predict_with_bisection(rows[middle:])
        if "top_k" not in pipeline_kwargs:
            return outputs
        return [_merge_ranking(ranking, inputs[row]["id"]) for ranking, row in zip(outputs, rows, strict=True)]

    for start in range(0, len(inputs), _ROW_BATCH_SIZE):
        batch = slice(start, start + _ROW_BATCH_SIZE)
        rows = range(len(inputs))[batch]
        valid_rows = [row for row in rows if row not in table.row_errors]
        predictions = dict(zip(valid_rows, predict_with_bisection(valid_rows), strict=True))
        yield batch, [predictions[row] if row in predictions else {"error": table.row_errors[row]} for row in rows]


def _merge_ranking(ranking: list[Prediction], document_id: Any) -> Prediction:
    """Return a document's top-k predictions as one, with lists of labels and scores as from a multi-label model."""
    top_prediction = ranking[0] if ranking else {}
    labels = [prediction["label"] for prediction in ranking]
    scores = [prediction["score"] for prediction in ranking]
    return {"id": document_id, **top_prediction, "label": labels, "score": scores}


def _get_prediction_types(config: PreTrainedConfig, pipeline_kwargs: dict[str, Any]) -> dict[str, pa.DataType]:
    """Return the Arrow type of each key of a prediction, which the writer needs before the first row."""
    if not isinstance(get_task(config), DocumentTask):
        types = {"label": pa.bool_(), "score": pa.float64(), "description": pa.string(), "reason": pa.string()}
    elif config.multi_label or "top_k" in pipeline_kwargs:
        types = {"label": pa.list_(pa.string()), "score": pa.list_(pa.float64())}
    else:
        types = {"label": pa.string(), "score": pa.float64()}
    if pipeline_kwargs.get("explain"):
        types |= {"words": pa.list_(pa.string()), "image_share": pa.float64()}
    return types | {"error": pa.string()}


@contextmanager
def _open_prediction_writer(
    path: Path, tables: list[Table], prediction_types: dict[str, pa.DataType]
) -> Iterator[_PredictionWriter]:
    """Yield a function that appends input rows with their predictions. The file appears atomically on exit."""
    input_names = list(dict.fromkeys(name for table in tables for name in table.columns))
    prefix = find_unused_prefix(prediction_types, input_names)
    is_parquet = path.suffix.lower() == ".parquet"
    column_types = {name: _infer_arrow_type(name, tables) if is_parquet else None for name in input_names}
    column_types |= {prefix + name: arrow_type for name, arrow_type in prediction_types.items()}
    with open_table_writer(path, column_types) as write_rows:

        def write_predictions(table: Table, rows: slice, predictions: Iterable[TableRow]) -> None:
            input_rows = table.to_rows({name: table.get_cells(name, rows) for name in table.columns})
            output_rows = []
            for input_row, prediction in zip(input_rows, predictions, strict=True):
                output_rows.append(input_row | {prefix + name: prediction.get(name) for name in prediction_types})
            write_rows(output_rows)

        yield write_predictions


def _infer_arrow_type(column_name: str, tables: list[Table]) -> pa.DataType | None:
    """Return the type of a column across `tables`, or `None` if it has mixed types and must be written as text."""
    columns = [table.columns[column_name] for table in tables if column_name in table.columns]
    try:
        arrays = [pa.array(restore_numbers(column)) if isinstance(column, list) else column for column in columns]
    except pa.ArrowException, OverflowError:
        return None
    types = {array.type for array in arrays}
    return types.pop() if len(types) == 1 else None
