"""Segmentation of objects on a plain background of any color, and hand-crafted features of each object.

A region's feature vector is its geometry (mask, x, y and radius, in fractions of the image size) and then its
appearance: mean color, color variation, log area and circular harmonics of its shape.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from latentlang.image_io.transforms import get_border_pixels

_RING_COUNT = 6
_HARMONIC_COUNT = 9
GEOMETRY_SIZE = 4
APPEARANCE_SIZE = 3 + 2 + _RING_COUNT * _HARMONIC_COUNT + 2 * (_HARMONIC_COUNT - 1)
_RADIUS_INDEX = GEOMETRY_SIZE - 1
_COLOR_VARIATION_INDEX = GEOMETRY_SIZE + 3
_HARMONICS_SLICE = slice(5, 5 + _RING_COUNT * _HARMONIC_COUNT)  # of the appearance

# A pixel's contrast is its largest absolute difference from the background over the channels, from 0 to 255.
_MIN_CONTRAST = 12
_MIN_RELATIVE_CONTRAST = 0.2  # of the neighboring pixels' contrast. Anything fainter is blur or JPEG ringing
_MIN_TOTAL_CONTRAST = 500  # summed over an object's pixels
_MIN_PIXEL_COUNT = 6
_PADDING = 3  # background pixels between the images of a batch

# These were tuned to separate ShapeWorld's validation images, clean and as JPEGs, from cut-out photographs.
_MAX_SHAPE_DEVIATION = 1.5  # RMS of the standardized harmonics
_MAX_EXTRA_COLOR_VARIATION = 0.25  # above the mean of the training images
_MAX_FLAT_COLOR_VARIATION = 0.02
_MIN_RELATIVE_SPREAD = 0.6  # the spread of the objects' centers, divided by the radius of a disc of their total area


class _Segmentation(NamedTuple):
    """The objects of a batch of images. Each object is a consecutive run of the foreground pixels."""

    background_colors: np.ndarray  # (images, 3)
    image_indices: np.ndarray  # (objects,)
    pixel_counts: np.ndarray  # (objects,)
    coordinates: np.ndarray  # (2, pixels): x and y
    colors: np.ndarray  # (3, pixels): differences from the background color


def extract_regions(pixel_values: torch.Tensor, max_objects: int) -> torch.Tensor:
    """Segment images into objects, and compute the features of each.

    Args:
        pixel_values: uint8 images of shape (images, 3, height, width).
        max_objects: The number of objects to keep in each image.

    Returns:
        Features of shape (images, max_objects, GEOMETRY_SIZE + APPEARANCE_SIZE), with the largest object first. The
        mask of a padding region is 0. An image without objects has one region, its background.
    """
    objects = _segment_objects(pixel_values.cpu())
    regions = np.zeros((len(pixel_values), max_objects, GEOMETRY_SIZE + APPEARANCE_SIZE), "f4")
    regions[:, 0, :GEOMETRY_SIZE] = 1, 0.5, 0.5, 0.5
    if len(objects.pixel_counts):
        features = _compute_object_features(objects, image_size=pixel_values.shape[-1])
        order = np.lexsort((-objects.pixel_counts, objects.image_indices))
        image_indices = objects.image_indices[order]
        size_ranks = np.arange(len(order)) - np.searchsorted(image_indices, image_indices)
        is_kept = size_ranks < max_objects
        regions[image_indices[is_kept], size_ranks[is_kept]] = features[order[is_kept]]
    regions[..., GEOMETRY_SIZE : GEOMETRY_SIZE + 3] += objects.background_colors[:, None] / 255
    return torch.from_numpy(regions).to(pixel_values.device)


def compute_scene_statistics(regions: torch.Tensor) -> torch.Tensor:
    """Summarize each image's regions, for out-of-distribution detection.

    Args:
        regions: The result of `extract_regions`.

    Returns:
        Shape (images, 4): the largest radius, the total area, the area-weighted color variation and the region count.
    """
    mask, radius = regions[..., 0], regions[..., _RADIUS_INDEX]
    area = radius.square()
    color_variation = (regions[..., _COLOR_VARIATION_INDEX] * area).sum(1) / area.sum(1)
    return torch.stack([radius.amax(1), area.sum(1), color_variation, mask.sum(1)], 1)


def is_single_textured_object(
    regions: torch.Tensor, standardized_appearance: torch.Tensor, mean_color_variation: torch.Tensor
) -> torch.Tensor:
    """Detect photographs of one object on a plain background.

    Such a photograph has the scene statistics of a noisy JPEG of shapes. But it segments into one region or into
    adjacent fragments, whereas the JPEG still has two separate, typical shapes. A drawing in flat colors is accepted
    even with one shape.

    Args:
        regions: The result of `extract_regions`.
        standardized_appearance: The regions' appearance, standardized by the training objects.
        mean_color_variation: The mean color variation of the training images, as a scalar.

    Returns:
        A boolean tensor of shape (images,).
    """
    mask, centers, color_variation = regions[..., 0] > 0, regions[..., 1:3], regions[..., _COLOR_VARIATION_INDEX]
    has_typical_shape = standardized_appearance[..., _HARMONICS_SLICE].square().mean(2) < _MAX_SHAPE_DEVIATION**2
    is_typical = mask & has_typical_shape & (color_variation < mean_color_variation + _MAX_EXTRA_COLOR_VARIATION)
    is_drawing = ((is_typical & (color_variation < _MAX_FLAT_COLOR_VARIATION)) | ~mask).all(1)

    area = regions[..., _RADIUS_INDEX, None].square()
    centroid = (area * centers).sum(1, keepdim=True) / area.sum(1, keepdim=True)
    relative_spread = (area * (centers - centroid).square()).sum((1, 2)).sqrt() / area.sum((1, 2))
    has_separate_shapes = (is_typical.sum(1) >= 2) & (relative_spread > _MIN_RELATIVE_SPREAD)
    return ~(is_drawing | has_separate_shapes)


def _compute_object_features(objects: _Segmentation, image_size: int) -> np.ndarray:
    """Return the features (objects, GEOMETRY_SIZE + APPEARANCE_SIZE), with colors relative to the background.

    The shape is described by circular harmonics on concentric rings around the center. Their magnitudes are invariant
    to rotation and scale: a triangle has a strong third harmonic at any angle.
    """
    pixel_counts, coordinates, colors = objects.pixel_counts, objects.coordinates, objects.colors
    starts = pixel_counts.cumsum() - pixel_counts

    def sum_by_object(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts, -1)

    color_weights = np.square(np.square(colors / 255).sum(0)) ** 2  # suppresses antialiased edge pixels
    mean_color = sum_by_object(colors * color_weights) / sum_by_object(color_weights)
    object_colors = mean_color.repeat(pixel_counts, 1)
    coverage = ((colors * object_colors).sum(0) / np.maximum(np.square(object_colors).sum(0), 1)).clip(0.01, 1)
    area = sum_by_object(coverage)
    color_variation = sum_by_object(abs(colors - coverage * object_colors).sum(0)) / area / 255

    center = sum_by_object(coordinates * coverage) / area
    x, y = coordinates - center.repeat(pixel_counts, 1)
    distance = np.sqrt(x * x + y * y)
    rms_radius = np.maximum(np.sqrt(sum_by_object(distance**2 * coverage) / area), 0.5)

    ring_radii = np.linspace(0.3, 1.8, _RING_COUNT, dtype="f4")[:, None]
    ring_weights = coverage * np.exp(-8 * np.square(distance / rms_radius.repeat(pixel_counts) - ring_radii))
    phases = np.arctan2(y, x) * np.arange(_HARMONIC_COUNT, dtype="f4")[:, None]
    # The basis fades out at the center, where the angle is undefined.
    fourier_basis = (np.concatenate([np.cos(phases), np.sin(phases)]) * np.minimum(distance, 1)).T.copy()
    pixel_indices, row_offsets = np.arange(len(x)), np.append(starts, len(x))
    ring_moments = [csr_array((weights, pixel_indices, row_offsets)) @ fourier_basis for weights in ring_weights]
    moments = (np.stack(ring_moments, 1) / area[:, None, None]).reshape(-1, _RING_COUNT, 2, _HARMONIC_COUNT)
    magnitudes = np.sqrt(np.square(moments).sum(2)).reshape(len(area), -1)
    # These depend on the rotation, for concepts such as "points up".
    oriented_moments = moments[..., 1:].sum(1).reshape(len(area), -1)

    geometry = [np.ones_like(area), *center / image_size, rms_radius * 2**0.5 / image_size]
    log_area = np.log(area / image_size**2) / 10
    return np.column_stack([*geometry, *mean_color / 255, color_variation, log_area, magnitudes, oriented_moments])


def _segment_objects(pixel_values: torch.Tensor) -> _Segmentation:
    """Return the objects of uint8 images (images, 3, height, width) on the CPU, with touching objects separated.

    The images are stacked vertically into one canvas. After thresholding, every step reads only the foreground pixels,
    which are addressed by their flat index in the canvas.
    """
    border_pixels = get_border_pixels(pixel_values).short()
    background_colors = border_pixels.median(2).values
    noise_levels = (border_pixels - background_colors[..., None]).abs().amax(1).median(1).values.numpy()
    image_count, _, height, width = pixel_values.shape
    stride = width + _PADDING
    differences = torch.zeros(3, image_count, height + _PADDING, stride, dtype=torch.int16)
    torch.sub(pixel_values.transpose(0, 1), background_colors.T[..., None, None], out=differences[..., :height, :width])
    contrast_map, canvas = differences.abs().amax(0).numpy(), differences.flatten(1).numpy()

    foreground = np.flatnonzero(contrast_map > (_MIN_CONTRAST + 2 * noise_levels)[:, None, None])
    neighbor_offsets = [sign * offset for sign in (1, -1) for offset in (2, 2 * stride, stride + 1, stride - 1)]
    neighbor_contrast = np.max([contrast_map.take(foreground + offset) for offset in neighbor_offsets], 0)
    foreground = foreground[contrast_map.take(foreground) > _MIN_RELATIVE_CONTRAST * neighbor_contrast]
    image_indices, rows, columns = np.unravel_index(foreground, contrast_map.shape)
    contrast, colors = contrast_map.take(foreground), canvas.take(foreground, 1).astype("f4")

    # A seed is a connected area of flat color. A blob with several seeds is split, and false splits are then merged.
    blocks = np.stack([canvas.take(foreground + offset, 1) for offset in (0, 1, stride, stride + 1)])
    is_flat = np.ptp(blocks, axis=0).max(0) <= 3 * noise_levels[image_indices] + 2 + contrast // 8
    canvas_shape = (contrast_map.size // stride, stride)
    blob_ids = _find_connected_components(foreground, canvas_shape, structure=None)
    seed_ids = _find_connected_components(foreground[is_flat], canvas_shape, structure=np.ones((3, 3)))
    points = np.stack([rows, columns, blob_ids * 4 * stride], 1)  # the third axis keeps different blobs far apart
    segment_ids = _split_blobs(blob_ids, seed_ids, is_flat, points)
    segment_ids = _merge_segments(segment_ids, segment_ids != blob_ids, foreground, colors, contrast, stride)

    pixel_counts = np.bincount(segment_ids)
    is_object = (pixel_counts >= _MIN_PIXEL_COUNT) & (np.bincount(segment_ids, contrast) >= _MIN_TOTAL_CONTRAST)
    order = segment_ids.argsort(kind="stable")
    order, pixel_counts = order[is_object[segment_ids[order]]], pixel_counts[is_object]
    return _Segmentation(
        background_colors=background_colors.numpy(),
        image_indices=image_indices[order[pixel_counts.cumsum() - 1]],
        pixel_counts=pixel_counts,
        coordinates=np.stack([columns[order], rows[order]]).astype("f4") + 0.5,
        colors=colors.take(order, 1),
    )


def _find_connected_components(
    flat_indices: np.ndarray, shape: tuple[int, int], structure: np.ndarray | None
) -> np.ndarray:
    """Return the component id, from 1, of each pixel of `flat_indices`. `structure` is as in `ndimage.label`."""
    mask = np.zeros(shape, bool)
    mask.ravel()[flat_indices] = True
    return ndimage.label(mask, structure)[0].take(flat_indices)


def _split_blobs(blob_ids: np.ndarray, seed_ids: np.ndarray, is_flat: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return each pixel's segment id: its blob id or, in a blob with several seeds, a new id for the nearest seed.

    `seed_ids` has one entry for each pixel where `is_flat` is true.
    """
    blob_by_seed = np.zeros(seed_ids.max(initial=0) + 1, int)
    blob_by_seed[seed_ids] = blob_ids[is_flat]
    blob_count = blob_ids.max(initial=0) + 1
    has_several_seeds = (np.bincount(blob_by_seed, minlength=blob_count) > 1)[blob_ids]
    is_seed, is_unassigned = has_several_seeds & is_flat, has_several_seeds & ~is_flat
    segment_ids = blob_ids.copy()
    segment_ids[is_seed] = blob_count + seed_ids[has_several_seeds[is_flat]]
    if is_unassigned.any():
        # A flat pixel represents the center of its 2x2 block. The thousandths break ties independently of the batch.
        tree = KDTree(points[is_seed] + (0.501, 0.502, 0), balanced_tree=False)
        _, nearest_seeds = tree.query(points[is_unassigned])
        segment_ids[is_unassigned] = segment_ids[is_seed][nearest_seeds]
    return segment_ids


def _merge_segments(
    segment_ids: np.ndarray,
    is_split: np.ndarray,
    flat_indices: np.ndarray,
    colors: np.ndarray,
    contrast: np.ndarray,
    stride: int,
) -> np.ndarray:
    """Return new segment ids, after merging split segments that have similar colors and a long common boundary.

    Two distinct objects touch only along a short, low-contrast boundary.
    """
    if not is_split.any():
        return segment_ids
    segment_count = segment_ids.max() + 1
    split_ids, flat_indices = segment_ids[is_split], flat_indices[is_split]
    colors, contrast = colors[:, is_split], contrast[is_split].astype("f4")

    # Pair each pixel with its right and lower neighbors, and keep the pairs that cross a segment boundary.
    pixels = np.tile(np.arange(len(flat_indices)), 2)
    neighbor_indices = np.concatenate([flat_indices + 1, flat_indices + stride])
    neighbors = np.searchsorted(flat_indices, neighbor_indices).clip(max=len(flat_indices) - 1)
    is_boundary = (flat_indices[neighbors] == neighbor_indices) & (split_ids[pixels] != split_ids[neighbors])
    pixels, neighbors = pixels[is_boundary], neighbors[is_boundary]
    segment_pairs = np.sort([split_ids[pixels], split_ids[neighbors]], 0)
    pair_contrast = np.minimum(contrast[pixels], contrast[neighbors])
    boundaries = coo_array((pair_contrast, segment_pairs), (segment_count, segment_count))
    boundaries.sum_duplicates()
    first, second = boundaries.coords

    total_contrast = np.maximum(np.bincount(split_ids, contrast, segment_count), 1)
    color_sums = np.stack([np.bincount(split_ids, channel * contrast, segment_count) for channel in colors])
    mean_colors = color_sums / total_contrast
    mean_contrast = np.maximum(abs(mean_colors).max(0), 1)
    areas = total_contrast / mean_contrast
    min_area = np.minimum(areas[first], areas[second])
    min_contrast = np.minimum(mean_contrast[first], mean_contrast[second])
    max_contrast = np.maximum(mean_contrast[first], mean_contrast[second])
    relative_length = boundaries.data / min_contrast / np.sqrt(min_area)
    color_difference = abs(mean_colors[:, first] - mean_colors[:, second]).max(0) / max_contrast
    should_merge = (relative_length > 0.6 + 1.5 * color_difference) | (min_area < 10)

    edges = (first[should_merge], second[should_merge])
    graph = coo_array((np.ones(should_merge.sum()), edges), (segment_count, segment_count))
    return connected_components(graph, directed=False)[1][segment_ids]
