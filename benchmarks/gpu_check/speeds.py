"""Llama-3.1-8B's shape with random weights, through gRPC, beside transformers and the ceilings."""

import asyncio
import random
import statistics
import subprocess
import time
from contextlib import closing

import torch
import transformers

from benchmarks.gpu_check.clock import measure_ceilings, seconds_for
from shardline import AsyncClient
from shardline.bench.load import measure
from shardline.bench.targets import over_grpc
from shardline.bench.workload import Workload, random_text
from tests.rig.checkpoints import VOCABULARY, byte_level_tokenizer, edit_config
from tests.rig.families import fp8_config
from tests.rig.local import LocalEngine

TARGETS = {  # tok/s, on an H100
    "bfloat16": {"one stream": 165, "batch": 6000, "prefill": 35_000},
    "int4": {"one stream": 350},
}
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
READY_SECONDS, IDLE_PERCENT = 20, 3
ARRIVALS_PER_SECOND = 16  # whose prompts take about half of an H100
TOP_P = {"temperature": 1, "top_p": 0.9}


def compile_ahead(stage):
    """One layer needs the same kernels as 32, so `speeds` will find them in Triton's cache."""
    stage.each(load_one_layer, stage.mode.formats)


def load_one_layer(stage, weights):
    with stage.attempt(weights):
        folder, start = save_model(stage, weights, num_hidden_layers=1), time.perf_counter()
        LocalEngine(folder, **stage.settings(load_format="dummy", kv_cache_tokens=4096))
        seconds = time.perf_counter() - start
        stage.time(f"one layer in {weights}", f"compiled in {seconds:.0f} s", value=seconds)


def speeds(stage):
    ceilings = measure_ceilings(stage)
    torch.cuda.empty_cache()
    for weights in stage.mode.formats:
        with stage.attempt(weights):
            folder, start = save_model(stage, weights), time.perf_counter()
            with stage.serve(weights, folder, load_format="dummy") as server:
                seconds = time.perf_counter() - start
                result = f"{seconds:.1f} s (target {READY_SECONDS})"
                what = f"{weights}, ready, caches warm"
                stage.time(what, result, seconds <= READY_SECONDS, value=seconds)
                Speeds(stage, server, weights, ceilings).measure()
    with stage.attempt("transformers"):
        rate = transformers_rate(stage)
        stage.time("transformers, one stream", f"{rate:,.1f} tok/s", value=rate)


def config_of(mode, **changes):
    context = 2 * max(mode.long_context, 2048)
    shape = mode.model | {"max_position_embeddings": context, "dtype": "bfloat16"}
    return transformers.LlamaConfig(**shape | changes)


def save_model(stage, weights, **changes):
    folder = stage.folder / weights
    config_of(stage.mode, **changes).save_pretrained(folder)
    if weights == "FP8":
        edit_config(folder, quantization_config=fp8_config())
    if weights == "int4":
        edit_config(folder, quantization_config=INT4)
    tokenizer = byte_level_tokenizer()
    # As in a real vocabulary, each word that `shardline bench` sends is one token.
    words = sorted(set(random_text(10_000, random.Random(0)).split()))
    tokenizer.add_tokens([f" {word}" for word in words])
    tokenizer.save_pretrained(folder)
    return folder


class Speeds:
    """One server's rates, each beside the limit that the ceilings set for it."""

    def __init__(self, stage, server, weights, ceilings):
        self._stage, self._server, self._weights = stage, server, weights
        self._mode, self._ceilings = stage.mode, ceilings
        config = config_of(stage.mode)
        layers, hidden = config.num_hidden_layers, config.hidden_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        parameters = layers * hidden * (2 * queries + 2 * keys + 3 * config.intermediate_size)
        itemsize = {"bfloat16": 2, "FP8": 1, "int4": 0.5 + 2 / INT4["group_size"]}[weights]
        self._weight_bytes = itemsize * parameters + 2 * config.vocab_size * hidden
        self._token_bytes = 2 * 2 * layers * keys
        # FP8 units are twice as fast.
        self._token_operations = parameters if weights == "FP8" else 2 * parameters
        self._pair_operations = 4 * layers * queries  # of a query and a key

    def measure(self):
        mode = self._mode
        batch = f"{mode.streams} streams at {mode.context:,}"
        self._decode("one stream", 1, mode.timed_output, target="one stream")
        self._decode(batch, mode.streams, mode.context, target="batch")
        self._prefill()
        if self._weights == "int4":
            return  # The rest would measure attention and sampling again.
        self._steady_arrivals()
        self._long_context()
        self._decode(f"{batch}, top-p", mode.streams, mode.context, **TOP_P)
        if mode.is_timed and self._weights == "bfloat16":
            idle = idle_percent(self._server)
            result = f"{idle:.0f}% (target {IDLE_PERCENT})"
            self._report("idle during one stream", result, idle <= IDLE_PERCENT, value=idle)

    def _decode(self, what, streams, context, target=None, **sampling):
        """`context` is what each stream has on average."""
        output = self._mode.timed_output
        prompts = [random_tokens(context - output // 2) for _ in range(streams)]
        rate = decode_rate(arrivals(self._server, prompts, output, **sampling))
        self._rate(what, rate, self._decode_limit(streams, context), target)

    def _prefill(self):
        length = 2 * self._mode.context
        prompts = [random_tokens(length) for _ in range(self._mode.streams // 2)]
        rate = len(prompts) * length / max(map(max, arrivals(self._server, prompts, 1)))
        self._rate("prefill", rate, self._prefill_limit(length), "prefill")

    def _steady_arrivals(self):
        workload = Workload(
            requests=self._mode.arrivals,
            input_tokens=self._mode.context,
            output_tokens=self._mode.timed_output // 2,
            rate=ARRIVALS_PER_SECOND,
        )

        async def run():
            async with over_grpc(self._server.address) as generate:
                return await measure(generate, workload, random.Random(0))

        summary = asyncio.run(run()).summary()
        assert not summary["errors"], summary["errors"]
        assert summary["mean_prompt_tokens"] == workload.input_tokens, "a word is not one token"
        result = "; ".join(
            f"{name} {times['p50']:,.1f} ms, p99 {times['p99']:,.1f}"
            for name, key in (("first token", "first_token_ms"), ("between tokens", "gap_ms"))
            if (times := summary[key])
        )
        self._report(f"{ARRIVALS_PER_SECOND} arrivals a second", result, **summary)

    def _long_context(self):
        length, chunk = self._mode.long_context, self._mode.chunk
        prefix = random_tokens(length)
        (times,) = arrivals(self._server, [prefix], self._mode.timed_output // 2)
        self._rate(f"prefill of {length:,}", length / times[0], self._prefill_limit(length))
        self._rate(f"one stream at {length:,}", decode_rate([times]), self._decode_limit(1, length))
        prompts = [prefix + random_tokens(chunk) for _ in range(self._mode.repeats)]
        ms = 1000 * statistics.median(arrivals(self._server, [p], 1)[0][0] for p in prompts)
        self._report(f"{chunk} on {length:,} cached", f"first token {ms:,.1f} ms", value=ms)

    def _decode_limit(self, streams, context):
        moved = self._weight_bytes + streams * context * self._token_bytes
        return streams / self._ceilings.floor(moved, streams * self._token_operations)

    def _prefill_limit(self, length):
        return self._ceilings.flops / (self._token_operations + length / 2 * self._pair_operations)

    def _rate(self, what, value, limit, target=None):
        target = TARGETS.get(self._weights, {}).get(target)
        result = f"{value:,.1f} tok/s, {value / limit:.0%} of the limit"
        result += f" (target {target:,})" if target else ""
        self._report(what, result, value >= (target or 0), value=value, target=target, limit=limit)

    def _report(self, what, *outcome, **figures):
        self._stage.time(f"{self._weights}, {what}", *outcome, **figures)


def random_tokens(count):
    return random.choices(range(VOCABULARY), k=count)


def arrivals(server, prompts, max_tokens, **sampling):
    """For each prompt, the seconds until each of its tokens came. Threads would be too slow."""
    options = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | sampling

    async def stream(client, prompt, start):
        responses = client.generate(prompt, **options)
        return [time.perf_counter() - start async for each in responses for _ in each.token_ids]

    async def all_streams():
        async with AsyncClient(server.address) as client:
            await client.status()  # which connects
            start = time.perf_counter()
            return await asyncio.gather(*(stream(client, prompt, start) for prompt in prompts))

    return asyncio.run(all_streams())


def decode_rate(times):
    """Tokens a second, from when every stream has begun until the first ends, or 0 if never."""
    start, end = max(each[0] for each in times), min(each[-1] for each in times)
    tokens = sum(start < moment <= end for each in times for moment in each)
    return tokens / (end - start) if tokens else 0


def idle_percent(server):
    """The share of time in which the driver sees no kernel running."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with closing(server.client.generate([5], temperature=0, ignore_eos=True)) as stream:
        next(stream)
        busy = []
        for _ in range(3):
            time.sleep(1.1)  # The driver averages over up to a second.
            busy.append(int(subprocess.check_output(query, timeout=10)))
    return 100 - statistics.median(busy)


def transformers_rate(stage):
    """A bare loop, without the overheads of `generate`."""
    with torch.device(stage.mode.device), torch.inference_mode():
        config, tokens = config_of(stage.mode), stage.mode.output
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        cache, token = transformers.DynamicCache(), torch.tensor([[5]])

        def step():
            token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

        return 1 / seconds_for(stage, step, repeats=tokens)
