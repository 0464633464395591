import cProfile
import json
import os
import pstats
import random
import re
import subprocess
import sys

import pytest

from lightning_synth.data import describe, masks, read_dataset, summarise
from lightning_synth.errors import DataError


@pytest.mark.parametrize(
    ("name", "format", "counts"),
    [
        ("tiny_coco", "coco", {"train": (50, 465), "val": (50, 377)}),
        ("bccd", "voc", {"train": (205, 2804), "val": (87, 1137), "test": (72, 945)}),
        ("grocery_fruit", "folders", {"train": (240, 0), "test": (72, 0)}),
        ("roboflow_coco_chess", "coco", {"train": (7, 38), "val": (3, 34), "test": (2, 1)}),
        ("roboflow_yolo_potato", "yolo", {"train": (12, 20), "val": (4, 7), "test": (4, 6)}),
        ("cvat_coco_car_interior", "coco", {"train": (6, 28)}),
        ("labelstudio_coco_supplies", "coco", {"train": (11, 11)}),
        ("labelimg_voc_cards", "voc", {"train": (10, 17), "test": (4, 6)}),
    ],
)
def test_reads_real_export(shared_data, name, format, counts):
    catalog = read_dataset(shared_data / name)
    summary = summarise(catalog)
    assert summary["format"] == format
    assert {split: (entry["images"], entry["boxes"]) for split, entry in summary["splits"].items()} == counts
    assert all(records[-1].load().mode == "RGB" for records in catalog.splits.values())


def test_summary_and_description_count_images_and_boxes(write_files, build_coco):
    document = build_coco("a.jpg", "b.jpg")
    document["annotations"][1] |= {"category_id": 7, "iscrowd": 1}
    catalog = read_dataset(write_files({"c.json": document, "a.jpg": None, "b.jpg": None}))
    train = {"images": 2, "boxes": 1, "classes": ["cat"]}
    assert json.loads(json.dumps(summarise(catalog))) == {"format": "coco", "splits": {"train": train}, "problems": []}
    assert re.search(r"(?s)Images +2\n.*small .*? 1\n.*Crowd or difficult +1\n.*cat +1\n.*used: dog", describe(catalog))


@pytest.mark.parametrize("subdirectory", [".", "absent"])
def test_missing_data_set_error_lists_the_layouts(write_files, subdirectory):
    with pytest.raises(DataError, match=r"COCO .*VOC .*YOLO .*class directories"):
        read_dataset(write_files({"images/a.jpg": None, "labels/a.csv": ""}) / subdirectory)


def test_two_matching_formats_require_format_argument(write_files, build_coco, build_voc):
    root = write_files({"c.json": build_coco("a.jpg"), "a.xml": build_voc("lynx"), "a.jpg": None})
    with pytest.raises(DataError, match=r"coco or as voc\. Choose one with `format`"):
        read_dataset(root)
    assert read_dataset(root, format="voc").class_names == ["lynx"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"format": "csv"},
        {"annotations": "c.json"},
        {"annotations": {"dev": "c.json"}},
        {"images": {"train": "nowhere"}},
    ],
)
def test_invalid_argument_is_named(write_files, build_coco, arguments):
    with pytest.raises(DataError, match=f"`{next(iter(arguments))}`"):
        read_dataset(write_files({"c.json": build_coco("a.jpg"), "a.jpg": None}), **arguments)


def test_truncated_file_is_named(write_files):
    with pytest.raises(DataError, match=r"c\.json is not valid JSON"):
        read_dataset(write_files({"c.json": '{"images": ['}))


def test_yaml_tags_are_not_executed(write_files, tmp_path):
    config = f"names: [cat]\ndownload: !!python/object/apply:os.mkdir ['{tmp_path}/ran']"
    assert read_dataset(write_files({"data.yaml": config, "a.jpg": None, "a.txt": "0 .5 .5 1 1"})).class_names == [
        "cat"
    ]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["c.json", "a.xml", "a.txt", "data.yaml", "train.txt"])
def test_mutated_file_loads_or_raises_data_error(write_files, build_coco, build_voc, name):
    yolo = {"a.txt": "0 .2 .4 .2 .6\n1 .1 .1 .3 .1 .3 .7", "train.txt": "./a.jpg"}
    yolo["data.yaml"] = "path: .\ntrain: train.txt\nnames: {0: a, 1: b}"
    document = build_coco("a.jpg", area=9, iscrowd=0, segmentation=[[10, 5, 30, 5, 30, 35]])
    others = {"c.json": json.dumps(document), "a.xml": build_voc()}
    files = yolo if name in yolo else {name: others[name]}
    root, rng = write_files(files | {"a.jpg": None}), random.Random(0)
    replacements = [
        "",
        "null",
        "true",
        "[]",
        "[[1]]",
        "{}",
        '""',
        '"x"',
        "-1",
        "0",
        "1e999",
        "NaN",
        "9" * 400,
        "\0",
        "..",
        "é",
    ]
    for _ in range(120):
        tokens = re.findall(r'(?s)"[^"]*"|\[[^[{]*?\]|[\w.]+|.', files[name])
        for _ in range(rng.randint(1, 2)):
            tokens[rng.choice([i for i, token in enumerate(tokens) if token not in " ,:</>"])] = rng.choice(
                replacements
            )
        (root / name).write_bytes("".join(tokens).encode())
        try:
            catalog = read_dataset(root)
        except DataError as error:
            assert "\n" not in str(error)  # noqa: PT017
            continue
        describe(catalog)
        for record in catalog.splits["train"]:
            assert ((record.boxes >= 0) & (record.boxes <= record.size * 2)).all()
            assert (record.boxes[:, 2:] > record.boxes[:, :2]).all()
            for index in range(len(record.boxes)):
                masks.decode_mask(record, index)


def test_inspect_escapes_names_that_stdout_cannot_encode(write_files, build_voc, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    command = [
        sys.executable,
        "-m",
        "lightning_synth",
        "inspect",
        write_files({"a.xml": build_voc("猫"), "a.jpg": None}),
    ]
    assert rb"\u732b" in subprocess.check_output(command)


def test_reading_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, lightning_synth.data; sys.exit('torch' in sys.modules)"], check=True
    )


def test_inspect_exits_quietly_on_a_closed_pipe(write_files, build_voc):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "lightning_synth", "inspect", write_files({"a.xml": build_voc(), "a.jpg": None})]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.fixture(params=["coco", "voc", "yolo", "folders"])
def write_single_image_dataset(request, write_files, build_coco, build_voc):
    """Write a data set in each format with one annotated image, and return its root."""
    return lambda name, content=None: write_files(
        {
            "coco": {"c.json": build_coco(name), name: content},
            "voc": {"a.xml": build_voc(), name: content},
            "yolo": {"labels/a.txt": "0 .5 .5 .2 .2", f"images/{name}": content},
            "folders": {f"cat/{name}": content, "dog/b.jpg": None},
        }[request.param]
    )


@pytest.mark.parametrize("image_type", ["HEIC", "DNG"])
def test_labeled_image_of_an_unsupported_type_is_rejected(write_single_image_dataset, image_type):
    with pytest.raises(DataError, match=f"is a {image_type} image"):
        read_dataset(write_single_image_dataset(f"a.{image_type}", b"image"))


def test_unrelated_malformed_files_are_skipped(write_single_image_dataset, write_files, get_boxes):
    expected = get_boxes(read_dataset(write_single_image_dataset("a.jpg")))
    log = '{"loss": 1, "images": 8}\n{"loss": 0}\n'
    root = write_files({"train_log.json": log, "empty.json": "", "notes.xml": "", "ci.yaml": "a: 1\n---\nb: {{"})
    assert get_boxes(read_dataset(root)) == expected


def test_empty_annotation_file_is_rejected(write_files, build_coco):
    with pytest.raises(DataError, match=r"val\.json is not valid JSON"):
        read_dataset(write_files({"train.json": build_coco("a.jpg"), "a.jpg": None, "val.json": ""}))


@pytest.mark.parametrize(
    "templates",
    [
        ["xml/{}/a.xml", "frames/{}/a.jpg"],
        ["{}/xml/a.xml", "{}/frames/a.jpg"],
        ["{}/labels/a.txt", "{}/images/a.jpg", "{}/classes.txt"],
    ],
)
def test_call_count_is_linear_in_clips_that_share_frame_names(write_files, build_voc, templates):
    file_contents = {"a.xml": build_voc(), "a.jpg": None, "a.txt": "0 .5 .5 .2 .2", "classes.txt": "cat"}
    call_counts = []
    for clip_count in (20, 80):
        names = [template.format(f"clip{clip}") for clip in range(clip_count) for template in templates]
        root = write_files({name: file_contents[name.split("/")[-1]] for name in names}, str(clip_count))
        with cProfile.Profile() as profile:
            records = read_dataset(root).splits["train"]
        assert len({record.file for record in records}) == clip_count
        call_counts.append(pstats.Stats(profile).total_calls)
    assert call_counts[1] < 5 * call_counts[0]
