"""`prune`, `adopt` and `reject`: the commands that change a pool directory without a config."""

import shutil
from collections.abc import Callable
from datetime import date
from pathlib import Path

from lightning_synth import rejections
from lightning_synth.cli.parsing import add_switch, create_parser
from lightning_synth.errors import PoolError, require


def prune(pool_dir: Path, delete: list[str]) -> None:
    """List the pools, caption banks and LoRAs in a pool directory, and delete only those that you name."""
    pools = {path.parent.name: path.parent for path in sorted(pool_dir.glob("*/recipe.json"))}
    if unknown := [name for name in delete if name not in pools]:
        raise PoolError(f"{pool_dir} has no pool {unknown[0]!r}, so nothing was deleted. Give names from the listing.")
    for name, directory in pools.items():
        files = [path.stat() for path in directory.rglob("*") if path.is_file()]
        sample_count = sum(1 for _ in directory.glob("samples/*/*.json"))
        size, modified = sum(file.st_size for file in files), date.fromtimestamp(max(file.st_mtime for file in files))
        if name in delete:
            _delete_directory(directory)
        suffix = "   deleted" if name in delete else ""
        print(f"{name:32}{sample_count:>10,} samples{size / 1e6:>12,.1f} MB   {modified}{suffix}")
    if not pools:
        print(f"{pool_dir} holds no pools.")


def adopt(pool_dir: Path, ids: list[str], decline: bool) -> None:
    """Reuse the pools that an earlier release made with your callables. A run prints the arguments to give."""
    from lightning_synth.pool.adoption import adopt_pools, decline_pools  # It imports torch, which `prune` avoids.

    require(ids, "`adopt` got no ids. Copy the command from the run's error message.")
    if decline:
        decline_pools(pool_dir, ids)
        print("The next run generates a new pool. The existing pools are unchanged.")
    else:
        print(*(f"Adopted {directory}" for directory in adopt_pools(pool_dir, ids)), sep="\n")


def reject(files: list[str], pool_dir: Path = Path("synth_pool"), undo: bool = False) -> None:
    """Exclude samples from all training, logs and exports. Their files stay in the pool.

    Args:
        pool_dir: Where to look for files that are given by name alone.
    """
    changed = rejections.reject(files, sorted(path.parent for path in pool_dir.expanduser().glob("*/samples")), undo)
    samples = f"{changed:,} sample{'s' * (changed != 1)}"
    print(f"{samples} may train again." if undo else f"Rejected {samples}. `--undo` reverts that.")


def run(command: str, args: list[str]) -> None:
    if command == "reject":
        parser = create_parser(reject, command, skip={"files", "undo"})
        parser.add_argument("files", nargs="+", metavar="FILE", help="Paths, or the names that the report shows.")
        add_switch(parser, "undo", "Let them train again.")
        reject(**parser.parse_args(args))
        return
    function: Callable[..., None] = prune if command == "prune" else adopt
    parser = create_parser(function, command, skip={"pool_dir", "delete", "ids", "decline"})
    parser.add_argument("pool_dir", type=Path, nargs="?", default=Path("synth_pool"), help="The pool directory.")
    if command == "prune":
        parser.add_argument("--delete", nargs="+", default=[], metavar="NAME", help="Names from the listing.")
    else:
        parser.add_argument("ids", nargs="*", default=[], help="The ids from the error message.")
        parser.add_argument("--decline", action="store_true", help="Generate a new pool instead.")
    arguments = parser.parse_args(args)
    arguments.pool_dir = arguments.pool_dir.expanduser()
    if not arguments.pool_dir.is_dir():
        raise PoolError(f"There is no directory {arguments.pool_dir}. Give the DataModule's `pool_dir`.")
    function(**arguments)


def _delete_directory(directory: Path) -> None:
    try:
        shutil.rmtree(directory)
    except OSError as error:
        raise PoolError(f"Cannot delete {directory}: {error}. Check its permissions, or delete it manually.") from error
