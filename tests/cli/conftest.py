from pathlib import Path

import pytest
import yaml

from lightning_synth.cli import main


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its standard output."""

    def run(*args):
        capsys.readouterr()
        main([str(arg) for arg in args])
        return capsys.readouterr().out

    return run


@pytest.fixture
def get_cli_error(cli):
    """Runs a command that must fail, and returns its one-line error message."""

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            cli(*args)
        assert stop.value.code.startswith("lightning-synth: error: ")
        assert "\n" not in stop.value.code
        assert "Traceback" not in stop.value.code
        return stop.value.code

    return run


@pytest.fixture
def config(scenes):
    settings = {
        "trainer": {"accelerator": "cpu", "max_epochs": 2, "num_sanity_val_steps": 0, "enable_progress_bar": False},
        "model": {"class_path": "lightning_synth.tasks.DetectionTask", "init_args": {"model": "tiny"}},
        "data": {
            "class_path": "lightning_synth.SyntheticCocoDataModule",
            "init_args": {"root": str(scenes), "generator": {"class_path": "support.Noise"}, "expansion": 3},
        },
    }
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    return "--config=run.yaml"
