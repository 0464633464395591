"""Generators that call unmodified diffusers pipelines. diffusers is imported only when a model loads."""

from lightning_synth.pipelines.generator import PipelineGenerator, PipelineRequest
from lightning_synth.pipelines.geodiffusion import GeoDiffusion

__all__ = ["GeoDiffusion", "PipelineGenerator", "PipelineRequest"]
