"""Real pipelines: the bits of one stage, with other features, and across kills and resizes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline import LLM, SamplingParams
from tests.rig.checkpoints import save_llama
from tests.rig.collector import Collector
from tests.rig.families import FAMILIES, save_adapter
from tests.rig.faults import GLOO, VOLATILE, FaultyServer, Load, frozen, outcome
from tests.rig.gguf_files import Converter
from tests.rig.heads import eagle3, with_mtp
from tests.rig.oracle import random_prompt
from tests.rig.processes import Process, Server, wait_for

FULL, CHUNKS = pytest.mark.full, ("--max-num-batched-tokens", 32)
REQUESTS = [
    {"temperature": 0, "logprobs": 2, "prompt_logprobs": 1},
    {"frequency_penalty": 0.5, "top_p": 0.9, "logprobs": 1},
    {"bad_words": ["a", "the"], "allowed_token_ids": [*range(60, 99)]},
    {"logprobs": 0},
]


def answers(server, **more):
    def answer(n):
        options = {"seed": n, "max_tokens": 40, "ignore_eos": True} | REQUESTS[n] | more
        return outcome(server.client.generate(random_prompt(70 - 23 * n), **options))

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return [*pool.map(answer, range(len(REQUESTS)))]


def recomputed(server):
    return server.metrics()["recomputed_tokens_total",]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=7)


@pytest.mark.parametrize(
    ("tp", "stages", "link", "env"),
    [
        (2, 2, "shm", None),
        (1, 3, "gloo", None),
        pytest.param(2, 2, "gloo", None, marks=FULL),
        pytest.param(1, 3, "shm", VOLATILE, marks=FULL),
    ],
    ids=str,
)
def test_stages_keep_the_bits_and_the_cache_through_a_kill_of_each(deep, tp, stages, link, env):
    with Server(deep, "--tp", tp) as plain:
        expected = answers(plain)
    flags = "--tp", tp, "-pp", stages, *CHUNKS, "--swap-space", 0.01, *[GLOO][: link == "gloo"]
    with FaultyServer(deep, *flags, env=env) as server:
        assert answers(server) == expected
        shards = server.groups()["g0"].shards
        assert [(each.rank, each.stage, each.link) for each in shards] == [
            (rank, rank // tp, link if rank >= tp else "") for rank in range(tp * stages)
        ]
        for stage in range(stages):
            fault = server.arm(80 + stage, stage * tp + stage % tp)
            assert answers(server) == expected
            assert not fault.exists()
        # A sequence that scores its prompt takes whole pages alone from the cache.
        assert recomputed(server) <= stages * (200 if env else 16)
        assert "Traceback" not in server.output


@FULL
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_bits_of_one_stage(tmp_path, family):
    deeper = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
    folder = FAMILIES[family](tmp_path, **deeper if family == "gemma4, shared kv" else {})
    with Server(folder) as plain, Server(folder, "-pp", 2, *CHUNKS) as staged:
        assert answers(staged) == answers(plain)


@FULL
@pytest.mark.parametrize("kind", ["tied", "int4", "gguf", "lora"])
def test_any_weights_divide_into_stages(tmp_path, kind):
    folder = save_llama(
        tmp_path / "model",
        hidden_size=288,
        intermediate_size=64,
        tie_word_embeddings=kind == "tied",
    )
    flags, more = ("--quantization", "int4") if kind == "int4" else (), {}
    if kind == "gguf":
        folder = Converter(folder).write(tmp_path / "model.gguf", "Q8_0")
    elif kind == "lora":
        targets = ["q_proj", "down_proj", "embed_tokens", "lm_head"]
        adapter = save_adapter(tmp_path / "lora", folder, target_modules=targets)
        flags, more = ("--lora", f"tuned={adapter}"), {"model": "tuned"}
    with Server(folder, *flags) as plain, Server(folder, "-pp", 2, *flags) as staged:
        assert answers(staged, **more) == answers(plain, **more)


@pytest.mark.parametrize(
    "method", ["mtp", *(pytest.param(m, marks=FULL) for m in ("ngram", "draft_model", "eagle3"))]
)
def test_a_pipeline_speculates(deep, tmp_path, method):
    model, config = deep, f'{{"method": "{method}"}}'
    if method == "mtp":
        model = with_mtp(tmp_path, "qwen3.5", layers=4)
    elif method != "ngram":
        drafter = eagle3(tmp_path, deep, "specforge") if method == "eagle3" else deep
        config = f'{{"model": "{drafter}"}}'
    alone = {"prompt": [5] * 40, "seed": 1, "max_tokens": 60, "ignore_eos": True, "logprobs": 1}

    def serve(*flags):
        flags += "--speculative-config", config
        with FaultyServer(model, *flags, env={"FAULTS_FREE_DRAFTS": "1"}) as server:
            first = outcome(server.client.generate(**alone))
            counts = [server.metrics()[f"{n}_tokens_total",] for n in ("draft", "accepted")]
            fault = server.arm(60, 0)
            assert outcome(server.client.generate(**alone)) == first
            assert not fault.exists()
            outputs = first, answers(server)
            assert server.metrics()["draft_tokens_total",] > 0
            assert "Traceback" not in server.output
        return outputs, counts

    (expected, _), (staged, (drafted, accepted)) = serve(), serve("-pp", 2)
    assert staged == expected
    assert drafted == accepted > 40 or method != "draft_model"


@FULL
def test_a_pipeline_shrinks_and_grows_and_outlives_a_frozen_stage(deep):
    flags = "-pp", 3, "--shrink-after", 0.5, "--shard-timeout", 2
    with FaultyServer(deep, *flags) as server, Load(server.client, 4) as load:

        def stages():
            group = server.wait_until_ready()
            return [shard.stage for shard in group.shards if shard.all_reduce]

        refusal = server.arm("load", 1, "always refuse")
        os.kill(server.groups()["g0"].shards[1].pid, signal.SIGKILL)
        wait_for(lambda: stages() == [0, 1], "the group to shrink")
        load.wait_for_progress()
        refusal.unlink()
        wait_for(lambda: stages() == [0, 1, 2], "the group to grow")
        group = server.groups()["g0"]
        with frozen(group.shards[0].pid):
            server.wait_until_ready(after_epoch=group.epoch)
            load.wait_for_progress()


def test_traces_show_each_stage_in_turn(deep):
    with (
        Collector() as collector,
        Server(
            deep, "-pp", 2, "--otlp-traces-endpoint", collector.url, "--trace-steps", 1
        ) as server,
    ):
        list(server.client.generate([1, 2], max_tokens=1))
        server.stop()
    [step] = collector.named("shardline.step")
    by_stage = {span.attributes["shardline.stage"]: span for span in collector.children(step)}
    assert sorted(by_stage) == [0, 1]
    assert by_stage[1].attributes["shardline.wait_seconds"] > 0


@FULL
def test_llm_takes_a_pipeline_parallel_size(deep):
    outputs = []
    for stages in 1, 2:
        with LLM(deep, pipeline_parallel_size=stages) as llm:
            [result] = llm.generate("The router", SamplingParams(seed=1, max_tokens=9))
            outputs.append(result.outputs[0].token_ids)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (("-pp", 3), "is 3, and the model's 2 layers make at most 2 stages"),
        pytest.param(("-pp", 2, "--model-impl", "transformers"), "needs a native", marks=FULL),
    ],
)
def test_stages_that_cannot_be_are_refused(llama, flags, fault):
    ports = "--port", 0, "--http-port", 0
    with Process("serve", llama, *ports, *flags, cold="transformers" in flags) as server:
        assert server.wait() != 0
    assert f"--pipeline-parallel-size {fault}" in server.output
    assert "Traceback" not in server.output
