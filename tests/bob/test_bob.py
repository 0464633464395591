import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DiffusionPipeline, StableDiffusionImg2ImgPipeline, StableDiffusionPipeline
from PIL import Image
from random_models import save_stable_diffusion
from safetensors.torch import load_file
from scipy.stats import chisquare
from support import list_pool_images, load_first_epoch, read_directory

from lightning_synth import BOB, BOBFewShotDataModule, LoRA, SynthError, miniature
from lightning_synth.data import Record
from lightning_synth.generation import DistributedContext, Request, Source, Workspace

FAST_LORA = LoRA(rank=4, alpha=8, learning_rate=1e-2, warmup_steps=1, images_per_step=4, max_steps=3)


class IndexCaptioner:
    """Returns a distinct caption for each image."""

    def __init__(self):
        self.images, self.questions = [], set()

    def recipe(self):
        return {}

    def __call__(self, images, question):
        self.questions.add(question)
        self.images += [image.tobytes() for image in images]
        return [f"spot{self.images.index(image.tobytes())}" for image in images]


def make_datamodule(root, images_per_class=1, pool_dir="synth_pool", mode="cache", shots=2, **options):
    bob = miniature.bob(**{"captioner": IndexCaptioner(), "lora": FAST_LORA, "num_inference_steps": 1} | options)
    settings = {"images_per_class": images_per_class, "pool_dir": pool_dir, "mode": mode, "shots": shots}
    return BOBFewShotDataModule(root, bob, descriptor="shoe", image_size=32, return_origin=True, **settings)


def find_single_path(pattern, pool_dir="synth_pool"):
    (path,) = Path(pool_dir).glob(pattern)
    return path


def read_generated_contexts():
    """Return the background in the prompt of each stored image, by class."""
    contexts = {}
    for path in list_pool_images():
        words = json.loads(path.with_suffix(".json").read_text())["notes"]["prompt"].split()
        contexts.setdefault(words[4], []).append(words[8] if len(words) > 6 else None)
    return contexts


def read_captioned_contexts():
    contexts = {}
    for entry in json.loads(find_single_path("captions-*/captions.json").read_text()).values():
        contexts.setdefault(entry["image"].split("_")[0], set()).add(entry["background"])
    return contexts


@pytest.mark.parametrize(
    "version", [1, 2, pytest.param("xl", marks=pytest.mark.slow)], ids=["sd1-epsilon", "sd2-v-prediction", "sdxl"]
)
def test_diffusers_loads_adapter_and_generates_same_image(version, boots, tmp_path):
    model, _ = save_stable_diffusion(tmp_path, version)
    make_datamodule(boots, model=model, num_inference_steps=3, device="cpu").generate()
    path = list_pool_images()[0]
    notes = json.loads(path.with_suffix(".json").read_text())["notes"]

    pipeline = DiffusionPipeline.from_pretrained(model)
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)

    def compute_difference():
        generator = torch.Generator().manual_seed(notes["seed"])
        (image,) = pipeline(
            notes["prompt"], height=32, width=32, num_inference_steps=3, guidance_scale=2, generator=generator
        ).images
        return np.abs(np.asarray(image, int) - np.asarray(Image.open(path), int)).max()

    assert compute_difference() > 5
    pipeline.load_lora_weights(find_single_path("lora-*"))
    assert compute_difference() <= 1
    weights = load_file(find_single_path("lora-*/*.safetensors"))
    assert {name.split(".")[0] for name, weight in weights.items() if "lora_B" in name and weight.any()} == {
        "unet",
        "text_encoder",
        *["text_encoder_2"] * (version == "xl"),
    }


def test_strength_matches_image_to_image_pipeline_on_a_shot_of_the_class(boots):
    data = make_datamodule(boots, lora=None, num_inference_steps=4, strength=0.5, device="cpu")
    data.generate()
    pipeline = StableDiffusionImg2ImgPipeline.from_pretrained(miniature.MODEL, dtype=torch.float32)
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)

    def is_generated_from(shot, path, notes):
        latent = pipeline.vae.encode(pipeline.image_processor.preprocess(shot.load())).latent_dist.mean
        settings = {"strength": 0.5, "num_inference_steps": 4, "guidance_scale": 2}
        generator = torch.Generator().manual_seed(notes["seed"])
        latent = latent * pipeline.vae.config.scaling_factor
        (image,) = pipeline(notes["prompt"], latent, generator=generator, **settings).images
        return np.abs(np.asarray(image, int) - np.asarray(Image.open(path), int)).max() <= 1

    shot_indices = set()
    for path in list_pool_images():
        notes = json.loads(path.with_suffix(".json").read_text())["notes"]
        shots = [shot for shot in data.splits["train"] if shot.file.parent.name.replace("_", " ") in notes["prompt"]]
        (index,) = [index for index, shot in enumerate(shots) if is_generated_from(shot, path, notes)]
        shot_indices.add(index)
    assert shot_indices == {0, 1}


@pytest.mark.parametrize("setting", [{"strength": 0}, {"strength": 1.5}, {"check": print}, {"template": "a boot"}])
def test_invalid_setting_raises(setting):
    with pytest.raises(SynthError, match=r"`strength` is|`check` is|has no \{classname\}"):
        BOB(**setting)


def test_contexts_are_sampled_uniformly_and_differ_between_classes(boots):
    make_datamodule(boots, images_per_class=48, resolution=8, guidance_scale=1).generate()
    generated = read_generated_contexts()
    counts = Counter(context for contexts in generated.values() for context in contexts)
    assert set(counts) == set.union(*read_captioned_contexts().values())
    assert chisquare(list(counts.values())).pvalue > 0.001
    assert all(len(set(contexts)) > 8 for contexts in generated.values())
    assert len({tuple(sorted(contexts)) for contexts in generated.values()}) == 6


def test_preservation_only_uses_contexts_of_the_same_class(boots):
    make_datamodule(boots, images_per_class=4, marginalize_context=False).generate()
    expected = read_captioned_contexts()
    assert all(set(contexts) <= expected[name] for name, contexts in read_generated_contexts().items())


def test_datadream_needs_no_captions_and_shares_adapter_with_marginalization_only(boots):
    make_datamodule(boots, preserve_context=False, marginalize_context=False, captioner="no/such-model").generate()
    assert set(map(tuple, read_generated_contexts().values())) == {(None,)}
    make_datamodule(boots, preserve_context=False).generate()
    assert len(list(Path("synth_pool").glob("lora-*"))) == 1
    make_datamodule(boots).generate()
    assert len(list(Path("synth_pool").glob("lora-*"))) == 2


def test_lora_none_skips_fine_tuning_and_still_varies_prompts(boots):
    make_datamodule(boots, images_per_class=4, lora=None).generate()
    assert not list(Path("synth_pool").glob("lora-*"))
    assert all(len(set(contexts)) > 1 for contexts in read_generated_contexts().values())


def test_only_shots_are_captioned_and_fine_tuned_on(boots, monkeypatch):
    for path in (boots / "val").rglob("*.png"):  # Duplicates across splits are common in real data.
        (boots / "train" / path.parent.name / f"copy_{path.name}").write_bytes(path.read_bytes())
    data = make_datamodule(boots, shots=3)
    with pytest.warns(UserWarning, match="12 training images are also validation"):
        data.prepare_data()
    loaded_files, load = [], Record.load
    monkeypatch.setattr(Record, "load", lambda record: loaded_files.append(record.file) or load(record))
    data.generate()

    shots = set((boots / "train").rglob("miniature_*.png"))
    assert set(loaded_files) == shots
    assert set(data.generator.captioner.images) == {Image.open(path).tobytes() for path in shots}
    assert all("shoe" in question and "boot" not in question for question in data.generator.captioner.questions)


@pytest.mark.parametrize("mode", ["cache", "read_only"])
def test_second_run_skips_captioning_fine_tuning_and_generation(boots, mode, monkeypatch):
    first, before = load_first_epoch(make_datamodule(boots)), read_directory("synth_pool")
    monkeypatch.setattr(BOB, "load", None)
    data = make_datamodule(boots, mode=mode)
    assert load_first_epoch(data) == first
    assert not data.generator.captioner.images
    assert read_directory("synth_pool") == before


def test_caption_edit_regenerates_adapter_and_images_and_survives_setting_changes(boots):
    make_datamodule(boots).generate()
    bank = find_single_path("captions-*/captions.json")
    bank.write_text(bank.read_text().replace('"spot0"', '"night"'), encoding="utf-8-sig", newline="\r\n")
    make_datamodule(boots).generate()
    assert (len(list(Path("synth_pool").glob("lora-*"))), len(list_pool_images())) == (2, 12)

    extended = make_datamodule(boots, shots=3, guidance_scale=3)
    extended.generate()
    assert len(set(extended.generator.captioner.images)) == 6
    assert '"night"' in bank.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"spot0"', '" "', r"background caption of .*boot.*\.png is empty in .*captions\.json"),
        ('"spot0"', "7", "is empty in"),
        ('"pose"', '"psoe"', "pose caption"),
        ('"spot0"', '"two Oak Boots"', "names the class 'Oak Boots'"),
        ('"spot0",', '"spot0"', r"captions\.json is not valid: .*line \d+"),
    ],
)
def test_invalid_caption_edit_raises_and_leaves_pool_unchanged(boots, old, new, message):
    make_datamodule(boots).generate()
    bank = find_single_path("captions-*/captions.json")
    bank.write_text(bank.read_text().replace(old, new))
    before = read_directory("synth_pool")
    with pytest.raises(SynthError, match=message):
        make_datamodule(boots).generate()
    assert read_directory("synth_pool") == before


def test_empty_caption_error_names_image_and_other_captions_are_stored(boots):
    def return_one_empty_caption(images, question):
        return ["", *["sand"] * (len(images) - 1)]

    with pytest.raises(SynthError, match=r"caption of .*alder_boot.*\.png is empty"):
        make_datamodule(boots, captioner=return_one_empty_caption).generate()
    assert find_single_path("captions-*/captions.json").read_text().count('"sand"') == 22


def test_corrupt_shot_error_names_file(boots):
    corrupt_path = min((boots / "train/oak_boot").iterdir())
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:200])
    with pytest.raises(SynthError, match=corrupt_path.name):
        make_datamodule(boots, shots=3, batch_size=3).generate()
    assert len(json.loads(find_single_path("captions-*/captions.json").read_text())) == 15


def test_interrupted_fine_tune_resumes_to_same_weights(boots):
    lora = replace(FAST_LORA, max_steps=6, checkpoint_seconds=0)
    make_datamodule(boots, pool_dir="uninterrupted", lora=lora).generate()

    def crash_after_three_steps():
        for path in Path("synth_pool").glob("lora-*/unfinished-*"):
            if load_file(path)["step"] == 3:
                raise KeyboardInterrupt
        return False

    with pytest.raises(KeyboardInterrupt):
        make_datamodule(boots, lora=lora).generate(world=DistributedContext(should_stop=crash_after_three_steps))
    stop_checks = []
    make_datamodule(boots, lora=lora).generate(
        world=DistributedContext(should_stop=lambda: bool(stop_checks.append(1)))
    )

    assert len(stop_checks) == 3 + 1  # The remaining steps, and one batch of images.
    torch.testing.assert_close(
        *(load_file(find_single_path("lora-*/*.safetensors", pool)) for pool in ("synth_pool", "uninterrupted"))
    )


def test_concurrent_fine_tunes_into_one_directory_both_finish(boots):
    lora, steps = replace(FAST_LORA, checkpoint_seconds=0), []

    def run_concurrent_job():
        if list(Path("synth_pool").glob("lora-*/unfinished-*")) and not steps:
            steps.append(1)
            make_datamodule(boots, lora=lora).generate()
        return False

    make_datamodule(boots, lora=lora).generate(world=DistributedContext(should_stop=run_concurrent_job))
    assert steps
    assert find_single_path("lora-*/*.safetensors").name == "pytorch_lora_weights.safetensors"
    assert len(list_pool_images()) == 6


def test_caption_edit_during_fine_tune_applies_to_next_run(boots):
    def edit_captions():
        if list(Path("synth_pool").glob("lora-*")):
            bank = find_single_path("captions-*/captions.json")
            bank.write_text(bank.read_text().replace('"spot', '"edited'))
        return False

    make_datamodule(boots).generate(world=DistributedContext(should_stop=edit_captions))
    assert all(background.startswith("spot") for (background,) in read_generated_contexts().values())
    assert find_single_path("lora-*")
    make_datamodule(boots).generate()
    assert len(list_pool_images()) == 12


def test_classes_without_source_do_not_shift_labels(boots):
    shots = [Record(Path(f"{label}.png"), label=label, pixels=lambda: Image.new("RGB", (32, 32))) for label in (2, 1)]
    sources = [Source(f"class {shot.label}", [shot], [f"shot {shot.label}"]) for shot in shots]
    workspace = Workspace(["ant", "bee", "cat"], sources, get_artifact_directory=lambda name, settings: Path(name))
    bob = miniature.bob(
        captioner=lambda images, question: ["sand", "snow"],
        marginalize_context=False,
        lora=FAST_LORA,
        num_inference_steps=1,
    )
    for stage in (bob.prepare, bob.hash_editable_files, bob.fine_tune, bob.load):
        stage(workspace)
    with torch.no_grad():
        samples = bob.generate([Request(source, 0) for source in sources])
    assert [sample.notes["prompt"].split()[4:8:3] for sample in samples] == [["cat", "sand"], ["bee", "snow"]]


def test_only_corrupt_adapter_error_suggests_deletion(boots, monkeypatch):
    def raise_out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    make_datamodule(boots).generate()
    monkeypatch.setattr(StableDiffusionPipeline, "load_lora_weights", raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        make_datamodule(boots, images_per_class=2).generate()
    adapter = find_single_path("lora-*/*.safetensors")
    adapter.write_bytes(adapter.read_bytes()[:-9])
    with pytest.raises(SynthError, match=r"safetensors is \w+\. Delete it"):
        make_datamodule(boots, images_per_class=2).generate()


def test_online_mode_fine_tunes_and_stores_no_image(boots):
    samples = load_first_epoch(make_datamodule(boots, images_per_class=2, mode="online"))
    assert sum(is_synthetic for _, is_synthetic, _ in samples) == 12
    assert find_single_path("lora-*/*.safetensors")
    assert not list_pool_images()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_fine_tune_in_half_precision_on_cuda_gives_finite_weights(boots):
    make_datamodule(boots, device="cuda", lora=replace(FAST_LORA, max_steps=30)).generate()
    weights = load_file(find_single_path("lora-*/*.safetensors"))
    assert all(weight.isfinite().all() and weight.any() for weight in weights.values())


def test_out_of_memory_fine_tune_uses_micro_batches_and_gives_same_weights(boots):
    def raise_on_large_batch(module, arguments):
        if torch.is_grad_enabled() and isinstance(module, torch.nn.Conv2d) and len(arguments[0]) > 1:
            raise torch.OutOfMemoryError

    make_datamodule(boots, pool_dir="unlimited").generate()
    with torch.nn.modules.module.register_module_forward_pre_hook(raise_on_large_batch):
        make_datamodule(boots).generate()
    adapters = (load_file(find_single_path("lora-*/*.safetensors", pool)) for pool in ("synth_pool", "unlimited"))
    torch.testing.assert_close(*adapters, atol=1e-3, rtol=0)


def test_training_model_is_not_retained_by_workspace(boots, monkeypatch):
    model_counts, load = [], BOB.load
    monkeypatch.setattr(
        BOB, "load", lambda bob, workspace: model_counts.append(len(workspace.models)) or load(bob, workspace)
    )
    make_datamodule(boots, lora=replace(FAST_LORA, max_steps=1), resolution=8).generate()
    assert model_counts == [0]
