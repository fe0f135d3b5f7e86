"""A load of streams under a JSON schema, or of as many free ones with as many tokens."""

import asyncio
import secrets
import time
from typing import NamedTuple

import psutil

from shardline import AsyncClient
from shardline_protos import HEARTBEAT_SECONDS

STREAMS, TOKENS = 16, 64
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "email": {"type": "string", "format": "email"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "designer", "manager"]},
        "skills": {"type": "array", "items": {"type": "string"}, "maxItems": 5},
        "remote": {"type": "boolean"},
        "notes": {"type": ["string", "null"]},
    },
    "required": ["name", "email", "age", "role", "skills", "remote"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    # So many that no stream can end before its limit.
    "properties": {"people": {"type": "array", "items": _PERSON, "minItems": 8}},
    "required": ["people"],
    "additionalProperties": False,
}


class Run(NamedTuple):
    seconds: float
    steps: float
    router_seconds: float  # of CPU time
    shard_seconds: float


def run(server, schema):
    """The time includes compiling each stream's grammar."""
    before = _totals(server)
    seconds = asyncio.run(_generate(server.address, schema))
    time.sleep(2 * HEARTBEAT_SECONDS)  # for the shard's count of steps to come in
    return Run(seconds, *(b - a for a, b in zip(before, _totals(server), strict=True)))


async def _generate(address, schema):
    async def stream(seed):
        responses = client.generate(
            "Our team, in JSON:",
            max_tokens=TOKENS,
            json_schema=schema,
            ignore_eos=not schema,
            temperature=0.7,
            seed=seed,
            cache_salt=secrets.token_hex(),
        )
        assert sum([len(response.token_ids) async for response in responses]) == TOKENS

    async with AsyncClient(address) as client:
        await client.status()
        start = time.perf_counter()
        await asyncio.gather(*map(stream, range(STREAMS)))
        return time.perf_counter() - start


def _totals(server):
    (shard,) = server.groups()["g0"].shards
    seconds = {pid: sum(psutil.Process(pid).cpu_times()[:2]) for pid in server.descendants}
    shard_seconds = seconds.pop(shard.pid)
    return server.metrics()["step_seconds_count", "g0", "0"], sum(seconds.values()), shard_seconds
