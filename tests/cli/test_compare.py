import csv
import re
import sys
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from support import Recorder, get_synthetic_hashes, hash_pixels, list_pool_images

from lightning_synth import BOBFewShotDataModule
from lightning_synth.cli import main
from lightning_synth.comparison.arms import get_default_arms
from lightning_synth.comparison.scores import Scores, estimate_chance_level
from lightning_synth.data import Record

EXAMPLES = Path(__file__).parents[2] / "examples"
QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false", "--trainer.accelerator=cpu"]


class Spy(Recorder):
    """Logs the synthetic fraction of its training samples as `val_map`, and records those samples."""

    training_runs = ()

    def on_validation_epoch_end(self):
        samples = [sample for epoch in self.epochs.values() for sample in epoch]
        Spy.training_runs += ((self.global_step, samples),)
        self.log("val_map", sum(is_synthetic for _, is_synthetic, _ in samples) / len(samples))


@pytest.fixture
def spy_args(config, monkeypatch):
    monkeypatch.setattr(Spy, "training_runs", ())
    monkeypatch.setattr("support.Spy", Spy, raising=False)
    settings = yaml.safe_load(Path("run.yaml").read_text()) | {"model": {"class_path": "support.Spy"}}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    return [config, *QUIET, "--data.batch_size=6"]


def read_result_rows():
    return list(csv.DictReader(Path("comparison/results.csv").open(encoding="utf-8-sig")))


def test_every_arm_trains_for_configured_step_count(cli, spy_args):
    output = cli("compare", *spy_args, "--seeds=2", "--data.train_transform=torchvision.transforms.v2.Identity")

    arms = ["real", "classic", "ours", "ours+classic"]
    assert [(row["arm"], row["seed"], row["steps"]) for row in read_result_rows()] == [
        (a, s, "12") for a in arms for s in "01"
    ]
    assert [steps for steps, _ in Spy.training_runs] == [12] * 8
    real, classic, mixed, both = (samples for _, samples in Spy.training_runs[:4])
    assert [len(get_synthetic_hashes(samples)) > 0 for samples in (real, classic, mixed, both)] == [
        False,
        False,
        True,
        True,
    ]
    assert len(set(classic)) > 2 * len(set(real))
    assert len(set(both)) > len(set(mixed))
    assert real != Spy.training_runs[4][1]  # another seed
    assert len(list_pool_images()) == 24
    assert "| ours         | 66.7" in output
    assert "Near chance, which is 0.0%: real, classic." in output
    assert Image.open("comparison/results.png").width > 500


def test_results_are_reused_only_for_same_settings_and_labels(cli, spy_args, scenes):
    def count_runs(*args):
        before = len(Spy.training_runs)
        cli("compare", *spy_args, "--arms", "real", "ours", "--steps=2", *args)
        return len(Spy.training_runs) - before

    assert [count_runs("--seeds=1"), count_runs("--seeds=2"), count_runs("--seeds=2")] == [2, 2, 0]
    assert count_runs("--seeds=2", "--redraw") == 1
    assert count_runs("--seeds=1", "--data.batch_size=3") == 2
    labels = scenes / "annotations/instances_val.json"
    labels.write_text(labels.read_text().replace('"iscrowd": 0', '"iscrowd": 1', 1))
    assert count_runs("--seeds=1") == 2


def test_arm_can_be_file_and_its_name_is_escaped(cli, spy_args):
    Path("=$x_$.yaml").write_text("data: {init_args: {expansion: 2}}")
    cli("compare", *spy_args, "--arms", "./=$x_$.yaml", "--seeds=1", "--steps=4")
    assert [(row["arm"], float(row["val_map"])) for row in read_result_rows()] == [("'=$x_$", 0.5)]


@pytest.mark.parametrize(
    ("task", "arms", "pools"),
    [
        ("detection", ["controlnet", "sdedit", "inpainting"], {"plaincontrolnet", "sdedit", "backgroundinpainting"}),
        ("classification", ["real", "classic", "datadream"], {"bob", "lora"}),
    ],
    ids=["controlnet-sdedit-inpainting", "datadream"],
)
def test_baselines_take_models_from_config(cli, scenes, boots, task, arms, pools):
    small = {
        "detection": [f"--data.root={scenes}", "--data.generator.num_inference_steps=2"],
        "classification": [f"--data.root={boots}", "--data.shots=1", "--data.generator.lora.max_steps=1"],
    }
    options = [f"--config={EXAMPLES}/miniature_{task}.yaml", "--data.pool_dir=pool", "--data.batch_size=4", *QUIET]
    cli("compare", *options, *small[task], "--seeds=1", "--steps=1", "--arms", *arms)
    assert [row["arm"] for row in read_result_rows()] == arms
    assert {path.name.split("-")[0] for path in Path("pool").glob("*-*")} == pools


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--arms", "real", "nothing"], "neither a file nor one of"),
        (["--arms", "real", "datadream"], "takes its models from a BOB"),
        (["--arms", "real", "real"], "same name"),
        (["--seeds=many"], "--seeds"),
        (["--trainer.max_epochs=-1"], "no end to training"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(get_cli_error, spy_args, args, message):
    assert message in get_cli_error("compare", *spy_args, *args)
    assert not Spy.training_runs


def test_unknown_metric_keeps_stored_result(cli, get_cli_error, spy_args):
    options = ["--arms", "real", "--seeds=1", "--steps=1"]
    assert "logged: val_map" in get_cli_error("compare", *spy_args, *options, "--metric=map")
    cli("compare", *spy_args, *options)
    assert len(Spy.training_runs) == 1


def test_insignificant_gap_is_marked_as_noise():
    scores = {"real": [0.20, 0.22, 0.21], "close": [0.19, 0.25, 0.22], "far": [0.30, 0.32, 0.31]}
    close, far = Scores("val_map", 9, scores).format_table().splitlines()[3:5]
    assert [cell.strip() for cell in close.split("|")[1:-1]] == ["close", "22.0", "3.0", "+1.0 (within the noise)"]
    assert [cell.strip() for cell in far.split("|")[1:-1]] == ["far", "31.0", "1.0", "+10.0"]


def test_only_paste_arms_paste_objects(cli, spy_args, monkeypatch):
    def count_pasted(self, batch, batch_idx):
        pasted[-1] += sum(int(target["is_pasted"].sum()) for target in batch[1] if "is_pasted" in target)

    pasted = []
    monkeypatch.setattr(Spy, "on_train_start", lambda self: pasted.append(0))
    monkeypatch.setattr(Spy, "on_train_batch_start", count_pasted)
    cli("compare", *spy_args, "--seeds=1", "--steps=4", "--data.paste=true")
    assert [row["arm"] for row in read_result_rows()] == ["real", "classic", "ours", "paste", "ours+paste"]
    assert [count > 0 for count in pasted] == [False, False, False, True, True]
    assert [float(row["val_map"]) > 0 for row in read_result_rows()] == [False, False, True, False, True]
    real, classic = (set(samples) for _, samples in Spy.training_runs[:2])
    assert len(real) < len(classic) == 24


def test_split_flag_scores_test_split(cli, get_cli_error, config, scenes):
    options = [config, *QUIET, "--arms", "real", "--seeds=1", "--steps=1", "--split=test"]
    assert "no test images" in get_cli_error("compare", *options)
    (scenes / "val").rename(scenes / "test")
    (scenes / "annotations/instances_val.json").rename(scenes / "annotations/instances_test.json")
    assert "on 4 images" in cli("compare", *options)
    assert "test_map" in read_result_rows()[0]


def test_editing_user_module_or_its_imports_invalidates_result(cli, config, monkeypatch):
    def get_score():
        for name in ("user_model", "user_helper"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        output = cli("compare", "--config=user.yaml", *QUIET, "--arms", "real", "--seeds=1", "--steps=1")
        return float(read_result_rows()[0]["val_map"]), "from an earlier run" in output

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    code = "from support import Recorder\nclass Model(Recorder):\n    def on_validation_epoch_end(self):\n"
    code += "        import user_helper\n        self.log('val_map', user_helper.SCORE * {})\n"
    Path("user_model.py").write_text(code.format(1))
    Path("user_helper.py").write_text("SCORE = 0.25")
    settings = yaml.safe_load(Path("run.yaml").read_text()) | {"model": {"class_path": "user_model.Model"}}
    Path("user.yaml").write_text(yaml.safe_dump(settings))
    assert [get_score(), get_score()] == [(0.25, False), (0.25, True)]
    Path("user_model.py").write_text(code.format(2))
    assert get_score() == (0.5, False)
    Path("user_helper.py").write_text("SCORE = 0.5")
    assert get_score() == (1, False)


def test_plan_lists_runs_steps_images_and_reused_results(cli, spy_args):
    def get_plan(*args):
        return cli("compare", *spy_args, "--arms", "real", "ours", "--steps=2", *args).partition("Run 1 of")[0]

    first = get_plan("--seeds=1")
    assert "2 runs, 4 steps in all." in first
    assert "To generate: 24 images for ours" in first
    second = get_plan("--seeds=2", "--redraw")
    assert "from an earlier run: real (seed 0); ours (seed 0)." in second
    assert "To train: 2 runs, 4 steps in all." in second
    assert "To generate: 24 images for ours" in second
    assert "Nothing is left" in get_plan("--seeds=2", "--redraw")


def is_unlisted(sample):
    return hash_pixels(torch.tensor(sample.image.getpixel((0, 0))))[0] not in Path("rejected.txt").read_text()


def test_changed_rejections_invalidate_result(cli, spy_args, monkeypatch):
    def is_retrained(*args):
        before = len(Spy.training_runs)
        cli("compare", *spy_args, "--data.keep=support.is_unlisted", "--arms", "ours", "--seeds=1", "--steps=1", *args)
        return len(Spy.training_runs) > before

    monkeypatch.setattr("support.is_unlisted", is_unlisted, raising=False)
    monkeypatch.setattr(is_unlisted, "__module__", "support")
    Path("rejected.txt").write_text("")
    assert [is_retrained(), is_retrained()] == [True, False]
    cli("reject", sample := list_pool_images()[0])
    assert is_retrained()
    cli("reject", "--undo", sample)
    assert not is_retrained()  # the first result, though the pool has grown
    Path("rejected.txt").write_text("0123")
    assert [is_retrained(), is_retrained()] == [True, False]


@pytest.mark.filterwarnings("ignore:Too few samples")
def test_read_only_result_is_invalidated_by_replacement_sample(cli, config, spy_args):
    cli("generate", config)
    cli("reject", list_pool_images()[0])
    for _ in range(2):
        cli("compare", *spy_args, "--data.mode=read_only", "--arms", "ours", "--seeds=1", "--steps=1")
        cli("generate", config)
    assert len(Spy.training_runs) == 2


@pytest.mark.parametrize(
    ("metric", "labels", "near", "far"),
    [
        ("val_accuracy", [*range(28)] * 20, 0.05, 0.21),
        ("val_accuracy", [0] * 90 + [1] * 10, 0.9, 0.97),
        ("val_mean_class_accuracy", [0] * 90 + [1] * 10, 0.52, 0.9),
        ("val_map", [None] * 9, 0.004, 0.1),
    ],
    ids=["balanced", "imbalanced", "by class", "detection"],
)
def test_arm_near_chance_is_reported(metric, labels, near, far):
    records = [Record(Path(), label=label) for label in labels]
    table = Scores(metric, 9, {"weak": [near], "strong": [far]}, estimate_chance_level(metric, records)).format_table()
    assert re.search(r"Near chance, which is [\d.]+%: weak\.", table)
    assert estimate_chance_level("val_loss", records) is None


def test_step_based_validation_runs_once_with_progress_bar(spy_args, capsys):
    by_steps = ["--trainer.check_val_every_n_epoch=null", "--trainer.val_check_interval=100"]
    main(
        ["compare", *spy_args, *by_steps, "--trainer.enable_progress_bar=true", "--arms=real", "--steps=3", "--seeds=1"]
    )
    assert [steps for steps, _ in Spy.training_runs] == [3]
    assert "Scoring" in capsys.readouterr().err


def test_default_arms_without_synthetic_images_omit_generators(boots):
    assert get_default_arms(BOBFewShotDataModule(boots, images_per_class=0)) == ["real", "classic"]
    assert "ours" in get_default_arms(BOBFewShotDataModule(boots, images_per_class=1))
