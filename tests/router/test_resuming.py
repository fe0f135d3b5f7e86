"""A resumed stream's earlier output is read again, which must not hold up the event loop."""

import asyncio
import threading
from unittest.mock import AsyncMock, Mock

import pytest

from shardline_protos import inference_pb2 as api
from shardline_router.api.service import InferenceService
from shardline_router.engine import Engine
from shardline_router.settings import RouterSettings
from shardline_router.text.detokenizer import Detokenizer
from tests.router.folders import edit, resolve


@pytest.mark.parametrize(("count", "thread"), [(10, "MainThread"), (20_000, "resume_0")])
def test_a_long_output_is_read_in_a_thread_of_its_own(folder, monkeypatch, count, thread):
    edit(folder / "config.json", max_position_embeddings=32_768)
    engine = Engine(resolve(folder), Mock(), RouterSettings(model=str(folder)))
    readers, skip = [], Detokenizer.skip

    def watched_skip(*arguments):
        readers.append(threading.current_thread())
        skip(*arguments)

    monkeypatch.setattr(Detokenizer, "skip", watched_skip)
    # It has all its tokens, so it ends without a shard.
    given = api.GenerateRequest(prompt="Hi", resume_token_ids=[70] * count, max_tokens=count)
    context = AsyncMock(invocation_metadata=tuple)
    with engine.memory.claim():
        asyncio.run(InferenceService(engine, Mock()).Generate(given, context))

    assert [reader.name for reader in readers] == [thread]
    (response,) = context.write.await_args.args
    assert response.finish_reason == api.FINISH_REASON_LENGTH
    assert response.usage.completion_tokens == count
    assert engine.memory.used == 0
