"""Qwen3-VL (the default captioner) and Qwen2.5-VL (the paper's), small and with random weights."""

import pytest
import torch
from perception.inputs import create_loader
from perception.small_models import QWEN_TEMPLATE, save_qwen
from PIL import Image

from lightning_synth import SynthError
from lightning_synth.perception import load_captioner

IMAGES = [Image.new("RGB", (56, 56), "red"), Image.new("RGB", (140, 84), "blue")]


@pytest.mark.parametrize("version", [3, 2.5])
def test_batch_of_mixed_sizes_matches_single_image(version, tmp_path):
    captioner = load_captioner(save_qwen(tmp_path, version), create_loader())
    answers = captioner(IMAGES, "Where?")
    assert answers == [captioner([image], "Where?")[0] for image in IMAGES]
    assert len(set(answers)) == 2
    assert not any("Where?" in answer for answer in answers)


def test_reasoning_is_disabled_or_model_is_rejected(tmp_path):
    plain, template = load_captioner(save_qwen(tmp_path), create_loader()), tmp_path / "chat_template.jinja"
    template.write_text(QWEN_TEMPLATE + "{% if enable_thinking is not false %}<think>\n{% endif %}")
    assert load_captioner(tmp_path, create_loader())(IMAGES[:1], "Where?") == plain(IMAGES[:1], "Where?")
    template.write_text(QWEN_TEMPLATE + "<think>\n")
    with pytest.raises(SynthError, match="Instruct"):
        load_captioner(tmp_path, create_loader())


def test_captioner_falls_back_to_bfloat16_after_overflow(tmp_path):
    captioner = load_captioner(save_qwen(tmp_path), create_loader("float16"))
    captioner.model.model.language_model.layers[0].mlp.down_proj.weight.mul_(1e4)
    answers = captioner(IMAGES, "Where?")
    assert captioner.model.dtype == torch.bfloat16
    assert all(len(set(answer)) > 1 for answer in answers)  # NaN logits would repeat one token.
