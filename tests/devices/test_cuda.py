"""Training and generating on one real GPU."""

from dataclasses import replace

import pytest
import torch
from support import Recorder, create_noise_data, create_quiet_trainer, fit, list_pool_images

from lightning_synth import BOBFewShotDataModule, SyntheticCocoDataModule, miniature
from lightning_synth.callbacks import RefreshPool
from lightning_synth.cli import main
from lightning_synth.tasks import ClassificationTask, DetectionTask

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

ON_GPU = {"accelerator": "cuda", "devices": 1, "max_epochs": 2}
PRECISIONS = ["32-true", "16-mixed", "bf16-mixed"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("mode", ["cache", "online"])
def test_detector_trains_with_workers_recon_and_pasting(scenes, mode, precision):
    recon, paste = miniature.recon(num_inference_steps=4), miniature.paste(1)
    data = SyntheticCocoDataModule(scenes, recon, expansion=2, mode=mode, paste=paste, batch_size=8, num_workers=2)
    trainer = create_quiet_trainer(**ON_GPU, precision=precision, callbacks=[RefreshPool(policy="hardest")])
    trainer.fit(DetectionTask(data.num_classes, "tiny"), data)
    assert trainer.callback_metrics["train_loss"].isfinite()
    assert trainer.callback_metrics["val_map"] >= 0


@pytest.mark.parametrize("precision", PRECISIONS)
def test_classifier_trains_after_bob(boots, precision):
    bob = miniature.bob(lora=replace(miniature.LORA, max_steps=4), num_inference_steps=4)
    data = BOBFewShotDataModule(boots, bob, shots=2, images_per_class=2, image_size=32, batch_size=8)
    trainer = create_quiet_trainer(**ON_GPU, precision=precision)
    trainer.fit(ClassificationTask(data.num_classes, "tiny"), data)
    assert trainer.callback_metrics["train_loss"].isfinite()
    assert len(list_pool_images()) == 12


def test_generator_is_offloaded_between_refreshes(scenes):
    class DeviceRecorder(Recorder):
        def training_step(self, batch, batch_idx):
            devices.update(
                weight.device.type for model in data.synthetic_set.workspace.models for weight in model.parameters()
            )
            return self.layer.weight.sum()

        def validation_step(self, batch, batch_idx):
            pass

    devices, data = set(), create_noise_data(scenes, miniature.recon(num_inference_steps=2), expansion=2)
    fit(data, DeviceRecorder(), **ON_GPU, callbacks=[RefreshPool(fraction=1)])
    assert devices == {"cpu"}
    assert len(list_pool_images()) == 24


def test_generate_command_runs_on_the_trainers_gpu(scenes):
    torch.cuda.reset_peak_memory_stats()
    allocated_before = torch.cuda.memory_allocated()
    generator = ["--data.generator=lightning_synth.miniature.recon", "--data.generator.num_inference_steps=2"]
    data = ["--data=lightning_synth.SyntheticCocoDataModule", f"--data.root={scenes}", "--data.expansion=2"]
    main(["generate", *data, *generator, "--trainer.accelerator=cuda", "--trainer.devices=1"])
    assert torch.cuda.max_memory_allocated() > allocated_before
    assert len(list_pool_images()) == 12


@pytest.mark.parametrize("workers", [0, 2])
def test_gpu_batches_equal_cpu_batches(scenes, workers):
    class PixelRecorder(Recorder):
        def training_step(self, batch, batch_idx):
            self.batches[batch_idx] = torch.stack(batch[0])
            return self.layer.weight.sum()

    def collect_batches(accelerator):
        data = create_noise_data(scenes, num_workers=workers)
        return fit(data, PixelRecorder(), accelerator=accelerator, max_epochs=1, limit_val_batches=0).batches

    on_cpu, on_gpu = collect_batches("cpu"), collect_batches("cuda")
    assert on_gpu[0].is_cuda
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)
