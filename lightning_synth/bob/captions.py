"""The caption bank, an editable file with each shot's background and pose, and the cleaning of captioner output."""

import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from lightning_synth.data import Record
from lightning_synth.errors import ModelError, PoolError
from lightning_synth.files import write_atomically
from lightning_synth.generation import Workspace
from lightning_synth.generation.micro_batching import MicroBatcher, is_out_of_memory
from lightning_synth.perception import Captioner
from lightning_synth.text import fill_template, normalize_class_name

# Captions are shared between classes, so a class name in one would leak that class into the images of the others.
_QUESTION = 'Describe the {field} of the {descriptor} in as few words as possible. Call it only "the {descriptor}".'
# A phrase that is empty after cleaning is replaced by the first of these that is not a class name.
_FALLBACKS = {
    "background": ("plain", "simple", "neutral", "ordinary", "nondescript", "unremarkable"),
    "pose": ("natural", "usual", "typical", "ordinary", "customary", "unremarkable"),
}
_MAX_IMAGE_SIDE = 768
_LOCK_TIMEOUT_SECONDS = 120

Entries = dict[str, Any]
"""Captions by image hash, so that edits still apply after the shots or the generator's settings change."""


class Caption(NamedTuple):
    background: str
    pose: str


class CaptionBank:
    """The captions of a workspace's shots. `class_names` are the names that prompts use."""

    def __init__(self, directory: Path, workspace: Workspace, class_names: Sequence[str]) -> None:
        self.store, self.workspace, self.class_names = _CaptionStore(directory), workspace, class_names
        self.path, self.entries = self.store.path, self.store.read_entries()
        self._shots = {
            key: shot for source in workspace.sources for key, shot in zip(source.contents, source.records, strict=True)
        }
        self._class_pattern = compile_name_pattern([*class_names, *workspace.class_names])

    def find_uncaptioned_shots(self) -> dict[str, Record]:
        return {key: shot for key, shot in self._shots.items() if key not in self.entries}

    def get_captions(self) -> list[list[Caption]]:
        """Return the captions of each source's shots. Entries of images that are no longer shots are ignored."""
        if uncaptioned := self.find_uncaptioned_shots():
            raise PoolError(
                f"{self.path} has no caption for {next(iter(uncaptioned.values())).file}. Run `lightning-synth "
                "generate` with this config, or use mode='cache'."
            )
        return [
            [Caption(*(self._get_phrase(key, field) for field in Caption._fields)) for key in source.contents]
            for source in self.workspace.sources
        ]

    def recover_entries(self) -> None:
        """Merge the pending batches of a killed run, and import these shots' entries from related banks.

        If there is nothing to recover, nothing is written or locked, so a full pool can be read-only.
        """
        uncaptioned, related = self.find_uncaptioned_shots(), self.store.find_related_stores()
        # If this bank had an entry before, the user deleted it to have the image captioned again.
        if keys := uncaptioned.keys() - self.store.read_unedited().keys():
            matches = {key: entry for store in related for key, entry in store.read_entries().items() if key in keys}
            if imported := self._import_entries(matches):
                self.store.add_pending(imported)
        edits = self._import_entries(self._find_newer_edits(related))
        if edits or (uncaptioned and self.store.read_pending()):
            self.entries = self.store.merge_pending(edits)

    def caption_shots(self, captioner: Captioner, batch_size: int) -> None:
        """Caption the shots that have no entry. The batch size is halved on an out-of-memory error."""
        uncaptioned, pending_count = list(self.find_uncaptioned_shots().items()), 0

        def caption_batch(batch: Sequence[tuple[str, Record]]) -> None:
            nonlocal pending_count
            self.workspace.world.raise_if_stop_requested()
            self.store.add_pending(self._run_captioner(captioner, dict(batch)))
            pending_count += len(batch)
            progress_bar.update(len(batch))
            if pending_count >= len(self.entries):  # Merging only when the file doubles keeps the writes linear.
                self.entries, pending_count = self.store.merge_pending(), 0

        try:
            with tqdm(desc="Captioning", total=len(uncaptioned), unit="image") as progress_bar:
                MicroBatcher(batch_size, "captioning").map(caption_batch, uncaptioned)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ModelError("Out of memory while captioning one image. Pass a smaller `captioner`.") from error
        finally:
            if pending_count:
                self.entries = self.store.merge_pending()

    def _find_newer_edits(self, related: Sequence["_CaptionStore"]) -> Entries:
        """Return the edits in more recently modified banks whose original text this bank still has."""
        edits = {}
        for store in related:
            if store.get_mtime() > self.store.get_mtime() and (before := store.read_unedited()):
                after = store.read_entries()
                for key in self._shots.keys() & self.entries.keys() & before.keys() & after.keys():
                    if _parse_phrases(self.entries[key]) == _parse_phrases(before[key]) != _parse_phrases(after[key]):
                        edits[key] = after[key]
        return edits

    def _import_entries(self, entries: Entries) -> Entries:
        """Return another bank's complete entries, with this bank's class names removed."""
        return {
            key: self._build_entry(
                key, {field: remove_class_names(text, self._class_pattern) for field, text in phrases.items()}
            )
            for key, entry in entries.items()
            if all((phrases := _parse_phrases(entry)).values())
        }

    def _run_captioner(self, captioner: Captioner, shots: Mapping[str, Record]) -> Entries:
        images, descriptor = list(map(_load_downscaled, shots.values())), self.workspace.descriptor
        phrases: dict[str, dict[str, str | None]] = {key: {} for key in shots}
        for field in Caption._fields:
            outputs = captioner(images, fill_template(_QUESTION, field=field, descriptor=descriptor))
            if not (isinstance(outputs, list | tuple) and list(map(type, outputs)) == [str] * len(images)):
                raise ModelError(f"`captioner` returned {outputs!r} for {len(images)} images. Return a str for each.")
            for (key, record), output in zip(shots.items(), outputs, strict=True):
                class_name = self.class_names[record.label or 0]
                phrase = clean_phrase(remove_subject(output, descriptor), class_name, self._class_pattern)
                phrase = remove_leading_preposition(phrase) if field == "background" else phrase
                phrases[key][field] = phrase if re.search(r"\w", output) else None
        return {key: self._build_entry(key, phrases[key]) for key in shots}

    def _build_entry(self, key: str, phrases: Mapping[str, str | None]) -> dict[str, str]:
        """An empty phrase gets a fallback. None (no captioner output) is stored as "", for the user to fill in."""
        texts = {field: "" if text is None else text or self._get_fallback(field) for field, text in phrases.items()}
        return {"image": "/".join(self._shots[key].file.parts[-2:]), **texts}

    def _get_fallback(self, field: str) -> str:
        return next((word for word in _FALLBACKS[field] if not self._class_pattern.search(word)), "")

    def _get_phrase(self, key: str, field: str) -> str:
        phrase, file = _parse_phrases(self.entries[key])[field], self._shots[key].file
        if phrase == _FALLBACKS[field][0]:  # Banks of the first release contain it even if it is a class name.
            phrase = self._get_fallback(field)
        if not phrase:
            raise PoolError(
                f"The {field} caption of {file} is empty in {self.path}. Write a few words under "
                f"`{field}` there, or delete the image's entry to have it captioned again."
            )
        if match := self._class_pattern.search(phrase):
            raise PoolError(
                f"The {field} caption of {file} in {self.path} names the class {match[0]!r}, which would appear "
                "in the images of other classes. Remove the name."
            )
        return phrase


def _load_downscaled(record: Record) -> Image.Image:
    image = record.load()
    return ImageOps.contain(image, (_MAX_IMAGE_SIDE,) * 2) if max(image.size) > _MAX_IMAGE_SIDE else image


def _parse_phrases(entry: Any) -> dict[str, str]:
    """Return each field's text, or "" if an edit has removed it or changed its type."""
    values = {field: entry.get(field) if isinstance(entry, dict) else None for field in Caption._fields}
    return {field: value.strip() if isinstance(value, str) else "" for field, value in values.items()}


class _CaptionStore:
    """The directory of one bank. Several jobs may write to it while the user edits it.

    `captions.json` is the bank. Each batch of new entries is written to a file in `pending/`, and later merged into it.
    `unedited.json` has each entry as it was merged, which distinguishes the user's edits from captioner output.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.path = directory, directory / "captions.json"
        self._unedited_path = directory / "unedited.json"

    def read_entries(self) -> Entries:
        try:
            return _read_json(self.path)
        except (OSError, ValueError) as error:
            raise PoolError(
                f"The caption bank {self.path} is not valid: {error}. Correct it as UTF-8 JSON, or delete it to "
                "caption every shot again."
            ) from error

    def read_unedited(self) -> Entries:
        return _read_json_or_empty(self._unedited_path)

    def read_pending(self) -> dict[Path, Entries]:
        return {path: _read_json_or_empty(path) for path in sorted(self.directory.glob("pending/*.json"))}

    def add_pending(self, entries: Entries) -> None:
        _write_json(self.directory / "pending" / f"{uuid.uuid4().hex}.json", entries)

    def merge_pending(self, replacements: Entries | None = None) -> Entries:
        """Move pending entries into the bank and return it. Existing entries take precedence, so all jobs agree."""
        try:
            with FileLock(self.directory / ".lock", timeout=_LOCK_TIMEOUT_SECONDS):
                batches, unedited, entries = self.read_pending(), self.read_unedited(), self.read_entries()
                new = {key: entry for batch in batches.values() for key, entry in batch.items() if key not in entries}
                if new or replacements:
                    entries |= new | (replacements or {})
                    _write_json(self.path, entries)
                    _write_json(self._unedited_path, unedited | new)
                for path in batches:
                    path.unlink(missing_ok=True)
        except OSError as error:
            raise PoolError(
                f"Cannot update {self.path}: {error}. Make it writable, or use another `pool_dir`."
            ) from error
        return entries

    def get_mtime(self) -> int:
        return self.path.stat().st_mtime_ns if self.path.exists() else 0

    def find_related_stores(self) -> list["_CaptionStore"]:
        """Return the pool's banks whose recipes differ from this one's only in `classes`, the oldest first."""
        recipe = self._read_recipe_without_classes()
        stores = (_CaptionStore(path.parent) for path in self.directory.parent.glob(f"captions-*/{self.path.name}"))
        related = (
            store
            for store in stores
            if recipe and store.directory != self.directory and store._read_recipe_without_classes() == recipe
        )
        return sorted(related, key=lambda store: (store.get_mtime(), store.directory))

    def _read_recipe_without_classes(self) -> dict[str, Any]:
        recipe = _read_json_or_empty(self.directory / "recipe.json")
        return {name: value for name, value in recipe.items() if name != "classes"}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    if not isinstance(document, dict):
        raise ValueError("its top level is not a JSON object")
    return document


def _read_json_or_empty(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return _read_json(path)
    return {}


def _write_json(path: Path, entries: Entries) -> None:
    write_atomically(path, json.dumps(entries, indent=2, ensure_ascii=False).encode())


_MAX_WORDS = 8
_LOCATION = r"in the (?:background|distance)"
_VISIBILITY_PREDICATE = re.compile(  # In "trees are visible in the background", only the subject is informative.
    rf"\s(?:is|are|can be) (?:\w+ly )?"
    rf"(?:(?:visible|seen|shown|present)(?:$| {_LOCATION}| behind)|{_LOCATION}|behind it).*"
)
_INTRODUCTION = re.compile(r"^.*?(?::|\b(?:is|are|shows|features|consists of|appears? to be|there's)\b)")
_SUBORDINATE_CLAUSE = re.compile(
    r"\b(?:which|that|likely|possibly|including|specifically|in a (?:way|manner))\b.*"
    r"|^\W*an? (?:type|kind|species) of\b.*"  # A definition does not describe the image.
)
_FILLER = re.compile(r"^\W*(?:(?:an? |the )?(?:close-up view|close-up|view|display|variety|various types) of )+")
_TEMPLATE_WORDS = re.compile(r"\b(?:in the )?(?:background|pose)\b")
_ARTICLES = {"a", "an", "the", "some"}
_STOP_WORDS = {"and", "at", "by", "for", "in", "is", "its", "of", "on", "or", "that", "to", "which", "with", *_ARTICLES}
_CLAUSE_OPENERS = {"and", "or", "while", "with"}
_PREPOSITIONS = {"against", "at", "behind", "by", "for", "from", "in", "near", "of", "on", "to", "towards", "under"}
_DIRECTION_VERBS = {"facing", "heading", "looking", "pointing", "turned"}


def compile_name_pattern(names: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of `names`, regardless of case, plural endings and hyphenation."""
    patterns = {r"[\W_]*".join(map(re.escape, _split_words(name))) for name in names}
    # Without stop words, or a class named "A" would remove every article "a".
    alternatives = "|".join(sorted(patterns - {"", *_STOP_WORDS}, key=len, reverse=True))
    return re.compile(rf"\b(?:{alternatives or '(?!)'})(?:e?s|'s)?\b", re.IGNORECASE)


def clean_phrase(output: str, class_name: str, class_pattern: re.Pattern[str]) -> str:
    """Reduce a captioner's output to a short phrase, possibly empty, with no class name and no word of `class_name`."""
    text = compile_name_pattern(_split_words(class_name)).sub(" ", class_pattern.sub(" ", output.strip().lower()))
    sentence = re.split(r"[.!?](?:\s|$)|\n", text.replace("*", ""), maxsplit=1)[0].strip()
    statement = _INTRODUCTION.sub(" ", _VISIBILITY_PREDICATE.sub("", sentence))
    phrase = _TEMPLATE_WORDS.sub(" ", _FILLER.sub("", _SUBORDINATE_CLAUSE.sub("", statement)))
    words = re.findall(r"\w[\w'-]*,?", phrase)
    while words and words[0].rstrip(",") in {"and", "of", "or", *_ARTICLES}:
        del words[0]
    phrase = _join_without_dangling_words(words[: _find_truncation_index(words)])
    # Removing words can join the remaining ones into a class name.
    return clean_phrase(phrase, class_name, class_pattern) if class_pattern.search(phrase) else phrase


def remove_class_names(phrase: str, class_pattern: re.Pattern[str]) -> str:
    """Remove the matches of `class_pattern`, and leave the rest of the phrase as the user wrote it."""
    while class_pattern.search(phrase):
        phrase = _join_without_dangling_words(class_pattern.sub(" ", phrase).replace(" ,", ",").strip(" ,-").split())
    return phrase


def remove_subject(output: str, descriptor: str) -> str:
    """Remove a leading "the {descriptor}", which the prompt template already contains."""
    return re.sub(rf"^\W*(?:(?:an?|the) )?{re.escape(descriptor)}(?:'s|,)?\s+", "", output, flags=re.IGNORECASE)


def remove_leading_preposition(phrase: str) -> str:
    """Remove "in a", "on the" and the like, because the prompt template has a preposition there."""
    return re.sub(r"^(?:in|on|at|against) (?:an? |the )?", "", phrase)


def _find_truncation_index(words: list[str]) -> int:
    """Return where to truncate to `_MAX_WORDS`: after a clause if possible, or else before a preposition."""
    if len(words) <= _MAX_WORDS:
        return len(words)
    indices = range(_MAX_WORDS, 1, -1)
    clause_ends = [index for index in indices if words[index - 1].endswith(",") or words[index] in _CLAUSE_OPENERS]
    return (clause_ends or [index for index in indices if words[index] in _PREPOSITIONS] or indices)[0]


def _join_without_dangling_words(words: list[str]) -> str:
    """Join `words`, without the trailing ones that only introduced removed text, such as "and" or ", facing"."""
    while words:
        last, previous = words[-1].rstrip(","), "".join(words[-2:-1])
        opens_clause = previous.endswith(",") or previous in _STOP_WORDS | _CLAUSE_OPENERS
        if not (last in {"visible", "while", *_STOP_WORDS} or (last in _DIRECTION_VERBS and opens_clause)):
            break
        words = words[:-1]
    return " ".join(words).rstrip(",")


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", normalize_class_name(name).lower())
