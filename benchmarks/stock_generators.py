"""What `PipelineGenerator` adds to a diffusers pipeline's time, and the label errors at each `strength`."""

import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import diffusers
from jsonargparse import auto_cli
from PIL import Image

from lightning_synth import PipelineGenerator, SyntheticCocoDataModule, miniature
from lightning_synth.miniature.experiments import count_label_errors

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from pipelines import families

PIPELINE_CLASSES = {
    "sdxl": "StableDiffusionXLImg2ImgPipeline",
    "sd3": "StableDiffusion3Img2ImgPipeline",
    "flux2_klein": "Flux2KleinPipeline",
    "z_image": "ZImageImg2ImgPipeline",
    "qwen_image_edit": "QwenImageEditPipeline",
}


@contextmanager
def time_calls(pipeline_class):
    """Yield a list that receives the calling thread's CPU seconds for each call of `pipeline_class`."""
    seconds, call = [], pipeline_class.__call__

    def run_timed(*args, **kwargs):
        started = time.thread_time()
        try:
            return call(*args, **kwargs)
        finally:
            seconds.append(time.thread_time() - started)

    run_timed.__wrapped__ = call  # `inspect.signature` follows this.
    with patch.object(pipeline_class, "__call__", run_timed):
        yield seconds


def measure_overhead(names: list[str] | None = None, images: int = 2, resolution: int = 512, steps: int = 10) -> None:
    """Fill a pool of 640 x 480 images, and print the CPU time inside the stock pipeline and outside it.

    Run it with one thread. The models are small and random, so real ones on the same CPU would show less overhead.

    Args:
        names: The families to measure. All by default.
        images: How many to time, after as many to warm up.
        resolution: The side length of the generated images.
        steps: `num_inference_steps`.
    """
    print("| Family | In the pipeline, s an image | Outside it, ms an image | Added |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        root = write_noise_dataset(Path(directory, "data"), images)
        for name in names or PIPELINE_CLASSES:
            model = getattr(families, f"save_{name}")(Path(directory, name))
            if name == "sd3":  # Its position embeddings limit the image size.
                widen_positions(model)
            generator = PipelineGenerator(model, resolution=resolution, num_inference_steps=steps, device="cpu")
            data = SyntheticCocoDataModule(root, generator, pool_dir=Path(directory, "pool"), val_fraction=0)
            with data.synthetic_set.keep_loaded():
                data.generate(variants=1)
                with time_calls(getattr(diffusers, PIPELINE_CLASSES[name])) as calls:
                    started = time.process_time()
                    data.generate(variants=2)
                    total, pipeline_seconds = time.process_time() - started, sum(calls)
            overhead = total - pipeline_seconds
            cells = f"{pipeline_seconds / images:.2f} | {1000 * overhead / images:.0f}"
            cells += f" | {overhead / pipeline_seconds:.1%}"
            print(f"| {name} | {cells} |", flush=True)


def write_noise_dataset(root, count):
    """Write a YOLO data set of noise, which is the slowest to decode and to encode."""
    for name in ("images", "labels"):
        (root / name).mkdir(parents=True)
    (root / "classes.txt").write_text("boot\n")
    for index in range(count):
        Image.merge("RGB", [Image.effect_noise((640, 480), 60) for _ in "RGB"]).save(root / f"images/{index}.jpg")
        (root / f"labels/{index}.txt").write_text("0 0.5 0.5 0.3 0.3\n")
    return root


def widen_positions(model):
    config = diffusers.SD3Transformer2DModel.load_config(model / "transformer")
    diffusers.SD3Transformer2DModel.from_config(config, pos_embed_max_size=192).save_pretrained(model / "transformer")


def measure_strength(
    values: tuple[float | None, ...] = (None, 0.3, 0.5, 0.8), scenes: int = 100, seed: int = 1
) -> None:
    """Print the label errors per 100 objects of unchecked image-to-image on the miniature.

    Args:
        values: The strengths to measure. None is the default, at which the boxes keep their pixels.
        scenes: The number of source scenes.
        seed: The data's seed.
    """
    print("| Strength | False negatives | False positives |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        root = miniature.write_scenes(Path(directory, "scenes"), train=scenes, val=1, seed=seed)
        real = SyntheticCocoDataModule(root, expansion=1)

        def print_row(name, images, records):
            objects = sum(len(record.boxes) for record in records)
            errors = count_label_errors(images, records, real.class_names)
            print(f"| {name} | {' | '.join(f'{100 * count / objects:.1f}' for count in errors)} |", flush=True)

        print_row("real images", [record.load() for record in real.splits["train"]], real.splits["train"])
        for value in values:
            settings = {"strength": value, "num_inference_steps": 10, "guidance_scale": 3, "batch_size": 16}
            generator = PipelineGenerator(miniature.MODEL, **settings)
            pairs = SyntheticCocoDataModule(root, generator, pool_dir=Path(directory, "pool")).pairs(scenes, 1)
            print_row(value or "not set", [pair.variants[0] for pair in pairs], [pair.record for pair in pairs])


if __name__ == "__main__":
    auto_cli({"overhead": measure_overhead, "strength": measure_strength})
