"""Running a command with the DataModule and the devices of a `fit` config."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from typing import Any

from jsonargparse import SUPPRESS
from lightning.fabric import Fabric

from lightning_synth.cli.parsing import Parser, add_switch, create_parser
from lightning_synth.cli.training import DEFAULT_DATA, convert_trainer_errors
from lightning_synth.generation import DistributedContext
from lightning_synth.generation.distributed import stop_on_sigterm

_FIT_KEYS = ("seed_everything", "trainer", "model", "optimizer", "lr_scheduler", "ckpt_path", "weights_only")

_DEVICE_KEYS = ("accelerator", "devices", "num_nodes")


def run_with_config(
    function: Callable[..., None], command: str, args: list[str], switches: Mapping[str, str] | None = None
) -> None:
    """Parse `args` and call `function`, which takes `data`. `switches` maps its boolean flags to their help."""
    parser = create_config_parser(function, command, switches or {})
    settings = parser.parse_args(args)
    for key in ("config", *_get_unused_keys(function)):
        settings.pop(key)
    function(**parser.instantiate(settings))


def create_config_parser(function: Callable[..., Any], command: str, switches: Mapping[str, str], *skip: str) -> Parser:
    """Create a parser for the config files of `fit`, and for the parameters of `function` except `skip`."""
    parser = create_parser(function, command, skip={*switches, *skip})
    parser.add_argument("-c", "--config", action="config", help="The YAML files that `fit` takes.")
    parser.set_defaults(data=DEFAULT_DATA)
    for name, help in switches.items():
        add_switch(parser, name, help)
    for key in _get_unused_keys(function):
        parser.add_argument(f"--{key}", type=dict | str | int | bool | None, help=SUPPRESS)
    return parser


def _get_unused_keys(function: Callable[..., Any]) -> list[str]:
    return [key for key in _FIT_KEYS if key not in signature(function).parameters]


@contextmanager
def launch_ranks(trainer: Mapping[str, Any] | None) -> Iterator[DistributedContext]:
    """Start the processes of the other ranks. In this context, SIGTERM to any rank stops all at a safe point."""
    with convert_trainer_errors():
        fabric = Fabric(**{name: value for name, value in (trainer or {}).items() if name in _DEVICE_KEYS})
    fabric.launch()
    with stop_on_sigterm(DistributedContext(fabric.global_rank, fabric.world_size, fabric.device)) as world:
        yield world
