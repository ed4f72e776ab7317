"""The settings of tiny checkpoints with recurrent layers."""

_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 0.5},
    "rms_norm_eps": 0.2,  # with a small one, transformers' own logits are 2e-4 off those of float64
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
_CONVOLVED = {"layer_types": ["conv", "full_attention"], "norm_eps": 2e-3, "pad_token_id": None}
_MAMBA = {
    "head_dim": 6,
    "mamba_num_heads": 6,
    "mamba_head_dim": 5,
    "ssm_state_size": 7,
    "n_groups": 2,
    "layer_norm_epsilon": 2e-3,
    "chunk_size": 16,
    "time_step_limit": [0.05, 2.0],
}
CASES = {
    "qwen3.5": ("qwen3_5_text", _DELTA | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA | _EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 20}),
    "lfm2": ("lfm2", _CONVOLVED | {"block_multiple_of": 8, "block_ffn_dim_multiplier": 1.5, "conv_bias": True}),
    "lfm2-moe": (
        "lfm2_moe",
        _CONVOLVED | _EXPERTS | {"num_experts": 6, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    ),
    "nemotron-h": (
        "nemotron_h",
        _MAMBA
        | _EXPERTS
        | {
            "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
            "n_routed_experts": 6,
            "moe_shared_expert_intermediate_size": 20,
            "moe_latent_size": 8,
            "routed_scaling_factor": 2.5,
        },
    ),
}
