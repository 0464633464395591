import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, List, Value
from datasets import Image as ImageFeature
from PIL import Image, ImageFile
from support import Noise, create_noise_data, get_synthetic_hashes, load_first_epoch
from torch.utils.data import Subset

from lightning_synth import BOBFewShotDataModule, SynthError
from lightning_synth.data.datasets import read_dataset_objects
from lightning_synth.pool import Hashes

NAMES = ["owl", "cat"]
CORNERS = np.array([[10, 20, 40, 60], [60, 50, 95, 78], [2, 3, 30, 20], [70, 4, 99, 30]], float)
XYWH = np.hstack([CORNERS[:, :2], CORNERS[:, 2:] - CORNERS[:, :2]])
CXCYWH = np.hstack([CORNERS[:, :2] + XYWH[:, 2:] / 2, XYWH[:, 2:]])
IMAGE_SIZE = [100, 80, 100, 80]


def create_images(count, start=0):
    shape = (80, 100, 3)
    return [
        Image.fromarray(np.random.RandomState(start + n).randint(256, size=shape, dtype="u1")) for n in range(count)
    ]


def create_classification_dataset(labels, start=0):
    features = Features({"img": ImageFeature(), "label": ClassLabel(names=NAMES)})
    return Dataset.from_dict({"img": create_images(len(labels), start), "label": labels}, features)


def create_detection_dataset(boxes, as_rows=False, key="bbox", category=1, areas=None):
    """Return a Dataset with one image per box, and one image without objects."""
    fields = {key: List(Value("float64")), "category": ClassLabel(names=NAMES), "area": Value("float64")}
    areas = [None] * len(boxes) if areas is None else areas
    rows = [[{key: list(box), "category": category, "area": area}] for box, area in zip(boxes, areas, strict=True)]
    rows.append([])
    objects = rows if as_rows else [{name: [entry[name] for entry in row] for name in fields} for row in rows]
    feature = List(fields) if as_rows else {name: List(field) for name, field in fields.items()}
    features = Features({"image": ImageFeature(), "objects": feature})
    return Dataset.from_dict({"image": create_images(len(rows)), "objects": objects}, features)


def read_catalog(root, task="detection"):
    return read_dataset_objects({"train": root, "val": None, "test": None}, task, None)


def get_boxes(catalog):
    return np.concatenate([record.boxes for record in catalog.splits["train"]])


def test_dataset_dict_provides_splits_and_class_names():
    splits = {
        "train": create_classification_dataset([0, 1, 1, -1]),
        "validation": create_classification_dataset([1], 9),
        "test": create_classification_dataset([-1, -1], 20),
    }
    catalog = read_catalog(DatasetDict(splits).with_format("torch"), "classification")
    assert catalog.class_names == NAMES
    assert {split: [r.label for r in records] for split, records in catalog.splits.items()} == {
        "train": [0, 1, 1],
        "val": [1],
    }
    assert catalog.problems == ["unlabeled items, skipped: 3 (such as item 3 of train)"]
    copy = pickle.loads(pickle.dumps(catalog))
    assert [record.load() for record in copy.splits["train"]] == create_images(3)


def test_shuffled_rows_and_images_on_disk_keep_their_labels():
    for index, image in enumerate(create_images(4)):
        image.save(f"{index}.png")
    rows = {"scan": [f"{index}.png" for index in range(4)], "label": ["b", "a", "a", "c"]}
    dataset = Dataset.from_dict(rows).cast_column("scan", ImageFeature(decode=False)).select([3, 0, 1])
    catalog = read_catalog(Subset(dataset, [1, 0]), "classification")
    actual = [(record.load(), catalog.class_names[record.label]) for record in catalog.splits["train"]]
    assert actual == [(create_images(4)[0], "b"), (create_images(4)[3], "c")]


@pytest.mark.parametrize("task", ["classification", "detection"])
def test_images_are_decoded_once_and_only_for_hashing(task, monkeypatch):
    dataset = (
        create_classification_dataset([0, 1] * 10)
        if task == "classification"
        else create_detection_dataset(np.tile(XYWH, (5, 1)))
    )
    first = Hashes(Path("pool")).hash_images(read_catalog(dataset, task).splits["train"])
    decoded, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.extend(image.tile) or load(image))
    records = read_catalog(dataset, task).splits["train"]
    assert not decoded
    assert Hashes(Path("pool")).hash_images(records) == first
    assert 0 < len(decoded) <= 3


@pytest.mark.parametrize("as_rows", [False, True])
@pytest.mark.parametrize("boxes", [XYWH, CORNERS, XYWH / IMAGE_SIZE, CORNERS / IMAGE_SIZE, CXCYWH / IMAGE_SIZE])
def test_box_format_is_inferred(boxes, as_rows):
    catalog = read_catalog(create_detection_dataset(boxes, as_rows))
    assert np.allclose(get_boxes(catalog), CORNERS)
    assert [record.labels.tolist() for record in catalog.splits["train"]] == [[1]] * 4 + [[]]
    assert (catalog.class_names, catalog.problems) == (NAMES, [])


def test_boxes_that_fit_two_formats_need_an_area_or_a_name():
    boxes = np.array([[5 + n, 10, 40, 50] for n in range(8)], float)
    with pytest.raises(SynthError, match="could be xyxy or xywh"):
        read_catalog(create_detection_dataset(boxes))
    assert np.allclose(get_boxes(read_catalog(create_detection_dataset(boxes, key="xyxy"))), boxes)
    assert np.allclose(get_boxes(read_catalog(create_detection_dataset(boxes, areas=(40 - boxes[:, 0]) * 40))), boxes)
    assert np.allclose(
        get_boxes(read_catalog(create_detection_dataset(boxes, areas=[2000] * 8)))[:, 2], boxes[:, 0] + 40
    )
    small_catalog = read_catalog(create_detection_dataset(boxes[:2]))
    assert get_boxes(small_catalog)[0].tolist() == [5, 10, 45, 60]
    assert "read as XYWH" in small_catalog.problems[0]


def test_unlabeled_test_split_is_skipped():
    for test in (
        create_detection_dataset(XYWH, category=-1),
        create_detection_dataset([]),
        create_detection_dataset([]).remove_columns("objects"),
    ):
        assert list(read_catalog(DatasetDict(train=create_detection_dataset(XYWH), test=test)).splits) == ["train"]


@pytest.mark.parametrize(
    ("create_dataset", "message"),
    [
        (lambda: create_detection_dataset(XYWH * 9), "do not fit"),
        (lambda: create_detection_dataset(CORNERS, areas=CORNERS[:, 2:].prod(1)), "`area` implies"),
        (lambda: create_detection_dataset([[0.3, 0.3, 0.2, 0.2]]), "could be xywh or cxcywh"),
        (
            lambda: create_detection_dataset(XYWH).add_column("width", [50] * 5).add_column("height", [40] * 5),
            "are 50x40",
        ),
        (lambda: create_detection_dataset(XYWH).to_iterable_dataset(), "streaming"),
        (lambda: create_detection_dataset(XYWH).remove_columns("image"), "0 Image columns"),
        (lambda: create_classification_dataset([0]), "Add the column `objects`"),
        (lambda: DatasetDict(test=create_classification_dataset([0])), "no split named `train`"),
    ],
)
def test_invalid_dataset_raises_with_the_cause(create_dataset, message):
    with pytest.raises(SynthError, match=message):
        read_catalog(create_dataset())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_both_data_modules_accept_a_hugging_face_dataset():
    assert (
        len(
            get_synthetic_hashes(
                load_first_epoch(create_noise_data(create_detection_dataset(XYWH), val_fraction=0, num_workers=1))
            )
        )
        == 8
    )
    options = {"images_per_class": 3, "image_size": 16, "val_fraction": 0, "synthetic_ratio": None}
    data = BOBFewShotDataModule(create_classification_dataset([0, 1] * 2), Noise(), return_origin=True, **options)
    assert sorted(label for _, _, label in load_first_epoch(data)) == [0] * 5 + [1] * 5


def test_reading_files_imports_neither_torch_nor_datasets():
    code = "import sys, lightning_synth.data; assert not {'torch', 'datasets'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("container", [list, Dataset.from_list])
def test_thermal_images_share_one_scale(container):
    ramp = np.tile(np.arange(400, dtype=np.uint16), (4, 1))
    train, val = (container([{"image": Image.fromarray(ramp + low), "label": "a"}]) for low in (7400, 7800))
    splits = read_dataset_objects({"train": train, "val": val}, "classification", None).splits
    cold, warm = (np.asarray(splits[split][0].load()) for split in ("train", "val"))
    assert cold.max() <= warm.min()
    assert min(np.ptp(cold), np.ptp(warm)) > 110
