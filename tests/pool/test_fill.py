import io
import pickle
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import requests
import torch
from PIL import Image
from support import Noise, create_noise_data, fit, list_pool_images, load_first_epoch

from lightning_synth import BOBFewShotDataModule, Sample, SynthError
from lightning_synth.callbacks import RefreshPool
from lightning_synth.generation import DistributedContext, host_work
from lightning_synth.generation.loaded_generator import call_generator
from lightning_synth.generation.protocol import GeneratorWrapper
from lightning_synth.pool import Pool


def build_http_error(status):
    response = requests.Response()
    response.status_code = status
    return requests.HTTPError(response=response)


class ServerError(Exception):
    code, status = 503, "UNAVAILABLE"


class UnreliableNoise(Noise):
    """Raises `error` `failure_count` times after its first batch."""

    def __init__(self, error, failure_count):
        super().__init__()
        self.error, self.failure_count = error, failure_count

    def generate(self, requests):
        if self.seeds and self.failure_count:
            self.failure_count -= 1
            raise self.error
        return super().generate(requests)


@pytest.fixture
def sleep_durations(monkeypatch):
    durations = []
    monkeypatch.setattr("time.sleep", lambda seconds: seconds and durations.append(seconds))
    return durations


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        requests.ReadTimeout(),
        build_http_error(429),
        urllib.error.URLError(ConnectionResetError()),
        ServerError(),
    ],
    ids=repr,
)
def test_transient_error_is_retried_with_backoff(scenes, sleep_durations, error):
    assert load_first_epoch(create_noise_data(scenes, UnreliableNoise(error, 3))) == load_first_epoch(
        create_noise_data(scenes, pool_dir="reference")
    )
    assert sleep_durations == [1, 2, 4]


def test_persistent_error_stops_the_fill_and_keeps_finished_samples(scenes, sleep_durations):
    with pytest.raises(
        SynthError, match=r"UnreliableNoise still fails after 63 seconds of retries \(TimeoutError: slow\)"
    ):
        create_noise_data(scenes, UnreliableNoise(TimeoutError("slow"), 100)).generate()
    assert len(list_pool_images()) == 4


@pytest.mark.parametrize("error", [KeyError("bug"), build_http_error(401)], ids=repr)
def test_permanent_error_is_not_retried(scenes, sleep_durations, error):
    with pytest.raises(type(error)):
        create_noise_data(scenes, UnreliableNoise(error, 1)).generate()
    assert not sleep_durations


def test_host_work_overlaps_and_device_work_is_exclusive(scenes):
    class Overlapping(Noise):
        overlaps, on_device, all_on_host = True, threading.Lock(), threading.Barrier(3, timeout=60)

        def generate(self, requests):
            with host_work():
                self.all_on_host.wait()
            assert self.on_device.acquire(blocking=False)
            assert not torch.is_grad_enabled()
            samples = super().generate(requests)
            self.on_device.release()
            return samples

    overlapped = load_first_epoch(create_noise_data(scenes, Overlapping(seconds=0.001)))
    assert overlapped == load_first_epoch(create_noise_data(scenes, pool_dir="reference"))


def test_non_overlapping_generator_is_not_reentered_inside_an_overlapping_wrapper(scenes):
    class Stateful(Noise):
        is_busy = False

        def generate(self, requests):
            assert not self.is_busy
            self.is_busy = True
            with host_work():  # As a detector that it calls would.
                samples = super().generate(requests)
            self.is_busy = False
            return samples

    class Overlapping(GeneratorWrapper):
        overlaps = True

        def recipe(self):
            return {}

        def generate(self, requests):
            return call_generator(self.generator, requests)

    create_noise_data(scenes, Overlapping(Stateful(seconds=0.005))).generate()
    assert len(list_pool_images()) == 24


def test_threads_share_a_halved_batch_size(scenes, caplog):
    class MemoryLimitedNoise(Noise):
        overlaps, batch_size, all_started = True, 8, threading.Barrier(3, timeout=60)

        def generate(self, requests):
            if len(requests) == 8:
                with host_work():
                    self.all_started.wait()
            if len(requests) > 2:
                raise torch.OutOfMemoryError
            return super().generate(requests)

    create_noise_data(scenes, MemoryLimitedNoise()).generate()
    assert [line[-2:] for line in caplog.messages if "Out of memory" in line] == ["4.", "2."]


def test_non_overlapping_generator_runs_in_the_calling_thread_during_writes(scenes, monkeypatch):
    second_batch_started, write_sample = threading.Event(), Pool.write

    class SignalingNoise(Noise):
        def generate(self, requests):
            assert threading.current_thread() is threading.main_thread()
            if self.seeds:
                second_batch_started.set()
            return super().generate(requests)

    def write_after_second_batch_starts(*args):
        assert second_batch_started.wait(60)
        return write_sample(*args)

    monkeypatch.setattr(Pool, "write", write_after_second_batch_starts)
    create_noise_data(scenes, SignalingNoise()).generate()
    assert len(list_pool_images()) == 24


def test_overlapping_generator_stays_in_the_thread_of_a_torch_function_mode(scenes):
    class OverlappingNoise(Noise):
        overlaps = True

        def generate(self, requests):
            threads.add(threading.current_thread())
            return super().generate(requests)

    threads = set()
    with torch.device("cpu"):
        create_noise_data(scenes, OverlappingNoise()).generate()
    assert threads == {threading.main_thread()}


def test_large_image_is_stored_as_pillows_quality_95_jpeg_without_subsampling(boots):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 301, 3), dtype=np.uint8))
    generator, expected = Noise(), io.BytesIO()
    generator.generate = lambda requests: [Sample(image) for _ in requests]
    BOBFewShotDataModule(boots, generator, images_per_class=1).generate()
    image.save(expected, "JPEG", quality=95, subsampling=0)
    assert {Image.open(path).tobytes() for path in list_pool_images()} == {Image.open(expected).tobytes()}


@pytest.mark.parametrize(("lists_its_model", "loads"), [(True, 1), (False, 3)])
def test_listed_models_are_loaded_once_for_all_refreshes(scenes, lists_its_model, loads):
    class NoiseWithModel(Noise):
        def load(self, workspace):
            super().load(workspace)
            self.model = torch.nn.Linear(1, 1)
            workspace.models += [self.model, torch.nn.Identity()] * lists_its_model

        def unload(self):
            self.model = None

    generator = NoiseWithModel()
    fit(create_noise_data(scenes, generator), max_epochs=3, callbacks=[RefreshPool()])
    assert (generator.loads, len(generator.seeds), generator.model) == (loads, 24 + 2 * 6, None)


@dataclass(frozen=True)
class ThreadContext(DistributedContext):
    """Ranks as threads. A collective operation that only one rank calls breaks the barrier."""

    barrier: threading.Barrier = None
    messages: dict = None

    def gather(self, value):
        self.messages[self.rank] = pickle.dumps(value)
        self.barrier.wait()
        values = [pickle.loads(self.messages[rank]) for rank in range(self.size)]
        self.barrier.wait()
        return values


def generate_on_two_ranks(root, **options):
    """Return the seeds that the ranks generated."""
    barrier, messages = threading.Barrier(2, timeout=20), {}
    ranks = [create_noise_data(root, **options) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(
            threads.map(
                lambda rank: ranks[rank].generate(world=ThreadContext(rank, 2, barrier=barrier, messages=messages)),
                (0, 1),
            )
        )
    return [seed for data in ranks for seed in data.generator.seeds]


def test_ranks_agree_on_a_large_pool_that_is_empty_partly_full_or_full(scenes):
    assert len(generate_on_two_ranks(scenes, expansion=10)) == len(list_pool_images()) == 108
    assert len(generate_on_two_ranks(scenes, expansion=11)) == len(list_pool_images()) - 108 == 12
    assert not generate_on_two_ranks(scenes, expansion=11)


def test_ranks_agree_on_the_spare_variants_of_a_read_only_pool(scenes):
    data = create_noise_data(scenes)
    data.generate(variants=3)
    data.reject(list_pool_images()[0])
    assert not generate_on_two_ranks(scenes, mode="read_only")


def test_one_background_failure_does_not_stop_a_run_with_a_usable_pool(scenes):
    create_noise_data(scenes).generate()
    generator = Noise()
    generator.generate_sample = lambda request: Sample(request.source.record.load(), rejected="flagged")
    module = fit(create_noise_data(scenes, generator), max_epochs=2, callbacks=[RefreshPool(0.05, device="cpu:1")])
    assert sum(is_synthetic for _, is_synthetic, _ in module.epochs[1]) == 23
