"""`load_from_checkpoint` restores a DataModule's arguments, or names those that it cannot restore."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import Noise, create_noise_data, fit, load_first_epoch
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule, SynthError, SyntheticCocoDataModule

CHECKPOINT = "saved/model.ckpt"


def fit_and_save(data):
    callbacks = [ModelCheckpoint("saved", "model")]
    return fit(data, max_epochs=1, limit_val_batches=0, enable_checkpointing=True, callbacks=callbacks).epochs[0]


def test_current_arguments_are_restored(scenes):
    data = SyntheticCocoDataModule(scenes, expansion=1, paste=True, max_size=np.int64(48), pool_dir="elsewhere")
    data.batch_size = 5
    expected = fit_and_save(data)
    restored = SyntheticCocoDataModule.load_from_checkpoint(CHECKPOINT, weights_only=True)
    assert (restored.root, restored.pool_dir, restored.batch_size) == (scenes, data.pool_dir, 5)
    assert fit(restored, max_epochs=1).epochs[0] == expected
    assert SyntheticCocoDataModule.load_from_checkpoint(CHECKPOINT, batch_size=2).batch_size == 2


def test_default_transforms_are_restored_with_their_size(boots):
    fit_and_save(BOBFewShotDataModule(boots, images_per_class=0, image_size=12, shots=2, return_origin=True))
    restored = BOBFewShotDataModule.load_from_checkpoint(CHECKPOINT)
    assert (restored.eval_dataset()[0][0].shape, restored.class_counts) == ((3, 12, 12), [2] * 6)


def test_objects_must_be_passed_again(scenes):
    expected = fit_and_save(create_noise_data(scenes))
    with pytest.raises(SynthError, match="does not store `generator`, `train_transform`, because"):
        SyntheticCocoDataModule.load_from_checkpoint(CHECKPOINT)
    restored = SyntheticCocoDataModule.load_from_checkpoint(
        CHECKPOINT, generator=Noise(), train_transform=v2.Identity()
    )
    assert sorted(load_first_epoch(restored)) == sorted(expected)


def test_modified_default_generator_is_not_restored_as_the_default(scenes):
    data = SyntheticCocoDataModule(scenes, expansion=1)
    data.generator.num_inference_steps = 3
    fit_and_save(data)
    with pytest.raises(SynthError, match="does not store `generator`"):
        SyntheticCocoDataModule.load_from_checkpoint(CHECKPOINT)


def test_checkpoint_without_arguments_needs_root(scenes):
    fit_and_save(create_noise_data(scenes))
    checkpoint = torch.load(CHECKPOINT, weights_only=True)
    del checkpoint["datamodule_hyper_parameters"]
    torch.save(checkpoint, CHECKPOINT)
    with pytest.raises(SynthError, match="stores no DataModule arguments"):
        SyntheticCocoDataModule.load_from_checkpoint(CHECKPOINT)
    assert SyntheticCocoDataModule.load_from_checkpoint(CHECKPOINT, root=scenes).root == scenes


class SubclassDataModule(SyntheticCocoDataModule):
    def __init__(self, root, side, expansion):
        super().__init__(root, max_size=side, expansion=expansion)
        self.side = side


class SavingDataModule(SyntheticCocoDataModule):
    def __init__(self, root, side, **kwargs):
        super().__init__(root, max_size=side, **kwargs)
        self.save_hyperparameters()


@pytest.mark.parametrize("cls", [SubclassDataModule, SavingDataModule])
def test_subclass_is_restored(scenes, cls):
    fit_and_save(cls(str(scenes), 40, expansion=1))
    restored = cls.load_from_checkpoint(CHECKPOINT)
    assert (type(restored), restored.max_size, restored.expansion) == (cls, 40, 1)
