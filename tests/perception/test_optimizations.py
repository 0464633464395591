"""The effects of smaller inputs and of half precision."""

import pytest
import torch
import transformers
from perception.inputs import DETR, SAM, compute_mask_iou, create_loader, create_noise_image
from torchvision.ops import box_iou

from lightning_synth.perception import load_detector, load_segmenter
from lightning_synth.perception.inference import Batcher


def get_input_size(image_size, upscale, **options):
    batcher = Batcher(transformers.DetrImageProcessor(**options), torch.device("cpu"), 900, upscale)
    (shape,) = batcher.map(lambda inputs, sizes: [inputs["pixel_values"].shape], [create_noise_image(*image_size)])
    return shape[3], shape[2]


@pytest.mark.parametrize(
    ("size", "upscaled", "not_upscaled"),
    [
        ((512, 384), (1066, 800), (512, 384)),
        ((96, 96), (800, 800), (240, 240)),
        ((1200, 1000), (960, 800), (960, 800)),
        ((2666, 400), (1333, 200), (1333, 200)),
        ((10, 2000), (44, 1333), (44, 1333)),
    ],
)
def test_input_size_with_and_without_upscaling(size, upscaled, not_upscaled):
    assert (get_input_size(size, True), get_input_size(size, False)) == (upscaled, not_upscaled)


def test_fixed_input_size_is_preserved():
    assert get_input_size((300, 200), False, size={"height": 640, "width": 640}) == (640, 640)


def test_boxes_of_downscaled_image_are_in_original_pixels(dino_directory):
    detector, image = load_detector(dino_directory, create_loader()), create_noise_image(8, 6).resize((4000, 3000))
    (large,), (small,) = detector([image], ["cat"]), detector([image.reduce(20)], ["cat"])
    torch.testing.assert_close(large["boxes"], small["boxes"] * 20)


@pytest.mark.slow
def test_real_detr_in_bfloat16_agrees_with_float32(coco_records):
    records, names = coco_records
    images = [record.load() for record in records]
    full, half = (load_detector(DETR, create_loader(dtype))(images, names) for dtype in ("float32", "bfloat16"))
    for expected, actual in zip(full, half, strict=True):
        is_confident = expected["scores"] > 0.9
        ious, matches = box_iou(expected["boxes"][is_confident], actual["boxes"]).max(1)
        assert ious.min() > 0.9
        assert torch.equal(actual["labels"][matches], expected["labels"][is_confident])
        torch.testing.assert_close(actual["scores"][matches], expected["scores"][is_confident], atol=0.05, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("package", ["transformers", "segment_anything"])
def test_real_sam_in_bfloat16_agrees_with_float32(package, coco_records, request):
    model = SAM if package == "transformers" else request.getfixturevalue("segment_anything_file")
    image, boxes = coco_records[0][0].load(), torch.from_numpy(coco_records[0][0].boxes)
    full, half = (load_segmenter(model, create_loader(dtype))(image, boxes) for dtype in ("float32", "bfloat16"))
    assert 0.95 <= compute_mask_iou(full, half).min() < 1
