"""Generation of a self-contained source file for a class, which is saved with a model as its remote code.

As transformers does for a `modular_*.py` file, this copies the definitions that the class needs into one file. A
definition is needed if needed code names it. A method is needed if needed code names an attribute of that name, or if
torch, transformers or the user calls it. Only the class and its public methods keep their docstrings.
"""

import ast
import sys
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

from transformers import PreTrainedConfig

# Classes and members that belong to the installed package: uploads, caches, migrations, and raw and cropping decoders.
# A member falls back to that of a base class.
_OMITTED_NAMES = {
    "BaseProcessor",
    "ConceptPackageMixin",
    "ModelFilesMixin",
    "PrivatePushMixin",
    "adjustable_fields",
    "closed_form",
    "extraction_settings",
    "fits_held_out_labels",
    "is_standalone",
    "BaseConfig.from_dict",
    "BaseModel.activation_checkpointing_enable",
    "BaseModel.fit",
    "BaseModel.processor_class",
    "DescriptionTemplate.fit",
    "EpisodeProcessor.load_images",
    "EpisodeProcessor.validate_episode",
    "ImageTransform.__call__",
    "L3Model.from_pretrained",
    "PrototypicalConfig.from_dict",
    "PrototypicalModel._load_from_state_dict",
    "RelationalConfig.from_dict",
}
# Functions that the generated code can reach, and that then raise an error.
_PACKAGE_FUNCTIONS = {"ConceptModel._create_backbone", "convert_nclx_to_srgb"}
_REPLACEMENT_IMPORTS = {
    # The package's version calls a private operator of torch, whose version a saved model cannot bound.
    "apply_linear": ("torch.nn.functional", "linear as apply_linear"),
    # The package's version only speeds up training on a CPU.
    "_bind_recurrent_parameters": ("functools", "partial as _bind_recurrent_parameters"),
}
# Members that are saved only with a model that has an index, which it must rebuild after training.
_INDEX_MEMBERS = {"ConceptModel.build_index", "EpisodeTensors.to"}
_PUBLIC_METHODS = {"forward", "generate", "embed", "batch_decode"}
# Read by the code in another generated file.
_MODEL_CONFIG_PROPERTIES = {"speaks", "has_backbone_weights", "learns_from_language"}
# Only the package's pipeline sets this field of a dataclass, and the later ones.
_FIRST_UNSAVED_FIELD = {"Concept": "name", "Clues": "collection"}

type _Key = tuple[str, str]  # the name of a module, and a name in it


@dataclass
class _SourceModule:
    """The top-level names of a module of the package.

    Attributes:
        definitions: The statement that defines each name.
        package_imports: The module of the package from which each name is imported.
        external_imports: The module of another library, and the `NAME` or `NAME as ALIAS` that is imported from it. The
            module is empty for an `import` statement.
    """

    definitions: dict[str, ast.stmt] = field(default_factory=dict)
    package_imports: dict[str, str] = field(default_factory=dict)
    external_imports: dict[str, tuple[str, str]] = field(default_factory=dict)


@cache
def _parse_module(module_name: str) -> _SourceModule:
    module = import_module(module_name)
    source = Path(str(module.__file__)).read_text(encoding="utf-8")
    parsed = _SourceModule()
    for node in ast.parse(source).body:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            parsed.definitions |= dict.fromkeys(_list_defined_names(node), node)
            continue
        origin = ""
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.__package__)
        for alias in node.names:
            if origin.startswith("latentlang."):
                parsed.package_imports[alias.name] = origin
            else:
                parsed.external_imports[alias.asname or alias.name.partition(".")[0]] = (origin, ast.unparse(alias))
    return parsed


def _list_defined_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    return [child.id for child in ast.walk(node) if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)]


class _DependencyGraph:
    """The definitions that a class needs.

    Args:
        root: The class.
        sibling: The graph of another generated file, whose classes are imported instead of copied.
    """

    def __init__(self, root: type, sibling: _DependencyGraph | None = None) -> None:
        self.root = root
        self.sibling = sibling
        self.definitions: dict[_Key, ast.stmt] = {}
        self.members: set[ast.stmt] = set()
        self.imports: dict[str, tuple[str, str]] = {}
        self.module_dependencies: dict[str, dict[str, None]] = {}
        self._attribute_names = set(_PUBLIC_METHODS)
        self._base_calls: set[str] = set()
        self._key_by_name: dict[str, _Key] = {}

        self._add_name(root.__module__, root.__name__)
        while new_members := list(self._iter_new_members()):
            for module_name, class_name, member in new_members:
                self.members.add(member)
                if f"{class_name}.{getattr(member, 'name', '')}" not in _PACKAGE_FUNCTIONS:
                    self._add_references(module_name, member)

    def _iter_new_members(self) -> Iterator[tuple[str, str, ast.stmt]]:
        for (module_name, class_name), node in self.definitions.items():
            if not isinstance(node, ast.ClassDef):
                continue
            class_object = getattr(sys.modules[module_name], class_name)
            for member in node.body:
                if member not in self.members and self._is_needed(class_object, member):
                    yield module_name, class_name, member

    def _is_needed(self, class_object: type, member: ast.stmt) -> bool:
        class_name = class_object.__name__.lstrip("_")
        if any({name, f"{class_name}.{name}"} & _OMITTED_NAMES for name in _list_defined_names(member)):
            return False
        if isinstance(member, ast.AnnAssign) and class_name in _FIRST_UNSAVED_FIELD:
            names = list(class_object.__dataclass_fields__)  # type: ignore[attr-defined]
            return ast.unparse(member.target) in names[: names.index(_FIRST_UNSAVED_FIELD[class_name])]
        if isinstance(member, ast.Expr):  # the docstring
            return class_object is self.root
        if not isinstance(member, ast.FunctionDef):
            return True
        if f"{class_name}.{member.name}" in _INDEX_MEMBERS:
            return bool(getattr(self.root, "index_buffer_names", ()))
        if self._is_shadowed(class_object, member.name):
            return False
        library_bases = (base for base in class_object.__mro__ if not base.__module__.startswith("latentlang."))
        is_called_by_library = member.name.endswith("__") or any(member.name in vars(base) for base in library_bases)
        is_config_member = issubclass(class_object, PreTrainedConfig) and (
            member.name.startswith("validate_") or member.name in _MODEL_CONFIG_PROPERTIES
        )
        return is_called_by_library or is_config_member or member.name in self._attribute_names

    def _is_shadowed(self, class_object: type, name: str) -> bool:
        """Return whether the root class overrides a method of this base class, and no needed code calls the latter."""
        subclasses = (
            base for base in self.root.__mro__[:-1] if base is not class_object and issubclass(base, class_object)
        )
        is_overridden = any(
            name in vars(base) and f"{base.__name__}.{name}" not in _OMITTED_NAMES for base in subclasses
        )
        return is_overridden and self._base_calls.isdisjoint([f"super().{name}", f"{class_object.__name__}.{name}"])

    def _add_references(self, module_name: str, *nodes: ast.AST) -> None:
        for node in (child for root in nodes for child in ast.walk(root)):
            if isinstance(node, ast.Attribute):
                self._attribute_names.add(node.attr)
                self._base_calls.add(ast.unparse(node))
            elif isinstance(node, ast.Name):
                self._add_name(module_name, node.id)

    def _add_name(self, module_name: str, name: str) -> None:
        module = _parse_module(module_name)
        if name in _OMITTED_NAMES or name == "override":
            return
        if name in _REPLACEMENT_IMPORTS:
            self.imports[name] = _REPLACEMENT_IMPORTS[name]
        elif name in module.package_imports:
            self.module_dependencies.setdefault(module_name, {})[module.package_imports[name]] = None
            self._add_name(module.package_imports[name], name)
        elif name in module.external_imports:
            self._reserve_name(name, module.external_imports[name])
            self.imports[name] = module.external_imports[name]
        elif name in module.definitions and (module_name, name) not in self.definitions:
            node = module.definitions[name]
            self._reserve_name(name, ("", ast.dump(node)))  # identical definitions, such as `logger`, can coexist
            if self.sibling and isinstance(node, ast.ClassDef) and (module_name, name) in self.sibling.definitions:
                self.imports[name] = (f".{format_standalone_module_name(self.sibling.root.__module__)}", name)
                return
            self.definitions[module_name, name] = node
            self.module_dependencies.setdefault(module_name, {})
            if isinstance(node, ast.ClassDef):
                self._add_references(module_name, *node.bases, *node.decorator_list)
            elif name not in _PACKAGE_FUNCTIONS:
                self._add_references(module_name, node)

    def _reserve_name(self, name: str, meaning: _Key) -> None:
        if self._key_by_name.setdefault(name, meaning) != meaning:
            raise RuntimeError(f"The code of {self.root.__name__} uses the name {name!r} for two definitions")


def _prune_statement(node: ast.stmt, members: set[ast.stmt], keep_docstring: bool, name_prefix: str = "") -> ast.stmt:
    """Return a copy of a statement without the members, base classes and decorators that the generated file omits."""
    node = copy(node)
    if isinstance(node, ast.ClassDef):
        node.bases = [base for base in node.bases if ast.unparse(base) not in _OMITTED_NAMES]
        body = [member for member in node.body if member in members]
        node.body = [_prune_statement(member, members, keep_docstring, f"{node.name}.") for member in body]
        node.body = node.body or [ast.Pass()]
    elif isinstance(node, ast.FunctionDef):
        if (name := name_prefix + node.name) in _PACKAGE_FUNCTIONS:
            stub = f"def {node.name}(*args, **kwargs): raise ImportError('{name} needs the latentlang package')"
            return ast.parse(stub).body[0]
        node.decorator_list = [decorator for decorator in node.decorator_list if ast.unparse(decorator) != "override"]
        if ast.get_docstring(node) and not (keep_docstring and node.name in _PUBLIC_METHODS):
            node.body = node.body[1:] or node.body
    return node


def _format_imports(imports: dict[str, tuple[str, str]]) -> str:
    names_by_origin: dict[str, list[str]] = {}
    for origin, name in sorted(imports.values()):
        names_by_origin.setdefault(origin, []).append(name)
    statements = [f"import {name}" for name in names_by_origin.pop("", [])]
    return "\n".join(
        statements + [f"from {origin} import {', '.join(names)}" for origin, names in names_by_origin.items()]
    )


def format_standalone_module_name(module_name: str) -> str:
    """Name the generated file of a class.

    Args:
        module_name: The module of the package that defines the class.

    Returns:
        The file's stem, such as `latentlang_modeling_l3`.
    """
    package_name, _, stem = module_name.rpartition(".")
    return f"latentlang_{'pipeline_' if package_name.endswith('.pipelines') else ''}{stem}"


@cache
def generate_standalone_module(class_object: type, *imported_classes: type) -> str:
    """Generate the source of a module that defines a class, and imports nothing from the package.

    Args:
        class_object: A config, model, processor or pipeline class of the package.
        *imported_classes: Classes to import from their own generated modules. Without the package, `save_pretrained`
            copies only the files that the model's module imports.

    Returns:
        The source. That of a model imports its config from the config's generated module.
    """
    config_class = getattr(class_object, "config_class", None)
    graph = _DependencyGraph(class_object, _DependencyGraph(config_class) if config_class else None)
    for imported_class in imported_classes:
        name = imported_class.__name__
        graph.imports[name] = (f".{format_standalone_module_name(imported_class.__module__)}", name)
    source = f'"""{sys.modules[class_object.__module__].__doc__}"""\n\n'
    source += (
        f"# Generated from {class_object.__module__} and the definitions that it needs, which are documented there.\n\n"
    )
    source += _format_imports(graph.imports)
    statements: list[ast.stmt] = []
    for module_name in TopologicalSorter(graph.module_dependencies).static_order():
        nodes = {node for (owner, _), node in graph.definitions.items() if owner == module_name}
        for node in sorted(nodes, key=lambda node: node.lineno):
            statements.append(
                _prune_statement(node, graph.members, getattr(node, "name", None) == class_object.__name__)
            )
    return f"{source}\n\n{ast.unparse(ast.Module(statements, []))}\n"
