"""A custom dynamo backend runs each graph as traced, so these tests need no compiler."""

import numpy as np
import pytest
import torch
from PIL import Image
from random_models import save_controlnet_xs, save_stable_diffusion

from lightning_synth import GLIGEN, ControlNet, ControlNetXS, Workspace, miniature
from lightning_synth.diffusion import Layout, StableDiffusion, look_ahead, sample
from lightning_synth.generation import Loader

SIZE = (32, 32)
BATCHES = ([["a scene", "bag"], ["sand", "coat", "dress"]], [["water", "bag", "coat", "shirt"]], [["a", "b"]] * 2)
BACKBONES = {
    "controlnet": lambda directory: ControlNet(miniature.MODEL, miniature.CONTROLNET),
    "sdxl": lambda directory: ControlNet(*save_stable_diffusion(directory, "xl")),
    "xs": lambda directory: ControlNetXS(*save_controlnet_xs(directory)),
    "gligen": lambda directory: GLIGEN(save_stable_diffusion(directory, "gligen")[0], grounded_share=1),
}


@torch.no_grad()
def sample_batches(backbone, compile):
    """Sample batches that differ in size and prompt count, with a look-ahead before each step but the first."""
    loader = Loader(Workspace([]), "cpu")
    diffusion = StableDiffusion(backbone.model, loader, compile)
    create_network, outputs = backbone.attach(diffusion, loader), []
    control_map = backbone.preprocess(Image.effect_mandelbrot(SIZE, (-2, -1, 1, 1), 9), np.zeros(SIZE, bool))
    for texts in BATCHES:
        seeds = range(len(texts))
        regions = torch.stack([torch.arange(64).view(8, 8) % len(row) for row in texts])
        network = create_network([Layout(control_map, np.float32([[0, 0, 0.5, 0.5]]), row[-1:]) for row in texts])
        prompts, settings = (
            diffusion.text.encode_prompts(texts, SIZE, regions),
            miniature.recon(num_inference_steps=3).sampling,
        )
        denoiser, scheduler = settings.create_denoiser(diffusion, network, prompts, SIZE, seeds=seeds)

        def record_look_ahead(latents, index, denoiser=denoiser, scheduler=scheduler):
            if index:
                outputs.append(look_ahead(denoiser.run_shallow_pass, scheduler, latents, index, 1))
            return latents

        outputs.append(sample(denoiser, scheduler, diffusion.create_noise(seeds, SIZE), record_look_ahead))
    return torch.cat(outputs)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "controlnet" else pytest.mark.slow) for name in BACKBONES]
)
def test_full_and_shallow_passes_compile_to_one_static_graph_each(tmp_path, name):
    backbone, graphs = BACKBONES[name](tmp_path), []

    def record_graph(graph, inputs):
        graphs.append(graph)
        assert all(isinstance(value, torch.Tensor) for value in inputs)  # A dynamic size would be a non-tensor input.
        return graph.forward

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=record_graph):
        compiled = sample_batches(backbone, compile=True)
    assert len(graphs) == 2
    torch.testing.assert_close(compiled, sample_batches(backbone, compile=False), atol=1e-3, rtol=1e-3)
