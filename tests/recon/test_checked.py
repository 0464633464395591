"""`Checked` on generated images with known label errors."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from jsonargparse import ArgumentParser
from PIL import Image, ImageOps
from recon.discs import (
    COLORS,
    CallableGenerator,
    DiscDetector,
    create_disc_mask,
    create_record,
    find_class_pixels,
    find_source_pixels,
    generate_sample,
    render_discs,
)
from support import Noise, list_pool_images

from lightning_synth import (
    BOBFewShotDataModule,
    Generator,
    Sample,
    SDEdit,
    SynthError,
    SyntheticCocoDataModule,
    miniature,
)
from lightning_synth.recon import Checked
from lightning_synth.recon.patches import Patch, rasterize_patches

SIZE = (160, 96)
RED, GREEN, EXTRA = ([8, 8, 56, 56], 0), ([90, 10, 130, 50], 1), ([60, 62, 88, 90], 0)
SOURCE, MASKED = create_record(SIZE, [RED, GREEN]), create_record(SIZE, [RED, GREEN], masks=True)


def render_output(*objects, size=SIZE):
    return render_discs(size, objects, gray_level=170, seed=1)


def run_checked(generated, record=SOURCE, detector=None, segmenter=None, masks=False):
    return generate_sample(
        Checked(CallableGenerator(lambda _: generated), detector or DiscDetector(), segmenter), record, masks
    )


def segment_discs(image, boxes):
    return np.array([create_disc_mask(box, image.size) for box in boxes.tolist()])


def test_correct_image_is_unchanged():
    sample = run_checked(Sample(render_output(RED, GREEN), {"prompt": "discs"}))
    assert sample.image.tobytes() == render_output(RED, GREEN).tobytes()
    assert (sample.notes["objects"], sample.notes["prompt"]) == (["confirmed", "confirmed"], "discs")


@pytest.mark.parametrize("generated", [[GREEN], [(RED[0], 1), GREEN]], ids=["missing", "of another class"])
@pytest.mark.parametrize(
    ("record", "segmenter", "uses_mask"),
    [(SOURCE, None, False), (MASKED, None, True), (SOURCE, segment_discs, True)],
    ids=["box", "annotated mask", "segmenter"],
)
def test_incorrect_object_is_copied_by_mask_if_available(generated, record, segmenter, uses_mask):
    sample = run_checked(render_output(*generated), record, segmenter=segmenter)
    is_source_pixel = find_source_pixels(sample, record)
    assert sample.notes["copy_causes"] == ["missed", None]
    assert is_source_pixel[create_disc_mask(RED[0], SIZE)].all()
    assert is_source_pixel[8:11, 8:11].mean() == (not uses_mask)
    assert np.array_equal(np.asarray(sample.image)[:, 70:], np.asarray(render_output(*generated))[:, 70:])


def segment_green_pixels(image, boxes):
    return np.array(
        [find_class_pixels(image, 1) & rasterize_patches([Patch.from_box(box, SIZE)], SIZE) for box in boxes.numpy()]
    )


@pytest.mark.parametrize(
    ("box", "segmenter"),
    [((2, 2, 64, 64), None), ((2, 2, 64, 64), segment_green_pixels), (RED[0], segment_green_pixels)],
)
def test_copy_covers_surrounding_pixels_of_wrong_class(box, segmenter):
    generated = render_output(GREEN)
    generated.paste(COLORS[1], box)
    sample = run_checked(generated, MASKED, segmenter=segmenter)
    assert sample.notes["objects"] == ["copied", "confirmed"]
    assert not find_class_pixels(sample.image, 1)[:, :80].any()


def test_partial_mask_falls_back_to_box():
    sample = run_checked(
        render_output(GREEN), segmenter=lambda image, boxes: segment_discs(image, boxes.numpy() - [0, 0, 20, 20])
    )
    assert find_source_pixels(sample, SOURCE)[8:56, 8:56].all()


def test_unlabeled_object_is_covered_unless_also_in_source():
    assert find_source_pixels(run_checked(render_output(RED, GREEN, EXTRA)), SOURCE)[62:90, 60:88].all()
    partly_labeled = create_record(SIZE, [RED, GREEN, EXTRA]).select(np.arange(2))
    assert run_checked(render_output(RED, GREEN, EXTRA), partly_labeled).notes["copied_share"] == 0


@pytest.mark.parametrize(
    ("source_score", "generated_score", "is_accepted"), [(0.36, 0.9, True), (0.3, 0.36, True), (0.2, 0.9, False)]
)
def test_full_image_detection_rejects_sample_only_if_absent_from_source(source_score, generated_score, is_accepted):
    def detector(images, class_names):
        scores = [source_score if image is SOURCE.load() else generated_score for image in images]
        boxes = [RED[0], GREEN[0], [0, 0, *SIZE]]
        return [{"boxes": boxes, "labels": [0, 1, 1], "scores": [1, 1, score]} for score in scores]

    sample = run_checked(render_output(RED, GREEN), detector=detector)
    assert sample.notes["copied_share"] == (not is_accepted)
    assert (
        sample.failure_reason is None if is_accepted else sample.failure_reason.startswith("the image is a near-copy")
    )


@pytest.mark.parametrize(("source_score", "cause"), [(0.5, None), (0.9, "missed")])
def test_low_score_confirms_object_only_if_source_score_is_low(source_score, cause):
    def detector(images, class_names):
        scores = [source_score if image is SOURCE.load() else 0.4 for image in images]
        return [{"boxes": [RED[0], GREEN[0]], "labels": [0, 1], "scores": [score, 1]} for score in scores]

    assert run_checked(render_output(RED, GREEN), detector=detector).notes["copy_causes"] == [cause, None]


@pytest.mark.parametrize("record", [SOURCE, MASKED], ids=["box", "mask"])
class TestObjectUndetectedInSource:
    def get_copy_causes(self, generated, record):
        return run_checked(generated, record, DiscDetector(labels=(1,))).notes["copy_causes"]

    def test_confirmed_by_edges_despite_color_change(self, record):
        generated = SOURCE.load().copy()
        generated.paste(ImageOps.invert(generated.crop(RED[0]).convert("L")), RED[0])
        assert self.get_copy_causes(generated, record) == [None, None]

    @pytest.mark.parametrize(
        "replacement", [[], [([20, 20, 50, 50], 0)], [([24, 8, 72, 56], 0)]], ids=["missing", "smaller", "moved"]
    )
    def test_copied_if_missing_resized_or_moved(self, record, replacement):
        assert self.get_copy_causes(render_output(*replacement, GREEN), record) == ["unseen", None]

    def test_copied_if_detected_as_another_class(self, record):
        generated = Image.merge("RGB", [SOURCE.load().getchannel(name) for name in "GRB"])
        generated.paste(render_output(GREEN).crop((70, 0, *SIZE)), (70, 0))
        assert self.get_copy_causes(generated, record) == ["unseen", None]

    def test_copied_if_color_matches_another_undetected_class(self, record):
        generated = SOURCE.load().copy()
        generated.paste(Image.merge("RGB", [generated.crop(RED[0]).getchannel(name) for name in "GRB"]), RED[0])
        assert run_checked(generated, record, DiscDetector(labels=())).notes["copy_causes"] == ["unseen", None]


@pytest.mark.parametrize("defect", [None, "another pattern", "no pattern", "too coarse"])
def test_matching_contour_does_not_confirm_object_with_changed_texture(defect):
    def render_card(seed, gray_level):
        image = render_discs(SIZE, [], gray_level)
        pattern = np.random.default_rng(seed or 0).integers(2, size=(8, 8), dtype=np.uint8) * 255
        image.paste("white", (12, 12, 84, 84))
        if seed:
            image.paste(Image.fromarray(pattern).resize((32, 32), Image.Resampling.NEAREST), (32, 32))
        return image

    record = replace(create_record(SIZE, [([8, 8, 88, 88], 0)]), pixels=lambda: render_card(1, 120))
    generated = render_card({"another pattern": 2, "no pattern": None}.get(defect, 1), 60)
    sample = run_checked(generated.reduce(6) if defect == "too coarse" else generated, record)
    assert sample.notes["copy_causes"] == ["unseen" if defect else None]


def test_confirmed_object_inside_copied_object_is_not_copied():
    outer, inner = ([4, 4, 92, 92], 0), ([16, 30, 36, 50], 1)
    record = create_record(SIZE, [outer, inner])
    sample = run_checked(render_output(inner), record)
    is_source_pixel = find_source_pixels(sample, record)
    assert sample.notes["objects"] == ["copied", "confirmed"]
    assert is_source_pixel[30:50, 16:36].mean() < 0.2
    assert is_source_pixel[4:92, 4:92].sum() >= 88 * 88 - 20 * 20


@pytest.mark.parametrize("output_boxes", [None, [np.multiply(GREEN[0], 2)]], ids=["no boxes", "subset of source boxes"])
def test_output_is_resized_to_source_and_uses_source_labels(output_boxes):
    generated = render_output((np.multiply(GREEN[0], 2).tolist(), 1), size=(320, 192))
    sample = run_checked(Sample(generated.convert("RGBA"), boxes=output_boxes, labels=output_boxes and [1]))
    assert (sample.image.size, sample.image.mode, sample.boxes) == (SIZE, "RGB", None)
    assert sample.notes["objects"] == ["copied", "confirmed"]


def test_transparent_object_is_copied():
    generated, alpha = render_output(RED, GREEN), Image.new("L", SIZE, 255)
    alpha.paste(0, RED[0])
    generated.putalpha(alpha)
    assert run_checked(generated).notes["objects"] == ["copied", "confirmed"]


def test_16_bit_grayscale_output_is_not_clipped():
    generated = Image.fromarray(np.asarray(render_output(RED, GREEN).convert("L"), np.uint16) * 257)
    assert run_checked(generated, detector=DiscDetector(labels=())).notes["objects"] == ["confirmed", "confirmed"]


class TestNestedChecked:
    def get_inner_and_outer_notes(self, generated, outer_detector, masks=False):
        inner = Checked(CallableGenerator(lambda _: generated), DiscDetector((0,)), None)
        return generate_sample(inner, MASKED, masks).notes, generate_sample(
            Checked(inner, outer_detector, None), MASKED, masks
        ).notes

    @pytest.mark.parametrize("masks", [False, True], ids=["confirmed by the second", "copied by both"])
    def test_inner_copies_remain_in_notes(self, masks):
        inner_notes, outer_notes = self.get_inner_and_outer_notes(render_output(GREEN), DiscDetector(), masks)
        assert outer_notes["objects"][0] == "copied"
        assert outer_notes == inner_notes

    def test_outer_copies_are_added_to_notes(self):
        inner_notes, outer_notes = self.get_inner_and_outer_notes(render_output(GREEN, (EXTRA[0], 1)), DiscDetector())
        assert outer_notes["copy_causes"] == ["missed", None]
        assert outer_notes["copied_boxes"] == [RED[0], EXTRA[0]]
        assert outer_notes["copied_share"] >= inner_notes["copied_share"] + 0.9 * 28 * 28 / np.prod(SIZE)


class TestGeneratorDefinedLayout:
    moved_box = (100, 40, 148, 88)

    def create_sample(self, *objects, **labels):
        return Sample(render_output(*objects, size=(200, 100)), **{"boxes": [self.moved_box], "labels": [0]} | labels)

    @pytest.mark.parametrize("detectable_labels", [(0, 1), (1,)], ids=["by the detector", "by its edges"])
    def test_accepted_if_confirmed(self, detectable_labels):
        sample = run_checked(self.create_sample((self.moved_box, 0)), MASKED, DiscDetector(detectable_labels))
        assert (sample.failure_reason, sample.boxes, sample.image.size) == (None, [self.moved_box], (200, 100))
        assert sample.notes["objects"] == ["confirmed"]

    @pytest.mark.parametrize(
        ("objects", "detectable_labels", "reason"),
        [
            ([], (0, 1), "not find its red"),
            ([], (1,), "not find its red"),
            ([(moved_box, 0), (RED[0], 1)], (0, 1), "unlabeled green"),
        ],
    )
    def test_rejected_if_label_is_wrong(self, objects, detectable_labels, reason):
        assert (
            reason in run_checked(self.create_sample(*objects), MASKED, DiscDetector(detectable_labels)).failure_reason
        )

    @pytest.mark.parametrize("false_positives", [[], [(RED[0], 1)]], ids=["alone", "with false positive"])
    def test_only_full_image_detection_shared_with_source_is_ignored(self, false_positives):
        def detector(images, class_names):
            outputs = DiscDetector()(images, class_names)
            for output, image in zip(outputs, images, strict=True):
                if not (false_positives and image.size != SIZE):
                    output["boxes"].append([0, 0, *image.size])
                    output["labels"].append(1)
                    output["scores"].append(0.36)
            return outputs

        failure_reason = run_checked(
            self.create_sample((self.moved_box, 0), *false_positives), detector=detector
        ).failure_reason
        assert "unlabeled green" in failure_reason if false_positives else failure_reason is None

    def test_object_unlabeled_in_source_may_move(self):
        partly_labeled = SOURCE.select(np.arange(1))
        mirrored = Sample(ImageOps.mirror(render_output(RED, GREEN)), boxes=[[104, 8, 152, 56]], labels=[0])
        assert run_checked(mirrored, partly_labeled).failure_reason is None

    @pytest.mark.parametrize(("mask_box", "is_valid"), [(moved_box, True), ([100, 40, 124, 64], False)])
    def test_masks_are_verified(self, mask_box, is_valid):
        generated = self.create_sample((self.moved_box, 0), masks=[create_disc_mask(mask_box, (200, 100))])
        failure_reason = run_checked(generated, MASKED, segmenter=segment_discs, masks=True).failure_reason
        assert failure_reason is None if is_valid else "mask of its red" in failure_reason

    def test_invalid_label_raises_with_generator_and_source_names(self):
        with pytest.raises(SynthError, match=r"CallableGenerator made for discs\.png.*label 7"):
            run_checked(self.create_sample((self.moved_box, 0), labels=[7]))


def test_incorrect_generated_masks_fall_back_to_source_masks():
    generated = Sample(
        render_output(RED, GREEN), masks=[create_disc_mask([8, 8, 30, 30], SIZE), create_disc_mask(GREEN[0], SIZE)]
    )
    sample = run_checked(generated, MASKED, segmenter=segment_discs, masks=True)
    assert (sample.failure_reason, sample.masks, sample.notes["objects"]) == (None, None, ["confirmed", "confirmed"])


@pytest.mark.parametrize(
    "generated", [Sample(Image.new("RGB", SIZE)), Sample(render_output(), rejected="it timed out")]
)
def test_failure_reason_is_preserved(generated):
    assert run_checked(generated).failure_reason == generated.failure_reason


class RecordingGenerator(Noise):
    batch_size, seed = 3, 7

    def __init__(self):
        super().__init__()
        self.accessed_methods = []

    def __getattribute__(self, name):
        if name in ("prepare", "hash_editable_files", "fine_tune", "load", "review", "unload", "download", "filters"):
            self.accessed_methods.append(name)
        return super().__getattribute__(name)


@pytest.mark.filterwarnings("ignore:.*copied")
def test_lifecycle_methods_are_forwarded_and_each_source_is_detected_once(scenes):
    detector_inputs = []

    class Detector(miniature.Detector):
        def __call__(self, images, class_names):
            detector_inputs.extend(image.tobytes() for image in images)
            return super().__call__(images, class_names)

    checked = Checked(inner := RecordingGenerator(), Detector(), None)
    assert (checked.seed, checked.batch_size) == (7, 3)
    checked.seed += 1
    data = SyntheticCocoDataModule(scenes, checked, expansion=3)
    data.generate()
    assert [detector_inputs.count(record.load().tobytes()) for record in data.splits["train"]] == [1] * 12
    assert all("objects" in json.loads(path.with_suffix(".json").read_text())["notes"] for path in list_pool_images())

    workspace = data.synthetic_set.workspace
    checked.load(workspace)
    checked.review(workspace.sources[:1])
    checked.download(workspace)
    checked.filters()
    assert inner.seed == 8
    assert set(inner.accessed_methods) == {
        "prepare",
        "hash_editable_files",
        "fine_tune",
        "load",
        "review",
        "unload",
        "download",
        "filters",
    }


def test_pool_key_depends_on_check_and_generator_settings(scenes):
    def get_pool_directory(style="plain", **settings):
        return SyntheticCocoDataModule(scenes, Checked(Noise(style), **settings)).synthetic_set.pool.directory

    other_directories = [
        get_pool_directory("other"),
        get_pool_directory(score_threshold=0.5),
        get_pool_directory(segmenter=None),
        get_pool_directory(detector="some/other"),
    ]
    assert len({get_pool_directory(), *other_directories}) == 5
    assert get_pool_directory(device="cpu", dtype="float32") == get_pool_directory()


def test_checked_is_instantiated_from_yaml():
    Path("run.yaml").write_text("""
generator:
  class_path: lightning_synth.recon.Checked
  init_args:
    segmenter: null
    detector: {class_path: lightning_synth.miniature.Detector}
    generator: {class_path: lightning_synth.SDEdit, init_args: {strength: 0.8, seed: 3}}
""")
    parser = ArgumentParser()
    parser.add_argument("--generator", type=Generator)
    checked = parser.instantiate(parser.parse_path("run.yaml")).generator
    assert isinstance(checked.generator, SDEdit)
    assert isinstance(checked.detector, miniature.Detector)
    assert (checked.seed, checked.generator.strength, checked.segmenter) == (3, 0.8, None)


def test_non_generator_and_classification_data_raise(boots):
    with pytest.raises(SynthError, match=r"needs a lightning_synth\.Generator"):
        Checked("some/model")
    with pytest.raises(SynthError, match="classification"):
        BOBFewShotDataModule(boots, Checked(Noise()), images_per_class=1).generate()
