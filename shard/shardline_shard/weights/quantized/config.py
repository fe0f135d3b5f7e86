"""Reads a `quantization_config`, and refuses by name what no encoding can read."""

import re
from typing import Any

import torch

from shardline_kernels import IntegerFormat
from shardline_shard.errors import StartError
from shardline_shard.weights.quantized.compressed import CompressedIntegers
from shardline_shard.weights.quantized.encoding import WHOLE_ROW, Encoding
from shardline_shard.weights.quantized.fp4 import MXFP4, NVFP4, Fp4
from shardline_shard.weights.quantized.fp8 import Fp8
from shardline_shard.weights.quantized.gptq import Awq, Gptq

Json = dict[str, Any]

_COMPRESSED_FORMATS = [
    *(
        f"{kind}-quantized"
        for kind in ("float", "naive", "int", "pack", "nvfp4-pack", "mxfp4-pack")
    ),
    "mixed-precision",
]


def encodings_of(config: Json | None) -> list[Encoding]:
    """Those that a checkpoint's matrices may have, the usual one first."""
    if not config:
        return []
    match config.get("quant_method"):
        case "fp8":
            _require(config, "activation_scheme", "dynamic", "static", None)
            _require(config, "fmt", "e4m3", None)
            return [Fp8(_block(config.get("weight_block_size")))]
        case "fbgemm_fp8":
            return [Fp8()]
        case "mxfp4":
            return [Fp4(MXFP4)]
        case "modelopt":
            return _modelopt(config)
        case "awq":
            _require(config, "bits", 4)
            _require({"version": str(config.get("version") or "gemm").lower()}, "version", "gemm")
            return [Awq(_integers(4, config.get("group_size"), offsets=True))]
        case "gptq":
            return [_gptq(config)]
        case "compressed-tensors":
            return _compressed_tensors(config)
        case other:
            raise StartError(
                f"quantization {other or config!r:.200} is not supported; these are: awq, gptq, "
                "compressed-tensors, fp8, fbgemm_fp8, modelopt, mxfp4, and GGUF files"
            )


def _modelopt(config: Json) -> list[Encoding]:
    _require(config, "quant_algo", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
    if config["quant_algo"].startswith("FP8"):
        return [Fp8()]
    _require(config, "group_size", NVFP4.block, None)
    return [Fp4(NVFP4), Fp8()]


def _gptq(config: Json) -> Encoding:
    _require(config, "bits", 4, 8)
    _require(config, "pack_dtype", "int32", None)
    _require(config, "is_marlin_format", False, None)
    _require(config, "rotation", None)
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    _require({"checkpoint_format": layout}, "checkpoint_format", "gptq", "gptq_v2")
    stated = _integers(config["bits"], config.get("group_size"), config.get("sym") is False)
    # GPTQModel up to 7.7 takes the ones from a whole word at once, so a field can borrow.
    borrows = re.search(r"gptqmodel:([0-6]|7\.[0-7])\.", str(config.get("meta")))
    return Gptq(stated, zeros_less_one=layout == "gptq", borrows=bool(borrows))


def _compressed_tensors(config: Json) -> list[Encoding]:
    groups = (config.get("config_groups") or {}).values()
    if not groups and config.get("kv_cache_scheme"):
        return [Fp8()]  # Only its cache has scales.
    _require(config, "format", *_COMPRESSED_FORMATS)
    _require(config, "transform_config", None, {})
    _require(config.get("sparsity_config") or {}, "format", "dense", None)
    if not groups or not all(isinstance(group, dict) for group in groups):
        raise StartError("quantization_config.config_groups must say how weights are quantized")
    encodings = [_compressed_group(group.get("weights") or {}) for group in groups]
    if len({each for each in encodings if isinstance(each, Fp8)}) > 1:
        raise StartError("quantization_config.config_groups must have exactly one block_structure")
    return encodings


def _compressed_group(weights: Json) -> Encoding:
    _require(weights, "type", "float", "int")
    _require(weights, "num_bits", 4, 8)
    if weights["type"] == "int":
        _require(weights, "strategy", "tensor", "channel", "group")
        offsets = weights.get("symmetric") is False
        return CompressedIntegers(
            _integers(weights["num_bits"], weights.get("group_size"), offsets)
        )
    _require(weights, "symmetric", True, None)
    if weights["num_bits"] == 4:
        _require(weights, "group_size", MXFP4.block, NVFP4.block)
        return Fp4(MXFP4 if weights["group_size"] == MXFP4.block else NVFP4)
    _require(weights, "strategy", "tensor", "channel", "block")
    return Fp8(_block(weights.get("block_structure")))


def _integers(bits: int, group_size: Any, offsets: bool) -> IntegerFormat:
    group_size = WHOLE_ROW if group_size in (None, -1) else group_size
    if not isinstance(group_size, int) or group_size <= 0 or group_size % 16:
        raise StartError(
            f"quantization with group_size {group_size!r:.80} is not supported; it must be a "
            "multiple of 16, or -1"
        )
    return IntegerFormat(bits, group_size, torch.float32 if offsets else torch.float16, offsets)


def _block(given: Any) -> tuple[int, int] | None:
    match given:
        case None:
            return None
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    raise StartError(f"an FP8 block size of {given!r} is not supported; it must be two integers")


def _require(config: Json, key: str, *supported: object) -> None:
    if config.get(key) not in supported:
        choices = " or ".join(repr(each) for each in supported if each) or "unset"
        raise StartError(
            f"quantization with {key} {config.get(key)!r:.80} is not supported; only {choices} is"
        )
