"""The built-in arms. Each one changes the settings of a newly constructed DataModule."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

from torchvision.transforms import v2

from lightning_synth.baselines import BackgroundInpainting, PlainControlNet, SDEdit
from lightning_synth.bob import BOB
from lightning_synth.datamodules import BOBFewShotDataModule, SyntheticDataModule
from lightning_synth.diffusion import DiffusionGenerator
from lightning_synth.errors import require
from lightning_synth.mixing import ClassicAugmentation, Paste
from lightning_synth.recon import ReCon

_BASELINES: dict[type, list[str]] = {ReCon: ["controlnet"], BOB: ["datadream"]}


def get_default_arms(data: Any) -> list[str]:
    arms = ["real", "classic"]
    if data.images_per_class if isinstance(data, BOBFewShotDataModule) else data.expansion > 1:
        arms += [*_BASELINES.get(type(data.generator), []), "ours"]
        arms += [] if _has_classic_augmentation(data) else ["ours+classic"]
    if getattr(data, "paste", None):
        generates = data.expansion > 1 or getattr(data.paste, "new_objects", 0)
        arms += ["paste", "ours+paste"] if generates else ["paste"]
    return arms


def configure_arm(data: Any, arm: str) -> None:
    """Turn a DataModule into the built-in `arm`. Only arms with "paste" in their names paste objects."""
    if "paste" in arm:
        require(
            not isinstance(data, BOBFewShotDataModule),
            f"The arm {arm!r} requires a detection DataModule, got {type(data).__name__}.",
        )
        data.paste = data.paste if isinstance(data.paste, Paste) else Paste()
    elif not isinstance(data, BOBFewShotDataModule):
        data.paste = None
    ARMS[arm](data)


def _disable_synthetic_images(data: Any) -> None:
    if isinstance(data, BOBFewShotDataModule):
        data.images_per_class = 0
    else:
        data.expansion, data.synthetic_ratio = 1, None


def _configure_real(data: Any) -> None:
    _disable_synthetic_images(data)
    if _has_classic_augmentation(data):
        data.train_transform = v2.RandomHorizontalFlip(data.train_transform.flip)


def _configure_classic(data: Any) -> None:
    _disable_synthetic_images(data)
    _add_classic_augmentation(data)


def _configure_paste(data: Any) -> None:
    _configure_classic(data)
    data.paste = replace(data.paste, new_objects=0)


def _has_classic_augmentation(data: Any) -> bool:
    return isinstance(data.train_transform, ClassicAugmentation)


def _add_classic_augmentation(data: Any) -> None:
    """Add no flips: they change the meaning of some labels, so they are left to the user's transform."""
    if not _has_classic_augmentation(data):
        augmentation = v2.RandAugment() if isinstance(data, BOBFewShotDataModule) else ClassicAugmentation(flip=0)
        data.train_transform = v2.Compose([augmentation, data.train_transform])


def _configure_controlnet(data: Any) -> None:
    recon = _require_generator(data, ReCon, "controlnet")
    data.generator = PlainControlNet(
        recon.backbone, adapter=recon.adapter, **_get_sampling_settings(recon), **_get_prompt_settings(recon)
    )


def _configure_repainting(generator_class: type, arm: str, data: Any) -> None:
    recon = _require_generator(data, ReCon, arm)
    prompts = _get_prompt_settings(recon) if generator_class is SDEdit else {"class_prompts": recon.class_prompts}
    data.generator = generator_class(
        recon.backbone.model, adapter=recon.adapter, **_get_sampling_settings(recon), **prompts
    )


def _configure_datadream(data: Any) -> None:
    data.generator = replace(
        _require_generator(data, BOB, "datadream"), preserve_context=False, marginalize_context=False
    )


def _require_generator(data: SyntheticDataModule, generator_class: type, arm: str) -> Any:
    require(
        isinstance(data.generator, generator_class),
        f"The arm {arm!r} takes its models from a {generator_class.__name__} generator, "
        f"got {type(data.generator).__name__}.",
    )
    return data.generator


def _get_sampling_settings(recon: ReCon) -> dict[str, Any]:
    return {field.name: getattr(recon, field.name) for field in fields(DiffusionGenerator)}


def _get_prompt_settings(recon: ReCon) -> dict[str, Any]:
    return {"class_prompts": recon.class_prompts, "scene_prompt": recon.scene_prompt}


ARMS: dict[str, Callable[[Any], None]] = {
    "real": _configure_real,
    "classic": _configure_classic,
    "controlnet": _configure_controlnet,
    "sdedit": partial(_configure_repainting, SDEdit, "sdedit"),
    "inpainting": partial(_configure_repainting, BackgroundInpainting, "inpainting"),
    "datadream": _configure_datadream,
    "ours": lambda data: None,
    "ours+classic": _add_classic_augmentation,
    "paste": _configure_paste,
    "ours+paste": _add_classic_augmentation,
}
