"""Each model family gives the same images as its diffusers pipeline."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from pipelines.reference_pipelines import (
    compute_difference,
    load_reference,
    make_class_source,
    make_detection_source,
    run_generator,
    run_reference,
)
from support import list_pool_images

from lightning_synth import BOBFewShotDataModule, PipelineGenerator, SyntheticCocoDataModule
from lightning_synth.cli import main

SMALL = {"resolution": 64, "num_inference_steps": 4}
SQUARE = {"width": 64, "height": 64, "num_inference_steps": 4}
IMAGE_TO_IMAGE = {  # The pipeline class for a source image, and its other arguments.
    "sdxl": ("StableDiffusionXLImg2ImgPipeline", {"strength": 0.5, "num_inference_steps": 4}),
    "sd3": ("StableDiffusion3Img2ImgPipeline", SQUARE | {"strength": 0.5}),
    "z_image": ("ZImageImg2ImgPipeline", SQUARE | {"strength": 0.5}),
    "flux2_klein": ("Flux2KleinPipeline", SQUARE),
    "qwen_image_edit": ("QwenImageEditPipeline", SQUARE),
}
INPAINTING = {
    "sdxl": "StableDiffusionXLInpaintPipeline",
    "sd3": "StableDiffusion3InpaintPipeline",
    "z_image": "ZImageInpaintPipeline",
    "flux2_klein": "Flux2KleinInpaintPipeline",
}
FAST_FAMILIES = ["sd3", "z_image", "sdxl", "flux2_klein"]


def mark_slow(*families):
    return [pytest.param(family, marks=pytest.mark.slow) for family in families]


def read_stored_samples():
    return [
        (Image.open(path), json.loads(path.with_suffix(".json").read_text())["notes"]) for path in list_pool_images()
    ]


@pytest.mark.parametrize("family", [*FAST_FAMILIES, *mark_slow("qwen_image_edit")])
def test_detection_pool_matches_reference_pipeline(get_model, two_scenes, family):
    class_name, arguments = IMAGE_TO_IMAGE[family]
    generator = PipelineGenerator(get_model(family), "{objects}", strength=arguments.get("strength"), **SMALL)
    data = SyntheticCocoDataModule(two_scenes, generator)
    pairs = data.pairs(2, 1)
    pipeline = load_reference(get_model(family), class_name)
    assert len(read_stored_samples()) == len(pairs) == 2
    for pair in pairs:
        (notes,) = [notes for image, notes in read_stored_samples() if not compute_difference(image, pair.variants[0])]
        assert all(data.class_names[label] in notes["prompt"] for label in pair.record.labels)
        expected = run_reference(pipeline, notes["seed"], prompt=notes["prompt"], image=pair.record.load(), **arguments)
        assert compute_difference(pair.variants[0], expected) <= 1


@pytest.mark.parametrize("family", ["sd3", "z_image", *mark_slow("sdxl", "flux2_klein")])
def test_classification_batch_matches_text_to_image_pipeline(get_model, family):
    negative = {} if family == "flux2_klein" else {"negative_prompt": "blurred"}
    generator = PipelineGenerator(get_model(family), "one {classname}", guidance_scale=3, **SMALL, **negative)
    samples, pipeline = (
        run_generator(generator, make_class_source(0), make_class_source(1)),
        load_reference(get_model(family)),
    )
    for seed, prompt in enumerate(["one boot", "one traffic cone"]):
        expected = run_reference(pipeline, seed, prompt=prompt, guidance_scale=3, **SQUARE, **negative)
        assert compute_difference(samples[seed].image, expected) <= 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("offload", [None, "model", "sequential"])
@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_cuda_output_matches_reference_in_half_precision(get_model, family, offload):
    generator = PipelineGenerator(get_model(family), "one {classname}", device="cuda", offload=offload, **SMALL)
    half = torch.float16 if family == "sdxl" else torch.bfloat16
    pipeline = diffusers.DiffusionPipeline.from_pretrained(get_model(family), dtype=half).to("cuda")
    assert (
        compute_difference(
            run_generator(generator, make_class_source(0))[0].image,
            run_reference(pipeline, prompt="one boot", **SQUARE),
        )
        <= 2
    )


@pytest.mark.parametrize("family", ["sd3", "z_image", *mark_slow("sdxl", "flux2_klein")])
def test_inpainting_matches_reference_background_and_preserves_object_pixels(get_model, family):
    sources = make_detection_source([(8, 8, 32, 40)]), make_detection_source([(9.5, 9, 31, 39)], seed=1)
    samples = run_generator(PipelineGenerator(get_model(family), pipeline_class=INPAINTING[family], **SMALL), *sources)
    mask, pipeline = Image.new("L", (64, 64), 255), load_reference(get_model(family), INPAINTING[family])
    mask.paste(0, (8, 8, 32, 40))
    for seed, box in enumerate([(8, 8, 32, 40), (9, 9, 31, 39)]):
        source = sources[seed].record.load()
        expected = run_reference(
            pipeline, seed, prompt="A photo of an empty scene", image=source, mask_image=mask, **SQUARE
        )
        expected.paste(source.crop(box), box)
        assert compute_difference(samples[seed].image, expected) <= 1


@pytest.mark.slow
def test_editing_only_pipeline_receives_shot_of_class(get_model):
    (sample,) = run_generator(PipelineGenerator(get_model("qwen_image_edit"), **SMALL), make_class_source(1))
    assert "traffic cone" in sample.notes["prompt"]
    arguments = {"prompt": sample.notes["prompt"], "image": make_class_source(1).record.load(), **SQUARE}
    assert (
        compute_difference(sample.image, run_reference(load_reference(get_model("qwen_image_edit")), **arguments)) == 0
    )


@pytest.mark.parametrize("family", ["sd3", *mark_slow("z_image", "sdxl", "flux2_klein", "qwen_image_edit")])
def test_cli_generates_pool_once(get_model, two_scenes, family, capsys):
    settings = {"model": str(get_model(family)), "prompt": "{caption}", "resolution": 64}
    settings |= {"num_inference_steps": 4 if "strength" in IMAGE_TO_IMAGE[family][1] else 1}
    generator = {"class_path": "PipelineGenerator", "init_args": settings}
    data = {"root": str(two_scenes), "generator": generator, "expansion": 1.5}
    Path("run.yaml").write_text(yaml.safe_dump({"data": {"init_args": data}}))
    for count in (1, 0):
        main(["generate", "--config=run.yaml"])
        assert f"Generated {count} image" in capsys.readouterr().out
    ((image, notes),) = read_stored_samples()
    assert notes["prompt"].startswith("An image with ")
    assert np.ptp(image) > 50


def test_classification_prompts_name_each_class(get_model, boots):
    generator = PipelineGenerator(get_model("sd3"), "{classname}, a {descriptor}", num_inference_steps=1)
    data = BOBFewShotDataModule(boots, generator, descriptor="shoe", images_per_class=1)
    data.generate()
    assert {notes["prompt"] for _, notes in read_stored_samples()} == {
        f"{name.replace('_', ' ')}, a shoe" for name in data.class_names
    }
    assert {image.size for image, _ in read_stored_samples()} == {(32, 32)}
