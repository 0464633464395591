import json
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from support import list_pool_images, load_first_epoch

from lightning_synth import ControlNet, ReCon, SynthError, SyntheticCocoDataModule, miniature
from lightning_synth.data import read_dataset
from lightning_synth.generation import BatchRunner, Request, Source, Workspace
from lightning_synth.miniature.experiments import count_label_errors

LEFT, RIGHT, CORNER = [4, 8, 28, 40], [36, 8, 60, 40], [20, 46, 44, 62]
NAMES = ["bag", "coat"]


@pytest.fixture
def image(scenes):
    return Image.open(min((scenes / "train").iterdir()))


BOTH = [(LEFT, "bag"), (RIGHT, "coat")]


class ScriptedDetector:
    """Detects `source` on the first call, then the next item of `script` on each call, and repeats the last."""

    def __init__(self, *script, source=BOTH):
        self.script, self.inputs = [source, *script], []

    def recipe(self):
        return {}

    def __call__(self, images, class_names):
        objects = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        self.inputs += images
        self.class_names = class_names
        output = {"boxes": [box for box, _ in objects], "labels": [name for _, name in objects]}
        return [output | {"scores": [1.0] * len(objects)}] * len(images)


def run_recon(image, detector, boxes=(LEFT, RIGHT), **options):
    recon = miniature.recon(
        **{"detector": detector, "num_inference_steps": 8, "erase_false_positives": False} | options
    )
    return recon.augment(image, boxes, NAMES, seed=1)


def measure_difference(first, second, box):
    return np.abs(np.asarray(first.crop(box), float) - np.asarray(second.crop(box), float)).mean()


def test_nothing_is_copied_when_detections_match_labels(image):
    sample = run_recon(image, ScriptedDetector(BOTH))
    assert sample.notes["objects"] == ["confirmed", "confirmed"]
    assert sample.notes["copied_share"] == sample.notes["rectified_share"] == 0
    assert (
        sample.image.tobytes()
        == run_recon(image, ScriptedDetector([]), rectify_at=(), final_check=False).image.tobytes()
    )


@pytest.mark.parametrize(
    ("detected", "error_box"),
    [([(RIGHT, "coat")], LEFT), ([(LEFT, "coat"), (RIGHT, "coat")], LEFT), ([*BOTH, (CORNER, "bag")], CORNER)],
    ids=["missed", "wrong class", "false positive"],
)
class TestIncorrectRegion:
    @pytest.mark.parametrize("detect_on", ["look_ahead", "estimate", "latent"])
    def test_region_is_rectified_toward_source(self, image, detected, error_box, detect_on):
        unrectified = run_recon(image, ScriptedDetector(BOTH), final_check=False).image
        sample = run_recon(image, ScriptedDetector(detected), final_check=False, detect_on=detect_on)
        assert measure_difference(sample.image, image, error_box) < 0.35 * measure_difference(
            unrectified, image, error_box
        )
        assert measure_difference(sample.image, image, RIGHT) > 0.35 * measure_difference(unrectified, image, RIGHT)
        assert 0.05 < sample.notes["rectified_share"] < 0.35

    def test_region_is_copied_from_source(self, image, detected, error_box):
        sample = run_recon(image, ScriptedDetector(detected), rectify_at=())
        assert measure_difference(sample.image, image, error_box) == 0
        assert measure_difference(sample.image, image, RIGHT) > 5
        assert sample.notes["objects"] == ["copied" if error_box == LEFT else "confirmed", "confirmed"]


def test_neighbor_invalidated_by_patch_is_also_copied(image):
    sample = run_recon(image, ScriptedDetector([(RIGHT, "coat")], [(LEFT, "bag")]), rectify_at=())
    assert sample.notes["objects"] == ["copied", "copied"]


def test_small_object_is_copied_at_source_resolution(image):
    large_image, small_box, large_box = image.resize((640, 480)), [300, 400, 312, 410], [40, 60, 280, 300]
    sample = run_recon(
        large_image, ScriptedDetector([(large_box, "bag"), (small_box, "coat")]), [large_box, small_box], max_windows=0
    )
    assert sample.image.size == (640, 480)
    assert sample.notes["objects"] == ["confirmed", "copied"]
    assert measure_difference(sample.image, large_image, small_box) == 0


@pytest.mark.parametrize("size", [(9, 2), (37, 101), (900, 13), (5, 700)])
def test_output_size_matches_source_size(image, size):
    box = [0, 0, size[0] / 4, size[1] / 4] if min(size) > 2 else [0, 0, 0.5, 0.5]
    sample = miniature.recon(num_inference_steps=2).augment(image.resize(size).convert("L"), [box], ["rook"])
    assert (sample.image.size, sample.image.mode) == (size, "RGB")


def test_look_ahead_preview_is_closer_to_final_image_than_latent(image):
    errors = {}
    for detect_on in ("look_ahead", "latent"):
        detector = ScriptedDetector(BOTH)
        final = run_recon(image, detector, rectify_at=[0.5], final_check=False, detect_on=detect_on).image
        errors[detect_on] = measure_difference(detector.inputs[1], final, (0, 0, 64, 64))
    assert errors["look_ahead"] < 0.6 * errors["latent"]


@pytest.mark.parametrize(
    ("extra", "is_erased"),
    [(([0, 42, 64, 64], "bag"), True), ((LEFT, "coat"), False), (([0, 0, 64, 64], "bag"), False)],
)
def test_edges_are_erased_only_under_unlabeled_objects(extra, is_erased):
    striped = Image.fromarray((np.indices((64, 64))[0] // 4 % 2 * 255).astype(np.uint8))
    options = {"rectify_at": (), "final_check": False}
    baseline = run_recon(striped, ScriptedDetector(BOTH), **options).image
    cleaned = run_recon(
        striped, ScriptedDetector(source=[(RIGHT, "coat"), extra]), erase_false_positives=True, **options
    ).image
    assert (cleaned.tobytes() != baseline.tobytes()) == is_erased


def test_prompt_uses_class_prompts_and_keeps_braces_literal(image):
    detector = ScriptedDetector(source=[])
    recon = miniature.recon(
        detector=detector, class_prompts={"c1": "bag"}, scene_prompt="{caption}; {objects} {x}", num_inference_steps=1
    )
    sample = recon.augment(image, [LEFT, RIGHT, CORNER], ["c1", "hat_box", "hat_box"], caption="{objects} {0}")
    assert sample.notes["prompt"] == "{objects} {0}; two hat boxes and one bag {x}"
    assert detector.class_names == ["bag", "hat_box"]


def test_output_depends_only_on_seed(image):
    recon, state = miniature.recon(num_inference_steps=4), torch.get_rng_state()
    first, other, repeated = (recon.augment(image, [LEFT], ["bag"], seed=seed).image.tobytes() for seed in (0, 1, 0))
    assert first == repeated != other
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:.*area is copied")
@pytest.mark.parametrize(("name", "is_permitted"), [("coat", True), ("bag", False)])
@pytest.mark.parametrize("detected", [[40, 10, 55, 30], [32, 0, 64, 64]], ids=["inside", "whole crowd"])
def test_crowd_is_optional_and_permits_only_detections_of_its_class(tmp_path, name, is_permitted, detected):
    root = miniature.write_scenes(tmp_path / "single_image", train=1, val=1)
    path = root / "annotations/instances_train.json"
    coco = json.loads(path.read_text())
    coco["annotations"] = [
        {"id": 1, "image_id": 1, "category_id": 9, "bbox": [4, 8, 24, 32], "iscrowd": 0},
        {"id": 2, "image_id": 1, "category_id": 5, "bbox": [32, 0, 32, 64], "iscrowd": 1},
    ]
    path.write_text(json.dumps(coco))
    detector = ScriptedDetector([(LEFT, "bag"), (detected, name)], source=[(LEFT, "bag")])
    data = SyntheticCocoDataModule(root, miniature.recon(detector=detector, num_inference_steps=4))
    ((record, (variant,)),) = data.pairs(1)

    notes = json.loads(list_pool_images()[0].with_suffix(".json").read_text())["notes"]
    assert notes["objects"] == ["confirmed", "crowd"]
    assert (notes["copied_share"] == 0) == (notes["rectified_share"] == 0) == is_permitted
    assert (measure_difference(variant, record.load(), detected) > 0) == is_permitted
    assert len(detector.class_names) == 10


def test_output_is_independent_of_batch_size(scenes):
    for size in (1, 5):
        recon = miniature.recon(batch_size=size, num_inference_steps=4)
        SyntheticCocoDataModule(scenes, recon, expansion=1.5, pool_dir=f"pool{size}").generate()
    assert len(list_pool_images("pool1")) == 6
    for first, second in zip(list_pool_images("pool1"), list_pool_images("pool5"), strict=True):
        assert first.parts[1:] == second.parts[1:]
        assert np.abs(np.asarray(Image.open(first), int) - np.asarray(Image.open(second), int)).max() <= 1


def test_sources_without_keys_are_not_confused_within_batch(scenes):
    data, recon = SyntheticCocoDataModule(scenes, expansion=1), miniature.recon(speed="turbo")
    requests = [Request(Source("", [record]), 0) for record in data.splits["train"][:2]]
    recon.load(Workspace(data.class_names))
    for batched, request in zip(BatchRunner(recon).generate(requests), requests, strict=True):
        (expected,) = BatchRunner(recon).generate([request])
        assert np.abs(np.asarray(batched.image, int) - expected.image).mean() < 1


def test_source_is_prepared_once_for_all_variants(scenes):
    detector = ScriptedDetector(source=[])
    recon = miniature.recon(detector=detector, rectify_at=(), final_check=False, num_inference_steps=1)
    for expansion in (3, 4):
        load_first_epoch(SyntheticCocoDataModule(scenes, recon, expansion=expansion))
    assert (len(detector.inputs), len(list_pool_images())) == (12, 36)


def test_overlapping_batches_match_single_batch_without_detections(scenes):
    def generate_images(pool_dir, batch_size):
        recon = miniature.recon(
            detector=EmptyDetector(), num_inference_steps=4, guidance_scale=1, batch_size=batch_size
        )
        data = SyntheticCocoDataModule(scenes, recon, expansion=1.5, pool_dir=pool_dir)
        return np.array([image for pair in data.pairs() for image in pair.variants], int)

    class EmptyDetector:
        def recipe(self):
            return {}

        def __call__(self, images, class_names):
            return [{"boxes": [], "labels": [], "scores": []} for _ in images]

    # The second run reads the prepared sources from the cache, so it first decodes them during rectification.
    single_batch, overlapping = generate_images("whole", 6), generate_images("overlapping", 1)
    assert np.abs(single_batch - overlapping).mean() < 1


def test_overlapping_batches_never_call_models_concurrently(scenes):
    class ExclusiveModel:
        def __init__(self, function):
            self.function = function

        def recipe(self):
            return {}

        def __call__(self, *arguments):
            assert lock.acquire(blocking=False)
            threads.add(threading.current_thread())
            time.sleep(0.002)
            lock.release()
            return self.function(*arguments)

    lock, threads = threading.Lock(), set()
    backbone = ControlNet(miniature.MODEL, miniature.CONTROLNET, control_map=ExclusiveModel(lambda image: image))
    checks = {"detector": ExclusiveModel(miniature.Detector()), "segmenter": ExclusiveModel(miniature.Segmenter())}
    recon = miniature.recon(backbone=backbone, **checks, speed="turbo", batch_size=2)
    SyntheticCocoDataModule(scenes, recon, expansion=1.5, masks=True).generate()
    assert len(threads) > 1


def test_large_run_warns_about_undetected_classes(tmp_path):
    def detect_all_but_bags(images, class_names):
        return miniature.Detector()(images, [name.replace("bag", "?") for name in class_names])

    root = miniature.write_scenes(tmp_path / "many", train=50, val=1)
    recon = miniature.recon(detector=detect_all_but_bags, num_inference_steps=1, rectify_at=(), guidance_scale=1)
    with pytest.warns(UserWarning, match=r"images: bag \(0 of \d+ found\)\. .*class_prompts"):
        SyntheticCocoDataModule(root, recon, expansion=3).generate()


def test_recon_makes_fewer_label_errors_than_plain_controlnet(tmp_path):
    root = miniature.write_scenes(tmp_path / "scenes", train=32, val=1, seed=5)
    plain = miniature.recon(rectify_at=(), region_attention=False, final_check=False)
    errors = []
    for generator in (plain, miniature.recon()):
        pairs = SyntheticCocoDataModule(root, generator).pairs(sources=32)
        images, records = [pair.variants[0] for pair in pairs], [pair.record for pair in pairs]
        errors.append(sum(count_label_errors(images, records, read_dataset(root).class_names)))
    assert errors[1] < errors[0]


@pytest.mark.parametrize(
    ("boxes", "labels", "message"),
    [([], [], "`labels` is empty"), ([LEFT], NAMES, "one XYXY box for each"), ([[30, 8, 10, 40]], ["bag"], "no area")],
)
def test_invalid_boxes_raise(image, boxes, labels, message):
    with pytest.raises(SynthError, match=message):
        miniature.recon().augment(image, boxes, labels)


@pytest.mark.parametrize("setting", [{"rectify_at": [1.5]}, {"detect_on": "x"}, {"num_inference_steps": 0}])
def test_invalid_setting_raises_with_its_name(setting):
    with pytest.raises(SynthError, match=next(iter(setting))):
        ReCon(**setting)


def test_augment_does_not_change_datamodule_classes(scenes, image):
    def load_second_batch(interrupted):
        recon = miniature.recon(num_inference_steps=2, batch_size=1)
        batches = iter(
            SyntheticCocoDataModule(scenes, recon, expansion=1.5, mode="online", batch_size=9).train_dataloader()
        )
        next(batches)
        if interrupted:
            recon.augment(image, [LEFT], ["dog"])
        return torch.stack(next(batches)[0])

    assert torch.equal(load_second_batch(interrupted=True), load_second_batch(interrupted=False))


def test_detection_also_in_source_is_not_erased_rectified_or_copied(image):
    sample = run_recon(image, ScriptedDetector(source=[*BOTH, ([0, 0, 64, 64], "bag")]), erase_false_positives=True)
    assert sample.notes["copied_share"] == sample.notes["rectified_share"] == 0
    assert sample.image.tobytes() == run_recon(image, ScriptedDetector(BOTH)).image.tobytes()


@pytest.mark.parametrize("disabled", [{"rectify_at": ()}, {"final_check": False}], ids=["copied", "rectified"])
def test_near_copy_is_rejected(image, disabled):
    def detector(images, class_names):
        detected = BOTH if images[0].tobytes() == image.tobytes() else [([0, 0, 64, 64], "bag")]
        return ScriptedDetector(source=detected)(images, class_names)

    with pytest.raises(SynthError, match=r"near-copy.*class_prompts"):
        run_recon(image, detector, num_inference_steps=4, **disabled)


def test_undetected_objects_are_confirmed_by_edges(scenes):
    pairs = SyntheticCocoDataModule(scenes, miniature.recon(detector=ScriptedDetector(source=[]), rectify_at=())).pairs(
        4
    )
    notes = [json.loads(path.with_suffix(".json").read_text())["notes"] for path in list_pool_images()]
    causes = [cause for sample_notes in notes for cause in sample_notes["copy_causes"]]
    assert len(causes) == sum(len(record.boxes) for record, _ in pairs)
    assert causes.count(None) > len(causes) / 2
    assert set(causes) <= {None, "unseen"}
