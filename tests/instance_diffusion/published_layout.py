"""A small InstanceDiffusion with random weights, saved in the layout of the published weights."""

import json
import shutil
import zlib

import diffusers
import numpy as np
import torch
from safetensors.torch import save_file

from lightning_synth import miniature

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
TEXT_WIDTH, HIDDEN_WIDTH = 64, 16  # The published widths are 768 and 3072.
UNET = {
    "sample_size": 16,
    "block_out_channels": (32, 64, 64),
    "layers_per_block": 1,
    "down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": TEXT_WIDTH,
    "attention_head_dim": 2,
}


def get_weight_shapes():
    with torch.device("meta"):
        gligen = diffusers.UNet2DConditionModel(**UNET, attention_type="gated").state_dict()
    nulls = {"positive": TEXT_WIDTH, "position": 128, "point": 64, "scribble": 1280, "polygon": 16384, "seg": 3072}
    unifusion = {f"null_{name}_feature": (width,) for name, width in nulls.items()} | {"pos_embedding": (1, 64, 3072)}
    for mlp, inputs in enumerate([TEXT_WIDTH + 128, TEXT_WIDTH + 64, TEXT_WIDTH + 1280, TEXT_WIDTH + 16384, 3072]):
        for layer, shape in {
            0: (HIDDEN_WIDTH, inputs),
            2: (HIDDEN_WIDTH, HIDDEN_WIDTH),
            4: (TEXT_WIDTH, HIDDEN_WIDTH),
        }.items():
            unifusion |= {f"linears_list.{mlp}.{layer}.weight": shape, f"linears_list.{mlp}.{layer}.bias": shape[:1]}
    mask_encoder = {"in_conv.weight": (3, 30, 3, 3), "convnext_tiny_backbone.stages.0.0.gamma": (96,)}  # A subset.
    return (
        {name: tuple(weight.shape) for name, weight in gligen.items() if not name.startswith("position_net")}
        | {f"position_net.{name}": shape for name, shape in (unifusion | mask_encoder).items()}
        | {f"scaleu_b_{index}": (channels,) for index, channels in enumerate([64, 64, 64, 64, 64, 32])}
        | {f"scaleu_s_{index}": (1,) for index in range(6)}
    )


def sample_normal(name, shape):
    """`RandomState`'s stream is frozen, so the recorded outputs stay valid in every NumPy version."""
    return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape), dtype=torch.float32)


def create_random_weight(name, shape):
    if "norm" in name and name.endswith("weight"):
        return 1 + sample_normal(name, shape) / 10
    if name.endswith("weight"):
        return sample_normal(name, shape) / float(np.prod(shape[1:])) ** 0.5
    return sample_normal(name, shape) / (10 if name.endswith("bias") else 1)


def save_instance_diffusion(directory):
    shutil.copytree(miniature.MODEL, directory, ignore=shutil.ignore_patterns("unet", "scheduler"))
    index = json.loads((directory / "model_index.json").read_text())
    del index["image_encoder"]
    index |= {"_class_name": "StableDiffusionINSTDIFFPipeline", "scheduler": ["diffusers", "PNDMScheduler"]}
    (directory / "model_index.json").write_text(json.dumps(index))
    diffusers.PNDMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="linear", skip_prk_steps=True, steps_offset=1
    ).save_pretrained(directory / "scheduler")
    with torch.device("meta"):
        diffusers.UNet2DConditionModel(**UNET, attention_type="unifusion").save_config(directory / "unet")
    save_file(
        {name: create_random_weight(name, shape) for name, shape in get_weight_shapes().items()}, directory / WEIGHTS
    )
    return directory
