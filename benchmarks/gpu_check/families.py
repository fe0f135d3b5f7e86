"""Every family and format, with no server around it, and with graphs on."""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import save_file

from benchmarks.gpu_check import accuracy
from shardline_kernels.gpu import fp8
from tests.rig.checkpoints import edit_weights, save_llama
from tests.rig.families import FAMILIES
from tests.rig.local import LocalEngine
from tests.rig.oracle import random_prompt
from tests.rig.quantized import QUANTIZED

# The families' own sizes are odd, and so never reach `_scaled_mm`.
ALIGNED = {"hidden_size": 64, "intermediate_size": 112, "num_attention_heads": 4}
CASES = FAMILIES | {
    "llama fp8, aligned": partial(
        FAMILIES["llama fp8, channels"], num_key_value_heads=2, **ALIGNED
    ),
    "awq": QUANTIZED["awq"],
    "gptq, 8 bits": QUANTIZED["gptq, 8 bits by row"],
    "gptq experts, act-order": QUANTIZED["gptq experts, act-order"],
    "mxfp4, gpt-oss": QUANTIZED["mxfp4, gpt-oss"],
    "lora": save_llama,
    "fp8 cache": save_llama,
}
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "kv_cache_tokens": 4096}


def families(stage):
    # Those that come last in the list have the most kernels of their own.
    stage.each(check, [case for case in reversed(CASES) if re.search(stage.mode.families, case)])


def check(stage, case):
    with stage.attempt(case):
        lengths, output = stage.mode.family_prompts, stage.mode.output
        found = measure(case, stage.folder / case, lengths, output, **stage.settings())
        stage.check(case, str(found), found.is_right, errors=found.errors)


def measure(case, folder, lengths, output, **settings):
    source = folder = CASES[case](folder / "model", dtype=torch.bfloat16, spread=0.1)
    options = accuracy.SCORED | {"max_tokens": output}
    if case == "lora":
        adapter, source = adapt(folder, folder.with_name("adapter"))
        settings["lora"], options["model"] = [f"a={adapter}"], "a"
    if fp8_cache := case == "fp8 cache":
        settings["kv_cache_dtype"] = "fp8"
    engine = LocalEngine(folder, **SMALL | settings)
    prompts = [random_prompt(length) for length in lengths]
    wholes = engine.run([engine.request(prompt, **options) for prompt in prompts])
    return accuracy.compare(source, prompts, wholes, fp8.has_units(engine.device.place), fp8_cache)


def adapt(base, folder, width=8):
    """An adapter, and the model with it merged in. A GPU machine may have no peft."""
    merged, factors = shutil.copytree(base, folder / "merged"), {}

    def merge(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            outputs, inputs = tensors[name].shape
            down, up = 0.15 * torch.randn(width, inputs), 0.15 * torch.randn(outputs, width)
            stem = f"base_model.model.{name.removesuffix('weight')}lora_"
            factors.update({f"{stem}A.weight": down, f"{stem}B.weight": up})
            tensors[name] = tensors[name] + up @ down

    edit_weights(merged, merge)
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": width, "lora_alpha": width}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder, merged
