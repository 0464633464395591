"""Discovery of a YOLO data set's splits and class names, in the layouts of Ultralytics and Darknet."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from lightning_synth.data.annotations import report_unread_fields
from lightning_synth.data.images import IMAGE_SUFFIXES
from lightning_synth.data.parsing import read_lines
from lightning_synth.data.record import SPLITS
from lightning_synth.data.scan import (
    Scan,
    Sources,
    find_split_name,
    fold_name,
    group_by_split,
    parse_split_name,
    path_exists,
    split_path,
)
from lightning_synth.errors import DataError

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")

_NAME_LIST = re.compile(r"(classes|labels|names)\.txt|.*\.(names|labels)", re.IGNORECASE)
_LABEL_ROW = re.compile(rb"^\W*\d[\d.]*([ \t,;]+[-+\d.eE]+){4}", re.MULTILINE)

# The keys, besides splits, that are interpreted or cannot affect a box, a class or a split. Any other is reported.
_CONFIG_KEYS = {
    *("path", "names", "nc", "task", "kpt_shape", "kpt_names", "flip_idx", "skeletons", "rectangles_are_boxes"),
    *("category_ids", "channels", "download", "roboflow", "backup", "results"),
}


def find_sources(scan: Scan) -> Sources:
    """Return the splits that the config declares. Others come from image lists or from directory names."""
    directories = [directory for directory in scan.directories if _has_labels(scan, directory)]
    if not directories and not scan.compute_once(_list_configs, scan.root):
        return {}
    files = scan.list_files(scan.root, ".txt")
    sources = group_by_split((split, f) for f in files if (split := parse_split_name(f.stem)) and _lists_images(f))
    if config := find_config(scan, scan.root):
        sources |= read_declared_splits(scan, config)
    declared = {path for paths in sources.values() for path in paths}
    others = [(scan.infer_split(path), path) for path in directories if declared.isdisjoint((path, *path.parents))]
    return group_by_split((split, path) for split, path in others if split or "train" not in sources) | sources


def read_declared_splits(scan: Scan, config: Path) -> Sources:
    """Return the existing paths that a config gives for each split."""
    settings, sources = read_settings(scan, config), Sources()
    base = settings["path"] if isinstance(settings.get("path"), str) else ""
    for key, value in settings.items():
        if (split := parse_split_name(key)) not in SPLITS:
            continue
        for entry in value if isinstance(value, list) else [value]:
            if isinstance(entry, str) and (entry.lower() in ("", "null", "~")):
                continue
            if isinstance(entry, str) and (path := _resolve_config_path(scan, config, base, entry)):
                sources.setdefault(str(split), []).append(path)
            else:
                example = f"{entry!r} in {config}" if isinstance(entry, str) else f"`{key}` in {config}"
                scan.problems.add("paths in the config that do not exist", example)
    return sources


def read_settings(scan: Scan, config: Path | None) -> dict[str, Any]:
    """Read a YAML or Darknet config. A list of class names, or None, has no settings."""
    if config is None or config.suffix.lower() not in CONFIG_SUFFIXES:
        return {}
    if config.suffix == ".data":
        pairs = (line.partition("=") for line in scan.read_lines(config).values() if not line.startswith("#"))
        return {key.strip(): value.strip() for key, _, value in pairs}
    document = scan.read_yaml(config)
    return document if isinstance(document, dict) else {}


def find_config(scan: Scan, directory: Path) -> Path | None:
    """Return the config that is nearest to `directory`."""
    return _find_nearest(scan, scan.compute_once(_index_configs, scan.root), directory)


def find_parent_name_lists(scan: Scan, label_directory: Path) -> list[Path]:
    """Return the lists of class names in the nearest parent of the labels, or of their images."""
    image_directory = find_counterpart(scan, label_directory, "labels", "images")
    parents = {parent for path in (label_directory, image_directory) for parent in (path, *path.parents)}
    parents = {p for p in parents if p.is_relative_to(scan.root) or p in (label_directory, label_directory.parent)}
    for parent in sorted(parents, key=lambda path: (-len(path.parts), not label_directory.is_relative_to(path))):
        if name_lists := scan.compute_once(_list_name_lists, parent):
            return name_lists
    return []


def find_names_file(scan: Scan, label_directory: Path) -> Path | None:
    """Return the nearest config, or else the nearest list of class names, preferably in a parent directory."""
    if config := find_config(scan, label_directory):
        return config
    if name_lists := scan.compute_once(find_parent_name_lists, label_directory):
        return _select_preferred(scan, name_lists)
    return _find_nearest(scan, scan.compute_once(_index_name_lists, scan.root), label_directory)


def read_class_names(scan: Scan, file: Path) -> dict[int, str]:
    """Map each class id to its name, from a config or a list of names. Call it through `Scan.compute_once`."""
    scan.mark_read(file)
    if file.suffix.lower() not in CONFIG_SUFFIXES:
        return _read_name_list(scan, file)
    settings = read_settings(scan, file)
    names = _parse_config_names(scan, file, settings.get("names"))
    count_key = "classes" if file.suffix == ".data" else "nc"
    if isinstance(count := settings.get(count_key), str) and count != str(len(names)):
        example = f"`{count_key}` is {count[:20]!r} with {len(names)} names in {file}"
        scan.problems.add("configs whose class count differs from their names, read by the names", example)
    split_keys = [key for key in settings if parse_split_name(key) in SPLITS]
    report_unread_fields([settings], {*_CONFIG_KEYS, count_key, *split_keys}, file, scan.problems)
    return names


def parse_keypoint_shape(settings: dict[str, Any], config: Path | None) -> tuple[int, int] | None:
    match settings.get("kpt_shape"):
        case None:
            return None
        case [str(count), "2" | "3" as dimensions] if re.fullmatch(r"[1-9]\d{0,3}", count):
            return int(count), int(dimensions)
    raise DataError(f"`kpt_shape` in {config} is not a count of keypoints and 2 or 3, as in [17, 3]. Correct it.")


def parse_skeleton(
    settings: dict[str, Any], category_id: int, shape: tuple[int, int], config: Path | None
) -> dict[str, Any]:
    """Convert a config's keypoint settings for one class to the fields of a COCO category."""
    try:
        names = settings.get("kpt_names", {}).get(str(category_id)) or map(str, range(shape[0]))
        edges = settings.get("skeletons", {}).get(str(category_id), [])
        fields = {"keypoints": [*map(str.strip, names)], "skeleton": [[*map(int, edge)] for edge in edges]}
        flip_field = {"flip_idx": [*map(int, settings["flip_idx"])]} if settings.get("flip_idx") else {}
    except (AttributeError, TypeError, ValueError):
        raise DataError(f"`kpt_names`, `skeletons` or `flip_idx` in {config} is malformed. Correct it.") from None
    return fields | flip_field | {"kpt_shape": list(shape)}


def find_label_directory(scan: Scan, image_directory: Path) -> Path:
    return find_counterpart(scan, image_directory, "images", "labels")


def find_counterpart(scan: Scan, directory: Path, old_name: str, new_name: str) -> Path:
    """Replace the last `old_name` in a path, as from `images/val` to `labels/val`, if the result exists."""
    for parent in (directory, *directory.parents):
        if fold_name(parent.name) in (old_name, f"jpeg{old_name}"):
            return scan.find_path(parent.parent, [new_name, *directory.relative_to(parent).parts]) or directory
    return directory


def is_label_file(file: Path) -> bool:
    """Distinguish a label file from a README, a caption or a list, in any encoding."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return bool(_LABEL_ROW.search(stream.read(1024).replace(b"\0", b"")))


def _has_labels(scan: Scan, image_directory: Path) -> bool:
    listing = scan.list_directory(find_label_directory(scan, image_directory))
    files = (listing.find_entry(f"{image.stem}.txt") for image in scan.list_directory(image_directory).images)
    return bool(listing.get_files(".txt")) and any(file and is_label_file(file) for file in files)


def _lists_images(file: Path) -> bool:
    if is_label_file(file):
        return False
    return any(Path(line).suffix.lower() in IMAGE_SUFFIXES for line in read_lines(file).values())


def _read_name_list(scan: Scan, file: Path) -> dict[int, str]:
    scan.mark_read(file)
    lines = scan.read_lines(file)
    if not _has_only_names(list(lines.values())):
        scan.problems.add("class lists with numbers, comments or columns, read as one name per line from class 0", file)
    if lines and max(lines) > len(lines):
        scan.problems.add("class lists with blank lines, which were not counted as classes", file)
    return dict(enumerate(lines.values()))


def _has_only_names(lines: list[str]) -> bool:
    """Whether no line is a comment or has several values, and any ids around the names equal the line indices."""
    for pattern in (r"(?P<id>\d+)[\s:]+(?P<name>.+)", r"(?P<name>.+?)[\s:=]+(?P<id>\d+)"):
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        # In `type 1` and `type 2`, the number is part of the name.
        has_ids = len({match["name"] for match in matches}) == len(lines)
        if has_ids and [match["id"] for match in matches] != list(map(str, range(len(lines)))):
            return False
    return not any(re.search(r"^[#\[{]|^//|[,;\t]", line) for line in lines)


def _parse_config_names(scan: Scan, config: Path, names: Any) -> dict[int, str]:
    if isinstance(names, str) and (name_list := _resolve_config_path(scan, config, "", names)):  # Darknet's form
        return _read_name_list(scan, name_list)
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if isinstance(names, dict) and all(re.fullmatch(r"\d{1,9}", key) and isinstance(names[key], str) for key in names):
        return {int(key): name for key, name in names.items()}
    raise DataError(f"`names` in {config} is not a list of names, a map from numbers to names, or a file. Correct it.")


def _list_configs(scan: Scan, root: Path) -> list[Path]:
    return [file for file in scan.list_files(root, *CONFIG_SUFFIXES) if _is_config(scan, file)]


def _is_config(scan: Scan, file: Path) -> bool:
    # Other programs use Darknet's suffix for large binary files.
    if file.suffix == ".data" and not (file.is_file() and file.stat().st_size < 4096 and b"names" in file.read_bytes()):
        return False
    has_config_name = file.stem in ("data", "dataset")
    return "names" in (scan.try_parse(partial(read_settings, scan), file, rb"(?m)^\W*names\W*:", has_config_name) or {})


def _list_name_lists(scan: Scan, directory: Path) -> list[Path]:
    files = scan.list_directory(directory).other_files
    return [file for file in files if _NAME_LIST.fullmatch(file.name) and not is_label_file(file)]


def _index_configs(scan: Scan, root: Path) -> dict[Path, list[Path]]:
    return _index_by_ancestor(scan.compute_once(_list_configs, root))


def _index_name_lists(scan: Scan, root: Path) -> dict[Path, list[Path]]:
    return _index_by_ancestor([file for path in scan.walk(root) for file in scan.compute_once(_list_name_lists, path)])


def _index_by_ancestor(files: list[Path]) -> dict[Path, list[Path]]:
    """Map each directory to the least deeply nested of the `files` below it."""
    index: dict[Path, list[Path]] = {}
    for file in sorted(files, key=lambda path: len(path.parts)):
        for ancestor in file.parents:
            group = index.setdefault(ancestor, [])
            if not group or len(group[0].parts) == len(file.parts):
                group.append(file)
    return index


def _find_nearest(scan: Scan, index: dict[Path, list[Path]], directory: Path) -> Path | None:
    """Prefer a file in `directory` or an ancestor. Otherwise take one below the nearest ancestor that has any."""
    groups = [(ancestor, index[ancestor]) for ancestor in (directory, *directory.parents) if ancestor in index]
    inherited = [files for ancestor, files in groups if files[0].parent == ancestor]
    return _select_preferred(scan, inherited[0] if inherited else groups[0][1]) if groups else None


def _select_preferred(scan: Scan, files: list[Path]) -> Path:
    """Choose between equally near configs or name lists, and raise `DataError` if they may disagree."""

    def compute_rank(file: Path) -> tuple[bool, bool]:
        return file.suffix != ".data", file.stem in ("data", "dataset")

    best_rank = max(map(compute_rank, files))
    first, *others = [file for file in files if compute_rank(file) == best_rank]
    for other in others:
        if other.suffix.lower() in CONFIG_SUFFIXES or (
            scan.compute_once(read_class_names, other) != scan.compute_once(read_class_names, first)
        ):
            raise DataError(f"Both {first} and {other} could describe this data. Give a .yaml file in `annotations`.")
    return first


def _resolve_config_path(scan: Scan, config: Path, base: str, entry: str) -> Path | None:
    """Return the literal path if it exists, or else its longest suffix that does: it may be from another machine."""
    literal = Path(os.path.normpath(config.parent / base.replace("\\", "/") / entry.replace("\\", "/")))
    local = _find_longest_suffix(scan, config, base, entry)
    if not path_exists(literal) or (local and local.resolve() == literal.resolve()):
        return local
    if local:
        scan.problems.add("paths in the config that are read as written, not as the similar path in `root`", literal)
    return literal


def _find_longest_suffix(scan: Scan, config: Path, base: str, entry: str) -> Path | None:
    parts = split_path(f"{base}/{entry}")
    for start in range(len(parts) or 1):
        # A suffix must keep the split's name, so that `valid/images` never matches another `images`.
        if find_split_name("/".join(parts[start:])) or not find_split_name("/".join(split_path(entry)[-2:])):
            for parent in (config.parent, scan.root):
                if path := scan.find_path(parent, parts[start:]):
                    return path
    return None
