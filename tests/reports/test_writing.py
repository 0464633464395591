import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import Noise, create_noise_data, read_directory

from lightning_synth import BOBFewShotDataModule, LoRA, SynthError, miniature
from lightning_synth.cli import main
from lightning_synth.reports import write_report


@pytest.fixture
def data(scenes):
    create_noise_data(scenes).generate()
    return create_noise_data(scenes)


@pytest.fixture
def command(data):
    settings = {"root": str(data.root), "generator": {"class_path": "support.Noise"}, "expansion": 3}
    config = {"trainer": {"max_epochs": 1}, "data": {"class_path": "SyntheticCocoDataModule", "init_args": settings}}
    Path("run.yaml").write_text(yaml.safe_dump(config))
    return ["report", "-c", "run.yaml", "--out", "pages/pool.html"]


def test_the_pool_is_only_read_and_only_training_images_are_used(data):
    Path("synth_pool/hashes.json").unlink()
    before, measured_images = read_directory("synth_pool"), set()

    def extract_features(images):
        measured_images.update(image.tobytes() for image in images)
        return np.array([image.getpixel((0, 0)) for image in images])

    write_report(data, feature_model=extract_features)

    assert read_directory("synth_pool") == before
    assert (data.generator.loads, data.generator.seeds, data.mode) == (0, [], "cache")
    assert {record.load().tobytes() for record in data.splits["train"]} <= measured_images
    assert not {record.load().tobytes() for record in data.splits["val"]} & measured_images


def test_bob_is_reported_without_its_captioner(boots):
    calls = []

    def captioner(images, question):
        calls.append(question)
        return ["a meadow"] * len(images)

    captioner.recipe = dict  # without a recipe, it may be called to compute the pool key

    def make_data():
        bob = miniature.bob(captioner=captioner, lora=LoRA(images_per_step=1, max_steps=1), num_inference_steps=1)
        return BOBFewShotDataModule(boots, bob, shots=1, images_per_class=1)

    make_data().generate()
    calls.clear()
    assert "meadow" in write_report(make_data(), feature_model=None).read_text()
    shutil.rmtree(next(Path("synth_pool").glob("captions-*")))
    with pytest.raises(SynthError, match="has no caption"):
        write_report(make_data(), feature_model=None)
    assert calls == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "does not exist"), ({"mode": "online"}, "stores nothing"), ({"expansion": 1}, "real only")],
)
def test_no_pool_is_an_error_that_leaves_nothing_behind(scenes, options, cause):
    with pytest.raises(SynthError, match=cause):
        write_report(create_noise_data(scenes, **options), feature_model=None)
    assert list(Path().iterdir()) == []


def test_an_empty_pool_is_an_error(data):
    shutil.rmtree(next(Path("synth_pool").glob("*/samples")))
    with pytest.raises(SynthError, match=r"no usable sample.*lightning-synth generate"):
        write_report(data, feature_model=None)


def test_one_sample_is_too_few_for_fid_but_gets_a_page(scenes, feature_model_directory):
    data = create_noise_data(scenes, Noise())
    data.preview(sources=1, variants=1)
    assert "need at least two" in write_report(data, feature_model=feature_model_directory).read_text()


def test_only_an_earlier_report_is_replaced(data):
    first = write_report(data, feature_model=None, sources=1).read_bytes()
    assert write_report(data, feature_model=None, sources=2).read_bytes() != first
    assert write_report(data, feature_model=None, sources=1).read_bytes() == first

    Path("mine.html").write_text("<!DOCTYPE html>\nmine")
    for out, cause in {
        "mine.html": "not an earlier",
        "synth_pool": "not a file",
        "mine.html/a": "Cannot write",
    }.items():
        with pytest.raises(SynthError, match=cause):
            write_report(data, out, feature_model=None)
    assert Path("mine.html").read_text() == "<!DOCTYPE html>\nmine"


def test_the_command_suggests_null_when_the_feature_model_cannot_load(command, capsys):
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match=r"model empty: .*`--feature_model null`"):
        main([*command, "--feature_model", "empty"])
    assert not Path("pages").exists()

    main([*command, "--feature_model", "null"])
    assert capsys.readouterr().out == "Wrote pages/pool.html\n"
    assert "are omitted" in Path("pages/pool.html").read_text()
    main([*command, "--feature_model", "null", "--csv", "scores.csv"])
    assert len(Path("scores.csv").read_text().splitlines()) == 1 + 24


@pytest.mark.slow
def test_the_default_feature_model_is_named(command):
    main(command)
    assert "facebook/dinov2-small features" in Path("pages/pool.html").read_text()
