"""Writer of Pascal VOC's XML files and split lists."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from lightning_synth.data.masks import to_polygon
from lightning_synth.data.record import Catalog, Record
from lightning_synth.errors import DataError

IMAGE_DIRECTORY = "JPEGImages"
_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def find_unsupported_labels(records: list[Record]) -> Iterator[tuple[str, Record]]:
    """Yield a description of the labels that VOC cannot store, with each record that has them."""
    for record in records:
        if any(any((fields or {}).get("keypoints", ())) for fields in record.extras):
            yield "keypoints", record


def write_annotations(catalog: Catalog, directory: Path, source_names: Mapping[Record, str]) -> None:
    """Write an XML file for each image, and a list file for each split."""
    if name := next(filter(_INVALID_XML_CHARACTER.search, catalog.class_names), None):
        raise DataError(f"format='voc' cannot store the class name {name!r} in XML. Rename it, or use another format.")
    (directory / "Annotations").mkdir()
    (directory / "ImageSets/Main").mkdir(parents=True)
    for split, records in catalog.splits.items():
        stems = "".join(f"{record.file.stem}\n" for record in records)
        (directory / f"ImageSets/Main/{split}.txt").write_text(stems, "utf-8")
        for record in records:
            tree = ElementTree(_build_annotation(record, catalog.class_names))
            indent(tree)
            tree.write(directory / f"Annotations/{record.file.stem}.xml")  # ASCII, which trainers read in any locale


def _build_annotation(record: Record, class_names: list[str]) -> Element:
    width, height = record.frame
    root = Element("annotation")
    _add_children(root, **{"folder": IMAGE_DIRECTORY, "filename": record.file.name})
    _add_children(SubElement(root, "size"), width=width, height=height, depth=3)
    if record.segmentations:
        _add_children(root, segmented=1)
    for row, (left, top, right, bottom) in enumerate(record.boxes.tolist()):
        entry, class_name = SubElement(root, "object"), class_names[record.labels[row]]
        _add_children(entry, name=class_name, pose="Unspecified", truncated=0, difficult=int(record.crowd[row]))
        (xmin, xmax), (ymin, ymax) = _round_to_pixels(left, right, width), _round_to_pixels(top, bottom, height)
        _add_children(SubElement(entry, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
        if record.segmentations and (points := to_polygon(record.segmentations[row], record.frame)) is not None:
            polygon = SubElement(entry, "polygon")  # the layout of Roboflow and supervision
            for index, (x, y) in enumerate(points.tolist(), 1):
                _add_children(polygon, **{f"x{index}": f"{x + 1:g}", f"y{index}": f"{y + 1:g}"})
        if attributes := record.extras and (record.extras[row] or {}).get("attributes"):
            _add_attributes(entry, attributes if isinstance(attributes, dict) else {"attributes": attributes})
    return root


def _add_attributes(entry: Element, attributes: dict[str, Any]) -> None:
    """Add an object's attributes in CVAT's layout."""
    parent = SubElement(entry, "attributes")
    for name, value in attributes.items():
        text = json.dumps(value) if isinstance(value, list | dict) else str(value)
        valid_name, valid_text = _INVALID_XML_CHARACTER.sub(" ", name), _INVALID_XML_CHARACTER.sub(" ", text)
        _add_children(SubElement(parent, "attribute"), name=valid_name, value=valid_text)


def _round_to_pixels(start: float, stop: float, image_side: int) -> tuple[int, int]:
    """Return the 1-based first and last pixel of a span. They always differ, or readers would drop the box."""
    first = max(1, min(round(start) + 1, image_side - 1))
    return first, max(round(stop), first + 1)


def _add_children(parent: Element, **texts: object) -> None:
    for tag, text in texts.items():
        SubElement(parent, tag).text = str(text)
