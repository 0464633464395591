"""The host cache is optional: no state of its files may change a result or stall training."""

import gc
import os
import pickle
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_synth import Paste, SyntheticCocoDataModule
from lightning_synth.generation import DiskCache

CORRUPTIONS = {
    "zeroed": lambda data: bytes(len(data)),
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "flipped_bit": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
}
SMALL_VALUE, LARGE_VALUE = b"stored in the database", bytes(range(256)) * 512


def connect_to_database():
    return closing(sqlite3.connect(Path(os.environ["LIGHTNING_SYNTH_CACHE"], "cache.db"), isolation_level=None))


def corrupt_entries(corrupt):
    for path in Path(os.environ["LIGHTNING_SYNTH_CACHE"]).rglob("*.val"):
        path.write_bytes(corrupt(path.read_bytes()))
    with connect_to_database() as database:
        for row_id, value in database.execute("SELECT rowid, value FROM Cache WHERE value IS NOT NULL").fetchall():
            database.execute("UPDATE Cache SET value = ? WHERE rowid = ?", [corrupt(value), row_id])


def load_pasted_images(root):
    dataset = SyntheticCocoDataModule(root, expansion=1, paste=Paste(probability=1), max_size=24).train_dataset()
    torch.manual_seed(0)
    return [dataset[index][0].tolist() for index in range(4)]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("value", [SMALL_VALUE, LARGE_VALUE], ids=["row", "file"])
def test_corrupt_entry_is_a_miss_and_can_be_replaced(value, corruption):
    cache = DiskCache("test")
    cache.store("key", value)
    assert cache.get("key") == value
    corrupt_entries(CORRUPTIONS[corruption])
    assert cache.get("key") == b""
    cache.store("key", value)
    assert cache.get("key") == value


def test_corrupt_entries_do_not_change_training_images(scenes):
    expected = load_pasted_images(scenes)
    corrupt_entries(CORRUPTIONS["zeroed"])
    assert load_pasted_images(scenes) == expected


def test_corrupt_database_does_not_change_training_images(scenes, tmp_path, monkeypatch):
    expected = load_pasted_images(scenes)
    monkeypatch.setenv("LIGHTNING_SYNTH_CACHE", str(tmp_path))
    (tmp_path / "cache.db").write_bytes(b"not a database" * 100)
    assert load_pasted_images(scenes) == expected


@pytest.mark.parametrize("is_open", [True, False], ids=["open_cache", "new_cache"])
def test_locked_cache_is_skipped(is_open):
    cache = DiskCache("test")
    cache.store("first", SMALL_VALUE)
    cache = cache if is_open else DiskCache("test")
    writer = threading.Thread(target=lambda: [cache.store(str(index), SMALL_VALUE) for index in range(100)])
    with connect_to_database() as database:
        database.execute("BEGIN IMMEDIATE")
        writer.start()
        writer.join(timeout=20)
        assert not writer.is_alive()
        assert cache.get("first") == (SMALL_VALUE if is_open else b"")


def test_connections_are_closed(recwarn):
    cache = DiskCache("test")
    cache.store("key", SMALL_VALUE)
    reader = threading.Thread(target=cache.get, args=["key"])
    reader.start()
    reader.join()
    del cache, reader
    gc.collect()
    assert not [warning for warning in recwarn if "unclosed database" in str(warning.message)]
    # SQLite deletes its write-ahead log when the last connection closes.
    assert not Path(os.environ["LIGHTNING_SYNTH_CACHE"], "cache.db-wal").exists()


def test_entry_is_never_unpickled(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    DiskCache("test").get_or_compute("key", lambda: {"x": np.zeros(1)})
    with connect_to_database() as database:
        assert database.execute("UPDATE Cache SET mode = 4, value = ?", [pickle.dumps(Payload())]).rowcount == 1
    assert DiskCache("test").get_or_compute("key", lambda: {"x": np.ones(1)})["x"] == 1
    assert not (tmp_path / "executed").exists()


def test_non_finite_arrays_are_not_stored():
    DiskCache("test").get_or_compute("latent", lambda: {"latent": np.array([np.nan])})
    assert DiskCache("test").get_or_compute("latent", lambda: {"latent": np.ones(1)})["latent"] == 1
