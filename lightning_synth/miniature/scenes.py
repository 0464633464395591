"""Renders the miniature's images: tinted Fashion-MNIST items on named backgrounds."""

import colorsys
from dataclasses import dataclass

import cv2
import numpy as np

CLASS_NAMES = (
    "t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot",
)  # fmt: skip
POSE_ANGLES = {"upright": 0, "leaning left": 35, "leaning right": -35, "upside down": 180}
POSES = tuple(POSE_ANGLES)
# Two colors, and the shape (rows, columns) of the random grid that is upscaled to blend them.
_BACKGROUND_STYLES = {
    "grass": ((30, 85, 30), (70, 125, 50), (3, 9)),
    "sand": ((140, 115, 70), (170, 145, 95), (5, 5)),
    "water": ((20, 60, 130), (50, 105, 165), (9, 2)),
    "brick": ((105, 40, 30), (145, 70, 50), (9, 5)),
    "night": ((5, 5, 20), (35, 30, 65), (3, 3)),
    "stone": ((75, 75, 80), (115, 115, 120), (7, 7)),
}
BACKGROUNDS = tuple(_BACKGROUND_STYLES)
SCENE_SIZE = 64
PORTRAIT_SIZE = 32
_MAX_OVERLAP = 0.15
_MAX_PLACEMENT_ATTEMPTS = 20


@dataclass(frozen=True)
class Scene:
    image: np.ndarray  # (H, W, 3) uint8
    boxes: np.ndarray  # (N, 4) XYXY
    labels: np.ndarray  # (N,) indices into CLASS_NAMES
    masks: np.ndarray  # (N, H, W) bool, visible pixels only
    background: str


def render_scene(items: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Scene:
    """Scatter one to four of the grayscale 28 x 28 `items` over a background."""
    background = BACKGROUNDS[rng.integers(len(BACKGROUNDS))]
    canvas = _render_background(background, SCENE_SIZE, rng)
    masks: list[np.ndarray] = []
    boxes: list[tuple[int, int, int, int]] = []
    placed_labels = []
    for index in rng.integers(len(items), size=rng.integers(1, 5)):
        item = items[index][:, ::-1] if rng.random() < 0.5 else items[index]
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            side = rng.uniform(24, 32)
            layer = _warp_item(item, side, rng.uniform(side / 2, SCENE_SIZE - side / 2, 2), 0, SCENE_SIZE)
            mask = _compute_opacity(layer) > 0.5
            if all((mask & other).sum() <= _MAX_OVERLAP * min(mask.sum(), other.sum()) for other in masks):
                x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
                canvas = _composite_item(canvas, layer, rng)
                masks = [*(other & ~mask for other in masks), mask]
                boxes.append((x, y, x + width, y + height))
                placed_labels.append(labels[index])
                break
    return Scene(
        canvas.astype(np.uint8), np.array(boxes, np.float32), np.array(placed_labels), np.array(masks), background
    )


def render_portrait(item: np.ndarray, background: str, pose: str, rng: np.random.Generator) -> np.ndarray:
    """Render one item that fills the image."""
    center = PORTRAIT_SIZE / 2 + rng.uniform(-1, 1, 2)
    layer = _warp_item(item, rng.uniform(27, 32), center, POSE_ANGLES[pose], PORTRAIT_SIZE)
    return _composite_item(_render_background(background, PORTRAIT_SIZE, rng), layer, rng).astype(np.uint8)


def _render_background(name: str, size: int, rng: np.random.Generator) -> np.ndarray:
    dark, light, cells = _BACKGROUND_STYLES[name]
    pattern = cv2.resize(rng.random(cells), (SCENE_SIZE, SCENE_SIZE), interpolation=cv2.INTER_CUBIC)
    light_weight = pattern[:size, :size, None].clip(0, 1)
    return (1 - light_weight) * np.array(dark) + light_weight * np.array(light)


def _warp_item(item: np.ndarray, side: float, center: np.ndarray, angle: float, size: int) -> np.ndarray:
    middle = (len(item) - 1) / 2
    matrix = cv2.getRotationMatrix2D((middle, middle), angle, side / len(item))
    matrix[:, 2] += center - 0.5 - middle
    return cv2.warpAffine(item / np.float32(item.max()), matrix, (size, size))


def _compute_opacity(layer: np.ndarray) -> np.ndarray:
    return (layer * 6).clip(0, 1)


def _composite_item(canvas: np.ndarray, layer: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    tint = 255 * np.array(colorsys.hsv_to_rgb(rng.random(), rng.uniform(0, 0.5), 1))
    opacity = _compute_opacity(layer)[..., None]
    return (1 - opacity) * canvas + opacity * (0.25 + 0.75 * layer[..., None]) * tint
