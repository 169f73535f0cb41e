"""Saving ShapeWorld as a directory that `load_dataset` reads and `latentlang push` uploads."""

from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from latentlang.data.shapeworld.builder import ShapeWorldConfig, load_shapeworld
from latentlang.data.shapeworld.episodes import SPLIT_SIZES
from latentlang.utils.manifest import FileKind, check_overwrite, stage_files
from latentlang.utils.model_directory import CARD_NAME

from .cards import render_shapeworld_card


def save_shapeworld(output_directory: Path, num_proc: int | None = None, **settings: Any) -> dict[str, int]:
    """Generate ShapeWorld, and write one Parquet file for each split and a dataset card.

    Args:
        output_directory: The destination. A previously saved ShapeWorld dataset in it is replaced.
        num_proc: The number of generator processes.
        **settings: The fields of `ShapeWorldConfig`.

    Returns:
        The number of episodes in each split.
    """
    kind = FileKind.SHAPEWORLD_DATASET
    paths = [output_directory / CARD_NAME, *(output_directory / f"{split}.parquet" for split in SPLIT_SIZES)]
    check_overwrite(paths, kind)
    splits = load_shapeworld(num_proc, **settings)
    with stage_files(output_directory, kind, marker_name=CARD_NAME, stale_paths=paths) as staging_directory:
        for name, split in splits.items():
            pq.write_table(split.with_format("arrow")[:], staging_directory / f"{name}.parquet", row_group_size=1000)
        card = render_shapeworld_card(ShapeWorldConfig(**settings))
        (staging_directory / CARD_NAME).write_text(card, encoding="utf-8")
    return splits.num_rows
