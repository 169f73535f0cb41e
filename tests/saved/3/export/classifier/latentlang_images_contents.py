"""Knowing an image by its content, in whatever form it is given."""

import os
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_128_digest

from .latentlang_storage_contents import stamp, stream_digest

from .latentlang_images_opening import open_image
from .latentlang_images_parts import parse_part
from .latentlang_images_sources import ImageSource, open_file, reading, unwrap


def image_stamp(source: ImageSource) -> bytes | None:
    """As in a `Listing`. None for all but a file on disk, or a page of one."""
    if not isinstance(source := unwrap(source), str):
        return None
    try:
        return stamp(source, os.stat(parse_part(source).file))  # noqa: PTH116  (pathlib takes three times as long)
    except OSError, ValueError:
        return None  # decoding will say why


def image_digest(source: ImageSource) -> bytes:
    """16 bytes: of the file's bytes and the page, or of the pixels of an image that is already decoded."""
    source = unwrap(source)
    if isinstance(source, np.ndarray | torch.Tensor | Image.Image):
        image = open_image(source, background=None)  # a palette, a profile and a rotation all change what is seen
        return xxh3_128_digest(f"{image.mode} {image.size}".encode() + image.tobytes())
    with reading(source), open_file(source) as (file, part):
        if part.number == 1:
            return stream_digest(file)
        known_by = image_stamp(part.file)
        digest = _digest_of_paged(part.file, known_by) if known_by else stream_digest(file)
        return xxh3_128_digest(digest + str(part.number).encode())


@lru_cache(16)
def _digest_of_paged(path: str, _stamp: bytes) -> bytes:
    """So that a long scan is not read whole for each of its pages."""
    with open_file(path) as (file, _):
        return stream_digest(file)
