"""A shard is killed, crashes, freezes or gets stuck, and no client can tell but by the pause."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from shardline import RequestError
from tests.rig import faults
from tests.rig.checkpoints import SMOLLM
from tests.rig.faults import GLOO, FaultyServer, Load, frozen, outcome
from tests.rig.oracle import random_prompt, reference_tokenizer
from tests.rig.processes import Process, Server, wait_for

TIMEOUT = 2
PROMPT = random_prompt(100)
STEADY = {"seed": 1, "max_tokens": 40, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(
    scope="module",
    params=[(2,), pytest.param((4, GLOO), marks=pytest.mark.full)],
    ids=["shm", "gloo"],
)
def faulty(request, llama):
    flags = ("--shard-timeout", TIMEOUT, "--max-num-batched-tokens", 32)
    with FaultyServer(llama, "--tp", *request.param, *flags) as server:
        yield server


def pids(server):
    return [shard.pid for shard in server.wait_until_ready().shards]


def disturbed(server, tripwires, prompt=PROMPT, **options):
    """Runs a request through faults, and checks that they fired and replaced only their ranks."""
    before = pids(server)
    armed = [server.arm(*tripwire) for tripwire in tripwires]
    whole = outcome(server.client.generate(prompt, **STEADY | options))
    assert not any(path.exists() for path in armed)
    replaced = {rank for rank, pid in enumerate(pids(server)) if pid != before[rank]}
    assert replaced == {tripwire[1] for tripwire in tripwires}
    return whole


def clean(server, prompt=PROMPT, **options):
    return outcome(server.client.generate(prompt, **STEADY | options))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("moment", ["prefilling", "decoding", "loading", "forming"])
def test_stream_survives_the_death_of_any_rank_at_any_moment(faulty, rank, moment):
    tripwires = {
        "prefilling": [(50, rank)],
        "decoding": [(120, rank)],
        "loading": [(120, rank), ("load", rank)],
        "forming": [(120, 1 - rank), ("form", rank)],
    }
    prompt = random_prompt(100, seed=(rank, moment))
    assert disturbed(faulty, tripwires[moment], prompt) == clean(faulty, prompt)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("kill", "was killed by signal 9"),
        ("raise", "ZeroDivisionError"),
        ("freeze", "stopped responding"),
        ("wedge", "stuck for 4 s while serving"),
    ],
)
def test_each_kind_of_fault_is_survived_and_reported_once(faulty, action, cause):
    seen = len(faulty.output)
    assert disturbed(faulty, [(120, 1, action)]) == clean(faulty)
    (error,) = re.findall("ERROR.*", faulty.output[seen:])
    assert "rank 1 of group g0" in error
    assert cause in error


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
        {"repetition_penalty": 1.5, "presence_penalty": 1.0, "frequency_penalty": 1.0},
        {"logit_bias": {7: 100}, "stop_token_ids": [7], "min_tokens": 30},
        pytest.param({"allowed_token_ids": [*range(60, 99)]}, marks=pytest.mark.full),
        {"prompt_logprobs": 2},
        {"regex": "([a-f]{3}[0-9]){9}", "ignore_eos": False},
    ],
)
def test_replay_remembers_every_option(faulty, options):
    moment = 70 if "prompt_logprobs" in options else 120
    assert disturbed(faulty, [(moment, 0)], **options) == clean(faulty, **options)


def test_a_death_between_the_bytes_of_a_character_leaves_it_whole(faulty, llama):
    tokenizer = reference_tokenizer(llama)
    lead, tail = tokenizer.encode("ü")
    options = {"logit_bias": {lead: 100, tail: 100}, "temperature": 5}
    output = list(clean(faulty, **options).token_ids)
    between = next(n for n in range(1, 39) if output[n : n + 2] == [lead, tail])
    whole = disturbed(faulty, [(len(PROMPT) + between, 1)], **options)
    assert whole.text == tokenizer.decode(output)


def test_a_death_in_the_middle_of_a_stop_string_leaks_none_of_it(faulty, llama):
    tokenizer = reference_tokenizer(llama)
    options = {"logit_bias": {tokenizer.encode(c)[0]: 100 for c in "0123456789"}, "temperature": 5}
    text = clean(faulty, **options).text
    whole = disturbed(faulty, [(len(PROMPT) + 23, 0)], stop=text[20:28], **options)
    assert whole.text == text[:20]


def test_a_death_during_a_shared_prefix_poisons_no_page(faulty):
    prompts = [[*random_prompt(90, seed="shared"), last] for last in (2, 3, 4)]
    tripwire = faulty.arm(70, 1)
    with ThreadPoolExecutor(3) as pool:
        shared = list(pool.map(lambda prompt: clean(faulty, prompt), prompts))
    assert not tripwire.exists()
    for prompt, whole in zip(prompts, shared, strict=True):
        uncached = clean(faulty, prompt, prompt_logprobs=0)  # Scoring a prompt bypasses the cache.
        assert whole.logprobs == uncached.logprobs


def test_a_request_that_kills_shards_fails_alone(faulty):
    with Load(faulty.client, streams=4) as load:
        tripwire = faulty.arm(400, 1, "always kill")
        with pytest.raises(RequestError, match="failed repeatedly") as raised:
            clean(faulty, random_prompt(390))
        tripwire.unlink()
        assert raised.value.code() == grpc.StatusCode.INTERNAL
        load.wait_for_progress()


@pytest.mark.full
def test_a_group_that_forms_but_cannot_finish_a_step_hangs_no_stream(llama):
    with FaultyServer(llama, "--tp", 2, armed=[(120, 1, "always cut")]) as server:
        before = pids(server)
        with pytest.raises(RequestError, match="failed repeatedly"):
            clean(server)
        assert pids(server) == before


def test_a_survivor_leaks_nothing_over_many_epochs(faulty):
    disturbed(faulty, [(120, 1)])
    survivor = pids(faulty)[0]
    before = faults.footprint(survivor)
    for _ in range(8):
        disturbed(faulty, [(120, 1)])
    wait_for(lambda: faults.stays_flat(survivor, before), "the survivor to let go of old epochs")


def test_a_pause_of_the_whole_tree_restarts_nothing(faulty):
    before = faulty.wait_until_ready()
    with Load(faulty.client, streams=2) as load:
        with frozen(faulty.pid, *faulty.descendants):
            time.sleep(2.5 * TIMEOUT)
        load.wait_for_progress()
    after = faulty.wait_until_ready()
    assert (after.epoch, after.shards) == (before.epoch, before.shards)


@pytest.mark.parametrize("length", [200, pytest.param(2000, marks=pytest.mark.full)])
def test_one_long_step_on_a_crowded_machine_is_not_taken_for_a_death(length):
    slow = ("--kernels", "portable", "--max-num-batched-tokens", 2048, "--threads", 1)
    hog = ("-c", "end=$((SECONDS + 280)); while ((SECONDS < end)); do :; done")
    with (
        Server(SMOLLM, "--shard-timeout", TIMEOUT, *slow) as server,
        Process(*hog, command=["bash"]),
        Process(*hog, command=["bash"]),
        Process(*hog, command=["bash"]),
    ):
        assert len(clean(server, random_prompt(length), max_tokens=2).token_ids) == 2
        assert server.groups()["g0"].epoch == 1


def test_a_gloo_group_survives_deaths_from_its_first_start_on(llama):
    with FaultyServer(llama, "--tp", 3, GLOO, armed=[("load", 0), ("form", 1)]) as server:
        assert disturbed(server, [(120, 0)]) == clean(server)


@pytest.mark.full
def test_a_shard_that_can_never_start_is_given_up_on(llama):
    with FaultyServer(llama) as server:
        server.arm("load", 0, "always raise")
        os.kill(pids(server)[0], signal.SIGKILL)
        assert server.wait() == 1
    assert re.findall("restarting it (.*)", server.output) == [
        "now",
        *(f"in {delay} s" for delay in (0.25, 0.5, 1, 2, 4)),
    ]
    assert re.search("gave up restarting rank 0.*ZeroDivisionError", server.output.splitlines()[-1])
