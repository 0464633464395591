"""`generate`, `caption`, `adapt`, `export` and `download`: the commands that prepare a config's data and models."""

from pathlib import Path
from typing import Any, Literal

from lightning_synth.bob import BOB
from lightning_synth.callbacks.progress import hide_startup_messages
from lightning_synth.cli.config_loading import launch_ranks, run_with_config
from lightning_synth.cli.training import SynthCLI
from lightning_synth.datamodules import SyntheticDataModule
from lightning_synth.diffusion import LoRA
from lightning_synth.errors import SettingError, require, resolve_path
from lightning_synth.generation import DistributedContext, Generator, Workspace
from lightning_synth.recon import ReCon, adaptation
from lightning_synth.splits import TRAINED_ON_KEY

_SINGLE_CPU_TRAINER = (
    '--trainer={"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "logger": false}'
)


def generate(data: SyntheticDataModule, variants: int | None = None, trainer: dict[str, Any] | None = None) -> None:
    """Fill the pool without training. Stop it at any time: the next run resumes.

    Args:
        data: The DataModule, as for `fit`.
        variants: Generate this many variants of each source, for later refreshes.
        trainer: Its `accelerator`, `devices` and `num_nodes` choose where to generate.
    """
    with launch_ranks(trainer) as world:
        world.run_on_all(data.prepare_data)
        data.generate(variants, world)
        for synthetic_set in data.create_unfilled_dataset().sets:
            generated_count = sum(world.gather(synthetic_set.stats.generated_count))
            stored_count, unusable_count = synthetic_set.count_known_samples()
            unusable = f", of which {unusable_count:,} failed or are rejected" if unusable_count else ""
            if world.rank == 0:
                directory = synthetic_set.pool.directory
                print(f"Generated {generated_count:,} images. {directory} holds all {stored_count:,}{unusable}.")


def caption(data: SyntheticDataModule) -> None:
    """Write BOB's captions, so that you can correct them before it is fine-tuned on them.

    Args:
        data: The DataModule, as for `fit`.
    """
    sets = data.create_unfilled_dataset().sets
    captioned_sets = [synthetic_set for synthetic_set in sets if _uses_captions(synthetic_set.generator)]
    require(captioned_sets, "This config has no use for captions.")
    for synthetic_set in captioned_sets:
        synthetic_set.open(DistributedContext())


def _uses_captions(generator: Generator) -> bool:
    generator = getattr(generator, "generator", generator)  # `NewObjects` wraps its BOB.
    return isinstance(generator, BOB) and generator.uses_context


def export(
    data: SyntheticDataModule,
    out: Path,
    format: Literal["coco", "yolo", "voc", "folders"] | None = None,
    synthetic_only: bool = False,
    boxes_only: bool = False,
    pasted_copies: int = 1,
) -> None:
    """Write real and synthetic images as a dataset for any trainer.

    Args:
        data: The DataModule, as for `fit`.
        out: A new or empty directory.
        format: Defaults to the format of the data.
        pasted_copies: With `paste`, how many times each training image is also written with objects pasted in.
    """
    data.export(out, format, synthetic_only, boxes_only, pasted_copies)
    print(f"Exported to {out}")


def adapt(
    data: SyntheticDataModule,
    out: Path = Path("adapter"),
    lora: LoRA = LoRA(),  # noqa: B008  (it is frozen)
    trainer: dict[str, Any] | None = None,
) -> None:
    """Fine-tune a LoRA on the training images, for ReCon to generate with. Stop it at any time: the next run resumes.

    Args:
        data: The DataModule, as for `fit`. Its validation and test images are never used.
        out: The directory to give to ReCon as `adapter`.
        lora: The settings of the fine-tune.
        trainer: Its `accelerator`, `devices` and `num_nodes` choose where it runs.
    """
    if not isinstance(data.generator, ReCon):
        name = type(data.generator).__name__
        raise SettingError(f"`adapt` needs a config whose generator is ReCon, got {name}. BOB fine-tunes by itself.")
    output_directory = resolve_path("out", out)
    with launch_ranks(trainer) as world:
        records = world.run_on_all(lambda: data.splits["train"])
        metadata = {TRAINED_ON_KEY: data.image_hashes("train")}
        adaptation.adapt(
            data.generator, records, Workspace(data.class_names, world=world), lora, output_directory, metadata
        )
    if world.rank == 0:
        print(f"Tuned on {len(records):,} images. Use it by adding --data.generator.adapter={out}")


def _run_download(command: str, args: list[str]) -> None:
    def download(data: SyntheticDataModule, model: dict[str, Any] | str | None = None) -> None:
        """Download a config's models into HF_HOME and TORCH_HOME.

        Args:
            data: The DataModule, as for `fit`.
            model: The module, as for `fit`. It is built once, which downloads its pretrained weights.
        """
        data.download()
        if model:
            with hide_startup_messages():
                SynthCLI([*args, _SINGLE_CPU_TRAINER], run=False)
        else:
            print("The config names no `model`, so only the generator's models were downloaded.")
        print("The models are downloaded. Set HF_HUB_OFFLINE=1 on machines with no network.")

    run_with_config(download, command, args)


def run(command: str, args: list[str]) -> None:
    if command == "export":
        switches = {"synthetic_only": "Leave out the real images.", "boxes_only": "Leave out masks and keypoints."}
        run_with_config(export, command, args, switches)
    elif command == "download":
        _run_download(command, args)
    else:
        run_with_config({"generate": generate, "caption": caption, "adapt": adapt}[command], command, args)
