"""Generators that reuse their image, arrays or notes between samples, or that edit their inputs in place."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from shapes import Bright, ByColor, Discs, compute_mask_box, write_shapes
from support import create_noise_data, list_pool_images

from lightning_synth import Generator, NewObjects, Paste, Sample, SynthError


class Renderer(Generator):
    """Renders a white square into buffers that it allocates once."""

    def __init__(self, batch_size):
        self.batch_size, self.canvas = batch_size, Image.new("RGB", (64, 64))
        self.boxes, self.labels = np.zeros((1, 4)), [0]
        self.masks, self.notes = torch.zeros(1, 64, 64, dtype=torch.bool), {"corner": [0, 0]}

    def recipe(self):
        return {}

    def render(self, request):
        left, top = np.random.default_rng(request.seed).integers(50, size=2).tolist()
        box = left, top, left + 12, top + 12
        self.canvas.paste("black", (0, 0, 64, 64))
        self.canvas.paste("white", box)
        self.boxes[0], self.labels[0], self.notes["corner"][:] = box, left % 3, (left, top)
        self.masks.zero_()[0, top : top + 12, left : left + 12] = True
        return {"notes": self.notes, "boxes": self.boxes, "labels": self.labels, "masks": self.masks}

    def generate(self, requests):
        return [Sample(self.canvas, **self.render(request)) for request in requests]


class BatchRenderer(Renderer):
    """Renders the whole batch before it constructs a `Sample`, so only the last image is left in the canvas."""

    def generate(self, requests):
        boxes = [self.render(request)["boxes"].copy() for request in requests]
        masks = np.asarray(self.canvas)[None, ..., 0] > 0
        return [Sample(self.canvas, boxes=box, labels=[int(box[0, 0]) % 3], masks=masks) for box in boxes]


@pytest.fixture
def shapes(tmp_path):
    return write_shapes(tmp_path / "shapes", images=6)


@pytest.mark.parametrize("mode", ["cache", "online"])
@pytest.mark.parametrize(("generator_class", "batch_size"), [(Renderer, 1), (Renderer, 4), (BatchRenderer, 4)])
def test_reused_buffers_give_each_sample_its_labels(shapes, mode, generator_class, batch_size):
    data = create_noise_data(shapes, generator_class(batch_size), mode=mode, masks=True, first_label=0)
    examples = [example for batch in data.train_dataloader() for example in zip(*batch, strict=True)]
    synthetic_examples = [(image, target) for image, target in examples if target["is_synthetic"]]
    assert len({tuple(target["boxes"][0].tolist()) for _, target in synthetic_examples}) == 12
    for image, target in synthetic_examples:
        expected_box = compute_mask_box(image[0].numpy() > 0.5)
        assert target["boxes"].tolist() == [expected_box] == [compute_mask_box(target["masks"][0].numpy())]
        assert target["labels"].tolist() == [expected_box[0] % 3]


def test_reused_notes_are_stored_with_their_sample(shapes):
    create_noise_data(shapes, Renderer(4)).generate()
    records = [json.loads(path.with_suffix(".json").read_text()) for path in list_pool_images()]
    assert len(records) == 12
    assert all(record["notes"]["corner"] == record["annotations"]["boxes"][0][:2] for record in records)


def test_new_objects_from_a_reused_canvas_equal_those_from_new_images(shapes):
    class CanvasDiscs(Discs):
        canvas = Image.new("RGB", (32, 32))

        def generate_disc(self, label, rng):
            self.canvas.paste(super().generate_disc(label, rng).image)
            return Sample(self.canvas)

    def generate_objects(generator, pool_dir):
        paste = Paste(4, NewObjects(generator, ByColor(), Bright()))
        create_noise_data(shapes, expansion=1, paste=paste, pool_dir=pool_dir).generate()
        return [(path.name, path.read_bytes()) for path in list_pool_images(pool_dir)]

    expected = generate_objects(Discs(), "reference")
    assert len(expected) == 12
    assert generate_objects(CanvasDiscs(), "reused") == expected


def test_editing_the_source_image_leaves_an_in_memory_dataset_unchanged():
    class Painter(Generator):
        def recipe(self):
            return {}

        def generate(self, requests):
            images = [request.source.record.load() for request in requests]
            for image, request in zip(images, requests, strict=True):
                ImageDraw.Draw(image).point((request.seed % 32, request.seed // 32 % 32), "white")
            return list(map(Sample, images))

    pixels = np.random.default_rng(0).integers(200, size=(4, 32, 32, 3), dtype=np.uint8)
    target = {"boxes": torch.tensor([[2.0, 2, 20, 20]]), "labels": torch.tensor([1])}
    dataset = [(Image.fromarray(image), target) for image in pixels]
    create_noise_data(dataset, Painter(), class_names=["square"], val_fraction=0).generate()
    assert np.array_equal([np.asarray(image) for image, _ in dataset], pixels)
    assert [(np.asarray(Image.open(path)) == 255).all(2).sum() for path in list_pool_images()] == [1] * 8


def test_editing_the_source_boxes_raises_and_leaves_them_unchanged(shapes):
    class Shifter(Renderer):
        def generate(self, requests):
            requests[0].source.record.boxes[:] += 1
            return super().generate(requests)

    data = create_noise_data(shapes, Shifter(1))
    records = data.splits["train"]
    expected_boxes = [record.boxes.tolist() for record in records]
    with pytest.raises(SynthError, match=r"Shifter modified `request.source.record.boxes` of .*train\d.png in place"):
        data.generate()
    assert ([record.boxes.tolist() for record in records], list_pool_images()) == (expected_boxes, [])
