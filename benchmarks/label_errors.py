"""How often the miniature's images contradict their labels, according to models that no generator uses."""

import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from jsonargparse import auto_cli

from lightning_synth import SDEdit, SyntheticCocoDataModule, miniature
from lightning_synth.data.masks import decode_mask
from lightning_synth.miniature.experiments import count_label_errors
from lightning_synth.recon import Checked


def create_sdedit(dtype):
    return SDEdit(miniature.MODEL, strength=0.8, num_inference_steps=16, guidance_scale=3.0, batch_size=16, dtype=dtype)


def configure_recon(**settings):
    return partial(miniature.recon, **settings)


PLAIN = {"erase_false_positives": False, "rectify_at": (), "region_attention": False, "final_check": False}
ARMS = {
    "plain ControlNet": configure_recon(**PLAIN),
    "+ region attention alone": configure_recon(**PLAIN | {"region_attention": True}),
    "+ rectification alone": configure_recon(region_attention=False, final_check=False),
    "ReCon without the final check": configure_recon(final_check=False),
    "... detecting on the one-step estimate": configure_recon(final_check=False, detect_on="estimate"),
    "... detecting on the noisy latent": configure_recon(final_check=False, detect_on="latent"),
    "ReCon": configure_recon(),
    "ReCon, fast": configure_recon(speed="fast"),
    "ReCon, turbo": configure_recon(speed="turbo"),
    "SDEdit": create_sdedit,
    "Checked(SDEdit)": lambda dtype: Checked(create_sdedit(dtype), miniature.Detector(), None),
}
MASK_ARMS = {  # the generator, and the DataModule's `masks`
    "plain ControlNet": (configure_recon(**PLAIN), False),
    "ReCon, masks unchecked": (configure_recon(segmenter=miniature.Segmenter()), False),
    "ReCon, masks checked": (configure_recon(segmenter=miniature.Segmenter()), True),
    "... with no segmenter": (configure_recon(segmenter=None), True),
}


def print_table(
    scenes: int = 400,
    seeds: tuple[int, ...] = (1, 2, 3),
    arms: list[str] | None = None,
    dtype: str = "float32",
    masks: bool = False,
) -> None:
    """Print a Markdown table. Errors are per 100 labeled objects, and percentages are of all pixels or all objects.

    Args:
        scenes: The number of source scenes for each seed.
        seeds: The data's seeds.
        arms: The rows to measure, all by default. The first is the one whose added error the others remove.
        dtype: The generator's precision.
        masks: Evaluate the instance masks instead of the boxes.
    """
    with tempfile.TemporaryDirectory() as directory:
        roots = [miniature.write_scenes(Path(directory, str(seed)), train=scenes, val=1, seed=seed) for seed in seeds]
        real = [SyntheticCocoDataModule(root, expansion=1) for root in roots]
        records = [data.splits["train"] for data in real]
        print(f"{len(seeds)} times {scenes} scenes, {sum(map(count_objects, records))} objects\n")

        def generate_arm(generator, masks=False):
            """Yield for each seed the generated images, their sources' records, and their notes in any order."""
            for root in roots:
                data = SyntheticCocoDataModule(root, generator(dtype=dtype), masks=masks, pool_dir=f"{root}-pool")
                pairs, files = data.pairs(scenes, 1), data.synthetic_set.pool.directory.glob("samples/*/*.json")
                notes = [json.loads(path.read_text()).get("notes", {}) for path in files]
                yield [pair.variants[0] for pair in pairs], [pair.record for pair in pairs], notes

        if masks:
            print_mask_table(
                flatten(records), lambda *arm: map(flatten, zip(*generate_arm(*arm), strict=True)), arms or MASK_ARMS
            )
        else:
            print_box_table(records, generate_arm, arms or ARMS, real[0].class_names)


def print_box_table(records, generate_arm, arms, class_names):
    objects = sum(map(count_objects, records))
    real_errors = np.array(
        [
            count_label_errors([record.load() for record in seed_records], seed_records, class_names)
            for seed_records in records
        ]
    )
    error_columns = "False negatives | False positives"
    print(f"| | {error_columns} | Added error removed | Pixels rectified | Pixels copied | Objects copied |")
    print("|---" * 7 + "|")
    print("| real images | {:.1f} | {:.1f} | | | | |".format(*100 * real_errors.sum(0) / objects))
    added = None
    for name in arms:
        images, sources, notes = zip(*generate_arm(ARMS[name]), strict=True)
        errors = np.array([count_label_errors(*pair, class_names) for pair in zip(images, sources, strict=True)])
        remaining = (errors - real_errors).sum(1)
        added = remaining if added is None else added
        pixels, copied = compute_copied_fractions(flatten(notes), objects)
        copied_by_seed = [
            compute_copied_fractions(item, count_objects(seed_records))[1]
            for item, seed_records in zip(notes, records, strict=True)
        ]
        cells = [
            *(f"{100 * count / objects:.1f}" for count in errors.sum(0)),
            format_with_seeds(1 - remaining.sum() / added.sum(), 1 - remaining / added),
            f"{mean(note.get('rectified_share', 0) for note in flatten(notes)):.0%}",
            f"{pixels:.0%}",
            format_with_seeds(copied, copied_by_seed),
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def format_with_seeds(fraction, fractions):
    return f"{fraction:.1%} ({', '.join(f'{100 * item:.0f}' for item in fractions)})"


def count_objects(records):
    return sum(len(record.boxes) for record in records)


def flatten(lists):
    return [item for items in lists for item in items]


def print_mask_table(records, generate_arm, arms):
    def print_row(name, images, sources, notes=None):
        ious = compute_mask_ious(images, sources)
        copied = [f"{fraction:.0%}" for fraction in compute_copied_fractions(notes, len(ious))] if notes else ["", ""]
        print(f"| {name} | {(ious >= 0.7).mean():.1%} | {ious.mean():.3f} | {' | '.join(copied)} |", flush=True)

    print("| | Masks at IoU 0.7 | Mean IoU | Pixels copied | Objects copied |")
    print("|---" * 5 + "|")
    print_row("real images", [record.load() for record in records], records)
    for name in arms:
        print_row(name, *generate_arm(*MASK_ARMS[name]))


def compute_mask_ious(images, records):
    """Return the IoU of each annotated mask with an independent segmenter's mask for the same box."""
    segmenter, ious = miniature.Segmenter("mask_judge"), []
    for image, record in zip(images, records, strict=True):
        for index, predicted in enumerate(segmenter(image, torch.from_numpy(record.boxes)).numpy()):
            mask = decode_mask(record, index)
            ious.append((predicted & mask).sum() / (predicted | mask).sum())
    return np.array(ious)


def compute_copied_fractions(notes, objects):
    pixels = mean(note.get("copied_share", 0) for note in notes)
    return pixels, sum(note.get("objects", []).count("copied") for note in notes) / objects


if __name__ == "__main__":
    auto_cli(print_table)
