"""Finds the definition of a running function, in a form that comments, formatting and Python versions do not change."""

import __future__

import ast
import dis
import functools
import inspect
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

type Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_ANNOTATIONS_FLAG = __future__.annotations.compiler_flag
_IGNORED_FIELDS = ("annotation", "returns", "ctx", "kind")

# A function keeps its definition for the life of the process, even if its file is edited afterwards.
_definitions: dict[CodeType, Definition] = {}


def find_definition(function: FunctionType) -> Definition:
    """Return the syntax tree that compiles to the function's code.

    Line numbers are not used: lambdas can share a line, and the file may have been edited since it was imported.

    Raises:
        ValueError: If the source is unavailable, or no longer contains the function.
    """
    code = function.__code__
    if code not in _definitions:
        with suppress(OSError, SyntaxError, KeyError):
            source = "".join(inspect.findsource(function)[0])
            _definitions[code] = _index_definitions(source, code.co_flags & _ANNOTATIONS_FLAG)[_strip_positions(code)]
    if code not in _definitions:
        raise ValueError(f"the source of {code.co_qualname} is not in {code.co_filename}, or was edited after import")
    return _definitions[code]


def serialize_syntax(node: Any) -> Any:
    """Convert a syntax tree to JSON values. Empty fields are omitted, because Python versions add optional ones."""
    if isinstance(node, list):
        return list(map(serialize_syntax, node))
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS}
    serialized = {name: serialize_syntax(value) for name, value in fields.items() if value or name == "value"}
    return [type(node).__name__, serialized]


def walk_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of the functions nested in it."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from walk_instructions(instruction.argval)


@functools.lru_cache(maxsize=32)
def _index_definitions(source: str, flags: int) -> dict[CodeType, Definition]:
    """Map the compiled code of each function in `source` to its syntax tree."""
    with warnings.catch_warnings(action="ignore"):  # The import has already shown any SyntaxWarning.
        tree = ast.parse(source)
        # A notebook compiles each statement separately, which gives other bytecode than compiling the whole file.
        units = [tree, *(ast.Module([statement], []) for statement in tree.body)]
        modules = [compile(unit, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True) for unit in units]
    nodes = {
        dis.Positions(node.lineno, node.end_lineno, node.col_offset, node.end_col_offset): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    }
    return {
        _strip_positions(instruction.argval): nodes[instruction.positions]
        for module in modules
        for instruction in walk_instructions(module)
        if isinstance(instruction.argval, CodeType) and instruction.positions in nodes
    }


def _strip_positions(code: CodeType) -> CodeType:
    constants = tuple(_strip_positions(value) if isinstance(value, CodeType) else value for value in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=constants)
