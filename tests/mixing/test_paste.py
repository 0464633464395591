import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only
from PIL import Image
from shapes import (
    Bright,
    ByColor,
    Discs,
    assert_labels_match_pixels,
    compute_mask_box,
    create_disc_paste,
    edit_shapes,
    write_shapes,
)
from support import Recorder, create_noise_data, fit, list_pool_images, read_directory
from torchvision.transforms import v2

from lightning_synth import NewObjects, Paste, SynthError, miniature
from lightning_synth.callbacks import LogSamples, RatioSchedule, RefreshPool
from lightning_synth.cli import main
from lightning_synth.data import Record, read_dataset
from lightning_synth.data.instances import (
    collect_object_statistics,
    compute_areas,
    compute_intersections,
    find_neighbors,
)
from lightning_synth.data.masks import decode_mask
from lightning_synth.reports import write_report


@pytest.fixture
def shapes(tmp_path):
    return write_shapes(tmp_path / "shapes")


def make_paste_data(root, paste=True, **options):
    return create_noise_data(root, paste=paste, **{"expansion": 1, "first_label": 0} | options)


def load_examples(data, epochs=6):
    loader = data.train_dataloader()
    return [pair for _ in range(epochs) for batch in loader for pair in zip(*batch, strict=True)]


def count_pasted_labels(pairs):
    return Counter(label for _, target in pairs for label in target["labels"][target["is_pasted"]].tolist())


def find_new_object_shades(pairs):
    """Return the label and channel value of each generated object."""
    class_shades = set()
    for image, target in pairs:
        for box, label in zip(target["boxes"].int().tolist(), target["labels"].tolist(), strict=True):
            shades = Counter((255 * image[label, box[1] : box[3], box[0] : box[2]]).round().flatten().tolist())
            class_shades |= {(label, shade) for shade, count in shades.items() if 180 <= shade < 220 and count > 40}
    return class_shades


@pytest.mark.parametrize("masks", [True, False], ids=["by masks", "whole boxes"])
@pytest.mark.parametrize(
    "options", [{}, {"max_size": 90}, {"paste": create_disc_paste()}], ids=["real", "downscaled", "new"]
)
def test_pasted_images_have_complete_and_tight_labels(tmp_path, masks, options):
    pairs = load_examples(make_paste_data(write_shapes(tmp_path, masks=masks), **options))
    assert sum(count_pasted_labels(pairs).values()) > len(pairs)
    for image, target in pairs:
        assert_labels_match_pixels(image, target["boxes"], target["labels"], slack=2 if "max_size" in options else 1)
        assert not target["is_synthetic"]


def test_occluded_objects_get_updated_boxes_and_masks(tmp_path):
    def add_crowd_regions(coco):  # a crowd box that fills the image forces every paste to overlap
        coco["annotations"] += [
            {"image_id": image["id"], "category_id": 0, "bbox": [0, 0, 120, 80], "iscrowd": 1}
            for image in coco["images"][1:]
        ]

    edit_shapes(root := write_shapes(tmp_path), add_crowd_regions)
    data, changed_count = make_paste_data(root, masks=True), 0
    originals = {record.image_id: record.boxes[~record.crowd] for record in data.splits["train"]}
    for image, target in load_examples(data, 20):
        assert target["masks"].sum(0).max() == 1
        for mask, box, label in zip(target["masks"].bool(), target["boxes"], target["labels"], strict=True):
            assert box.tolist() == compute_mask_box(mask.numpy())
            assert image[label][mask].min() > 0.45
        actual_boxes = target["boxes"][~target["is_pasted"]].numpy()
        changed_count += not np.array_equal(actual_boxes, originals[target["image_id"]])
    assert changed_count > 5


def test_cutouts_exclude_neighbors_truncated_objects_and_crowds(tmp_path):
    root = write_shapes(tmp_path, masks=False, labels=[0])

    def add_unpasteable_objects(coco):
        for index, first in enumerate(coco["annotations"][::2]):
            path = root / f"train/train{index}.png"
            pixels, (left, top, _, _) = np.array(Image.open(path)), first["bbox"]
            neighbor, truncated = [left - 1, top - 1, 5, 5], [0, 76, 4, 4] if index % 2 else [50, 74, 5, 5]
            for label, (x, y, width, height) in {1: neighbor, 2: truncated}.items():
                pixels[y : y + height, x : x + width] = 255 * np.eye(3)[label]
                crowd = int(label == 2 and not index % 2)
                coco["annotations"].append(
                    {"image_id": index, "category_id": label, "bbox": [x, y, width, height], "iscrowd": crowd}
                )
            Image.fromarray(pixels).save(path)

    edit_shapes(root, add_unpasteable_objects)
    with pytest.warns(UserWarning, match="never pasted.*green, blue"):
        pairs = load_examples(make_paste_data(root))
    assert set(count_pasted_labels(pairs)) == {0}
    assert max((image[1] > 0.6).sum() for image, _ in pairs) == 25


def test_rare_classes_are_pasted_more_often_unless_class_weights_is_set(shapes):
    counts = count_pasted_labels(load_examples(make_paste_data(shapes), 25))
    assert counts[2] > counts[1] > counts[0] > 0
    counts = count_pasted_labels(
        load_examples(make_paste_data(shapes, Paste(class_weights={"red": 4, "green": 1})), 25)
    )
    assert (counts[2], round(counts[0] / counts[1] / 4)) == (0, 1)
    with pytest.raises(SynthError, match=r"`class_weights` names \['pink'\]"):
        make_paste_data(shapes, Paste(class_weights={"pink": 1})).train_dataset()


def test_sizes_and_counts_follow_the_data_and_real_objects_need_no_model_or_pool(shapes):
    data = make_paste_data(shapes)
    pairs = load_examples(data)
    sides = torch.cat(
        [(target["boxes"][:, 2:] - target["boxes"][:, :2])[target["is_pasted"]].amax(1) for _, target in pairs]
    )
    assert 13 <= sides.min() < sides.max() <= 26
    assert max(target["is_pasted"].sum() for _, target in pairs) == 2
    assert (data.generator.loads, Path("synth_pool").exists()) == (0, False)
    assert all("is_pasted" not in target for _, targets in data.val_dataloader() for target in targets)


def test_synthetic_images_receive_objects_and_ratio_zero_disables_pasting(shapes):
    class PasteRecorder(Recorder):
        def training_step(self, batch, batch_idx):
            pasted_origins.update(
                (self.current_epoch, target["is_synthetic"]) for target in batch[1] if target["is_pasted"].any()
            )
            return super().training_step(batch, batch_idx)

    pasted_origins = set()
    fit(make_paste_data(shapes, expansion=2), PasteRecorder(), max_epochs=2, callbacks=[RatioSchedule({1: 0})])
    assert pasted_origins == {(0, False), (0, True)}


def test_is_pasted_stays_aligned_when_transforms_drop_boxes(shapes):
    A = pytest.importorskip("albumentations")

    transforms = [
        v2.Compose([v2.RandomCrop(50), v2.SanitizeBoundingBoxes(min_size=3)]),
        A.Compose([A.RandomCrop(50, 50)], A.BboxParams("pascal_voc")),
    ]
    for transform in transforms:
        data = make_paste_data(
            shapes, create_disc_paste(50, class_weights={"blue": 1}), train_transform=transform, masks=True
        )
        pairs = load_examples(data)
        assert set(count_pasted_labels(pairs)) == {2}
        for image, target in pairs:
            assert all(
                image[label][mask.bool()].min() > 0.35
                for label, mask in zip(target["labels"], target["masks"], strict=True)
            )


def test_segmenter_runs_once_for_objects_without_masks(tmp_path):
    root = write_shapes(tmp_path / "ellipses")
    edit_shapes(root, lambda coco: [entry.pop("segmentation") for entry in coco["annotations"]])
    for index in range(10):  # a distinct background for each image reveals pasted box corners
        pixels = np.array(Image.open(root / f"train/train{index}.png"))
        pixels[pixels.max(2) < 128] = 10 * index
        Image.fromarray(pixels).save(root / f"train/train{index}.png")

    def count_foreign_pixels(paste, **options):
        pairs = load_examples(make_paste_data(root, paste, **options))
        gray_values = [(255 * image[0][image.amax(0) == image.amin(0)]).round() for image, _ in pairs]
        return sum(
            int((values != 10 * target["image_id"]).sum())
            for values, (_, target) in zip(gray_values, pairs, strict=True)
        )

    first, second = Bright(), Bright()
    assert (
        count_foreign_pixels(Paste(segmenter=first))
        == count_foreign_pixels(Paste(segmenter=second), mode="read_only")
        == 0
    )
    assert (first.calls, second.calls) == (10, 0)
    assert count_foreign_pixels(True) > 1000


def test_new_objects_are_generated_once_from_training_crops_and_load_read_only(shapes):
    generator, unused_generator = Discs(), Discs()
    first = load_examples(make_paste_data(shapes, create_disc_paste(4, generator)), 20)
    assert Counter(label for label, _ in find_new_object_shades(first)).keys() == {0, 1, 2}
    assert len(generator.shots) == 20
    assert all(np.asarray(shot).min(2).max() < 128 for shot in generator.shots)
    before = read_directory("synth_pool")
    second = load_examples(make_paste_data(shapes, create_disc_paste(4, unused_generator), mode="read_only"), 20)
    assert all(torch.equal(expected[0], actual[0]) for expected, actual in zip(first, second, strict=True))
    assert (unused_generator.generated_labels, read_directory("synth_pool")) == ([], before)
    with pytest.raises(SynthError, match="lightning-synth generate"):
        load_examples(make_paste_data(shapes, create_disc_paste(40), mode="read_only"))


def test_paste_replaces_misclassified_object_with_next_variant(shapes):
    data = make_paste_data(shapes, create_disc_paste(6, Discs(fails=[0, 1, 2], failure_rate=0.6)))
    for image, target in load_examples(data, 10):
        assert_labels_match_pixels(image, target["boxes"], target["labels"])
    assert [len(data.train_dataset().bank.get_new_object_slots(label)) for label in range(3)] == [6, 6, 6]


def test_generation_stops_early_and_warns_for_an_unconfirmed_class(shapes):
    generator = Discs(fails=[1])
    with pytest.warns(UserWarning, match=r"too few new objects of these classes: green \(.*0 of 32\).*class_prompts"):
        pairs = load_examples(make_paste_data(shapes, create_disc_paste(60, generator)))
    assert generator.generated_labels.count(1) == 32
    assert {label for label, _ in find_new_object_shades(pairs)} == {0, 2}
    assert count_pasted_labels(pairs)[1]


@pytest.mark.filterwarnings("ignore:You're resuming")
def test_refreshed_objects_reach_persistent_workers_and_a_resume(shapes):
    def record_epochs(*callbacks, workers=0, ckpt_path=None):
        data = make_paste_data(shapes, create_disc_paste(20), num_workers=workers, train_transform=None)
        options = {"max_epochs": 3, "callbacks": list(callbacks), "enable_checkpointing": len(callbacks) > 1}
        return fit(data, Recorder(), ckpt_path, **options).epochs

    fixed, refreshed = (
        record_epochs(),
        record_epochs(RefreshPool(0.5), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)),
    )
    assert fixed[0] == refreshed[0]
    assert fixed[1] != refreshed[1]
    assert record_epochs(RefreshPool(0.5), workers=2) == refreshed
    assert record_epochs(RefreshPool(0.5), ckpt_path="saved/epoch=1.ckpt") == {2: refreshed[2]}


def test_an_edited_label_is_not_pasted_from_the_cache(shapes):
    load_examples(data := make_paste_data(shapes))
    for path in (shapes / "train").iterdir():
        Image.fromarray(np.roll(Image.open(path), 1, 2)).save(path)
    edit_shapes(
        shapes, lambda coco: [entry.update(category_id=(entry["category_id"] + 1) % 3) for entry in coco["annotations"]]
    )
    for image, target in load_examples(data):
        assert_labels_match_pixels(image, target["boxes"], target["labels"])


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_export_writes_pasted_images_with_correct_boxes_and_masks(shapes, format):
    make_paste_data(shapes, create_disc_paste()).export("out", format, pasted_copies=2)
    splits = read_dataset("out").splits
    pasted_records = [record for record in splits["train"] if record.is_synthetic]
    assert (len(splits["train"]), len(pasted_records), len(splits["val"])) == (30, 20, 3)
    assert len({record.load().tobytes() for record in pasted_records}) == 20
    for record in pasted_records:
        pixels = np.asarray(record.load()).transpose(2, 0, 1) / 255
        assert len(record.boxes) > 2
        assert_labels_match_pixels(pixels, record.boxes, record.labels)
        assert all(pixels[label][decode_mask(record, row)].mean() > 0.6 for row, label in enumerate(record.labels))


def test_previews_logs_and_reports_show_pasting(shapes):
    generator = Discs(fails=[1], failure_rate=0.5)
    data = make_paste_data(shapes, create_disc_paste(20, generator))
    ((record, variants),) = data.pairs(1, 2)
    assert len({record.load().tobytes(), *(image.tobytes() for image in variants)}) == 3
    assert len(generator.generated_labels) < 20
    assert (
        make_paste_data(shapes, expansion=2).preview().height > create_noise_data(shapes, expansion=2).preview().height
    )

    fit(data, max_epochs=1, callbacks=[LogSamples()])
    assert Path("synth_samples/epoch_0.png").exists()
    before, page = read_directory("synth_pool"), write_report(data, feature_model=None).read_text()
    assert f"<td>{generator.generated_labels.count(1)}</td>" in page
    assert "the detector saw another class" in page
    assert 'class="box pasted"' in page
    assert page.count('<div class="status">Kept</div>') == 3 * 20
    assert read_directory("synth_pool") == before


def test_the_command_line_pastes(shapes, capsys):
    main(["inspect", str(shapes), "--new_objects=100"])
    output = capsys.readouterr().out
    assert "fit to paste: red (11), green (6), blue (3)" in output
    assert "new_objects=100: at least 300 images" in output
    main(
        ["export", f"--data.root={shapes}", "--data.expansion=1", "--data.paste=true", "--out=out", "--synthetic_only"]
    )
    assert len(read_dataset("out").splits["train"]) == 10


def test_miniature_generates_objects_of_the_requested_class(scenes):
    paste = miniature.paste(2, class_weights={"trouser": 1, "bag": 1})
    data = create_noise_data(miniature.write_scenes(scenes, 30, 1), expansion=1, paste=paste, first_label=0)
    bank, names = data.train_dataset().bank, data.class_names
    for name in ("trouser", "bag"):
        for slot in bank.get_new_object_slots(names.index(name)):
            cutout, canvas = Image.fromarray(bank.load_new_object(slot)), Image.new("RGB", (64, 64), "navy")
            canvas.paste(cutout, (16, 16), cutout)
            (detections,) = miniature.judge()([canvas], names)
            assert names[detections["labels"][detections["scores"].argmax()]] == name
    assert len(list_pool_images()) >= 4


def write_boxes(root, boxes):
    """Write six 100x100 images with the same (label, box) rectangles. Later rectangles occlude earlier ones."""
    (root / "images").mkdir()
    for index in range(6):
        pixels = np.random.default_rng(index).integers(40, size=(100, 100, 3), dtype=np.uint8)
        for label, (x, y, width, height) in boxes:
            pixels[y : y + height, x : x + width] = 255 * np.eye(3)[label]
        Image.fromarray(pixels).save(root / f"images/{index}.png")
    coco = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(6)],
        "annotations": [{"image_id": i, "category_id": label, "bbox": box} for i in range(6) for label, box in boxes],
        "categories": [{"id": label, "name": str(label)} for label in range(2)],
    }
    (root / "train.json").write_text(json.dumps(coco))
    return root


def test_images_that_one_object_nearly_fills_get_pastes(tmp_path):
    pairs = load_examples(make_paste_data(write_boxes(tmp_path, [(0, [12, 12, 75, 75])]), val_fraction=0))
    assert sum(count_pasted_labels(pairs).values()) > 0.7 * len(pairs)


@pytest.mark.filterwarnings("ignore:These classes are never pasted")
def test_object_inside_a_much_larger_box_is_pasted(tmp_path):
    pairs = load_examples(
        make_paste_data(write_boxes(tmp_path, [(0, [10, 10, 60, 60]), (1, [30, 30, 25, 25])]), val_fraction=0)
    )
    assert count_pasted_labels(pairs)[1] > len(pairs)


def test_only_rank_zero_warns_about_classes_that_are_never_pasted(tmp_path, monkeypatch, recwarn):
    root = write_boxes(tmp_path, [(0, [0, 0, 20, 20]), (1, [40, 40, 25, 25])])  # the first touches the edge
    for rank in (1, 0):
        monkeypatch.setattr(rank_zero_only, "rank", rank)
        make_paste_data(root, val_fraction=0).train_dataset()
        assert any("never pasted" in str(warning.message) for warning in recwarn) == (rank == 0)


def test_about_half_of_the_empty_images_stay_empty(tmp_path):
    pairs = load_examples(make_paste_data(write_shapes(tmp_path, empty=10)), 10)
    assert 40 < sum(not len(target["boxes"]) for _, target in pairs) < 70


def test_with_masks_new_objects_need_a_segmenter(shapes):
    with pytest.raises(SynthError, match="need a `segmenter`"):
        make_paste_data(shapes, Paste(1, NewObjects(Discs(), ByColor(), None)), masks=True).generate()


@pytest.mark.filterwarnings("ignore:The detector confirms", "ignore:The pool has too few")
@pytest.mark.parametrize(("count", "variants"), [(1, 1), (2, 3), (10, 2)])
def test_read_only_refresh_uses_only_stored_objects(shapes, count, variants):
    def make_data(**options):
        return make_paste_data(shapes, create_disc_paste(count, Discs(fails=[0, 1], failure_rate=0.85)), **options)

    make_data().generate(variants)
    before = read_directory("synth_pool")
    assert len(fit(make_data(mode="read_only"), max_epochs=4, callbacks=[RefreshPool(1)]).epochs) == 4
    assert read_directory("synth_pool") == before


def write_coco(root, images, suffix=".png", **save_options):
    """Write a one-class training set from (pixels, annotations) pairs."""
    root.mkdir(exist_ok=True)
    document = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "red"}]}
    for index, (pixels, annotations) in enumerate(images):
        Image.fromarray(pixels).save(root / f"{index}{suffix}", **save_options)
        document["images"].append({"id": index, "file_name": f"{index}{suffix}"})
        document["annotations"] += [{"image_id": index, "category_id": 1} | annotation for annotation in annotations]
    (root / "train.json").write_text(json.dumps(document))
    return root


@pytest.mark.parametrize("missing_mask", [[], [[1, 1, 2, 2]]], ids=["absent", "invalid"])
@pytest.mark.parametrize("max_size", [None, 90])
def test_export_omits_only_the_masks_that_are_missing(tmp_path, missing_mask, max_size):
    def remove_blue_masks(coco):
        for annotation in coco["annotations"]:
            if annotation["category_id"] == 2:
                annotation["segmentation"] = missing_mask

    edit_shapes(root := write_shapes(tmp_path / "shapes"), remove_blue_masks)
    make_paste_data(root, max_size=max_size).export("out", synthetic_only=True, pasted_copies=3)
    for record in read_dataset("out").splits["train"]:
        pixels = np.asarray(record.load())
        for row, label in enumerate(record.labels):
            mask = decode_mask(record, row)
            assert mask is None if label == 2 else pixels[..., label][mask].mean() > 200


@pytest.mark.parametrize("mode", ["L", "CMYK"])
def test_pasted_copies_of_non_rgb_jpeg_files_are_rgb_jpeg_files(tmp_path, mode):
    root = write_coco(tmp_path / "data", [(np.full((100, 100, 3), 90, np.uint8), [{"bbox": [20, 20, 9, 9]}])], ".jpg")
    Image.open(root / "0.jpg").convert(mode).save(root / "0.jpg")
    make_paste_data(root, val_fraction=0).export("out", synthetic_only=True)
    with Image.open("out/images/train/0_synth.jpg") as image:
        assert (image.format, image.mode) == ("JPEG", "RGB")
        assert np.asarray(image) == pytest.approx(90, abs=3)


def test_export_of_box_only_data_has_no_masks(tmp_path):
    make_paste_data(write_shapes(tmp_path / "shapes", masks=False), create_disc_paste()).export("out", "yolo")
    assert {
        len(row.split()) for file in Path("out/labels/train").iterdir() for row in file.read_text().splitlines()
    } == {5}


@pytest.mark.parametrize(("suffix", "quality"), [(".jpg", 50), (".jpg", 95), (".jfif", 75), (".png", 0)])
def test_pasted_copies_are_compressed_like_their_sources(tmp_path, suffix, quality):
    rng = np.random.default_rng(0)
    images = [(rng.integers(100, 130, (200, 200, 3), np.uint8), [{"bbox": [20, 20, 40, 40]}]) for _ in range(3)]
    root = write_coco(tmp_path / "data", images, suffix, quality=quality)
    make_paste_data(root, val_fraction=0).export("out", synthetic_only=True)
    files = list(Path("out/images/train").iterdir())
    assert [file.suffix for file in files] == [suffix.replace(".jfif", ".jpg")] * 3
    assert max(file.stat().st_size for file in files) < 1.2 * (root / f"0{suffix}").stat().st_size


@pytest.mark.parametrize(
    ("box_error", "max_size"), [(0.0003, None), (0.05, None), (0, 170)], ids=["six decimals", "four decimals", "scaled"]
)
def test_pasted_boxes_are_as_tight_as_the_real_ones(tmp_path, box_error, max_size):
    images = []
    for index in range(6):
        pixels, left, side = np.zeros((200, 200, 3), np.uint8), 20 + 23 * index, 7 + index
        pixels[left : left + side, left : left + side, 0] = 255
        images.append((pixels, [{"bbox": [left - box_error] * 2 + [side + 2 * box_error] * 2}]))
    pairs = load_examples(make_paste_data(write_coco(tmp_path / "data", images), val_fraction=0, max_size=max_size))
    filled_fractions = []
    for image, target in pairs:
        boxes = target["boxes"].as_subclass(torch.Tensor)
        filled_fractions.append(image[0].sum() / (boxes[:, 2:] - boxes[:, :2]).prod(1).sum())
    assert count_pasted_labels(pairs)[0] > len(pairs) / 2
    real_fraction = np.mean([(side / (side + 2 * box_error)) ** 2 for side in range(7, 13)])
    assert np.mean(filled_fractions) == pytest.approx(real_fraction, abs=0.02)


@pytest.mark.parametrize("has_masks", [False, True])
def test_pasting_memory_is_linear_in_the_box_count(tmp_path, has_masks):
    def measure_peak_bytes(column_count):
        corners = [(5 + 11 * x, 5 + 11 * y) for x in range(column_count) for y in range(column_count)]
        annotations = [
            {"bbox": [x, y, 6, 6], "segmentation": [[x, y, x + 6, y, x, y + 6]] * has_masks} for x, y in corners
        ]
        image = np.zeros((11 * column_count + 20,) * 2 + (3,), np.uint8)
        root = write_coco(tmp_path / str(column_count), [(image, annotations)])
        data = make_paste_data(root, Paste(probability=1), val_fraction=0)
        tracemalloc.start()
        try:
            assert data.train_dataset()[0][1]["is_pasted"].any()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(64) < 5 * measure_peak_bytes(32)


@pytest.mark.parametrize("has_segmenter", [False, True])
def test_instances_of_a_dense_image_match_a_pairwise_search(has_segmenter):
    rng = np.random.default_rng(0)
    corners = rng.integers(10, 900, (1000, 2))
    boxes = np.hstack([corners, corners + rng.integers(4, 40, (1000, 2))]).astype(np.float32)
    record = Record(Path("dense.png"), 0, (1000, 1000), boxes, np.zeros(1000, int), np.zeros(1000, bool))
    expected_rows = set()
    for row, (box, area) in enumerate(zip(boxes, compute_areas(boxes), strict=True)):
        overlap = compute_intersections(box[None], boxes[find_neighbors(boxes, row, has_segmenter)]).sum()
        if overlap / area <= (0.3 if has_segmenter else 0.15):
            expected_rows.add(row)
    instances = collect_object_statistics([record], has_segmenter).instances[0]
    assert 100 < len(expected_rows) < 900
    assert {instance.row for instance in instances} == expected_rows
    assert collect_object_statistics([record], has_segmenter, limit=100).instances[0] == instances[:100]
