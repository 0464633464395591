"""Lists, tables and fields that assign images to splits."""

import pytest

from lightning_synth.data import read_dataset
from lightning_synth.errors import DataError

IMAGES = dict.fromkeys(["cat/a.jpg", "cat/b.jpg", "hot dog/c.jpg", "hot dog/d.jpg"])
NESTED_IMAGES = {f"images/{name}": None for name in IMAGES}
SPLIT_STEMS = {"train": "ac", "val": "bd"}


def get_stems(catalog):
    return {split: "".join(record.file.stem for record in records) for split, records in catalog.splits.items()}


@pytest.mark.parametrize(
    "lists",
    [
        {"train_list.txt": "cat/a.jpg 0\nhot dog/c.jpg 1", "val_list.txt": "cat/b.jpg 0\nhot dog/d.jpg 1"},
        {"meta/train.txt": "cat/a\nhot dog/c", "meta/val.txt": "cat/b\nhot dog/d"},
        {"TrainImages.txt": "a.jpg\r\nc.jpg", "ValImages.txt": "C:\\old\\cat\\b.jpg\r\nd.jpg"},
        {"trainval.txt": "a\nb\nc\nd", "validation.txt": "b\nd"},
        {"val.csv": "filename;label\nb.jpg;cat\nd.jpg;hot dog"},
        {"splits.csv": "path,subset\ncat/a.jpg,train\ncat/b.jpg,valid\nc.jpg,Train\nd.jpg,val"},
        {"labels.csv": "image,is_valid\na.jpg,False\nb.jpg,True\nc.jpg,False\nd.jpg,True"},
        {"metadata.csv": "file_name,split\na.jpg,train\nb.jpg,val\nc.jpg,train\nd.jpg,val"},
    ],
)
@pytest.mark.parametrize("images", [IMAGES, NESTED_IMAGES, {f"archive/{name}": None for name in IMAGES}])
def test_lists_split_class_directories(write_files, images, lists):
    catalog = read_dataset(write_files(images | lists))
    assert (get_stems(catalog), catalog.class_names, catalog.problems) == (SPLIT_STEMS, ["cat", "hot dog"], [])


def test_cub_index_splits_class_directories(write_files):
    index = "\n".join(f"{number} {name}" for number, name in enumerate(IMAGES, 1))
    root = write_files(NESTED_IMAGES | {"images.txt": index, "train_test_split.txt": "1 1\n2 0\n3 1\n4 0"})
    assert get_stems(read_dataset(root)) == {"train": "ac", "test": "bd"}


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_lists_split_detection_formats(write_files, build_coco, build_voc, format):
    annotations = {
        "coco": {"c.json": build_coco(*(f"{stem}.jpg" for stem in "abcd"))},
        "voc": {f"Annotations/{stem}.xml": build_voc() for stem in "abcd"},
        "yolo": {f"labels/{stem}.txt": "0 .5 .5 .2 .2" for stem in "abcd"} | {"classes.txt": "cat"},
    }[format]
    lists = {"train_list.txt": "images/a.jpg Annotations/a.xml\nc.jpg", "autosplit_val.txt": "./images/b.jpg\nd"}
    catalog = read_dataset(write_files({f"images/{stem}.jpg": None for stem in "abcd"} | annotations | lists))
    assert (get_stems(catalog), catalog.problems) == (SPLIT_STEMS, [])


def test_coco_image_field_gives_the_split(write_files, build_coco):
    document = build_coco("a.jpg", "b.jpg")
    for image, split in zip(document["images"], ["train", "validation"], strict=True):
        image["split"] = split
    catalog = read_dataset(write_files({"c.json": document, "a.jpg": None, "b.jpg": None}))
    assert (get_stems(catalog), catalog.problems) == ({"train": "a", "val": "b"}, [])


def test_voc_element_gives_the_split(write_files, build_voc):
    xml = build_voc().replace("<size>", "<split>test</split><size>")
    root = write_files({"a.xml": build_voc(), "b.xml": xml, "a.jpg": None, "b.jpg": None})
    assert get_stems(read_dataset(root)) == {"train": "a", "test": "b"}


@pytest.mark.parametrize(
    ("lists", "expected", "problem"),
    [
        ({"train.txt": "a\nb\nc", "val.txt": "b\nd"}, SPLIT_STEMS, "both train and val"),
        ({"train.txt": "a\nc", "val.txt": "b"}, {"train": "ac", "val": "b"}, "d.jpg"),
        ({"val.txt": "b\nd\nz"}, SPLIT_STEMS, "'z' in"),
        ({"train.txt": "a\nc"}, {"train": "abcd"}, "kept: 2"),
        ({"val.csv": "file,label\nb.jpg,hot dog\nd.jpg,cat"}, SPLIT_STEMS, "'label' in"),
        ({"train1.txt": "a\nc", "val1.txt": "b\nd"}, {"train": "abcd"}, "val1.txt"),
        ({"x/train.txt": "a", "x/val.txt": "b", "y/train.txt": "b", "y/val.txt": "a"}, {"train": "abcd"}, "read: 4"),
    ],
)
def test_inconsistent_lists_are_reported(write_files, lists, expected, problem):
    catalog = read_dataset(write_files(IMAGES | lists))
    assert get_stems(catalog) == expected
    assert [problem in line for line in catalog.problems] == [True]


def test_list_does_not_override_an_existing_split(write_files):
    files = dict.fromkeys(["train/cat/a.jpg", "train/dog/c.jpg", "val/cat/b.jpg", "val/dog/d.jpg"])
    catalog = read_dataset(write_files(files | {"val.txt": "a.jpg"}))
    assert get_stems(catalog) == SPLIT_STEMS
    assert "val.txt lists as val" in catalog.problems[0]


def test_label_identifies_an_image_whose_name_is_shared(write_files):
    root = write_files(dict.fromkeys(["cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/2.jpg"]) | {"val.txt": "1.jpg dog"})
    assert [record.file for record in read_dataset(root).splits["val"]] == [root / "dog/1.jpg"]


def test_unknown_split_name_is_rejected(write_files):
    table = "file_name,label,split\ncat/a.jpg,cat,train\ncat/b.jpg,cat,holdout"
    with pytest.raises(DataError, match=r"metadata\.csv has 'holdout' in the field 'split'"):
        read_dataset(write_files(IMAGES | {"metadata.csv": table}))
