import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from pycocotools import mask as coco_mask
from support import Noise, create_noise_data, create_quiet_trainer, fit
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from lightning_synth import SynthError, SyntheticCocoDataModule
from lightning_synth.tasks import DetectionTask

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to `self.log")

SMALL_RCNN = {"min_size": 64, "max_size": 64, "box_batch_size_per_image": 8, "rpn_post_nms_top_n_test": 4}


def make_target(*labels):
    """Squares of 10 pixels in a row, with masks that fill them."""
    boxes = torch.tensor([[12.0 * n, 0, 12 * n + 10, 10] for n in range(len(labels))]).reshape(-1, 4)
    masks = torch.zeros(len(labels), 64, 64, dtype=torch.uint8)
    for n, mask in enumerate(masks):
        mask[:10, 12 * n : 12 * n + 10] = 1
    labels = torch.tensor(labels, dtype=torch.long)
    extras = {"iscrowd": torch.zeros_like(labels), "area": torch.full((len(labels),), 100.0), "image_id": 7}
    return {"boxes": boxes, "labels": labels, "masks": tv_tensors.Mask(masks)} | extras


def make_loader(*targets):
    return DataLoader([([torch.rand(3, 64, 64) for _ in targets], list(targets))], batch_size=None)


def fix_detections(task, *labels, mask_rows=10):
    """Make `task` detect `make_target(*labels)` in every image, with the top `mask_rows` of each mask."""
    prediction = make_target(*labels)
    masks = prediction["masks"].as_subclass(torch.Tensor).float()[:, None]
    masks[:, :, mask_rows:] = 0.4
    detections = {
        "boxes": prediction["boxes"],
        "labels": prediction["labels"],
        "scores": torch.ones(len(labels)),
        "masks": masks,
    }
    task.forward = lambda images: [detections] * len(images)
    return task


def get_class_scores(scores):
    return {name.partition("/")[2]: value for name, value in scores.items() if "_ap/" in name}


def make_mask_rcnn():
    return DetectionTask(2, "maskrcnn_resnet50_fpn", False, SMALL_RCNN, class_names=["cat", "dog"])


def test_mixed_precision_does_not_round_boxes():
    task = DetectionTask(2, "tiny", model_options={"min_size": 32, "max_size": 1024}).eval()
    task.detector.score_thresh, images = 0, [torch.rand(3, 32, 1024)]
    (exact,) = task(images)
    with torch.autocast("cpu", torch.bfloat16):
        (mixed,) = task(images)
    assert exact["boxes"].max() > 512
    torch.testing.assert_close(mixed, exact)


def test_tiny_detector_fits_training_images(scenes):
    seed_everything(0)
    data, task = create_noise_data(scenes, expansion=1, batch_size=12), DetectionTask(10, "tiny", learning_rate=1e-2)
    training_images = DataLoader([next(iter(data.train_dataloader()))], batch_size=None)  # decoded once
    fit(training_images, task, max_epochs=100, limit_val_batches=0)
    assert create_quiet_trainer().validate(task, training_images, verbose=False)[0]["val_map_50"] > 0.5


@pytest.mark.parametrize(
    ("model", "options"),
    [("fasterrcnn_mobilenet_v3_large_320_fpn", SMALL_RCNN), ("retinanet_resnet50_fpn", {"min_size": 64})],
)
def test_torchvision_detectors_train_and_reload(scenes, model, options):
    task = DetectionTask(10, model, pretrained_backbone=False, model_options=options, optimizer="sgd")
    trainer = create_quiet_trainer(max_steps=1, limit_val_batches=1)
    trainer.fit(task, create_noise_data(scenes, batch_size=2))
    trainer.save_checkpoint("saved.ckpt", weights_only=True)
    torch.testing.assert_close(DetectionTask.load_from_checkpoint("saved.ckpt").state_dict(), task.state_dict())


def test_unknown_detector_error_lists_choices():
    with pytest.raises(SynthError, match="fcos_resnet50_fpn"):
        DetectionTask(3, "yolo")


def test_first_label_zero_raises(scenes):
    with pytest.raises(SynthError, match="first_label=1"):
        fit(create_noise_data(scenes, first_label=0), DetectionTask(10, "tiny"), max_steps=1)


def test_each_class_in_split_has_average_precision():
    task = fix_detections(DetectionTask(4, "tiny", class_names=["absent", "found", "missed", "false_positive"]), 2, 4)
    (scores,) = create_quiet_trainer().test(task, make_loader(make_target(2, 3)), verbose=False)
    assert get_class_scores(scores) == {"found": 1, "missed": 0}
    assert scores["test_map"] == 0.5


def test_unnamed_class_is_logged_by_label():
    (scores,) = create_quiet_trainer().validate(
        fix_detections(DetectionTask(1, "tiny"), 1), make_loader(make_target(1)), verbose=False
    )
    assert get_class_scores(scores) == {"1": 1}


def test_class_names_default_to_those_of_datamodule(scenes):
    data = create_noise_data(scenes)
    (scores,) = create_quiet_trainer().validate(DetectionTask(10, "tiny"), data, verbose=False)
    present = {
        data.class_names[label - 1] for _, batch in data.val_dataloader() for t in batch for label in t["labels"]
    }
    assert set(get_class_scores(scores)) == present


def test_class_names_become_distinct_safe_metric_names(tmp_path):
    names = ["C#", "C+", "../up", 'a,"b"\n{c}', "grüne Ampel"]
    task = fix_detections(DetectionTask(5, "tiny", class_names=names), 1)
    (scores,) = create_quiet_trainer(logger=CSVLogger(tmp_path)).validate(
        task, make_loader(make_target(1, 2, 3, 4, 5)), verbose=False
    )
    assert get_class_scores(scores) == {"C_": 1, "C__2": 0, "_._up": 0, "a__b___c_": 0, "grüne Ampel": 0}


def test_tiny_detector_on_timm_backbone_learns_large_boxes():
    seed_everything(0)
    task = DetectionTask(1, "tiny", False, {"backbone": "test_resnet", "min_size": 96}, learning_rate=1e-2)
    image, truth = torch.zeros(3, 96, 96), make_target(1) | {"boxes": torch.tensor([[4.0, 10, 92, 80]])}
    image[:, 10:80, 4:92] = 1
    batches = DataLoader([([image], [truth])] * 60, batch_size=None)
    create_quiet_trainer(max_epochs=1, limit_val_batches=0).fit(task, batches)
    assert create_quiet_trainer(limit_val_batches=1).validate(task, batches, verbose=False)[0]["val_map_75"] > 0.9


def test_box_detector_ignores_masks():
    task = DetectionTask(2, "tiny")
    trainer = create_quiet_trainer(max_steps=1)
    trainer.fit(task, make_loader(make_target(1, 2), make_target()), make_loader(make_target(1)))
    assert "val_map" in trainer.callback_metrics
    assert not any("mask" in name for name in trainer.callback_metrics)


def test_masks_are_scored_and_predicted_as_rle():
    task = fix_detections(make_mask_rcnn(), 1, mask_rows=6)  # an IoU of 0.6 passes three thresholds of ten
    (scores,) = create_quiet_trainer().validate(task, make_loader(make_target(1)), verbose=False)
    assert (scores["val_map"], scores["val_ap/cat"], scores["val_mask_map_50"]) == (1, 1, 1)
    assert 0.19 < scores["val_mask_map"] == scores["val_mask_ap/cat"] < 0.31
    ((prediction,),) = create_quiet_trainer().predict(task, make_loader(make_target(1)))
    assert (prediction["image_id"], [coco_mask.area(code) for code in prediction["masks"]]) == (7, [60])


def make_square_data(**options):
    """A 200x100 image that is black except for the white box (80, 30, 120, 50)."""
    pixels = torch.zeros(3, 100, 200, dtype=torch.uint8)
    pixels[:, 30:50, 80:120] = 255
    labels = {"boxes": torch.tensor([[80.0, 30, 120, 50]]), "labels": torch.tensor([1])}
    train, val = [(255 - pixels, labels)], [(pixels, labels)]
    return SyntheticCocoDataModule(ListDataset(train), val_dataset=ListDataset(val), expansion=1, **options)


class ListDataset(list, Dataset):
    classes = ("background", "square")


def detect_white_pixels(images):
    masks = [image[:1] for image in images]
    detection = {"labels": torch.tensor([1]), "scores": torch.ones(1)}
    edges = torch.tensor([0, 0, 1, 1])
    return [detection | {"boxes": masks_to_boxes(mask > 0.5) + edges, "masks": mask[None]} for mask in masks]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_size": 100},
        {"eval_transform": v2.Resize((300, 100))},
        {"max_size": 100, "eval_transform": v2.Pad([6, 20, 0, 30])},
        {"eval_transform": v2.Compose([v2.CenterCrop(80), v2.RandomVerticalFlip(1), v2.Resize(40)])},
        {"eval_transform": v2.Compose([v2.Resize(50), v2.SanitizeBoundingBoxes(min_size=4)])},
    ],
    ids=["unchanged", "max_size", "resize", "pad", "crop_and_flip", "min_box_size"],
)
@pytest.mark.parametrize("passes_loader", [False, True])
def test_predictions_are_in_original_pixels(options, passes_loader):
    data, task = make_square_data(**options), DetectionTask(1, "tiny")
    task.has_masks, task.forward = True, detect_white_pixels
    ((prediction,),) = create_quiet_trainer().predict(task, data.val_dataloader() if passes_loader else data)
    assert prediction["boxes"][0].tolist() == pytest.approx([80, 30, 120, 50], abs=0.01)
    (mask,) = prediction["masks"]
    assert (mask["size"], coco_mask.toBbox(mask).tolist()) == ([100, 200], [80, 30, 40, 20])


def test_predicting_through_transform_that_cannot_be_inverted_raises():
    with pytest.raises(SynthError, match="eval_transform=CenterCrop"):
        create_quiet_trainer().predict(
            DetectionTask(1, "tiny"), make_square_data(eval_transform=v2.CenterCrop((50, 8)))
        )


def test_mask_rcnn_trains_with_empty_images():
    task = make_mask_rcnn()
    before = task.detector.roi_heads.mask_predictor.mask_fcn_logits.weight.clone()
    trainer = create_quiet_trainer(max_steps=1)
    trainer.fit(task, make_loader(make_target(1, 2), make_target()), make_loader(make_target(1), make_target()))
    assert not torch.equal(task.detector.roi_heads.mask_predictor.mask_fcn_logits.weight, before)
    assert trainer.callback_metrics["val_mask_map"] >= 0


def test_mask_rcnn_without_masks_raises_before_generation(scenes):
    generator = Noise()
    with pytest.raises(SynthError, match="masks=True"):
        fit(create_noise_data(scenes, generator), make_mask_rcnn(), max_steps=1)
    assert not generator.seeds


def test_mask_rcnn_trains_on_real_and_synthetic_coco(shared_data):
    seed_everything(0)
    data = create_noise_data(
        shared_data / "tiny_coco", masks=True, expansion=2, train_fraction=0.1, batch_size=3, max_size=96
    )
    task, targets_seen = DetectionTask(data.num_classes, "maskrcnn_resnet50_fpn", False, SMALL_RCNN), []
    head = task.detector.roi_heads.mask_predictor.mask_fcn_logits
    before = head.weight.clone()
    recorder = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: targets_seen.extend(batch[1]))
    trainer = fit(data, task, max_epochs=1, limit_train_batches=2, limit_val_batches=1, callbacks=[recorder]).trainer
    assert {target["is_synthetic"] for target in targets_seen if target["masks"].any()} == {False, True}
    assert not torch.equal(head.weight, before)
    assert trainer.callback_metrics["train_loss"].isfinite()
    assert trainer.callback_metrics["val_mask_map"] >= 0
