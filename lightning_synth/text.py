"""Inserts users' text into prompts and spreadsheets, so that it stays text."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from lightning_synth.errors import require


def fill_template(template: str, **values: str) -> str:
    """Replace each `{name}` or `[name]` in one pass, so that brackets inside the values stay text."""
    return re.sub(r"[{\[](\w+)[}\]]", lambda match: values.get(match[1], match[0]), template)


def normalize_class_name(name: str) -> str:
    """`001.Black_footed_Albatross` becomes "Black footed Albatross"; `737-500` and `3.5 inch` stay."""
    unnumbered = re.sub(r"^(\d+\.|0\d+[_-])(?=[^\W\d])", "", name)
    return " ".join(unnumbered.replace("_", " ").split()) or name


def escape_csv_cell(text: str) -> str:
    """Prefix `text` with a quote if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if re.match(r"[\t\r]|\s*[-=+@]", text) else text


def resolve_class_prompts(class_names: Sequence[str], class_prompts: Mapping[str, str] | None) -> list[str]:
    """Return each class's entry in `class_prompts`, or its name. Two classes must not normalize to one phrase."""
    names = [(class_prompts or {}).get(name, name) for name in class_names]
    repeated = [
        phrase for phrase, count in Counter(normalize_class_name(name).lower() for name in names).items() if count > 1
    ]
    require(not repeated, f"Several classes read as {repeated}. Distinguish them with `class_prompts`.")
    return names


def get_class_phrases(class_names: Sequence[str], class_prompts: Mapping[str, str] | None) -> list[str]:
    """Return the phrase that stands for each class in prompts."""
    return list(map(normalize_class_name, resolve_class_prompts(class_names, class_prompts)))
