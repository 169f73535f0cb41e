"""The base configuration of the few-shot models."""

from dataclasses import field
from typing import Any, ClassVar, Literal, override

from huggingface_hub.dataclasses import strict

from latentlang.models.common.configuration_base import BaseConfig, require_image_size, require_positive


@strict
class ConceptConfig(BaseConfig):
    """Configuration of a `ConceptModel`. Training sets the fields from `backbone_spec` on.

    Args:
        backbone: `conv4`, a timm name, or the Hub id or directory of a transformers vision model.
        pretrained: Whether to download the backbone's weights.
        freeze_backbone: Whether the backbone is frozen, so that its features are computed once and cached.
        backbone_stage: The last stage of a timm backbone to keep, counted from 0. `None` keeps all.
        image_size: Side length of the square model input, in pixels. At most 4,096.
        jpeg_copies: Whether to apply JPEG compression to half of the training images, as augmentation.
        backbone_spec: The backbone's architecture, from which it is rebuilt without a download.
        feature_source: "authors" for a model trained on the L3 authors' `*.feats` files, which no backbone reproduces.
        vocab_size: The number of tokens in the description vocabulary.
        max_words: The maximum length of a description in tokens, including `<s>` and `</s>`.
        index_size: The number of training descriptions stored for retrieval.
        trait_count: The input width of the `AbstentionHead`, or 0 if the model has none.
        trained_classes: Checksums of the names of the class directories that the model was trained on.
    """

    task: ClassVar[str] = "few-shot-concept"
    # With these left out, the predictions of `transformers.Trainer` are the logits.
    keys_to_ignore_at_inference: ClassVar[list[str]] = [
        "description_ids",
        "reasons",
        "classification_loss",
        "language_loss",
        "hidden_states",
    ]
    derived_fields: ClassVar[tuple[str, ...]] = (
        *BaseConfig.derived_fields,
        "backbone_spec",
        "feature_source",
        "vocab_size",
        "max_words",
        "index_size",
        "trained_classes",
        "trait_count",
    )

    backbone: str | None = None
    pretrained: bool = False
    freeze_backbone: bool = False
    backbone_stage: int | None = None
    image_size: int = require_image_size(default=64)
    jpeg_copies: bool = False

    backbone_spec: dict[str, Any] | None = None
    feature_source: Literal["images", "authors"] = "images"
    vocab_size: int = require_positive(default=32)
    max_words: int = require_positive(default=16)
    index_size: int = 0
    trait_count: int = 0
    trained_classes: list[int] = field(default_factory=list)

    @property
    @override
    def base_models(self) -> list[str]:
        return [self.backbone] if self.backbone and self.pretrained and self.feature_source == "images" else []

    @property
    def speaks(self) -> bool:
        """Whether the model generates descriptions at inference time, and accepts one from the user."""
        return False

    @property
    def learns_from_language(self) -> bool:
        """Whether training needs a description of each episode."""
        return self.speaks

    @property
    def has_backbone_weights(self) -> bool:
        """Whether the weights of `backbone` are part of the model's state dict."""
        return self.feature_source == "images"

    @property
    def uses_authors_features(self) -> bool:
        """Whether the model reads the L3 authors' `*.feats` files instead of images, if the dataset has them."""
        return self.feature_source == "authors"
