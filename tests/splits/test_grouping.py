"""Video clips and user groups stay on one side, and independent stills are not treated as video."""

import re
import tracemalloc
import zlib
from dataclasses import replace
from itertools import product

import cv2
import numpy as np
import pytest
from PIL import Image
from split_support import Project, create_image, create_smooth_image

from lightning_synth import SynthError
from lightning_synth.data import Record, read_dataset
from lightning_synth.pool.hashes import Hashes, ImageIndex
from lightning_synth.splits.grouping import group_images


def assert_independent(project, records):
    groups = group_images(records, ImageIndex(Hashes(project.pool_dir)), {})
    assert len(groups) == len(records)


def add_clip(project, camera, scene_index, length, name=None):
    """Add the frames of a `pan` over a scene, or of a `fixed` camera with one moving and one appearing object."""
    scene, records = np.array(create_image(100 + scene_index, 420, 160)), []
    for index in range(length):
        if camera == "pan":
            pixels, boxes = scene[index // 3 :, 3 * index :][:120, :160], [[130 - 3 * index, 40, 159 - 3 * index, 70]]
        else:
            pixels, boxes = scene[:120, :160].copy(), [[3 * index, 40, 3 * index + 24, 70]]
            boxes += [[20, 90, 50, 115]] * (index > length // 2)
            for box in boxes:
                cv2.rectangle(pixels, box[:2], box[2:], (250, 240, 30), -1)
        stem = name(index) if name else f"frame_{100 * scene_index + index}"
        records.append(project.add_image(f"{stem}.jpg", Image.fromarray(pixels), boxes, quality=85))
    return records


def add_patients(project, sizes):
    return [
        project.add_image(f"patient{patient}_{index}.png", create_smooth_image([patient, index], 24))
        for patient, size in enumerate(sizes)
        for index in range(size)
    ]


def get_patient(path):
    return path.name.partition("_")[0]


@pytest.mark.parametrize("background", ["plain", "noise", "textured"])
@pytest.mark.parametrize("is_labeled", [False, True])
def test_small_objects_on_one_background_are_independent(project, background, is_labeled):
    rng, records = np.random.default_rng(0), []
    for index in range(24):
        pixels = np.array(create_image(0, 256, 192)) if background == "textured" else np.full((192, 256, 3), 120)
        pixels = pixels + rng.normal(0, 3 if background == "noise" else 0, (192, 256, 1))
        x, y = rng.integers(10, 180, 2)
        pixels[y : y + 6, x : x + 6] += 25 if background != "textured" else np.where(pixels[y, x] < 128, 90, -90)
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        records.append(project.add_image(f"{index:03}.jpg", image, [[x, y, x + 6, y + 6]] * is_labeled, quality=90))
    assert_independent(project, records)


@pytest.mark.parametrize("is_plain", [False, True])
def test_unlabeled_stills_of_an_object_at_random_positions_are_independent(project, is_plain):
    rng, records = np.random.default_rng(1), []
    for index in range(20):
        image, (x, y) = Image.new("RGB", (160, 120), "gray") if is_plain else create_image(0), rng.integers(100, size=2)
        image.paste("red", (x, y, x + 16, y + 16))
        records.append(project.add_image(f"frame_{index}.png", image))
    assert_independent(project, records)


@pytest.mark.parametrize("is_labeled", [False, True])
def test_rectangles_at_nearly_one_position_are_independent(project, is_labeled):
    records = []
    for index, position in enumerate(np.random.default_rng(0).permutation(25).tolist()):
        x, y = divmod(position, 5)
        image, box = Image.new("RGB", (100, 80), "gray"), [x + 10, y + 10, x + 40, y + 50]
        image.paste("red", box)
        records.append(project.add_image(f"{index:03}.png", image, [box] * is_labeled))
    assert_independent(project, records)


def test_one_rectangle_on_different_background_colors_is_independent(project):
    records = []
    for index in range(12):
        image = Image.new("RGB", (100, 80), (3 * index, 50, 50))
        image.paste("red", (10, 20, 40, 60))
        records.append(project.add_image(f"{index:03}.png", image, [[10, 20, 40, 60]]))
    assert_independent(project, records)


@pytest.mark.parametrize("jitter", [1, 3])
def test_stills_of_parts_in_a_jig_are_not_a_clip(project, jitter):
    part, rng, records = np.array(create_smooth_image(1, 256).convert("L")) * 0.5 + 60, np.random.default_rng(0), []
    for index in range(40):
        pixels = np.roll(part, rng.integers(-jitter, jitter + 1, 2), (0, 1)) + rng.normal(0, 2, part.shape)
        records.append(project.add_image(f"{index}.jpg", Image.fromarray(pixels.astype(np.uint8)), quality=92))
    splits = project.split_records(records).records
    assert 7 <= len(splits["val"]) == 40 - len(splits["train"]) <= 9
    assert splits["val"] != records[-len(splits["val"]) :]


@pytest.mark.parametrize("camera", ["pan", "fixed"])
def test_clip_is_on_one_side(project, camera):
    clips = [add_clip(project, camera, scene_index, 10) for scene_index in range(4)]
    for seed in range(4):
        splits = project.split_records([frame for clip in clips for frame in clip], seed=seed).records
        assert splits["val"] in clips
        assert len(splits["train"]) == 30


@pytest.mark.parametrize("camera", ["pan", "fixed"])
@pytest.mark.parametrize("name", ["{time:04}_camera{camera}", "{position}"])
def test_interleaved_cameras_are_separate_clips(project, camera, name):
    def add_camera(index, period):
        def get_name(frame):
            return name.format(time=period * frame, camera=index, position=3 * period * frame + index)

        return add_clip(project, camera, index, 24 // period, get_name)

    clips = [add_camera(index, period) for index, period in enumerate([1, 1, 2])]
    for seed in range(3):
        splits = project.split_records([frame for clip in clips for frame in clip], seed=seed)
        assert splits.records["val"] in clips
        assert not splits.excluded


@pytest.mark.parametrize("offset", [6, 14, 40])
def test_interleaved_cameras_with_overlapping_views_do_not_leak(project, offset):
    scene, frames = create_smooth_image(0, 400), {}
    for time, camera in product(range(20), range(2)):
        image = scene.crop((2 * time, offset * camera, 2 * time + 128, offset * camera + 128))
        frames[project.add_image(f"{time:03}_{camera}.jpg", image)] = time, camera
    splits = project.split_records(list(frames)).records
    train, val = ({frames[record] for record in splits[name]} for name in ("train", "val"))
    assert val
    assert train.isdisjoint((time + step, camera) for time, camera in val for step in (-1, 1))


@pytest.mark.parametrize("camera", ["pan", "fixed"])
def test_single_clip_validates_on_its_last_frames(project, camera):
    clip = add_clip(project, camera, 0, 30)
    splits = project.split_records(clip)
    assert (splits.records["train"], splits.excluded, splits.records["val"]) == (clip[:22], clip[22:24], clip[24:])


def test_frames_keep_their_side_and_their_gap_when_a_clip_grows(project):
    clip = add_clip(project, "pan", 0, 40)
    assert project.split_records(clip[:15]).records["val"] == clip[12:15]
    assert project.split_records(clip[:20]).records["train"] == clip[:10] + clip[17:20]
    splits = project.split_records(clip).records
    assert (splits["train"], splits["val"]) == (clip[:10] + clip[17:33], clip[12:15] + clip[35:])


def test_each_class_that_is_one_clip_is_validated(project):
    clips = [[Record(frame.file, label=label) for frame in add_clip(project, "pan", label, 20)] for label in range(2)]
    splits = project.split_records(clips[0] + clips[1]).records
    assert set(splits["val"]) == {*clips[0][16:], *clips[1][16:]}
    assert set(splits["train"]) == {*clips[0][:14], *clips[1][:14]}


@pytest.mark.parametrize(("noise", "object_size"), [(0, 16), (3, 16), (3, 4)])
def test_object_that_crosses_a_static_background_is_a_clip(project, noise, object_size):
    rng, clip = np.random.default_rng(0), []
    background = np.array(create_image(0, 100, 80)) if object_size < 16 else 120
    for index in range(20):
        image = Image.fromarray(rng.normal(background, noise, (80, 100, 3)).clip(0, 255).astype(np.uint8))
        image.paste("red", box := [3 * index, 20, 3 * index + object_size, 24 + object_size])
        clip.append(project.add_image(f"{index}.png", image, [box]))
    splits = project.split_records(clip).records
    assert (splits["train"], splits["val"]) == (clip[:14], clip[16:])


@pytest.mark.slow
def test_real_stills_of_a_fixed_camera_form_no_interleaved_clip(shared_data, project):
    records = [record for records in read_dataset(shared_data / "chess_pieces").splits.values() for record in records]
    groups = group_images(records, ImageIndex(Hashes(project.pool_dir)), {})
    assert [group.records[0].file.name for group in groups if group.type == "clip"] == ["IMG_0295.jpg"]


def test_memory_is_linear_in_the_box_count(tmp_path):
    def measure_peak_bytes(box_count):
        project = Project(tmp_path / str(box_count))
        corners = np.random.default_rng(0).uniform(20, 100, (box_count, 2))
        columns = {"labels": np.zeros(box_count, int), "crowd": np.zeros(box_count, bool)}
        frames = [
            replace(frame, boxes=np.hstack([corners, corners + 5]) - [3 * index, 0, 3 * index, 0], **columns)
            for index, frame in enumerate(add_clip(project, "fixed", 0, 5))
        ]
        tracemalloc.start()
        project.split_records(frames)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(1200) < 4 * measure_peak_bytes(300)


@pytest.mark.parametrize("groups", [r"^patient(\d+)", r"[^_]+", re.compile(r"t\d+"), get_patient])
@pytest.mark.parametrize("task", ["detection", "classification"])
def test_user_group_is_on_one_side(project, groups, task):
    records = add_patients(project, [3, 4, 5, 6] * 3)
    if task == "classification":  # Every patient has images of both classes.
        records = [Record(record.file, label=index % 2) for index, record in enumerate(records)]
    for seed in range(5):
        project.split_records(records, seed=seed)  # A recorded draw without `groups` must not constrain this one.
        splits = project.split_records(records, seed=seed, groups=groups).records
        train, val = ({get_patient(record.file) for record in splits[name]} for name in ("train", "val"))
        assert train.isdisjoint(val)
        assert 8 <= len(splits["val"]) == 54 - len(splits["train"]) <= 14


def test_each_grouping_has_its_recorded_draw(project):
    records = add_patients(project, [5] * 5)

    def get_val_stems(groups):
        return [record.file.stem for record in project.split_records(records, groups=groups).records["val"]]

    by_patient, by_index = get_val_stems(lambda path: path.stem[7]), get_val_stems(lambda path: path.stem[-1])
    assert (len(by_patient), len({stem[7] for stem in by_patient})) == (5, 1)
    assert (len(by_index), len({stem[-1] for stem in by_index})) == (5, 1)
    records += add_patients(project, [6] * 5)[5::6]
    assert set(get_val_stems(get_patient)) == {*by_patient, f"{by_patient[0][:-1]}5"}


def test_user_group_in_a_given_split_does_not_train(project):
    records = add_patients(project, [3, 3])
    splits = project.split_records(records[1:], records[:1], groups=get_patient)
    assert (splits.records["train"], splits.excluded) == (records[3:], records[1:3])
    assert "2 training images share a group" in splits.warnings[0]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("camera(", r"groups='camera\(' is neither"),
        (3, "groups=3 is neither"),
        ("camera", r"groups='camera' matches none of the 2 image paths, such as .*patient0_0\.png"),
        (lambda path: path.parts[99], r"failed for .*patient0_0\.png: IndexError"),
        (lambda path: [path], "failed for .*unhashable"),
    ],
)
def test_invalid_groups_are_reported(project, groups, message):
    with pytest.raises(SynthError, match=message):
        project.split_records(add_patients(project, [2]), groups=groups)


@pytest.mark.parametrize(
    "get_name",
    [
        lambda index: f"{zlib.crc32(bytes([index])):08x}-frame_{index}",
        lambda index: f"{7 + index / 20:g}",
        "{:03x}".format,
    ],
    ids=["random prefix", "decimal fraction", "hexadecimal"],
)
def test_clip_is_found_if_its_natural_order_is_wrong(project, get_name):
    clip = add_clip(project, "pan", 0, 30, lambda index: get_name(index + 1))
    splits = project.split_records(clip).records
    assert (splits["train"], splits["val"]) == (clip[:22], clip[24:])


def test_similar_grouping_does_not_change_an_earlier_draw(project):
    records = add_patients(project, [2] * 25)
    before = project.split_records(records, groups=get_patient).records
    merged = {get_patient(before["val"][0].file): get_patient(before["train"][0].file)}
    after = project.split_records(records, groups=lambda path: merged.get(get_patient(path), get_patient(path))).records
    assert after["val"] == before["val"][2:]
    assert project.split_records(records, groups=get_patient).records == before
