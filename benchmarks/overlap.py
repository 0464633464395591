"""Whether the host keeps up with a fast device: real generation into a pool, in which the models only sleep."""

import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from jsonargparse import auto_cli
from PIL import Image

from lightning_synth import ControlNet, Generator, Sample, SyntheticCocoDataModule, miniature
from lightning_synth.diffusion import Network
from lightning_synth.perception import get_image_size
from lightning_synth.recon import Checked

# Six objects, from 0 to 1. The detector misses the last two, so the final check repairs every image.
BOXES = np.array([[left, top, left + 0.2, top + 0.3] for top in (0.1, 0.55) for left in (0.1, 0.4, 0.7)])
DETECTED_COUNT = 4
WORKING_SIZE = (576, 448)


class Detector:
    """Accepts tensors as the built-in detectors do, and takes no time."""

    takes_tensors = True

    def recipe(self):
        return {}

    def __call__(self, images, class_names):
        detections = {"labels": [0] * DETECTED_COUNT, "scores": [1.0] * DETECTED_COUNT}
        return [detections | {"boxes": BOXES[:DETECTED_COUNT] * (get_image_size(image) * 2)} for image in images]


@dataclass(eq=False)
class Device(Generator):
    """Returns the same image every time, after `seconds` per image. It records when its first batch started."""

    seconds: float
    start_times: tuple[float, float] | None = None

    def __post_init__(self):
        self.image = create_image(WORKING_SIZE, seed=0)

    def recipe(self):
        return {}

    def generate(self, requests):
        self.start_times = self.start_times or (time.perf_counter(), time.process_time())
        time.sleep(self.seconds * len(requests))
        return [Sample(self.image.copy()) for _ in requests]


class IdleNetwork(Network):
    def run_full_pass(self, arguments):
        return arguments["sample"], arguments["sample"]

    def run_shallow_pass(self, arguments, deep_features):
        return arguments["sample"]


class IdleControlNet(ControlNet):
    """ReCon's own work is real. The UNet and the VAE are replaced by the device, with Stable Diffusion's sizes."""

    def __init__(self, device):
        super().__init__(miniature.MODEL, miniature.CONTROLNET)
        self.device = device

    def recipe(self):
        return {}

    def attach(self, diffusion, loader):
        diffusion.vae_scale_factor, diffusion.get_working_size = 8, lambda *args, **kwargs: WORKING_SIZE
        preview = torch.from_numpy(np.array(self.device.image)).permute(2, 0, 1)
        diffusion.encode = lambda images, vae: torch.zeros(len(images), *diffusion.get_latent_shape(WORKING_SIZE))
        diffusion.decode_preview = lambda latents: preview.expand(len(latents), -1, -1, -1)
        diffusion.decode_samples = self.device.generate
        return lambda layouts: IdleNetwork(None)


GENERATORS = {
    "ReCon": lambda device: miniature.recon(
        backbone=IdleControlNet(device), detector=Detector(), speed="fast", dilation=7, batch_size=4
    ),
    "Checked": lambda device: Checked(device, Detector(), None),
}


def create_image(size, seed):
    """Return smooth colors with noise, which cost a JPEG decoder as much as a real photograph does."""
    rng = np.random.default_rng(seed)
    smooth = cv2.resize(rng.integers(40, 200, (30, 40, 3), np.uint8), size, interpolation=cv2.INTER_CUBIC)
    return Image.fromarray(cv2.add(smooth, rng.integers(12, size=smooth.shape, dtype=np.uint8)))


def write_dataset(root, size, count):
    (root / "annotations").mkdir(parents=True)
    (root / "train").mkdir()
    images, annotations = [], []
    for index in range(count):
        create_image(size, index + 1).save(root / f"train/{index}.jpg", quality=90)
        images.append({"id": index, "file_name": f"{index}.jpg", "width": size[0], "height": size[1]})
        for left, top, right, bottom in (BOXES * (size * 2)).tolist():
            box = [left, top, right - left, bottom - top]
            annotations.append({"id": len(annotations), "image_id": index, "category_id": 1, "bbox": box})
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "bag"}]}
    (root / "annotations/instances_train.json").write_text(json.dumps(coco))
    return root


def print_table(sources: int = 32, variants: int = 2, seconds: float = 0.3) -> None:
    """Print a Markdown table. The clocks run from the device's first batch to the end of generation.

    Args:
        sources: The number of source images.
        variants: The synthetic images of each.
        seconds: The device's time for an image.
    """
    print("| | Source size | Total time / device time | Host's CPU seconds per image |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for size in [(640, 480), (4000, 3000)]:
            root, images = write_dataset(Path(directory, str(size[0])), size, sources), sources * variants
            for name, create_generator in GENERATORS.items():
                device, options = Device(seconds), {"expansion": variants + 1, "val_fraction": 0}
                SyntheticCocoDataModule(root, create_generator(device), pool_dir=f"{root}-pool", **options).generate()
                wall, cpu = np.subtract((time.perf_counter(), time.process_time()), device.start_times) / images
                print(f"| {name} | {size[0]}x{size[1]} | {wall / seconds:.2f} | {cpu:.3f} |", flush=True)


if __name__ == "__main__":
    auto_cli(print_table)
