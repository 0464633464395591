"""The work of selecting and refreshing samples is close to linear in the number of images per class."""

import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import Noise

import lightning_synth
from lightning_synth import BOBFewShotDataModule, Sample, miniature
from lightning_synth.generation import Source
from lightning_synth.mixing import Slots

PACKAGE_DIRECTORY = str(Path(lightning_synth.__file__).parent)
MAX_GROWTH = 13  # For 10 times the size. Quadratic work grows 100 times.


@contextmanager
def count_operations():
    """Yield a list whose only element counts the lines of the package that this thread executes."""
    counter, previous_trace = [0], sys.gettrace()

    def trace(frame, event, argument):
        counter[0] += event == "line"
        return trace if frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY) else None

    sys.settrace(trace)
    try:
        yield counter
    finally:
        sys.settrace(previous_trace)


@pytest.mark.parametrize("get_cycle_length", [lambda n: n, lambda n: n + 1, lambda n: 5 * n], ids=["n", "n+1", "5n"])
def test_refresh_planning_is_linear(get_cycle_length):
    def count_planning_operations(slot_count):
        class CountingArray(np.ndarray):
            """Adds the elements that are read to the count, because NumPy executes no Python lines for them."""

            def __getitem__(self, index):
                values = self.view(np.ndarray)[index]
                counter[0] += np.size(values)
                return values

        slots = Slots([Source(key, ()) for key in "ab"], [slot_count] * 2)
        slots.ordinals = slots.ordinals.view(CountingArray)
        with count_operations() as counter:
            for epoch in range(1, 9):
                slots.assign_ordinals(slots.plan_refresh(slot_count, lambda _: get_cycle_length(slot_count)), epoch)
        return counter[0]

    assert count_planning_operations(1000) < MAX_GROWTH * count_planning_operations(100)


class TinyNoise(Noise):
    def generate_sample(self, request):
        pixels = np.random.default_rng(request.seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
        return Sample(Image.fromarray(pixels), {"score": request.seed % 10})


@pytest.mark.parametrize("mode", ["cache", "online"])
def test_selection_with_rejections_is_linear(tmp_path, mode):
    root = miniature.write_classes(tmp_path / "classes", train=1, val=1, seed=0)

    def count_selection_operations(image_count):
        options = {"keep": lambda sample: sample.notes["score"] > 1, "mode": mode, "pool_dir": f"pool_{image_count}"}
        data = BOBFewShotDataModule(root, TinyNoise(), images_per_class=image_count, **options)
        synthetic_set = data.train_dataset().synthetic_set
        with count_operations() as counter:
            synthetic_set.apply_refresh(synthetic_set.plan_refresh(0.25))
            synthetic_set.generate_missing()
            samples = list(synthetic_set.get_samples(range(len(synthetic_set.slots))))
        assert sum(map(bool, samples)) == 6 * image_count
        return counter[0]

    assert count_selection_operations(150) < MAX_GROWTH * count_selection_operations(15)
