"""The structure-controlled generators that ReCon can run on."""

from lightning_synth.diffusion.backbones.base import Backbone, Layout
from lightning_synth.diffusion.backbones.controlnet import ControlNet, ControlNetXS
from lightning_synth.diffusion.backbones.gligen import GLIGEN
from lightning_synth.diffusion.backbones.instance_diffusion import InstanceDiffusion

__all__ = ["GLIGEN", "Backbone", "ControlNet", "ControlNetXS", "InstanceDiffusion", "Layout"]
