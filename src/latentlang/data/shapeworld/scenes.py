"""Geometry, random sampling and rendering of ShapeWorld scenes.

A figure is one element of `FIGURE_DTYPE`, and a scene is a row of figures. Lengths are fractions of the frame, and the
y axis points down. Each shape is defined by a function that gives the distance of a point from it, and zero inside.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

type Color = Sequence[float]  # RGB in 0..1

COLORS = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "magenta": (1, 0, 1),
    "cyan": (0, 1, 1),
    "white": (1, 1, 1),
}
FIGURE_DTYPE = np.dtype(
    [("present", "?"), ("shape", "i1"), ("color", "i1")]
    + [(name, "f4") for name in ("x", "y", "width", "height", "rotation", "shade")]
)
_MAX_FIGURE_COUNT = 5
_MAX_SHADE = 0.33
_MIN_FIGURE_GAP = 0.7 / 64  # with this gap, antialiased edges touch as often as in the original data
_OUTLINE_POINT_COUNT = 48
_IMAGE_TO_FRAME_RATIO = 1.0625  # leaves a margin around the frame for antialiased edges
_MAX_FIGURE_RADIUS = 0.1 * np.sqrt(2)  # half the diagonal of the largest square


def _compute_norm(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.sqrt(x * x + y * y)  # several times as fast as np.hypot


def _compute_box_distance(x: np.ndarray, y: np.ndarray, half_width: np.ndarray, half_height: np.ndarray) -> np.ndarray:
    return _compute_norm(np.maximum(abs(x) - half_width, 0), np.maximum(abs(y) - half_height, 0))


def _compute_cross_distance(
    x: np.ndarray, y: np.ndarray, half_width: np.ndarray, half_height: np.ndarray
) -> np.ndarray:
    horizontal_bar_distance = _compute_box_distance(x, y, half_width, half_height / 3)
    vertical_bar_distance = _compute_box_distance(x, y, half_width / 3, half_height)
    return np.minimum(horizontal_bar_distance, vertical_bar_distance)


def _compute_ellipse_distance(
    x: np.ndarray, y: np.ndarray, half_width: np.ndarray, half_height: np.ndarray
) -> np.ndarray:
    """Return the distance along the ray from the center, which approximates the Euclidean distance."""
    return _compute_norm(x, y) * (1 - 1 / np.maximum(_compute_norm(x / half_width, y / half_height), 1))


def _compute_semicircle_distance(
    x: np.ndarray, y: np.ndarray, half_width: np.ndarray, half_height: np.ndarray
) -> np.ndarray:
    y = y + half_height
    arc_distance = np.maximum(_compute_norm(x, np.maximum(y, 0)) - half_width, 0)
    return _compute_norm(arc_distance, np.minimum(y, 0))


def _compute_polygon_distance(
    side_count: int, x: np.ndarray, y: np.ndarray, _half_width: np.ndarray, half_height: np.ndarray
) -> np.ndarray:
    """Return the distance from a regular polygon with an odd `side_count` and a horizontal base."""
    half_sector_angle = np.pi / side_count
    radius = 2 * half_height / (1 + math.cos(half_sector_angle))
    y = y + radius - half_height
    angle = np.arctan2(x, y)
    angle -= np.rint(angle / (2 * half_sector_angle)) * (2 * half_sector_angle)
    center_distance = _compute_norm(x, y)
    normal_offset = center_distance * np.cos(angle) - radius * math.cos(half_sector_angle)
    tangent_offset = center_distance * abs(np.sin(angle)) - radius * math.sin(half_sector_angle)
    return _compute_norm(np.maximum(normal_offset, 0), np.maximum(tangent_offset, 0))


class _ShapeGeometry(NamedTuple):
    compute_distance: Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    aspect_ratio: float | None  # height over width, or `None` if it is sampled for each figure


_GEOMETRY_BY_SHAPE = {
    "square": _ShapeGeometry(_compute_box_distance, 1),
    "rectangle": _ShapeGeometry(_compute_box_distance, None),
    "triangle": _ShapeGeometry(partial(_compute_polygon_distance, 3), np.sqrt(3) / 2),
    "pentagon": _ShapeGeometry(partial(_compute_polygon_distance, 5), np.cos(np.pi / 10)),
    "cross": _ShapeGeometry(_compute_cross_distance, 1),
    "circle": _ShapeGeometry(_compute_ellipse_distance, 1),
    "semicircle": _ShapeGeometry(_compute_semicircle_distance, 0.5),
    "ellipse": _ShapeGeometry(_compute_ellipse_distance, None),
}
SHAPES = tuple(_GEOMETRY_BY_SHAPE)
ASPECT_RATIOS = np.array([geometry.aspect_ratio or np.nan for geometry in _GEOMETRY_BY_SHAPE.values()])


def compute_distances(figures: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Compute the distance of points from figures.

    Args:
        figures: A `FIGURE_DTYPE` array of shape `(figure_count,)`.
        x: The x coordinates of each figure's points, broadcastable to `(figure_count, point_count)`.
        y: Their y coordinates, of the same shape.

    Returns:
        Distances of shape `(figure_count, point_count)`, which are zero inside the figure.
    """
    x, y = x - figures["x"][:, None], y - figures["y"][:, None]
    cos, sin = np.cos(figures["rotation"])[:, None], np.sin(figures["rotation"])[:, None]
    x, y = x * cos + y * sin, y * cos - x * sin
    distances = np.empty_like(x)
    for shape_index in set(figures["shape"].tolist()):
        geometry = _GEOMETRY_BY_SHAPE[SHAPES[shape_index]]
        has_shape = figures["shape"] == shape_index
        half_width, half_height = figures["width"][has_shape, None] / 2, figures["height"][has_shape, None] / 2
        distances[has_shape] = geometry.compute_distance(x[has_shape], y[has_shape], half_width, half_height)
    return distances


@cache
def _compute_unit_outlines() -> np.ndarray:
    """Return boundary points of shape `(2, shape_count, point_count)`, in units of half width and half height."""
    angles = np.linspace(0, 2 * np.pi, _OUTLINE_POINT_COUNT, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles)])
    radii = np.linspace(0, 1.5, 600)
    outlines = []
    for geometry in _GEOMETRY_BY_SHAPE.values():
        half_width, half_height = np.array(1.0), np.array(geometry.aspect_ratio or 1.0)
        x, y = directions[0, :, None] * radii, directions[1, :, None] * radii * half_height
        is_inside = geometry.compute_distance(x, y, half_width, half_height) == 0
        outlines.append(directions * (radii * is_inside).max(1))
    return np.stack(outlines, 1).astype("f4")


def _compute_outlines(figures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y coordinates of each figure's boundary points, of shape `(figure_count, point_count)`."""
    x, y = _compute_unit_outlines()[:, figures["shape"]]
    x, y = x * figures["width"][:, None] / 2, y * figures["height"][:, None] / 2
    cos, sin = np.cos(figures["rotation"])[:, None], np.sin(figures["rotation"])[:, None]
    return figures["x"][:, None] + x * cos - y * sin, figures["y"][:, None] + x * sin + y * cos


def sample_scenes(count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample scenes of four or five figures that are inside the frame and do not overlap, by rejection sampling.

    Args:
        count: The number of scenes.
        rng: The random generator.

    Returns:
        A `FIGURE_DTYPE` array of shape `(count, 5)`. In a scene of four figures, the last has `present=False`.
    """
    scenes = np.zeros((count, _MAX_FIGURE_COUNT), FIGURE_DTYPE)
    figure_counts = rng.integers(_MAX_FIGURE_COUNT - 1, _MAX_FIGURE_COUNT + 1, count)
    for figure_index in range(_MAX_FIGURE_COUNT):
        pending_indices = np.flatnonzero(figure_counts > figure_index)
        while len(pending_indices):
            candidates = _sample_figures(len(pending_indices), rng)
            is_valid = _is_inside_frame(candidates)
            previous_figures = scenes[pending_indices[is_valid], :figure_index]
            overlaps = _detect_overlaps(candidates[is_valid].repeat(figure_index), previous_figures.ravel())
            is_valid[is_valid] = ~overlaps.reshape(previous_figures.shape).any(1)
            scenes[pending_indices[is_valid], figure_index] = candidates[is_valid]
            pending_indices = pending_indices[~is_valid]
    return scenes


def _sample_figures(count: int, rng: np.random.Generator) -> np.ndarray:
    figures = np.zeros(count, FIGURE_DTYPE)
    figures["present"] = True
    figures["shape"] = rng.integers(len(SHAPES), size=count)
    figures["color"] = rng.integers(len(COLORS), size=count)
    figures["x"], figures["y"] = rng.random((2, count))
    figures["width"] = rng.uniform(0.1, 0.2, count)
    fixed_ratios = ASPECT_RATIOS[figures["shape"]]
    random_ratios = 1 / rng.uniform(2, 3, count)
    figures["height"] = figures["width"] * np.where(np.isnan(fixed_ratios), random_ratios, fixed_ratios)
    figures["rotation"] = rng.uniform(0, 2 * np.pi, count)
    # A normal distribution, truncated at one standard deviation.
    figures["shade"] = _MAX_SHADE * ndtri(rng.uniform(ndtr(-1), ndtr(1), count))
    return figures


def _compute_bounding_radii(figures: np.ndarray) -> np.ndarray:
    return np.hypot(figures["width"], figures["height"]) / 2


def _is_inside_frame(figures: np.ndarray) -> np.ndarray:
    is_inside = np.ones(len(figures), bool)
    center_offsets = np.maximum(abs(figures["x"] - 0.5), abs(figures["y"] - 0.5))
    is_near_border = center_offsets + _compute_bounding_radii(figures) > 0.5
    outlines = np.stack(_compute_outlines(figures[is_near_border]))
    is_inside[is_near_border] = (abs(outlines - 0.5) < 0.5).all((0, 2))
    return is_inside


def _detect_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether each pair of figures is closer than `_MIN_FIGURE_GAP`. Bounding circles filter the pairs first."""
    center_distances = np.hypot(first["x"] - second["x"], first["y"] - second["y"])
    overlaps = center_distances < _compute_bounding_radii(first) + _compute_bounding_radii(second) + _MIN_FIGURE_GAP
    first, second = first[overlaps], second[overlaps]
    distances_from_first = compute_distances(first, *_compute_outlines(second))
    distances_from_second = compute_distances(second, *_compute_outlines(first))
    overlaps[overlaps] = np.minimum(distances_from_first, distances_from_second).min(1) < _MIN_FIGURE_GAP
    return overlaps


def render_scenes(
    scenes: np.ndarray, size: int, palette: Sequence[Color] = tuple(COLORS.values()), background: Color = (0, 0, 0)
) -> np.ndarray:
    """Rasterize scenes with antialiasing. Each figure is evaluated only in a square window around its center.

    Args:
        scenes: A `FIGURE_DTYPE` array of shape `(scene_count, figure_count)`.
        size: The width and height of an image, in pixels.
        palette: The RGB value of each color, in the order of `COLORS`.
        background: The RGB value of the background.

    Returns:
        uint8 images of shape `(scene_count, size, size, 3)`.
    """
    background_image = np.full((size, size, 3), np.multiply(background, 255)).astype(np.uint8)
    images = np.repeat(background_image[None], len(scenes), 0)
    pixel_spacing = 1 / (size - 1)
    window_size = min(size, int(2 * (_MAX_FIGURE_RADIUS + pixel_spacing) / _IMAGE_TO_FRAME_RATIO / pixel_spacing) + 2)
    window_rows, window_columns = np.indices((window_size, window_size)).reshape(2, -1)

    def compute_window_starts(centers: np.ndarray) -> np.ndarray:
        center_pixels = ((centers - 0.5) / _IMAGE_TO_FRAME_RATIO + 0.5) / pixel_spacing
        return np.clip(np.rint(center_pixels - (window_size - 1) / 2), 0, size - window_size).astype(int)

    def to_frame_coordinates(pixel_indices: np.ndarray) -> np.ndarray:
        return ((pixel_indices * pixel_spacing - 0.5) * _IMAGE_TO_FRAME_RATIO + 0.5).astype("f4")

    for layer in scenes.T:  # one figure of every scene
        scene_indices = np.flatnonzero(layer["present"])
        figures = layer[scene_indices]
        rows = compute_window_starts(figures["y"])[:, None] + window_rows
        columns = compute_window_starts(figures["x"])[:, None] + window_columns
        opacity = 1 - compute_distances(figures, to_frame_coordinates(columns), to_frame_coordinates(rows)) * size

        # A positive shade blends the color with white, and a negative one with black.
        base_colors, shades = np.asarray(palette, "f4")[figures["color"]], figures["shade"][:, None]
        colors = 255 * (base_colors + abs(shades) * ((shades > 0) - base_colors))

        visible_points = np.nonzero(opacity > 0)
        figure_indices, _ = visible_points
        pixel_indices = (scene_indices[figure_indices], rows[visible_points], columns[visible_points])
        old_pixels = images[pixel_indices]
        alpha = opacity[visible_points][:, None]
        images[pixel_indices] = old_pixels + alpha * (colors[figure_indices] - old_pixels)
    return images
