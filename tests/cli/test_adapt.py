from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image, ImageOps
from random_models import save_stable_diffusion
from safetensors import safe_open
from safetensors.torch import load_file
from support import fit

from lightning_synth import LoRA, SynthError, SyntheticCocoDataModule, Workspace, miniature
from lightning_synth.data import Record
from lightning_synth.diffusion import StableDiffusion
from lightning_synth.diffusion.adapters import fuse_adapter
from lightning_synth.diffusion.lora import Objective
from lightning_synth.generation import DistributedContext, Loader
from lightning_synth.perception import load_detector
from lightning_synth.recon.adaptation import adapt, encode_examples
from lightning_synth.tasks import DetectionTask

CONFIG = f"--config={Path(__file__).parents[2]}/examples/miniature_detection.yaml"
QUICK = ["--lora.max_steps=12", "--lora.warmup_steps=1", "--lora.learning_rate=0.01", "--lora.images_per_step=4"]


@pytest.fixture
def inverted_scenes(scenes):
    """Images of a domain that the miniature was not trained on."""
    for path in scenes.rglob("*.png"):
        ImageOps.invert(Image.open(path)).save(path)
    return scenes


def test_adapt_lowers_held_out_loss_and_opens_no_validation_image(cli, inverted_scenes, monkeypatch):
    SyntheticCocoDataModule(
        inverted_scenes, pool_dir="demo/synth_pool"
    ).prepare_data()  # caches the near-duplicate search, which opens every image
    opened, load = [], Record.load
    monkeypatch.setattr(Record, "load", lambda record: opened.append(record.file.parent.name) or load(record))
    cli("adapt", CONFIG, f"--data.root={inverted_scenes}", "--trainer.accelerator=cpu", *QUICK)
    assert opened == ["train"] * 12

    data = SyntheticCocoDataModule(inverted_scenes, miniature.recon())
    diffusion = StableDiffusion(str(miniature.MODEL), Loader(Workspace([]), "cpu"))
    held_out = Objective(diffusion, encode_examples(data.generator, diffusion, data.splits["val"], data.class_names), 0)
    with torch.no_grad():
        before = held_out(range(32))
        fuse_adapter(diffusion, "adapter")
        assert held_out(range(32)) < 0.95 * before

    plain, adapted = (
        SyntheticCocoDataModule(
            inverted_scenes, miniature.recon(adapter=adapter, num_inference_steps=2, final_check=False)
        )
        for adapter in (None, "adapter")
    )
    assert plain.pairs(1)[0].variants != adapted.pairs(1)[0].variants
    Path("adapter/notes.txt").write_text("not part of the adapter")
    assert (
        SyntheticCocoDataModule(inverted_scenes, adapted.generator).synthetic_set.pool.key
        == adapted.synthetic_set.pool.key
    )


def test_unfinished_run_on_other_images_is_not_resumed(scenes):
    data, lora = SyntheticCocoDataModule(scenes, miniature.recon()), LoRA(max_steps=2, images_per_step=2)

    def run_adapt(out, split, world=None):
        adapt(
            data.generator,
            data.splits[split],
            Workspace(data.class_names, world=world or DistributedContext()),
            lora,
            Path(out),
        )
        return Path(out, "pytorch_lora_weights.safetensors")

    with pytest.raises(SystemExit):
        run_adapt("reused", "val", DistributedContext(should_stop=lambda: True))

    torch.testing.assert_close(
        load_file(run_adapt("reused", "train")), load_file(run_adapt("fresh", "train")), atol=0, rtol=0
    )
    with pytest.raises(SynthError, match="already contains an adapter"):
        run_adapt("fresh", "train")


def test_metadata_is_stored_with_diffusers_metadata(scenes):
    data, lora = SyntheticCocoDataModule(scenes, miniature.recon()), LoRA(rank=2, alpha=6, max_steps=1)
    adapt(data.generator, data.splits["train"], Workspace(data.class_names), lora, Path("out"), {"trained_on": "ab"})
    with safe_open("out/pytorch_lora_weights.safetensors", "pt") as file:
        assert file.metadata()["trained_on"] == "ab"
    pipeline = DiffusionPipeline.from_pretrained(miniature.MODEL)
    pipeline.load_lora_weights("out")
    assert [config.lora_alpha for config in pipeline.unet.peft_config.values()] == [6]


def test_adapter_of_another_model_raises(scenes, tmp_path):
    data = SyntheticCocoDataModule(scenes, miniature.recon())
    adapt(data.generator, data.splits["train"], Workspace(data.class_names), LoRA(max_steps=1), Path("out"))
    other = StableDiffusion(str(save_stable_diffusion(tmp_path, 1)[0]), Loader(Workspace([]), "cpu"))
    with pytest.raises(SynthError, match="tuned for another model"):
        fuse_adapter(other, "out")


def test_invalid_arguments_exit_with_one_line(get_cli_error, config, scenes):
    assert "generator is ReCon" in get_cli_error("adapt", config)
    assert "no adapter" in get_cli_error("generate", CONFIG, f"--data.root={scenes}", "--data.generator.adapter=absent")


class TestCheckpointAsDetector:
    @pytest.fixture
    def trained(self, scenes):
        data, task = (
            SyntheticCocoDataModule(scenes, expansion=1, batch_size=12),
            DetectionTask(10, "tiny", model_options={"score_thresh": 0}),
        )
        fit(data, task, max_steps=1, limit_val_batches=0).trainer.save_checkpoint("tiny.ckpt")
        return data, task.eval()

    @torch.no_grad()
    def test_detections_equal_those_of_task_with_class_prompts(self, trained):
        data, task = trained
        image = data.splits["train"][0].load()
        (expected,) = task([torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255])
        class_prompts = {name: name.upper() + " thing" for name in data.class_names}
        requested = list(class_prompts.values())[::-1]

        (detections,) = load_detector("tiny.ckpt", Loader(Workspace([]), "cpu"), class_prompts=class_prompts)(
            [image], requested
        )
        assert len(detections["boxes"]) > 0
        torch.testing.assert_close(detections["boxes"], expected["boxes"])
        assert [requested[label] for label in detections["labels"]] == [
            class_prompts[data.class_names[n - 1]] for n in expected["labels"]
        ]

        recon = miniature.recon(detector="tiny.ckpt", num_inference_steps=2)
        assert SyntheticCocoDataModule(data.root, recon).pairs(1)[0].variants

    def test_checkpoint_of_another_module_raises(self, scenes):
        fit(SyntheticCocoDataModule(scenes, expansion=1), max_steps=1).trainer.save_checkpoint("other.ckpt")
        with pytest.raises(SynthError, match=r"other\.ckpt is not the checkpoint of a DetectionTask"):
            SyntheticCocoDataModule(scenes, miniature.recon(detector="other.ckpt")).generate()
