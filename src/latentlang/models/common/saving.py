"""Mixins that save and push models, configs, processors and pipelines.

`push_to_hub` creates a private repository, where that of transformers creates a public one. A model or a processor is
also saved with its source code, which transformers loads only from sibling files. A class with `is_standalone = True`
gets one generated file (`standalone.py`). Otherwise each module is copied to a flat file, with rewritten imports.
"""

import os
import re
import sys
from collections.abc import Sequence
from copy import copy
from dataclasses import fields
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, override

from huggingface_hub import CommitInfo

from latentlang.utils.hub_upload import PushOptions, upload_model_files

from .standalone import format_standalone_module_name, generate_standalone_module

_FLAT_MODULE_PREFIX = "latentlang_"
# The only form in which a module that is saved with a model may import another module of the package.
_IMPORT_PATTERN = re.compile(r"^( *from )(latentlang\.[\w.]+|\.\w+)(?= import )", re.MULTILINE)


def _pop_push_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {option.name: kwargs.pop(option.name) for option in fields(PushOptions) if option.name in kwargs}


class PrivatePushMixin:
    """Saving and pushing for a transformers class, which must come after this mixin among the bases.

    To save more files, a subclass overrides `write_files`.
    """

    def write_files(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Write the object's files.

        Args:
            save_directory: The target directory, which is created if needed.
            **kwargs: The keywords of transformers' `save_pretrained`.
        """
        super().save_pretrained(save_directory, **kwargs)  # type: ignore[misc]

    def should_write_files(self, is_main_process: bool = True) -> bool:
        """Decide whether this process saves and pushes.

        Args:
            is_main_process: The keyword of that name that `save_pretrained` received.

        Returns:
            False on the other ranks of a distributed job.
        """
        return is_main_process

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Save the object so that `from_pretrained` loads it.

        Args:
            save_directory: The target directory, which is created if needed.
            push_to_hub: Whether to push too, to the keyword `repo_id` or else to the directory's name.
            **kwargs: The keywords of `push_to_hub`.
        """
        repo_id = kwargs.pop("repo_id", None) or Path(save_directory).resolve().name
        push_options = _pop_push_options(kwargs) | {"tags": kwargs.pop("tags", None)}
        # transformers empties a `state_dict` as it saves it, and the push saves it again.
        self.write_files(save_directory, **{name: copy(value) for name, value in kwargs.items()})
        if push_to_hub and self.should_write_files(kwargs.get("is_main_process", True)):
            self.push_to_hub(repo_id, **push_options, **kwargs)

    def push_to_hub(self, repo_id: str, *, tags: str | Sequence[str] | None = None, **kwargs: Any) -> CommitInfo:
        """Upload the object in one commit, to a repository that is private unless `private=False`.

        Args:
            repo_id: The target repository, which is created if it does not exist.
            tags: Tags to add to the repository's card.
            **kwargs: `private`, `token`, `commit_message`, `commit_description`, `revision` and `create_pr`, as in
                transformers, and keywords for saving, such as `max_shard_size`.

        Returns:
            The commit.
        """
        options = PushOptions(**_pop_push_options(kwargs))
        model_tags = getattr(self, "model_tags", None) or ()
        extra_tags = [tags] if isinstance(tags, str) else tags or ()
        with TemporaryDirectory() as directory:
            self.save_pretrained(directory, **kwargs)
            files = {path.name: path for path in Path(directory).iterdir() if path.is_file()}
            return upload_model_files(files, repo_id, options, [*model_tags, *extra_tags])


def _flatten_module_name(module_name: str) -> str:
    if module_name.startswith("latentlang."):
        relative_name = module_name.removeprefix("latentlang.").removeprefix("models.")
        return _FLAT_MODULE_PREFIX + relative_name.replace(".", "_")
    # A user's module, or a module of the package that was itself loaded as remote code.
    return _FLAT_MODULE_PREFIX + module_name.rpartition(".")[2].removeprefix(_FLAT_MODULE_PREFIX)


def format_class_reference(class_object: type) -> str:
    """Format the reference to a class that `auto_map` and `custom_pipelines` hold.

    Args:
        class_object: A class whose module is saved as remote code.

    Returns:
        The flat module name and the class name, joined by a dot.
    """
    format_name = format_standalone_module_name if _is_standalone(class_object) else _flatten_module_name
    return f"{format_name(class_object.__module__)}.{class_object.__name__}"


def has_source(class_object: type) -> bool:
    """Check that a class is defined in an importable file.

    Args:
        class_object: Any class.

    Returns:
        False for a class from a notebook, or from a script, which would run again if it were imported.
    """
    return class_object.__module__ != "__main__" and hasattr(sys.modules.get(class_object.__module__), "__file__")


def is_latentlang_class(class_object: type) -> bool:
    """Check that a class is defined in the installed package.

    Args:
        class_object: Any class.

    Returns:
        False for a user's class, and for one that was loaded as remote code.
    """
    return class_object.__module__.startswith("latentlang.")


def _is_standalone(class_object: type) -> bool:
    return is_latentlang_class(class_object) and getattr(class_object, "is_standalone", False)


def _write_flat_module(module: ModuleType, output_directory: Path, written_modules: set[str]) -> None:
    """Write `module` and, recursively, each module that it imports and that is not in `written_modules`."""

    def rewrite_import(statement: re.Match[str]) -> str:
        imported_name = resolve_name(statement[2], module.__package__)
        if imported_name not in written_modules:
            _write_flat_module(import_module(imported_name), output_directory, written_modules)
        return f"{statement[1]}.{_flatten_module_name(imported_name)}"

    written_modules.add(module.__name__)
    source = Path(str(module.__file__)).read_text(encoding="utf-8")
    if module.__package__:  # a module outside any package is a user's model, which imports the installed latentlang
        source = _IMPORT_PATTERN.sub(rewrite_import, source)
    (output_directory / f"{_flatten_module_name(module.__name__)}.py").write_text(source, encoding="utf-8")


class RemoteCodeMixin(PrivatePushMixin):
    """Makes `save_pretrained` of a model or a processor also write the modules that it needs."""

    def get_remote_code_classes(self) -> list[type]:
        """List the classes that `trust_remote_code=True` must be able to load.

        Returns:
            The classes whose modules are saved, together with the modules that those import. Its own is first.
        """
        return [type(self)]

    @override
    def write_files(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        super().write_files(save_directory, **kwargs)
        if self.should_write_files(kwargs.get("is_main_process", True)):
            written_modules: set[str] = set()
            classes = list(filter(has_source, self.get_remote_code_classes()))
            for class_object in classes:
                if _is_standalone(class_object):
                    path = Path(save_directory, f"{format_standalone_module_name(class_object.__module__)}.py")
                    imported_classes = filter(_is_standalone, classes[1:] if class_object is classes[0] else ())
                    path.write_text(generate_standalone_module(class_object, *imported_classes), encoding="utf-8")
                else:
                    _write_flat_module(sys.modules[class_object.__module__], Path(save_directory), written_modules)
