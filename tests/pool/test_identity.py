"""A sample is a function of its recipe, source and variant, and of nothing else."""

import inspect
import json
import os
import pkgutil
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
from PIL import Image
from support import Noise, create_noise_data, get_synthetic_hashes, list_pool_images, load_first_epoch, read_directory

import lightning_synth
from lightning_synth import ControlNet, LoRA, ReCon, Sample, SynthError, SyntheticCocoDataModule, miniature
from lightning_synth.generation import Workspace, get_recipe_name, hashed_unless_default


def find_pool_directory(root, generator):
    return SyntheticCocoDataModule(root, generator).synthetic_set.pool.directory


def test_a_second_run_and_a_moved_dataset_generate_nothing(scenes, tmp_path):
    first, generator = load_first_epoch(create_noise_data(scenes)), Noise()
    moved = shutil.copytree(scenes, tmp_path / "moved", copy_function=shutil.copy)
    assert (
        load_first_epoch(create_noise_data(scenes, generator))
        == load_first_epoch(create_noise_data(moved, generator))
        == first
    )
    assert generator.loads == 0


def test_a_larger_expansion_reuses_stored_samples(scenes):
    small, generator = load_first_epoch(create_noise_data(scenes, expansion=2)), Noise()
    assert get_synthetic_hashes(small) < get_synthetic_hashes(
        load_first_epoch(create_noise_data(scenes, generator, expansion=3))
    )
    assert len(generator.seeds) == 12


@pytest.mark.parametrize("change", ["label", "box", "mask", "image", "caption"])
def test_only_a_corrected_source_is_regenerated(scenes, change):
    before = load_first_epoch(create_noise_data(scenes))
    path = scenes / "annotations/instances_train.json"
    coco = json.loads(path.read_text())
    first = coco["annotations"][0]
    if change == "image":
        file = min((scenes / "train").iterdir())
        Image.open(file).rotate(180).save(file)
    elif change == "caption":
        captions = {"images": coco["images"], "annotations": [{"id": 1, "image_id": 1, "caption": "On a beach"}]}
        path.with_name("captions_train.json").write_text(json.dumps(captions))
    else:
        edits = {
            "label": {"category_id": first["category_id"] % 10 + 1},
            "box": {"bbox": [1, 1, 20, 20]},
            "mask": {"segmentation": [[9, 9, 20, 9, 20, 20]]},
        }
        first.update(edits[change])
        path.write_text(json.dumps(coco))

    new = set(load_first_epoch(create_noise_data(scenes))) - set(before)
    assert [image_id for _, is_synthetic, image_id in new if is_synthetic] == [1, 1]


def test_a_changed_recipe_gets_new_images_and_the_old_ones_stay(scenes):
    first = load_first_epoch(create_noise_data(scenes))
    assert not get_synthetic_hashes(first) & get_synthetic_hashes(
        load_first_epoch(create_noise_data(scenes, Noise("other")))
    )
    assert len(list_pool_images()) == 48


def test_every_setting_that_changes_the_image_changes_the_pool(scenes):
    changes = [
        {},
        {"seed": 1},
        {"scene_prompt": "x"},
        {"negative_prompt": "x"},
        {"class_prompts": {"bag": "x"}},
        {"guidance_scale": 2},
        {"rectify_at": [0.5]},
        {"detector": miniature.judge()},
        {"backbone": ControlNet(miniature.MODEL, miniature.CONTROLNET, canny_thresholds=(50, 200))},
    ]
    assert len({find_pool_directory(scenes, miniature.recon(**change)) for change in changes}) == len(changes)
    same = miniature.recon(batch_size=1, device="cpu", dtype="bfloat16", guidance_scale=3.0)
    assert find_pool_directory(scenes, same) == find_pool_directory(scenes, miniature.recon())


def test_hashed_unless_default_omits_the_default_from_the_key(scenes):
    @dataclass(eq=False)
    class Extended(ReCon):
        tiles: tuple[int, int] = hashed_unless_default((1, 1))

    Extended.__name__ = "ReCon"
    assert (
        find_pool_directory(scenes, Extended())
        == find_pool_directory(scenes, Extended(tiles=[1, 1]))
        == find_pool_directory(scenes, ReCon())
    )
    assert find_pool_directory(scenes, Extended(tiles=(2, 1))) != find_pool_directory(scenes, ReCon())


@pytest.fixture
def rename_class():
    original_names = {}

    def rename(cls):
        original_names[cls], cls.__name__ = cls.__name__, "Renamed"

    yield rename
    for cls, name in original_names.items():
        cls.__name__ = name


def test_every_built_in_class_declares_its_stored_name(rename_class):
    modules = pkgutil.walk_packages(lightning_synth.__path__, "lightning_synth.")
    names = [module.name for module in modules if not module.name.endswith(("__main__", "kernels"))]
    classes = {cls for name in names for _, cls in inspect.getmembers(import_module(name), inspect.isclass)}
    classes = {cls for cls in classes if cls.__module__.startswith("lightning_synth.") and hasattr(cls, "recipe")}
    stored_names = set()
    for cls in filter(lambda cls: not inspect.isabstract(cls), classes):
        rename_class(cls)
        stored_names.add(get_recipe_name(object.__new__(cls)))
    assert stored_names == {
        *("ReCon", "BOB", "PipelineGenerator", "GeoDiffusion", "Checked", "NewObjects", "DonorMasks"),
        *("PlainControlNet", "SDEdit", "BackgroundInpainting"),
        *("ControlNet", "ControlNetXS", "GLIGEN", "InstanceDiffusion"),
        *("LoRA", "ClassCheck", "ChatEndpoint", "Detector", "Segmenter", "Captioner"),
    }


def test_renaming_a_built_in_class_or_adding_an_attribute_keeps_the_pool(scenes, rename_class):
    expected, generator = find_pool_directory(scenes, miniature.recon()), miniature.recon()
    for cls in (ReCon, ControlNet, miniature.Detector):
        rename_class(cls)
    generator.backbone.cached_edges = {}
    assert find_pool_directory(scenes, generator) == expected


def test_a_custom_subclass_is_stored_under_its_own_name_and_attributes(scenes):
    class Blurred(ControlNet):
        def __init__(self, radius):
            super().__init__()
            self.radius = radius

    @dataclass(eq=False)
    class Tuned(ReCon):
        batch_size: int = 2

    data = SyntheticCocoDataModule(scenes, Tuned(backbone=Blurred(3)))
    settings = data.synthetic_set.pool.recipe["generator"]
    assert (settings["name"], settings["backbone"]["name"], settings["backbone"]["radius"]) == ("Tuned", "Blurred", 3)
    assert "batch_size" not in settings


def test_checkpointing_is_not_in_the_recipe_of_a_lora():
    assert LoRA(gradient_checkpointing=False, checkpoint_seconds=1).recipe() == LoRA().recipe() != LoRA(rank=2).recipe()


def test_a_local_model_counts_by_its_content_even_where_it_is_absent(scenes, tmp_path):
    copy = shutil.copytree(miniature.CONTROLNET, tmp_path / "controlnet")
    recon = miniature.recon(backbone=ControlNet(miniature.MODEL, copy))
    assert find_pool_directory(scenes, recon) == find_pool_directory(scenes, miniature.recon())

    weights = next(copy.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    changed = find_pool_directory(scenes, recon)
    assert changed != find_pool_directory(scenes, miniature.recon())
    shutil.rmtree(copy)
    assert find_pool_directory(scenes, recon) == changed


def test_a_checkpoint_file_counts_by_its_content_even_where_it_is_absent(scenes):
    def find_pool_with_model(name):
        return find_pool_directory(scenes, miniature.recon(backbone=ControlNet(name, miniature.CONTROLNET)))

    first, second = Path("first.safetensors"), Path("second.safetensors")
    first.write_bytes(b"weights"), second.write_bytes(b"weights")
    assert find_pool_with_model(first) == find_pool_with_model(second)
    second.write_bytes(b"retrained")
    changed = find_pool_with_model(second)
    assert changed != find_pool_with_model(first)
    second.unlink()
    assert find_pool_with_model(second) == changed


def test_a_relative_model_path_survives_a_change_of_directory(scenes, tmp_path, monkeypatch):
    shutil.copytree(miniature.CONTROLNET, "controlnet")
    generator = miniature.recon(backbone=ControlNet(miniature.MODEL, "./controlnet"))
    monkeypatch.chdir(tmp_path)
    assert find_pool_directory(scenes, generator) == find_pool_directory(scenes, miniature.recon())


def test_read_only_writes_and_loads_nothing(scenes, tmp_path):
    first = load_first_epoch(create_noise_data(scenes))
    pool, generator = shutil.copytree("synth_pool", tmp_path / "copied", copy_function=shutil.copy), Noise()
    os.utime(min((scenes / "train").iterdir()))
    before = read_directory(pool)
    assert load_first_epoch(create_noise_data(scenes, generator, mode="read_only", pool_dir=pool)) == first
    assert (generator.loads, read_directory(pool)) == (0, before)


def test_read_only_names_what_is_missing(scenes):
    with pytest.raises(SynthError, match=r"does not exist.*lightning-synth generate"):
        load_first_epoch(create_noise_data(scenes, mode="read_only"))
    assert not Path("synth_pool").exists()
    load_first_epoch(create_noise_data(scenes))
    list_pool_images()[0].unlink()
    with pytest.raises(SynthError, match=r"lacks 1 samples.*miniature_train_\d+\.png"):
        load_first_epoch(create_noise_data(scenes, mode="read_only"))


def test_training_from_a_full_pool_imports_no_generative_library(scenes):
    SyntheticCocoDataModule(scenes, miniature.recon(num_inference_steps=1)).generate()
    script = f"""
import sys
import lightning
lightning_modules = set(sys.modules)  # torchmetrics imports part of transformers.
from support import fit
from lightning_synth import SyntheticCocoDataModule, miniature
from lightning_synth.tasks import DetectionTask
data = SyntheticCocoDataModule({str(scenes)!r}, miniature.recon(num_inference_steps=1))
fit(data, DetectionTask(10, "tiny"), max_epochs=1)
assert not [name for name in set(sys.modules) - lightning_modules if name.startswith(("diffusers", "transformers"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_newer_format_is_rejected(scenes):
    load_first_epoch(create_noise_data(scenes))
    (path,) = Path("synth_pool").glob("*/recipe.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(SynthError, match=r"format 99.*Upgrade"):
        load_first_epoch(create_noise_data(scenes))


def test_a_generator_edited_between_commands_gets_a_new_pool(scenes):
    data = create_noise_data(scenes)
    before = data.pairs(1)[0].variants
    data.generator.style = "edited"
    assert data.pairs(1)[0].variants == create_noise_data(scenes, Noise("edited")).pairs(1)[0].variants != before
    data.generator = Noise("replaced")
    data.generate()
    assert len(data.generator.seeds) == 24
    assert get_synthetic_hashes(load_first_epoch(create_noise_data(scenes))) == get_synthetic_hashes(
        load_first_epoch(create_noise_data(scenes, pool_dir="fresh"))
    )


def test_another_dataset_with_the_same_file_metadata_gets_new_samples(tmp_path):
    generators = []
    for seed in range(2):
        root = miniature.write_scenes(tmp_path / f"{seed}/data/set", train=3, val=1)
        for path in (root / "train").iterdir():
            Image.effect_noise((64, 64), 50).convert("RGB").save(path, compress_level=0)
            os.utime(path, (0, 0))
        generators.append(Noise())
        create_noise_data(root, generators[-1]).generate()
    assert [len(generator.seeds) for generator in generators] == [6, 6]


def test_read_only_names_the_setting_that_differs(scenes):
    create_noise_data(scenes).generate()
    with pytest.raises(SynthError, match=r"noise-\w+ differs from it in style\."):
        load_first_epoch(create_noise_data(scenes, Noise("other"), mode="read_only"))


def test_a_generator_that_uses_a_renamed_member_fails():
    with pytest.raises(SynthError, match="Rename the method to `hash_editable_files"):
        type("Outdated", (Noise,), {"edition": lambda self, workspace: "captions"})
    with pytest.raises(SynthError, match="Rename it to `failure_reason`"):
        type("Outdated", (Sample,), {"flaw": "too dark"})
    with pytest.raises(TypeError, match="shelf"):
        Workspace(["cat"], shelf=lambda name, settings: Path(name))
    with pytest.raises(AttributeError, match="shelf"):
        Workspace(["cat"]).shelf("captions", {})
    with pytest.raises(AttributeError, match="flaw"):
        _ = Sample(Image.new("RGB", (8, 8))).flaw
