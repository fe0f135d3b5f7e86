"""Times the CPU kernels against torch on SmolLM2-135M's shapes: `python -m benchmarks.kernels`."""

import argparse
import os
import time
from collections.abc import Callable

import torch
from torch.nn import functional

from shardline_kernels import Batch, Draws, Groups, IntegerFormat, Matrix, cpu
from tests.rig.matrices import pack

LAYERS, HIDDEN, MLP, VOCABULARY = 30, 576, 1536, 49152
HEADS, KV_HEADS, HEAD_SIZE, PAGE_TOKENS = 9, 3, 64, 16
QKV = (HEADS + 2 * KV_HEADS) * HEAD_SIZE
LAYER = [(QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * MLP, HIDDEN), (HIDDEN, MLP)]
MATRICES = [*LAYER * LAYERS, (VOCABULARY, HIDDEN)]


def best_ms(run: Callable[[], object]) -> float:
    """The best of at least three runs and half a second."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def versus(ours: float, theirs: float) -> str:
    return f"{theirs:.1f} ms ({theirs / ours:.1f}x)"


def quantized(weight: torch.Tensor, block: int = 128) -> tuple[torch.Tensor, torch.Tensor, int]:
    scales = torch.ones(len(weight), -(-weight.shape[1] // block))
    return weight.to(torch.float8_e4m3fn), scales, block


def in_integers(weight: torch.Tensor, bits: int):
    format = IntegerFormat(bits, 32)
    matrix = cpu.new_integer_matrix(1, *weight.shape, format, weight.device, torch.int8)
    cpu.fill_integers(matrix, 0, 0, cpu.quantize(weight, bits))
    return matrix


def matmuls() -> None:
    narrow = [torch.randn(shape).bfloat16() for shape in MATRICES]
    wide = [weight.float() for weight in narrow]
    print(f"\nFilling: {best_ms(lambda: [pack(cpu, weight) for weight in narrow]):.0f} ms")
    packed = [pack(cpu, weight) for weight in narrow]
    smaller = {"FP8": [pack(cpu, *quantized(weight)) for weight in narrow]}
    smaller |= {f"{bits} bits": [in_integers(weight, bits) for weight in wide] for bits in (8, 4)}
    parameters = sum(weight.numel() for weight in narrow)

    def time_ours(tokens: int, weights: list[Matrix]) -> float:
        xs = {inputs: torch.randn(tokens, inputs) for _, inputs in set(MATRICES)}
        outs = {outputs: torch.empty(tokens, outputs) for outputs, _ in set(MATRICES)}
        return best_ms(
            cpu.Recording(
                lambda: [cpu.linear(xs[w.inputs], w, None, outs[w.outputs]) for w in weights]
            )
        )

    def time_torch(tokens: int, weights: list[torch.Tensor]) -> float:
        dtype = weights[0].dtype
        xs = {inputs: torch.randn(tokens, inputs, dtype=dtype) for _, inputs in set(MATRICES)}
        outs = {outputs: torch.empty(tokens, outputs, dtype=dtype) for outputs, _ in set(MATRICES)}
        return best_ms(lambda: [torch.mm(xs[w.shape[1]], w.T, out=outs[len(w)]) for w in weights])

    heading("Tokens", "Matmuls", "GB/s", "GFLOP/s", *smaller, "torch float32", "torch bfloat16")
    for tokens in (1, 4, 16, 64, 256):
        ours = time_ours(tokens, packed)
        rate = 2 * parameters / ours / 1e6
        others = [versus(ours, time_ours(tokens, weights)) for weights in smaller.values()]
        print(
            f"| {tokens} | {ours:.1f} ms | {rate:.1f} | {rate * tokens:.0f} "
            f"| {' | '.join(others)} "
            f"| {versus(ours, time_torch(tokens, wide))} "
            f"| {versus(ours, time_torch(tokens, narrow))} |"
        )


def experts(count: int, k: int, tokens: int, layers: int = 8) -> None:
    """Routing, one matmul and mixing, against dense matmuls of k weights for the same tokens."""
    weight = torch.randn(1, MLP, HIDDEN).bfloat16()
    sparse = [pack(cpu, weight.expand(count, -1, -1)) for _ in range(layers)]
    dense = [pack(cpu, weight[0].repeat(k, 1)) for _ in range(layers)]
    x, logits = torch.randn(tokens, HIDDEN), torch.randn(tokens, count)
    choices, topk_weights = torch.empty(tokens, k, dtype=torch.int32), torch.empty(tokens, k)
    groups = Groups(choices.flatten().clone(), torch.empty(count + 1, dtype=torch.int32))
    slots, out = torch.empty(tokens * k, MLP), torch.empty(tokens, MLP)

    def step() -> None:
        for weights in sparse:
            cpu.topk_softmax(logits, True, choices, topk_weights)
            cpu.group(choices.flatten(), groups)
            cpu.grouped_linear(x, weights, groups, slots)
            cpu.combine(slots, topk_weights, out)

    ours = best_ms(cpu.Recording(step))
    wide = slots.view(tokens, -1)
    ideal = best_ms(
        cpu.Recording(lambda: [cpu.linear(x, weights, None, wide) for weights in dense])
    )
    active = len(choices.unique())
    print(f"| {count} | {k} | {tokens} | {active} | {ours:.2f} ms | {ideal:.2f} ms |")


def attention(sequences: int, tokens: int, context: int, shared: int = 0) -> None:
    """The last `tokens` of each sequence, in every layer. Torch gets unpaged keys and values."""
    pages = sequences * context // PAGE_TOKENS
    positions = torch.arange(context - tokens, context, dtype=torch.int32)
    batch = Batch(
        positions.repeat(sequences),
        torch.arange(sequences, dtype=torch.int32).repeat_interleave(tokens),
        torch.randperm(pages, dtype=torch.int32).view(sequences, -1),
        torch.arange(sequences + 1, dtype=torch.int32) * tokens,
        decode_only=tokens == 1,
    )
    batch.page_table[:, : shared // PAGE_TOKENS] = batch.page_table[
        0, : shared // PAGE_TOKENS
    ].clone()
    q, out = torch.randn(2, sequences * tokens, HEADS * HEAD_SIZE)
    caches = [cpu.new_cache(pages, PAGE_TOKENS, KV_HEADS, HEAD_SIZE) for _ in range(LAYERS)]
    for cache in caches:
        cache.uniform_(-1, 1)
    ours = best_ms(
        cpu.Recording(
            lambda: [cpu.paged_attention(q, cache, batch, HEAD_SIZE**-0.5, out) for cache in caches]
        )
    )

    queries = q.view(sequences, tokens, HEADS, HEAD_SIZE).transpose(1, 2)
    dense = [cache.view(2, sequences, KV_HEADS, context, HEAD_SIZE) for cache in caches]
    mask = torch.arange(context) <= positions[:, None] if tokens > 1 else None
    fused = functional.scaled_dot_product_attention
    theirs = best_ms(lambda: [fused(queries, k, v, mask, enable_gqa=True) for k, v in dense])
    shape = f"{sequences} | {tokens} | {context} | {shared}"
    print(f"| {shape} | {ours:.1f} ms | {versus(ours, theirs)} |")


def sampling(temperature: float, top_k: int, top_p: float, rows: int = 64) -> None:
    logits = 3 * torch.randn(rows, VOCABULARY)
    scores, ids = torch.empty(rows), torch.empty(rows, dtype=torch.int32)
    draws = Draws(
        torch.full((rows,), temperature, dtype=torch.float32),
        torch.full((rows,), top_k, dtype=torch.int32),
        torch.full((rows,), top_p, dtype=torch.float32),
        torch.zeros(rows),
        torch.arange(rows),
        torch.zeros(rows, dtype=torch.int32),
    )
    each = best_ms(lambda: cpu.sample(logits, 0, draws, scores, ids)) / rows
    print(f"| {temperature} | {top_k} | {top_p} | {each:.3f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    sets = cpu.instruction_sets()
    parser.add_argument("--instruction-set", choices=sets, default=sets[0])
    options = parser.parse_args()
    cpu.use_instruction_set(options.instruction_set)
    cpu.set_threads(options.threads)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(f"{options.instruction_set}, {options.threads} threads, torch {torch.__version__}")

    matmuls()
    heading("Experts", "Chosen", "Tokens", "Active", "Time", "Dense")
    for shape in [(8, 8, 1), (64, 8, 1), (8, 2, 256), (64, 8, 256)]:
        experts(*shape)
    heading("Sequences", "Tokens each", "Context", "Shared", "Attention", "torch float32")
    for shape in [(1, 1, 2048), (16, 1, 800), (16, 1, 800, 768), (1, 256, 256), (1, 256, 2048)]:
        attention(*shape)
    cpu.set_threads(1)
    heading("Temperature", "Top-k", "Top-p", "Sampling one row on one thread")
    for setting in [(0, 0, 1), (1, 0, 1), (1, 0, 0.9), (1, 50, 0.9)]:
        sampling(*setting)


if __name__ == "__main__":
    main()
