"""Hashes that are equal on every machine, and the conversion of recipes to the JSON that pool keys hash."""

__lazy_modules__ = ["torch"]

import dataclasses
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch

from lightning_synth.errors import require

KeyPath = tuple[str | int, ...]
"""The keys and indices that lead to a value in a recipe."""


class ModelName(str):
    """A Hub id or a local path. In a recipe, a local model is represented by a hash of its content."""

    def __new__(cls, name: str | Path) -> Self:
        """Make an existing path absolute, so that a later `os.chdir` does not change its meaning."""
        return super().__new__(cls, Path(name).absolute() if name and os.path.exists(name) else name)  # noqa: PTH110


def to_model_name(value: Any) -> Any:
    """Convert a string or path to a `ModelName`, and return any other value unchanged."""
    return ModelName(value) if isinstance(value, str | Path) else value


def hashed_unless_default(default: Any) -> Any:
    """Declare a dataclass field that was added after a release. It is in the recipe only if it differs from `default`.

    So that existing pools keep their keys, `default` must reproduce the behavior without the field, and never change.
    """
    return dataclasses.field(default=default, metadata={"hashed_unless_default": True})


def get_recipe_name(value: Any) -> str:
    """Return the name under which pools store an object.

    Built-in classes declare it as `_recipe_name`, so that renaming one changes no key. It is not inherited: a user's
    subclass is stored under its class name.
    """
    return value.__name__ if inspect.isfunction(value) else vars(type(value)).get("_recipe_name", type(value).__name__)


def get_recipe_settings(instance: Any) -> dict[str, Any]:
    """Return a dataclass's constructor arguments, except those in the `_unhashed_fields` of its class or of a base."""
    unhashed = {name for cls in type(instance).__mro__ for name in vars(cls).get("_unhashed_fields", ())}
    settings = {}
    for field in dataclasses.fields(instance):
        if field.init and field.name not in unhashed:
            value = getattr(instance, field.name)
            if not (field.metadata.get("hashed_unless_default") and _equals_default(value, field.default)):
                settings[field.name] = value
    return settings


def compute_digest(*values: Any) -> str:
    """Return a hash of bytes and JSON values as 32 hexadecimal digits."""
    hasher = hashlib.sha256()
    for value in values:
        data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
        hasher.update(len(data).to_bytes(8) + data)
    return hasher.hexdigest()[:32]


def derive_seed(*values: Any) -> int:
    """Return a 60-bit seed that depends only on `values`."""
    return int(compute_digest(*values)[:15], 16)


def serialize_recipe(
    value: Any,
    hash_model: Callable[[str], str],
    serialize_object: Callable[[Any, KeyPath], Any] | None = None,
    key_path: KeyPath = (),
) -> Any:
    """Convert a recipe, or a value in one, to JSON values.

    Args:
        value: The recipe or value.
        hash_model: Replaces each `ModelName`.
        serialize_object: Replaces each function or object that has no `recipe()` method.
        key_path: The position of `value` in the recipe.
    """

    def serialize(item: Any, *keys: str | int) -> Any:
        return serialize_recipe(item, hash_model, serialize_object, (*key_path, *keys))

    match value:
        case ModelName():
            return hash_model(value)
        case float() if value.is_integer():  # The command line parses 4 as 4.0.
            return int(value)
        case None | str() | int() | float():
            return value
        case Mapping():
            return {str(key): serialize(item, str(key)) for key, item in value.items()}
        case list() | tuple():
            return [serialize(item, index) for index, item in enumerate(value)]
        case torch.Tensor():
            return compute_digest(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    if not has_recipe(value):
        assert serialize_object, f"{value!r} has no `recipe()`"
        return serialize_object(value, key_path)
    if components := unpack_bound_callable(value):
        return serialize(components)
    name, recipe = get_recipe_name(value), value.recipe()
    require(isinstance(recipe, Mapping), f"{name}.recipe() returned {recipe!r}. Return a dict of its settings.")
    return {"name": name, **serialize(recipe)}


def unpack_bound_callable(value: Any) -> list[Any]:
    """Return a partial's function and arguments, or a method's instance and name. Other values give an empty list."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return [value.__self__, value.__name__] if inspect.ismethod(value) else []


def has_recipe(value: Any) -> bool:
    """Whether `value`, or the function or instance that it binds, has a `recipe()` method."""
    if components := unpack_bound_callable(value):
        return has_recipe(components[0])
    with suppress(Exception):  # A custom `__getattr__` can raise anything.
        return not isinstance(value, type | ModuleType) and callable(value.recipe)
    return False


def _equals_default(value: Any, default: Any) -> bool:
    return (tuple(value) if isinstance(value, list) else value) == default  # YAML has no tuples.
