"""Other people's transformers networks: fetched by name once, and from then on rebuilt from their config."""

import copy
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from threading import RLock
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from .latentlang_common_linear import adopt

# On CUDA, transformers would download kernel code at the first change of mode, and fail offline.
LOADING: dict[str, Any] = {"use_safetensors": True, "use_kernels": False}
# While it loads a model, transformers changes torch's defaults for the whole process.
ONE_LOAD_AT_A_TIME = RLock()


def has_fast_bf16(use_cpu: bool) -> bool:
    if use_cpu:
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def _is_not_about_unused_tokens(record: logging.LogRecord) -> bool:
    """SigLIP's default config names tokens that it never uses, and transformers warns of them on every load."""
    return "_token_id must be" not in str(record.msg)


@contextmanager
def fetching(name: str, revision: str | None = None) -> Iterator[None]:
    config_logger = logging.getLogger(PreTrainedConfig.__module__)
    config_logger.addFilter(_is_not_about_unused_tokens)
    try:
        yield
    except OSError as error:
        pinned = f" --revision {revision}" if revision else ""
        raise OSError(
            f"Cannot load {name!r} ({str(error).splitlines()[0]}). "
            f"Check the name; to work offline, first run: hf download {name}{pinned}"
        ) from None
    finally:
        config_logger.removeFilter(_is_not_about_unused_tokens)


def once_for_each_hub_id[Value](look_up: Callable[..., Value]) -> Callable[..., Value]:
    """For a function of a network's name. A study makes dozens of models, but a folder may change between two."""
    remembered = cache(look_up)
    return wraps(look_up)(lambda name, *others: (look_up if Path(name).exists() else remembered)(name, *others))


def from_cache_first[Value](load: Callable[..., Value], name: str, **options: Any) -> Value:
    """The libraries would ask the Hub about a network that is already here, and wait long for a proxy's answer."""
    with ONE_LOAD_AT_A_TIME:
        with suppress(OSError, ValueError, TypeError):  # a tokenizer that is not there raises the last two
            return load(name, local_files_only=True, **options)
        return load(name, **options)


def optional_file(name: str, file: str) -> str | None:
    """The Hub is asked once. The cache also remembers that a file is absent."""
    is_known = Path(name).is_dir() or try_to_load_from_cache(name, file) is not None
    forgiven = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, file, local_files_only=is_known, **forgiven)


def fetch_network(name: str, pretrained: bool = True, auto_class: Any = AutoModel, **options: Any) -> PreTrainedModel:
    with fetching(name):
        if pretrained:
            return adopt(from_cache_first(auto_class.from_pretrained, name, dtype=torch.float32, **LOADING, **options))
        config = from_cache_first(AutoConfig.from_pretrained, name, **options)
        return adopt(auto_class.from_config(config, dtype=torch.float32))


def network_spec(network: PreTrainedModel) -> dict[str, Any]:
    def without_paths(values: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in values.items() if key != "_name_or_path"}
        return {key: without_paths(value) if isinstance(value, dict) else value for key, value in kept.items()}

    return without_paths(json.loads(network.config.to_json_string(use_diff=False)))


def rebuild_network(spec: dict[str, Any], auto_class: Any = AutoModel) -> PreTrainedModel:
    """In the type that the whole model is being loaded in."""
    return adopt(auto_class.from_config(AutoConfig.for_model(**copy.deepcopy(spec)), dtype=torch.get_default_dtype()))
