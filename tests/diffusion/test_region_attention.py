import pytest
import torch
from diffusers.models.attention_processor import Attention

from lightning_synth import miniature
from lightning_synth.diffusion import Prompts, StableDiffusion
from lightning_synth.diffusion.attention import RegionAttention
from lightning_synth.generation import Loader, Workspace


def compute_reference_attention(layer, states, embeddings, regions):
    """Run diffusers' attention, one position and one prompt at a time."""
    rows = [
        [
            layer(state[None, None], prompts[region][None])[0, 0]
            for state, region in zip(row, region_map.flatten(), strict=True)
        ]
        for row, prompts, region_map in zip(states, embeddings, regions, strict=True)
    ]
    return torch.stack([torch.stack(row) for row in rows])


@pytest.mark.parametrize("downscale_factor", [1, 2], ids=["finest", "coarser"])
@torch.no_grad()
def test_region_attention_matches_reference(downscale_factor):
    torch.manual_seed(0)
    layer = Attention(16, cross_attention_dim=12, heads=2, dim_head=8)
    states, embeddings, negative = torch.randn(4, 15, 16), torch.randn(2, 3, 7, 12), torch.randn(2, 1, 7, 12)
    regions = torch.randint(3, (2, 3, 5))
    unconditional = compute_reference_attention(layer, states[:2], negative, regions * 0)
    expected = torch.cat([unconditional, compute_reference_attention(layer, states[2:], embeddings, regions)])

    layer.set_processor(RegionAttention())
    branches = [
        Prompts(negative),
        Prompts(embeddings, regions.repeat_interleave(downscale_factor, 1).repeat_interleave(downscale_factor, 2)),
    ]
    torch.testing.assert_close(layer(states, torch.empty(0), branches=branches), expected)


@torch.no_grad()
def test_class_prompt_affects_only_its_region_in_every_layer():
    diffusion = StableDiffusion(str(miniature.MODEL), Loader(Workspace([]), "cpu"))
    regions = torch.zeros(1, 16, 16, dtype=torch.long)
    regions[:, 2:8, 4:10], regions[:, 10:, :6] = 1, 2
    layers = [module for module in diffusion.unet.modules() if getattr(module, "is_cross_attention", False)]
    assert len(layers) > 5

    for layer in layers:
        for side in (16, 8):
            states = torch.randn(1, side * side, layer.query_dim)
            before, after = (
                layer(states, torch.empty(0), branches=[diffusion.text.encode_prompts([texts], (64, 64), regions)])
                for texts in (["a scene", "bag", "coat"], ["a scene", "ankle boot", "coat"])
            )
            changed = (before - after).abs().amax(-1) > 1e-6
            assert torch.equal(changed, (regions[:, :: 16 // side, :: 16 // side] == 1).flatten(1))
