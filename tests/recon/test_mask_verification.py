"""With `masks=True`, each mask is either confirmed by the segmenter or copied from the source image."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import list_pool_images

from lightning_synth import Request, SynthError, SyntheticCocoDataModule, Workspace, miniature
from lightning_synth.data import Record, read_dataset
from lightning_synth.data.masks import decode_mask, encode_mask
from lightning_synth.generation import BatchRunner, Source

BOXES = np.float32([[2, 8, 26, 40], [38, 8, 62, 40]])
EMPTY_MASK = np.zeros((64, 64), bool)


def create_ellipse_mask(box, scale=1.0):
    rows, columns = np.indices((64, 64)) + 0.5
    (x, y), (radius_x, radius_y) = (box[:2] + box[2:]) / 2, scale * (box[2:] - box[:2]) / 2
    return ((columns - x) / radius_x) ** 2 + ((rows - y) / radius_y) ** 2 <= 1


LEFT, RIGHT = map(create_ellipse_mask, BOXES)
SHIFTED = np.roll(LEFT, 12, axis=0)


@pytest.fixture
def record(scenes):
    file = read_dataset(scenes).splits["train"][0].file
    masks = [encode_mask(LEFT), encode_mask(RIGHT)]
    return Record(file, 0, (64, 64), BOXES, np.array([0, 1]), np.zeros(2, bool), segmentations=masks)


def detect_both_objects(images, class_names):
    return [{"boxes": BOXES, "labels": [0, 1], "scores": [1.0, 1.0]}] * len(images)


def create_scripted_segmenter(*mask_pairs):
    """Create a segmenter that returns the next (left, right) pair of masks on each call, and repeats the last."""
    mask_pairs = list(mask_pairs)

    def segment_boxes(image, boxes):
        pair = mask_pairs.pop(0) if len(mask_pairs) > 1 else mask_pairs[0]
        return np.array([pair[int(box[0] > 32)] for box in boxes])

    return segment_boxes


def run_recon(record, segmenter, masks=True, detector=detect_both_objects):
    """Return the object states and the mask of source pixels. Only the final check calls the models."""
    disabled = {"rectify_at": (), "erase_false_positives": False, "region_attention": False}
    recon = miniature.recon(detector=detector, segmenter=segmenter, num_inference_steps=2, **disabled)
    recon.load(Workspace(["bag", "coat"], masks=masks))
    (sample,) = BatchRunner(recon).generate([Request(Source("", [record]), 1)])
    assert sample.masks is None
    return sample.notes["objects"], (np.asarray(sample.image) == np.asarray(record.load())).all(-1)


def test_confirmed_masks_are_not_copied(record):
    states, is_source_pixel = run_recon(record, create_scripted_segmenter((create_ellipse_mask(BOXES[0], 0.92), RIGHT)))
    assert states == ["confirmed", "confirmed"]
    assert is_source_pixel.mean() < 0.02


def test_copy_covers_annotated_and_predicted_mask(record):
    states, is_source_pixel = run_recon(record, create_scripted_segmenter((SHIFTED, RIGHT)))
    assert states == ["copied", "confirmed"]
    assert is_source_pixel[LEFT | SHIFTED].all()
    assert is_source_pixel[8:11, 23:26].mean() < 0.5  # A corner of the box, outside both masks.
    assert is_source_pixel[RIGHT].mean() < 0.02


def test_neighbor_invalidated_by_copy_is_also_copied(record):
    states, is_source_pixel = run_recon(
        record, create_scripted_segmenter((SHIFTED, RIGHT), (LEFT, create_ellipse_mask(BOXES[1], 0.5)))
    )
    assert states == ["copied", "copied"]
    assert is_source_pixel[LEFT | RIGHT].all()


@pytest.mark.parametrize(
    "segmenter", [None, create_scripted_segmenter((EMPTY_MASK, EMPTY_MASK))], ids=["none", "finds nothing"]
)
def test_box_fallback_never_confirms_mask(record, segmenter):
    states, is_source_pixel = run_recon(record, segmenter)
    assert states == ["copied", "copied"]
    assert is_source_pixel[8:40, 2:26].all()
    assert is_source_pixel[8:40, 38:62].all()
    assert is_source_pixel[48:].mean() < 0.02


def test_mask_outside_box_is_fully_copied_when_check_does_not_converge(record):
    left_edges = iter([50, 30, 20, 10])  # One for the source, and one per detection pass.

    def detect_new_false_positive(images, class_names):
        left = next(left_edges)
        return [{"boxes": [*BOXES.tolist(), [left, 44, left + 10, 52]], "labels": [0, 1, 0], "scores": [1.0] * 3}]

    record = replace(record, segmentations=[encode_mask(SHIFTED), None])
    states, is_source_pixel = run_recon(
        record, create_scripted_segmenter((SHIFTED, RIGHT)), detector=detect_new_false_positive
    )
    assert states == ["copied", "confirmed"]  # The last patch overlaps only the first object.
    assert is_source_pixel[SHIFTED].all()


def test_crowd_mask_is_not_verified(record):
    states, is_source_pixel = run_recon(
        replace(record, crowd=np.array([True, False])), create_scripted_segmenter((SHIFTED, RIGHT))
    )
    assert states == ["crowd", "confirmed"]
    assert is_source_pixel.mean() < 0.02


def test_masks_are_not_verified_when_disabled(record):
    states, is_source_pixel = run_recon(record, create_scripted_segmenter((SHIFTED, EMPTY_MASK)), masks=False)
    assert states == ["confirmed", "confirmed"]
    assert is_source_pixel.mean() < 0.02


def test_wrong_mask_shape_raises(record):
    with pytest.raises(SynthError, match=r"segmenter returned masks of shape \(2, 1, 64, 64\)"):
        run_recon(record, lambda image, boxes: torch.ones(len(boxes), 1, 64, 64))


@pytest.mark.filterwarnings("ignore:.*area is copied")
def test_every_pool_mask_is_confirmed_or_copied(scenes):
    segmenter = miniature.Segmenter()
    data = SyntheticCocoDataModule(scenes, miniature.recon(segmenter=segmenter, num_inference_steps=4), masks=True)
    for record, (variant,) in data.pairs(12):
        is_source_pixel = (np.asarray(variant) == np.asarray(record.load())).all(-1)
        for index, predicted in enumerate(segmenter(variant, torch.from_numpy(record.boxes)).numpy()):
            mask = decode_mask(record, index)
            assert is_source_pixel[mask].all() or (predicted & mask).sum() / (predicted | mask).sum() > 0.74
    notes = [json.loads(path.with_suffix(".json").read_text())["notes"] for path in list_pool_images()]
    assert {state for sample_notes in notes for state in sample_notes["objects"]} == {"confirmed", "copied"}
