from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from lightning_synth.data import Record, masks, read_dataset

SQUARE = [2, 1, 6, 1, 6, 4, 2, 4]


def decode_segmentation(segmentation, size=(8, 5)):
    return masks.decode_mask(Record(Path("a.jpg"), size=size, segmentations=(segmentation,)), 0)


@pytest.mark.parametrize(
    "segmentation",
    [[SQUARE], SQUARE, [[0, 0, 1, 1], SQUARE], {"size": [5, 8], "counts": [11, 3, 2, 3, 2, 3, 2, 3, 11]}],
)
def test_decodes_polygons_and_rle(segmentation):
    expected = np.zeros((5, 8), bool)
    expected[1:4, 2:6] = True
    assert np.array_equal(decode_segmentation(segmentation), expected)


@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.999])
def test_decodes_compressed_rle(fraction):
    mask = np.random.default_rng(0).random((90, 120)) < fraction
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    assert np.array_equal(decode_segmentation(rle | {"counts": rle["counts"].decode()}, (120, 90)), mask)


@pytest.mark.parametrize(
    "segmentation",
    [None, [], [[]], "text", 7, {}, [[1, 1, 2, 2]], [SQUARE[:-1]], [[1e12, *SQUARE[1:]]], [[None, *SQUARE[1:]]]]
    + [{"size": [5, 8], "counts": c} for c in ([], [40], [1, 2], [50, -10], [1, 2**40], "o" * 99, "é", None, [[1]])]
    + [{"size": [8, 5], "counts": [1, 39]}, [[0, 0, 16, 16] * 50_000]],
)
def test_invalid_segmentation_decodes_to_none(segmentation):
    assert decode_segmentation(segmentation) is None


def test_mutated_rle_decodes_or_gives_none():
    rng = np.random.default_rng(0)
    counts = coco_mask.encode(np.asfortranarray(rng.random((5, 8)) < 0.5, np.uint8))["counts"]
    for _ in range(500):
        mutated = bytearray(counts)
        mutated[rng.integers(len(counts))] = rng.integers(128)
        mask = decode_segmentation({"size": [5, 8], "counts": mutated.decode()})
        assert mask is None or mask.shape == (5, 8)


def test_real_masks_equal_pycocotools(shared_data):
    reference = COCO(shared_data / "tiny_coco/annotations/instances_val2017.json")
    for record in filter(lambda record: record.crowd.any(), read_dataset(shared_data / "tiny_coco").splits["val"]):
        for index, entry in enumerate(reference.imgToAnns[record.image_id]):
            assert np.array_equal(masks.decode_mask(record, index), reference.annToMask(entry))


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=24)).filter(np.any))
def test_mask_round_trips_through_rle_and_polygon(mask):
    rle, size = masks.encode_mask(mask), mask.shape[::-1]
    assert np.array_equal(decode_segmentation(rle, size), mask)
    assert np.array_equal(decode_segmentation([masks.to_polygon(rle, size).ravel().tolist()], size), mask)


@pytest.mark.parametrize("other", [[0, 0, 1, 0, 1, 5, 0, 5], [4, 2, 8, 2, 8, 5, 4, 5], [7, -9, 12, 2, 7, 4]])
def test_disjoint_overlapping_and_outside_polygons_are_joined(other):
    joined = masks.to_polygon([SQUARE, other], (8, 5))
    assert np.array_equal(decode_segmentation([joined.ravel().tolist()]), decode_segmentation([SQUARE, other]))
