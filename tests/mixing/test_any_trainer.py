"""`train_dataset()` outside Lightning."""

import sys
from collections import Counter

import numpy as np
import pytest
import torch
from shapes import assert_labels_match_pixels, write_shapes
from support import Noise, create_noise_data, fit, get_synthetic_hashes, hash_pixels, load_first_epoch, summarize_batch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.ops import box_area
from torchvision.tv_tensors import BoundingBoxes

from lightning_synth import BOBFewShotDataModule, ClassicAugmentation, SynthError, SyntheticCocoDataModule
from lightning_synth.tasks import DetectionTask

START_METHOD = "fork" if sys.platform == "linux" else None  # The others import torch again in each worker.


def collate_lists(examples):
    return tuple(map(list, zip(*examples, strict=True)))


def read_samples(loader):
    return [sample for batch in loader for sample in summarize_batch(batch)]


@pytest.mark.parametrize("uses_train_dataset", [True, False], ids=["train_dataset", "the loader's dataset"])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_one_pass_has_the_samples_of_one_epoch(scenes, uses_train_dataset, num_workers):
    data = create_noise_data(scenes, num_workers=num_workers)
    dataset = data.train_dataset() if uses_train_dataset else data.train_dataloader().dataset
    context = START_METHOD if num_workers else None
    samples = read_samples(
        DataLoader(
            dataset, 5, shuffle=True, num_workers=num_workers, collate_fn=collate_lists, multiprocessing_context=context
        )
    )
    assert sorted(samples) == sorted(load_first_epoch(create_noise_data(scenes)))
    assert len(get_synthetic_hashes(samples)) == 24


def test_each_pass_has_the_ratio_and_every_sample_appears(scenes):
    loader = DataLoader(create_noise_data(scenes, synthetic_ratio=0.25).train_dataset(), 6, collate_fn=collate_lists)
    passes = [read_samples(loader) for _ in range(25)]
    assert {(len(samples), len(get_synthetic_hashes(samples))) for samples in passes} == {(36, 9)}
    assert len({sample for samples in passes for sample in samples}) == 36


def test_persistent_workers_of_a_custom_loop_see_refreshes(scenes):
    records = create_noise_data(scenes).splits["train"]
    custom_dataset = [
        (r.load(), {"boxes": torch.from_numpy(r.boxes), "labels": torch.from_numpy(r.labels + 1)}) for r in records
    ]
    data = create_noise_data(custom_dataset, class_names=create_noise_data(scenes).class_names, val_fraction=0)
    dataset, model = data.train_dataset(), DetectionTask(10, "tiny").detector
    loader = DataLoader(
        dataset,
        12,
        shuffle=True,
        num_workers=1,
        multiprocessing_context=START_METHOD,
        persistent_workers=True,
        collate_fn=collate_lists,
    )
    optimizer, received, losses = torch.optim.AdamW(model.parameters(), 1e-3), [], []
    for _ in range(3):
        received.append(set())
        for batch in loader:
            loss = sum(model(*batch).values())
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            received[-1] |= get_synthetic_hashes(summarize_batch(batch))
            losses.append(loss.item())
        dataset.refresh(0.25)
    assert [len(hashes) for hashes in received] == [24] * 3
    assert (len(received[1] - received[0]), len(received[2] - received[0])) == (6, 12)
    assert losses[-1] < losses[0]


def test_hugging_face_trainer_trains_with_a_refresh_between_epochs(boots):
    from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainerCallback, TrainingArguments

    options = {"images_per_class": 4, "synthetic_ratio": None, "return_origin": True}
    dataset = BOBFewShotDataModule(boots, Noise(), train_transform=transforms.ToTensor(), **options).train_dataset()
    received = []

    def collate(examples):
        images, labels, is_synthetic = torch.utils.data.default_collate(examples)
        received.extend(zip(map(hash_pixels, images), is_synthetic.tolist(), strict=True))
        return {"pixel_values": images, "labels": labels}

    class Refresh(TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            dataset.refresh(0.5)

    model = ResNetForImageClassification(ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=6))
    arguments = TrainingArguments("out", num_train_epochs=2, use_cpu=True, save_strategy="no", report_to="none")
    Trainer(model, arguments, collate, dataset, callbacks=[Refresh()]).train()
    assert Counter(flag for _, flag in received) == {False: 2 * 18, True: 2 * 24}
    assert Counter(flag for _, flag in set(received)) == {False: 18, True: 24 + 12}


def test_online_dataset_generates_new_images_and_raises_in_workers(scenes):
    dataset = create_noise_data(scenes, mode="online").train_dataset()
    first, second = (
        get_synthetic_hashes(read_samples(DataLoader(dataset, 6, collate_fn=collate_lists))) for _ in range(2)
    )
    assert len(first | second) == 48
    with pytest.raises(SynthError, match="num_workers=0"):
        read_samples(
            DataLoader(dataset, 6, num_workers=1, multiprocessing_context=START_METHOD, collate_fn=collate_lists)
        )


@pytest.mark.parametrize("ratio", [None, 0, 0.5])
def test_empty_images_keep_their_fraction(tmp_path, ratio):
    data = create_noise_data(write_shapes(tmp_path, images=9, empty=3), synthetic_ratio=ratio)
    for batches in (data.train_dataloader(), DataLoader(data.train_dataset(), 6, collate_fn=collate_lists)):
        targets = [target for _, targets in batches for target in targets]
        assert (len(targets), sum(not len(target["boxes"]) for target in targets)) == (36, 9)
        assert sum(target["is_synthetic"] for target in targets) == (18 if ratio is None else 36 * ratio)


def create_v1_transform():
    return transforms.Compose(
        [transforms.RandomResizedCrop(24), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
    )


def create_timm_transform():
    from timm.data import create_transform

    return create_transform(24, is_training=True, auto_augment="rand-m9", re_prob=0.5)


@pytest.mark.parametrize("factory", [create_v1_transform, create_timm_transform])
def test_pil_transforms_work_and_follow_the_seed(boots, factory):
    def load_images(num_workers):
        data = BOBFewShotDataModule(
            boots, Noise(), images_per_class=1, train_transform=factory(), num_workers=num_workers
        )
        return torch.cat([batch[0] for batch in data.train_dataloader()])

    expected = load_images(0)
    assert (expected.shape, expected.min() < -1) == ((24, 3, 24, 24), True)
    assert torch.equal(expected, load_images(1))


@pytest.mark.parametrize("name", ["train_transform", "eval_transform"])
def test_failing_transform_raises_before_generation(scenes, name):
    data = create_noise_data(scenes, **{name: create_v1_transform()})
    with pytest.raises(SynthError, match=rf"`{name}` fails on .*\.png.*\(image, target\)"):
        fit(data, max_epochs=1)
    assert not data.generator.loads


def test_default_transform_varies_scale_and_preserves_hues_boxes_and_masks(tmp_path):
    dataset = SyntheticCocoDataModule(write_shapes(tmp_path), expansion=1, masks=True, first_label=0).train_dataset()
    torch.manual_seed(0)
    widths = []
    for image, target in (dataset[0] for _ in range(40)):
        is_unclipped = ((target["boxes"] > 0) & (target["boxes"] < torch.tensor([120, 80] * 2))).all()
        if is_unclipped and len(target["boxes"]) == 2:
            pixels = image - image.amin(0)
            assert_labels_match_pixels(pixels / pixels.max() * 0.8, target["boxes"], target["labels"], slack=2)
            widths.append(float(target["boxes"][0, 2] - target["boxes"][0, 0]))
        for mask, label in zip(target["masks"].bool(), target["labels"], strict=True):
            assert image[:, mask].mean(1).argmax() == label
    assert max(widths) > 1.4 * min(widths)


def test_default_transform_drops_barely_visible_boxes():
    boxes = torch.tensor([[x, y, x + 10, y + 10] for x in range(0, 100, 13) for y in range(0, 100, 13)]).clamp(
        max=100.0
    )
    target = {"boxes": BoundingBoxes(boxes, format="XYXY", canvas_size=(100, 100)), "labels": torch.arange(len(boxes))}
    torch.manual_seed(0)
    for _ in range(20):
        _, transformed = ClassicAugmentation(scale=(1.3, 1.3))(torch.zeros(3, 100, 100, dtype=torch.uint8), target)
        assert 9 < len(transformed["boxes"]) < len(boxes)
        assert (box_area(transformed["boxes"]) / (1.3**2 * box_area(boxes[transformed["labels"]]))).min() > 0.199


def test_pil_function_that_accepts_tensors_receives_pil_images(boots):
    def to_tensor(image):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    data = BOBFewShotDataModule(boots, images_per_class=0, train_transform=to_tensor)
    assert data.train_dataset()[0][0].shape == (3, 32, 32)
