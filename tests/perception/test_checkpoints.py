import argparse
import sys
from pathlib import Path

import pytest
import torch
import transformers
from perception.inputs import SAM, compute_mask_iou, create_loader
from perception.layouts import convert_dino_to_transformers

from lightning_synth.errors import ModelError
from lightning_synth.perception import load_detector, load_segmenter
from lightning_synth.perception.checkpoints import Checkpoint
from lightning_synth.perception.open_set import BERT_TOKENIZER, build_original_dino

SAM_BIAS, DINO_BIAS = "image_encoder.patch_embed.proj.bias", "backbone.0.patch_embed.proj.bias"
parametrize_load_function = pytest.mark.parametrize(
    "load", [load_segmenter, load_detector], ids=["segment_anything", "groundingdino"]
)


def save_checkpoint(content):
    torch.save(content, "model.pth")
    return "model.pth"


def get_load_error(load, path):
    with pytest.raises(ModelError) as error:
        load(path, create_loader())
    assert "\n" not in str(error.value)
    return str(error.value)


@parametrize_load_function
def test_missing_checkpoint_is_not_treated_as_hub_id(load):
    assert "absent.pth: No such file" in get_load_error(load, "absent.pth")


@parametrize_load_function
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.99])
def test_truncated_checkpoint_raises(load, kept_fraction):
    path = Path(save_checkpoint({"weight": torch.zeros(10_000)}))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    assert "Download it again" in get_load_error(load, path)


@parametrize_load_function
@pytest.mark.parametrize("text", ["<!DOCTYPE html>", "version https://git-lfs.github.com/spec/v1\n"])
def test_text_file_as_checkpoint_raises(load, text):
    Path("model.pth").write_text(text)
    assert "Download it again" in get_load_error(load, "model.pth")


@parametrize_load_function
def test_checkpoint_with_pickled_objects_raises(load):
    assert "could run code" in get_load_error(load, save_checkpoint({"model": {}, "args": argparse.Namespace(lr=1)}))


@parametrize_load_function
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (torch.zeros(1), "no state dict"),
        ({"state_dict": {}, "epoch": 1}, "no state dict"),
        ({"fc.weight": torch.zeros(1)}, "it lacks"),
        ({SAM_BIAS: torch.zeros(5), DINO_BIAS: torch.zeros(5)}, "width of 5"),
    ],
)
def test_checkpoint_of_another_model_raises(load, content, cause):
    assert cause in get_load_error(load, save_checkpoint(content))


@pytest.mark.parametrize(
    ("load", "package", "extra"),
    [
        (load_segmenter, "segment_anything", "segment-anything"),
        (load_detector, "groundingdino.config", "groundingdino"),
    ],
)
def test_missing_extra_reports_install_command(load, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    path = save_checkpoint({SAM_BIAS: torch.zeros(768), DINO_BIAS: torch.zeros(96)})
    assert f'pip install ".[{extra}]"' in get_load_error(load, path)


def test_every_type_of_key_mismatch_is_reported():
    path = save_checkpoint({"weight": torch.zeros(3, 3), "gain": torch.zeros(1)})
    with pytest.raises(ModelError, match=r"1 missing, such as bias; 1 unknown, such as gain; 1 of another shape"):
        Checkpoint(path, "linear").load(lambda: torch.nn.Linear(2, 2))


def test_wrapped_weights_load_and_preserve_random_state():
    weights = torch.nn.Linear(2, 2).state_dict()
    path = save_checkpoint({"model": {f"module.{name}": weight for name, weight in weights.items()}, "epoch": 3})
    before = torch.get_rng_state()
    model = Checkpoint(path, "linear").load(lambda: torch.nn.Linear(2, 2))
    torch.testing.assert_close(model.state_dict(), weights)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("variant", ["vit_b", "vit_l", "vit_h"])
def test_segment_anything_variant_is_detected_from_weights(segment_anything, variant):
    with torch.device("meta"):  # The tensors have shapes and no storage.
        weights = segment_anything.sam_model_registry[variant]().state_dict()
        del weights["mask_decoder.iou_token.weight"]
        assert "(1 missing, such as mask_decoder.iou_token.weight)" in get_load_error(
            load_segmenter, save_checkpoint(weights)
        )


@pytest.mark.slow
def test_segment_anything_agrees_with_transformers_on_real_weights(segment_anything_file, coco_records):
    original, reference = load_segmenter(segment_anything_file, create_loader()), load_segmenter(SAM, create_loader())
    for record in coco_records[0]:
        image, boxes = record.load(), torch.from_numpy(record.boxes)
        assert compute_mask_iou(original(image, boxes), reference(image, boxes)).min() >= 0.95


@pytest.mark.slow
def test_groundingdino_agrees_with_transformers_on_the_same_weights(groundingdino_file, coco_records, tmp_path):
    original = load_detector(groundingdino_file, create_loader()).at_working_size()
    weights = Checkpoint(groundingdino_file, "", ("label_enc.weight", "bert.embeddings.position_ids")).weights
    model = transformers.GroundingDinoForObjectDetection(transformers.GroundingDinoConfig())
    missing, unexpected = model.load_state_dict(convert_dino_to_transformers(weights), strict=False)
    assert not unexpected
    assert all("swin.layernorm" in name for name in missing)  # That layer affects no feature map.
    model.save_pretrained(tmp_path)
    transformers.GroundingDinoProcessor(original.batcher.processor, original.tokenizer).save_pretrained(tmp_path)

    images, names = [coco_records[0][0].load().resize((448, 256))], ["cat", "Hot_Dog", "st. bernard", "giraffe"]
    (detections,), (reference,) = (
        original(images, names),
        load_detector(tmp_path, create_loader()).at_working_size()(images, names),
    )
    assert detections["scores"].std() > 0.01
    for key, tolerance in {"boxes": 0.1, "scores": 1e-3, "labels": 0}.items():
        assert ((detections[key] - reference[key]).abs() <= tolerance).float().mean() > 0.95


@pytest.mark.slow
def test_groundingdino_locks_tokenizer_and_patches_no_package(groundingdino_file):
    from groundingdino.models.GroundingDINO import groundingdino as package

    namespaces, model_loader = (
        (package, package.GroundingDINO, package.get_tokenlizer, transformers.BertModel),
        create_loader(),
    )
    before = [dict(vars(target)) for target in namespaces]
    load_detector(groundingdino_file, model_loader)
    assert all(
        vars(target)[name] is value
        for target, attributes in zip(namespaces, before, strict=True)
        for name, value in attributes.items()
    )
    assert package.BertModelWarper.__module__.startswith("groundingdino")
    assert not hasattr(transformers.BertModel, "get_head_mask")
    assert list(model_loader.revisions) == [BERT_TOKENIZER]


@pytest.mark.slow
def test_groundingdino_detects_swin_b_and_rejects_partial_weights(groundingdino):
    weights = build_original_dino("swin_B_384_22k").state_dict()
    assert load_detector(save_checkpoint(weights), create_loader()).model.backbone[0].embed_dim == 128
    del weights["feat_map.bias"]
    assert "(1 missing, such as feat_map.bias)" in get_load_error(load_detector, save_checkpoint(weights))
    Path("model.pth").unlink()
