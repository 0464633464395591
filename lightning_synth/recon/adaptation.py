"""Fine-tunes Stable Diffusion on a new domain, with the prompts that ReCon uses."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from lightning_synth.data import Record
from lightning_synth.diffusion import Backbone, LoRA, Size, StableDiffusion
from lightning_synth.diffusion.adapters import ADAPTER_FILE
from lightning_synth.diffusion.lora import Example, LoRATrainer, create_example
from lightning_synth.errors import require
from lightning_synth.generation import Workspace
from lightning_synth.generation.annotations import describe_scene
from lightning_synth.recon.generator import ReCon
from lightning_synth.recon.preparation import describe_regions, dilate_exclusively, iterate_object_masks, to_cells
from lightning_synth.text import get_class_phrases


def adapt(
    recon: ReCon,
    records: Sequence[Record],
    workspace: Workspace,
    lora: LoRA,
    output_directory: Path,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Fine-tune a LoRA on annotated images, and write it into `output_directory`. All ranks must call this.

    `metadata` is stored in the header of the adapter's safetensors file.
    """
    context = workspace.world
    require(records, "There are no training images to adapt to. Check `val_fraction`.")
    has_adapter = context.run_on_rank_zero((output_directory / ADAPTER_FILE).exists)
    require(not has_adapter, f"{output_directory} already contains an adapter. Choose another directory, or delete it.")
    backbone, loader = cast(Backbone, recon.backbone), recon.create_loader(workspace)
    diffusion = context.run_on_all(
        lambda: StableDiffusion(
            backbone.model, loader, safety_checker=False, options=backbone.load_pipeline_options(loader)
        )
    )
    # Training uses no more images than this, and encoding a whole large data set would take longer than training.
    max_images = lora.count_steps(len(records)) * lora.images_per_step
    indices = np.random.default_rng(recon.seed).permutation(len(records))[:max_images]
    examples = context.run_on_all(
        lambda: encode_examples(recon, diffusion, [records[index] for index in indices], workspace.class_names)
    )
    LoRATrainer(diffusion, lora, output_directory, context, recon.seed).fit(examples, metadata)


def encode_examples(
    recon: ReCon, diffusion: StableDiffusion, records: Sequence[Record], class_names: Sequence[str]
) -> list[Example]:
    """Encode each image at the data set's median shape, with each object's region prompted by its class name."""
    class_phrases = get_class_phrases(class_names, recon.class_prompts)
    size = diffusion.get_working_size(tuple(np.median([record.frame for record in records], 0)), recon.resolution)
    examples = []
    for record in tqdm(records, "Encoding", unit="image", delay=2, leave=False):
        texts, regions = [describe_scene(record, class_phrases, recon.scene_prompt)], None
        if recon.region_attention:
            names, regions = describe_regions(
                record, class_phrases, _compute_cell_owners(record, size, recon.dilation, diffusion.vae_scale_factor)
            )
            texts += names
        examples.append(create_example(diffusion, record.load(), size, texts, regions))
    return examples


def _compute_cell_owners(record: Record, size: Size, dilation: int, cell: int) -> np.ndarray:
    masks = np.zeros((len(record.boxes), size[1], size[0]), bool)
    for index, mask in enumerate(iterate_object_masks(record)):
        masks[index] = ImageOps.fit(Image.fromarray(mask), size, Image.Resampling.NEAREST)
    return to_cells(dilate_exclusively(masks, masks[:0], dilation), len(masks), cell)
