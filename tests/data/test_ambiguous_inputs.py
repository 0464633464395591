"""A field or file that could change a box, a class or a split is interpreted or reported, and never ignored."""

import ast
import re
from pathlib import Path

import pytest

import lightning_synth.data
from lightning_synth.data import read_dataset
from lightning_synth.errors import DataError

CAT = ("cat", 10, 5, 30, 35)
ROW = "0 0.2 0.4 0.2 0.6"
YOLO = {"images/a.jpg": None, "labels/a.txt": ROW, "data.yaml": "names: [cat, dog]\n"}
CLASS_DIRECTORIES = dict.fromkeys(["cat/a.jpg", "dog/b.jpg"])


def assert_one_problem(catalog, pattern):
    assert len(catalog.problems) == 1, catalog.problems
    assert re.search(pattern, catalog.problems[0]), catalog.problems


@pytest.fixture(params=["coco", "voc", "yolo", "folders"])
def clean_files(request, build_coco, build_voc):
    return {
        "coco": {"c.json": build_coco("a.jpg"), "a.jpg": None},
        "voc": {"a.xml": build_voc(), "a.jpg": None},
        "yolo": YOLO,
        "folders": CLASS_DIRECTORIES,
    }[request.param]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("holdout.txt", "a.jpg\n"),
        ("holdout", "a\n"),
        ("fixes.csv", "image,corrected\na.jpg,dog"),
        ("splits.json", {"val": [0]}),
        ("label_map.pbtxt", "item { id: 1 name: 'dog' }"),
        ("review.xlsx", b"PK"),
        ("cvat.xml", '<annotations><image name="a.jpg"><box label="dog"/></image></annotations>'),
        ("a.json", {"shapes": []}),
        ("val.flist", "a.jpg"),
        ("splits.toml", "val = [0]"),
        ("labels.csv.gz", b"\x1f\x8b"),
        ("license_plates.txt", "a.jpg"),
    ],
)
def test_unread_file_is_reported(write_files, clean_files, name, content):
    assert_one_problem(read_dataset(write_files(clean_files | {name: content})), rf"not read: 1 .*{name}")


def test_file_that_names_the_classes_is_reported(write_files):
    notes = {"notes.json": {"categories": [{"id": 0, "name": "dog"}, {"id": 1, "name": "cat"}]}}
    assert_one_problem(read_dataset(write_files(YOLO | notes)), r"not read: 1 .*notes\.json")


@pytest.mark.parametrize(
    ("rows", "config"),
    [(f"{ROW} 0.87 1\n0 .1 .1 .3 .1 .3 .7 .1 .7", ""), ("0 .1 .1 .3 .1 .3 .7 .1 .7 0.87 1", "task: segment")],
)
def test_polygon_that_ends_like_a_track_is_reported(write_files, rows, config):
    catalog = read_dataset(write_files(YOLO | {"labels/a.txt": rows, "data.yaml": f"names: [cat]\n{config}"}))
    assert_one_problem(catalog, r"track id.*a\.txt, line 1")


def test_unrelated_files_are_not_reported(write_files, clean_files):
    files = {"README.txt": "See a.jpg", "LICENSE": "MIT", "run.yaml": "lr: 0.1", "model.ckpt": b"\0a\0"}
    pool = {"pool/splits/manifests.lock": "", "pool/splits/set.json": {"val": ["a.jpg"]}}
    assert read_dataset(write_files(clean_files | files | pool)).problems == []


def test_explicit_annotations_limit_the_report_to_their_directories(write_files, build_coco):
    root = write_files(
        {"train.json": build_coco("a.jpg"), "val.json": build_coco("b.jpg"), "a.jpg": None, "b.jpg": None}
    )
    assert read_dataset(root, annotations={"train": "train.json"}).problems == []


@pytest.mark.parametrize("section", [None, "info", "images", "annotations", "categories"])
def test_unknown_coco_fields_are_reported(write_files, build_coco, section):
    document = build_coco("a.jpg") | {"info": {}}
    target = document[section] if section else document
    (target[0] if isinstance(target, list) else target).update(reviewed=False, score=0.1, comment="")
    catalog = read_dataset(write_files({"c.json": document, "a.jpg": None}))
    assert_one_problem(catalog, r"not read.*: 2 .*'reviewed' in .*c\.json, 'score' in")


def test_label_attribute_is_reported(write_files, build_coco):
    document = build_coco("a.jpg", attributes={"outside": True, "ignore": False, "occluded": True})
    assert_one_problem(read_dataset(write_files({"c.json": document, "a.jpg": None})), ": 1 .*'attributes/outside'")


@pytest.mark.parametrize("field", ["><scale>2</scale>", ' scale="2">'])
@pytest.mark.parametrize("parent", ["annotation", "object", "bndbox"])
def test_unknown_voc_field_is_reported(write_files, build_voc, parent, field):
    xml = build_voc().replace(f"<{parent}>", f"<{parent}{field}")
    assert_one_problem(read_dataset(write_files({"a.xml": xml, "a.jpg": None})), r"scale' in .*a\.xml")


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ({"data.yaml": "names: [cat]\nholdout: images"}, r"'holdout' in .*data\.yaml"),
        ({"data.yaml": "names: [cat]\nnc: 2"}, "`nc` is '2' with 1 names"),
        ({"classes.txt": "dog\ncat"}, r"class 0 is 'dog' in .*classes\.txt, but 'cat'"),
        ({"images/a.txt": ROW}, r"not read: 1 .*images.a\.txt"),
    ],
)
def test_unused_yolo_setting_is_reported(write_files, files, pattern):
    assert_one_problem(read_dataset(write_files(YOLO | files)), pattern)


@pytest.mark.parametrize("names", ["1 cat\n0 dog", "cat\n\ndog"])
def test_class_list_with_uncertain_numbering_is_reported(write_files, names):
    assert_one_problem(read_dataset(write_files({"a.jpg": None, "a.txt": ROW, "classes.txt": names})), r"classes\.txt")


def test_repeated_config_key_is_rejected(write_files):
    with pytest.raises(DataError, match=r"data\.yaml .*'0' occurs twice"):
        read_dataset(write_files(YOLO | {"data.yaml": "names: {0: cat, 0: dog}"}))


@pytest.mark.parametrize("mode", [{"bbox_mode": 0}, {"bbox_mode": "BoxMode.XYXY_ABS"}, {"bbox_format": "xyxy"}])
@pytest.mark.parametrize("section", [None, "info", "images", "annotations"])
def test_declared_corners_are_read_as_corners(write_files, build_coco, get_boxes, section, mode):
    document = build_coco("a.jpg", bbox=[10, 5, 30, 35], area=600) | {"info": {}}
    target = document[section] if section else document
    (target[0] if isinstance(target, list) else target).update(mode)
    catalog = read_dataset(write_files({"c.json": document, "a.jpg": None}))
    assert (get_boxes(catalog), catalog.problems) == ({"train": {"a.jpg": [CAT]}}, [])


@pytest.mark.parametrize(
    ("rows", "config"),
    [
        (f"{ROW} 0.87 2", ""),
        (f"{ROW} 0.87 731", ""),
        (f"{ROW} 0.87 1", "task: detect"),
        (f"{ROW} 0.87 0.5", "task: detect"),
        ("0 .1 .1 .3 .1 .3 .7 .1 .7 0.87 2", "task: obb"),
    ],
)
def test_confidence_and_track_id_are_not_coordinates(write_files, get_boxes, rows, config):
    catalog = read_dataset(write_files(YOLO | {"labels/a.txt": rows, "data.yaml": f"names: [cat]\n{config}"}))
    assert get_boxes(catalog) == {"train": {"a.jpg": [CAT]}}
    assert_one_problem(catalog, r"track id: 1 .*a\.txt")


@pytest.mark.parametrize(
    "rows", [f"{ROW} 0.87 1", f"{ROW} 0.87 0", f"{ROW} 3 0.87", f"{ROW} 0.87 1 0 0", "0 .1 .1 .3 .1 .3 .7 0.87 1"]
)
def test_row_that_may_be_a_track_or_a_polygon_is_rejected(write_files, rows):
    with pytest.raises(DataError, match=r"a\.txt, line 1 .*track id.*`task: detect`"):
        read_dataset(write_files(YOLO | {"labels/a.txt": rows}))


@pytest.mark.parametrize(("rows", "config"), [("0 .1 .1 .3 .1 .3 .7", ""), ("0 .3 .1 .3 .7 .1 .7", "task: segment")])
def test_triangle_is_a_polygon(write_files, get_boxes, rows, config):
    catalog = read_dataset(write_files(YOLO | {"labels/a.txt": rows, "data.yaml": f"names: [cat]\n{config}"}))
    assert (get_boxes(catalog), catalog.problems) == ({"train": {"a.jpg": [CAT]}}, [])


@pytest.mark.parametrize(
    "names",
    [
        {"classes.txt": "cat\ndog", "labels/more/classes.txt": "dog\ncat"},
        {"labels/classes.txt": "cat\ndog", "images/more/classes.txt": "dog\ncat"},
        {"data.yaml": "train: images\nnames: [cat, dog]", "labels/more/data.yaml": "names: [dog, cat]"},
    ],
)
def test_subdirectory_uses_its_class_names(write_files, get_boxes, names):
    files = {"images/a.jpg": None, "labels/a.txt": ROW, "images/more/b.jpg": None, "labels/more/b.txt": ROW}
    catalog = read_dataset(write_files(files | names))
    assert (get_boxes(catalog), catalog.problems) == ({"train": {"a.jpg": [CAT], "b.jpg": [("dog", *CAT[1:])]}}, [])


def test_nested_class_list_that_contradicts_the_config_is_rejected(write_files, get_boxes):
    root = write_files(YOLO | {"data.yaml": "train: images\nnames: [cat, dog]", "labels/classes.txt": "dog\ncat"})
    with pytest.raises(DataError, match=r"'dog' in .*classes\.txt, but 'cat' in .*data\.yaml.*`annotations`"):
        read_dataset(root)
    assert get_boxes(read_dataset(root, annotations={"train": "data.yaml"})) == {"train": {"a.jpg": [CAT]}}


@pytest.mark.parametrize("name", ["c.json", "a.xml", "a.txt"])
def test_duplicate_box_is_reported_and_kept(write_files, build_coco, build_voc, get_boxes, name):
    """Released pools are keyed by both boxes."""
    document = build_coco("a.jpg")
    document["annotations"].append(document["annotations"][0] | {"id": 99})
    content = {
        "c.json": document,
        "a.xml": re.sub("<object>.*</object>", r"\g<0>\g<0>", build_voc()),
        "a.txt": f"{ROW}\n" * 2,
    }
    names = {"classes.txt": "cat"} if name == "a.txt" else {}
    catalog = read_dataset(write_files({name: content[name], "a.jpg": None} | names))
    assert get_boxes(catalog) == {"train": {"a.jpg": [CAT, CAT]}}
    assert_one_problem(catalog, f"duplicate boxes, all kept: 1 .*{name}")


def test_identical_boxes_with_different_classes_are_kept(write_files, get_boxes):
    catalog = read_dataset(write_files(YOLO | {"labels/a.txt": f"{ROW}\n1{ROW[1:]}"}))
    assert get_boxes(catalog) == {"train": {"a.jpg": [CAT, ("dog", *CAT[1:])]}}
    assert_one_problem(catalog, r"different classes.*a\.txt")


@pytest.mark.parametrize("name", ["c.json", "a.xml", "a.txt"])
def test_reversed_corners_are_reordered(write_files, build_coco, build_voc, get_boxes, name):
    content = {"c.json": build_coco("a.jpg", bbox=[30, 5, -20, 30]), "a.xml": build_voc(box=(30, 35, 11, 6))}
    files = {name: content[name]} if name in content else {name: "0 .2 .4 .2 -.6", "classes.txt": "cat"}
    catalog = read_dataset(write_files(files | {"a.jpg": None}))
    assert get_boxes(catalog) == {"train": {"a.jpg": [CAT]}}
    assert_one_problem(catalog, f"reversed corners.*{name}")


def test_sizes_stored_as_corners_are_rejected(write_files, build_voc):
    files = {f"{stem}.xml": build_voc(box=(50, 6, 20, 30)) for stem in "ab"} | dict.fromkeys(["a.jpg", "b.jpg"])
    with pytest.raises(DataError, match=r"2 of 2 boxes have reversed corners.*a\.xml"):
        read_dataset(write_files(files))


@pytest.mark.parametrize("format", ["coco", "voc", "folders"])
def test_class_names_that_differ_in_case_are_reported(write_files, build_coco, build_voc, format):
    files, location = {
        "coco": ({"c.json": build_coco("a.jpg", categories=[(3, "cat"), (4, "Cat")]), "a.jpg": None}, "c.json"),
        "voc": ({"a.xml": build_voc("cat"), "b.xml": build_voc("Cat"), "a.jpg": None, "b.jpg": None}, "b.xml"),
        "folders": (dict.fromkeys(["train/cat/a.jpg", "train/dog/b.jpg", "val/Cat/c.jpg", "val/dog/d.jpg"]), "val"),
    }[format]
    assert_one_problem(read_dataset(write_files(files)), f"letter case.*'cat' and 'Cat' in .*{location}")


@pytest.mark.parametrize(
    "files", ["test/c.jpg", "train/c.jpg valid/d.jpg test/e.jpg", "output/train/cat/a.jpg output/val/dog/b.jpg"]
)
def test_split_directory_next_to_classes_is_rejected(write_files, files):
    with pytest.raises(DataError, match=r"(test|output) could be .*split.*'cat'"):
        read_dataset(write_files(CLASS_DIRECTORIES | dict.fromkeys(files.split())))


def test_no_message_advises_deleting_labels():
    advice = re.compile(r"(\. |\bor |, )(remove|delete) (it|them|the|their)\b", re.IGNORECASE)
    for module in Path(lightning_synth.data.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(module.read_text("utf-8"))):
            if isinstance(node, ast.Call):
                assert not advice.search(ast.unparse(node)), f"{module}:{node.lineno}"


def test_code_archives_and_documentation_are_not_reported(write_files, clean_files):
    files = dict.fromkeys(["train.py", "train.zip", "val.tar.gz", "labels.cache", "README.dataset.txt"], "a.jpg")
    assert read_dataset(write_files(clean_files | files)).problems == []


@pytest.mark.parametrize("content", ["a;b\nö;ü".encode("cp1252"), "a,b\n1,2,3"])
def test_malformed_table_is_an_error_only_if_it_names_an_image(write_files, content):
    assert_one_problem(read_dataset(write_files(YOLO | {"data.csv": content})), r"cannot be parsed.*data\.csv")
    with pytest.raises(DataError, match=r"data\.csv is not valid CSV"):
        read_dataset(write_files({"data.csv": "file,split\na.jpg,val,3"}))


@pytest.mark.parametrize(
    ("image_fields", "object_fields", "expected_name"),
    [
        ({"extra": {"name": "b.jpg", "split": "val"}}, {}, "split"),
        ({"dataset": "flickr"}, {}, "dataset"),
        ({}, {"ignore": 2}, "ignore"),
        ({}, {"attributes": {"class_name": "dog", "occluded": True}}, "attributes/class_name"),
    ],
)
def test_nested_or_unknown_coco_value_is_reported(write_files, build_coco, image_fields, object_fields, expected_name):
    document = build_coco("a.jpg", **object_fields)
    document["images"][0] |= image_fields
    assert_one_problem(read_dataset(write_files({"c.json": document, "a.jpg": None})), f": 1 .*'{expected_name}' in")


@pytest.mark.parametrize(
    ("parent", "child"),
    [("size", "<scale>0.5</scale>"), ("object", "<attributes><scale>dog</scale></attributes>")],
)
def test_nested_voc_element_is_reported(write_files, build_voc, parent, child):
    content = build_voc().replace(f"<{parent}>", f"<{parent}>{child}")
    assert_one_problem(read_dataset(write_files({"a.xml": content, "a.jpg": None})), r"'scale' in .*a\.xml")


def test_contradicting_voc_elements_are_rejected(write_files, build_voc):
    content = build_voc(extra="<difficult>0</difficult><difficult>1</difficult>")
    with pytest.raises(DataError, match=r"a\.xml .* repeats <difficult>"):
        read_dataset(write_files({"a.xml": content, "a.jpg": None}))


def test_split_names_in_a_skipped_field_are_reported(write_files, build_voc):
    files = {
        f"{split}_a.xml": build_voc().replace("<size>", f"<folder>{split}</folder><size>") for split in ("train", "val")
    }
    catalog = read_dataset(write_files(files | dict.fromkeys(["train_a.jpg", "val_a.jpg"])))
    assert_one_problem(catalog, "contain split names.*'folder'")


def test_training_image_in_a_val_directory_is_reported(write_files, build_coco):
    files = {"c.json": build_coco("train/a.jpg", "val/b.jpg"), "images/train/a.jpg": None, "images/val/b.jpg": None}
    assert_one_problem(read_dataset(write_files(files)), r"named like a val or test split.*b\.jpg")


@pytest.mark.parametrize(
    ("names", "is_reported"),
    [
        *[(names, True) for names in ("cat,dog", "# names\ncat", "cat 1\ndog 0", "['cat']", "id,name\n0,cat")],
        *[(names, False) for names in ("type 1\ntype 2", "0 cat\n1 dog", "traffic light\nboeing 747")],
    ],
)
def test_class_list_with_more_than_names_is_reported(write_files, names, is_reported):
    catalog = read_dataset(write_files({"a.jpg": None, "a.txt": ROW, "classes.txt": names}))
    assert ["classes.txt" in problem for problem in catalog.problems] == [True] * is_reported


def test_fifth_value_of_an_oriented_box_is_not_a_confidence(write_files):
    with pytest.raises(DataError, match="is an angle"):
        read_dataset(write_files(YOLO | {"labels/a.txt": f"{ROW} 0.78", "data.yaml": "task: obb\nnames: [cat]"}))


def test_label_file_of_two_images_is_reported(write_files):
    assert_one_problem(read_dataset(write_files(YOLO | {"images/a.png": None})), r"several images.*a\.txt")


def test_class_directories_with_split_suffixes_are_rejected(write_files):
    with pytest.raises(DataError, match=r"cat_val and 'cat' .* splits of one class"):
        read_dataset(write_files(CLASS_DIRECTORIES | dict.fromkeys(["cat_val/c.jpg", "dog_val/d.jpg"])))
    catalog = read_dataset(write_files(dict.fromkeys(["tube/a.jpg", "test_tube/b.jpg"]), "tubes"))
    assert catalog.class_names == ["test_tube", "tube"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "TRAIN,a.jpg,cat\nVALIDATION,b.jpg,dog\nTEST,c.jpg,dog"),
        ("labels.csv", "a.jpg,cat,train\nb.jpg,dog,val\nc.jpg,dog,test"),
        ("metadata.csv", ",file_name,label\ntrain,a.jpg,cat\nval,b.jpg,dog\ntest,c.jpg,dog"),
        ("metadata.csv", "file_name,label,is_valid,is_test\na.jpg,cat,0,0\nb.jpg,dog,1,0\nc.jpg,dog,0,1"),
        ("train.txt", "a.jpg\tcat\ttrain\nb.jpg\tdog\tval\nc.jpg\tdog\ttest"),
    ],
)
def test_splits_come_from_unnamed_columns_and_several_flags(write_files, name, content):
    catalog = read_dataset(write_files({name: content} | dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"])))
    actual = {split: [(r.file.stem, r.label) for r in records] for split, records in catalog.splits.items()}
    assert (actual, catalog.problems) == ({"train": [("a", 0)], "val": [("b", 1)], "test": [("c", 1)]}, [])


def test_spreadsheet_error_is_not_a_class_and_life_stage_is_not_a_split(write_files):
    table = "file_name,label,stage\na.jpg,cat,training\nb.jpg,#REF!,adult\nc.jpg,dog,adult"
    catalog = read_dataset(write_files({"metadata.csv": table} | dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"])))
    assert catalog.class_names == ["cat", "dog"]
    assert re.search(r"'stage' in .*no label.*b\.jpg", " ".join(catalog.problems))


def test_darknet_config_selects_one_of_several_name_lists(write_files, get_boxes):
    files = {"obj.data": "names = data/obj.names", "data/obj.names": "cat", "data/coco.names": "person"}
    catalog = read_dataset(write_files(files | {"data/obj/a.jpg": None, "data/obj/a.txt": ROW}))
    assert get_boxes(catalog) == {"train": {"a.jpg": [CAT]}}
    assert_one_problem(catalog, r"not read: 1 .*coco\.names")


def test_header_comment_in_a_label_file_is_reported(write_files):
    catalog = read_dataset(write_files(YOLO | {"labels/a.txt": f"# class x1 y1 x2 y2\n{ROW}"}))
    assert_one_problem(catalog, r"comments.*a\.txt, line 1")
