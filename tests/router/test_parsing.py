"""A model's output as a thought, an answer and calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response

from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from shardline_router.text.parsing import TOOL_CALL_PARSERS, Thought
from shardline_router.text.parsing.schemas import Schema
from tests.rig.templates import FAMILIES, published
from tests.router.outputs import ARGUMENTS, CALLS, calls_of, parse, parsing, pieces

A = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL, NOW = f'{{"name": "weather", "arguments": {A}}}', '{"name": "weather.now"}'
PYTHON = f"weather({', '.join(f'{key}={value!r}' for key, value in ARGUMENTS.items())})"
KIMI = "<|tool_call_begin|>functions.{}:{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
BOTH = [
    ("hermes", f"<tool_call>{CALL}</tool_call><tool_call>{NOW}</tool_call>\n"),
    ("hermes", f'<tool_call>{{"arguments": {A}, "name": "weather"}}\n{NOW}'),
    ("hermes", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(A)}}}{NOW}'),
    ("llama3", f'<|python_tag|>{CALL}; {{"type": "function", "name": "weather.now"}}'),
    ("llama3_json", f"\n[{PYTHON}, weather.now()]"),
    ("llama4_json", f"<|python_start|><|python_end|>{CALL}{NOW}"),
    ("llama4_pythonic", f"<|python_start|>[{PYTHON},\n weather.now( )]<|python_end|>"),
    ("pythonic", f"[{PYTHON}, weather.now()]"),
    ("mistral", f'[TOOL_CALLS] [{CALL}, {{"name": "weather.now", "arguments": {{}}, "id": "x"}}]'),
    ("mistral", f"[TOOL_CALLS]weather{A}[TOOL_CALLS]weather.now[CALL_ID]a1[ARGS]{{}}"),
    ("phi4_mini_json", f"functools[{CALL}, {NOW}]"),
    ("phi4_mini_json", f"<|tool_call|>[{CALL}, {NOW}]<|/tool_call|>"),
    (
        "kimi_k2",
        f"<|tool_calls_section_begin|>{KIMI.format('weather', 0, A)}"
        f"{KIMI.format('weather.now', 1, '{}')}<|tool_calls_section_end|>",
    ),
]
NOT_CALLS = [
    ("hermes", f"a < b <tool_cal {CALL} <tool"),
    ("hermes", '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
    ("hermes", "<tool_call> {broken"),
    ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": Paris}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Par'),
    ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "\\ud800"}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
    ("hermes", '<tool_call>{"name": ["weather"], "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>'),
    ("llama3", ' {"answer": 42} and {"name": "weather.now"}'),
    ("llama3", '{"name": "weather", "age": 3}'),
    ("llama3", "[1] says weather.now()"),
    ("pythonic", "[weather(Paris)]"),
    ("pythonic", "[weather(city=__import__('os'))]"),
    ("pythonic", "[weather(city={1, 2}, days=b'x')]"),
    ("mistral", "[TOOL_CALLS] [1, 2] weather"),
    ("mistral", "[TOOL_CALLS]weather is {}"),
    ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nParis"),
    ("qwen3_coder", "<tool_call>\n<function=unknown>\n</function>\n</tool_call>"),
    ("glm45", "<tool_call>weather\n<arg_key>city</arg_key>Paris</tool_call>"),
    ("glm45", "<tool_call>weather"),
    ("gemma4", '<|tool_call>call:weather{city:<|"|>Paris}<tool_call|>'),
    ("openai", "Plain text, with no header"),
    ("openai", "<|channel|>commentary to=functions.weather<|message|>{broken"),
    ("openai", "<|channel|>analysis to=browser.search<|message|>{}"),
]


def for_family(name, **more):
    thought = Thought.OPEN if name == "qwen3_5_think" else Thought.POSSIBLE
    return parsing(template=published(FAMILIES[name].template), thought=thought, **more)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_known_by_its_template_and_parsed_however_it_is_cut(name):
    family, how = FAMILIES[name], for_family(name)
    calls = CALLS[: 1 if family.between is None else 2]
    thought = f"Should I?\n\n{family.call(*CALLS[1])}\nYes." if name != "gptoss" else "a\n\nb"
    reasoning = thought if family.thought else ""

    whole = parse(how, family.calling(*calls, thought=thought))
    assert (whole.reasoning, whole.text, calls_of(whole)) == (reasoning, "", calls)
    assert len({call.id for call in whole.tool_calls}) == len(calls)

    whole = parse(how, family.answering("It is <b>[1]</b> {warm}.", thought=thought))
    assert whole == api.GenerateResponse(reasoning=reasoning, text="It is <b>[1]</b> {warm}.")


@pytest.mark.parametrize(("name", "text"), BOTH)
def test_other_spellings_of_calls(name, text):
    whole = parse(parsing(name), text)
    assert (whole.text, calls_of(whole)) == ("", CALLS)
    assert calls_of(parse(parsing(name, several=False), text)) == CALLS[:1]


@pytest.mark.parametrize(("name", "text"), NOT_CALLS)
def test_what_is_not_a_call_stays_text(name, text):
    assert parse(parsing(name), text) == api.GenerateResponse(text=text)


def test_text_around_calls_is_kept_and_so_is_a_broken_call_after_a_good_one():
    whole = parse(parsing("hermes"), f"So:\n<tool_call>{NOW}</tool_call>\n<tool_call>{{x}} Done")
    assert (whole.text, calls_of(whole)) == ("So:\n<tool_call>{x} Done", CALLS[1:])


def test_a_value_whose_closing_tag_is_forgotten_ends_at_the_next_tag():
    text = "<function=weather>\n<parameter=city>\nParis\n<parameter=days>\n3\n</function>"
    whole = parse(parsing("qwen3_coder"), text)
    assert calls_of(whole) == [("weather", {"city": "Paris", "days": 3})]


def test_a_bracket_after_a_call_is_text():
    assert parse(parsing("mistral"), "[TOOL_CALLS]weather.now[ARGS]{}[a](b)").text == "[a](b)"


def test_harmony_messages_of_one_kind_are_on_lines_of_their_own():
    message = "<|start|>assistant<|channel|>{}<|message|>{}<|end|>".format
    text = "".join(map(message, ["analysis", "commentary", "analysis", "final"], "abcd"))
    assert parse(parsing("openai"), text) == api.GenerateResponse(reasoning="a\nc", text="b\nd")


def test_harmony_has_a_preamble_as_text_and_a_recipient_on_either_side_of_the_channel():
    whole = parse(
        parsing("openai"),
        "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{A}",
    )
    assert (whole.text, calls_of(whole)) == ("One moment.", CALLS[:1])


@pytest.mark.parametrize(
    ("thought", "text", "parts"),
    [
        (Thought.POSSIBLE, "\n<think>\na\n\nb\n</think>\n\n c", ("a\n\nb", " c")),
        (Thought.POSSIBLE, "<think>cut short </thi", ("cut short </thi", "")),
        (Thought.POSSIBLE, "\n Use <think> and </think>", ("", "\n Use <think> and </think>")),
        (Thought.POSSIBLE, "<thin", ("", "<thin")),
        (Thought.OPEN, " a</think>b", (" a", "b")),
        (Thought.OPEN, "<think>a</think>b", ("a", "b")),
        (Thought.OVER, "a", ("", "a")),
    ],
)
def test_a_thought_is_only_at_the_start(thought, text, parts):
    whole = parse(parsing("hermes", "qwen3", thought=thought), text)
    assert (whole.reasoning, whole.text) == parts


def test_thought_and_text_are_sent_as_they_come():
    sent = [*pieces(parsing("hermes", "qwen3"), "<think>ab</think>cd", [8, 9, 18])]
    assert [(r.reasoning, r.text) for r in sent] == [("a", ""), ("b", ""), ("", "c"), ("", "d")]


def test_arguments_stream_only_if_a_grammar_vouches_for_them():
    text = '<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>'
    cut = [text.index("ty")]
    (piece,) = next(pieces(parsing("hermes", strict=["weather"]), text, cut)).tool_calls
    assert (piece.name, piece.arguments) == ("weather", '{"ci')
    assert next(pieces(parsing("hermes"), text, cut)) == api.GenerateResponse()


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "array"]}, "[7]", [7]),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"anyOf": [{"$ref": "#/properties/a"}] * 99 + [{}]}, "1", 1),
        ({}, "1,000", "1,000"),
        ({"type": "array"}, '["a\nb"]', ["a\nb"]),
        ({"type": "array"}, "...", "..."),
        ({"type": {"odd": 1}, "anyOf": 3}, "x", "x"),
    ],
)
def test_the_schema_types_a_value_that_has_no_quotes(schema, text, value):
    root = {"properties": {"a": schema}}
    typed = Schema(root, root).of("a").typed(text)
    assert (typed, type(typed)) == (value, type(value))


def test_gemma_arguments_equal_those_of_transformers():
    arguments = {"code": "007", "days": 3, "note": None, "stops": [{"é": "x, y: [z", "at": 1.5}]}
    text = FAMILIES["gemma4"].calling(("weather", arguments))
    field = {"open": "call:weather", "close": "<tool_call|>", "content": "json"}
    field["content_args"] = {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}
    theirs = parse_response(text, {"start_anchor": "^", "fields": {"call": field}}, prefix="")
    assert calls_of(parse(parsing("gemma4"), text)) == [("weather", theirs["call"])]


@pytest.mark.parametrize("name", TOOL_CALL_PARSERS[1:])
@settings(max_examples=40)
@given(data=st.data())
def test_any_output_parses_the_same_whole_or_by_the_character(name, data):
    how = parsing(name, "qwen3")
    words = ["weather", '"weather"', '"name":', '"arguments":', "call:", "analysis", "to="]
    fragments = [*sorted(how.format.markers), *words, *"{}[]()\",'=: \\a\n"]
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=30)))
    whole = join(pieces(how, text))
    assert whole == join(pieces(how, text, range(len(text))))
    assert all(isinstance(arguments, dict) for _, arguments in calls_of(whole))
    if name != "openai" and not (whole.tool_calls or text.lstrip().startswith("<think>")):
        assert whole.text == text
