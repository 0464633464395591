"""The composition and order of an epoch."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    Noise,
    create_noise_data,
    fit,
    get_synthetic_hashes,
    list_pool_images,
    load_first_epoch,
    summarize_batch,
)

from lightning_synth import SynthError
from lightning_synth.generation import Source
from lightning_synth.mixing import Slots
from lightning_synth.mixing.dataset import plan_epoch, plan_index_ranges


@pytest.mark.parametrize(("expansion", "count"), [(2, 12), (3, 24), (1.5, 6), (2.25, 15)])
def test_epoch_has_every_sample_once(scenes, expansion, count):
    samples = load_first_epoch(create_noise_data(scenes, expansion=expansion))
    assert len(set(samples)) == len(samples) == 12 + count
    assert len(get_synthetic_hashes(samples)) == count
    per_source = Counter(image_id for _, _, image_id in samples).values()
    assert max(per_source) - min(per_source) <= 1


def test_expansion_one_is_real_only_and_loads_no_generator(scenes, tmp_path):
    generator = Noise()
    samples = load_first_epoch(create_noise_data(scenes, generator, expansion=1, pool_dir=tmp_path / "pool"))
    assert (len(samples), get_synthetic_hashes(samples), generator.loads) == (12, set(), 0)
    assert not (tmp_path / "pool").exists()


@pytest.mark.parametrize("ratio", [0, 0.3, 0.5, 1])
def test_every_batch_has_the_ratio(scenes, ratio):
    for batches in fit(create_noise_data(scenes, synthetic_ratio=ratio, batch_size=7), max_epochs=2).batches.values():
        assert sum(map(len, batches)) == 36
        assert all(abs(sum(flag for _, flag, _ in batch) - ratio * len(batch)) < 1 for batch in batches)


sizes, seeds = st.integers(1, 60), st.integers(0, 999)


@given(sizes, sizes, st.floats(0, 1), st.integers(1, 3), seeds)
def test_real_and_synthetic_samples_cycle_evenly_within_and_across_epochs(real, slots, ratio, ranks, seed):
    epochs = [plan_epoch(real, slots, ratio, seed, epoch, ranks) for epoch in range(4)]
    for orders in (epochs[1], np.stack(epochs)):
        counts = np.bincount(orders.ravel(), minlength=real + slots)
        assert np.ptp(counts[:real]) <= 1
        assert np.ptp(counts[real:]) <= 1
    for order in epochs[0]:
        assert np.abs(np.cumsum(order >= real) - ratio * np.arange(1, len(order) + 1)).max() <= 0.5 + 1e-9


@given(sizes, st.integers(0, 20), sizes, st.none() | st.floats(0, 0.3), seeds)
def test_empty_images_keep_their_fraction_in_both_plans(nonempty, empty, slots, ratio, seed):
    empty, rng = min(empty, nonempty // 2), np.random.default_rng(seed)
    real = nonempty + empty
    for order in (
        plan_epoch(real, slots, ratio, seed, 1, 1, empty)[0],
        rng.integers(*plan_index_ranges(real, slots, ratio, empty).T),
    ):
        assert abs(np.mean((order >= nonempty) & (order < real)) - empty / real) <= 1 / len(order)
        counts = np.bincount(order, minlength=real + slots)
        assert all(np.ptp(group) <= 1 for group in np.split(counts, [nonempty, real]) if len(group))
        assert ratio is not None or counts.min() == 1


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.integers(1, 3), st.lists(st.integers(0, 24), max_size=8))
def test_refresh_changes_the_requested_count_and_repeats_no_variant(counts, spare, refreshes):
    slots = Slots([Source(str(index), []) for index in range(len(counts))], counts)
    for epoch, count in enumerate(refreshes, 1):
        before = slots.ordinals.copy()
        slots.assign_ordinals(slots.plan_refresh(count, lambda source: counts[source] + spare), epoch)
        assert (slots.ordinals != before).sum() == min(count, len(slots))
        for source, size in enumerate(counts):
            variant_indices = slots.ordinals[slots.get_source_slots(source)]
            assert (len(set(variant_indices)), variant_indices.max() < size + spare) == (size, True)


def test_order_depends_on_the_epoch_and_the_global_seed(scenes, monkeypatch):
    epochs = fit(create_noise_data(scenes), max_epochs=2).epochs
    assert epochs[0] != epochs[1]
    assert set(epochs[0]) == set(epochs[1])
    assert load_first_epoch(create_noise_data(scenes)) == epochs[0]
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    assert load_first_epoch(create_noise_data(scenes)) != epochs[0]


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    "limit", [{"fast_dev_run": True}, {"limit_train_batches": 2}, {"limit_train_batches": 0.4}, {"max_steps": 2}]
)
@pytest.mark.parametrize("mode", ["cache", "online"])
def test_short_run_generates_only_consumed_samples(scenes, limit, num_workers, mode):
    generator = Noise()
    epochs = fit(create_noise_data(scenes, generator, num_workers=num_workers, mode=mode), max_epochs=1, **limit).epochs
    assert 0 < len(generator.seeds) == len(get_synthetic_hashes(epochs[0])) < 12


@pytest.mark.parametrize("num_workers", [0, 2])
def test_online_images_are_new_every_epoch_and_never_stored(scenes, num_workers, tmp_path):
    generator = Noise()
    data = create_noise_data(
        scenes, generator, mode="online", synthetic_ratio=0.75, num_workers=num_workers, pool_dir=tmp_path / "p"
    )
    epochs = fit(data, max_epochs=3).epochs
    assert len(set.union(*map(get_synthetic_hashes, epochs.values()))) == len(generator.seeds) == 3 * 27
    assert generator.loads == 1
    assert not (tmp_path / "p").exists()


def test_online_generation_is_at_most_one_batch_ahead_without_a_trainer(scenes):
    generator = Noise()
    loader = create_noise_data(scenes, generator, mode="online").train_dataloader()
    first = next(iter(loader))
    assert len(generator.seeds) < len(get_synthetic_hashes(summarize_batch(first))) + generator.batch_size
    assert not get_synthetic_hashes(summarize_batch(first)) & get_synthetic_hashes(
        [sample for batch in loader for sample in summarize_batch(batch)]
    )


def test_preview_generates_only_the_samples_it_shows(scenes):
    preview = create_noise_data(scenes).preview(sources=3, variants=1)
    assert len(list_pool_images()) == 3
    assert preview.width > preview.height


@pytest.mark.parametrize(
    "setting",
    [
        {"synthetic_ratio": 1.5},
        {"synthetic_ratio": -0.1},
        {"synthetic_ratio": float("nan")},
        {"expansion": 0.5},
        {"mode": "cached"},
        {"val_fraction": 2},
        {"batch_size": 0},
        {"batch_size": "4"},
        {"num_workers": 1.5},
        {"expansion": "3"},
        {"seed": "0"},
        {"paste": "yes"},
    ],
)
def test_invalid_setting_is_named_at_construction(setting):
    with pytest.raises(SynthError, match=f"`{next(iter(setting))}` is .* Give"):
        create_noise_data("nowhere", **setting)
