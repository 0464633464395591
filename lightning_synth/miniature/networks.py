"""The miniature's small convolutional networks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchvision.ops import Conv2dNormActivation

from lightning_synth.miniature.scenes import BACKGROUNDS, CLASS_NAMES, POSES

DETECTOR_SHAPES = {"detector": ((24, 48, 96), 3), "judge": ((32, 40, 80), 4)}
SEGMENTER_SHAPES = {"segmenter": (8, 16, 32, 48), "mask_judge": (16, 24, 40)}


def _build_trunk(widths: Sequence[int], depth: int) -> nn.Sequential:
    first, second, third = widths
    return nn.Sequential(
        Conv2dNormActivation(3, first, stride=2),
        Conv2dNormActivation(first, first),
        Conv2dNormActivation(first, second, stride=2),
        Conv2dNormActivation(second, second),
        Conv2dNormActivation(second, third, stride=2),
        *(Conv2dNormActivation(third, third) for _ in range(depth)),
    )


class CenterNet(nn.Module):
    """Predicts, for each 4 x 4 cell, whether an object is centered there, its class and its box."""

    stride = 4

    def __init__(self, widths: Sequence[int], depth: int) -> None:
        super().__init__()
        self.trunk = _build_trunk(widths, depth)
        self.head = nn.Sequential(nn.Conv2d(widths[-1], 4 * (5 + len(CLASS_NAMES)), 1), nn.PixelShuffle(2))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return center logits (B, H, W), class logits (B, H, W, C) and XYXY boxes (B, H, W, 4)."""
        output = self.head(self.trunk(images)).float().permute(0, 2, 3, 1)
        centers = self.compute_cell_centers(output.shape[1])
        distances = 8 * output[..., 1:5].exp()
        return (
            output[..., 0] - 2,
            output[..., 5:],
            torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], -1),
        )

    def compute_cell_centers(self, cell_count: int) -> Tensor:
        steps = (torch.arange(cell_count) + 0.5) * self.stride
        return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)


class ContextNet(nn.Module):
    """Classifies the background and the pose of a portrait."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = _build_trunk((16, 32, 48), 1)
        self.head = nn.Linear(48 * 4 * 4, len(BACKGROUNDS) + len(POSES))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head(self.trunk(images).flatten(1)).float()
        return logits[:, : len(BACKGROUNDS)], logits[:, len(BACKGROUNDS) :]


class MaskNet(nn.Module):
    """A U-Net that segments the object at the center of a crop. `widths` has the channels at each scale."""

    side = 32
    margin = 0.15

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.stem = Conv2dNormActivation(3, widths[0])
        self.down = nn.ModuleList(
            nn.Sequential(Conv2dNormActivation(fine, coarse, stride=2), Conv2dNormActivation(coarse, coarse))
            for fine, coarse in pairwise(widths)
        )
        self.up = nn.ModuleList(Conv2dNormActivation(coarse, fine) for coarse, fine in pairwise(widths[::-1]))
        self.head = nn.Sequential(Conv2dNormActivation(widths[0], widths[0]), nn.Conv2d(widths[0], 1, 1))

    def forward(self, crops: Tensor) -> Tensor:
        """Return mask logits (B, side, side)."""
        features, skips = self.stem(crops), []
        for down in self.down:
            skips.append(features)
            features = down(features)
        for up in self.up:
            features = skips.pop() + interpolate(up(features), scale_factor=2, mode="bilinear")
        logits: Tensor = self.head(features)
        return logits[:, 0]

    @classmethod
    def compute_crop_box(cls, box: Sequence[float]) -> tuple[int, int, int, int]:
        """Return an XYXY `box` plus a margin, in whole pixels. The result may extend past the image."""
        left, top, right, bottom = box
        x_margin, y_margin = max(1, cls.margin * (right - left)), max(1, cls.margin * (bottom - top))
        return round(left - x_margin), round(top - y_margin), round(right + x_margin), round(bottom + y_margin)
