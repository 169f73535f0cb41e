"""Configuration of the model for photographs."""

from typing import Any, ClassVar, Literal, override

from huggingface_hub.dataclasses import strict

from latentlang.models.common.configuration_base import require_image_size, require_non_negative
from latentlang.models.few_shot.configuration_few_shot import ConceptConfig


@strict
class PhotosConfig(ConceptConfig):
    """Configuration of `PhotosModel`.

    Args:
        backbone: Hub id or directory of an image-text encoder, which is referenced by name and not saved with the
            model. A vision-only backbone is saved with it, and gives the cosine baseline.
        pretrained: Must be true.
        freeze_backbone: Must be true.
        image_size: Side of the input in pixels. An image-text encoder overrides it.
        precision: Precision of the image-text encoder. "auto" is "int8" on x86 processors without AMX, "bfloat16"
            elsewhere if that is fast, and otherwise "float32".
        max_phrases: Keep only this many of the most frequent phrases of the vocabulary. Another encoder must
            embed them, at about 20 per second on two cores.
        prototype_only: Score by the cosine with the mean example alone.
        encoder_spec: Name, revision, width and preprocessing of the image-text encoder. Set by the model, as are the
            fields below.
        phrase_count: Number of phrases in the vocabulary.
        phrase_bytes: Size of their serialized text.
        cell_width: Width of a patch embedding. It is 0 in a new config and in format 2.
        landmarks: Number of the interpreter's landmark phrases.
        has_token_statistics: False in a new config, and before format 4.
    """

    model_type = "latentlang-photos"
    derived_fields: ClassVar[tuple[str, ...]] = (
        *ConceptConfig.derived_fields,
        "encoder_spec",
        "phrase_count",
        "phrase_bytes",
        "cell_width",
        "landmarks",
        "has_token_statistics",
    )
    adjustable_fields = ("precision",)

    backbone: str = "google/siglip2-base-patch16-224"
    pretrained: bool = True
    freeze_backbone: bool = True
    image_size: int = require_image_size(default=224)
    precision: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    max_phrases: int | None = require_non_negative(default=None)
    prototype_only: bool = False

    encoder_spec: dict[str, Any] | None = None
    phrase_count: int = 0
    phrase_bytes: int = 0
    cell_width: int = 0
    landmarks: int = 0
    has_token_statistics: bool = False

    @property
    @override
    def speaks(self) -> bool:
        return self.encoder_spec is not None and not self.prototype_only

    @property
    @override
    def learns_from_language(self) -> bool:
        return False  # descriptions in the training data are optional

    @property
    @override
    def has_backbone_weights(self) -> bool:
        return self.encoder_spec is None

    def validate_backbone(self) -> None:
        """Reject a backbone that is trainable or randomly initialized."""
        if not (self.freeze_backbone and self.pretrained):
            raise ValueError(
                "PhotosConfig requires freeze_backbone=True and pretrained=True, "
                f"got freeze_backbone={self.freeze_backbone} and pretrained={self.pretrained}"
            )
