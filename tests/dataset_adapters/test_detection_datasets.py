import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import create_noise_data, get_synthetic_hashes, load_first_epoch
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision.datasets import CocoDetection, VOCDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

from lightning_synth import SynthError
from lightning_synth.data import read_dataset, write_dataset
from lightning_synth.data.datasets import read_dataset_objects
from lightning_synth.data.masks import decode_mask

NAMES = ["cat", "dog", "owl"]
BOX = [10, 20, 40, 60]


def create_image(index=0):
    """Return a white box on dark noise."""
    array = np.random.RandomState(index).randint(100, size=(80, 100, 3), dtype=np.uint8)
    array[20:60, 10:40] = 255
    return Image.fromarray(array)


def find_white_box(record):
    return list(record.load().convert("L").point(lambda value: 255 * (value > 180)).getbbox())


def read_catalog(train, class_names=None, val=None, **options):
    return read_dataset_objects({"train": train, "val": val, "test": None}, "detection", class_names, **options)


def list_objects(catalog):
    return [
        ([catalog.class_names[label] for label in record.labels], record.boxes.tolist(), record.crowd.tolist())
        for record in catalog.splits["train"]
    ]


def create_items(*labels):
    return [(create_image(n), {"boxes": [BOX], "labels": [label]}) for n, label in enumerate(labels)]


@pytest.fixture
def coco():
    """Eight images, of which the last is empty, with the category ids 3, 7 and 9."""
    Path("coco").mkdir()
    for index in range(8):
        create_image(index).save(f"coco/{index}.png")
    common_fields = {"bbox": [10, 20, 30, 40], "area": 600, "segmentation": [[10, 20, 40, 20, 40, 60]]}
    document = {
        "images": [{"id": 10 + n, "file_name": f"{n}.png", "width": 100, "height": 80} for n in range(8)],
        "categories": [{"id": id_, "name": name} for id_, name in zip([3, 7, 9], NAMES, strict=True)],
        "annotations": [
            {"id": n + 1, "image_id": 10 + n, "category_id": [3, 7, 9][n % 3], "iscrowd": int(n == 6)} | common_fields
            for n in range(7)
        ],
    }
    Path("coco/train.json").write_text(json.dumps(document))
    return "coco", "coco/train.json"


@pytest.mark.parametrize(
    "create_dataset",
    [
        CocoDetection,
        lambda *coco: CocoDetection(*coco, transform=v2.Resize(16)),
        lambda *coco: wrap_dataset_for_transforms_v2(CocoDetection(*coco)),
        lambda *coco: ConcatDataset(
            [Subset(CocoDetection(*coco), indices) for indices in (range(3), torch.arange(3, 8))]
        ),
    ],
)
def test_coco_detection_matches_the_coco_reader_without_opening_images(coco, create_dataset, monkeypatch):
    expected = read_dataset("coco")
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        catalog = read_catalog(create_dataset(*coco))
    assert (list_objects(catalog), catalog.category_ids) == (list_objects(expected), [3, 7, 9])
    for record, expected_record in zip(catalog.splits["train"], expected.splits["train"], strict=True):
        assert (record.image_id, record.load(), list(record.areas)) == (
            expected_record.image_id,
            expected_record.load(),
            list(expected_record.areas),
        )
        assert list(record.segmentations) == list(expected_record.segmentations)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, wrap_dataset_for_transforms_v2])
def test_voc_detection_matches_the_voc_reader(coco, wrap):
    write_dataset(read_dataset("coco"), "VOCdevkit/VOC2012", "voc")
    catalog = read_catalog(wrap(VOCDetection(".")))
    assert list_objects(catalog) == list_objects(read_dataset("coco"))
    assert list_objects(read_catalog(list(VOCDetection(".")))) == list_objects(catalog)


@pytest.mark.parametrize(("resize", "scale"), [([], 1), ([v2.Resize((40, 50))], 0.5)])
def test_wrapped_dataset_keeps_only_deterministic_transforms(coco, resize, scale):
    transform = v2.Compose([v2.ToImage(), v2.RandomZoomOut(), *resize, v2.RandomHorizontalFlip()])
    dataset = wrap_dataset_for_transforms_v2(CocoDetection(*coco, transforms=transform), ["boxes", "labels", "masks"])
    catalog = pickle.loads(pickle.dumps(read_catalog(dataset)))
    assert [names for names, _, _ in list_objects(catalog)] == [*([NAMES[n % 3]] for n in range(7)), []]
    for record in catalog.splits["train"][:7]:
        assert record.boxes.tolist() == [find_white_box(record)] == [[side * scale for side in BOX]]
        assert decode_mask(record, 0).sum() == pytest.approx(600 * scale**2, rel=0.1)


def test_subclass_can_renumber_coco_categories(coco):
    class Renumbered(CocoDetection):
        def __getitem__(self, index):
            image, rows = super().__getitem__(index)
            return image, [row | {"category_id": {3: 3, 7: 2, 9: 1}[row["category_id"]]} for row in rows]

    with pytest.raises(SynthError, match="class_names"):
        read_catalog(Renumbered(*coco))
    assert list_objects(read_catalog(Renumbered(*coco), NAMES[::-1])) == list_objects(read_dataset("coco"))


def test_coco_classes_can_be_renamed_and_annotations_edited_in_memory(coco):
    dataset = CocoDetection(*coco)
    catalog = read_catalog(dataset, ["Katze", "Hund", "Eule"])
    assert [names for names, _, _ in list_objects(catalog)[:3]] == [["Katze"], ["Hund"], ["Eule"]]
    with pytest.raises(SynthError, match="does not match"):
        read_catalog(dataset, ["dog", "Katze", "owl"])
    dataset.coco.anns[2]["category_id"] = 9
    assert list_objects(read_catalog(dataset, ["Katze", "Hund", "Eule"])) != list_objects(catalog)


class RandomFlipDataset(Dataset):
    classes = ("__background__", "cat")

    def __init__(self, transform=None):
        self.transform = transform

    def __len__(self):
        return 12

    def __getitem__(self, index):
        image, boxes = np.array(create_image(index)), [BOX]
        if self.transform:
            result = self.transform(image=image, bboxes=boxes, labels=[1])
            image, boxes = result["image"], result["bboxes"]
        elif random.random() < 0.5:
            image, boxes = image[:, ::-1].copy(), [[60, 20, 90, 60]]
        return image, {"boxes": torch.tensor(np.array(boxes)), "labels": torch.tensor([1])}


def create_albumentations_transform():
    A = pytest.importorskip("albumentations")
    return A.Compose([A.HorizontalFlip(), A.Affine(rotate=(-9, 9))], A.BboxParams("pascal_voc", ["labels"]))


@pytest.mark.parametrize("albumentations", [False, True])
def test_random_items_are_reproducible_and_match_their_boxes(albumentations):
    runs = []
    for _ in range(2):
        dataset = RandomFlipDataset(create_albumentations_transform() if albumentations else None)
        records = pickle.loads(pickle.dumps(read_catalog(dataset))).splits["train"]
        assert all(np.allclose(record.boxes, [find_white_box(record)]) for record in records)
        runs.append([record.load() for record in records])
        assert {find_white_box(record)[0] for record in records} == ({10} if albumentations else {10, 60})
    assert runs[0] == runs[1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dataset_loads_in_workers_and_exports():
    data = create_noise_data(RandomFlipDataset(), num_workers=1, val_fraction=0)
    assert len(get_synthetic_hashes(load_first_epoch(data))) == 24
    data.export("out")
    assert len(read_dataset("out").splits["train"]) == 36


@pytest.mark.parametrize(
    ("format", "box"),
    [("XYXY", BOX), ("XYWH", [10, 20, 30, 40]), ("CXCYWH", [25, 40, 30, 40]), ("CXCYWHR", [25.0, 40, 40, 30, 90])],
)
def test_bounding_boxes_are_converted_from_any_format(format, box):
    target = {"boxes": BoundingBoxes([box], format=format, canvas_size=(80, 100)), "labels": torch.tensor([1])}
    assert np.allclose(read_catalog([(create_image(), target)], ["cat"]).splits["train"][0].boxes, [BOX])


def test_box_repair_keeps_labels_masks_and_areas_aligned():
    masks = torch.zeros(3, 80, 100, dtype=torch.uint8)
    masks[2, 70:, 90:] = 1
    target = {"boxes": torch.tensor([BOX, [5, 5, 5, 9], [90, 70, 110, 90]]), "labels": torch.tensor([1, 2, 3])}
    target |= {"masks": masks, "iscrowd": torch.tensor([0, 0, 1]), "area": [7, 8, 9], "image_id": torch.tensor([42])}
    catalog = read_catalog([(create_image(), target)], NAMES)
    assert list_objects(catalog) == [(["cat", "owl"], [BOX, [90, 70, 100, 80]], [False, True])]
    (record,) = catalog.splits["train"]
    assert (record.image_id, record.areas.tolist(), decode_mask(record, 1).sum()) == (42, [7, 9], 100)
    assert len(catalog.problems) == 2


@pytest.mark.parametrize(
    ("labels", "names", "first_label", "expected", "is_ambiguous"),
    [
        ([0, 1], NAMES, 1, ["cat", "dog"], False),
        ([2, 3], NAMES, 0, ["dog", "owl"], False),
        ([1, 2], ["__background__", *NAMES], 0, ["cat", "dog"], False),
        ([1, 2], NAMES, 1, ["cat", "dog"], True),
        ([1, 2], NAMES, 0, ["dog", "owl"], True),
        (["owl", "cat"], NAMES, 1, ["owl", "cat"], False),
    ],
)
def test_labels_count_from_0_or_1(labels, names, first_label, expected, is_ambiguous):
    catalog = read_catalog(create_items(*labels), names, first_label=first_label)
    assert (catalog.class_names, [names[0] for names, _, _ in list_objects(catalog)]) == (NAMES, expected)
    assert any("from 0 or from 1" in line for line in catalog.problems) == is_ambiguous


def test_first_label_is_inferred_from_all_splits():
    assert list_objects(read_catalog(create_items(1), NAMES, val=create_items(0)))[0][0] == ["dog"]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (create_items(0, 3), "labels 0 and 3"),
        (create_items(1, 5), "Item 1 .* label 5"),
        ([(create_image(), {"boxes": [BOX] * 2, "labels": [1, 1], "angle": torch.tensor([0, 30])})], "`angle` of '30'"),
        ([(create_image(), 1)], "`boxes` and `labels`"),
        ([(create_image(), {"boxes": [BOX], "labels": [1, 2]})], "1 boxes but 2"),
        ([(create_image(), {"boxes": [[1, 2, 3]], "labels": [1]})], r"shape \(1, 3\)"),
        ([(create_image(), {"boxes": [BOX], "labels": [1], "masks": torch.ones(1, 8, 8)})], "mask of shape"),
        ([(create_image(), {"boxes": [[50, 50, 10, 10]] * 2, "labels": [1, 1]})], "end before they start"),
        ([(create_image(), {"boxes": [[0.5, 0.5, 0.2, 0.2]], "labels": [1]})], "fractions"),
        ([(create_image().resize((20, 16)), {"boxes": [BOX] * 3, "labels": [1] * 3})], "resize the boxes"),
        (
            [(create_image(), {"boxes": BoundingBoxes([BOX], format="XYXY", canvas_size=(99, 99)), "labels": [1]})],
            "canvas",
        ),
    ],
)
def test_invalid_target_raises_with_the_cause(dataset, message):
    with pytest.raises(SynthError, match=message):
        read_catalog(dataset, NAMES)


def test_coco_rotation_and_keypoints_are_read_as_in_files(coco):
    dataset = CocoDetection(*coco)
    dataset.coco.anns[1] |= {"attributes": {"rotation": 90}, "segmentation": [], "keypoints": [20, 30, 2]}
    record = read_catalog(dataset).splits["train"][0]
    assert np.allclose(record.boxes, [[5, 25, 45, 55]])
    assert record.extras[0]["keypoints"] == [20, 30, 2]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_exported_synthetic_images_are_marked_as_synthetic(coco):
    create_noise_data("coco", val_fraction=0, expansion=2).export("out")
    records = read_catalog(CocoDetection("out/images/train", "out/annotations/instances_train.json")).splits["train"]
    assert [record.is_synthetic for record in records] == [False] * 8 + [True] * 6


def test_unread_target_keys_are_reported():
    target = {"boxes": [BOX], "labels": [3], "image_id": 4, "angle": [0], "is_verified": torch.tensor([0])}
    (problem,) = read_catalog([(create_image(), target)], NAMES).problems
    assert "'is_verified' in the train Dataset" in problem


def test_coco_split_field_moves_images_out_of_train(coco):
    dataset = CocoDetection(*coco)
    for image_id, image in dataset.coco.imgs.items():
        image["split"] = "val" if image_id < 12 else "train"
    image_ids = {
        split: [record.image_id for record in records] for split, records in read_catalog(dataset).splits.items()
    }
    assert image_ids == {"train": list(range(12, 18)), "val": [10, 11]}


def test_box_that_fits_only_the_transposed_image_is_clipped():
    catalog = read_catalog([(create_image(), {"boxes": [[10, 20, 40, 95]], "labels": [3]})], NAMES)
    assert list_objects(catalog) == [(["owl"], [[10, 20, 40, 80]], [False])]


def test_thermal_files_of_a_coco_dataset_share_one_scale():
    images = [{"id": low, "file_name": f"{low}.png", "width": 400, "height": 4} for low in (7400, 7800)]
    for image in images:
        Image.fromarray(np.tile(np.arange(400, dtype=np.uint16), (4, 1)) + image["id"]).save(image["file_name"])
    Path("a.json").write_text(json.dumps({"images": images, "annotations": [], "categories": [{"id": 1, "name": "a"}]}))
    catalog = read_dataset_objects({"train": CocoDetection(".", "a.json")}, "detection", None)
    cold, warm = (np.asarray(record.load()) for record in catalog.splits["train"])
    assert cold.max() <= warm.min()
