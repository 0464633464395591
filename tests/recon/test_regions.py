import numpy as np
import pytest

from lightning_synth.recon.preparation import dilate, dilate_exclusively, ensure_one_cell_each, to_cells


def create_random_rectangles(rng, count):
    masks = np.zeros((count, 32, 32), bool)
    for mask in masks:
        (top, left), (height, width) = rng.integers(28, size=2), rng.integers(1, 16, size=2)
        mask[top : top + height, left : left + width] = True
    return masks


@pytest.mark.parametrize("seed", range(20))
def test_dilated_masks_do_not_overlap(seed):
    rng = np.random.default_rng(seed)
    objects, false_positives = create_random_rectangles(rng, 4), create_random_rectangles(rng, 2)
    index_map, masks = dilate_exclusively(objects, false_positives, 7), np.concatenate([objects, false_positives])

    assert np.array_equal(index_map >= 0, dilate(masks.any(0), 7))
    for row, column in np.argwhere(masks.any(0)):
        candidates = np.flatnonzero(masks[:, row, column])
        assert index_map[row, column] == min(candidates, key=lambda index: (index >= 4, masks[index].sum()))


@pytest.mark.parametrize("seed", range(20))
def test_every_object_keeps_one_latent_cell(seed):
    objects = create_random_rectangles(np.random.default_rng(seed), 10)
    objects[1] = objects[0]
    centers = np.array([np.argwhere(mask).mean(0)[::-1] for mask in objects])
    cells = to_cells(dilate_exclusively(objects, objects[:0], 3), 10, 8)
    assert set(ensure_one_cell_each(cells, centers / 8).ravel()) >= set(range(10))
