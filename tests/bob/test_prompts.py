"""The default captioner questions and generation prompts."""

import json
from pathlib import Path

import pytest
from support import list_pool_images

from lightning_synth import BOB, BOBFewShotDataModule, LoRA, miniature
from lightning_synth.diffusion.lora import LoRATrainer

CONTEXT = " in the sand background with the upright pose"


class Captioner:
    def __init__(self):
        self.questions = set()

    def recipe(self):
        return {}

    def __call__(self, images, question):
        self.questions.add(question)
        return ["sand" if "background" in question else "upright"] * len(images)


def generate_pool(root, descriptor, **options):
    defaults = {"lora": None, "num_inference_steps": 1, "resolution": 8, "check": False}
    bob = BOB(miniature.MODEL, Captioner(), **defaults | options)
    BOBFewShotDataModule(root, bob, images_per_class=1, shots=1, **descriptor).generate()
    return bob


@pytest.mark.parametrize(
    ("descriptor", "options", "prompt"),
    [
        ({"descriptor": "shoe"}, {}, "a shoe photo of a oak boot" + CONTEXT),
        (
            {"descriptor": "shoe"},
            {"preserve_context": False, "marginalize_context": False},
            "a shoe photo of a oak boot",
        ),
        ({}, {}, "a photo of a oak boot" + CONTEXT),
        ({}, {"template": "{classname}, an {descriptor} on {background}"}, "oak boot, an object on sand"),
    ],
)
def test_fine_tuning_and_generation_use_prompt_of_paper(boots, descriptor, options, prompt, monkeypatch):
    training_examples, fit = [], LoRATrainer.fit
    monkeypatch.setattr(
        LoRATrainer, "fit", lambda self, examples: training_examples.extend(examples) or fit(self, examples)
    )
    generate_pool(boots, descriptor, lora=LoRA(rank=1, max_steps=1, images_per_step=1), **options)
    generated_prompts = {
        json.loads(path.with_suffix(".json").read_text())["notes"]["prompt"] for path in list_pool_images()
    }
    assert prompt in generated_prompts
    assert {example.texts[0] for example in training_examples} == generated_prompts


def test_captioner_question_names_only_descriptor(boots):
    assert generate_pool(boots, {"descriptor": "shoe"}).captioner.questions == {
        f'Describe the {field} of the shoe in as few words as possible. Call it only "the shoe".'
        for field in ("background", "pose")
    }


def test_fine_tune_budget_scales_with_class_count(tmp_path, monkeypatch):
    def interrupt_training(trainer, examples):
        raise KeyboardInterrupt(trainer.lora.count_steps(len(examples)) * trainer.lora.images_per_step)

    images = sorted(miniature.write_classes(tmp_path / "boots", train=5, val=0).rglob("*.png"))
    for index, image in enumerate(images):
        Path(f"many/class{index}").mkdir(parents=True)
        image.rename(f"many/class{index}/shot.png")
    monkeypatch.setattr(LoRATrainer, "fit", interrupt_training)
    bob = BOB(miniature.MODEL, Captioner(), lora=LoRA(max_epochs=5000), check=False)
    with pytest.raises(KeyboardInterrupt, match=r"^60000$"):
        BOBFewShotDataModule("many", bob, images_per_class=1, val_fraction=0).generate()
