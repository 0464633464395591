"""The effect of an adapter on the validation denoising loss, and on the realism of unchecked images."""

import sys
from pathlib import Path

import torch

from lightning_synth import PlainControlNet, Request, Workspace
from lightning_synth.cli.config_loading import run_with_config
from lightning_synth.datamodules import SyntheticDataModule
from lightning_synth.diffusion import StableDiffusion
from lightning_synth.diffusion.adapters import fuse_adapter
from lightning_synth.diffusion.lora import Objective
from lightning_synth.generation import BatchRunner, Source
from lightning_synth.recon.adaptation import encode_examples
from lightning_synth.reports import load_feature_model, measure_realism


@torch.no_grad()
def print_table(data: SyntheticDataModule, adapter: Path, noise_samples: int = 256) -> None:
    """Print a Markdown table. Images are generated without checks, because copied pixels would lower the KID."""
    recon, val_records, workspace = data.generator, data.splits["val"], Workspace(data.class_names)
    real, features = [record.load() for record in val_records], load_feature_model("facebook/dinov2-small")
    requests = [Request(Source("", [record]), seed) for seed, record in enumerate(data.splits["train"] * 2)]
    setting_names = "resolution", "num_inference_steps", "guidance_scale", "dilation", "segmenter", "dtype", "device"

    print(f"{len(val_records)} validation images, {len(requests)} generated\n")
    print("| | Denoising loss | KID |\n|---|---|---|")
    for name, adapter_directory in {"before": None, "adapted": adapter}.items():
        diffusion = StableDiffusion(recon.backbone.model, recon.create_loader(workspace))
        if adapter_directory:
            fuse_adapter(diffusion, adapter_directory)
        objective = Objective(diffusion, encode_examples(recon, diffusion, val_records, data.class_names), seed=1)
        loss = torch.stack([objective(range(first, first + 8)) for first in range(0, noise_samples, 8)]).mean()

        settings = {setting: getattr(recon, setting) for setting in setting_names}
        unchecked = PlainControlNet(recon.backbone, region_attention=True, adapter=adapter_directory, **settings)
        unchecked.load(workspace)
        generated = [sample.image for sample in BatchRunner(unchecked).generate(requests)]
        realism = measure_realism(real, generated, features)
        print(f"| {name} | {loss:.3f} | {realism.kid:.1f} ± {realism.kid_std:.1f} |", flush=True)


if __name__ == "__main__":
    run_with_config(print_table, "adaptation", sys.argv[1:])
