import pytest
import torch
from perception.inputs import SAM
from perception.layouts import convert_sam_to_original
from perception.small_models import save_mm_grounding_dino, save_owl, save_sam2, save_small_sam
from random_models import save_detr, save_grounding_dino

from lightning_synth.data import read_dataset
from lightning_synth.perception.open_set import build_original_dino


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def coco_records(shared_data):
    """Three records with a few large objects, and the class names of their dataset."""
    catalog = read_dataset(shared_data / "tiny_coco")
    candidates = [record for record in catalog.splits["train"] if 2 <= len(record.boxes) <= 8]
    return sorted(candidates, key=lambda record: -record.areas.min())[:3], list(catalog.class_names)


@pytest.fixture(scope="session")
def detr_directory(tmp_path_factory):
    return save_detr(tmp_path_factory.mktemp("detr"), ["cat", "dog"])


@pytest.fixture(scope="session")
def dino_directory(tmp_path_factory):
    return save_grounding_dino(tmp_path_factory.mktemp("dino"))


@pytest.fixture(scope="session")
def sam_directory(tmp_path_factory):
    return save_small_sam(tmp_path_factory.mktemp("sam"))


@pytest.fixture(scope="session")
def mm_dino_directory(tmp_path_factory):
    return save_mm_grounding_dino(tmp_path_factory.mktemp("mm_dino"))


@pytest.fixture(scope="session")
def owlv2_directory(tmp_path_factory):
    return save_owl(tmp_path_factory.mktemp("owlv2"))


@pytest.fixture(scope="session")
def owlvit_directory(tmp_path_factory):
    return save_owl(tmp_path_factory.mktemp("owlvit"), "OwlViT")


@pytest.fixture(scope="session")
def sam2_directory(tmp_path_factory):
    return save_sam2(tmp_path_factory.mktemp("sam2"))


@pytest.fixture
def model_path(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def groundingdino():
    return pytest.importorskip("groundingdino", reason="groundingdino-py is not installed")


@pytest.fixture(scope="session")
def segment_anything():
    return pytest.importorskip("segment_anything", reason="segment-anything is not installed")


@pytest.fixture(scope="session")
def groundingdino_file(groundingdino, tmp_path_factory):
    """Swin-T with random weights, with the nesting, key prefix and unused keys of the published checkpoints."""
    torch.manual_seed(0)
    model = build_original_dino("swin_T_224_1k")
    for weight in model.parameters():  # The box heads and the fusion layers are initialized near zero.
        weight.data += 0.01 * torch.randn_like(weight)
    model.transformer.decoder.norm.weight.data /= 16  # Otherwise every score would be 0 or 1.
    unused = {"label_enc.weight": torch.zeros(2001, 256), "bert.embeddings.position_ids": torch.arange(512)[None]}
    path = tmp_path_factory.mktemp("groundingdino") / "groundingdino_swint_ogc.pth"
    torch.save({"model": {f"module.{name}": weight for name, weight in (model.state_dict() | unused).items()}}, path)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def segment_anything_file(segment_anything, tmp_path_factory):
    """The real ViT-B weights, as a bare state dict like the published one."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    path = tmp_path_factory.mktemp("segment_anything") / "sam_vit_b_01ec64.pth"
    torch.save(convert_sam_to_original(load_file(hf_hub_download(SAM, "model.safetensors"))), path)
    yield path
    path.unlink()
