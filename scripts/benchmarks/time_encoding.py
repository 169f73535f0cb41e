"""Print the seconds that the first pass over a directory of images takes, once the encoder is loaded.

This is a separate program because the variables that restrict the instruction set must be set before importing torch.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from transformers import AutoImageProcessor, AutoModel

import latentlang
from latentlang.models.auto import choose_device, load_pipeline

BASELINE_BATCH_SIZE = 8

type EncodeFunction = Callable[[list[Path]], object]


class ImageFileDataset(Dataset[torch.Tensor]):
    """Maps the path of an image to its processed pixels."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __getitem__(self, file: Path) -> torch.Tensor:
        return self.processor(Image.open(file).convert("RGB"), return_tensors="pt").pixel_values[0]


def _load_encoder(backbone: str, precision: str) -> tuple[Any, Any]:
    model = AutoModel.from_pretrained(backbone, dtype=getattr(torch, precision)).to(choose_device(None))
    return model, AutoImageProcessor.from_pretrained(backbone)


def load_dataloader_baseline(backbone: str, precision: str, batch_size: int) -> EncodeFunction:
    """Return a loop over a `DataLoader` with a worker for each core. The workers start once, in the first call."""
    model, processor = _load_encoder(backbone, precision)
    sampled_files: list[Path] = []
    loader = DataLoader(
        ImageFileDataset(processor),
        batch_size,
        sampler=sampled_files,
        num_workers=os.process_cpu_count() or 1,
        pin_memory=model.device.type == "cuda",
        multiprocessing_context="fork",
        persistent_workers=True,
    )

    @torch.no_grad()
    def encode_files(files: list[Path]) -> torch.Tensor:
        sampled_files[:] = files
        outputs = (model.get_image_features(pixels.to(model.device, non_blocking=True)) for pixels in loader)
        return torch.cat([output.pooler_output for output in outputs]).cpu()

    return encode_files


def load_transformers_baseline(precision: str) -> EncodeFunction:
    """Return the loop from the encoder's model card."""
    model, processor = _load_encoder(latentlang.PhotosConfig().backbone, precision)

    @torch.no_grad()
    def encode_files(files: list[Path]) -> None:
        for start in range(0, len(files), BASELINE_BATCH_SIZE):
            images = [Image.open(file).convert("RGB") for file in files[start : start + BASELINE_BATCH_SIZE]]
            inputs = processor(images, return_tensors="pt").to(model.device)
            model.get_image_features(**inputs).pooler_output.cpu()

    return encode_files


def load_latentlang_search(precision: str) -> EncodeFunction:
    pipeline = load_pipeline(latentlang.PHOTOS_MODEL, precision=precision)
    return lambda files: latentlang.find(files, support=files[:4], model=pipeline)


def main() -> None:
    implementation, precision, directory = sys.argv[1:]
    loaders = {"transformers": load_transformers_baseline, "latentlang": load_latentlang_search}
    encode_files = loaders[implementation](precision)
    warmup_file, *files = sorted(Path(directory).iterdir())
    encode_files([warmup_file])
    start_time = time.perf_counter()
    encode_files(files)
    print(time.perf_counter() - start_time)


if __name__ == "__main__":
    main()
