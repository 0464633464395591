"""Converts state dict keys between the original packages and transformers."""

import re

_SAM_TO_ORIGINAL = {
    r"shared_image_embedding.positional_embedding": "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix",
    r"vision_encoder.layers": "image_encoder.blocks",
    r"vision_encoder": "image_encoder",
    r"patch_embed.projection": "patch_embed.proj",
    r"\.point_embed": ".point_embeddings",
    r"(neck|mask_embed).conv(\d)": lambda match: f"{match[1]}.{_get_stride(match) * (int(match[2]) - 1)}",
    r"(neck|mask_embed).layer_norm(\d)": lambda match: f"{match[1]}.{_get_stride(match) * (int(match[2]) - 1) + 1}",
    r"\.mask_embed": ".mask_downscaling",
    r"upscale_conv1": "output_upscaling.0",
    r"upscale_layer_norm": "output_upscaling.1",
    r"upscale_conv2": "output_upscaling.3",
    r"(head|mlps.\d).layers.0": r"\1.layers.1",
    r"proj_in": "layers.0",
    r"proj_out": "layers.2",
    r"layer_norm": "norm",
}

_DINO_TO_TRANSFORMERS = {
    r"^backbone.0.patch_embed.proj": "SWIN.swin.embeddings.patch_embeddings.projection",
    r"^backbone.0.patch_embed": "SWIN.swin.embeddings",
    r"^backbone.0.norm(\d)": lambda match: f"SWIN.hidden_states_norms.stage{int(match[1]) + 1}",
    r"^backbone.0": "SWIN.swin.encoder",
    r"^SWIN": "model.backbone.conv_encoder.model",
    r"(blocks.\d+).norm1": r"\1.layernorm_before",
    r"(blocks.\d+).norm2": r"\1.layernorm_after",
    r"(blocks.\d+).attn.proj": r"\1.attention.o_proj",
    r"(blocks.\d+).attn.qkv": r"\1.attention.{q_proj,k_proj,v_proj}",
    r"(blocks.\d+).attn": r"\1.attention.relative_position_bias",
    r"^bert": "model.text_backbone",
    r"^feat_map": "model.text_projection",
    r"^input_proj": "model.input_proj_vision",
    r"^transformer": "model",
    r"^model.encoder.layers.(\d)": r"model.encoder.layers.\1.deformable_layer",
    r"text_layers.(\d)": r"layers.\1.text_enhancer_layer",
    r"fusion_layers.(\d)": r"layers.\1.fusion_layer",
    r"deformable_layer.norm2": "deformable_layer.final_layer_norm",
    r"deformable_layer.norm1": "deformable_layer.self_attn_layer_norm",
    r"enhancer_layer.norm1": "enhancer_layer.layer_norm_before",
    r"enhancer_layer.norm2": "enhancer_layer.layer_norm_after",
    r"\.norm1": ".encoder_attn_layer_norm",
    r"\.norm2": ".self_attn_layer_norm",
    r"\.norm3": ".final_layer_norm",
    r"gamma_v": "vision_param",
    r"gamma_l": "text_param",
    r"(attn\.|out_|values_|layer_norm_)v(?=_proj|\.)": r"\1vision",
    r"(attn\.|out_|values_|layer_norm_)l(?=_proj|\.)": r"\1text",
    r"linear(\d)": r"fc\1",
    r"in_proj_": "{query,key,value}.",
    r"cross_attn": "encoder_attn",
    r"ca_text": "encoder_attn_text",
    r"catext_norm": "encoder_attn_text_layer_norm",
    r"decoder.norm": "decoder.layer_norm",
    r"ref_point_head": "reference_points_head",
    r"enc_out_bbox": "encoder_output_bbox",
    r"tgt_embed": "query_position_embeddings",
}


def convert_sam_to_original(weights):
    return {_rename_key(name, _SAM_TO_ORIGINAL): weight for name, weight in weights.items()}


def convert_dino_to_transformers(weights):
    converted = {}
    for name, weight in weights.items():
        match re.split(r"[{}]", _rename_key(name, _DINO_TO_TRANSFORMERS)):
            case [prefix, fused, suffix]:
                keys = [prefix + projection + suffix for projection in fused.split(",")]
                converted |= zip(keys, weight.chunk(3), strict=True)
            case [key] if "pooler" not in key and "relative_position_index" not in key:
                converted[key] = weight
    return converted


def _get_stride(match):
    """The neck repeats convolution and norm; the mask embedding adds an activation to each pair."""
    return 2 if match[1] == "neck" else 3


def _rename_key(name, rules):
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name
