import json
import re
import shutil

import diffusers
import numpy as np
import pytest
from PIL import Image
from pipelines.reference_pipelines import (
    compute_difference,
    load_reference,
    make_class_source,
    make_detection_source,
    run_generator,
    run_reference,
)

from lightning_synth import Checked, GeoDiffusion, SynthError, SyntheticCocoDataModule, miniature


@pytest.fixture
def edit_model(get_model, tmp_path):
    """A function that returns a copy of the model with `values` set in its generation_config.json."""

    def copy_and_edit(**values):
        directory = shutil.copytree(get_model("geodiffusion"), tmp_path / "changed")
        config = directory / "generation_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | values))
        return directory

    return copy_and_edit


def parse_prompt_objects(sample):
    return sorted(re.findall(r"([^<>]+?) <l(\d+)> <l(\d+)> ?", sample.notes["prompt"].partition("with ")[2]))


def test_output_matches_reference_pipeline_with_location_tokens(get_model):
    source = make_detection_source([(0, 10, 50, 50)], [1], size=(100, 50))
    (sample,) = run_generator(GeoDiffusion(get_model("geodiffusion")), source)
    # On a grid of 16 by 8 points, (0, 0.2) is in row 1, and (0.5, 1) in row 7 and column 7.5, which rounds to 8.
    prompt = "An image with traffic cone <l16> <l120>"
    pipeline = load_reference(get_model("geodiffusion"))
    pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    expected = run_reference(pipeline, prompt=prompt, width=64, height=48, guidance_scale=4.5, num_inference_steps=2)
    assert sample.notes["prompt"] == prompt
    assert compute_difference(sample.image, expected.resize((100, 50), Image.Resampling.LANCZOS)) == 0
    assert sample.boxes.tolist() == [[0, 10, 50, 50]]


@pytest.mark.parametrize(("name", "max_objects", "count"), [("bag", 3, 3), ("bag", 18, 9), ("a bag with a bag", 18, 3)])
def test_only_objects_that_fit_in_prompt_are_labeled(edit_model, name, max_objects, count):
    boxes = [(0, 0, 64, 64), (1, 1, 60, 3), *((0, 0, side, side) for side in range(8, 64, 5))]
    source = make_detection_source(boxes, crowd=[True] + [False] * (len(boxes) - 1))
    model = edit_model(max_num_bbox=max_objects)
    (sample,) = run_generator(GeoDiffusion(model), source, classes=[name])
    assert np.array_equal(sample.boxes, boxes[-count:])  # The largest ones, except the crowd.
    assert len(parse_prompt_objects(sample)) == len(sample.labels) == count
    assert len(load_reference(model).tokenizer(sample.notes["prompt"]).input_ids) <= 32


def test_source_with_only_tiny_objects_is_rejected(get_model):
    (sample,) = run_generator(GeoDiffusion(get_model("geodiffusion")), make_detection_source([(1, 1, 3, 3)]))
    assert "too small" in sample.failure_reason


def test_class_name_is_never_a_location_token(get_model):
    (sample,) = run_generator(
        GeoDiffusion(get_model("geodiffusion")), make_detection_source([(0, 0, 64, 64)]), classes=["sky-other <l5>"]
    )
    assert parse_prompt_objects(sample) == [("sky other l5", "0", "127")]


def test_driving_model_uses_conditions_and_nuimages_class_names(edit_model):
    model = edit_model(dataset="nuimages", prompt_template="{weather} {camera} {bbox}")
    (sample,) = run_generator(
        GeoDiffusion(model, conditions={"weather": "rain"}), make_detection_source([(0, 0, 64, 64)], [1])
    )
    assert sample.notes["prompt"] == "rain front cone <l0> <l127>"
    expected = run_reference(
        load_reference(model), **sample.notes, width=64, height=48, guidance_scale=4.5, num_inference_steps=2
    )
    assert compute_difference(sample.image, expected.resize((64, 64), Image.Resampling.LANCZOS)) == 0


def test_training_targets_have_only_prompted_boxes(edit_model, two_scenes):
    dataset = SyntheticCocoDataModule(
        two_scenes, GeoDiffusion(edit_model(max_num_bbox=1)), train_transform=lambda *x: x
    )
    targets = [target for _, target in dataset.train_dataset()]
    assert [len(target["boxes"]) for target in targets if target["is_synthetic"]] == [1, 1]
    assert max(len(target["boxes"]) for target in targets) > 1


def test_checked_copies_objects_omitted_from_prompt(edit_model):
    prompted_box, omitted_box = [4, 4, 36, 36], [44, 44, 60, 60]
    source = make_detection_source([prompted_box, omitted_box])

    def detect_objects(images, class_names):
        def contains_object(image, box):
            return box == prompted_box or not compute_difference(image.crop(box), source.record.load().crop(box))

        detections = [[box for box in (prompted_box, omitted_box) if contains_object(image, box)] for image in images]
        return [{"boxes": boxes, "labels": [0] * len(boxes), "scores": [1] * len(boxes)} for boxes in detections]

    (sample,) = run_generator(Checked(GeoDiffusion(edit_model(max_num_bbox=1)), detect_objects, None), source)
    assert (sample.boxes, sample.notes["objects"]) == (None, ["confirmed", "copied"])
    assert compute_difference(sample.image.crop(omitted_box), source.record.load().crop(omitted_box)) == 0


def test_unsupported_task_raises_before_weights_are_read(get_model, edit_model, request):
    model = get_model("geodiffusion")  # Saving it loads a pipeline.
    request.getfixturevalue("forbid_pipeline_loading")
    for run_case, message in (
        (lambda: run_generator(GeoDiffusion(model), make_class_source(0)), "needs boxes"),
        (lambda: run_generator(GeoDiffusion(model), make_detection_source(), masks=True), "does not preserve masks"),
        (
            lambda: run_generator(GeoDiffusion(model, conditions={"weather": "rain"}), make_detection_source()),
            "does not match the fields",
        ),
        (lambda: run_generator(GeoDiffusion(miniature.MODEL), make_detection_source()), "generation_config.json"),
        (lambda: run_generator(GeoDiffusion(edit_model(width="wide")), make_detection_source()), "width"),
    ):
        with pytest.raises(SynthError, match=message):
            run_case()


def test_tokenizer_without_location_tokens_raises(edit_model):
    with pytest.raises(SynthError, match="has no location tokens"):
        run_generator(GeoDiffusion(edit_model(num_bucket_per_side=[256, 256])), make_detection_source())
