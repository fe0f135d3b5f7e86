"""Each family's speed with made-up weights, and that of the transformers back end.

Run it on an idle machine: python -m benchmarks.families [NAME...]
"""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.contenders import in_rounds
from benchmarks.peers.ceilings import Ceilings
from shardline_kernels import cpu
from tests.rig.checkpoints import SMOLLM, byte_level_tokenizer
from tests.rig.local import LocalEngine
from tests.rig.oracle import random_prompt

PROMPT, OUTPUT, ROUNDS = 512, 32, 3
MADE_UP = {"load_format": "dummy", "max_num_batched_tokens": PROMPT}
# Heads have their published sizes, and there are 100 to 200 million active weights.
SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 32768,
    "pad_token_id": 0,
    "dtype": "bfloat16",
}
ROUTED = {"moe_intermediate_size": 512, "num_experts_per_tok": 4}
GROUPED = ROUTED | {
    "n_routed_experts": 16,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
DELTA = {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
FAMILIES = {
    "llama": {},
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | ROUTED | {"num_experts": 16},
    "gemma3_text": {"num_attention_heads": 4, "num_key_value_heads": 1},
    "gemma4_text": {"num_attention_heads": 4, "vocab_size_per_layer_input": 32768},
    "gpt_oss": {"num_attention_heads": 16, "intermediate_size": 768, "num_local_experts": 16},
    "deepseek_v3": GROUPED | {"num_key_value_heads": 8, "q_lora_rank": 384},
    "glm4_moe": GROUPED | {"head_dim": 128},
    "phi3": {},
    "llama4_text": {
        "intermediate_size": 1536,
        "intermediate_size_mlp": 3072,
        "num_local_experts": 4,
    },
    "ministral3": {},
}


def active_bytes(model):
    """What one token reads: no table that it only looks up, and only its own experts."""
    config, count = model.config, 0
    for module in model.modules():
        for weight in () if isinstance(module, torch.nn.Embedding) else module.parameters(False):
            is_stack = "Experts" in type(module).__name__
            count += weight.numel() * (config.num_experts_per_tok / len(weight) if is_stack else 1)
    return 2 * count


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def timed(engine, prompt_tokens, output_tokens, threads):
    prompt = random_prompt(prompt_tokens, seed=time.time())
    request = engine.request(prompt, max_tokens=output_tokens, temperature=0)
    cpu.set_threads(threads)
    return seconds(partial(engine.run, [request]))


def medians(trials):
    return {name: statistics.median(each) for name, each in in_rounds(trials, ROUNDS).items()}


def save(kind, folder):
    transformers.AutoConfig.for_model(kind, **SHAPE | FAMILIES[kind]).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def speeds(kind, folder, ceilings):
    config, engine = transformers.AutoConfig.from_pretrained(folder), LocalEngine(folder, **MADE_UP)
    with torch.device("meta"):
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    values = torch.randn(1 << 26) / 32
    for tensor in peer.to_empty(device="cpu").eval().state_dict().values():
        tensor.copy_(values[: tensor.numel()].view(tensor.shape))
    for buffer in peer.buffers():
        buffer.fill_(0.1)

    def theirs():
        torch.set_num_threads(ceilings.threads)
        with torch.inference_mode():
            return seconds(partial(peer, torch.tensor([random_prompt(PROMPT)]), logits_to_keep=1))

    found = medians(
        {
            "stream": partial(timed, engine, 1, OUTPUT, ceilings.threads),
            "limit": lambda: OUTPUT * active_bytes(peer) / ceilings.bytes_per_second(),
            "prefill": partial(timed, engine, PROMPT, 1, ceilings.threads),
            "transformers": theirs,
        }
    )
    print(
        f"| `{kind}` | {active_bytes(peer) / 1e6:.0f} MB | {OUTPUT / found['stream']:.0f} "
        f"| {found['limit'] / found['stream']:.0%} | {PROMPT / found['prefill']:.0f} "
        f"| {found['transformers'] / found['prefill']:.2f}x |",
        flush=True,
    )


def back_end(title, model, threads):
    engines = {
        name: LocalEngine(model, model_impl=name, **MADE_UP) for name in ("native", "transformers")
    }
    for load, sizes in {"1 stream": (1, OUTPUT), "prefill": (PROMPT, 1)}.items():
        found = medians({name: partial(timed, e, *sizes, threads) for name, e in engines.items()})
        print(
            f"The back end, {title}, {load}: {found['native'] / found['transformers']:.2f}x native"
        )


def main(*names):
    ceilings = Ceilings(avx2_only=False)
    print("| Family | Active weights | 1 stream | Of the limit | Prefill | To transformers |")
    with tempfile.TemporaryDirectory() as root:
        for kind in names or [*FAMILIES, "transformers"]:
            if kind in FAMILIES:
                speeds(kind, save(kind, Path(root, kind)), ceilings)
            else:
                back_end("llama", save("llama", Path(root, kind)), ceilings.threads)
                back_end(SMOLLM, SMOLLM, ceilings.threads)


if __name__ == "__main__":
    main(*sys.argv[1:])
