"""The pool key of a custom callable changes with everything that can change its output, and with little else."""

import copy
import importlib
import itertools
import linecache
import logging
import re
import subprocess
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import choice
from runpy import run_path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from support import Noise, create_noise_data, get_synthetic_hashes, load_first_epoch
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule, PipelineGenerator, SynthError, SyntheticCocoDataModule, miniature
from lightning_synth.pool import Hashes, PoolDirectory

PROGRAM = """
import enum
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

import key_helpers

LABELS = {"bag": "bag", "hat": "coat"}
UNUSED = 1
ROOT = Path(__file__).parent


class Light(enum.Enum):
    DUSK = "dusk"
    NOON = "noon"


class Size(NamedTuple):
    side: int = 64


@dataclass(slots=True)
class Options:
    styles: list = field(default_factory=lambda: ["oil"])


@functools.cache
def load_vocabulary():
    return Path("vocabulary.txt").read_text()


def clip(boxes, margin=2, *, scale=1):
    '''Clip the boxes.'''
    return boxes + margin * scale  # A comment.


def make_shift(offset):
    return lambda boxes: boxes + offset


class Base:
    __slots__ = ("key_light",)
    THRESHOLD = 0.3
    __getitem__ = lambda self, index: index + 1

    def postprocess(self, boxes: "torch.Tensor"):
        return boxes * 1


class Detector(Base):
    def __init__(self, key_light, object_count, weights, device):
        self.key_light, self.object_count, self.weights, self.device = key_light, object_count, weights, device
        self.shift, self.network, self.parent = make_shift(3), torch.nn.Conv2d(1, 1, 1, stride=1), self
        self.network.requires_grad_(False).bias.zero_()
        self.network.weight.fill_(WEIGHT)

    @property
    def side(self):
        return Size().side

    @torch.no_grad()
    def predict(self, images, class_names, score):
        import key_lazy
        from key_lazy import SUFFIX

        labels = [LABELS[name] for name in class_names]
        files = f"{ROOT}/anchors.json", ROOT / "heads" / "head.pt", load_vocabulary()
        return clip(key_helpers.crop(images)), labels, key_lazy.PREFIX, SUFFIX, Options(), files


WEIGHT = 0.5
without_torch = clip, make_shift(1), Light.DUSK, Size(), Options(), Base, load_vocabulary, key_helpers
detector = functools.partial(Detector(Light.DUSK, 10, "first/model.pt", "cuda:0").predict, score=0.9)
"""
FILES = {
    "key_program.py": PROGRAM,
    "key_helpers.py": "MARGIN = 4\nOTHER = 1\ndef crop(images):\n    return images[MARGIN:]\n",
    "key_lazy.py": "PREFIX = 'a photo'\nSUFFIX = 'at night'\n",
    "vocabulary.txt": "tabby",
    "anchors.json": "[16]",
    "heads/head.pt": "first head",
    "first/model.pt": "initial weights",
    "copy/model.pt": "initial weights",
}
EDITS = {
    "method body": ("crop(images))", "crop(images[::-1]))"),
    "helper function": ("+ margin * scale", "- margin * scale"),
    "default": ("margin=2", "margin=3"),
    "keyword-only default": ("scale=1", "scale=2"),
    "global dict": ('"hat": "coat"', '"hat": "bag"'),
    "dict order": ('"bag": "bag", "hat": "coat"', '"hat": "coat", "bag": "bag"'),
    "class constant": ("THRESHOLD = 0.3", "THRESHOLD = 0.3001"),
    "base class method": ("boxes * 1", "boxes * 2"),
    "slot named key": ("Light.DUSK, 10", "Light.NOON, 10"),
    "attribute named count": ("DUSK, 10", "DUSK, 50"),
    "enum value": ('"dusk"', '"dawn"'),
    "property": ("Size().side", "Size().side + 1"),
    "named tuple default": ("int = 64", "int = 32"),
    "dataclass factory": ('"oil"', '"ink"'),
    "cached function": (".read_text()", ".read_text().upper()"),
    "closure body": ("boxes + offset", "boxes - offset"),
    "partial keyword": ("score=0.9", "score=0.8"),
    "module weights": ("WEIGHT = 0.5", "WEIGHT = 0.5001"),
    "imported function": ("[MARGIN:]", "[:MARGIN]"),
    "imported constant": ("MARGIN = 4", "MARGIN = 5"),
    "import in a function": ("a photo", "a sketch"),
    "from-import in a function": ("at night", "at noon"),
    "weight file": ("initial weights", "retrained weights"),
    "text file": ("tabby", "siamese"),
    "file next to the script": ("[16]", "[32]"),
    "weights in a directory next to the script": ("first head", "second head"),
    "assigned special method": ("index + 1", "index + 2"),
}
HARMLESS_EDITS = {
    "comment": ("# A comment.", "# Another comment.\n\n"),
    "docstring": ("Clip the boxes.", "Clip them."),
    "formatting": ("boxes + margin * scale", "(\n        boxes\n        + (margin * scale)\n    )"),
    "quotes": ('"oil"', "'oil'"),
    "line numbers": ("import enum", "\n\nimport enum"),
    "annotation": ('boxes: "torch.Tensor"', "boxes: list"),
    "unused constant": ("UNUSED = 1", "UNUSED = 2"),
    "unused constant of an imported module": ("OTHER = 1", "OTHER = 2"),
    "weight directory": ('"first/model.pt"', '"copy/model.pt"'),
    "device index": ("cuda:0", "cuda:1"),
}


class Configurable(Noise):
    """Passes each request to its `prompt` setting."""

    def __init__(self, **settings):
        super().__init__()
        self.settings = settings

    def recipe(self):
        return self.settings

    def generate(self, requests):
        for request in requests:
            self.settings["prompt"](request)
        return super().generate(requests)


def compute_key(value):
    directory = PoolDirectory(Path("synth_pool"), Hashes(Path("synth_pool")), ["cat"], writable=True)
    return directory.find_pool("custom", {"generator": Configurable(detector=value)}).key


def run_source(source, file="key_script.py"):
    Path(file).write_text(source)
    linecache.clearcache()
    return run_path(file)


@pytest.fixture
def compute_program_key(monkeypatch):
    """Write `FILES` with one replacement, import them as a new process would, and return the detector's key."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compute(old="", new="", variable="detector"):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text.replace(old, new))
        importlib.invalidate_caches()
        linecache.clearcache()
        try:
            return compute_key(getattr(importlib.import_module("key_program"), variable))
        finally:
            for name in ("key_program", "key_helpers", "key_lazy"):
                sys.modules.pop(name, None)

    return compute


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_the_key_and_undoing_it_restores_the_key(compute_program_key, edit):
    original = compute_program_key()
    assert compute_program_key(*EDITS[edit]) != original
    assert compute_program_key() == original


@pytest.mark.parametrize("edit", HARMLESS_EDITS)
def test_an_edit_that_cannot_affect_the_output_keeps_the_key(compute_program_key, edit):
    assert compute_program_key() == compute_program_key(*HARMLESS_EDITS[edit])


def test_the_key_is_pinned(compute_program_key):
    """If this fails, a change of the code or of Python regenerates the pools of all custom callables."""
    assert compute_program_key(variable="without_torch") == "8562145fef138e3e"


def test_distinct_values_have_distinct_keys_and_copies_have_equal_keys():
    @dataclass
    class Options:
        low: int
        high: int

    def make_reducer(factor):
        return lambda image: image.reduce(factor)

    def make_network(stride):
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1, stride))

    Path("a.txt").write_text("a"), Path("b.txt").write_text("b")
    hooked = make_network(1)
    hooked.register_forward_hook(lambda module, inputs, output: -output)
    values = [Options(1, 2), Options(2, 1), Options(True, 2), Options("1", 2), {1}, {2}, {"a", "b"}]
    values += [Path("a.txt"), Path("b.txt"), np.zeros(2), np.ones(2), np.zeros((1, 2)), np.zeros(2, np.int64)]
    values += [Options(torch.zeros(shape), 0) for shape in [(), (0,), (2,), (1, 2)]]
    values += [make_network(1), make_network(2), make_network(1).eval(), hooked]
    values += [make_reducer(2), make_reducer(3), lambda _: "grass", lambda _: "water", lambda _: lambda _: "water"]
    values += [np.flipud, np.fliplr, np.sin, torch.sin, choice, "a {}".format, "the {}".format, partial(max, 1)]
    values += [v2.Compose([v2.Grayscale()]), v2.Compose([v2.Grayscale(), v2.Identity()]), v2.Grayscale(3)]
    values += [re.compile("a"), re.compile("b"), Options(defaultdict(list, a=[1]), 0), Options(defaultdict(list), 0)]
    values += [Options(miniature.Detector(), 0), Options(miniature.judge(), 0)]
    keys = list(map(compute_key, values))
    assert len(set(keys)) == len(values)
    choice([1, 2])
    assert [compute_key(value if value is choice else copy.deepcopy(value)) for value in values] == keys


def test_devices_locks_and_loggers_are_not_in_the_key():
    def make_detector(device, logger):
        lock = threading.Lock()
        return lambda images: (device, logger, lock)

    first = make_detector(torch.device("cpu"), logging.getLogger("first"))
    assert compute_key(first) == compute_key(make_detector(torch.device("cuda", 1), logging.getLogger("second")))


@pytest.mark.parametrize("make_value", [torch.nn.LeakyReLU, lambda slope: lambda images: images * slope])
def test_a_compiled_callable_counts_by_the_original(make_value):
    keys = [compute_key(torch.compile(make_value(slope), backend="eager")) for slope in (0.1, 0.1, 0.2)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    "source",
    [
        "class Prompt(__import__('functools').partial):\n    __call__ = lambda self: 'oil'\nprompt = Prompt(print)",
        "class Prompt(set): ...\nprompt = Prompt()\nprompt.style = 'oil'",
        "class Prompt:\n    __style__ = 'oil'\nprompt = Prompt()",
        "class Prompt:\n    recipe = 'oil'\nprompt = Prompt()",
        "class Prompt:\n    __getattr__ = lambda self, name: {'style': 'oil'}[name]\nprompt = Prompt()",
        "styles = {'oil': 1}.keys()\nprompt = lambda request: min(styles)",
        "from sys import stderr\nprompt = lambda request: print('oil', file=stderr)",
    ],
    ids=["partial subclass", "set subclass", "special name", "recipe attribute", "__getattr__", "dict view", "stderr"],
)
def test_an_unusual_callable_has_a_key_that_follows_its_edits(source):
    keys = [compute_key(run_source(text)["prompt"]) for text in (source, source, source.replace("oil", "ink"))]
    assert keys[0] == keys[1] != keys[2]


def test_a_recipe_that_is_not_a_dict_is_named():
    class Prompt:
        def recipe(self):
            return "version 2"

    with pytest.raises(SynthError, match=r"Prompt\.recipe\(\) returned 'version 2'"):
        compute_key(Prompt())


def test_an_online_dataset_outlives_a_command_that_sees_a_changed_counter(scenes):
    counter = itertools.count()
    data = create_noise_data(scenes, Configurable(prompt=lambda request: next(counter)), mode="online")
    dataset = data.train_dataset()
    for _ in range(2):
        assert sum(dataset[index][1]["is_synthetic"] for index in range(len(dataset))) == 24
        data.preview(1)


def test_a_docstring_counts_if_the_code_reads_it():
    source = "class Prompt:\n    'Grass'\n    def __call__(self, request):\n        return self.__doc__\n"
    keys = [compute_key(run_source(text)["Prompt"]()) for text in (source, source.replace("Grass", "Water"))]
    assert keys[0] != keys[1]


def test_an_attribute_that_pickling_omits_still_counts():
    class Prompt:
        def __init__(self, style):
            self.style = style

        def __getstate__(self):
            return {}

    assert compute_key(Prompt("oil")) != compute_key(Prompt("ink"))


def test_a_model_directory_counts_by_its_weights_even_where_it_is_absent():
    hashes, weights = Hashes(Path("synth_pool")), Path("model/weights.safetensors")
    weights.parent.mkdir()
    weights.write_bytes(b"initial")
    detector = partial(print, "model")
    initial = compute_key(detector)
    Path("model/notes.txt").write_text("unrelated")
    assert compute_key(detector) == initial
    weights.write_bytes(b"retrained")
    retrained = compute_key(detector)
    assert retrained != initial
    hashes.hash_referenced_path("model"), hashes.save()
    Path("model").rename("elsewhere")
    assert compute_key(detector) == retrained


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_a_lazy_import_has_the_key_of_an_eager_import(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("key_styles.py").write_text("STYLE = 'oil'")
    source = "from key_styles import STYLE\ndef prompt(request):\n    return STYLE\n"
    lazy_key = compute_key(run_source(f"lazy {source}")["prompt"])
    assert compute_key(run_source(source)["prompt"]) == lazy_key
    sys.modules["key_styles"].STYLE = "ink"
    assert compute_key(run_source(f"lazy {source}")["prompt"]) != lazy_key
    del sys.modules["key_styles"]


def test_a_class_in_a_notebook_has_the_key_that_it_has_in_a_script():
    """IPython registers a cell in `linecache`, and compiles its statements one by one."""
    statements = ["import json\n", "class Prompt:\n    def __call__(self, request):\n        return json.dumps(9)\n"]
    cell, namespace = "".join(statements), {"__name__": "__main__"}
    linecache.cache["<cell-1>"] = len(cell), None, cell.splitlines(keepends=True), "<cell-1>"
    for statement in statements:
        exec(compile(statement, "<cell-1>", "exec"), namespace)
    assert compute_key(namespace["Prompt"]()) == compute_key(run_source(cell)["Prompt"]())


@pytest.mark.skipif(sys.version_info < (3, 13), reason="earlier versions discard the source of `python -c`")
def test_a_class_in_python_c_has_the_key_that_it_has_in_a_script():
    source = "class Prompt:\n    words = {'a', 'b', 'c'}\n    def __call__(self, request):\n        return 'grass'\n"
    command = f"""{source}
from pathlib import Path
from lightning_synth.pool import Hashes, PoolDirectory
directory = PoolDirectory(Path("pool"), Hashes(Path("pool")), [], writable=False)
print(directory.find_pool("custom", {{"prompt": Prompt()}}).key)
"""
    output = subprocess.run([sys.executable, "-c", command], check=True, capture_output=True, text=True).stdout
    directory = PoolDirectory(Path("pool"), Hashes(Path("pool")), [], writable=False)
    assert output.strip() == directory.find_pool("custom", {"prompt": run_source(source)["Prompt"]()}).key


def test_a_file_that_is_edited_after_import_never_describes_the_running_code():
    source = "def first(request):\n    return 'one'\ndef second(request):\n    return 'two'\n"
    functions = run_source(source)
    edited = run_source("# A new line.\n" + source.replace("two", "three"))
    assert compute_key(functions["first"]) == compute_key(edited["first"])
    with pytest.raises(SynthError, match=r"`detector`.*second.*edited after import.*recipe\(\)"):
        compute_key(functions["second"])


@pytest.mark.parametrize(
    "make_value",
    [
        lambda: eval("lambda images: 'no source'"),
        lambda: partial(print, (index for index in range(3))),
        lambda: torch.nn.Linear(1, 1, device="meta"),
        lambda: partial(print, Trainer(logger=False)),
        lambda: lambda images: "{PROGRAM}".format(**globals()),
        lambda: lambda images: eval("PROGRAM"),
        lambda: lambda images: importlib.import_module("key_helpers").MARGIN,
    ],
    ids=["no source", "opaque state", "offloaded weights", "trainer", "globals", "eval", "import_module"],
)
def test_an_unidentifiable_callable_needs_a_recipe(make_value):
    value = make_value()
    with pytest.raises(SynthError, match=r"^Cannot compute a pool key for `detector` .*`recipe\(\)`"):
        compute_key(value)

    def wrapper(images):
        return value(images)

    wrapper.recipe = lambda: {"version": 1}
    first = compute_key(wrapper)
    wrapper.recipe = lambda: {"version": 2}
    assert compute_key(wrapper) != first


class CountingPrompt:
    """Counts its calls, and on first use loads something that cannot be hashed."""

    def __init__(self):
        self.style, self.call_count, self.session = "oil", 0, None

    def __call__(self, request):
        self.call_count += 1
        self.session = self.session or (index for index in range(3))


def test_state_that_changes_during_generation_keeps_the_pool_but_a_later_edit_does_not(scenes):
    prompt = CountingPrompt()
    data = create_noise_data(scenes, Configurable(prompt=prompt))
    data.pairs(1), data.generate()
    load_first_epoch(data), load_first_epoch(create_noise_data(scenes, Configurable(prompt=prompt)))
    assert prompt.call_count == 24
    fresh = CountingPrompt()
    assert (
        len(
            get_synthetic_hashes(
                load_first_epoch(create_noise_data(scenes, Configurable(prompt=fresh), mode="read_only"))
            )
        )
        == 24
    )
    assert fresh.call_count == 0
    prompt.style, prompt.session = "ink", None
    data.generate()
    assert prompt.call_count == 48


def test_a_file_that_is_edited_during_generation_starts_a_new_pool(scenes):
    class EditingGenerator(Configurable):
        def generate(self, requests):
            Path("style.txt").write_text("ink")
            return super().generate(requests)

    Path("style.txt").write_text("oil")
    generator = EditingGenerator(prompt=lambda request: Path("style.txt").read_text())
    for _ in range(3):
        create_noise_data(scenes, generator).generate()
    assert len(generator.seeds) == 2 * 24


class GrassPrompt:
    def __call__(self, request):
        return "A grass background"


OriginalPrompt = GrassPrompt


class GrassPrompt:
    def __call__(self, request):
        return "A water background"


class LightPrompt:
    def __init__(self, key_light):
        self.key_light = key_light

    def __call__(self, request):
        return f"A {self.key_light} background"


@pytest.mark.parametrize(
    "prompts",
    [(OriginalPrompt(), GrassPrompt()), (LightPrompt("grass"), LightPrompt("water"))],
    ids=["redefined __call__", "attribute named key"],
)
def test_an_edited_prompt_object_generates_new_images(prompts):
    root, images = miniature.write_scenes("scenes", train=1, val=1), []
    for prompt in prompts:
        generator = PipelineGenerator(miniature.MODEL, prompt=prompt, num_inference_steps=2, strength=0.8)
        images.append(SyntheticCocoDataModule(root, generator).pairs(1, 1)[0].variants[0].tobytes())
    assert images[0] != images[1]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="deferred annotations need Python 3.14")
def test_a_deferred_annotation_does_not_hide_attributes():
    source = "class Prompt:\n    def __init__(self, style, weight: Undefined = None):\n        self.style = style\n"
    prompt_class = run_source(source)["Prompt"]
    assert compute_key(prompt_class("grass")) != compute_key(prompt_class("water"))


def test_a_captioner_never_receives_validation_images():
    class RecordingCaptioner:
        def __init__(self):
            self.images = set()

        def __call__(self, images, question):
            self.images.update(image.tobytes() for image in images)
            return ["plain"] * len(images)

    root = miniature.write_classes("classes", train=6, val=0)
    for seed in range(3):
        captioner = RecordingCaptioner()
        generator = miniature.bob(lora=None, captioner=captioner, num_inference_steps=1)
        data = BOBFewShotDataModule(root, generator, shots=2, images_per_class=1, seed=seed)
        data.generate()
        assert captioner.images
        assert captioner.images.isdisjoint(record.load().tobytes() for record in data.splits["val"])
    assert len(list(Path("synth_pool").glob("captions-*"))) == 1
