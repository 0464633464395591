"""Images with more objects than COCO's limit of 100 detections."""

import json

import pytest
import torch
from PIL import Image
from random_models import save_detr
from support import create_quiet_trainer

from lightning_synth import SyntheticCocoDataModule
from lightning_synth.generation import Loader, Workspace
from lightning_synth.perception import load_detector
from lightning_synth.tasks import DetectionTask


def make_boxes(count):
    return [[4 + index % 20 * 16, 4 + index // 20 * 16, 12, 12] for index in range(count)]


def make_data(root, object_count):
    annotations = [
        {"id": index, "image_id": 1, "category_id": 1, "bbox": box}
        for index, box in enumerate(make_boxes(object_count))
    ]
    images = [{"id": 1, "file_name": "image.png", "width": 328, "height": 328}]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "bolt"}]}
    for split, image in {"train": Image.linear_gradient("L"), "val": Image.radial_gradient("L")}.items():
        (root / split).mkdir(parents=True)
        image.resize((328, 328)).save(root / split / "image.png")
        (root / split / "_annotations.coco.json").write_text(json.dumps(document))
    return SyntheticCocoDataModule(root, expansion=1)


@pytest.mark.parametrize("passes_loader", [False, True])
@pytest.mark.parametrize(("object_count", "recalls"), [(100, {100: 1}), (125, {100: 0.8, 250: 1})])
def test_perfect_detector_scores_one(tmp_path, object_count, recalls, passes_loader):
    boxes, labels = torch.tensor(make_boxes(object_count)).float(), torch.ones(object_count, dtype=torch.long)
    boxes[:, 2:] += boxes[:, :2]
    task, data = DetectionTask(1, "tiny", class_names=["bolt"]), make_data(tmp_path, object_count)
    task.forward = lambda images: [{"boxes": boxes, "labels": labels, "scores": labels.float()}]
    (scores,) = create_quiet_trainer().validate(task, data.val_dataloader() if passes_loader else data, verbose=False)
    expected = dict.fromkeys(["val_map", "val_map_50", "val_map_75", "val_ap/bolt"], 1)
    assert scores == pytest.approx(expected | {f"val_mar_{limit}": recall for limit, recall in recalls.items()})


KEEP_ALL = {"score_thresh": 0, "nms_thresh": 1}
RCNN_KEEP_ALL = {"box_score_thresh": 0, "box_nms_thresh": 1, "rpn_nms_thresh": 1, "rpn_score_thresh": 0}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tiny", KEEP_ALL | {"min_size": 328, "max_size": 328}),
        ("ssdlite320_mobilenet_v3_large", KEEP_ALL),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", RCNN_KEEP_ALL | {"min_size": 192}),
    ],
)
def test_detector_limits_fit_data_and_survive_checkpoint(tmp_path, model, options):
    torch.manual_seed(0)
    task, trainer = DetectionTask(1, model, False, options), create_quiet_trainer()
    if model == "tiny":  # training would suppress FCOS's unused label 0
        task.detector.head.classification_head.cls_logits.bias.data[0] = -20
    ((prediction,),) = trainer.predict(task, make_data(tmp_path, 310))
    trainer.save_checkpoint("saved.ckpt")
    with torch.no_grad():
        (loaded,) = DetectionTask.load_from_checkpoint("saved.ckpt").eval()([torch.rand(3, 328, 328)])
        (detected,) = load_detector("saved.ckpt", Loader(Workspace([]), "cpu"))(
            [Image.new("RGB", (328, 328))], ["bolt"]
        )
    assert min(len(result["boxes"]) for result in (prediction, loaded, detected)) > 310


def test_fixed_query_count_is_reported(tmp_path):
    task = DetectionTask(1, str(save_detr(tmp_path / "detr", "ab")))
    with pytest.warns(UserWarning, match=r"125 objects, but num_queries=\d+ .*{'num_queries': 250}"):
        create_quiet_trainer().predict(task, make_data(tmp_path / "data", 125))


def test_explicit_limit_is_kept_and_reported(tmp_path):
    task = DetectionTask(1, "tiny", model_options=KEEP_ALL | {"detections_per_img": 5})
    with pytest.warns(UserWarning, match="125 objects, but detections_per_img=5"):
        ((prediction,),) = create_quiet_trainer().predict(task, make_data(tmp_path, 125))
    assert len(prediction["boxes"]) <= 5
