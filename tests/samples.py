"""Small synthetic datasets and images."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

FEW_SHOT_MODELS = ["l3", "retrieval", "lsl", "meta", "relational", "relational-photos", "photos", "prototype"]
DOCUMENT_MODELS = ["bow-sift", "documents", "scratch", "vlbert", "majority"]
TOPICS = {"fruit": "apple pear plum", "tool": "hammer saw drill", "1.10": "river lake sea"}
COLORS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (20, 40, 220)}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def write_documents(
    directory,
    sizes=(("train", 30), ("validation", 9), ("test", 11)),
    is_text_informative=True,
    are_images_informative=True,
):
    """Write one JSONL file for each split. An informative modality has distinct words, or a color, for each class."""
    rng, class_names = np.random.default_rng(0), list(TOPICS)
    (directory / "images").mkdir(parents=True)
    for split, size in sizes:
        rows = []
        for row_index in range(size):
            label_index, images = row_index % 3, []
            for image_index in range([1, 2, 1, 0, 1][row_index % 5] if is_text_informative else 1):
                pixels = rng.integers(0, 100, (6, 5, 3), np.uint8)
                pixels[..., label_index if are_images_informative else rng.integers(3)] += 150
                images.append(f"images/{split}{row_index}-{image_index}.png")
                Image.fromarray(pixels).resize((40, 48), Image.NEAREST).save(directory / images[-1])
            topic = class_names[label_index if is_text_informative else rng.integers(3)]
            words = rng.choice(TOPICS[topic].split(), 1 + row_index % 4)
            text = " ".join(words)
            rows.append(
                {
                    "id": f"{split}{row_index}",
                    "title": "a note",
                    "text": text,
                    "images": images,
                    "label": class_names[label_index],
                }
            )
        write_rows(directory / f"{split}.jsonl", rows)
    return directory


def create_color_image(color, seed):
    """Return a noisy image of one color, which even an encoder with random weights distinguishes from the others."""
    noise = np.random.default_rng(seed).normal(0, 25, (4, 4, 3))
    return Image.fromarray((COLORS[color] + noise).clip(0, 255).astype(np.uint8)).resize((64, 48))


def write_color_images(directory, seeds=range(6)):
    for color in COLORS:
        (directory / color).mkdir(parents=True)
        for seed in seeds:
            create_color_image(color, seed).save(directory / color / f"{seed}.png")
    return directory


def get_result_colors(results):
    return [Path(result["query"]).parent.name for result in results]


def draw_scene(red_x, blue_x, y=32, background="black"):
    """Draw a red circle and a blue square, independently of the ShapeWorld generator."""
    image = Image.new("RGB", (512, 512), background)
    draw = ImageDraw.Draw(image)
    draw.circle((8 * red_x, 8 * y), 46, "red")
    draw.rectangle((8 * blue_x - 42, 8 * y - 42, 8 * blue_x + 42, 8 * y + 42), "blue")
    return image.reduce(8)


def write_episode(directory):
    """Write the images of an episode whose concept is `a red circle is to the left of a blue square .`"""
    directory.mkdir()
    support_coordinates = {"a": (10, 40, 12), "b": (25, 50, 30), "c": (14, 34, 50), "d": (30, 54, 20)}
    coordinates_by_name = support_coordinates | {"e": (20, 44), "no": (44, 20)}
    for name, coordinates in coordinates_by_name.items():
        draw_scene(*coordinates).save(directory / f"{name}.png")
    paths = {name: str(directory / f"{name}.png") for name in coordinates_by_name}
    return {"support": [paths[name] for name in "abcd"], "yes": paths["e"], "no": paths["no"], "directory": directory}
