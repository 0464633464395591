"""Tests on real images, with pretrained models and with full-size architectures that have random weights."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from random_models import save_stable_diffusion
from safetensors.torch import load_file
from support import create_quiet_trainer, fit, list_pool_images

from lightning_synth import BOB, BOBFewShotDataModule, ControlNet, LoRA, ReCon, miniature
from lightning_synth.data import read_dataset
from lightning_synth.data.masks import decode_mask
from lightning_synth.generation import Loader, Workspace
from lightning_synth.perception import load_detector, load_segmenter
from lightning_synth.recon.verification import LabelVerifier
from lightning_synth.tasks import ClassificationTask

DETR, SAM = "facebook/detr-resnet-50", "facebook/sam-vit-base"


@pytest.fixture(scope="module")
def full_size_model(tmp_path_factory):
    return save_stable_diffusion(tmp_path_factory.mktemp("sd15"), full_size=True)


@pytest.fixture
def coco_example(shared_data):
    """A record with a few large objects, and its data set's class names."""
    catalog = read_dataset(shared_data / "tiny_coco")
    candidates = [record for record in catalog.splits["train"] if 2 <= len(record.boxes) <= 4]
    return max(candidates, key=lambda record: record.areas.min()), catalog.class_names


def augment_example(recon, coco_example):
    record, names = coco_example
    labels = [names[label] for label in record.labels]
    return recon.augment(record.load(), record.boxes, labels, caption=record.caption, class_names=names)


@pytest.mark.slow
@torch.no_grad()
def test_pretrained_detr_and_sam_match_coco_annotations(coco_example):
    (record, names), loader = coco_example, Loader(Workspace([]))
    verifier = LabelVerifier(load_detector(DETR, loader), load_segmenter(SAM, loader), names, 0.35)
    assert not verifier.verify([record.load()], [record])[0].false_negatives.any()
    ((masks, _),) = verifier.segment([record.load()], [torch.from_numpy(record.boxes)], [record])
    true_masks = np.array([decode_mask(record, index) for index in range(len(masks))])
    person, teddy_bear = (masks & true_masks).sum((1, 2)) / (masks | true_masks).sum((1, 2))
    assert teddy_bear > 0.9
    assert person > 0.5  # The two boxes overlap heavily.


@pytest.mark.slow
def test_recon_with_pretrained_perception_and_full_size_unet(coco_example, full_size_model):
    sample = augment_example(
        ReCon(ControlNet(*full_size_model), DETR, SAM, rectify_at=[0.5], num_inference_steps=2), coco_example
    )
    record, source = coco_example[0], coco_example[0].load()
    assert sample.image.size == source.size
    # Random weights generate no object, so each must have been undetected, rectified, and then copied.
    assert sample.notes["objects"] == ["copied"] * len(record.boxes)
    assert sample.notes["rectified_share"] > 0
    # `augment` takes no masks, so objects are copied with SAM's masks. The thresholds are the previous test's.
    is_copied = (np.array(sample.image) == np.array(source)).all(2)
    person, teddy_bear = (is_copied[decode_mask(record, index)].mean() for index in range(len(record.boxes)))
    assert teddy_bear > 0.9
    assert person > 0.5
    assert not np.array_equal(sample.image, source)


@pytest.mark.slow
def test_lora_steps_on_full_size_stable_diffusion(boots, full_size_model):
    for directory in sorted((boots / "train").iterdir())[2:]:
        for split in ("train", "val"):
            (boots / split / directory.name).rename(boots.parent / f"{split}_{directory.name}")
    lora = LoRA(images_per_step=1, max_steps=2, warmup_steps=1)
    bob = BOB(
        full_size_model[0], miniature.Captioner(), lora=lora, num_inference_steps=1, guidance_scale=1, check=False
    )
    BOBFewShotDataModule(boots, bob, shots=1).preview(sources=1, variants=1)

    (adapter,) = Path("synth_pool").glob("lora-*/*.safetensors")
    weights = load_file(adapter)
    assert len(weights) == 2 * 4 * (32 + 12)  # Two matrices for q, k, v and out of each attention layer.
    assert all(weight.isfinite().all() and weight.any() for weight in weights.values())
    assert len(list_pool_images()) == 1


@pytest.mark.slow
def test_smolvlm_captions_fruit_and_a_pretrained_resnet_trains(shared_data):
    bob = miniature.bob(captioner="HuggingFaceTB/SmolVLM-256M-Instruct", lora=replace(miniature.LORA, max_steps=30))
    options = {"shots": 2, "descriptor": "fruit", "images_per_class": 2, "image_size": 128, "batch_size": 16}
    data = BOBFewShotDataModule(shared_data / "grocery_fruit", bob, **options)
    task = ClassificationTask(data.num_classes, "timm/resnet18.a1_in1k", real_weight=0.8, learning_rate=1e-3)
    fit(data, task, max_epochs=20, limit_val_batches=0)

    (bank,) = Path("synth_pool").glob("captions-*/captions.json")
    phrases = [entry[field] for entry in json.loads(bank.read_text()).values() for field in ("background", "pose")]
    assert len(set(phrases)) > 8
    assert all(1 <= len(phrase.split()) <= 6 and "watermelon" not in phrase for phrase in phrases)
    assert create_quiet_trainer().test(task, data, verbose=False)[0]["test_accuracy"] > 3 / 12


@pytest.mark.pretrained
def test_default_recon_generates_objects_that_its_detector_confirms(coco_example):
    sample = augment_example(ReCon(), coco_example)
    assert "confirmed" in sample.notes["objects"]
    assert sample.notes["copied_share"] < 0.9


@pytest.mark.pretrained
def test_default_bob_captions_fine_tunes_and_generates(shared_data):
    bob = BOB(lora=LoRA(max_steps=10))
    BOBFewShotDataModule(shared_data / "grocery_fruit", bob, shots=1, descriptor="fruit", images_per_class=1).generate()
    assert len(list_pool_images()) == 12
