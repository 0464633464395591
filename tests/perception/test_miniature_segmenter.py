import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from lightning_synth import miniature
from lightning_synth.data import read_dataset
from lightning_synth.data.masks import decode_mask


@pytest.mark.parametrize(
    ("size", "margin", "blur_radius"),
    [((64, 64), 0, 0), ((64, 64), 2, 0), ((64, 64), -1, 0), ((64, 64), 0, 0.7), ((320, 192), 0, 0)],
    ids=["unchanged", "loose", "tight", "blurred", "stretched"],
)
def test_masks_match_held_out_annotations(scenes, size, margin, blur_radius):
    ious = []
    for record in read_dataset(scenes).splits["train"]:
        image = record.load().filter(ImageFilter.GaussianBlur(blur_radius)).resize(size)
        boxes = (record.boxes + np.array([-margin, -margin, margin, margin])) * (size * 2) / 64
        for index, actual in enumerate(miniature.Segmenter()(image, torch.from_numpy(boxes)).numpy()):
            expected = np.array(Image.fromarray(decode_mask(record, index)).resize(size))
            ious.append((actual & expected).sum() / (actual | expected).sum())
    assert np.mean(ious) > 0.88


@pytest.mark.parametrize("size", [(1, 1), (300, 2)])
def test_extreme_image_sizes_are_handled(size):
    masks = miniature.Segmenter()(Image.new("L", size), torch.tensor([[0, 0, *size], [0.4, 0.4, 0.5, 0.5]]))
    assert (masks.shape, masks.dtype) == ((2, *size[::-1]), torch.bool)


def test_recipe_depends_on_weights():
    assert miniature.Segmenter().recipe() != miniature.Segmenter("mask_judge").recipe()
