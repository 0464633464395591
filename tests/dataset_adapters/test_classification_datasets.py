import pickle
import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import Noise, list_pool_images
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, random_split
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder, wrap_dataset_for_transforms_v2
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule, SynthError
from lightning_synth.data.datasets import randomness, read_dataset_objects
from lightning_synth.pool import Hashes

NAMES = ["ant", "bee", "cow"]


def create_image(index):
    return Image.fromarray(np.random.RandomState(index).randint(256, size=(20, 24, 3), dtype=np.uint8))


@pytest.fixture
def root():
    for index in range(30):
        Path("images", NAMES[index // 10]).mkdir(parents=True, exist_ok=True)
        create_image(index).save(f"images/{NAMES[index // 10]}/{index:02}.png")
    return Path("images")


def read_catalog(train, val=None, class_names=None):
    return read_dataset_objects({"train": train, "val": val, "test": None}, "classification", class_names)


def get_label_names(catalog, split="train"):
    return [catalog.class_names[record.label] for record in catalog.splits[split]]


def load_pixels(records):
    return [record.load().tobytes() for record in records]


def create_data_module(root, **options):
    return BOBFewShotDataModule(root, Noise(), **{"images_per_class": 1, "shots": 2, "image_size": 16} | options)


def generate_split_and_keys(root, **options):
    """Return the split, the pool's name and the sample keys."""
    data = create_data_module(root, **options)
    data.generate()
    split = {name: sorted(record.image_id for record in data.splits[name]) for name in ("train", "val")}
    return split, data.synthetic_set.pool.directory.name, [path.stem for path in list_pool_images()]


class NoiseDataset(Dataset):
    classes = NAMES

    def __init__(self, augment=None):
        self.labels, self.operation, self.read_count = [index // 10 for index in range(30)], augment, 0

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.read_count += 1
        image = np.array(create_image(index))
        return self.operation(image).copy() if self.operation else image, self.labels[index]


class CountingLoader:
    count = 0

    def __call__(self, path):
        self.count += 1
        return pil_loader(path)


# The split, pool name and sample keys that the first release produced for these images.
RELEASED = {
    "plain": (
        {"train": [1, 3, 11, 15, 22, 24], "val": [4, 6, 12, 26, 28]},
        "noise-9850663b7633b930",
        [
            "b42b9cf4ea48fa506463b461a72085ea-0",
            "b477b5a6f8273bc41ab67584addb0bc3-0",
            "edae553ab8dc758d02f42e6349a558b2-0",
        ],
    ),
    "resized": (
        {"train": [1, 9, 14, 19, 22, 29], "val": [5, 10, 25, 26, 27]},
        "noise-0f7a7b4487b9b1f7",
        [
            "33dc290911781c98e143dc08aea0f20a-0",
            "498bf298703242eb62de45a50be67f15-0",
            "9531205fbbcaf8227f00ac4bb06732f4-0",
        ],
    ),
    "flipped": (
        {"train": [7, 9, 11, 17, 24, 28], "val": [0, 2, 6, 15, 16, 29]},
        "noise-6bb7ecb9d622b3f5",
        [
            "02521435566b502debc8ceb8d55734cd-0",
            "4751d6d37a7df4d62cbd364866b3383c-0",
            "ef38a752d467d3a30bd2764598ca64e3-0",
        ],
    ),
}


@pytest.mark.parametrize(
    ("transform", "variant"),
    [
        (None, "plain"),
        (v1.ToTensor(), "plain"),
        (v2.Compose([v2.Resize(12), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]), "resized"),
        (v1.RandomHorizontalFlip(p=1), "flipped"),
    ],
)
def test_split_and_pool_keys_match_the_first_release(root, transform, variant):
    for _ in range(2):  # The second run uses cached hashes.
        assert generate_split_and_keys(ImageFolder(root, transform)) == RELEASED[variant]


def test_roboflow_names_affect_the_split_only_with_augmented_versions(root):
    for file in list(root.rglob("*.png")):
        file.rename(file.with_name(f"{file.stem}_png.rf.a.png"))
    assert generate_split_and_keys(ImageFolder(root)) == RELEASED["plain"]
    for index, file in enumerate(list(root.rglob("*.png"))):
        create_image(100 + index).save(str(file).replace(".rf.a", ".rf.b"))
    splits = create_data_module(ImageFolder(root), shots=None).splits
    train, val = ({record.file.name[:2] for record in splits[name]} for name in ("train", "val"))
    assert val
    assert not train & val


def create_albumentations_transform():
    A = pytest.importorskip("albumentations")
    augment = A.Compose([A.HorizontalFlip(), A.RandomCrop(10, 10)])
    return lambda image: augment(image=np.array(image))["image"]


@pytest.mark.parametrize(
    "create_transform",
    [
        v1.RandomHorizontalFlip,
        lambda: v2.Compose([v2.RandomResizedCrop(8), v2.RandomGrayscale(0.01), v2.PILToTensor()]),
        lambda: lambda image: image.rotate(random.choice([0, 180])),
        lambda: lambda image: image.rotate(np.random.default_rng().integers(360)),
        create_albumentations_transform,
    ],
)
def test_random_transforms_are_skipped(root, create_transform):
    dataset = ImageFolder(root, transform := create_transform())
    with pytest.warns(UserWarning, match="train_transform"):
        assert generate_split_and_keys(dataset) == RELEASED["plain"]
    assert dataset.transform is transform


def create_transform_with_generator():
    rng = np.random.default_rng()
    return lambda image: np.roll(image, rng.integers(20), 0)


@pytest.mark.parametrize(
    "create_transform",
    [
        lambda: lambda image: np.roll(image, random.randrange(20), 0),
        lambda: lambda image: np.roll(image, np.random.randint(20), 0),
        lambda: lambda image: np.roll(image, torch.randint(20, ()).item(), 0),
        create_transform_with_generator,
        create_albumentations_transform,
    ],
)
def test_other_randomness_is_seeded_without_changing_global_state(create_transform):
    runs = []
    for seed in (1, 2):
        random_values = []
        for should_read in (False, True):
            random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
            if should_read:
                runs.append(load_pixels(read_catalog(NoiseDataset(create_transform())).splits["train"]))
            random_values.append((random.random(), np.random.rand(), torch.rand(1)))
        assert random_values[0] == random_values[1]
    assert runs[0] == runs[1] != load_pixels(read_catalog(NoiseDataset()).splits["train"])


def test_unseedable_randomness_raises():
    with pytest.raises(SynthError, match="with the same seed"):
        read_catalog(
            NoiseDataset(lambda image: image + np.random.default_rng().integers(9, size=image.shape, dtype=np.uint8))
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("val_transform", [None, v2.CenterCrop(8)])
def test_validation_files_are_removed_from_train_with_any_transforms(root, val_transform):
    shutil.copytree(root, "copies")
    val = Subset(ImageFolder("copies", val_transform), range(0, 30, 2))
    data = create_data_module(ImageFolder(root, v2.RandomResizedCrop(8)), val_dataset=val, shots=None)
    assert sorted(record.image_id for record in data.splits["train"]) == list(range(1, 30, 2))


def test_images_are_decoded_once_and_only_for_hashing(root):
    loader = CountingLoader()
    subsets = random_split(ImageFolder(root, loader=loader), [20, 10], torch.Generator().manual_seed(0))
    catalog = read_catalog(ConcatDataset(subsets))
    assert get_label_names(catalog) == [NAMES[index // 10] for subset in subsets for index in subset.indices]
    assert loader.count <= 3
    first = Hashes(Path("pool")).hash_images(catalog.splits["train"])
    loader.count = 0
    assert Hashes(Path("pool")).hash_images(read_catalog(ConcatDataset(subsets)).splits["train"]) == first
    assert loader.count <= 6


def test_cached_hashes_are_invalidated_by_an_edited_file_or_transform(root):
    def compute_hashes(size):
        return Hashes(Path("pool")).hash_images(
            read_catalog(ImageFolder(root, lambda i: i.resize(size))).splits["train"]
        )

    first = compute_hashes((8, 8))
    create_image(99).save(root / "ant/04.png")
    assert [old != new for old, new in zip(first, compute_hashes((8, 8)), strict=True)] == [n == 4 for n in range(30)]
    assert not set(first) & set(compute_hashes((9, 9)))


def test_targets_avoid_loading_items_but_never_override_their_labels():
    dataset = NoiseDataset()
    dataset.targets = list(dataset.labels)
    assert get_label_names(read_catalog(dataset)) == [name for name in NAMES for _ in range(10)]
    assert dataset.read_count < 12
    dataset.labels[4] = 2
    with pytest.raises(SynthError, match=r"Item 4 .* `targets`"):
        load_pixels(read_catalog(dataset).splits["train"])
    dataset.labels.reverse()
    assert [record.label for record in read_catalog(dataset).splits["train"]] == dataset.labels


def test_subclass_or_target_transform_determines_the_labels(root):
    class Corrected(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, 2 if index == 4 else label

    assert get_label_names(read_catalog(Corrected(root)))[3:6] == ["ant", "cow", "ant"]
    merged = ImageFolder(root, target_transform=lambda label: label // 2)
    for dataset in (merged, wrap_dataset_for_transforms_v2(ImageFolder(root, None, merged.target_transform))):
        assert get_label_names(read_catalog(dataset, class_names=["insect", "mammal"]))[::10] == [
            "insect",
            "insect",
            "mammal",
        ]


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [(None, ["bee", "cow"]), (["cow", "ant", "bee"], ["bee", "cow"]), (list("abc"), ["b", "c"])],
)
def test_datasets_are_matched_by_class_name(root, class_names, expected):
    shutil.copytree(root, "fewer", ignore=shutil.ignore_patterns("ant"))
    catalog = read_catalog(ImageFolder(root), ImageFolder("fewer"), class_names)
    assert get_label_names(catalog, "val")[::10] == get_label_names(catalog)[10::10] == expected


def test_hashes_pickle_and_need_no_writable_pool(root):
    Path("file").touch()
    hashes, records = Hashes(Path("file/pool")), read_catalog(ImageFolder(root)).splits["train"]
    content_hashes = hashes.hash_images(records)
    hashes.save()
    hashes, records = pickle.loads(pickle.dumps((hashes, records)))
    assert hashes.hash_images(records) == content_hashes


class Stream(IterableDataset):
    def __iter__(self):
        yield create_image(0), 0

    def __len__(self):
        return 1


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([(create_image(0), torch.tensor([1, 0, 1]))], "Item 0 .*multi-hot"),
        ([(create_image(0), 0), (create_image(1), 0.5)], "Item 1 .* has 0.5 as a label"),
        ([(create_image(0), {"boxes": [], "labels": []})], "SyntheticCocoDataModule"),
        ([(torch.full((3, 8, 8), -1.0), 0)], "normalized"),
        ([(torch.zeros(8, 8, 3), 0)], r"shape \(8, 8, 3\)"),
        ([("a.jpg", 0)], "'a.jpg' as its image"),
        ([create_image(0)], r"Return `\(image, target\)`"),
        (NoiseDataset(lambda image: 1 / 0), "Item 0 .*ZeroDivisionError"),
        ([], "no labeled item"),
        (Stream(), "map-style"),
        (iter([]), "map-style"),
    ],
)
def test_invalid_dataset_raises_with_the_cause(dataset, message):
    with pytest.raises(SynthError, match=message):
        read_catalog(dataset, class_names=NAMES)


def test_edited_label_file_takes_effect_at_the_next_read():
    class FromFiles(NoiseDataset):
        def __getitem__(self, index):
            return create_image(index), Path(self.root, "labels.txt").read_text()

    dataset = FromFiles()
    dataset.root = "labels"
    Path("labels").mkdir()
    Path("labels/labels.txt").write_text("ant")
    assert set(get_label_names(read_catalog(dataset))) == {"ant"}
    Path("labels/labels.txt").write_text("cow")
    assert set(get_label_names(read_catalog(dataset))) == {"cow"}


def test_exported_synthetic_images_are_marked_as_synthetic(root):
    create_data_module(ImageFolder(root)).export("out")
    records = read_catalog(ImageFolder("out/train")).splits["train"]
    assert (len(records), sum(record.is_synthetic for record in records)) == (9, 3)


def test_items_are_seeded_on_a_system_that_cannot_fork(monkeypatch):
    monkeypatch.delattr("os.register_at_fork")
    with runpy.run_path(randomness.__file__)["use_seed"]([random], 3):
        assert random.random() == random.Random(3).random()
