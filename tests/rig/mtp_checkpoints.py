"""Tiny random targets with an MTP layer, stored as published ones are."""

import json
import re

import torch

from tests.rig.checkpoints import auto_class, edit_weights, save_random
from tests.rig.eagle_checkpoints import random_weight
from tests.rig.families import FAMILIES
from tests.rig.tiny import tiny_config

_WRAPPERS = {"qwen3.5, multimodal": "qwen3_5", "qwen3.5 moe, multimodal": "qwen3_5_moe"}
MTP_FAMILIES = [
    "qwen3.5",
    "qwen3.5 moe",
    *_WRAPPERS,
    "qwen3 next",
    "deepseek",
    "deepseek fp8, yarn",
    "glm4 moe",
]


def with_mtp(folder, family, layers=2, stacked_experts=False, **options):
    """A target of `layers` layers, and its MTP layer. `options` go to the family's builder.

    Qwen3.5 stores the MTP layer's experts one by one. Later checkpoints have `stacked_experts`.
    """
    qwen = family.startswith("qwen")
    # The MTP layer starts as one more layer of the target, and so is stored and quantized alike.
    shape = {"num_hidden_layers": layers + 1}
    if qwen:
        kinds = ["linear_attention", "full_attention"] * layers
        shape["layer_types"] = [*kinds[:layers], "full_attention"]
    if family == "qwen3 next":
        shape["mlp_only_layers"] = []
    if family in _WRAPPERS:
        _save_wrapper(folder, _WRAPPERS[family], **shape | options)
    else:
        FAMILIES[family](folder, **shape | options)

    for copy in filter(lambda path: path.exists(), (folder, folder / "twin")):
        if qwen:
            edit_weights(copy, lambda tensors: _add_qwen_mtp(tensors, layers, stacked_experts))
        else:
            edit_weights(copy, lambda tensors: _add_deepseek_mtp(tensors, layers))
        _announce_mtp(copy, family, layers)
    return folder


def _save_wrapper(folder, kind, dtype=torch.float32, **options):
    config = tiny_config(kind)
    config.text_config.update(options)
    torch.manual_seed(0)
    save_random(auto_class(config).from_config(config), folder, dtype, spread=0.15)


def _announce_mtp(folder, family, layers):
    """Qwen3-Next's config does not mention its MTP layer."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text["num_hidden_layers"] = layers
    text.pop("num_mtp_layers", None)  # transformers' word, which the publishers do not use
    if family.startswith("qwen"):
        text["layer_types"].pop()
    else:
        text["num_nextn_predict_layers"] = 1
    if family.startswith("qwen3.5"):
        text |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _add_deepseek_mtp(tensors, index):
    embedding, generator = tensors["model.embed_tokens.weight"], torch.Generator().manual_seed(0)
    width = embedding.shape[1]
    added = {
        name: random_weight((width,), generator) for name in ("enorm", "hnorm", "shared_head.norm")
    }
    added["eh_proj"] = random_weight((width, 2 * width), generator)
    added["embed_tokens"] = embedding.clone()
    added["shared_head.head"] = tensors.get("lm_head.weight", embedding).clone()
    for name, tensor in added.items():
        tensors[f"model.layers.{index}.{name}.weight"] = tensor.to(embedding.dtype)


def _add_qwen_mtp(tensors, index, stacked_experts):
    for name in list(tensors):
        if found := re.fullmatch(rf"model\.(?:language_model\.)?layers\.{index}\.(.+)", name):
            tensors[f"mtp.layers.0.{found[1]}"] = tensors.pop(name)
    for layer in range(index):  # as published, whereas transformers saves them one by one
        stack_experts(tensors, f"model.language_model.layers.{layer}.mlp.experts")
    if stacked_experts:
        stack_experts(tensors, "mtp.layers.0.mlp.experts")
    like = tensors["mtp.layers.0.input_layernorm.weight"]
    width, generator = len(like), torch.Generator().manual_seed(0)
    for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
        tensors[f"mtp.{name}.weight"] = random_weight((width,), generator, center=0.0).to(
            like.dtype
        )
    tensors["mtp.fc.weight"] = random_weight((width, 2 * width), generator).to(like.dtype)


def stack_experts(tensors, prefix):
    """In place, from a matrix for each expert to two tensors for all. A dense layer stays as is."""
    count = sum(name.startswith(prefix) and name.endswith(".up_proj.weight") for name in tensors)
    if count:
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{n}.{part}_proj.weight") for n in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{prefix}.gate_up_proj"] = torch.cat([gate, up], dim=1)
        tensors[f"{prefix}.down_proj"] = down
