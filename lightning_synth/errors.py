"""Errors that a user can fix, and argument validation. Each message is one line, with the cause and a hint."""

import math
import os
import re
from numbers import Integral, Real
from pathlib import Path
from typing import Any, get_args

# One separator is enough, because `Path` collapses `s3://bucket` to `s3:/bucket`. One letter is a Windows drive.
_URL_SCHEME = re.compile(r"[a-z][a-z0-9+.:-]+:[/\\]", re.IGNORECASE)


class SynthError(Exception):
    """Base of every error that the command line prints without a traceback.

    Example:
        ```python
        try:
            data.generate()
        except SynthError as error:
            print(error)
        ```
    """


class DataError(SynthError, ValueError):
    """A file of the data set is missing, corrupt or ambiguous."""


class SettingError(SynthError, ValueError):
    """An argument has a value that cannot work."""


class ModelError(SynthError):
    """A model cannot be loaded, or its output cannot be used."""


class PoolError(SynthError):
    """The pool cannot be read, written or filled."""


def format_error(error: BaseException) -> str:
    """Return another library's error with its type on one line, to quote in a `SynthError`."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def get_first_line(error: BaseException) -> str:
    """Return the first line of another library's error, whose other lines usually do not apply."""
    return str(error).strip().partition("\n")[0]


def require(condition: object, message: str) -> None:
    """Raise `SettingError` unless the condition holds."""
    if not condition:
        raise SettingError(message)


def require_range(name: str, value: float | None, minimum: float, maximum: float = math.inf) -> None:
    """Raise `SettingError` unless the argument is None or within the bounds."""
    bounds = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    if isinstance(value, Real):
        require(math.isfinite(value), f"`{name}` is {value!r}, which is not finite. Give a number that is {bounds}.")
    in_range = value is None or (isinstance(value, Real) and minimum <= float(value) <= maximum)
    require(in_range, f"`{name}` is {value!r}. Give a number that is {bounds}.")


def require_count(name: str, value: int | None, minimum: float, maximum: float = math.inf) -> None:
    """Raise `SettingError` unless the argument is None or an integer within the bounds."""
    require(value is None or isinstance(value, Integral), f"`{name}` is {value!r}. Give a whole number.")
    require_range(name, value, minimum, maximum)


def require_choice(name: str, value: object, choices: Any) -> None:
    """Raise `SettingError` unless the argument is one of the `Literal` type `choices`."""
    require(value in get_args(choices), f"`{name}` is {value!r}. Give one of: {', '.join(get_args(choices))}.")


def resolve_path(parameter: str, value: str | os.PathLike[str]) -> Path:
    """Make a path argument absolute, so that a later `os.chdir` does not change its meaning, and expand `~`.

    Raises:
        SettingError: If `value` is a URL or is not a path. The message names `parameter`.
    """
    if not isinstance(value, str | os.PathLike):
        raise SettingError(f"`{parameter}` is {value!r}. Give a path.")
    if _URL_SCHEME.match(str(value)):
        raise SettingError(f"`{parameter}` is {str(value)!r}, which is a URL. Give a local or mounted path.")
    return Path(value).expanduser().absolute()
