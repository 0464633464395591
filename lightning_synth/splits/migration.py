"""Imports the splits of earlier releases, which had no manifest.

They kept a log for each combination of settings, as `trained-<hash>.txt` in `pool_dir` and in the host cache. The log
lists a hash of each version of the data set, followed by the content hashes of the images that first trained in it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from lightning_synth.data import Record
from lightning_synth.generation import DiskCache, compute_digest
from lightning_synth.pool.hashes import VERSION_KEY
from lightning_synth.splits.grouping import Group
from lightning_synth.splits.manifest import Side


class TrainingLog:
    """What the log for `settings` records about the images of `content_hashes`.

    The host cache's log mixes all data sets of the host, so it counts only if it lists this exact version.
    """

    def __init__(self, pool_dir: Path, settings: object, content_hashes: Mapping[Record, str]) -> None:
        self._content_hashes = content_hashes
        version = compute_digest(
            sorted(f"{value}{record.label}{record.labels.tolist()}" for record, value in content_hashes.items())
        )
        pool_log = _read_text(pool_dir / f"trained-{compute_digest(settings)}.txt").split()
        host_log = DiskCache("trained-1").get_unverified(compute_digest(settings)).decode(errors="replace").split()
        log = next((log for log in (pool_log, host_log) if version in log), None)
        self.has_version = log is not None
        self._earlier_hashes = set(log[: log.index(version)] if log else pool_log)
        is_current = set(content_hashes.values()).__contains__
        self._version_hashes = set(takewhile(is_current, log[log.index(version) + 1 :] if log else ()))

    def get_sides(
        self, groups: Sequence[Group], original_sides: Mapping[Record, Side], trains_on_all: bool
    ) -> dict[Record, Side]:
        """Return the sides that the log determines.

        Args:
            groups: The groups of the distinct images.
            original_sides: The held-out images of a draw with no recorded sides and no size correction.
            trains_on_all: Whether every image that was not held out trained, so that the log also implies `val`.
        """
        sides: dict[Record, Side] = {}
        for group in groups:
            for record in group.records:
                if self._content_hashes[record] in self._earlier_hashes:
                    # An image that was drawn after it had trained was on neither side.
                    was_held_out = self.has_version and len(group.records) == 1 and record in original_sides
                    sides[record] = "excluded" if was_held_out else "train"
                elif self._content_hashes[record] in self._version_hashes:
                    sides[record] = "train"
                elif self.has_version and trains_on_all:
                    sides[record] = original_sides.get(record, "val")
        return sides


def is_first_release_pool(pool_dir: Path, hash_pairs: Sequence[tuple[str, str]], has_manifest: bool) -> bool:
    """Return whether the first release, which kept no log, has hashed most of these images for `pool_dir`."""
    stored_hashes = set(_read_text(pool_dir / "hashes.json").split('"'))
    # If the pool has a log, the next release used it too. Then only the first draw is assumed to be older.
    if VERSION_KEY in stored_hashes or (has_manifest and any(pool_dir.glob("trained-*.txt"))):
        return False
    return 2 * sum(not stored_hashes.isdisjoint(pair) for pair in hash_pairs) > len(hash_pairs)


def _read_text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""
