"""Prompts, sizes, and the settings that raise because labels would be invalid."""

import numpy as np
import pytest
import torch
from diffusers import ControlNetModel, StableDiffusionControlNetPipeline
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit import calculate_dimensions
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from pipelines.reference_pipelines import (
    compute_difference,
    load_reference,
    make_class_source,
    make_detection_source,
    make_image,
    run_generator,
    run_reference,
)
from random_models import save_stable_diffusion

from lightning_synth import PipelineGenerator, SynthError, SyntheticCocoDataModule, miniature
from lightning_synth.pipelines.calling import find_nearest_bucket


def test_default_strength_is_low_and_preserves_box_pixels():
    box, arguments = (8, 8, 32, 40), {"num_inference_steps": 7, "guidance_scale": 1}
    source, pipeline = (
        make_detection_source([box]).record.load(),
        load_reference(miniature.MODEL, "StableDiffusionImg2ImgPipeline"),
    )
    expected = run_reference(pipeline, prompt="An image with one boot", image=source, strength=0.3, **arguments)
    expected.paste(source.crop(box), box)
    assert (
        compute_difference(
            run_generator(PipelineGenerator(pipeline, **arguments), make_detection_source([box]))[0].image, expected
        )
        == 0
    )


@pytest.mark.parametrize("class_name", [None, "StableDiffusionInpaintPipeline"])
def test_background_is_as_sharp_as_preserved_boxes(class_name):
    box, background, source = (
        (40, 40, 60, 60),
        (200, 100, 400, 300),
        make_detection_source([(40, 40, 60, 60)], size=(400, 300)),
    )
    (sample,) = run_generator(
        PipelineGenerator(miniature.MODEL, pipeline_class=class_name, num_inference_steps=4), source
    )
    images = sample.image, source.record.load()
    generated_sharpness, real_sharpness = (
        np.diff(np.asarray(image.crop(background), int), axis=0).std() for image in images
    )
    assert compute_difference(*(image.crop(box) for image in images)) == 0
    assert compute_difference(*(image.crop(background) for image in images)) > 20
    assert generated_sharpness > 0.7 * real_sharpness


def test_prompt_function_returning_image_uses_pipeline_defaults(get_model):
    arguments = {"prompt": "x", "image": make_image((48, 40)), "num_inference_steps": 2}
    expected = run_reference(load_reference(get_model("z_image"), "ZImageImg2ImgPipeline"), **arguments)
    (sample,) = run_generator(
        PipelineGenerator(get_model("z_image"), lambda request: arguments, resolution=64),
        make_detection_source(size=(48, 40)),
    )
    assert compute_difference(sample.image, expected) == 0


@pytest.mark.parametrize("size", [(100, 37), (30, 50), (3, 200)])
def test_any_aspect_ratio_is_returned_uncropped_at_source_size(get_model, size):
    source, requests = make_detection_source([(1, 2, 3, 20)], size=size), []
    generator = PipelineGenerator(
        get_model("sd3"), lambda request: requests.append(request) or "x", num_inference_steps=4, strength=0.3
    )
    (sample,), (request,) = run_generator(generator, source), requests
    assert request.image == source.record.load().resize(request.image.size, Image.Resampling.LANCZOS)
    assert np.allclose(request.boxes / (request.image.size * 2), source.record.boxes / (size * 2))
    arguments = {"image": request.image, "width": request.image.width, "height": request.image.height, "strength": 0.3}
    expected = run_reference(
        load_reference(get_model("sd3"), "AutoPipelineForImage2Image"), prompt="x", num_inference_steps=4, **arguments
    )
    assert compute_difference(sample.image, expected.resize(size, Image.Resampling.LANCZOS)) == 0


@given(st.integers(300, 1200), st.integers(300, 1200))
def test_editing_pipelines_do_not_resize_buckets(width, height):
    bucket = find_nearest_bucket((width, height), 1024, 8)
    assert calculate_dimensions(1024**2, bucket[0] / bucket[1])[:2] == bucket
    assert bucket[0] * bucket[1] <= 1024**2  # FLUX.2 would downscale and crop a larger one.
    assert 0.87 < bucket[0] / bucket[1] * height / width < 1.15


def test_captions_and_class_names_are_not_interpreted(get_model):
    source = make_detection_source([(8, 8, 32, 40)] * 2, caption="{objects} [classname] {0} <|endoftext|>")
    generator = PipelineGenerator(
        get_model("sd3"),
        '{"scene": "{caption}"} {objects} {x.y}',
        class_prompts={"boot": "{caption}"},
        num_inference_steps=4,
    )
    (sample,) = run_generator(generator, source)
    assert sample.notes["prompt"] == '{"scene": "{objects} [classname] {0} < |endoftext|>"} two {caption}s {x.y}'


def test_controlnet_requires_prompt_function():
    def build_edge_arguments(request):
        names = [request.class_names[label] for label in request.source.record.labels]
        return {"prompt": names[0], "image": request.image.filter(ImageFilter.FIND_EDGES), "num_inference_steps": 2}

    controlnet = ControlNetModel.from_pretrained(miniature.CONTROLNET)
    pipeline = StableDiffusionControlNetPipeline.from_pretrained(miniature.MODEL, controlnet=controlnet).to(
        torch.float32
    )
    sources = make_detection_source(labels=[1]), make_detection_source(seed=1)
    for seed, sample in enumerate(run_generator(PipelineGenerator(pipeline, build_edge_arguments), *sources)):
        image = sources[seed].record.load().filter(ImageFilter.FIND_EDGES)
        expected = run_reference(
            pipeline, seed, prompt=["traffic cone", "boot"][seed], image=image, num_inference_steps=2
        )
        assert compute_difference(sample.image, expected) <= 1
    with pytest.raises(SynthError, match="needs more than a prompt"):
        run_generator(PipelineGenerator(pipeline, "{caption}"), make_detection_source())
    with pytest.raises(SynthError, match="no image and no boxes"):
        run_generator(PipelineGenerator(pipeline, lambda request: "a boot"), make_detection_source())


@pytest.mark.slow
def test_prompt_function_can_pass_boxes(tmp_path):
    def build_layout_arguments(request):
        boxes = (request.boxes / (request.image.size * 2)).tolist()
        return {"prompt": "a street", "gligen_phrases": ["boot"], "gligen_boxes": boxes}

    model, _ = save_stable_diffusion(tmp_path, "gligen")
    generator = PipelineGenerator(
        model, build_layout_arguments, pipeline_class="StableDiffusionGLIGENPipeline", num_inference_steps=2
    )
    arguments = {"prompt": "a street", "gligen_phrases": ["boot"], "gligen_boxes": [[0.125, 0.125, 0.5, 0.625]]}
    expected = run_reference(load_reference(model, generator.pipeline_class), num_inference_steps=2, **arguments)
    assert compute_difference(run_generator(generator, make_detection_source())[0].image, expected) == 0


def test_prompt_function_cannot_remove_image_in_detection(get_model):
    with pytest.raises(SynthError, match="no image and no boxes"):
        run_generator(
            PipelineGenerator(get_model("flux2_klein"), lambda request: {"image": None}), make_detection_source()
        )


@pytest.mark.usefixtures("forbid_pipeline_loading")
@pytest.mark.parametrize(
    ("settings", "source", "message"),
    [
        ({"pipeline_class": "StableDiffusion3Pipeline"}, make_detection_source(), "from text only"),
        (
            {"pipeline_class": "StableDiffusion3Pipeline", "prompt": lambda request: "x"},
            make_detection_source(),
            "from text only",
        ),
        ({"pipeline_class": "StableUnCLIPImg2ImgPipeline"}, make_detection_source(), "needs more than a prompt"),
        ({"pipeline_class": "AutoencoderKL"}, make_detection_source(), "has no pipeline AutoencoderKL"),
        ({"prompt": "a {class_name}"}, make_class_source(0), "has no {classname}"),
        ({"num_inference_steps": 3}, make_detection_source(), "no step of num_inference_steps=3"),
        ({"arguments": {"guidance": 2}}, make_class_source(0), r"does not take \['guidance'\]"),
        (
            {"pipeline_class": "Flux2KleinPipeline", "strength": 0.5},
            make_detection_source(),
            r"does not take \['strength'\]",
        ),
        ({"scheduler": "Euler"}, make_class_source(0), "Euler"),
        ({"scheduler": "EulerDiscreteScheduler"}, make_class_source(0), "only one is for flow matching"),
        ({"loras": ["absent.safetensors"]}, make_class_source(0), "absent.safetensors, which does not exist"),
    ],
)
def test_unsupported_settings_raise_before_weights_are_read(get_model, settings, source, message):
    with pytest.raises(SynthError, match=message):
        run_generator(PipelineGenerator(get_model("sd3"), **settings), source)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": 3},
        {"prompt": ["a", "b"]},
        {"strength": 2},
        {"offload": "all"},
        {"arguments": {"image": Image.new("RGB", (8, 8))}},
        {"loras": "style.safetensors"},
        {"loras": ["style.bin"]},
    ],
)
def test_invalid_settings_raise_in_constructor(settings):
    with pytest.raises(SynthError):
        PipelineGenerator(**{"model": "some/model"} | settings)


def test_text_to_image_instance_raises_for_detection(get_model, two_scenes):
    with pytest.raises(SynthError, match="StableDiffusion3Pipeline generates from text only"):
        SyntheticCocoDataModule(two_scenes, PipelineGenerator(load_reference(get_model("sd3")))).generate()


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"pipeline_class": "StableDiffusionInpaintPipeline"}, marks=pytest.mark.slow)]
)
def test_image_flagged_by_safety_checker_is_rejected(tmp_path, settings):
    model, _ = save_stable_diffusion(tmp_path, reject_all_images=True)
    (sample,) = run_generator(PipelineGenerator(model, num_inference_steps=4, **settings), make_detection_source())
    assert "safety checker" in sample.failure_reason
    unchecked = PipelineGenerator(model, num_inference_steps=4, safety_checker=False, **settings)
    assert not run_generator(unchecked, make_detection_source())[0].failure_reason


@pytest.mark.slow
def test_generates_new_objects_for_paste(scenes):
    generator = PipelineGenerator(
        miniature.MODEL, resolution=32, num_inference_steps=8, guidance_scale=3, batch_size=16
    )
    paste = miniature.paste(1, generator=generator, class_weights={"bag": 1})
    SyntheticCocoDataModule(scenes, expansion=1, paste=paste).generate()
    notes = [path.read_text() for path in scenes.cwd().glob("synth_pool/newobjects-*/samples/*/*.json")]
    assert all("A photo of a bag." in text for text in notes)
    assert any("unconfirmed" not in text for text in notes)
