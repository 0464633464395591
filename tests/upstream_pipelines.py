"""The upstream diffusers pipeline for each backbone, as a reference for its output."""

import diffusers
import numpy as np
import torch
from PIL import Image

from lightning_synth import GLIGEN, ControlNetXS


def configure_ddim(pipeline):
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def configure_lcm(pipeline, *loras):
    """Configure `pipeline` as LCM-LoRA's model card does, without fusing the LoRAs."""
    pipeline.scheduler = diffusers.LCMScheduler.from_config(pipeline.scheduler.config)
    names = [f"lora{index}" for index in range(len(loras))]
    for name, lora in zip(names, loras, strict=True):
        pipeline.load_lora_weights(str(lora), adapter_name=name)
    pipeline.set_adapters(names)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def load_upstream_pipeline(backbone, dtype=torch.float32):
    if isinstance(backbone, GLIGEN):
        return configure_ddim(diffusers.StableDiffusionGLIGENPipeline.from_pretrained(backbone.model, dtype=dtype))
    is_xs = isinstance(backbone, ControlNetXS)
    is_xl = "text_encoder_2" in diffusers.DiffusionPipeline.load_config(backbone.model)
    controlnet_class = diffusers.ControlNetXSAdapter if is_xs else diffusers.ControlNetModel
    pipeline_class = getattr(diffusers, f"StableDiffusion{'XL' * is_xl}ControlNet{'XS' * is_xs}Pipeline")
    controlnet = controlnet_class.from_pretrained(backbone.controlnet, dtype=dtype)
    return configure_ddim(pipeline_class.from_pretrained(backbone.model, controlnet=controlnet, dtype=dtype))


def build_upstream_arguments(backbone, image, boxes, names):
    """Return the pipeline's arguments for one annotated image."""
    if isinstance(backbone, GLIGEN):
        return {
            "gligen_boxes": (np.array(boxes) / (image.size * 2)).tolist(),
            "gligen_phrases": list(names),
            "gligen_scheduled_sampling_beta": backbone.grounded_share,
            "width": image.width,
            "height": image.height,
        }
    control_image = backbone.preprocess(image, np.zeros(image.size[::-1], bool))
    return {"image": Image.fromarray(control_image), "controlnet_conditioning_scale": backbone.conditioning_scale}
