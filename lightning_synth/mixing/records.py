"""Records of synthetic and pasted images, for previews and exports."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from lightning_synth.data import Catalog, Record
from lightning_synth.data.instances import compute_intersections, has_mask
from lightning_synth.data.masks import compute_segmentation_box, encode_mask
from lightning_synth.data.record import Segmentation
from lightning_synth.data.visualization import Tile
from lightning_synth.errors import require
from lightning_synth.generation import derive_seed
from lightning_synth.mixing.images import LabeledImage, read_pixels, to_array
from lightning_synth.mixing.paste import ObjectBank, paste_objects
from lightning_synth.mixing.paste.compositing import PasteResult, build_composite
from lightning_synth.mixing.pilot import generate_missing_with_pilot
from lightning_synth.mixing.preparation import PreparedData
from lightning_synth.mixing.synthetic import SyntheticSet

_MAX_PASTE_ATTEMPTS = 5


def build_preview_columns(prepared: PreparedData, sources: int, variants: int, always_paste: bool) -> list[list[Tile]]:
    """Return columns of a real image, its synthetic variants and its pasted copies. All ranks must call this.

    Without `always_paste`, there are pasted copies only if there are no synthetic variants.
    """
    require(
        prepared.synthetic_set or prepared.bank,
        "Training is real only, so there is nothing to show. Ask for synthetic images or `paste` first.",
    )
    train, synthetic = prepared.get_records("train"), prepared.synthetic_set
    bank = prepared.bank if always_paste or not synthetic else None
    real = [source.record for source in synthetic.slots.sources[:sources]] if synthetic else train[:sources]
    columns = {record: [Tile("real", record)] for record in real}
    if synthetic:
        slots = [slot for source in range(len(real)) for slot in synthetic.slots.get_source_slots(source)[:variants]]
        for record, source in load_synthetic_records(synthetic, slots).items():
            columns[source].append(Tile("synthetic", record))
    if bank:
        bank.fill(new_objects=variants)
        for index, tiles in enumerate(columns.values()):
            base = tiles[-1].record
            for copy_index in range(1 if synthetic else variants):
                tiles.append(Tile("pasted", build_pasted_record(base, bank, (index, copy_index), masks=False) or base))
    return list(columns.values())


def build_export_catalog(
    prepared: PreparedData, real: Mapping[str, list[Record]], pasted_copies: int
) -> tuple[Catalog, dict[Record, Record]]:
    """Return the `real` splits with the synthetic and pasted images added to `train`, and each added image's source."""
    catalog, train = prepared.catalog, prepared.splits.records["train"]
    synthetic, bank = prepared.synthetic_set, prepared.bank
    sources = load_synthetic_records(synthetic, range(len(synthetic.slots))) if synthetic else {}
    if bank and pasted_copies:
        bank.fill()
        # Masks in an export of box-only data would turn all of YOLO's rows into polygons.
        masks = any(has_mask(record, row) for record in train for row in range(len(record.segmentations)))
        bases = [*zip(train, train, strict=True), *sources.items()]
        for index, (base, source) in enumerate(tqdm(bases, "Pasting", unit="image", delay=2, leave=False)):
            for copy_index in range(pasted_copies):
                if pasted_record := build_pasted_record(base, bank, (index, copy_index), masks):
                    sources[pasted_record] = source
    image_ids = count(1 + max(record.image_id for records in catalog.splits.values() for record in records))
    sources = {replace(record, image_id=next(image_ids)): source for record, source in sources.items()}
    splits = {name: records for name, records in real.items() if records}
    return replace(catalog, splits=splits | {"train": [*real.get("train", ()), *sources]}), sources


def load_synthetic_records(synthetic: SyntheticSet, slots: Sequence[int]) -> dict[Record, Record]:
    """Map the sample of each slot to its source, generating missing samples. All ranks must call this."""
    with synthetic.keep_loaded():
        generate_missing_with_pilot(synthetic, slots)
        samples = list(synthetic.get_samples(slots))
    sources, files = {}, set()
    for (source, _), sample in zip(synthetic.slots.get_source_ordinals(slots), samples, strict=True):
        if not sample:
            continue
        record = replace(sample.to_record(source.record.boxes_and_masks()), is_synthetic=True)
        if not (sample.annotations or synthetic.workspace.masks):
            record = replace(record, segmentations=())  # The generator verified only the boxes.
        if record.pixels or record.file not in files:  # A source with too few stored samples repeats them.
            files.add(record.file)
            sources[record] = source.record
    return sources


def build_pasted_record(record: Record, bank: ObjectBank, key: object, masks: bool) -> Record | None:
    """Return `record` with objects pasted in, seeded by `key`, or None if it has no room for any.

    With `masks`, each object that has a mask keeps it, and the others have a segmentation of None.
    """
    composite, seed = retry_composite(record, bank, key)
    if not composite:
        return None

    def load_pixels() -> Image.Image:  # It pastes again, so that an export has only one image in memory.
        image = paste_objects(_load_image(record, bank), bank, np.random.default_rng(seed))
        return Image.fromarray(to_array(image.pixels))

    segmentations = [*_encode_original_masks(composite, record), *_encode_pasted_masks(composite)] if masks else ()
    return replace(
        composite.image.record, segmentations=segmentations, caption=None, pixels=load_pixels, is_synthetic=True
    )


def retry_composite(record: Record, bank: ObjectBank, key: object) -> tuple[PasteResult | None, int]:
    """Return the first composite of a few attempts that has a pasted object, and its seed."""
    for attempt in range(_MAX_PASTE_ATTEMPTS):
        seed = derive_seed("composed", key, attempt)
        if composite := build_composite(_load_image(record, bank), bank, np.random.default_rng(seed)):
            break
    return composite, seed


def _load_image(record: Record, bank: ObjectBank) -> LabeledImage:
    return LabeledImage.from_record(read_pixels(record, bank.max_size), record, bank.max_size)


def _encode_original_masks(composite: PasteResult, original: Record) -> Iterator[Segmentation | None]:
    """Yield the visible mask of each original object. One that is unchanged keeps its annotation, unrasterized."""
    is_resized = composite.image.record.frame != original.frame
    for index, row in enumerate(composite.original_rows.tolist()):
        if not (bounds := _get_mask_bounds(original, row)):
            yield None
        elif is_resized or compute_intersections(np.array([bounds]), composite.pasted_regions).any():
            yield encode_mask(composite.image.compute_mask(index))
        else:
            yield original.segmentations[row]


def _encode_pasted_masks(composite: PasteResult) -> Iterator[Segmentation | None]:
    for index, cutout in enumerate(composite.cutouts, len(composite.original_rows)):
        has_invalid_mask = cutout.instance and has_mask(*cutout.instance) and not _get_mask_bounds(*cutout.instance)
        yield None if cutout.is_box or has_invalid_mask else encode_mask(composite.image.compute_mask(index))


def _get_mask_bounds(record: Record, row: int) -> list[float] | None:
    return compute_segmentation_box(record.segmentations[row], record.frame) if record.segmentations else None
