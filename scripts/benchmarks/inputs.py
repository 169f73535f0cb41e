"""The benchmark's data and models. Each is built on first use, in the working directory, outside the timed region."""

import csv
import gzip
import json
import shutil
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from dng import encode_dng
from PIL import Image
from processes import run_in_fork

import latentlang
from latentlang.hub.datasets import save_shapeworld
from latentlang.image_io.loading import load_image
from latentlang.models.prototypical.modeling_prototypical import AUTHORS_FEATURE_SIZE

SEED = 7  # no hyperparameter was tuned on data from this seed
CLASS_COUNT = 20
VOCABULARY_SIZE = 100_000
SHARED_IMAGE_COUNT = 200
SAMPLE_FILES = sorted((Path(latentlang.__file__).parent / "demo/samples").glob("*.jpg"))

type Row = dict[str, Any]


def cache_directory(build: Callable[..., None]) -> Callable[..., Path]:
    """Turn `build(directory, *arguments)` into a function of `arguments` that builds once and returns the directory."""

    @wraps(build)
    def get_directory(*arguments: Any) -> Path:
        name_parts = [build.__name__.removeprefix("build_"), *(Path(str(argument)).name for argument in arguments)]
        directory = Path("-".join(name_parts)).absolute()
        if not directory.exists():
            staging_directory = directory.with_name(f"{directory.name}.part")
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir()
            run_in_fork(lambda: build(staging_directory, *arguments))
            staging_directory.rename(directory)
        return directory

    return get_directory


def _write_table(path: Path, rows: list[Row]) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(rows[0])
            for row in rows:
                writer.writerow("|".join(cell) if isinstance(cell, list) else cell for cell in row.values())


def _save_image(directory: Path, image_cell: Row) -> str:
    """Write the cell's PNG, and return its file name."""
    file_name = f"{crc32(image_cell['bytes'])}.png"
    (directory / file_name).write_bytes(image_cell["bytes"])
    return file_name


def _read_shapeworld_rows(size: int, split_name: str = "train") -> list[Row]:
    return pq.read_table(build_episodes("parquet", size) / f"{split_name}.parquet").to_pylist()


@cache_directory
def build_episodes(directory: Path, file_format: str, size: int) -> None:
    """Write `size` training episodes, and a tenth as many validation and test episodes."""
    if file_format == "parquet":
        save_shapeworld(directory, seed=SEED, sizes={"train": size, "validation": size // 10, "test": size // 10})
        return
    for split_name in ("train", "validation", "test"):
        rows = _read_shapeworld_rows(size, split_name)
        if file_format in ("csv", "jsonl"):
            for row in rows:
                row["support"] = [_save_image(directory, cell) for cell in row["support"]]
                row["query"] = _save_image(directory, row["query"])
                del row["support_scenes"]
            _write_table(directory / f"{split_name}.{file_format}", rows)
        else:
            split_directory = directory / "shapeworld" / split_name.replace("validation", "val")
            _write_l3_arrays(split_directory, rows, as_features=file_format == "features")


def _write_l3_arrays(directory: Path, rows: list[Row], as_features: bool) -> None:
    """Write a split in the L3 authors' format. Features are a fixed random projection of the pixels."""
    directory.mkdir(parents=True)
    projection = np.random.default_rng(SEED).normal(size=(8 * 8 * 3, AUTHORS_FEATURE_SIZE)).astype("f4")

    def load_pixels(image_cell: Row) -> np.ndarray:
        image = load_image(image_cell)
        return np.asarray(image.reduce(8), "f4").ravel() / 255 if as_features else np.asarray(image) / 255

    arrays = {
        "examples": np.array([list(map(load_pixels, row["support"])) for row in rows]),
        "inputs": np.array([load_pixels(row["query"]) for row in rows]),
    }
    for name, pixels in arrays.items():
        if as_features:
            np.savez(directory / f"{name}.feats", (pixels @ projection).clip(0))
        else:
            np.savez(directory / name, pixels)
    np.savez(directory / "labels", [row["label"] for row in rows])
    for name in ("hints", "test_hints"):
        (directory / f"{name}.json").write_text(json.dumps([row["description"] for row in rows]))


@cache_directory
def build_class_directories(directory: Path, size: int) -> None:
    for index, row in enumerate(_read_shapeworld_rows(size)):
        class_directory = directory / f"class {index % CLASS_COUNT}"
        class_directory.mkdir(exist_ok=True)
        _save_image(class_directory, row["query"])


@cache_directory
def build_camera_jpegs(directory: Path, size: int) -> None:
    """Write `size` + 1 JPEGs of 12 megapixels, with enough noise to have the file size of a phone's."""
    noise = np.random.default_rng(SEED).integers(-7, 8, (3000, 4000, 1), np.int16)
    for index in range(size + 1):
        pixels = np.asarray(load_image(SAMPLE_FILES[index % len(SAMPLE_FILES)]).resize((4000, 3000)))
        noisy_pixels = (pixels + np.roll(noise, index, 1)).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy_pixels).save(directory / f"{index:03}.jpg", quality=92)


@cache_directory
def build_distinct_jpegs(directory: Path, jpeg_type: str, size: int) -> None:
    """Write copies of a few "small" or "12 MP" JPEGs. A suffix after the image data gives each its own cache key."""
    files = SAMPLE_FILES if jpeg_type == "small" else sorted(build_camera_jpegs(len(SAMPLE_FILES) - 1).iterdir())
    contents = [file.read_bytes() for file in files]
    for index in range(size):
        (directory / f"{index:05}.jpg").write_bytes(contents[index % len(contents)] + index.to_bytes(4))


@cache_directory
def build_random_encoder(directory: Path, layer_count: int) -> None:
    """Save an encoder with random weights and no text layers. With 12 layers, its vision tower is SigLIP 2 base's."""
    torch.manual_seed(SEED)
    text_config = {"num_hidden_layers": 0, "vocab_size": 3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.SiglipConfig(text_config=text_config, vision_config={"num_hidden_layers": layer_count})
    transformers.SiglipModel(config).save_pretrained(directory)
    transformers.SiglipImageProcessor(resample=Image.Resampling.BILINEAR).save_pretrained(directory)


@cache_directory
def build_raw_files(directory: Path, size: int) -> None:
    """Write the camera JPEGs as DNGs of 25 MB. Each has a full-size preview, which is the slowest to decode."""
    for file in sorted(build_camera_jpegs(size).iterdir()):
        scene = load_image(file)
        (directory / f"{file.stem}.dng").write_bytes(encode_dng(scene, preview=scene))


def _generate_texts(size: int, word_count: int) -> list[str]:
    """Return texts of Zipf-distributed words, of which a tenth indicate the class: the index modulo `CLASS_COUNT`."""
    rng = np.random.default_rng([SEED, size])
    vocabulary = np.array([f"w{word_id}" for word_id in range(VOCABULARY_SIZE)], object)
    texts = []
    for index in range(size):
        word_ids = rng.zipf(1.2, word_count)
        class_offsets = 1000 * (index % CLASS_COUNT) * (rng.random(word_count) < 0.1)
        texts.append(" ".join(vocabulary[(word_ids + class_offsets) % VOCABULARY_SIZE]))
    return texts


@cache_directory
def build_documents(directory: Path, file_format: str, size: int, has_images: bool) -> None:
    """Write `size` training documents of 100 words, and a tenth as many test documents. Images are 256 px JPEGs."""
    # Different sizes must share no text or image, or evaluation would skip the overlapping documents.
    rng = np.random.default_rng([SEED, size])
    rows = []
    for index, text in enumerate(_generate_texts(size + size // 10, 100)):
        row = {"id": str(index), "title": f"Page {size}x{index}", "text": text, "label": f"c{index % CLASS_COUNT}"}
        if has_images:
            row["images"] = f"{index}.jpg"
            pixels = rng.integers(256, size=(12, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((256, 192)).save(directory / row["images"])
        rows.append(row)
    _write_table(directory / f"train.{file_format}", rows[:size])
    _write_table(directory / f"test.{file_format}", rows[size:])
    _write_table(directory / f"validation.{file_format}", rows[size:])


@cache_directory
def build_documents_with_shared_images(directory: Path, size: int) -> None:
    """Write the text-only documents, each with one of `SHARED_IMAGE_COUNT` images."""
    text_directory = build_documents("jsonl", size, False)
    image_directory = build_documents("jsonl", SHARED_IMAGE_COUNT, True)
    for split_name in ("train", "test"):
        rows = [json.loads(line) for line in (text_directory / f"{split_name}.jsonl").read_text().splitlines()]
        for index, row in enumerate(rows):
            row["images"] = str(image_directory / f"{index % SHARED_IMAGE_COUNT}.jpg")
        _write_table(directory / f"{split_name}.jsonl", rows)


@cache_directory
def build_shinra_dump(directory: Path, size: int) -> None:
    with (directory / "labels.json").open("w") as labels, gzip.open(directory / "pages.json.gz", "wt", 1) as dump:
        for page_id, text in enumerate(_generate_texts(size, 300)):
            title = f"Page {page_id}"
            label_record = {"pageid": page_id, "title": title, "ENEs": [{"ENE_id": f"1.{page_id % 219}"}]}
            print(json.dumps(label_record), file=labels)
            print(json.dumps({"index": {"_type": "page", "_id": str(page_id)}}), file=dump)
            print(json.dumps({"title": title, "text": text, "source_text": text}), file=dump)


@cache_directory
def build_model(directory: Path, recipe: str, data: Path, step_count: int) -> None:
    latentlang.train(
        recipe, data, output_dir=str(directory), max_steps=step_count, eval_strategy="no", save_strategy="no"
    )
