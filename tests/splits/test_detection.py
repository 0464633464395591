import json
import shutil

import numpy as np
import pytest
from support import create_noise_data, edit_coco, load_first_epoch

from lightning_synth import SyntheticCocoDataModule, miniature


def test_random_split_keeps_copies_together_and_new_files_move_no_image(tmp_path):
    def get_val_names(count, copies=0):
        root = miniature.write_scenes(tmp_path / f"set{count}", train=count, val=0)

        def add_copies(coco):
            for image in coco["images"][:copies]:
                shutil.copy(root / "train" / image["file_name"], root / "train" / f"copy_{image['file_name']}")
                coco["images"].append(image | {"id": image["id"] + 1000, "file_name": f"copy_{image['file_name']}"})

        edit_coco(root, "train", add_copies)
        data = create_noise_data(root, val_fraction=0.3)
        names = {record.file.name for record in data.splits["val"]}
        assert not names & {source.record.file.name for source in data.synthetic_set.slots.sources}
        return names

    before, after = get_val_names(30), get_val_names(60, copies=30)
    assert 8 <= len(before) <= 10
    assert {name for name in after if name.startswith("copy_")} == {f"copy_{name}" for name in before}
    assert {name for name in after if name.startswith("mini") and int(name[-9:-4]) < 30} == before


def test_validation_image_under_another_name_never_trains(scenes):
    shutil.copy(min((scenes / "val").iterdir()), min((scenes / "train").iterdir()))
    with pytest.warns(UserWarning, match="1 training images are also validation"):
        samples = load_first_epoch(create_noise_data(scenes))
    assert {image_id for _, _, image_id in samples} == set(range(2, 13))


def test_subsets_nest_and_shots_cover_every_class(tmp_path):
    root = miniature.write_scenes(tmp_path / "many", train=100, val=1)
    small, large = (
        {record.image_id for record in create_noise_data(root, train_fraction=fraction).splits["train"]}
        for fraction in (0.05, 0.1)
    )
    assert (len(small), len(large), small < large) == (5, 10, True)
    records = create_noise_data(root, shots=4).splits["train"]
    assert np.bincount(np.concatenate([record.labels for record in records])).min() >= 4
    assert len(records) < 30


@pytest.mark.parametrize("seed", range(3))
def test_random_split_leaves_every_class_a_training_image(tmp_path, seed):
    root = miniature.write_scenes(tmp_path, train=8, val=0)
    annotations = json.loads((root / "annotations/instances_train.json").read_text())["annotations"]
    with pytest.warns(UserWarning, match="No image is left to validate these classes"):
        train = SyntheticCocoDataModule(root, val_fraction=0.7, seed=seed).splits["train"]
    assert {label + 1 for record in train for label in record.labels} == {
        annotation["category_id"] for annotation in annotations
    }
