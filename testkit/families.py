"""Tiny models of the architectures that differ in ways that matter to the trainer."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from testkit.tiny_model import build_tokenizer

_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 8}
_HYBRID = {**_COMMON, "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA = {
    **_HYBRID,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "llama": _COMMON,
    "qwen3": {**_COMMON, "tie_word_embeddings": True},
    "gemma3_text": {**_COMMON, **_WINDOWS},
    "gemma2": {**_COMMON, **_WINDOWS, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},  # with dropout, and positions that are learnt
    "qwen3_moe": {
        **_COMMON,
        "hidden_size": 48,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
    },
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_next": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "granitemoehybrid": {
        **_HYBRID,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 16,
    },
    "jamba": {**_COMMON, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},  # the first Mamba
    "gemma4_text": {  # its last two layers read the keys of the first two, and full attention has wider heads
        **_COMMON,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "sliding_window": 5,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 512,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "granite": {**_COMMON, "logits_scaling": 3.0},
    "phi": _COMMON,  # its head has a bias
    "lfm2": {**_COMMON, "layer_types": ["conv", "full_attention"]},  # a convolution runs along the row
    "gpt_oss": {**_COMMON, "num_local_experts": 2, "num_experts_per_tok": 1},  # attention has sinks
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},  # its attention can't be replaced
}


def build_family(name, folder, **changes):
    tokenizer = build_tokenizer()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, initializer_range=0.2, **tokens, **(FAMILIES[name] | changes))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
