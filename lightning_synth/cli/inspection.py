"""The `inspect` command. It generates and writes nothing, and imports torch only for a config."""

__lazy_modules__ = [
    "lightning_synth.cli.config_loading",
    "lightning_synth.datamodules",
    "lightning_synth.mixing",
    "lightning_synth.mixing.estimates",
    "lightning_synth.reports.pool_summary",
]

import json
import math
import os
import re
import sys
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from lightning_synth.cli.config_loading import run_with_config
from lightning_synth.cli.parsing import JSON_HELP, add_switch, create_parser
from lightning_synth.data import Catalog, Record, describe, read_dataset, summarise
from lightning_synth.data.record import SPLITS
from lightning_synth.data.summary import escape_unprintable
from lightning_synth.datamodules import SyntheticDataModule
from lightning_synth.errors import require_range
from lightning_synth.mixing import SyntheticSet
from lightning_synth.mixing.estimates import format_bytes, format_duration, read_seconds_per_image
from lightning_synth.pool.hashes import Hashes, ImageIndex, get_path
from lightning_synth.reports.pool_summary import copy_read_only, summarize_partial_pool
from lightning_synth.splits import find_duplicates, list_load_errors

# On an RTX 3090. ReCon's is from its paper. BOB's is that paper's 2.55 s for plain ControlNet, scaled by the operation
# count of 50 steps without ControlNet.
_SECONDS_PER_IMAGE = {"ReCon": 3.34, "BOB": 3.7}
_BYTES_PER_PIXEL = 0.55  # For natural images, at the pool's JPEG quality.
_MAX_REASON_COUNT = 5
_CONFIG_OPTION = re.compile(r"-c|--(config|data)\b")


def run(command: str, args: list[str]) -> None:
    if any(map(_CONFIG_OPTION.match, args)):
        run_with_config(inspect_config, command, args, {"json": JSON_HELP})
        return
    parser = create_parser(inspect_directory, command, as_positional=True, skip={"as_json"})
    parser.epilog = "With `-c run.yaml` instead of the directory, it shows that config's data and pools."
    add_switch(parser, "json", JSON_HELP)
    settings = parser.parse_args(args).as_dict()
    inspect_directory(as_json=settings.pop("json"), **settings)


def inspect_directory(
    root: Path,
    format: str | None = None,
    annotations: dict[str, str | list[str]] | None = None,
    images: dict[str, str] | None = None,
    expansion: float = 2.0,
    images_per_class: int = 100,
    new_objects: int = 0,
    as_json: bool = False,
) -> None:
    """Show a data set's format, splits, classes, box sizes and problems, and the cost of generation.

    Args:
        root: The data set's directory.
        format: `coco`, `voc`, `yolo` or `folders`, if the directory can be read in more than one format.
        annotations: The annotation files of `train`, `val` and `test`, for a layout that is not recognized.
        images: The image directories of those splits.
        expansion: The value to estimate the cost for, in detection.
        images_per_class: The value to estimate the cost for, in classification.
        new_objects: Also estimate the cost of this many new objects of each class, for pasting.
    """
    require_range("expansion", expansion, 1)
    require_range("images_per_class", images_per_class, 0)
    require_range("new_objects", new_objects, 0)
    catalog = read_dataset(root, format=format, annotations=annotations, images=images)
    catalog = _add_image_problems(catalog, Path("synth_pool"))
    if as_json:
        _print_result(summarise(catalog))
    else:
        _print_result(
            "\n".join([describe(catalog), *_estimate_costs(catalog, expansion, images_per_class, new_objects)])
        )


def inspect_config(data: SyntheticDataModule, json: bool = False) -> None:
    """Show a config's data set and splits, and which samples of its pools are stored or missing.

    Args:
        data: The DataModule, as for `fit`.
    """
    reader = copy_read_only(data)
    catalog, dataset = _add_image_problems(reader.catalog, reader.pool_dir), reader.create_unfilled_dataset()
    counts = {split: len(records) for split, records in reader.splits.items()}
    online_set = dataset.synthetic_set if data.mode == "online" else None
    pools = [_summarize_pool(synthetic_set) for synthetic_set in dataset.sets if synthetic_set is not online_set]
    if json:
        _print_result(summarise(catalog) | {"images_used": counts, "pools": pools})
        return
    lines = [
        f"This config uses these real images: {', '.join(f'{count:,} {split}' for split, count in counts.items())}."
    ]
    if online_set:
        lines.append(f"mode='online' generates {len(online_set.slots):,} images in every epoch, and stores none.")
    elif not pools:
        lines.append("It generates nothing.")
    lines += [line for pool in pools for line in _describe_pool(pool)]
    _print_result("\n".join([describe(catalog), *map(escape_unprintable, lines)]))


def _add_image_problems(catalog: Catalog, pool_dir: Path) -> Catalog:
    """Decode the images, and add each one that cannot be loaded and each duplicate across splits to `problems`."""
    index, problems, splits = ImageIndex(Hashes(pool_dir)), [], list[list[Record]]()
    for name in SPLITS:
        records = [record for record in catalog.splits.get(name, []) if not record.is_synthetic]
        inaccessible = [record for record in records if not (record.pixels or os.access(record.file, os.R_OK))]
        splits.append(list(filterfalse(set(inaccessible).__contains__, records)))
        problems += [f"{record.file} is missing, or has no read permission." for record in inaccessible]
        problems += list_load_errors(splits[-1], index)
    train, val, test = splits
    for label, queries, candidates in (("training", train, val + test), ("validation", val, test)):
        problems += [
            f"The {label} image {get_path(query)} duplicates the held-out image {get_path(candidate)}."
            for query, candidate in find_duplicates(queries, candidates, index).items()
        ]
    return replace(catalog, problems=catalog.problems + problems)


def _estimate_costs(catalog: Catalog, expansion: float, images_per_class: int, new_objects: int) -> list[str]:
    if catalog.task == "classification":
        count = images_per_class * len(catalog.class_names)
        return [_format_cost(f"images_per_class={images_per_class}: up to", count, "BOB", count * 512**2)]
    train = [record for record in catalog.splits.get("train", ()) if not record.crowd.all() and not record.is_synthetic]
    pixel_count = (expansion - 1) * sum(math.prod(record.frame) for record in train)
    lines = [_format_cost(f"expansion={expansion:g}: up to", round((expansion - 1) * len(train)), "ReCon", pixel_count)]
    if count := new_objects * len({label for record in train for label in record.labels[~record.crowd].tolist()}):
        lines.append(_format_cost(f"new_objects={new_objects}: at least", count, "BOB", count * 512**2))
    return lines


def _format_cost(setting: str, image_count: int, generator_name: str, pixel_count: float) -> str:
    hours = image_count * _SECONDS_PER_IMAGE[generator_name] / 3600
    duration = f"{hours:,.1f} hours" if hours >= 1 else f"{max(1, round(hours * 60))} min"
    return (
        f"To generate at {setting} {image_count:,} images, about {pixel_count * _BYTES_PER_PIXEL / 1e6:,.0f} MB, and "
        f"roughly {duration} on an RTX 3090."
    )


def _summarize_pool(synthetic_set: SyntheticSet) -> dict[str, Any]:
    summary = summarize_partial_pool(synthetic_set)
    file_sizes: list[float] = [entry.byte_count for entry in (*summary.accepted, *summary.rejected)] or [
        _BYTES_PER_PIXEL * math.prod(source.record.size or (512, 512)) for source in synthetic_set.slots.sources
    ]
    return {
        "generator": type(synthetic_set.generator).__name__,
        "folder": str(summary.directory),
        "in_use": len(synthetic_set.slots),
        "kept": len(summary.accepted),
        "rejected": len(summary.rejected),
        "reasons": {reason: len(entries) for reason, entries in summary.rejected_by_reason.items()},
        "failed": summary.failed_count,
        "damaged": summary.corrupt_count,
        "outdated": summary.outdated_count,
        "to_generate": summary.pending_count,
        "bytes_to_generate": round(summary.pending_count * sum(file_sizes) / len(file_sizes)),
        "seconds_per_image": read_seconds_per_image(synthetic_set.pool.key),
    }


def _describe_pool(pool: dict[str, Any]) -> list[str]:
    counts = [f"{pool[name]:,} {name}" for name in ("rejected", "failed", "damaged", "outdated") if pool[name]]
    lines = [
        f"{pool['generator']}: {pool['in_use']:,} images at a time, from {pool['folder']}",
        "  Stored: " + ", ".join([f"{pool['kept']:,} kept", *counts]),
        *(f"    {count:,}: {reason}" for reason, count in list(pool["reasons"].items())[:_MAX_REASON_COUNT]),
    ]
    if not (count := pool["to_generate"]):
        return [*lines, "  Nothing is left to generate."]
    estimate = "`lightning-synth pilot` measures the time."
    if seconds := pool["seconds_per_image"]:
        estimate = f"That takes about {format_duration(count * seconds)}, as measured here."
    elif seconds := _SECONDS_PER_IMAGE.get(pool["generator"]):
        duration = format_duration(count * seconds)
        estimate = f"With the paper's models and steps, that takes {duration} on an RTX 3090. {estimate}"
    return [*lines, f"  To generate: {count:,} images, about {format_bytes(pool['bytes_to_generate'])}. {estimate}"]


def _print_result(result: str | dict[str, Any]) -> None:
    text = result if isinstance(result, str) else json.dumps(result)
    encoding = sys.stdout.encoding or "utf-8"  # A pipe on Windows cannot encode every class name.
    print(text.encode(encoding, "backslashreplace").decode(encoding))
