import pytest

from lightning_synth.data import masks, read_dataset
from lightning_synth.errors import DataError

ROW = "1 0.2 0.4 0.2 0.6\n"
CAT = [("cat", 10, 5, 30, 35)]
NAMES = "names: [dog, cat]\n"
TYPE_FIRST = {"images/train/a.jpg": None, "labels/train/a.txt": ROW, "images/val/b.jpg": None, "labels/val/b.txt": ROW}
SPLIT_FIRST = {
    "train/images/a.jpg": None,
    "train/labels/a.txt": ROW,
    "valid/images/b.jpg": None,
    "valid/labels/b.txt": ROW,
}
SAME_DIRECTORY = {"obj/a.jpg": None, "obj/a.txt": ROW, "obj/b.jpg": None, "obj/b.txt": ROW}
LISTS = {"train.txt": "data/obj/a.jpg\r\n", "valid.txt": r"C:\darknet\obj\b.jpg"}


@pytest.mark.parametrize(
    "files",
    [
        TYPE_FIRST | {"data.yaml": "train: images/train\nval: [images/val]\ntest:\nnames: {1: cat, 0: dog}"},
        TYPE_FIRST | {"my.yml": "path: D:\\old\\set\ntrain: images\\train\nval: images\\val\n" + NAMES},
        TYPE_FIRST | {"cfg/data.yaml": "path: ../datasets/x\ntrain: images/train\nval: images/valid\n" + NAMES},
        TYPE_FIRST | {"classes.txt": "\ufeffdog\r\n\r\ncat\r\n", "labels/train/README.txt": "Drawn in 2020."},
        SPLIT_FIRST | {"data.yaml": "train: ../train/images\nvalid: /content/x/valid/images\n" + NAMES},
        SPLIT_FIRST | {"data.yaml": "train: train\nval: valid\n" + NAMES},
        SPLIT_FIRST | {"data.yaml": NAMES},
        SAME_DIRECTORY
        | LISTS
        | {"obj.names": "dog\ncat", "obj.data": "train = x/train.txt\nvalid = valid.txt\nnames = obj.names"},
        SAME_DIRECTORY | LISTS | {"data.yaml": "train: train.txt\nval: valid.txt\n" + NAMES},
        SAME_DIRECTORY | LISTS | {"obj/classes.txt": "dog\ncat"},
        {"train/a.jpg": None, "train/a.txt": ROW, "train/_darknet.labels": "dog\ncat"}
        | {"valid/b.jpg": None, "valid/b.txt": "0" + ROW[1:], "valid/_darknet.labels": "cat"},
    ],
)
def test_reads_layout(write_files, get_boxes, files):
    catalog = read_dataset(write_files(files))
    assert (catalog.format, catalog.class_names, catalog.category_ids) == ("yolo", ["dog", "cat"], [0, 1])
    assert get_boxes(catalog) == {"train": {"a.jpg": CAT}, "val": {"b.jpg": CAT}}


def test_reads_polygons_blank_lines_and_background_images(write_files, get_boxes):
    rows = "\ufeff1.0\t0.2 0.4 0.2 0.6 \r\n\r\n1 .1 .1 .3 .1 .3 .7 .1 .7"
    files = {f"images/{stem}.jpg": None for stem in "abc"} | {"labels/a.txt": rows, "labels/b.txt": ""}
    catalog = read_dataset(write_files(files | {"data.yaml": NAMES}))
    assert get_boxes(catalog) == {"train": {"a.jpg": CAT * 2, "b.jpg": [], "c.jpg": []}}
    record = catalog.splits["train"][0]
    assert (masks.decode_mask(record, 0), masks.decode_mask(record, 1).sum()) == (None, 600)
    assert catalog.problems[0].startswith("images with no label file, read as having no objects: 1")


def test_keypoints_are_not_a_polygon(write_files, get_boxes):
    root = write_files({"a.jpg": None, "a.txt": ROW.strip() + " .9 .9 .8 .8", "data.yaml": NAMES + "kpt_shape: [2, 2]"})
    assert get_boxes(read_dataset(root)) == {"train": {"a.jpg": CAT}}


def test_class_names_stay_strings(write_files):
    assert read_dataset(write_files(SAME_DIRECTORY | {"data.yaml": "names: [no, 007, 1.10]"})).class_names == [
        "no",
        "007",
        "1.10",
    ]


def test_coordinates_refer_to_the_upright_image(write_files, save_rotated_image, get_boxes):
    root = write_files({"a.txt": ROW, "data.yaml": NAMES})
    save_rotated_image(root / "a.jpg")
    assert get_boxes(read_dataset(root)) == {"train": {"a.jpg": CAT}}


def test_val_split_that_repeats_train_is_dropped(write_files):
    catalog = read_dataset(write_files(SAME_DIRECTORY | {"data.yaml": "train: obj\nval: obj\n" + NAMES}))
    assert (list(catalog.splits), len(catalog.splits["train"])) == (["train"], 2)
    assert "val repeats the training images" in catalog.problems[0]


@pytest.mark.parametrize("images", [None, {"train": "photos"}])
def test_reads_a_label_directory_of_any_name(write_files, get_boxes, images):
    root = write_files({"photos/a.jpg": None, "boxes/a.txt": ROW, "boxes/classes.txt": "dog\ncat"})
    assert get_boxes(read_dataset(root, annotations={"train": "boxes"}, images=images)) == {"train": {"a.jpg": CAT}}


def test_two_configs_require_annotations_argument(write_files):
    root = write_files(
        TYPE_FIRST | {f"{name}.yaml": f"train: images/train\nnames: [dog, {name}]" for name in ("cat", "lynx")}
    )
    with pytest.raises(DataError, match="`annotations`"):
        read_dataset(root)
    assert read_dataset(root, annotations={"train": "lynx.yaml"}).class_names == ["dog", "lynx"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"obj/b.txt": "2 .5 .5 .1 .1"}, r"b\.txt, line 1 has class 2"),
        ({"obj/b.txt": "\n1 20 20 10 10"}, r"b\.txt, line 2 .* from 0 to 1"),
        ({"obj/b.txt": "1 0,5 0,5 0,1 0,1"}, r"b\.txt, line 1 .*class x y width height"),
        ({"obj/c.txt": ROW}, "missing .* 'c'"),
        ({"data.yaml": "names: cat"}, "not a list"),
    ],
)
def test_invalid_annotation_is_rejected(write_files, files, cause):
    with pytest.raises(DataError, match=cause):
        read_dataset(write_files(SAME_DIRECTORY | {"data.yaml": NAMES} | files))


@pytest.mark.parametrize("val", ["../field/images/val", "{field}/images/val", "val.txt"])
def test_existing_literal_path_takes_precedence(write_files, val):
    other_root = write_files(TYPE_FIRST, "field")
    files = {"data.yaml": f"train: images/train\nval: {val.format(field=other_root)}\n{NAMES}"}
    root = write_files(TYPE_FIRST | files | {"val.txt": "../field/images/val/b.jpg"})
    assert [record.file for record in read_dataset(root).splits["val"]] == [other_root / "images/val/b.jpg"]


@pytest.mark.parametrize("points", [".2 .3 2", ".2 .3 2 .25 .5 1", ".9 .9 2 0 0 0"])
def test_undeclared_keypoints_are_detected_by_visibility_flags(write_files, get_boxes, points):
    catalog = read_dataset(write_files({"a.jpg": None, "a.txt": f"{ROW.strip()} {points}", "data.yaml": NAMES}))
    assert get_boxes(catalog) == {"train": {"a.jpg": CAT}}


@pytest.mark.parametrize(
    ("extra_values", "config", "cause"),
    [
        (".2 .3 .25 .5", "", r"`task: segment` or `kpt_shape: \[2, 2\]`"),
        (".2 .3 1 .25 .5 1", "", r"kpt_shape: \[2, 3\]"),
        (".2 .3 .25 .5", "kpt_shape: [3, 3]", "not a box and the keypoints"),
        ("45", "", "angle"),
        ("-0.7", "", "angle"),
    ],
)
def test_ambiguous_row_is_rejected(write_files, extra_values, config, cause):
    with pytest.raises(DataError, match=cause):
        read_dataset(
            write_files({"a.jpg": None, "a.txt": f"{ROW.strip()} {extra_values}", "data.yaml": NAMES + config})
        )


@pytest.mark.parametrize(("extra_values", "config"), [("0.93", ""), ("3", ""), ("450", "task: detect")])
def test_confidence_or_track_id_does_not_affect_the_box(write_files, get_boxes, extra_values, config):
    root = write_files({"a.jpg": None, "a.txt": f"{ROW.strip()} {extra_values}", "data.yaml": NAMES + config})
    assert get_boxes(read_dataset(root)) == {"train": {"a.jpg": CAT}}


@pytest.mark.parametrize("points", [".4 .4 .6 .4 .6 .6 .4 .6", ".6 .5 .55 .6 .45 .6 .4 .5 .45 .4 .5 .45 .55 .4"])
def test_centered_polygon_is_not_read_as_keypoints(write_files, get_boxes, points):
    root = write_files({"a.jpg": None, "a.txt": f"1 {points}", "data.yaml": NAMES})
    assert get_boxes(read_dataset(root)) == {"train": {"a.jpg": [("cat", 40, 20, 60, 30)]}}
