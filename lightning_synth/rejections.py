"""Manual rejections. Each is a marker file in the sample's pool, so that concurrent edits cannot conflict."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lightning_synth.errors import PoolError
from lightning_synth.files import write_atomically

MANUAL_REJECTION_REASON = "rejected by hand"
FILTER_RESULTS_DIRECTORY = "verdicts"
MARKER_DIRECTORY = f"{FILTER_RESULTS_DIRECTORY}/by_hand"
"""In a pool, it contains a file with the name of each manually rejected sample."""
SAMPLE_NAME = re.compile(r"\w+-\d+")


def reject(files: Iterable[str | Path], pool_directories: Sequence[Path], undo: bool = False) -> int:
    """Reject the samples in `files`, or with `undo` accept them again.

    Args:
        files: The samples' paths, or their file names.
        pool_directories: The pools in which a file name is looked up.
        undo: Whether to remove the rejections.

    Returns:
        The number of samples whose state changed.

    Raises:
        PoolError: If a file is not a sample of exactly one pool. No sample changes then.
    """
    markers = {_find_marker(Path(file).expanduser(), pool_directories) for file in files}
    changed_markers = [marker for marker in markers if marker.exists() == undo]
    for marker in changed_markers:
        if not undo:
            write_atomically(marker, f"{MANUAL_REJECTION_REASON}\n".encode())
            continue
        try:
            marker.unlink(missing_ok=True)
        except OSError as error:
            raise PoolError(f"Cannot delete {marker}: {error.strerror}. Check its permissions.") from error
    return len(changed_markers)


def _find_marker(file: Path, pool_directories: Sequence[Path]) -> Path:
    candidates = [file.resolve()]
    if not _is_sample(candidates[0]) and file.name == str(file):
        candidates = [directory / "samples" / file.name[:2] / file.name for directory in pool_directories]
    matches = list(filter(_is_sample, candidates))
    if not matches:
        raise PoolError(
            f"{file} is not a sample of a pool, so nothing was changed. Give an image in a pool's `samples` directory, "
            "by its path or by the name that `lightning-synth report` shows."
        )
    if len(matches) > 1:
        raise PoolError(f"{file} could be {' or '.join(map(str, matches))}, so nothing was changed. Give its path.")
    return matches[0].parents[2] / MARKER_DIRECTORY / matches[0].stem


def _is_sample(file: Path) -> bool:
    has_sample_path = SAMPLE_NAME.fullmatch(file.stem) and file.parent.parent.name == "samples"
    return bool(has_sample_path) and file.with_suffix(".json").is_file()
