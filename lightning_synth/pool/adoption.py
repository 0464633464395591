"""Opens pools whose keys describe a callable in a way that earlier releases used.

Those legacy descriptions hash a callable's outputs (`answers`), its bytecode (`contents`) or the source of one function
(`code`). Only the last can be recomputed. For the others, the user confirms that the callable is unchanged. No pool is
renamed: marker files in `pool_dir/adopted` record the decisions, by the ids of the legacy and current descriptions.

    <legacy>-<current>    Both describe one callable. The file contains the legacy description.
    <legacy>              A run has used that adoption, so any other current description is an edit.
    declined-<id>         The user wants new pools for this combination of callables.
"""

import inspect
import json
import re
import shlex
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_synth.errors import PoolError
from lightning_synth.files import write_atomically
from lightning_synth.generation.hashing import (
    KeyPath,
    ModelName,
    compute_digest,
    serialize_recipe,
    unpack_bound_callable,
)
from lightning_synth.pool.hashes import Hashes

_MARKER_DIRECTORY = "adopted"
_ID_LENGTH = 12
_FORMAT_1_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".engine", ".bin")


class _Difference(NamedTuple):
    """A position at which a stored recipe differs from the current one."""

    key_path: KeyPath
    stored: Any
    current: Any

    @property
    def marker_name(self) -> str:
        return f"{_get_id(self.stored)}-{_get_id(self.current)}"


def read_recipes(pool_dir: Path, pattern: str = "*") -> dict[Path, dict[str, Any]]:
    """Return the recipe of each pool whose name matches `pattern`. Pools with a corrupt header are skipped."""
    recipes = {}
    for path in sorted(pool_dir.glob(f"{pattern}/recipe.json")):
        with suppress(OSError, ValueError, AttributeError):
            header = json.loads(path.read_bytes())
            recipe = {name: value for name, value in header.items() if name not in ("format", "revisions")}
            if path.parent.name.endswith(compute_digest(recipe)[:16]):
                recipes[path.parent] = recipe
    return recipes


def resolve_recipe(
    new_directory: Path, new_recipe: dict[str, Any], objects: Mapping[KeyPath, Any], hashes: Hashes, writable: bool
) -> dict[str, Any]:
    """Return the recipe under which the samples of `new_recipe` are or will be stored.

    Args:
        new_directory: The pool of `new_recipe`, which does not exist.
        new_recipe: The current recipe, serialized.
        objects: The functions and objects that the recipe has fingerprints of.
        hashes: Hashes local models.
        writable: Whether markers may be written.

    Raises:
        PoolError: If a stored recipe differs only in legacy descriptions, and the user has not decided about it.
    """
    pool_dir = new_directory.parent
    markers, undecided = pool_dir / _MARKER_DIRECTORY, {}
    for directory, recipe in read_recipes(pool_dir, new_directory.name.partition("-")[0] + "-*").items():
        differences = list(_find_differences(recipe, new_recipe))
        if not all(_is_legacy(stored) and _is_object(current) for _, stored, current in differences):
            continue
        pending = [difference for difference in differences if not (markers / difference.marker_name).exists()]
        if not pending:
            return _record_use(recipe, differences, markers, writable)
        is_edited = any((markers / _get_id(difference.stored)).exists() for difference in pending)
        if not is_edited and not (markers / f"declined-{_get_decline_id(pending)}").exists():
            undecided[directory] = recipe, pending

    # `probes` shows that a later release has run here. It may have found that the callable was edited.
    for directory, (recipe, pending) in undecided.items() if not (pool_dir / "probes").exists() else ():
        if all(_matches_format_1(objects.get(key_path), stored, hashes) for key_path, stored, _ in pending):
            warnings.warn(
                f"Reusing {directory}, whose key covers the source of {_name_parameters(pending)} but not its helper "
                "functions. If you edited those since it was written, delete it with `lightning-synth prune`.",
                stacklevel=1,
            )
            return _record_use(recipe, pending, markers, writable)
    if undecided:
        raise PoolError(_format_instructions(pool_dir, {path: pending for path, (_, pending) in undecided.items()}))
    return _substitute_adopted(new_recipe, markers) if markers.is_dir() else new_recipe


def adopt_pools(pool_dir: Path, marker_names: Sequence[str]) -> list[Path]:
    """Record the `<legacy>-<current>` pairs that an error message printed, and return the pools that they affect.

    Raises:
        PoolError: If no pool has one of the legacy ids. Nothing is recorded then.
    """
    descriptions = {path: dict(_find_legacy(recipe)) for path, recipe in read_recipes(pool_dir).items()}
    by_id = {legacy_id: value for legacy in descriptions.values() for legacy_id, value in legacy.items()}
    legacy_ids = {name: name.partition("-")[0] for name in marker_names}
    for name, legacy_id in legacy_ids.items():
        if legacy_id not in by_id or not _is_hash(name.partition("-")[2], _ID_LENGTH):
            raise PoolError(f"{name!r} matches no pool in {pool_dir}. Copy the command from the run's error message.")
    for name, legacy_id in legacy_ids.items():
        write_atomically(pool_dir / _MARKER_DIRECTORY / name, json.dumps(by_id[legacy_id]).encode())
    return [path for path, legacy in descriptions.items() if legacy.keys() & legacy_ids.values()]


def decline_pools(pool_dir: Path, decline_ids: Sequence[str]) -> None:
    """Record that the callables with these ids, which an error message printed, get new pools.

    Raises:
        PoolError: If an id is malformed.
    """
    if invalid := [text for text in decline_ids if not _is_hash(text, _ID_LENGTH)]:
        raise PoolError(f"--decline got {invalid[0]!r}, which is not an id. Copy the command from the error message.")
    for decline_id in decline_ids:
        write_atomically(pool_dir / _MARKER_DIRECTORY / f"declined-{decline_id}", b"")


def _find_differences(stored: Any, current: Any, key_path: KeyPath = ()) -> Iterator[_Difference]:
    if compute_digest(stored) == compute_digest(current):
        return
    if isinstance(stored, dict) and isinstance(current, dict) and stored.keys() == current.keys():
        for name in current:
            yield from _find_differences(stored[name], current[name], (*key_path, name))
    elif isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        for index, items in enumerate(zip(stored, current, strict=True)):
            yield from _find_differences(*items, (*key_path, index))
    else:
        yield _Difference(key_path, stored, current)


def _is_legacy(description: Any) -> bool:
    match description:
        case [first, str()] | [first, list(), dict()]:  # Format 1's bound method or partial.
            return _is_legacy(first)
        case {"name": str(), "code": code}:
            return code is None or _is_hash(code)
        case {"answers": text, **others} | {"contents": text, **others}:
            return not others and _is_hash(text)
    return False


def _is_object(description: Any) -> bool:
    """Whether it describes an object, by a fingerprint or by a `recipe()` that the user may have added since."""
    match description:
        case [first, str()] | [first, list(), dict()]:
            return _is_object(first)
        case {"fingerprint": str()} | {"name": str()}:
            return True
    return False


def _find_legacy(value: Any) -> Iterator[tuple[str, Any]]:
    if _is_legacy(value):
        yield _get_id(value), value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_legacy(item)


def _substitute_adopted(value: Any, markers: Path) -> Any:
    """An adopted callable keeps its legacy description in new recipes, so new caption banks find its old ones."""
    if _is_object(value):
        for marker in sorted(markers.glob(f"{'?' * _ID_LENGTH}-{_get_id(value)}")):
            with suppress(OSError, ValueError):
                return json.loads(marker.read_bytes())
    if isinstance(value, dict):
        return {name: _substitute_adopted(item, markers) for name, item in value.items()}
    return [_substitute_adopted(item, markers) for item in value] if isinstance(value, list) else value


def _record_use(recipe: dict[str, Any], differences: list[_Difference], markers: Path, writable: bool) -> Any:
    for difference in differences if writable else ():
        for path in (markers / difference.marker_name, markers / _get_id(difference.stored)):
            if not path.exists():
                with suppress(PoolError):  # A full pool is usable on a read-only disk.
                    write_atomically(path, json.dumps(difference.stored).encode())
    return recipe


def _format_instructions(pool_dir: Path, candidates: Mapping[Path, list[_Difference]]) -> str:
    command = f"lightning-synth adopt {shlex.quote(str(pool_dir))}"
    sentences = [
        f"An earlier release wrote {directory}, and its key for {_name_parameters(pending)} cannot be recomputed. "
        f"If that is unchanged, reuse the pool with `{command} {' '.join(item.marker_name for item in pending)}`."
        for directory, pending in candidates.items()
    ]
    decline_ids = " ".join(sorted(set(map(_get_decline_id, candidates.values()))))
    return f"{' '.join(sentences)} To generate a new pool instead, run `{command} {decline_ids} --decline`."


def _name_parameters(differences: list[_Difference]) -> str:
    names = (next(step for step in reversed(item.key_path) if isinstance(step, str)) for item in differences)
    return " and ".join(f"`{name}`" for name in dict.fromkeys(names))


def _get_id(description: Any) -> str:
    return compute_digest(description)[:_ID_LENGTH]


def _get_decline_id(differences: list[_Difference]) -> str:
    return _get_id(sorted({_get_id(difference.current) for difference in differences}))


def _is_hash(value: Any, length: int = 32) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(f"[0-9a-f]{{{length}}}", value))


def _matches_format_1(value: Any, stored: Any, hashes: Hashes) -> bool:
    with suppress(TypeError, ValueError, NameError):  # Format 1 could not describe such an object either.
        if value is not None and '"code": null' not in json.dumps(stored):  # Without source, it identifies nothing.
            return compute_digest(_describe_as_format_1(value, hashes.hash_model)) == compute_digest(stored)
    return False


def _describe_as_format_1(value: Any, hash_model: Callable[[str], str]) -> Any:
    """Stored keys contain the result, so it must never change."""
    name = (value if inspect.isfunction(value) else type(value)).__name__
    components = unpack_bound_callable(value) or {"name": name, **_get_format_1_settings(value)}
    return serialize_recipe(components, hash_model, lambda component, _: _describe_as_format_1(component, hash_model))


def _get_format_1_settings(value: Any) -> dict[str, Any]:
    function: Any
    parameters = inspect.signature(type(value).__init__).parameters.values()
    arguments = {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_POSITIONAL} - {"self"}
    if inspect.isfunction(value):
        closure = inspect.getclosurevars(value)
        variables, function = {**closure.globals, **closure.nonlocals}, value
    else:
        variables = dict(getattr(value, "__dict__", {}))
        function = getattr(value, "forward", None) or type(value).__call__
    settings: dict[str, Any] = {name: item for name, item in variables.items() if isinstance(item, float | str)}
    for name, item in {**variables, "self": value}.items():
        if isinstance(item, torch.nn.Module):
            settings[name] = compute_digest(
                serialize_recipe(item.state_dict(), str, lambda state, _: _describe_as_format_1(state, str))
            )
        elif isinstance(item, str | Path) and str(item).endswith(_FORMAT_1_WEIGHT_SUFFIXES):
            settings[name] = ModelName(item)
        elif name in arguments:
            with suppress(TypeError, ValueError):  # It is not a JSON value.
                settings[name] = json.loads(json.dumps(item))
    try:
        settings["code"] = compute_digest(inspect.getsource(function))
    except (OSError, TypeError):  # It was typed at a prompt, or is not written in Python.
        settings["code"] = None
    return settings
