"""Importing optional dependencies."""

from importlib import import_module
from typing import Any


def import_optional_module(module: str, package: str, extra: str | None = None) -> Any:
    """Import a module that a plain install may lack.

    Args:
        module: The module name.
        package: The PyPI package that provides `module`.
        extra: The latentlang extra that installs `package`, if there is one.

    Returns:
        The module.

    Raises:
        ImportError: The module is not installed. The message gives the install command.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError:
        alternative = f" or, in latentlang's source directory, `pip install '.[{extra}]'`" if extra else ""
        raise ImportError(f"{package} is not installed. Run `pip install {package}`{alternative}") from None
