"""Tiny checkpoints with integer or FP4 weights. Each folder's `twin` has them dequantized.

compressed-tensors writes its own, and dequantizes them. GPTQ's and AWQ's tools need a GPU, so those
are packed here, a field at a time.
"""

import json
import re
import shutil
from functools import partial

import torch

from tests.rig.checkpoints import edit_config, edit_weights, save_llama
from tests.rig.families import FAMILIES

# Three ranks get a KV head each, which ends within a group. Inner widths do not divide evenly.
SHAPE = {
    "hidden_size": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "intermediate_size": 256,
    "spread": 0.12,
}
dense = partial(save_llama, **SHAPE)
sparse = partial(
    dense,
    kind="qwen3_moe",
    head_dim=8,
    num_experts=3,
    num_experts_per_tok=2,
    moe_intermediate_size=128,
)


def _replace_projections(folder, pack):
    """`pack` gives a weight's stored tensors, and what they stand for."""
    shutil.copytree(folder, folder / "twin")
    plain = {}

    def change(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            stored, plain[name] = pack(name, tensors.pop(name).float())
            module = name.removesuffix("weight")
            tensors.update({module + key: value.contiguous() for key, value in stored.items()})

    edit_weights(folder, change)
    edit_weights(folder / "twin", lambda tensors: tensors.update(plain))


def _words(fields, bits, places=None):
    """Packs the last dimension. `places` says which field each place in a word takes."""
    each = 32 // bits
    words = sum(
        fields[..., field::each].long() << bits * place
        for place, field in enumerate(places or range(each))
    )
    return words.to(torch.int32)


def _round(weight, bits, groups, symmetric):
    """Codes, and `[outputs, groups]` of scales and zero points."""
    count, top = int(groups.max()) + 1, (1 << bits) - 1
    by_group = [weight[:, groups == group] for group in range(count)]
    low, high = (
        torch.stack([f(each, 1) for each in by_group], 1) for f in (torch.amin, torch.amax)
    )
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).half()
    zeros = (
        torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(0, top)
    )
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, scales[:, groups] * (codes - zeros[:, groups])


def save_awq(folder, save=dense, group_size=64, **options):
    def pack(name, weight):
        groups, places = torch.arange(weight.shape[1]) // group_size, [0, 2, 4, 6, 1, 3, 5, 7]
        codes, scales, zeros, plain = _round(weight, 4, groups, symmetric=False)
        packed = {"qweight": _words(codes.T, 4, places), "qzeros": _words(zeros.T, 4, places)}
        return packed | {"scales": scales.T}, plain

    _replace_projections(save(folder, **options), pack)
    config = {"bits": 4, "group_size": group_size, "version": "GEMM", "zero_point": True}
    edit_config(folder, quantization_config={"quant_method": "awq", **config})
    return folder


def save_gptq(
    folder, save=dense, bits=4, group_size=32, desc_act=False, sym=True, version="gptq", **options
):
    def pack(name, weight):
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (group_size if group_size > 0 else inputs)
        if desc_act:  # q and k share an order, as in real files; the rest have their own.
            seed = sum(name.replace("k_proj", "q_proj").encode())
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
        codes, scales, zeros, plain = _round(weight, bits, groups, sym)
        return {
            "qweight": _words(codes, bits).T,
            "qzeros": _words((zeros.T - int(version == "gptq")) % (1 << bits), bits),
            "scales": scales.T,
            "g_idx": groups.int(),
            "bias": torch.zeros(len(weight)).half(),
        }, plain

    _replace_projections(save(folder, **options), pack)
    config = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    config |= {"quant_method": "gptq", "checkpoint_format": version}
    edit_config(folder, quantization_config=config)
    return folder


def save_compressed(folder, preset, save=dense, weights=None, **options):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights = scheme.weights.model_copy(update=weights or {})
    format = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(format)

    def pack(name, weight):
        groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
        given, whole = {"weight": weight}, None
        if args.strategy == "tensor_group":
            whole = given["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args, whole)
        stored = compressor.compress(
            given | {"weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        if args.type == "int":
            return stored, compressor.decompress(stored, scheme)["weight"]
        # Its decompression of FP4 rounds to bfloat16.
        return stored, quantization.fake_quantize(weight, scale, zero, args, global_scale=whole)

    _replace_projections(save(folder, **options), pack)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=format)
    edit_config(folder, quantization_config=json.loads(config.model_dump_json()))
    return folder


def save_modelopt_nvfp4(folder, **options):
    """It has other names for the same tensors, and a file of its own."""

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("_packed")]:
            weight = name.removesuffix("_packed")
            tensors[weight] = tensors.pop(name)
            tensors[f"{weight}_scale_2"] = 1 / tensors.pop(f"{weight}_global_scale").reshape(())
            tensors[weight.replace("weight", "input_scale")] = torch.tensor(0.1)

    edit_weights(save_compressed(folder, "NVFP4", **options), rename)
    edit_config(folder, quantization_config=None)
    described = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": described}))
    return folder


def save_gpt_oss(folder, **options):
    """Random experts as gpt-oss is published. transformers' own decoder makes the twin's."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    shutil.copytree(FAMILIES["gpt-oss"](folder, **options), folder / "twin")
    plain = {}

    def pack(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = experts, outputs, inputs // 32
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
            plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_weights(folder, pack)
    edit_weights(folder / "twin", lambda tensors: tensors.update(plain))
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder


QUANTIZED = {
    "awq": save_awq,
    "awq experts": partial(save_awq, save=sparse),
    "gptq": save_gptq,
    "gptq, 8 bits by row": partial(save_gptq, bits=8, group_size=-1, sym=False, version="gptq_v2"),
    "gptq, act-order": partial(save_gptq, desc_act=True, sym=False),
    "gptq experts, act-order": partial(save_gptq, save=sparse, desc_act=True),
    "w4a16": partial(save_compressed, preset="W4A16"),
    "w4a16, zero points": partial(save_compressed, preset="W4A16_ASYM", weights={"group_size": 32}),
    "w8a16": partial(save_compressed, preset="W8A16"),
    "w8a8 experts": partial(save_compressed, preset="W8A8", save=sparse),
    "mxfp4 experts": partial(save_compressed, preset="MXFP4A16", save=sparse),
    "mxfp4, gpt-oss": save_gpt_oss,
    "nvfp4": partial(save_compressed, preset="NVFP4"),
    "nvfp4, modelopt": save_modelopt_nvfp4,
}
