"""A pilot's measurements and projections, as numbers and as text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tqdm.auto import tqdm

from lightning_synth.generation import DiskCache
from lightning_synth.mixing.outcomes import ClassOutcome

_MAX_LISTED_NAMES = 5
_TIMINGS_CACHE = "timings-1"


@dataclass(frozen=True)
class Estimate:
    """The estimate for one generator of a run: of the synthetic images, the new objects or the real objects' masks."""

    generator: str
    pool: str
    images: int
    """The number of images that the pilot generated."""
    images_left: int
    """The number still to generate, including refreshes and the replacements of rejected images."""
    seconds_per_image: float
    seconds_to_set_up: float
    """The time for captioning, fine-tuning and loading. The first two are stored and are not repeated."""
    seconds_drawing: float
    """The time that the pilot spent on generating its images."""
    disk_bytes: int
    """The size of the captions, the fine-tune, the pilot's images and the remaining images."""
    near_copy_share: float
    """The fraction of the images whose pixels are nearly those of their sources."""
    classes: list[ClassOutcome]

    @property
    def seconds_left(self) -> float:
        return self.images_left * self.seconds_per_image

    @property
    def seconds(self) -> float:
        return self.seconds_to_set_up + self.seconds_drawing + self.seconds_left

    def __str__(self) -> str:
        lines = [f"{self.generator}: {self.pool}"]
        if self.images:
            lines += [
                f"  {self.images:,} images generated, at {self.seconds_per_image:.3g} s each. Setup (any "
                f"captions, fine-tune and loading) took {format_duration(self.seconds_to_set_up)}.",
                f"  {self.images_left:,} more to generate: {format_duration(self.seconds_left)}.",
            ]
        else:
            lines.append("  The run has nothing left to generate, so nothing was timed.")
        if self.near_copy_share:
            lines.append(f"  {self.near_copy_share:.0%} are near-copies of their sources. Make it change them more.")
        if any(row.confirmed or row.copied or row.rejected for row in self.classes):
            lines += self._format_table() + self._format_hints()
        elif self.classes:
            lines.append("  Nothing checks their labels, so inspect them yourself.")
        if self.classes and all(row.rejected == 1 for row in self.classes):
            lines.append("  All were rejected, so the run would add almost no images. Fix that before you start it.")
        return "\n".join(lines)

    def _format_table(self) -> list[str]:
        width = max(len(name) for name in ["class", *(row.name for row in self.classes)])
        lines = [f"  {'class':{width}}  count  confirmed  copied  rejected"]
        for row in self.classes:
            percentages = f"{row.confirmed:11.0%}{row.copied:8.0%}{row.rejected:10.0%}"
            lines.append(f"  {row.name:{width}}{row.count:7}{percentages}  {row.cause or ''}".rstrip())
        return lines

    def _format_hints(self) -> list[str]:
        """Return a line for each distinct hint, which names the most affected classes."""
        names_by_hint = defaultdict(list)
        for row in sorted(self.classes, key=lambda row: row.copied + row.rejected, reverse=True):
            if row.remedy:
                names_by_hint[row.remedy].append(row.name)
        return [f"  For {join_names(names)}: {hint}." for hint, names in names_by_hint.items()]


@dataclass(frozen=True, repr=False)
class Pilot:
    """The result of `pilot`. Print it, or read its fields. Its times are for one device of the type that it ran on."""

    estimates: list[Estimate]
    peak_memory_bytes: int
    """The peak GPU memory, or without a GPU the peak size of the process."""
    picture: str | None
    """The path of the file that shows the images beside their sources."""

    @property
    def seconds_per_image(self) -> float:
        return self.estimates[0].seconds_per_image

    @property
    def projected_seconds(self) -> float:
        """The generation time of the whole run, including what the pilot has done."""
        return sum(estimate.seconds for estimate in self.estimates)

    @property
    def projected_bytes(self) -> int:
        return sum(estimate.disk_bytes for estimate in self.estimates)

    def as_dict(self) -> dict[str, Any]:
        totals = {name: getattr(self, name) for name in ("seconds_per_image", "projected_seconds", "projected_bytes")}
        return totals | asdict(self)

    def __str__(self) -> str:
        seconds_left = sum(estimate.seconds_left for estimate in self.estimates)
        total = (
            f"Total: {format_duration(self.projected_seconds)} on one such device, of which "
            f"{format_duration(seconds_left)} is left, and {format_bytes(self.projected_bytes)} of disk. "
            f"Peak memory: {format_bytes(self.peak_memory_bytes)}."
        )
        location = [f"The images are in {self.picture}"] if self.picture else []
        return "\n".join([*map(str, self.estimates), total, *location])

    __repr__ = __str__  # Notebooks display the repr.


def store_seconds_per_image(pool_key: str, seconds: float) -> None:
    """Cache a pilot's timing on this host, for `inspect` to estimate the remaining time."""
    DiskCache(_TIMINGS_CACHE).store(pool_key, str(seconds).encode())


def read_seconds_per_image(pool_key: str) -> float | None:
    return float(text) if (text := DiskCache(_TIMINGS_CACHE).get(pool_key)) else None


def format_duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 60:.0f} min" if seconds >= 300 else f"{seconds:.0f} s"


def format_bytes(byte_count: float) -> str:
    return tqdm.format_sizeof(byte_count, "B")


def join_names(names: Sequence[str]) -> str:
    """Join the first few `names`, and count the others."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
