"""Pretrained networks from transformers and timm, and the image `Backbone` that wraps them.

A network is fetched by name once, when a model is created. A saved model rebuilds it offline from its spec.
"""

import copy
import inspect
import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from threading import RLock
from typing import Any, Self, override

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from .layers import patch_linear_layers

# With `use_kernels`, transformers would download kernel code on CUDA at the first change of mode, and fail offline.
LOAD_OPTIONS: dict[str, Any] = {"use_safetensors": True, "use_kernels": False}
# While it loads a model, transformers changes torch's defaults for the whole process.
MODEL_LOAD_LOCK = RLock()

# All that is needed to rebuild a backbone offline: its library, arguments, input statistics and output shape.
BackboneSpec = dict[str, Any]


def has_fast_bf16(use_cpu: bool) -> bool:
    """Check that the hardware has native bfloat16 instructions.

    Args:
        use_cpu: Whether to check the CPU. Otherwise the CUDA device is checked.

    Returns:
        False if bfloat16 would be emulated.
    """
    if use_cpu:
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def _is_error_record(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@contextmanager
def wrap_download_errors(name: str, revision: str | None = None) -> Iterator[None]:
    """Shorten an `OSError` from loading a pretrained network to one line that says how to download it.

    Warnings about the network's config are suppressed, as the user cannot fix it. SigLIP's causes some on each load.

    Args:
        name: The network's Hub id or directory.
        revision: The commit that is required, if any.

    Yields:
        Nothing.
    """
    config_logger = logging.getLogger(PreTrainedConfig.__module__)
    config_logger.addFilter(_is_error_record)
    try:
        yield
    except OSError as error:
        revision_flag = f" --revision {revision}" if revision else ""
        raise OSError(
            f"Cannot load {name!r} ({str(error).splitlines()[0]}). "
            f"Check the name; to work offline, first run: hf download {name}{revision_flag}"
        ) from None
    finally:
        config_logger.removeFilter(_is_error_record)


def cache_by_hub_id[Value](function: Callable[..., Value]) -> Callable[..., Value]:
    """Memoize a function of a network's name, as a study creates dozens of models from the same network.

    Args:
        function: A function whose first argument is a Hub id or a directory.

    Returns:
        A wrapper that caches the results for Hub ids. A directory may change between two calls, so it is not cached.
    """
    cached_function = cache(function)

    @wraps(function)
    def call_with_cache(name: str, *args: Any) -> Value:
        return function(name, *args) if Path(name).exists() else cached_function(name, *args)

    return call_with_cache


def load_from_cache_first[Value](load: Callable[..., Value], name: str, **options: Any) -> Value:
    """Load from local files if possible. By default each load sends a request, which is slow behind a proxy.

    Args:
        load: A `from_pretrained` method.
        name: The network's Hub id or directory.
        **options: The keywords of `load`.

    Returns:
        The result of `load`.
    """
    with MODEL_LOAD_LOCK:
        with suppress(OSError, ValueError, TypeError):  # a tokenizer that is not cached raises the last two
            return load(name, local_files_only=True, **options)
        return load(name, **options)


def fetch_optional_file(name: str, file_name: str) -> str | None:
    """Fetch a file that a repository may lack. The cache records its absence too, so only one request is ever sent.

    Args:
        name: The repository's Hub id or directory.
        file_name: The file's path in the repository.

    Returns:
        The local path, or `None` if the file does not exist or the Hub is unreachable.
    """
    is_cached = Path(name).is_dir() or try_to_load_from_cache(name, file_name) is not None
    return cached_file(
        name,
        file_name,
        local_files_only=is_cached,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def fetch_network(name: str, pretrained: bool = True, auto_class: Any = AutoModel, **options: Any) -> PreTrainedModel:
    """Load a transformers network by name.

    Args:
        name: The network's Hub id or directory.
        pretrained: Whether to load its weights. Otherwise they are random.
        auto_class: The Auto class that selects the architecture.
        **options: Overrides of its config.

    Returns:
        The network, in float32.
    """
    with wrap_download_errors(name):
        if pretrained:
            load = auto_class.from_pretrained
            network = load_from_cache_first(load, name, dtype=torch.float32, **LOAD_OPTIONS, **options)
        else:
            config = load_from_cache_first(AutoConfig.from_pretrained, name, **options)
            network = auto_class.from_config(config, dtype=torch.float32)
    return patch_linear_layers(network)


def _remove_paths(config_dict: dict[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in config_dict.items() if key != "_name_or_path"}
    return {key: _remove_paths(value) if isinstance(value, dict) else value for key, value in values.items()}


def get_network_spec(network: PreTrainedModel) -> dict[str, Any]:
    """Serialize a network's config for `rebuild_network`.

    Args:
        network: A transformers network.

    Returns:
        Its complete config as JSON values, without local paths.
    """
    return _remove_paths(json.loads(network.config.to_json_string(use_diff=False)))


def rebuild_network(spec: dict[str, Any], auto_class: Any = AutoModel) -> PreTrainedModel:
    """Build a network offline, with random weights.

    Args:
        spec: The result of `get_network_spec`.
        auto_class: The Auto class that selects the architecture.

    Returns:
        The network, in the dtype in which the enclosing model is being loaded.
    """
    config = AutoConfig.for_model(**copy.deepcopy(spec))
    return patch_linear_layers(auto_class.from_config(config, dtype=torch.get_default_dtype()))


def _build_conv4() -> nn.Module:
    """Return four blocks of 64 channels, of which only the first two pool, as in Mu et al. 2020."""
    layers: list[nn.Module] = []
    for block_index in range(4):
        input_channels = 64 if block_index else 3
        layers += [nn.Conv2d(input_channels, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()]
        if block_index < 2:
            layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers)


def _build_backbone_network(spec: BackboneSpec) -> nn.Module:
    if spec["library"] == "timm":
        return timm.create_model(**spec["arguments"])
    if spec["library"] == "transformers":
        return rebuild_network(spec["arguments"])
    return _build_conv4()


def _load_timm_backbone(
    name: str, image_size: int, pretrained: bool, stage: int | None
) -> tuple[BackboneSpec, nn.Module]:
    try:
        pretrained_config = timm.get_pretrained_cfg(name)
        arguments: dict[str, Any] = {"model_name": name}
        if pretrained_config.fixed_input_size:
            arguments["img_size"] = image_size
        with torch.device("meta"):
            meta_network = timm.create_model(**arguments)
        # A head with wider hidden layers, such as VGG's, is omitted: the pooled vector must be as wide as the map.
        uses_pooling_head = stage is None and meta_network.head_hidden_size == meta_network.num_features
        if uses_pooling_head:
            arguments |= {"num_classes": 0}
        else:
            arguments |= {"features_only": True, "out_indices": [-1 if stage is None else stage]}
        network = timm.create_model(pretrained=pretrained, **arguments)
    except (RuntimeError, IndexError, AssertionError) as error:
        raise ValueError(f"timm cannot build {name!r} with backbone_stage {stage}: {error}") from None
    if not pretrained:
        # timm initializes each residual branch to zero, and the strided shortcuts skip most pixels of a small image.
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_parameters()
    spec = {
        "library": "timm",
        "arguments": arguments,
        "pools": uses_pooling_head,
        "mean": list(pretrained_config.mean),
        "std": list(pretrained_config.std),
    }
    return spec, network


def _load_transformers_backbone(name: str, pretrained: bool) -> tuple[BackboneSpec, nn.Module]:
    network = fetch_network(name, pretrained)
    if hasattr(network, "vision_model"):  # keep only the vision tower of a model such as CLIP
        tower = patch_linear_layers(AutoModel.from_config(network.config.vision_config))
        getattr(tower, "vision_model", tower).load_state_dict(network.vision_model.state_dict())
        network = tower
    image_processor = load_from_cache_first(AutoImageProcessor.from_pretrained, name)
    # ViT's checkpoints leave its dense pooler untrained. Its classifier reads the class token.
    has_dense_pooler = hasattr(getattr(network, "pooler", None), "dense")
    spec = {
        "library": "transformers",
        "arguments": get_network_spec(network),
        "interpolate": "interpolate_pos_encoding" in inspect.signature(network.forward).parameters,
        "pools": not has_dense_pooler,
        "mean": list(image_processor.image_mean),
        "std": list(image_processor.image_std),
    }
    return spec, network


class Backbone(nn.Module):
    """An image encoder: `conv4`, a timm model or a transformers vision model.

    Args:
        spec: The description of the network that `create` recorded.
        frozen: Whether the network stays in evaluation mode and gets no gradients.
        network: The network, if it is already loaded. Otherwise it is built from `spec`, with random weights.
    """

    def __init__(self, spec: BackboneSpec, frozen: bool, network: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.frozen = frozen
        self.network: Any = patch_linear_layers(_build_backbone_network(spec) if network is None else network)
        self.train()

    @classmethod
    def create(cls, name: str, size: int, pretrained: bool, frozen: bool, stage: int | None = None) -> Self:
        """Create a backbone by name.

        Args:
            name: `conv4`, the name of a timm model, or the Hub id or directory of a transformers vision model.
            size: The side length of the input images, in pixels.
            pretrained: Whether to download the weights.
            frozen: Whether the network stays in evaluation mode and gets no gradients.
            stage: The index of the stage at which to truncate a timm model.

        Returns:
            The backbone, whose `spec` also holds the `width` and `side` of its feature map.
        """
        spec: BackboneSpec = {"library": "conv4", "mean": [0.0] * 3, "std": [1.0] * 3}
        network = None
        timm_name = name.removeprefix("timm/")
        with wrap_download_errors(name):
            if "/" not in timm_name and timm.is_model(timm_name):
                spec, network = _load_timm_backbone(timm_name, size, pretrained, stage)
            elif stage is not None:
                raise ValueError(f"backbone_stage applies to timm models only, and {name!r} is not one")
            elif "/" in name or Path(name).is_dir():
                spec, network = _load_transformers_backbone(name, pretrained)
            elif name != "conv4":
                raise ValueError(f"Unknown backbone {name!r}. Use conv4, a timm name, or a vision model's Hub id")
            elif pretrained:
                raise ValueError("conv4 has no pretrained weights. Pass --pretrained false")
        backbone = cls(spec, frozen, network).eval()
        try:
            with torch.no_grad():
                _, feature_map = backbone(torch.zeros(1, 3, size, size, dtype=torch.uint8))
        except RuntimeError as error:
            raise ValueError(f"{name} does not support an image_size of {size}: {error}") from None
        spec |= {"width": feature_map.shape[1], "side": feature_map.shape[2]}
        return backbone.train()

    @override
    def train(self, mode: bool = True) -> Self:
        if self.frozen:  # set here, because `from_pretrained` enables gradients again
            self.requires_grad_(False)
        return super().train(mode and not self.frozen)

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Encode images.

        Args:
            pixel_values: uint8, of shape (N, 3, H, W).

        Returns:
            The vectors (N, width), pooled as the network's library pools them, and the feature maps (N, width, h, w).
        """
        pixels = pixel_values.to(next(self.parameters()).dtype)
        for channel, (mean, std) in enumerate(zip(self.spec["mean"], self.spec["std"], strict=True)):
            pixels[:, channel] = (pixels[:, channel] / 255 - mean) / std
        pooled_output, feature_map = self._run_network(pixels.contiguous(memory_format=torch.channels_last))
        if feature_map.ndim == 3:  # a transformer's tokens, of which the patches come last
            side = math.isqrt(feature_map.shape[1])
            if pooled_output is None and feature_map.shape[1] > side**2:
                pooled_output = feature_map[:, 0]  # the class token
            feature_map = feature_map[:, -(side**2) :].transpose(1, 2).unflatten(2, (side, side))
        if pooled_output is None:
            return feature_map.mean((2, 3)), feature_map
        return pooled_output.flatten(1), feature_map

    def _run_network(self, pixels: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        """Return the pooled output, if the network has one, and its feature map or tokens."""
        has_pooled_output = self.spec.get("pools")
        if self.spec["library"] == "transformers":
            options = {"interpolate_pos_encoding": True} if self.spec["interpolate"] else {}
            output = self.network(pixel_values=pixels, **options)
            return output.get("pooler_output") if has_pooled_output else None, output.last_hidden_state
        if self.spec["library"] != "timm":
            return None, self.network(pixels)
        if has_pooled_output:
            feature_map = self.network.forward_features(pixels)
            pooled_output = self.network.forward_head(feature_map, pre_logits=True)
        else:
            pooled_output, feature_map = None, self.network(pixels)[0]
        if getattr(self.network, "output_fmt", None) == "NHWC":
            feature_map = feature_map.permute(0, 3, 1, 2)
        return pooled_output, feature_map
