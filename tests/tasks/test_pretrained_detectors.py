"""Starting from published detectors. Random weights replace them in the libraries' cache directories."""

import shutil
from pathlib import Path
from urllib.error import URLError

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from PIL import Image
from random_models import save_detr
from support import create_noise_data, create_quiet_trainer, fit
from torch.utils.data import DataLoader, Subset
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.functional import to_tensor

from lightning_synth import SynthError
from lightning_synth.cli import main
from lightning_synth.generation import Loader, Workspace
from lightning_synth.perception.detectors import load_detector
from lightning_synth.tasks import DetectionTask

MOBILE = "fasterrcnn_mobilenet_v3_large_320_fpn"
QUICK = [MOBILE, "ssdlite320_mobilenet_v3_large"]
TORCHVISION = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in models.list_models(models.detection, exclude="keypoint*")
]
CLASS_LAYERS = ("box_predictor", "mask_fcn_logits", "cls_logits", "classification_head.module_list")
SMALL = {"min_size": 64, "max_size": 64, "box_batch_size_per_image": 8, "box_score_thresh": 0.0}


@pytest.fixture(autouse=True)
def torch_home(tmp_path, monkeypatch):
    """An empty cache of torchvision's weights, with downloads disabled."""

    def offline(*args, **kwargs):
        raise URLError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    directory = tmp_path / "torch/hub/checkpoints"
    directory.mkdir(parents=True)
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


def save_published_weights(name, directory, weights="DEFAULT", **options):
    torch.save(
        models.get_model(name, **options).state_dict(),
        directory / Path(models.get_model_weights(name)[weights].url).name,
    )


def get_layout(detector):
    """Return what a state dict omits: the layer types, their epsilons and the trainable parameters."""
    layers = [(name, type(layer), getattr(layer, "eps", None)) for name, layer in detector.named_modules()]
    return layers, [name for name, parameter in detector.named_parameters() if parameter.requires_grad]


def assert_checkpoint_matches_task(path, task, class_names):
    image = Image.effect_noise((80, 64), 50).convert("RGB")
    with torch.no_grad():
        (expected,) = task.eval()([to_tensor(image)])
        (loaded,) = DetectionTask.load_from_checkpoint(path).eval()([to_tensor(image)])
        (detections,) = load_detector(path, Loader(Workspace([]), "cpu"))([image], list(class_names))
    assert len(expected["boxes"])
    torch.testing.assert_close(loaded, expected)
    torch.testing.assert_close(detections, expected | {"labels": expected["labels"] - 1})


@pytest.mark.parametrize("name", TORCHVISION)
def test_coco_detectors_keep_all_but_class_layers(name, torch_home):
    save_published_weights(name, torch_home, weights_backbone=None)
    reference, detector = models.get_model(name, weights="DEFAULT"), DetectionTask(3, name).detector
    assert get_layout(detector) == get_layout(reference)
    published_state = reference.state_dict()
    new = [key for key, value in detector.state_dict().items() if not torch.equal(value, published_state[key])]
    assert new
    assert all(any(layer in key for layer in CLASS_LAYERS) for key in new)

    truth = {"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([3]), "masks": torch.ones(1, 64, 64)}
    detector.transform.min_size, detector.transform.max_size = (64,), 64
    if hasattr(detector, "roi_heads"):
        detector.roi_heads.fg_bg_sampler.batch_size_per_image = 8
    with torch.no_grad():
        assert detector([torch.rand(3, 64, 64)] * 2, [truth] * 2)


@pytest.mark.parametrize("name", TORCHVISION)
def test_coco_class_layers_start_from_the_matching_row_or_the_mean(name, torch_home):
    save_published_weights(name, torch_home, weights_backbone=None)
    published_state = models.get_model(name, weights="DEFAULT").state_dict()
    categories = models.get_model_weights(name).DEFAULT.meta["categories"]
    matching_label = categories.index("traffic light")
    class_labels = [label for label, category in enumerate(categories) if label and category != "N/A"]
    state = DetectionTask(2, name, class_names=["raccoon", "Traffic_Light"]).detector.state_dict()
    resized_keys = [key for key, value in state.items() if value.shape != published_state[key].shape]
    assert resized_keys
    for key in resized_keys:
        # Rows are ordered by anchor and then label, except in box regression: by label and then coordinate.
        group_count = 1 if "bbox_pred" in key else len(state[key]) // 3
        published = published_state[key].view(group_count, 91, -1)
        expected = [published[:, 0], published[:, class_labels].mean(1), published[:, matching_label]]
        torch.testing.assert_close(state[key].view(group_count, 3, -1), torch.stack(expected, 1))


def test_missing_weights_error_has_hint():
    with pytest.raises(SynthError, match=r"COCO weights.*TORCH_HOME"):
        DetectionTask(3, MOBILE)


def test_checkpoint_of_pretrained_detector_needs_no_download(scenes, torch_home):
    save_published_weights(MOBILE, torch_home, weights_backbone=None)
    data = create_noise_data(scenes, batch_size=2)
    task = fit(data, DetectionTask(10, MOBILE, model_options=SMALL), max_steps=1, limit_val_batches=0)
    task.trainer.save_checkpoint("saved.ckpt")
    shutil.rmtree(torch_home)
    assert_checkpoint_matches_task("saved.ckpt", task, data.class_names)

    offline = DetectionTask(10, MOBILE, pretrained_backbone=False, model_options=SMALL)
    fit(data, offline, "saved.ckpt", max_steps=2, limit_val_batches=0)
    assert get_layout(offline.detector) == get_layout(task.detector)


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        ("ssdlite320_mobilenet_v3_large", "mobilenet_v3_large"),  # narrower under COCO's weights
        pytest.param("fasterrcnn_resnet50_fpn", "resnet50", marks=pytest.mark.slow),  # another epsilon
        pytest.param("fasterrcnn_resnet50_fpn_v2", "resnet50", marks=pytest.mark.slow),  # had no pretrained backbone
    ],
)
def test_checkpoint_without_pretrained_key_keeps_its_layers(name, backbone, torch_home):
    save_published_weights(backbone, torch_home, "IMAGENET1K_V1")
    reference = models.get_model(name, num_classes=4)
    shutil.rmtree(torch_home)
    settings = {"num_classes": 3, "model": name, "pretrained_backbone": True, "model_options": None}
    state = {f"detector.{key}": value for key, value in reference.state_dict().items()}
    torch.save({"hyper_parameters": settings, "state_dict": state, "pytorch-lightning_version": "2.6.0"}, "old.ckpt")
    assert get_layout(DetectionTask.load_from_checkpoint("old.ckpt").detector) == get_layout(reference)


def test_backbone_alone_can_be_pretrained(torch_home):
    save_published_weights("mobilenet_v3_large", torch_home, "IMAGENET1K_V1")
    body = DetectionTask(3, MOBILE, pretrained_detector=False).detector.backbone.body
    assert torch.equal(body["0"][0].weight, models.mobilenet_v3_large(weights="IMAGENET1K_V1").features[0][0].weight)
    assert isinstance(body["0"][1], FrozenBatchNorm2d)


def test_pretrained_timm_backbone_freezes_first_stage_and_statistics(scenes, tmp_path):
    import timm

    published = timm.create_model("test_resnet")
    timm.models.save_for_hf(published, tmp_path / "timm", safe_serialization=True)
    task = DetectionTask(10, "tiny", model_options={"backbone": f"local-dir:{tmp_path / 'timm'}", "score_thresh": 0.0})
    data = create_noise_data(scenes)
    fit(data, task, max_steps=2, limit_val_batches=0).trainer.save_checkpoint("saved.ckpt")
    body, published_state = task.detector.backbone.body.state_dict(), published.state_dict()
    changed = [key for key, value in body.items() if not torch.equal(value, published_state[key])]
    assert {key.split(".")[0] for key in changed} == {"layer2", "layer3"}
    assert not any("bn" in key for key in changed)
    (tmp_path / "timm/model.safetensors").unlink()
    assert_checkpoint_matches_task("saved.ckpt", task, data.class_names)


def compute_gradient_norm(task):
    return float(
        torch.nn.utils.get_total_norm([parameter.grad for parameter in task.parameters() if parameter.requires_grad])
    )


def save_transformer(model_type, directory, **processor_settings):
    """A small model of five classes."""
    if model_type == "detr":
        return str(save_detr(directory, "abcde"))
    torch.manual_seed(0)
    shared = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 12, "num_labels": 5}
    processor = transformers.RTDetrImageProcessor
    if model_type == "rf_detr":
        vit = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 64}
        backbone = transformers.RfDetrDinov2Config(**vit, num_windows=2, out_features=["stage1", "stage2"])
        specific, processor = {"group_detr": 2, "c2f_num_blocks": 1}, transformers.RfDetrImageProcessor
    else:
        widths = {"hidden_sizes": [16] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
        stages = {f"stage_{name}_channels": [16] * 4 for name in ("in", "mid", "out")}
        backbone = (
            transformers.HGNetV2Config(**widths, **stages, stem_channels=[3, 8, 16], stage_numb_of_layers=[1] * 4)
            if model_type == "d_fine"
            else transformers.RTDetrResNetConfig(**widths, embedding_size=16, layer_type="basic")
        )
        specific = {"encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3, "encoder_hidden_dim": 32}
        specific |= {"encoder_ffn_dim": 32, "num_denoising": 8}
    config = transformers.AutoConfig.for_model(model_type, backbone_config=backbone, **shared, **specific)
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(directory)
    processor(**{"size": {"height": 64, "width": 64}} | processor_settings).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("model_type", ["detr", "rt_detr", "rt_detr_v2", "d_fine", "rf_detr"])
def test_transformers_detectors_train_new_head_and_reload_without_directory(model_type, scenes, tmp_path):
    directory = save_transformer(model_type, tmp_path / "published")
    published_state = transformers.AutoModelForObjectDetection.from_pretrained(directory).state_dict()
    task = DetectionTask(10, directory)
    for key, value in task.detector.model.state_dict().items():
        assert torch.equal(value, published_state[key]) or (
            value.shape != published_state[key].shape and value.isfinite().all()
        ), key

    data = create_noise_data(scenes, batch_size=2)
    norms = []
    recorder = LambdaCallback(on_train_batch_end=lambda *_: norms.append(compute_gradient_norm(task)))
    trainer = fit(data, task, max_steps=1, limit_train_batches=1, limit_val_batches=1, callbacks=[recorder]).trainer
    assert trainer.callback_metrics["val_map"] >= 0
    assert [group["initial_lr"] for group in trainer.optimizers[0].param_groups] == pytest.approx([1e-4, 1e-5])
    assert norms == pytest.approx([0.1], abs=1e-3)
    trainer.save_checkpoint("saved.ckpt")

    images, targets = next(iter(data.train_dataloader()))
    targets[1] |= {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long)}
    losses = task.train().sample_losses((images, targets))
    assert losses.shape == (2,)
    assert losses.isfinite().all()
    task.zero_grad()
    losses[1].backward()  # DDP fails on a parameter with no gradient
    assert all(parameter.grad is not None for parameter in task.parameters() if parameter.requires_grad)

    shutil.rmtree(directory)
    assert_checkpoint_matches_task("saved.ckpt", task, data.class_names)


@pytest.mark.parametrize("model_type", ["detr", "rt_detr", "rt_detr_v2", "d_fine", "rf_detr"])
def test_transformers_class_layers_start_from_the_matching_row_or_the_mean(model_type, tmp_path):
    directory = save_transformer(model_type, tmp_path)
    published_model = transformers.AutoModelForObjectDetection.from_pretrained(directory)
    published_state, class_names = published_model.state_dict(), ["raccoon", published_model.config.id2label[3]]
    state = DetectionTask(2, directory, class_names=class_names).detector.model.state_dict()
    resized_keys = [key for key, value in state.items() if value.shape != published_state[key].shape]
    assert resized_keys
    for key in resized_keys:
        class_rows, no_object_rows = published_state[key][:5], published_state[key][5:]
        expected = torch.cat([class_rows.mean(0, keepdim=True), class_rows[3:4], no_object_rows])
        torch.testing.assert_close(state[key], expected)


@pytest.mark.parametrize("has_loaded_weights", [False, True])
def test_class_names_of_the_data_select_rows_unless_weights_were_loaded(scenes, tmp_path, has_loaded_weights):
    directory, data = save_detr(tmp_path, ["dog", "bag", "cat"]), create_noise_data(scenes, batch_size=2)
    expected = transformers.DetrForObjectDetection.from_pretrained(directory).class_labels_classifier.weight[1]
    task = DetectionTask(data.num_classes, str(directory), learning_rate=0)
    if has_loaded_weights:
        state = {key: value + ("class_labels" in key) for key, value in task.state_dict().items()}
        task.load_state_dict(state)
        expected = state["detector.model.class_labels_classifier.weight"][0]
    fit(data, task, max_steps=1, limit_val_batches=0)
    actual = task.detector.model.class_labels_classifier.weight[data.class_names.index("bag")]
    torch.testing.assert_close(actual, expected)


PADDED = {"size": {"max_height": 64, "max_width": 64}, "do_pad": True, "pad_size": {"height": 64, "width": 64}}


@pytest.mark.parametrize(
    ("model_type", "options", "expected"),
    [
        ("detr", {}, [0.25, 0.5, 0.25, 0.5]),  # padded to the other image, which its pixel mask compensates for
        ("rt_detr", {}, [0.25, 0.5, 0.25, 0.5]),
        ("rt_detr", PADDED, [0.25, 0.25, 0.25, 0.25]),  # it sees a square whose lower half is padding
    ],
)
def test_labels_are_converted_to_and_from_transformers_format(model_type, options, expected, tmp_path):
    task, model_inputs = DetectionTask(3, save_transformer(model_type, tmp_path), model_options=options), {}
    images = [torch.ones(3, 40, 80), torch.ones(3, 80, 40)]
    truth = {"boxes": torch.tensor([[10.0, 10, 30, 30]]), "labels": torch.tensor([3])}

    def return_labels_as_outputs(model, args, inputs, outputs):
        model_inputs.update(inputs)
        (label,), (box,) = model_inputs["labels"][0]["class_labels"], model_inputs["labels"][0]["boxes"]
        outputs.logits, outputs.pred_boxes = torch.zeros_like(outputs.logits), box.expand_as(outputs.pred_boxes)
        outputs.logits[..., label] = 9

    task.detector.model.register_forward_hook(return_labels_as_outputs, with_kwargs=True)
    task.detector(images, [truth, truth])
    assert model_inputs["labels"][0]["class_labels"].tolist() == [2]
    assert model_inputs["labels"][0]["boxes"][0].tolist() == expected
    assert model_inputs["pixel_values"].max() == pytest.approx(2.64 if model_type == "detr" else 1, abs=0.01)
    detections = task.eval()(images)[0]
    torch.testing.assert_close({name: detections[name][:1] for name in truth}, truth)


def test_load_report_is_shown_only_if_more_than_head_is_reinitialized(tmp_path, caplog, monkeypatch):
    def is_reported(**options):
        caplog.clear()
        DetectionTask(3, directory, model_options=options)
        return "LOAD REPORT" in caplog.text

    directory = save_transformer("detr", tmp_path)
    monkeypatch.setattr(transformers.logging.get_logger(), "handlers", [caplog.handler])
    assert not is_reported(size={"height": 32, "width": 32})
    assert is_reported(num_queries=7)
    transformers.DetrConfig.from_pretrained(directory, decoder_layers=2).save_pretrained(directory)
    assert is_reported()


def test_invalid_transformers_settings_raise(tmp_path):
    directory = save_transformer("detr", tmp_path)
    with pytest.raises(SynthError, match=r"no setting \['min_size'\].*`size`"):
        DetectionTask(3, directory, model_options={"min_size": 64})
    with pytest.raises(SynthError, match="no weights for its backbone alone"):
        DetectionTask(3, directory, pretrained_detector=False)
    transformers.YolosConfig().save_pretrained(tmp_path / "yolos")
    with pytest.raises(SynthError, match=r"is a yolos model.*rf_detr"):
        DetectionTask(3, str(tmp_path / "yolos"))


def test_command_line_trains_and_resumes_transformers_detector(scenes, tmp_path):
    args = [
        f"--data.root={scenes}",
        "--data.expansion=1",
        f"--model.model={save_transformer('d_fine', tmp_path / 'm')}",
    ]
    args += ["--trainer.accelerator=cpu", "--trainer.limit_train_batches=1", "--trainer.limit_val_batches=0"]
    main(["fit", *args, "--trainer.max_epochs=1"])
    (first,) = Path().rglob("*.ckpt")
    main(["fit", *args, "--trainer.max_epochs=2", f"--ckpt_path={first}"])
    task = DetectionTask.load_from_checkpoint(next(Path().rglob("epoch=1*.ckpt")))
    assert task.class_names == list(create_noise_data(scenes).class_names)


@pytest.mark.slow
def test_real_detr_learns_new_labels(shared_data):
    torch.manual_seed(0)
    data = create_noise_data(shared_data / "playing_cards", expansion=1, batch_size=2)
    loader = DataLoader(Subset(data.train_dataset(), [0, 1]), batch_size=2, collate_fn=data.collate_fn)
    size = {"size": {"shortest_edge": 160, "longest_edge": 224}}
    task = DetectionTask(data.num_classes, "facebook/detr-resnet-50", model_options=size, learning_rate=2e-4)
    fit(loader, task, max_epochs=25, limit_val_batches=0)
    assert create_quiet_trainer().validate(task, loader, verbose=False)[0]["val_map_50"] > 0.3
