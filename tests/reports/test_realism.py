import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from scipy.linalg import sqrtm

from lightning_synth import SynthError
from lightning_synth.reports import DEFAULT_FEATURE_MODEL, load_feature_model, measure_realism


def get_color(images):
    return torch.tensor([image.getpixel((0, 0)) for image in images]) / 255


def make_solid_images(seed, min_value=0, count=40):
    colors = np.random.default_rng(seed).integers(min_value, min_value + 128, (count, 3))
    return [Image.new("RGB", (8 + index, 8), tuple(color)) for index, color in enumerate(colors.tolist())]


def test_scores_follow_their_definitions():
    real, shifted = make_solid_images(0), make_solid_images(1, min_value=100)
    x, y = get_color(real).double().numpy(), get_color(shifted).double().numpy()
    root = sqrtm(np.cov(x.T) @ np.cov(y.T)).real
    fid = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(np.cov(x.T) + np.cov(y.T) - 2 * root)
    xx, yy, xy = ((a @ b.T / 3 + 1) ** 3 for a, b in [(x, x), (y, y), (x, y)])
    off_diagonal = ~np.eye(40, dtype=bool)

    scores = measure_realism(real, shifted, get_color)

    assert scores.fid == pytest.approx(fid)
    assert scores.kid == pytest.approx(xx[off_diagonal].mean() + yy[off_diagonal].mean() - 2 * xy.mean(), rel=0.05)
    assert abs(measure_realism(real, make_solid_images(2), get_color).kid) < scores.kid / 20


def test_realism_is_seeded_and_preserves_the_global_random_state(feature_model_directory):
    sets, state = (make_solid_images(0), make_solid_images(1)), torch.get_rng_state()
    first = measure_realism(*sets, feature_model_directory)
    assert torch.equal(torch.get_rng_state(), state)

    torch.rand(1)
    model = load_feature_model(feature_model_directory)
    assert measure_realism(*sets, model) == first
    assert measure_realism(*sets, model, seed=1).kid != first.kid


def test_invalid_arguments_raise(feature_model_directory):
    with pytest.raises(SynthError, match="device"):
        load_feature_model(feature_model_directory, device="gpu")
    with pytest.raises(SynthError, match="at least 2"):
        measure_realism(make_solid_images(0), make_solid_images(1, count=1), get_color)
    with pytest.raises(SynthError, match="one row of finite values"):
        measure_realism(make_solid_images(0), make_solid_images(1), lambda images: get_color(images) * torch.nan)


@pytest.mark.slow
def test_dinov2_finds_blurred_images_less_real(shared_data):
    images = [Image.open(path) for path in sorted((shared_data / "bccd" / "JPEGImages").iterdir())[:24]]
    real, others = images[::2], images[1::2]
    model = load_feature_model(DEFAULT_FEATURE_MODEL)
    sharp = measure_realism(real, others, model)
    blurred = measure_realism(real, [image.filter(ImageFilter.GaussianBlur(12)) for image in others], model)
    assert blurred.fid > sharp.fid
    assert blurred.kid > sharp.kid
