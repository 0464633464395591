"""The interfaces that generators and filters implement, and the values that the pool exchanges with them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import numpy as np
import torch
from PIL import Image

from lightning_synth.data import Record
from lightning_synth.errors import SettingError, require
from lightning_synth.generation.cache import DiskCache
from lightning_synth.generation.distributed import DistributedContext

_MAX_BLANK_RANGE = 4  # An image is blank if no channel spans more than this many levels.
_THUMBNAIL_SIZE = 32, 32


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """The real data that samples are generated from: one image in detection, one class's shots in classification."""

    key: str
    """A hash of the images and their labels."""
    records: Sequence[Record]
    contents: Sequence[str] = ()
    """In classification, a hash of each shot."""

    @property
    def record(self) -> Record:
        """The record whose labels a sample has, unless it provides its own."""
        return self.records[0]


@dataclass(frozen=True, slots=True)
class Request:
    """One sample to generate. All of its randomness must come from `seed`.

    Example:
        ```python
        def generate(self, requests):
            radii = [random.Random(request.seed).uniform(0, 2) for request in requests]
            images = [request.source.record.load() for request in requests]
            return [Sample(image.filter(ImageFilter.GaussianBlur(radius))) for image, radius in zip(images, radii)]
        ```
    """

    source: Source
    seed: int


@dataclass(frozen=True)
class Sample:
    """A synthetic image, in RGB. Without `boxes` it has its source's labels, and in detection its source's size.

    The constructor copies its arguments, so a generator can reuse its image, arrays and `notes` for the next sample.

    Example:
        ```python
        Sample(image, notes={"prompt": "A cat"}, boxes=[[10, 20, 50, 80]], labels=[0])
        ```
    """

    image: Image.Image
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON values that are stored with the image."""
    rejected: str | None = None
    """The reason for which the generator excludes this image from training."""
    _: KW_ONLY
    boxes: Any = None
    """(N, 4) XYXY in this image's pixels. With `labels`, they replace the source's objects."""
    labels: Any = None
    """(N,) indices into the class names, from 0."""
    masks: Any = None
    """(N, H, W) booleans. They are required with `boxes` if `Workspace.masks` is set."""

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "flaw"):  # Ignoring the override would train on the images that it rejects.
            raise SettingError(f"{cls.__name__} defines `flaw`. Rename it to `failure_reason`.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "image", copy(self.image))
        for name in ("notes", "boxes", "labels", "masks"):
            object.__setattr__(self, name, deepcopy(getattr(self, name)))

    @cached_property
    def failure_reason(self) -> str | None:
        """Why this image is excluded from training (it is `rejected` or blank), or None if it is usable."""
        if self.rejected:
            return self.rejected
        # The thumbnail is enough to show that most images are not blank, so they are not scanned in full.
        images = self.image.resize(_THUMBNAIL_SIZE, Image.Resampling.NEAREST), self.image
        is_blank = all(np.ptp(image.getextrema(), axis=-1).max() <= _MAX_BLANK_RANGE for image in images)
        return "the image is blank" if is_blank else None


class Annotations(TypedDict):
    """A sample's labels as the pool stores them."""

    size: list[int]
    boxes: list[list[float]]
    labels: list[int]
    masks: list[Any]
    """A COCO segmentation for each box, or an empty list."""


def apply_annotations(source: Record, annotations: Annotations | None) -> Record:
    """Return `source` with a sample's labels. Crowd flags carry over if all labels, or a crowd's box, are unchanged."""
    if annotations is None:
        return source
    boxes, labels = np.array(annotations["boxes"], np.float32).reshape(-1, 4), np.array(annotations["labels"], np.int64)
    width, height = annotations["size"]
    crowd = source.crowd
    if not np.array_equal(labels, source.labels):
        has_same_box = np.isclose(boxes[:, None], source.boxes[crowd]).all(2)
        crowd = (has_same_box & (labels[:, None] == source.labels[crowd])).any(1)
    return replace(
        source.boxes_and_masks(),
        size=(width, height),
        boxes=boxes,
        labels=labels,
        crowd=crowd,
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(1),
        segmentations=annotations["masks"],
    )


def _raise_missing_pool(name: str, settings: Mapping[str, Any]) -> Path:
    raise SettingError(f"This generator stores its {name} in a pool. Use it through a DataModule.")


@dataclass
class Workspace:
    """The task that a generator works on, and where it stores its files.

    Example:
        ```python
        def load(self, workspace):
            self.prompts = [f"A photo of a {name}" for name in workspace.class_names]
        ```
    """

    class_names: Sequence[str]
    sources: Sequence[Source] = ()
    descriptor: str = "object"
    """A generic word for all the classes, such as "aircraft"."""
    get_artifact_directory: Callable[[str, Mapping[str, Any]], Path] = _raise_missing_pool
    """Maps `(name, settings)` to a directory in the pool, which all recipes with those settings share."""
    read_only: bool = False
    world: DistributedContext = field(default_factory=DistributedContext)
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit that each Hub model is locked to."""
    cache: DiskCache = field(default_factory=DiskCache)
    masks: bool = False
    """Whether training uses instance masks, which must then be as valid on each sample as its boxes."""
    models: list[torch.nn.Module] = field(default_factory=list)
    """The models that `load` moved to a device. Between refreshes they are offloaded to host memory."""


class Filter(ABC):
    """A `keep` that needs a model. It evaluates each stored sample once, and the pool stores the results.

    Example:
        ```python
        class MinWidth(Filter):
            def recipe(self):
                return {"min_width": 256}

            def judge(self, samples):
                return ["too narrow" if sample.image.width < 256 else None for sample in samples]
        ```
    """

    @abstractmethod
    def recipe(self) -> Mapping[str, Any]:
        """Return every setting that affects `judge`. If they or the sources change, samples are evaluated again."""

    @abstractmethod
    def judge(self, samples: Sequence[Sample]) -> list[str | None]:
        """Return each sample's rejection reason, or None to accept it. In classification, `labels` is its one class."""

    def load(self, workspace: Workspace) -> None:  # noqa: B027
        """Load the models. It is called only when there are samples to evaluate, and not on all ranks together."""

    def unload(self) -> None:  # noqa: B027
        """Free the models."""


class Generator(ABC):
    """A method that generates synthetic images. A subclass works with the pool, the DataModules and the callbacks.

    Example:
        ```python
        class Blur(Generator):
            def recipe(self):
                return {"radius": 2}

            def generate(self, requests):
                images = [request.source.record.load() for request in requests]
                return [Sample(image.filter(ImageFilter.GaussianBlur(2))) for image in images]
        ```
    """

    seed: int = 0
    batch_size: int = 4
    overlaps: ClassVar[bool] = False
    """Whether `generate` marks its `host_work`. If so, several threads call it, under a shared device lock."""
    _unhashed_fields: ClassVar[tuple[str, ...]] = ("device", "dtype", "batch_size", "compile")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if callable(getattr(cls, "edition", None)):  # Ignoring the method would serve stale samples after an edit.
            raise SettingError(f"{cls.__name__} defines `edition()`. Rename the method to `hash_editable_files()`.")

    @abstractmethod
    def recipe(self) -> Mapping[str, Any]:
        """Return every setting that affects the generated images. A changed recipe starts a new pool."""

    @abstractmethod
    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        """Return one sample for each request, in the same order."""

    def filters(self) -> Sequence[Filter]:
        """Return the filters that apply in addition to the DataModule's `keep`. They are not part of the pool key."""
        return ()

    def prepare(self, workspace: Workspace) -> None:  # noqa: B027
        """Write any missing editable files, such as captions. It is called on rank 0, unless `read_only` is set."""

    def hash_editable_files(self, workspace: Workspace) -> str:
        """Return a hash of the editable files that the samples depend on. It is called on rank 0, after `prepare`."""
        return ""

    def fine_tune(self, workspace: Workspace) -> None:  # noqa: B027
        """Train the weights that `load` needs, unless they are stored. It is called on every rank, before `load`."""

    def load(self, workspace: Workspace) -> None:  # noqa: B027
        """Load the models. It is called on every rank, and only when there are samples to generate."""

    def review(self, sources: Sequence[Source]) -> None:  # noqa: B027
        """Warn about problems that would waste a large generation job. It is called once, after `load`."""

    def unload(self) -> None:  # noqa: B027
        """Free the models."""

    def download(self, workspace: Workspace) -> None:
        """Download every model to the local cache."""
        self.load(workspace)
        self.unload()


@dataclass(eq=False)
class GeneratorWrapper(Generator):
    """The base of generators that postprocess the samples of `generator`. It delegates every other stage to it."""

    generator: Generator

    def __post_init__(self) -> None:
        require(
            isinstance(self.generator, Generator),
            f"`generator` is {self.generator!r}, but {type(self).__name__} needs a lightning_synth.Generator.",
        )

    @property
    def seed(self) -> int:
        return self.generator.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self.generator.seed = seed

    @property
    def batch_size(self) -> int:
        return self.generator.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self.generator.batch_size = batch_size

    def filters(self) -> Sequence[Filter]:
        return self.generator.filters()

    def prepare(self, workspace: Workspace) -> None:
        self.generator.prepare(workspace)

    def hash_editable_files(self, workspace: Workspace) -> str:
        return self.generator.hash_editable_files(workspace)

    def fine_tune(self, workspace: Workspace) -> None:
        self.generator.fine_tune(workspace)

    def load(self, workspace: Workspace) -> None:
        self.generator.load(workspace)

    def review(self, sources: Sequence[Source]) -> None:
        self.generator.review(sources)

    def unload(self) -> None:
        self.generator.unload()

    def download(self, workspace: Workspace) -> None:
        self.generator.download(workspace)
