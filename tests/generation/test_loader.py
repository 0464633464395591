"""Which files of a model are downloaded, which device it is loaded onto, and how failures are reported."""

import errno
import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from diffusers import StableDiffusionPipeline
from mock_hub import FIRST_COMMIT, SECOND_COMMIT, hub  # noqa: F401
from random_models import save_lora, save_stable_diffusion

from lightning_synth import ControlNet, PlainControlNet, SDEdit, SyntheticCocoDataModule, Workspace, miniature
from lightning_synth.cli import main
from lightning_synth.errors import ModelError
from lightning_synth.generation import DistributedContext, Loader

# ruff: noqa: F811


def copy_with_fp16_files(model, directory, keep_default_files):
    for path in list(shutil.copytree(model, directory).rglob("*.safetensors")):
        (shutil.copy if keep_default_files else shutil.move)(path, path.with_suffix(".fp16.safetensors"))
    return directory


def run_command(command, root, *arguments):
    backbone = {"class_path": "ControlNet", "init_args": {"model": "mini/model", "controlnet": "mini/controlnet"}}
    generator_arguments = [
        f"--data.generator.backbone={json.dumps(backbone)}",
        "--data.generator.num_inference_steps=1",
    ]
    main(
        [
            command,
            f"--data.root={root}",
            "--data.generator=lightning_synth.miniature.recon",
            *generator_arguments,
            *arguments,
        ]
    )


def count_samples():
    return len(list(Path("synth_pool").glob("*/samples/*/*.json")))


def get_load_error(model):
    with pytest.raises(ModelError) as raised:
        SDEdit(model).load(Workspace(["bag"]))
    assert "\n" not in str(raised.value)
    assert str(raised.value).startswith(f"Cannot load the model {model}: ")
    return str(raised.value)


def test_downloaded_models_work_offline_and_keep_their_first_revision(hub, scenes):
    run_command("download", scenes)
    assert count_samples() == 0
    hub.set_offline(True)
    run_command("generate", scenes)
    assert count_samples() == 12
    assert not hub.requested_commits
    (recipe,) = Path("synth_pool").glob("*/recipe.json")
    assert json.loads(recipe.read_text())["revisions"] == dict.fromkeys(hub.repositories, FIRST_COMMIT)

    hub.head = SECOND_COMMIT
    hub.set_offline(False)
    hub.set_cache_directory("empty_cache")
    run_command("generate", scenes, "--data.expansion=3")
    assert count_samples() == 24
    assert set(hub.requested_commits) == {FIRST_COMMIT}


def test_directories_with_only_fp16_files_load(tmp_path, scenes):
    models = [miniature.MODEL, miniature.CONTROLNET]  # Their weights are float16 already.
    fp16_models = [copy_with_fp16_files(model, tmp_path / model.name, False) for model in models]
    actual, expected = (
        SyntheticCocoDataModule(scenes, PlainControlNet(ControlNet(*paths), num_inference_steps=1)).pairs(1)[0].variants
        for paths in (fp16_models, models)
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("has_default_files", "dtype", "expects_fp16"),
    [(True, None, True), (True, "float32", False), (False, "float32", True)],
)
def test_one_variant_is_downloaded_and_loads_offline(hub, tmp_path, has_default_files, dtype, expects_fp16):
    for name, model in hub.repositories.items():
        hub.repositories[name] = copy_with_fp16_files(model, tmp_path / model.name, has_default_files)
    hub.repositories["latent-consistency/lcm-lora-sdv1-5"] = save_lora(tmp_path / "lora", miniature.MODEL)
    backbone = ControlNet("mini/model", "mini/controlnet")

    PlainControlNet(backbone, speed="turbo", dtype=dtype).download(Workspace([]))
    files = hub.list_cached_weights("mini/model") + hub.list_cached_weights("mini/controlnet")
    assert [".fp16." in file for file in files] == [expects_fp16] * 4

    hub.set_offline(True)
    PlainControlNet(backbone, speed="turbo").load(Workspace([]))
    assert not hub.requested_commits


@pytest.mark.parametrize("cached_checker", [[], ["safety_checker/*.fp16.*", "safety_checker/*.json"]])
def test_cached_float32_pipeline_is_not_downloaded_again_as_fp16(hub, tmp_path, scenes, cached_checker):
    model, _ = save_stable_diffusion(tmp_path, reject_all_images=True)
    hub.repositories["user/model"] = copy_with_fp16_files(model, tmp_path / "both_variants", True)
    StableDiffusionPipeline.download("user/model", safety_checker=None)
    huggingface_hub.snapshot_download("user/model", allow_patterns=cached_checker or ["model_index.json"])
    cached_files = hub.list_cached_weights("user/model")

    with pytest.raises(ModelError, match="flags 12 of 12 real images"):  # This loads only the safety checker.
        SyntheticCocoDataModule(scenes, SDEdit("user/model")).generate()
    SDEdit("user/model").load(Workspace(["bag"]))
    assert set(hub.list_cached_weights("user/model")) == {*cached_files, "safety_checker/model.safetensors"}


@pytest.mark.parametrize(
    ("status", "error_code", "expected"),
    [
        (401, "GatedRepo", "is gated. Request access"),
        (403, "GatedRepo", "is gated. Request access"),
        (401, "RepoNotFound", "neither a directory nor a repository"),
        (404, "RepoNotFound", "neither a directory nor a repository"),
        (404, "RevisionNotFound", "no longer has the revision"),
        (404, "EntryNotFound", "no file model_index.json"),
    ],
)
def test_hub_error_gives_its_cause(hub, status, error_code, expected):
    hub.errors["user/model"] = status, error_code
    assert expected in get_load_error("user/model")


def test_missing_directory_is_reported(hub):
    assert "neither a directory nor a repository" in get_load_error("./models/stable/diffusion")


def test_directory_without_a_model_is_reported(scenes):
    assert "model_index.json" in get_load_error(scenes)


def test_offline_mode_without_a_cached_model_is_reported(hub):
    hub.set_offline(True)
    assert "`lightning-synth download`" in get_load_error("mini/model")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_full_disk_is_reported(hub, monkeypatch, code):
    download_file = huggingface_hub.file_download.http_get

    def fail_on_weights(url, *args, **kwargs):
        if url.endswith(".safetensors"):
            raise OSError(code, os.strerror(code))
        return download_file(url, *args, **kwargs)

    monkeypatch.setattr(huggingface_hub.file_download, "http_get", fail_on_weights)
    assert f"the disk of {hub.cache_directory} is full" in get_load_error("mini/model")


def test_missing_package_is_reported(hub, monkeypatch):
    def require_package(*args, **kwargs):
        raise ImportError("\nCLIPTokenizer requires the ftfy library.\nRun `pip install ftfy`.")

    monkeypatch.setattr(StableDiffusionPipeline, "from_pretrained", require_package)
    assert "cannot be imported (CLIPTokenizer requires the ftfy library. Run `pip" in get_load_error("mini/model")


@pytest.fixture
def outdated_driver(monkeypatch):
    def initialize_cuda():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", initialize_cuda)


@pytest.mark.usefixtures("outdated_driver")
@pytest.mark.parametrize("trainer_device", [None, torch.device("cpu")])
def test_unusable_gpu_is_reported_before_models_run_on_the_cpu(trainer_device):
    with pytest.warns(UserWarning, match="cannot use it.*too old.*Update the driver"):
        SDEdit(miniature.MODEL).load(Workspace(["bag"], world=DistributedContext(device=trainer_device)))


@pytest.mark.usefixtures("outdated_driver")
@pytest.mark.filterwarnings("error")
def test_unusable_gpu_is_not_reported_if_the_user_chose_the_cpu(monkeypatch):
    assert Loader(Workspace([]), "cpu").device.type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Loader(Workspace([])).device.type == "cpu"


@pytest.mark.parametrize(
    ("variable", "gpu_count", "requested", "trainer_device", "expected"),
    [
        ("LOCAL_RANK", 4, None, None, "cuda:2"),
        ("LOCAL_RANK", 4, "cuda", None, "cuda:2"),
        ("LOCAL_RANK", 4, "cuda:1", None, "cuda:1"),
        ("LOCAL_RANK", 4, "cuda", torch.device("cuda:3"), "cuda:3"),
        ("SLURM_LOCALID", 1, None, None, "cuda:0"),
    ],
)
def test_each_rank_selects_its_local_gpu(monkeypatch, variable, gpu_count, requested, trainer_device, expected):
    monkeypatch.undo()  # of `default_to_cpu`
    monkeypatch.setenv(variable, "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    assert Loader(Workspace([], world=DistributedContext(device=trainer_device)), requested).device == torch.device(
        expected
    )


@pytest.mark.parametrize(("major", "expected"), [(7, torch.float16), (8, torch.bfloat16)], ids=["T4", "A100"])
def test_bfloat16_is_used_only_where_the_gpu_has_it(monkeypatch, major, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("GPU", (), {"major": major}))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert Loader(Workspace([]), "cuda").language_model_dtype == expected
