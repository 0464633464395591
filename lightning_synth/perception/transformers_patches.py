"""Faster equivalents of transformers' layers. Each falls back to the upstream code, as `patch_layers` describes."""

from functools import reduce
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_synth.generation.patching import find_layers, patch_layers, supports_triton

if find_spec("triton"):
    from lightning_synth.generation import kernels

_MAX_BIAS_SIZE = 2**25  # In elements: two heads of one of SAM's global attention layers.
_NORMS_BEFORE_LINEAR_LAYERS = ("layernorm_before", "layernorm_after", "layer_norm1", "layer_norm2")


def patch_grounding_dino(model: nn.Module, device: torch.device) -> None:
    """Patch Grounding DINO or MM-Grounding-DINO, for batches in which neither images nor texts are padded."""

    def find_by_suffix(suffix: str) -> list[Any]:
        return find_layers(model, f"GroundingDino{suffix}", f"MMGroundingDino{suffix}")

    patch_layers(find_by_suffix("MultiscaleDeformableAttention"), _run_deformable_attention)
    patch_layers(find_by_suffix("BiMultiHeadAttention"), _run_fusion_attention)
    patch_layers(find_by_suffix("MultiheadAttention"), _run_multihead_attention)
    for layer in find_by_suffix("DeformableLayer"):
        for activation in find_layers(layer, "ReLU"):
            activation.inplace = True  # Its input is the model's largest tensor.
    _patch_layer_norms(model, device)


def patch_sam(model: nn.Module, device: torch.device) -> None:
    """Patch the image encoder of SAM or SAM 2."""
    layers = find_layers(model, "SamVisionAttention", "SamVisionSdpaAttention")
    patch_layers([layer for layer in layers if hasattr(layer, "rel_pos_h")], _run_relative_attention)
    _patch_layer_norms(model, device)


def _patch_layer_norms(model: nn.Module, device: torch.device) -> None:
    if supports_triton(device):
        named_layers = model.named_modules()
        before_linear = [layer for name, layer in named_layers if name.endswith(_NORMS_BEFORE_LINEAR_LAYERS)]
        patch_layers(before_linear, _run_norm_before_linear_layer)
        patch_layers([layer for layer in model.modules() if type(layer) is nn.LayerNorm], _run_layer_norm)


def _run_layer_norm(layer: nn.LayerNorm, states: Tensor) -> Tensor:
    return kernels.layer_norm(states, layer, layer.weight.dtype)


def _run_norm_before_linear_layer(layer: nn.LayerNorm, states: Tensor) -> Tensor:
    """Store the output in the dtype to which autocast would convert it for the next layer."""
    device_type = states.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else layer.weight.dtype
    return kernels.layer_norm(states, layer, dtype)


def _run_deformable_attention(
    layer: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    position_embeddings: Tensor,
    reference_points: Tensor,
    spatial_shapes: Tensor,
    spatial_shapes_list: list[tuple[int, int]],
    **_: Any,
) -> tuple[Tensor, None]:
    """Sum the samples without storing them. Upstream stores them three times, and synchronizes to check a shape.

    `reference_points` is (batch, queries, maps, 2 or 4): a point in the encoder, and a box in the decoder.
    """
    queries, shape = hidden_states + position_embeddings, (layer.n_heads, -1, layer.n_points)
    features = layer.value_proj(encoder_hidden_states).unflatten(-1, (layer.n_heads, -1))
    queries = queries.to(features.dtype)
    offsets = layer.sampling_offsets(queries).unflatten(-1, (*shape, 2))
    logits = layer.attention_weights(queries).unflatten(-1, (layer.n_heads, -1))
    weights = logits.softmax(-1, torch.float32).unflatten(-1, shape[1:])
    centers, sides = reference_points[:, :, None, :, None].tensor_split([2], -1)
    scales = sides / (2 * layer.n_points) if sides.numel() else 1 / spatial_shapes.flip(1)[:, None]
    points = torch.addcmul(centers, offsets, scales)
    if supports_triton(features.device):
        output = kernels.sample_feature_maps(features, spatial_shapes, points, weights)
    else:
        maps = features.split([height * width for height, width in spatial_shapes_list], 1)
        levels = zip(maps, spatial_shapes_list, points.unbind(3), weights.unbind(3), strict=True)
        output = reduce(torch.add, (_sample_feature_map(*level) for level in levels))
    return layer.output_proj(output.flatten(2)), None


def _sample_feature_map(features: Tensor, size: tuple[int, int], points: Tensor, weights: Tensor) -> Tensor:
    """`kernels.sample_feature_maps` for one map, as a lookup of each point's four neighbors.

    On a CPU, `grid_sample` takes half of the model's time.
    """
    (batch_size, _, head_count, _), (height, width) = features.shape, size
    # Points outside the map land in a border of zeros.
    table = F.pad(features.float().transpose(1, 2).unflatten(2, size), (0, 0, 1, 2, 1, 2))
    x = (points[..., 0] * width + 0.5).clamp(0, width + 1)
    y = (points[..., 1] * height + 0.5).clamp(0, height + 1)
    map_indices = torch.arange(batch_size * head_count, dtype=torch.int32, device=features.device)
    first_rows = map_indices.view(batch_size, 1, head_count, 1) * (height + 3)
    corner = (first_rows + y.nan_to_num().int()) * (width + 3) + x.nan_to_num().int()  # An overflow produces NaN.
    indices = torch.cat([corner, corner + 1, corner + (width + 3), corner + (width + 4)], -1).flatten(0, 2)
    right, below = x.frac(), y.frac()
    upper, lower = weights * (1 - below), weights * below
    factors = torch.cat([upper * (1 - right), upper * right, lower * (1 - right), lower * right], -1).flatten(0, 2)
    sums = F.embedding_bag(indices, table.flatten(0, 3), mode="sum", per_sample_weights=factors)
    return sums.unflatten(0, points.shape[:3])


def _run_fusion_attention(
    layer: Any, image: Tensor, text: Tensor, **_: Any
) -> tuple[tuple[Tensor, None], tuple[Tensor, None]]:
    """Attend from the image to the text and back, with every projection applied to the text.

    Upstream widens each of an image's 13,000 features fourfold, twice, and narrows the result again. Those maps are
    linear, so applying them to the few tokens gives the same result.
    """

    def split_heads(tensor: Tensor, dimension: int) -> Tensor:
        return tensor.unflatten(dimension, (layer.num_heads, -1))

    keys, query = split_heads(layer.text_proj(text) * layer.scale, -1), layer.vision_proj
    weights = torch.einsum("bthd,hdc->bhtc", keys, split_heads(query.weight, 0)).flatten(1, 2)
    biases = torch.einsum("bthd,hd->bht", keys, split_heads(query.bias, 0)).flatten(1)
    image = image.to(weights.dtype)
    scores = torch.baddbmm(biases[..., None], weights, image.mT)  # (batch, heads * tokens, positions)

    text_values, output = split_heads(layer.values_text_proj(text), -1), layer.out_vision_proj
    outputs = torch.einsum("bthd,chd->bhtc", text_values, split_heads(output.weight, 1)).flatten(1, 2)
    over_tokens = split_heads(scores, 1).softmax(2, scores.dtype).flatten(1, 2)  # The dtype overrides autocast's.
    image_update = torch.baddbmm(output.bias, over_tokens.mT, outputs)

    means, value = split_heads(scores.softmax(2, scores.dtype) @ image, 1), layer.values_vision_proj
    image_values = torch.einsum("bhtc,hdc->bthd", means, split_heads(value.weight, 0)).flatten(2)
    return (image_update, None), (layer.out_text_proj(image_values + value.bias), None)


def _run_multihead_attention(
    layer: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Use torch's fused attention, where upstream stores the scores."""
    projections = layer.query(queries), layer.key(keys), layer.value(values)
    by_head = (states.unflatten(-1, (layer.num_attention_heads, -1)).transpose(1, 2) for states in projections)
    query, key, value = by_head
    attended = F.scaled_dot_product_attention(query, key, value, attention_mask)
    return layer.out_proj(attended.transpose(1, 2).flatten(2)), None


def _run_relative_attention(layer: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    """SAM's attention with relative positions on (windows, height, width, channels), a few heads at a time.

    Upstream stores the position biases of all heads at once, 200 million in ViT-B, and synchronizes twice.
    """
    window_count, height, width, _channels = hidden_states.shape
    rows, columns = _index_by_distance(layer.rel_pos_h, height), _index_by_distance(layer.rel_pos_w, width)
    qkv = layer.qkv(hidden_states).view(window_count, height * width, 3, layer.num_attention_heads, -1)
    heads_per_call, outputs = max(1, _MAX_BIAS_SIZE // (window_count * (height * width) ** 2)), []
    for query, key, value in qkv.permute(2, 0, 3, 1, 4).split(heads_per_call, 2):
        grid = query.unflatten(2, (height, width))
        vertical = torch.einsum("nhyxc,ykc->nhyxk", grid, rows).flatten(2, 3).contiguous()
        horizontal = torch.einsum("nhyxc,xkc->nhyxk", grid, columns).flatten(2, 3).contiguous()
        bias = (vertical[..., None] + horizontal[..., None, :]).flatten(3)
        outputs.append(F.scaled_dot_product_attention(query, key, value, bias))
        del bias
    return layer.proj(torch.cat(outputs, 1).transpose(1, 2).reshape(hidden_states.shape)), None


def _index_by_distance(embeddings: Tensor, side: int) -> Tensor:
    """Return (side, side, channels): the embedding of the signed distance from each key to each query."""
    positions = torch.arange(side, device=embeddings.device)
    return embeddings[positions[:, None] - positions + side - 1]
