"""A model with random weights writes only noise, so all the structure here is the grammar's."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from shardline import SamplingParams
from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from tests.rig.faults import outcome
from tests.rig.oracle import reference_tokenizer

SCHEMA = {
    "$defs": {"tag": {"enum": ["rain", "été"]}},
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["city", "days", "tags"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
CHAT = [{"role": "user", "content": "Rain?"}]
PATTERN = r"(yes|no), [0-9]{2,5}é🙂"


def test_every_sample_in_a_mixed_batch_fits_its_own_constraint(server, llama):
    closing = dict.fromkeys(reference_tokenizer(llama).encode('"}]1'), 6)  # so that objects end
    checks = [
        (
            {"json_schema": SCHEMA},
            lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None,
        ),
        ({"regex": PATTERN}, lambda text: re.fullmatch(PATTERN, text)),
        ({"json_object": True, "logit_bias": closing}, lambda text: type(json.loads(text)) is dict),
    ] * 6
    with ThreadPoolExecutor(len(checks)) as pool:
        streams = [
            server.client.generate("a", seed=n, **check[0]) for n, check in enumerate(checks)
        ]
        wholes = list(pool.map(join, streams))
    for whole, (_, fits) in zip(wholes, checks, strict=True):
        assert whole.finish_reason == api.FINISH_REASON_STOP
        assert fits(whole.text)
    assert len({whole.text for whole in wholes}) > 10


def test_a_grammar_goes_on_from_resumed_output(server):
    params = SamplingParams(json_schema=SCHEMA, seed=1, max_tokens=500)
    clean = outcome(server.client.generate("a", params))
    for count in (1, 12, len(clean.token_ids) - 1, len(clean.token_ids)):
        request = params.request("a")
        request.resume_token_ids.extend(clean.token_ids[:count])
        assert join(server.client.stream(request)).token_ids == clean.token_ids[count:]


@pytest.mark.parametrize("seed", range(3))
def test_a_named_tool_is_called_once_with_valid_arguments(server, seed):
    responses = list(server.client.chat(CHAT, tools=TOOLS, tool_choice=TOOLS[0], seed=seed))
    whole = join(responses)
    (call,) = whole.tool_calls
    assert (whole.text, whole.finish_reason) == ("", api.FINISH_REASON_TOOL_CALLS)
    assert call.name == "weather"
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    assert sum(bool(piece.id) for response in responses for piece in response.tool_calls) == 1


def test_a_call_that_is_cut_short_says_so_and_shows_no_scaffolding(server):
    def cut(**options):
        return join(server.client.chat(CHAT, tools=TOOLS, tool_choice=TOOLS[0], **options))

    assert cut(stop="days").finish_reason == api.FINISH_REASON_STOP
    assert (cut(max_tokens=3).text, cut(stop=",").text) == ("", "")


def test_required_calls_any_of_the_tools_and_none_calls_nothing(server):
    def calls(**options):
        return join(server.client.chat(CHAT, tools=TOOLS, temperature=100, **options)).tool_calls

    runs = [calls(tool_choice="required", seed=seed) for seed in range(8)]
    assert all(runs)
    assert max(map(len, runs)) > 1
    assert {call.name for run in runs for call in run} == {"weather", "time"}
    assert {call.arguments for run in runs for call in run if call.name == "time"} == {"{}"}
    single = [calls(tool_choice="required", parallel_tool_calls=False, seed=s) for s in range(4)]
    assert {len(run) for run in single} == {1}
    assert not calls(tool_choice="none", max_tokens=20)


@pytest.mark.full
def test_other_streams_run_while_a_large_grammar_compiles(server):
    strings = {f"key{n}": {"type": "string", "maxLength": 50 + n} for n in range(1000)}
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(
            join, server.client.generate("a", json_schema={"properties": strings}, max_tokens=1)
        )
        served = 0
        while not large.done():
            served += len(join(server.client.generate("b", max_tokens=1)).token_ids)
    assert large.result().token_ids
    assert served > 1
