"""Captioning, fine-tuning, a refresh and each command, on a small and a large input."""

import logging
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import diffusers
import torch
from jsonargparse import auto_cli
from lightning import Trainer
from peft import LoraConfig
from PIL import Image
from timing import measure_seconds

from lightning_synth import LoRA, SyntheticCocoDataModule, Workspace, miniature
from lightning_synth.callbacks import RefreshPool
from lightning_synth.diffusion import StableDiffusion
from lightning_synth.diffusion.lora import LoRATrainer, create_example
from lightning_synth.generation import DistributedContext, Loader
from lightning_synth.perception import load_captioner
from lightning_synth.tasks import DetectionTask

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))
QUIET_TRAINER_OPTIONS = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


def print_row(name, baseline, baseline_seconds, library_seconds):
    ratio = library_seconds / baseline_seconds
    print(f"| {name} | {baseline} | {baseline_seconds:.2f} | {library_seconds:.2f} | {ratio:.2f} |", flush=True)


def create_images(count, side):
    return [Image.effect_noise((8, 8), 60).convert("RGB").resize((side, side)) for _ in range(count)]


@torch.no_grad()
def measure_captioning(name, count):
    import transformers

    images, question = create_images(count, 512), "Describe the background behind the fruit in a few words."
    pipeline = transformers.pipeline("image-text-to-text", name, dtype=torch.float32)
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]
        for image in images
    ]
    baseline_seconds = measure_seconds(
        lambda: [pipeline(text=chat, generate_kwargs={"max_new_tokens": 24}) for chat in chats]
    )
    library_seconds = measure_seconds(partial(load_captioner(name, Loader(Workspace([]))), images, question))
    print_row(f"Captioning {count} images", "transformers' pipeline", baseline_seconds, library_seconds)


def run_reference_lora_loop(model, images, prompt, lora):
    """As in diffusers' training examples, which encode the images again at each step."""
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(model, dtype=torch.float32)
    pipeline.to(Loader(Workspace([])).device)
    unet, text, vae, scheduler = pipeline.unet, pipeline.text_encoder, pipeline.vae, pipeline.scheduler
    unet.add_adapter(LoraConfig(r=lora.rank, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    text.add_adapter(LoraConfig(r=lora.rank, target_modules=["q_proj", "k_proj", "v_proj", "out_proj"]))
    parameters = [weight for weight in (*unet.parameters(), *text.parameters()) if weight.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lora.learning_rate)
    for _ in range(lora.max_steps):
        with torch.no_grad():
            pixels = pipeline.image_processor.preprocess(images).to(unet.device)
            clean = vae.encode(pixels).latent_dist.sample() * vae.config.scaling_factor
        tokens = pipeline.tokenizer([prompt] * len(images), padding="max_length", return_tensors="pt").input_ids
        noise, times = torch.randn_like(clean), torch.randint(1000, [len(clean)], device=unet.device)
        predicted = unet(scheduler.add_noise(clean, noise, times), times, text(tokens.to(unet.device))[0]).sample
        torch.nn.functional.mse_loss(predicted, noise).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        optimizer.zero_grad()


def run_lora_trainer(model, images, prompt, lora):
    with tempfile.TemporaryDirectory() as directory:
        diffusion = StableDiffusion(model, Loader(Workspace([]), dtype="float32"))
        examples = [create_example(diffusion, image, image.size, [prompt]) for image in images]
        LoRATrainer(diffusion, lora, Path(directory), DistributedContext(), 0).fit(examples)


def measure_fine_tuning(model, side, steps):
    lora = LoRA(images_per_step=8, max_steps=steps, gradient_checkpointing=False)
    arguments = (model, create_images(8, side), "A photo of a boot.", lora)
    times = [measure_seconds(partial(loop, *arguments)) for loop in (run_reference_lora_loop, run_lora_trainer)]
    print_row(f"{steps} LoRA steps at {side} pixels", "a diffusers + peft loop", *times)


def measure_refresh(root, count):
    """The pool already has every variant, so only the overhead of refreshing is measured."""
    from own_generator import Fog

    def fit(*callbacks):
        data = SyntheticCocoDataModule(root, Fog(), pool_dir=root / "pool", batch_size=16)
        Trainer(max_epochs=3, limit_val_batches=0, callbacks=list(callbacks), **QUIET_TRAINER_OPTIONS).fit(
            DetectionTask(10, "tiny"), data
        )

    fit(RefreshPool())
    print_row(
        f"3 epochs with refreshes, {count:,} images",
        "no refresh",
        measure_seconds(fit),
        measure_seconds(partial(fit, RefreshPool())),
    )


def measure_commands(root):
    config = [f"-c={EXAMPLES}/miniature_detection.yaml", f"--data.root={root}", f"--data.pool_dir={root}/cli_pool"]
    config += ["--data.generator=own_generator.Fog", f"--trainer.default_root_dir={root}/logs"]
    runs = {
        "inspect": ["inspect", root],
        "generate": ["generate", *config],
        "generate, on a full pool": ["generate", *config],
        "fit, one step and validation": ["fit", *config, "--trainer.fast_dev_run=1"],
        "validate": ["validate", *config],
        "predict": ["predict", *config],
        "export": ["export", *config, f"--out={root}_export"],
        "report, no feature model": ["report", *config, f"--out={root}.html", "--feature_model=null"],
        "compare, two arms of one step": ["compare", *config, f"--out={root}_compare", "--steps=1", "--seeds=1"],
        "download": ["download", *config],
        "prune": ["prune", f"{root}/cli_pool"],
    }
    runs["compare, two arms of one step"] += ["--arms", "real", "ours"]
    run = partial(subprocess.run, check=True, capture_output=True, cwd=EXAMPLES)
    return {
        name: measure_seconds(partial(run, [sys.executable, "-m", "lightning_synth", *args]))
        for name, args in runs.items()
    }


def print_tables(
    sizes: tuple[int, int] = (40, 2000),
    model: str = str(miniature.MODEL),
    captioner: str | None = "HuggingFaceTB/SmolVLM-256M-Instruct",
) -> None:
    """Print two Markdown tables of seconds. Pools are filled by a generator that costs almost nothing."""
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        roots = [miniature.write_scenes(Path(directory, str(size)), train=size, val=size // 10) for size in sizes]
        print("| | Baseline | Baseline seconds | lightning-synth seconds | Ratio |\n|---|---|---|---|---|")
        if captioner:
            measure_captioning(captioner, 2)
        run_lora_trainer(model, create_images(1, 32), "", LoRA(max_steps=1))  # Exclude the imports from the timings.
        for side, steps in ((32, 100), (128, 10)):
            measure_fine_tuning(model, side, steps)
        for root, size in zip(roots, sizes, strict=True):
            measure_refresh(root, size)

        small, large = map(measure_commands, roots)
        print(f"\n| Command | {sizes[0]:,} images | {sizes[1]:,} images |\n|---|---|---|")
        for name in small:
            print(f"| {name} | {small[name]:.1f} | {large[name]:.1f} |")


if __name__ == "__main__":
    auto_cli(print_tables)
