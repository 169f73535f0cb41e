"""Conventions of the source that ruff cannot check."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import latentlang


@pytest.fixture(scope="module")
def modules():
    return {path: ast.parse(path.read_bytes()) for path in sorted(Path(latentlang.__file__).parent.rglob("*.py"))}


def iter_public_functions(node):
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef) and not child.name.startswith("_"):
            yield from iter_public_functions(child) if isinstance(child, ast.ClassDef) else [child]


def is_missing_args_section(function):
    arguments = function.args.posonlyargs + function.args.args + function.args.kwonlyargs
    has_parameters = any(argument.arg not in ("self", "cls") for argument in arguments)
    is_override = any(ast.unparse(decorator).endswith(("override", ".setter")) for decorator in function.decorator_list)
    return has_parameters and not is_override and "Args:" not in (ast.get_docstring(function) or "")


def test_public_functions_have_an_args_section(modules):
    """ruff checks that the section lists every parameter, but only where there is one."""
    missing = [
        f"{path.name}: {function.name}"
        for path, module in modules.items()
        for function in iter_public_functions(module)
        if is_missing_args_section(function)
    ]
    assert not missing


def test_class_names_are_unique(modules):
    nodes = (node for module in modules.values() for node in ast.walk(module))
    counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
