"""Recipes: flat YAML files whose keys are model settings, data settings and training arguments."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn, Self, get_origin, override

import yaml
from transformers import HfArgumentParser, PreTrainedConfig

from latentlang.evaluation.evaluate import get_task
from latentlang.migrations.methods import resolve_method
from latentlang.models.auto import MODEL_REGISTRY

from .arguments import TrainingArguments
from .recipe_catalog import BUILT_IN_RECIPE_DIRECTORY, list_recipe_names

DEFAULT_RECIPE = "relational"


def read_recipe(name: str | Path, studies: bool = False, derived_recipes: tuple[str, ...] = ()) -> dict[str, Any]:
    """Read a recipe, and merge it over the recipe that its `base` key names.

    Args:
        name: The name of a built-in recipe, or the path of a YAML file.
        studies: Whether built-in names refer to studies instead of training recipes.
        derived_recipes: The recipes whose `base` led to this one. The recursion uses it to detect cycles.

    Returns:
        The recipe's values, without `base`.
    """
    if str(name) in derived_recipes:
        raise ValueError(f"{name}: this recipe is its own base")
    built_in_names = list_recipe_names(studies)
    file = BUILT_IN_RECIPE_DIRECTORY / f"{name}.yaml" if name in built_in_names else Path(name)
    if not file.is_file():
        raise ValueError(f"Unknown recipe {str(name)!r}. Give a YAML file, or one of: {', '.join(built_in_names)}")
    try:
        values = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{name}: malformed YAML ({' '.join(str(error).split())})") from None
    if not isinstance(values, dict):
        raise ValueError(f"{name}: a recipe is a mapping of settings to values")

    base = values.pop("base", None)
    if not base:
        return values
    sibling_path = Path(name).parent / str(base)
    base_values = read_recipe(sibling_path if sibling_path.is_file() else base, studies, (*derived_recipes, str(name)))
    return apply_overrides(base_values, values)


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge new values into a recipe's.

    Args:
        values: The recipe's values.
        overrides: The values that take precedence. `num_train_epochs` also removes the `max_steps` of `values`, which
            transformers would otherwise prefer.

    Returns:
        A new dict.
    """
    merged_values = dict(values)
    if "num_train_epochs" in overrides:
        merged_values.pop("max_steps", None)
    return merged_values | dict(overrides)


@dataclass
class Recipe:
    """A recipe's values, grouped by what consumes them.

    Args:
        config_class: The configuration class of the recipe's `model`.
        model_settings: Fields of `config_class`.
        data_settings: Keyword arguments of `Task.load_splits`.
        training_settings: Fields of `TrainingArguments`.
    """

    config_class: type[PreTrainedConfig]
    model_settings: dict[str, Any]
    data_settings: dict[str, Any]
    training_settings: dict[str, Any]

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Group a recipe's values, and parse the model and data settings that are given as strings.

        Args:
            values: The result of `read_recipe`, with any overrides. It must have the key `model`.

        Returns:
            The recipe.

        Raises:
            ValueError: If `model` or a key is unknown, or a data setting has the wrong type.
        """
        values = dict(values)
        model_name = values.pop("model", None)
        if model_name not in MODEL_REGISTRY:
            raise ValueError(f"A recipe needs `model`, and {model_name!r} is not one of: {', '.join(MODEL_REGISTRY)}")
        config_class, values = resolve_method(MODEL_REGISTRY[model_name].config_class, values)
        model_keys = config_class.get_setting_names()
        model_types = {field.name: field.type for field in fields(config_class)}
        data_defaults = get_task(config_class).data_settings
        training_keys = [field.name for field in fields(TrainingArguments) if field.init]

        recipe = cls(config_class, model_settings={}, data_settings={}, training_settings={})
        for key, value in values.items():
            if key in model_keys:
                recipe.model_settings[key] = _parse_model_setting(value, model_types[key])
            elif key in data_defaults:
                recipe.data_settings[key] = _parse_data_setting(key, value, type(data_defaults[key]))
            elif key in training_keys:
                recipe.training_settings[key] = value
            else:
                setting_keys = [*model_keys, *data_defaults]
                close_matches = get_close_matches(str(key), [*setting_keys, *training_keys], n=1)
                suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
                raise ValueError(
                    f"Unknown setting {key!r}.{suggestion} "
                    f"Choose a TrainingArguments field, or one of: {', '.join(setting_keys)}"
                )
        return recipe

    def create_config(self) -> PreTrainedConfig:
        """Create the model's configuration from `model_settings`.

        Returns:
            An instance of `config_class`.
        """
        return self.config_class.from_dict(dict(self.model_settings))

    def create_training_arguments(self) -> TrainingArguments:
        """Create the training arguments from `training_settings`.

        Returns:
            The arguments. String values are parsed as on the command line of transformers.
        """
        parser = _RecipeArgumentParser(TrainingArguments)
        values = dict(self.training_settings)
        for key, value in self.training_settings.items():
            if isinstance(value, str):
                values[key] = getattr(parser.parse_args([f"--{key}={value}"]), key)
        return TrainingArguments(**values)


def format_recipe_help(name: str) -> str:
    """Format the output of `latentlang train RECIPE --help`.

    Args:
        name: The name of a built-in recipe, or the path of a YAML file.

    Returns:
        A usage line, and each setting as the flag that would give its current value.
    """
    recipe = Recipe.from_values(read_recipe(name))
    config = recipe.create_config()
    groups = {
        "model settings": {setting: getattr(config, setting) for setting in config.get_setting_names()},
        "data settings": get_task(config).data_settings | recipe.data_settings,
        "training settings (any other field of transformers.TrainingArguments is a flag too)": recipe.training_settings,
    }
    lines = [f"usage: latentlang train {name} [--data PATH|HUB_ID] [--output_dir DIR] [--SETTING VALUE ...]"]
    for title, values in groups.items():
        if values:
            lines += ["", f"{title}:"]
            lines += [f"  --{key} {json.dumps(value)}" for key, value in values.items()]
    lines += ["", "docs/recipes.md explains each setting."]
    return "\n".join(lines)


class _RecipeArgumentParser(HfArgumentParser):
    """Raises `ValueError` where argparse would print its usage and exit."""

    @override
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _parse_model_setting(value: Any, field_type: Any) -> Any:
    """Return the parsed `value`. For a list field, a string is split at commas and whitespace."""
    value = _parse_yaml_value(value)
    if get_origin(field_type) is list and not isinstance(value, list):
        return re.findall(r"[^,\s]+", str(value or ""))
    return value


def _parse_data_setting(key: str, value: Any, expected_type: type) -> Any:
    value = str(value) if expected_type is str else _parse_yaml_value(value)
    if type(value) is not expected_type:
        raise ValueError(f"{key} must be a {expected_type.__name__}, not {value!r}")
    return value


def _parse_yaml_value(value: Any) -> Any:
    """Return a string parsed as YAML, except that "1e-4" is a float and "none" is `None`. Other values are kept."""
    if not isinstance(value, str):
        return value
    if value.lower() == "none":
        return None
    try:
        parsed_value = yaml.safe_load(value)
        if isinstance(parsed_value, str) and value[:1].isdigit():
            return float(parsed_value)
    except yaml.YAMLError, ValueError:
        return value
    return parsed_value
