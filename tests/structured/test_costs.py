"""A costly grammar is refused, and harms neither the router nor another request."""

import asyncio
import json
import threading

import psutil
import pytest

from shardline_protos import inference_pb2 as api
from shardline_router.api.validation import build_request
from shardline_router.errors import RequestError
from shardline_router.memory import MemoryBudget
from shardline_router.text import grammars as grammars_module
from shardline_router.text.constraints.sandbox import Prepared, Sandbox
from shardline_router.text.grammars import TooCostlyError
from shardline_router.text.parsing.lark import json_grammar, regex_grammar
from tests.rig.local import served_model
from tests.structured.walks import allows, compiled, new_grammars


def record(count, required=False):
    properties = {f"p{n}": {"type": "null"} for n in range(count)}
    return {"type": "object", "properties": properties, "required": [*properties] * required}


def chain(length):
    rules = (f'r{n}: "a" r{n + 1}' for n in range(length))
    return "\n".join(["start: r0", *rules, f'r{length}: "b"'])


def as_tool(*schemas):
    tools = [{"name": f"t{n}", "parameters": json.dumps(each)} for n, each in enumerate(schemas)]
    return {"tools": [{"name": "a"}, *tools], "tool_choice": "required"}


NESTED = {"type": "object", "$defs": {"a": {"anyOf": [record(5000)]}}}
MANY = {"prefixItems": [record(1000)] * 6}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"json_schema": json.dumps(record(1001))}, "1,001 optional properties at #; the limit is"),
        ({"json_schema": json.dumps(record(2501, True))}, "2,501 properties at #; the limit is"),
        ({"json_schema": json.dumps(MANY)}, "in all to 6,000 at #/prefixItems/5; the limit is"),
        (as_tool(*[record(1000)] * 6), r"tools\[6\].parameters brings the properties in all"),
        (as_tool(NESTED), r"tools\[1\].parameters .* 5,000 optional .* at #/\$defs/a/anyOf/0"),
        ({"choice": ["a"] * 20_001}, "the number of texts in choice is 20001"),
        ({"choice": ["a" * 300_000]}, "the length of choice"),
        ({"regex": "a" * 300_000}, "the length of regex"),
        ({"grammar": "a" * 300_000}, "the length of grammar"),
    ],
)
def test_past_a_count_nothing_is_compiled(llama, monkeypatch, fields, complaint):
    monkeypatch.delattr(grammars_module.Grammars, "compile")
    given = api.GenerateRequest(messages=[{"role": "user", "content": "a"}], **fields)
    with pytest.raises(RequestError, match=complaint):
        asyncio.run(build_request(given, served_model(llama)))


@pytest.mark.full
def test_the_most_optional_properties_can_all_be_written():
    assert allows(compiled(record(1000)), dict.fromkeys(["p0", "p1", "p500", "p999", "other"]))


@pytest.mark.parametrize(
    "grammar",
    [
        pytest.param(chain(9000), id="a stack overflow"),
        pytest.param(regex_grammar("((a{1000}){1000}){1000}"), id="a short regex"),
        pytest.param(f"start: %json {json.dumps(record(5000))}", id="Lark", marks=pytest.mark.full),
        pytest.param("\n" * 200_000 + "a", id="slow to convert", marks=pytest.mark.full),
    ],
)
def test_what_is_too_costly_never_reaches_the_routers_compiler(grammar, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(grammars_module, "new_matcher")
        with pytest.raises(TooCostlyError, match=r"the limit is 0\.(4|25) s of a core and 512 MiB"):
            compiled(grammar)
    assert allows(compiled({"const": 1}), 1)


def test_a_compiled_grammar_counts_as_its_requests_memory():
    with MemoryBudget(1 << 20).claim() as claim:
        compiled(record(3))
        assert claim.size > 0
        with pytest.raises(RequestError, match="--max-request-memory"):
            compiled(regex_grammar("ab" * 5000))


def test_a_body_gives_up_its_turn_before_it_waits_for_a_lane(monkeypatch):
    events = []

    def prepare(_, grammar, seconds):
        events.append("tried")
        return Prepared(grammar, 0)

    monkeypatch.setattr(Sandbox, "prepare", prepare)
    with MemoryBudget(1 << 20).claim() as claim:
        claim.until_queued.callback(events.append, "turn over")
        compiled(record(1), new_grammars())
    assert events == ["turn over", "tried"]


def test_a_small_schema_waits_behind_no_costly_one(monkeypatch):
    released, stuck = threading.Event(), threading.Semaphore(0)
    small = json_grammar({"const": 1})

    def prepare(_, grammar, seconds):
        if grammar == small:
            return Prepared(grammar, 0)
        if seconds > grammars_module._QUICK_SECONDS:
            stuck.release()
            released.wait()
        return None

    async def race(grammars):
        texts = [f"{n}{' ' * length}" for n in range(8) for length in (10, 100_000)]
        costly = [asyncio.create_task(grammars.compile("it", text, ())) for text in texts]
        try:
            for _ in range(2):
                assert await asyncio.to_thread(stuck.acquire, timeout=60)
            assert allows(await asyncio.wait_for(grammars.compile("it", small, ()), 60), 1)
            assert not any(task.done() for task in costly)
        finally:
            released.set()
        return await asyncio.gather(*costly, return_exceptions=True)

    monkeypatch.setattr(Sandbox, "prepare", prepare)
    assert {*map(type, asyncio.run(race(new_grammars())))} == {TooCostlyError}


def test_a_sandbox_that_is_killed_is_replaced_and_none_outlives_its_owner():
    def started():
        return {*psutil.Process().children()} - before

    before, grammars = {*psutil.Process().children()}, new_grammars()
    assert not started()
    compiled({"const": 1}, grammars)
    (first,) = started()
    first.kill()
    assert allows(compiled({"const": 2}, grammars), 2)
    assert len(started() - {first}) == 1
    del grammars
    assert not started()
