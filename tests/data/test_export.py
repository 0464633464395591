import csv
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.cloud_io import get_filesystem
from PIL import Image
from pycocotools.coco import COCO
from support import create_noise_data, fit

from lightning_synth import BOBFewShotDataModule, SyntheticCocoDataModule, miniature
from lightning_synth.callbacks import LogSamples
from lightning_synth.data import Catalog, Record, masks, read_dataset, write_dataset
from lightning_synth.errors import DataError, SettingError
from lightning_synth.reports import write_report

DETECTION_FORMATS = ["coco", "yolo", "voc"]


def make_gray_image():
    return Image.new("RGB", (100, 50), "gray")


def make_classification_catalog(names):
    records = [Record(Path(f"{label}.png"), label=label, pixels=make_gray_image) for label in range(len(names))]
    return Catalog("folders", "classification", names, list(range(len(names))), {"train": records}, [])


@pytest.fixture
def mixed_catalog(write_files, build_coco, save_rotated_image):
    """A catalog and its origins: a rotated JPEG and its variant in train, and a grayscale PNG in val."""
    root = write_files(
        {"train.json": build_coco("=a.jpg"), "val.json": build_coco("b.png", category_id=7), "pool/1f.png": None}
    )
    save_rotated_image(root / "=a.jpg")
    make_gray_image().convert("L").save(root / "b.png")
    catalog = read_dataset(root)
    real = catalog.splits["train"][0]
    catalog.splits["train"].append(synthetic := replace(real, file=root / "pool/1f.png", image_id=11))
    return catalog, {synthetic: real}


@settings(max_examples=8)
@given(seed=st.integers(0))
def test_round_trips_through_every_format(tmp_path_factory, seed):
    rng, tmp_path = np.random.default_rng(seed), tmp_path_factory.mktemp("trip")
    names = ["no", "007", "1e3", "a: b #c", "<&>", "猫", "../up", "=1+1"]

    def make_record(image_id):
        corner = rng.integers(0, [90, 40], (count := rng.integers(4), 2))
        boxes = np.hstack([corner, corner + rng.integers(2, 11, (count, 2))]).astype(np.float32)
        file = Path(
            rng.choice(["a.png", "A.jpg", "a b.c.jpg", "classes.png", "..\\x.png", ".png", "nul.png", "é" * 300])
        )
        labels = rng.integers(len(names), size=count)
        return Record(
            file, image_id, (100, 50), boxes, labels, np.zeros(count, bool), np.ones(count), pixels=make_gray_image
        )

    def list_objects(catalog):
        def describe_record(record):
            return [catalog.class_names[label] for label in record.labels], record.boxes.round(2).tolist()

        return {split: sorted(map(describe_record, records)) for split, records in catalog.splits.items()}

    splits = {split: list(map(make_record, range(4))) for split in ("train", "val", "test")}
    catalog = original = Catalog("coco", "detection", names, list(range(0, 16, 2)), splits, [])
    for format in rng.permutation(DETECTION_FORMATS).tolist():
        write_dataset(catalog, tmp_path / format, format)
        catalog = read_dataset(tmp_path / format)
        assert (catalog.format, catalog.problems, list_objects(catalog)) == (format, [], list_objects(original))


@pytest.mark.parametrize("format", DETECTION_FORMATS)
def test_export_writes_upright_rgb_images_and_their_origins(mixed_catalog, tmp_path, format):
    catalog, origins = mixed_catalog
    write_dataset(catalog, out := tmp_path / "out", format, origins)
    _, *rows = csv.reader((out / "synth_origins.csv").read_text("utf-8-sig").splitlines())
    assert [row[1:] for row in rows] == [["train", "real", ""], ["train", "synthetic", "'=a.jpg"], ["val", "real", ""]]
    stored = [Image.open(out / row[0]) for row in rows]
    assert [(image.mode, image.size, dict(image.getexif())) for image in stored] == [("RGB", (100, 50), {})] * 3
    assert stored[0].point(lambda value: value > 127).getbbox() == (10, 5, 30, 35)


def test_pycocotools_reads_real_coco_back(shared_data, tmp_path):
    catalog = read_dataset(shared_data / "tiny_coco")
    records = [record for record in catalog.splits["val"] if record.crowd.any()][:2]
    write_dataset(replace(catalog, splits={"val": records}), tmp_path, "coco")
    actual = COCO(tmp_path / "annotations/instances_val.json")
    expected = COCO(shared_data / "tiny_coco/annotations/instances_val2017.json")
    for record in records:
        assert (tmp_path / "images/val" / record.file.name).read_bytes() == record.file.read_bytes()
        pairs = zip(actual.imgToAnns[record.image_id], expected.imgToAnns[record.image_id], strict=True)
        for index, (entry, original) in enumerate(pairs):
            for key in "category_id", "iscrowd", "bbox", "area":
                assert entry[key] == pytest.approx(original[key], abs=0.01)
            assert np.array_equal(actual.annToMask(entry), masks.decode_mask(record, index))
    assert [record.caption for record in read_dataset(tmp_path).splits["val"]] == [r.caption for r in records]


@pytest.mark.parametrize("format", DETECTION_FORMATS)
def test_supervision_reads_export(mixed_catalog, tmp_path, format):
    dataset = pytest.importorskip("supervision").DetectionDataset
    write_dataset(mixed_catalog[0], out := tmp_path / "out", format, mixed_catalog[1])
    reader, *paths = {
        "coco": (dataset.from_coco, "images/train", "annotations/instances_train.json"),
        "yolo": (dataset.from_yolo, "images/train", "labels/train", "data.yaml"),
        "voc": (dataset.from_pascal_voc, "JPEGImages", "Annotations"),
    }[format]
    loaded = reader(*(str(out / path) for path in paths))
    assert sorted(loaded.classes[detections.class_id[0]] for _, _, detections in loaded)[:2] == ["cat", "cat"]
    for _, image, detections in loaded:
        assert image.shape == (50, 100, 3)
        assert detections.xyxy[0] == pytest.approx([10, 5, 30, 35], abs=1 if format == "voc" else 0.01)


def test_torchvision_reads_export(mixed_catalog, tmp_path):
    from torchvision import datasets

    write_dataset(mixed_catalog[0], tmp_path / "coco", "coco", mixed_catalog[1])
    coco = datasets.CocoDetection(tmp_path / "coco/images/train", tmp_path / "coco/annotations/instances_train.json")
    assert [(image.size, cat["category_id"], cat["bbox"]) for image, (cat,) in coco] == [
        ((100, 50), 3, [10, 5, 20, 30])
    ] * 2
    wrapped = datasets.wrap_dataset_for_transforms_v2(coco, target_keys=["masks"])
    assert [wrapped[index][1]["masks"].sum() for index in range(2)] == [600, 600]
    assert coco.coco.imgs[11].items() >= {"origin": "synthetic", "source": "=a.jpg"}.items()

    write_dataset(mixed_catalog[0], tmp_path / "VOCdevkit/VOC2012", "voc", mixed_catalog[1])
    ((_, target),) = datasets.VOCDetection(tmp_path, image_set="val")
    (dog,) = target["annotation"]["object"]
    assert (dog["name"], list(dog["bndbox"].values())) == ("dog", ["11", "6", "30", "35"])

    write_dataset(make_classification_catalog(["cat", "dog"]), tmp_path / "folders", "folders")
    image_dataset = datasets.ImageFolder(tmp_path / "folders/train")
    assert (image_dataset.classes, image_dataset.targets) == (["cat", "dog"], [0, 1])


def test_class_directories_are_distinct_and_inside_the_export(tmp_path, caplog):
    names = ["F/A-18", "F_A-18", "..", "../../up", str(tmp_path / "up"), "cat", "Cat", "", "CON", "__MACOSX"]
    write_dataset(make_classification_catalog(names), out := tmp_path / "deep/out", "folders")
    assert {file.parents[1] for file in tmp_path.rglob("*.png")} == {out / "train"}
    assert len(read_dataset(out).class_names) == len(names)
    assert "'F/A-18' is not a valid directory name" in caplog.text


def test_yolo_warns_about_omitted_crowds(write_files, build_coco, tmp_path, caplog):
    write_dataset(
        read_dataset(write_files({"c.json": build_coco("a.jpg", iscrowd=1), "a.jpg": None})), tmp_path / "out", "yolo"
    )
    assert (tmp_path / "out/labels/train/a.txt").read_text() == ""
    assert "1 were omitted" in caplog.text


def test_export_rejects_nonempty_output(mixed_catalog, write_files):
    out = write_files({"data.yaml": "mine"}, "out")
    for target in out, out / "data.yaml":
        with pytest.raises(DataError, match="not an empty directory"):
            write_dataset(mixed_catalog[0], target, "yolo")
    assert [file.read_text() for file in out.iterdir()] == ["mine"]


def test_failed_export_leaves_no_files(mixed_catalog, tmp_path):
    mixed_catalog[0].splits["val"][0].file.unlink()
    with pytest.raises(DataError, match=r"b\.png is missing"):
        write_dataset(mixed_catalog[0], tmp_path / "out", "coco")
    assert not (tmp_path / "out").exists()


INTERRUPTED_EXPORT_SCRIPT = """
import os, pathlib, sys
from lightning_synth.data import read_dataset, write_dataset
root, out, owner, name = sys.argv[1:]
owner, calls = {"Path": pathlib.Path, "Image": sys.modules["PIL.Image"].Image}[owner], []
original = getattr(owner, name)
setattr(owner, name, lambda *a, **k: os._exit(9) if calls.append(1) or len(calls) == 2 else original(*a, **k))
write_dataset(read_dataset(root), out, "voc")
"""


@pytest.mark.parametrize("interrupted_call", [("Image", "save"), ("Path", "rename")])
def test_export_succeeds_after_an_interrupted_export(mixed_catalog, tmp_path, interrupted_call):
    out = tmp_path / "out"
    assert (
        subprocess.run(
            [sys.executable, "-c", INTERRUPTED_EXPORT_SCRIPT, tmp_path / "set", out, *interrupted_call], check=False
        ).returncode
        == 9
    )
    write_dataset(mixed_catalog[0], out, "coco")
    assert sorted(path.name for path in out.iterdir()) == ["annotations", "images", "synth_origins.csv"]


def test_concurrent_export_to_the_same_directory_raises(tmp_path):
    def start_second_export():
        with pytest.raises(DataError, match="Another export"):
            write_dataset(make_classification_catalog(["a", "b"]), tmp_path, "folders")
        return make_gray_image()

    catalog = make_classification_catalog(["cat", "dog"])
    catalog.splits["train"][1] = replace(catalog.splits["train"][1], pixels=start_second_export)
    write_dataset(catalog, tmp_path, "folders")
    assert read_dataset(tmp_path).class_names == ["cat", "dog"]


def read_synthetic_flags(*arguments, **keywords):
    return sorted(record.is_synthetic for record in read_dataset(*arguments, **keywords).splits["train"])


@pytest.mark.parametrize("format", DETECTION_FORMATS)
def test_synthetic_images_stay_synthetic(mixed_catalog, tmp_path, format):
    write_dataset(mixed_catalog[0], out := tmp_path / "out", format, mixed_catalog[1])
    train = {"coco": "annotations/instances_train.json", "yolo": "labels/train", "voc": "ImageSets/Main/train.txt"}
    assert (
        read_synthetic_flags(out)
        == read_synthetic_flags(tmp_path, annotations={"train": out / train[format]})
        == [False, True]
    )
    (out / "synth_origins.csv").unlink()
    assert read_synthetic_flags(out) == [False, True]
    for other in DETECTION_FORMATS:
        write_dataset(read_dataset(out), tmp_path / other, other)
        assert read_synthetic_flags(tmp_path / other) == [False, True]
        assert (tmp_path / other / "synth_origins.csv").read_text().count("synthetic") == 1


def test_splits_exclude_exported_synthetic_images(scenes):
    create_noise_data(scenes).export("export")
    splits = SyntheticCocoDataModule("export", annotations={"train": "annotations/instances_train.json"}).splits
    assert len(splits["val"]) > 0
    assert {record.file.name for records in splits.values() for record in records} == {
        file.name for file in (scenes / "train").iterdir()
    }


def test_synthetic_images_are_identified_after_copying_and_renaming(tmp_path):
    catalog = make_classification_catalog(["cat", "dog"])
    real = catalog.splits["train"][0]
    catalog.splits["train"].append(synthetic := replace(real))
    write_dataset(catalog, out := tmp_path / "out", "folders", {synthetic: real})
    copy = shutil.copytree(out / "train", tmp_path / "copy")
    assert (
        read_synthetic_flags(copy)
        == read_synthetic_flags(out / "train")
        == read_synthetic_flags(tmp_path, images={"train": "out/train"})
        == [False, False, True]
    )
    (copy / "cat/0_synth.png").rename(copy / "cat/renamed.png")
    make_gray_image().save(copy / "dog/moog_synth.png")
    assert [r.file.name for r in read_dataset(copy).splits["train"] if r.is_synthetic] == ["renamed.png"]
    make_gray_image().save(out / "train/cat/0_synth.png")  # removes the comment, so only the table identifies it
    assert read_synthetic_flags(out / "train") == [False, False, True]


def test_reader_skips_an_export_inside_the_data_set(write_files, build_coco, get_boxes):
    catalog = read_dataset(root := write_files({"c.json": build_coco("a.jpg"), "a.jpg": None}))
    write_dataset(catalog, root / "export", "yolo")
    assert get_boxes(read_dataset(root)) == get_boxes(catalog)


def test_format_must_match_the_task(mixed_catalog, tmp_path):
    with pytest.raises(DataError, match=r"format=.folders. is not valid .* coco, yolo, voc"):
        write_dataset(mixed_catalog[0], tmp_path / "out", "folders")


@pytest.mark.parametrize("format", [*DETECTION_FORMATS, "folders"])
def test_excluded_images_form_a_nested_data_set_that_readers_skip(mixed_catalog, get_boxes, tmp_path, format):
    catalog = make_classification_catalog(["cat", "dog"]) if format == "folders" else mixed_catalog[0]
    excluded = [replace(record, file=Path("gap.png"), pixels=make_gray_image) for record in catalog.splits["train"]]
    with pytest.warns(UserWarning, match=r"2 images, such as gap\.png, are left out"):
        write_dataset(catalog, tmp_path / "out", format, excluded=excluded)
    write_dataset(catalog, tmp_path / "plain", format)
    assert get_boxes(read_dataset(tmp_path / "out")) == get_boxes(read_dataset(tmp_path / "plain"))
    actual = read_dataset(tmp_path / "out/excluded").splits["train"]
    assert [record.label for record in actual] == [record.label for record in excluded]
    assert np.allclose([record.boxes for record in actual], [record.boxes for record in excluded], atol=1e-3)


@pytest.mark.parametrize("format", ["yolo", "voc"])
def test_omitted_captions_are_reported(mixed_catalog, tmp_path, caplog, format):
    record = replace(mixed_catalog[0].splits["val"][0], caption="A dog.")
    write_dataset(replace(mixed_catalog[0], splits={"train": [record]}), tmp_path / "out", format)
    assert "cannot store captions, so 1 were omitted" in caplog.text
    assert ("no example of the classes ['cat']" in caplog.text) == (format == "voc")


def test_split_without_a_class_directory_is_reported(tmp_path, caplog):
    catalog = make_classification_catalog(["cat", "dog"])
    catalog.splits["val"] = [replace(catalog.splits["train"][1])]
    write_dataset(catalog, tmp_path / "out", "folders")
    assert "The val split has no example of the classes ['cat']" in caplog.text


def test_coco_rejects_repeated_image_ids(mixed_catalog, tmp_path):
    records = [replace(record, image_id=0) for record in mixed_catalog[0].splits["train"]]
    with pytest.raises(DataError, match="repeated `image_id`"):
        write_dataset(replace(mixed_catalog[0], splits={"train": records}), tmp_path / "out", "coco")


@pytest.mark.parametrize("url", ["memory://team/out", Path("memory://team/out")])
def test_output_paths_reject_urls(scenes, url):
    data = create_noise_data(scenes)
    for write_output in [
        partial(data.export, url),
        partial(data.pilot, picture=url),
        partial(write_report, data, url),
        partial(write_report, data, csv=url),
        partial(LogSamples, folder=url),
        partial(miniature.write_scenes, url),
        partial(miniature.write_classes, url),
    ]:
        with pytest.raises(SettingError, match="is a URL"):
            write_output()
    assert not Path("memory:").exists()
    assert data.generator.loads == 0


def test_log_samples_writes_to_a_remote_log_directory(scenes):
    fit(create_noise_data(scenes), max_epochs=1, callbacks=[LogSamples()], default_root_dir="memory://logs")
    assert not Path("memory:").exists()
    assert get_filesystem("memory://logs").cat("memory://logs/synth_samples/epoch_0.png").startswith(b"\x89PNG")


@pytest.mark.parametrize("format", DETECTION_FORMATS)
def test_export_keeps_the_video_frames_between_the_splits(write_files, build_coco, format):
    names = [f"{index:04}.jpg" for index in range(60)]
    root = write_files({"train.json": build_coco(*names)})
    texture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (6, 24, 3), np.uint8)).resize((200, 50))
    for index, name in enumerate(names):  # a camera that pans by a pixel per frame
        texture.crop((index, 0, index + 100, 50)).save(root / name, quality=95)
    data = SyntheticCocoDataModule(root, expansion=1)
    with pytest.warns(UserWarning, match="are left out of every split"):
        data.export("out", format)
    splits, excluded = read_dataset("out").splits, read_dataset("out/excluded").splits["train"]
    for split in ("train", "val"):
        assert sorted(record.file.name for record in splits[split]) == sorted(r.file.name for r in data.splits[split])
    records = [*splits["train"], *splits["val"], *excluded]
    assert sorted(record.file.name for record in records) == names
    assert {len(record.boxes) for record in records} == {1}


def test_export_keeps_training_duplicates_of_validation_images_but_not_unselected_images(boots):
    original = min((boots / "val").glob("*/*.png"))
    shutil.copy(original, boots / "train" / original.parent.name / "duplicate.png")
    with pytest.warns(UserWarning, match=r"1 images, such as .*duplicate\.png"):
        BOBFewShotDataModule(boots, shots=1, images_per_class=0).export("out")
    assert [file.name for file in Path("out/excluded").rglob("*.png")] == ["duplicate.png"]
    catalog = read_dataset("out")
    assert len(catalog.splits["train"]) == len(catalog.class_names)
