"""Seconds per image of ReCon and BOB beside upstream diffusers, on the full-size architectures."""

import gc
import json
import os
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import diffusers
import numpy as np
import torch
import transformers
from diffusers.models.autoencoders import vae
from fixtures import build_upstream_arguments, configure_ddim, configure_lcm, load_upstream_pipeline
from full_size import COCO_CLASSES, prepare_full_size_models
from jsonargparse import ActionYesNo, ArgumentParser
from PIL import Image
from stages import Stages
from timing import describe_device, measure_seconds
from transformers.models.sam.modeling_sam import SamVisionEncoder

from lightning_synth import BOB, BOBFewShotDataModule, ControlNet, ReCon, Request, SyntheticCocoDataModule, Workspace
from lightning_synth.diffusion import stable_diffusion
from lightning_synth.generation import Loader
from lightning_synth.generation.devices import measure_peak_memory
from lightning_synth.perception import get_image_size, load_detector
from lightning_synth.perception.segmenters import Sam, fill_boxes

TARGETS = {
    "cpu": {
        "recon_exact": 0.9,
        "recon_fast": 0.28,
        "recon_turbo": 0.15,
        "bob_exact": 0.8,
        "bob_fast": 0.12,
        "bob_turbo": 0.05,
    },
    "cuda": {"recon_exact": 1.1, "recon_fast": 0.25},
}
VARIANTS_PER_SOURCE = 2  # expansion=3
BOXES = np.float32([[0.1, 0.1, 0.4, 0.5], [0.5, 0.1, 0.9, 0.4], [0.2, 0.6, 0.5, 0.9]])
FALSE_POSITIVE = np.float32([[0.6, 0.6, 0.9, 0.9]])
THUMBNAIL = np.random.default_rng(0).integers(240, size=(16, 16, 3), dtype=np.uint8)  # Of every source image.
NETWORKS = {
    "VAE decoder": vae.Decoder,
    "VAE encoder": vae.Encoder,
    "TAESD decoder": vae.DecoderTiny,
    "TAESD encoder": vae.EncoderTiny,
    "detector": transformers.GroundingDinoForObjectDetection,
    "SAM": SamVisionEncoder,
}
HAS_CUDA = torch.cuda.is_available()
HAS_BFLOAT16 = getattr(torch.cpu, "get_capabilities", dict)().get("avx512_bf16")


@dataclass(frozen=True)
class Setup:
    """The settings that all arms share.

    Args:
        device: CUDA if it is available.
        dtype: float16 on CUDA, bfloat16 on a CPU that supports it, and otherwise float32.
        batch_size: 32 on CUDA, and 1 elsewhere.
        batches: Batches of source images in each of our arms: 4 on CUDA, and 1 elsewhere. `exact` gets half.
        size: The side length of the images.
        compile: The `compile` argument of our arms. Compilation counts as warm-up.
        models: The directory that keeps the random weights for the next run.
    """

    device: str = "cuda" if HAS_CUDA else "cpu"
    dtype: str = "float16" if HAS_CUDA else "bfloat16" if HAS_BFLOAT16 else "float32"
    batch_size: int = 32 if HAS_CUDA else 1
    batches: int = 4 if HAS_CUDA else 1
    size: int = 512
    compile: bool | str = False
    models: Path = Path(tempfile.gettempdir(), "lightning-synth-benchmark")


class ScriptedDetector:
    """Runs a detector, and replaces its output, which random weights make meaningless.

    It confirms each source image. In every other image it reports one missing object and one false positive, so every
    rectification replaces regions, and every finished image is repaired and checked a second time.
    """

    takes_tensors = True

    def __init__(self, detector):
        self.detector = detector

    def at_working_size(self):
        return ScriptedDetector(self.detector.at_working_size())

    def __call__(self, images, class_names):
        self.detector(images, class_names)
        return list(map(self._create_detections, images))

    def _create_detections(self, image):
        is_source = isinstance(image, Image.Image) and (
            np.abs(np.asarray(image.resize((16, 16), Image.NEAREST), int) - THUMBNAIL).mean() < 25
        )
        boxes, labels = (BOXES, [0, 1, 2]) if is_source else (np.concatenate([BOXES[1:], FALSE_POSITIVE]), [1, 2, 3])
        return {"boxes": boxes * get_image_size(image)[0], "labels": labels, "scores": [1.0] * 3}


class BoxSam(Sam):
    """Runs SAM, and returns the boxes as masks. Random weights would put the whole image in every mask."""

    def segment_batch(self, images, boxes):
        super().segment_batch(images, boxes)
        return list(map(fill_boxes, images, boxes))


class TimedGenerator:
    """A mixin that times a DataModule's generation from the end of `load` to `unload`, when the pool is written."""

    benchmark = start_time = None

    def recipe(self):
        return {}  # Each arm has a new pool and cache, so the models need not be hashed.

    def review(self, sources):
        """Skip the check of the detector's recall, whose cost does not grow with the data set."""

    def load(self, workspace):
        super().load(workspace)
        # Other source keys, so that the timed requests find nothing in the cache.
        sources = (workspace.sources * self.batch_size)[: self.batch_size]
        requests = [Request(replace(source, key=f"warm-up {seed}"), seed) for seed, source in enumerate(sources)]
        with torch.no_grad():
            self.warm_up_seconds = (
                measure_seconds(partial(self.generate, requests)) if self.benchmark.needs_warm_up else 0
            )
        self.benchmark.stages.calls.clear()
        self.start_time = time.perf_counter()

    def generate(self, requests):
        samples = super().generate(requests)
        assert not any(sample.failure_reason for sample in samples), "a retry would change the work per image"
        return samples

    def unload(self):
        if self.start_time:
            self.total_seconds, self.start_time = time.perf_counter() - self.start_time, None
        super().unload()


class TimedReCon(TimedGenerator, ReCon):
    pass


class TimedBOB(TimedGenerator, BOB):
    pass


class Benchmark:
    """Each arm loads its models, and returns its measurements."""

    def __init__(self, setup, models):
        self.setup, self.models, self.stages = setup, models, Stages(setup.device)
        self.dtype, self.backbone = getattr(torch, setup.dtype), ControlNet(models["model"], models["controlnet"])
        self.networks = NETWORKS
        self.needs_warm_up = setup.device != "cpu" or setup.compile

    def measure_arm(self, arm):
        method, variant = arm.split("_")
        gc.collect()
        if self.setup.device == "cuda":
            torch.cuda.empty_cache()  # The previous arm's memory must not count toward this arm's peak.
        measure = getattr(self, f"measure_{method}" if variant in SPEEDS else f"measure_upstream_{method}")
        with tempfile.TemporaryDirectory() as directory, measure_peak_memory() as memory:
            os.environ["LIGHTNING_SYNTH_CACHE"] = f"{directory}/cache"
            image_count, total_seconds, warm_up_seconds = measure(variant, Path(directory))
        return {
            "seconds": total_seconds / image_count,
            "warm_up": warm_up_seconds,
            "gigabytes": memory.peak / 1e9,
            "stages": {stage: value / image_count for stage, value in self.stages.sum_seconds().most_common()},
            "inputs": {stage: count / image_count for stage, count in self.stages.count_inputs().items()},
        }

    def measure_recon(self, speed, directory):
        setup, models, source_count = self.setup, self.models, self._count_sources(speed)
        loader = Loader(Workspace(COCO_CLASSES), setup.device, setup.dtype)
        checks = ScriptedDetector(load_detector(models["detector"], loader)), BoxSam(models["segmenter"], loader)
        recon = TimedReCon(self.backbone, *checks, preview_decoder=models["taesd"], **self._get_settings(speed))
        self._write_coco_dataset(directory / "data", source_count)
        options = {"expansion": 1 + VARIANTS_PER_SOURCE, "val_fraction": 0, "pool_dir": directory / "pool"}
        data = SyntheticCocoDataModule(directory / "data", recon, **options)
        return source_count * VARIANTS_PER_SOURCE, *self._time_generation(recon, data)

    def measure_bob(self, speed, directory):
        """It has no LoRA of its own, which would be fused and so would not change the time."""
        plain = {"preserve_context": False, "marginalize_context": False, "lora": None, "check": False}
        bob, image_count = (
            TimedBOB(self.models["model"], **plain, **self._get_settings(speed)),
            self._count_sources(speed),
        )
        for seed, class_name in enumerate(["cat", "dog"]):
            (directory / "data" / class_name).mkdir(parents=True)
            self._create_source_image(seed).save(directory / "data" / class_name / "0.jpg")
        options = {"images_per_class": image_count, "val_fraction": 0, "pool_dir": directory / "pool"}
        return 2 * image_count, *self._time_generation(bob, BOBFewShotDataModule(directory / "data", bob, **options))

    def measure_upstream_recon(self, variant, directory):
        arguments = build_upstream_arguments(self.backbone, self._create_source_image(0), BOXES, [])
        return self._time_pipeline(load_upstream_pipeline(self.backbone, self.dtype), variant, 25, 4, 3, arguments)

    def measure_upstream_bob(self, variant, directory):
        pipeline = configure_ddim(
            diffusers.StableDiffusionPipeline.from_pretrained(self.models["model"], dtype=self.dtype)
        )
        if variant == "stock":  # The peers would fuse it.
            pipeline.load_lora_weights(self.models["adapter"])
        return self._time_pipeline(pipeline, variant, 50, 2, 5, {})

    def _get_settings(self, speed):
        settings = {name: getattr(self.setup, name) for name in ("device", "dtype", "batch_size", "compile")}
        turbo_lora = self.models["lcm-lora"] if speed == "turbo" else None
        return settings | {"speed": speed, "turbo_lora": turbo_lora, "resolution": self.setup.size}

    def _count_sources(self, speed):
        return self.setup.batch_size * max(1, self.setup.batches // (2 if speed == "exact" else 1))

    def _create_source_image(self, seed):
        smooth = np.asarray(Image.fromarray(THUMBNAIL).resize((self.setup.size,) * 2))
        noise = np.random.default_rng(seed).integers(12, size=smooth.shape)
        return Image.fromarray((smooth + noise).clip(0, 255).astype(np.uint8))

    def _write_coco_dataset(self, root, image_count):
        """The objects have no masks, so SAM runs on every source image."""
        size, images, annotations = self.setup.size, [], []
        (root / "train").mkdir(parents=True)
        (root / "annotations").mkdir()
        for index in range(image_count):
            self._create_source_image(index).save(root / f"train/{index}.jpg", quality=90)
            images.append({"id": index, "file_name": f"{index}.jpg", "width": size, "height": size})
            for label, (left, top, right, bottom) in enumerate((BOXES * size).tolist()):
                box = [left, top, right - left, bottom - top]
                annotations.append({"id": len(annotations), "image_id": index, "category_id": label, "bbox": box})
        categories = [{"id": label, "name": name} for label, name in enumerate(COCO_CLASSES)]
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations/instances_train.json").write_text(json.dumps(coco))

    def _time_generation(self, generator, data):
        def run_pass(network_pass, *args):
            pass_type = network_pass.__name__.removeprefix("run_").removesuffix("_pass")
            return self.stages.wrap_function(f"{pass_type} passes", network_pass)(*args)

        generator.benchmark = self
        with self._record_calls((stable_diffusion, "run_pass", run_pass)):
            data.generate()
        return generator.total_seconds, generator.warm_up_seconds

    def _time_pipeline(self, pipeline, variant, steps, guidance_scale, cache_interval, arguments):
        setup, networks = self.setup, {name: getattr(pipeline, name, None) for name in ("unet", "controlnet")}
        networks, cache = {name: model for name, model in networks.items() if model}, None
        pipeline.to(setup.device)
        if variant == "lcm":
            configure_lcm(pipeline, self.models["lcm-lora"]).fuse_lora()
            pipeline.unload_lora_weights()
            steps, guidance_scale = 4, 1
        elif variant == "peer":
            cache = compile_with_deep_cache(pipeline, networks.values(), cache_interval)

        def generate_batch(steps):
            prompts = ["An image with one person, one bicycle and one car"] * setup.batch_size
            size = {"width": setup.size, "height": setup.size}
            with ExitStack() as stack:
                if cache:
                    cache.enable()
                    stack.callback(cache.disable)
                pipeline(prompts, num_inference_steps=steps, guidance_scale=guidance_scale, **size, **arguments)

        timed = [(model, "forward", self.stages.wrap_function(name, model.forward)) for name, model in networks.items()]
        with self._record_calls(*[] if cache else timed):
            warm_up_seconds = measure_seconds(partial(generate_batch, 2))
            self.stages.calls.clear()
            return setup.batch_size, measure_seconds(partial(generate_batch, steps)), warm_up_seconds

    @contextmanager
    def _record_calls(self, *replacements):
        with ExitStack() as stack:
            for stage, cls in self.networks.items():
                stack.enter_context(patch.object(cls, "forward", self.stages.wrap_function(stage, cls.forward)))
            for replacement in replacements:
                stack.enter_context(patch.object(*replacement))
            yield


def compile_with_deep_cache(pipeline, networks, interval):
    from DeepCache import DeepCacheSDHelper

    torch.compiler.config.recompile_limit = 128
    for model in networks:
        model.to(memory_format=torch.channels_last)
        for block in model.modules():  # DeepCache wraps the layers above these, which would break a whole-model graph.
            if type(block).__name__ in ("BasicTransformerBlock", "ResnetBlock2D"):
                block.forward = torch.compile(block.forward)
    cache = DeepCacheSDHelper(pipeline)
    cache.set_params(cache_interval=interval, cache_branch_id=0)
    return cache


SPEEDS = ("exact", "fast", "turbo")
ARMS = [f"{method}_{variant}" for method in ("recon", "bob") for variant in ("stock", "lcm", "peer", *SPEEDS)]


def print_table(benchmark, arms, as_json):
    setup, results, ratios = benchmark.setup, {}, {}
    random_models = [role for role, name in benchmark.models.items() if Path(name).exists()]
    print(f"{describe_device(setup.device, setup.dtype)}, {setup.size} pixels, batches of {setup.batch_size}")
    print(f"compile={setup.compile}. Random weights: {', '.join(random_models) or 'none'}\n")
    print("| Arm | Seconds per image | Ratio to upstream | Target | Peak GB | Warm-up seconds | Time | Inputs |")
    print("|---" * 8 + "|")
    for arm in arms:
        if arm.endswith("peer") and not find_spec("DeepCache"):
            print(f"| {arm} | needs `pip install --no-deps deepcache` |")
            continue
        result = results[arm] = benchmark.measure_arm(arm)
        ratios[arm] = result["seconds"] / results.get(f"{arm.split('_')[0]}_stock", {}).get("seconds", np.nan)
        cells = [
            f"{result['seconds']:.4f}",
            f"{ratios[arm]:.3f}",
            str(TARGETS.get(setup.device, {}).get(arm, "")),
            f"{result['gigabytes']:.1f}",
            f"{result['warm_up']:.0f}",
            ", ".join(f"{stage} {value / result['seconds']:.0%}" for stage, value in result["stages"].items()),
            ", ".join(f"{stage}: {count:g}" for stage, count in result["inputs"].items()),
        ]
        print(f"| {arm} | {' | '.join(cells)} |", flush=True)
    if as_json:
        print(json.dumps({arm: round(ratio, 3) for arm, ratio in ratios.items() if not arm.endswith("stock")}))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_class_arguments(Setup)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--json", action=ActionYesNo, help="End with a JSON line that holds the ratios.")
    settings = parser.parse_args().as_dict()
    arms, as_json, setup = settings.pop("arms"), settings.pop("json"), Setup(**settings)
    print_table(Benchmark(setup, prepare_full_size_models(setup.models, setup.device)), arms, as_json)
