"""Whatever a model writes becomes a thought, text and calls, and none of it goes missing."""

import json
import re
import sys
from collections import Counter

import pytest

from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from shardline_router.text.parsing import REASONING_PARSERS, TOOL_CALL_PARSERS, Thought
from shardline_router.text.parsing.schemas import literal
from tests.rig.templates import FAMILIES
from tests.router.outputs import ARGUMENTS, SCHEMAS, parse, parsing, pieces

NUMBERS = {"days": 3, "stops": [{"at": 1.5}]}
WORDS = ["weather", '"name":', "to=", "None", "NaN", "\\ud800", *"{}[]()<>\"',:=\\ \n\0é"]
LAST = "\N{SNOWMAN}"  # No format gives it a meaning.
HEADER = re.compile(
    r"(<\|start\|>|<\|channel\|>|to=)((?!<\|end\|>).)*?<\|message\|>|(<\|\w+\|>\w*)+\Z", re.DOTALL
)


def unlisted_families(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments})
    python = f"[{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})]"
    return [
        python,
        f"<|python_start|>{python}<|python_end|>",
        f"[TOOL_CALLS] [{call}]",
        f"functools[{call}]",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.{name}:0"
        f"<|tool_call_argument_begin|>{json.dumps(arguments)}<|tool_call_end|>",
    ]


def spellings(name, arguments):
    """One call, as each of the formats has it."""
    call = name, arguments
    return [*(each.calling(call) for each in FAMILIES.values()), *unlisted_families(*call)]


def understood(how, texts):
    return [n for n, text in enumerate(texts) if join(pieces(how, text)).tool_calls]


THOUGHTS = ["<seed:think>Hm.</seed:think>", *(f.answering("", "Hm.") for f in FAMILIES.values())]
# For each parser, which of the spellings are its own.
OWN = {n: understood(parsing(n), spellings("weather", NUMBERS)) for n in TOOL_CALL_PARSERS[1:]}
OWN_THOUGHTS = {
    name: [text for text in THOUGHTS if join(pieces(parsing("auto", name), text)).reasoning]
    for name in REASONING_PARSERS[2:]
}


def any_output(dice):
    calls, thoughts = dice.choice([*OWN]), dice.choice([*OWN_THOUGHTS])
    thoughts = "openai_gptoss" if calls == "openai" else thoughts
    calls = "openai" if thoughts == "openai_gptoss" else calls
    arguments = dice.choice([{}, NUMBERS, ARGUMENTS, {"days": dice.value(NUMBERS)}])
    call = spellings("weather", arguments)[dice.choice(OWN[calls])]
    text = dice.choice(["", *OWN_THOUGHTS[thoughts]]) + dice.choice(["", "", "So: "])
    text += dice.choice([call, call, call * 2, f"{call} Done."])
    text = dice.splice(text, [*WORDS, *sorted(parsing(calls, thoughts).format.markers)])
    # A client may resume a stream with any tokens, so even a grammar vouches for nothing.
    options = dice.choice([{}] * 4 + [{"strict": SCHEMAS}, {"answer": "x"}, {"required": True}])
    options |= {"thought": dice.choice([*Thought, Thought.POSSIBLE])}
    cuts = dice.choice([range(len(text)), dice.choices(range(len(text) + 1), k=9)])
    return calls, thoughts, text, cuts, options


def check_output(given):
    calls, thoughts, text, cuts, options = given
    how = parsing(calls, thoughts, **options)
    whole = join(pieces(how, text))
    assert join(pieces(how, text, cuts)) == whole
    if how.expected.constrained or how.expected.required:
        return
    for call in whole.tool_calls:
        assert call.name in SCHEMAS
        assert isinstance(json.loads(call.arguments, parse_constant=pytest.fail), dict)
    longer = join(pieces(how, text + LAST))
    assert (longer.reasoning + longer.text).count(LAST) == 1
    if not whole.tool_calls:
        markers = ["thought", *how.format.markers]
        said = HEADER.sub("", text) if calls == "openai" else text
        missing = letters(said, markers) - letters(f"{whole.reasoning}\0{whole.text}", [])
        assert not missing


def letters(text, markers):
    for marker in filter(None, sorted(markers, key=len, reverse=True)):
        text = text.replace(marker, "")
    return Counter("".join(text.split()))


def test_any_output_parses_the_same_however_it_is_cut_and_loses_nothing(fuzz):
    assert all([*OWN.values(), *OWN_THOUGHTS.values()]), "a format has no valid input to start from"
    fuzz(400, any_output, check_output)


def calls_to_parse(how, text):
    """Of functions and generators. Unlike time, that is the same on every run."""
    count, earlier = 0, sys.getprofile()

    def tick(*_):
        nonlocal count
        count += 1

    sys.setprofile(tick)
    try:
        join(pieces(how, text, range(0, len(text), 16)))
    finally:
        sys.setprofile(earlier)
    return count


def any_repetition(dice):
    """A model that is stuck repeats a few tokens until it runs out."""
    calls, thoughts, text, _, options = any_output(dice)
    at = dice.randint(0, len(text))
    repeated = dice.choice([text[at : at + dice.randint(1, 20)], dice.choice(WORDS)])
    return calls, thoughts, (text[:at][-200:], repeated, text[at:][:50]), options


def test_work_is_linear_in_the_length(fuzz):
    def check(given):
        calls, thoughts, (before, repeated, after), options = given
        how = parsing(calls, thoughts, **options)
        join(pieces(how, before + repeated + after))  # which fills the caches
        short, long = (calls_to_parse(how, before + repeated * n + after) for n in (30, 120))
        assert long < 4.5 * short

    fuzz(15, any_repetition, check)


@pytest.mark.parametrize("name", ["hermes", "pythonic", "qwen3_coder", "gemma4", "openai"])
@pytest.mark.parametrize(("opening", "closing"), ["[]", ("-", "")])
def test_a_value_that_is_nested_too_deeply_for_python_stays_text(name, opening, closing):
    deep = f"{opening * 3000}1{closing * 3000}"
    text = spellings("weather", {"stops": 7})[OWN[name][0]].replace("7", deep)
    whole = join(pieces(parsing(name), text))
    assert deep in whole.text + "".join(call.arguments for call in whole.tool_calls)


def test_a_harmony_header_that_never_ends_does_not_swallow_the_next_message():
    broken = "<|channel|>analysis Hm."
    whole = parse(parsing("openai"), f"{broken}<|end|><|channel|>final<|message|>Yes")
    assert whole == api.GenerateResponse(text=f"{broken}\nYes")


def test_python_is_given_only_literals_to_parse(monkeypatch):
    """It takes quadratic time over an f-string."""
    assert literal("[1.e3, None, r'\\d', '''it's'''] # so") == [1000, None, r"\d", "it's"]
    monkeypatch.setattr("ast.literal_eval", pytest.fail)
    with pytest.raises(ValueError, match="not a literal"):
        literal("f'{a}{a}'")
