"""Atomic file writes: a crash, a full disk or a second writer never leaves a partial file."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from lightning_synth.errors import PoolError


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise PoolError(
            f"Cannot write {path}: {error.strerror}. What was finished is kept: free some space or choose another "
            "`pool_dir`, and run again."
        ) from error
