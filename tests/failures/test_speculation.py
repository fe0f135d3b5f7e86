"""Real servers that speculate: the plain server's bits, with other features and across kills."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline import LLM, SamplingParams
from tests.rig.checkpoints import edit_weights, save_llama
from tests.rig.collector import Collector
from tests.rig.families import save_adapter
from tests.rig.faults import VOLATILE, FaultyServer, Load, outcome
from tests.rig.heads import eagle3, with_mtp
from tests.rig.oracle import random_prompt
from tests.rig.processes import Process, Server, wait_for

FULL, FREE_DRAFTS = pytest.mark.full, {"FAULTS_FREE_DRAFTS": "1"}
SCHEMA = '{"properties": {"the shards": {"enum": ["hold nothing but weights", "go on"]}}}'
REQUESTS = [
    {"seed": 0, "temperature": 0, "logprobs": 2, "prompt_logprobs": 0},
    {"seed": 1, "frequency_penalty": 0.5, "top_p": 0.9, "logprobs": 1},
    {"seed": 2, "stop": ["e"], "min_tokens": 9},
    {"seed": 3, "structured_outputs": {"regex": "([a-c]{3} The router holds every, ){3}"}},
    {"seed": 4, "structured_outputs": {"json": SCHEMA}, "top_k": 3},
    {"seed": 5, "bad_words": ["a", "the"], "allowed_token_ids": [*range(60, 99)]},
    {"seed": 6, "model": "tuned", "logprobs": 1},
]


def models(method, folder):
    """A target, and how to draft for it."""
    if method == "mtp":
        return with_mtp(folder / "target", "qwen3.5"), '{"method": "mtp"}'
    target = save_llama(folder / "target", num_hidden_layers=6 if method == "eagle3" else 2)
    if method == "ngram":
        return target, '{"method": "ngram"}'
    if method == "eagle3":
        drafter = eagle3(folder / "head", target, "specforge", draft_vocab_size=None, lm_head=False)
    else:
        edit_weights(
            drafter := save_llama(folder / "draft"), lambda t: t["lm_head.weight"].mul_(0.9)
        )
    return target, f'{{"model": "{drafter}", "num_speculative_tokens": 4}}'


def answers(server):
    def answer(number):
        options = {"max_tokens": 60} | REQUESTS[number]
        return outcome(server.client.generate(random_prompt(5 + 9 * number), **options))

    with ThreadPoolExecutor(3) as pool:
        return [*pool.map(answer, range(len(REQUESTS)))]


@pytest.mark.parametrize(
    ("method", "env"),
    [
        ("draft_model", {}),
        *(pytest.param(m, {}, marks=FULL) for m in ("ngram", "eagle3", "mtp")),
        *(pytest.param(m, VOLATILE, marks=FULL) for m in ("ngram", "draft_model", "mtp")),
    ],
    ids=str,
)
def test_streams_keep_the_plain_bits_through_kills(tmp_path, method, env):
    target, config = models(method, tmp_path)
    flags = "--tp", 2, "--lora", f"tuned={save_adapter(tmp_path / 'lora', target)}"
    with Server(target, *flags) as plain:
        expected = answers(plain)
    flags += "--speculative-config", config, "--kv-cache-tokens", 320, "--swap-space", 0.01
    with FaultyServer(target, *flags, env=FREE_DRAFTS | env) as server:
        assert answers(server) == expected
        for rank in 1, 0:
            with ThreadPoolExecutor(1) as pool:
                before, running = (
                    server.metrics()["output_tokens_total",],
                    pool.submit(answers, server),
                )
                wait_for(lambda: server.metrics()["output_tokens_total",] > before)  # noqa: B023
                fault = server.arm("sample", rank)
                assert running.result() == expected
            assert answers(server) == expected
            assert not fault.exists()
        metrics = server.metrics()
        assert metrics["draft_tokens_total",] > metrics["accepted_tokens_total",] > 0
        server.wait_until_idle()
        assert "Traceback" not in server.output


@FULL
@pytest.mark.parametrize("method", ["draft_model", "eagle3", "mtp"])
def test_a_drafter_shrinks_with_its_group(tmp_path, method):
    target, config = models(method, tmp_path)
    flags = "--tp", 3, "--speculative-config", config, "--shrink-after", 0.5
    with (
        FaultyServer(target, *flags, env=FREE_DRAFTS) as server,
        Load(server.client, 3, False) as load,
    ):
        server.arm("load", 1, "always refuse")
        os.kill(server.groups()["g0"].shards[1].pid, signal.SIGKILL)
        wait_for(lambda: server.metrics()["group_degraded", "g0"], "the group to shrink")
        load.wait_for_progress()


def test_metrics_and_spans_count_the_drafts(llama):
    env = FREE_DRAFTS | {"SHARDLINE_SPECULATIVE_CONFIG": f'{{"model": "{llama}"}}'}
    with Collector() as collector:
        flags = "--otlp-traces-endpoint", collector.url, "--trace-steps", 1
        with FaultyServer(llama, *flags, "--served-model-name", "m", env=env) as server:
            list(server.client.generate([1], max_tokens=50, ignore_eos=True))
            metrics = server.metrics()
            server.stop()
    steps = [span.attributes for span in collector.named("shardline.step")]
    accepted = sum(each.get("shardline.accepted_tokens", 0) for each in steps)
    assert 30 < accepted == 50 - len(steps) == metrics["accepted_tokens_total",]
    assert accepted == sum(each.get("shardline.draft_tokens", 0) for each in steps)
    assert accepted == metrics["vllm:spec_decode_num_accepted_tokens_total", "m"]
    by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    assert accepted == sum(metrics[by_position, "m", str(n)] for n in range(8))
    drafts = metrics["vllm:spec_decode_num_drafts_total", "m"]
    assert drafts == metrics[by_position, "m", "0"] == len(collector.named("shardline.shard.draft"))


@FULL
def test_llm_takes_the_same_config(llama):
    options = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    with LLM(llama, speculative_config={"method": "ngram"}) as llm:
        first, again = (llm.generate("The router", options)[0].outputs[0] for _ in range(2))
    assert first.token_ids == again.token_ids


def test_a_draft_model_with_other_tokens_is_refused_at_the_start(llama, tmp_path):
    other = save_llama(tmp_path)
    tokenizer = other / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"~"', '"~~"'))
    flags = "--port", 0, "--http-port", 0, "--speculative-config", f'{{"model": "{other}"}}'
    with Process("serve", llama, *flags) as server:
        assert server.wait() != 0
    assert f"the draft model {other} has another vocabulary" in server.output
    assert "Traceback" not in server.output
