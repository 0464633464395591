"""Fine-tuning a LoRA (Hu et al., 2022) on the attention of a denoiser and its text encoders."""

__lazy_modules__ = ["diffusers", "peft"]

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import safetensors.torch
import torch
from peft import LoraConfig
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from lightning_synth.diffusion.adapters import save_adapter
from lightning_synth.diffusion.attention import build_text_arguments
from lightning_synth.diffusion.flow_transformer import FlowTransformer, sample_noise_like
from lightning_synth.diffusion.stable_diffusion import Size, StableDiffusion
from lightning_synth.errors import ModelError, require_range
from lightning_synth.files import write_atomically
from lightning_synth.generation import DistributedContext, compute_digest, derive_seed
from lightning_synth.generation.distributed import StopRequested
from lightning_synth.generation.hashing import get_recipe_settings, serialize_recipe
from lightning_synth.generation.micro_batching import is_out_of_memory
from lightning_synth.schedules import compute_warmup_cosine

TrainableModel = StableDiffusion | FlowTransformer

_MAX_CROP_COUNT = 16  # Per image: few enough to encode each once, although training reuses it hundreds of times.
_MAX_CACHE_BYTES = 2**31
_IMAGES_PER_CLASS = 2000  # BOB's paper: 400 epochs of five shots.
_MIN_IMAGES = 24_000


class Example(NamedTuple):
    crops: Sequence[Callable[[], Tensor]]
    """Each function returns the mean and the standard deviation of one crop's latent, stacked."""
    size: Size
    texts: Sequence[str]
    regions: np.ndarray | None
    """Each latent position's index into `texts`, or None for a single text."""
    image_hash: str


def create_example(
    diffusion: TrainableModel, image: Image.Image, size: Size, texts: Sequence[str], regions: np.ndarray | None = None
) -> Example:
    """Return an example whose only crop is the center of `image`, resized to `size`. `regions` refer to that crop."""
    image = ImageOps.fit(image, size)
    posterior = _encode_posterior(diffusion, image)
    return Example([lambda: posterior], size, texts, regions, compute_digest(image.tobytes()))


def create_cropped_examples(
    diffusion: TrainableModel, images: Sequence[tuple[Callable[[], Image.Image], str]], size: Size
) -> list[Example]:
    """Return an example for each (load function, prompt), resized to cover `size` and cropped along its longer side.

    A crop is encoded when it is first sampled, and then stays in an LRU cache.
    """
    positions = size[0] * size[1] // diffusion.pipeline.vae_scale_factor**2
    crop_bytes = 2 * diffusion.vae.config.latent_channels * positions * diffusion.vae.dtype.itemsize

    @lru_cache(_MAX_CACHE_BYTES // crop_bytes)
    def encode_crop(load: Callable[[], Image.Image], offset: float) -> Tensor:
        return _encode_posterior(diffusion, ImageOps.fit(load(), size, centering=(offset, offset)))

    examples = []
    for load, prompt in images:
        resized = ImageOps.cover(load(), size)
        offsets = np.linspace(0, 1, min(_MAX_CROP_COUNT, 1 + sum(resized.size) - sum(size)))
        crops = [partial(encode_crop, load, offset) for offset in offsets.tolist()]
        examples.append(Example(crops, size, [prompt], None, compute_digest(resized.tobytes())))
    return examples


class Objective:
    """The denoising loss for a batch of sample indices.

    An index and `seed` determine the example, crop, latent, timestep and noise, so neither resuming nor the device
    count changes a run.
    """

    def __init__(self, diffusion: TrainableModel, examples: Sequence[Example], seed: int) -> None:
        self.diffusion, self.examples, self.seed = diffusion, examples, seed
        is_flow = isinstance(diffusion, FlowTransformer)
        cls = diffusers.FlowMatchEulerDiscreteScheduler if is_flow else diffusers.DDPMScheduler
        self.scheduler = cls.from_config(diffusion.pipeline.scheduler.config)

    def __call__(self, indices: Sequence[int]) -> Tensor:
        diffusion, batch = self.diffusion, [self._select_example(index) for index in indices]
        latents, seeds = self._sample_latents(batch, indices), self._derive_seeds("lora", indices)
        with torch.autocast(diffusion.device.type, diffusion.dtype, enabled=diffusion.dtype != torch.float32):
            if isinstance(diffusion, FlowTransformer):
                return self._compute_flow_matching_loss(diffusion, batch, latents, seeds)
            return self._compute_diffusion_loss(diffusion, batch, latents, seeds)

    def compute_fingerprint(self) -> str:
        model = str(self.diffusion.pipeline.name_or_path)
        return compute_digest(model, self.seed, [[item.image_hash, item.texts, item.size] for item in self.examples])

    def _compute_diffusion_loss(
        self, diffusion: StableDiffusion, batch: Sequence[Example], latents: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        scheduler, clean = self.scheduler, latents * diffusion.vae.config.scaling_factor
        timesteps = torch.tensor([seed % scheduler.config.num_train_timesteps for seed in seeds], device=clean.device)
        noise = sample_noise_like(clean, seeds)
        is_velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(clean, noise, timesteps) if is_velocity else noise

        regions = None if batch[0].regions is None else torch.stack([torch.as_tensor(item.regions) for item in batch])
        prompts = diffusion.text.encode_prompts([example.texts for example in batch], batch[0].size, regions)
        noisy = scheduler.add_noise(clean, noise, timesteps).to(diffusion.dtype)
        return mse_loss(diffusion.unet(noisy, timesteps, **build_text_arguments([prompts])).sample.float(), target)

    def _compute_flow_matching_loss(
        self, diffusion: FlowTransformer, batch: Sequence[Example], latents: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        """Timesteps are logit-normal, as in Esser et al., so most are in the middle, where prediction is hardest."""
        scheduler, clean = self.scheduler, diffusion.normalize_latents(latents)
        fractions = torch.tensor([np.random.default_rng(seed).normal() for seed in seeds]).sigmoid()
        steps = (fractions * len(scheduler.timesteps)).long()
        timesteps, sigmas = (values[steps].to(clean.device) for values in (scheduler.timesteps, scheduler.sigmas))
        noise = sample_noise_like(clean, seeds)
        noisy = clean.lerp(noise, sigmas[:, None, None, None]).to(diffusion.dtype)
        predicted = diffusion.predict_velocity(noisy, timesteps, [example.texts[0] for example in batch])
        return mse_loss(predicted.float(), noise - clean)

    def _sample_latents(self, batch: Sequence[Example], indices: Sequence[int]) -> Tensor:
        """Return a sample of the VAE's latent for a random crop of each example."""
        seeds = self._derive_seeds("latent", indices)
        posteriors = [example.crops[seed % len(example.crops)]() for example, seed in zip(batch, seeds, strict=True)]
        mean, deviation = torch.stack(posteriors).float().unbind(1)
        return (mean + deviation * sample_noise_like(mean, seeds)).to(self.diffusion.device)

    def _derive_seeds(self, purpose: str, indices: Sequence[int]) -> list[int]:
        return [derive_seed(self.seed, purpose, index) for index in indices]

    def _select_example(self, index: int) -> Example:
        epoch, position = divmod(index, len(self.examples))
        order = np.random.default_rng(derive_seed(self.seed, epoch)).permutation(len(self.examples))
        return self.examples[order[position]]


@torch.no_grad()
def _encode_posterior(diffusion: TrainableModel, image: Image.Image) -> Tensor:
    pixels = diffusion.pipeline.image_processor.preprocess(image).to(diffusion.device, diffusion.vae.dtype)
    distribution = diffusion.vae.encode(pixels).latent_dist
    return torch.cat([distribution.mean, distribution.std]).cpu()


@dataclass(frozen=True)
class LoRA:
    """The settings of LoRA training, which stops at `max_epochs` or `max_steps`, whichever comes first.

    Args:
        rank: The rank of each adapter.
        alpha: Adapters are scaled by `alpha / rank`.
        learning_rate: AdamW's peak learning rate, between the warmup and the cosine decay.
        warmup_steps: The number of updates before that peak.
        images_per_step: The batch size summed over all devices, so the device count does not change the result.
        max_epochs: The maximum number of passes over the images.
        max_steps: The maximum number of updates. The default trains on 24,000 images, or for BOB on 2,000 per class
            if that is more.
        gradient_checkpointing: Whether to use much less memory, at the cost of about a third more time.
        checkpoint_seconds: The interval between the checkpoints from which interrupted training resumes.

    Example:
        ```python
        generator = BOB(lora=LoRA(rank=8, max_steps=500))
        ```
    """

    rank: int = 16
    alpha: float = 16
    learning_rate: float = 1e-4
    warmup_steps: int = 100
    images_per_step: int = 8
    max_epochs: int = 400
    max_steps: int | None = None
    gradient_checkpointing: bool = True
    checkpoint_seconds: float = 60

    _recipe_name = "LoRA"
    _unhashed_fields = ("gradient_checkpointing", "checkpoint_seconds")

    def __post_init__(self) -> None:
        for name in ("rank", "images_per_step", "max_epochs", "max_steps"):
            require_range(name, getattr(self, name), 1)

    def count_steps(self, images: int, classes: int = 1) -> int:
        """Return the number of updates for a training set of `images` images in `classes` classes."""
        image_budget = max(_MIN_IMAGES, _IMAGES_PER_CLASS * classes)
        max_steps = self.max_steps or math.ceil(image_budget / self.images_per_step)
        return min(max_steps, math.ceil(self.max_epochs * images / self.images_per_step))

    def recipe(self) -> dict[str, Any]:
        return get_recipe_settings(self)


class _Loss(nn.Module):
    """The objective as a module whose only parameters are the LoRA's, so that DDP ignores the frozen weights."""

    def __init__(self, objective: Objective, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.objective, self.trained = objective, nn.ParameterList(parameters)

    def forward(self, indices: Sequence[int]) -> Tensor:
        """Return the summed loss of the samples, or for no `indices` a zero that depends on every parameter."""
        if not indices:
            return 0 * torch.stack([parameter.sum() for parameter in self.trained]).sum()
        return self.objective(indices) * len(indices)


class LoRATrainer:
    """Trains one LoRA on all ranks, and resumes from its checkpoint in `directory` if there is one.

    It uses torch's DDP, not Fabric, because it runs in a process group that a Trainer, a Fabric or torchrun has already
    started. A Fabric can join one only through `launch()`, which recomputes the ranks, may start new processes, and
    raises under `fabric run`.
    """

    def __init__(
        self, diffusion: TrainableModel, lora: LoRA, directory: Path, world: DistributedContext, seed: int
    ) -> None:
        self.diffusion, self.lora, self.directory, self.world, self.seed = diffusion, lora, directory, world, seed
        if isinstance(diffusion, FlowTransformer):
            components = diffusion.lora_components
        else:
            components = ["unet", *diffusion.text.encoders]
        self.models = {name: getattr(diffusion.pipeline, name) for name in components}
        self.parameters, self._micro_batch_size = self._add_adapters(), lora.images_per_step
        self.optimizer = torch.optim.AdamW(self.parameters, lora.learning_rate, fused=diffusion.device.type != "mps")
        self.scaler = torch.amp.GradScaler(diffusion.device.type, enabled=diffusion.dtype == torch.float16)

    @torch.enable_grad()
    def fit(self, examples: Sequence[Example], metadata: Mapping[str, str] | None = None) -> None:
        """Train the adapter, write it to the directory, and remove it from the model. All ranks must call this.

        Raises:
            ModelError: If the loss is not finite, or if one image does not fit in memory.
        """
        lora, world = self.lora, self.world
        steps = lora.count_steps(len(examples))
        objective = Objective(self.diffusion, examples, self.seed)
        # The name identifies the run, because another run may have trained on images that this one must hold out.
        checkpoint = (
            self.directory
            / f"unfinished-{compute_digest(serialize_recipe(lora, str), objective.compute_fingerprint())}.safetensors"
        )
        first, self._saved_at, mean_loss = self._load_checkpoint(checkpoint), time.monotonic(), None
        model: nn.Module = _Loss(objective, self.parameters)
        if world.size > 1:
            model = DistributedDataParallel(model)
        with tqdm(range(first, steps), "Fine-tuning", steps, initial=first, disable=world.rank > 0) as progress_bar:
            for step in progress_bar:
                loss, should_stop = self._run_step(model, step, steps)
                mean_loss = loss if mean_loss is None else 0.95 * mean_loss + 0.05 * loss
                progress_bar.set_postfix(loss=mean_loss, refresh=False)
                world.run_on_rank_zero(partial(self._save_checkpoint_if_due, checkpoint, step + 1, should_stop))
                if should_stop:
                    raise StopRequested
        world.run_on_rank_zero(lambda: self._save_result(checkpoint, metadata or {}))
        self.diffusion.pipeline.unload_lora_weights()

    def _run_step(self, model: nn.Module, step: int, steps: int) -> tuple[float, bool]:
        """Run one update. Return its loss, and whether any rank received a stop request."""
        lora, world = self.lora, self.world
        indices = range(step * lora.images_per_step, (step + 1) * lora.images_per_step)[world.rank :: world.size]
        local_loss = world.run_on_all(lambda: self._compute_gradients(model, indices))
        losses, stops = zip(*world.gather((local_loss, world.should_stop())), strict=True)
        if not math.isfinite(loss := sum(losses) / world.size):
            raise ModelError(
                f"The LoRA's loss is not finite. Lower learning_rate={lora.learning_rate}, or use dtype='float32'."
            )

        self.optimizer.param_groups[0]["lr"] = lora.learning_rate * compute_warmup_cosine(
            step, steps, lora.warmup_steps
        )
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=self.diffusion.device.type != "mps")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss, any(stops)

    def _compute_gradients(self, model: nn.Module, indices: range) -> float:
        """Compute the step's gradients, averaged over all ranks, and return this rank's loss."""
        if not isinstance(model, DistributedDataParallel):
            return self._accumulate_gradients(model, indices)
        try:
            with model.no_sync():
                return self._accumulate_gradients(model, indices)
        finally:
            # DDP reduces during a backward pass. One with data may run out of memory midway, and a rank may have no
            # data, so all ranks synchronize in an empty backward pass.
            self.scaler.scale(model(())).backward()

    def _accumulate_gradients(self, model: nn.Module, indices: range) -> float:
        """Accumulate this rank's gradients in as few passes as its memory allows, and return its loss."""
        weight = self.world.size / self.lora.images_per_step  # DDP takes the mean over the ranks.
        while True:
            self.optimizer.zero_grad(set_to_none=False)
            try:
                micro_batches = batched(indices, self._micro_batch_size)
                return float(sum(self._run_micro_batch(model, batch, weight) for batch in micro_batches))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self._micro_batch_size == 1:
                    raise ModelError(
                        "Out of memory while fine-tuning on one image. Lower the generator's `resolution`, and keep "
                        "the LoRA's `gradient_checkpointing` on."
                    ) from error
                self._micro_batch_size //= 2

    def _run_micro_batch(self, model: nn.Module, indices: Sequence[int], weight: float) -> Tensor:
        loss = model(indices) * weight
        self.scaler.scale(loss).backward()
        return loss.detach()

    def _add_adapters(self) -> list[nn.Parameter]:

        torch.default_generator.manual_seed(derive_seed(self.seed, "adapters"))
        for model in self.models.values():
            config = LoraConfig(
                r=self.lora.rank,
                lora_alpha=self.lora.alpha,
                target_modules=_find_attention_projections(model),
                init_lora_weights="gaussian",
            )
            model.add_adapter(config)
        if self.lora.gradient_checkpointing:
            denoiser, *_ = self.models.values()
            denoiser.enable_gradient_checkpointing()
        parameters = [weight for model in self.models.values() for weight in model.parameters() if weight.requires_grad]
        for parameter in parameters:  # peft uses the model's half precision, in which updates would round to zero.
            parameter.data = parameter.data.float()
            parameter.grad = torch.zeros_like(parameter)
        return parameters

    def _save_checkpoint_if_due(self, path: Path, step: int, should_stop: bool) -> None:
        if not should_stop and time.monotonic() - self._saved_at < self.lora.checkpoint_seconds:
            return
        tensors = {"step": torch.tensor(step)}
        for index, parameter in enumerate(self.parameters):
            state = {"weight": parameter.detach(), **self.optimizer.state[parameter]}
            tensors |= {f"{index}.{name}": tensor.cpu() for name, tensor in state.items()}
        write_atomically(path, safetensors.torch.save(tensors))
        self._saved_at = time.monotonic()

    def _save_result(self, checkpoint: Path, metadata: Mapping[str, str]) -> None:
        save_adapter(self.diffusion.pipeline, self.models, self.directory, metadata)
        checkpoint.unlink(missing_ok=True)  # Another job in this directory may have deleted it.

    def _load_checkpoint(self, path: Path) -> int:
        # One rank reads for all, because a second job may replace the file at any moment.
        try:
            tensors = safetensors.torch.load(self.world.run_on_rank_zero(lambda: _read_bytes_or_empty(path)))
        except safetensors.SafetensorError:
            return 0
        state = self.optimizer.state_dict()
        for index, parameter in enumerate(self.parameters):
            parameter.data.copy_(tensors[f"{index}.weight"])
            if f"{index}.step" in tensors:  # In float16, the first updates are skipped while the loss scale settles.
                state["state"][index] = {name: tensors[f"{index}.{name}"] for name in ("step", "exp_avg", "exp_avg_sq")}
        self.optimizer.load_state_dict(state)
        return int(tensors["step"])


def _find_attention_projections(model: nn.Module) -> list[str]:
    """Return the linear layers under modules such as `attn1` or `self_attn`. Their leaf names differ by model."""
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and "attn" in name]


def _read_bytes_or_empty(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
