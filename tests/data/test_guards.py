"""Oversized and resource-exhausting files are handled in a process with limited memory and CPU time."""

import json
import os
import struct
import subprocess
import sys
import zlib

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a memory limit")

LIMITED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (768 << 20, 768 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
from lightning_synth.data import describe, masks, read_dataset
from lightning_synth.errors import DataError
try:
    catalog = read_dataset(sys.argv[1])
    describe(catalog)
    (record,) = catalog.splits["train"]
    record.load()
    print("masks:", [masks.decode_mask(record, index) for index in range(len(record.boxes))])
except DataError as error:
    print(error)
"""
YOLO = {"a.jpg": None, "a.txt": "0 .5 .5 1 1", "data.yaml": "names: [cat]"}
ENTITIES = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
ALIASES = "a0: &a0 [cat]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(12))


def read_with_limits(root):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each of its threads reserves memory
    command = [sys.executable, "-c", LIMITED_SCRIPT, root]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout


def build_png(side):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0), b"IDAT" + zlib.compress(bytes(999))]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + zlib.crc32(c).to_bytes(4) for c in chunks
    )


@pytest.mark.parametrize(("name", "megabytes"), {"c.json": 2048, "a.txt": 64, "a.xml": 4, "data.yaml": 1}.items())
def test_file_above_the_size_limit_is_rejected(write_files, name, megabytes):
    root = write_files(YOLO | {name: YOLO.get(name, "")})
    os.truncate(root / name, (megabytes << 20) + 1)
    assert f"{name} is larger than {megabytes} MB" in read_with_limits(root)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({"c.json": "[" * 10**7}, "nested", id="deep JSON"),
        pytest.param({"c.json": '{"annotations": [{"segmentation": ' + "[" * 10**7}, "nested", id="deep polygon"),
        pytest.param({"data.yaml": "names: " + "[" * 10**6}, "nested", id="deep YAML"),
        pytest.param({"a.xml": "<annotation>" * 10**5 + "</annotation>" * 10**5, "a.jpg": None}, "[]", id="deep XML"),
        pytest.param({"a/" * 20 + "a.txt": ""}, "more than 16 directories deep", id="deep directories"),
        pytest.param({"a.xml": f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><a>&e10;</a>'}, "Entities", id="entities"),
        pytest.param(YOLO | {"data.yaml": ALIASES + "train: *a12\nnames: *a12"}, "not a list of names", id="aliases"),
        pytest.param(YOLO | {"a.jpg": build_png(50_000)}, "more than 80,000,000 pixels", id="pixels"),
    ],
)
def test_resource_exhausting_file_is_bounded(write_files, files, expected):
    assert expected in read_with_limits(write_files(files))


def test_image_above_the_pixel_limit_is_rejected(write_files, build_coco):
    assert "more than 80,000,000 pixels" in read_with_limits(
        write_files({"c.json": build_coco("a.png"), "a.png": build_png(9_000)})
    )


def test_stated_size_above_the_pixel_limit_is_rejected(write_files, build_coco):
    text = json.dumps(build_coco("a.jpg", bbox=None, segmentation=[[0, 0, 9, 0, 9, 9]])).replace(": 50", ": 2000000000")
    assert "more than 80,000,000 pixels" in read_with_limits(write_files({"c.json": text, "a.jpg": None}))


def test_oversized_segmentations_decode_to_none(write_files, build_coco):
    document = build_coco("a.jpg")
    segmentations = [
        [[0, 0, 1e9, 0, 1e9, 1e9]],
        [[0, 0, 100, 50] * 20_000],
        {"size": [10**6, 10**6], "counts": [0, 10**12]},
    ]
    document["annotations"] = [document["annotations"][0] | {"segmentation": mask} for mask in segmentations]
    assert read_with_limits(write_files({"c.json": document, "a.jpg": None})) == "masks: [None, None, None]\n"
