import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from support import Noise, create_noise_data, edit_coco, fit, list_pool_images, load_first_epoch, read_directory
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_synth import Sample, SynthError, SyntheticCocoDataModule


def list_examples(loader):
    return [pair for images, targets in loader for pair in zip(images, targets, strict=True)]


class CopyGenerator(Noise):
    def generate_sample(self, request):
        return Sample(request.source.record.load())


@pytest.fixture
def squares(tmp_path):
    """Black 120 x 80 images, each with a red and a green rectangle exactly in their boxes."""
    root, boxes = tmp_path / "squares", [[10, 10, 30, 20], [70, 40, 40, 30]]
    (root / "images").mkdir(parents=True)
    for index in range(6):
        pixels = np.zeros((80, 120, 3), np.uint8)
        pixels[0, 0, 2] = index
        for channel, (x, y, width, height) in enumerate(boxes):
            pixels[y : y + height, x : x + width, channel] = 255
        Image.fromarray(pixels).save(root / f"images/{index}.png")
    coco = {
        "images": [{"id": index, "file_name": f"{index}.png", "width": 120, "height": 80} for index in range(6)],
        "categories": [{"id": 3, "name": "red"}, {"id": 7, "name": "green"}],
        "annotations": [
            {"id": 2 * index + row, "image_id": index, "category_id": (3, 7)[row], "bbox": box}
            for index in range(6)
            for row, box in enumerate(boxes)
        ],
    }
    (root / "annotations.json").write_text(json.dumps(coco))
    return root


def test_batches_have_the_format_of_torchvision_detectors(scenes):
    data, coco = create_noise_data(scenes), COCO(scenes / "annotations/instances_train.json")
    assert (data.num_classes, data.num_labels, data.category_ids) == (10, 11, list(range(1, 11)))
    images, targets = next(iter(data.train_dataloader()))
    assert type(images) is type(targets) is list
    for image, target in zip(images, targets, strict=True):
        assert (image.dtype, image.shape) == (torch.float32, (3, 64, 64))
        assert 0 <= image.min() < image.max() <= 1
        assert set(target) == {"boxes", "labels", "image_id", "is_synthetic"}
        assert isinstance(target["boxes"], tv_tensors.BoundingBoxes)
        annotations = coco.imgToAnns[target["image_id"]]
        assert target["boxes"].tolist() == [[x, y, x + w, y + h] for x, y, w, h in (a["bbox"] for a in annotations)]
        assert target["labels"].tolist() == [annotation["category_id"] for annotation in annotations]


def create_albumentations_pipeline(label_fields=None):
    A = pytest.importorskip("albumentations")
    steps = [A.HorizontalFlip(), A.RandomCrop(50, 60), A.Resize(75, 90)]
    return A.Compose(steps, A.BboxParams("pascal_voc", label_fields=label_fields), seed=0)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"train_transform": None},
        lambda: {"max_size": 60},
        lambda: {"train_transform": v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(40), v2.Resize(60)])},
        lambda: {"train_transform": create_albumentations_pipeline()},
        lambda: {"train_transform": create_albumentations_pipeline(["class_labels"]), "num_workers": 1},
    ],
    ids=["default flip", "max_size", "torchvision", "albumentations", "albumentations with label fields"],
)
def test_boxes_match_transformed_pixels(squares, options):
    data = create_noise_data(squares, CopyGenerator(), first_label=0, val_fraction=0, **options())
    for image, target in list_examples(data.train_dataloader()):
        assert max(image.shape) <= (data.max_size or 120)
        for label in (0, 1):
            rows, columns = torch.where(image[label] > 0.5)
            expected = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]] if len(rows) else []
            boxes = target["boxes"][target["labels"] == label]
            torch.testing.assert_close(boxes, torch.tensor(expected).float().reshape(-1, 4), atol=1, rtol=0)


def test_albumentations_without_bbox_params_raises(squares):
    A = pytest.importorskip("albumentations")
    with pytest.raises(SynthError, match="bbox_params"):
        load_first_epoch(create_noise_data(squares, train_transform=A.Compose([A.HorizontalFlip()])))


def test_crowd_regions_are_evaluated_but_not_trained_on(scenes):
    def mark_first_image_as_crowd(coco):
        for annotation in coco["annotations"]:
            annotation["iscrowd"] = int(annotation["image_id"] == 1)

    for split in ("train", "val"):
        edit_coco(scenes, split, mark_first_image_as_crowd)
    data = create_noise_data(scenes)
    (target,) = [target for _, target in list_examples(data.train_dataloader()) if target["image_id"] == 1]
    assert (target["boxes"].shape, target["is_synthetic"]) == ((0, 4), False)
    _, target = list_examples(data.val_dataloader())[0]
    assert target["iscrowd"].all()
    assert len(target["boxes"]) == len(target["area"]) > 0


def test_min_and_max_objects_select_the_sources(scenes):
    targets = [
        target
        for _, target in list_examples(create_noise_data(scenes, min_objects=2, max_objects=3).train_dataloader())
    ]
    eligible = {target["image_id"] for target in targets if len(target["boxes"]) in (2, 3)}
    assert (
        {target["image_id"] for target in targets if target["is_synthetic"]}
        == eligible
        != {target["image_id"] for target in targets}
    )


def test_fit_without_validation_images_warns_and_trains(squares):
    with pytest.warns(UserWarning, match="no validation images"):
        assert len(fit(create_noise_data(squares, val_fraction=0), max_epochs=1).epochs[0]) == 18


def test_constructor_reads_nothing_and_missing_root_is_named():
    data = SyntheticCocoDataModule(expansion=3)
    with pytest.raises(SynthError, match="data/coco"):
        data.prepare_data()
    assert not list(Path().iterdir())


@pytest.mark.parametrize("corruption", ["json", "missing", "corrupt"])
def test_corrupt_data_is_named_and_pool_is_unchanged(scenes, corruption):
    load_first_epoch(create_noise_data(scenes, CopyGenerator()))
    before = {path: path.read_bytes() for path in list_pool_images()}
    path = scenes / "annotations/instances_train.json" if corruption == "json" else min((scenes / "train").iterdir())
    path.unlink() if corruption == "missing" else path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(SynthError, match=path.name):
        load_first_epoch(create_noise_data(scenes, CopyGenerator()))
    assert {path: path.read_bytes() for path in list_pool_images()} == before


def test_export_contains_real_and_synthetic_images_with_their_boxes(squares, tmp_path):
    create_noise_data(squares, val_fraction=0).export(tmp_path / "out")
    coco = COCO(tmp_path / "out/annotations/instances_train.json")
    assert (len(coco.imgs), set(coco.cats)) == (18, {3, 7})
    assert all([a["bbox"] for a in coco.imgToAnns[i]] == [[10, 10, 30, 20], [70, 40, 40, 30]] for i in coco.imgs)

    create_noise_data(squares, val_fraction=0).export(tmp_path / "only", "yolo", synthetic_only=True)
    exported = {Image.open(path).tobytes() for path in (tmp_path / "only").rglob("*.png")}
    assert exported == {Image.open(path).tobytes() for path in list_pool_images()}


def test_export_to_nonempty_directory_raises_before_generation(squares):
    generator, before = Noise(), read_directory(squares)
    with pytest.raises(SynthError, match="not an empty directory"):
        create_noise_data(squares, generator).export(squares)
    assert (generator.loads, read_directory(squares)) == (0, before)
