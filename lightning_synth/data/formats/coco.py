"""The COCO reader: one JSON file per split."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Raw
from pycocotools import mask as coco_mask

from lightning_synth.data.annotations import (
    ROTATION_FIELDS,
    RawAnnotations,
    parse_flag,
    pop_rotation,
    read_split_fields,
    reject_rotation_fields,
    report_label_attributes,
    report_unread_fields,
    resolve_image_size,
)
from lightning_synth.data.images import Size
from lightning_synth.data.masks import (
    compute_corners,
    compute_polygon_box,
    compute_segmentation_box,
    is_box_mismatched,
    is_rectangle,
    parse_polygons,
    to_rle,
)
from lightning_synth.data.parsing import parse_segmentation
from lightning_synth.data.record import Problems
from lightning_synth.data.scan import Scan, Sources, find_images, group_by_split, parse_split_name
from lightning_synth.errors import DataError

LAYOUT_DESCRIPTION = "COCO (a .json file with images and annotations)"
SUFFIXES = (".json",)

_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_CONTENT_PATTERN = rb'"(images|annotations|categories)"\s*:\s*\[\s*(\{|$)'
_FILE_NAME_PATTERN = re.compile(r"(?i)^instances|(instances|annotations?|coco)[\W_]*(train|val|valid|test)?\d*$")
_EMPTY_SEGMENTATIONS = (Raw(b"[]"), Raw(b"null"))
_UNLISTED = -1

_BOX_MODE_FIELDS = ("bbox_mode", "bbox_format", "box_mode", "box_format")
_BOX_MODES = {  # The numbers are those of Detectron2's `BoxMode`.
    **dict.fromkeys(("0", "xyxy", "xyxy_abs", "pascal_voc"), "xyxy"),
    **dict.fromkeys(("1", "xywh", "xywh_abs", "coco"), "xywh"),
}

# The fields that are interpreted, or that cannot affect a box, a class or a split. Any other is reported.
_DOCUMENT_FIELDS = {"images", "annotations", "categories", "info", "licenses", "type", *_BOX_MODE_FIELDS}
_INFO_FIELDS = {"description", "url", "version", "year", "contributor", "date_created", *_BOX_MODE_FIELDS}
_IMAGE_FIELDS = {
    *("id", "file_name", "width", "height", "origin", "source", *_BOX_MODE_FIELDS, *ROTATION_FIELDS),
    *("license", "coco_url", "flickr_url", "url", "date_captured", "extra"),
}
_CLASS_EXTRAS = ("supercategory", "keypoints", "skeleton", "kpt_shape", "flip_idx")
_CATEGORY_FIELDS = {"id", "name", "color", *_CLASS_EXTRAS}
_STANDARD_FIELDS = {"id", "image_id", "category_id", "bbox", "area", "iscrowd", "segmentation", "caption"}
_OPTIONAL_FIELDS = {"attributes", "keypoints", "ignore", "segmentation_is_box", *ROTATION_FIELDS}
_ANNOTATION_FIELDS = {*_STANDARD_FIELDS, *_OPTIONAL_FIELDS, *_BOX_MODE_FIELDS, "num_keypoints", "track_id", "color"}


def find_sources(scan: Scan) -> Sources:
    """Return the COCO file of each split."""
    files = scan.list_files(scan.root, ".json")
    instance_files = [file for file in files if not file.name.startswith(_OTHER_TASK_PREFIXES)]
    sources = group_by_split((scan.infer_split(file), file) for file in instance_files or files if _is_coco(scan, file))
    for split, (first, *others) in sources.items():
        if others:
            raise DataError(f"Both {first} and {others[0]} could be the {split} split.")
    return sources


def read(scan: Scan, source: Path, split: str, image_directory: Path | None) -> list[RawAnnotations]:
    """Read the COCO file `source`."""
    document = scan.read_json(source)
    scan.mark_read(source)
    try:
        return [_read_document(scan, document, source, split, image_directory)]
    except DataError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise DataError(f"{source} is not valid COCO ({cause}). Correct it, or export it again.") from error


def _is_coco(scan: Scan, file: Path) -> bool:
    has_coco_name = bool(parse_split_name(file.stem) or _FILE_NAME_PATTERN.search(file.stem))
    document = scan.try_parse(scan.read_json, file, _CONTENT_PATTERN, has_coco_name)
    return isinstance(document, dict) and len(document.keys() & {"images", "annotations", "categories"}) > 1


def _read_document(scan: Scan, document: Any, source: Path, split: str, directory: Path | None) -> RawAnnotations:
    images, objects, problems = document["images"], document.get("annotations") or [], scan.problems
    if "annotations" not in document:
        problems.add("files that list images but no annotations", source)
    image_index_by_id = _index_by_id(images, "image", source)
    image_indices = [image_index_by_id.get(entry["image_id"], _UNLISTED) for entry in objects]
    if unlisted_count := image_indices.count(_UNLISTED):
        example = f"image {objects[image_indices.index(_UNLISTED)]['image_id']!r} in {source}"
        problems.add("annotations of unlisted images, dropped", example, unlisted_count)
        objects = [entry for entry, index in zip(objects, image_indices, strict=True) if index != _UNLISTED]
        image_indices = [index for index in image_indices if index != _UNLISTED]

    category_ids = [entry["category_id"] for entry in objects]
    used_ids = set(category_ids)
    categories = _remove_placeholder_category(document["categories"], used_ids)
    label_by_id = _index_by_id(categories, "category", source)
    if unknown_ids := used_ids - label_by_id.keys():
        raise DataError(f"{source} uses the category id {unknown_ids.pop()!r} but does not declare it. Add it.")

    captions, image_ids = _read_captions(scan, source), [_normalize_id(image["id"]) for image in images]
    split_fields, image_splits = read_split_fields(images, source, problems)
    raw = RawAnnotations(
        source,
        class_names=["" if category["name"] is None else str(category["name"]) for category in categories],
        category_ids=[id_ if isinstance(id_ := category["id"], str) else int(id_) for category in categories],
        files=find_images(scan, [(str(image["file_name"]),) for image in images], source, split, directory),
        image_ids=[int(id_) if id_.isdecimal() and len(id_) < 19 else None for id_ in image_ids],
        sizes=[_get_stated_size(image) for image in images],
        captions=list(map(captions.get, image_ids)),
        image_splits=image_splits,
        image_indices=image_indices,
        labels=[label_by_id[id_] for id_ in category_ids],
        crowd=np.array([float(entry.get("iscrowd") or 0) for entry in objects]) != 0,
        areas=np.array([float(entry.get("area") or 0) for entry in objects]),
        segmentations=[None if (s := entry.get("segmentation")) in _EMPTY_SEGMENTATIONS else s for entry in objects],
        class_extras={
            label: {name: category[name] for name in _CLASS_EXTRAS if name in category}
            for label, category in enumerate(categories)
        },
    )
    image_fields, object_fields = set().union(*images), set().union(*objects)
    if not image_fields.isdisjoint({"origin", *ROTATION_FIELDS}):
        for file, image in zip(raw.files, images, strict=True):
            reject_rotation_fields(image, source)
            if image.get("origin") == "synthetic" and "source" in image:
                raw.synthetic.add(file)
    _read_boxes(raw, document, objects, has_box_modes=not (image_fields | object_fields).isdisjoint(_BOX_MODE_FIELDS))
    if object_fields & _OPTIONAL_FIELDS:
        raw.extras = [_read_optional_fields(raw, index, entry, problems) for index, entry in enumerate(objects)]
    problems.add_all(
        "boxes far from their own polygons, kept (where `bbox` is null, the polygon gives the box)",
        [raw.files[raw.image_indices[index]] for index in _find_mismatched_boxes(raw)],
    )
    report_unread_fields([document], _DOCUMENT_FIELDS, source, problems)
    report_unread_fields([_get_info(document)], _INFO_FIELDS, source, problems)
    report_unread_fields(images, {*_IMAGE_FIELDS, *split_fields}, source, problems)
    if "extra" in image_fields:  # Roboflow stores the original file name there.
        extras = [extra if isinstance(extra := image.get("extra"), dict) else {"extra": extra} for image in images]
        report_unread_fields(extras, {"name"}, source, problems)
    report_unread_fields(categories, _CATEGORY_FIELDS, source, problems)
    if object_fields - _ANNOTATION_FIELDS:
        report_unread_fields(objects, _ANNOTATION_FIELDS, source, problems)
    return raw


def _read_boxes(raw: RawAnnotations, document: Any, objects: list[dict[str, Any]], has_box_modes: bool) -> None:
    """Set `raw.boxes`. An annotation's box mode overrides its image's, which overrides the document's."""
    boxes = [entry.get("bbox") or _compute_mask_box(raw, index) for index, entry in enumerate(objects)]
    if set(map(len, boxes)) - {4}:
        invalid_box = next(box for box in boxes if len(box) != 4)
        raise ValueError(f"a bbox is {invalid_box!r}, not [x, y, width, height]")
    raw.boxes = np.array(boxes, float).reshape(len(boxes), 4)
    default_mode = _get_box_mode(document) or _get_box_mode(_get_info(document)) or "xywh"
    if has_box_modes or default_mode == "xyxy":
        image_modes = [_get_box_mode(image) or default_mode for image in document["images"]]
        for box, entry, image_index in zip(raw.boxes, objects, raw.image_indices, strict=True):
            if entry.get("bbox") and (_get_box_mode(entry) or image_modes[image_index]) == "xyxy":
                box[2:] -= box[:2]
    _reject_undeclared_corners(raw)
    raw.boxes[:, 2:] += raw.boxes[:, :2]


def _get_info(document: Any) -> dict[str, Any]:
    return document["info"] if isinstance(document.get("info"), dict) else {}


def _get_box_mode(fields: Mapping[str, Any]) -> str | None:
    for name in _BOX_MODE_FIELDS:
        if (value := fields.get(name)) is not None:
            if mode := _BOX_MODES.get(_normalize_id(value).lower().removeprefix("boxmode.")):
                return mode
            raise ValueError(f"`{name}` is {value!r}, but only 'xywh' and 'xyxy' in pixels are supported")
    return None


def _reject_undeclared_corners(raw: RawAnnotations) -> None:
    """Raise `ValueError` if the stated areas show that the XYWH boxes are in fact XYXY."""
    boxes, areas = raw.boxes[:1000], raw.areas[:1000]
    matches_xyxy = np.isclose((boxes[:, 2:] - boxes[:, :2]).prod(1), areas, rtol=0.001) & (areas > 0)
    matches_xywh = np.isclose(boxes[:, 2:].prod(1), areas, rtol=0.001)
    if matches_xyxy.all() and not matches_xywh.all() and not any(raw.segmentations):
        raise ValueError("by their areas, the boxes are two corners, not [x, y, width, height]")


def _read_optional_fields(
    raw: RawAnnotations, index: int, entry: dict[str, Any], problems: Problems
) -> dict[str, Any] | None:
    """Apply the fields that affect box `index`, and return those that only an export needs."""
    reject_rotation_fields(entry, raw.source)
    if (is_ignored := parse_flag(entry.get("ignore") or 0)) is None:
        report_unread_fields([{"ignore": entry["ignore"]}], (), raw.source, problems)
    elif is_ignored:
        raw.crowd[index] = True
    if entry.get("segmentation_is_box"):
        raw.segmentations[index] = None
    extras = {name: entry[name] for name in ("attributes", "keypoints") if entry.get(name)}
    if "keypoints" in extras:
        if len(values := np.array(extras["keypoints"], float).ravel().tolist()) % 3:
            raise ValueError("`keypoints` does not contain x, y and visibility for each point")
        extras["keypoints"] = [int(value) if value.is_integer() else value for value in values]
    if isinstance(attributes := extras.get("attributes"), dict):
        report_label_attributes(attributes, raw.source, problems)
        if degrees := pop_rotation(attributes, raw.source):
            _rotate_box(raw, index, degrees)
    elif attributes:
        report_unread_fields([{"attributes": attributes}], (), raw.source, problems)
    return extras or None


def _rotate_box(raw: RawAnnotations, index: int, degrees: float) -> None:
    """Apply CVAT's rotation. It stores a rectangle unrotated, but may store the box of a mask already rotated."""
    box, size = raw.boxes[index], _get_image_size(raw, index)
    segmentation, rotated = parse_segmentation(raw.segmentations[index]), compute_corners(box, degrees)
    parts, mask_box = parse_polygons(segmentation, size), compute_segmentation_box(segmentation, size)
    if mask_box is None or (len(parts) == 1 and is_rectangle(parts[0]) and np.allclose(mask_box, box, atol=1)):
        raw.boxes[index], raw.segmentations[index] = compute_polygon_box(rotated), [rotated.ravel().tolist()]
    else:
        candidates = (box, compute_polygon_box(rotated))
        raw.boxes[index] = min(candidates, key=lambda candidate: np.abs(np.subtract(candidate, mask_box)).sum())


def _normalize_id(id_: Any) -> str:
    """Convert 7, 7.0 and "7" to the same string."""
    return str(int(id_) if isinstance(id_, float) and id_.is_integer() else id_)


def _index_by_id(entries: list[dict], entry_type: str, source: Path) -> dict[Any, int]:
    """Map each entry's id, as a string and as a number, to the entry's index."""
    indices: dict[Any, int] = {}
    for index, entry in enumerate(entries):
        id_ = _normalize_id(entry["id"])
        if id_ in indices:
            raise DataError(f"{source} uses the {entry_type} id {id_!r} twice. Give each {entry_type} a unique id.")
        indices[id_] = indices[entry["id"]] = index
        if id_.isdecimal():
            indices.setdefault(int(id_), index)
    return indices


def _remove_placeholder_category(categories: list[dict], used_ids: set) -> list[dict]:
    """Remove the unused parent category that Roboflow names after the project."""
    parent_names = {category.get("supercategory") for category in categories}
    used_ids = set(map(_normalize_id, used_ids))
    return [
        category
        for category in categories
        if _normalize_id(category["id"]) in used_ids
        or category.get("supercategory") != "none"
        or category["name"] not in parent_names
    ]


def _get_stated_size(image: dict) -> Size:
    return round(float(image.get("width") or 0)), round(float(image.get("height") or 0))


def _get_image_size(raw: RawAnnotations, box_index: int) -> Size:
    image_index = raw.image_indices[box_index]
    return resolve_image_size(raw.files[image_index], raw.sizes[image_index], raw.source)


def _compute_mask_box(raw: RawAnnotations, index: int) -> list[float]:
    """Return the XYWH box around the segmentation of object `index`."""
    rle = to_rle(parse_segmentation(raw.segmentations[index]), _get_image_size(raw, index))
    return coco_mask.toBbox(rle).tolist() if rle else [0, 0, 0, 0]


def _find_mismatched_boxes(raw: RawAnnotations) -> list[int]:
    """Return the boxes that are far from their polygons.

    A faulty converter affects a whole file, so all boxes are checked only if a sample of 200 contains a mismatch.
    """

    def is_mismatched(index: int) -> bool:
        if not isinstance(polygons := parse_segmentation(raw.segmentations[index]), list):
            return False
        parts = parse_polygons(polygons, raw.sizes[raw.image_indices[index]])
        return bool(parts) and is_box_mismatched(raw.boxes[index], compute_polygon_box(np.concatenate(parts)))

    indices = range(len(raw.image_indices) if any(raw.segmentations) else 0)
    return list(filter(is_mismatched, indices)) if any(map(is_mismatched, indices[:: len(indices) // 200 + 1])) else []


def _read_captions(scan: Scan, source: Path) -> dict[str, str]:
    """Map each image id to its first caption, from the captions file next to the instances file `source`."""
    file = scan.list_directory(source.parent).find_entry(source.name.replace("instances", "captions"))
    if file is None or "instances" not in source.name:
        return {}
    scan.mark_read(file)
    try:
        entries = scan.read_json(file)["annotations"]
        return {_normalize_id(entry["image_id"]): entry["caption"].strip() for entry in reversed(entries)}
    except (LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{file} is not a COCO captions file ({error!r}). Correct it, or rename it.") from error
