import gc
import os
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already use all cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
if not import_module("torch").cuda.is_available():  # torch reads the variable above when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"  # Run the GPU kernels in NumPy.

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets in ../shared/data are absent")
    return SHARED_DATA


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path_factory, monkeypatch):
    """No test shares a working directory, a cache or Lightning's seed with another."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    monkeypatch.setenv("LIGHTNING_SYNTH_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    for directory in Path(__file__).parents[:2]:  # Subprocesses import the test helpers and this checkout's package.
        monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def default_to_cpu(request, monkeypatch):
    """Expected pixels are those of float32 on a CPU, so neither a Loader nor a Trainer may pick a GPU by itself."""
    if import_module("torch").accelerator.is_available() and not request.node.get_closest_marker("pretrained"):
        monkeypatch.setattr("lightning_synth.generation.devices._get_default_device", lambda: "cpu")
        connector = "lightning.pytorch.trainer.connectors.accelerator_connector"
        monkeypatch.setattr(f"{connector}._select_auto_accelerator", lambda: "cpu")


@pytest.fixture
def scenes(tmp_path):
    from lightning_synth import miniature

    return miniature.write_scenes(tmp_path / "scenes", train=12, val=4, seed=0)


@pytest.fixture
def boots(tmp_path):
    from lightning_synth import miniature

    return miniature.write_classes(tmp_path / "boots", train=3, val=2, seed=0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("pretrained"):
        from huggingface_hub import try_to_load_from_cache

        from lightning_synth.diffusion import DEFAULT_MODEL

        if not try_to_load_from_cache(DEFAULT_MODEL, "model_index.json"):
            pytest.skip("the default models are not in the Hugging Face cache: run `lightning-synth download` first")


def pytest_runtest_logfinish():
    # Every fill ends with a garbage collection, which would otherwise visit each object that the libraries imported.
    gc.collect()
    gc.freeze()
