"""The behavior that all built-in detectors and segmenters share."""

import gc
import weakref

import pytest
import torch
from perception.inputs import IMAGE, create_loader, create_noise_image, parametrize_model_path
from torchvision.transforms.functional import to_tensor

from lightning_synth import SynthError, miniature
from lightning_synth.generation import Loader, MicroBatcher, Workspace
from lightning_synth.perception import (
    detect_objects,
    download_detector,
    download_segmenter,
    load_detector,
    load_segmenter,
    segment_image,
    segment_images,
)

NAMES = ["cat", "dog"]
DINOS = ["dino_directory", "mm_dino_directory", pytest.param("groundingdino_file", marks=pytest.mark.slow)]
DETECTORS = ["detr_directory", "owlv2_directory", *DINOS]
SEGMENTERS = ["sam_directory", "sam2_directory", pytest.param("segment_anything_file", marks=pytest.mark.slow)]


def compute_match_fraction(first, second, key, tolerance):
    """Nearly equal scores may reorder a few of Grounding DINO's queries, so not all values match."""
    return torch.isclose(first[key], second[key], rtol=0, atol=tolerance).float().mean()


def inject_overflow(model):
    """Make one value of each linear layer infinite wherever it computes in float16."""

    def set_infinity(layer, args, output):
        if output.dtype == torch.float16:
            output.view(-1)[0] = torch.inf

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(set_infinity)


def record_batch_sizes(detector, max_batch_size=None):
    """Return a list that receives each batch size. Simulate an out-of-memory error above `max_batch_size`."""

    def record_size(layer, args):
        sizes.append(len(args[0]))
        if max_batch_size and sizes[-1] > max_batch_size:
            raise torch.OutOfMemoryError

    sizes = []
    first_convolution = next(
        layer
        for layer in detector.model.modules()
        if getattr(layer, "in_channels", None) == 3 and isinstance(layer, torch.nn.Conv2d)
    )
    first_convolution.register_forward_pre_hook(record_size)
    return sizes


@pytest.fixture
def large_micro_batches(monkeypatch):
    """Use micro-batches as large as on a GPU."""
    monkeypatch.setattr(MicroBatcher, "for_pixels", lambda *_: MicroBatcher(10**8))


@parametrize_model_path(SEGMENTERS)
def test_batched_segmentation_matches_single_image(model_path, large_micro_batches):
    segmenter, images = (
        load_segmenter(model_path, create_loader()),
        [IMAGE, IMAGE, create_noise_image(60, 70), create_noise_image(90, 60, seed=1)],
    )
    boxes = [torch.tensor([[5.0, 5, 30, 40], [20, 10, 55, 50]])[:count] for count in (2, 0, 1, 2)]
    for image, image_boxes, masks in zip(images, boxes, segment_images(segmenter, images, boxes), strict=True):
        expected = segment_image(segmenter, image, image_boxes)
        assert masks.shape == expected.shape
        assert (masks != expected).sum() <= 0.001 * masks.numel()


@parametrize_model_path(DETECTORS)
def test_detector_permanently_halves_batch_size_after_out_of_memory(model_path, large_micro_batches):
    detector = load_detector(model_path, create_loader())
    batch_sizes = record_batch_sizes(detector, max_batch_size=2)
    assert len(detect_objects(detector.at_working_size(), [IMAGE] * 4, NAMES, 0)) == 4
    assert len(detect_objects(detector.at_working_size(), [IMAGE] * 3, NAMES, 0)) == 3
    assert batch_sizes == [4, 2, 2, 2, 1]


@parametrize_model_path(DETECTORS)
def test_detector_accepts_tensors_and_scales_boxes_to_output_size(model_path):
    detector = load_detector(model_path, create_loader()).at_working_size()
    (detections,) = detect_objects(detector, [IMAGE], NAMES, 0)
    (scaled,) = detect_objects(detector, to_tensor(IMAGE)[None], NAMES, 0, output_sizes=[(900, 300)])
    assert len(detections.boxes)
    torch.testing.assert_close(scaled.boxes, detections.boxes * torch.tensor([10, 5, 10, 5]))
    torch.testing.assert_close(scaled.scores, detections.scores)


@parametrize_model_path([*DETECTORS, *SEGMENTERS])
def test_load_registers_model_and_download_allocates_no_weights(model_path):
    is_segmenter = "sam" in model_path.name
    workspace, allocated_sizes = Workspace([]), []
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, weight: allocated_sizes.append(0 if weight.is_meta else weight.numel())
    ):
        (download_segmenter if is_segmenter else download_detector)(model_path, Loader(workspace, "cpu"))
    assert sum(allocated_sizes) < 1000  # Grounding DINO always creates one small embedding on the CPU.
    assert not workspace.models
    (load_segmenter if is_segmenter else load_detector)(model_path, Loader(workspace, "cpu"))
    assert len(workspace.models) == 1


@parametrize_model_path(DETECTORS)
def test_detector_returns_boxes_in_pixels_of_each_image(model_path):
    images = [create_noise_image(300, 60), create_noise_image(60, 300)]
    wide, tall = detect_objects(load_detector(model_path, create_loader()).at_working_size(), images, NAMES, 0)
    assert wide.boxes[:, 2].max() > 60 >= wide.boxes[:, 3].max()
    assert tall.boxes[:, 3].max() > 60 >= tall.boxes[:, 2].max()


@parametrize_model_path(DETECTORS)
def test_batched_detection_matches_single_image(model_path, large_micro_batches):
    detector, images = (
        load_detector(model_path, create_loader()).at_working_size(),
        [IMAGE, create_noise_image(60, 70), create_noise_image(45, 30, seed=1)],
    )
    batch_sizes = record_batch_sizes(detector)
    batch_detections = detector(images, NAMES)
    assert batch_sizes in ([2, 1], [3])  # OWLv2 has a fixed input size.
    for image, detections in zip(images, batch_detections, strict=True):
        (expected,) = detector([image], NAMES)
        assert compute_match_fraction(detections, expected, "boxes", 0.01) > 0.95
        assert compute_match_fraction(detections, expected, "scores", 1e-4) > 0.95


@parametrize_model_path(DETECTORS)
@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)])
def test_detector_handles_extreme_image_sizes(model_path, size):
    (detections,) = load_detector(model_path, create_loader()).at_working_size()([create_noise_image(*size)], NAMES)
    assert len(detections["boxes"]) > 0
    assert detections["boxes"].isfinite().all()


@parametrize_model_path(DETECTORS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_detector_returns_float32(model_path, dtype):
    detector, output_dtypes = load_detector(model_path, create_loader(dtype)).at_working_size(), set()
    for layer in detector.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda layer, args, output: output_dtypes.add(output.dtype))
    (detections,) = detector([IMAGE], NAMES)
    assert output_dtypes == {dtype, torch.float32}
    assert detections["boxes"].dtype == detections["scores"].dtype == torch.float32
    assert not torch.equal(detections["scores"], detections["scores"].to(dtype).float())
    (expected,) = load_detector(model_path, create_loader()).at_working_size()([IMAGE], NAMES)
    assert (detections["scores"].mean() - expected["scores"].mean()).abs() < 0.02


@parametrize_model_path(DETECTORS)
def test_detector_falls_back_to_float32_after_overflow(model_path):
    full, half = (load_detector(model_path, create_loader(dtype)).at_working_size() for dtype in ("float32", "float16"))
    for detector in (full, half):
        inject_overflow(detector.model)
    torch.testing.assert_close(half([IMAGE], NAMES), full([IMAGE], NAMES))


@parametrize_model_path(SEGMENTERS[:2])
def test_segmenter_falls_back_to_float32_after_overflow(model_path):
    full, half = (load_segmenter(model_path, create_loader(dtype)) for dtype in ("float32", "float16"))
    for segmenter in (full, half):
        inject_overflow(segmenter.model)
    boxes = torch.tensor([[5.0, 5, 50, 50]])
    assert full(IMAGE, boxes).any()
    assert torch.equal(half(IMAGE, boxes), full(IMAGE, boxes))


@parametrize_model_path(DETECTORS)
def test_deleted_detector_frees_weights_without_garbage_collection(model_path):
    detector = load_detector(model_path, create_loader("bfloat16"))
    weights = [weakref.ref(weight) for weight in detector.model.parameters()]
    gc.collect()
    del detector
    assert not any(weight() is not None for weight in weights)


@parametrize_model_path(DINOS)
def test_grounding_dino_splits_class_names_beyond_256_tokens(model_path):
    detector = load_detector(model_path, create_loader()).at_working_size()
    names = [" ".join(f"abcdef{index:03}") for index in range(60)]
    (detections,) = detector([IMAGE], names)  # A name and its dot are 10 tokens, so a prompt has 25 names.

    chunks = [(start, detector([IMAGE], names[start : start + 25])[0]) for start in (0, 25, 50)]
    assert torch.equal(detections["labels"], torch.cat([chunk["labels"] + start for start, chunk in chunks]))
    assert torch.equal(detections["scores"], torch.cat([chunk["scores"] for _, chunk in chunks]))


@parametrize_model_path(DINOS)
def test_grounding_dino_caches_text_features(model_path):
    detector, called_layers = load_detector(model_path, create_loader()), []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda layer, *_: called_layers.append(type(layer).__name__)
    ):
        first, _, repeated = (detector.at_working_size()([IMAGE], names) for names in (NAMES, ["bus"], NAMES))
    assert called_layers.count("BertModel") == 2
    torch.testing.assert_close(first, repeated)


@parametrize_model_path([*DINOS, "owlv2_directory"])
def test_open_set_detector_rejects_class_name_without_words(model_path):
    with pytest.raises(SynthError, match="class_prompts"):
        load_detector(model_path, create_loader())([IMAGE], ["cat", "?"])


@parametrize_model_path([*DINOS, "owlv2_directory"])
def test_recon_runs_with_open_set_detector(model_path):
    recon = miniature.recon(detector=model_path, num_inference_steps=4, rectify_at=[0.5], score_threshold=1)
    assert recon.augment(IMAGE, [[5, 5, 50, 50]], ["St. Bernard"]).image.size == IMAGE.size


@parametrize_model_path(SEGMENTERS)
def test_sam_returns_one_mask_per_box_across_micro_batches(model_path):
    segmenter = load_segmenter(model_path, create_loader())
    boxes = torch.tensor([[left, 5, left + 20, 50] for left in range(18)], dtype=torch.float32)
    masks = segmenter(IMAGE, boxes)
    assert (masks.shape, masks.dtype) == ((18, 60, 90), torch.bool)
    assert (masks[17] == segment_image(segmenter, to_tensor(IMAGE), boxes[17:])[0]).float().mean() > 0.99


@parametrize_model_path(SEGMENTERS)
def test_recon_runs_with_sam(model_path):
    recon = miniature.recon(segmenter=model_path, num_inference_steps=2, rectify_at=())
    assert recon.augment(IMAGE, [[5, 5, 50, 50]], ["cat"]).image.size == IMAGE.size
