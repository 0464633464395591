"""Samples whose labels are not their source's, and instance masks."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from shapes import assert_labels_match_pixels, compute_mask_box, edit_shapes, write_shapes
from support import Noise, create_noise_data, fit, list_pool_images
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from lightning_synth import Sample, SynthError
from lightning_synth.data import read_dataset, write_dataset
from lightning_synth.data.masks import decode_mask
from lightning_synth.reports import write_report
from lightning_synth.tasks import DetectionTask

ObjectShuffler = runpy.run_path(str(Path(__file__).parents[2] / "examples/moving_generator.py"))["ObjectShuffler"]


class LeftHalf(Noise):
    """The left half of the source, with the one object that lies there."""

    def __init__(self, **changes):
        super().__init__()
        self.changes = changes

    def generate_sample(self, request):
        record = request.source.record
        labels = {"boxes": record.boxes[:1], "labels": record.labels[:1], "masks": decode_mask(record, 0)[None, :, :60]}
        return Sample(record.load().crop((0, 0, 60, 80)), **labels | self.changes)


@pytest.fixture
def shapes(tmp_path):
    return write_shapes(tmp_path / "shapes", images=6)


def load_examples(data):
    return [pair for batch in data.train_dataloader() for pair in zip(*batch, strict=True)]


@pytest.mark.parametrize("options", [{}, {"mode": "online"}, {"num_workers": 1, "paste": True}], ids=str)
def test_generator_that_moves_objects_trains_with_its_labels(shapes, options):
    pairs = load_examples(create_noise_data(shapes, ObjectShuffler(), first_label=0, **options))
    assert sum(target["is_synthetic"] and image.shape[2] < 60 for image, target in pairs) == 12
    for image, target in pairs:
        assert_labels_match_pixels(image, target["boxes"], target["labels"])


def test_samples_with_labels_are_trained_on_reported_and_exported(shapes):
    data, task = create_noise_data(shapes, ObjectShuffler()), DetectionTask(3, "tiny")
    assert fit(data, task, max_epochs=1).global_step == 3

    halves = create_noise_data(shapes, LeftHalf())
    halves.export("out")
    exported = [record for record in read_dataset("out").splits["train"] if record.is_synthetic]
    assert [(record.size, len(record.boxes)) for record in exported] == [((60, 80), 1)] * 12
    assert all(compute_mask_box(decode_mask(record, 0)) == record.boxes[0].tolist() for record in exported)
    page = write_report(halves, feature_model=None).read_text()
    assert "<bdi>green</bdi></th><td>4</td><td>4</td>" in page
    assert "<bdi>blue</bdi></th><td>2</td><td>0</td>" in page


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": [[10, 10, 90, 30]]}, "inside the image"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "XYXY pixels"),
        ({"boxes": [[30, 30, 10, 10]]}, "XYXY pixels"),
        ({"boxes": [[1, 1, float("nan"), 9]]}, "XYXY pixels"),
        ({"boxes": [1, 1, 9, 9]}, r"\(N, 4\)"),
        ({"labels": [3]}, "from 0 to 2"),
        ({"labels": ["red"]}, "class indices"),
        ({"labels": None}, "one for each box"),
        ({"masks": np.ones((1, 9, 9))}, r"Give \(1, 80, 60\)"),
        ({"masks": np.zeros((1, 80, 60))}, "is empty"),
        ({"boxes": [[0, 77, 60, 80]]}, "lies outside it"),
        ({"masks": None}, "masks=True needs"),
    ],
)
def test_invalid_labels_raise_and_nothing_is_stored(shapes, changes, message):
    with pytest.raises(SynthError, match=rf"LeftHalf made for .*train\d\.png.*{message}"):
        create_noise_data(shapes, LeftHalf(**changes), masks=True).generate()
    assert not list_pool_images()


def test_sample_may_have_no_objects(shapes):
    pairs = load_examples(create_noise_data(shapes, LeftHalf(boxes=[], labels=[], masks=None), masks=True))
    assert {target["masks"].shape for _, target in pairs if target["is_synthetic"]} == {(0, 80, 60)}


def test_sample_with_edited_labels_is_regenerated(shapes):
    create_noise_data(shapes, LeftHalf()).generate()
    path = list_pool_images()[0].with_suffix(".json")
    record = json.loads(path.read_text())
    record["annotations"]["labels"] = [99]
    path.write_text(json.dumps(record))
    create_noise_data(shapes, generator := LeftHalf()).generate()
    assert len(generator.seeds) == 1


def build_albumentations_crop():
    import albumentations as A

    return A.Compose([A.HorizontalFlip(), A.RandomCrop(50, 60)], A.BboxParams("pascal_voc"))


@pytest.mark.parametrize("format", ["coco", "yolo"])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"max_size": 60},
        lambda: {"train_transform": v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(40)]), "num_workers": 1},
        lambda: {"train_transform": build_albumentations_crop()},
    ],
    ids=["max_size", "torchvision in a worker", "albumentations"],
)
def test_masks_are_transformed_with_the_pixels(shapes, format, options):
    write_dataset(read_dataset(shapes), "converted", format)
    data = create_noise_data("converted", LeftHalf(), masks=True, first_label=0, **options())
    for image, target in load_examples(data):
        masks = target["masks"]
        assert (masks.dtype, masks.shape) == (torch.uint8, (len(target["boxes"]), *image.shape[1:]))
        is_foreground = image.amax(0) > 0.5
        assert (is_foreground ^ masks.bool().any(0)).sum() <= 0.15 * is_foreground.sum()
        assert all(image[label][mask.bool()].mean() > 0.7 for label, mask in zip(target["labels"], masks, strict=True))
    assert data.eval_dataset()[0][1]["masks"].sum((1, 2)).min() > 0


def test_each_mirror_image_in_a_reflected_border_has_its_own_mask(shapes):
    import albumentations as A
    import cv2

    zoom_out = A.OneOf([A.Affine(scale=0.5, border_mode=cv2.BORDER_REFLECT_101, p=1)], p=1)
    transform = A.Compose([zoom_out], A.BboxParams("pascal_voc"))
    data = create_noise_data(shapes, expansion=1, masks=True, train_transform=transform)
    _, target = data.train_dataset()[0]
    assert len(target["boxes"]) > max(len(record.boxes) for record in data.splits["train"])
    np.testing.assert_allclose(masks_to_boxes(target["masks"]), target["boxes"], atol=3)


def test_transform_that_needs_other_images_is_rejected(shapes):
    import albumentations as A

    transform = A.Compose([A.Mosaic(p=0.01)], A.BboxParams("pascal_voc"))
    with pytest.raises(SynthError, match=r"Mosaic is not supported.*mosaic_metadata"):
        create_noise_data(shapes, expansion=1, train_transform=transform).train_dataset()


def test_object_without_a_mask_is_reported(shapes):
    edit_shapes(shapes, lambda coco: coco["annotations"][5].pop("segmentation"))
    with pytest.raises(SynthError, match=r"train2\.png has no mask \(1 of the \d+ objects"):
        create_noise_data(shapes, masks=True).train_dataset()


def test_export_has_synthetic_masks_only_with_masks_enabled(shapes):
    for masks in (True, False):
        create_noise_data(shapes, masks=masks).export(f"out_{masks}")
        exported = [record for record in read_dataset(f"out_{masks}").splits["train"] if record.is_synthetic]
        assert {decode_mask(record, 0) is not None for record in exported} == {masks}


def test_crowd_in_a_sample_with_a_new_object_is_not_trained_on(shapes):
    class ExtraObject(Noise):
        def generate_sample(self, request):
            record = request.source.record
            return Sample(record.load(), boxes=[*record.boxes, [1, 1, 9, 9]], labels=[*record.labels, 0])

    edit_shapes(shapes, lambda coco: [entry.update(iscrowd=1) for entry in coco["annotations"][::2]])
    counts = {
        (target["is_synthetic"], len(target["boxes"]))
        for _, target in load_examples(create_noise_data(shapes, ExtraObject()))
    }
    assert counts == {(False, 1), (True, 2)}
