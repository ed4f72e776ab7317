"""Tiny multimodal checkpoints: a case of `tiny` as the text model, beside random towers."""

import json
import shutil

import tiny

_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2, "out_hidden_size": 32}
_TOKENS = {"image_token_id": tiny.VOCAB, "video_token_id": tiny.VOCAB + 1}  # so that no text is taken for an image
# By model_type: the case of the text model, and the rest of the config.
WRAPPERS = {
    "gemma3": ("gemma3", {"vision_config": _SIZES | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4-edge",
        {
            "vision_config": _SIZES
            | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2}
            | {"use_clipped_linears": True},  # whose bounds are scalars, and infinite
            "audio_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
            | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8},
        },
    ),
    "gemma4_unified": (
        "gemma4-unified",
        {"vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}},
    ),
    "mistral3": (
        "ministral3",
        {
            "vision_config": _SIZES | {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 4},
            "image_token_index": tiny.VOCAB,
            "tie_word_embeddings": False,
        },
    ),
    "qwen3_5": ("qwen3.5", _TOKENS | {"vision_config": _QWEN, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3.5-moe", _TOKENS | {"vision_config": _QWEN}),
}
PROCESSOR = "preprocessor_config.json"


def write(folder, model_type, checkpoint, **saving):
    import torch
    import transformers

    case, rest = WRAPPERS[model_type]
    text = tiny.loaded_by_transformers(checkpoint(case))
    config = transformers.AutoConfig.for_model(
        model_type, text_config=tiny.config_of(case), **json.loads(json.dumps(rest))
    )
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder, max_shard_size="60KB", **saving)
    for file in checkpoint(case).glob("tokenizer*"):
        shutil.copy(file, folder)
    (folder / PROCESSOR).write_text('{"size": 8}')
    return folder


def loaded(folder):
    """By the wrapper's own class, which must find all of its tensors, and no others."""
    import transformers

    (name,) = tiny.read_json(folder / "config.json")["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert name.endswith("ForConditionalGeneration") and not any(report.values()), report
    return model
