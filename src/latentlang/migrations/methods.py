"""The key `method`, which selects L3, LSL, retrieval or Meta in recipes, and in configs saved up to release 0.3.0.

Those configs all have the `model_type` of L3, and the settings of all four methods.
"""

from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING

L3_MODEL_TYPE = "latentlang-l3"
METHODS = ("l3", "retrieval", "lsl", "meta")
METHOD_MODEL_TYPES = tuple(f"latentlang-{method}" for method in METHODS)
INDEX_KEYS = ("index_prototypes", "index_ids")  # every method saved these tensors, and only retrieval filled them

_INTERPRETER_SETTINGS = ("fusion", "scheduled_sampling")
_CLASS_KEYS = ("model_type", "architectures", "auto_map")


def resolve_method(config_class: Any, values: Mapping[str, Any], is_saved: bool = False) -> tuple[Any, dict[str, Any]]:
    """Select the config class that `values["method"]` names, and remove the settings that only other methods have.

    Args:
        config_class: The class that the caller named. One that is not of the four methods is kept.
        values: The keys of a recipe or of `config.json`.
        is_saved: Whether `values` were saved with a model. `method` then replaces only the class of L3, so that
            another class can load the model's weights.

    Returns:
        The config class, and the values without `method`.
    """
    values = dict(values)
    if config_class.model_type not in METHOD_MODEL_TYPES:
        base_types = [vars(base).get("model_type") for base in config_class.__mro__]
        base_type = next((model_type for model_type in base_types if model_type in METHOD_MODEL_TYPES), None)
        if base_type is None or "method" not in values:
            return config_class, values
        if f"latentlang-{values['method']}" != base_type:
            raise ValueError(f"method={values['method']!r} needs a subclass of that method's config and model")
    elif "method" in values:
        if values["method"] not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {values['method']!r}")
        if not is_saved or config_class.model_type == L3_MODEL_TYPE:
            config_class = CONFIG_MAPPING[f"latentlang-{values['method']}"]
    values.pop("method", None)

    own_settings = config_class.get_setting_names()
    for name in CONFIG_MAPPING["latentlang-retrieval"].get_setting_names():  # it has the settings of every method
        if name not in own_settings:
            value = values.pop(name, None)
            if name in _INTERPRETER_SETTINGS and value and str(value).lower() != "none":
                raise ValueError(f"{name}={value!r} needs the method l3 or retrieval, not {config_class.model_type}")
    if values.get("model_type", config_class.model_type) != config_class.model_type:
        values = {key: value for key, value in values.items() if key not in _CLASS_KEYS}
        if "retrieval_distance" not in own_settings:
            values.pop("index_size", None)
    return config_class, values
