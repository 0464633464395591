"""Lightning DataModules that mix real images with diffusion-generated ones whose labels stay valid."""

# These are imported on first use, so that reading or exporting a data set does not wait for torch.
__lazy_modules__ = [
    "lightning_synth.baselines",
    "lightning_synth.bob",
    "lightning_synth.bob.class_check",
    "lightning_synth.datamodules",
    "lightning_synth.diffusion",
    "lightning_synth.errors",
    "lightning_synth.generation",
    "lightning_synth.mixing",
    "lightning_synth.perception",
    "lightning_synth.pipelines",
    "lightning_synth.recon",
]

from lightning_synth.baselines import BackgroundInpainting, PlainControlNet, SDEdit
from lightning_synth.bob import BOB
from lightning_synth.bob.class_check import ClassCheck
from lightning_synth.datamodules import BOBFewShotDataModule, SyntheticCocoDataModule
from lightning_synth.diffusion import GLIGEN, ControlNet, ControlNetXS, InstanceDiffusion, LoRA
from lightning_synth.errors import SynthError
from lightning_synth.generation import Filter, Generator, Request, Sample, Workspace
from lightning_synth.mixing import ClassicAugmentation, NewObjects, Paste
from lightning_synth.perception import ChatEndpoint
from lightning_synth.pipelines import GeoDiffusion, PipelineGenerator, PipelineRequest
from lightning_synth.recon import Checked, ReCon

__all__ = [
    "BOB",
    "GLIGEN",
    "BOBFewShotDataModule",
    "BackgroundInpainting",
    "ChatEndpoint",
    "Checked",
    "ClassCheck",
    "ClassicAugmentation",
    "ControlNet",
    "ControlNetXS",
    "Filter",
    "Generator",
    "GeoDiffusion",
    "InstanceDiffusion",
    "LoRA",
    "NewObjects",
    "Paste",
    "PipelineGenerator",
    "PipelineRequest",
    "PlainControlNet",
    "ReCon",
    "Request",
    "SDEdit",
    "Sample",
    "SynthError",
    "SyntheticCocoDataModule",
    "Workspace",
]
