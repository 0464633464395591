"""Recent model families, small and with random weights, saved in the Hub's layout.

Each `save_...` returns the model directory. Generate at about 64 pixels: some pipelines always default to 1024.
"""

import json

import diffusers
import torch
import transformers
from random_models import SMALL_TEXT, load_clip_tokenizer, save_stable_diffusion
from tokenizers.pre_tokenizers import ByteLevel

QWEN_TOKENS = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
QWEN_HIDDEN_SIZE = 16
SMALL_QWEN = {
    "hidden_size": QWEN_HIDDEN_SIZE,
    "intermediate_size": QWEN_HIDDEN_SIZE,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def save_sdxl(directory):
    return save_stable_diffusion(directory, "xl")[0]


def save_sd3(directory):
    """Two CLIPs and a T5. It generates at 32 pixels by default, and at 128 at most."""
    torch.manual_seed(0)
    tokenizer, ids = load_clip_tokenizer()
    clip = transformers.CLIPTextConfig(**SMALL_TEXT, **ids, projection_dim=16)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *map(chr, range(33, 127))]
    t5_tokenizer = transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0)
    t5 = transformers.T5Config(vocab_size=len(pieces), d_model=64, d_kv=8, d_ff=16, num_layers=1, num_heads=1)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=64,
        caption_projection_dim=32,
        pooled_projection_dim=32,
        pos_embed_max_size=16,
    )
    diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_build_vae(diffusers.AutoencoderKL, latent_channels=16, scaling_factor=1.5305, shift_factor=0.0609),
        text_encoder=transformers.CLIPTextModelWithProjection(clip),
        tokenizer=tokenizer,
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip),
        tokenizer_2=tokenizer,
        text_encoder_3=transformers.T5EncoderModel(t5),
        tokenizer_3=t5_tokenizer,
    ).save_pretrained(directory)
    return directory


def save_flux2_klein(directory, is_distilled=False):
    """The base model, unless `is_distilled`. Its pipeline reads the text encoder's layers 9, 18 and 27."""
    torch.manual_seed(0)
    tokenizer = _build_qwen_tokenizer()
    vae = _build_vae(diffusers.AutoencoderKLFlux2)
    vae.bn.running_mean.normal_(std=0.1)  # The latent statistics, which default to 0 and 1.
    vae.bn.running_var.uniform_(0.5, 2)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=3 * QWEN_HIDDEN_SIZE,
        timestep_guidance_channels=16,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
    )
    diffusers.Flux2KleinPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=vae,
        text_encoder=transformers.Qwen3ForCausalLM(_build_qwen3_config(tokenizer, layers=28)),
        tokenizer=tokenizer,
        transformer=transformer,
        is_distilled=is_distilled,
    ).save_pretrained(directory)
    return directory


def save_z_image(directory):
    torch.manual_seed(0)
    tokenizer = _build_qwen_tokenizer()
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=QWEN_HIDDEN_SIZE,
        axes_dims=[8, 4, 4],
    )
    for padding in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(padding)
    diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_build_vae(diffusers.AutoencoderKL, scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=transformers.Qwen3Model(_build_qwen3_config(tokenizer, layers=2)),
        tokenizer=tokenizer,
        transformer=transformer,
    ).save_pretrained(directory)
    return directory


def save_qwen_image_edit(directory):
    """Its pipeline reads every image at a megapixel, so the autoencoder is narrow and downscales by 16."""
    torch.manual_seed(0)
    tokenizer = _build_qwen_tokenizer()
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    text = {"num_hidden_layers": 1, "vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "fullatt_block_indexes": [0]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=SMALL_QWEN | text | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": QWEN_HIDDEN_SIZE},
        vision_start_token_id=1,
        vision_end_token_id=2,
        image_token_id=3,
        video_token_id=4,
    )
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 28**2, "longest_edge": 112**2})
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=2,
        z_dim=4,
        dim_mult=[1, 2, 2, 4, 4],
        num_res_blocks=1,
        temperal_downsample=[False] * 4,
        latents_mean=[0.1] * 4,
        latents_std=[1.5] * 4,
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=1,
        joint_attention_dim=QWEN_HIDDEN_SIZE,
        axes_dims_rope=(8, 4, 4),
    )
    diffusers.QwenImageEditPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae,
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=tokenizer,
        processor=transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor()),
        transformer=transformer,
    ).save_pretrained(directory)
    return directory


def save_geodiffusion(directory):
    """Stable Diffusion with a token for each point of a 16 by 8 grid. Its prompts are limited to 32 tokens."""
    model, _ = save_stable_diffusion(directory)
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(model)
    pipeline.tokenizer.add_tokens([f"<l{index}>" for index in range(16 * 8)])
    pipeline.text_encoder.resize_token_embeddings(len(pipeline.tokenizer), mean_resizing=False)
    pipeline.save_pretrained(model := directory / "geodiffusion")
    config = {"dataset": "coco_stuff", "prompt_template": "An image with {bbox}", "num_bucket_per_side": [16, 8]}
    config |= {"max_num_bbox": 18, "width": 64, "height": 48, "cfg_scale": 4.5, "num_inference_steps": 2, "nsamples": 1}
    (model / "generation_config.json").write_text(json.dumps(config))
    return model


def _build_vae(vae_class, latent_channels=4, **options):
    """Return an autoencoder that downscales by 4."""
    return vae_class(
        block_out_channels=(8, 8, 8),
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        layers_per_block=1,
        latent_channels=latent_channels,
        norm_num_groups=4,
        **options,
    )


def _build_qwen_tokenizer():
    ids = {token: index for index, token in enumerate(QWEN_TOKENS + sorted(ByteLevel.alphabet()))}
    return transformers.Qwen2Tokenizer(ids, [], extra_special_tokens=QWEN_TOKENS[1:], chat_template=CHAT_TEMPLATE)


def _build_qwen3_config(tokenizer, layers):
    return transformers.Qwen3Config(
        **SMALL_QWEN, head_dim=8, num_hidden_layers=layers, vocab_size=len(tokenizer), initializer_range=0.2
    )
