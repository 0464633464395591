"""Selects the items of Fashion-MNIST's test split that the package ships."""

from pathlib import Path

import numpy as np
from corpus import read_fashion_mnist
from scipy.cluster.vq import kmeans2

from lightning_synth.miniature.datasets import BOOT_CLASSES
from lightning_synth.miniature.scenes import CLASS_NAMES

ITEMS_PER_CLASS = 80
BOOTS_PER_CLASS = 60


def write_items(fashion_mnist: Path, output_directory: Path, seed: int) -> None:
    images, labels = read_fashion_mnist(fashion_mnist, "t10k")
    items = np.stack([images[labels == label][:ITEMS_PER_CLASS] for label in range(len(CLASS_NAMES))])

    # Each boot class is a k-means cluster of silhouettes, of which the members nearest to the center are selected.
    boots = images[labels == CLASS_NAMES.index("ankle boot")]
    silhouettes = (boots > 30).reshape(len(boots), -1).astype(float)
    centers, clusters = kmeans2(silhouettes, len(BOOT_CLASSES), iter=50, minit="++", rng=seed)
    nearest_first = np.argsort(np.linalg.norm(silhouettes - centers[clusters], axis=1), cluster="stable")
    selected = [
        nearest_first[clusters[nearest_first] == cluster][:BOOTS_PER_CLASS] for cluster in range(len(BOOT_CLASSES))
    ]
    np.savez_compressed(output_directory / "items.npz", items=items, boots=boots[np.stack(selected)])
