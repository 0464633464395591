"""The time of each backbone and baseline, with ReCon's additions disabled, relative to its diffusers pipeline."""

import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import median

import diffusers
import numpy as np
import torch
from fixtures import (
    build_upstream_arguments,
    configure_ddim,
    load_upstream_pipeline,
    save_controlnet_xs,
    save_stable_diffusion,
)
from jsonargparse import auto_cli
from PIL import Image
from timing import describe_device, measure_seconds

import lightning_synth as synth
from lightning_synth.data import Record
from lightning_synth.generation import BatchRunner, Source

BACKBONES = {
    "ControlNet": lambda directory, is_full_size: synth.ControlNet(*save_stable_diffusion(directory, 1, is_full_size)),
    "ControlNet-XS": lambda directory, is_full_size: synth.ControlNetXS(
        *save_controlnet_xs(directory, 1, is_full_size)
    ),
    "GLIGEN": lambda directory, is_full_size: synth.GLIGEN(save_stable_diffusion(directory, "gligen", is_full_size)[0]),
    "ControlNet on SDXL": lambda directory, is_full_size: synth.ControlNet(
        *save_stable_diffusion(directory, "xl", is_full_size)
    ),
}
REPAINTERS = {
    "SDEdit": (synth.SDEdit, diffusers.StableDiffusionImg2ImgPipeline),
    "Background inpainting": (synth.BackgroundInpainting, diffusers.StableDiffusionInpaintPipeline),
}


def print_table(
    full_size: bool = False,
    size: int = 256,
    steps: int = 25,
    repeats: int = 3,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    dtype: str = "float16" if torch.cuda.is_available() else "float32",
    only: list[str] | None = None,
) -> None:
    """Print a Markdown table of medians. The weights are random, and the networks small unless `full_size`."""
    warnings.simplefilter("ignore")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((size, size))
    boxes = np.float32([[0.25, 0.25, 0.75, 0.75]]) * size
    record = Record(Path("image"), 0, image.size, boxes, np.array([0]), np.array([False]), pixels=lambda: image)
    sampling = {"num_inference_steps": steps, "guidance_scale": 4.0}
    settings = sampling | {"resolution": size, "device": device, "dtype": dtype}

    print(f"{describe_device(device, dtype)}, {size} pixels, {steps} steps\n")
    print("| | diffusers seconds | lightning-synth seconds | Ratio |\n|---|---|---|---|")
    for name in only or [*BACKBONES, *REPAINTERS]:
        with tempfile.TemporaryDirectory() as directory:
            if name in BACKBONES:
                backbone = BACKBONES[name](Path(directory), full_size)
                generator = synth.PlainControlNet(backbone, **settings)
                pipeline = load_upstream_pipeline(backbone, getattr(torch, dtype))
                arguments = build_upstream_arguments(backbone, image, boxes, ["bag"])
            else:
                model, (generator_class, pipeline_class) = (
                    save_stable_diffusion(Path(directory), 1, full_size)[0],
                    REPAINTERS[name],
                )
                generator = generator_class(model, **settings)
                pipeline = configure_ddim(pipeline_class.from_pretrained(model, dtype=getattr(torch, dtype)))
                mask = {"mask_image": Image.new("L", image.size, 255), "width": size, "height": size}
                arguments = {"image": image} | (
                    {"strength": generator.strength} if generator_class is synth.SDEdit else mask
                )
            generator.load(synth.Workspace(["bag"]))
            arms = (
                partial(pipeline.to(device), "An image with one bag", **sampling, **arguments),
                partial(BatchRunner(generator).generate, [synth.Request(Source("", [record]), 0)]),
            )
            times = [[measure_seconds(arm) for arm in arms] for _ in range(1 + repeats)][1:]
        reference_seconds, generator_seconds = map(median, zip(*times, strict=True))
        ratio = generator_seconds / reference_seconds
        print(f"| {name} | {reference_seconds:.2f} | {generator_seconds:.2f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    auto_cli(print_table)
