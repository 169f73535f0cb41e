"""The base class of the package's processors: image loading, strict loading and saving with remote code."""

import os
from typing import Any, override

import torch
from transformers import AutoProcessor, ProcessorMixin

from latentlang.cache.extraction import extract_table_features
from latentlang.cache.frozen_encoder import FrozenEncoder
from latentlang.image_io.sources import ImageTable
from latentlang.image_io.transforms import ImageTransform
from latentlang.utils.model_directory import resolve_model_directory

from .saving import RemoteCodeMixin, format_class_reference


class BaseProcessor(RemoteCodeMixin, ProcessorMixin):
    """A processor that resizes images to `image_size`, which each subclass sets."""

    @property
    def framing(self) -> ImageTransform:
        """The transform from an image to the model's square input."""
        return ImageTransform(self.image_size)

    def load_pixel_values(self, table: ImageTable) -> torch.Tensor:
        """Decode and transform images.

        Args:
            table: N distinct images.

        Returns:
            The uint8 pixels, of shape (N, 3, image_size, image_size).
        """
        if not len(table):
            return torch.zeros(0, 3, self.image_size, self.image_size, dtype=torch.uint8)
        identity_encoder = FrozenEncoder(lambda pixel_values: pixel_values)
        return extract_table_features(table, self.framing, [identity_encoder])[0]

    @override
    def to_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        auto_map = {"AutoProcessor": format_class_reference(type(self))}
        return super().to_dict(*args, **kwargs) | {"auto_map": auto_map}

    @classmethod
    @override
    def from_pretrained(cls, path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        resolved_path = resolve_model_directory(path)
        if resolved_path != path:  # a replacement is unfinished, and the other model's processor may be of any class
            return AutoProcessor.from_pretrained(resolved_path, *args, **kwargs)
        return super().from_pretrained(path, *args, **kwargs)

    @classmethod
    @override
    def get_processor_dict(cls, path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Return the saved settings, or raise if they are missing, as the defaults would change the predictions."""
        settings, kwargs = super().get_processor_dict(path, **kwargs)
        if "image_size" not in settings:
            raise ValueError(f"{path}: processor_config.json is missing or empty")
        return settings, kwargs
