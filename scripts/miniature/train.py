"""Trains the miniature from a seed, in about an hour on two cores. Run it again to resume."""

from pathlib import Path

import torch
from corpus import Corpus
from generative import train_diffusion, train_vae
from items import write_items
from jsonargparse import auto_cli
from perception import train_captioner, train_detector, train_segmenter


def train_miniature(
    fashion_mnist: Path = Path("/usr/share/datasets/fashion-mnist"),
    output_directory: Path = Path("lightning_synth/miniature/assets"),
    checkpoint_directory: Path = Path("miniature_checkpoints"),
    seed: int = 0,
) -> None:
    """Train every model of the miniature.

    Args:
        fashion_mnist: The directory of Fashion-MNIST's four `.gz` files (Debian: `dataset-fashion-mnist`).
        output_directory: The directory for the weights.
        checkpoint_directory: The directory for training checkpoints.
        seed: Seeds the weights and the images.
    """
    for directory in (output_directory, checkpoint_directory):
        directory.mkdir(parents=True, exist_ok=True)

    def start_stage(stage: int) -> Corpus:
        torch.manual_seed(seed + stage)
        return Corpus(fashion_mnist, seed + stage)

    write_items(fashion_mnist, output_directory, seed)
    train_captioner(start_stage(0), checkpoint_directory, output_directory)
    train_detector("detector", start_stage(1), checkpoint_directory, output_directory)
    vae = train_vae(start_stage(2), checkpoint_directory)
    train_diffusion(vae, start_stage(3), checkpoint_directory, output_directory)
    train_detector("judge", start_stage(4), checkpoint_directory, output_directory)
    train_segmenter("segmenter", start_stage(5), checkpoint_directory, output_directory)
    train_segmenter("mask_judge", start_stage(6), checkpoint_directory, output_directory)


if __name__ == "__main__":
    auto_cli(train_miniature)
