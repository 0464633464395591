"""Maps the labels of all Datasets to one list of class names."""

from collections.abc import Mapping, Sequence

from lightning_synth.data.annotations import CategoryId
from lightning_synth.data.datasets.items import DatasetAnnotations, Label
from lightning_synth.data.record import Problems
from lightning_synth.errors import DataError, require

_BACKGROUND_NAMES = ("background", "bg")


def resolve_classes(
    raws: Sequence[DatasetAnnotations],
    class_names: Sequence[str] | None,
    task: str,
    first_label: int,
    problems: Problems,
) -> tuple[list[str], list[CategoryId]]:
    """Set the class and label columns of `raws`, and return the class names and category ids that they now share.

    Datasets are matched by class name, since each may number its classes differently.
    """
    class_names = [] if class_names is None else class_names
    require(
        not isinstance(class_names, str | Mapping) and all(isinstance(n, str) and n.strip() for n in class_names),
        f"`class_names` is {class_names!r:.60}. Pass a list of names, in label order.",
    )
    class_names, is_detection = list(class_names), task == "detection"
    tables = _build_name_tables(raws, class_names, first_label if is_detection else None, problems)
    if is_detection:
        tables = [_remove_background(table, raw.dataset_labels) for table, raw in zip(tables, raws, strict=True)]
        class_names = class_names[_starts_with_background(class_names) :]
    names, label_maps = _match_names(raws, tables, class_names)
    category_ids = _choose_category_ids(label_maps[0], len(names)) if is_detection else list(range(len(names)))
    for raw, label_map in zip(raws, label_maps, strict=True):
        labels = [label_map.get(label, -1) for label in raw.dataset_labels]
        if -1 in labels:
            position = labels.index(-1)
            row = raw.image_indices[position] if is_detection else position
            index = next(index for index in raw.rows if raw.rows[index] == row)
            raise DataError(
                f"Item {index} of {raw.source} has the label {raw.dataset_labels[position]!r}, "
                "which is not in `class_names`."
            )
        raw.class_names, raw.category_ids = names, category_ids
        raw.labels, raw.image_labels = (labels, []) if is_detection else ([], labels)
    return names, category_ids


def _build_name_tables(
    raws: Sequence[DatasetAnnotations], class_names: list[str], first_label: int | None, problems: Problems
) -> list[dict[Label, str]]:
    """Map each Dataset's labels to names. Equal name lists share their first label, which is 0 if that is None."""
    declared_lists = _get_declared_names(raws, class_names)
    table_lists = [list(raw.names_by_label.values()) for raw in raws if first_label is None]
    fallback = class_names or next(filter(None, declared_lists + table_lists), [])
    name_lists = [
        () if raw.names_by_label else tuple(names or fallback) for raw, names in zip(raws, declared_lists, strict=True)
    ]
    labels_by_names: dict[tuple[str, ...], set[Label]] = {}
    for raw, names in zip(raws, name_lists, strict=True):
        labels_by_names.setdefault(names, set()).update(raw.dataset_labels)
    starts = {
        names: 0 if first_label is None or not names else _infer_first_label(names, labels, first_label, problems)
        for names, labels in labels_by_names.items()
    }
    return [
        raw.names_by_label or dict(enumerate(names, starts[names])) for raw, names in zip(raws, name_lists, strict=True)
    ]


def _get_declared_names(raws: Sequence[DatasetAnnotations], class_names: Sequence[str]) -> list[list[str]]:
    """Return each Dataset's `ordered_names`, or none if `class_names` shows that they do not describe its labels."""
    declared = {name for raw in raws for name in raw.ordered_names[_starts_with_background(raw.ordered_names) :]}
    class_count = len(class_names) - _starts_with_background(class_names)
    is_compatible = declared <= set(class_names) or len(declared) == class_count
    return [[] if class_names and (raw.is_relabeled or not is_compatible) else raw.ordered_names for raw in raws]


def _infer_first_label(names: Sequence[str], labels: set[Label], default: int, problems: Problems) -> int:
    """Return the label of `names[0]`: 0, or 1 as torchvision's detectors expect."""
    if 0 in labels and len(names) in labels:
        raise DataError(
            f"The Dataset has the labels 0 and {len(names)}, but {len(names)} classes have names. "
            "Name each class in `class_names`, and do not label boxes as background."
        )
    if _starts_with_background(names) or 0 in labels:
        return 0
    if len(names) in labels:
        return 1
    if any(isinstance(label, int) for label in labels):
        problems.add(
            f"labels that could count from 0 or from 1, read as from {default} by `first_label`",
            f"{default} for {names[0]!r}",
        )
    return default


def _starts_with_background(names: Sequence[str]) -> bool:
    return bool(names) and names[0].strip("_ ").lower() in _BACKGROUND_NAMES


def _remove_background(table: dict[Label, str], labels: Sequence[Label]) -> dict[Label, str]:
    if not _starts_with_background(list(table.values())):
        return table
    (label, name), *classes = table.items()
    if label in labels:
        raise DataError(
            f"The Dataset has boxes with the label {label}, which is {name!r}. Correct the label or that name."
        )
    return dict(classes)


def _match_names(
    raws: Sequence[DatasetAnnotations], tables: list[dict[Label, str]], class_names: list[str]
) -> tuple[list[str], list[dict[Label, int]]]:
    """Return the class names, and for each Dataset a map from its labels to indices into them."""
    used_labels = [(table, label) for table, raw in zip(tables, raws, strict=True) for label in {*raw.dataset_labels}]
    text_labels = {label for table, label in used_labels if isinstance(label, str) and label not in table}
    all_names = [name for table in tables for name in table.values()] + sorted(text_labels)
    dataset_names = list(next(filter(None, tables), {}).values())
    dataset_names += [name for name in dict.fromkeys(all_names) if name not in dataset_names]
    require(class_names or dataset_names, "The Dataset has no `classes`, which prompts need. Pass `class_names`.")
    names = class_names or dataset_names

    is_renamed = not {table[label] for table, label in used_labels if label in table} <= set(names)
    if is_renamed and (
        len(names) != len(dataset_names)
        or any(new != old and new in dataset_names for old, new in zip(dataset_names, names, strict=True))
    ):
        raise DataError(
            f"`class_names` is {names!r:.100}, which does not match the Dataset's {len(dataset_names)} classes, "
            f"{dataset_names!r:.100}. Omit it, or pass one name for each class in that order."
        )
    lookup_names = dataset_names if is_renamed else names
    index_by_name: dict[Label, int] = {name: index for index, name in reversed(list(enumerate(lookup_names)))}

    def build_label_map(table: dict[Label, str]) -> dict[Label, int]:
        if list(table.values()) == names:  # Match by position, because two classes may share a name.
            return index_by_name | {label: index for index, label in enumerate(table)}
        return index_by_name | {label: index_by_name[name] for label, name in table.items() if name in index_by_name}

    return names, list(map(build_label_map, tables))


def _choose_category_ids(label_map: Mapping[Label, int], class_count: int) -> list:
    """Return a Dataset's integer labels if every class has one, in ascending order. Otherwise count from 1."""
    label_by_index = {index: label for label, index in label_map.items() if isinstance(label, int)}
    labels = [label_by_index.get(index) for index in range(class_count)]
    return labels if labels == sorted(label_by_index.values()) else list(range(1, class_count + 1))
