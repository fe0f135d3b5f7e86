"""Sends one turn's requests to one server, and times their tokens as they arrive."""

import asyncio
import json
import time
from functools import cache
from typing import NamedTuple

import aiohttp
from transformers import AutoTokenizer

from benchmarks.speculation.engines import TARGET


class Turn(NamedTuple):
    outputs: list[list[int]]
    seconds: float
    decoded: int  # the tokens that came once every request had its first
    decode_seconds: float
    drafted: int
    accepted: int

    @property
    def tokens(self):
        return sum(map(len, self.outputs))


def take_turn(engine, server, requests):
    bodies = [body_of(request) | engine.options(request) for request in requests]
    with server.awake():
        streams = asyncio.run(send(server.url + engine.path, bodies))
        drafts = engine.drafts(server, [stream[-1][1] for stream in streams])
    chunks = [
        [(at, ids) for at, event in each if (ids := engine.tokens_in(event))] for each in streams
    ]
    begun, ended = (max(each[index][0] for each in chunks) for index in (0, -1))
    decoded = sum(len(ids) for each in chunks for at, ids in each if at > begun)
    outputs = [[token for _, ids in each for token in ids] for each in chunks]
    return Turn(outputs, ended, decoded, ended - begun, *drafts)


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(TARGET)


def body_of(request):
    """As token ids, so that both engines are sure to get the same prompt."""
    chat = [{"role": "user", "content": request.message}]
    prompt = tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    sampling = {"temperature": request.temperature, "top_p": 1, "seed": request.seed}
    return {"model": TARGET, "prompt": prompt, "stream": True, **sampling}


async def send(url, bodies):
    """For each body, its events, each with the seconds until it came."""

    async def stream(body):
        async with session.post(url, json=body) as answer:
            assert answer.ok, await answer.text()
            lines = [(time.perf_counter() - start, line) async for line in answer.content]
        events = [(at, json.loads(line[5:])) for at, line in lines if line.startswith(b"data: {")]
        assert "error" not in events[-1][1], events[-1][1]
        return events

    async with aiohttp.ClientSession() as session:
        start = time.perf_counter()
        return await asyncio.gather(*map(stream, bodies))
