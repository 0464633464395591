"""Algorithm 1, stage 1: a source's regions, control map and latent, which all of its variants share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from lightning_synth.data import Record
from lightning_synth.data.masks import decode_mask
from lightning_synth.diffusion import Backbone, Size, StableDiffusion
from lightning_synth.generation import device_work
from lightning_synth.generation.cache import Arrays
from lightning_synth.generation.device_lock import to_host
from lightning_synth.recon.patches import Patch, rasterize_patches
from lightning_synth.recon.reference import Reference

NO_OWNER = -1


def dilate(mask: np.ndarray, kernel: int) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), np.ones((kernel, kernel), np.uint8)).astype(bool)


def dilate_exclusively(objects: np.ndarray, false_positives: np.ndarray, kernel: int) -> np.ndarray:
    """Return the index of the mask that owns each pixel. The false positives are numbered after the objects.

    Each mask is dilated, but never into another's pixels. Labeled objects take precedence, and then smaller masks.
    """
    masks = np.concatenate([objects, false_positives])
    order = np.lexsort((masks.sum((1, 2)), np.arange(len(masks)) >= len(objects)))
    owners = np.full(masks.shape[1:], NO_OWNER)
    for size in (1, kernel):
        for index in order:
            owners[dilate(masks[index], size) & (owners == NO_OWNER)] = index
    return owners


def to_cells(owners: np.ndarray, object_count: int, cell_size: int) -> np.ndarray:
    """Return the majority owner of each latent cell. Owners from `object_count` upward count as background."""
    height, width = owners.shape
    shape = height // cell_size, width // cell_size, object_count + 1
    cells = np.arange(height)[:, None] // cell_size * shape[1] + np.arange(width) // cell_size
    bins = cells * shape[2] + np.where(owners < object_count, owners, NO_OWNER) + 1
    return np.bincount(bins.ravel(), minlength=np.prod(shape)).reshape(shape).argmax(-1) - 1


def ensure_one_cell_each(cells: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Give each object without a cell the nearest one that is not another's only cell. `centers` are (x, y) cells."""
    cells, positions = cells.copy(), np.indices(cells.shape)[::-1].transpose(1, 2, 0) + 0.5
    for index in np.setdiff1d(np.arange(len(centers)), cells):
        is_available = (cells == NO_OWNER) | (np.bincount(cells.ravel() + 1)[cells + 1] > 1)
        if is_available.any():
            cells.flat[np.where(is_available, np.linalg.norm(positions - centers[index], axis=-1), np.inf).argmin()] = (
                index
            )
    return cells


def downsample_mask_to_cells(mask: np.ndarray, cell_size: int) -> np.ndarray:
    """Return, for each latent cell, whether any of its pixels is in `mask`."""
    return mask.reshape(mask.shape[0] // cell_size, cell_size, -1, cell_size).max((1, 3))


def describe_regions(record: Record, class_phrases: Sequence[str], owners: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the prompts of an image's classes, and each cell's index into them from 1, or 0 for the background."""
    present, prompt_indices = np.unique(record.labels, return_inverse=True)
    return [class_phrases[label] for label in present], np.concatenate([[0], prompt_indices + 1])[owners + 1]


@dataclass(frozen=True)
class PreparedSource:
    """The inputs that the sampling loop derives from a source image."""

    reference: Reference
    control_map: np.ndarray
    """At the working size, and erased where the source has an unlabeled object."""
    owners: np.ndarray
    """For each latent cell, the index of the labeled box that owns it, or -1."""
    latent: np.ndarray
    """The encoded source. The tiny autoencoder suffices if there is one, because rectification adds noise."""

    @property
    def record(self) -> Record:
        return self.reference.record


def prepare_sources(
    references: Sequence[Reference], size: Size, diffusion: StableDiffusion, backbone: Backbone, dilation: int
) -> list[Arrays]:
    """Return the arrays of each `PreparedSource`, in the form that the disk cache stores."""
    images = [reference.image(size) for reference in references]
    regions = [_compute_regions(reference, size, diffusion.vae_scale_factor, dilation) for reference in references]
    with device_work():  # A custom control map may call a model.
        maps = [backbone.preprocess(image, erased) for image, (_, erased) in zip(images, regions, strict=True)]
    (latents,) = to_host(diffusion.encode(images, diffusion.preview_vae))
    return [
        {"control_map": control_map, "owners": cells, "latent": latent}
        for control_map, (cells, _), latent in zip(maps, regions, latents.numpy(), strict=True)
    ]


def _compute_regions(reference: Reference, size: Size, cell: int, dilation: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the owner of each latent cell, and the mask of the unlabeled objects."""
    record, object_count = reference.record, len(reference.object_masks)
    masks = np.array(
        [rasterize_patches([patch], size) for patch in (*reference.object_masks, *reference.unlabeled_masks)]
    )
    owners = dilate_exclusively(masks[:object_count], masks[object_count:], dilation)
    centers = (record.boxes[:, :2] + record.boxes[:, 2:]) / 2 * size / record.frame / cell
    return ensure_one_cell_each(to_cells(owners, object_count, cell), centers), owners >= object_count


def iterate_object_masks(record: Record) -> Iterator[np.ndarray]:
    """Yield each object's annotated mask at the source's size, or its filled box if it has none."""
    for index, box in enumerate(record.boxes):
        mask = decode_mask(record, index)
        yield rasterize_patches([Patch.from_box(box, record.frame)], record.frame) if mask is None else mask
