import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from shapes import Discs, create_disc_paste, write_shapes
from support import (
    Noise,
    create_noise_data,
    fit,
    get_synthetic_hashes,
    hash_pixels,
    list_pool_images,
    load_first_epoch,
    read_directory,
    summarize_batch,
)
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule, SynthError
from lightning_synth.callbacks import RefreshPool
from lightning_synth.cli import main
from lightning_synth.data import read_dataset
from lightning_synth.generation import DistributedContext, Filter


def build_keep(fraction):
    return lambda sample: sample.image.getpixel((0, 0))[0] < 256 * fraction


def get_file_fingerprint(file):
    return hash_pixels(v2.functional.to_dtype(v2.functional.pil_to_tensor(Image.open(file)), torch.float32, True))


def get_accepted_fingerprints(fraction, pool_dir="synth_pool"):
    return {
        get_file_fingerprint(file)
        for file in list_pool_images(pool_dir)
        if Image.open(file).getpixel((0, 0))[0] < 256 * fraction
    }


def test_strict_keep_preserves_the_ratio_and_a_second_run_generates_nothing(scenes):
    first, second = Noise(), Noise()
    samples = load_first_epoch(create_noise_data(scenes, first, keep=build_keep(0.3)))
    assert get_synthetic_hashes(samples) == get_accepted_fingerprints(0.3)
    assert set(Counter(image_id for _, is_synthetic, image_id in samples if is_synthetic).values()) == {2}
    assert (len(get_synthetic_hashes(samples)), len(first.seeds), first.loads) == (24, len(list_pool_images()), 1)
    before = read_directory("synth_pool")
    for mode in ("cache", "read_only"):
        assert load_first_epoch(create_noise_data(scenes, second, keep=build_keep(0.3), mode=mode)) == samples
    assert (second.loads, read_directory("synth_pool")) == (0, before)


def test_all_replacement_rounds_use_one_progress_bar(scenes, capsys):
    create_noise_data(scenes, keep=build_keep(0.3)).generate()
    assert len(re.findall(r"Replacing rejected images[^\r]* 0/", capsys.readouterr().err)) == 1


def test_relaxing_or_removing_keep_generates_nothing(scenes):
    data = create_noise_data(scenes, keep=build_keep(0.3))
    load_first_epoch(data)
    generated_count, data.keep = len(data.generator.seeds), build_keep(0.6)
    assert (
        get_accepted_fingerprints(0.3) != get_synthetic_hashes(load_first_epoch(data)) <= get_accepted_fingerprints(0.6)
    )
    data.keep = None
    assert load_first_epoch(data) == load_first_epoch(create_noise_data(scenes, pool_dir="reference"))
    assert len(data.generator.seeds) == generated_count


@pytest.mark.parametrize("mode", ["cache", "online"])
def test_keep_receives_the_notes_and_labels_of_each_sample(scenes, mode):
    class AnnotatedNoise(Noise):
        def generate_sample(self, request):
            sample = super().generate_sample(request)
            sample.notes.update(score=request.seed % 10, labels=request.source.record.labels.tolist())
            return sample

    def keep(sample):
        assert sample.labels.tolist() == sample.notes["labels"]
        assert sample.masks.shape == (len(sample.boxes), 64, 64)
        if is_accepted := sample.notes["score"] < 3:
            accepted_fingerprints.add(
                hash_pixels(v2.functional.to_dtype(v2.functional.pil_to_tensor(sample.image), scale=True))
            )
        return is_accepted

    accepted_fingerprints = set()
    assert (
        get_synthetic_hashes(load_first_epoch(create_noise_data(scenes, AnnotatedNoise(), keep=keep, mode=mode)))
        == accepted_fingerprints
    )
    assert len(accepted_fingerprints) == 24


@pytest.mark.parametrize("mode", ["cache", "online"])
def test_source_without_accepted_samples_is_reported_at_the_retry_limit(scenes, mode):
    data = create_noise_data(scenes, mode=mode)
    rejected_record = data.splits["train"][3]
    data.keep = lambda sample: not np.array_equal(sample.boxes, rejected_record.boxes)
    with pytest.warns(UserWarning, match=f"Too few samples of .*{rejected_record.file.name}"):
        samples = load_first_epoch(data)
    assert len(get_synthetic_hashes(samples)) == 22
    assert 22 + 25 <= len(data.generator.seeds) <= 22 + 26


@pytest.mark.parametrize(("mode", "expansion"), [("cache", 3), ("online", 3), ("cache", 50)])
def test_keep_that_rejects_everything_raises_early(scenes, mode, expansion):
    data = create_noise_data(scenes, keep=lambda sample: False, mode=mode, expansion=expansion)
    with pytest.raises(SynthError, match=r"generated images were rejected \(`keep` rejected it\). Relax"):
        load_first_epoch(data)
    assert len(data.generator.seeds) <= 72


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (
            lambda sample: sample.notes["score"],
            r"`keep` failed on .*-0\.png \(KeyError: 'score'\). Its notes are: none",
        ),
        (lambda sample: None, "it returned None, not True or False"),
    ],
)
def test_error_in_keep_names_the_sample_and_loses_nothing(scenes, keep, message):
    with pytest.raises(SynthError, match=message):
        load_first_epoch(create_noise_data(scenes, keep=keep))
    generator = Noise()
    assert len(get_synthetic_hashes(load_first_epoch(create_noise_data(scenes, generator)))) == 24
    assert not generator.seeds


@pytest.mark.filterwarnings("ignore:You're resuming", "ignore:Be aware that")
def test_refreshes_and_resumes_use_only_accepted_samples(scenes):
    def run_training(*callbacks, ckpt_path=None, **options):
        data = create_noise_data(scenes, keep=build_keep(0.4), **options)
        settings = {"max_epochs": 3, "callbacks": [RefreshPool(1), *callbacks], "enable_checkpointing": bool(callbacks)}
        return fit(data, ckpt_path=ckpt_path, **settings).epochs

    epochs = run_training(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    assert get_synthetic_hashes(
        [sample for samples in epochs.values() for sample in samples]
    ) == get_accepted_fingerprints(0.4)
    assert len(get_accepted_fingerprints(0.4)) == 3 * 24
    assert run_training(ckpt_path="saved/epoch=1.ckpt") == {2: epochs[2]}
    assert run_training(mode="read_only", num_workers=1) == epochs


def test_read_only_uses_spare_variants_and_then_repeats_accepted_samples(scenes):
    create_noise_data(scenes).generate(variants=4)
    with pytest.warns(UserWarning, match="Too few samples.*generate --variants"):
        samples = load_first_epoch(create_noise_data(scenes, keep=build_keep(0.4), mode="read_only"))
    assert get_synthetic_hashes(samples) <= get_accepted_fingerprints(0.4)
    assert any(
        "-3." in file.name and get_file_fingerprint(file) in get_synthetic_hashes(samples)
        for file in list_pool_images()
    )


class RedFilter(Filter):
    def __init__(self, fraction):
        self.fraction, self.label_counts, self.is_loaded = fraction, Counter(), False

    def recipe(self):
        return {"share": self.fraction}

    def load(self, workspace):
        self.is_loaded = True

    def unload(self):
        self.is_loaded = False

    def judge(self, samples):
        assert self.is_loaded
        self.label_counts.update(int(label) for sample in samples for label in sample.labels)
        return [None if build_keep(self.fraction)(sample) else "too red" for sample in samples]


def test_filter_evaluates_each_sample_once_and_stores_its_results_in_the_pool(boots):
    def run_training(keep, **options):
        settings = {"images_per_class": 3, "return_origin": True, "train_transform": v2.Identity()}
        return load_first_epoch(BOBFewShotDataModule(boots, Noise(), keep=keep, **settings, **options))

    samples = run_training(first := RedFilter(0.5))
    assert (first.label_counts.total(), first.is_loaded) == (len(list_pool_images()), False)
    assert first.label_counts.keys() == {label for _, _, label in samples}
    shutil.copytree("synth_pool", "copy")
    assert run_training(second := RedFilter(0.5), pool_dir="copy", mode="read_only") == samples
    assert not second.label_counts
    assert run_training(relaxed := RedFilter(0.9)) != samples
    assert relaxed.label_counts == first.label_counts


def test_manually_rejected_sample_is_not_loaded_previewed_or_exported_until_undone(scenes):
    data = create_noise_data(scenes)
    before, dataset = load_first_epoch(data), data.train_dataset()
    files = [file for file in list_pool_images() if file.stem.endswith("-0")]
    rejected_fingerprints, pixels = (
        set(map(get_file_fingerprint, files)),
        {Image.open(file).tobytes() for file in files},
    )
    data.reject([files[0].name, *files[1:]])

    items = [dataset[index] for index in range(len(dataset))]
    assert not rejected_fingerprints & get_synthetic_hashes(summarize_batch(list(zip(*items, strict=True))))
    after = load_first_epoch(data)
    assert (len(get_synthetic_hashes(after)), rejected_fingerprints & get_synthetic_hashes(after)) == (24, set())
    assert not pixels & {image.tobytes() for pair in data.pairs(12) for image in pair.variants}
    assert not pixels & {
        image.tobytes() for pair in create_noise_data(scenes, mode="online").pairs(12) for image in pair[1]
    }
    shutil.copytree("synth_pool", "copy")
    copied_data = create_noise_data(scenes, pool_dir="copy", mode="read_only")
    assert load_first_epoch(copied_data) == after
    copied_data.export("out", synthetic_only=True)
    exported = {record.load().tobytes() for record in read_dataset("out").splits["train"]}
    assert (len(exported), exported & pixels) == (24, set())

    main(["reject", "--undo", *map(str, files)])
    assert load_first_epoch(data) == before


def test_rejection_during_training_applies_from_the_next_epoch(scenes):
    loader = create_noise_data(scenes).train_dataloader()
    main(["reject", (file := list_pool_images()[0]).name])
    rejected_fingerprints = get_file_fingerprint(file)
    file.unlink()
    loaded_fingerprints = get_synthetic_hashes([sample for batch in loader for sample in summarize_batch(batch)])
    assert (len(loaded_fingerprints), rejected_fingerprints in loaded_fingerprints, file.exists()) == (24, False, False)


def test_export_without_spare_variants_contains_no_duplicate(scenes):
    create_noise_data(scenes).generate()
    main(["reject", str(list_pool_images()[0])])
    with pytest.warns(UserWarning, match="Too few samples"):
        create_noise_data(scenes, mode="read_only").export("out", synthetic_only=True)
    assert len(read_dataset("out").splits["train"]) == 23


def test_new_object_can_be_rejected(tmp_path):
    data = create_noise_data(write_shapes(tmp_path / "shapes"), expansion=1, paste=create_disc_paste(2))

    def load_objects():
        bank = data.train_dataset().bank
        return {bank.load_new_object(slot).tobytes() for label in range(3) for slot in bank.get_new_object_slots(label)}

    before = load_objects()
    data.reject(list_pool_images()[0])
    assert (len(load_objects()), len(load_objects() & before)) == (6, 5)


def test_rejecting_an_unknown_or_ambiguous_file_changes_nothing(scenes):
    data = create_noise_data(scenes)
    data.generate()
    create_noise_data(scenes, Noise("other")).generate()
    before, sample = read_directory("synth_pool"), list_pool_images()[0]
    for unknown_file in (
        data.splits["train"][0].file,
        "absent-0.png",
        sample.with_name("absent-0.png"),
        Path("synth_pool"),
    ):
        with pytest.raises(
            SynthError, match=f"{Path(unknown_file).name} is not a sample of a pool, so nothing was changed"
        ):
            data.reject([sample, unknown_file])
    with pytest.raises(SystemExit, match=r"could be .* Give its path"):
        main(["reject", sample.name])
    assert read_directory("synth_pool") == before


def test_new_object_class_at_its_retry_limit_is_not_generated_in_a_second_run(tmp_path):
    root, first, second = write_shapes(tmp_path / "shapes"), Discs(fails=[0, 1]), Discs(fails=[0, 1])
    for generator in (first, second):
        with pytest.warns(UserWarning, match="confirms too few"):
            (data := create_noise_data(root, expansion=1, paste=create_disc_paste(90, generator))).generate()
    assert data.pilot().estimates[0].images_left == 0
    assert (Counter(first.generated_labels), second.generated_labels) == ({0: 32, 1: 32, 2: 90}, [])


@pytest.mark.parametrize("device", [None, "cpu:1"])
@pytest.mark.filterwarnings("ignore:Too few samples")
def test_refreshes_skip_a_source_at_its_retry_limit(scenes, device):
    data = create_noise_data(scenes)
    rejected_record = data.splits["train"][3]
    data.keep = lambda sample: not np.array_equal(sample.boxes, rejected_record.boxes)
    data.generate()
    generated_count = len(data.generator.seeds)
    fit(data, max_epochs=2, callbacks=[RefreshPool(1, device=device)])
    assert len(data.generator.seeds) == generated_count + 22


@pytest.mark.filterwarnings("ignore:Too few samples")
def test_short_run_with_only_unusable_sources_continues(boots):
    def count_generated(classes):
        data = BOBFewShotDataModule(boots, Noise(), images_per_class=1, keep=lambda sample: sample.labels[0] > 2)
        synthetic_set = data.synthetic_set
        synthetic_set.open(DistributedContext())
        labels = np.array(
            [synthetic_set.slots.sources[source].record.label for source in synthetic_set.table.source_indices]
        )
        synthetic_set.generate_missing(np.flatnonzero(np.isin(labels, classes)))
        return len(data.generator.seeds)

    assert count_generated([0, 1, 2, 3]) == 3 * 25 + 1
    assert count_generated([0, 1, 2, 4]) == 1


@pytest.mark.parametrize(("expansion", "fraction", "generated_count"), [(6, 0, 0), (11, 0.03, 40)])
def test_new_keep_that_rejects_a_full_pool_raises_before_regenerating_it(scenes, expansion, fraction, generated_count):
    create_noise_data(scenes, expansion=expansion).generate()
    data = create_noise_data(scenes, expansion=expansion, keep=build_keep(fraction))
    with pytest.raises(SynthError, match="generated images were rejected"):
        data.generate()
    assert len(data.generator.seeds) == generated_count


def test_rejected_and_deleted_samples_are_not_regenerated(scenes):
    data = create_noise_data(scenes, expansion=10)
    data.generate()
    data.reject(files := list_pool_images())
    for file in files:
        file.unlink()
    data.pilot()
    data.generate()
    assert (len(list_pool_images()), set(files) & set(list_pool_images())) == (108, set())


def test_deleting_a_rejected_new_object_does_not_limit_its_class(tmp_path):
    root = write_shapes(tmp_path / "shapes")
    (data := create_noise_data(root, expansion=1, paste=create_disc_paste(2))).generate()
    data.reject(file := list_pool_images()[0])
    file.unlink()
    bank = create_noise_data(root, expansion=1, paste=create_disc_paste(33)).train_dataset().bank
    assert [len(bank.get_new_object_slots(label)) for label in range(3)] == [33] * 3


@pytest.mark.filterwarnings("ignore:You're resuming", "ignore:Be aware that", "error:Too few", "ignore:The pool has")
def test_read_only_resume_refreshes_like_an_uninterrupted_run(scenes):
    def run_training(*callbacks, ckpt_path=None):
        data = create_noise_data(scenes, keep=build_keep(0.7), mode="read_only")
        settings = {"max_epochs": 3, "callbacks": [RefreshPool(1), *callbacks], "enable_checkpointing": bool(callbacks)}
        return fit(data, ckpt_path=ckpt_path, **settings).epochs

    create_noise_data(scenes).generate(variants=7)
    epochs = run_training(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    assert run_training(ckpt_path="saved/epoch=1.ckpt") == {2: epochs[2]}
