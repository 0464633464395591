"""Trains the detector, the segmenter, their independent evaluation counterparts and the captioner."""

from pathlib import Path

import numpy as np
import torch
from corpus import Corpus, to_batch
from optimization import optimize
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torchvision.ops import generalized_box_iou_loss

from lightning_synth.miniature.networks import DETECTOR_SHAPES, SEGMENTER_SHAPES, CenterNet, ContextNet, MaskNet
from lightning_synth.miniature.scenes import BACKGROUNDS, POSES

DETECTOR_STEPS = 3000
SEGMENTER_STEPS = 1250
CAPTIONER_STEPS = 750


def train_detector(name: str, corpus: Corpus, checkpoint_directory: Path, output_directory: Path) -> None:
    network = CenterNet(*DETECTOR_SHAPES[name])

    def compute_loss(step: int) -> Tensor:
        scenes = corpus.sample_scenes(32)
        center_logits, class_logits, boxes = network(to_batch([scene.image for scene in scenes]))
        cells = network.compute_cell_centers(boxes.shape[1])
        heatmap, true_boxes = torch.zeros_like(center_logits), torch.zeros_like(boxes)
        true_labels = torch.zeros_like(heatmap, dtype=torch.long)
        for index, scene in enumerate(scenes):
            corners = torch.from_numpy(scene.boxes)
            distances = (cells[:, :, None] - (corners[:, :2] + corners[:, 2:]) / 2).square().sum(-1)
            distance, nearest = distances.min(-1)
            heatmap[index] = (1.3 * torch.exp(-distance / 24)).clamp(max=1)
            true_boxes[index], true_labels[index] = corners[nearest], torch.from_numpy(scene.labels).long()[nearest]
        is_near_center = heatmap > 0.3
        return (
            10 * binary_cross_entropy_with_logits(center_logits, heatmap)
            + cross_entropy(class_logits[is_near_center], true_labels[is_near_center])
            + generalized_box_iou_loss(boxes[is_near_center], true_boxes[is_near_center], reduction="mean")
        )

    optimize(network, compute_loss, DETECTOR_STEPS, 4e-3, checkpoint_directory / f"{name}.pt")
    _save_weights(network, output_directory / f"{name}.safetensors")


def train_segmenter(name: str, corpus: Corpus, checkpoint_directory: Path, output_directory: Path) -> None:
    network = MaskNet(SEGMENTER_SHAPES[name])

    def compute_loss(step: int) -> Tensor:
        crops, masks = zip(*corpus.sample_crops(24), strict=True)
        return binary_cross_entropy_with_logits(network(to_batch(list(crops))), torch.from_numpy(np.stack(masks)) / 255)

    optimize(network, compute_loss, SEGMENTER_STEPS, 8e-3, checkpoint_directory / f"{name}.pt", bfloat16=False)
    _save_weights(network, output_directory / f"{name}.safetensors")


def train_captioner(corpus: Corpus, checkpoint_directory: Path, output_directory: Path) -> None:
    network = ContextNet()

    def compute_loss(step: int) -> Tensor:
        images, _, backgrounds, poses = zip(*corpus.sample_portraits(64), strict=True)
        background_logits, pose_logits = network(to_batch(list(images)))
        background_loss = cross_entropy(
            background_logits, torch.tensor([BACKGROUNDS.index(name) for name in backgrounds])
        )
        return background_loss + cross_entropy(pose_logits, torch.tensor([POSES.index(name) for name in poses]))

    optimize(network, compute_loss, CAPTIONER_STEPS, 3e-3, checkpoint_directory / "captioner.pt")
    _save_weights(network, output_directory / "captioner.safetensors")


def _save_weights(network: nn.Module, path: Path) -> None:
    save_file({name: weight.contiguous() for name, weight in network.half().state_dict().items()}, path)
