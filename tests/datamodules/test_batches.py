"""Pixels are transferred to the device as uint8, but every reader of a batch or a Dataset gets float32."""

import pytest
import torch
from support import Noise, Recorder, create_noise_data, fit, load_first_epoch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule


@pytest.fixture(params=["detection", "classification"])
def create_data(request):
    if request.param == "detection":
        return lambda **options: create_noise_data(request.getfixturevalue("scenes"), **options)
    settings = {"images_per_class": 2, "image_size": 16, "return_origin": True}
    return lambda **options: BOBFewShotDataModule(request.getfixturevalue("boots"), Noise(), **settings | options)


class TransferRecorder(TorchFunctionMode):
    """Records the dtype of every image that is moved."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and args[0].ndim >= 3:
            self.dtypes.add(args[0].dtype)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("num_workers", [0, 1])
def test_trainer_transfers_uint8_and_module_receives_float32(create_data, num_workers):
    with TransferRecorder() as transfers:
        module = fit(create_data(num_workers=num_workers), max_epochs=1)
    assert transfers.dtypes == {torch.uint8}
    assert module.epochs[0] == load_first_epoch(create_data())


@pytest.mark.filterwarnings("ignore:You have overridden")
@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
def test_transfer_hook_receives_float32_and_its_changes_persist(create_data, hook):
    def zero_images(self, batch, dataloader_idx):
        for image in batch[0]:
            assert (image.dtype, image.max() <= 1) == (torch.float32, True)
            image.zero_()
        return batch

    module = fit(create_data(), type("Blanking", (Recorder,), {hook: zero_images})(), max_epochs=1)
    assert len({pixels for pixels, _, _ in module.epochs[0]}) == 1


def test_trainer_precision_applies_to_images(create_data):
    class DtypeRecorder(Recorder):
        def training_step(self, batch, batch_idx):
            self.image_dtype = batch[0][0].dtype
            return super().training_step(batch, batch_idx)

    assert fit(create_data(), DtypeRecorder(), max_epochs=1, precision="64-true").image_dtype == torch.float64


def test_loader_and_dataset_return_float32_outside_the_trainer(create_data):
    fit(data := create_data(), max_epochs=1)
    loader = data.trainer.val_dataloaders
    custom_loader = DataLoader(loader.dataset, 2, collate_fn=data.collate_fn)
    for image in (next(iter(loader))[0][0], next(iter(custom_loader))[0][0], loader.dataset[0][0]):
        torch.testing.assert_close(image, data.eval_dataset()[0][0], rtol=0, atol=0)


def test_mixed_uint8_and_float_examples_have_the_same_scale(boots):
    random_conversion = v2.Compose([v2.Resize((8, 8)), v2.RandomApply([v2.ToDtype(torch.float32, scale=True)])])
    data = BOBFewShotDataModule(boots, Noise(), images_per_class=2, train_transform=random_conversion)
    assert max(images.max() for images, _ in data.train_dataloader()) <= 1
