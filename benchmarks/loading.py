"""Loading, start-up and import speed, each compared with a peer library in the same run.

python benchmarks/loading.py --json
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any, Literal

import diskcache
import msgspec
import numpy as np
import psutil
import torch
from jsonargparse import auto_cli
from PIL import ExifTags, Image, ImageChops
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import datasets
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule, Generator, Request, Sample, SyntheticCocoDataModule
from lightning_synth.data.images import read_upright_size

Section = Literal["throughput", "large", "paste", "start", "imports"]

REAL_IMAGES = Path(__file__).parents[2] / "shared/data/tiny_coco/train2017"
BATCH_SIZE = 8
CLASS_COUNT = 80
LARGE_SIZE, MAX_SIZE = (4032, 3024), 640
POLYGON_POINTS = 28  # with 860,000 boxes this gives the 470 MB of COCO's instances_train2017.json
IMPORTS = {
    "import_lightning": ["-c", "import lightning"],
    "import_package": ["-c", "import lightning_synth"],
    "help": ["-m", "lightning_synth", "--help"],
    "import_datamodule": ["-c", "from lightning_synth import SyntheticCocoDataModule"],
    "fit_help": ["-m", "lightning_synth", "fit", "--help"],
}
# Each is the imports of a new process, and the expression that is then timed.
PYCOCOTOOLS = "from pycocotools.coco import COCO", "COCO(root + '/annotations/instances_train.json')"
FIRST_BATCH = (
    "from loading import create_detection_data as create",
    "next(iter(create(root, expansion={}).train_dataloader()))",
)
TIMING_SCRIPT = """
import os, sys, time
root = sys.argv[1]
{}
clock, cpu = time.perf_counter(), time.process_time()
result = {}
peak = [line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')][0]
print(time.perf_counter() - clock, time.process_time() - cpu, time.time(), int(peak) / 1024, flush=True)
os._exit(0)
"""


class ShiftGenerator(Generator):
    """Shifts the source off JPEG's block grid, so that a synthetic image has a real one's detail and decoding cost."""

    def recipe(self) -> dict[str, Any]:
        return {}

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        records = [request.source.record for request in requests]
        return [Sample(ImageChops.offset(record.load(), 3 + 16 * record.image_id, 3)) for record in records]


def main(
    parts: tuple[Section, ...] = ("throughput", "large", "paste", "start", "imports"),
    photos: int = 200,
    large_photos: int = 16,
    workers: tuple[int, ...] = (0, 2),
    images: int = 118_000,
    boxes: int = 860_000,
    expansion: int = 2,
    rounds: int = 3,
    memory_samples: int = 20_000,
    as_json: bool = False,
) -> None:
    """Each metric is the median over rounds in which the compared implementations alternate. It needs Linux.

    Args:
        parts: What to measure.
        photos: Real images in the throughput runs.
        large_photos: Real images in the runs at 12 megapixels.
        workers: The loader processes to measure throughput with.
        images: Training images in the large data set. A tenth of it is measured too.
        boxes: The number of boxes in it.
        expansion: The `expansion` of every pool.
        rounds: The number of runs of each implementation. Throughput takes twice as many.
        memory_samples: For how many samples of the large data set a worker's memory is measured. 0 is one epoch.
        as_json: End with the metrics as one line of JSON. Also spelled `--json`.
    """
    torch.set_num_threads(1)
    metrics: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as directory:
        os.environ["LIGHTNING_SYNTH_CACHE"] = f"{directory}/cache"
        sections = {
            "throughput": lambda: measure_throughput(Path(directory), photos, workers, expansion, 2 * rounds),
            "large": lambda: measure_large_images(Path(directory), large_photos, workers, rounds),
            "paste": lambda: measure_paste(Path(directory), workers, 2 * rounds),
            "start": lambda: measure_startup(Path(directory), images, boxes, expansion, rounds, memory_samples),
            "imports": lambda: measure_imports(rounds),
        }
        for section in parts:
            for name, value in sections[section]().items():
                metrics[name] = round(value, 3)
                print(f"{name:48}{value:12,.2f}", flush=True)
    if as_json:
        print(json.dumps(metrics))


def measure_throughput(
    directory: Path, count: int, workers: Sequence[int], expansion: int, rounds: int
) -> dict[str, float]:
    """Images per second, over epochs of one length. Both sides transform uint8 tensors and give float32."""
    root, class_root = directory / "coco", directory / "classes"
    write_coco(root, "train", list_source_images(), count, round(7.3 * count))
    for index, file in enumerate(sorted((root / "train").iterdir())):
        (class_root / f"class{index % 10}").mkdir(parents=True, exist_ok=True)
        shutil.copy(file, class_root / f"class{index % 10}")
    flip = v2.RandomHorizontalFlip()
    crop = v2.Compose([v2.RandomResizedCrop(224, scale=(0.6, 1)), flip])
    flipped, cropped = (
        v2.Compose([v2.ToImage(), step, v2.ToDtype(torch.float32, scale=True)]) for step in (flip, crop)
    )
    coco = datasets.CocoDetection(root / "train", root / "annotations/instances_train.json", transforms=flipped)

    metrics = {}
    for worker_count in workers:
        create_peer_loader = partial(create_loader, workers=worker_count)
        few_shot = BOBFewShotDataModule(
            class_root,
            ShiftGenerator(),
            images_per_class=count * (expansion - 1) // 10,
            synthetic_ratio=None,
            train_transform=crop,
            **get_shared_settings(root, worker_count),
        )
        loader_pairs: dict[str, tuple[DataLoader, DataLoader]] = {
            "coco_detection": (
                create_detection_data(root, worker_count, expansion=expansion, train_transform=flip).train_dataloader(),
                create_peer_loader(
                    ConcatDataset([datasets.wrap_dataset_for_transforms_v2(coco)] * expansion),
                    collate_fn=collate_tuples,
                ),
            ),
            "image_folder": (
                few_shot.train_dataloader(),
                create_peer_loader(ConcatDataset([datasets.ImageFolder(class_root, cropped)] * expansion)),
            ),
        }
        for peer, loaders in loader_pairs.items():
            results = run_interleaved([partial(measure_rates, loader) for loader in loaders], rounds + 1)
            library_rates, peer_rates = np.transpose(results[1:], (1, 0, 2))  # Round 1 starts the workers.
            metrics |= compute_ratios(f"{peer}_workers_{worker_count}", library_rates, peer_rates)
    return metrics


def measure_large_images(directory: Path, count: int, workers: Sequence[int], rounds: int) -> dict[str, float]:
    """Images per second from 12-megapixel JPEGs at `max_size=640`, against the faster of torchvision's two resizes.

    With synthetic images the peer reads an export, so that both sides decode the same files. The first epoch
    starts from an empty cache.
    """
    flip, as_float = v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)
    resize = v2.Resize(None, max_size=MAX_SIZE)
    transforms = [v2.Compose([*steps, flip, as_float]) for steps in [(resize, v2.ToImage()), (v2.ToImage(), resize)]]
    for name, orientation in {"plain": 1, "turned": 6}.items():
        write_coco(directory / name, "train", [write_large_image(directory, orientation)], count, round(7.3 * count))
    create_detection_data(directory / "plain", expansion=2).export(directory / "mixed")
    cases = {  # The DataModule's root and settings, and the peer's images.
        "real": ("plain", {"expansion": 1}, "plain/train"),
        "turned": ("turned", {"expansion": 1}, "plain/train"),  # The peer ignores EXIF.
        "masks": ("plain", {"expansion": 1, "masks": True}, "plain/train"),
        "mixed": ("plain", {"expansion": 2}, "mixed/images/train"),
    }

    def measure_first_epoch(loader: DataLoader) -> np.ndarray:
        diskcache.Cache(os.environ["LIGHTNING_SYNTH_CACHE"]).clear()
        return measure_rates(loader)

    metrics = {}
    for worker_count, (case, (library_root, settings, peers)) in product(workers, cases.items()):
        loaders = [
            create_detection_data(
                directory / library_root, worker_count, max_size=MAX_SIZE, train_transform=flip, **settings
            ).train_dataloader()
        ]
        keys = ["boxes", "labels", *["masks"] * (case == "masks")]
        labels = directory / Path(peers).parts[0] / "annotations/instances_train.json"
        for transform in transforms:
            coco = datasets.CocoDetection(directory / peers, labels, transforms=transform)
            loaders.append(
                create_loader(datasets.wrap_dataset_for_transforms_v2(coco, keys), worker_count, collate_tuples)
            )
        functions = [partial(measure_first_epoch, loaders[0]), *(partial(measure_rates, loader) for loader in loaders)]
        warm_up_rounds = int(worker_count > 0)  # To start the workers.
        results = np.array(run_interleaved(functions, warm_up_rounds + rounds)[warm_up_rounds:])
        for column, epoch in enumerate(["first", "later"]):
            metrics |= compute_ratios(
                f"large_{case}_{epoch}_workers_{worker_count}", results[:, column], results[:, 2:].max(1)
            )
    return metrics


def compute_ratios(name: str, library_rates: np.ndarray, peer_rates: np.ndarray) -> dict[str, float]:
    """Summarize each side's `measure_rates` over all rounds."""
    ratio, cpu_ratio = np.median(library_rates / peer_rates, 0)
    return {
        f"{name}_ours_per_second": np.median(library_rates[:, 0]),
        f"{name}_peer_per_second": np.median(peer_rates[:, 0]),
        f"{name}_ratio": ratio,
        f"{name}_cpu_ratio": cpu_ratio,
    }


def measure_paste(directory: Path, workers: Sequence[int], rounds: int) -> dict[str, float]:
    """The rate with pasting over the rate without it, on COCO's images with their objects and masks."""
    if not REAL_IMAGES.is_dir():
        return {}
    metrics = {}
    transforms = {"default": None, "flip": v2.RandomHorizontalFlip()}
    for worker_count, (name, transform) in product(workers, transforms.items()):
        settings = get_shared_settings(directory / "paste", worker_count)
        settings |= {"expansion": 1, "train_transform": transform}
        loaders = [
            SyntheticCocoDataModule(REAL_IMAGES.parent, paste=is_enabled, **settings).train_dataloader()
            for is_enabled in (True, False)
        ]
        epochs = [
            lambda loader=loader: measure_rates(batch for _ in range(4) for batch in loader) for loader in loaders
        ]
        pasting, plain = np.transpose(run_interleaved(epochs, rounds + 1)[1:], (1, 0, 2))  # Round 1 caches the objects.
        metrics[f"paste_{name}_workers_{worker_count}_per_second"] = np.median(pasting[:, 0])
        metrics[f"paste_{name}_workers_{worker_count}_ratio"] = np.median(pasting[:, 0] / plain[:, 0])
    return metrics


def measure_startup(
    directory: Path, images: int, boxes: int, expansion: int, rounds: int, memory_samples: int
) -> dict[str, float]:
    """A new process's time to its first batch, with and without its imports, and the workers' memory use."""
    tenth, whole = directory / "tenth", directory / "whole"
    library = FIRST_BATCH[0], FIRST_BATCH[1].format(expansion)
    write_large_dataset(tenth, images // 10, boxes // 10, expansion)
    write_large_dataset(whole, images, boxes, expansion)
    functions = [
        partial(time_in_subprocess, *entry) for entry in [(whole, library), (whole, PYCOCOTOOLS), (tenth, library)]
    ]
    full, peer, small = np.median(run_interleaved(functions, rounds), 0)
    idle = time_in_subprocess(whole, (library[0], "None"))
    metrics = {"annotation_file_mb": (whole / "annotations/instances_train.json").stat().st_size / 1e6}
    for column, name in enumerate(["seconds", "cpu_seconds", "seconds_with_imports", "peak_mb"]):
        metrics |= {f"start_{name}": full[column], f"pycocotools_{name}": peer[column]}
        metrics[f"start_{name}_ratio"] = full[column] / peer[column]
    metrics["tenfold_data_time_ratio"] = full[0] / small[0]
    metrics["tenfold_data_memory_ratio"] = (full[3] - idle[3]) / (small[3] - idle[3])
    call = f"loading.measure_worker_memory({str(whole)!r}, {expansion}, {memory_samples})"
    script = f"import json, loading; print(json.dumps({call}))"
    return metrics | json.loads(run_script(script))


def measure_worker_memory(root: str, expansion: int, samples: int) -> dict[str, float]:
    """Return for each quarter of the run the USS of one of two workers, and the PSS of all three processes."""
    loader = create_detection_data(root, 2, expansion=expansion).train_dataloader()
    batches, trainer = iter(loader), psutil.Process()
    sizes = []
    for index, _ in enumerate(islice(batches, samples // BATCH_SIZE or None)):
        if index % 50 == 0:
            usage = [process.memory_full_info() for process in [trainer, *trainer.children()]]
            sizes.append([usage[-1].uss, sum(process.pss for process in usage)])
    quarters = [np.median(quarter, 0) / 2**20 for quarter in np.array_split(sizes, 4)]
    return {
        f"{name}_mb_quarter_{index}": quarter[column]
        for column, name in enumerate(["worker", "all_processes"])
        for index, quarter in enumerate(quarters, 1)
    }


def measure_imports(rounds: int) -> dict[str, float]:
    def time_command(arguments: list[str]) -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - started

    base, *others = np.median(
        run_interleaved([partial(time_command, arguments) for arguments in IMPORTS.values()], rounds), 0
    )
    ratios = {f"{name}_ratio": value / base for name, value in zip(list(IMPORTS)[1:], others, strict=True)}
    return {"import_lightning_seconds": base} | ratios


def run_interleaved(functions: Sequence[Callable[[], Any]], rounds: int) -> list[list[Any]]:
    return [[function() for function in functions] for _ in range(rounds)]


def measure_rates(loader: Iterable) -> np.ndarray:
    """Return images per second, and images per CPU second of this process and its workers."""

    def read_clocks() -> np.ndarray:
        workers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
        return np.array([time.perf_counter(), time.process_time() + workers])

    started = read_clocks()
    return sum(len(images) for images, _ in loader) / (read_clocks() - started)


def time_in_subprocess(root: Path, code: tuple[str, str]) -> list[float]:
    """Return the expression's seconds and CPU seconds, seconds since the launch, and peak megabytes."""
    launched = time.time()
    seconds, cpu, ended, peak = map(float, run_script(TIMING_SCRIPT.format(*code), str(root)).split())
    return [seconds, cpu, ended - launched, peak]


def run_script(code: str, *arguments: str) -> bytes:
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.check_output(command, cwd=Path(__file__).parent).splitlines()[-1]


def create_loader(dataset: Any, workers: int, collate_fn: Callable | None = None) -> DataLoader:
    """The workers are forked, as the DataModules' are. With forkserver, `measure_rates` would miss their CPU time."""
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    return DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=workers, collate_fn=collate_fn, **options)


def collate_tuples(examples: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(zip(*examples, strict=True))


def get_shared_settings(root: str | Path, workers: int) -> dict[str, Any]:
    return {"pool_dir": f"{root}_pool", "batch_size": BATCH_SIZE, "num_workers": workers, "val_fraction": 0}


def create_detection_data(root: str | Path, workers: int = 0, **options: Any) -> SyntheticCocoDataModule:
    return SyntheticCocoDataModule(root, ShiftGenerator(), **get_shared_settings(root, workers), **options)


def list_source_images() -> list[Path]:
    if REAL_IMAGES.is_dir():
        return sorted(REAL_IMAGES.glob("*.jpg"))
    print("No real images were found, so generated ones are used.")
    file, rng = Path(os.environ["LIGHTNING_SYNTH_CACHE"]).with_name("source.jpg"), np.random.default_rng(0)
    Image.fromarray(rng.integers(256, size=(96, 128, 3), dtype=np.uint8)).resize((640, 480)).save(file, quality=95)
    return [file]


def write_large_image(directory: Path, orientation: int) -> Path:
    """Write a mosaic of small images, which has the detail and the 3 MB size of a phone camera's JPEG."""
    image, tile, files = (
        Image.new("RGB", LARGE_SIZE),
        (LARGE_SIZE[0] // 6, LARGE_SIZE[1] // 6),
        cycle(list_source_images()),
    )
    for column, row in product(range(6), repeat=2):
        image.paste(Image.open(next(files)).resize(tile), (column * tile[0], row * tile[1]))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(file := directory / f"large{orientation}.jpg", quality=92, exif=exif)
    return file


def write_large_dataset(root: Path, images: int, boxes: int, expansion: int) -> None:
    """Write a data set and its full pool, with a file for every image. They are nearly blank, to save disk space."""
    # The squares differ, so that validation images are not near-duplicates of training images.
    for split, divisor, square in (("train", 1, (0, 0, 64, 64)), ("val", 24, (256, 128, 448, 320))):
        plain, image = root.with_suffix(".jpg"), Image.new("RGB", (640, 480), "gray")
        image.paste("white", square)
        image.save(plain, optimize=True)
        write_coco(root, split, [plain], images // divisor, boxes // divisor)

    synthetic_set = create_detection_data(root, expansion=expansion).synthetic_set
    assert synthetic_set
    first, *others = synthetic_set.get_initial_positions()
    synthetic_set.generate_source_ordinals([first])
    sample = {path.suffix: path.read_bytes() for path in synthetic_set.pool.directory.glob("samples/*/*")}
    for shard in range(256):
        (synthetic_set.pool.directory / f"samples/{shard:02x}").mkdir(exist_ok=True)
    for variant in synthetic_set.find_candidates(others):
        for suffix in (".jpg", ".json"):
            Path(synthetic_set.pool.get_sample_stem(variant) + suffix).write_bytes(sample[suffix])


def write_coco(root: Path, split: str, files: Sequence[Path], images: int, boxes: int) -> None:
    """Write distinct copies of `files`, with random boxes and an inscribed polygon for each."""
    rng, entries = np.random.default_rng(0), []
    (root / split).mkdir(parents=True)
    (root / "annotations").mkdir(exist_ok=True)
    originals = [(file.read_bytes(), read_upright_size(file)) for file in files]
    for index, (data, (width, height)) in enumerate(islice(cycle(originals), images)):
        comment = b"\xff\xfe\x00\x12" + f"{split}{index}".encode().ljust(16)
        name = f"{index:012}.jpg"
        (root / split / name).write_bytes(data[:2] + comment + data[2:])
        urls = {f"{site}_url": f"http://{site}.invalid/{split}2017/{name}" for site in ("coco", "flickr")}
        entries.append({"id": index, "file_name": name, "width": width, "height": height, "license": 1} | urls)

    image_ids = rng.permutation(np.arange(boxes) % images)
    frames = np.array([(entry["width"], entry["height"]) for entry in entries])[image_ids]
    corners, sides = rng.uniform(0, 0.5, (boxes, 2)) * frames, rng.uniform(0.05, 0.45, (boxes, 2)) * frames
    angles = np.linspace(0, 2 * np.pi, POLYGON_POINTS, endpoint=False)
    ellipse = (1 + np.stack([np.cos(angles), np.sin(angles)], 1)) / 2
    polygons = (corners[:, None] + sides[:, None] * ellipse).round(2).reshape(boxes, 1, -1)
    columns = image_ids.tolist(), np.hstack([corners, sides]).round(2), sides.prod(1).tolist(), polygons
    objects = [
        msgspec.Raw(
            msgspec.json.encode(
                {"segmentation": polygon.tolist(), "area": area, "iscrowd": 0, "image_id": image_id}
                | {"bbox": box.tolist(), "category_id": 1 + index % CLASS_COUNT, "id": 1 + index}
            )
        )
        for index, (image_id, box, area, polygon) in enumerate(zip(*columns, strict=True))
    ]
    categories = [{"id": 1 + index, "name": f"class {index}"} for index in range(CLASS_COUNT)]
    document = {"info": {}, "images": entries, "annotations": objects, "categories": categories}
    (root / f"annotations/instances_{split}.json").write_bytes(msgspec.json.encode(document))


if __name__ == "__main__":
    auto_cli(main, args=["--as_json=true" if word == "--json" else word for word in sys.argv[1:]], as_positional=False)
