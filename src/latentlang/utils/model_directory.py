"""The files of a saved model, and how to replace them so that the directory is loadable at every moment."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from .atomic_io import create_staging_directory, lock_directory

CONFIG_NAME = "config.json"
CARD_NAME = "README.md"
WEIGHTS_NAME = "model.safetensors"
WEIGHTS_INDEX_NAME = "model.safetensors.index.json"
ONNX_NAME = "model.onnx"
WORDNET_LICENSE_NAME = "LICENSE.wordnet"
PROCESSOR_CONFIG_NAMES = ("processor_config.json", "preprocessor_config.json")
TOKENIZER_NAMES = ("tokenizer.json", "tokenizer_config.json")
MODEL_METADATA_NAMES = (CONFIG_NAME, CARD_NAME, "processor_config.json", *TOKENIZER_NAMES)
# `transformers.Trainer.push_to_hub` skips names that start with "_". Git and `hf upload` respect the `.gitignore`.
FINGERPRINTS_NAME = "_training_fingerprints.safetensors"
GITIGNORE_NAME = ".gitignore"
LOCAL_ONLY_NAMES = (FINGERPRINTS_NAME, GITIGNORE_NAME)

# This subdirectory contains a complete copy of the new model while its files replace those of the old model.
_PENDING_DIRECTORY_NAME = ".latentlang-arriving"
_PIPELINE_TASKS = {"few-shot-concept", "document-classification"}
_SIBLING_IMPORT_PATTERN = re.compile(rb"^ *from \.(\w+) import", re.MULTILINE)


class FileTree(NamedTuple):
    """A read-only view of a local directory or a Hub repository.

    Attributes:
        names: The file names.
        read_bytes: A function from a file name to that file's content.
    """

    names: Collection[str]
    read_bytes: Callable[[str], bytes]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Create a view of a local directory.

        Args:
            directory: The directory, which need not exist.

        Returns:
            A tree of the top-level files.
        """
        names = {path.name for path in directory.glob("*") if path.is_file()}
        return cls(names, lambda name: (directory / name).read_bytes())

    def read_json(self, name: str) -> dict[str, Any]:
        """Parse a JSON file.

        Args:
            name: The file name.

        Returns:
            The JSON object, or `{}` if the file is missing or contains anything else.
        """
        if name not in self.names:
            return {}
        try:
            content = json.loads(self.read_bytes(name))
        except ValueError:
            return {}
        return content if isinstance(content, dict) else {}


def has_weights(tree: FileTree) -> bool:
    """Check for model weights.

    Args:
        tree: A model directory or repository.

    Returns:
        Whether `tree` has a weights file or a shard index.
    """
    return WEIGHTS_NAME in tree.names or WEIGHTS_INDEX_NAME in tree.names


def list_model_files(tree: FileTree) -> set[str]:
    """List the files that belong to a saved model.

    Args:
        tree: A model directory or repository.

    Returns:
        The names of the config, weights, code, license and ONNX graph, including required files that are missing.
    """
    config = tree.read_json(CONFIG_NAME)
    pipeline_classes = [pipeline["impl"] for pipeline in config.get("custom_pipelines", {}).values()]
    code_names = _list_code_files(tree, [*config.get("auto_map", {}).values(), *pipeline_classes])
    weight_map = tree.read_json(WEIGHTS_INDEX_NAME).get("weight_map", {})
    shard_names = {Path(name).name for name in weight_map.values()}
    weight_names = {WEIGHTS_INDEX_NAME, *shard_names} if shard_names else {WEIGHTS_NAME}
    optional_names = {WORDNET_LICENSE_NAME}
    if "scorer_shapes" in config:  # beside any model but an exported classifier, an ONNX graph is the user's file
        optional_names |= {ONNX_NAME, f"{ONNX_NAME}.data"}
    return {CONFIG_NAME, *weight_names, *code_names, *optional_names.intersection(tree.names)}


def list_processor_files(tree: FileTree) -> set[str]:
    """List the files that belong to a saved processor.

    Args:
        tree: A model directory or repository.

    Returns:
        The names of the processor's config, tokenizer and code, including code files that are missing.
    """
    config_names = set(PROCESSOR_CONFIG_NAMES).intersection(tree.names)
    if not config_names:
        return set()
    class_references: list[str] = []
    for name in config_names:
        class_references += tree.read_json(name).get("auto_map", {}).values()
    tokenizer_names = set(TOKENIZER_NAMES).intersection(tree.names)
    return config_names | tokenizer_names | _list_code_files(tree, class_references)


def _list_code_files(tree: FileTree, class_references: Iterable[str]) -> set[str]:
    """Return the modules of `class_references`, such as "module.Class", and their transitive sibling imports."""
    names = list({f"{reference.partition('.')[0]}.py" for reference in class_references})
    for name in names:
        if name in tree.names:
            imported_modules = _SIBLING_IMPORT_PATTERN.findall(tree.read_bytes(name))
            names += {f"{module.decode()}.py" for module in imported_modules}.difference(names)
    return set(names)


def is_latentlang_config(config: Mapping[str, Any]) -> bool:
    """Check whether a model config was saved by latentlang.

    Args:
        config: The content of `config.json`.

    Returns:
        True for a built-in model, an exported classifier and a subclass of the base models.
    """
    is_built_in = str(config.get("model_type")).startswith("latentlang-")
    return is_built_in or _declares_latentlang_pipeline(config)


def has_latentlang_pipeline(directory: Path) -> bool:
    """Check whether a directory contains a few-shot or document model, as opposed to an exported classifier.

    Args:
        directory: Any directory, which need not exist.

    Returns:
        Whether it has a readable `config.json` that declares one of latentlang's pipelines.
    """
    with suppress(OSError):
        return _declares_latentlang_pipeline(FileTree.from_directory(directory).read_json(CONFIG_NAME))
    return False


def _declares_latentlang_pipeline(config: Mapping[str, Any]) -> bool:
    return not _PIPELINE_TASKS.isdisjoint(config.get("custom_pipelines") or ())


def add_fingerprints_to_gitignore(directory: Path) -> None:
    """Append the name of the training fingerprints file to a `.gitignore`, unless it is already listed.

    Args:
        directory: The model directory.
    """
    path = directory / GITIGNORE_NAME
    content = path.read_bytes() if path.exists() else b""
    if FINGERPRINTS_NAME.encode() not in content.splitlines():
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        with path.open("ab") as file:
            file.write(separator + FINGERPRINTS_NAME.encode() + b"\n")


def replace_model_files(directory: Path, staging_directory: Path) -> None:
    """Replace a saved model. The caller must hold the directory's lock.

    Args:
        directory: The directory of the old model.
        staging_directory: A directory from `create_staging_directory` that contains the complete new model.
    """
    staging_directory.rename(directory / _PENDING_DIRECTORY_NAME)
    staging_directory.mkdir()
    _copy_pending_files(directory, staging_directory)


def finish_model_replacement(directory: Path) -> None:
    """Complete a `replace_model_files` call that was interrupted, if there is one.

    Args:
        directory: Any directory, which need not exist.
    """
    pending_directory = directory / _PENDING_DIRECTORY_NAME
    if pending_directory.is_dir():
        with create_staging_directory(directory) as staging_directory, lock_directory(directory):
            if pending_directory.is_dir():  # Otherwise a running writer finished while this one waited for the lock.
                _copy_pending_files(directory, staging_directory)


def _copy_pending_files(directory: Path, staging_directory: Path) -> None:
    """Replace the config first, so that `resolve_model_directory` selects the pending copy until the last rename."""
    pending_directory = directory / _PENDING_DIRECTORY_NAME
    pending_paths = sorted(pending_directory.iterdir(), key=lambda path: path.name != CONFIG_NAME)
    staged_paths = [Path(shutil.copy(path, staging_directory)) for path in pending_paths]
    for staged_path in staged_paths:
        staged_path.replace(directory / staged_path.name)
    pending_directory.rename(staging_directory / _PENDING_DIRECTORY_NAME)


def resolve_model_directory(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Locate the files that match a model's config, even during or after an interrupted replacement.

    Args:
        path: A model directory or a Hub id.

    Returns:
        The pending copy of the new model if its config is already in place, or else `path`.
    """
    config_path = Path(path, CONFIG_NAME)
    pending_config_path = Path(path, _PENDING_DIRECTORY_NAME, CONFIG_NAME)
    is_pending = os.path.isfile(pending_config_path)  # noqa: PTH113
    if is_pending and pending_config_path.read_bytes() == config_path.read_bytes():
        return pending_config_path.parent
    return path
