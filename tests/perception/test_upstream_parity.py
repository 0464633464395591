"""Compares each built-in model with transformers' inference and post-processing, on images that are not square."""

import pytest
import torch
import transformers
from perception.inputs import SAM, SAM2, compute_mask_iou, create_loader, create_noise_image, parametrize_model_path
from torch.testing import assert_close

from lightning_synth.data.masks import decode_mask
from lightning_synth.perception import load_detector, load_segmenter, transformers_patches

IMAGES = [create_noise_image(150, 60), create_noise_image(70, 100)]


def compute_upstream_detections(directory, image, text):
    processor = transformers.AutoProcessor.from_pretrained(directory)
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(directory, use_kernels=False)
    output = model(**processor(images=image, text=text, return_tensors="pt"))
    return processor.post_process_grounded_object_detection(output, threshold=0, target_sizes=[image.size[::-1]])[0]


def compute_upstream_masks(name, image, boxes):
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForMaskGeneration.from_pretrained(name)
    inputs = processor(image, input_boxes=[boxes.tolist()], return_tensors="pt")
    logits = model(inputs.pixel_values, input_boxes=inputs.input_boxes, multimask_output=False).pred_masks
    sizes = {key: value for key, value in inputs.items() if key.endswith("sizes")}
    return processor.image_processor.post_process_masks(logits, **sizes)[0][:, 0]


@parametrize_model_path(["dino_directory", "mm_dino_directory"])
def test_grounding_dino_matches_upstream_boxes_and_scores(model_path):
    detector = load_detector(model_path, create_loader())
    for image, actual in zip(IMAGES, detector(IMAGES, ["cat", "Hot_Dog", "st. b?"]), strict=True):
        expected = compute_upstream_detections(model_path, image, "cat. hot dog. st b.")
        assert_close(actual["boxes"], expected["boxes"], atol=1e-3, rtol=0)
        # The upstream score is never lower. It is higher only if a separator is the best token.
        assert (actual["scores"] <= expected["scores"] + 1e-5).all()
        assert torch.isclose(actual["scores"], expected["scores"]).any()


def test_grounding_dino_score_is_maximum_over_name_tokens(dino_directory):
    detector = load_detector(dino_directory, create_loader())
    (actual,) = detector(IMAGES[:1], ["cat", "Hot_Dog"])
    logits = detector.model(**detector.processor(IMAGES[0], "cat. hot dog.", return_tensors="pt")).logits
    assert_close(actual["scores"], logits[0, :, [1, 2, 3, *range(5, 11)]].sigmoid().amax(1))  # One token per letter.


@parametrize_model_path(["owlv2_directory", "owlvit_directory"])
def test_owl_matches_upstream_detections(model_path):
    detector = load_detector(model_path, create_loader())
    for image, actual in zip(IMAGES, detector(IMAGES, ["bag", "Ankle_Boot", "shirt"]), strict=True):
        expected = compute_upstream_detections(model_path, image, [["bag", "ankle boot", "shirt"]])
        assert actual["scores"].std() > 0.01
        assert_close(actual, {key: expected[key] for key in ("scores", "labels", "boxes")}, atol=1e-4, rtol=1e-4)


def test_owlv2_boxes_are_relative_to_padded_square(owlv2_directory):
    detector = load_detector(owlv2_directory, create_loader())
    for weight in detector.model.box_head.parameters():
        weight.zero_()  # Each of the 4 x 4 patches now predicts a patch-sized box on its lower right corner.
    for actual in detector([create_noise_image(200, 80), create_noise_image(80, 200)], ["bag " * 50]):
        assert_close(actual["boxes"][1], torch.tensor([75.0, 25, 125, 75]), atol=0.1, rtol=0)


@parametrize_model_path(["sam_directory", "sam2_directory"])
def test_sam_matches_upstream_masks(model_path, monkeypatch):
    monkeypatch.setattr(transformers_patches, "_MAX_BIAS_SIZE", 2 * 64**2)  # Two of the model's four heads.
    segmenter, boxes = load_segmenter(model_path, create_loader()), torch.tensor([[5.0, 5, 30, 50], [30, 20, 68, 58]])
    for image in IMAGES:
        masks = segmenter(image, boxes)
        assert (masks[0] != masks[1]).float().mean() > 0.005
        assert (masks != compute_upstream_masks(model_path, image, boxes)).float().mean() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", [SAM, SAM2])
def test_real_sam_matches_upstream_and_coco_masks(name, coco_records):
    record = coco_records[0][0]
    image, boxes = record.load(), torch.from_numpy(record.boxes)
    masks = load_segmenter(name, create_loader())(image, boxes)
    assert compute_mask_iou(masks, compute_upstream_masks(name, image, boxes)).min() > 0.999
    annotated_masks = torch.stack([torch.as_tensor(decode_mask(record, index)) for index in range(len(boxes))]).bool()
    assert compute_mask_iou(masks, annotated_masks).max() > 0.9
