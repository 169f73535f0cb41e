"""Model and dataset cards, rendered from the Jinja templates in this package."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import yaml
from huggingface_hub import CardData, DatasetCardData, EvalResult, ModelCard, ModelCardData

from latentlang.utils.hub_ids import is_hub_id
from latentlang.utils.model_directory import CARD_NAME, ONNX_NAME

if TYPE_CHECKING:  # Rendering a dataset card must not import torch.
    from latentlang.data.shapeworld.builder import ShapeWorldConfig
    from latentlang.models.common.configuration_base import BaseConfig
    from latentlang.models.common.modeling_base import BaseModel
    from latentlang.models.image_classifier.configuration_image_classifier import ClassifierConfig

# The dataset id and name in a card's results. No user dataset has both, since its id keeps the case of its name.
_BUILT_IN_DATASET = ("shapeworld", "ShapeWorld")


class CardLabel(NamedTuple):
    """What the card of an exported classifier reports about one label.

    Attributes:
        name: The label.
        positive_count: The number of positive examples.
        negative_count: The number of negative examples.
        description: The user's description of the concept, if there is one.
        without: The phrases that the concept excludes.
        quality: The concept's diagnostics, with any cross-validated metrics.
        estimate_sentences: The formatted estimates from an annotated sample.
    """

    name: str
    positive_count: int
    negative_count: int = 0
    description: str | None = None
    without: Sequence[str] = ()
    quality: Mapping[str, Any] | None = None
    estimate_sentences: Sequence[str] = ()


def render_model_card(
    name: str,
    config: BaseConfig,
    run_info: Mapping[str, Any],
    results: Mapping[str, Mapping[str, float]],
    metric: str,
    recipe: Mapping[str, Any] | None,
    dataset_name: str | None,
    changes: Mapping[str, Any] | None = None,
    initial_model: str | None = None,
) -> str:
    """Render the card of a trained model, without needing its weights.

    Args:
        name: The model's name or Hub id.
        config: The model's config.
        run_info: The parameter count, device and library versions, as under "facts" in `build_card_record`.
        results: The metrics of each evaluated split.
        metric: The key of the metric to report.
        recipe: The training settings. By default, the config's settings are shown.
        dataset_name: The training dataset, or `None` for the built-in ShapeWorld.
        changes: The settings that were changed after training.
        initial_model: The saved model that the run was initialized from.

    Returns:
        The content of `README.md`.
    """
    dataset = (_format_dataset_id(dataset_name), dataset_name) if dataset_name else _BUILT_IN_DATASET
    eval_results = [
        EvalResult(config.task, *dataset, metric, round(split_metrics[metric], 4), dataset_split=split)
        for split, split_metrics in results.items()
    ]
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag=config.task,
        # The owner of the training data or of the initial weights chooses the license.
        license="unknown" if dataset_name or initial_model or config.base_models else "apache-2.0",
        base_model=list(filter(is_hub_id, config.base_models)) or None,
        tags=["latentlang", config.task],
        model_name=name,
        eval_results=eval_results or None,
    )
    return _render_template(
        config.task,
        metadata,
        name=name,
        config=config,
        run_info=run_info,
        results=results,
        metric=metric,
        recipe=recipe or {key: getattr(config, key) for key in config.get_setting_names()},
        dataset_name=dataset_name,
        changes=changes,
        initial_model=initial_model,
    )


def write_model_card(
    output_directory: Path,
    model: BaseModel,
    results: Mapping[str, Mapping[str, float]],
    metric: str,
    name: str,
    recipe: Mapping[str, Any] | None = None,
    dataset_name: str | None = "an unnamed dataset",
    initial_model: str | None = None,
) -> None:
    """Write the card of a model that has just been evaluated.

    Args:
        output_directory: The directory in which to write `README.md`.
        model: The model, on the device on which it was evaluated.
        results: The metrics of each evaluated split.
        metric: The key of the metric to report.
        name: The model's name or Hub id.
        recipe: The training settings. By default, the config's settings are shown.
        dataset_name: The training dataset, or `None` for the built-in ShapeWorld.
        initial_model: The saved model that the run was initialized from.
    """
    run_info = _collect_run_info(model)
    card = render_model_card(
        name, model.config, run_info, results, metric, recipe, dataset_name, initial_model=initial_model
    )
    (output_directory / CARD_NAME).write_text(card, encoding="utf-8")


def build_card_record(model: BaseModel, recipe: Mapping[str, Any], dataset_name: str | None) -> dict[str, Any]:
    """Collect what `render_model_card` needs besides the metrics, to be stored in a results file.

    Args:
        model: The model, on the device on which it was evaluated.
        recipe: The training settings.
        dataset_name: The training dataset, or `None` for the built-in ShapeWorld.

    Returns:
        A JSON-serializable dictionary with the keys "recipe", "data", "facts" and "config".
    """
    config = json.loads(model.config.to_json_string())
    return {"recipe": recipe, "data": dataset_name, "facts": _collect_run_info(model), "config": config}


def has_built_in_dataset_results(card: str) -> bool:
    """Check whether a model was trained on the built-in ShapeWorld, according to its card.

    Args:
        card: The content of the model's `README.md`.

    Returns:
        Whether the card has results, and all of them are on that dataset.
    """
    try:
        results = ModelCard(card).data.get("eval_results") or ()
    except ValueError, yaml.YAMLError:
        return False
    return {(result.dataset_type, result.dataset_name) for result in results} == {_BUILT_IN_DATASET}


def write_classifier_card(
    output_directory: Path,
    name: str,
    config: ClassifierConfig,
    encoder_spec: Mapping[str, Any],
    labels: Sequence[CardLabel],
    diagnostics: Mapping[str, Any],
) -> None:
    """Write the card of an exported image classifier.

    Args:
        output_directory: The directory of the classifier's files, in which to write `README.md`.
        name: The classifier's name or Hub id.
        config: The classifier's config.
        encoder_spec: The name and the preprocessing of the encoder.
        labels: The classifier's labels.
        diagnostics: The cross-validated metrics of a multiclass concept.
    """
    encoder_id = encoder_spec["name"] if is_hub_id(encoder_spec["name"]) else None
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="image-classification",
        license="unknown",
        base_model=encoder_id,
        tags=["latentlang", "few-shot"],
    )
    card = _render_template(
        "image-classification",
        metadata,
        name=name,
        config=config,
        encoder_id=encoder_id,
        crops_images=encoder_spec["fit"] == "crop",
        has_onnx=(output_directory / ONNX_NAME).exists(),
        labels=labels,
        diagnostics=diagnostics,
    )
    (output_directory / CARD_NAME).write_text(card, encoding="utf-8")


def render_shapeworld_card(config: ShapeWorldConfig) -> str:
    """Render the card of a generated ShapeWorld dataset.

    Args:
        config: The generator's settings.

    Returns:
        The content of `README.md`.
    """
    sizes = {split: size for split, size in config.sizes.items() if size}
    # The files are explicit, because the default patterns of `load_dataset` would merge test_same into test.
    data_files = [{"split": split, "path": f"{split}.parquet"} for split in sizes]
    metadata = DatasetCardData(
        pretty_name="ShapeWorld",
        license="apache-2.0",
        language=["en"],
        task_categories=["image-classification"],
        tags=["latentlang", "few-shot", "synthetic"],
        configs=[{"config_name": "default", "data_files": data_files}],
    )
    return _render_template("shapeworld", metadata, config=config, sizes=sizes, default_config=type(config)())


def _render_template(template_name: str, metadata: CardData, **variables: Any) -> str:
    template = _get_template_environment().get_template(f"{template_name}.md.jinja")
    return template.render(variables, metadata=metadata.to_yaml())


@functools.cache
def _get_template_environment() -> jinja2.Environment:
    """Return the one environment, which keeps the compiled templates. Each checkpoint renders a card."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("latentlang.hub", "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "escape_markdown": _escape_markdown,
        "sanitize_path": _sanitize_path,
        "format_yaml": _format_yaml,
        "format_percent": "{:.1%}".format,
    }
    return environment


def _escape_markdown(value: Any) -> str:
    """Return user-supplied text on one line, with every Markdown or HTML metacharacter as a character reference."""
    line = " ".join(str(value).split())
    return re.sub(r"[^\w .,/-]|\b_|_\b", lambda match: f"&#{ord(match[0])};", line)


def _sanitize_path(name: str) -> str:
    """Return a name that is safe inside a Python string or a shell command in a card."""
    return re.sub(r"[^\w./-]", "_", name)


def _format_yaml(settings: Mapping[str, Any]) -> str:
    """Return YAML that cannot terminate the fenced code block around it."""
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True).replace("```", "'''")


def _format_dataset_id(dataset_name: str) -> str:
    """Return an id that the Hub accepts as the dataset of an evaluation result."""
    if is_hub_id(dataset_name) and dataset_name.isascii():
        return dataset_name
    return re.sub(r"[^\w.-]+", "-", dataset_name, flags=re.ASCII)


def _collect_run_info(model: BaseModel) -> dict[str, Any]:
    import torch

    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type.upper()
    libraries = {"torch": str(torch.__version__), "transformers": version("transformers")}
    return {"parameters": model.num_parameters(), "device": device, "libraries": libraries}
