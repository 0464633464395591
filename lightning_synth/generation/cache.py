"""An optional cache of recomputable results on the host's local disk."""

import getpass
import io
import os
import sqlite3
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import diskcache
import numpy as np
import xxhash

Arrays = dict[str, np.ndarray]

_SIZE_LIMIT = 16 * 2**30
_CHECKSUM_SIZE = 8
_LOCK_TIMEOUT_SECONDS = 0.5
_BACKOFF_SECONDS = 30
# `getpass.getuser` raises KeyError for a user without a name, and a corrupt database can hold values of any type.
_CACHE_ERRORS = (OSError, KeyError, TypeError, ValueError, sqlite3.Error, diskcache.Timeout)

_backoff_deadlines: dict[Path, float] = {}
"""For each cache directory that another job has kept locked, the monotonic time of the next attempt to lock it."""

_sqlite_lock = threading.RLock()  # A fork while a thread is in SQLite would leave its mutexes locked in the child.
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(
        before=_sqlite_lock.acquire, after_in_parent=_sqlite_lock.release, after_in_child=_sqlite_lock.release
    )


class DiskCache:
    """Stores bytes or arrays under string keys.

    A corrupt entry, a failing disk and a database that another job keeps locked all count as cache misses.

    Args:
        namespace: The prefix of every key. With None, `get_or_compute` always computes.
    """

    def __init__(self, namespace: str | None = None) -> None:
        self.namespace = namespace

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.namespace,)

    def get_or_compute(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        return self.get_or_compute_many([key], lambda _: [compute()])[0]

    def get_or_compute_many(
        self, keys: Sequence[str], compute: Callable[[list[int]], Iterable[Arrays]]
    ) -> list[Arrays]:
        """Return the arrays of each key. `compute` is called once, with one index into `keys` for each missing key."""
        if self.namespace is None:  # Without a namespace, equal keys can stand for different results.
            return list(compute(list(range(len(keys))))) if keys else []
        indices = {key: index for index, key in enumerate(keys)}
        results = {
            key: dict(np.load(io.BytesIO(data), allow_pickle=False)) for key in indices if (data := self.get(key))
        }
        if missing_keys := [key for key in indices if key not in results]:
            for key, arrays in zip(missing_keys, compute([indices[key] for key in missing_keys]), strict=True):
                results[key] = arrays
                self._store_arrays(key, arrays)
        return [results[key] for key in keys]

    def get(self, key: str) -> bytes:
        """Return the stored bytes, or `b""` on a miss."""
        entry = self.get_unverified(key)
        data = entry[_CHECKSUM_SIZE:]
        return data if entry[:_CHECKSUM_SIZE] == _compute_checksum(key, data) else b""

    def get_unverified(self, key: str) -> bytes:
        """Return the raw entry, which starts with a checksum unless an earlier release stored it."""
        with suppress(*_CACHE_ERRORS), self._connect() as database:
            return database.get(f"{self.namespace}/{key}") or b""
        return b""

    def store(self, key: str, data: bytes) -> None:
        with suppress(*_CACHE_ERRORS), _skip_while_locked(self._directory), self._connect() as database:
            database.set(f"{self.namespace}/{key}", _compute_checksum(key, data) + data)

    def _store_arrays(self, key: str, arrays: Arrays) -> None:
        # A result that overflowed in half precision must not be served after the user switches to float32.
        if all(np.isfinite(array).all() for array in arrays.values() if array.dtype.kind == "f"):
            np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays)
            self.store(key, buffer.getvalue())

    @contextmanager
    def _connect(self) -> Iterator[diskcache.Cache]:
        """diskcache opens a connection for each thread, which only that thread can close."""
        with _sqlite_lock:
            database = self._database
            try:
                yield database
            finally:
                if threading.current_thread() is not threading.main_thread():
                    database.close()

    @cached_property
    def _directory(self) -> Path:
        # On clusters the home directory is on NFS, where SQLite's write-ahead log does not work.
        directory = os.environ.get("LIGHTNING_SYNTH_CACHE")
        return Path(directory or Path(tempfile.gettempdir(), f"lightning-synth-{getpass.getuser()}")).absolute()

    @cached_property
    def _database(self) -> diskcache.Cache:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The constructor of `diskcache.Cache` waits 60 s for the write lock whatever `timeout` is, so test it first.
        path = self._directory / diskcache.core.DBNAME
        with (
            _skip_while_locked(self._directory),
            closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as probe,
        ):
            probe.execute("BEGIN IMMEDIATE")
        database = diskcache.Cache(self._directory, _LOCK_TIMEOUT_SECONDS, _BytesOnlyDisk, size_limit=_SIZE_LIMIT)
        weakref.finalize(self, database.close)
        return database


class _BytesOnlyDisk(diskcache.Disk):
    """Ignores rows that are marked as pickles, which `diskcache.Disk` would unpickle."""

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> bytes | None:
        is_bytes = mode in (diskcache.core.MODE_RAW, diskcache.core.MODE_BINARY)
        stored = super().fetch(mode, filename, value, read) if is_bytes else None
        return stored if isinstance(stored, bytes) else None


def _compute_checksum(key: str, data: bytes) -> bytes:
    return xxhash.xxh3_64_digest(data, seed=xxhash.xxh3_64_intdigest(os.fsencode(key)))


@contextmanager
def _skip_while_locked(directory: Path) -> Iterator[None]:
    """After a lock timeout, raise `diskcache.Timeout` without waiting for the next `_BACKOFF_SECONDS`."""
    if time.monotonic() < _backoff_deadlines.get(directory, 0):
        raise diskcache.Timeout
    try:
        yield
    except (diskcache.Timeout, sqlite3.OperationalError):
        _backoff_deadlines[directory] = time.monotonic() + _BACKOFF_SECONDS
        raise
