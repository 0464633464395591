"""Modeled H100 time of the arms in generation.py. It needs no GPU.

The real pipelines run on the CPU with the full-size models, and each call of a network is traced on fake tensors. So
the calls, batch sizes and input sizes are those of a real run. A call costs the sum of its kernels' device time, or
the time that Python needs to launch them if that is longer. Host work, such as repairing images, is not modeled.
"""

import json
import math
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch
from diffusers.models.controlnets.controlnet import ControlNetConditioningEmbedding
from full_size import prepare_full_size_models
from generation import ARMS, NETWORKS, Benchmark, Setup
from jsonargparse import ActionYesNo, ArgumentParser
from stages import Call, Stages
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry
from transformers import CLIPTextModel
from transformers.models.sam.modeling_sam import SamMaskDecoder

from lightning_synth.diffusion import Prompts

# Change these only to fit a new GPU timing.
SECONDS_PER_UNIT = {
    "float16 FLOP": 1 / 700e12,
    "attention FLOP": 1 / 350e12,
    "float32 FLOP": 1 / 45e12,
    "byte": 1 / 2.2e12,
    "transposed byte": 1 / 0.5e12,
    "byte of one norm group": 1 / 2.5e9,  # torch's group norm reduces each group in a single thread block.
    "kernel": 3e-6,
}
LAUNCH_SECONDS = 33e-6  # Python's time per kernel.
FREE_MEMORY = 75e9

MODELED_ARMS = [arm for arm in ARMS if not arm.endswith("peer")]  # The compiler's kernels cannot be traced.
SMALL_NETWORKS = {
    "text encoder": CLIPTextModel,
    "control embedding": ControlNetConditioningEmbedding,
    "SAM decoder": SamMaskDecoder,
}
aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}


def count_bytes(*values):
    """Return the size of the tensors in `values`. A broadcast dimension counts once."""
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in tree_leaves(values)
        if isinstance(tensor, torch.Tensor)
    )


def count_work(operator, args, result):
    """Return the units of `SECONDS_PER_UNIT` that one operator costs on CUDA."""
    work = Counter({"kernel": 1, "byte": count_bytes(args, result)})
    if operator is aten._scaled_dot_product_flash_attention_for_cpu:
        query, key = args[:2]
        work["attention FLOP" if query.dtype == torch.float16 else "float32 FLOP"] = 4 * query.numel() * key.shape[2]
    elif operator in flop_registry:
        unit = "float16 FLOP" if result.dtype == torch.float16 else "float32 FLOP"
        work[unit] = flop_registry[operator](*args, out_val=result)
    elif operator is aten.clone and args[0].stride(-1) > 1 and args[0].stride() != result.stride():
        work["transposed byte"] = work.pop("byte")
    elif operator is aten.native_group_norm:
        size, batch_size, group_count = count_bytes(args[0]), args[3], args[6]
        work.update({"kernel": 2, "byte": size, "byte of one norm group": size / batch_size / group_count})
    if operator is aten.convolution:
        if args[2] is not None:  # A separate kernel adds the bias.
            work.update({"kernel": 1, "byte": 2 * count_bytes(result)})
        if result.is_contiguous():  # cuDNN converts to channels last and back.
            work.update({"kernel": 3, "byte": 2 * count_bytes(args, result)})
    return work


class WorkCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not (operator.is_view or operator.overloadpacket in ALLOCATIONS or operator.namespace == "prim"):
            self.work.update(count_work(operator.overloadpacket, args, result))
        return result

    def count_triton_kernel(self, kernel, grid, *args):
        self.work.update({"kernel": 1, "byte": count_bytes(args)})


class ModeledStages(Stages):
    """Returns placeholder outputs in place of running a network, and records each call with its modeled duration."""

    def __init__(self):
        super().__init__("cpu")
        self._fake_mode, self._traces, self._is_tracing = FakeTensorMode(allow_non_fake_inputs=True), {}, False

    def wrap_function(self, stage, function):
        def run_modeled(*args, **kwargs):
            if self._is_tracing:
                return function(*args, **kwargs)
            leaves = tree_map_only(Prompts, lambda prompts: prompts.embeddings, tree_leaves((args, kwargs)))
            shapes = tuple(leaf.shape for leaf in leaves if isinstance(leaf, torch.Tensor))
            if (stage, shapes) not in self._traces:
                self._traces[stage, shapes] = self._trace_call(function, args, kwargs)
            seconds, output = self._traces[stage, shapes]
            self.calls.append(Call(stage, shapes[0], 0, seconds))
            return output

        return run_modeled

    def _trace_call(self, function, args, kwargs):
        counter = WorkCounter()
        with (
            patch.object(self, "_is_tracing", True),
            patch("lightning_synth.generation.kernels._launch_kernel", counter.count_triton_kernel),
            self._fake_mode,
            counter,
        ):
            output = function(*args, **kwargs)
        device_seconds = sum(SECONDS_PER_UNIT[unit] * amount for unit, amount in counter.work.items())
        seconds = max(device_seconds, LAUNCH_SECONDS * counter.work["kernel"])
        return seconds, tree_map_only(torch.Tensor, create_placeholder, output)


def create_placeholder(fake_tensor):
    """Return a real tensor of the same layout. An image gets noise, because a blank one would be generated again."""
    tensor = torch.empty_strided(fake_tensor.shape, fake_tensor.stride(), dtype=fake_tensor.dtype)
    return tensor.uniform_(-1, 1) if tensor.ndim == 4 and tensor.shape[1] == 3 else tensor.zero_()


def model_arm(arm, setup, models):
    """Return the modeled seconds per image of each stage."""
    benchmark = Benchmark(setup, models)
    benchmark.stages, benchmark.networks = ModeledStages(), NETWORKS | SMALL_NETWORKS
    replacements = {
        "diffusion.stable_diffusion.supports_triton": lambda device: True,
        "perception.transformers_patches.supports_triton": lambda device: True,
        "generation.patching._Patch.is_verified": True,  # Fake tensors have no values to compare.
        "generation.micro_batching.get_free_bytes": lambda device: FREE_MEMORY,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(f"lightning_synth.{name}", replacement))
        return benchmark.measure_arm(arm)["stages"]


def print_table(setup, models, arms, as_json):
    print("| Arm | Modeled ms per image | Ratio to upstream | Stages |\n" + "|---" * 4 + "|")
    totals, ratios = {}, {}
    for arm in arms:
        stages = model_arm(arm, setup, models)
        totals[arm] = sum(stages.values())
        ratios[arm] = totals[arm] / totals.get(f"{arm.split('_')[0]}_stock", math.nan)
        stage_times = ", ".join(f"{stage} {1000 * seconds:.1f}" for stage, seconds in stages.items())
        print(f"| {arm} | {1000 * totals[arm]:.1f} | {ratios[arm]:.3f} | {stage_times} |", flush=True)
    if as_json:
        print(json.dumps({arm: round(ratio, 3) for arm, ratio in ratios.items() if not arm.endswith("stock")}))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=MODELED_ARMS, default=MODELED_ARMS)
    parser.add_argument("--json", action=ActionYesNo, help="End with a JSON line that holds the ratios.")
    options, setup = parser.parse_args(), Setup(device="cpu", dtype="float16", batch_size=32, batches=1)
    print_table(setup, prepare_full_size_models(setup.models), options.arms, options.json)
