"""Rendering of a preview: a grid of real images and their synthetic variants."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from lightning_synth.data.record import Record

_TILE_SIZE = 192
_GAP_WIDTH = 6
_TITLE_HEIGHT = 18
_HUE_STEP = 0.382  # the golden angle, which gives consecutive labels distinct colors


class Pair(NamedTuple):
    """A real image and its synthetic variants."""

    record: Record
    variants: list[Image.Image]


class Tile(NamedTuple):
    """A cell of the grid."""

    title: str
    record: Record


def render_columns(columns: Sequence[Sequence[Tile]], class_names: Sequence[str]) -> Image.Image:
    """Return a grid in which each tile shows its title, its image and its boxes."""
    column_width, row_height = _TILE_SIZE + _GAP_WIDTH, _TILE_SIZE + _TITLE_HEIGHT
    size = len(columns) * column_width + _GAP_WIDTH, max(map(len, columns)) * row_height + _GAP_WIDTH
    grid = Image.new("RGB", size, "white")
    canvas = ImageDraw.Draw(grid)
    for column, tiles in enumerate(columns):
        for row, (title, record) in enumerate(tiles):
            left, top = column * column_width + _GAP_WIDTH, row * row_height + _TITLE_HEIGHT
            class_name = "" if record.label is None else class_names[record.label]
            canvas.text((left, top - 2), " ".join([title, *class_name.split()]), "black", anchor="ld", font_size=12)
            grid.paste(_render_tile(record, class_names), (left, top))
    return grid


def _render_tile(record: Record, class_names: Sequence[str]) -> Image.Image:
    tile = ImageOps.contain(record.thumbnail(2 * _TILE_SIZE), (_TILE_SIZE, _TILE_SIZE))
    canvas = ImageDraw.Draw(tile)
    for box, label in zip(record.boxes * np.divide(tile.size * 2, record.frame * 2), record.labels, strict=True):
        color = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(label * _HUE_STEP % 1, 0.6, 1))
        canvas.rectangle(box.tolist(), None, color)
        canvas.text((box[0] + 2, box[1] + 1), class_names[label], color, stroke_width=1, stroke_fill="black")
    return tile
