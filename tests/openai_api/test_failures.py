"""Clients that leave or stall, queues that fill and shards that die, as seen over HTTP."""

import json
import os
import re
import signal
import socket
from http.client import HTTPConnection

import openai
import pytest

from tests.openai_api.clients import call, client_of, complete, error_of, events, send
from tests.rig.faults import FaultyServer, frozen
from tests.rig.oracle import random_prompt, reference_tokenizer
from tests.rig.processes import NEVER_FROZEN, Router, Server, wait_for

COMPLETE = "/v1/completions"
ENDLESS = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True}
PROMPT = random_prompt(100)


def in_flight(server):
    status = server.client.status()
    return status.running + status.waiting


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_every_choice_and_frees_its_pages(server, stream):
    before = server.client.status()
    connections = [send(server, COMPLETE, ENDLESS | {"n": 2, "stream": stream})]
    wait_for(lambda: server.groups()["g0"].steps > before.groups[0].steps + 2)
    # With a shard stopped, two are decoding, the rest have no token yet, and no step returns.
    with frozen(before.groups[0].shards[1].pid):
        prompts = [random_prompt(2000, seed=(stream, index)) for index in range(2)]
        connections.append(send(server, COMPLETE, {"prompt": prompts, "stream": stream}))
        wait_for(lambda: in_flight(server) == 4)
        for connection in connections:
            connection.close()
        wait_for(lambda: server.client.status().cancelled == before.cancelled + 4)
        assert (in_flight(server), server.client.status().kv_cache_usage) == (0, 0)


def test_a_client_that_stops_reading_holds_no_pages_and_delays_nobody(server, client):
    stalled = HTTPConnection(server.http_address)
    stalled.sock = socket.socket()
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    stalled.sock.connect((stalled.host, stalled.port))
    body = {"max_tokens": 300, "n": 8, "logprobs": 20, "stream": True}
    stalled.request("POST", COMPLETE, json.dumps(ENDLESS | body))
    response = stalled.getresponse()
    assert complete(client, "a").usage.completion_tokens == 24
    server.wait_until_idle()
    choices = [event["choices"][0] for event in events(response.read().decode())]
    stalled.close()
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == 8 * 300


@pytest.fixture(scope="module")
def faulty(llama):
    flags = ("--served-model-name", "tiny", "--max-num-batched-tokens", 32, "--max-waiting", 4)
    with FaultyServer(llama, *flags, *NEVER_FROZEN) as server, client_of(server) as server.openai:
        yield server


def streamed(server, prompt=PROMPT, kill_at=None, **fields):
    tripwire = kill_at and server.arm(kill_at, 0)
    stream = complete(server.openai, prompt, stream=True, logprobs=1, max_tokens=40, **fields)
    pieces = [chunk.choices[0] for chunk in stream]
    assert not (tripwire and tripwire.exists())
    return (
        "".join(piece.text for piece in pieces),
        [token for piece in pieces for token in piece.token_ids],
        [logprob for piece in pieces for logprob in piece.logprobs.token_logprobs],
        pieces[-1].finish_reason,
    )


def test_a_stream_keeps_its_seed_penalties_and_grammar_through_a_death(faulty):
    fields = {"frequency_penalty": 1, "guided_regex": "[0-9]{30}", "ignore_eos": False}
    outcome = streamed(faulty, kill_at=115, **fields)
    assert outcome == streamed(faulty, **fields)
    assert re.fullmatch("[0-9]{30}", outcome[0])


def test_a_full_queue_is_429_with_retry_after_even_for_a_stream(faulty):
    with frozen(faulty.wait_until_ready().shards[0].pid):
        # The first fills the steps in flight, so that the others can only wait.
        held = [send(faulty, COMPLETE, {"prompt": random_prompt(500)})]
        wait_for(lambda: faulty.client.status().running == 1)
        held.append(send(faulty, COMPLETE, {"prompt": "a", "n": 3}))
        wait_for(lambda: faulty.client.status().waiting == 3)
        with pytest.raises(openai.RateLimitError, match="--max-waiting") as raised:
            complete(faulty.openai, "a", n=2, stream=True)
        assert raised.value.response.headers["retry-after"] == "1"
        assert faulty.client.status().waiting == 3, "the choice that did fit was withdrawn"
        for connection in held:
            connection.close()
        faulty.wait_until_idle()


@pytest.mark.full
def test_a_death_between_the_bytes_of_a_character_leaves_it_whole(faulty, llama):
    tokenizer = reference_tokenizer(llama)
    lead, tail = tokenizer.encode("ü")
    fields = {"logit_bias": {lead: 100, tail: 100}, "temperature": 5}
    _, tokens, *_ = streamed(faulty, **fields)
    between = next(n for n in range(1, 39) if tokens[n : n + 2] == [lead, tail])
    text, *_ = streamed(faulty, kill_at=len(PROMPT) + between, **fields)
    assert text == tokenizer.decode(tokens)


@pytest.mark.full
def test_a_death_in_the_middle_of_a_stop_string_leaks_none_of_it(faulty, llama):
    digits = {reference_tokenizer(llama).encode(digit)[0]: 100 for digit in "0123456789"}
    fields = {"logit_bias": digits, "temperature": 5}
    text, *_ = streamed(faulty, **fields)
    assert streamed(faulty, kill_at=len(PROMPT) + 23, stop=text[20:28], **fields)[0] == text[:20]


@pytest.mark.full
def test_a_death_during_a_shared_prefix_poisons_no_page(faulty):
    prompts = [[*random_prompt(90, seed="shared"), last] for last in (2, 3, 4)]
    tripwire = faulty.arm(70, 0)
    shared = complete(faulty.openai, prompts, logprobs=0).choices
    assert not tripwire.exists()
    uncached = complete(faulty.openai, prompts, logprobs=0, echo=True).choices
    for choice, expected in zip(shared, uncached, strict=True):
        assert choice.logprobs.token_logprobs == expected.logprobs.token_logprobs[91:]


@pytest.mark.full
def test_a_client_that_leaves_during_a_recovery_is_cancelled(faulty):
    before = faulty.client.status().cancelled
    faulty.arm(20, 0)
    tripwire = faulty.arm("load", 0, "freeze")
    (old,) = faulty.wait_until_ready().shards
    connection = send(faulty, COMPLETE, ENDLESS | {"stream": True})
    (new,) = wait_for(lambda: [s for s in faulty.groups()["g0"].shards if s.pid != old.pid])
    wait_for(lambda: not tripwire.exists())  # or it would freeze the shard after this one
    connection.close()
    wait_for(lambda: faulty.client.status().cancelled == before + 1)
    os.kill(new.pid, signal.SIGKILL)
    assert complete(faulty.openai, "a").usage.completion_tokens == 24


@pytest.mark.full
def test_a_stream_that_fails_before_its_first_token_is_a_503(llama):
    with Router(llama, "--recovery-timeout", 1) as router:
        response = call(router, COMPLETE, ENDLESS | {"stream": True})
        assert (response.status, error_of(response)["type"]) == (503, "server_error")
        assert call(router, "/health", method="GET").status == 503


@pytest.mark.full
def test_a_stream_that_fails_later_ends_with_an_error_event(llama):
    flags = ("--served-model-name", "tiny", "--drain-timeout", 1)
    with Server(llama, *flags) as server, client_of(server) as client:
        (shard,) = server.wait_until_ready().shards
        stream = complete(client, **ENDLESS, stream=True)
        with frozen(shard.pid):
            server.popen.terminate()
            with pytest.raises(openai.APIError, match="the router stopped"):
                list(stream)
        assert server.wait() == 0
        assert "Traceback" not in server.output
