import subprocess
import sys
from importlib.resources import files


def test_importing_every_public_name_prints_nothing():
    code = "from lightning_synth import *; from lightning_synth import callbacks, miniature, reports, tasks"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert process.stdout + process.stderr == ""


def test_the_package_is_marked_as_typed():
    assert (files("lightning_synth") / "py.typed").is_file()
