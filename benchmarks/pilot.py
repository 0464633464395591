"""The time that `pilot` projects, and the actual generation time. Each starts from an empty pool and cache."""

import os
import tempfile
from pathlib import Path
from typing import Literal

from full_size import prepare_full_size_models
from generation import Setup
from jsonargparse import auto_cli
from timing import measure_seconds

from lightning_synth import BOB, BOBFewShotDataModule, SyntheticCocoDataModule, miniature


def main(
    models: Literal["miniature", "full_size"] = "miniature",
    sizes: tuple[int, ...] = (100, 400),
    resolution: int = 512,
    steps: int = 50,
    weights: Path = Setup.models,
):
    """Print the ratio of the projected time to the actual one.

    Args:
        models: ReCon on the miniature, or BOB's generation on Stable Diffusion 1.5's networks.
        sizes: The number of images to generate in each run.
        resolution: For `full_size`.
        steps: For `full_size`.
        weights: The directory that stores the random weights for the next run.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:

        def create_datamodule(images, name):
            directory = Path(temporary_directory, f"{name}_{images}")
            os.environ["LIGHTNING_SYNTH_CACHE"] = str(directory / "cache")
            if models == "miniature":
                scenes = miniature.write_scenes(directory / "data", train=images // 2, val=2, seed=1)
                return SyntheticCocoDataModule(scenes, miniature.recon(), expansion=3, pool_dir=directory / "pool")
            without_context = {"preserve_context": False, "marginalize_context": False, "lora": None, "check": None}
            bob = BOB(
                prepare_full_size_models(weights)["model"],
                **without_context,
                resolution=resolution,
                num_inference_steps=steps,
            )
            root = miniature.write_classes(directory / "data", train=2, val=1, seed=1)
            data = BOBFewShotDataModule(root, bob, pool_dir=directory / "pool")
            data.images_per_class = images // data.num_classes
            return data

        create_datamodule(6, "imports").preview(1, 1)  # Import diffusers before the first timing.
        for images in sizes:
            projected = create_datamodule(images, "pilot").pilot(picture=None).projected_seconds
            data = create_datamodule(images, "fill")
            data.prepare_data()
            actual = measure_seconds(data.generate)
            print(
                f"{images} images: projected {projected:.1f} s, actual {actual:.1f} s, ratio {projected / actual:.2f}"
            )


if __name__ == "__main__":
    auto_cli(main)
