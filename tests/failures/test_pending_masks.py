"""Real shards under an engine in this process, whose grammars can be held up."""

import asyncio
import threading
from contextlib import AsyncExitStack, closing
from dataclasses import replace

from shardline_protos.inference_pb2 import GenerateRequest
from shardline_router import engine as engine_module
from shardline_router.api.validation import build_request
from shardline_router.cluster.endpoint import ShardEndpoint
from shardline_router.engine import Engine
from shardline_router.monitoring.calls import Call
from shardline_router.settings import RouterSettings
from tests.rig.local import served_model
from tests.rig.oracle import random_prompt
from tests.rig.processes import PATIENCE, Process

GIVEN = GenerateRequest(
    prompt_token_ids=random_prompt(21),
    regex="[0-4]{30}",
    bad_words=["11", "234", "0"],
    sampling={"seed": 1, "temperature": 2},
)


class Held:
    """A real grammar that stops at its fifth token until it is let go."""

    error = ""

    def __init__(self, grammar):
        self.reached, self.let_go = threading.Event(), threading.Event()
        self._grammar, self._tokens, self.mask = grammar, 0, grammar.mask

    def advance(self, token_id):
        self._tokens += 1
        if self._tokens == 5:
            self.reached.set()
            self.let_go.wait(PATIENCE)
        self._grammar.advance(token_id)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def tokens_of(stream):
    return [token_id async for response in stream for token_id in response.token_ids]


async def scenario(llama, monkeypatch, stack):
    settings = RouterSettings(
        model=str(llama), shard_endpoint="tcp://127.0.0.1:0", shard_timeout=PATIENCE
    )
    endpoint = stack.enter_context(closing(ShardEndpoint(settings)))
    engine = Engine(served_model(llama), endpoint, settings)
    stack.callback(asyncio.create_task(engine.run()).cancel)

    def start_shard(rank):
        flags = "--router", endpoint.address, "--group", "g0", "--tp", 2, "--rank", rank
        return stack.enter_context(Process("shard", *flags))

    async def finish():
        with engine.generate(await build_request(GIVEN, engine.model), Call({}, False)) as stream:
            return await tokens_of(stream)

    async def hold(scope):
        request = await build_request(GIVEN, engine.model)
        held = Held(request.grammar)
        stack.callback(held.let_go.set)
        running = engine.generate(replace(request, grammar=held), Call({}, False))
        stream = scope.enter_context(running)
        await until(held.reached.is_set)
        return held, stream

    shards = [start_shard(rank) for rank in range(2)]
    await until(lambda: engine.serving)
    clean = await finish()

    # A mask that is overdue holds up no other stream, and its own goes on as if nothing happened.
    held, stream = await hold(stack)
    assert await finish() == clean
    assert (stream.new_tokens, stream.sequence.lagging) == (5, True)
    held.let_go.set()
    assert await tokens_of(stream) == clean

    # From here the shards wait for the mask. Its client leaves, which ends their wait.
    monkeypatch.setattr(engine_module, "_MASK_PATIENCE", 2 * PATIENCE)
    monkeypatch.setattr("shardline_router.masker._SLOW_SECONDS", PATIENCE)
    async with AsyncExitStack() as scope:
        await hold(scope)
        assert engine.dispatcher.schedulers["g0"].owes_masks
    assert await finish() == clean

    # One of them dies as it waits, and the mask comes while there is no group.
    held, stream = await hold(stack)
    assert engine.dispatcher.schedulers["g0"].owes_masks
    shards[0].popen.kill()
    await until(lambda: not engine.serving)
    held.let_go.set()
    start_shard(0)
    assert await tokens_of(stream) == clean
    assert "Traceback" not in shards[1].output


def test_a_pending_mask_survives_lateness_cancellation_and_a_kill(llama, monkeypatch):
    async def run():
        async with asyncio.timeout(PATIENCE), AsyncExitStack() as stack:
            await scenario(llama, monkeypatch, stack)

    asyncio.run(run())
