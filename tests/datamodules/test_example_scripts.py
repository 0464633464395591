"""The Python files in examples/, run as scripts."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import list_pool_images

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch):
    """Return a function that runs an example, and returns its globals and its checkpoint."""

    def run_example(script, *args):
        monkeypatch.setattr(sys, "argv", [script, *map(str, args), "--generator=support.Noise"])
        namespace = runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        (checkpoint,) = Path("lightning_logs").rglob("*.ckpt")
        return namespace, torch.load(checkpoint)

    return run_example


def test_transformers_detector_example_trains(run_example, scenes):
    from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor, ResNetConfig

    torch.manual_seed(0)
    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    detr = DetrForObjectDetection(DetrConfig(backbone_config=backbone, d_model=32, num_queries=8, **sizes))
    detr.save_pretrained("detr")
    DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 64}).save_pretrained("detr")

    namespace, checkpoint = run_example("transformers_detector.py", scenes, "--model=detr", "--max_epochs=1")
    weights = checkpoint["state_dict"]
    assert (checkpoint["global_step"], len(list_pool_images())) == (6, 12)
    assert len(weights["model.class_labels_classifier.bias"]) == 10 + 1
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert not torch.equal(weights["model.bbox_predictor.layers.2.bias"], detr.bbox_predictor.layers[2].bias)
    target = {"boxes": torch.tensor([[10.0, 5, 30, 35]]), "labels": torch.tensor([0])}
    assert namespace["to_detr_labels"](torch.zeros(3, 50, 100), target)["boxes"][0].tolist() == pytest.approx(
        [0.2, 0.4, 0.2, 0.6]
    )


def test_custom_module_example_refreshes_the_hardest_sources(run_example, boots):
    _, checkpoint = run_example(
        "own_module.py", boots, "--shots=2", "--images_per_class=2", "--image_size=32", "--max_epochs=2"
    )
    assert len(list_pool_images()) == 12 + 3
    assert sum(checkpoint["BOBFewShotDataModule"]["slots"]["filled_in"]) == 3
    assert (checkpoint["callbacks"]["RefreshPool"]["losses"][2, :6] > 0).all()
