"""BOB: caption the shots, fine-tune on each shot with its caption, and generate with the captions of all classes."""

import gc
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import ClassVar, cast

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from PIL import Image, ImageOps

from lightning_synth.bob.captions import Caption, CaptionBank
from lightning_synth.bob.class_check import ClassCheck
from lightning_synth.data import Record
from lightning_synth.diffusion import (
    DEFAULT_MODEL,
    DiffusionGenerator,
    LoRA,
    Network,
    StableDiffusion,
    sample,
)
from lightning_synth.diffusion.adapters import ADAPTER_FILE, fuse_adapter
from lightning_synth.diffusion.architecture import read_model_index
from lightning_synth.diffusion.flow_transformer import FlowTransformer, check_scheduler, find_flow_class
from lightning_synth.diffusion.lora import LoRATrainer, TrainableModel, create_cropped_examples
from lightning_synth.diffusion.sampling import add_noise
from lightning_synth.errors import ModelError, require, require_range
from lightning_synth.generation import (
    Filter,
    Loader,
    Request,
    Sample,
    Source,
    Workspace,
    compute_digest,
    derive_seed,
    hashed_unless_default,
    host_work,
    to_model_name,
)
from lightning_synth.perception import DEFAULT_CAPTIONER, Captioner, download_captioner, load_captioner
from lightning_synth.text import fill_template, get_class_phrases, resolve_class_prompts

_PLAIN_TEMPLATE = "a {descriptor} photo of a {classname}"
_CONTEXT_TEMPLATE = _PLAIN_TEMPLATE + " in the {background} background with the {pose} pose"


def _format_prompt(template: str, classname: str, descriptor: str, caption: Caption | None) -> str:
    """Without a descriptor, the default is "a photo of a cat", as in DataDream, and not "a object photo of a cat"."""
    if descriptor == Workspace.descriptor and template in (_CONTEXT_TEMPLATE, _PLAIN_TEMPLATE):
        template = template.replace("{descriptor} ", "")
    return fill_template(template, classname=classname, descriptor=descriptor, **(caption._asdict() if caption else {}))


@dataclass(eq=False)
class BOB(DiffusionGenerator):
    """Generates images of few-shot classes. With `preserve_context` and `marginalize_context` off, it is DataDream.

    It also takes the arguments of `DiffusionGenerator`.

    Args:
        model: Stable Diffusion 1.x, 2.x, XL or 3, or FLUX.2 klein, as a Hub id or a local directory.
        captioner: An image-text-to-text model (a Hub id or directory), a `ChatEndpoint`, or a callable
            `(images, question) -> answers`.
        preserve_context: Whether each shot's fine-tuning prompt includes its background and pose.
        marginalize_context: Whether generation samples backgrounds and poses from all classes, not only the label's.
        template: The prompt template with a background and a pose.
        plain_template: The prompt template without them.
        class_prompts: The text that prompts use in place of class names such as `n02085620`.
        lora: The fine-tuning settings. None skips fine-tuning, for classes that the model can already generate.
        strength: Below 1, generation starts from a noised shot of the class, and runs only this fraction of the steps.
            That helps in domains that the model was not trained on. Lower values stay closer to the shot.
        check: The filter that rejects images of another class. True means `ClassCheck()`, and False disables it. It is
            not part of the pool key, so changing it filters the stored images again and does not regenerate them.

    Example:
        ```python
        generator = BOB(lora=LoRA(max_steps=500), class_prompts={"n02085620": "Chihuahua"})
        data = BOBFewShotDataModule("dogs", generator, descriptor="dog", shots=5)
        ```
    """

    model: str | Path = DEFAULT_MODEL
    captioner: str | Captioner | Path = DEFAULT_CAPTIONER
    preserve_context: bool = True
    marginalize_context: bool = True
    template: str = _CONTEXT_TEMPLATE
    plain_template: str = _PLAIN_TEMPLATE
    class_prompts: dict[str, str] | None = None
    lora: LoRA | None = field(default_factory=LoRA)
    _: KW_ONLY
    strength: float = hashed_unless_default(1.0)
    check: Filter | bool | None = True
    _diffusion: TrainableModel | None = field(default=None, init=False, repr=False)
    _hashed_captions: dict[str, list[list[Caption]]] = field(default_factory=dict, init=False, repr=False)

    default_steps: ClassVar[int] = 50
    default_guidance: ClassVar[float] = 2.0
    default_batch_size: ClassVar[int] = 8

    _recipe_name = "BOB"
    _unhashed_fields = ("check",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.model, self.captioner = to_model_name(self.model), to_model_name(self.captioner)
        require_range("strength", self.strength, 1 / self.sampling.steps, 1)
        if self.check is True:
            self.check = ClassCheck(device=self.device)
        require(
            isinstance(self.check, Filter | bool | None),
            f"`check` is {self.check!r}. Pass a bool or a `ClassCheck`. Pass a function as the DataModule's `keep`.",
        )
        for name, template in {"template": self.template, "plain_template": self.plain_template}.items():
            require(fill_template(template, classname="") != template, f"{name}={template!r} has no {{classname}}.")

    def filters(self) -> Sequence[Filter]:
        return [self.check] if isinstance(self.check, Filter) else []

    def prepare(self, workspace: Workspace) -> None:
        """Caption the shots that have no caption yet."""
        if not self.uses_context:
            return
        bank = self._open_caption_bank(workspace)
        bank.recover_entries()
        if bank.find_uncaptioned_shots():
            loader = self._create_temporary_loader(workspace)
            if self.model != DEFAULT_MODEL:  # The default is valid, so captioning for it need not download it.
                self._validate_model(loader)
            with torch.no_grad():
                bank.caption_shots(load_captioner(self.captioner, loader), cast(int, self.batch_size))
        rank_zero_info(f"The captions are in {bank.path}. Editing one trains a new LoRA and regenerates the images.")

    def hash_editable_files(self, workspace: Workspace) -> str:
        if not self.uses_context:
            return ""
        captions = self._hashed_captions[_hash_shots(workspace)] = self._open_caption_bank(workspace).get_captions()
        return compute_digest(captions)

    def fine_tune(self, workspace: Workspace) -> None:
        """Train the LoRA, unless the pool already has an adapter for these shots and prompts."""
        if self.lora is None:
            return
        self._load_prompt_inputs(workspace)
        directory = workspace.world.run_on_all(lambda: self._get_adapter_directory(workspace))
        if not workspace.world.run_on_rank_zero((directory / ADAPTER_FILE).exists):
            self._train_lora(self.lora, directory, workspace)
            gc.collect()  # `load` runs next, and two copies of the model may not fit on the device.

    def load(self, workspace: Workspace) -> None:
        self._load_prompt_inputs(workspace)
        adapter = self._get_adapter_directory(workspace) if self.lora else None
        loader, hint = self.create_loader(workspace), "Delete it to have it trained again"
        if family := self._find_flow_family(loader):
            self._diffusion = family(str(self.model), loader, self.compile, self.scheduler)
            if adapter:
                fuse_adapter(self._diffusion, adapter, hint)
        else:
            self._diffusion = self.load_diffusion(self.model, loader, adapter, hint)
            self.fit_batch_size(self._diffusion)
        self._size = self._diffusion.get_working_size(resolution=self.resolution)

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        diffusion = self._diffusion
        assert diffusion, "`load` must be called first"
        prompts, seeds = list(map(self._sample_prompt, requests)), [request.seed for request in requests]
        start, shots = self.sampling.steps - max(1, int(self.sampling.steps * self.strength)), []
        if start:
            with host_work():
                shots = [ImageOps.fit(_sample_shot(request).load(), self._size) for request in requests]
        if isinstance(diffusion, FlowTransformer):
            samples = diffusion.generate_samples(prompts, seeds, self._size, self.sampling, shots, start)
        else:
            samples = self._generate_with_unet(diffusion, prompts, seeds, shots, start)
        return [
            replace(generated, notes={"prompt": prompt, "seed": request.seed})
            for generated, prompt, request in zip(samples, prompts, requests, strict=True)
        ]

    def unload(self) -> None:
        self._diffusion = None

    def download(self, workspace: Workspace) -> None:
        loader = self.create_loader(workspace)
        if family := self._find_flow_family(loader):
            family.download(str(self.model), loader)
        else:
            self.download_diffusion(self.model, loader)
        if self.uses_context:
            download_captioner(self.captioner, loader)

    @property
    def uses_context(self) -> bool:
        return self.preserve_context or self.marginalize_context

    def _find_flow_family(self, loader: Loader) -> type[FlowTransformer] | None:
        """Return the class that loads a flow transformer, or None for a UNet. Raise for an unsupported model."""
        index = read_model_index(self.model, loader)
        if "unet" in index:
            return None
        if not (family := find_flow_class(index)):
            raise ModelError(
                f"BOB does not support model={self.model!r}, a {index.get('_class_name')}. Pass Stable Diffusion 1.x, "
                "2.x, XL or 3, or FLUX.2 klein, or use this model with `PipelineGenerator`."
            )
        require(self.speed == "exact", f"speed={self.speed!r} needs a UNet, but {self.model} has none. Use 'exact'.")
        require(
            not (self.lora and index.get("is_distilled")),
            f"model={self.model!r} is step-distilled, which fine-tuning undoes. Pass its base model, or lora=None.",
        )
        check_scheduler(self.scheduler)
        return family

    def _validate_model(self, loader: Loader) -> None:
        """Raise for an unsupported model before any time is spent on captioning or fine-tuning."""
        if not self._find_flow_family(loader):
            self.check_model(self.model, loader)

    def _load_for_training(self, loader: Loader) -> TrainableModel:
        self._validate_model(loader)
        if family := self._find_flow_family(loader):
            return family(str(self.model), loader)
        return StableDiffusion(str(self.model), loader, safety_checker=False)

    def _create_temporary_loader(self, workspace: Workspace) -> Loader:
        """Return a loader whose models are not added to `workspace.models`, so they are freed after use."""
        return self.create_loader(replace(workspace, models=[]))

    def _generate_with_unet(
        self, diffusion: StableDiffusion, prompts: list[str], seeds: list[int], shots: list[Image.Image], start: int
    ) -> list[Sample]:
        text = diffusion.text.encode_prompts([[prompt] for prompt in prompts], self._size)
        denoiser, scheduler = self.sampling.create_denoiser(
            diffusion, Network(diffusion.unet), text, self._size, seeds=seeds
        )
        latents = diffusion.create_noise(seeds, self._size)
        if shots:
            latents = add_noise(scheduler, diffusion.encode(shots), latents, start)
        return diffusion.decode_samples(sample(denoiser, scheduler, latents, start=start or None))

    def _train_lora(self, lora: LoRA, directory: Path, workspace: Workspace) -> None:
        world, loader = workspace.world, self._create_temporary_loader(workspace)
        shots = [(shot.load, prompt) for shot, prompt in self._get_training_prompts(workspace)]
        diffusion = world.run_on_all(lambda: self._load_for_training(loader))
        size = diffusion.get_working_size(resolution=self.resolution)
        examples = world.run_on_all(lambda: create_cropped_examples(diffusion, shots, size))
        lora = replace(lora, max_steps=lora.count_steps(len(shots), classes=len(workspace.sources)))
        LoRATrainer(diffusion, lora, directory, world, self.seed).fit(examples)

    def _load_prompt_inputs(self, workspace: Workspace) -> None:
        """Every rank uses the captions that `hash_editable_files` hashed. Later edits apply to the next run."""
        self._descriptor = workspace.descriptor
        self._class_words = get_class_phrases(workspace.class_names, self.class_prompts)
        self._captions: dict[int, list[Caption]] = {}
        if self.uses_context:
            hashed_captions = self._hashed_captions.get(_hash_shots(workspace))
            captions = workspace.world.run_on_rank_zero(
                lambda: hashed_captions or self._open_caption_bank(workspace).get_captions()
            )
            self._captions = dict(zip(map(_get_label, workspace.sources), captions, strict=True))

    def _get_adapter_directory(self, workspace: Workspace) -> Path:
        prompts = [prompt for _, prompt in self._get_training_prompts(workspace)]
        examples = compute_digest([source.key for source in workspace.sources], prompts)
        settings = {"model": self.model, "lora": self.lora, "resolution": self.resolution, "seed": self.seed}
        return workspace.get_artifact_directory("lora", settings | {"examples": examples})

    def _get_training_prompts(self, workspace: Workspace) -> list[tuple[Record, str]]:
        """Context preservation: pair each shot with a prompt that has its background and pose."""
        return [
            (shot, self._build_prompt(label, self._captions[label][index] if self.preserve_context else None))
            for label, source in zip(map(_get_label, workspace.sources), workspace.sources, strict=True)
            for index, shot in enumerate(source.records)
        ]

    def _sample_prompt(self, request: Request) -> str:
        """Context marginalization: use the background and pose of a random shot of any class."""
        label = _get_label(request.source)
        if not self.uses_context:
            return self._build_prompt(label, None)
        classes = list(self._captions.values()) if self.marginalize_context else [self._captions[label]]
        captions = [caption for shots in classes for caption in shots]
        return self._build_prompt(label, captions[np.random.default_rng(request.seed).integers(len(captions))])

    def _build_prompt(self, label: int, caption: Caption | None) -> str:
        template = self.template if caption else self.plain_template
        return _format_prompt(template, self._class_words[label], self._descriptor, caption)

    def _open_caption_bank(self, workspace: Workspace) -> CaptionBank:
        settings = {"captioner": self.captioner, "descriptor": workspace.descriptor, "classes": workspace.class_names}
        names = resolve_class_prompts(workspace.class_names, self.class_prompts)
        return CaptionBank(workspace.get_artifact_directory("captions", settings), workspace, names)


def _get_label(source: Source) -> int:
    return source.record.label or 0


def _sample_shot(request: Request) -> Record:
    shots = request.source.records
    return shots[derive_seed(request.seed, "shot") % len(shots)]


def _hash_shots(workspace: Workspace) -> str:
    return compute_digest(
        [source.key for source in workspace.sources], list(workspace.class_names), workspace.descriptor
    )
