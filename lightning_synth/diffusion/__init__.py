"""The sampling loop over diffusers' models, and LoRA training. diffusers is imported only when a model loads."""

from lightning_synth.diffusion.attention import Prompts
from lightning_synth.diffusion.backbones import GLIGEN, Backbone, ControlNet, ControlNetXS, InstanceDiffusion, Layout
from lightning_synth.diffusion.generator import DiffusionGenerator
from lightning_synth.diffusion.lora import LoRA
from lightning_synth.diffusion.network import Network
from lightning_synth.diffusion.sampling import CacheSchedule, Denoiser, SamplingSettings, look_ahead, sample
from lightning_synth.diffusion.schedulers import Scheduler
from lightning_synth.diffusion.stable_diffusion import DEFAULT_MODEL, Size, StableDiffusion

__all__ = [
    "DEFAULT_MODEL",
    "GLIGEN",
    "Backbone",
    "CacheSchedule",
    "ControlNet",
    "ControlNetXS",
    "Denoiser",
    "DiffusionGenerator",
    "InstanceDiffusion",
    "Layout",
    "LoRA",
    "Network",
    "Prompts",
    "SamplingSettings",
    "Scheduler",
    "Size",
    "StableDiffusion",
    "look_ahead",
    "sample",
]
