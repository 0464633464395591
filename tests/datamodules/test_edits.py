"""Edits between runs take effect, and no model is scored on images that it has trained on."""

import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from shapes import edit_shapes, write_shapes
from support import (
    Noise,
    Recorder,
    create_noise_data,
    create_quiet_trainer,
    fit,
    get_synthetic_hashes,
    list_pool_images,
    summarize_batch,
)
from torchvision.datasets import ImageFolder

from lightning_synth import BOBFewShotDataModule, SynthError, miniature
from lightning_synth.callbacks import LogSamples, RefreshPool
from lightning_synth.cli import main
from lightning_synth.reports import write_report
from lightning_synth.tasks import DetectionTask


class LabelRecorder(Recorder):
    def __init__(self):
        super().__init__()
        self.labels = set()

    def training_step(self, batch, batch_idx):
        self.labels |= {label for target in batch[1] for label in target["labels"].tolist()}
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("before", ["preview", "fit"])
def test_edited_labels_and_settings_apply_to_the_next_fit(tmp_path, before):
    data = create_noise_data(root := write_shapes(tmp_path, images=6))
    data.preview() if before == "preview" else fit(data, max_epochs=1)

    def relabel(coco):
        coco["categories"].append({"id": 3, "name": "pink"})
        for annotation in coco["annotations"]:
            annotation["category_id"] = 3

    edit_shapes(root, relabel)
    assert fit(data, LabelRecorder(), max_epochs=1).labels == {4}
    assert data.num_classes == 4
    data.expansion = 4
    assert len(get_synthetic_hashes(fit(data, max_epochs=1).epochs[0])) == 18
    data.train_fraction, data.pool_dir = 0.5, "elsewhere"
    assert len(fit(data, max_epochs=1).epochs[0]) == 12
    assert Path("elsewhere").is_dir()
    data.batch_size = "4"
    with pytest.raises(SynthError, match="`batch_size` is '4'"):
        fit(data, max_epochs=1)


def test_preview_uses_edited_captions_without_disturbing_the_current_epoch(scenes):
    class CaptionedGenerator(Noise):
        def hash_editable_files(self, workspace):
            return Path("captions.txt").read_text()

        def generate_sample(self, request):
            return Noise(Path("captions.txt").read_text()).generate_sample(request)

    def get_preview_pixels():
        return [image.tobytes() for pair in data.pairs(1, 1) for image in pair.variants]

    Path("captions.txt").write_text("a dog")
    data = create_noise_data(scenes, CaptionedGenerator(), synthetic_ratio=1)
    batches = iter(data.train_dataloader())
    next(batches)
    before = get_preview_pixels()
    assert all(target["is_synthetic"] for _, targets in batches for target in targets)
    Path("captions.txt").write_text("a wolf")
    assert get_preview_pixels() != before


def test_dataset_that_is_edited_in_place_applies_to_the_next_fit(boots):
    dataset = ImageFolder(boots / "train")
    items = list(dataset)
    data = BOBFewShotDataModule(
        items, images_per_class=0, class_names=dataset.classes, val_fraction=0, image_size=8, return_origin=True
    )
    assert len(fit(data, max_epochs=1, limit_val_batches=0).epochs[0]) == 18
    items.pop()
    assert len(fit(data, max_epochs=1, limit_val_batches=0).epochs[0]) == 17


def test_generator_that_is_edited_in_place_applies_to_the_next_loader(scenes):
    data = create_noise_data(scenes)
    before = get_synthetic_hashes([sample for batch in data.train_dataloader() for sample in summarize_batch(batch)])
    data.generator.style = "edited"
    assert not before & get_synthetic_hashes(
        [sample for batch in data.train_dataloader() for sample in summarize_batch(batch)]
    )


def test_preview_in_a_custom_loop_shows_each_refresh(scenes):
    data = create_noise_data(scenes, expansion=2)
    dataset, previews = data.train_dataset(), set()
    for _ in range(3):
        previews.add(data.pairs(1, 1)[0].variants[0].tobytes())
        dataset.refresh(1)
    assert len(previews) == 3


def test_tilde_expands_in_every_output_path(scenes, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home := tmp_path / "home"))
    data = create_noise_data(scenes, expansion=2, pool_dir="~/pool")
    data.pilot(2, "~/pilot.png")
    fit(data, max_epochs=1, callbacks=[LogSamples(1, 1, folder="~/samples")])
    data.reject(f"~/{list_pool_images(home / 'pool')[0].relative_to(home)}")
    main(["reject", "--pool_dir=~/pool", list_pool_images(home / "pool")[1].name])
    main(["prune", "~/pool"])
    write_report(data, "~/report.html", csv="~/scores.csv", feature_model=None, sources=1)
    assert {path.name for path in home.iterdir()} >= {"pool", "pilot.png", "samples", "report.html", "scores.csv"}
    assert not Path("~").exists()


@pytest.mark.parametrize("count", [0, 2.5])
def test_invalid_source_count_raises(scenes, count):
    data = create_noise_data(scenes)
    for function in (data.preview, data.pairs, LogSamples, partial(write_report, data)):
        with pytest.raises(SynthError, match=f"`sources` is {count}"):
            function(sources=count)


def test_used_datamodule_and_loader_can_be_pickled(scenes):
    data = create_noise_data(scenes, miniature.recon(num_inference_steps=1), expansion=1.25, paste=True)
    preview = data.preview(2)
    assert pickle.loads(pickle.dumps(data)).preview(2) == preview
    loader = data.train_dataloader()
    assert torch.equal(next(iter(pickle.loads(pickle.dumps(loader))))[0][0], next(iter(loader))[0][0])


def test_spare_device_generates_the_same_images_under_true_half_precision(scenes):
    def generate_images(pool_dir, **options):
        data = create_noise_data(scenes, miniature.recon(num_inference_steps=1), expansion=1.25, pool_dir=pool_dir)
        create_quiet_trainer(max_epochs=2, limit_val_batches=0, **options).fit(NonRecordingModule(), data)
        return sorted(path.read_bytes() for path in Path(pool_dir).glob("recon-*/samples/*/*.png"))

    class NonRecordingModule(Recorder):
        def training_step(self, batch, batch_idx):
            return self.layer.weight.sum()

    half = generate_images("half", precision="bf16-true", callbacks=[RefreshPool(1, device="cpu")])
    assert len(list(Path("half").glob("recon-*/samples/*/*.json"))) == 6
    assert len(half) > 3  # A sample that failed as a near-copy has a record but no image.
    assert half == generate_images("plain", callbacks=[RefreshPool(1)])


def test_full_pool_trains_without_write_access(scenes):
    first = fit(create_noise_data(scenes), max_epochs=1).epochs
    Path("synth_pool/hashes.json").unlink()
    Path("synth_pool/hashes.json").mkdir()  # Even root cannot replace a directory with a file.
    assert fit(create_noise_data(scenes), max_epochs=1).epochs == first


@pytest.fixture
def unsplit_root(tmp_path):
    return miniature.write_scenes(tmp_path / "unsplit", train=30, val=0)


@pytest.fixture
def trained_task(unsplit_root):
    checkpoint_options = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint("saved", "model")]}
    return fit(
        create_noise_data(unsplit_root, expansion=1), DetectionTask(10, "tiny"), max_epochs=1, **checkpoint_options
    )


@pytest.mark.parametrize("use", ["validate", "resume", "loaded", "in memory", "detector", "loader"])
def test_scoring_a_model_on_its_training_images_raises(unsplit_root, trained_task, use):
    def use_model(seed):
        data, path, untrained_task = (
            create_noise_data(unsplit_root, expansion=1, seed=seed),
            "saved/model.ckpt",
            DetectionTask(10, "tiny"),
        )
        return {
            "validate": lambda: create_quiet_trainer().validate(untrained_task, data, path, verbose=False),
            "resume": lambda: fit(data, untrained_task, path, max_epochs=2),
            "loaded": lambda: create_quiet_trainer().validate(
                DetectionTask.load_from_checkpoint(path), data, verbose=False
            ),
            "in memory": lambda: create_quiet_trainer().validate(trained_task, data, verbose=False),
            "loader": lambda: create_quiet_trainer().validate(
                untrained_task, data.val_dataloader(), path, verbose=False
            ),
            "detector": lambda: (
                create_noise_data(unsplit_root, miniature.recon(detector=path), seed=seed).synthetic_set
            ),
        }[use]()

    with pytest.raises(SynthError, match=r"has trained on \d+ of the \d+ images that are held out now.*`seed`"):
        use_model(seed=1)
    assert use_model(seed=0)


def test_custom_module_is_checked_for_leaks_until_trained_on_is_reset(unsplit_root):
    module = fit(create_noise_data(unsplit_root, expansion=1), max_epochs=1)
    other_split = create_noise_data(unsplit_root, expansion=1, seed=1)
    with pytest.raises(SynthError, match="has trained on"):
        fit(other_split, module, max_epochs=1)
    module.trained_on = ""
    fit(other_split, module, max_epochs=1)
    other_split.trainer.save_checkpoint("reset.ckpt")
    with pytest.raises(SynthError, match="has trained on"):
        create_quiet_trainer().validate(
            module, create_noise_data(unsplit_root, expansion=1), "reset.ckpt", verbose=False
        )


def test_adapter_that_trained_on_validation_images_raises(unsplit_root):
    main(
        [
            "adapt",
            f"--data.root={unsplit_root}",
            "--data.generator=lightning_synth.miniature.recon",
            "--lora.max_steps=1",
        ]
    )
    assert create_noise_data(unsplit_root, miniature.recon(adapter="adapter")).synthetic_set
    with pytest.raises(SynthError, match=r"safetensors has trained on"):
        create_noise_data(unsplit_root, miniature.recon(adapter="adapter"), seed=1).generate()
