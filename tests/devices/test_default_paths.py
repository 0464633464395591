"""The default models' architectures, small and in float16, on a simulated GPU."""

import shutil
from pathlib import Path

import pytest
import torch
from devices.simulated_gpu import count_syncs, run_on_simulated_gpu
from diffusers import AutoencoderTiny
from perception.inputs import create_noise_image
from perception.small_models import save_qwen, save_small_sam
from random_models import save_grounding_dino
from safetensors.torch import load_file
from support import list_pool_images

from lightning_synth import BOBFewShotDataModule, LoRA, Workspace, miniature
from lightning_synth.generation import Loader
from lightning_synth.perception import detect_objects, load_detector, load_segmenter, segment_image


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    blocks = {"num_encoder_blocks": (1,) * 3, "num_decoder_blocks": (1,) * 3}
    widths = {"encoder_block_out_channels": (8,) * 3, "decoder_block_out_channels": (8,) * 3}
    AutoencoderTiny(**blocks, **widths).save_pretrained(directory / "taesd")
    detector, segmenter = save_grounding_dino(directory / "dino"), save_small_sam(directory / "sam")
    return {"detector": detector, "segmenter": segmenter, "preview_decoder": directory / "taesd"}


@pytest.mark.parametrize("speed", ["exact", "fast"])
def test_recon_mixes_no_devices_and_rarely_synchronizes(speed, models):
    def generate_twice():
        steps = {"num_inference_steps": 2, "rectify_at": [0.5], "look_ahead_steps": 1}
        recon = miniature.recon(**models, **steps, speed=speed, resolution=32, device="cuda")
        for _ in range(2):  # The first call also loads the models and verifies their patches.
            with count_syncs() as syncs:
                sample = recon.augment(create_noise_image(96, 64), [[5, 5, 50, 50]], ["cat"])
        return sample, syncs

    sample, syncs = run_on_simulated_gpu(generate_twice)
    assert sample.image.size == (96, 64)
    assert sample.notes["rectified_share"] > 0
    assert syncs.total() <= 30, syncs


def test_checks_synchronize_per_call_and_not_per_layer_or_image(models):
    def count_check_syncs():
        loader, previews = Loader(Workspace([]), "cuda"), torch.rand(4, 3, 48, 64, device="cuda")
        detector, segmenter = load_detector(models["detector"], loader), load_segmenter(models["segmenter"], loader)
        for _ in range(2):  # The first call also encodes the text and verifies the patches.
            with count_syncs() as detector_syncs:
                detect_objects(
                    detector, previews, ["cat"], 0.35, output_sizes=[(640, 480), (640, 427), (500, 375), (4000, 3000)]
                )
            with count_syncs() as segmenter_syncs:
                segment_image(segmenter, previews[0], torch.tensor([[5.0, 5, 30, 30]] * 20))
        return detector_syncs.total(), segmenter_syncs.total()

    detector_count, segmenter_count = run_on_simulated_gpu(count_check_syncs)
    assert 1 <= detector_count <= 3  # transformers' Grounding DINO uploads two small tensors synchronously.
    assert segmenter_count == 1


def test_bob_captions_tunes_and_generates_without_mixing_devices(boots, tmp_path):
    for split in boots.iterdir():
        for directory in sorted(split.iterdir())[2:]:
            shutil.rmtree(directory)
    lora = LoRA(images_per_step=1, max_steps=1, warmup_steps=1)
    bob = miniature.bob(captioner=save_qwen(tmp_path / "qwen"), lora=lora, num_inference_steps=1, device="cuda")
    run_on_simulated_gpu(BOBFewShotDataModule(boots, bob, shots=1, images_per_class=1).generate)

    (adapter,) = Path("synth_pool").glob("lora-*/*.safetensors")
    assert all(weight.isfinite().all() for weight in load_file(adapter).values())
    assert len(list_pool_images()) == 2
