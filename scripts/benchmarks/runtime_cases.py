"""Benchmark cases for the vision tower alone, in latentlang and in other runtimes, with the accuracy of each."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from inputs import SAMPLE_FILES, SEED, cache_directory
from time_runtime import BATCH_SIZE, LOADERS
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2
from workloads import BenchmarkCase, Workload, create_output_directory

import latentlang
from latentlang.image_io.loading import load_image
from latentlang.models.common.dual_encoder import DualEncoder, fetch_encoder_spec

RUNTIME_PACKAGES = ("nncf", "onnx", "onnxruntime", "openvino")
CALIBRATION_IMAGE_COUNT = 48
CALIBRATION_FILES, EVALUATION_FILES = SAMPLE_FILES[::2], SAMPLE_FILES[1::2]


class NormalizedTower(nn.Module):
    """Maps pixels from 0 to 255 to the global embedding, in float32."""

    def __init__(self, encoder: DualEncoder) -> None:
        super().__init__()
        self.normalize = v2.Normalize(encoder.spec["mean"], encoder.spec["std"])
        self.vision_model = encoder.load_vision_tower().vision_model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.vision_model(self.normalize(pixels / 255)).pooler_output


def _create_encoder(precision: str) -> DualEncoder:
    spec = fetch_encoder_spec(latentlang.PhotosConfig().backbone)
    assert spec
    return DualEncoder(spec, precision, torch.device("cpu"))


def _generate_crops(files: list[Path], count: int, side: int) -> torch.Tensor:
    """Return random crops of shape (count, 3, side, side), as floats from 0 to 255."""
    torch.manual_seed(SEED)
    crop = v2.Compose([v2.RandomResizedCrop(side, scale=(0.3, 1)), v2.PILToTensor()])
    return torch.stack([crop(load_image(file)) for file in islice(cycle(files), count)]).float()


@cache_directory
def build_runtime_packages(directory: Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", "--target", directory, *RUNTIME_PACKAGES], check=True)


@cache_directory
def build_exported_tower(directory: Path) -> None:
    encoder = _create_encoder("float32")
    pixels = _generate_crops(CALIBRATION_FILES, CALIBRATION_IMAGE_COUNT, encoder.spec["size"])
    np.save(directory / "calibration.npy", pixels.numpy())
    tower = NormalizedTower(encoder).eval()
    torch.onnx.export(tower, (pixels[:BATCH_SIZE],), directory / "model.onnx", input_names=["pixels"])


@cache_directory
def build_reference_embeddings(directory: Path, size: int) -> None:
    """Save crops of the photographs that calibration does not use, and their float32 embeddings."""
    encoder = _create_encoder("float32")
    pixels = _generate_crops(EVALUATION_FILES, size, encoder.spec["size"])
    np.save(directory / "pixels.npy", pixels.numpy())
    np.save(directory / "embeddings.npy", encoder.embed_images(pixels).numpy())


def _report_accuracy(seconds: float, embeddings: torch.Tensor, reference_directory: Path) -> dict[str, Any]:
    cosines = F.cosine_similarity(embeddings, torch.from_numpy(np.load(reference_directory / "embeddings.npy")))
    return {"seconds": seconds, "mean_cosine": float(cosines.mean()), "min_cosine": float(cosines.min())}


def _prepare_own_tower(precision: str, size: int) -> Workload:
    reference_directory = build_reference_embeddings(size)
    encoder = _create_encoder(precision)
    pixels = torch.from_numpy(np.load(reference_directory / "pixels.npy")).to(torch.uint8)
    encoder.embed_images(pixels[:BATCH_SIZE])

    def measure_tower() -> dict[str, Any]:
        start_time = time.perf_counter()
        embeddings = encoder.embed_images(pixels)
        return _report_accuracy(time.perf_counter() - start_time, embeddings, reference_directory)

    return measure_tower


def _prepare_runtime(runtime: str, size: int) -> Workload:
    reference_directory = build_reference_embeddings(size)
    output_path = create_output_directory() / "embeddings.npy"
    script = Path(__file__).with_name("time_runtime.py")
    paths = [build_exported_tower(), reference_directory / "pixels.npy", output_path]
    environment = os.environ | {"PYTHONPATH": str(build_runtime_packages())}

    def measure_runtime() -> dict[str, Any]:
        seconds = float(
            subprocess.check_output([sys.executable, str(script), runtime, *map(str, paths)], env=environment)
        )
        return _report_accuracy(seconds, torch.from_numpy(np.load(output_path)), reference_directory)

    return measure_runtime


def generate_runtime_cases() -> Iterator[BenchmarkCase]:
    for name, precision in {"latentlang": "auto", "latentlang, float32": "float32"}.items():
        yield BenchmarkCase(f"tower: {name}", "model", "images", BATCH_SIZE, partial(_prepare_own_tower, precision))
    if sys.version_info < (3, 15):  # neither runtime has a build for Python 3.15
        for runtime in LOADERS:
            yield BenchmarkCase(
                f"tower: {runtime}", "command", "images", BATCH_SIZE, partial(_prepare_runtime, runtime)
            )
