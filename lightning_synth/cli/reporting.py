"""`pilot` and `report`: the commands that measure a config's synthetic images."""

import json
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path

from jsonargparse import Namespace
from lightning.pytorch import Trainer

from lightning_synth.cli.config_loading import create_config_parser, run_with_config
from lightning_synth.cli.parsing import JSON_HELP
from lightning_synth.cli.training import get_callbacks
from lightning_synth.datamodules import SyntheticDataModule
from lightning_synth.mixing.estimates import Pilot
from lightning_synth.mixing.pilot import DEFAULT_IMAGE_COUNT
from lightning_synth.reports import DEFAULT_FEATURE_MODEL, write_report

_TRAINER_KEYS = ("callbacks", "max_epochs", "max_steps", "devices", "num_nodes", "accumulate_grad_batches")


def pilot(
    data: SyntheticDataModule, trainer: Namespace, images: int = DEFAULT_IMAGE_COUNT, picture: Path = Path("pilot.png")
) -> Pilot:
    """Generate a few images on one device, and report what the whole run will cost and how well it works.

    Args:
        data: The DataModule, as for `fit`.
        trainer: Its length and callbacks decide the cost of refreshes.
        images: The approximate number to generate. They stay in the pool.
        picture: Where to save them beside their sources.
    """
    return data.pilot(images, picture, _count_epochs(trainer, data), get_callbacks(trainer))


def report(
    data: SyntheticDataModule,
    out: Path = Path("report.html"),
    csv: Path | None = None,
    feature_model: str | None = DEFAULT_FEATURE_MODEL,
    feature_images: int = 256,
    sources: int = 24,
    seed: int = 0,
    device: str | None = None,
) -> None:
    """Write one self-contained HTML page about the pool's samples. Nothing is generated.

    Args:
        data: The DataModule, as for `fit`.
        out: A new file, or an earlier report.
        csv: Also write every sample's file, rejection reason and scores to this CSV file.
        feature_model: A Hub id or a directory. `null` omits FID and KID, and loads no model.
        feature_images: The maximum number of synthetic images to measure, and of real ones.
        sources: How many sources are shown with their worst variants. Half as many more are sampled at random.
        seed: Seeds the selection of the measured images and of the random sources.
        device: Where the feature model runs. By default, the best available device.
    """
    write_report(
        data,
        out,
        csv=csv,
        feature_model=feature_model,
        feature_images=feature_images,
        sources=sources,
        seed=seed,
        device=device,
    )
    print(f"Wrote {out} and {csv}" if csv else f"Wrote {out}")


def run(command: str, args: list[str]) -> None:
    if command == "report":
        run_with_config(report, command, args)
    else:
        _run_pilot(command, args)


def _run_pilot(command: str, args: list[str]) -> None:
    parser = create_config_parser(pilot, command, {"json": JSON_HELP}, "trainer")
    parser.add_class_arguments(Trainer, "trainer", instantiate=False)  # An instance needs all of the run's devices.
    config = parser.parse_args(args)
    trainer = Namespace(**{name: config.trainer[name] for name in _TRAINER_KEYS})
    instances = parser.instantiate(Namespace(data=config.data, trainer=trainer))
    with redirect_stdout(sys.stderr):  # A generator's output must not corrupt the JSON.
        result = pilot(instances.data, instances.trainer, config.images, config.picture)
    print(json.dumps(result.as_dict()) if config.json else result)


def _count_epochs(trainer: Namespace, data: SyntheticDataModule) -> int:
    """Return the number of epochs that the config trains for, or 1 if it sets no limit."""
    limits = [trainer.max_epochs] if (trainer.max_epochs or 0) > 0 else []
    if trainer.max_steps > 0:
        devices = len(trainer.devices) if isinstance(trainer.devices, list) else trainer.devices
        world_size = (max(int(devices), 1) if str(devices).isdecimal() else 1) * trainer.num_nodes
        batch_count = math.ceil(len(data.create_unfilled_dataset()) / world_size / data.batch_size)
        limits.append(math.ceil(trainer.max_steps / math.ceil(batch_count / trainer.accumulate_grad_batches)))
    return min(limits, default=1)
