"""The config fields that L3, LSL, retrieval and Meta share."""

from typing import Any, ClassVar, Literal, override

from huggingface_hub.dataclasses import strict

from latentlang.migrations.methods import resolve_method
from latentlang.models.common.configuration_base import require_non_negative, require_positive
from latentlang.models.few_shot.configuration_few_shot import ConceptConfig


@strict
class PrototypicalConfig(ConceptConfig):
    """Configuration of a `PrototypicalModel`. It also has the fields of `ConceptConfig`.

    Args:
        backbone: `conv4`, a timm name, or the Hub id or directory of a transformers vision model.
        pooling: "mean" uses the backbone's pooled vector, and "flatten" uses its whole feature map. For a timm
            model that is truncated, or whose head is wider than its feature map (VGG), "mean" is average pooling.
        hidden_size: The size of image embeddings, token embeddings and GRU states.
        scorer: "dot" scores a query by a dot product, and "bilinear" first projects the query.
    """

    is_standalone: ClassVar[bool] = True

    backbone: str = "conv4"
    pooling: Literal["mean", "flatten"] = "mean"
    hidden_size: int = require_positive(default=512)
    scorer: Literal["dot", "bilinear"] = "dot"

    @classmethod
    @override
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Return a config of the class that the key `method` names, or else of `cls`."""
        overrides = {"method": kwargs.pop("method")} if "method" in kwargs else {}
        config_class, values = resolve_method(cls, config_dict | overrides, is_saved=not overrides)
        return super(PrototypicalConfig, config_class).from_dict(values, **kwargs)

    @property
    @override
    def uses_authors_features(self) -> bool:
        is_new_vgg16 = self.backbone_spec is None and self.freeze_backbone and "vgg16" in self.backbone
        return is_new_vgg16 or self.feature_source == "authors"


@strict
class ProposerConfig(PrototypicalConfig):
    """Configuration of a `ProposerModel`. It also has the fields of `PrototypicalConfig`.

    Args:
        language_weight: The weight of the language modeling loss, which is summed over tokens.
        text_encoder: The Hub id or directory of a pretrained text encoder from which the word embeddings start, or
            `None` for random ones.
    """

    adjustable_fields: ClassVar[tuple[str, ...]] = ("language_weight",)

    language_weight: float | int = require_non_negative(default=1.0)
    text_encoder: str | None = None

    @override
    def get_text_config(self, decoder: Any = None, encoder: Any = None) -> Any:
        """Return this config. transformers would treat the string `text_encoder` as a nested config."""
        return self

    @property
    @override
    def base_models(self) -> list[str]:
        return super().base_models + ([self.text_encoder] if self.text_encoder else [])

    @property
    @override
    def learns_from_language(self) -> bool:
        return True
