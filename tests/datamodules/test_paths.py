"""Path arguments keep their meaning after `os.chdir`, and a URL never becomes a local directory."""

import os
from pathlib import Path

import pytest
from support import create_noise_data, get_synthetic_hashes, load_first_epoch

from lightning_synth import Checked, Paste, PipelineGenerator, ReCon, SynthError


@pytest.mark.parametrize("num_workers", [0, 1])
def test_relative_paths_survive_chdir(scenes, monkeypatch, num_workers):
    data = create_noise_data(os.path.relpath(scenes), num_workers=num_workers)
    dataset = create_noise_data(os.path.relpath(scenes)).train_dataset()
    Path("run/nested").mkdir(parents=True)
    monkeypatch.chdir("run/nested")
    assert sum(dataset[index][1]["is_synthetic"] for index in range(len(dataset))) == 24
    assert len(get_synthetic_hashes(load_first_epoch(data))) == 24
    assert (data.generator.seeds, list(Path().iterdir())) == ([], [])


def test_assigned_path_is_resolved_at_once(scenes):
    data = create_noise_data(scenes)
    data.pool_dir = "elsewhere"
    assert data.pool_dir == Path.cwd() / "elsewhere"


@pytest.mark.parametrize("url", ["memory://team/data", Path("s3://bucket/data"), "simplecache::gs://bucket"], ids=str)
@pytest.mark.parametrize("parameter", ["root", "pool_dir"])
def test_url_is_rejected(scenes, parameter, url):
    with pytest.raises(SynthError, match=f"`{parameter}` is .* which is a URL"):
        create_noise_data(**{"root": scenes, parameter: url})


@pytest.mark.parametrize(
    "create_settings",
    [
        lambda: {"generator": ReCon("model", detector="model", adapter="model")},
        lambda: {"generator": Checked(PipelineGenerator("model", loras={"model": 0.5}), detector="model")},
        lambda: {"generator": PipelineGenerator("user/model", loras=["model"])},
        lambda: {"paste": Paste(new_objects=1, detector="model", segmenter="model")},
    ],
)
def test_relative_model_paths_survive_chdir(scenes, monkeypatch, create_settings):
    def get_pool_keys(data):
        return [synthetic_set.pool.key for synthetic_set in data.create_unfilled_dataset().sets]

    for directory in ("model", "run/model"):
        Path(directory).mkdir(parents=True)
        Path(directory, "pytorch_lora_weights.safetensors").write_text(directory)
    expected, data = (
        get_pool_keys(create_noise_data(scenes, **create_settings())),
        create_noise_data(scenes, **create_settings()),
    )
    monkeypatch.chdir("run")
    assert get_pool_keys(data) == expected != get_pool_keys(create_noise_data(scenes, **create_settings()))
