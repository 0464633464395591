"""Pools with custom callables that the released commits wrote under Python 3.11 still open, and are never stale."""

import re
import shlex
import shutil
from pathlib import Path
from runpy import run_path

import pytest
from support import get_synthetic_hashes, load_first_epoch, read_directory

from lightning_synth import SynthError, SyntheticCocoDataModule
from lightning_synth.cli import main

HERE = Path(__file__).parent
POOL_DIR = Path("my pool")

pytestmark = pytest.mark.filterwarnings("ignore:Reusing .* whose key covers")


def copy_pool(commit):
    shutil.copytree(HERE / "released" / commit, POOL_DIR)


def build_data(task, mode="cache", edits=None, **options):
    """Build a DataModule as a new process would. `edits` change what the callables return."""
    program = run_path(HERE / "released/program.py")
    program["OUTPUTS"].update(edits or {})
    if task == "classification":
        options["return_origin"] = True
    return program[f"build_{task}"](pool_dir=POOL_DIR, mode=mode, **options)


def read_pool_files():
    return {
        path: data for path, data in read_directory(POOL_DIR).items() if "-" in path.parts[0] and path.suffix != ".txt"
    }


def get_printed_commands(data):
    """Return the arguments of the commands in the error that stops `data`: those that adopt, then one that declines."""
    before = read_pool_files()
    with pytest.raises(SynthError, match=r"An earlier release wrote .*my pool/\w+-\w{16}, and its key for `") as error:
        load_first_epoch(data)
    assert read_pool_files() == before
    return [shlex.split(command) for command in re.findall(r"`lightning-synth (adopt .*?)`", str(error.value))]


@pytest.mark.parametrize("mode", ["read_only", "cache"])
@pytest.mark.parametrize("task", ["detection", "classification"])
def test_a_format_1_key_is_recomputed(task, mode):
    copy_pool("ff4f764")
    before = read_pool_files()
    with pytest.warns(UserWarning, match="Reusing .* but not its helper functions"):
        assert get_synthetic_hashes(load_first_epoch(build_data(task, mode)))
    assert read_pool_files().items() >= before.items()
    assert {path.parts[0] for path in read_pool_files()} == {path.parts[0] for path in before}
    assert (POOL_DIR / "adopted").exists() == (mode == "cache")


@pytest.mark.parametrize("mode", ["read_only", "cache"])
@pytest.mark.parametrize("task", ["detection", "classification", "paste"])
def test_one_printed_command_adopts_every_store_of_a_callable(task, mode):
    copy_pool("4b64f10")
    before = read_pool_files()
    adopt, _ = get_printed_commands(build_data(task, mode))
    main(adopt)
    assert get_synthetic_hashes(load_first_epoch(build_data(task, mode)))
    assert read_pool_files() == before


@pytest.mark.parametrize("commit", ["ff4f764", "4b64f10"])
def test_more_variants_reuse_the_adopted_captions_and_adapter(commit):
    copy_pool(commit)
    if commit == "4b64f10":
        main(get_printed_commands(build_data("classification"))[0])
    before, data = read_pool_files(), build_data("classification")
    data.generate(variants=2)
    added = read_pool_files().keys() - before.keys()
    assert [path.parts[1] for path in added] == ["samples"] * 4
    assert data.generator.captioner.call_count == 0


def test_an_adopted_captioner_keeps_edited_captions_after_a_class_is_removed():
    copy_pool("4b64f10")
    main(get_printed_commands(build_data("classification"))[0])
    (bank,) = POOL_DIR.glob("captions-*/captions.json")
    bank.write_text(bank.read_text().replace("sandy", "snowy"))
    root = shutil.copytree(HERE / "format_1/classes", "classes")
    Path(root, "dog").rename(Path(root, "wolf"))
    build_data("classification", root=root).generate()
    assert ["snowy" in path.read_text() for path in POOL_DIR.glob("captions-*/captions.json")] == [True, True]


@pytest.mark.parametrize("commit", ["ff4f764", "4b64f10"])
def test_an_edit_after_adoption_generates_a_new_pool(commit):
    copy_pool(commit)
    if commit == "4b64f10":
        main(get_printed_commands(build_data("detection"))[0])
    for edits, pool_count in [({}, 1), ({"label": 1}, 2), ({}, 2)]:
        load_first_epoch(build_data("detection", edits=edits))
        assert len(list(POOL_DIR.glob("gradient-*"))) == pool_count


def test_a_key_that_changes_before_the_adoption_is_used_stops_again():
    copy_pool("4b64f10")
    first, _ = get_printed_commands(build_data("detection"))
    main(first)
    assert get_printed_commands(build_data("detection", edits={"label": 1}))[0] != first


def test_declining_generates_new_captions_and_images_and_keeps_the_old_ones():
    copy_pool("4b64f10")
    before, edits = read_pool_files(), {"caption": "snowy"}
    main(get_printed_commands(build_data("classification", edits=edits))[-1])
    load_first_epoch(build_data("classification", edits=edits))
    assert [len(list(POOL_DIR.glob(f"{name}-*"))) for name in ("bob", "captions", "lora")] == [2, 2, 2]
    assert read_pool_files().items() >= before.items()
    assert get_printed_commands(build_data("classification"))


@pytest.mark.parametrize("commit", ["ff4f764", "4b64f10"])
def test_a_callable_that_gained_a_recipe_can_adopt_its_pool(commit):
    class Detector:
        def recipe(self):
            return {"version": 1}

    copy_pool(commit)
    main(get_printed_commands(build_data("detection", detector=Detector()))[0])
    assert get_synthetic_hashes(load_first_epoch(build_data("detection", "read_only", detector=Detector())))


def test_format_1_needs_the_command_once_a_later_release_has_run():
    copy_pool("ff4f764")
    shutil.copytree(HERE / "released/4b64f10", POOL_DIR, dirs_exist_ok=True)
    assert len(get_printed_commands(build_data("detection"))) == 3


def test_other_settings_start_a_new_pool_without_asking():
    copy_pool("4b64f10")
    data = build_data("detection")
    data.generator.seed = 1
    data.generate()
    assert len(list(POOL_DIR.glob("gradient-*"))) == 2


@pytest.mark.parametrize("ids", [[], ["0123456789ab-0123456789ab"], ["../outside", "--decline"]])
def test_adopt_rejects_unknown_ids(ids):
    copy_pool("4b64f10")
    with pytest.raises(SystemExit, match="Copy the command"):
        main(["adopt", str(POOL_DIR), *ids])
    assert not (POOL_DIR / "adopted").exists()


def test_each_type_of_format_1_callable_opens_until_it_is_edited():
    def find_directories(label):
        program, names = run_path(HERE / "format_1_callables/program.py"), set()
        program["LABELS"]["found"] = label
        for generator in program["GENERATORS"].values():
            data = SyntheticCocoDataModule(HERE / "format_1/boxes", generator, val_fraction=0, expansion=2)
            assert len(get_synthetic_hashes(load_first_epoch(data))) == 2
            assert generator.generated_count == 2 * label
            names |= {data.synthetic_set.pool.directory.name, generator.bank.name}
        return names

    stored = {path.name for path in Path(shutil.copytree(HERE / "format_1_callables/pool", "synth_pool")).iterdir()}
    assert find_directories(0) == stored
    assert not find_directories(1) & stored
    assert find_directories(0) == stored
