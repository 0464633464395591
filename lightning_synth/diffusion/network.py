"""UNet passes: full, or shallow on cached features (DeepCache, Ma et al., 2024), and optionally compiled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_synth.diffusion.attention import Prompts

Arguments = dict[str, Any]

_PROMPT_COUNT_MULTIPLE = 8  # For compilation, an image's prompts are padded to a multiple of this.
_RECOMPILE_LIMIT = 256  # Each working size needs up to four graphs, and dynamo's default limit is 8.


class Stem(NamedTuple):
    """The values that a UNet computes before its first block."""

    features: Tensor
    time_embedding: Tensor
    cross_attention_kwargs: Arguments


class Network:
    """Runs a text-to-image UNet for one batch. Each backbone subclasses it to add its structure control.

    `run_full_pass` and `run_shallow_pass` each compile into one graph, so they read all per-batch tensors from
    their arguments. Such a tensor has one row per image, or one per image and guidance branch.
    """

    def __init__(self, unet: Any) -> None:
        self.unet = unet

    def add_conditioning(self, arguments: Arguments, step: int, steps: int) -> Arguments:
        """Return the UNet's `arguments` plus those that the backbone adds at step number `step` of `steps`."""
        return arguments

    def run_full_pass(self, arguments: Arguments) -> tuple[Tensor, Tensor]:
        """Return the UNet's output, and the deep features that shallow passes can reuse."""
        output, layer = self.unet(**arguments, return_dict=False)[0], self.unet.up_blocks[-1].resnets[-1]
        inputs, layer.last_input = layer.last_input, None
        return output, inputs[:, : -self.unet.config.block_out_channels[0]]

    def run_shallow_pass(self, arguments: Arguments, deep_features: Tensor) -> Tensor:
        """Return the output of running only the outermost layers, on the `deep_features` of a full pass."""
        block, stem = self.unet.up_blocks[-1], self._run_stem(arguments)
        states = block.resnets[-1](torch.cat([deep_features, stem.features], 1), stem.time_embedding)
        block.resnets[-1].last_input = None
        if (attention := getattr(block, "attentions", [None])[-1]) is not None:
            text, options = arguments["encoder_hidden_states"], stem.cross_attention_kwargs
            states = attention(states, text, cross_attention_kwargs=options, return_dict=False)[0]
        return self._run_head(states)

    def _run_stem(self, arguments: Arguments) -> Stem:
        unet, sample, options = self.unet, arguments["sample"], arguments["cross_attention_kwargs"]
        time = unet.time_embedding(unet.get_time_embed(sample, arguments["timestep"]), arguments.get("timestep_cond"))
        if added_conditions := arguments["added_cond_kwargs"]:
            time = time + unet.get_aug_embed(time, arguments["encoder_hidden_states"], added_conditions)
        if "gligen" in options:
            options = {**options, "gligen": {"objs": unet.position_net(**options["gligen"])}}
        return Stem(unet.conv_in(sample), time, options)

    def _run_head(self, states: Tensor) -> Tensor:
        return self.unet.conv_out(self.unet.conv_act(self.unet.conv_norm_out(states)))


def expose_deep_features(unet: Any) -> None:
    """Make the last resnet of `unet` record its input, from which `Network.run_full_pass` reads the deep features."""
    unet.up_blocks[-1].resnets[-1].register_forward_pre_hook(_record_input, prepend=True)


def _record_input(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    layer.last_input = inputs[0]


def run_pass(network_pass: Callable[..., Any], arguments: Arguments, *features: Tensor) -> Any:
    """Call `network_pass`. This is the function that `CompiledPasses` compiles."""
    return network_pass(arguments, *features)


class CompiledPasses:
    """A compiled `run_pass` with few, static shapes, so that CUDA graphs can replay it.

    Each batch is padded to the largest batch size that has run at its image size, which avoids recompilation.
    """

    def __init__(self, mode: str | None) -> None:
        compiled = torch.compile(run_pass, fullgraph=True, dynamic=False, mode=mode)
        # The argument `torch.compile(recompile_limit=...)` needs a newer torch than 2.11.
        self._run = torch.compiler.config.patch(recompile_limit=_RECOMPILE_LIMIT)(compiled)  # type: ignore[attr-defined]
        self._capacities: dict[torch.Size, int] = {}

    def __call__(self, network_pass: Callable[..., Any], arguments: Arguments, *features: Tensor) -> Any:
        image_count, size = len(arguments["cross_attention_kwargs"]["branches"][0]), arguments["sample"].shape[2:]
        capacity = max(image_count, self._capacities.pop(size, 0))  # An out-of-memory error thus resets it.
        outputs = self._run(network_pass, *_resize_batch((arguments, *features), image_count, capacity))
        self._capacities[size] = capacity
        return _resize_batch(outputs, capacity, image_count)


def _resize_batch(value: Any, old_count: int, new_count: int) -> Any:
    """Truncate or pad each tensor in `value` to `new_count` images. It copies, as a CUDA graph reuses its outputs."""

    def resize_item(item: Any) -> Any:
        return _resize_batch(item, old_count, new_count)

    match value:
        case Tensor() if value.ndim:
            rows = _resize_second_dimension(value.unflatten(0, (-1, old_count)), new_count).flatten(0, 1)
            return rows.clone(memory_format=torch.channels_last if rows.ndim == 4 else torch.contiguous_format)
        case Prompts(embeddings=embeddings, regions=regions):
            if regions is not None:  # No latent position attends to the padding prompts.
                padding = -embeddings.shape[1] % _PROMPT_COUNT_MULTIPLE
                embeddings = _resize_second_dimension(embeddings, embeddings.shape[1] + padding)
            return Prompts(resize_item(embeddings), resize_item(regions))
        case dict():
            return {name: resize_item(item) for name, item in value.items()}
        case list() | tuple():
            return tuple(map(resize_item, value))
    return value


def _resize_second_dimension(tensor: Tensor, length: int) -> Tensor:
    """Truncate dimension 1 to `length`, or pad it by repeating its last element."""
    return tensor.index_select(1, torch.arange(length, device=tensor.device).clamp(max=tensor.shape[1] - 1))
