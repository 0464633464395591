"""Region-aligned cross-attention: each latent position attends to the tokens of its own prompt only."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MASK_ALIGNMENT = 16
_MIN_CHUNKED_LENGTH = 1024  # Query positions.
_CHUNK_SIZE = 512  # Queries whose attention scores fit in the CPU cache.


class Prompts:
    """The text conditioning of one guidance branch.

    Args:
        embeddings: Shape (batch, prompts, tokens, width). Each prompt is encoded separately.
        regions: Shape (batch, height, width): the index of each latent position's prompt. None for a single prompt.
        added_conditions: The `added_cond_kwargs` of Stable Diffusion XL.
    """

    def __init__(
        self, embeddings: Tensor, regions: Tensor | None = None, added_conditions: dict[str, Tensor] | None = None
    ) -> None:
        self.embeddings, self.regions, self.added_conditions = embeddings, regions, added_conditions or {}
        self._projections: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._masks: dict[int, Tensor | None] = {}

    def __len__(self) -> int:
        return len(self.embeddings)

    def compute_attention(self, layer: Any, query: Tensor) -> Tensor:
        # Keys, values and masks are the same at every step, so they are cached. Gradient checkpointing and compiled
        # graphs require identical operations in each call, so they bypass the cache.
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return F.scaled_dot_product_attention(query, *self._project_text(layer), self._build_mask(query.shape[2]))
        position_count = query.shape[2]
        if layer not in self._projections:
            self._projections[layer] = self._project_text(layer)
        if position_count not in self._masks:
            self._masks[position_count] = self._build_mask(position_count)
        return F.scaled_dot_product_attention(query, *self._projections[layer], self._masks[position_count])

    def _project_text(self, layer: Any) -> tuple[Tensor, Tensor]:
        text = self.embeddings.flatten(1, 2)
        return _split_heads(layer, layer.to_k(text)), _split_heads(layer, layer.to_v(text))

    def _build_mask(self, position_count: int) -> Tensor | None:
        if self.regions is None:
            return None
        _, count, tokens, _ = self.embeddings.shape
        prompts = torch.arange(count, device=self.regions.device)
        coverage = (self.regions[:, None] == prompts[:, None, None]).float()
        while coverage.shape[2] * coverage.shape[3] > position_count:
            coverage = F.avg_pool2d(coverage, 2, ceil_mode=True)
        allowed = coverage.argmax(1).flatten(1)[..., None] == prompts
        # Additive and with aligned rows, because CUDA's attention would otherwise convert and pad it in every call.
        mask = torch.where(allowed, 0, -torch.inf).to(self.embeddings.dtype).repeat_interleave(tokens, -1)
        return F.pad(mask, (0, -count * tokens % _MASK_ALIGNMENT))[:, None, :, : count * tokens]


def build_text_arguments(branches: Sequence[Prompts]) -> dict[str, Any]:
    """Return the text arguments of a UNet or ControlNet for a batch that concatenates `branches`."""
    return {
        # The processors read `branches`. diffusers needs the plain text only to mark a layer as cross-attention.
        "encoder_hidden_states": torch.cat([branch.embeddings[:, 0] for branch in branches]),
        "cross_attention_kwargs": {"branches": branches},
        "added_cond_kwargs": {
            name: torch.cat([branch.added_conditions[name] for branch in branches])
            for name in branches[0].added_conditions
        },
    }


class RegionAttention:
    """A diffusers attention processor that reads its text from `build_text_arguments`."""

    def __init__(self, precedes_text: bool = False) -> None:
        self.precedes_text = precedes_text

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        branches: Sequence[Prompts] = (),
    ) -> Tensor:
        if encoder_hidden_states is not None:
            queries = _split_heads(attn, attn.to_q(hidden_states)).chunk(len(branches))
            pairs = zip(branches, queries, strict=True)
            attended = [_join_heads(branch.compute_attention(attn, query)) for branch, query in pairs]
            return attn.to_out[0](torch.cat(attended) if len(attended) > 1 else attended[0])
        if self.precedes_text and len(branches) > 1:  # The branches are still identical.
            return _compute_self_attention(attn, hidden_states.chunk(len(branches))[0]).repeat(len(branches), 1, 1)
        return _compute_self_attention(attn, hidden_states)


def install_region_attention(model: Any) -> None:
    """Set `RegionAttention` as the processor of every transformer block in a UNet or ControlNet."""
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if name.endswith(("attn1", "attn2"))}
    is_stem_text_free = not model.config.addition_embed_type  # XL adds its pooled text to the time embedding.
    for index, (name, layer) in enumerate(layers.items()):
        layer.set_processor(RegionAttention(is_stem_text_free and index == 0 and name.startswith("down_blocks")))


def _compute_self_attention(layer: Any, states: Tensor) -> Tensor:
    query, key, value = (_split_heads(layer, project(states)) for project in (layer.to_q, layer.to_k, layer.to_v))
    attend = _compute_chunked_attention if _should_chunk_attention(query) else F.scaled_dot_product_attention
    return layer.to_out[0](_join_heads(attend(query, key, value)))


def _should_chunk_attention(query: Tensor) -> bool:
    """With AVX-512 BF16 but no AMX, bfloat16 speeds up matrix products but not torch's fused attention kernel."""
    if torch.compiler.is_compiling() or query.requires_grad:
        return False
    if not query.is_cpu or query.dtype != torch.bfloat16 or query.shape[2] < _MIN_CHUNKED_LENGTH:
        return False
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()  # Older versions of torch lack this function.
    return bool(features.get("avx512_bf16")) and not features.get("amx_bf16")


def _compute_chunked_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scaled = query * query.shape[-1] ** -0.5
    heads = zip(*(states.contiguous().flatten(0, 1) for states in (scaled, key, value)), strict=True)
    chunks = [
        (chunk @ keys.T).softmax(-1) @ values for queries, keys, values in heads for chunk in queries.split(_CHUNK_SIZE)
    ]
    return torch.cat(chunks).view(query.shape)


def _split_heads(layer: Any, states: Tensor) -> Tensor:
    return states.unflatten(-1, (layer.heads, -1)).transpose(1, 2)


def _join_heads(states: Tensor) -> Tensor:
    return states.transpose(1, 2).flatten(2)
