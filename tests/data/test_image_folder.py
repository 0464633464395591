import json

import pytest

from lightning_synth.data import read_dataset
from lightning_synth.errors import DataError

IGNORED_FILES = {".DS_Store": "", "__MACOSX/cat/._a.jpg": "", "pool/x/recipe.json": "{}", "pool/x/0/a.png": None}
SHARDS = dict.fromkeys(["train/part0/a.jpg", "train/part0/b.jpg", "train/part1/c.jpg"])
TABLE = "file_name,label\npart0/a.jpg,dog\npart0/b.jpg,cat\npart1/c.jpg,dog\n"


def get_class_names(catalog):
    return {split: [catalog.class_names[r.label] for r in records] for split, records in catalog.splits.items()}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("train/a.jpg car/b.PNG", {"train": ["car", "train"]}),
        ("pets/cat/a.jpg pets/dog/young/a.jpg", {"train": ["cat", "dog"]}),
        ("Training/cat/a.jpg Training/dog/a.jpg Validation/dog/a.jpg", {"train": ["cat", "dog"], "val": ["dog"]}),
        ("x_train/x_train/a/1.jpg x_train/x_train/b/1.jpg x_test/x_test/b/1.jpg", {"train": ["a", "b"], "test": ["b"]}),
        ("train/cat/a.jpg train/dog/a.jpg test/unlabelled.jpg", {"train": ["cat", "dog"]}),
        ("train/cat/images/a.jpg train/dog/images/a.jpg val/images/a.jpg", {"train": ["cat", "dog"]}),
        ("train/cat/a.jpg train/dog/a.jpg test/unknown/a.jpg", {"train": ["cat", "dog"]}),
        ("cat/train/a.jpg cat/test/b.jpg dog/Training/a.jpg", {"train": ["cat", "dog"], "test": ["cat"]}),
        ("toy/train/a.jpg toy/car/a.jpg dog/a.jpg", {"train": ["dog", "toy", "toy"]}),
    ],
)
def test_reads_layout(write_files, files, expected):
    catalog = read_dataset(write_files(dict.fromkeys(files.split()) | IGNORED_FILES))
    assert (catalog.format, catalog.task) == ("folders", "classification")
    assert get_class_names(catalog) == expected


def test_empty_class_directory_is_rejected(write_files):
    with pytest.raises(DataError, match=r"class directory .*dog has no images"):
        read_dataset(write_files({"cat/a.jpg": None, "dog/Thumbs.db": ""}))


def test_class_named_train_with_subdirectories_requires_images_argument(write_files):
    root = write_files({"train/steam/a.jpg": None, "car/red/a.jpg": None})
    with pytest.raises(DataError, match=r"could be a split, or a class .*`images`"):
        read_dataset(root)
    assert read_dataset(root, images={"train": "."}).class_names == ["car", "train"]


def test_symlink_cycle_is_not_followed(write_files):
    root = write_files({"cat/a.jpg": None, "dog/a.jpg": None})
    (root / "cat/all").symlink_to(root)
    assert len(read_dataset(root).splits["train"]) == 2


def test_empty_directory_in_val_is_not_a_class(write_files):
    root = write_files(dict.fromkeys(["train/cat/a.jpg", "train/dog/a.jpg", "val/cat/b.jpg"]) | {"val/emu/.keep": ""})
    catalog = read_dataset(root)
    assert (catalog.class_names, get_class_names(catalog)["val"]) == (["cat", "dog"], ["cat"])


def test_reads_tiny_imagenet_validation_labels(write_files):
    files = dict.fromkeys(
        ["train/n1/images/a.JPEG", "train/n2/images/b.JPEG", "val/images/c.JPEG", "test/images/d.JPEG"]
    )
    root = write_files(files | {"val/val_annotations.txt": "c.JPEG\tn2\t0\t3\t9\t9\n"})
    assert get_class_names(read_dataset(root)) == {"train": ["n1", "n2"], "val": ["n2"]}


@pytest.mark.parametrize(
    "files",
    [
        SHARDS | {"train/metadata.csv": TABLE},
        SHARDS | {"train/metadata.csv": "\ufeff" + TABLE.replace(",", ";").replace("\n", "\r\n\r\n")},
        SHARDS | {"train/metadata.csv": TABLE.replace("file_name", "File Name") + "  \n"},
        SHARDS | {"metadata.csv": TABLE.replace("part", "train/part")},
        dict.fromkeys(["train/a.jpg", "train/b.jpg", "train/c.jpg"])
        | {
            "train/metadata.jsonl": "\n".join(
                json.dumps({"file_name": f"{stem}.jpg", "label": name})
                for stem, name in zip("abc", ["dog", "cat", "dog"], strict=True)
            )
        },
    ],
)
def test_metadata_table_overrides_directory_names(write_files, files):
    assert get_class_names(read_dataset(write_files(files))) == {"train": ["dog", "cat", "dog"]}


def test_table_gives_numeric_classes_and_splits(write_files):
    table = "file_name,label,split\na.jpg,10,train\nb.jpg,9,train\nc.jpg,9,test\n"
    catalog = read_dataset(write_files(dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]) | {"metadata.csv": table}))
    assert (catalog.class_names, get_class_names(catalog)) == (["9", "10"], {"train": ["10", "9"], "test": ["9"]})


@pytest.mark.parametrize("table", ["file_name,text\ncat/a.jpg,A cat", "file_name,label\ncat/a.jpg,0\ndog/a.jpg,1"])
def test_directories_name_the_classes_if_the_table_does_not(write_files, table):
    root = write_files({"cat/a.jpg": None, "dog/a.jpg": None, "metadata.csv": table})
    assert get_class_names(read_dataset(root)) == {"train": ["cat", "dog"]}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE.replace("label", "breed"), "Name two of them"),
        (TABLE.replace("label", "objects"), "contains boxes"),
        (TABLE.replace("cat", '"[0, 1]"'), "one class"),
        (TABLE + "part0/a.jpg,cat", "both 'dog' and 'cat'"),
        (TABLE + "part0/z.jpg,cat", "missing"),
    ],
)
def test_invalid_table_is_rejected(write_files, table, cause):
    with pytest.raises(DataError, match=cause):
        read_dataset(write_files(SHARDS | {"train/metadata.csv": table}))


@pytest.mark.parametrize(
    "table",
    [
        "filename,label\na.jpg,cat\nb.jpg,cat\nc.jpg,dog",
        "image,label\na,cat\nb,cat\nc,dog",
        "path,class\n/kaggle/input/cat/a.jpg,cat\n/kaggle/input/cat/b.jpg,cat\n/kaggle/input/dog/c.jpg,dog",
        "file,category\ncat/a.jpg,animal\ncat/b.jpg,animal\ndog/c.jpg,animal",
        "filename,class,xmin\ncat/a.jpg,cat,1\ncat/b.jpg,cat,1\ndog/c.jpg,dog,1",
        "file_name,label\ncat/a.jpg,cat\ncat/deleted.jpg,cat\ndog/c.jpg,dog",
    ],
)
def test_redundant_table_keeps_every_image(write_files, table):
    root = write_files(dict.fromkeys(["cat/a.jpg", "cat/b.jpg", "dog/c.jpg"]) | {"metadata.csv": table})
    assert get_class_names(read_dataset(root)) == {"train": ["cat", "cat", "dog"]}
