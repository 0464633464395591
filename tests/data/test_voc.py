import pytest

from lightning_synth.data import read_dataset
from lightning_synth.errors import DataError

CAT = [("cat", 10, 5, 30, 35)]
PART = "<part><name>ear</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"size": (0, 0)},
        {"size": ("100.0", "")},
        {"extra": PART},
        {"name": "\n cat "},
        {"box": ("11.0", " 6", 30, 35)},
    ]
    + [{"filename": name} for name in ("a", "b.jpg", "", r"C:\x\A.jpeg")],
)
def test_reads_common_variations(write_files, build_voc, get_boxes, changes):
    catalog = read_dataset(
        write_files({"a.xml": build_voc(**changes), "a.JPG": None, "b.xml": "<annotation/>", "b.jpg": None})
    )
    assert get_boxes(catalog) == {"train": {"a.JPG": CAT, "b.jpg": []}}
    assert catalog.problems == []


def test_reads_fractional_and_zero_coordinates_and_difficult(write_files, build_voc, get_boxes):
    xml = build_voc("猫", (0, 6.5, 30.25, 35), filename="é.jpg", extra="<difficult>1</difficult>")
    catalog = read_dataset(write_files({"Annotations/1.xml": xml, "JPEGImages/e\u0301.jpg": None}))
    assert get_boxes(catalog) == {"train": {"e\u0301.jpg": [("猫", 0, 5.5, 30.25, 35)]}}
    assert (catalog.splits["train"][0].crowd.tolist(), catalog.problems) == ([True], [])


def build_devkit(voc, year, **lists):
    stems = {stem for text in lists.values() for stem in text.split()}
    files = {f"VOC{year}/ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    files |= {f"VOC{year}/Annotations/{stem}.xml": voc() for stem in stems}
    return files | {f"VOC{year}/{name}": None for s in stems for name in (f"JPEGImages/{s}.jpg", f"Segments/{s}.png")}


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"train": "a", "val": "b", "trainval": "a\nb", "cat_train": "b"}, {"train": ["a.jpg"], "val": ["b.jpg"]}),
        ({"val": "b", "trainval": "a\r\n\r\nb"}, {"train": ["a.jpg"], "val": ["b.jpg"]}),
        ({"test": "c", "trainval": "a\nb"}, {"train": ["a.jpg", "b.jpg"], "test": ["c.jpg"]}),
        ({"default": "a"}, {"train": ["a.jpg"]}),
    ],
)
def test_trainval_is_never_mixed_with_val(write_files, build_voc, get_boxes, lists, expected):
    splits = get_boxes(read_dataset(write_files(build_devkit(build_voc, 2007, **lists))))
    assert {split: list(files) for split, files in splits.items()} == expected


def test_annotations_argument_combines_voc2007_and_voc2012(write_files, build_voc):
    root = write_files(
        build_devkit(build_voc, 2007, trainval="a", test="b") | build_devkit(build_voc, 2012, trainval="a")
    )
    train = [f"VOC{year}/ImageSets/Main/trainval.txt" for year in (2007, 2012)]
    splits = read_dataset(root, annotations={"train": train, "val": "VOC2007/ImageSets/Main/test.txt"}).splits
    assert [record.file for record in splits["train"]] == [root / f"VOC{y}/JPEGImages/a.jpg" for y in (2007, 2012)]
    assert [record.image_id for record in splits["train"]] == [1, 2]
    assert [record.file.name for record in splits["val"]] == ["b.jpg"]


@pytest.mark.parametrize("annotations", [None, {"train": "labels"}])
def test_subdirectories_may_share_file_names(write_files, build_voc, annotations):
    files = {
        "labels/x/a.xml": build_voc(),
        "labels/y/a.xml": build_voc("dog"),
        "images/x/a.jpg": None,
        "images/y/a.jpg": None,
    }
    records = read_dataset(write_files(files), annotations=annotations).splits["train"]
    assert [(record.file.parent.name, *record.labels) for record in records] == [("x", 0), ("y", 1)]


def test_unicode_equivalent_names_are_one_class(write_files, build_voc):
    files = {"a.xml": build_voc("café noir"), "b.xml": build_voc("cafe\u0301\xa0noir"), "a.jpg": None, "b.jpg": None}
    catalog = read_dataset(write_files(files))
    assert (catalog.class_names, catalog.problems) == (["café noir"], [])


def test_outdated_filename_never_resolves_to_another_files_image(write_files, build_voc):
    with pytest.raises(DataError, match=r"1 image\(s\) missing .* 'b'"):
        read_dataset(write_files({"a.xml": build_voc(), "b.xml": build_voc(), "a.jpg": None}))


@pytest.mark.parametrize(("changes", "cause"), [({"name": ""}, "no <name>"), ({"box": ("1,5", 1, 9, 9)}, "'1,5' for")])
def test_invalid_object_is_rejected(write_files, build_voc, changes, cause):
    with pytest.raises(DataError, match=rf"a\.xml .*{cause}"):
        read_dataset(write_files({"a.xml": build_voc(**changes), "a.jpg": None}))


SECOND_BOX = "<bndbox><xmin>41</xmin><ymin>6</ymin><xmax>60</xmax><ymax>35</ymax></bndbox>"
TRIANGLE = "<polygon><x1>11</x1><y1>6</y1><x2>31</x2><y2>6</y2><x3>31</x3><y3>36</y3></polygon>"
ROTATED_BOX = "<robndbox><cx>20</cx><cy>20</cy><w>30</w><h>20</h><angle>1.570796</angle></robndbox>"
ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (SECOND_BOX, [("cat", 40, 5, 60, 35), *CAT]),
        (f"<name>dog</name>{SECOND_BOX}", [("dog", 40, 5, 60, 35), *CAT]),
        (f"<object><name>dog</name>{SECOND_BOX}</object>", [*CAT, ("dog", 40, 5, 60, 35)]),
        (ROTATION, [("cat", 5, 10, 35, 30)]),
        ("<deleted>1</deleted>", []),
        (TRIANGLE, CAT),
    ],
)
def test_reads_optional_object_elements(write_files, build_voc, get_boxes, extra, expected):
    assert get_boxes(read_dataset(write_files({"a.xml": build_voc(extra=extra), "a.jpg": None}))) == {
        "train": {"a.jpg": expected}
    }


@pytest.mark.parametrize("shape", [TRIANGLE, ROTATED_BOX])
def test_shape_without_bndbox_gives_box_and_mask(write_files, get_boxes, shape):
    xml = f"<annotation><object><name>cat</name>{shape}</object></annotation>"
    catalog = read_dataset(write_files({"a.xml": xml, "a.jpg": None}))
    assert get_boxes(catalog) == {"train": {"a.jpg": CAT}}
    assert catalog.splits["train"][0].segmentations[0]


@pytest.mark.parametrize(
    ("changes", "cause"), [({"box": (0.1, 0.25, 0.4, 0.75)}, "relative"), ({"extra": "<angle>30</angle>"}, "`angle`")]
)
def test_invalid_annotation_is_rejected(write_files, build_voc, changes, cause):
    with pytest.raises(DataError, match=cause):
        read_dataset(write_files({"a.xml": build_voc(**changes), "a.jpg": None}))


def test_polygon_of_two_points_is_skipped(write_files, build_voc, get_boxes):
    line = "<polygon><x1>11</x1><y1>6</y1><x2>30</x2><y2>35</y2></polygon>"
    root = write_files({"a.jpg": None, "a.xml": build_voc(extra=line)})
    assert get_boxes(read_dataset(root)) == {"train": {"a.jpg": [("cat", 10, 5, 30, 35)]}}
