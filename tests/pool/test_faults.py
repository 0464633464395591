import json
import multiprocessing
import os
import random
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    Noise,
    Recorder,
    create_noise_data,
    fit,
    get_synthetic_hashes,
    hash_pixels,
    list_pool_images,
    load_first_epoch,
    summarize_batch,
)
from tqdm.auto import tqdm

from lightning_synth import BOBFewShotDataModule, Sample, SynthError, miniature

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


def start_child_process(function):
    def run_function():
        tqdm.set_lock(threading.RLock())  # A killed child could otherwise keep tqdm's shared lock.
        function()

    child = multiprocessing.get_context("fork").Process(target=run_function)
    child.start()
    return child


@pytest.fixture
def expected_samples(scenes):
    return load_first_epoch(create_noise_data(scenes, pool_dir="reference"))


@needs_fork
def test_twenty_kills_lose_and_corrupt_no_sample(scenes):
    rng, modification_times = random.Random(0), {}
    for _ in range(20):
        child = start_child_process(create_noise_data(scenes, expansion=101).generate)
        while child.is_alive() and len(list(Path("synth_pool").glob("*/samples/*/*.json"))) == len(modification_times):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.015))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        modification_times = {
            path: path.stat().st_mtime_ns for path in Path("synth_pool").glob("*/samples/*/*.json")
        } | modification_times

    generator = Noise()
    samples = load_first_epoch(create_noise_data(scenes, generator, expansion=101))
    assert modification_times
    assert len(generator.seeds) == 1200 - len(modification_times)
    assert all(path.stat().st_mtime_ns == modification_time for path, modification_time in modification_times.items())
    assert samples == load_first_epoch(create_noise_data(scenes, expansion=101, pool_dir="reference"))


@needs_fork
def test_two_writers_share_one_pool(scenes, expected_samples):
    writers = [start_child_process(create_noise_data(scenes, Noise(seconds=0.005)).generate) for _ in range(2)]
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert load_first_epoch(create_noise_data(scenes, mode="read_only")) == expected_samples


def test_full_disk_raises_and_the_next_run_resumes(scenes, expected_samples):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class DiskFillingNoise(Noise):
        def generate(self, requests):
            if len(self.seeds) == 8:
                while len(list(Path("synth_pool").glob("*/samples/*/*.json"))) < 8:  # Writes are asynchronous.
                    time.sleep(0.001)
                resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
            return super().generate(requests)

        def unload(self):
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    DiskFillingNoise.__name__ = "Noise"
    with pytest.raises(SynthError, match=r"Cannot write .*\.png.*free some space"):
        create_noise_data(scenes, DiskFillingNoise()).generate()
    assert len(list(Path("synth_pool").glob("*/samples/*/*"))) == 2 * 8
    generator = Noise()
    assert load_first_epoch(create_noise_data(scenes, generator)) == expected_samples
    assert len(generator.seeds) == 16


@pytest.mark.parametrize("corruption", ["truncated", "flipped", "deleted", "empty record", "wrong record", "hashes"])
def test_corrupt_sample_is_regenerated(scenes, expected_samples, corruption):
    load_first_epoch(create_noise_data(scenes))
    image = list_pool_images()[3]
    data, record = image.read_bytes(), image.with_suffix(".json")
    {
        "truncated": lambda: image.write_bytes(data[:500]),
        "flipped": lambda: image.write_bytes(data[:500] + bytes([data[500] ^ 1]) + data[501:]),
        "deleted": image.unlink,
        "empty record": lambda: record.write_text(""),
        "wrong record": lambda: record.write_text("[]"),
        "hashes": lambda: Path("synth_pool/hashes.json").write_text("{"),
    }[corruption]()
    generator = Noise()
    assert load_first_epoch(create_noise_data(scenes, generator)) == expected_samples
    assert len(generator.seeds) == (corruption != "hashes")


def test_image_corrupted_during_training_is_replaced_by_its_source_marked_real(scenes):
    loader = create_noise_data(scenes).train_dataloader()
    list_pool_images()[0].write_bytes(list_pool_images()[0].read_bytes()[:500])
    with pytest.warns(UserWarning, match="is corrupt"):
        samples = [sample for batch in loader for sample in summarize_batch(batch)]
    assert (len(samples), len(set(samples)), len(get_synthetic_hashes(samples))) == (36, 35, 23)


class FailingNoise(Noise):
    def __init__(self, should_fail, failure="black"):
        super().__init__()
        self.should_fail, self.failure = should_fail, failure

    def generate_sample(self, request):
        if not self.should_fail(request):
            return super().generate_sample(request)
        black = Image.new("RGB", (64, 64))
        return (
            Sample(black)
            if self.failure == "black"
            else Sample(super().generate_sample(request).image, rejected=self.failure)
        )


@pytest.mark.parametrize("mode", ["cache", "online"])
@pytest.mark.parametrize("failure", ["black", "flagged"])
def test_source_that_always_fails_uses_its_real_image(scenes, mode, failure):
    generator = FailingNoise(lambda request: request.source.record.image_id == 5, failure)
    samples = load_first_epoch(create_noise_data(scenes, generator, mode=mode))
    (real,) = {sample for sample in samples if sample[2] == 5}
    assert (samples.count(real), real[1], len(get_synthetic_hashes(samples))) == (3, False, 22)
    assert len(generator.seeds) == 22 + 2 * 3
    if mode == "cache":
        assert load_first_epoch(create_noise_data(scenes, generator)) == samples
        assert generator.loads == 1


def test_a_failed_sample_does_not_hide_that_keep_rejects_everything(scenes):
    generator = FailingNoise(lambda request: request.source.record.image_id == 5)
    with pytest.raises(SynthError, match=r"(\d+) of \1 generated images were rejected"):
        load_first_epoch(create_noise_data(scenes, generator, keep=lambda sample: False))


def test_a_class_without_a_usable_variant_trains_with_all_of_its_shots(boots):
    options = {"images_per_class": 3, "synthetic_ratio": None, "train_transform": lambda image: image}
    data = BOBFewShotDataModule(boots, Noise(), keep=lambda sample: bool(sample.labels[0]), **options)
    with pytest.warns(UserWarning, match="Too few samples"):
        dataset = data.train_dataset()
    examples = [dataset[index] for index in range(len(dataset))]
    assert sorted(Counter(hash_pixels(image) for image, label in examples if label == 0).values()) == [2, 2, 2]


def test_a_dataset_names_the_sample_whose_record_is_corrupt(scenes):
    dataset = create_noise_data(scenes).train_dataset()
    record = list_pool_images()[0].with_suffix(".json")
    record.write_text("{")
    with pytest.warns(UserWarning, match=rf"{record.stem}\.\* is corrupt"):
        assert sum(dataset[index][1]["is_synthetic"] for index in range(len(dataset))) == 23


def test_failed_sample_is_retried(scenes):
    generator = FailingNoise(lambda request: request.seed in generator.seeds[:3])
    assert len(get_synthetic_hashes(load_first_epoch(create_noise_data(scenes, generator)))) == 24
    assert len(generator.seeds) == 27


@pytest.mark.parametrize(("mode", "expansion"), [("cache", 3), ("cache", 1.25), ("online", 3)])
def test_mostly_failed_fill_raises_with_the_cause_and_records_nothing(scenes, mode, expansion):
    with pytest.raises(SynthError, match="Most generated images cannot be used: the image is blank"):
        load_first_epoch(create_noise_data(scenes, FailingNoise(lambda request: True), mode=mode, expansion=expansion))
    samples = load_first_epoch(
        create_noise_data(scenes, FailingNoise(lambda request: False), mode=mode, expansion=expansion)
    )
    assert len(get_synthetic_hashes(samples)) == 12 * (expansion - 1)


def test_non_finite_images_never_train(scenes):
    with pytest.raises(SynthError, match="not finite"):
        create_noise_data(scenes, miniature.recon(guidance_scale=1e38, num_inference_steps=2)).generate()
    assert not list_pool_images()


class MemoryLimitedNoise(Noise):
    batch_size = 8

    def __init__(self, max_batch_size):
        super().__init__()
        self.max_batch_size, self.batch_sizes = max_batch_size, []

    def generate(self, requests):
        self.batch_sizes.append(len(requests))
        if len(requests) > self.max_batch_size:
            raise torch.OutOfMemoryError
        return super().generate(requests)


def test_out_of_memory_halves_the_batch(scenes, expected_samples):
    with pytest.raises(SynthError, match="Out of memory while generating one image"):
        load_first_epoch(create_noise_data(scenes, MemoryLimitedNoise(max_batch_size=0)))
    generator = MemoryLimitedNoise(max_batch_size=3)
    assert load_first_epoch(create_noise_data(scenes, generator)) == expected_samples
    assert generator.batch_sizes == [8, 4] + [2] * 12


def test_image_of_the_wrong_size_raises(scenes):
    class SmallNoise(Noise):
        def generate_sample(self, request):
            return Sample(super().generate_sample(request).image.resize((32, 32)))

    with pytest.raises(SynthError, match="Resize it"):
        load_first_epoch(create_noise_data(scenes, SmallNoise()))


@pytest.mark.parametrize("mode", ["cache", "online"])
def test_generation_preserves_rng_grad_and_autocast_state(scenes, mode):
    class RngConsumingNoise(Noise):
        def load(self, workspace):
            torch.rand(1)

        def generate(self, requests):
            assert not torch.is_grad_enabled()
            assert not torch.is_autocast_enabled("cpu")
            torch.rand(1), np.random.rand(), random.random()
            return super().generate(requests)

    class StateCheckingRecorder(Recorder):
        def training_step(self, batch, batch_idx):
            assert (self.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (True, True, True)
            return super().training_step(batch, batch_idx)

    def get_next_random_values(generator):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        with torch.autocast("cpu"):
            load_first_epoch(create_noise_data(scenes, generator, mode=mode))
            assert torch.is_autocast_enabled("cpu")
        fit(
            create_noise_data(scenes, generator, mode=mode, expansion=4),
            StateCheckingRecorder(),
            max_epochs=2,
            precision="bf16-mixed",
        )
        return torch.rand(1).item(), np.random.rand(), random.random()

    assert get_next_random_values(RngConsumingNoise()) == get_next_random_values(Noise())


def test_record_cannot_point_outside_its_pool(scenes, expected_samples):
    load_first_epoch(create_noise_data(scenes))
    record = list_pool_images()[0].with_suffix(".json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"source": "../../x", "lossless": "../../x"}))
    assert load_first_epoch(create_noise_data(scenes, mode="read_only")) == expected_samples


class ExhaustibleNoise(Noise):
    """Rejects every attempt after its first `remaining_count` images."""

    remaining_count = 24

    def generate_sample(self, request):
        self.remaining_count -= 1
        return Sample(super().generate_sample(request).image, rejected=None if self.remaining_count >= 0 else "flagged")


def test_consecutive_failures_do_not_stop_a_mostly_usable_pool(scenes):
    generator = ExhaustibleNoise()
    create_noise_data(scenes, generator).generate()
    assert len(get_synthetic_hashes(load_first_epoch(create_noise_data(scenes, generator, expansion=4)))) == 24


def test_online_stops_once_most_have_failed(scenes):
    generator = ExhaustibleNoise()
    generator.remaining_count = 4
    with pytest.raises(SynthError, match="flagged"):
        load_first_epoch(create_noise_data(scenes, generator, mode="online"))
