"""Tiny random EAGLE-3 heads, stored as published ones are."""

import json
import math

import torch
import transformers
from safetensors.torch import save_file

from tests.rig.checkpoints import END

FORMATS = ["original", "specforge", "speculators"]
DRAFT_VOCABULARY = 127
ABSENT = object()
"""As the value of a change, leaves the field out of config.json."""

_OUTSIDE_THE_LAYER = {
    "architectures",
    "draft_vocab_size",
    "eagle_aux_hidden_state_layer_ids",
    "fc_norm",
    "norm_before_fc",
    "norm_before_residual",
    "norm_output",
    "speculators_config",
    "target_hidden_size",
    "torch_dtype",
}
"""What the speculators format keeps out of `transformer_layer_config`."""


def eagle3(folder, target_folder, format, embedding=None, lm_head=True, seed=0, **changes):
    """`changes` are fields of config.json. Each goes where the format keeps it.

    The tensors follow from the config. `embedding` and `lm_head` say whether the head stores its
    own. By default it stores an embedding in the speculators format, or if the target's is of
    another width.
    """
    whole = transformers.AutoConfig.from_pretrained(target_folder)
    target = whole.get_text_config()
    fields = _default_fields(format, target, changes.get("hidden_size", target.hidden_size))
    fields = {name: value for name, value in (fields | changes).items() if value is not ABSENT}
    if embedding is None:
        embedding = format == "speculators" or fields["hidden_size"] != target.hidden_size

    generator = torch.Generator().manual_seed(seed)
    shapes = _eagle3_shapes(fields, format, embedding, lm_head)
    dtype = getattr(torch, fields["torch_dtype"])
    tensors = {name: random_weight(shape, generator).to(dtype) for name, shape in shapes.items()}
    if "fc.weight" in tensors:
        tensors["fc.weight"] /= 4  # or the target's large states would drown the layer's work
    vocabulary = fields["vocab_size"]
    if (size := fields.get("draft_vocab_size") or vocabulary) != vocabulary:
        kept = torch.randperm(vocabulary, generator=generator)[:size].sort().values
        tensors["d2t"] = kept - torch.arange(size)
        tensors["t2d"] = torch.isin(torch.arange(vocabulary), kept)

    folder.mkdir(parents=True, exist_ok=True)
    if format == "speculators":
        fields = _as_speculator(fields, target_folder, whole.architectures)
    (folder / "config.json").write_text(json.dumps(fields, indent=2))
    if format == "original":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _default_fields(format, target, width):
    """The layer's sizes, epsilon and RoPE base are not the target's, so that a mix-up shows."""
    heads = width // 8
    common = {
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": width,
        "intermediate_size": 88,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": math.gcd(heads, 6),
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-3,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": DRAFT_VOCABULARY,
    }
    if width != target.hidden_size:
        common["target_hidden_size"] = target.hidden_size
    plain = {"bos_token_id": END, "eos_token_id": END, "tie_word_embeddings": False}
    recent = {
        "attention_bias": False,
        "head_dim": 16,
        "rope_scaling": None,
        "rope_theta": 500.0,
        "torch_dtype": "bfloat16",
    }
    by_format = {
        "original": plain
        | {"architectures": ["LlamaForCausalLM"], "pad_token_id": 0, "torch_dtype": "float16"},
        "specforge": plain | recent | {"architectures": ["LlamaForCausalLMEagle3"]},
        "speculators": recent
        | {
            "architectures": ["Eagle3Speculator"],
            "mlp_bias": False,
            "norm_before_residual": True,
            "target_hidden_size": None,
        },
    }
    return by_format[format] | common


def _as_speculator(fields, target_folder, architectures):
    proposal = {
        "proposal_type": "greedy",
        "speculative_tokens": 3,
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    return {
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"architectures": architectures, "name_or_path": str(target_folder)},
        },
        "transformer_layer_config": {
            name: value for name, value in fields.items() if name not in _OUTSIDE_THE_LAYER
        },
    } | {name: value for name, value in fields.items() if name in _OUTSIDE_THE_LAYER}


def _eagle3_shapes(fields, format, embedding, lm_head):
    width, vocabulary = fields["hidden_size"], fields["vocab_size"]
    options = fields | fields.get("eagle_config", {})
    taps = len(options.get("eagle_aux_hidden_state_layer_ids") or range(3))
    tapped = fields.get("target_hidden_size") or width
    shapes = {"norm.weight": (width,)}
    if options.get("use_aux_hidden_state", True):
        shapes["fc.weight"] = (width, taps * tapped)
    if options.get("norm_before_fc"):
        shapes["input_norm.weight"] = (taps * tapped,)
    if options.get("fc_norm"):
        shapes |= {f"fc_norm.{tap}.weight": (tapped,) for tap in range(taps)}
    if embedding:
        shapes["embed_tokens.weight"] = (vocabulary, width)
    if lm_head:
        shapes["lm_head.weight"] = (fields.get("draft_vocab_size") or vocabulary, width)
    layers = fields["num_hidden_layers"]
    for index in range(layers):
        prefix = "midlayer" if format != "speculators" and layers == 1 else f"layers.{index}"
        layer = _layer_shapes(fields, first=index == 0)
        shapes |= {f"{prefix}.{name}": shape for name, shape in layer.items()}
    return shapes


def _layer_shapes(fields, first):
    width, inner = fields["hidden_size"], fields["intermediate_size"]
    size = fields.get("head_dim") or width // fields["num_attention_heads"]
    queries, keys = size * fields["num_attention_heads"], size * fields["num_key_value_heads"]
    read = 2 * width if first else width
    attention = {"q": (queries, read), "k": (keys, read), "v": (keys, read), "o": (width, queries)}
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    norms = ["input_layernorm", "post_attention_layernorm", *["hidden_norm"] * first]
    shapes = {f"{name}.weight": (width,) for name in norms}
    if fields["model_type"] == "qwen3":
        shapes |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    for module, parts, bias in ("self_attn", attention, "attention_bias"), ("mlp", mlp, "mlp_bias"):
        for name, shape in parts.items():
            shapes[f"{module}.{name}_proj.weight"] = shape
            if fields.get(bias):
                shapes[f"{module}.{name}_proj.bias"] = shape[:1]
    return shapes


def random_weight(shape, generator, center=1.0):
    """A vector lies around `center`, and a matrix roughly keeps the size of what it multiplies."""
    noise = torch.randn(shape, generator=generator)
    return center + 0.3 * noise if len(shape) == 1 else 1.5 * noise / math.sqrt(shape[1])
