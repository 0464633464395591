"""Finds and seeds the random generators that a Dataset or transform uses.

A Dataset must return the same item every time, because the split and the pool keys depend on its pixels. Its random
transforms are therefore skipped, and any remaining randomness is seeded.
"""

import gc
import os
import pickle
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import deepcopy
from functools import cached_property, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

_TRANSFORM_ATTRIBUTE = re.compile(r"(?!.*(target|label)).*(transform|aug|tfm|^tf)", re.IGNORECASE)
_LIBRARIES = ("torchvision", "albumentations", "timm", "kornia")
_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_GLOBAL_GENERATORS = (random, np.random, torch.default_generator)
_TRIAL_COUNT = 8
_MAX_SEARCH_DEPTH = 8
_MAX_SEARCHED_LENGTH = 64  # A longer list or dict is assumed to be data.

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Seeder:
    """Seeds every generator that `function` can use: the global ones, OpenCV's, and those that it references."""

    def __init__(self, function: Callable | None) -> None:
        self.function = function

    def __getstate__(self) -> dict[str, Any]:
        return {"function": self.function}  # Unpickling can replace generators, so a copy searches again.

    def preserve_state(self) -> AbstractContextManager[None]:
        """Restore the generators after the block, except OpenCV's, whose state cannot be read."""
        return _preserve_state([*_GLOBAL_GENERATORS, *self._local_generators])

    def seed(self, seed: int) -> None:
        _seed_generators([torch.default_generator, random, np.random], seed)
        self.seed_local_generators(seed + len(_GLOBAL_GENERATORS))

    def seed_local_generators(self, seed: int) -> None:
        """Seed all but the global generators of Python, NumPy and torch."""
        _seed_generators(self._local_generators, seed)
        cv2.setRNGSeed(seed % 2**31)

    @cached_property
    def _local_generators(self) -> list[Any]:
        # Adapters and `Compose` put a transform further from its generators than a Dataset's attribute is.
        return find_generators(self.function, 2 * _MAX_SEARCH_DEPTH)[len(_GLOBAL_GENERATORS) :]


def find_generators(owner: Any, max_depth: int = _MAX_SEARCH_DEPTH) -> list[Any]:
    """List the global generators, then those that `owner` references, such as those of Albumentations' transforms."""
    generators, visited = list(_GLOBAL_GENERATORS), set()

    def visit(value: Any, depth: int) -> None:
        if id(value) in visited or isinstance(value, random.SystemRandom | ModuleType | type):
            return
        visited.add(id(value))
        if isinstance(value, _GENERATOR_TYPES):
            generators.append(value)
        elif depth:
            for referent in _list_referents(value):
                visit(referent, depth - 1)

    visit(owner, max_depth)
    return generators


@contextmanager
def use_seed(generators: Sequence[Any], seed: int) -> Iterator[Callable[[], bool]]:
    """Seed `generators` for the block. Yield a function that returns whether the state of any has advanced."""
    with _preserve_state(generators):
        _seed_generators(generators, seed)
        initial_states = _serialize_states(generators)
        yield lambda: _serialize_states(generators) != initial_states


def remove_random_transforms(dataset: Any, probe_indices: Sequence[int], has_boxes: bool) -> tuple[Any, list[str]]:
    """Return a shallow copy of `dataset` without the transforms that are random on `probe_indices`, and their names.

    The Dataset itself is returned if it has no random transform, or if it fails without them.
    """
    if not list_transforms(dataset):
        return dataset, []
    generators, random_steps, readable_indices = find_generators(dataset), dict[int, Any](), []

    def call_and_inspect(step: Any, *args: Any, **kwargs: Any) -> Any:
        can_skip = id(step) not in random_steps and _can_skip_without_changing_labels(
            step, [*args, *kwargs.values()], has_boxes
        )
        if can_skip and _is_random(step, args, kwargs, generators):
            random_steps[id(step)] = step
        return step(*args, **kwargs)

    with suppress(Exception), use_seed(generators, 0):  # The Dataset's errors are reported when its items are read.
        instrumented = _map_steps(dataset, lambda step: partial(call_and_inspect, step))
        for index in probe_indices:
            with suppress(Exception):
                instrumented[index]
                readable_indices.append(index)
        if random_steps:
            deterministic = _map_steps(dataset, lambda step: _pass_through if id(step) in random_steps else step)
            deterministic[readable_indices[0]]
            return deterministic, [getattr(step, "__name__", type(step).__name__) for step in random_steps.values()]
    return dataset, []


def list_transforms(dataset: Any) -> list[Any]:
    """List the transforms of `dataset`, with each `Compose` flattened."""
    steps: dict[int, Any] = {}
    _map_steps(dataset, lambda step: steps.setdefault(id(step), step))
    return [step for step in steps.values() if step is not _pass_through]


def _map_steps(owner: Any, function: Callable[[Any], Any]) -> Any:
    """Return a shallow copy of `owner` with `function` applied to each transform, or `owner` if none changes."""

    def map_value(value: Any) -> Any:
        if isinstance(value, list | tuple) and value and all(map(callable, value)):
            steps = list(map(map_value, value))
            return value if all(new is old for new, old in zip(steps, value, strict=True)) else steps
        if isinstance(value, Dataset) or type(value).__name__ in ("Compose", "StandardTransform"):
            return _map_steps(value, function)
        return function(value) if callable(value) else value

    changes = {
        name: new
        for name, value in getattr(owner, "__dict__", {}).items()
        if (_TRANSFORM_ATTRIBUTE.match(name) or isinstance(value, Dataset)) and (new := map_value(value)) is not value
    }
    if not changes:
        return owner
    copy = object.__new__(type(owner))  # `copy.copy` would run pickling hooks, which reseed Albumentations.
    vars(copy).update(vars(owner) | changes)
    return copy


def _pass_through(*args: Any, **kwargs: Any) -> Any:
    return kwargs or (args[0] if len(args) == 1 else args)


def _can_skip_without_changing_labels(step: Any, inputs: Sequence[Any], has_boxes: bool) -> bool:
    """A library's transform keeps labels consistent. A custom one may also renumber labels or scale boxes."""
    is_from_library = type(step).__module__.startswith(_LIBRARIES) and type(step).__name__ != "Lambda"
    return is_from_library or (not has_boxes and len(inputs) == 1 and _is_image(inputs[0]))


def _is_random(step: Any, args: tuple, kwargs: dict[str, Any], generators: Sequence[Any]) -> bool:
    if isinstance(probability := getattr(step, "p", None), float) and 0 < probability < 1:
        return True
    results = set()
    for trial in range(_TRIAL_COUNT):
        with use_seed(generators, 1000 * trial):
            output = step(*deepcopy(args), **deepcopy(kwargs))
        outputs = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
        results.add(tuple(np.asarray(value).tobytes() for value in outputs if _is_image(value)))
        if len(results) > 1:
            return True
    return False


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 1)


def _list_referents(value: Any) -> list[Any]:
    """List the values that an object or a function can reach in one step."""
    if isinstance(value, dict | list | tuple):
        return [] if len(value) > _MAX_SEARCHED_LENGTH else list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, BuiltinMethodType):  # Such as `rng.random`. `random.random` uses a global generator.
        return [] if value is random.random else [value.__self__]
    if isinstance(value, FunctionType):
        return [] if _is_from_known_library(value.__module__) else _list_function_referents(value)
    if _is_from_known_library(type(value).__module__):
        return list(getattr(value, "__dict__", {}).values())
    members = [member for cls in type(value).__mro__ for member in vars(cls).values()]
    attributes = vars(value).values() if hasattr(value, "__dict__") else gc.get_referents(value)  # `__slots__`
    return [*attributes, *(members if callable(value) or isinstance(value, Dataset) else [])]


def _list_function_referents(function: FunctionType) -> list[Any]:
    names = _list_names(function.__code__)
    referents = [function.__globals__.get(name) for name in names]
    with suppress(ValueError):  # A closure cell is empty.
        referents += [cell.cell_contents for cell in function.__closure__ or ()]
    modules = [value for value in referents if isinstance(value, ModuleType)]
    owners: list[Any] = [module for module in modules if not _is_from_known_library(module.__name__)]
    owners += [value for value in referents if isinstance(value, type) and not _is_from_known_library(value.__module__)]
    attributes = [vars(owner).get(name) for owner in owners for name in names]
    return [*referents, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *attributes]


def _list_names(code: CodeType) -> list[str]:
    """List the global and attribute names that `code` and its nested functions use."""
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for child in nested for name in _list_names(child))]


def _is_from_known_library(module_name: object) -> bool:
    """The functions, classes and modules of these packages reference no generators but the global ones."""
    package = str(module_name).partition(".")[0]
    return package in (*_LIBRARIES, "torch", "numpy", "lightning_synth") or package in sys.stdlib_module_names


@contextmanager
def _preserve_state(generators: Sequence[Any]) -> Iterator[None]:
    with _lock:
        states = list(map(_get_state, generators))
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                _set_state(generator, state)


def _seed_generators(generators: Sequence[Any], first_seed: int) -> None:
    for offset, generator in enumerate(generators):
        seed = (first_seed + offset) % 2**32
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _serialize_states(generators: Sequence[Any]) -> list[bytes]:
    states = map(_get_state, generators)
    return [pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state) for state in states]
