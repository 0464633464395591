import json

import pytest

from lightning_synth.data import masks, read_dataset
from lightning_synth.errors import DataError

CAT = [("cat", 10, 5, 30, 35)]


@pytest.mark.parametrize("name", ["a.jpg", "A.JPG", "images/a.jpg", r"images\a.jpg", r"C:\old\a.jpg", "../../x/a.jpg"])
def test_resolves_file_names_from_any_machine(write_files, build_coco, get_boxes, name):
    catalog = read_dataset(write_files({"result.json": build_coco(name), "images/a.jpg": None, "masks/a.jpg": None}))
    assert get_boxes(catalog) == {"train": {"a.jpg": CAT}}
    assert catalog.splits["train"][0].file.parent.name == "images"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_missing_fields_and_numbers_as_strings(write_files, build_coco, get_boxes, encoding):
    document = build_coco("a.jpg", category_id="3", image_id="x", bbox=["10", 5, 20, 30], iscrowd="0", segmentation=[])
    document["images"] = [{"id": "x", "file_name": "a.jpg"}, {"id": 4, "file_name": "b.jpg"}]
    catalog = read_dataset(write_files({"c.json": json.dumps(document).encode(encoding), "a.jpg": None, "b.jpg": None}))
    assert get_boxes(catalog) == {"train": {"a.jpg": CAT, "b.jpg": []}}
    first, second = catalog.splits["train"]
    assert (first.size, first.areas.tolist(), first.crowd.tolist()) == ((100, 50), [600], [False])
    assert (first.image_id, second.image_id, first.segmentations) == (5, 4, ())
    assert (catalog.class_names, catalog.category_ids, catalog.problems) == (["cat", "dog"], [3, 7], [])


def test_matches_ids_and_rle_counts_of_any_numeric_type(write_files, build_coco):
    document = build_coco("a.jpg", segmentation={"size": ["50", "100"], "counts": ["0", "100", "4900"]})
    document["images"][0]["id"] = 10.0
    captions = {"annotations": [{"image_id": "10", "caption": "A cat"}]}
    root = write_files({"instances.json": document, "captions.json": captions, "a.jpg": None})
    (record,) = read_dataset(root).splits["train"]
    assert (record.image_id, record.caption, masks.decode_mask(record, 0).sum()) == (10, "A cat", 100)


def test_repairs_are_counted(write_files, build_coco, get_boxes):
    document = build_coco("a.jpg", bbox=[-2, 5, 200, 30])
    cat = {"image_id": 10, "category_id": 3}
    document["annotations"] += [
        cat | {"bbox": [5, 5, 0, 9]},
        cat | {"bbox": [200, 5, 9, 9]},
        cat | {"bbox": [5, 5, float("inf"), 9]},
        cat | {"segmentation": [[10, 5, 30, 5, 30, 35, 10, 35]]},
        cat | {"image_id": 99, "bbox": [1, 1, 1, 1]},
    ]
    catalog = read_dataset(write_files({"c.json": document, "a.jpg": None}))
    assert get_boxes(catalog)["train"]["a.jpg"] == [("cat", 0, 5, 100, 35), *CAT]
    assert [line.partition(" (")[0] for line in catalog.problems] == [
        "annotations of unlisted images, dropped: 1",
        "boxes clipped to their image: 1",
        "boxes with no area inside their image, dropped: 3",
    ]


def test_classes_are_matched_by_name_across_splits(write_files, build_coco, get_boxes):
    val = build_coco("a.jpg", categories=[(3, "bird"), (0, "cat")])
    files = {"train/c.json": build_coco("a.jpg"), "train/a.jpg": None, "valid/c.json": val, "valid/a.jpg": None}
    catalog = read_dataset(write_files(files))
    assert (catalog.class_names, catalog.category_ids) == (["cat", "dog", "bird"], [3, 7, 8])
    assert get_boxes(catalog) == {"train": {"a.jpg": CAT}, "val": {"a.jpg": [("bird", 10, 5, 30, 35)]}}
    assert catalog.splits["val"][0].file.parent.name == "valid"


def test_image_is_never_resolved_in_another_split(write_files, build_coco):
    root = write_files({"train.json": build_coco("a.jpg"), "val.json": build_coco("a.jpg"), "train/a.jpg": None})
    with pytest.raises(DataError, match=r"val\.json annotates 1 image.*'a\.jpg'.*`images`"):
        read_dataset(root)


def test_explicit_paths_resolve_an_ambiguous_layout(write_files, build_coco):
    root = write_files(
        {
            "x.json": build_coco("a.jpg"),
            "y.json": build_coco("b.jpg"),
            "p/a.jpg": None,
            "q/a.jpg": None,
            "q/b.jpg": None,
        }
    )
    with pytest.raises(DataError, match=r"x\.json and .*y\.json.*`annotations`"):
        read_dataset(root)
    with pytest.raises(DataError, match="Choose one with `images`"):
        read_dataset(root, annotations={"train": "x.json"})
    catalog = read_dataset(root, annotations={"valid": ["x.json", root / "y.json"]}, images={"val": "q"})
    assert [(r.file, r.image_id) for r in catalog.splits["val"]] == [(root / "q/a.jpg", 10), (root / "q/b.jpg", 11)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"category_id": 9}, "category id 9 but does not declare"),
        ({"categories": [(3, None)]}, "empty name"),
        ({"iscrowd": [1]}, "not valid COCO"),
        ({"bbox": [1, 2, 3]}, r"not \[x, y, width, height\]"),
        ({"categories": [(3, "cat"), ("3", "dog")]}, "category id '3' twice"),
    ],
)
def test_invalid_annotation_is_rejected(write_files, build_coco, changes, cause):
    with pytest.raises(DataError, match=rf"c\.json .*{cause}"):
        read_dataset(write_files({"c.json": build_coco("a.jpg", **changes), "a.jpg": None}))


def test_reads_real_coco(shared_data):
    catalog = read_dataset(shared_data / "tiny_coco")
    record = catalog.splits["train"][0]
    assert (len(catalog.class_names), catalog.category_ids[-1], catalog.problems) == (80, 90, [])
    assert record.image_id == int(record.file.stem)
    assert record.caption == "A man with a red helmet on a small moped on a dirt road."


def test_roboflow_placeholder_category_is_removed(shared_data):
    assert read_dataset(shared_data / "roboflow_coco_chess").class_names[0] == "bishop"


def test_boxes_far_from_their_polygons_are_reported(shared_data):
    assert "far from their own polygons" in read_dataset(shared_data / "cvat_coco_car_interior").problems[0]


@pytest.mark.parametrize("segmentation", [[], [[10, 5, 30, 5, 30, 35, 10, 35]]])
def test_cvat_rotation_is_applied(write_files, build_coco, get_boxes, segmentation):
    document = build_coco("a.jpg", attributes={"rotation": 90, "occluded": True}, segmentation=segmentation)
    catalog = read_dataset(write_files({"c.json": document, "a.jpg": None}))
    assert get_boxes(catalog) == {"train": {"a.jpg": [("cat", 5, 10, 35, 30)]}}
    assert catalog.splits["train"][0].extras == ({"attributes": {"occluded": True}},)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bbox": [0.1, 0.25, 0.3, 0.5]}, "relative coordinates"),
        ({"bbox": [10, 5, 30, 35], "area": 600}, "two corners"),
        ({"bbox_mode": 3}, "bbox_mode"),
        ({"angle": 0.5}, "`angle`"),
        ({"rotation": "30"}, "`rotation`"),
        ({"attributes": {"theta": 30}}, "`theta`"),
        ({"rbox": [20, 20, 20, 30, 1]}, "`rbox`"),
        ({"keypoints": [1, 2]}, "`keypoints`"),
    ],
)
def test_ambiguous_field_is_rejected(write_files, build_coco, changes, cause):
    with pytest.raises(DataError, match=rf"c\.json .*{cause}"):
        read_dataset(write_files({"c.json": build_coco("a.jpg", **changes), "a.jpg": None}))


def test_zero_rotation_is_accepted_and_ignore_marks_a_crowd(write_files, build_coco, get_boxes):
    document = build_coco("a.jpg", angle=0, bbox_mode=1, ignore=1, attributes={"rotation": 0.0, "angle": "front"})
    catalog = read_dataset(write_files({"c.json": document, "a.jpg": None}))
    assert (get_boxes(catalog), catalog.splits["train"][0].crowd.all()) == ({"train": {"a.jpg": CAT}}, True)


def test_upright_boxes_with_the_stored_image_size_are_rejected(write_files, build_coco, save_rotated_image):
    document = build_coco("a.jpg", bbox=[40, 5, 50, 30])
    document["images"][0] |= {"width": 50, "height": 100}
    save_rotated_image((root := write_files({"c.json": document})) / "a.jpg")
    with pytest.raises(DataError, match=r"a\.jpg as 50x100, but a box fits only 100x50.*EXIF"):
        read_dataset(root)


def test_literal_path_is_not_replaced_by_another_image(write_files, build_coco):
    write_files({"a.jpg": b"another image"}, "field")
    with pytest.raises(DataError, match=r"field.a\.jpg, which differs"):
        read_dataset(write_files({"c.json": build_coco("../field/a.jpg"), "a.jpg": None}))


def test_log_file_with_coco_in_its_name_is_skipped(write_files, build_coco):
    root = write_files(
        {"a.jpg": None, "train.json": build_coco("a.jpg"), "out/coco_eval_log.json": '{"map": 1}\n{"map": 2}\n'}
    )
    assert len(read_dataset(root).splits["train"]) == 1
