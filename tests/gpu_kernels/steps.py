"""Whole steps on meta tensors, for tests of what is launched rather than of what it computes."""

from dataclasses import dataclass, replace

import torch

from shardline_kernels import (
    Batch,
    DeltaGates,
    Draws,
    Format,
    Groups,
    IntegerFormat,
    SigmoidRouting,
    gpu,
)


@dataclass(frozen=True)
class Model:
    """The shape of Llama-3.1-8B, unless told otherwise."""

    dtype: torch.dtype = torch.bfloat16
    hidden: int = 4096
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    mlp: int = 14336
    vocabulary: int = 128256
    window: int | None = None
    softcap: float | None = None
    activation: str = "silu"
    like_gpt2: bool = False  # with LayerNorm and biases, but no gate or RoPE
    experts: int = 0
    k: int = 0
    block: int = 0  # of FP8 weights
    integers: IntegerFormat | None = None
    rank: int = 0  # of adapters
    fp8_cache: bool = False


MIXTRAL = Model(experts=8, k=2, block=14336, fp8_cache=True)
QWEN = Model(hidden=2048, kv_heads=4, mlp=768, experts=128, k=8, rank=16)


@dataclass(frozen=True)
class Step:
    decodes: int
    prefills: tuple = ()  # their lengths
    table_pages: int = 512
    offset: int = 0  # of every column of metadata, in the buffer that it is cut from

    @property
    def tokens(self):
        return self.decodes + sum(self.prefills)

    @property
    def sequences(self):
        return self.decodes + len(self.prefills)

    def column(self, length, dtype=torch.int32):
        return empty(self.offset + length, dtype=dtype)[self.offset :]

    def batch_of(self):
        positions, rows = self.column(self.tokens), self.column(self.tokens)
        table = self.column(300 * self.table_pages).view(300, -1)
        starts = self.column(self.sequences + 1)
        return Batch(positions, rows, table, starts, decode_only=not self.prefills)


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def attention(model, step):
    widths = [n * model.head_size for n in (model.heads, model.kv_heads, model.kv_heads)]
    q, k, v = empty(step.tokens, sum(widths), dtype=model.dtype).split(widths, dim=1)
    dtype = torch.float8_e4m3fn if model.fp8_cache else model.dtype
    cache = gpu.new_cache(1000, 16, model.kv_heads, model.head_size, dtype, q.device)
    rope = None if model.like_gpt2 else empty(8192, model.head_size, dtype=torch.float32)
    batch, out = step.batch_of(), empty(*q.shape, dtype=model.dtype)
    gpu.rotate_and_cache(q, k, v, rope, batch, cache)
    gpu.paged_attention(q, cache, batch, 0.1, out, window=model.window, softcap=model.softcap)


def token_by_token(model, step):
    """Every op that takes each token alone."""

    def matrix(outputs):
        return gpu.new_matrix(1, outputs, model.hidden, Format(model.dtype), torch.device("meta"))

    def buffer(width):
        return empty(step.tokens, width, dtype=model.dtype)

    x, vector = buffer(model.hidden), empty(model.hidden, dtype=model.dtype)
    fused = buffer(2 * model.mlp)
    gate, up = fused.chunk(2, dim=1)
    gpu.embed(step.column(step.tokens), matrix(model.vocabulary), 0, x)
    for update in (None, x):
        if model.like_gpt2:
            gpu.layer_norm(x, update, vector, vector, 1e-5, x)
        else:
            gpu.rms_norm(x, update, vector, 1e-5, x)
    gpu.norm_heads(buffer(model.heads * model.head_size), vector[: model.head_size], 1e-6)
    gpu.linear(x, matrix(2 * model.mlp), fused[0] if model.like_gpt2 else None, fused)
    gpu.activate(model.activation, gate, None if model.like_gpt2 else up, buffer(model.mlp))
    gpu.linear(x, matrix(model.vocabulary), None, buffer(model.vocabulary).float())


def matmuls(model, step):
    """Whatever the model has of experts, FP8 weights and adapters."""

    def buffer(width, k=1, dtype=model.dtype):
        return empty(k * step.tokens, width, dtype=dtype)

    def matrix(count, outputs, inputs, block=model.block, integers=model.integers):
        if integers:
            return gpu.new_integer_matrix(count, outputs, inputs, integers, x.device)
        dtype = torch.float8_e4m3fn if block else model.dtype
        return gpu.new_matrix(count, outputs, inputs, Format(dtype, block), x.device)

    def grouped(choices, count):
        groups = Groups(step.column(len(choices)), step.column(count + 1))
        gpu.group(choices, groups)
        return groups

    x, k, hidden, mlp = buffer(model.hidden), model.k, model.hidden, model.mlp
    if model.experts:
        choices, topk_weights = buffer(k, dtype=torch.int32), buffer(k, dtype=torch.float32)
        gpu.topk_softmax(buffer(model.experts), True, choices, topk_weights)
        groups, results = grouped(choices.flatten(), model.experts), buffer(hidden, k)
        gpu.grouped_linear(x, matrix(model.experts, 2 * mlp, hidden), groups, buffer(2 * mlp, k))
        gpu.grouped_linear(buffer(mlp, k), matrix(model.experts, hidden, mlp), groups, results)
        gpu.combine(results, topk_weights, x)
    elif model.block or model.integers:
        gpu.linear(buffer(mlp), matrix(1, hidden, mlp), x[0], x)
    if model.rank:
        groups, low = grouped(step.column(step.tokens), 3), buffer(model.rank)
        gpu.grouped_linear(x, matrix(3, model.rank, hidden, 0, None), groups, low)
        gpu.grouped_linear(low, matrix(3, hidden, model.rank, 0, None), groups, x, accumulate=True)


def sampling(model, step):
    """Over the second of two ranks' slices, and over the whole vocabulary."""
    f32, i32, i64 = torch.float32, torch.int32, torch.int64
    *draws, scores, ids = (
        step.column(step.sequences, dtype) for dtype in (f32, i32, f32, f32, i64, i32, f32, i32)
    )
    for first_id in (model.vocabulary // 2, 0):
        logits = step.column(step.sequences * (model.vocabulary - first_id), f32)
        gpu.soft_cap(logits.view(step.sequences, -1), 30)
        gpu.sample(logits.view(step.sequences, -1), first_id, Draws(*draws), scores, ids)


def swapping(model, step):
    dtype = torch.float8_e4m3fn if model.fp8_cache else model.dtype
    block, indices = (2, 16, model.head_size), step.column(step.sequences)
    pages = empty(32, 1000, model.kv_heads, *block, dtype=dtype)
    slots = empty(model.kv_heads, 32, 500, *block, dtype=dtype).movedim(0, 2)
    gpu.copy_pages(pages, indices, slots, indices)
    gpu.copy_pages(slots, indices, pages, indices)


def recent(model, step, draft_states=None):
    """The ops that came after Llama, at the sizes of DeepSeek-V3, Qwen3.5 and gpt-oss."""

    def buffer(*shape, dtype=model.dtype):
        return empty(step.tokens, *shape, dtype=dtype)

    f32, slots = torch.float32, step.column(step.sequences + 1)
    batch = replace(step.batch_of(), states=(slots, slots), draft_states=draft_states)
    latents = empty(1000, 1, 16, 576, dtype=torch.float8_e4m3fn if model.fp8_cache else model.dtype)
    gpu.cache_latents(buffer(576), batch, latents)
    gpu.latent_attention(buffer(16 * 576), latents, batch, 0.1, buffer(16 * 512))
    gpu.rotate(buffer(16, 64), empty(8192, 64, dtype=f32), batch, True, buffer(16, 64))
    rule = SigmoidRouting(empty(256, dtype=f32), 8, 4, True, 2.5)
    gpu.topk_sigmoid(
        buffer(256, dtype=f32), rule, buffer(8, dtype=torch.int32), buffer(8, dtype=f32)
    )

    memory, inputs = empty(9, 16, 34816, dtype=f32)[..., :34304].split([32768, 1536], dim=2)
    gpu.causal_conv(buffer(8192), empty(4, 8192, dtype=f32), inputs, batch, buffer(8192))
    gates = DeltaGates(*[buffer(32, dtype=f32)] * 2, *[empty(32, dtype=f32)] * 2)
    gpu.gated_delta_rule(buffer(8192), gates, memory, batch, buffer(4096))
    states = empty(24, 9, 16, 34816, dtype=f32)
    gpu.copy_pages(states, slots, states, slots)

    cache, q = gpu.new_cache(1000, 16, 8, 64, model.dtype, slots.device), buffer(4096)
    gpu.paged_attention(q, cache, batch, 0.1, q, window=128, sinks=empty(64, dtype=f32))
    gpu.paged_attention(q, cache, batch, 0.1, q, window=8192, chunked=True)
    gpu.clamped_swiglu(buffer(2880), buffer(2880), 1.702, 7.0, buffer(2880))


def whole(model, step):
    for part in (token_by_token, attention, matmuls, sampling, swapping):
        part(model, step)
