"""Label tables as spreadsheets, Kaggle and benchmark data sets store them."""

import pytest

from lightning_synth.data import read_dataset
from lightning_synth.errors import DataError

IMAGES = dict.fromkeys(["images/a.jpg", "images/b.jpg", "images/c.jpg"])
TABLE = "file_name,label\nimages/a.jpg,cat\nimages/b.jpg,dog\nimages/c.jpg,cat\n"
LABELS = {"a": "cat", "b": "dog", "c": "cat"}


def get_labels(catalog):
    return {
        split: {record.file.stem: catalog.class_names[record.label] for record in records}
        for split, records in catalog.splits.items()
    }


@pytest.mark.parametrize(
    "table",
    [
        "Pets, labeled in May\n\n" + TABLE,
        "sep=;\r\n" + TABLE.replace(",", ";").replace("\n", ";;\r\n"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ', "').replace("\n", '"\n'),
        TABLE.replace("\n", "\r"),
        TABLE.replace("images/", "images\\") + ",\n,\n",
        TABLE.partition("\n")[2],
        TABLE.replace("dog\n", "dog\nfile_name,label\n"),
        "id,Image Index,label\n1,a.jpg,cat\n2,b.jpg,dog\n3,c.jpg,cat",
        ",Image ID,Class\n0,a,cat\n1,b,dog\n2,c,cat",
    ],
)
@pytest.mark.parametrize("name", ["metadata.csv", "labels.csv"])
def test_spreadsheet_variants_give_the_same_labels(write_files, name, table):
    catalog = read_dataset(write_files(IMAGES | {name: table}))
    assert (get_labels(catalog), catalog.problems) == ({"train": LABELS}, [])


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        (TABLE + "images/a.jpg,cat", "duplicate rows"),
        (TABLE + ",dog", "no file name"),
        (TABLE.replace("label", "label,corrected").replace("dog", "dog,cat"), "'corrected' in"),
        (TABLE.replace("label", "label,").replace("dog", "dog,cat"), "'column_3' in"),
    ],
)
def test_unused_cells_are_reported(write_files, table, problem):
    catalog = read_dataset(write_files(IMAGES | {"metadata.csv": table}))
    assert get_labels(catalog) == {"train": LABELS}
    assert [problem in line and "metadata.csv" in line for line in catalog.problems] == [True]


@pytest.mark.parametrize("value", ["", "#N/A", "NaN", "-1.0"])
def test_missing_value_is_not_a_class(write_files, value):
    catalog = read_dataset(write_files(IMAGES | {"metadata.csv": TABLE.replace("c.jpg,cat", f"c.jpg,{value}")}))
    assert get_labels(catalog) == {"train": {"a": "cat", "b": "dog"}}
    assert "no label in the table" in catalog.problems[0]


def test_label_with_several_classes_is_reported(write_files):
    catalog = read_dataset(write_files(IMAGES | {"metadata.csv": TABLE.replace("c.jpg,cat", "c.jpg,cat dog")}))
    assert "several classes" in catalog.problems[0]


@pytest.mark.parametrize("label", ["CAT", "cat.", "cat\0", "cat\u200b"])
def test_misspelled_label_is_reported(write_files, label):
    catalog = read_dataset(write_files(IMAGES | {"metadata.csv": TABLE.replace("c.jpg,cat", f"c.jpg,{label}")}))
    assert "differ only in letter case or spelling" in catalog.problems[0]


def test_repeated_column_is_rejected(write_files):
    with pytest.raises(DataError, match=r"metadata\.csv .*'label' occurs twice"):
        read_dataset(write_files(IMAGES | {"metadata.csv": TABLE.replace("label", "label,Label")}))


def test_image_in_two_splits_is_held_out(write_files):
    table = "file_name,label,split\na.jpg,cat,train\nb.jpg,dog,train\nc.jpg,cat,train\nc.jpg,cat,val"
    catalog = read_dataset(write_files(IMAGES | {"metadata.csv": table}))
    assert get_labels(catalog) == {"train": {"a": "cat", "b": "dog"}, "val": {"c": "cat"}}


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "id,target\na,cat\nb,dog", "val.csv": "id,target\nc,cat"},
        {"train_list.txt": "images/a.jpg cat\nimages/b.jpg dog", "val_list.txt": "images/c.jpg cat"},
        {"meta/train.txt": "a cat\nb dog", "meta/val.txt": "c cat"},
    ],
)
def test_tables_named_after_splits_give_classes_and_splits(write_files, tables):
    catalog = read_dataset(write_files(IMAGES | tables))
    assert (get_labels(catalog), catalog.problems) == ({"train": {"a": "cat", "b": "dog"}, "val": {"c": "cat"}}, [])


def test_kaggle_sample_submission_gives_no_labels(write_files):
    files = dict.fromkeys(["train/1.jpg", "train/2.jpg", "test/1.jpg"])
    tables = {"train.csv": "id,label\n1,cat\n2,dog", "sample_submission.csv": "id,label\n1,dog", "test.csv": "id\n1"}
    catalog = read_dataset(write_files(files | tables))
    assert get_labels(catalog) == {"train": {"1": "cat", "2": "dog"}}
    assert "sample_submission.csv" in catalog.problems[-1]


@pytest.mark.parametrize(
    ("name", "table"), [("pets.csv", TABLE), ("images_variant_train.txt", "a cat\nb dog\nc cat")], ids=["csv", "txt"]
)
def test_table_of_any_name_is_read_from_annotations(write_files, name, table):
    root = write_files(IMAGES | {name: table})
    with pytest.raises(DataError, match=f"No data set .*{name}"):
        read_dataset(root)
    assert get_labels(read_dataset(root, annotations={"train": name})) == {"train": LABELS}


def test_explicit_table_is_filtered_by_its_split_column(write_files):
    root = write_files(IMAGES | {"pets.csv": "file,label,split\na,cat,train\nb,dog,val\nc,cat,test"})
    catalog = read_dataset(root, annotations={"train": "pets.csv", "val": "pets.csv"})
    assert get_labels(catalog) == {"train": {"a": "cat"}, "val": {"b": "dog"}}


@pytest.mark.parametrize("class_directories", [[], ["stop/x.jpg", "yield/y.jpg"]])
def test_table_of_boxes_is_rejected(write_files, class_directories):
    table = "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,100,50,cat,10,5,30,35"
    files = {"train/a.jpg": None, "train/_annotations.csv": table, "valid/a.jpg": None, "valid/_annotations.csv": table}
    with pytest.raises(DataError, match=r"_annotations\.csv contains boxes"):
        read_dataset(write_files(files | dict.fromkeys(class_directories)))
