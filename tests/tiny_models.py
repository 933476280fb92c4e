"""A tiny model with random weights, for any of transformers' causal families."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

# Each family has its own names for its sizes, and takes those of these that it knows.
_SIZES = {
    64: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    32: """hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        lru_width attention_hidden_size intermediate_size ffn_dim ffn_hidden_size d_ff dff n_inner d_inner
        decoder_ffn_dim encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size""",
    16: "q_lora_rank kv_lora_rank",
    8: """head_dim d_head kv_channels global_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim
        linear_value_head_dim hidden_size_per_layer_input mamba_d_state state_size ssm_state_size mamba_chunk_size
        chunk_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_hidden_layers n_layer n_layers num_layers decoder_layers num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads rotary_dim sliding_window
        attention_window_size attention_chunk_size window_size""",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk eos_token_id",
    1: "encoder_layers n_group topk_group n_groups mamba_n_groups bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    0.2: "initializer_range init_std",
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8}
_LATENT = {"num_key_value_heads": 4}
_PARTICULAR = {
    "bamba": _MAMBA2 | {"attn_layer_indices": [1, 3]},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA2 | {"layer_types": ["mamba", "attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "dots1": {"n_shared_experts": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def _settings(kind):
    defaults = kind().to_dict()
    settings = {name: size for size, names in _SIZES.items() for name in names.split() if name in defaults}
    if "is_decoder" in defaults:
        settings["is_decoder"] = True
    if "kv_lora_rank" in defaults:
        settings |= _LATENT
    for name, part in kind.sub_configs.items():
        if isinstance(defaults.get(name), dict) and defaults[name].get("model_type") in CONFIG_MAPPING:
            part = defaults[name]["model_type"]
            settings[name] = _settings(CONFIG_MAPPING[part]) | {"model_type": part}
    return settings | _PARTICULAR.get(kind.model_type, {})


def tiny_config(family, **more):
    return CONFIG_MAPPING[family](**_settings(CONFIG_MAPPING[family]) | more)


def tiny_model(family, **more):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(family, **more), dtype=torch.float32).eval()
