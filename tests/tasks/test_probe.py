"""Pretrained backbones under a probe. Small networks with random weights replace the published ones."""

import json
from itertools import product
from pathlib import Path

import pytest
import timm
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from random_models import SMALL_VISION, save_clip
from safetensors.torch import save_file
from support import Noise, create_quiet_trainer, fit
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_tensor

from lightning_synth import BOBFewShotDataModule
from lightning_synth.cli.training import SynthCLI
from lightning_synth.errors import SettingError
from lightning_synth.tasks import ClassificationTask
from lightning_synth.tasks.probe import Probe

COLORS = torch.tensor([[0.8, 0.2, 0.2], [0.2, 0.8, 0.2], [0.2, 0.2, 0.8]])


def save_timm(directory, architecture="test_resnet", scale=1):
    torch.manual_seed(0)
    model = timm.create_model(architecture)
    torch.optim.swa_utils.update_bn([make_color_dataset(12).tensors[0] * 4 - 2], model)  # as in a trained network
    Path(directory).mkdir()
    weights = {name: weight * scale if weight.ndim > 1 else weight for name, weight in model.state_dict().items()}
    save_file(weights, f"{directory}/model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": model.pretrained_cfg}
    Path(directory, "config.json").write_text(json.dumps(config))
    return f"local-dir:{directory}"


def save_backbone(directory, model_type):
    torch.manual_seed(0)
    config = {
        "dinov2": lambda: transformers.Dinov2Config(**SMALL_VISION),
        "vit": lambda: transformers.ViTConfig(**SMALL_VISION),
        "convnext": lambda: transformers.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4),
    }[model_type]()
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    transformers.ViTImageProcessor(size=32).save_pretrained(directory)
    return directory


def make_color_dataset(count, size=32):
    labels = torch.arange(count) % 3
    return TensorDataset(COLORS[labels, :, None, None] + 0.1 * torch.randn(count, 3, size, size), labels)


def measure_accuracy(task, size=32):
    images, labels = make_color_dataset(30, size).tensors
    return (task.eval()(images).argmax(1) == labels).float().mean()


def make_boot_data(root, **options):
    return BOBFewShotDataModule(root, Noise(), images_per_class=2, image_size=32, batch_size=10, **options)


def copy_state(task):
    return {name: weight.clone() for name, weight in task.state_dict().items()}


def list_changed_weights(task, before):
    return [name for name, weight in task.state_dict().items() if not torch.equal(weight, before[name])]


# The random EfficientNet's last features are mostly noise, which cross-validation cannot notice with one shot.
@pytest.mark.parametrize(
    ("architecture", "shots"), [*product(["test_resnet", "test_convnext"], [1, 5]), ("test_efficientnet", 5)]
)
def test_probe_classifies_before_backbone_trains(architecture, shots):
    task = ClassificationTask(3, save_timm("model", architecture), learning_rate=0)
    assert measure_accuracy(fit(DataLoader(make_color_dataset(3 * shots), batch_size=2), task, max_steps=1)) == 1


def test_probe_is_fitted_on_first_batch_of_stream():
    task = ClassificationTask(3, save_timm("model", "test_vit"), model_options={"img_size": 32})
    assert measure_accuracy(fit(iter([make_color_dataset(9).tensors]), task, max_steps=1)) == 1


@pytest.mark.parametrize("informative_index", [0, 1])
def test_informative_stage_gets_higher_weight(informative_index):
    torch.manual_seed(0)
    labels, stages = torch.arange(50) % 10, torch.randn(2, 50, 40)
    stages[informative_index] += 0.6 * torch.randn(10, 40)[labels]
    scale = Probe([40, 40], 10).compute_fitted_state(torch.cat([*stages], 1), labels)["scale"].view(2, 40)
    assert scale[informative_index, 0] > 1.5 * scale[1 - informative_index, 0]


def test_probe_is_fitted_on_real_images_only(boots, capsys):
    data = make_boot_data(boots, shots=2, train_transform=lambda image: image)
    task = fit(data, ClassificationTask(6, save_timm("model"), freeze_backbone=True), max_steps=1).eval()
    shots = torch.stack([to_tensor(record.load()) for record in data.splits["train"]])
    features = task.classifier.extract_features(task.normalize(shots))
    torch.testing.assert_close(task.classifier.probe.mean, features.mean(0))
    assert "Fitting the probe" in capsys.readouterr().err


def test_probe_excludes_images_that_custom_sampler_skips():
    images = make_color_dataset(12)
    images.tensors[0][6:] = torch.nan
    task = fit(
        DataLoader(images, batch_size=3, sampler=range(6)), ClassificationTask(3, save_timm("model")), max_steps=1
    )
    assert measure_accuracy(task) == 1


def test_default_rate_scales_with_weights_and_explicit_rate_is_kept():
    def get_initial_rate(model, **options):
        task = fit(
            DataLoader(make_color_dataset(6), batch_size=6), ClassificationTask(3, model, **options), max_steps=1
        )
        return task.trainer.optimizers[0].param_groups[0]["initial_lr"]

    small, large = save_timm("small"), save_timm("large", scale=4)
    assert get_initial_rate(large) == pytest.approx(4 * get_initial_rate(small))
    assert (
        get_initial_rate(large, learning_rate=0.02)
        == get_initial_rate(large, learning_rate=0.02, freeze_backbone=True)
        == 0.02
    )
    assert (
        get_initial_rate("tiny")
        == get_initial_rate(large, probe=False)
        == get_initial_rate(large, pretrained=False)
        == 1e-4
    )


@pytest.mark.parametrize(
    ("options", "statistics_change"), [({}, False), ({"learning_rate": 0.01}, True), ({"pretrained": False}, True)]
)
def test_pretrained_statistics_are_frozen_unless_rate_is_high(options, statistics_change):
    task = ClassificationTask(3, save_timm("model"), **options)
    before = copy_state(task)
    names = list_changed_weights(fit(DataLoader(make_color_dataset(6), batch_size=6), task, max_steps=2), before)
    assert any("conv" in name for name in names)
    assert any("running_mean" in name for name in names) == statistics_change


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("model_type", ["dinov2", "vit", "convnext"])
def test_transformers_backbone_trains_at_any_size_and_reloads(model_type, frozen):
    task = ClassificationTask(3, save_backbone("model", model_type), freeze_backbone=frozen)
    before = copy_state(task)
    fit(DataLoader(make_color_dataset(9, 48), batch_size=9), task, max_steps=2)
    in_backbone = [name for name in list_changed_weights(task, before) if ".probe." not in name]
    assert bool(in_backbone) != frozen
    assert model_type == "convnext" or all("lora_" in name for name in in_backbone)
    assert all(
        parameter.grad is not None for parameter in task.parameters() if parameter.requires_grad
    )  # DDP requires this
    task.trainer.save_checkpoint("saved.ckpt")
    assert measure_accuracy(ClassificationTask.load_from_checkpoint("saved.ckpt"), 48) > 0.9


@pytest.mark.parametrize("probe", [True, False])
def test_resumed_run_keeps_head_and_equals_uninterrupted_run(boots, probe):
    model, checkpoint_callback = (
        save_timm("model"),
        ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1),
    )
    options = {"max_steps": 4, "limit_val_batches": 0}
    uninterrupted = ClassificationTask(6, model, mix_probability=0, probe=probe)
    fit(make_boot_data(boots), uninterrupted, callbacks=[checkpoint_callback], enable_checkpointing=True, **options)
    checkpoint = torch.load("step=2.ckpt")
    del checkpoint["hyper_parameters"]["probe"]  # the first release had no such argument
    torch.save(checkpoint, "step=2.ckpt")

    resumed = fit(make_boot_data(boots), ClassificationTask(6, model, mix_probability=0), "step=2.ckpt", **options)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())
    torch.testing.assert_close(
        ClassificationTask.load_from_checkpoint("step=2.ckpt").state_dict(), checkpoint["state_dict"]
    )


def test_clip_prompt_uses_descriptor_and_survives_checkpoint(boots, tmp_path):
    data = make_boot_data(boots, descriptor="boot")
    task = fit(data, ClassificationTask(6, str(save_clip(tmp_path / "clip")), data.class_names), max_steps=1)
    assert task.classifier.prompt == "a boot photo of a {classname}"
    task.trainer.save_checkpoint("saved.ckpt")
    loaded = ClassificationTask.load_from_checkpoint("saved.ckpt")
    create_quiet_trainer().validate(loaded, make_boot_data(boots), verbose=False)
    assert torch.equal(loaded.classifier.tokens, task.classifier.tokens)

    torch.save({name: value for name, value in torch.load("saved.ckpt").items() if name != "prompt"}, "older.ckpt")
    assert ClassificationTask.load_from_checkpoint("older.ckpt").classifier.prompt == "a photo of a {classname}."


def test_frozen_clip_is_vision_backbone(tmp_path):
    task = ClassificationTask(3, str(save_clip(tmp_path / "clip")), freeze_backbone=True)
    assert measure_accuracy(fit(DataLoader(make_color_dataset(9), batch_size=9), task, max_steps=1)) == 1


def test_unsupported_backbone_raises():
    transformers.BertConfig().save_pretrained("text")
    with pytest.raises(SettingError, match="takes no images"):
        ClassificationTask(3, "text")
    with pytest.raises(SettingError, match="freeze_backbone"):
        ClassificationTask(3, "tiny", freeze_backbone=True)


@pytest.mark.slow
def test_example_config_trains_on_real_images(shared_data):
    config = Path(__file__).parents[2] / "examples/few_shot_photos.yaml"
    args = [f"--data.root={shared_data / 'grocery_fruit'}", "--data.shots=2", "--trainer.max_steps=1"]
    run = SynthCLI([f"--config={config}", *args], run=False)
    run.trainer.fit(run.model, run.datamodule)
    assert run.trainer.test(run.model, run.datamodule)[0]["test_accuracy"] > 4 / 12
