import numpy as np
import pytest
import torch
from PIL import Image
from random_models import save_clip
from support import Noise
from torch.utils.data import DataLoader

from lightning_synth import BOBFewShotDataModule, ClassCheck
from lightning_synth.data import read_dataset
from lightning_synth.errors import SettingError
from lightning_synth.generation import Sample, Source, Workspace
from lightning_synth.perception.features import compute_thumbnail_features

RED, GREEN, BLUE, GRAY = (200, 60, 60), (60, 200, 60), (60, 60, 200), (128, 128, 128)


def make_image(color, rng):
    return Image.fromarray((color + rng.integers(-50, 51, (8, 8, 3))).astype(np.uint8))


def make_workspace(root, colors, shots, rng):
    for label, (color, count) in enumerate(zip(colors, np.broadcast_to(shots, len(colors)), strict=True)):
        (directory := root / f"train/class_{label}").mkdir(parents=True)
        for index in range(count):
            make_image(color, rng).save(directory / f"{index}.png")
    catalog = read_dataset(root, format="folders")
    classes = [[record for record in catalog.splits["train"] if record.label == label] for label in range(len(colors))]
    return Workspace(catalog.class_names, [Source(str(label), records) for label, records in enumerate(classes)])


@pytest.fixture
def load_check(tmp_path):
    """Loads a check on shots of `colors`, and returns a function that checks 40 images of a color as a label."""

    def load(colors, shots=5, model=compute_thumbnail_features, seed=0):
        rng, check = np.random.default_rng(seed), ClassCheck(model)
        check.load(make_workspace(tmp_path / str(seed), colors, shots, rng))
        return lambda color, label: check.judge([Sample(make_image(color, rng), labels=[label]) for _ in range(40)])

    return load


@pytest.mark.parametrize("colors", [[RED, GREEN], [RED, GREEN, BLUE]])
def test_image_of_another_class_is_rejected_with_both_names(load_check, colors):
    check_images = load_check(colors)
    assert set(check_images(RED, 0)) == set(check_images(GREEN, 1)) == {None}
    assert set(check_images(GREEN, 0)) == {"it looks more like class_1 than class_0"}


@pytest.mark.parametrize(("classes", "shots"), [(2, 2), (2, 5), (8, 5)])
@pytest.mark.parametrize("seed", range(4))
def test_nothing_is_rejected_when_classes_are_indistinguishable(load_check, classes, shots, seed):
    check_images = load_check([GRAY] * classes, shots, seed=seed)
    assert {reason for label in range(classes) for reason in check_images(GRAY, label) + check_images(RED, label)} == {
        None
    }


def test_loading_shows_progress(load_check, capsys):
    load_check([RED, GREEN])
    assert "Embedding the shots" in capsys.readouterr().err


def test_nothing_is_rejected_when_features_are_constant(load_check):
    assert set(load_check([RED, GREEN], model=lambda images: torch.ones(len(images), 4))(GREEN, 0)) == {None}


@pytest.mark.parametrize(("classes", "shots"), [(1, 5), (3, 1)])
def test_one_class_or_one_shot_loads_no_model(tmp_path, classes, shots):
    rng, check = np.random.default_rng(0), ClassCheck("no/such-model")
    workspace = make_workspace(tmp_path, [RED, GREEN, BLUE], shots, rng)
    check.load(Workspace(workspace.class_names[:classes], workspace.sources[:classes]))
    assert check.judge([Sample(make_image(GREEN, rng), labels=[0])]) == [None]


def test_class_with_one_shot_is_not_checked(load_check):
    check_images = load_check([RED, GREEN, BLUE], shots=[5, 5, 1])
    assert not any(check_images(RED, 2))
    assert all(check_images(BLUE, 0))


def test_similar_classes_keep_their_images_and_reject_third_class(load_check):
    check_images = load_check([RED, RED, GREEN, BLUE, GRAY])
    assert sum(map(bool, check_images(RED, 0) + check_images(RED, 1))) <= 8
    assert all(check_images(GREEN, 0))


def test_transformers_model_filters_and_preserves_random_state(load_check, tmp_path):
    directory = save_clip(tmp_path / "clip")
    state = torch.get_rng_state()
    check_images = load_check([RED, GREEN, BLUE], model=directory)
    assert not any(check_images(RED, 0))
    assert all(check_images(BLUE, 0))
    assert torch.equal(torch.get_rng_state(), state)


def test_detection_data_and_invalid_leniency_raise(scenes):
    catalog = read_dataset(scenes)
    with pytest.raises(SettingError, match="Use it for classification"):
        ClassCheck().load(Workspace(catalog.class_names, [Source("one", catalog.splits["train"][:1])]))
    with pytest.raises(SettingError, match="`leniency` is 90"):
        ClassCheck(leniency=90)


def test_as_keep_argument_it_removes_misclassified_images(tmp_path):
    class RandomColorGenerator(Noise):
        def generate_sample(self, request):
            rng = np.random.default_rng(request.seed)
            return Sample(make_image([RED, GREEN, BLUE][rng.integers(3)], rng))

    make_workspace(tmp_path, [RED, GREEN, BLUE], 5, np.random.default_rng(0))
    options = {"images_per_class": 5, "image_size": 8, "val_fraction": 0, "return_origin": True}
    data = BOBFewShotDataModule(
        tmp_path, RandomColorGenerator(), keep=ClassCheck(compute_thumbnail_features), **options
    )
    examples = [example for example in DataLoader(data.train_dataset(), batch_size=None) if example[2]]
    assert len(examples) == 15
    assert all(image.mean((1, 2)).argmax() == label for image, label, _ in examples)
