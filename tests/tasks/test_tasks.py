import pytest
import torch
from devices.simulated_gpu import count_syncs, run_on_simulated_gpu
from lightning.pytorch import seed_everything
from random_models import save_clip
from support import Noise, create_noise_data, create_quiet_trainer, fit
from torch.nn.functional import cross_entropy

from lightning_synth import BOBFewShotDataModule, miniature
from lightning_synth.callbacks import RefreshPool
from lightning_synth.tasks import ClassificationTask, DetectionTask

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to `self.log")


def make_boot_data(root, **options):
    return BOBFewShotDataModule(root, Noise(), **{"images_per_class": 2, "image_size": 32} | options)


@pytest.mark.parametrize("task_name", ["detection", "classification"])
def test_per_sample_losses_do_not_change_training(scenes, boots, task_name):
    def train_and_get_weights(policy):
        seed_everything(0)
        is_detection = task_name == "detection"
        task = DetectionTask(10, "tiny") if is_detection else ClassificationTask(6, "tiny")
        data = create_noise_data(scenes) if is_detection else make_boot_data(boots)
        return fit(data, task, max_epochs=1, callbacks=[RefreshPool(policy=policy)]).state_dict()

    torch.testing.assert_close(train_and_get_weights("hardest"), train_and_get_weights("oldest"))


@pytest.mark.parametrize("origins", [[0, 0, 0, 1], [0] * 4, [1] * 4])
def test_loss_weights_real_and_synthetic_images(origins):
    task = ClassificationTask(3, "tiny", real_weight=0.8, mix_probability=0).eval()
    images, labels, is_synthetic = torch.rand(4, 3, 16, 16), torch.tensor([0, 1, 2, 0]), torch.tensor(origins).bool()
    losses = cross_entropy(task(images), labels, reduction="none")
    expected = 0.8 * losses[:3].mean() + 0.2 * losses[3] if len(set(origins)) == 2 else losses.mean()
    torch.testing.assert_close(task.training_step((images, labels, is_synthetic), 0), expected)


def test_loss_does_not_synchronize_with_device():
    def record_training_step_syncs():
        task = ClassificationTask(3, "tiny", mix_probability=0, normalize=False).to("cuda")
        batch = [tensor.to("cuda") for tensor in (torch.rand(4, 3, 16, 16), torch.arange(4) % 3, torch.arange(4) > 2)]
        with count_syncs() as syncs:
            task.training_step(batch, 0)
        return syncs

    assert not run_on_simulated_gpu(record_training_step_syncs)


def test_estimating_schedule_length_logs_nothing(boots, caplog):
    with caplog.at_level("INFO"):
        fit(
            make_boot_data(boots),
            ClassificationTask(6, "tiny"),
            max_epochs=1,
            limit_train_batches=1,
            limit_val_batches=0,
        )
    assert "GPU available" in caplog.text
    assert "Loading `train_dataloader`" not in caplog.text


def test_mixup_never_combines_real_and_synthetic_images():
    torch.manual_seed(0)
    task, inputs_seen = ClassificationTask(4, "tiny", mix_probability=1, normalize=False), []
    task.classifier.register_forward_pre_hook(lambda module, inputs: inputs_seen.append(inputs[0]))
    images = torch.tensor([0.0, 0.9, 0.1, 1.0])[:, None, None, None].expand(4, 3, 16, 16)
    for _ in range(20):
        task.training_step((images, torch.arange(4), torch.tensor([False, True, False, True])), 0)
    mixed = torch.stack(inputs_seen)
    assert mixed[:, ::2].max() < 0.101
    assert mixed[:, 1::2].min() > 0.899
    assert (mixed != images).flatten(1).any(1).sum() > 10


def test_batches_have_origin_only_while_task_runs(boots):
    class OriginCountingTask(ClassificationTask):
        def on_train_batch_start(self, batch, batch_idx):
            self.synthetic = int(batch[2].sum())

    data = make_boot_data(boots)
    assert fit(data, OriginCountingTask(6, "tiny"), max_steps=1).synthetic == 4
    assert len(next(iter(data.train_dataloader()))) == 2


def test_accuracy_is_logged_by_class_and_shot_count(tmp_path):
    class AlwaysFirst(ClassificationTask):
        def forward(self, images):
            return torch.eye(6)[[0] * len(images)]

    root = miniature.write_classes(tmp_path / "tail", train=25, val=2)
    min((root / "val/alder_boot").iterdir()).unlink()
    data = make_boot_data(root, imbalance=10)
    (scores,) = create_quiet_trainer().validate(AlwaysFirst(6, "tiny"), data, verbose=False)
    assert data.class_counts == [25, 14, 7, 4, 2, 1]
    del scores["val_loss"]
    expected = {"accuracy": 1 / 11, "mean_class_accuracy": 1 / 6, "accuracy_many": 1, "accuracy_medium": 0}
    assert scores == pytest.approx({f"val_{name}": value for name, value in (expected | {"accuracy_few": 0}).items()})


@pytest.mark.parametrize(
    ("model", "options"), [("timm/resnet50.a1_in1k", {}), ("vit_base_patch16_224.mae", {"img_size": 32, "depth": 1})]
)
def test_timm_backbones_train(boots, model, options):
    task = ClassificationTask(6, model, pretrained=False, model_options=options)
    before = task.classifier.get_classifier().weight.clone()
    fit(make_boot_data(boots), task, max_steps=1)
    assert not torch.equal(task.classifier.get_classifier().weight, before)


def test_clip_trains_only_its_adapters_on_both_towers(boots, tmp_path):
    data = make_boot_data(boots)
    task = ClassificationTask(6, str(save_clip(tmp_path / "clip")), data.class_names)
    before = {name: weight.clone() for name, weight in task.state_dict().items()}
    fit(data, task, max_steps=2)
    changed = [name for name, weight in task.state_dict().items() if not torch.equal(weight, before[name])]
    assert all("lora_" in name for name in changed)
    assert {name.split(".")[2] for name in changed} == {"text_model", "vision_model"}


def test_checkpoint_restores_trained_on(boots):
    task = fit(make_boot_data(boots).train_dataloader(), ClassificationTask(6, "tiny"), max_steps=1)
    task.trainer.save_checkpoint("saved.ckpt")
    assert ClassificationTask.load_from_checkpoint("saved.ckpt").trained_on == task.trained_on != ""
    checkpoint = torch.load("saved.ckpt")
    del checkpoint["provenance"]
    torch.save(checkpoint, "without.ckpt")
    torch.save(checkpoint | {"UsersOwnDataModule": {"trained_on": "these"}}, "with.ckpt")
    assert ClassificationTask.load_from_checkpoint("without.ckpt").trained_on == ""
    assert ClassificationTask.load_from_checkpoint("with.ckpt").trained_on == "these"


@pytest.mark.parametrize("passes_loader", [False, True])
@pytest.mark.parametrize("task_class", [DetectionTask, ClassificationTask])
def test_checkpoint_restores_class_names(scenes, boots, task_class, passes_loader):
    data = create_noise_data(scenes) if task_class is DetectionTask else make_boot_data(boots)
    task = fit(data.train_dataloader() if passes_loader else data, task_class(data.num_classes, "tiny"), max_steps=1)
    task.trainer.save_checkpoint("saved.ckpt")
    assert task_class.load_from_checkpoint("saved.ckpt").class_names == task.class_names == list(data.class_names)
    renamed = [name.upper() for name in data.class_names]
    assert task_class.load_from_checkpoint("saved.ckpt", class_names=renamed).class_names == renamed
