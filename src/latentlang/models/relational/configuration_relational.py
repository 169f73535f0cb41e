"""The configuration of the relational model."""

from typing import Any, override

from huggingface_hub.dataclasses import strict

from latentlang.migrations.concepts import migrate_relational_config
from latentlang.migrations.photos import convert_prototype_settings
from latentlang.models.common.configuration_base import require_non_negative, require_positive
from latentlang.models.few_shot.configuration_few_shot import ConceptConfig
from latentlang.models.photos.configuration_photos import PhotosConfig


@strict
class RelationalConfig(ConceptConfig):
    """Configuration of `RelationalModel`. It also has the fields of `ConceptConfig`.

    Args:
        freeze_backbone: Must be true if there is a backbone.
        max_objects: Without a backbone, the number of largest objects that are kept as regions.
        patch_grid: With a backbone, the number of patch regions along each side of the image.
        hidden_size: The size of the token embeddings and GRU states.
        concept_size: The size of a region embedding.
        edit_rounds: The number of editing rounds in the description search.
        beam_size: The number of candidates that are edited in each round.
        rate_correction: Whether to divide a description's likelihood by its base rate. False is an ablation.
        pool_regions: Whether to average all regions into one. True is an ablation.
    """

    model_type = "latentlang-relational"
    adjustable_fields = ("max_objects", "edit_rounds", "beam_size", "rate_correction", "jpeg_copies")

    freeze_backbone: bool = True
    max_objects: int = require_positive(default=12)
    patch_grid: int = require_non_negative(default=2)
    hidden_size: int = require_positive(default=48)
    concept_size: int = require_positive(default=24)
    edit_rounds: int = require_non_negative(default=3)
    beam_size: int = require_positive(default=1)
    rate_correction: bool = True
    pool_regions: bool = False

    is_standalone = True

    @classmethod
    @override
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        values, is_prototype = migrate_relational_config(config_dict)
        if is_prototype:
            photos_values = convert_prototype_settings(values, PhotosConfig.get_setting_names())
            return PhotosConfig.from_dict(photos_values, **kwargs)
        return super().from_dict(values, **kwargs)

    @property
    @override
    def speaks(self) -> bool:
        return True

    def validate_backbone(self) -> None:
        """Reject a trainable or randomly initialized backbone. `strict` calls this."""
        if self.backbone and not (self.freeze_backbone and self.pretrained):
            raise ValueError("The relational model with a backbone requires freeze_backbone=True and pretrained=True")
