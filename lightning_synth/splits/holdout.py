"""Draws the validation images from those that have no recorded side."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from lightning_synth.data import Record
from lightning_synth.splits.grouping import Group
from lightning_synth.splits.manifest import Side

_MIN_GAP = 2  # Frames between the training and validation frames of one clip.
_SIZE_TOLERANCE = 0.05  # Relative to the target size. It is at least one image.


class Holdout:
    """One draw. `sides` maps the held-out images to `val` or `excluded`, and all others are available for training.

    A still validates if its draw value is below `fraction`. This rule is independent of the other images, and stored
    pools depend on it. The size is then corrected by the fewest changes that bring it within the tolerance.

    Args:
        records: The images. In classification, each class's are in the order in which shots are selected.
        draw_values: Each group of `records`, with a seeded number in [0, 1).
        recorded_sides: The sides that are already decided.
        fraction: The target fraction of validation images.
        min_train_count: The number of training images that each class keeps.
    """

    def __init__(
        self,
        records: Sequence[Record],
        draw_values: Mapping[Group, float],
        recorded_sides: Mapping[Record, Side],
        fraction: float,
        min_train_count: int,
    ) -> None:
        self.sides: dict[Record, Side] = {}
        self._records, self._draw_values, self._recorded_sides = records, draw_values, recorded_sides
        self._fraction, self._min_train_count = fraction, min_train_count
        self._groups = sorted(draw_values, key=draw_values.__getitem__)
        self._group_of = {record: group for group in self._groups for record in group.records}
        self._train_counts = count_classes(records)
        self._val_counts: Counter[int | None] = Counter()  # By `Record.label`, which is None in detection.

    def draw(self, correct_size: bool) -> dict[Record, Side]:
        """Return `sides`. If every image has a recorded side, nothing is drawn."""
        free_groups = dict.fromkeys(group for group in self._groups if not self._apply_recorded_sides(group))
        if len(self._recorded_sides) == len(self._records):
            self._restore_missing_classes()
            return self.sides
        for stratum in self._list_strata():
            self._draw_large_groups(stratum, [group for group in stratum if group in free_groups])
        reserved_groups = self._reserve_shots()
        stills = [group for group in free_groups if group.type == "still" and group not in reserved_groups]
        for group in stills:
            if self._draw_values[group] < self._fraction:
                self._hold_out(group.records, "val")
        self._restore_missing_classes()
        self._hold_out_one_per_class(set(stills))
        if correct_size:
            self._correct_size(stills)
        return self.sides

    def _apply_recorded_sides(self, group: Group) -> bool:
        """Extend the group's recorded sides to its new images. Return False if the group is free to be drawn."""
        recorded = {record: self._recorded_sides.get(record) for record in group.records}
        sides = set(recorded.values())
        self._hold_out([record for record, side in recorded.items() if side == "excluded"], "excluded")
        if group.type == "clip" and "val" in sides and sides & {"train", "unused"}:
            gap = _get_gap_length(group)
            for index, record in enumerate(group.records):
                if recorded[record] == "val":
                    neighbors = group.records[max(0, index - gap) : index + gap + 1] if None in sides else []
                    self._hold_out([record], "val")
                    self._hold_out([frame for frame in neighbors if recorded[frame] is None], "excluded")
        elif "val" in sides and "train" not in sides:  # In a conflict, an image that may have trained decides.
            self._hold_out(group.records, "val")
        return bool(sides - {None, "unused"})

    def _list_strata(self) -> list[list[Group]]:
        """Return each class's groups in classification, unless a user group spans classes. Otherwise return all."""
        strata = defaultdict(list)
        for group in self._groups:
            if group.type == "user" and len({record.label for record in group.records}) > 1:
                return [self._groups]
            strata[group.records[0].label].append(group)
        return list(strata.values())

    def _draw_large_groups(self, stratum: list[Group], free_groups: list[Group]) -> None:
        """Hold out whole clips and user groups. If that gives under half of the target, divide the clips."""
        total = sum(len(group.records) for group in stratum)
        target = self._fraction * total
        count = sum(
            self._fraction * len(group.records) if group.type == "still" else self._count_val_images(group)
            for group in stratum
        )
        candidates = [group for group in free_groups if group.type != "still"]
        for group in sorted(candidates, key=lambda group: len(group.records) > target + _get_tolerance(target)):
            size = len(group.records)
            is_needed = count + size / 2 < target or count < target / 2
            if is_needed and count + size <= (total + target) / 2 and self._can_hold_out(group.records):
                self._hold_out(group.records, "val")
                count += size
        if count < target / 2:
            for group in stratum:
                if group.type == "clip":
                    self._divide_clip(group)

    def _divide_clip(self, clip: Group) -> None:
        """Hold out the last frames, or the first or middle ones if training needs a class from the last."""
        frames, gap = clip.records, _get_gap_length(clip)
        untrained_tail = list(takewhile(lambda frame: self._recorded_sides.get(frame) != "train", reversed(frames)))
        length = max(1, round(self._fraction * len(frames))) - self._count_val_images(clip)
        length = min(length, len(untrained_tail) - gap, len(frames) - gap - 1)
        for start in (len(frames) - length, 0, (len(frames) - length) // 2) if length > 0 else ():
            window = [frame for frame in frames[max(0, start - gap) : start + length + gap] if frame not in self.sides]
            if self._can_hold_out(window) and "train" not in map(self._recorded_sides.get, window):
                self._hold_out(frames[start : start + length], "val")
                self._hold_out(window, "excluded")
                return

    def _reserve_shots(self) -> set[Group]:
        """Return the groups of each class's first training images. In detection there are none."""
        groups, counts = set(), Counter[int]()
        for record in self._records:
            if record.label is not None and record not in self.sides and counts[record.label] < self._min_train_count:
                counts[record.label] += 1
                groups.add(self._group_of[record])
        return groups

    def _restore_missing_classes(self) -> None:
        """Return groups to training until every class has `min_train_count` images there."""
        for record in self._records:
            if record in self.sides and any(
                self._train_counts[label] < self._min_train_count for label in _get_classes(record)
            ):
                self._restore(self._group_of[record].records)

    def _hold_out_one_per_class(self, stills: set[Group]) -> None:
        """In classification, hold out the last image of each class that has no validation image."""
        for record in reversed(self._records):
            group = self._group_of[record]
            is_needed = record.label is not None and not self._val_counts[record.label]
            if is_needed and group in stills and self._can_hold_out(group.records):
                self._hold_out(group.records, "val")

    def _correct_size(self, stills: list[Group]) -> None:
        """Move the stills whose draw values are nearest to `fraction`, until the size is within the tolerance."""
        target = round(self._fraction * len(self._records), 6)
        min_count = max(math.ceil(target - _get_tolerance(target)), min(1, round(target)))
        max_count = math.floor(target + _get_tolerance(target))
        count = self._val_counts.total()
        for group in reversed(stills):
            first, size = group.records[0], len(group.records)
            is_last_of_class = self._val_counts[first.label] <= size
            if count > max_count and first in self.sides and count - size / 2 > target and not is_last_of_class:
                self._restore(group.records)
                count -= size
        for group in stills:
            size = len(group.records)
            is_needed = count < min_count and (count + size / 2 < target or not count)
            if is_needed and group.records[0] not in self.sides and self._can_hold_out(group.records):
                self._hold_out(group.records, "val")
                count += size

    def _can_hold_out(self, records: Sequence[Record]) -> bool:
        return len(self.sides) + len(records) < len(self._records) and all(
            self._train_counts[label] - count >= self._min_train_count
            for label, count in count_classes(records).items()
        )

    def _count_val_images(self, group: Group) -> int:
        return sum(self.sides.get(record) == "val" for record in group.records)

    def _hold_out(self, records: Iterable[Record], side: Side) -> None:
        for record in records:
            if record not in self.sides:
                self.sides[record] = side
                self._train_counts.subtract(_get_classes(record))
                self._val_counts[record.label] += side == "val"

    def _restore(self, records: Iterable[Record]) -> None:
        for record in records:
            if side := self.sides.pop(record, None):
                self._train_counts.update(_get_classes(record))
                self._val_counts[record.label] -= side == "val"


def _get_tolerance(target: float) -> float:
    return max(1, _SIZE_TOLERANCE * target)


def _get_gap_length(clip: Group) -> int:
    return max(_MIN_GAP, len(clip.records) // 20)


def _get_classes(record: Record) -> set[int]:
    return set(record.labels[~record.crowd].tolist()) if record.label is None else {record.label}


def count_classes(records: Iterable[Record]) -> Counter[int]:
    """Count the images that contain each class."""
    return Counter(label for record in records for label in _get_classes(record))
