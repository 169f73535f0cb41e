"""Processor of the model for photographs."""

from collections.abc import Iterable, Sequence
from typing import Self, override

import torch

from latentlang.image_io.color import WHITE, Color
from latentlang.image_io.transforms import ImageTransform
from latentlang.models.common.dual_encoder import fetch_encoder_spec
from latentlang.models.common.layers import pad_sequences
from latentlang.models.few_shot.processing_few_shot import EpisodeProcessor

from .configuration_photos import PhotosConfig
from .query_parser import is_affirmative, parse_query, validate_phrase

MAX_DESCRIPTION_LENGTH = 1000
MAX_CLASS_NAME_WORDS = 12


def encode_texts(texts: Iterable[str]) -> torch.Tensor:
    """Encode texts as bytes. The vocabulary is open, and the text encoder applies its own tokenizer later.

    Args:
        texts: N texts.

    Returns:
        UTF-8 bytes of shape (N, T), padded with 0.
    """
    return pad_sequences([list(text.encode()) for text in texts], 0)


def decode_texts(input_ids: torch.Tensor) -> list[str]:
    """Invert `encode_texts`.

    Args:
        input_ids: UTF-8 bytes of shape (N, T), padded with 0.

    Returns:
        N texts.
    """
    return [bytes(row).rstrip(b"\0").decode() for row in input_ids.tolist()]


class PhotosProcessor(EpisodeProcessor):
    """Converts images and descriptions to the inputs of `PhotosModel`.

    Args:
        image_size: Side of the square output, in pixels.
        background: RGB color of padding and of transparent pixels.
        fit: How an image becomes square. See `ImageTransform`.
        resample: Pillow resampling filter.
    """

    def __init__(
        self, image_size: int = 224, background: Sequence[int] = WHITE, fit: str = "pad", resample: int = 2
    ) -> None:
        super().__init__()
        self.image_size = image_size
        self.background = list(background)
        self.fit = fit
        self.resample = resample

    @classmethod
    def create_for_model(cls, config: PhotosConfig, descriptions: Iterable[str], background: Color) -> Self:
        """Create the processor of a new model. An image-text encoder gets the preprocessing that it was trained with.

        Args:
            config: The model's config, whose `encoder_spec` and `image_size` this sets.
            descriptions: Unused, as the vocabulary is open.
            background: The padding color for a vision-only backbone.

        Returns:
            The processor.
        """
        spec = config.encoder_spec or fetch_encoder_spec(config.backbone)
        if not spec:
            return cls(config.image_size, background)
        config.encoder_spec, config.image_size = spec, spec["size"]
        return cls(spec["size"], WHITE, spec["fit"], spec["resample"])

    @property
    @override
    def framing(self) -> ImageTransform:
        return ImageTransform(self.image_size, tuple(self.background), self.fit, self.resample)

    def validate_description(self, description: str, require_known_words: bool = True) -> None:
        """Reject a description that is empty or too long.

        Args:
            description: The text.
            require_known_words: Unused, as the vocabulary is open.
        """
        if len(description) > MAX_DESCRIPTION_LENGTH:
            raise ValueError(
                f"The description has {len(description)} characters, over the limit of {MAX_DESCRIPTION_LENGTH}"
            )
        if not description.strip():
            raise ValueError("The description is empty")

    @override
    def validate_user_description(self, description: str) -> None:
        self.validate_description(description)
        for phrase in parse_query(description).phrases or [description]:
            validate_phrase(phrase)

    def get_class_description(self, name: object, has_examples: bool) -> str:
        """Convert a class name to the text that the encoder reads.

        Args:
            name: The class name.
            has_examples: Whether the class has labeled images.

        Returns:
            The text, or "" for a name such as "no_hat", which is then only a label for its examples.
        """
        description = str(name).replace("_", " ")
        if has_examples and not (is_affirmative(description) and len(description.split()) <= MAX_CLASS_NAME_WORDS):
            return ""
        self.validate_description(description)
        if not is_affirmative(description):
            raise ValueError(f"The class name {name!r} contains a negation, so the class needs examples")
        return description

    def encode_descriptions(self, descriptions: Sequence[str]) -> torch.Tensor:
        """Normalize whitespace, and encode descriptions as bytes.

        Args:
            descriptions: N texts.

        Returns:
            `input_ids` of shape (N, T).
        """
        return encode_texts(" ".join(text.split()) for text in descriptions)

    def decode_descriptions(self, input_ids: torch.Tensor) -> list[str | None]:
        """Invert `encode_descriptions`.

        Args:
            input_ids: Shape (N, T).

        Returns:
            N texts, with None for an empty one.
        """
        return [text or None for text in decode_texts(input_ids)]
