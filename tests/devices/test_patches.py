"""Patched layers against the upstream ones. Without a GPU, Triton's interpreter runs the kernels."""

import copy
import weakref

import diffusers
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import GroundingDinoConfig
from transformers.models.grounding_dino import modeling_grounding_dino

from lightning_synth.diffusion.diffusers_patches import fold_upsamplers, fuse_layers
from lightning_synth.generation.patching import patch_layers
from lightning_synth.perception import transformers_patches

kernels = pytest.importorskip("lightning_synth.generation.kernels")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
UNET = {
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
    "norm_num_groups": 2,
}


@pytest.fixture(autouse=True)
def inference_in_full_precision():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
        yield


@pytest.fixture
def forbid_fallback(caplog):
    """A patch that fell back would equal the upstream layer trivially."""
    yield
    assert not [record.message for record in caplog.get_records("call") if "patch failed" in record.message]


def randomize_norms(model):
    for layer in model.modules():
        if isinstance(layer, nn.GroupNorm | nn.LayerNorm):
            nn.init.normal_(layer.weight, 1, 0.3)
            nn.init.normal_(layer.bias, 0, 0.3)
    return model.to(DEVICE).eval()


def create_random_tensor(*shape):
    return torch.randn(shape).to(DEVICE)


def patch_dino_layer(layer):
    transformers_patches.patch_grounding_dino(patched := copy.deepcopy(layer), DEVICE)
    assert type(patched) is not type(layer)
    return patched


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 5e-3)])
@pytest.mark.parametrize(("shape", "groups"), [((2, 70, 19, 17), 7), ((1, 6, 1, 1), 2), ((1, 2, 91, 93), 1)])
def test_group_norm_equals_torch_for_any_shape_and_mean(shape, groups, dtype, tolerance):
    norm = randomize_norms(nn.GroupNorm(groups, shape[1])).to(dtype)
    states, added = (300 * torch.randn(shape) + 3000).to(DEVICE, dtype), 300 * torch.randn(shape[:2]).to(DEVICE, dtype)
    actual = kernels.group_norm(states, norm, silu=True, added=added)
    expected = F.silu(norm.double()(states.double() + added[..., None, None].double()))
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 5e-3)])
@pytest.mark.parametrize("shape", [(2, 37, 96), (3, 5000), (1, 1, 1, 7)])
def test_layer_norm_equals_torch_for_any_shape_and_mean(shape, dtype, tolerance):
    norm, states = randomize_norms(nn.LayerNorm(shape[-1])), 300 * create_random_tensor(*shape) + 3000
    actual = kernels.layer_norm(states, norm, dtype)
    torch.testing.assert_close(actual, norm(states).to(dtype), atol=tolerance, rtol=tolerance)


@pytest.mark.usefixtures("forbid_fallback")
@pytest.mark.parametrize("is_linear", [False, True])
def test_patched_unet_equals_upstream_and_still_trains(is_linear):
    upstream = randomize_norms(diffusers.UNet2DConditionModel(**UNET, use_linear_projection=is_linear))
    fuse_layers(patched := copy.deepcopy(upstream))
    fold_upsamplers(patched)
    inputs = create_random_tensor(1, 4, 4, 6), 500, create_random_tensor(1, 3, 8)
    torch.testing.assert_close(patched(*inputs).sample, upstream(*inputs).sample, atol=1e-4, rtol=1e-4)
    with torch.enable_grad():
        patched(*inputs).sample.sum().backward()
    assert all(weight.grad is not None for weight in patched.parameters())


@pytest.mark.usefixtures("forbid_fallback")
def test_patched_vae_equals_upstream_and_has_no_unpatched_resnet():
    upstream = randomize_norms(diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2))
    fuse_layers(patched := copy.deepcopy(upstream))
    image = create_random_tensor(1, 3, 5, 7)
    torch.testing.assert_close(patched(image).sample, upstream(image).sample, atol=1e-4, rtol=1e-4)
    assert type(upstream.decoder.up_blocks[0].resnets[0]) not in map(type, patched.modules())


def test_patched_layers_are_freed_with_their_model():
    fuse_layers(unet := diffusers.UNet2DConditionModel(**UNET))
    fold_upsamplers(unet)
    references = weakref.ref(unet.mid_block.resnets[0]), weakref.ref(unet.up_blocks[0].upsamplers[0])
    del unet
    assert [reference() for reference in references] == [None, None]


@pytest.mark.usefixtures("forbid_fallback")
@pytest.mark.parametrize("uses_kernel", [False, True])
@pytest.mark.parametrize("coordinate_count", [2, 4])
def test_deformable_attention_equals_upstream_inside_and_outside_the_maps(coordinate_count, uses_kernel, monkeypatch):
    monkeypatch.setattr(transformers_patches, "supports_triton", lambda device: uses_kernel)
    sizes, config = [(7, 5), (3, 4), (1, 2)], GroundingDinoConfig(d_model=24, num_feature_levels=3)
    with pytest.warns(UserWarning, match="power of 2"):
        upstream = modeling_grounding_dino.GroundingDinoMultiscaleDeformableAttention(config, 2, 2).to(DEVICE)
    arguments = {
        "hidden_states": create_random_tensor(2, 40, 24),
        "position_embeddings": create_random_tensor(2, 40, 24),
        "encoder_hidden_states": create_random_tensor(2, 49, 24),
        "reference_points": 0.5 + 0.5 * create_random_tensor(2, 40, 3, coordinate_count),
        "spatial_shapes": torch.tensor(sizes, device=DEVICE),
        "spatial_shapes_list": sizes,
    }
    torch.testing.assert_close(patch_dino_layer(upstream)(**arguments)[0], upstream(**arguments)[0])


# A whole model with random weights would hide an error here, since it scales this layer's output by 1e-4.
@pytest.mark.usefixtures("forbid_fallback")
@pytest.mark.parametrize(("half_precision", "tolerance"), [(False, 1e-5), (True, 0.02)])
def test_fusion_attention_equals_upstream_in_both_directions(half_precision, tolerance):
    config = GroundingDinoConfig(d_model=32, encoder_ffn_dim=96)
    upstream = modeling_grounding_dino.GroundingDinoBiMultiHeadAttention(config).to(DEVICE).eval()
    image, text = 3 * create_random_tensor(2, 50, 32), 3 * create_random_tensor(2, 7, 32)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=half_precision):
        outputs = patch_dino_layer(upstream)(image, text)
    for (actual, _), (expected, _) in zip(outputs, upstream(image, text), strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


def test_changed_diffusers_formula_falls_back_to_upstream(monkeypatch, caplog):
    monkeypatch.setattr(diffusers.models.activations.GEGLU, "gelu", lambda layer, gate: gate.cos())
    upstream = diffusers.models.attention.FeedForward(8).to(DEVICE)
    fuse_layers(patched := copy.deepcopy(upstream))
    states = create_random_tensor(2, 3, 8)
    for _ in range(2):
        torch.testing.assert_close(patched(states), upstream(states))
    assert caplog.text.count("GEGLU runs unoptimized") == 1


def test_renamed_transformers_attribute_falls_back_to_upstream(caplog):
    class GroundingDinoMultiheadAttention(nn.Module):
        def forward(self, queries, keys, values):
            return (queries + keys + values,)

    states = create_random_tensor(2, 3, 8)
    (actual,) = patch_dino_layer(GroundingDinoMultiheadAttention())(states, states, states)
    torch.testing.assert_close(actual, 3 * states)
    assert "has no attribute 'query'" in caplog.text


def test_out_of_memory_reaches_the_caller_and_leaves_the_patch_enabled():
    batch_sizes = []

    def run_layer(layer, states):
        batch_sizes.append(len(states))
        if len(states) > 1:
            raise torch.OutOfMemoryError
        return states.relu()

    patch_layers([layer := nn.ReLU()], run_layer)
    with pytest.raises(torch.OutOfMemoryError):
        layer(torch.ones(2))
    layer(torch.ones(1))
    assert batch_sizes == [2, 1]
