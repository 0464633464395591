"""Timing helpers for the benchmarks. They synchronize with the accelerator."""

import time

import torch


def measure_seconds(function):
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    start_time = time.perf_counter()
    function()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start_time


def describe_device(device, dtype):
    name = torch.cuda.get_device_name() if device == "cuda" else f"{device}, {torch.get_num_threads()} threads"
    return f"{name}, {dtype}, torch {torch.__version__}"
