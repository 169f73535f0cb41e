"""Converting image sources to a model's input tensors, singly or in batches on a thread pool."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional as F

from .color import WHITE
from .loading import load_image
from .sources import ImageSource, get_source_byte_count

MAX_BATCH_PIXELS = 2**21
MAX_BATCH_SIZE = 256
MAX_DECODE_THREADS = 16
# Decoding a smaller file is mostly Python code, which holds the GIL, so threads would slow it down.
MIN_THREADED_FILE_BYTES = 20_000
_SIZE_SAMPLE_COUNT = 4  # the number of files in a batch whose size decides whether to use threads


@dataclass(frozen=True)
class ImageTransform:
    """A callable that loads an image source as a uint8 tensor of shape `(3, size, size)`.

    Args:
        size: The side of the output, in pixels.
        background: The RGB color to composite transparent pixels on.
        fit: How to make the image square. "pad" preserves the aspect ratio, and fills with the median border color.
            "stretch" and "crop" match the processors of pretrained encoders.
        resample: Pillow's resampling filter, for "stretch" and "crop".
    """

    size: int
    background: tuple[int, ...] = WHITE
    fit: str = "pad"
    resample: int = Image.Resampling.BILINEAR.value

    def __call__(self, source: ImageSource) -> torch.Tensor:
        """Load and resize an image.

        Args:
            source: Any image source without a box.

        Returns:
            uint8 pixels of shape `(3, size, size)`.
        """
        return self.resize_to_tensor(load_image(source, self.background, self.size))

    @property
    def fingerprint(self) -> str:
        """The identity of this transform. It is hashed into cache keys and saved concepts, so it must not change."""
        return f"Framing({self._format_settings()})"

    @property
    def base_transform(self) -> ImageTransform:
        """This transform without a subclass's extra steps, which affect only atypical images."""
        return ImageTransform(self.size, self.background, self.fit, self.resample)

    def resize_to_tensor(self, image: Image.Image) -> torch.Tensor:
        """Resize a decoded image according to `fit`.

        Args:
            image: An RGB image.

        Returns:
            uint8 pixels of shape `(3, size, size)`.
        """
        size = self.size
        if self.fit == "stretch":
            image = image.resize((size, size), self.resample)
        elif self.fit == "crop":
            image = ImageOps.fit(image, (size, size), self.resample)
        if image.size == (size, size):
            return torch.from_numpy(np.array(image).transpose(2, 0, 1))

        width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
        pixels = F.pil_to_tensor(F.resize(image, [height, width]))
        left, top = (size - width) // 2, (size - height) // 2
        padding = [left, top, size - width - left, size - height - top]
        border_color = get_border_pixels(pixels).median(-1).values.tolist()
        return F.pad(pixels, padding, fill=border_color)

    def _format_settings(self) -> str:
        return f"size={self.size!r}, background={self.background!r}, fit={self.fit!r}, resample={self.resample!r}"


class DecodedBatch(NamedTuple):
    """The result of transforming one batch of image sources.

    Attributes:
        indices: The source indices of the images that were decoded.
        pixels: uint8 pixels of shape `(len(indices), 3, size, size)`.
        errors: The error of each unreadable image, by source index.
    """

    indices: list[int]
    pixels: torch.Tensor
    errors: dict[int, ValueError]


def get_border_pixels(pixels: torch.Tensor) -> torch.Tensor:
    """Gather the pixels on the four edges of an image.

    Args:
        pixels: Images of shape `(..., 3, height, width)`.

    Returns:
        A tensor of shape `(..., 3, 2 * width + 2 * height)`.
    """
    return torch.cat([pixels[..., 0, :], pixels[..., -1, :], pixels[..., :, 0], pixels[..., :, -1]], -1)


def split_decode_batches(indices: Sequence[int], transform: ImageTransform) -> list[Sequence[int]]:
    """Split source indices into batches of at most `MAX_BATCH_PIXELS` output pixels and `MAX_BATCH_SIZE` images.

    Args:
        indices: The source indices.
        transform: The transform, whose `size` determines the batch size.

    Returns:
        The batches, in order.
    """
    batch_size = min(max(1, MAX_BATCH_PIXELS // transform.size**2), MAX_BATCH_SIZE)
    return list(batched(indices, batch_size, strict=False))


def decode_batches(
    sources: Sequence[ImageSource], batches: Iterable[Sequence[int]], transform: ImageTransform
) -> Iterator[DecodedBatch]:
    """Transform images on a thread pool, prefetching one batch.

    Only transformed images are retained, so memory use does not depend on the size of the files.

    Args:
        sources: The image sources.
        batches: The indices into `sources` of each batch.
        transform: The transform to apply.

    Yields:
        One result for each batch.
    """

    def try_transform(index: int) -> torch.Tensor | ValueError:
        try:
            return transform(sources[index])
        except ValueError as error:
            return copy(error)  # A copy has no traceback, which would keep the image in memory.

    pool = ThreadPoolExecutor(min(max(2, torch.get_num_threads()), MAX_DECODE_THREADS))
    previous_batch = None
    try:
        for indices in batches:
            file_sizes = (get_source_byte_count(sources[index]) for index in indices[:_SIZE_SAMPLE_COUNT])
            use_threads = any(file_size > MIN_THREADED_FILE_BYTES for file_size in file_sizes)
            results = pool.map(try_transform, indices) if use_threads else map(try_transform, indices)
            if previous_batch:
                yield _collect_batch(*previous_batch, transform.size)
            previous_batch = (indices, results)
        if previous_batch:
            yield _collect_batch(*previous_batch, transform.size)
    finally:
        pool.shutdown(cancel_futures=True)


def _collect_batch(indices: Sequence[int], results: Iterator[torch.Tensor | ValueError], size: int) -> DecodedBatch:
    images: dict[int, torch.Tensor] = {}
    errors: dict[int, ValueError] = {}
    for index, result in zip(indices, results, strict=True):
        if isinstance(result, ValueError):
            errors[index] = result
        else:
            images[index] = result
    pixels = torch.stack(list(images.values())) if images else torch.zeros(0, 3, size, size, dtype=torch.uint8)
    return DecodedBatch(list(images), pixels, errors)
