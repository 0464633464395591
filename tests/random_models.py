"""Real architectures with random weights, saved in the Hub's layout."""

import string

import diffusers
import torch
import transformers

from lightning_synth import miniature

SMALL_UNET = {
    "sample_size": 16,
    "block_out_channels": (16, 32, 32),
    "layers_per_block": 2,
    "down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": 32,
    "attention_head_dim": 2,
    "norm_num_groups": 8,
}
FULL_UNET = {"sample_size": 64, "cross_attention_dim": 768}
FULL_XL_UNET = {
    "block_out_channels": (320, 640, 1280),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2 * 768,
}
VERSIONS = {
    1: {},
    2: {"use_linear_projection": True},
    "gligen": {"attention_type": "gated"},
    "xl": {
        "use_linear_projection": True,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 1, 2),
        "cross_attention_dim": 64,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 16 + 6 * 8,
    },
}
SMALL_TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL_VISION = {**SMALL_TEXT, "image_size": 32, "patch_size": 8}
FULL_TEXT = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}


def load_clip_tokenizer(length=32):
    tokenizer = transformers.CLIPTokenizer.from_pretrained(miniature.MODEL / "tokenizer", model_max_length=length)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return tokenizer, ids | {"max_position_embeddings": length, "pad_token_id": tokenizer.pad_token_id}


def save_stable_diffusion(directory, version=1, full_size=False, reject_all_images=False):
    """Save a Stable Diffusion model and its ControlNet, and return their directories.

    `version` is 1 (predicts noise), 2 (has linear projections and predicts velocity), "xl" or "gligen".
    `reject_all_images` adds a safety checker that rejects every image.
    """
    torch.manual_seed(0)
    tokenizer, ids = load_clip_tokenizer(77 if full_size else 32)
    unet_config = (FULL_UNET if full_size else SMALL_UNET) | VERSIONS[version]
    unet_config |= FULL_XL_UNET if full_size and version == "xl" else {}
    unet = _initialize_zero_weights(diffusers.UNet2DConditionModel(**unet_config))
    widths = (128, 256, 512, 512) if full_size else (8, 8, 8)
    vae = diffusers.AutoencoderKL(
        block_out_channels=widths,
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        layers_per_block=2 if full_size else 1,
        norm_num_groups=32 if full_size else 4,
    )
    text_config = transformers.CLIPTextConfig(**FULL_TEXT if full_size else SMALL_TEXT, **ids, projection_dim=16)
    text = transformers.CLIPTextModel(text_config)
    scheduler = diffusers.PNDMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        steps_offset=1,
        skip_prk_steps=True,
        prediction_type="v_prediction" if version == 2 else "epsilon",
    )
    if version == "xl":
        text_2 = transformers.CLIPTextModelWithProjection(text_config)
        pipeline = diffusers.StableDiffusionXLPipeline(vae, text, text_2, tokenizer, tokenizer, unet, scheduler)
    else:
        checker, extractor = _create_strict_safety_checker() if reject_all_images else (None, None)
        pipeline = diffusers.StableDiffusionPipeline(
            vae, text, tokenizer, unet, scheduler, checker, extractor, requires_safety_checker=False
        )
    pipeline.save_pretrained(directory / "model")

    if version != "gligen":
        embedding = (16, 32, 96, 256) if full_size else (8, 8, 8)
        controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=embedding)
        _initialize_zero_weights(controlnet).save_pretrained(directory / "controlnet")
    return directory / "model", directory / "controlnet"


def save_controlnet_xs(directory, version=1, full_size=False):
    model, _ = save_stable_diffusion(directory, version, full_size)
    adapter = diffusers.ControlNetXSAdapter.from_unet(
        diffusers.UNet2DConditionModel.from_pretrained(model / "unet"),
        size_ratio=0.1 if full_size else 0.5,
        learn_time_embedding=True,
        time_embedding_mix=0.8,
        conditioning_embedding_out_channels=(16, 32, 96, 256) if full_size else (8, 8, 8),
    )
    _initialize_zero_weights(adapter).save_pretrained(directory / "adapter")
    return model, directory / "adapter"


def save_lora(directory, model, rank=4, seed=0, attention_only=False):
    """Save a LoRA for the layer types that LCM-LoRA adapts, or only for the attention projections."""
    from peft import LoraConfig, get_peft_model_state_dict

    torch.manual_seed(seed)
    attention = ["to_q", "to_k", "to_v", "to_out.0"]
    other_layers = [
        "proj_in",
        "proj_out",
        "net.0.proj",
        "net.2",
        "time_emb_proj",
        "conv1",
        "conv2",
        "conv_shortcut",
        "0.conv",
    ]
    config = diffusers.UNet2DConditionModel.load_config(model, subfolder="unet")
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel.from_config(config)
        unet.add_adapter(LoraConfig(r=rank, target_modules=attention if attention_only else attention + other_layers))
    shapes = {name: weight.shape for name, weight in get_peft_model_state_dict(unet).items()}
    weights = {name: 0.3 * torch.randn(shape) / shape[1:].numel() ** 0.5 for name, shape in shapes.items()}
    diffusers.StableDiffusionPipeline.save_lora_weights(directory, weights)
    return directory


def _initialize_zero_weights(model):
    """Make a ControlNet's zero convolutions and GLIGEN's gates nonzero, so that they affect the output."""
    for name, weight in model.named_parameters():
        if "alpha" in name:
            weight.data.fill_(0.5)
        elif weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.05)
    return model


def _create_strict_safety_checker():
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=SMALL_VISION, projection_dim=8))
    checker.concept_embeds_weights.data.fill_(-2)
    return checker, transformers.CLIPImageProcessor(size=32, crop_size=32)


def save_clip(directory):
    torch.manual_seed(0)
    tokenizer, ids = load_clip_tokenizer()
    config = transformers.CLIPConfig(text_config=SMALL_TEXT | ids, vision_config=SMALL_VISION, projection_dim=16)
    transformers.CLIPModel(config).save_pretrained(directory)
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(size=32, crop_size=32), tokenizer).save_pretrained(
        directory
    )
    return directory


def create_bert_tokenizer(words):
    # Grounding DINO delimits phrases with BERT's standard ids for these tokens.
    special_tokens = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}
    tokens = [*(special_tokens.get(index, f"[unused{index}]") for index in range(1030)), *words]
    return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})


def save_grounding_dino(directory):
    torch.manual_seed(0)
    letters = string.ascii_lowercase + string.digits
    tokenizer = create_bert_tokenizer([*letters, *(f"##{letter}" for letter in letters)])
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4]
        ),
        text_config=transformers.BertConfig(**SMALL_TEXT, vocab_size=len(tokenizer)).to_dict(),
        d_model=32,
        num_queries=12,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
    )
    transformers.GroundingDinoForObjectDetection(config).save_pretrained(directory)
    image_processor = transformers.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 192})
    transformers.GroundingDinoProcessor(image_processor, tokenizer).save_pretrained(directory)
    return directory


def save_full_size_grounding_dino(directory, words):
    """Save the Swin-T model. Each of `words` is one token, as most class names are in BERT's vocabulary."""
    torch.manual_seed(0)
    transformers.GroundingDinoForObjectDetection(transformers.GroundingDinoConfig()).save_pretrained(directory)
    image_processor = transformers.GroundingDinoImageProcessor()
    transformers.GroundingDinoProcessor(image_processor, create_bert_tokenizer(words)).save_pretrained(directory)
    return directory


def save_detr(directory, names):
    torch.manual_seed(0)
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
        ),
        d_model=32,
        num_queries=6,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        id2label=dict(enumerate(names)),
    )
    model = transformers.DetrForObjectDetection(config)
    model.class_labels_classifier.bias.data[1] = 10  # Every query predicts the second class.
    model.save_pretrained(directory)
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}).save_pretrained(directory)
    return directory


def save_sam(directory, full_size=False):
    torch.manual_seed(0)
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "global_attn_indexes": []}
    transformers.SamModel(
        transformers.SamConfig(vision_config=None if full_size else vision | {"mlp_dim": 32})
    ).save_pretrained(directory)
    transformers.SamProcessor(transformers.SamImageProcessor()).save_pretrained(directory)
    return directory
