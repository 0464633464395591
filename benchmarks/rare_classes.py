"""The miniature's scenes with three rare classes: write the data, and then score those classes from a comparison."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean, stdev

from jsonargparse import auto_cli

from lightning_synth import miniature

RARE_CLASSES = ("pullover", "sandal", "bag")  # every third class


def write_dataset(directory: Path, scenes: int = 80, objects: int = 5, seed: int = 1) -> None:
    """Select the first scenes that give each rare class at most `objects` objects. Validation is unchanged."""
    path = miniature.write_scenes(directory, train=5 * scenes, seed=seed) / "annotations/instances_train.json"
    coco, selected, counts = json.loads(path.read_text()), [], Counter[str]()
    names = {category["id"]: category["name"] for category in coco["categories"]}
    for image in coco["images"]:
        image_counts = Counter(
            names[entry["category_id"]] for entry in coco["annotations"] if entry["image_id"] == image["id"]
        )
        if len(selected) < scenes and all(counts[name] + image_counts[name] <= objects for name in RARE_CLASSES):
            selected.append(image)
            counts += image_counts
        else:
            (directory / "train" / image["file_name"]).unlink()
    ids = {image["id"] for image in selected}
    annotations = [entry for entry in coco["annotations"] if entry["image_id"] in ids]
    path.write_text(json.dumps(coco | {"images": selected, "annotations": annotations}))
    print(dict(counts))


def print_scores(comparison: Path) -> None:
    """Print each arm's mean AP on the rare classes, with its standard deviation over the seeds."""
    scores = defaultdict(list)
    for path in (comparison / "runs").glob("*.json"):
        run = json.loads(path.read_text())
        arm = run["settings"].partition("\n")[0]
        scores[arm].append(100 * mean(run["metrics"][f"val_ap/{name}"] for name in RARE_CLASSES))
    for arm, values in sorted(scores.items()):
        print(f"{arm:12}{mean(values):5.1f} ± {stdev(values):.1f} ({len(values)} seeds)")


if __name__ == "__main__":
    auto_cli({"write": write_dataset, "score": print_scores})
