import json
import logging
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import pytest
import torch
import yaml
from lightning.pytorch import Callback

from lightning_synth.cli.parsing import Parser

SHORT = ("--trainer.limit_train_batches=1", "--trainer.limit_val_batches=1")


class WarnOnTrainStart(Callback):
    def on_train_start(self, *_):
        warnings.warn("A user warning", stacklevel=2)


@pytest.fixture
def lightning_log(caplog, monkeypatch):
    """`caplog`, attached to Lightning's logger."""
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    return caplog


def test_last_is_newest_checkpoint_of_same_model_and_data(cli, config, get_cli_error, lightning_log):
    def get_restored_versions(command, *args):
        lightning_log.clear()
        cli(command, config, *SHORT, "--ckpt_path=last", *args)
        paths = {line.rpartition(" at ")[2] for line in lightning_log.messages if line.startswith("Restoring states")}
        return [Path(path).parents[1].name for path in paths]

    assert "No run in" in get_cli_error("validate", config, "--ckpt_path=last")
    assert get_restored_versions("fit", "--trainer.max_epochs=1") == []
    assert get_restored_versions("fit", "--trainer.max_epochs=1", "--data.expansion=1") == []
    assert get_restored_versions("fit") == ["version_0"]
    (second,) = Path("lightning_logs/version_2").rglob("epoch=1*.ckpt")
    assert get_restored_versions("fit", "--trainer.max_epochs=3", f"--ckpt_path={second}") == ["version_2"]
    assert get_restored_versions("validate") == ["version_3"]

    custom_dirpath = ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.dirpath=custom/checkpoints"]
    assert (
        get_restored_versions("fit", *custom_dirpath, "--trainer.callbacks.save_last=true", "--trainer.max_epochs=1")
        == []
    )
    assert get_restored_versions("fit", *custom_dirpath, "--trainer.callbacks.save_last=true") == ["custom"]


class StopAtStepThree(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= 3


def configure_callback(class_path, **init_args):
    return f"--trainer.callbacks+={json.dumps({'class_path': class_path, 'init_args': init_args})}"


THREE_STEPS = ["--trainer.max_steps=3"]
RARE_VALIDATION = "--trainer.check_val_every_n_epoch=35"
BEST_ONLY = {"monitor": "epoch", "mode": "min"}  # the first epoch is always the best


@pytest.mark.parametrize(
    ("args", "file_name", "file_count"),
    [
        (THREE_STEPS, "epoch=1-step=3.ckpt", 1),
        ([*THREE_STEPS, RARE_VALIDATION], "epoch=1-step=3.ckpt", 1),
        ([*THREE_STEPS, RARE_VALIDATION, "--trainer.logger=false"], "epoch=1-step=3.ckpt", 1),
        ([configure_callback(f"{__name__}.StopAtStepThree"), RARE_VALIDATION], "epoch=1-step=3.ckpt", 1),
        (["--trainer.max_time={microseconds: 1}", RARE_VALIDATION], "epoch=0-step=1.ckpt", 1),
        ([*THREE_STEPS, configure_callback("ModelCheckpoint", **BEST_ONLY)], "last.ckpt", 2),
        ([*THREE_STEPS, configure_callback("ModelCheckpoint", **BEST_ONLY, save_last=True)], "last.ckpt", 2),
        (
            [*THREE_STEPS, configure_callback("ModelCheckpoint", dirpath="out", filename="a", every_n_train_steps=2)],
            "a.ckpt",
            1,
        ),
    ],
    ids=["max_steps", "rare_validation", "no_logger", "early_stop", "max_time", "monitor", "save_last", "dirpath"],
)
def test_fit_saves_and_scores_final_weights(cli, config, lightning_log, args, file_name, file_count):
    args = [config, "--data.expansion=1", "--data.batch_size=6", *args]
    output = cli("fit", *args)
    step, path = re.search(r"The final weights \(step (\d+)\) are in (.+)", output).groups()
    assert torch.load(path)["global_step"] == int(step) == (1 if "step=1" in file_name else 3)
    assert (Path(path).name, len(list(Path().rglob("*.ckpt")))) == (file_name, file_count)
    scores = output.partition(path)[2]
    assert "val_map" in scores
    assert cli("validate", *args, "--ckpt_path=last").strip() == scores.strip()
    assert Path(re.findall("Restoring states .* at (.+)", lightning_log.text)[-1]).samefile(path)


def test_fit_without_validation_images_saves_final_weights(cli, config, scenes):
    (scenes / "annotations/instances_val.json").unlink()
    shutil.rmtree(scenes / "val")
    output = cli("fit", config, "--data.expansion=1", "--data.val_fraction=0", *THREE_STEPS, RARE_VALIDATION)
    (path,) = Path.cwd().rglob("*step=3.ckpt")
    assert output.strip().endswith(str(path))


def test_fit_with_checkpointing_disabled_reports_it_and_scores(cli, config):
    output = cli("fit", config, *SHORT, "--trainer.enable_checkpointing=false", RARE_VALIDATION)
    assert "not saved" in output
    assert "val_map" in output
    assert not list(Path().rglob("*.ckpt"))


def test_resuming_from_final_checkpoint_trains_only_remaining_steps(cli, config):
    args = ["fit", config, "--data.expansion=1", "--data.batch_size=6", "--trainer.max_epochs=3", "--ckpt_path=last"]
    cli(*args, "--trainer.max_steps=2", RARE_VALIDATION)
    assert "version_1/checkpoints/epoch=2-step=6.ckpt" in cli(*args, RARE_VALIDATION)
    assert "version_1/checkpoints/epoch=2-step=6.ckpt" in cli(*args)


@pytest.mark.slow
def test_fit_on_two_ranks_saves_and_scores_final_weights_once(config):
    command = [sys.executable, "-m", "lightning_synth", "fit", config, "--data.expansion=1", "--trainer.devices=2"]
    result = subprocess.run([*command, "--trainer.max_steps=2", RARE_VALIDATION], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (path,) = Path.cwd().rglob("*step=2.ckpt")
    assert (result.stdout.count(str(path)), result.stdout.count("val_map_50")) == (1, 1)


def test_class_path_in_untyped_value_is_not_instantiated():
    parser, value = Parser(), {"option": {"class_path": "torch.nn.Identity"}}
    parser.add_argument("--options", type=dict[str, Any])
    assert parser.instantiate(parser.parse_args([f"--options={json.dumps(value)}"])).options == value


def test_fit_shows_user_warnings_and_no_tips(cli, config, lightning_log, monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED")
    with warnings.catch_warnings(record=True) as output:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("always", FutureWarning)
        warnings.filterwarnings(
            "ignore", "The 'train_dataloader' does not have many workers"
        )  # shown on hosts with many cores
        cli("fit", config, *SHORT, "--trainer.max_epochs=1", f"--trainer.callbacks+={__name__}.WarnOnTrainStart")
    assert [str(warning.message) for warning in output if warning.category is not DeprecationWarning] == [
        "A user warning"
    ]
    assert "GPU available" in lightning_log.text
    assert "Tip" not in lightning_log.text
    assert not logging.getLogger("lightning.pytorch.utilities.rank_zero").filters


def test_redirected_output_shows_each_epoch(cli, config):
    output = cli("fit", config, *SHORT, "--trainer.enable_progress_bar=null")
    assert output.index("Epoch 0: 100%") < output.index("Epoch 1: 100%")
    cli("fit", config, *SHORT, "--trainer.enable_progress_bar=true", "--trainer.callbacks=TQDMProgressBar")


@pytest.fixture
def print_data_config(cli, capsys):
    def run(*args):
        with pytest.raises(SystemExit, match="0"):
            cli("fit", *args, "--print_config")
        return yaml.safe_load(capsys.readouterr().out)["data"]["init_args"]

    return run


@pytest.mark.parametrize(
    ("parameter", "class_path", "name", "model"),
    [
        ("generator", "ReCon", "detector", "lightning_synth.miniature.Detector"),
        ("generator", "ReCon", "segmenter", "lightning_synth.miniature.Segmenter"),
        ("generator", "ReCon", "backbone", "lightning_synth.ControlNet"),
        ("generator", "BOB", "captioner", "lightning_synth.miniature.Captioner"),
        ("generator", "miniature.recon", "segmenter", "lightning_synth.miniature.Segmenter"),
        ("paste", "Paste", "segmenter", "lightning_synth.miniature.Segmenter"),
    ],
)
def test_saved_config_keeps_model_class(print_data_config, parameter, class_path, name, model):
    settings = {"class_path": f"lightning_synth.{class_path}", "init_args": {name: {"class_path": model}}}
    saved = print_data_config(f"--data.{parameter}={json.dumps(settings)}")[parameter]["init_args"][name]
    assert saved["class_path"].rpartition(".")[2] == model.rpartition(".")[2]


@pytest.mark.parametrize(
    ("argument", "expected_class"),
    [("null", "Paste"), ("true", "Paste"), ("{max_objects: 2}", "Paste"), ("lightning_synth.miniature.paste", "paste")],
)
def test_setting_paste_argument_keeps_its_class(print_data_config, argument, expected_class):
    saved = print_data_config(f"--data.paste={argument}", "--data.paste.new_objects=3")["paste"]
    assert (saved["class_path"].rpartition(".")[2], saved["init_args"]["new_objects"]) == (expected_class, 3)
