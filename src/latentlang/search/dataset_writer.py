"""Writing labelled images as a Parquet dataset that `datasets.load_dataset` reads."""

import io
import os
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from latentlang.image_io.loading import load_image
from latentlang.image_io.sources import ImageSource
from latentlang.models.few_shot.concept import Concept
from latentlang.pipelines.base import Prediction
from latentlang.utils.manifest import stage_files
from latentlang.utils.validation import NO_CLASS_NAME

from .drafts import Label
from .tables import escape_query

DATASET_FILE_NAME = "train.parquet"
ROW_GROUP_SIZE = 100  # in images
PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")  # Pillow decodes these without a plugin


def write_image_dataset(
    concept: Concept, results: Sequence[Prediction], get_image: Callable[[Any], ImageSource], output_directory: Path
) -> None:
    """Write the columns `image`, `label`, `source` and `score`.

    Args:
        concept: The concept whose labels become a `ClassLabel`. Those of a binary concept are "no" and "yes".
        results: Elements of `Ranking.get_table_rows`.
        get_image: Maps a result's `query` to its image.
        output_directory: The dataset's directory. Only an unedited dataset that latentlang wrote is replaced.
    """
    import datasets

    names: dict[Label, str] = {False: "no", True: "yes"}
    if concept.class_names:
        names = {name: str(name) for name in concept.class_names}
        if any(result["label"] is None for result in results):
            names[None] = NO_CLASS_NAME
    label_ids = {label: index for index, label in enumerate(names)}
    schema = datasets.Features(
        image=datasets.Image(),
        label=datasets.ClassLabel(names=list(names.values())),
        source=datasets.Value("string"),
        score=datasets.Value("float64"),
    ).arrow_schema

    def build_row(result: Prediction) -> dict[str, Any]:
        return result | {"image": _encode_image(get_image(result["query"])), "label": label_ids[result["label"]]}

    with (
        stage_files(output_directory) as staging_directory,
        pq.ParquetWriter(staging_directory / DATASET_FILE_NAME, schema) as writer,
    ):
        for batch in batched(results, ROW_GROUP_SIZE, strict=False):
            writer.write_table(pa.Table.from_pylist(list(map(build_row, batch)), schema))


def _encode_image(image: ImageSource) -> dict[str, Any]:
    """Return a cell of `datasets.Image`: the file's own bytes if its format is portable, and otherwise a PNG."""
    path = Path(image) if isinstance(image, str | os.PathLike) else None
    name = escape_query(path.name) if path else None
    if path and path.suffix.lower() in PORTABLE_SUFFIXES:
        return {"bytes": path.read_bytes(), "path": name}
    buffer = io.BytesIO()
    load_image(image).save(buffer, "PNG")
    return {"bytes": buffer.getvalue(), "path": name and f"{name}.png"}
