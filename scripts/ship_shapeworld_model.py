"""Train the shipped ShapeWorld model, and evaluate it on clean, perturbed and out-of-distribution images."""

import argparse
import io
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from write_cards import REPOSITORY_ROOT, render_shipped_card, write_cards

import latentlang
from latentlang.hub.cards import build_card_record
from latentlang.image_io.discovery import list_images
from latentlang.image_io.loading import load_image
from latentlang.models.auto import choose_device, load_model, load_pipeline
from latentlang.training.recipes import read_recipe

SHIPPED_FILE_PATTERNS = ("config.json", "model.safetensors", "processor_config.json", "tokenizer*.json")
RECIPE_OVERRIDES: dict[str, Any] = {
    "max_steps": 1500,
    "eval_steps": 500,
}  # the recipe's own schedule is sized to take one minute
HIGH_CONFIDENCE_THRESHOLD = 0.9
SYNTHETIC_EPISODE_COUNT = 300

type Episode = dict[str, Any]


def _encode_jpeg(image: Image.Image, quality: int = 75) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def _resize_and_pad(image: Image.Image, border: int | tuple[int, int, int, int], color: str) -> Image.Image:
    return ImageOps.expand(image.resize((256, 256), Image.Resampling.BICUBIC), border, color)


def _add_title_bar(image: Image.Image) -> Image.Image:
    window = _resize_and_pad(image, (0, 24, 0, 0), "lightgrey")
    ImageDraw.Draw(window).text((8, 6), "Figure 1", "black")
    return window


PERTURBATIONS: dict[str, Callable[[Image.Image], Any]] = {
    "Clean": lambda image: image,
    "A white frame of 2 px, at 256 px": lambda image: _resize_and_pad(image, 2, "white"),
    "A title bar": _add_title_bar,
    "Wide white margins, as a JPEG": lambda image: _encode_jpeg(_resize_and_pad(image, (90, 40, 70, 30), "white")),
    "Black margins of a quarter": lambda image: _resize_and_pad(image, 64, "black"),
    "JPEG of quality 75, at 64 px": _encode_jpeg,
}


def build_test_cases(episodes: list[Episode], photo_files: list[str]) -> dict[str, list[Episode]]:
    """Return the pipeline inputs of each case, by title."""
    rng = np.random.default_rng(0)
    episode_subset = episodes[:SYNTHETIC_EPISODE_COUNT]

    def generate_episodes(generate_image: Callable[[], Any]) -> list[Episode]:
        return [{"support": [generate_image() for _ in range(4)], "query": generate_image()} for _ in episode_subset]

    def sample_scene() -> Image.Image:
        return episodes[rng.integers(len(episodes))]["support"][0]

    def sample_photo() -> str:
        return photo_files[rng.integers(len(photo_files))]

    def draw_red_circle() -> Image.Image:
        image = Image.new("RGB", (64, 64))
        ImageDraw.Draw(image).circle(rng.integers(8, 56, 2).tolist(), 5, "red")
        return image

    def create_blank_image() -> Image.Image:
        return Image.new("L", (64, 64), int(rng.choice([0, 128, 255])))

    def create_photo_cutout() -> Image.Image:
        """Return an elliptical crop from the center of a photograph, on a solid background."""
        width, height = rng.integers(50, 230, 2).tolist()
        crop = ImageOps.fit(load_image(sample_photo()), (width, height), bleed=0.25)
        mask = Image.new("L", crop.size)
        ImageDraw.Draw(mask).ellipse((0, 0, *crop.size), 255)
        image = Image.new("RGB", (256, 256), tuple(rng.integers(256, size=3).tolist()))
        left, top = rng.integers([257 - width, 257 - height]).tolist()
        image.paste(crop, (left, top), mask)
        return image

    cases: dict[str, list[Episode]] = {}
    for title, perturb in PERTURBATIONS.items():
        cases[title] = [
            {"support": list(map(perturb, row["support"])), "query": perturb(row["query"])} for row in episodes
        ]
    return cases | {
        "Four copies of one example": [{"support": row["support"][:1] * 4, "query": row["query"]} for row in episodes],
        "Examples that share nothing": generate_episodes(sample_scene),
        "One red circle in each": generate_episodes(draw_red_circle),
        "Blank images": generate_episodes(create_blank_image),
        "Photographs": generate_episodes(sample_photo),
        "One example, a photograph cut out on a plain background": [
            {"support": [create_photo_cutout()], "query": row["query"]} for row in episode_subset
        ],
    }


def evaluate_robustness(model_path: str, split_name: str, photo_files: list[str]) -> dict[str, Any]:
    """Return the metrics of each case. Where a case replaces an episode's images, its label is effectively random."""
    pipeline = load_pipeline(model_path)
    episodes = list(latentlang.load_shapeworld()[split_name])
    results = {}
    for title, inputs in build_test_cases(episodes, photo_files).items():
        predictions = pipeline(inputs)
        scores = np.array([prediction["score"] for prediction in predictions])
        is_correct = (scores > 0.5) == [row["label"] for row in episodes[: len(predictions)]]
        is_confident = np.maximum(scores, 1 - scores) > HIGH_CONFIDENCE_THRESHOLD
        results[title] = {
            "episodes": len(predictions),
            "accuracy": is_correct.mean(),
            "cannot_tell": np.mean(["reason" in prediction for prediction in predictions]),
            "sure_and_wrong": (~is_correct & is_confident).mean(),
        }
        print(f"{title:<36}", *(f"{key} {value:.3f}" for key, value in results[title].items()), flush=True)
    return results


def train_shipped_model() -> dict[str, Any]:
    """Train the model, copy it into the package, and return the record from which its card is rendered."""
    with TemporaryDirectory() as output_directory:
        metrics_by_split = latentlang.train("relational", output_dir=output_directory, **RECIPE_OVERRIDES)
        for pattern in SHIPPED_FILE_PATTERNS:
            for file in Path(output_directory).glob(pattern):
                shutil.copy(file, latentlang.SHAPEWORLD_MODEL)
    model, _ = load_model(latentlang.SHAPEWORLD_MODEL)
    recipe_values = read_recipe("relational") | RECIPE_OVERRIDES
    return {"splits": metrics_by_split, **build_card_record(model.to(choose_device()), recipe_values, None)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="only evaluate this model, and write nothing")
    parser.add_argument("--split", default="test")
    parser.add_argument("--photographs", type=Path, default=REPOSITORY_ROOT / "docs/photos", metavar="FOLDER")
    args = parser.parse_args()
    photo_files = list_images(args.photographs).files
    if args.model:
        evaluate_robustness(args.model, args.split, photo_files)
        return
    record = train_shipped_model()
    record["cases"] = evaluate_robustness(latentlang.SHAPEWORLD_MODEL, args.split, photo_files)
    (REPOSITORY_ROOT / "results/shapeworld-model.json").write_text(json.dumps(record, indent=1) + "\n")
    write_cards(render_shipped_card(REPOSITORY_ROOT))


if __name__ == "__main__":
    main()
