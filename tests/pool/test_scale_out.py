"""Two ranks in real processes, connected by gloo over the loopback interface."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import ddp_scenarios
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from shapes import write_shapes
from support import get_synthetic_hashes, list_pool_images

from lightning_synth import Sample, miniature
from lightning_synth.cli import main

# A fork server imports these once for all processes. Importing takes longer than most of the scenarios.
PRELOADED_MODULES = ["ddp_scenarios", "lightning_synth.cli.generation", "diffusers.models.unets", "peft"]


@pytest.fixture(autouse=True)
def loopback_environment(monkeypatch):
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_PORT", str(free_socket.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def run_two_ranks(function, *args, node_count=1):
    """Call `function(*args)` in the processes of two ranks, and assert that both succeed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    processes = []
    for rank in range(2):
        node_rank, local_rank = divmod(rank, 2 // node_count)
        variables = {"RANK": rank, "WORLD_SIZE": 2, "NODE_RANK": node_rank, "LOCAL_RANK": local_rank}
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        processes.append(context.Process(target=ddp_scenarios.run_in_environment, args=(environment, function, *args)))
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(300)
        assert [process.exitcode for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def read_rank_results(prefix="rank"):
    return [json.loads(Path(f"{prefix}_{rank}.json").read_text()) for rank in range(2)]


def read_generated_seeds():
    return Path("journal").read_text().split()


@pytest.mark.parametrize(
    ("mode", "node_count"), [("cache", 1), pytest.param("cache", 2, marks=pytest.mark.slow), ("online", 1)]
)
def test_ranks_split_a_fill_that_exceeds_the_trainers_timeout(scenes, mode, node_count):
    run_two_ranks(ddp_scenarios.train_with_short_timeout, scenes, mode, node_count, node_count=node_count)

    ranks = read_rank_results()
    for epoch in "012":
        assert [len(rank[epoch]) for rank in ranks] == [5, 5]
        for first_batch, second_batch in zip(*(rank[epoch] for rank in ranks), strict=True):
            assert (
                2 * len(get_synthetic_hashes(first_batch))
                == len(first_batch)
                == 2 * len(get_synthetic_hashes(second_batch))
            )
        first, second = ([sample for batch in rank[epoch] for sample in batch] for rank in ranks)
        assert len(get_synthetic_hashes(first) | get_synthetic_hashes(second)) == 18
        # 12 real images fill 18 indices, and none repeats before all have occurred.
        assert len({pixels for pixels, is_synthetic, _ in first[:12] + second[:12] if not is_synthetic}) == 12
    if mode == "cache":
        assert len(read_generated_seeds()) == len(set(read_generated_seeds())) == len(list_pool_images())
        assert sum(ddp_scenarios.is_dark(Sample(Image.open(file))) for file in list_pool_images()) == 24 + 2 * 6
        single_process_generator = ddp_scenarios.SlowOnRankOne()
        ddp_scenarios.train(scenes, mode, single_process_generator)
        assert single_process_generator.loads == 0


@pytest.mark.parametrize("method", [pytest.param("recon", marks=pytest.mark.slow), "bob"])
def test_generate_on_two_nodes_equals_one_process(scenes, boots, method):
    data_args = {
        "recon": [f"--data.root={scenes}", "--data.expansion=1.5"],
        "bob": ["--data=BOBFewShotDataModule", f"--data.root={boots}", "--data.images_per_class=1"],
    }[method]
    args = ["generate", *data_args, f"--data.generator={miniature.__name__}.{method}", "--trainer.accelerator=cpu"]
    args += ["--data.generator.num_inference_steps=3", *["--data.generator.lora.max_steps=3"] * (method == "bob")]
    run_two_ranks(main, [*args, "--trainer.num_nodes=2", "--trainer.devices=1"], node_count=2)
    main([*args, "--data.pool_dir=reference"])

    assert len(list_pool_images()) == 6
    for actual, expected in zip(list_pool_images(), list_pool_images("reference"), strict=True):
        assert actual.parts[1:] == expected.parts[1:]
        assert np.abs(np.asarray(Image.open(actual), int) - np.asarray(Image.open(expected), int)).max() <= 1
    for path in Path("synth_pool").glob("lora-*/*.safetensors"):
        torch.testing.assert_close(load_file(path), load_file(Path("reference", *path.parts[1:])), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "command",
    [pytest.param(["generate"], marks=pytest.mark.slow), ["fit", "--model.model=tiny"]],
    ids=lambda command: command[0],
)
def test_sigterm_stops_a_fill_cleanly_and_the_next_run_resumes(scenes, command):
    args = [f"--data.root={scenes}", "--data.expansion=9", "--trainer.accelerator=cpu"]
    args += ["--data.generator=support.Noise", "--data.generator.journal=journal"]
    # A new interpreter, because Lightning starts the second rank by repeating the command line.
    argv = [sys.executable, "-m", "lightning_synth", *command, *args, "--trainer.devices=2"]
    with subprocess.Popen([*argv, "--data.generator.seconds=0.1"], stderr=subprocess.PIPE) as process:
        while process.poll() is None and not Path("journal").exists():
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 143
    assert 0 < len(read_generated_seeds()) == len(list_pool_images()) <= 48

    main(["generate", *args])
    assert len(read_generated_seeds()) == len(set(read_generated_seeds())) == len(list_pool_images()) == 96


def test_errors_reach_all_ranks_and_scores_count_each_image_once(boots):
    (boots / "val/oak_boot/miniature_oak_boot_00000.png").unlink()  # Two ranks cannot split 11 images evenly.
    run_two_ranks(ddp_scenarios.validate_and_fail, boots)
    for results in read_rank_results():
        assert "Cannot write" in results["disk_error"]
        assert results["stored_and_failed"] == [6, 3]
        assert "missing_directory" in results["data_error"]
        assert results["mean_labels"] == pytest.approx([25 / 11] * 2)


@pytest.mark.slow
def test_pickled_datamodule_and_loader_split_each_epoch_across_ranks(tmp_path):
    # A new interpreter, because Lightning refuses to start ranks from a forked process.
    code = "import sys, ddp_scenarios; ddp_scenarios.train_in_pickled_ranks(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, write_shapes(tmp_path / "shapes")], check=True, timeout=300)
    for name in ("datamodule", "loader"):
        first, second = read_rank_results(name)
        assert first["0"] != first["1"]
        for epoch in "01":
            assert len(first[epoch]) == len(second[epoch]) == 15
            assert len({pixels for pixels, _, _ in first[epoch] + second[epoch]}) == 30
