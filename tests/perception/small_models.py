"""Small detectors, segmenters and captioners with random weights, saved in the Hub's layout."""

from string import ascii_lowercase

import torch
import transformers
from random_models import SMALL_TEXT, load_clip_tokenizer, save_grounding_dino
from tokenizers.pre_tokenizers import ByteLevel

QWEN_TOKENS = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}"
)


def save_mm_grounding_dino(directory):
    settings = transformers.AutoConfig.from_pretrained(save_grounding_dino(directory)).to_dict()
    del settings["model_type"]
    model = transformers.MMGroundingDinoForObjectDetection(transformers.MMGroundingDinoConfig(**settings))
    model.save_pretrained(directory)
    return directory


def save_owl(directory, version="Owlv2"):
    """`version` is "Owlv2" or "OwlViT"."""
    torch.manual_seed(0)
    config, model, image_processor, processor = (
        getattr(transformers, version + suffix)
        for suffix in ("Config", "ForObjectDetection", "ImageProcessor", "Processor")
    )
    tokenizer, ids = load_clip_tokenizer()
    vision = SMALL_TEXT | {"image_size": 64, "patch_size": 16}
    detector = model(config(text_config=SMALL_TEXT | ids, vision_config=vision, projection_dim=32))
    for head in (detector.box_head, detector.class_head):  # Otherwise every box and score saturates.
        for weight in head.parameters():
            torch.nn.init.normal_(weight, std=0.1)
    detector.save_pretrained(directory)
    processor(image_processor(size={"height": 64, "width": 64}), tokenizer).save_pretrained(directory)
    return directory


def save_small_sam(directory):
    """Save a SAM for 128-pixel inputs, with a windowed layer, a global layer and nonzero position embeddings."""
    torch.manual_seed(0)
    vision = {"hidden_size": 32, "mlp_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 128}
    vision |= {"window_size": 3, "global_attn_indexes": [1], "output_channels": 32, "num_pos_feats": 16}
    config = transformers.SamConfig(
        vision_config=vision | {"initializer_range": 0.2},
        prompt_encoder_config={"image_size": 128, "hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2},
    )
    _randomize_weights(transformers.SamModel(config)).save_pretrained(directory)
    image_processor = transformers.SamImageProcessor(size={"longest_edge": 128}, pad_size={"height": 128, "width": 128})
    transformers.SamProcessor(image_processor).save_pretrained(directory)
    return directory


def save_sam2(directory):
    torch.manual_seed(0)
    hiera = {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64], "blocks_per_stage": [1, 1, 2, 1]}
    vision = {
        "backbone_config": transformers.Sam2HieraDetConfig(**hiera, image_size=[128, 128], global_attention_blocks=[3]),
        "backbone_channel_list": [64, 32, 16, 8],
        "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
        "fpn_hidden_size": 32,
    }
    config = transformers.Sam2Config(
        vision_config=transformers.Sam2VisionConfig(**vision),
        prompt_encoder_config={"image_size": 128, "hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2},
    )
    _randomize_weights(transformers.Sam2Model(config)).save_pretrained(directory)
    transformers.Sam2Processor(transformers.Sam2ImageProcessor(size={"height": 128, "width": 128})).save_pretrained(
        directory
    )
    return directory


def save_qwen(directory, version=3):
    """Save a Qwen3-VL, or a Qwen2.5-VL if `version` is 2.5. It generates random letters."""
    torch.manual_seed(0)
    ids = {token: index for index, token in enumerate(QWEN_TOKENS + sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(ids, [], extra_special_tokens=QWEN_TOKENS[1:])
    widths = {"hidden_size": 32, "intermediate_size": 32}
    text = widths | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    text |= {"vocab_size": len(ids), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.5}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = widths | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    tokens = {"vision_start_token_id": 1, "vision_end_token_id": 2, "image_token_id": 3, "video_token_id": 4}
    if version == 3:
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **tokens)
        image_processor, video_processor = (
            transformers.Qwen2VLImageProcessor(patch_size=16),
            transformers.Qwen3VLVideoProcessor(),
        )
        processor = transformers.Qwen3VLProcessor(
            image_processor, tokenizer, video_processor, chat_template=QWEN_TEMPLATE
        )
    else:
        vision |= {"fullatt_block_indexes": [0]}
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **tokens)
        image_processor, video_processor = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
        processor = transformers.Qwen2_5_VLProcessor(
            image_processor, tokenizer, video_processor, chat_template=QWEN_TEMPLATE
        )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.generation_config.update(do_sample=True, temperature=0.7)  # As in the published config.
    model.generation_config.suppress_tokens = [
        index for token, index in ids.items() if token not in set(ascii_lowercase)
    ]
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def _randomize_weights(model):
    """The default initialization zeroes some weights, so the masks would not depend on the image or the box."""
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return model
