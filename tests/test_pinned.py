"""Pool keys, a split, a checkpoint and training batches, as the release of storage format 2 computed them.

A failure here means that users' pools would be generated again, or that their runs would not resume. The expected
values in `pinned/` were recorded with that release, and must not be recorded again.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torchvision.transforms import v2

from lightning_synth import (
    BOB,
    GLIGEN,
    BackgroundInpainting,
    BOBFewShotDataModule,
    ChatEndpoint,
    Checked,
    ClassCheck,
    ControlNet,
    ControlNetXS,
    Generator,
    GeoDiffusion,
    InstanceDiffusion,
    LoRA,
    Paste,
    PipelineGenerator,
    PlainControlNet,
    ReCon,
    Sample,
    SDEdit,
    SyntheticCocoDataModule,
    miniature,
)
from lightning_synth.callbacks import RefreshPool
from lightning_synth.tasks import ClassificationTask, DetectionTask

PINNED_DIRECTORY = Path(__file__).with_name("pinned")
SCENES, CLASSES = PINNED_DIRECTORY / "scenes", PINNED_DIRECTORY / "classes"
SAMPLING_SETTINGS = {
    "num_inference_steps": 7,
    "guidance_scale": 2.5,
    "negative_prompt": "blur",
    "scheduler": "EulerDiscreteScheduler",
    "safety_checker": False,
    "class_prompts": {"bag": "handbag"},
    "seed": 3,
    "batch_size": 5,
}
GENERATORS = {
    "recon": lambda: ReCon(
        ControlNet(conditioning_scale=0.5, canny_thresholds=(50, 150)),
        detector="google/owlv2-base-patch16",
        segmenter="facebook/sam2.1-hiera-tiny",
        rectify_at=(0.5,),
        region_attention=False,
        final_check=False,
        scene_prompt="A scene",
        look_ahead_steps=2,
        erase_false_positives=False,
        dilation=3,
        score_threshold=0.2,
        adapter="user/adapter",
        preview_decoder="user/decoder",
        max_windows=1,
        resolution=256,
        **SAMPLING_SETTINGS,
    ),
    "controlnet_xs": lambda: ReCon(ControlNetXS("user/model", "user/controlnet")),
    "gligen": lambda: ReCon(GLIGEN(grounded_share=0.5)),
    "instance_diffusion": lambda: ReCon(InstanceDiffusion(grounded_share=0.5)),
    "plain_controlnet": lambda: PlainControlNet(**SAMPLING_SETTINGS),
    "sdedit": lambda: SDEdit(strength=0.3, speed="turbo", turbo_lora="user/lora"),
    "background_inpainting": lambda: BackgroundInpainting(scene_prompt="A field", **SAMPLING_SETTINGS),
    "bob_defaults": BOB,
    "bob": lambda: BOB(
        captioner=ChatEndpoint("http://127.0.0.1:1/v1", "captioner", options={"temperature": 0}),
        lora=LoRA(rank=4, alpha=8, learning_rate=1e-3, warmup_steps=1, images_per_step=2, max_epochs=3, max_steps=4),
        check=ClassCheck(leniency=0.5),
        preserve_context=False,
        strength=0.7,
        **SAMPLING_SETTINGS,
    ),
    "pipeline": lambda: PipelineGenerator("user/model", "{caption}", strength=0.4, **SAMPLING_SETTINGS),
    "geodiffusion": lambda: GeoDiffusion(**SAMPLING_SETTINGS),
    "checked": lambda: Checked(SDEdit(), score_threshold=0.2),
}


class Darken(Generator):
    """Scales the source image by a factor that depends on the seed."""

    def recipe(self):
        return {"version": 1}

    def generate(self, requests):
        return [self.generate_sample(request) for request in requests]

    def generate_sample(self, request):
        factor = 128 + request.seed % 128
        return Sample(request.source.record.load().point(lambda value: value * factor // 255))


class BatchRecorder(LightningModule):
    """Records a summary of each training sample."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.samples = []

    def training_step(self, batch, batch_idx):
        for index, image in enumerate(batch[0]):
            if isinstance(target := batch[1][index], dict):
                labels = [target["image_id"], target["is_synthetic"], *target["labels"], *target["boxes"].flatten()]
            else:
                labels = [target, batch[2][index]]
            self.samples.append([round(float(value), 3) for value in [255 * image.mean(), *labels]])
        return self.layer.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def load_expected(name):
    return json.loads((PINNED_DIRECTORY / "expected.json").read_text())[name]


def assert_samples_match(actual, expected):
    """Allow for interpolation that rounds differently in another library version."""
    for actual_sample, expected_sample in zip(actual, expected, strict=True):
        assert actual_sample == pytest.approx(expected_sample, abs=0.25)


def compute_pool_name(generator):
    return SyntheticCocoDataModule(SCENES, generator).synthetic_set.pool.directory.name


def create_detection_data(**settings):
    return SyntheticCocoDataModule(SCENES, Darken(), expansion=2, batch_size=4, **settings)


def create_classification_data(generator=None):
    return BOBFewShotDataModule(
        CLASSES, generator or Darken(), shots=2, images_per_class=2, image_size=32, batch_size=4, return_origin=True
    )


def record_samples(data, callbacks=(), ckpt_path=None):
    module = BatchRecorder()
    Trainer(
        max_epochs=3,
        accelerator="cpu",
        callbacks=[RefreshPool(fraction=0.5), *callbacks],
        enable_checkpointing=bool(callbacks),
        enable_model_summary=False,
        enable_progress_bar=False,
        limit_val_batches=0,
        logger=False,
    ).fit(module, data, ckpt_path=ckpt_path)
    return module.samples


def list_miniature_pool_paths():
    """List the recipe directories and sample records that a run of each miniature generator stores."""
    recon = miniature.recon(num_inference_steps=1, rectify_at=(), final_check=False)
    SyntheticCocoDataModule(SCENES, recon, paste=miniature.paste(segmenter=miniature.Segmenter())).generate()
    bob = miniature.bob(num_inference_steps=1, lora=replace(miniature.LORA, max_steps=1))
    create_classification_data(bob).generate()
    paths = [*Path("synth_pool").glob("*/recipe.json"), *Path("synth_pool").glob("*/samples/*/*-0.json")]
    return sorted(path.as_posix() for path in paths)


def hash_parameter_names(task):
    return hashlib.sha256(" ".join(task.state_dict()).encode()).hexdigest()


DATA_MODULES = {
    "detection": create_detection_data,
    "paste": lambda: create_detection_data(paste=Paste(), masks=True, train_transform=v2.Identity()),
    "classification": create_classification_data,
}
TASKS = {
    "tiny_detector": lambda: DetectionTask(3, "tiny"),
    "tiny_classifier": lambda: ClassificationTask(3, "tiny"),
    "resnet": lambda: ClassificationTask(3, "resnet18", pretrained=False),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_pool_key_is_unchanged(name):
    assert compute_pool_name(GENERATORS[name]()) == load_expected("pool_names")[name]


def test_stored_paths_are_unchanged():
    assert list_miniature_pool_paths() == load_expected("pool_paths")


def test_selected_shots_are_unchanged():
    assert [record.file.name for record in create_classification_data().splits["train"]] == load_expected("shots")


@pytest.mark.parametrize("name", DATA_MODULES)
def test_training_batches_are_unchanged(name):
    assert_samples_match(record_samples(DATA_MODULES[name]()), load_expected("samples")[name])


def test_released_checkpoint_resumes_with_the_same_batches():
    expected = load_expected("samples")["detection"]
    actual = record_samples(create_detection_data(), ckpt_path=PINNED_DIRECTORY / "second_epoch.ckpt")
    assert_samples_match(actual, expected[2 * len(expected) // 3 :])


@pytest.mark.parametrize("name", TASKS)
def test_task_parameter_names_are_unchanged(name):
    assert hash_parameter_names(TASKS[name]()) == load_expected("parameter_names")[name]
