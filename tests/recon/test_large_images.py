"""Large sources: the background is as sharp as the objects, and small objects are generated at full resolution."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recon.discs import (
    CallableGenerator,
    DiscDetector,
    create_record,
    find_source_pixels,
    generate_sample,
    render_discs,
)

from lightning_synth import miniature
from lightning_synth.data import Record, read_dataset
from lightning_synth.recon import Checked
from lightning_synth.recon.windows import select_windows


def measure_sharpness(image, box):
    return cv2.Laplacian(np.asarray(image.crop(box).convert("L")), cv2.CV_32F).std()


@pytest.mark.parametrize("size", [(800, 600), (2000, 900)])
@pytest.mark.parametrize("upscales", [True, False], ids=["upscaled", "low resolution"])
def test_background_is_as_sharp_as_copied_object(size, upscales):
    objects, background_box = [([100, 100, 300, 300], 0), ([500, 400, 520, 420], 1)], (600, 50, 750, 250)
    record = create_record(size, objects)
    generated = render_discs(size, objects, gray_level=170, seed=1).resize((size[0] // 7, size[1] // 7))
    sample = generate_sample(
        Checked(CallableGenerator(lambda _: generated.resize(size) if upscales else generated), DiscDetector(), None),
        record,
    )

    assert sample.notes["objects"] == ["confirmed", "copied"]
    assert find_source_pixels(sample, record)[400:420, 500:520].all()
    assert measure_sharpness(sample.image, background_box) == pytest.approx(
        measure_sharpness(record.load(), background_box), rel=0.1
    )
    assert np.mean(sample.image.crop(background_box)) == pytest.approx(170, abs=2)


def test_background_is_sharpened_to_match_sharp_generated_objects():
    size, objects, background_box = (1500, 400), [([100, 100, 300, 300], 0)], (600, 50, 750, 250)
    record = create_record(size, objects)
    generated = render_discs(size, objects, gray_level=170, seed=1).resize((200, 60)).resize(size)
    generated.paste(record.load().crop(objects[0][0]), objects[0][0])
    sample = generate_sample(Checked(CallableGenerator(lambda _: generated), DiscDetector(), None), record)
    assert measure_sharpness(sample.image, background_box) == pytest.approx(
        measure_sharpness(record.load(), background_box), rel=0.1
    )


def test_sharp_output_keeps_its_detail():
    size, objects = (1500, 400), [([100, 100, 300, 300], 0), ([500, 100, 600, 200], 1)]
    record, generated = create_record(size, objects), render_discs(size, objects[:1], gray_level=170, seed=1)
    sample = generate_sample(Checked(CallableGenerator(lambda _: generated), DiscDetector(), None), record)
    assert find_source_pixels(sample, record)[100:200, 500:600].all()
    assert np.array_equal(np.asarray(sample.image)[:, 700:], np.asarray(generated)[:, 700:])


@pytest.fixture
def large_source(scenes):
    """The record of a large noisy image that contains three distant miniature scenes, and the class names."""
    catalog, image, objects = read_dataset(scenes), render_discs((1600, 1200), [], gray_level=60), []
    for record, corner in zip(catalog.splits["train"], [(100, 200), (900, 300), (1536, 1136)], strict=False):
        image.paste(record.load(), corner)
        objects.append((record.boxes[0] + np.float32(corner * 2), record.labels[0]))
    boxes, labels = map(np.array, zip(*objects, strict=True))
    return replace(
        create_record(image.size, [([0, 0, 9, 9], 0)] * 3), boxes=boxes, labels=labels, pixels=lambda: image
    ), catalog.class_names


@pytest.mark.parametrize("window_limit", [2, 4])
def test_small_objects_are_generated_in_at_most_max_windows(large_source, window_limit):
    (record, names), background_box = large_source, (300, 600, 600, 900)
    sample = generate_sample(miniature.recon(max_windows=window_limit, num_inference_steps=8), record, names=names)
    assert sample.image.size == record.size
    assert len(sample.notes["windows"]) == min(window_limit, 3)
    assert sample.notes["copy_causes"].count("small") == 3 - min(window_limit, 3)
    assert "confirmed" in sample.notes["objects"]
    assert measure_sharpness(sample.image, background_box) > 0.8 * measure_sharpness(record.load(), background_box)

    is_source_pixel = find_source_pixels(sample, record)
    for state, (left, top, right, bottom) in zip(sample.notes["objects"], record.boxes.astype(int), strict=True):
        assert is_source_pixel[top:bottom, left:right].all() == (state == "copied")


@given(
    st.tuples(st.integers(40, 3000), st.integers(40, 3000)),
    st.lists(st.tuples(*[st.floats(0, 1)] * 2, *[st.floats(6, 40)] * 2), min_size=1, max_size=30),
)
def test_windows_lie_inside_image_and_contain_their_objects(size, geometries):
    geometries = np.array(geometries)
    starts = geometries[:, :2] * (size - geometries[:, 2:])
    boxes = np.float32(np.concatenate([starts, starts + geometries[:, 2:]], 1))
    record = Record(None, 0, size, boxes, np.zeros(len(boxes), int), np.zeros(len(boxes), bool))
    windows = select_windows(record, (64, 48), 4, 100, 0)
    indices = [index for window in windows for index in window.objects]
    assert len(indices) == len(set(indices))
    for window in windows:
        assert tuple(np.subtract(window.box[2:], window.box[:2])) == (min(64, size[0]), min(48, size[1]))
        assert min(window.box) >= 0
        assert np.less_equal(window.box[2:], size).all()
        assert (boxes[window.objects, :2] >= window.box[:2]).all()
        assert (boxes[window.objects, 2:] <= window.box[2:]).all()
