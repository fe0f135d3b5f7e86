"""A tiny random checkpoint of any causal model that transformers has, from its default config."""

import torch
import transformers

from tests.rig.checkpoints import END, VOCABULARY, auto_class, save_random

LAYERS, WINDOW = 4, 11
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    128: "max_position_embeddings n_positions max_seq_len",
    96: "intermediate_size ffn_dim ffn_hidden_size d_ff intermediate_size_mlp "
    "dense_intermediate_size",
    64: "hidden_size n_embd d_model word_embed_proj_dim embedding_size out_hidden_size "
    "vision_output_dim projector_input_dim projector_output_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank",
    16: "head_dim v_head_dim qk_nope_head_dim hidden_size_per_layer_input",
    WINDOW: "sliding_window attention_chunk_size",
    8: "qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads "
    "depth num_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk n_group",
    1: "topk_group first_k_dense_replace",
    END: "bos_token_id eos_token_id pad_token_id",
}
_BY_FIELD = {field: size for size, fields in _SIZES.items() for field in fields.split()}
_ROUTED = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_SPECIAL = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": _ROUTED,
    "dots1": _ROUTED,
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
}
_MOST_PARAMETERS = 30_000_000


def default_config(kind):
    """Gemma 4's drafter has no valid one of its own."""
    plain = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    given = {"text_config": plain} if kind == "gemma4_assistant" else {}
    return transformers.AutoConfig.for_model(kind, **given)


def tiny_config(kind):
    return transformers.AutoConfig.for_model(kind, **_shrunk(default_config(kind).to_dict()))


def save_tiny(folder, kind):
    config = tiny_config(kind)
    build = auto_class(config).from_config
    with torch.device("meta"):
        if build(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError(f"{kind} has sizes that were not made small")
    torch.manual_seed(0)
    return save_random(build(config), folder, spread=0.15)


def _shrunk(default):
    """Sizes that the default leaves open stay so, and so do those that it works out itself."""
    given = {field: size for field, size in _BY_FIELD.items() if default.get(field) is not None}
    if "kv_lora_rank" in given:
        given |= {"num_key_value_heads": LAYERS}
        given.pop("head_dim", None)
    for part in "text_config", "vision_config":
        if inner := default.get(part):
            given[part] = _shrunk(inner) | {"model_type": inner["model_type"]}
    return given | _SPECIAL.get(default["model_type"], {})
