"""Trains LoRAs on one rank and on three, including a rank with no image and a rank with too little memory."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import StableDiffusionPipeline  # noqa: F401  (Imported once, before the ranks fork.)
from PIL import Image, ImageOps

from lightning_synth import LoRA, SynthError, Workspace, miniature
from lightning_synth.diffusion import StableDiffusion
from lightning_synth.diffusion.lora import LoRATrainer, create_cropped_examples
from lightning_synth.generation import DistributedContext, Loader


def train_lora(directory, world, images_per_step, max_batch_size=9):
    def run_out_of_memory(module, input_gradients, output_gradients):
        if len(output_gradients[0]) > max_batch_size:
            raise torch.OutOfMemoryError

    diffusion = StableDiffusion(str(miniature.MODEL), Loader(Workspace([]), "cpu"))
    diffusion.unet.mid_block.resnets[0].register_full_backward_hook(run_out_of_memory)  # Fails mid-backward.
    wide_image = Image.radial_gradient("L").resize((40, 16))
    images = [(partial(ImageOps.colorize, wide_image, name, "white"), name) for name in ("red", "blue")]
    examples = create_cropped_examples(diffusion, images, (16, 16))
    lora = LoRA(2, 2, 1e-2, 1, images_per_step, max_steps=3, gradient_checkpointing=False)
    LoRATrainer(diffusion, lora, Path(directory), world, 0).fit(examples)


def run_rank(rank):
    dist.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=3)
    world = DistributedContext(rank, 3)
    train_lora("shared-2", world, 2)
    train_lora("shared-5", world, 5, max_batch_size=1 if rank == 1 else 9)
    with suppress(SynthError):
        train_lora("failed", world, 5, max_batch_size=0 if rank == 1 else 9)
    if rank < 2:
        train_lora(f"alone-{(2, 5)[rank]}", DistributedContext(), (2, 5)[rank])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, nprocs=3, start_method="fork")
