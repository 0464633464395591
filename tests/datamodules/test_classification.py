from collections import Counter

import pytest
import torch
from support import Noise, load_first_epoch
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule, SynthError, miniature


def create_few_shot_data(root, **options):
    return BOBFewShotDataModule(root, Noise(), **{"images_per_class": 4, "image_size": 32} | options)


@pytest.fixture
def unsplit_root(tmp_path):
    return miniature.write_classes(tmp_path / "all", train=20, val=0) / "train"


def test_batches_are_half_synthetic_and_include_origin_on_request(boots):
    images, labels = next(iter(create_few_shot_data(boots, image_size=24).train_dataloader()))
    assert (images.shape, images.dtype, labels.dtype) == ((8, 3, 24, 24), torch.float32, torch.int64)
    for _, _, is_synthetic in list(create_few_shot_data(boots, return_origin=True).train_dataloader())[:-1]:
        assert is_synthetic.sum() == 4


def test_imbalance_and_top_up_set_class_counts(unsplit_root):
    data = create_few_shot_data(
        unsplit_root, imbalance=10, val_fraction=0, top_up=True, images_per_class=15, synthetic_ratio=None
    )
    assert data.class_counts == [20, 11, 6, 3, 2, 1]
    data.return_origin = True
    assert Counter(label for _, _, label in load_first_epoch(data)) == {0: 20, 1: 15, 2: 15, 3: 15, 4: 15, 5: 15}


@pytest.mark.parametrize(
    "transform", [None, v2.PILToTensor(), v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True)])]
)
def test_torch_dataset_is_accepted_as_root(boots, transform):
    train, val = (ImageFolder(boots / split, transform) for split in ("train", "val"))
    data = create_few_shot_data(
        Subset(train, range(18)), shots=2, val_dataset=val, return_origin=True, synthetic_ratio=None
    )
    assert data.class_names == train.classes
    assert Counter(label for _, _, label in load_first_epoch(data)) == dict.fromkeys(range(6), 6)
    image, label, _ = data.val_dataloader().dataset[5]
    assert torch.allclose(image, v2.functional.to_image(val.loader(val.samples[5][0])) / 255, atol=1 / 255)
    assert label == 2


def test_dataset_requires_class_names_for_all_labels(boots):
    pairs = list(ImageFolder(boots / "train"))
    with pytest.raises(SynthError, match="class_names"):
        create_few_shot_data(pairs).prepare_data()
    with pytest.raises(SynthError, match="Item 6 of the train Dataset has the label 2"):
        create_few_shot_data(pairs, class_names=["a", "b"]).prepare_data()


def test_albumentations_transform_is_applied(boots):
    A = pytest.importorskip("albumentations")
    images, _ = next(
        iter(create_few_shot_data(boots, train_transform=A.Compose([A.Resize(20, 24)])).train_dataloader())
    )
    assert images.shape == (8, 3, 20, 24)
    assert 0.5 < images.max() <= 1


def test_export_writes_real_and_synthetic_images_to_class_directories(boots, tmp_path):
    create_few_shot_data(boots, shots=2).export(tmp_path / "out")
    assert Counter(ImageFolder(tmp_path / "out/train").targets) == dict.fromkeys(range(6), 6)
    assert len(ImageFolder(tmp_path / "out/val")) == 12
