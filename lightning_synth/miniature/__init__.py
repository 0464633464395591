"""A tiny Stable Diffusion model that was trained on scenes of Fashion-MNIST items. It runs on a CPU, with no download.

It demonstrates how the methods work. Its results do not predict Stable Diffusion's.
"""

from pathlib import Path
from typing import Any

from lightning_synth.bob import BOB
from lightning_synth.diffusion import Backbone, ControlNet, LoRA
from lightning_synth.diffusion.generator import Speed
from lightning_synth.generation import Filter, Generator
from lightning_synth.miniature.datasets import write_classes, write_scenes
from lightning_synth.miniature.perception import ASSETS, Captioner, Detector, Segmenter
from lightning_synth.miniature.scenes import PORTRAIT_SIZE
from lightning_synth.mixing import NewObjects, Paste
from lightning_synth.perception import Captioner as CaptionerProtocol
from lightning_synth.perception import Detector as DetectorProtocol
from lightning_synth.perception import Segmenter as SegmenterProtocol
from lightning_synth.recon import ReCon

__all__ = [
    "CONTROLNET",
    "LORA",
    "MODEL",
    "TURBO_LORA",
    "Captioner",
    "Detector",
    "Segmenter",
    "bob",
    "judge",
    "paste",
    "recon",
    "write_classes",
    "write_scenes",
]

MODEL = ASSETS / "stable-diffusion"
CONTROLNET = ASSETS / "controlnet"
TURBO_LORA = ASSETS / "lcm-lora"
LORA = LoRA(learning_rate=2e-3, warmup_steps=20, images_per_step=16, max_steps=400, gradient_checkpointing=False)


def recon(
    *,
    backbone: str | Backbone | Path | None = None,
    detector: str | DetectorProtocol | Path | None = None,
    segmenter: str | SegmenterProtocol | Path | None = None,
    speed: Speed = "exact",
    num_inference_steps: int | None = None,
    guidance_scale: float | None = None,
    turbo_lora: str | Path | None = None,
    dilation: int = 3,
    batch_size: int = 16,
    **overrides: Any,
) -> ReCon:
    """Return a `ReCon` that uses the miniature's models. Every argument of `ReCon` is accepted."""
    return ReCon(
        backbone=backbone or ControlNet(MODEL, CONTROLNET),
        detector=Detector() if detector is None else detector,
        segmenter=segmenter,
        guidance_scale=3.0 if guidance_scale is None and speed != "turbo" else guidance_scale,
        dilation=dilation,
        batch_size=batch_size,
        **_get_speed_settings(speed, num_inference_steps, turbo_lora),
        **overrides,
    )


def bob(
    *,
    model: str | Path | None = None,
    captioner: str | CaptionerProtocol | Path | None = None,
    lora: LoRA | None = LORA,
    check: Filter | bool | None = False,
    template: str = "A photo of a {classname} in the {background} background with the {pose} pose.",
    plain_template: str = "A photo of a {classname}.",
    speed: Speed = "exact",
    num_inference_steps: int | None = None,
    turbo_lora: str | Path | None = None,
    resolution: int | None = PORTRAIT_SIZE,
    batch_size: int = 32,
    **overrides: Any,
) -> BOB:
    """Return a `BOB` that uses the miniature's models and training prompts. Every argument of `BOB` is accepted."""
    return BOB(
        model=model or MODEL,
        captioner=Captioner() if captioner is None else captioner,
        lora=lora,
        check=check,
        template=template,
        plain_template=plain_template,
        resolution=resolution,
        batch_size=batch_size,
        **_get_speed_settings(speed, num_inference_steps, turbo_lora),
        **overrides,
    )


def paste(new_objects: int = 0, *, generator: Generator | None = None, **overrides: Any) -> Paste:
    """Return a `Paste` whose new objects come from the miniature. Every argument of `Paste` is accepted."""
    if not isinstance(generator, NewObjects):
        generator = NewObjects(generator or bob(lora=None), Detector(), Segmenter())
    return Paste(new_objects, generator, **overrides)


def judge() -> Detector:
    """Return a second detector for counting label errors. It has another seed and shape, and no generator uses it."""
    return Detector("judge")


def _get_speed_settings(speed: Speed, steps: int | None, turbo_lora: str | Path | None) -> dict[str, Any]:
    """Return the defaults for `speed`: the miniature needs only 16 steps, and includes a few-step LoRA."""
    if speed == "turbo":
        return {"speed": speed, "num_inference_steps": steps, "turbo_lora": turbo_lora or TURBO_LORA}
    return {"speed": speed, "num_inference_steps": 16 if steps is None else steps, "turbo_lora": turbo_lora}
