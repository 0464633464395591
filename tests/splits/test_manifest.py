"""An image keeps its recorded side, whatever happens to its file and however it is loaded."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from released_splits import CountingModule, create_trainer
from split_support import Project, create_smooth_image, write_classes
from support import read_directory
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule, SynthError, SyntheticCocoDataModule, miniature


def create_data(root, **settings):
    return BOBFewShotDataModule(root, images_per_class=0, image_size=32, **settings)


def get_stems(root, **settings):
    """Return the file stems of `train` and `val`. A Dataset's items must be in the order of the sorted files."""
    stems = [path.stem for path in sorted(Path("data").glob("*/*"))]
    splits = create_data(root, **settings).splits
    return [
        {stems[record.image_id] if record.pixels else record.file.stem.split()[-1] for record in splits[name]}
        for name in ("train", "val")
    ]


def list_manifests():
    return sorted(Path("synth_pool/splits").glob("*.json"))


def edit_files(edit):
    def edit_dataset(root):
        for index, path in enumerate(sorted(root.glob("*/*"))):
            edit(path, index)
        return root

    return edit_dataset


def insert_jpeg_segment(path, marker, payload):
    content = path.read_bytes()
    path.write_bytes(content[:20] + marker + (len(payload) + 2).to_bytes(2) + payload + content[20:])


def set_orientation(path, index):
    (exif := Image.Exif())[0x0112] = 6
    insert_jpeg_segment(path, b"\xff\xe1", exif.tobytes())


def load_items(root, size=None):
    images = {path: Image.open(path).convert("RGB") for path in sorted(root.glob("*/*"))}
    return [(image.resize(size or image.size), path.parent.name) for path, image in images.items()]


LOSSLESS_CHANGES = {
    "rename": edit_files(lambda path, index: path.rename(path.with_name(f"{99 - index} {path.name}"))),
    "move": lambda root: root.rename("moved"),
    "comment": edit_files(lambda path, index: insert_jpeg_segment(path, b"\xff\xfe", b"ACME")),
    "orientation": edit_files(set_orientation),
    "png": edit_files(lambda path, index: (Image.open(path).save(path.with_suffix(".png")), path.unlink())),
    "ImageFolder": ImageFolder,
    "resized ImageFolder": lambda root: ImageFolder(root, v2.Compose([v2.Resize(40), v2.CenterCrop(32)])),
    "list": load_items,
}
LOSSY_CHANGES = {
    "resized list": lambda root: load_items(root, (32, 32)),
    "retouch": edit_files(lambda path, index: Image.open(path).point(lambda value: value // 2).save(path)),
}


@pytest.fixture
def root():
    return write_classes(Path("data"), range(10), "jpg")


@pytest.mark.parametrize("shots", [None, 2])
@pytest.mark.parametrize("change", LOSSLESS_CHANGES | LOSSY_CHANGES)
def test_image_keeps_its_side(root, change, shots):
    expected = get_stems(root, shots=shots)
    assert get_stems((LOSSLESS_CHANGES | LOSSY_CHANGES)[change](root), shots=shots) == expected
    assert len(list_manifests()) == 1


@pytest.mark.parametrize("change", ["ImageFolder", "resized ImageFolder", "list"])
def test_image_keeps_its_side_from_a_dataset_to_a_path(root, change):
    expected = get_stems(LOSSLESS_CHANGES[change](root))
    assert get_stems(root) == expected


@pytest.mark.parametrize("change", LOSSLESS_CHANGES)
def test_checkpoint_recognizes_its_images_without_the_manifest(root, change):
    (trainer := create_trainer()).fit(CountingModule(), create_data(root))
    trainer.save_checkpoint("model.ckpt")
    data = create_data(LOSSLESS_CHANGES[change](root), pool_dir="other", seed=1)
    with pytest.raises(SynthError, match="has trained on"):
        create_trainer().validate(CountingModule(), data, "model.ckpt")


def test_shots_of_a_given_split_survive_edits_and_new_images(root):
    val_dataset = ImageFolder(write_classes(Path("val"), range(2), seed=1))
    expected = get_stems(ImageFolder(root), shots=2, val_dataset=val_dataset)[0]
    write_classes(LOSSY_CHANGES["retouch"](root), range(10, 20), "jpg")
    assert get_stems(ImageFolder(root), shots=2, val_dataset=val_dataset)[0] == expected


def test_detection_subset_survives_a_rename(project):
    images = [Image.open(path) for path in sorted(write_classes(Path("data"), range(5)).glob("*/*"))]

    def get_indices(prefix):
        records = [project.add_image(f"{prefix}{index}.png", image) for index, image in enumerate(images)]
        return [records.index(record) for record in project.split_records(records, train_fraction=0.3).records["train"]]

    assert get_indices("before") == get_indices("after")


def test_host_cache_decides_nothing(root, monkeypatch):
    trained, _ = get_stems(root, shots=5)
    write_classes(root, range(10, 25), "jpg")
    fresh = get_stems(root, shots=5, pool_dir="fresh")
    monkeypatch.setenv("LIGHTNING_SYNTH_CACHE", "empty cache")
    assert get_stems(root, shots=5)[0] == trained != fresh[0]
    assert get_stems(root, shots=5, pool_dir="also fresh") == fresh


def test_each_seed_and_fraction_keeps_its_draw(root):
    settings = [{"seed": 0}, {"seed": 1}, {"val_fraction": 0.5}]
    expected = [get_stems(root, **options) for options in settings]
    unrecorded = get_stems(root, seed=2, mode="read_only")
    LOSSLESS_CHANGES["comment"](root)
    assert [get_stems(root, **options) for options in settings] == expected
    assert get_stems(root, seed=2) == unrecorded
    assert (len(list_manifests()), len({frozenset(val) for _, val in expected})) == (1, 3)


def test_removed_image_keeps_its_side_when_it_returns(root):
    expected = get_stems(root)
    Path("removed").mkdir()
    moves = [(path, Path("removed", path.name)) for path in root.glob("*/*_[0-3].jpg")]
    for path, destination in moves:
        path.rename(destination)
    assert get_stems(root) == [{stem for stem in stems if stem[-1] > "3"} for stems in expected]
    for path, destination in moves:
        destination.rename(path)
    assert get_stems(root) == expected


def test_data_sets_in_one_pool_dir_are_independent(root):
    other = write_classes(Path("other"), range(10), "jpg", seed=1)
    expected = [get_stems(path, pool_dir=f"{path} pool") for path in (root, other)]
    assert [get_stems(path) for path in (root, other)] == expected
    assert [path.name.partition("-")[0] for path in list_manifests()] == ["data", "other"]

    for path in LOSSLESS_CHANGES["comment"](other).glob("*/*"):
        path.rename(root / path.parent.name / f"other{path.name}")
    merged = [stems | {f"other{stem}" for stem in other_stems} for stems, other_stems in zip(*expected, strict=True)]
    assert get_stems(root) == merged


@pytest.mark.filterwarnings("ignore:No image is left")
def test_similar_data_sets_in_one_pool_dir_are_independent():
    def get_val_files(root, **settings):
        return [record.file for record in SyntheticCocoDataModule(root, expansion=1, **settings).splits["val"]]

    roots = [miniature.write_scenes(Path(str(seed)), train=20, val=0, seed=seed) for seed in range(2)]
    assert [get_val_files(root) for root in roots] == [get_val_files(root, pool_dir=f"{root} pool") for root in roots]
    assert len(list_manifests()) == 2


def test_concurrent_jobs_agree_and_lose_no_draw(root):
    with ThreadPoolExecutor(6) as executor:
        results = list(executor.map(lambda seed: get_stems(root, seed=seed), [0, 1, 2] * 2))
    (manifest,) = list_manifests()
    assert results[:3] == results[3:]
    assert {len(entry["sides"]) for entry in json.loads(manifest.read_text())["images"]} == {3}


def test_read_only_mode_follows_the_manifest_and_writes_nothing(root):
    expected = get_stems(root, mode="read_only")
    assert not Path("synth_pool").exists()
    assert get_stems(root) == expected
    files = read_directory("synth_pool")
    assert get_stems(LOSSLESS_CHANGES["comment"](root), mode="read_only") == expected
    assert read_directory("synth_pool") == files


def test_unwritable_pool_dir_warns_and_gives_the_same_split(root):
    Path("blocked").write_text("a file, below which even root cannot write")
    with pytest.warns(UserWarning, match="split is not recorded.*blocked.*`pool_dir`"):
        assert get_stems(root, pool_dir="blocked/pool") == get_stems(root)


def test_manifest_lists_each_file_on_a_line_and_follows_an_edit(root):
    train, val = get_stems(root)
    (manifest,) = list_manifests()
    stem = min(train)
    line = f'{{"file": "data/class0/{stem}.jpg", "sides": {{"seed=0 val_fraction=0.2": "train"}}'
    assert f"\n{line}" in manifest.read_text()
    manifest.write_text(manifest.read_text().replace(line, line.replace("train", "val")))
    assert get_stems(root) == [train - {stem}, val | {stem}]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\n]}", "", "line 3"),
        ('"val"', '"valid"', "'valid'"),
        (": 1,", ": 2,", "split_manifest"),
        ("sides", "x", "`x`"),
    ],
)
def test_invalid_manifest_is_reported_and_kept(root, old, new, cause):
    get_stems(root)
    (manifest,) = list_manifests()
    manifest.write_text(text := manifest.read_text().replace(old, new))
    with pytest.raises(SynthError, match=rf"{manifest.name}: .*{cause}"):
        get_stems(root)
    assert manifest.read_text() == text


def test_file_name_that_is_not_utf_8_is_recorded(root):
    shutil.move(min(root.glob("*/*")), root / "class0" / "caf\udce9.jpg")
    assert get_stems(root) == get_stems(root)
    assert "caf\\udce9.jpg" in list_manifests()[0].read_text()


def add_fixed_camera_stills(project, suffix, seed=0, edit=lambda image: image):
    rng, records = np.random.default_rng(seed), []
    for index in range(15):
        image, (x, y) = create_smooth_image(0, 64), rng.integers(56, size=2)
        image.paste("black", (x, y, x + 6, y + 6))
        records.append(project.add_image(f"{index}.{suffix}", edit(image)))
    return records


@pytest.mark.parametrize("directory", ["first", "second"])
@pytest.mark.parametrize(
    "edit", [lambda image: image.resize((48, 48)), lambda image: image.point(lambda value: value + 12)]
)
def test_similar_images_keep_their_sides_when_converted(tmp_path, directory, edit):
    first, second = Project(tmp_path / "first"), Project(tmp_path / directory)
    second.pool_dir = first.pool_dir
    before = first.split_records(add_fixed_camera_stills(first, "png")).records["val"]
    after = second.split_records(add_fixed_camera_stills(second, "jpg", edit=edit)).records["val"]
    assert [record.file.stem for record in after] == [record.file.stem for record in before]


def test_equal_names_and_background_do_not_identify_a_data_set(tmp_path):
    for seed in range(2):
        project = Project(tmp_path / str(seed))
        project.pool_dir = Path("synth_pool")
        project.split_records(add_fixed_camera_stills(project, "png", seed))
    assert len(list_manifests()) == 2


def test_side_that_only_a_smaller_data_set_recorded_applies_to_the_union(project):
    records = [project.add_image(f"{index}.png", create_smooth_image(index, 24)) for index in range(24)]
    for subset in (records[:16], records[16:], records):
        project.split_records(subset)
    for seed in range(1, 9):
        trained = project.split_records(records[16:], seed=seed).records["train"]
        assert set(trained).isdisjoint(project.split_records(records, seed=seed).records["val"])


def test_rejected_model_does_not_change_the_split(project):
    records = [project.add_image(f"{index}.png", create_smooth_image(index, 24)) for index in range(8)]
    trained_on = project.split_records(records, val_fraction=0).hash_images(records)
    for seed in range(12):
        expected = project.split_records(records, seed=seed).records
        assert project.split_records(records, seed=seed, trained_on=trained_on).records == expected
