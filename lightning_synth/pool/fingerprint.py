"""The hash that represents a function or object in a recipe when it has no `recipe()` method.

It covers the syntax of the user's functions and every value that they can reach. Installed libraries count by name.
Nothing here calls the object, or depends on the Python version.
"""

import ast
import copyreg
import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import logging
import operator
import os
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator, MappingView
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from lightning_synth.errors import format_error
from lightning_synth.generation.hashing import ModelName, compute_digest, get_recipe_name, has_recipe
from lightning_synth.pool.hashes import Hashes
from lightning_synth.pool.source_text import find_definition, serialize_syntax, walk_instructions

_LIBRARY_PREFIXES = ("<frozen", sysconfig.get_path("stdlib") + os.sep, f"{Path(__file__).parents[1]}{os.sep}")
# Instances of these types differ between ranks, and do not affect what is generated.
_RUNTIME_TYPES = (torch.device, logging.Logger, type(threading.Lock()), type(threading.RLock()))
_TRAINING_CLASSES = {"Trainer", "LightningDataModule", "MixedData"}
_MODULE_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}
_DYNAMIC_LOOKUPS = {"globals", "eval", "exec", "__import__"}
_FILE_NAME = re.compile(r"[^\n\0]{0,1000}\w\.\w+")


class Fingerprint:
    """Hashes `value` and everything that it references.

    Attributes:
        hash: The result.
        file_hashes: The hash of each file or model directory that `value` names.
        errors: Why parts of `value` could not be hashed. Unless this is empty, `hash` does not identify `value`.
    """

    def __init__(self, value: Any, hashes: Hashes) -> None:
        self.errors: list[str] = []
        self.file_hashes: dict[str, str] = {}
        self._hashes = hashes
        self._visited: dict[int, tuple[Any, Any]] = {}  # Holds each object, so that its id is not reused.
        self._directories, self._file_names = set[str](), set[str]()
        self._reads_docstrings = False
        description = self._visit(value)
        # Code often joins a directory and a file name, as in `ROOT / "weights.pt"`.
        paths = (f"{directory}/{name}" for directory in self._directories for name in self._file_names)
        joined_hashes = sorted(set(filter(None, map(self._hash_path, paths))))
        documented = [item for item, _ in self._visited.values() if self._reads_docstrings and _is_user_code(item)]
        self.hash = compute_digest(
            description, joined_hashes, [inspect.cleandoc(item.__doc__ or "") for item in documented]
        )

    def _visit(self, value: Any, depth: int = 0) -> Any:
        if value is None or type(value) in (bool, int, float, complex):
            return repr(value)
        if type(value) is str:
            return self._describe_text(value)
        if id(value) not in self._visited:
            self._visited[id(value)] = value, ["cycle", depth]
            try:
                result = compute_digest(
                    [self._visit(component, depth + 1) for component in self._get_components(value)]
                )
            except Exception as error:  # Users' and libraries' objects can raise anything when they are inspected.
                self.errors.append(f"{type(value).__name__} object: {format_error(error)}")
                result = str(id(value))  # This at least shows when the object is replaced.
            self._visited[id(value)] = value, result
        return self._visited[id(value)][1]

    def _describe_text(self, text: str) -> list[str]:
        """A path to a file or a model counts by its base name and content, so that it can move."""
        if _FILE_NAME.fullmatch(text):
            self._file_names.add(text)
        if os.path.isdir(text):  # noqa: PTH112 (it accepts any text)
            self._directories.add(text)
        if text.strip("./~") and (content := self._hash_path(text)):
            return [PurePath(text).name, content]
        return [re.sub(r"^cuda:\d+$", "cuda", text)]  # Each rank has another device index.

    def _hash_path(self, text: str) -> str | None:
        if content := self._hashes.hash_referenced_path(os.path.expanduser(text)):  # noqa: PTH111
            self.file_hashes[text] = content
        return content

    def _get_components(self, value: Any) -> list[Any]:
        """Return the values that together determine `value`."""
        cls = type(value)
        if cls in (list, tuple):
            return [cls, *value]
        if cls in (dict, MappingProxyType):
            # An attribute such as `model` does not refer to a directory of that name.
            keys = [key.encode() if type(key) is str and key.isidentifier() else key for key in value]
            return [dict, *keys, *value.values()]
        if isinstance(value, _RUNTIME_TYPES) or any(value is stream for stream in (sys.stdout, sys.stderr)):
            return []
        if library_name := _get_library_name(value):
            return [library_name]
        if not isinstance(value, MethodType | functools.partial) and has_recipe(value):
            return [get_recipe_name(value), dict(value.recipe())]
        match value:
            case torch.nn.Module(_orig_mod=original) | FunctionType(_torchdynamo_orig_callable=original):  # type: ignore[misc]
                return [original]  # The wrapper of `torch.compile` has state that differs in each process.
            case ModelName():
                return [self._hashes.hash_model(value)]
            case PurePath():
                return [str(value)]
            case bytes() | bytearray():
                return [hashlib.sha256(value).hexdigest()]
            case set() | frozenset():
                return [
                    cls,
                    *sorted(compute_digest(self._visit(item)) for item in value),
                    getattr(value, "__dict__", None),
                ]
            case MappingView():
                return list(value)  # type: ignore[call-overload]
            case itertools.count():  # Python 3.14 stopped pickling it.
                return [repr(value)]
            case torch.Tensor():
                flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                return [str(value.dtype), *value.shape, hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()]
            case np.ndarray() | np.generic():
                return [str(value.dtype), *value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
            case Enum():
                return [cls, value.name, value.value]
            case FunctionType():
                return self._get_function_components(value)
            case functools.partial():
                return [cls, value.func, value.args, dict(sorted(value.keywords.items())), vars(value)]
            case MethodType():
                return [value.__self__, value.__name__ if has_recipe(value) else value.__func__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget, value.fset]
            case functools.cached_property():
                return [value.func]
            case type():
                return _get_class_components(value)
            case ModuleType():
                return [{name: getattr(value, name) for name in sorted(vars(value)) if not _is_dunder(name)}]
            case torch.nn.Module():
                attributes = {name: item for name, item in vars(value).items() if name not in _MODULE_BOOKKEEPING}
                return [cls, attributes, [*value._forward_pre_hooks.values()], [*value._forward_hooks.values()]]
        return _get_object_components(value)

    def _get_function_components(self, function: FunctionType) -> list[Any]:
        code, variables = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                variables[name] = cell.cell_contents
        state = [function.__name__, function.__defaults__, function.__kwdefaults__, vars(function)]
        if _is_library_file(code.co_filename):  # A library's decorator has the user's function in its closure.
            return [code.co_qualname, *state, variables]

        definition = find_definition(function)
        # Defaults count by their values and decorators by their results, so their syntax is left out.
        body = definition.body if isinstance(definition.body, list) else [definition.body]
        body = body[1:] if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition) else body
        nodes = [node for statement in body for node in ast.walk(statement)]
        for instruction in walk_instructions(code):
            name, is_global = instruction.argval, instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            is_builtin = is_global and name not in function.__globals__
            if (is_builtin and name in _DYNAMIC_LOOKUPS) or name == "import_module":
                raise TypeError(f"{code.co_qualname} calls {name}(), which hides the values that it reads")
            if is_global and not is_builtin:
                variables[name] = _resolve_lazy_import(function.__globals__[name])
        self._reads_docstrings |= not {"__doc__", "getdoc"}.isdisjoint(code.co_names)
        if file := variables.pop("__file__", None):  # Only the files next to it count.
            self._directories.add(str(Path(file).parent))
        bindings = [*sorted(variables.items()), *_import_user_modules(nodes, function.__globals__.get("__package__"))]
        references = [_resolve_attributes(nodes, name, value) for name, value in bindings]
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        self._file_names.update(text for text in texts if text.strip("./"))
        return [compute_digest(serialize_syntax(body), inspect.getargs(code)), *state, references, texts]


def _import_user_modules(nodes: list[ast.AST], package: str | None) -> Iterator[tuple[str, Any]]:
    """Yield the names that a function's `import` statements bind, with their values. Libraries are not imported."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                if not _is_library_module(top_level := alias.name.partition(".")[0], missing=True):
                    module = importlib.import_module(alias.name)
                    yield (alias.asname, module) if alias.asname else (top_level, sys.modules[top_level])
        elif isinstance(node, ast.ImportFrom):
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            if not _is_library_module(name, missing=True):
                module = __import__(name, fromlist=[alias.name for alias in node.names])
                yield from ((alias.asname or alias.name, getattr(module, alias.name)) for alias in node.names)


def _resolve_attributes(nodes: list[ast.AST], name: str, value: Any) -> list[Any]:
    """Return what a function uses of the variable `name`. For `helpers.crop`, that is `crop` and not the module."""
    resolved: dict[ast.AST, Any] = {}
    for node in reversed(nodes):  # Children come first.
        if isinstance(node, ast.Name) and node.id == name:
            resolved[node] = value
        elif isinstance(node, ast.Attribute):
            owner = resolved.get(node.value)
            if isinstance(owner, ModuleType) and not _is_library_module(owner.__name__):
                resolved[node] = getattr(resolved.pop(node.value), node.attr, None)
    return list(resolved.values()) or [value]


def _resolve_lazy_import(value: Any) -> Any:
    is_lazy = isinstance(value, getattr(types, "LazyImportType", ()))
    return value.resolve() if is_lazy else value


def _get_class_components(cls: type) -> list[Any]:
    """Return a user's class as it is in memory, which also works for one that was redefined or patched."""
    metaclass_module = type(cls).__module__
    if metaclass_module not in sys.stdlib_module_names and _is_library_module(metaclass_module):
        raise TypeError(f"{metaclass_module} builds the class {cls.__name__}, so its definition is not visible")
    members = {name: member for name, member in sorted(vars(cls).items()) if _is_user_member(cls, name, member)}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    defaults = [(field.name, default) for field in fields for default in (field.default, field.default_factory)]
    return [cls.__name__, cls.__bases__, members, [pair for pair in defaults if pair[1] is not dataclasses.MISSING]]


def _is_user_member(cls: type, name: str, member: Any) -> bool:
    """Whether the user defined a class member. Those that Python generates differ between its versions."""
    if issubclass(cls, Enum) and re.fullmatch(r"_[a-z]\w*_", name):
        return False
    if not _is_dunder(name) or name == "__call__":
        return name != "_abc_impl"
    if (code := getattr(inspect.unwrap(member), "__code__", None)) is None:
        return isinstance(member, str) and name not in ("__module__", "__doc__", "__slots__")
    is_generated = _is_dunder(code.co_name) or code.co_filename == "<string>" or _is_library_file(code.co_filename)
    return code.co_qualname.endswith(f"{cls.__name__}.{name}") or not is_generated


def _get_object_components(value: Any) -> list[Any]:
    """Return an object's state through the pickle protocol, which includes slots and the state of extension types."""
    cls = type(value)
    if any(base.__name__ in _TRAINING_CLASSES and _is_library_module(base.__module__) for base in cls.__mro__):
        raise TypeError("its state changes throughout training")
    reduced = copyreg.dispatch_table[cls](value) if cls in copyreg.dispatch_table else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # A global name, as for a function that `functools.cache` wraps.
        return [reduced, getattr(value, "__wrapped__", None)]
    # A user's `__getstate__` may omit attributes, such as a model.
    attributes = None if _is_library_module(cls.__module__) else object.__getstate__(value)
    return [cls, attributes, *(list(item) if index >= 2 and item else item for index, item in enumerate(reduced[1:]))]


def _get_library_name(value: Any) -> str | None:
    """Return the import path of a library's module, class or function, and None for any other value."""
    if isinstance(value, ModuleType):
        return value.__name__ if _is_library_module(value.__name__) else None
    if not (callable(value) and isinstance(getattr(value, "__name__", None), str)):
        return None
    module = getattr(value, "__module__", None) or type(getattr(value, "__self__", value)).__module__
    if _is_library_module(module):
        for name in (value.__name__, getattr(value, "__qualname__", "")):
            with suppress(AttributeError, KeyError):
                if isinstance(value, type) or operator.attrgetter(name)(sys.modules[module]) is value:
                    return re.sub(r"\._\w+", "", module).lstrip("_") + f".{name}"  # Private modules get renamed.
    return None


def _is_library_module(name: str, missing: bool = False) -> bool:
    """Whether a module belongs to Python or to an installed package. Returns `missing` if there is no such module."""
    top_level = name.partition(".")[0]
    if top_level in ("__main__", "__mp_main__"):
        return False
    module = sys.modules.get(top_level)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(top_level or "__main__")
    if spec is None:
        return missing and module is None
    locations = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any(location in ("built-in", "frozen") or _is_library_file(location) for location in locations)


def _is_library_file(file: str) -> bool:
    if match := re.search(r"(?:site|dist)-packages[/\\](\w+)", file):
        return match[1] not in _find_local_packages()
    return file.startswith(_LIBRARY_PREFIXES)


@functools.cache
def _find_local_packages() -> set[str]:
    """Return the top-level names of packages that `pip install <directory>` installed. They are the user's code."""
    return {
        re.split(r"\W", file.parts[0])[0]
        for distribution in importlib.metadata.distributions()
        if '"dir_info"' in (distribution.read_text("direct_url.json") or "")
        and (distribution.read_text("INSTALLER") or "").strip() != "conda"
        for file in distribution.files or ()
    } - {"lightning_synth"}


def _is_user_code(value: Any) -> bool:
    return isinstance(value, type | FunctionType) and not _get_library_name(value)


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
