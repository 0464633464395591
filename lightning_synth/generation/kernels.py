"""Triton kernels for memory-bound layers. Import this module only where Triton is installed.

torch's group norm reads channels first and its fast convolutions channels last, so each norm costs two transposes. Its
layer norm gives each row a thread block, which short rows cannot fill.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

_TILE_ROWS, _TILE_COLUMNS = 64, 64
_MIN_SPAN_LENGTH, _MAX_SPAN_COUNT = 256, 128  # An image's positions are summed in parallel spans.
_LAYER_NORM_TILE_SIZE = 4096
_QUERIES_PER_TILE = 32


def group_norm(states: Tensor, norm: nn.GroupNorm, silu: bool = False, added: Tensor | None = None) -> Tensor:
    """Return `norm(states + added)`, optionally after SiLU, in channels-last layout.

    `added` is broadcast to (batch, channels).
    """
    states = states.contiguous(memory_format=torch.channels_last)
    batch_size, channels, height, width = states.shape
    positions, group_size = height * width, channels // norm.num_groups
    span_count = min(triton.cdiv(positions, _MIN_SPAN_LENGTH), _MAX_SPAN_COUNT)
    row_tiles, column_tiles = triton.cdiv(positions, _TILE_ROWS), triton.cdiv(channels, _TILE_COLUMNS)
    sums = states.new_empty(batch_size, span_count, 2, channels, dtype=torch.float32)
    affine, result = sums.new_empty(batch_size, 2, channels), torch.empty_like(states)
    if added is not None:
        added = added.expand(batch_size, channels).contiguous()
    shape, tile = (positions, channels), (_TILE_ROWS, _TILE_COLUMNS)
    _launch_kernel(_sum_channels, (span_count, column_tiles, batch_size), states, sums, *shape, *tile)
    _launch_kernel(
        _compute_affine,
        (norm.num_groups, batch_size),
        *(sums, added, norm.weight, norm.bias, affine),
        *(*shape, span_count, group_size, norm.eps, triton.next_power_of_2(group_size)),
    )
    _launch_kernel(_apply_affine, (row_tiles, column_tiles, batch_size), states, affine, result, *shape, silu, *tile)
    return result


def layer_norm(states: Tensor, norm: nn.LayerNorm, dtype: torch.dtype) -> Tensor:
    """Return `norm(states)` over the last dimension, computed in float32 and stored as `dtype`."""
    row_count, width = states.shape[:-1].numel(), states.shape[-1]
    result, padded_width = states.new_empty(states.shape, dtype=dtype), triton.next_power_of_2(width)
    tile_rows = triton.cdiv(_LAYER_NORM_TILE_SIZE, padded_width)
    tensors, grid = (states.contiguous(), norm.weight, norm.bias, result), (triton.cdiv(row_count, tile_rows),)
    _launch_kernel(_normalize_rows, grid, *tensors, row_count, width, norm.eps, tile_rows, padded_width)
    return result


def geglu(projected: Tensor) -> Tensor:
    """Return the first half of the last dimension times the GELU of the second half."""
    row_count, width = projected.shape[:-1].numel(), projected.shape[-1] // 2
    result = projected.new_empty(*projected.shape[:-1], width)
    grid = triton.cdiv(row_count, _TILE_ROWS), triton.cdiv(width, _TILE_COLUMNS)
    _launch_kernel(_gate_rows, grid, projected.contiguous(), result, row_count, width, _TILE_ROWS, _TILE_COLUMNS)
    return result


def sample_feature_maps(features: Tensor, map_sizes: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Return deformable attention's weighted sums of bilinear samples, as (batch, queries, heads, channels).

    Args:
        features: (batch, positions, heads, channels), with the feature maps concatenated along `positions`.
        map_sizes: (maps, 2), the height and width of each feature map.
        points: (batch, queries, heads, maps, points, 2), as fractions of the width and the height.
        weights: (batch, queries, heads, maps, points).
    """
    batch_size, query_count, head_count, map_count, point_count = weights.shape
    _, positions, _, channels = features.shape
    result = features.new_empty(batch_size, query_count, head_count, channels)
    _launch_kernel(
        _sum_samples,
        (triton.cdiv(query_count, _QUERIES_PER_TILE), head_count, batch_size),
        *(features.contiguous(), map_sizes.contiguous(), points.contiguous(), weights.contiguous(), result),
        *(positions, query_count, map_count, point_count, channels),
        *(_QUERIES_PER_TILE, triton.next_power_of_2(channels)),
    )
    return result


def _launch_kernel(kernel: Any, grid: tuple[int, ...], first_tensor: Tensor, *args: Any) -> None:
    with torch.cuda.device_of(first_tensor):
        kernel[grid](first_tensor, *args, enable_fp_fusion=True)


@triton.jit
def _sum_channels(
    states: tl.tensor,
    sums: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store each channel's sum and sum of squares over the tiles of one span."""
    span, span_count, image = tl.program_id(0), tl.num_programs(0), tl.program_id(2).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(span * ROWS, positions, span_count * ROWS):
        rows = first_row + tl.arange(0, ROWS)[:, None]
        inside = (rows < positions) & (columns < channels)[None, :]
        values = tl.load(states + (image * positions + rows) * channels + columns[None, :], inside, 0).to(tl.float32)
        total += values
        squares += values * values
    target = sums + (image * span_count + span) * 2 * channels + columns
    tl.store(target, tl.sum(total, 0), columns < channels)
    tl.store(target + channels, tl.sum(squares, 0), columns < channels)


@triton.jit(do_not_specialize=["positions", "channels", "span_count", "group_size"])
def _compute_affine(
    sums: tl.tensor,
    added: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    affine: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    span_count: tl.tensor,
    group_size: tl.tensor,
    eps: tl.tensor,
    PADDED_GROUP: tl.constexpr,
) -> None:
    """Reduce the norm of one group to a scale and a shift for each of its channels."""
    image, inside = tl.program_id(1), tl.arange(0, PADDED_GROUP) < group_size
    columns = tl.program_id(0) * group_size + tl.arange(0, PADDED_GROUP)
    means, squares = tl.zeros((PADDED_GROUP,), tl.float32), tl.zeros((PADDED_GROUP,), tl.float32)
    for first_span in range(0, span_count, 32):
        rows = first_span + tl.arange(0, 32)[:, None]
        source = sums + (image * span_count + rows) * 2 * channels + columns[None, :]
        means += tl.sum(tl.load(source, (rows < span_count) & inside[None, :], 0), 0) / positions
        squares += tl.sum(tl.load(source + channels, (rows < span_count) & inside[None, :], 0), 0) / positions
    variances, offsets = tl.maximum(squares - means * means, 0), tl.zeros((PADDED_GROUP,), tl.float32)
    if added is not None:
        offsets = tl.load(added + image * channels + columns, inside, 0).to(tl.float32)
    mean = tl.sum(means + offsets) / group_size
    distances = tl.where(inside, means + offsets - mean, 0)
    variance = tl.sum(variances + distances * distances) / group_size
    scale = tl.load(weight + columns, inside).to(tl.float32) / tl.sqrt(variance + eps)
    shift = tl.load(bias + columns, inside).to(tl.float32) + (offsets - mean) * scale
    tl.store(affine + image * 2 * channels + columns, scale, inside)
    tl.store(affine + (image * 2 + 1) * channels + columns, shift, inside)


@triton.jit
def _apply_affine(
    states: tl.tensor,
    affine: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    image = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    offsets, inside = (image * positions + rows) * channels + columns, (rows < positions) & (columns < channels)
    scale = tl.load(affine + image * 2 * channels + columns, columns < channels)
    shift = tl.load(affine + (image * 2 + 1) * channels + columns, columns < channels)
    values = tl.load(states + offsets, inside).to(tl.float32) * scale + shift
    if SILU:
        values *= tl.sigmoid(values)
    tl.store(result + offsets, values, inside)


@triton.jit(do_not_specialize=["row_count"])
def _normalize_rows(
    states: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets, inside = rows * width + columns, (rows < row_count) & (columns < width)
    values = tl.load(states + offsets, inside, 0).to(tl.float32)
    centered = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / width, 0)
    normalized = centered * tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / width + eps)
    scale, shift = tl.load(weight + columns, columns < width), tl.load(bias + columns, columns < width)
    tl.store(result + offsets, normalized * scale + shift, inside)


@triton.jit
def _gate_rows(
    projected: tl.tensor,
    result: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source, inside = projected + rows * 2 * width + columns, (rows < row_count) & (columns < width)
    values, gates = tl.load(source, inside).to(tl.float32), tl.load(source + width, inside).to(tl.float32)
    tl.store(result + rows * width + columns, values * gates * (1 + tl.erf(gates * 0.5**0.5)) / 2, inside)


@triton.jit(do_not_specialize=["positions", "query_count"])
def _sum_samples(
    features: tl.tensor,
    map_sizes: tl.tensor,
    points: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    query_count: tl.tensor,
    MAPS: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile holds neighboring queries of one head, which sample neighboring features."""
    head, head_count, image = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    queries, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    rows, is_query = (image * query_count + queries) * head_count + head, queries < query_count
    map_start = features + (image * positions * head_count + head) * CHANNELS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for level in range(MAPS):
        height, width = tl.load(map_sizes + 2 * level).to(tl.int32), tl.load(map_sizes + 2 * level + 1).to(tl.int32)
        for point in range(POINTS):
            index = (rows * MAPS + level) * POINTS + point
            x = tl.load(points + 2 * index, is_query, 0) * width - 0.5
            y = tl.load(points + 2 * index + 1, is_query, 0) * height - 0.5
            weight = tl.load(weights + index, is_query, 0)
            for corner in tl.static_range(4):
                corner_x, corner_y = tl.floor(x) + corner % 2, tl.floor(y) + corner // 2
                inside = (corner_x >= 0) & (corner_x < width) & (corner_y >= 0) & (corner_y < height)
                position = corner_y.to(tl.int32) * width + corner_x.to(tl.int32)
                source = map_start + position * head_count * CHANNELS + columns
                values = tl.load(source, inside & (columns < CHANNELS), 0).to(tl.float32)
                total += values * (weight * (1 - tl.abs(x - corner_x)) * (1 - tl.abs(y - corner_y)))
        map_start += height * width * head_count * CHANNELS
    tl.store(result + rows * CHANNELS + columns, total, is_query & (columns < CHANNELS))
