"""The base class of every model in the package: training hooks, strict loading and saving with remote code."""

import logging
import os
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar, Self, cast, override

from safetensors import SafetensorError
from torch import nn
from transformers import Pipeline, PreTrainedModel

from latentlang.utils.model_directory import resolve_model_directory

from .pretrained import LOAD_OPTIONS, MODEL_LOAD_LOCK
from .saving import RemoteCodeMixin, format_class_reference, has_source

logger = logging.getLogger(__name__)


def strip_local_path(name: str) -> str:
    """Remove the parent directories from a local path, so that a shared file does not reveal them.

    Args:
        name: A Hub id or a local path.

    Returns:
        The last component if `name` is an existing path, and otherwise `name`.
    """
    return Path(name).resolve().name if Path(name).exists() else name


def _has_trainable_parameters(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


class ModelFilesMixin(RemoteCodeMixin):
    """Makes a `PreTrainedModel` save its code and its pipeline's, and load from a directory that is being replaced.

    Attributes:
        pipeline_class: The pipeline of the model's task.
        auto_classes: The Auto classes that load the model from its remote code.
    """

    config: Any
    pipeline_class: ClassVar[type[Pipeline]]
    auto_classes: ClassVar[tuple[str, ...]] = ("AutoModel",)

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any) -> Any:
        """Load a model. If a replacement of its directory is unfinished, load the version that is complete.

        Args:
            path: A model directory or a Hub id.
            *args: The positional arguments of transformers' `from_pretrained`.
            **kwargs: Its keywords.

        Returns:
            The model.
        """
        return super().from_pretrained(path and resolve_model_directory(path), *args, **kwargs)  # type: ignore[misc]

    def get_saved_pipeline_class(self) -> type[Pipeline]:
        """Select the pipeline whose code is saved with the model.

        Returns:
            The class that `pipeline(..., trust_remote_code=True)` runs where latentlang is not imported.
        """
        return self.pipeline_class

    @override
    def get_remote_code_classes(self) -> list[type]:
        return [type(self), type(self.config), self.get_saved_pipeline_class()]

    @override
    def should_write_files(self, is_main_process: bool = True) -> bool:
        return self.should_save_on_this_rank(is_main_process)  # type: ignore[attr-defined]

    @override
    def write_files(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        config = self.config
        if has_source(type(self)):
            model_references = dict.fromkeys(self.auto_classes, format_class_reference(type(self)))
            config.auto_map = {"AutoConfig": format_class_reference(type(config))} | model_references
        pipeline_reference = format_class_reference(self.get_saved_pipeline_class())
        config.custom_pipelines = {config.task: {"impl": pipeline_reference, "pt": ["AutoModel"]}}
        try:
            super().write_files(save_directory, **kwargs)
        finally:
            del config.custom_pipelines  # with this attribute, `pipeline` would require trust_remote_code


class BaseModel(ModelFilesMixin, PreTrainedModel):
    """A `PreTrainedModel` with the hooks that `Trainer` calls.

    The hooks take a split in the form in which the model's task encodes it: episodes, or a `Corpus`.

    Attributes:
        processor_class: The processor that prepares the model's inputs.
        closed_form: Whether `fit` replaces all gradient steps.
        fits_held_out_labels: Whether `fit` or `fit_index` reads the labels of `validation`.
    """

    processor_class: ClassVar[Any]
    closed_form = False
    fits_held_out_labels = False

    def begin_training(self, train: Any) -> None:
        """Prepare for training, before anything is fitted.

        Args:
            train: The encoded training split.
        """

    def fit(self, train: Any, validation: list[Any]) -> None:
        """Fit all parameters of a closed-form model.

        Args:
            train: The encoded training split.
            validation: The encoded validation splits.
        """
        raise NotImplementedError

    def fit_inputs(self, train: Any) -> None:
        """Fit the input statistics of a new model, before its first gradient step.

        Args:
            train: The encoded training split.
        """

    def fit_index(self, train: Any, validation: list[Any]) -> None:
        """Rebuild the state that is derived from the weights and the data. `Trainer` calls this after gradient steps.

        Args:
            train: The encoded training split.
            validation: The encoded validation splits.
        """

    def end_training(self, train: Any, validation: list[Any]) -> None:
        """Finish training, once the weights are final.

        Args:
            train: The encoded training split.
            validation: The encoded validation splits.
        """

    def discard_fitted_state(self) -> None:
        """Discard the state that was fitted to the current weights, because they are about to change."""

    def warm_up(self) -> None:
        """Run the lazy initialization that would otherwise delay the first prediction."""

    def is_compatible_with(self, processor: Any) -> bool:
        """Check that a processor produces the inputs that this model was trained on.

        Args:
            processor: The processor that was loaded with the model.

        Returns:
            Whether its vocabulary size and `image_size` match the config.
        """
        vocab_size = len(getattr(processor, "tokenizer", ()))
        has_same_vocab_size = not vocab_size or vocab_size == getattr(self.config, "vocab_size", vocab_size)
        return has_same_vocab_size and processor.image_size == self.config.image_size

    @override
    def activation_checkpointing_enable(self, activation_checkpointing_kwargs: Any = None, **options: Any) -> None:
        """Enable checkpointing in each trainable network from transformers or timm."""
        self.train()  # a subclass freezes its parameters in `train`
        networks = [module for module in self.modules() if module is not self and _has_trainable_parameters(module)]
        transformers_networks = [
            network for network in networks if getattr(network, "supports_gradient_checkpointing", False)
        ]
        timm_networks: list[Any] = [network for network in networks if hasattr(network, "set_grad_checkpointing")]
        if not (transformers_networks or timm_networks):
            raise ValueError(
                "activation_checkpointing would do nothing: no trainable network of this model supports it"
            )
        for network in transformers_networks:
            cast(PreTrainedModel, network).activation_checkpointing_enable(activation_checkpointing_kwargs, **options)
        for network in timm_networks:
            network.set_grad_checkpointing()

    @override
    def initialize_weights(self) -> None:
        """Keep the weights that each module's constructor initialized or downloaded, as the papers' code does."""

    @classmethod
    @override
    def from_pretrained(cls, path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any) -> Self:
        """Return the model, or raise on missing, unexpected or mismatched weights, of which transformers only warns.

        With `ignore_mismatched_sizes=True`, the missing and mismatched ones are initialized as in a new model.
        """
        output_loading_info = kwargs.pop("output_loading_info", False)
        options = LOAD_OPTIONS | kwargs | {"output_loading_info": True, "ignore_mismatched_sizes": True}
        try:
            with MODEL_LOAD_LOCK:
                model, loading_info = super().from_pretrained(path, *args, **options)
        except SafetensorError as error:
            raise ValueError(f"{path}: the weights file is corrupt or half-written ({error})") from None
        unloaded_keys = {*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}
        invalid_keys = sorted({*unloaded_keys, *loading_info["unexpected_keys"]})
        if invalid_keys and not kwargs.get("ignore_mismatched_sizes"):
            raise ValueError(f"{path}: the config does not match the weights, at {', '.join(invalid_keys[:4])}")
        if unloaded_keys:
            logger.warning("These weights are newly initialized, so train the model: %s", sorted(unloaded_keys))
            initial_weights = cls(deepcopy(model.config)).state_dict()
            model.load_state_dict({key: initial_weights[key] for key in unloaded_keys}, strict=False)
            model.discard_fitted_state()
        return (model, loading_info) if output_loading_info else model  # type: ignore[return-value]
