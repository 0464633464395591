"""The `lightning-synth` command. Each subcommand is imported only when it runs."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from lightning_synth.errors import SynthError

_COMMANDS = {  # each command's module and its summary for `--help`
    "fit": ("training", "Train on real and synthetic images."),
    "validate": ("training", "Score a checkpoint on the validation split."),
    "test": ("training", "Score a checkpoint on the test split."),
    "predict": ("training", "Write a checkpoint's predictions."),
    "demo": ("comparison", "Run a method on the bundled miniature models, offline and on a CPU."),
    "inspect": ("inspection", "Summarize a dataset, and estimate the cost of generating for it."),
    "pilot": ("reporting", "Generate about 20 images, and estimate the run's cost and label quality."),
    "generate": ("generation", "Fill a config's pool without training, on any number of devices."),
    "caption": ("generation", "Write BOB's captions, to read and correct before the fine-tune."),
    "download": ("generation", "Download a config's models, for machines with no network."),
    "export": ("generation", "Write real and synthetic images as a dataset for any trainer."),
    "report": ("reporting", "Write a page that shows and measures a pool's samples."),
    "reject": ("maintenance", "Exclude the named samples from training, or undo that."),
    "compare": ("comparison", "Train a config with and without synthetic images, over several seeds."),
    "adapt": ("generation", "Fine-tune a LoRA on your training images, for ReCon to generate with."),
    "prune": ("maintenance", "List the pools in a directory, and delete the named ones."),
    "adopt": ("maintenance", "Reuse the pools that an earlier release made with your callables."),
}
_LISTING_COMMANDS = ("inspect", "prune")  # in other commands, a broken pipe may mean that a loader worker died


def main(args: Sequence[str] | None = None) -> None:
    """Run the command in `args`, by default `sys.argv[1:]`. A `SynthError` exits with one line and no traceback."""
    argv = list(sys.argv[1:] if args is None else args)
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: lightning-synth COMMAND [--help] ...\n")
        print("\n".join(f"  {name:10}{summary}" for name, (_, summary) in _COMMANDS.items()))
        return
    sys.path.append("")  # a config may name a module in the current directory, as under `python -m`
    try:
        if argv[0] not in _COMMANDS:
            raise SynthError(f"There is no command {argv[0]!r}. Choose one of: {', '.join(_COMMANDS)}.")
        import_module(f"{__name__}.{_COMMANDS[argv[0]][0]}").run(argv[0], argv[1:])
        sys.stdout.flush()
    except Exception as error:
        if (
            isinstance(error, BrokenPipeError) and argv[0] in _LISTING_COMMANDS
        ):  # the reader, such as `head`, has exited
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
            return
        if message := _get_user_message(error):
            sys.exit(f"lightning-synth: error: {message}")
        raise


def _get_user_message(error: BaseException | None) -> str | None:
    """Return the message of the `SynthError` that caused `error`, or None if there is none.

    jsonargparse wraps errors in its own, and an error from a loader worker has its traceback in the message.
    """
    while error and not isinstance(error, SynthError):
        error = error.__cause__
    if error is None:
        return None
    return " ".join(str(error).rpartition(f"{SynthError.__module__}.{type(error).__name__}: ")[2].split())
