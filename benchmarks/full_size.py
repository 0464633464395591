"""The default models for benchmarks: the real ones if they are in the Hugging Face cache, else random weights."""

from pathlib import Path

import diffusers
import torch
from fixtures import save_full_size_grounding_dino, save_lora, save_sam, save_stable_diffusion
from huggingface_hub import try_to_load_from_cache
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from lightning_synth import ControlNet, ReCon

COCO_CLASSES = [name for name in FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:] if name != "N/A"]


def prepare_full_size_models(directory: Path, device: str = "cpu") -> dict[str, str]:
    """Return each model's Hub id or directory. Random weights are initialized on `device`, and saved only once."""
    torch.manual_seed(0)
    words = sorted({word for name in COCO_CLASSES for word in name.split()})
    builders = {
        "model": (ControlNet().model, lambda: save_stable_diffusion(directory, full_size=True)),
        "controlnet": (ControlNet().controlnet, lambda: save_stable_diffusion(directory, full_size=True)),
        "detector": (ReCon.detector, lambda: save_full_size_grounding_dino(directory / "detector", words)),
        "segmenter": (ReCon.segmenter, lambda: save_sam(directory / "segmenter", full_size=True)),
        "taesd": ("madebyollin/taesd", lambda: diffusers.AutoencoderTiny().save_pretrained(directory / "taesd")),
    }
    models = {}
    for role, (name, save) in builders.items():
        is_cached = any(isinstance(try_to_load_from_cache(name, f), str) for f in ("config.json", "model_index.json"))
        if not (is_cached or (directory / role).exists()):
            with torch.device(device):
                save()
        models[role] = str(name if is_cached else directory / role)
    for role, options in {"lcm-lora": {"rank": 64}, "adapter": {"rank": 16, "attention_only": True}}.items():
        if not (directory / role).exists():
            save_lora(directory / role, models["model"], **options)
        models[role] = str(directory / role)
    return models
