import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageChops
from support import Noise, create_noise_data, list_pool_images

from lightning_synth import BOBFewShotDataModule, PipelineGenerator, Sample, miniature
from lightning_synth.data.masks import encode_mask
from lightning_synth.recon import Checked

MARKUP = '"><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7*7 }} & 猫'


class Scripted(Noise):
    """Generates whatever `make_sample(record, noise)` returns."""

    def __init__(self, make_sample):
        super().__init__()
        self.make_sample = make_sample

    def generate_sample(self, request):
        return self.make_sample(request.source.record, super().generate_sample(request).image)


def generate_pool(data):
    data.generate()
    return data


def generate_with_notes(root, notes):
    return generate_pool(create_noise_data(root, Scripted(lambda record, noise: Sample(noise, notes))))


def test_recon_page_agrees_with_the_records(scenes, open_report, feature_model_directory):
    data = generate_pool(
        create_noise_data(scenes, miniature.recon(num_inference_steps=2, rectify_at=[0.5]), expansion=2)
    )
    train = {record.file.name: record for record in data.splits["train"]}
    state_counts, copied = Counter(), {}
    for image in list_pool_images():
        stored = json.loads(image.with_suffix(".json").read_text())
        states = stored["notes"]["objects"]
        state_counts.update(
            zip((data.class_names[label] for label in train[stored["source"]].labels), states, strict=True)
        )
        copied[stored["source"]] = states.count("copied") / len(states)

    report = open_report(data, feature_model=feature_model_directory)

    rows = report.get_rows("#classes")
    assert {name for name, _ in state_counts} == {row[0] for row in rows}
    for name, *counts, _ in rows:
        confirmed_count, copied_count = state_counts[name, "confirmed"], state_counts[name, "copied"]
        assert list(map(int, counts)) == [
            confirmed_count + copied_count,
            confirmed_count + copied_count,
            confirmed_count,
            copied_count,
        ]
    order = [copied[name] for name in report.get_texts("#worst h3")]
    assert order == sorted(copied.values(), reverse=True)
    assert order[0] > order[-1]
    assert len(report.get_texts(".variant .box")) == len(report.get_texts(".source .box")) == state_counts.total()
    assert all(prompt.startswith("An image with") for prompt in report.get_texts(".variant q"))
    assert "tiny-dino" in report.get_text("#sampled")
    assert np.isfinite([float(report.get_text("#fid")), float(report.get_text("#kid"))]).all()
    assert set(report.map_nodes("img", "node.naturalWidth")) == {64}
    requests = {event["request"]["url"] for event in report.get_events("Network.requestWillBeSent")}
    assert {url for url in requests if not url.startswith("data:")} == {Path("report.html").resolve().as_uri()}
    assert report.get_events("Log.entryAdded") == []


@pytest.mark.parametrize("checked", [False, True])
def test_upstream_pipeline_shows_agreement_only_if_checked(scenes, open_report, checked):
    generator = PipelineGenerator(miniature.MODEL, num_inference_steps=4)
    generator = Checked(generator, miniature.judge(), None) if checked else generator
    report = open_report(generate_pool(create_noise_data(scenes, generator, expansion=2, train_fraction=0.25)))

    assert report.get_texts(".variant .status") == ["Kept"] * 3
    assert len(report.get_texts("#agreement")) == checked
    assert len(report.get_texts(".variant .box.confirmed, .variant .box.copied")) == checked * len(
        report.get_texts(".source .box")
    )


def test_overlays_match_the_notes_and_can_be_hidden(scenes, open_report):
    cells = np.zeros((4, 8), bool)
    cells[:1, 4:] = True
    notes = {"rectified": encode_mask(cells), "rectified_share": 0.125, "copied_boxes": [[0, 32, 16, 64]]}
    data = generate_with_notes(scenes, notes | {"copied_share": 0.125})
    report, selector = open_report(data), ".variant .thumbnail"

    (record,) = (record for record in data.splits["train"] if record.file.name == report.get_texts("#worst h3")[0])
    outer, box = report.scroll_to(selector), report.scroll_to(".variant .box")
    assert box["width"] / outer["width"] * 64 == pytest.approx(record.boxes[0, 2] - record.boxes[0, 0], abs=0.5)
    report.click("#show-boxes")
    for toggle, corners in {"#show-rectified": [0.5, 0, 1, 0.25], "#show-copied": [0, 0.5, 0.25, 1]}.items():
        before = report.take_screenshot(selector)
        report.click(toggle)
        changed = ImageChops.difference(before, report.take_screenshot(selector)).getbbox()
        assert np.divide(changed, before.width) == pytest.approx(corners, abs=0.02)
    report.click(selector)
    assert report.scroll_to(selector)["width"] > 2 * outer["width"]


def test_names_captions_and_reasons_stay_text(scenes, open_report):
    path = scenes / "annotations" / "instances_train.json"
    coco, file_name = json.loads(path.read_text()), "<img src=x onerror=alert(1)>.png"
    for category in coco["categories"]:
        category["name"] = f"{MARKUP}{category['id']}"
    (scenes / "train" / coco["images"][0]["file_name"]).rename(scenes / "train" / file_name)
    coco["images"][0]["file_name"], failing_name = file_name, coco["images"][1]["file_name"]
    path.write_text(json.dumps(coco))

    def make_sample(record, noise):
        notes = {"prompt": MARKUP, "mood": MARKUP, "odd": "\udcff", "copy_causes": [None]}
        return Sample(noise, notes, MARKUP if record.file.name == failing_name else None)

    report = open_report(generate_pool(create_noise_data(scenes, Scripted(make_sample))))

    assert report.get_texts("script, [onerror]") == []
    assert all(name.startswith(MARKUP) for name in report.get_texts("#classes tbody th, .box"))
    assert set(report.get_texts(".variant q")) == {MARKUP}
    assert f"mood: {MARKUP}" in report.get_texts(".variant .aside")
    assert not any("copy_causes" in text for text in report.get_texts(".variant .aside"))
    assert file_name in report.get_texts("#worst h3")
    assert report.get_rows("#failures") == [[MARKUP, "2", f"{failing_name}, variant 0\n{failing_name}, variant 1"]]
    assert report.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize(
    "notes",
    [
        {},
        {"prompt": 3, "objects": [{}], "copied_boxes": "all", "copied_share": 7, "rectified": True},
        {"objects": 2, "copied_boxes": [[1]], "rectified_share": np.nan, "rectified": {"size": [8, 8], "counts": "!"}},
    ],
)
def test_without_usable_notes_the_farthest_from_its_source_comes_first(scenes, open_report, notes):
    outlier_name = "miniature_train_00005.png"

    def make_sample(record, noise):
        return Sample(noise if record.file.name == outlier_name else record.load(), notes)

    report = open_report(generate_pool(create_noise_data(scenes, Scripted(make_sample))))

    assert report.get_texts("#worst h3")[0] == outlier_name
    assert report.get_texts(".distance")[2:] == ["0.000"] * 22
    assert report.get_text("#duplicates") == "11"
    assert report.get_texts("#agreement, #fid, .thumbnail i") == []
    assert "are omitted" in report.get_text("#realism")


def test_classification_finds_the_class_that_is_generated_as_another(tmp_path, open_report):
    colors = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}
    rng = np.random.default_rng(0)
    for name, color in colors.items():
        (tmp_path / name).mkdir()
        for shot in range(3):
            Image.fromarray(np.uint8(color + rng.integers(40, size=(16, 16, 3)))).save(tmp_path / name / f"{shot}.png")

    def make_sample(record, noise):
        name = record.file.parent.name.replace("green", "red")
        return Sample(Image.blend(Image.new("RGB", noise.size, colors[name]), noise, 0.1))

    report = open_report(
        generate_pool(BOBFewShotDataModule(tmp_path, Scripted(make_sample), images_per_class=4, val_fraction=0))
    )

    assert report.get_texts("#worst h3")[0] == "green"
    assert report.get_texts(".warning") == ["Nearer to red"] * 4
    assert report.get_rows("#classes")[:2] == [
        ["green", "3", "4", "0", "4", "0.0%"],
        ["blue", "3", "4", "4", "0", "100.0%"],
    ]
    assert "66.7%nearest to their own class (real shots: 100.0%)" in report.get_texts(".tile")


def test_a_large_pool_is_sampled_and_the_page_says_so(scenes, open_report):
    data, measured_images = create_noise_data(scenes), []
    data.generate(variants=8)

    def get_corner_pixel(images):
        measured_images.extend(images)
        return np.array([image.getpixel((0, 0)) for image in images])

    report = open_report(data, feature_model=get_corner_pixel, feature_images=10, sources=2)

    assert report.get_text("#samples") == "96"
    assert "get_corner_pixel features of 10 of the 96 synthetic images" in report.get_text("#sampled")
    assert len(measured_images) == 15
    assert (len(report.get_texts("#worst .card")), len(report.get_texts("#random .card"))) == (2, 1)
    assert len(report.get_texts("#random .variant")) == 5


def test_missing_corrupt_and_outdated_samples_are_counted(scenes, open_report):
    generate_pool(create_noise_data(scenes))
    path = scenes / "annotations" / "instances_train.json"
    coco = json.loads(path.read_text())
    coco["annotations"][0]["bbox"][2] -= 1
    path.write_text(json.dumps(coco))
    old_files, data = set(list_pool_images()), generate_pool(create_noise_data(scenes))
    truncated_file, missing_file = set(list_pool_images()) - old_files
    truncated_file.write_bytes(b"")
    missing_file.with_suffix(".json").unlink()

    report = open_report(data)

    assert [report.get_text(f"#{name}") for name in ("samples", "missing", "corrupt", "outdated")] == [
        "22",
        "1",
        "1",
        "2",
    ]
