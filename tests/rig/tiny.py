"""A tiny random checkpoint of any causal model that transformers has, from its default config."""

import torch
import transformers

from tests.rig.checkpoints import END, VOCABULARY, save_random

LAYERS, WINDOW = 4, 11
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    128: "max_position_embeddings n_positions max_seq_len",
    96: "intermediate_size ffn_dim ffn_hidden_size d_ff intermediate_size_mlp "
    "dense_intermediate_size",
    64: "hidden_size n_embd d_model word_embed_proj_dim embedding_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank",
    16: "head_dim v_head_dim qk_nope_head_dim hidden_size_per_layer_input",
    WINDOW: "sliding_window attention_chunk_size",
    8: "qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk n_group",
    1: "topk_group first_k_dense_replace",
    END: "bos_token_id eos_token_id pad_token_id",
}
_BY_FIELD = {field: size for size, fields in _SIZES.items() for field in fields.split()}
_SPECIAL = {}
_MOST_PARAMETERS = 30_000_000


def tiny_config(kind):
    """Sizes that the default leaves open stay so, and so do those that it works out itself."""
    default = transformers.AutoConfig.for_model(kind).to_dict()
    given = {field: size for field, size in _BY_FIELD.items() if default.get(field) is not None}
    if "kv_lora_rank" in given:
        given |= {"num_key_value_heads": LAYERS}
        given.pop("head_dim", None)
    return transformers.AutoConfig.for_model(kind, **given | _SPECIAL.get(kind, {}))


def save_tiny(folder, kind):
    config = tiny_config(kind)
    with torch.device("meta"):
        if (
            transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            > _MOST_PARAMETERS
        ):
            raise ValueError(f"{kind} has sizes that were not made small")
    torch.manual_seed(0)
    return save_random(transformers.AutoModelForCausalLM.from_config(config), folder, spread=0.15)
