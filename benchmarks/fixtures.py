"""The tests' random-weight models and reference pipelines, for the benchmarks."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from random_models import save_controlnet_xs, save_full_size_grounding_dino, save_lora, save_sam, save_stable_diffusion
from upstream_pipelines import build_upstream_arguments, configure_ddim, configure_lcm, load_upstream_pipeline

__all__ = [
    "build_upstream_arguments",
    "configure_ddim",
    "configure_lcm",
    "load_upstream_pipeline",
    "save_controlnet_xs",
    "save_full_size_grounding_dino",
    "save_lora",
    "save_sam",
    "save_stable_diffusion",
]
