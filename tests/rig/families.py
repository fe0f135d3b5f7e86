"""A tiny random checkpoint of each family and format.

Where transformers cannot run one, its folder has a `twin`: the same model, stored plainly.
"""

import re
import shutil
from functools import partial

import torch

from tests.rig.checkpoints import VOCABULARY, edit_config, edit_weights, save_gpt2, save_llama

WINDOW = 11
FP8 = torch.float8_e4m3fn


def save_opt(folder, **options):
    shape = {"ffn_dim": 101, "num_attention_heads": 4, "tie_word_embeddings": True}
    return save_llama(folder, kind="opt", **shape | options)


def save_internlm2(folder, bias=False, **options):
    """Repacks a Llama as InternLM2 stores it."""
    shutil.copytree(save_llama(folder, attention_bias=bias, **options), folder / "twin")
    groups = options.get("num_key_value_heads", 3)
    names = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.q_proj": "attention.wqkv",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    }

    def repack(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
            by_head = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1)
            tensors[name] = by_head.flatten(0, 1)
        for name in list(tensors):
            tensors[re.sub("|".join(names), lambda old: names[old[0]], name)] = tensors.pop(name)

    edit_weights(folder, repack)
    edit_config(folder, model_type="internlm2", architectures=["InternLM2ForCausalLM"], bias=bias)
    return folder


def save_fp8(folder, save, config, tile, suffix="weight_scale", shape=None, **options):
    """Quantizes every projection but the routers, with one scale for each `tile`.

    None in a tile stands for a whole dimension. `shape` is that of a lone scale.
    """
    shutil.copytree(save(folder, **options), folder / "twin")
    plain, generator = {}, torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name, weight in list(tensors.items()):
            if weight.ndim != 2 or ".layers." not in name or name.endswith(".gate.weight"):
                continue
            high, wide = (size or total for size, total in zip(tile, weight.shape, strict=True))
            grid = -(-len(weight) // high), -(-weight.shape[1] // wide)
            # Scales differ widely, so that using a neighbour's would show.
            scales = weight.abs().max() / 448 * 2 ** (4 * torch.rand(grid, generator=generator))
            spread = scales.repeat_interleave(high, 0).repeat_interleave(wide, 1)
            spread = spread[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / spread).to(FP8)
            plain[name] = tensors[name].float() * spread
            module = name.removesuffix("weight")
            tensors[module + suffix] = scales if shape is None else scales.reshape(shape)
            if config.get("activation_scheme") == "static":
                tensors[module + "input_scale"] = torch.tensor(0.02)

    edit_weights(folder, quantize)
    edit_weights(folder / "twin", lambda tensors: tensors.update(plain))
    edit_config(folder, quantization_config=config)
    return folder


def fp8_config(scheme="dynamic", **more):
    return {"quant_method": "fp8", "activation_scheme": scheme, **more}


def compressed_config(strategy, **more):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, **more}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def save_adapter(folder, base, seed=0, **options):
    import peft

    from tests.rig.oracle import load_reference

    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(load_reference(base, torch.float32), peft.LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.15)
        elif parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 5
    model.save_pretrained(folder)
    return folder


_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_mixtral = partial(save_llama, kind="mixtral", num_local_experts=4, intermediate_size=96)
_qwen3 = partial(save_llama, kind="qwen3", head_dim=16, tie_word_embeddings=True)
_qwen3_moe = partial(
    save_llama, kind="qwen3_moe", num_experts=5, num_experts_per_tok=3, moe_intermediate_size=40
)
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_gemma4 = partial(save_llama, kind="gemma4_text", head_dim=8, global_head_dim=16, **_MIXED)
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
_GROUPED = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_deepseek = partial(
    save_llama,
    kind="deepseek_v3",
    num_attention_heads=5,
    num_key_value_heads=5,
    kv_lora_rank=32,
    q_lora_rank=48,
    qk_rope_head_dim=8,
    qk_nope_head_dim=16,
    v_head_dim=16,
    **_GROUPED,
)
_delta = partial(
    save_llama,
    layer_types=["linear_attention", "full_attention"],
    head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=24,
)
_SHARED = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
_gpt_oss = partial(
    save_llama,
    kind="gpt_oss",
    hidden_size=64,
    intermediate_size=96,
    head_dim=16,
    num_local_experts=5,
    num_experts_per_tok=2,
    rope_parameters=_YARN | {"truncate": False, "rope_theta": 1000.0},
    **_MIXED,
)

FAMILIES = {
    "llama": save_llama,
    "gpt2": save_gpt2,
    "mistral": partial(save_llama, kind="mistral", sliding_window=WINDOW),
    "mixtral": partial(_mixtral, sliding_window=WINDOW),
    "qwen2": partial(save_llama, kind="qwen2", **_SLIDING),
    "qwen3": partial(_qwen3, attention_bias=True, **_SLIDING),
    "qwen3 moe": partial(_qwen3_moe, norm_topk_prob=True),
    "qwen3 moe, partly dense": partial(_qwen3_moe, mlp_only_layers=[0]),
    "gemma2": partial(
        save_llama,
        kind="gemma2",
        head_dim=16,
        sliding_window=WINDOW,
        query_pre_attn_scalar=7,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=5.0,
        tie_word_embeddings=True,
    ),
    "opt": save_opt,
    "opt, norms after": partial(save_opt, do_layer_norm_before=False, word_embed_proj_dim=40),
    "internlm2": save_internlm2,
    "internlm2, biases": partial(save_internlm2, bias=True, num_key_value_heads=1),
    "gemma3": partial(
        save_llama,
        kind="gemma3_text",
        head_dim=16,
        query_pre_attn_scalar=7,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
        },
        **_MIXED,
    ),
    "gemma4, shared kv": partial(
        _gemma4,
        num_hidden_layers=4,
        layer_types=_MIXED["layer_types"] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=20,
        vocab_size_per_layer_input=VOCABULARY,
        final_logit_softcapping=5.0,
    ),
    "gemma4, experts": partial(
        _gemma4,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=24,
    ),
    "glm4 moe": partial(
        save_llama, kind="glm4_moe", head_dim=16, use_qk_norm=True, attention_bias=True, **_GROUPED
    ),
    "phi3": partial(
        save_llama,
        kind="phi3",
        pad_token_id=None,
        original_max_position_embeddings=64,
        rope_parameters={
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.2, 1.5],
            "long_factor": [1.5, 4.0, 9.0],
        },
    ),
    "llama4": partial(
        save_llama,
        kind="llama4_text",
        head_dim=16,
        intermediate_size=40,
        intermediate_size_mlp=101,
        num_local_experts=4,
        interleave_moe_layer_step=2,
        no_rope_layer_interval=2,
        attention_chunk_size=WINDOW,
        floor_scale=5,
    ),
    "ministral3": partial(
        save_llama,
        kind="ministral3",
        head_dim=16,
        rope_parameters=_YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "gpt-oss": _gpt_oss,
    "deepseek": partial(_deepseek, q_lora_rank=None, rope_interleave=False),
    "deepseek fp8, yarn": partial(
        save_fp8,
        save=_deepseek,
        config=fp8_config(weight_block_size=[16, 16]),
        tile=(16, 16),
        suffix="weight_scale_inv",
        rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "qwen3.5": partial(_delta, kind="qwen3_5_text"),
    "qwen3.5 moe": partial(_delta, kind="qwen3_5_moe_text", norm_topk_prob=False, **_SHARED),
    "qwen3 next": partial(_delta, kind="qwen3_next", mlp_only_layers=[1], **_SHARED),
    "mixtral fp8, static": partial(
        save_fp8, save=_mixtral, config=fp8_config("static"), tile=(None, None), shape=()
    ),
    "qwen3 moe fp8, blocks": partial(
        save_fp8,
        save=_qwen3_moe,
        config=fp8_config(weight_block_size=[16, 32]),
        tile=(16, 32),
        suffix="weight_scale_inv",
    ),
    "llama fp8, channels": partial(
        save_fp8, save=save_llama, config=compressed_config("channel"), tile=(1, None)
    ),
}
RECENT = [
    "gemma3",
    "gemma4, shared kv",
    "gemma4, experts",
    "glm4 moe",
    "phi3",
    "llama4",
    "ministral3",
    "gpt-oss",
    "deepseek",
    "qwen3.5",
    "qwen3 next",
]
"""One of each kind of layer that Llama's generation lacked."""
