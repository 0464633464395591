"""Argument parsers that raise a one-line `SettingError` for invalid arguments."""

import re
from argparse import Action
from collections.abc import Callable
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, DefaultHelpFormatter, Namespace, set_parsing_settings

from lightning_synth.errors import SettingError

# A `class_path` in a value of type `Any`, such as `model_options`, stays a dict. The alternative is deprecated.
set_parsing_settings(instantiate_subclass_spec_in_any=False)

JSON_HELP = "Print one JSON object."

# The lines that jsonargparse prints for each type of a union that a value did not match.
_UNION_MISMATCH_LINE = re.compile(
    r"Does not validate|Subtypes:|Errors:|NoneType|Given value type|NestedArg|Problem with given class"
)
_HINTS = {
    r"required: (num_classes|num_labels|class_names)": "Give it, or let it default to None to take it from the data.",
    r'(?s)key "data".*not accepted': "`lightning-synth fit --data.help CLASS` lists a DataModule's arguments.",
}


class _Formatter(DefaultHelpFormatter):
    def _get_help_string(self, action: Action) -> str:
        """Omit the known subclasses of torch's classes, which take a hundred lines for a Dataset."""
        return re.sub(r", known subclasses: torch\.[^)]*", "", super()._get_help_string(action))


class Parser(ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("formatter_class", _Formatter)
        super().__init__(*args, **options)

    def get_defaults(self, *args: Any, **options: Any) -> Namespace:
        """Omit the default classes' arguments, which would otherwise apply to the classes that a config names."""
        defaults = super().get_defaults(*args, **options)
        for key in ("data", "model"):
            if isinstance(default := defaults.get(key), Namespace) and "class_path" in default:
                defaults[key] = Namespace(class_path=default.class_path)
        return defaults

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # jsonargparse is trying one of several types
            super().error(message, ex)
        lines = (line.strip(" -.") for line in message.splitlines() if not _UNION_MISMATCH_LINE.search(line))
        command = self.prog.replace(" [options]", "")
        hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, message)), "")
        raise SettingError(f"{' '.join(dict.fromkeys(lines))}. {hint or f'See `{command} --help`.'}")


def create_parser(function: Callable[..., Any], command: str, **options: Any) -> Parser:
    """Create a parser for the parameters of `function`, with its docstring as the help."""
    summary = (function.__doc__ or "").partition("\n")[0]
    parser = Parser(prog=f"lightning-synth {command}", description=summary)
    parser.add_function_arguments(function, **options)
    return parser


def add_switch(parser: ArgumentParser, name: str, help: str) -> None:
    parser.add_argument(f"--{name}", action="store_true", help=help)
