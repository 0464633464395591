"""Finding a data set's files: a cached view of its directory tree, the splits that paths name, and annotated images."""

import filecmp
import heapq
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from lightning_synth.data.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, build_unsupported_type_error
from lightning_synth.data.parsing import MalformedError, read_json, read_lines, read_yaml
from lightning_synth.data.record import SPLITS, Problems
from lightning_synth.errors import DataError

MAX_DEPTH = 16
SAMPLE_SIZE = 200
ORIGINS_FILE = "synth_origins.csv"
IGNORED_NAMES = {
    "__macosx",
    "__pycache__",
    "thumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "lightning_logs",
    "synth_pool",
}
BINARY_LABEL_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".mat", ".tfrecord", ".record")
LABEL_SUFFIXES = (
    *(".json", ".jsonl", ".ndjson", ".odgt", ".xml", ".txt", ".csv", ".tsv", ".lst", ".list", ".yaml", ".yml"),
    *(".data", ".names", ".labels", ".pbtxt", ".pkl", ".npy", ".npz", *BINARY_LABEL_SUFFIXES),
)
"""The types of file in which tools store labels, classes or splits."""
Sources = dict[str, list[Path]]
"""The files or directories that contain each split's annotations."""
CandidateNames = Sequence[str]
"""The possible names of one image, the most likely first."""
IMAGE_DIRECTORY_NAMES = {"images", "jpegimages", "image", "img", "imgs", "data"}

_OUTPUT_MARKERS = (ORIGINS_FILE, "recipe.json", "manifests.lock")  # Of an export, a pool, and split manifests.
_ORDERED_IMAGE_SUFFIXES = (".jpg", ".png", *IMAGE_SUFFIXES)  # `str.endswith` is faster with the common ones first.
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:(?P<trainval>train[-_]?val)|(?P<train>train(?:ing)?)"
    r"|(?P<val>(?:mini|e)?val|valid(?:ation|ate)?)|(?P<test>test(?:ing)?))(?:[-_ ]?(?:set|data|images))?\d*(?![a-z])",
    re.IGNORECASE,
)
_NAME_SAMPLE_SIZE = 16
_MAX_CANDIDATES = 16


def fold_name(name: str) -> str:
    """Normalize a file name so that it compares as on Windows and macOS."""
    return unicodedata.normalize("NFC", name).lower()


def split_path(text: str) -> list[str]:
    """Split a POSIX or Windows path into its names, without `.` and `..`."""
    return [part for part in text.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def sample_files(files: Iterable[Path]) -> list[Path]:
    """Select `SAMPLE_SIZE` files by a hash of their names, so that adding or moving files barely changes the sample."""
    return heapq.nsmallest(SAMPLE_SIZE, files, key=lambda file: zlib.crc32(file.name.encode(errors="replace")))


def path_exists(path: Path) -> bool:
    """Unlike `Path.exists` before Python 3.14, this also returns False for a path that cannot be accessed."""
    return os.path.exists(path)  # noqa: PTH110


class Listing:
    """The entries of one directory, sorted by name, without hidden and system files."""

    def __init__(self, directory: Path) -> None:
        directory_names, file_names = _list_names(directory)
        self.directories = [directory / name for name in directory_names]
        self.images_by_name = {
            name: directory / name for name in file_names if name.lower().endswith(_ORDERED_IMAGE_SUFFIXES)
        }
        self.images = list(self.images_by_name.values())
        self.other_files = [directory / name for name in file_names if name not in self.images_by_name]

    def find_entry(self, name: str) -> Path | None:
        """Return the file or directory `name`, in any letter case."""
        return self._entries_by_name.get(name) or self._entries_by_folded_name.get(fold_name(name))

    def find_image(self, name: str) -> Path | None:
        """Return the image `name`, or the only image whose stem is `name`."""
        if path := self.images_by_name.get(name):
            return path
        path = self.find_entry(name)
        return path if path and path.suffix.lower() in IMAGE_SUFFIXES else self._images_by_stem.get(fold_name(name))

    def get_files(self, *suffixes: str) -> list[Path]:
        """Return the files, other than images, that have one of `suffixes`."""
        return [path for path in self.other_files if path.suffix.lower() in suffixes]

    @cached_property
    def _entries_by_name(self) -> dict[str, Path]:
        return {path.name: path for path in self.directories + self.other_files + self.images}

    @cached_property
    def _entries_by_folded_name(self) -> dict[str, Path]:
        return {fold_name(name): path for name, path in self._entries_by_name.items()}

    @cached_property
    def _images_by_stem(self) -> dict[str, Path]:
        stems = [fold_name(path.stem) for path in self.images]
        counts = Counter(stems)
        return {stem: path for stem, path in zip(stems, self.images, strict=True) if counts[stem] == 1}


class Scan:
    """The state of one `read_dataset` call: cached listings and parsed files, the files used, and the problems."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.problems = Problems()
        self.read_json: Callable[[Path], Any] = cache(read_json)
        self.read_yaml = cache(read_yaml)
        self.read_lines = cache(read_lines)
        self._listings: dict[Path, Listing] = {}
        self._results: dict[tuple[Callable, Path], Any] = {}
        self._read_files: set[Path] = set()
        self._is_output_directory = cache(_is_output_directory)

    @cached_property
    def directories(self) -> list[Path]:
        """`root` and every directory below it."""
        return list(self.walk(self.root))

    def compute_once[T](self, function: Callable[["Scan", Path], T], path: Path) -> T:
        """Return `function(self, path)`, cached so that its work is done and its problems are counted once."""
        if (function, path) not in self._results:
            self._results[function, path] = function(self, path)
        return self._results[function, path]

    def try_parse[T](self, read: Callable[[Path], T], file: Path, pattern: bytes, is_required: bool) -> T | None:
        """Parse a file that may be unrelated to the data set. If it is malformed, report it and return None.

        Raises:
            MalformedError: If the file is malformed, and `is_required` is set or its content matches `pattern`.
        """
        try:
            return read(file)
        except MalformedError:
            with file.open("rb") as stream:
                if is_required or re.search(pattern, stream.read(1 << 20).replace(b"\0", b"")):
                    raise
        self.problems.add("files that cannot be parsed and do not look like annotations, skipped", file, key=file)
        self.mark_read(file)
        return None

    def mark_read(self, *files: Path) -> None:
        """Record that these files were interpreted or reported."""
        self._read_files.update(files)

    def list_unread_files(self, directory: Path) -> list[Path]:
        """Return the files below `directory`, other than images, that were not marked as read."""
        files = (file for child in self.walk(directory) for file in self.list_directory(child).other_files)
        return [file for file in files if file not in self._read_files]

    def list_directory(self, directory: Path) -> Listing:
        return self._listings.get(directory) or self._listings.setdefault(directory, Listing(directory))

    def list_subdirectories(self, directory: Path) -> list[Path]:
        """Return the child directories, except pools, exports and symbolic links that form a cycle."""
        return [
            child
            for child in self.list_directory(directory).directories
            if not (child.is_symlink() and directory.resolve().is_relative_to(child.resolve()))
            and not self._is_output_directory(child)
        ]

    def walk(self, directory: Path, depth: int = 0) -> Iterator[Path]:
        """Yield `directory` and every directory below it."""
        if depth > MAX_DEPTH:
            raise DataError(f"{directory} is more than {MAX_DEPTH} directories deep. Move it, or set a deeper `root`.")
        yield directory
        for child in self.list_subdirectories(directory):
            yield from self.walk(child, depth + 1)

    def list_files(self, directory: Path, *suffixes: str) -> list[Path]:
        """Return the files with one of `suffixes` in and below `directory`."""
        return [path for child in self.walk(directory) for path in self.list_directory(child).get_files(*suffixes)]

    def list_images(self, directory: Path) -> list[Path]:
        """Return the images in and below `directory`."""
        return [path for child in self.walk(directory) for path in self.list_directory(child).images]

    def find_directories_with_image(self, name: str) -> list[Path]:
        """Return the directories that contain an image whose name equals `name` up to the first period."""
        return self._directories_by_stem.get(fold_name(name).partition(".")[0], [])

    def find_path(self, directory: Path, parts: list[str]) -> Path | None:
        """Return the existing path that joins `parts` to `directory`, in any letter case."""
        for part in parts:
            if (child := self.list_directory(directory).find_entry(part)) is None:
                return None
            directory = child
        return directory

    def infer_split(self, path: Path) -> str | None:
        """Return the split that `path` names, ignoring the directories above `root`."""
        return find_split_name(str(path.relative_to(self.root)) if path.is_relative_to(self.root) else path.name)

    @cached_property
    def _directories_by_stem(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for directory in self.directories:
            for stem in {fold_name(name).partition(".")[0] for name in self.list_directory(directory).images_by_name}:
                index.setdefault(stem, []).append(directory)
        return index


def parse_split_name(name: str) -> str | None:
    """Return the split that the whole of `name` denotes, as `valid`, `Training` and `train2017` do."""
    return match.lastgroup if (match := _SPLIT_NAME.fullmatch(name)) else None


def find_split_name(text: str) -> str | None:
    """Return the last split that a name or path contains, as `instances_val2017.json` and `obj_train_data/a` do."""
    matches = list(_SPLIT_NAME.finditer(text))
    return matches[-1].lastgroup if matches else None


def group_by_split(candidates: Iterable[tuple[str | None, Path]]) -> Sources:
    """Group paths by split. If `train` is missing, `trainval` replaces it, or else the paths with no split do."""
    groups: dict[str | None, list[Path]] = {}
    for split, path in candidates:
        groups.setdefault(split, []).append(path)
    if "trainval" in groups and not ("train" in groups and "val" in groups):
        groups["train"] = groups["trainval"]
    if None in groups and "train" not in groups:
        groups["train"] = groups[None]
    return {split: _select_outermost(groups[split]) for split in SPLITS if split in groups}


def find_images(
    scan: Scan, images: Sequence[CandidateNames], source: Path, split: str, image_directory: Path | None
) -> list[Path]:
    """Return the file of each image that `source` annotates. Without `image_directory`, that is searched for.

    Raises:
        DataError: If an image is missing, or its name matches two different files.
    """
    if not images:
        return []
    directory = image_directory or find_image_directory(scan, images, source, split)
    files, missing_names, names_by_file = [], [], dict[Path, CandidateNames]()
    for names in images:
        file, _ = locate_image(scan, directory, names)
        if not image_directory and (literal := find_literal_path(scan, source.parent, names[0])) and literal != file:
            if literal.is_relative_to(scan.root):
                file = literal
            elif file and not filecmp.cmp(file, literal):
                raise DataError(f"{source} names {literal}, which differs from {file}. Choose one with `images`.")
        if file and names_by_file.setdefault(file, names) == names:
            files.append(file)
        else:
            missing_names.append(names[0])
    if missing_names:
        raise build_missing_images_error(scan, source, missing_names, directory)
    return files


def find_literal_path(scan: Scan, base: Path, name: str) -> Path | None:
    """Return the image at `name` if that is an absolute path or contains `..`, and the file exists."""
    if ".." not in name and not name.startswith(("/", "\\")) and name[1:2] != ":":
        return None
    path = Path(os.path.normpath(base / name.replace("\\", "/")))
    is_file = os.path.isfile(path)  # noqa: PTH113 (it never raises)
    return scan.list_directory(path.parent).find_image(path.name) if is_file else None


def locate_image(scan: Scan, directory: Path, names: CandidateNames) -> tuple[Path | None, int]:
    """Return an image below `directory`, and how many directories of its stated path matched.

    Leading directories that do not match are ignored, since the path may come from another machine.
    """
    for name in names:
        if "/" not in name and "\\" not in name and (file := scan.list_directory(directory).find_image(name)):
            return file, 0
        *parent_names, file_name = split_path(name) or [""]
        for start in range(len(parent_names) + 1):
            parent = scan.find_path(directory, parent_names[start:])
            if parent and (file := scan.list_directory(parent).find_image(file_name)):
                return file, len(parent_names) - start
    return None, 0


def find_image_directory(scan: Scan, images: Sequence[CandidateNames], source: Path, split: str) -> Path:
    """Return the directory that best matches a sample of `images`. It is near `source`, and never another split's."""
    sample = images[:: max(1, len(images) // _NAME_SAMPLE_SIZE)]
    source_split = scan.infer_split(source)
    allowed_splits = {None, split, source_split, scan.infer_split(source.parent), "trainval"}
    ranks = {}
    for directory in _find_paired_directories(scan, sample, source) or _find_candidates(scan, sample, source):
        depths = [depth for file, depth in (locate_image(scan, directory, names) for names in sample) if file]
        if depths and (directory_split := scan.infer_split(directory)) in allowed_splits:
            ranks[directory] = (
                sum(source.is_relative_to(ancestor) for ancestor in (directory, *directory.parents)),
                source_split is not None and directory_split == source_split,
                max(depths),
                directory_split == split,
                directory.name.lower() in IMAGE_DIRECTORY_NAMES,
                directory.name == source.name,
                len(depths),
            )
    best_rank = max(ranks.values(), default=None)
    best = [directory for directory, rank in ranks.items() if rank == best_rank]
    if len(best) > 1:
        raise DataError(f"The images of {source} could be in {best[0]} or in {best[1]}. Choose one with `images`.")
    return best[0] if best else scan.root


def reject_unsupported_images(scan: Scan, files: Iterable[Path]) -> None:
    """Raise `DataError` for an image of an unsupported type, unless its directory has a supported copy."""
    for file in files:
        if file.suffix.lower() in UNSUPPORTED_SUFFIXES and not scan.list_directory(file.parent).find_image(file.stem):
            raise build_unsupported_type_error(file, file.suffix)


def build_missing_images_error(scan: Scan, source: Path, names: Sequence[str], directory: Path) -> DataError:
    """Build the error for annotated images that were not found, or that exist only in an unsupported type."""
    stems = {fold_name(form) for name in names for part in split_path(name)[-1:] for form in (part, Path(part).stem)}
    for file in scan.list_files(directory, *UNSUPPORTED_SUFFIXES) + scan.list_files(scan.root, *UNSUPPORTED_SUFFIXES):
        if fold_name(file.stem) in stems:
            return build_unsupported_type_error(file, file.suffix)
    return DataError(
        f"{source} annotates {len(names)} image(s) missing from {directory}, such as {names[0]!r}. "
        "Restore them, correct their names, or give their directory in `images`."
    )


def _list_names(directory: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of the subdirectories and of the files."""
    try:
        with os.scandir(directory) as iterator:
            entries = sorted((entry.name, entry.is_dir()) for entry in iterator if not _is_ignored(entry.name))
    except (FileNotFoundError, NotADirectoryError):
        return [], []
    except OSError as error:
        raise DataError(f"{directory} cannot be listed ({error.strerror}). Check its permissions.") from error
    return [name for name, is_dir in entries if is_dir], [name for name, is_dir in entries if not is_dir]


def _is_ignored(name: str) -> bool:
    return name[0] == "." or name.lower() in IGNORED_NAMES


def _is_output_directory(directory: Path) -> bool:
    """Whether `directory` is a pool or an export, or contains only those. Their images must not be read as real."""

    def has_marker(path: Path) -> bool:
        return any(path_exists(path / name) for name in _OUTPUT_MARKERS)

    if has_marker(directory):
        return True
    with suppress(OSError), os.scandir(directory) as entries:
        has_outputs = False
        for entry in entries:  # The directory may be huge, so this stops at the first entry that is user data.
            if _is_ignored(entry.name):
                continue
            if entry.is_dir() and has_marker(Path(entry)):
                has_outputs = True
            elif entry.is_dir() or Path(entry).suffix.lower() in (*IMAGE_SUFFIXES, ".txt", ".xml"):
                return False
        return has_outputs
    return False


def _select_outermost(paths: list[Path]) -> list[Path]:
    """Omit paths inside another of `paths`, because a directory is read recursively."""
    path_set = set(paths)
    return [path for path in paths if path_set.isdisjoint(path.parents)]


def _find_paired_directories(scan: Scan, sample: Sequence[CandidateNames], source: Path) -> list[Path]:
    """Return `source` or its counterparts, such as `images/clip` for `labels/clip`, if they contain all of `sample`.

    It applies only where many clips use the same frame names, since ranking all clips for each one is quadratic.
    """
    if not source.is_dir() or len(scan.find_directories_with_image(Path(sample[0][0]).name)) <= _MAX_CANDIDATES:
        return []
    groups: list[Sequence[Path | None]] = [[source]]
    for ancestor in (source, *source.parents):
        siblings = scan.list_directory(ancestor.parent).directories if ancestor.parent.is_relative_to(scan.root) else []
        if len(siblings) <= _MAX_CANDIDATES:
            groups.append([scan.find_path(sibling, list(source.relative_to(ancestor).parts)) for sibling in siblings])
    for group in groups:
        if matches := [path for path in group if path and all(locate_image(scan, path, names)[0] for names in sample)]:
            return matches
    return []


def _find_candidates(scan: Scan, sample: Sequence[CandidateNames], source: Path) -> list[Path]:
    """Return the directories that contain an image of `sample`, with their ancestors."""
    file_names = [part for names in sample for name in names for part in split_path(name)[-1:]]
    parents = {directory for name in file_names for directory in scan.find_directories_with_image(name)}
    candidates = {path for parent in parents for path in (parent, *parent.parents) if path.is_relative_to(scan.root)}
    if source != scan.root and source.parent not in scan.directories:  # Its images may also be outside the scan.
        candidates |= {source.parent, *scan.list_directory(source.parent).directories}
        if export_root := next((parent for parent in source.parents if path_exists(parent / ORIGINS_FILE)), None):
            candidates |= set(scan.walk(export_root))
    return sorted(candidates)
