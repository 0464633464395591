"""Export of masks, oriented boxes, keypoints and attributes."""

import json

import numpy as np
import pytest
import yaml

from lightning_synth.data import masks, read_dataset, write_dataset
from lightning_synth.errors import DataError

TRIANGLE = [[10, 5, 30, 5, 30, 35]]
KEYPOINTS = [20, 10, 2, 0, 0, 0]


@pytest.fixture
def export(write_files, tmp_path):
    """Return a function that exports a set of files and returns the output directory."""

    def write(files, format, **options):
        write_dataset(read_dataset(write_files(files | {"a.jpg": None})), tmp_path / "out", format, **options)
        return tmp_path / "out"

    return write


def read_yolo_rows(out):
    return [list(map(float, line.split())) for line in (out / "labels/train/a.txt").read_text().splitlines()]


def make_ring_and_dot_mask():
    mask = np.zeros((50, 100), bool)
    mask[5:25, 10:30], mask[10:20, 15:25], mask[30:35, 12:14] = True, False, True
    return masks.encode_mask(mask)


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
@pytest.mark.parametrize("mask", [TRIANGLE, [[10, 5, 30, 7.5, 18.5, 35]], make_ring_and_dot_mask()])
def test_export_preserves_masks_and_adds_none(export, build_coco, get_boxes, tmp_path, format, mask):
    document = build_coco("a.jpg", segmentation=mask)
    document["annotations"].append({"image_id": 10, "category_id": 7, "bbox": [50, 5, 10, 10]})
    after, before = read_dataset(export({"c.json": document}, format)), read_dataset(tmp_path / "set")
    assert get_boxes(after) == get_boxes(before)
    (record,) = after.splits["train"]
    assert np.array_equal(masks.decode_mask(record, 0), masks.decode_mask(before.splits["train"][0], 0))
    assert masks.decode_mask(record, 1) is None


def test_yolo_never_mixes_boxes_with_polygons(export, caplog):
    out = export({"a.txt": "0 .1 .1 .3 .1 .3 .7\n0 .5 .5 .2 .2"}, "yolo")
    assert read_yolo_rows(out) == [[0, 0.1, 0.1, 0.3, 0.1, 0.3, 0.7], [0, 0.4, 0.4, 0.6, 0.4, 0.6, 0.6, 0.4, 0.6]]
    assert "1 objects have no mask" in caplog.text


@pytest.mark.parametrize(
    ("row", "config"),
    [
        ("0 .1 .4 .3 .1 .5 .4 .3 .7", {}),
        ("0 .2 .4 .2 .6 .2 .3 2 .25 .5 1", {"kpt_shape": [2, 3], "flip_idx": [1, 0], "kpt_names": {0: ["l", "r"]}}),
        ("0 .2 .4 .2 .6 .2 .3 .25 .5", {"kpt_shape": [2, 2]}),
    ],
)
def test_oriented_boxes_and_poses_return_to_yolo_through_coco(export, tmp_path, row, config):
    coco = export({"a.txt": row, "data.yaml": yaml.safe_dump({"names": ["cat"]} | config)}, "coco")
    write_dataset(read_dataset(coco), out := tmp_path / "back", "yolo")
    assert read_yolo_rows(out) == [list(map(float, row.split()))]
    assert yaml.safe_load((out / "data.yaml").read_text()).items() >= config.items()


def test_coco_keeps_keypoints_attributes_and_skeletons(export, build_coco):
    document = build_coco(
        "a.jpg", keypoints=KEYPOINTS, num_keypoints=1, attributes={"color": "red"}, segmentation=TRIANGLE
    )
    document["categories"][0] |= {"keypoints": ["nose", "tail"], "skeleton": [[1, 2]], "supercategory": "pet"}
    written = json.loads((export({"c.json": document}, "coco") / "annotations/instances_train.json").read_text())
    assert written["categories"] == document["categories"]
    assert written["annotations"][0].items() >= (document["annotations"][0] | {"id": 1}).items()


def test_voc_keeps_attributes_and_other_tools_polygons(export, build_voc):
    polygon = "<polygon><x1>11</x1><y1>6</y1><x2>31</x2><y2>6</y2><x3>31</x3><y3>36</y3></polygon>"
    attributes = "<attributes><attribute><name>color</name><value>red</value></attribute></attributes>"
    (record,) = read_dataset(export({"a.xml": build_voc(extra=polygon + attributes)}, "voc")).splits["train"]
    assert (list(record.segmentations), record.extras) == ([TRIANGLE], ({"attributes": {"color": "red"}},))


@pytest.mark.parametrize(
    ("format", "fields", "unsupported"),
    [
        ("voc", {"keypoints": KEYPOINTS}, "keypoints"),
        ("yolo", {"attributes": {"color": "red"}}, "attributes"),
        ("yolo", {"keypoints": KEYPOINTS, "segmentation": TRIANGLE}, "masks together with keypoints"),
        ("yolo", {"segmentation": [[10, 5, 15, 5, 15, 9]]}, "boxes that differ"),
    ],
)
def test_unsupported_labels_require_boxes_only(export, build_coco, get_boxes, tmp_path, format, fields, unsupported):
    files = {"c.json": build_coco("a.jpg", **fields)}
    with pytest.raises(DataError, match=f"cannot store {unsupported}.*`boxes_only`"):
        export(files, format)
    assert not (tmp_path / "out").exists()
    catalog = read_dataset(export(files, format, boxes_only=True))
    assert get_boxes(catalog) == {"train": {"a.jpg": [("cat", 10, 5, 30, 35)]}}
    assert (catalog.splits["train"][0].segmentations, catalog.splits["train"][0].extras) == ((), ())


def test_yolo_accepts_unset_attributes(export, build_coco):
    out = export({"c.json": build_coco("a.jpg", attributes={"occluded": False, "rotation": 0.0})}, "yolo")
    assert read_yolo_rows(out) == [[0, 0.2, 0.4, 0.2, 0.6]]


def test_select_keeps_extras_aligned_with_objects(write_files, build_coco):
    document = build_coco("a.jpg", bbox=[0, 0, 0, 0])
    document["annotations"] += [build_coco("a.jpg", attributes={"n": n})["annotations"][0] for n in (1, 2)]
    (record,) = read_dataset(write_files({"c.json": document, "a.jpg": None})).splits["train"]
    assert record.select(np.array([False, True])).extras == [{"attributes": {"n": 2}}]
    assert record.boxes_and_masks().extras == ()
