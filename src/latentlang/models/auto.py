"""Registration of models with the Auto classes and pipelines of transformers, and loading of saved models."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModel,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.pipelines import PIPELINE_REGISTRY
from transformers.utils import CONFIG_NAME

from latentlang import PHOTOS_MODEL, SHAPEWORLD_MODEL
from latentlang.models.common.modeling_base import BaseModel
from latentlang.models.common.pretrained import fetch_optional_file
from latentlang.models.l3.modeling_l3 import L3Model
from latentlang.models.linear_document.modeling_linear_document import LinearDocumentModel
from latentlang.models.lsl.modeling_lsl import LSLModel
from latentlang.models.meta.modeling_meta import MetaModel
from latentlang.models.photos.modeling_photos import PhotosModel
from latentlang.models.relational.modeling_relational import RelationalModel
from latentlang.models.retrieval.modeling_retrieval import RetrievalModel
from latentlang.models.vlbert.modeling_vlbert import VLBertModel
from latentlang.utils.hub_ids import format_hub_hint, get_hub_id
from latentlang.utils.model_directory import CARD_NAME
from latentlang.utils.validation import add_error_context

MODEL_REGISTRY: dict[str, type[BaseModel]] = {}  # by the value of `model` in a recipe
_SHIPPED_MODELS = {"photos": PHOTOS_MODEL, "shapeworld": SHAPEWORLD_MODEL}


def register(model: type[BaseModel]) -> type[BaseModel]:
    """Register a model class with the Auto classes, with `transformers.pipeline` and for use in recipes.

    Args:
        model: A model class. Its `config_class` must define a unique `model_type`, which is its name in recipes.

    Returns:
        `model`, so that this function can be a class decorator.
    """
    config_class = model.config_class
    name = get_registry_name(config_class)
    # Classes are compared by name, because one file can be imported twice.
    has_conflict = MODEL_REGISTRY.get(name, model).__name__ != model.__name__
    if has_conflict or "model_type" not in vars(config_class):
        raise ValueError(f"{model.__name__} needs a config_class with a model_type that no other model has")
    if "embed" in vars(model):
        raise ValueError(f"{model.__name__} must not override embed. Override frozen_features and represent instead")
    MODEL_REGISTRY[name] = model
    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    AutoModel.register(config_class, model, exist_ok=True)
    AutoProcessor.register(config_class, model.processor_class, exist_ok=True)
    if config_class.task not in PIPELINE_REGISTRY.supported_tasks:
        PIPELINE_REGISTRY.register_pipeline(config_class.task, model.pipeline_class, pt_model=AutoModel)
    return model


def get_model_class(config: PreTrainedConfig | type[PreTrainedConfig]) -> type[BaseModel]:
    """Look up the registered model class of a config.

    Args:
        config: A config, or a config class.

    Returns:
        The model class.

    Raises:
        ValueError: If `config.model_type` is not registered with latentlang.
    """
    name = get_registry_name(config)
    if name not in MODEL_REGISTRY:
        raise ValueError(f"this is a {config.model_type} model, not one of latentlang's")
    return MODEL_REGISTRY[name]


def load_config(path: str | Path, **overrides: Any) -> PreTrainedConfig:
    """Load the config of a saved latentlang model, without running remote code.

    Args:
        path: A model directory, a Hub id, or the name of a shipped model: `photos` or `shapeworld`.
        **overrides: Config fields to replace.

    Returns:
        The config.
    """
    path = _resolve_model_path(path)
    with add_error_context(str(path)), _wrap_load_errors(path):
        config_dict = PreTrainedConfig.get_config_dict(path)[0]
        model_type = config_dict.get("model_type")
        if "custom_pipelines" in config_dict and model_type not in CONFIG_MAPPING:
            raise ValueError(f"the model {model_type!r} is not registered. Pass its file with --code")
        config = AutoConfig.from_pretrained(path, trust_remote_code=False, **overrides)
        get_model_class(config)  # rejects another library's model before its weights are read
    return config


def load_model(path: str | Path, **overrides: Any) -> tuple[PreTrainedModel, ProcessorMixin]:
    """Load a saved model and its processor, and verify that they are compatible.

    Args:
        path: A model directory, a Hub id, or the name of a shipped model: `photos` or `shapeworld`.
        **overrides: Config fields to replace.

    Returns:
        The model, on the CPU, and the processor.
    """
    config = load_config(path, **overrides)
    path = _resolve_model_path(path)
    with _wrap_load_errors(path):
        model = AutoModel.from_pretrained(path, config=config, trust_remote_code=False)
    try:
        processor = AutoProcessor.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # tokenizers raises a bare Exception
        cause = str(error).splitlines()[0].removeprefix(f"{path}: ")
        raise ValueError(
            f"{path}: a tokenizer*.json or processor_config.json is missing or corrupt ({cause})"
        ) from None
    if not model.is_compatible_with(processor):
        raise ValueError(f"{path}: the tokenizer or processor_config.json belongs to another model")
    model.warm_up()
    return model, processor


def load_pipeline(path: str | Path, device: Any = None, **overrides: Any) -> transformers.Pipeline:
    """Load a saved model as the pipeline of its task.

    Args:
        path: A model directory, a Hub id, or the name of a shipped model: `photos` or `shapeworld`.
        device: The device, as for `choose_device`.
        **overrides: Config fields to replace.

    Returns:
        A `few-shot-concept` or `document-classification` pipeline.
    """
    device = choose_device(device)
    model, processor = load_model(path, **overrides)
    model.to(device)  # in a distributed job, transformers ignores the pipeline's `device`
    return transformers.pipeline(model.config.task, model=model, processor=processor, device=device)


def read_model_card(path: str | Path) -> str | None:
    """Read the card of a saved model.

    Args:
        path: A model directory, a Hub id, or the name of a shipped model: `photos` or `shapeworld`.

    Returns:
        The Markdown text, or `None` if the model has no card.
    """
    card_path = fetch_optional_file(os.fspath(_resolve_model_path(path)), CARD_NAME)
    return card_path and Path(card_path).read_text(encoding="utf-8", errors="replace")


def choose_device(device: Any = None) -> torch.device:
    """Validate a requested device, or choose the default one.

    Args:
        device: A `torch.device` or its name. `None` selects the accelerator if there is one, and otherwise the CPU.

    Returns:
        An available device.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return accelerator or torch.device("cpu")
    accelerator_names = []
    if accelerator:
        accelerator_names = [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
    if {str(device), f"{device}:0"}.isdisjoint(["cpu:0", *accelerator_names]):
        choices = ", ".join(["cpu", *accelerator_names])
        raise ValueError(f"There is no device {str(device)!r} here. Choose from: {choices}")
    return torch.device(device)


def get_registry_name(config: PreTrainedConfig | type[PreTrainedConfig]) -> str:
    """Look up the value of `model` by which a recipe selects a config class.

    Args:
        config: A config, or a config class.

    Returns:
        The key in `MODEL_REGISTRY`.
    """
    return config.model_type.removeprefix("latentlang-")


def _resolve_model_path(name: str | Path) -> str | Path:
    """Return the directory or Hub id of a model. A local model takes precedence over a shipped one of that name."""
    if os.fspath(name) in _SHIPPED_MODELS and not Path(name, CONFIG_NAME).exists():
        return _SHIPPED_MODELS[os.fspath(name)]
    if Path(name).is_dir():
        return name
    hub_id = get_hub_id(name)
    if not hub_id:
        raise FileNotFoundError(f"{name}: there is no such model directory{format_hub_hint(name)}")
    return hub_id


@contextmanager
def _wrap_load_errors(path: str | Path) -> Iterator[None]:
    """Reduce an `OSError` from transformers to one line that names `path`."""
    if Path(path).is_dir() and not Path(path, CONFIG_NAME).is_file():
        raise FileNotFoundError(f"{path}: this directory contains no finished model (there is no {CONFIG_NAME})")
    try:
        yield
    except OSError as error:
        cause = "cannot load this model" if Path(path).is_dir() else "no such directory, and the Hub download failed"
        raise OSError(f"{path}: {cause} ({str(error).splitlines()[0]})") from None


for _model_class in (
    L3Model,
    RetrievalModel,
    LSLModel,
    MetaModel,
    RelationalModel,
    PhotosModel,
    LinearDocumentModel,
    VLBertModel,
):
    register(_model_class)
