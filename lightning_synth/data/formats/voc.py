"""The Pascal VOC reader: one XML file per image, with optional split lists in ImageSets."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from lightning_synth.data.annotations import (
    ROTATION_FIELDS,
    RawAnnotations,
    parse_flag,
    pop_rotation,
    read_split_fields,
    reject_rotation_fields,
    report_label_attributes,
    report_unread_fields,
)
from lightning_synth.data.masks import compute_corners, compute_polygon_box
from lightning_synth.data.parsing import read_xml
from lightning_synth.data.record import SPLITS, Problems
from lightning_synth.data.scan import (
    CandidateNames,
    Scan,
    Sources,
    find_images,
    fold_name,
    group_by_split,
    parse_split_name,
    split_path,
)
from lightning_synth.errors import DataError

LAYOUT_DESCRIPTION = "Pascal VOC (.xml files)"
SUFFIXES = (".xml",)

_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")

# The elements that are interpreted, or that cannot affect a box, a class or a split. Any other is reported.
_ROOT_TAGS = {"object", "size", "segmented", "filename", "folder", "path", "source", "owner", "@verified"}
_OBJECT_TAGS = {
    *("name", "bndbox", "robndbox", "polygon", "difficult", "deleted", "attributes", "object", *ROTATION_FIELDS),
    *("pose", "truncated", "occluded", "part", "actions", "point", "type", "id"),
}
_KNOWN_CHILD_TAGS = {
    "object": _OBJECT_TAGS,
    "bndbox": {*_CORNER_TAGS, *ROTATION_FIELDS},
    "size": {"width", "height", "depth"},
    "attributes": {"attribute"},
}
_SINGLE_TAGS = {*_CORNER_TAGS, "size", "width", "height", "difficult", "deleted"}


def find_sources(scan: Scan) -> Sources:
    """Return each split's lists in ImageSets, and the directories of XML files that have no lists."""
    directories = [
        directory
        for directory in scan.directories
        if any(scan.compute_once(_parse_voc, f) is not None for f in scan.list_directory(directory).get_files(".xml"))
    ]
    candidates: list[tuple[str | None, Path]] = []
    listed_directories = set[Path]()
    for parent in scan.directories if directories else []:
        annotations = scan.find_path(parent, ["Annotations"])
        image_sets = scan.find_path(parent, ["ImageSets", "Main"]) or scan.find_path(parent, ["ImageSets"])
        if annotations and image_sets and (lists := _find_split_lists(scan, image_sets, annotations)):
            candidates += [(split, file) for split, files in lists.items() for file in files]
            listed_directories.update(scan.walk(annotations))
    candidates += [(scan.infer_split(path), path) for path in directories if path not in listed_directories]
    return group_by_split(candidates)


def read(scan: Scan, source: Path, split: str, image_directory: Path | None) -> list[RawAnnotations]:
    """Read `source`, which is a directory of XML files or a list in ImageSets."""
    if source.is_dir():
        directory, files = source, scan.list_files(source, ".xml")
    else:
        directory = _find_annotation_directory(scan, source)
        listed_files = _read_image_set(scan, source, directory)
        if missing_names := [name for name, file in listed_files.items() if file is None]:
            raise DataError(
                f"{source} lists {len(missing_names)} image(s) with no XML file in {directory}, such as "
                f"{missing_names[0]!r}. Restore the files, or correct the list."
            )
        files = [file for file in listed_files.values() if file]

    raw, image_names, root_fields = RawAnnotations(source), list[CandidateNames](), []
    label_by_name: dict[str, int] = {}
    for file in files:
        if (root := scan.compute_once(_parse_voc, file)) is None:
            continue
        for entry in root.iter("object"):  # This excludes `part` elements.
            if _read_flag(entry, "deleted", file):
                continue
            for name, box, polygon, extras in _read_objects(entry, file, root, scan.problems):
                raw.image_indices.append(len(image_names))
                raw.labels.append(label_by_name.setdefault(name, len(label_by_name)))
                raw.boxes.append(box)
                raw.crowd.append(_read_flag(entry, "difficult", file))
                raw.segmentations.append(polygon and [polygon])
                raw.extras.append(extras or None)
        width, height = (round(_read_number(root, f"size/{side}", file, "0")) for side in ("width", "height"))
        raw.sizes.append((width, height))
        raw.label_files.append(file)
        root_fields.append(_get_child_values(root, file))
        _check_child_elements(root.findall("size"), file, scan.problems)
        image_names.append(_get_image_names(root, file.relative_to(directory)))
        scan.mark_read(file)
    raw.class_names = list(label_by_name)
    raw.files = find_images(scan, image_names, directory, scan.infer_split(source) or split, image_directory)
    split_fields, raw.image_splits = read_split_fields(root_fields, source, scan.problems)
    for fields, label_file in zip(root_fields, raw.label_files, strict=True):
        report_unread_fields([fields], {*_ROOT_TAGS, *split_fields}, label_file or source, scan.problems)
    if source.is_dir():
        scan.problems.add_all("images with no XML file, skipped", sorted(set(scan.list_images(source)) - {*raw.files}))
    else:  # Lists such as `cat_train.txt` only repeat which images contain a class.
        suffixes = (*SPLITS, "trainval")
        scan.mark_read(source, *(source.parent / f"{name}_{end}.txt" for name in raw.class_names for end in suffixes))
    return [raw]


def _parse_voc(scan: Scan, file: Path) -> Element | None:
    """Return the file's root element, or None if it is not a VOC file."""
    root = scan.try_parse(read_xml, file, rb"<annotation\b", bool(scan.find_directories_with_image(file.name)))
    return root if root is not None and root.tag == "annotation" else None


def _find_split_lists(scan: Scan, image_sets: Path, annotations: Path) -> Sources:
    """Return the lists that are named after a split, which excludes per-class lists such as `cat_train.txt`."""
    files = scan.list_directory(image_sets).get_files(".txt")
    candidates = [(split, file) for file in files if (split := parse_split_name(file.stem))]
    scan.mark_read(*(file for _, file in candidates))
    lists, listed_files = group_by_split(candidates), set()
    for split, split_lists in list(lists.items()):
        xml_files = {xml for file in split_lists for xml in _read_image_set(scan, file, annotations).values()}
        if split == "test" and xml_files == {None}:  # VOC2012 does not publish its test labels.
            scan.problems.add("splits with no annotations, skipped", lists.pop(split)[0])
        listed_files |= xml_files
    if lists:
        unlisted_files = [file for file in scan.list_files(annotations, ".xml") if file not in listed_files]
        scan.problems.add_all("XML files in no split's list, skipped", unlisted_files)
        scan.mark_read(*unlisted_files)
    return lists


def _find_annotation_directory(scan: Scan, image_set: Path) -> Path:
    for parent in image_set.parents[:3]:
        if directory := scan.find_path(parent, ["Annotations"]):
            return directory
    raise DataError(f"{image_set} has no Annotations directory near it. Give the XML directory in `annotations`.")


def _read_image_set(scan: Scan, image_set: Path, annotations: Path) -> dict[str, Path | None]:
    """Map each line, which is an image's stem or path, to its XML file."""
    return {
        line: scan.find_path(annotations, split_path(f"{line}.xml"))
        or scan.list_directory(annotations).find_entry(Path(line.replace("\\", "/")).stem + ".xml")
        for line in scan.read_lines(image_set).values()
    }


def _get_image_names(root: Element, xml_path: Path) -> CandidateNames:
    """Prefer the XML file's name to its <filename>, which is outdated after files are renamed."""
    name = str(xml_path.with_suffix(""))
    stated = Path(root.findtext("filename", "").strip().replace("\\", "/"))
    return (name + stated.suffix, name) if fold_name(stated.stem) == fold_name(xml_path.stem) else (name, str(stated))


def _read_objects(
    entry: Element, file: Path, root: Element, problems: Problems
) -> Iterator[tuple[str, list[float], list[float], dict]]:
    """Yield the class name, box, polygon and extras of each object in one <object> element."""
    box_elements = entry.findall("bndbox")
    boxes = [_read_box(element, file) for element in box_elements]
    shapes = [_read_polygon(child, file) for child in entry if child.tag in ("polygon", "robndbox") and len(child)]
    object_polygons = [shape for shape in shapes if len(shape) >= 6]  # A polygon needs three points.
    names = [(element.text or "").strip() for element in entry.iterfind("name")]
    count = len(boxes or object_polygons)
    if not names or not all(names):
        raise DataError(f"{file} has an object with no <name>. Add its class name.")
    if not count:
        raise DataError(f"{file} has an object with no <bndbox>. Add its box.")
    if (len(set(names)) > 1 and len(names) != count) or (count > 1 and len(object_polygons) not in (0, count)):
        raise DataError(
            f"{file} has an object with different numbers of names, boxes and polygons. Write one <object> for each."
        )
    _check_child_elements([entry, *box_elements, *entry.findall("attributes")], file, problems)
    attributes = {e.findtext("name", ""): e.findtext("value", "") for e in entry.iterfind("attributes/attribute")}
    if attributes:
        report_label_attributes(attributes, file, problems)
    degrees = pop_rotation(attributes, file)
    for index in range(count):
        extras: dict[str, Any] = {"attributes": attributes} if attributes else {}
        polygon = object_polygons[index] if object_polygons else []
        if boxes and degrees and not polygon:
            polygon = compute_corners(boxes[index], degrees).ravel().tolist()
        box = boxes[index] if boxes and (object_polygons or not degrees) else compute_polygon_box(polygon)
        if boxes and object_polygons and not _read_flag(root, "segmented", file):  # Only exports need this polygon.
            extras["segmentation"], polygon = (object_polygons if count == 1 else [polygon]), []
        yield names[min(index, len(names) - 1)], box, polygon, extras


def _read_polygon(element: Element, file: Path) -> list[float]:
    """Read roLabelImg's rotated box, or points given as `x1`, `y1`, ... or as `x` and `y` in one element each."""
    if element.find("cx") is not None:
        x, y, width, height, radians = (_read_number(element, tag, file) for tag in ("cx", "cy", "w", "h", "angle"))
        if abs(radians) > 2 * math.pi + 0.01:
            raise DataError(f"{file} has {radians:g} for the <angle> of a <{element.tag}>. Write it in radians.")
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        return compute_corners(box, math.degrees(radians)).ravel().tolist()
    xs, ys = ([_read_number(child, ".", file) - 1 for child in element.iter() if child.tag[0] == axis] for axis in "xy")
    if len(xs) != len(ys) or not xs:
        raise DataError(f"{file} has a <{element.tag}> with {len(xs)} x and {len(ys)} y coordinates. Correct it.")
    return [value for point in zip(xs, ys, strict=True) for value in point]


def _read_box(element: Element, file: Path) -> list[float]:
    """Convert VOC's inclusive pixel numbers, which count from 1, to XYXY. Reversed corners stay reversed."""
    box = [_read_number(element, tag, file) for tag in _CORNER_TAGS]
    if box[0] == box[2] or box[1] == box[3]:  # An accidental click, which the conversion would turn into a pixel.
        return [0, 0, 0, 0]
    for axis in range(2):
        start = axis if box[axis] < box[axis + 2] else axis + 2
        box[start] = max(box[start] - 1, min(box[start], 0))  # Tools that count from 0 write 0.
    return box


def _check_child_elements(elements: list[Element], file: Path, problems: Problems) -> None:
    """Reject a rotation among the children of `elements`, and report the children that are not read."""
    for element in elements:
        fields = _get_child_values(element, file)
        reject_rotation_fields(fields, file)
        if not fields.keys() <= _KNOWN_CHILD_TAGS[element.tag]:
            report_unread_fields([fields], _KNOWN_CHILD_TAGS[element.tag], file, problems)


def _get_child_values(element: Element, file: Path) -> dict[str, Any]:
    """Map each XML attribute to its value, and each child's tag to the child's content."""
    children = {child.tag: list(child) or (child.text or "").strip() or child.attrib or None for child in element}
    for tag in _SINGLE_TAGS.intersection(children) if len(children) < len(element) else ():
        if len({"".join("".join(child.itertext()).split()) for child in element.iterfind(tag)}) > 1:
            raise DataError(f"{file} has a <{element.tag}> that repeats <{tag}> with another value. Write it once.")
    return {f"@{name}": value for name, value in element.attrib.items()} | children


def _read_flag(parent: Element, tag: str, file: Path) -> bool:
    text = parent.findtext(tag, "").strip()
    if (flag := parse_flag(text)) is None and text.lower() not in ("", "unspecified"):
        raise DataError(f"{file} has {text[:40]!r} for <{tag}>. Write 0 or 1.")
    return bool(flag)


def _read_number(parent: Element, path: str, file: Path, default: str = "") -> float:
    text = parent.findtext(path, "").strip() or default
    try:
        if abs(number := float(text)) < 1e9:
            return number
    except ValueError:
        pass
    raise DataError(f"{file} has {text[:40]!r} for <{path}>. Write a number of pixels there, such as 12 or 12.5.")
