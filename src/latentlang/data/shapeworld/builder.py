"""ShapeWorld as a `datasets` builder.

`datasets` derives the cache directory and the dataset fingerprint from this module's file name, so do not rename it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from latentlang.data.columns import ImageCell, encode_png_cell
from latentlang.utils.caching import get_cache_directory

from .concepts import COLOR_NAMES
from .episodes import SPLIT_SIZES, plan_episodes
from .scenes import COLORS, FIGURE_DTYPE, SHAPES, render_scenes

_FIGURE_FEATURES = {
    "shape": datasets.Value("string"),
    "color": datasets.Value("string"),
    "x": datasets.Value("float32"),
    "y": datasets.Value("float32"),
}
SHAPEWORLD_FEATURES = datasets.Features(
    support=datasets.List(datasets.Image()),
    query=datasets.Image(),
    label=datasets.Value("int64"),
    description=datasets.Value("string"),
    # Only metrics read this column, to check whether a proposed description is true of the support images.
    support_scenes=datasets.List(datasets.List(_FIGURE_FEATURES)),
)
_EPISODES_PER_SHARD = 1000
_PIXELS_PER_RENDER_BATCH = 2**20


@dataclass
class ShapeWorldConfig(datasets.BuilderConfig):
    """Settings of the ShapeWorld generator.

    Args:
        seed: The seed, which determines all of the data.
        sizes: The number of episodes in each split. A split of size 0 is omitted.
        shots: The number of support images in an episode.
        image_size: The width and height of an image, in pixels.
        checked_negatives: Whether to resample a negative query that matches its concept. The papers' data does not.
        palette: The RGB value of each color, in 0..1 and in the order of `COLORS`.
        background: The RGB value of the background, in 0..1.
    """

    seed: int = 0
    sizes: dict[str, int] = field(default_factory=SPLIT_SIZES.copy)
    shots: int = 4
    image_size: int = 64
    checked_negatives: bool = False
    palette: tuple[tuple[float, ...], ...] = tuple(COLORS.values())
    background: tuple[float, ...] = (0, 0, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for split, size in self.sizes.items():
            if split not in SPLIT_SIZES:
                raise ValueError(f"ShapeWorld has no split {split!r}. Choose from: {', '.join(SPLIT_SIZES)}")
            if size < 0:
                raise ValueError(f"The size of {split} must be 0 or more, not {size}")
        if not any(self.sizes.values()):
            raise ValueError("At least one split needs a size above 0")
        for name, minimum, maximum in (("seed", 0, 2**63), ("shots", 1, 256), ("image_size", 16, 512)):
            if not minimum <= getattr(self, name) <= maximum:
                raise ValueError(f"{name} must be between {minimum} and {maximum}, not {getattr(self, name)}")


class ShapeWorld(datasets.ArrowBasedBuilder):
    """Generates and caches the ShapeWorld splits that a `ShapeWorldConfig` specifies."""

    # The cache key contains no hash of this code, so increment the version whenever the output changes.
    VERSION = datasets.Version("1.0.0")
    BUILDER_CONFIG_CLASS = ShapeWorldConfig

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(features=SHAPEWORLD_FEATURES, license="apache-2.0")

    def _split_generators(self, dl_manager: datasets.DownloadManager) -> list[datasets.SplitGenerator]:
        return [
            datasets.SplitGenerator(split, {"split": split, "shard_starts": list(range(0, size, _EPISODES_PER_SHARD))})
            for split, size in self.config.sizes.items()
            if size
        ]

    def _generate_tables(self, split: str, shard_starts: list[int]) -> Iterator[tuple[int, pa.Table]]:
        # Every worker plans the whole split and renders only its own shards, so `num_proc` cannot change the data.
        config = self.config
        plan = plan_episodes(split, config.sizes[split], config.seed, config.shots, config.checked_negatives)
        cell_by_scene_id: dict[int, ImageCell] = {}
        for start in shard_starts:
            rows = slice(start, start + _EPISODES_PER_SHARD)
            unrendered_ids = np.setdiff1d(plan.scene_ids[rows], list(cell_by_scene_id))
            batch_count = 1 + len(unrendered_ids) * config.image_size**2 // _PIXELS_PER_RENDER_BATCH
            for batch_ids in np.array_split(unrendered_ids, batch_count):
                images = render_scenes(plan.scenes[batch_ids], config.image_size, config.palette, config.background)
                cell_by_scene_id.update(zip(batch_ids.tolist(), map(encode_png_cell, images), strict=True))

            support_ids, query_ids = plan.scene_ids[rows, :-1].tolist(), plan.scene_ids[rows, -1].tolist()
            columns = {
                "support": [[cell_by_scene_id[scene_id] for scene_id in ids] for ids in support_ids],
                "query": [cell_by_scene_id[scene_id] for scene_id in query_ids],
                "label": plan.labels[rows],
                "description": [str(concept) for concept in plan.concepts[rows]],
                "support_scenes": [list(map(_serialize_scene, plan.scenes[ids])) for ids in support_ids],
            }
            yield start, pa.table(columns, schema=SHAPEWORLD_FEATURES.arrow_schema)


def _serialize_scene(scene: np.ndarray) -> list[dict[str, Any]]:
    return [
        {"shape": SHAPES[shape_index], "color": COLOR_NAMES[color_index], "x": x, "y": y}
        for is_present, shape_index, color_index, x, y, *_ in scene.tolist()
        if is_present
    ]


def parse_scenes(scenes: list[list[dict[str, Any]]]) -> np.ndarray:
    """Convert one cell of the column `support_scenes` to the input of `SpatialConcept.match_scenes`.

    Args:
        scenes: For each scene, the `shape`, `color`, `x` and `y` of each figure.

    Returns:
        A `FIGURE_DTYPE` array of shape `(scene_count, max_figure_count)`, in which sizes and rotations are zero.
    """
    figures = np.zeros((len(scenes), max(map(len, scenes))), FIGURE_DTYPE)
    stored_fields = figures[["present", "shape", "color", "x", "y"]]  # a view
    for scene_index, scene in enumerate(scenes):
        for figure_index, figure in enumerate(scene):
            shape_index, color_index = SHAPES.index(figure["shape"]), COLOR_NAMES.index(figure["color"])
            stored_fields[scene_index, figure_index] = (True, shape_index, color_index, figure["x"], figure["y"])
    return figures


def load_shapeworld(num_proc: int | None = None, **settings: Any) -> datasets.DatasetDict:
    """Generate ShapeWorld, or read it from the cache.

    Args:
        num_proc: The number of worker processes, which does not affect the data.
        **settings: Fields of `ShapeWorldConfig`.

    Returns:
        The splits, with the columns of `SHAPEWORLD_FEATURES`.
    """
    ShapeWorldConfig(**settings)  # validates the names, since the builder ignores unknown settings
    builder = ShapeWorld(cache_dir=str(get_cache_directory("datasets")), **settings)
    builder.download_and_prepare(num_proc=num_proc)
    return builder.as_dataset()
