import csv
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from PIL import Image
from support import create_noise_data, fit, get_synthetic_hashes

from lightning_synth import SynthError, miniature
from lightning_synth.callbacks import LogSamples, RatioSchedule, RefreshPool


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("schedule", "counts"),
    [
        (RatioSchedule("linear", 1 / 2, 0), [18, 12, 6, 0]),
        (RatioSchedule("cosine", 0, 1), [0, 9, 27, 36]),
        (RatioSchedule({1: 0.25, -1: 0}), [24, 9, 9, 0]),
        (RatioSchedule(lambda epoch: epoch % 2 / 2), [0, 18, 0, 18]),
    ],
    ids=["linear", "cosine", "steps", "function"],
)
def test_model_receives_the_scheduled_ratio(scenes, schedule, counts, workers):
    epochs = fit(create_noise_data(scenes, num_workers=workers), max_epochs=4, callbacks=[schedule]).epochs
    assert [sum(is_synthetic for _, is_synthetic, _ in epoch) for epoch in epochs.values()] == counts
    assert all(len(epoch) == 36 for epoch in epochs.values())


def test_schedule_follows_max_steps_and_requires_a_run_length(scenes):
    epochs = fit(create_noise_data(scenes), max_steps=18, callbacks=[RatioSchedule("linear", 0.5, 0)]).epochs
    assert [len(get_synthetic_hashes(epoch)) for epoch in epochs.values()] == [18, 9, 0]
    with pytest.raises(SynthError, match="max_epochs"):
        fit(create_noise_data(scenes), max_epochs=-1, callbacks=[RatioSchedule()])
    with pytest.raises(SynthError, match="ratio of epoch 0"):
        fit(create_noise_data(scenes), max_epochs=1, callbacks=[RatioSchedule(lambda epoch: 2)])


def test_actual_ratio_and_generation_stats_are_logged(scenes):
    data, logger = create_noise_data(scenes, miniature.recon(num_inference_steps=2), expansion=1.5), CSVLogger("logs")
    fit(data, max_epochs=2, logger=logger, callbacks=[RefreshPool(0.5), RatioSchedule({1: 0.5})])
    with Path(logger.log_dir, "metrics.csv").open() as file:
        first, second = ({name: float(value) for name, value in row.items()} for row in csv.DictReader(file))
    assert (first["synth/ratio"], second["synth/ratio"]) == (pytest.approx(1 / 3), 0.5)
    assert (first["synth/images_made"], second["synth/images_made"]) == (6, 9)
    assert 0 < first["synth/seconds"] < second["synth/seconds"]
    assert 0 < second["synth/rectified_share"] < 1


@pytest.mark.parametrize("mode", ["cache", "online"])
def test_samples_are_saved_to_a_directory(scenes, mode):
    fit(create_noise_data(scenes, mode=mode), max_epochs=3, callbacks=[LogSamples(sources=3, every_n_epochs=2)])
    assert sorted(path.name for path in Path("synth_samples").iterdir()) == ["epoch_0.png", "epoch_2.png"]
    assert Image.open("synth_samples/epoch_0.png").tobytes() == create_noise_data(scenes).preview(3).tobytes()


def test_samples_are_logged_to_tensorboard(scenes):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = TensorBoardLogger("logs")
    fit(create_noise_data(scenes), max_epochs=2, logger=logger, callbacks=[LogSamples(), RefreshPool(1)])
    first, second = EventAccumulator(logger.log_dir).Reload().Images("synth/samples")
    assert first.encoded_image_string != second.encoded_image_string


def test_samples_are_logged_to_wandb(scenes, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}.items():
        monkeypatch.setenv(name, value)
    logger = WandbLogger(save_dir=".", offline=True)
    fit(create_noise_data(scenes), max_epochs=1, logger=logger, callbacks=[LogSamples(sources=2)])
    logger.experiment.finish()
    (path,) = Path("wandb").glob("offline-run-*/files/media/images/**/*.png")
    assert Image.open(path).tobytes() == create_noise_data(scenes).preview(2).tobytes()
