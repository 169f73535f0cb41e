"""Compare our ShapeWorld's training split with another generator's: print statistics, and save a grid of scenes."""

import argparse
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
from PIL import Image
from scipy import ndimage

from latentlang.data.columns import get_column_values
from latentlang.data.episodes import load_episodes
from latentlang.data.shapeworld.concepts import SpatialConcept
from latentlang.image_io.loading import load_image

SAMPLE_IMAGE_COUNT = 16


def format_values(values: np.ndarray, format_spec: str) -> str:
    return ", ".join(format(value, format_spec) for value in values)


def summarize_split(split: datasets.Dataset) -> tuple[dict[str, str], np.ndarray]:
    """Return formatted statistics by title, and the first `SAMPLE_IMAGE_COUNT` distinct images."""
    support_cells = [cell for support in get_column_values(split, "support") for cell in support]
    use_counts = Counter(cell["bytes"] or cell["path"] for cell in support_cells + get_column_values(split, "query"))
    images = np.stack([np.asarray(load_image(source)) for source in use_counts])
    brightness = images.max(-1)

    blob_counts, blob_areas, blob_peaks = [], [], []
    for image in brightness:
        blob_labels, blob_count = ndimage.label(image)
        blob_ids = range(1, blob_count + 1)
        peaks = ndimage.maximum(image, blob_labels, blob_ids)
        blob_counts.append(blob_count)
        blob_peaks += list(peaks)
        blob_areas += list(ndimage.sum(image, blob_labels, blob_ids) / peaks)
    blob_count_shares = np.bincount(blob_counts) / len(blob_counts)

    concepts = list(filter(None, map(SpatialConcept.parse, set(get_column_values(split, "description")))))
    attribute_counts = [sum(map(bool, concept.subject + concept.object)) for concept in concepts]
    attribute_count_shares = np.bincount(attribute_counts) / len(concepts)

    statistics = {
        "Distinct scenes": f"{len(use_counts):,}",
        "Most uses of one scene": str(max(use_counts.values())),
        "Scenes with 3, 4, 5 separate blobs": format_values(blob_count_shares[3:6], ".0%"),
        "Blob area in pixels, 10th, 50th, 90th percentile": format_values(
            np.percentile(blob_areas, [10, 50, 90]), ".0f"
        ),
        "Blob brightness, 10th and 25th percentile": format_values(np.percentile(blob_peaks, [10, 25]), ".0f"),
        "Mean red, green, blue": format_values(images.mean((0, 1, 2)), ".1f"),
        "Lit pixels in columns 2, 4, 32": format_values((brightness > 0).mean((0, 1))[[2, 4, 32]], ".1%"),
        "Distinct concepts": f"{len(concepts):,}",
        "Concepts that name 1, 2, 3, 4 attributes": format_values(attribute_count_shares[1:], ".0%"),
        "Positive queries": f"{np.mean(get_column_values(split, 'label')):.0%}",
    }
    return statistics, images[:SAMPLE_IMAGE_COUNT]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", help="episodes from the other generator")
    parser.add_argument("output_image", type=Path, help="the PNG to write: two rows of our scenes, then two of theirs")
    args = parser.parse_args()
    statistics, images = summarize_split(load_episodes(None)["train"])
    reference_statistics, reference_images = summarize_split(load_episodes(args.reference)["train"])
    print("| | Ours | Reference |\n|---|---|---|")
    for title in statistics:
        print(f"| {title} | {statistics[title]} | {reference_statistics[title]} |")
    tiles = np.pad([*images, *reference_images], ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=96)
    grid = np.vstack([np.hstack(list(row)) for row in np.split(tiles, 4)])
    Image.fromarray(grid).save(args.output_image)


if __name__ == "__main__":
    main()
