"""The base config of the document classifiers."""

from dataclasses import field
from typing import Any, ClassVar, Literal

from huggingface_hub.dataclasses import strict

from latentlang.models.common.configuration_base import BaseConfig, require_image_size, require_positive

MAX_TITLE_TOKENS = 64
_RESERVED_POSITION_COUNT = 5  # [CLS], two [SEP], the regions and [END]


@strict
class DocumentConfig(BaseConfig):
    """Configuration that all document models share.

    Args:
        inputs: The fields of a document that the model may read.
        multi_label: Whether a document may have several labels. With `None`, training infers it from the data.
            With false, training samples one of a document's labels.
        max_tokens: The maximum number of tokens of a text that a transformer reads. In VL-BERT and "bert", the title
            adds up to 64.
        ngram_characters: The number of leading characters of a text from which character n-grams are extracted.
            Words are extracted from the whole text.
        max_images: The maximum number of images of a document.
        image_size: The side length to which images are resized, in pixels. An image-text encoder overrides it.
        backbone: The name of the frozen image encoder.
        detector: The name of the frozen object detector, or `None`. VL-BERT then uses whole images as regions.
        detector_size: The side length to which the detector's images are resized, in pixels.
        specs: What is needed to rebuild each submodule offline: network configs and vocabulary sizes.
        split_file: The checksum of the file that training split. Only format 1 has it, in place of fingerprints.
    """

    task: ClassVar[str] = "document-classification"
    derived_fields: ClassVar[tuple[str, ...]] = (*BaseConfig.derived_fields, "specs", "split_file")

    inputs: list[Literal["title", "text", "images"]] = field(default_factory=lambda: ["title", "text", "images"])
    multi_label: bool | None = None
    max_tokens: int = require_positive(default=300)
    ngram_characters: int = require_positive(default=2000)
    max_images: int = require_positive(default=4)
    image_size: int = require_image_size(default=224)
    backbone: str = "facebook/dinov2-small"
    detector: str | None = "facebook/detr-resnet-50"
    detector_size: int = require_image_size(default=480)
    specs: dict[str, Any] = field(default_factory=dict)
    split_file: str | None = None

    @property
    def text_forms(self) -> list[str]:
        """The encodings of the text that the processor must produce: any of "words", "ngrams" and "tokens"."""
        return ["tokens"]

    @property
    def tokenizer_name(self) -> str | None:
        """The pretrained network whose tokenizer is needed, or `None` to train a tokenizer on the data."""
        raise NotImplementedError

    @property
    def passage_encoder(self) -> str | None:
        """The name of the frozen network, if any, that reads the title and the text as one passage."""
        return None

    @property
    def image_text_encoder(self) -> dict[str, Any] | None:
        """The spec of `backbone` if it is an image-text encoder, which is not saved with the model."""
        return self.specs.get("image_text_encoder")

    @property
    def used_inputs(self) -> list[str]:
        """The `inputs` that at least one part of the model reads."""
        return list(self.inputs)

    def check_max_tokens(self, position_count: int | None) -> None:
        """Raise `ValueError` if a title and `max_tokens` tokens of text do not fit in a network.

        Args:
            position_count: The network's `max_position_embeddings`, or `None` if it has no limit.
        """
        if not position_count:
            return
        limit = position_count - MAX_TITLE_TOKENS - _RESERVED_POSITION_COUNT
        if self.max_tokens > limit:
            raise ValueError(f"max_tokens can be {limit} at most for this network, not {self.max_tokens}")

    def validate_inputs(self) -> None:
        """Reject empty `inputs`. `strict` calls each `validate_` method after construction."""
        if not self.inputs:
            raise ValueError("inputs needs at least one of: title, text, images")
