"""Runs the parsers of a model's output without a model."""

import json
from itertools import pairwise

from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from shardline_router.text.parsing import Expected, Parser, Parsing, Tool, output_format
from shardline_router.text.parsing.schemas import Schema

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "code": {"type": "string", "description": "Digits."},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/unit"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
        "from": {"type": "string", "pattern": "^[0-9]{2}$"},
        "-n": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "boolean"}}]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "unit": {"type": "string", "enum": ["c", "celsius", "1"]},
        "stop": {
            "type": "object",
            "properties": {"é": {"type": "string"}, "at": {"enum": [1.5, None]}},
            "required": ["é"],
            "additionalProperties": False,
        },
    },
}
SCHEMAS = {
    "weather": WEATHER,
    "weather.now": {"type": "object", "properties": {}, "additionalProperties": False},
}
ARGUMENTS = {
    "city": " a \"}\" \\ <b> 'c')\n\n  d: 東京 ",
    "code": "007",
    "days": 3,
    "metric": True,
    "note": None,
    "unit": "1",
    "stops": [{"é": "x, y: [z", "at": 1.5}],
}
CALLS = [("weather", ARGUMENTS), ("weather.now", {})]


def parsing(calls="auto", thoughts="auto", template="", strict=(), schemas=SCHEMAS, **expected):
    tools = {name: Tool(name, Schema(s, s), name in strict) for name, s in schemas.items()}
    return Parsing(output_format(calls, thoughts, template), Expected(tools=tools, **expected))


def pieces(how, text, cuts=()):
    parser, bounds = Parser(how, b""), [0, *sorted(cuts), len(text)]
    for index, (start, end) in enumerate(pairwise(bounds), 2):
        parser.feed(text[start:end], last=index == len(bounds))
        parser.parts.move_to(response := api.GenerateResponse())
        yield response


def parse(how, text):
    """Whole, cut in two at every point, and by the character, which must all agree."""
    whole = join(pieces(how, text))
    for cuts in [*([at] for at in range(len(text) + 1)), range(len(text))]:
        assert join(pieces(how, text, cuts)) == whole
    return whole


def calls_of(whole):
    return [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]
