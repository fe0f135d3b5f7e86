"""The stages that check a real server's answers against transformers."""

import os
import signal
from contextlib import closing

import torch

from benchmarks.gpu_check import accuracy
from benchmarks.gpu_check.accuracy import GREEDY, SCORED
from benchmarks.gpu_check.stage import NOT_CHECKED
from benchmarks.gpu_check.watched import steps_in
from shardline.outputs import join
from tests.rig.checkpoints import save_llama
from tests.rig.oracle import random_prompt

SHARED_GPU = {"gpu_memory_utilization": 0.2, "kv_cache_tokens": 32_768}
GRAPH_TOKENS = 2048  # Every step up to this size must replay.


def serving(stage):
    save_checkpoint(stage)
    stage.each(serve_one_rank, stage.mode.graphs)


def ranks(stage):
    save_checkpoint(stage)
    stage.each(serve_two_ranks, stage.mode.all_reduces)


def save_checkpoint(stage):
    shape = stage.mode.shape | {"max_position_embeddings": 8192}
    save_llama(stage.folder / "model", torch.bfloat16, spread=0.05, **shape)


def serve_one_rank(stage, graphs):
    what, model, lengths = f"graphs {graphs}", stage.folder / "model", stage.mode.prompts
    settings = SHARED_GPU | {"enforce_eager": graphs == "off"}
    with stage.attempt(what), stage.serve(what, model, watched=True, **settings) as server:
        warm_up = len(steps_in(server.output))
        # The second time, all but the end of each prompt is in the prefix cache.
        prompts = 2 * [random_prompt(length) for length in lengths]
        options = [SCORED] * len(lengths) + [GREEDY] * len(lengths)
        wholes = arrive_in_turn(server, prompts, options, stage.mode.output)
        accuracy.check(stage, what, model, prompts, wholes)
        if graphs == "on":
            check_replays(stage, steps_in(server.output)[warm_up:])

        options = {"seed": 1, "top_p": 0.9, "top_k": 50, "frequency_penalty": 1}
        options |= dict.fromkeys(["min_tokens", "max_tokens"], stage.mode.output)
        first, again = (join(server.client.generate([5], **options)).token_ids for _ in "ab")
        stage.check(f"{what}, one seed twice", f"{len(first)} tokens of top-p", first == again)


def arrive_in_turn(server, prompts, options, output):
    """Each prompt arrives while others decode, and the batch shrinks through several sizes."""
    # However late the client is, this one is still decoding.
    with closing(server.client.generate([5], temperature=0, ignore_eos=True)) as endless:
        next(endless)
        begun = []
        for number, (prompt, own) in enumerate(zip(prompts, options, strict=True)):
            stream = server.client.generate(prompt, max_tokens=output * (1 + number % 8), **own)
            begun.append((next(stream), stream))
        return [join([first, *stream]) for first, stream in begun]


def check_replays(stage, steps):
    small = [step for step in steps if step.decodes + step.prompt_tokens <= GRAPH_TOKENS]
    mixed = [step for step in small if step.decodes and step.prompt_tokens]
    assert mixed, "no step had both a prompt and a decode"
    for what, group in ("mixed steps", mixed), (f"steps of up to {GRAPH_TOKENS:,} tokens", small):
        replayed = sum(not step.python_layers for step in group)
        verdict = "ok" if replayed == len(group) else "FAILED"
        result = f"{replayed} of {len(group)} replayed a graph"
        stage.report(what, result, verdict if stage.mode.has_graphs else NOT_CHECKED)


def serve_two_ranks(stage, name):
    what, model, mode = f"two ranks, {name}", stage.folder / "model", stage.mode
    settings = {"tp": 2, "max_num_seqs": 8, "max_num_batched_tokens": 256, **SHARED_GPU}
    settings["disable_custom_all_reduce"] = name != "custom"
    prompts = [random_prompt(length) for length in mode.family_prompts]
    with stage.attempt(what), stage.serve(what, model, **settings) as server:
        before = server.wait_until_ready()
        if (chosen := before.shards[0].all_reduce) != name:
            stage.check(what, f"it chose {chosen}; its log says why", is_right=False)
        streams = [server.client.generate(p, max_tokens=mode.output, **SCORED) for p in prompts]
        accuracy.check(stage, what, model, prompts, [*map(join, streams)])

        stream = server.client.generate(prompts[-1], max_tokens=mode.long_output, **SCORED)
        first = next(stream)
        os.kill(before.shards[1].pid, signal.SIGKILL)
        whole = join([first, *stream])
        after = server.wait_until_ready(after_epoch=before.epoch)
        assert len(whole.token_ids) == mode.long_output, "the stream lost tokens"
        accuracy.check(stage, f"a kill mid-stream, {name}", model, prompts[-1:], [whole])
        kept = after.shards[0].pid == before.shards[0].pid
        fate = "kept its process" if kept else "restarted"
        stage.report(f"the survivor, {name}", fate, "ok" if kept else "missed")
