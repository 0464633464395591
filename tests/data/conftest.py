import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write_files(tmp_path):
    """Write {path: content} below a root directory and return the root. None is a 100x50 image, and a dict is JSON."""

    def write(files, root="set"):
        for name, content in files.items():
            path = tmp_path / root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                Image.new("RGB", (100, 50), "gray").save(path)
            elif isinstance(content, bytes):
                path.write_bytes(content)
            else:
                path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return tmp_path / root

    return write


@pytest.fixture
def build_coco():
    """Build a COCO document with one cat per image. Keyword arguments override annotation fields."""

    def build_document(*names, categories=((3, "cat"), (7, "dog")), **changes):
        ids = range(10, 10 + len(names))
        cat = {"category_id": 3, "bbox": [10, 5, 20, 30]} | changes
        return {
            "images": [{"id": i, "file_name": n, "width": 100, "height": 50} for i, n in zip(ids, names, strict=True)],
            "annotations": [{"id": i, "image_id": i} | cat for i in ids],
            "categories": [{"id": i, "name": name} for i, name in categories],
        }

    return build_document


@pytest.fixture
def build_voc():
    """Build a VOC file with the same cat as `build_coco`."""

    def build_document(name="cat", box=(11, 6, 30, 35), size=(100, 50), filename="a.jpg", extra=""):
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
        return (
            f"<annotation><filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height>"
            f"</size><object>{extra}<name>{name}</name><bndbox>{corners}</bndbox></object></annotation>"
        )

    return build_document


@pytest.fixture
def get_boxes():
    """Convert a catalog to {split: {file name: [(class, *box)]}}."""

    def flatten(catalog):
        def list_objects(record):
            boxes = record.boxes.astype(float).round(2).tolist()
            return [(catalog.class_names[label], *box) for label, box in zip(record.labels, boxes, strict=True)]

        return {split: {r.file.name: list_objects(r) for r in records} for split, records in catalog.splits.items()}

    return flatten


@pytest.fixture
def save_rotated_image():
    """Save a 100x50 image with a white box at (10, 5, 30, 35), stored rotated with EXIF orientation 6."""

    def save(path: Path):
        pixels = np.zeros((50, 100, 3), np.uint8)
        pixels[5:35, 10:30] = 255
        exif = Image.Exif()
        exif[0x0112] = 6
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rot90(pixels)).save(path, exif=exif)
        return pixels

    return save
