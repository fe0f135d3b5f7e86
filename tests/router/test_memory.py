"""The budget for what calls hold, and the weighing of a body before it is parsed."""

import json
import tracemalloc

import pytest
from grpc import StatusCode
from pydantic_core import from_json

from shardline_router.api.http.body import weigh
from shardline_router.errors import RequestError
from shardline_router.memory import COPIES, MemoryBudget, hold

MIB = 1 << 20


def refusal(size):
    with pytest.raises(RequestError, match="--max-request-memory") as raised:
        hold(size)
    return raised.value.code


def test_large_calls_leave_a_quarter_for_small_ones_and_all_of_it_comes_back():
    budget = MemoryBudget(100 * MIB)
    with budget.claim():
        hold(74 * MIB)
        with budget.claim():
            assert refusal(2 * MIB) == StatusCode.RESOURCE_EXHAUSTED
        with budget.claim():
            hold(MIB)
            with budget.claim():
                hold(MIB)
                assert budget.used == 76 * MIB
    assert budget.used == 0


def test_a_call_that_could_never_fit_is_not_told_to_retry():
    with MemoryBudget(100 * MIB).claim():
        assert refusal(76 * MIB) == StatusCode.INVALID_ARGUMENT


def test_work_that_outlives_its_call_is_not_charged():
    budget = MemoryBudget(MIB)
    with budget.claim() as claim:
        pass
    claim.grow(100)
    assert budget.used == 0


@pytest.mark.parametrize(
    "value",
    [
        [1000] * 5000,
        [[]] * 5000,
        [{"a": 1.5}] * 5000,
        {str(n): 0.5 for n in range(5000)},
        "é" * 5000,
    ],
    ids=["numbers", "arrays", "objects", "keys", "text"],
)
def test_a_body_is_charged_at_least_what_parsing_it_takes(value):
    data = bytearray(json.dumps(value, separators=(",", ":")).encode())
    tracemalloc.start()
    try:
        assert from_json(data) == value
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak <= weigh(data) + COPIES * len(data)


def test_brackets_and_quotes_in_a_prompt_weigh_nothing():
    def weight(prompt):
        return weigh(bytearray(json.dumps({"prompt": prompt, "stop": ["\\"]}).encode()))

    assert weight('[{"a\\": "\\\\", [],' * 200_000) == weight("")


@pytest.mark.parametrize(
    ("element", "count", "complaint"),
    [
        (b"[]", 500_001, "strings, arrays and objects; the limit is 500,000"),
        (b'""', 500_001, "strings, arrays and objects; the limit is 500,000"),
        (b"0", 3_000_002, "values; the limit is 3,000,000"),
    ],
)
def test_a_body_with_too_many_values_is_refused_unparsed(element, count, complaint):
    with pytest.raises(RequestError, match=complaint):
        weigh(bytearray(b"[" + (element + b",") * (count - 1) + element + b"]"))
