"""The caption bank under edits, crashes, changed classes and other jobs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import list_pool_images, load_first_epoch, read_directory

from lightning_synth import BOB, BOBFewShotDataModule, LoRA, SynthError, miniature
from lightning_synth.bob import captions

RELEASED = Path(__file__).with_name("released")


class ConstantCaptioner:
    """Returns `output` for every image, after calling `before` with the one-based batch number."""

    def __init__(self, output="gravel", before=lambda batch: None):
        self.output, self.before, self.batch_sizes = output, before, []

    def recipe(self):
        return {}

    def __call__(self, images, question):
        if "background" in question:
            self.batch_sizes.append(len(images))
            self.before(len(self.batch_sizes))
        return [self.output] * len(images)


def generate_pool(root, captioner=None, batch_size=2):
    captioner = captioner or ConstantCaptioner()
    bob = miniature.bob(captioner=captioner, lora=None, num_inference_steps=1, resolution=8, batch_size=batch_size)
    BOBFewShotDataModule(root, bob, images_per_class=1).generate()
    return captioner


def find_banks():
    return set(Path("synth_pool").glob("captions-*/captions.json"))


def read_backgrounds(bank):
    return [entry["background"] for entry in json.loads(bank.read_text()).values()]


def edit_background(bank, old, new, count=1):
    bank.write_text(bank.read_text().replace(f'"background": "{old}"', f'"background": "{new}"', count))


def rename_class(root, old, new):
    for split in ("train", "val"):
        (root / split / old).rename(root / split / new)


def test_concurrent_jobs_agree_on_captions_and_overwrite_none(boots):
    other_job_backgrounds = []

    def run_concurrent_job(batch):
        if batch == 4:
            generate_pool(boots, ConstantCaptioner("moss"))
            other_job_backgrounds.extend(read_backgrounds(*find_banks()))

    generate_pool(boots, ConstantCaptioner("gravel", run_concurrent_job))
    assert read_backgrounds(*find_banks()) == other_job_backgrounds == ["gravel"] * 6 + ["moss"] * 12
    assert len(list_pool_images()) == 6


def test_edit_during_captioning_is_preserved(boots):
    generate_pool(
        boots, ConstantCaptioner(before=lambda batch: batch == 4 and edit_background(*find_banks(), "gravel", "night"))
    )
    assert read_backgrounds(*find_banks()) == ["night"] + ["gravel"] * 17


def test_killed_run_resumes_after_finished_batches(boots):
    generate_pool(
        boots, ConstantCaptioner(before=lambda batch: batch == 8 and shutil.copytree("synth_pool", "snapshot"))
    )
    shutil.rmtree("synth_pool")
    Path("snapshot").rename("synth_pool")
    assert generate_pool(boots).batch_sizes == [2, 2]
    assert read_backgrounds(*find_banks()) == ["gravel"] * 18


def test_bytes_written_are_linear_in_bank_size(tmp_path, monkeypatch):
    byte_counts, write = [], captions.write_atomically
    monkeypatch.setattr(captions, "write_atomically", lambda *file: byte_counts.append(len(file[1])) or write(*file))
    generate_pool(miniature.write_classes(tmp_path / "boots", train=12, val=1), batch_size=1)
    (bank,) = find_banks()
    assert sum(byte_counts) < 8 * bank.stat().st_size  # Rewriting it after each batch would give 36.


def test_captioning_halves_batch_size_on_out_of_memory(boots):
    def make_limited_captioner(size):
        def raise_on_large_batch(batch):
            if captioner.batch_sizes[-1] > size:
                raise torch.OutOfMemoryError

        captioner = ConstantCaptioner(before=raise_on_large_batch)
        return captioner

    with pytest.raises(SynthError, match="Out of memory while captioning"):
        generate_pool(boots, make_limited_captioner(0))
    assert generate_pool(boots, make_limited_captioner(5), batch_size=16).batch_sizes == [16, 8, 4, 4, 4, 4, 2]


def test_edits_propagate_when_a_class_is_added_and_removed(boots, tmp_path):
    def move_class(source, target):
        for split in ("train", "val"):
            (target / split).mkdir(parents=True, exist_ok=True)
            (source / split / "oak_boot").rename(target / split / "oak_boot")

    move_class(boots, tmp_path / "removed")
    generate_pool(boots)
    (smaller_bank,) = find_banks()
    edit_background(smaller_bank, "gravel", "Night sky")

    move_class(tmp_path / "removed", boots)
    assert sum(generate_pool(boots).batch_sizes) == 3
    (larger_bank,) = find_banks() - {smaller_bank}
    assert sorted(read_backgrounds(larger_bank)) == ["Night sky"] + ["gravel"] * 17
    edit_background(larger_bank, "Night sky", "dawn")

    move_class(boots, tmp_path / "removed")
    assert not generate_pool(boots).batch_sizes
    assert read_backgrounds(smaller_bank) == ["dawn"] + ["gravel"] * 14
    edit_background(smaller_bank, "dawn", "Night sky")
    generate_pool(boots)
    assert read_backgrounds(smaller_bank)[0] == "Night sky"


def test_imported_captions_drop_new_class_name_and_can_be_recaptioned(boots):
    generate_pool(boots)
    (old,) = find_banks()
    edit_background(old, "gravel", "wet rock and gravel")
    rename_class(boots, "oak_boot", "gravel")
    assert not generate_pool(boots).batch_sizes
    (new,) = find_banks() - {old}
    assert sorted(read_backgrounds(new)) == ["plain"] * 17 + ["wet rock"]

    new.write_text(json.dumps(dict(list(json.loads(new.read_text()).items())[1:])))
    assert generate_pool(boots).batch_sizes == [1]


def test_class_names_may_equal_fallbacks_and_captioner_output(boots):
    names = ["plain", "natural", "Simple", "usual", "background", "pose"]
    for directory, name in zip(sorted((boots / "train").iterdir()), names, strict=True):
        rename_class(boots, directory.name, name)
    generate_pool(boots, ConstantCaptioner("A plain, natural background."))
    assert set(read_backgrounds(*find_banks())) == {"neutral"}
    assert len(list_pool_images()) == 6


class TestFirstReleasePool:
    """The first release wrote it: two classes of two shots, an edited caption, the adapter and two images."""

    @pytest.fixture
    def data(self, tmp_path):
        shutil.copytree(RELEASED / "pool", "synth_pool")
        root = shutil.copytree(RELEASED / "classes", tmp_path / "classes")

        def data(images_per_class=1, **options):
            bob = miniature.bob(lora=LoRA(rank=1, max_steps=1, images_per_step=2), num_inference_steps=1)
            options |= {"images_per_class": images_per_class, "val_fraction": 0, "return_origin": True}
            return BOBFewShotDataModule(root, bob, image_size=32, **options)

        return data

    @pytest.mark.parametrize("mode", ["cache", "read_only"])
    def test_opens_without_writing(self, data, mode, monkeypatch):
        monkeypatch.setattr(BOB, "fine_tune", None)
        monkeypatch.setattr(captions, "FileLock", None)
        before = {directory: read_directory(directory) for directory in Path("synth_pool").glob("*-*")}
        assert any(is_synthetic for _, is_synthetic, _ in load_first_epoch(data(mode=mode)))
        assert {directory: read_directory(directory) for directory in Path("synth_pool").glob("*-*")} == before

    def test_generates_more_images_with_stored_adapter(self, data):
        (directory,) = Path("synth_pool").glob("lora-*")
        before = read_directory(directory)
        data(images_per_class=2).generate()
        assert [read_directory(directory) for directory in Path("synth_pool").glob("lora-*")] == [before]
        assert len(list_pool_images()) == 4

    def test_edits_propagate_to_bank_of_renamed_class(self, data, tmp_path):
        (old,) = find_banks()
        (tmp_path / "classes/oak_boot").rename(tmp_path / "classes/elm_boot")
        data().generate()
        (new,) = find_banks() - {old}
        assert "moonlit beach" in read_backgrounds(new)
