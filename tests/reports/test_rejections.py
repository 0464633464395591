"""Kept and rejected samples, on the page and in the CSV file."""

import csv
import json
from pathlib import Path

import pytest
from shapes import create_disc_paste, write_shapes
from support import Noise, create_noise_data, edit_coco, list_pool_images, read_directory

from lightning_synth import BOBFewShotDataModule, Sample, SynthError
from lightning_synth.generation import Filter
from lightning_synth.reports import write_report


class Scored(Noise):
    def __init__(self, **notes):
        super().__init__()
        self.notes = notes

    def generate_sample(self, request):
        return Sample(super().generate_sample(request).image, {"score": request.seed % 10 - 5, **self.notes})


def read_csv_rows(data, **options):
    write_report(data, csv="scores.csv", feature_model=None, **options)
    with Path("scores.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_figures_cover_kept_samples_and_rejected_ones_are_listed_separately(scenes, open_report):
    data = create_noise_data(scenes, Scored(), keep=lambda sample: sample.notes["score"] > -3)
    data.generate()
    scores = {
        file.name: json.loads(file.with_suffix(".json").read_text())["notes"]["score"] for file in list_pool_images()
    }
    low_scoring = {name for name, score in scores.items() if score <= -3}
    data.reject([rejected_name := open_report(data).get_texts("#worst .file")[0]])
    before, report = read_directory("synth_pool"), open_report(data)

    assert [report.get_text(f"#{name}") for name in ("samples", "rejections", "missing")] == [
        "23",
        str(len(low_scoring) + 1),
        "1",
    ]
    assert set(report.get_texts("#worst .file, #random .file")) == scores.keys() - low_scoring - {rejected_name}
    assert set(report.get_texts("#worst .status")) == {"Kept"}
    statuses = dict(zip(report.get_texts("#rejected .card .file"), report.get_texts("#rejected .status"), strict=True))
    assert statuses.pop(rejected_name) == "Rejected: rejected by hand"
    assert (statuses.keys(), set(statuses.values())) == (low_scoring, {"Rejected: `keep` rejected it"})
    assert report.get_rows("#rejected")[0] == ["rejected by hand", "1", rejected_name]

    csv_rows = {Path(row["file"]).name: row for row in read_csv_rows(data)}
    assert {name: int(row["score"]) for name, row in csv_rows.items()} == scores
    assert {name for name, row in csv_rows.items() if row["verdict"] == "rejected"} == low_scoring | {rejected_name}
    assert all((row["verdict"] == "kept") == (not row["reason"]) == bool(row["distance"]) for row in csv_rows.values())
    assert read_directory("synth_pool") == before

    data.reject([csv_rows[rejected_name]["file"]], undo=True)
    data.keep = None
    assert open_report(data).get_text("#samples") == str(len(scores))


def test_fully_rejected_pool_shows_the_reasons(scenes, open_report):
    create_noise_data(scenes).generate()
    report = open_report(create_noise_data(scenes, keep=lambda sample: False))
    assert len(report.get_texts("#rejected .card .file")) == 24
    assert "Every image" in report.get_text(".notice")


class ScoreFilter(Filter):
    def __init__(self, threshold):
        self.threshold, self.loads = threshold, 0

    def recipe(self):
        return {"least": self.threshold}

    def load(self, workspace):
        self.loads += 1

    def judge(self, samples):
        return [None if sample.notes["score"] > self.threshold else "<b>low</b>" for sample in samples]


def test_filter_is_loaded_only_for_a_new_threshold(scenes, open_report):
    create_noise_data(scenes, Scored(), keep=ScoreFilter(-4)).generate()
    for threshold, loads in [(-4, 0), (0, 1)]:
        csv_rows = read_csv_rows(data := create_noise_data(scenes, Scored(), keep=ScoreFilter(threshold)))
        assert all((row["verdict"] == "kept") == (int(row["score"]) > threshold) for row in csv_rows)
        assert data.keep.loads == loads
    assert open_report(data).get_rows("#rejected")[0][0] == "<b>low</b>"


def test_text_stays_text_in_a_spreadsheet(scenes, boots):
    def rename_first_image(coco):
        (scenes / "train" / coco["images"][0]["file_name"]).rename(scenes / "train/=1+1.png")
        coco["images"][0]["file_name"] = "=1+1.png"

    edit_coco(scenes, "train", rename_first_image)
    min((boots / "train").iterdir()).rename(boots / "train/=1+1")
    min((boots / "val").iterdir()).rename(boots / "val/=1+1")
    generator = Scored(**{"prompt": "@x;=2+2", "=3+3": -1.5, "verdict": "mine"})
    for data in (create_noise_data(scenes, generator), BOBFewShotDataModule(boots, generator, images_per_class=1)):
        data.generate()
        csv_rows = read_csv_rows(data)
        assert any(row["source"].startswith("'=1+1") for row in csv_rows)
        assert not any(cell.startswith("=") for row in csv_rows for cell in row.values())
        assert {(row["prompt"], row["'=3+3"], row["verdict"]) for row in csv_rows} == {("'@x;=2+2", "-1.5", "kept")}
        assert '"\'@x;=2+2"' in Path("scores.csv").read_text()


@pytest.mark.parametrize(("name", "cause"), [("labels.csv", "not an earlier"), ("report.html", "are both")])
def test_the_csv_replaces_no_other_file(scenes, name, cause):
    (data := create_noise_data(scenes)).generate()
    Path("labels.csv").write_text("file,label")
    with pytest.raises(SynthError, match=cause):
        write_report(data, csv=name, feature_model=None)
    assert (Path("labels.csv").read_text(), Path("report.html").exists()) == ("file,label", False)


def test_new_objects_can_be_rejected_by_their_displayed_names(tmp_path, open_report):
    (data := create_noise_data(write_shapes(tmp_path / "shapes"), expansion=1, paste=create_disc_paste(2))).generate()
    data.reject([rejected_name := open_report(data).get_texts("#pasting .file")[0]])
    assert open_report(data).get_texts("#pasting figcaption:has(.warning)") == [
        f"{rejected_name} Rejected: rejected by hand"
    ]
    assert [Path(row["file"]).name for row in read_csv_rows(data) if row["verdict"] == "rejected"] == [rejected_name]
