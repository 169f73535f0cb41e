"""The base class of every config in the package, and the validators of its fields."""

import re
from dataclasses import field, fields
from typing import Any, ClassVar, override

from huggingface_hub.dataclasses import as_validated_field
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from .saving import PrivatePushMixin
from .tokenization import BOS_TOKEN_ID, EOS_TOKEN_ID, PAD_TOKEN_ID

FORMAT_VERSION = 4
MAX_IMAGE_SIZE = 4096

# Keys that transformers passes to a config, although they are not dataclass fields.
_TRANSFORMERS_KEYS = {
    "attn_implementation",
    "auto_map",
    "custom_pipelines",
    "experts_implementation",
    "model_type",
    "name_or_path",
    "num_labels",
    "output_attentions",
    "quantization_config",
    "torch_dtype",
}


@as_validated_field
def require_positive(value: float | None) -> None:
    """Validate that a field is greater than 0. Declare the field as `require_positive(default=1)`.

    Args:
        value: The field's value. `None` is accepted.
    """
    if value is not None and not value > 0:
        raise ValueError(f"must be above 0, not {value}")


@as_validated_field
def require_non_negative(value: float | None) -> None:
    """Validate that a field is at least 0.

    Args:
        value: The field's value. `None` is accepted.
    """
    if value is not None and not value >= 0:
        raise ValueError(f"must be 0 or more, not {value}")


@as_validated_field
def require_image_size(value: int) -> None:
    """Validate that a field is between 1 and `MAX_IMAGE_SIZE`.

    Args:
        value: The side length of an image, in pixels.
    """
    if not 0 < value <= MAX_IMAGE_SIZE:
        raise ValueError(f"must be from 1 to {MAX_IMAGE_SIZE} pixels, not {value}")


class BaseConfig(PrivatePushMixin, PreTrainedConfig):
    """A config that rejects unknown keys and records its format version.

    Args:
        format_version: The version of the saved format. A later version than `FORMAT_VERSION` is rejected.
        data_columns: The `--columns` mapping of the training data.
        pad_token_id: The id of the padding token.
        bos_token_id: The id of the token that starts a sequence.
        eos_token_id: The id of the token that ends a sequence.

    Attributes:
        task: The name of the model's pipeline.
        derived_fields: The fields that training computes. A recipe cannot set them.
        adjustable_fields: The fields that may change when a trained model is trained further, or `None` if it cannot
            be trained further.
    """

    task: ClassVar[str]
    derived_fields: ClassVar[tuple[str, ...]] = (
        "format_version",
        "data_columns",
        "pad_token_id",
        "bos_token_id",
        "eos_token_id",
    )
    adjustable_fields: ClassVar[tuple[str, ...] | None] = ()

    format_version: int = FORMAT_VERSION
    data_columns: dict[str, str] = field(default_factory=dict)
    pad_token_id: int | None = PAD_TOKEN_ID
    bos_token_id: int | None = BOS_TOKEN_ID
    eos_token_id: int | None = EOS_TOKEN_ID

    @override
    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"This model has format version {self.format_version}. Upgrade latentlang to open it")
        unknown_keys = [key for key in kwargs if key not in _TRANSFORMERS_KEYS and not key.startswith("_")]
        if unknown_keys:
            choices = ", ".join(self.get_setting_names())
            raise ValueError(f"Unknown config key {unknown_keys[0]!r}. Choose from: {choices}")
        # With `custom_pipelines`, transformers requires trust_remote_code, which the installed package does not need.
        is_installed_package = __name__.startswith("latentlang.")
        if is_installed_package:
            kwargs.pop("custom_pipelines", None)
        self.format_version = FORMAT_VERSION  # `from_dict` has migrated the values
        super().__post_init__(**kwargs)

    @property
    def base_models(self) -> list[str]:
        """The names of the pretrained networks that the model is built on."""
        return []

    @classmethod
    def get_setting_names(cls) -> list[str]:
        """List the fields that a recipe or a flag can set.

        Returns:
            The names of all fields but those of `PreTrainedConfig` and `derived_fields`.
        """
        excluded_names = {option.name for option in fields(PreTrainedConfig)} | set(cls.derived_fields)
        return [option.name for option in fields(cls) if option.name not in excluded_names]

    @classmethod
    @override
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        try:
            return super().from_dict(config_dict, **kwargs)
        except StrictDataclassError as error:
            field_match = re.search(r"for field '(\w+)'", str(error))
            prefix = f"{field_match[1]}: " if field_match else ""
            reason = " ".join(str(error.__cause__ or error).split())
            raise ValueError(f"{prefix}{reason}") from None

    @override
    def to_dict(self) -> dict[str, Any]:
        # transformers sets attributes such as `use_cache` on a config, which loading would reject as unknown keys.
        known_keys = _TRANSFORMERS_KEYS | {option.name for option in fields(self)}
        return {key: value for key, value in super().to_dict().items() if key in known_keys or key.startswith("_")}
