import json
import re
import shutil
import subprocess
import sys
from inspect import signature
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch import LightningModule
from PIL import Image
from support import list_pool_images, read_directory

from lightning_synth.cli.training import SynthCLI
from lightning_synth.tasks import ClassificationTask

PROJECT = Path(__file__).parents[2]


def test_fit_then_validate_test_and_predict(cli, config, scenes):
    shutil.copytree(scenes / "val", scenes / "test")
    shutil.copy(scenes / "annotations/instances_val.json", scenes / "annotations/instances_test.json")
    cli("fit", config)
    (checkpoint,) = Path("lightning_logs").rglob("*.ckpt")
    saved = "--config=lightning_logs/version_0/config.yaml"
    assert "val_map" in cli("validate", saved, "--ckpt_path", checkpoint)
    assert "test_map" in cli("test", config, "--ckpt_path", checkpoint)
    cli("predict", config, "--ckpt_path", checkpoint)
    (predictions,) = Path("lightning_logs").rglob("predictions.json")
    assert [prediction["image_id"] for prediction in json.loads(predictions.read_text())] == [1, 2, 3, 4]
    cli("fit", saved, "--ckpt_path", checkpoint, "--trainer.max_epochs=3")
    assert list(Path("lightning_logs").rglob("epoch=2*.ckpt"))
    assert "Generated 0 images" in cli("generate", saved)


class DictPredictingModule(LightningModule):
    def predict_step(self, batch, batch_idx):
        return {"sides": np.array([image.shape[-1] for image in batch[0]])}


def test_dict_of_predictions_is_written_whole(cli, scenes):
    cli("predict", "--data.root", scenes, f"--model={__name__}.DictPredictingModule", "--trainer.accelerator=cpu")
    (predictions,) = Path("lightning_logs").rglob("predictions.json")
    assert json.loads(predictions.read_text()) == [{"sides": [64] * 4}]


def test_fit_runs_without_config_file(cli, scenes):
    cli(
        "fit", "--data.root", scenes, "--data.generator=support.Noise", "--model.model=tiny", "--trainer.fast_dev_run=1"
    )
    assert 0 < len(list_pool_images()) <= 8


def test_callback_configs_combine(cli, config):
    stack = [f"--config={path}" for path in sorted((PROJECT / "callbacks").glob("*.yaml"))]
    cli("fit", config, *stack, "--trainer.max_epochs=3", "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=logs")
    rows = list(Path("logs/lightning_logs/version_0/metrics.csv").read_text().splitlines())
    column = rows[0].split(",").index("synth/ratio")
    assert [float(cell) for row in rows[1:] if (cell := row.split(",")[column])] == [0.5, 0.25, 0]
    assert len(list_pool_images()) > 24
    assert len(list(Path("logs").rglob("synth_samples/epoch_*.png"))) == 3
    assert "Generated 0 images" in cli("generate", config, *stack)


def test_generate_fills_pool_for_read_only_training(cli, config):
    assert "Generated 36 images" in cli("generate", config, "--variants=3")
    before = read_directory("synth_pool")
    cli("fit", config, f"--config={PROJECT}/callbacks/refresh_pool.yaml", "--data.mode=read_only")
    assert read_directory("synth_pool") == before


def test_export_then_inspect(cli, config):
    cli("export", config, "--out=all", "--format=voc")
    cli("export", config, "--out=synthetic", "--format=yolo", "--synthetic_only")
    both, alone = (json.loads(cli("inspect", directory, "--json")) for directory in ("all", "synthetic"))
    assert (both["format"], both["splits"]["train"]["images"], both["splits"]["val"]["images"]) == ("voc", 36, 4)
    assert (alone["format"], list(alone["splits"])) == ("yolo", ["train"])
    assert 3 * alone["splits"]["train"]["boxes"] == 2 * both["splits"]["train"]["boxes"]


def test_inspect_prints_cost_without_importing_torch(scenes):
    script = f"""
import sys
from lightning_synth.cli import main
main(["inspect", {str(scenes)!r}, "--expansion", "3"])
assert "torch" not in sys.modules
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "Format: coco" in output
    assert "expansion=3: up to 24 images" in output


def test_prune_deletes_only_named_pools(cli, config, get_cli_error):
    cli("generate", config)
    cli("generate", config, "--data.generator.style=other", "--data.expansion=2")
    Path("synth_pool/mine").mkdir()
    sizes = {int(count): name for name, count in re.findall(r"(\S+) +(\d+) samples", cli("prune"))}
    assert (set(sizes), len(list_pool_images())) == ({24, 12}, 36)
    for name in ("mine", "..", "*"):
        assert "nothing was deleted" in get_cli_error("prune", "--delete", sizes[24], name)
    assert len(list_pool_images()) == 36
    cli("prune", "synth_pool", "--delete", sizes[24])
    assert len(list_pool_images()) == 12
    assert Path("synth_pool/mine").exists()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["fit", "--data.root=nowhere"], "nowhere"),
        (["generate", "--data.root=nowhere"], "nowhere"),
        (["fit", "--data.synthetic_ratio=1.5"], "`synthetic_ratio` is 1.5. Give a number that is from 0 to 1"),
        (["generate", "--data.synthetic_ratio=-1"], "`synthetic_ratio` is -1"),
        (["fit", "--data.expansion=many"], "expansion"),
        (["fit", "--data.expanson=3"], "expanson"),
        (["fit", "--config=absent.yaml"], "absent.yaml"),
        (["fit", "--ckpt_path=absent.ckpt"], "absent.ckpt"),
        (["fit", "--model.model=yolo"], "no detector 'yolo'"),
        (["test"], "test split has no images"),
        (["export"], "out"),
        (["export", "--out=out", "--format=folders"], "format='folders' is not valid"),
        (["generate", "--data.mode=online"], "stores nothing"),
        (["generate", "--trainer.accelerator=abacus"], "abacus"),
        (["fly"], "no command 'fly'"),
    ],
)
def test_invalid_argument_exits_with_one_line(get_cli_error, config, args, cause):
    assert cause in get_cli_error(args[0], config, *args[1:])


def test_corrupt_image_in_worker_exits_with_one_line(get_cli_error, config, scenes):
    broken = min((scenes / "val").iterdir())
    broken.write_bytes(b"not an image")
    assert get_cli_error("validate", config, "--data.num_workers=1").startswith(f"lightning-synth: error: {broken}")


@pytest.mark.parametrize("task", ["detection", "classification"])
def test_help_lists_commands_and_data_arguments(cli, task, capsys):
    class_name = {"detection": "SyntheticCocoDataModule", "classification": "BOBFewShotDataModule"}[task]
    assert "generate" in cli("--help")
    with pytest.raises(SystemExit) as exit_info:
        cli("fit", "--data.help", class_name)
    assert (exit_info.value.code, "--data.synthetic_ratio" in capsys.readouterr().out) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "arms"), [("detection", 3), ("classification", 2)])
def test_demo_prints_rising_scores_and_saves_preview(cli, task, arms):
    scores = list(map(float, re.findall(r"^  [a-zA-Z+ ]+ ([\d.]+)$", cli("demo", "--task", task), re.MULTILINE)))
    assert len(scores) == arms
    assert [15, *scores] == sorted({15, *scores})
    assert Image.open(f"demo/{task}.png").width > 1000
    assert "Generated 0 images" in cli("generate", f"--config={PROJECT}/examples/miniature_{task}.yaml")


def test_caption_writes_bank_without_fine_tuning(cli, get_cli_error, config, boots):
    cli(
        "caption",
        f"--config={PROJECT}/examples/miniature_classification.yaml",
        f"--data.root={boots}",
        "--data.shots=2",
    )
    (bank,) = Path("demo/synth_pool").glob("*/captions.json")
    assert len(json.loads(bank.read_text())) == 12
    assert not list(Path("demo/synth_pool").glob("lora-*"))
    assert "no use for captions" in get_cli_error("caption", config)


def test_download_builds_model_and_ignores_configured_devices(cli, get_cli_error, config):
    cluster = ["--trainer.accelerator=cuda", "--trainer.devices=8", "--trainer.num_nodes=2"]
    assert "are downloaded" in cli("download", config, *cluster)
    assert "no detector 'absent'" in get_cli_error("download", config, "--model.model=absent", *cluster)


def test_named_class_does_not_inherit_defaults_of_default_class(boots):
    args = ["--data=BOBFewShotDataModule", f"--data.root={boots}", "--model=ClassificationTask"]
    cli = SynthCLI([*args, "--model.model=tiny"], run=False)
    assert cli.datamodule.synthetic_ratio == 0.5
    assert cli.config.model.init_args.weight_decay == signature(ClassificationTask).parameters["weight_decay"].default
