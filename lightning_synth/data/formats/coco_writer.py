"""Writer of COCO's instances and captions files."""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_synth.data.images import Size
from lightning_synth.data.masks import compute_corners, parse_polygons, to_rle
from lightning_synth.data.record import Catalog, Record
from lightning_synth.errors import DataError

log = logging.getLogger(__name__)

IMAGE_DIRECTORY = "images/{split}"


def find_unsupported_labels(records: list[Record]) -> Iterator[tuple[str, Record]]:
    """Yield nothing, because COCO stores every label of a record."""
    return iter(())


def write_annotations(catalog: Catalog, directory: Path, source_names: Mapping[Record, str]) -> None:
    """Write each split's JSON files. `source_names` maps each synthetic record to its source's file name."""
    (directory / "annotations").mkdir()
    categories = [
        {"id": category_id, "name": name} | catalog.class_extras.get(name, {})
        for category_id, name in zip(catalog.category_ids, catalog.class_names, strict=True)
    ]
    unmasked_count = 0
    for split, records in catalog.splits.items():
        if len({record.image_id for record in records}) < len(records):  # the labels would go to the wrong images
            raise DataError(
                f"The {split} records have repeated `image_id` values. format='coco' requires distinct ones."
            )
        images = [_build_image_entry(record, source_names) for record in records]
        header = {"info": {}, "licenses": [], "images": images}
        objects = [entry for record in records for entry in _build_object_entries(record, catalog)]
        unmasked_count += sum("segmentation_is_box" in entry for entry in objects)
        captions = [{"image_id": record.image_id, "caption": record.caption} for record in records if record.caption]
        _write_json(directory / f"annotations/instances_{split}.json", header | {"categories": categories}, objects)
        if captions:
            _write_json(directory / f"annotations/captions_{split}.json", header, captions)
    if unmasked_count:
        log.warning(
            "%d objects have no mask. Their `segmentation` is their box, and they are marked `segmentation_is_box`: "
            "do not train masks on those.",
            unmasked_count,
        )


def _build_image_entry(record: Record, source_names: Mapping[Record, str]) -> dict[str, Any]:
    width, height = record.frame
    origin = {"origin": "synthetic", "source": source_names[record]} if record in source_names else {"origin": "real"}
    return {"id": record.image_id, "file_name": record.file.name, "width": width, "height": height} | origin


def _build_object_entries(record: Record, catalog: Catalog) -> Iterator[dict[str, Any]]:
    for row, (left, top, right, bottom) in enumerate(record.boxes.tolist()):
        segmentation = record.segmentations[row] if record.segmentations else None
        entry: dict[str, Any] = {
            "image_id": record.image_id,
            "category_id": catalog.category_ids[record.labels[row]],
            "bbox": [round(value, 3) for value in (left, top, right - left, bottom - top)],
            "area": round(float(record.areas[row]), 3),
            "iscrowd": int(record.crowd[row]),
            "segmentation": _sanitize_segmentation(segmentation, record.frame),
        }
        # torchvision fails on an empty segmentation, and an all-zero mask would label the object as background.
        if not entry["segmentation"]:
            rectangle = compute_corners(record.boxes[row]).round(3).ravel().tolist()
            entry |= {"segmentation": [rectangle], "segmentation_is_box": True}
        entry |= (record.extras[row] if record.extras else None) or {}
        keypoint_names = catalog.class_extras.get(catalog.class_names[record.labels[row]], {}).get("keypoints")
        if keypoint_names or "keypoints" in entry:  # evaluators require both fields on every object of such a class
            keypoints = entry.setdefault("keypoints", [0, 0, 0] * len(keypoint_names or ()))
            entry["num_keypoints"] = int(np.count_nonzero(np.array(keypoints, float).ravel()[2::3]))
        yield entry


def _sanitize_segmentation(segmentation: Any, size: Size) -> Any:
    """Return a valid RLE or polygon list, or an empty list for a segmentation that would crash pycocotools."""
    if isinstance(segmentation, dict) and (rle := to_rle(segmentation, size)):
        return rle | {"counts": rle["counts"].decode()}
    return parse_polygons(segmentation, size)


def _write_json(file: Path, header: dict[str, Any], entries: list[dict[str, Any]]) -> None:
    annotations = [{"id": index} | entry for index, entry in enumerate(entries, 1)]  # COCOeval reads id 0 as no match
    file.write_text(json.dumps(header | {"annotations": annotations}), "ascii")
