"""Single kernels at Llama-3.1-8B's shape, in CUDA graphs, as shares of the ceilings."""

from functools import partial

import torch

from benchmarks.gpu_check.clock import measure_ceilings, seconds_in_a_graph
from shardline_kernels import Batch, Format, gpu
from shardline_kernels.gpu import fp8, matmul, scaled_mm
from shardline_protos import PAGE_TOKENS

DTYPE = torch.bfloat16
UNCACHED_BYTES = 256 << 20  # Operands take turns, until this many have pushed the first out of L2.
SLACK = 1.05  # how much slower than the better way the chosen one may be


def timings(stage):
    ceilings = measure_ceilings(stage)
    for shape in stage.mode.attention:
        with stage.attempt(f"attention, {shape}"):
            step = Attention(stage.mode, *shape)
            seconds = seconds_in_a_graph(stage, step.run) / step.layers
            floor = ceilings.floor(step.bytes, step.operations)
            result = f"{1e6 * seconds:,.1f} us a layer, {floor / seconds:.0%} of the limit"
            stage.time(step.name, result, seconds=seconds, floor=floor)
    with stage.attempt("FP8 matmuls"):
        dense = [Dense(stage.mode, *shape) for shape in projections(stage.mode.model)]
        for tokens in stage.mode.fp8_tokens:
            time_fp8(stage, ceilings, dense, tokens)


def copies_for(mode, size):
    return min(-(-UNCACHED_BYTES // size), mode.model["num_hidden_layers"])


class Attention:
    """Every layer's attention in one step, over shuffled pages."""

    def __init__(self, mode, sequences, tokens, context):
        self.name = f"attention, {sequences} x {tokens:,} at {context:,}"
        self.tokens, self.context = tokens, context
        self.layers, self.head_size = mode.model["num_hidden_layers"], mode.model["head_dim"]
        self.heads = mode.model["num_attention_heads"]
        self.kv_heads = mode.model["num_key_value_heads"]
        width, pages = self.heads * self.head_size, -(-context // PAGE_TOKENS)

        integers = {"dtype": torch.int32, "device": mode.device}
        table = torch.randperm(sequences * pages).view(sequences, pages)
        # A server's table is as wide as its longest context, whatever the step holds.
        spare = max(0, 2 * mode.long_context // PAGE_TOKENS - pages)
        self.table = torch.nn.functional.pad(table, (0, spare)).to(**integers)
        self.pages = self.table[:, :pages]
        self.positions = torch.arange(context - tokens, context).repeat(sequences).to(**integers)
        self.rows = torch.arange(sequences).repeat_interleave(tokens).to(**integers)
        self.starts = (tokens * torch.arange(sequences + 1)).to(**integers)

        self.q = torch.randn(sequences * tokens, width, dtype=DTYPE, device=mode.device)
        self.out = torch.empty_like(self.q)
        self.bytes = 4 * sequences * context * self.kv_heads * self.head_size + 2 * self.q.nbytes
        self.operations = 4 * width * sequences * tokens * (context - (tokens - 1) / 2)
        shape = sequences * pages, PAGE_TOKENS, self.kv_heads, self.head_size
        self.caches = [
            gpu.new_cache(*shape, DTYPE, self.q.device).normal_()
            for _ in range(copies_for(mode, self.bytes))
        ]

    def run(self):
        batch = Batch(self.positions, self.rows, self.table, self.starts, self.tokens == 1)
        for layer in range(self.layers):
            cache = self.caches[layer % len(self.caches)]
            gpu.paged_attention(self.q, cache, batch, self.head_size**-0.5, self.out)


def projections(model):
    """The outputs and inputs of a layer's four matmuls."""
    hidden, inner = model["hidden_size"], model["intermediate_size"]
    queries = model["num_attention_heads"] * model["head_dim"]
    keys = model["num_key_value_heads"] * model["head_dim"]
    return [(queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]


class Dense:
    """Copies of one weight, in bfloat16 and in FP8 with a scale for each output."""

    def __init__(self, mode, outputs, inputs):
        self.outputs, self.inputs, self.plain, self.narrow = outputs, inputs, [], []
        rows = torch.randn(outputs, inputs, dtype=DTYPE, device=mode.device)
        scales = torch.full((outputs, 1), inputs**-0.5, device=mode.device)
        for _ in range(copies_for(mode, outputs * inputs)):
            self.plain.append(self._matrix(rows))
            self.narrow.append(self._matrix(rows.to(torch.float8_e4m3fn), scales, inputs))

    def _matrix(self, rows, scales=None, block=0):
        matrix = gpu.new_matrix(1, *rows.shape, Format(rows.dtype, block), rows.device)
        gpu.fill(matrix, 0, 0, rows, scales)
        return matrix

    def seconds(self, stage, tokens):
        """By each way of multiplying. "chosen" is the one that `gpu.linear` takes."""
        x = torch.randn(tokens, self.inputs, dtype=DTYPE, device=stage.mode.device)
        out = x.new_empty(tokens, self.outputs)

        def time(linear, weights):
            def work():
                for weight in weights:
                    linear(x, weight, bias=None, out=out)

            return seconds_in_a_graph(stage, work) / len(weights)

        triton = partial(matmul.matmul, groups=None, accumulate=False)
        times = {"bfloat16": time(gpu.linear, self.plain), "Triton": time(triton, self.narrow)}
        if fp8.has_units(x.device):
            times["_scaled_mm"] = time(scaled_mm.scaled_mm, self.narrow)
        chosen = "_scaled_mm" if scaled_mm.wins(x, self.narrow[0]) else "Triton"
        return times | {"chosen": times[chosen]}


def time_fp8(stage, ceilings, dense, tokens):
    times = {f"{each.outputs}x{each.inputs}": each.seconds(stage, tokens) for each in dense}
    each_weight = [times[f"{each.outputs}x{each.inputs}"] for each in dense]
    totals = {way: sum(own[way] for own in each_weight) for way in each_weight[0]}
    best = sum(min(own["Triton"], own.get("_scaled_mm", own["Triton"])) for own in each_weight)
    size = sum(each.outputs * each.inputs for each in dense)
    floor = ceilings.floor(size, size * tokens)  # FP8 units are twice as fast as bfloat16's.
    result = ", ".join(f"{way} {1e6 * seconds:,.0f}" for way, seconds in totals.items())
    result += f" us a layer, {floor / totals['chosen']:.0%} of the limit"
    what = f"FP8 matmuls, {tokens:,} tokens"
    stage.time(what, result, totals["chosen"] <= SLACK * best, seconds=times, floor=floor)
