"""Whatever a grammar lets a model write is parsed as what was asked for."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardline.outputs import join
from shardline_router.text.constraints import Unenforceable
from shardline_router.text.parsing import Thought, lark
from tests.rig.templates import FAMILIES, published
from tests.router.outputs import CALLS, SCHEMAS, calls_of, parsing, pieces

FORMATS = [
    *(("hermes", "qwen3"), ("qwen3_coder", "qwen3"), ("llama3_json", "none")),
    *(("llama4_pythonic", "none"), ("mistral", "mistral"), ("deepseek_v3", "deepseek_r1")),
    *(("deepseek_v31", "deepseek_v3"), ("kimi_k2", "kimi_k2"), ("glm45", "glm45")),
    *(("gemma4", "gemma4"), ("openai", "openai_gptoss"), ("phi4_mini_json", "none")),
]
ANSWER = {"properties": {"name": {"enum": ["weather", "b"]}}, "required": ["name"]}
ANSWER |= {"type": "object", "additionalProperties": False}
ASKED = {
    "strict": {"strict": SCHEMAS},
    "one strict": {"strict": ["weather"], "thought": Thought.OVER},
    "required": {"strict": SCHEMAS, "required": True, "thought": Thought.OPEN},
    "answer": {"strict": SCHEMAS, "answer": lark.json_grammar(ANSWER), "several": False},
}
PHRASES = ['{"name": "weather", "parameters": ', "[weather(", '"', "\n", "}", "]", ")"]


class Vocabulary:
    """Bytes, and a format's markers as special tokens or else only as their bytes."""

    def __init__(self, special):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(["<end>", *special])
        self.end, self.special = 256, {name: self.tokenizer.token_to_id(name) for name in special}
        self._indexed = LLTokenizer(self.tokenizer.to_str(), eos_token=self.end)

    def matcher(self, how):
        matcher = LLMatcher(self._indexed, how.grammar(self.special.get), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def allows(self, how, text):
        tokens = self.encode(text)
        matcher = self.matcher(how)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def wander(matcher, vocabulary, phrases, draw):
    """A model that writes at random, and tries markers and bits of calls wherever it may."""
    tokens, wish = [], []
    while len(tokens) < 500:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        if mask[vocabulary.end] and draw.random() < 0.15:
            return vocabulary.tokenizer.decode(tokens, skip_special_tokens=False)
        if not (wish and mask[wish[0]]):
            fitting = [phrase for phrase in phrases if mask[phrase[0]]]
            allowed = [int(t) for t in np.flatnonzero(mask) if t != vocabulary.end]
            if not allowed:
                continue
            wish = (
                draw.choice(fitting) if fitting and draw.random() < 0.6 else [draw.choice(allowed)]
            )
        matcher.consume_token(wish[0])
        tokens, wish = [*tokens, wish[0]], wish[1:]
    return None


@pytest.mark.parametrize("walks", [12, pytest.param(150, marks=pytest.mark.full)])
@pytest.mark.parametrize("tokens", [True, False], ids=["markers are tokens", "markers are text"])
@pytest.mark.parametrize("parsers", FORMATS, ids=lambda parsers: parsers[0])
def test_whatever_the_grammar_allows_is_valid(parsers, tokens, walks):
    draw, called = random.Random(0), 0
    for asked, expected in ASKED.items():
        how = parsing(*parsers, **expected)
        markers = sorted(filter(str.strip, how.format.markers))
        vocabulary = Vocabulary([m for m in markers if tokens and re.fullmatch(r"[<[]\S+[]>]", m)])
        matcher = vocabulary.matcher(how)
        phrases = [*map(vocabulary.encode, markers + PHRASES)]
        texts = (wander(matcher.deep_copy(), vocabulary, phrases, draw) for _ in range(walks))
        for text in filter(None, texts):
            whole = join(pieces(how, text))
            called += len(whole.tool_calls)
            for name, arguments in calls_of(whole):
                if name in expected["strict"]:
                    assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(arguments), text
            if asked == "required":
                assert (bool(whole.tool_calls), whole.text) == (True, ""), text
            elif asked == "answer" and whole.tool_calls:
                assert (len(whole.tool_calls), whole.text) == (1, ""), text
            elif asked == "answer":
                assert whole.text.startswith("{"), text
                jsonschema.validate(json.loads(whole.text), ANSWER)
    assert called


@pytest.mark.parametrize("tokens", [True, False], ids=["markers are tokens", "markers are text"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_allows_what_a_family_writes_unasked(name, tokens):
    family = FAMILIES[name]
    vocabulary = Vocabulary([*family.special, *family.added] if tokens else [])
    thought = Thought.OPEN if name == "qwen3_5_think" else Thought.POSSIBLE
    common = {"template": published(family.template), "thought": thought}
    calls = CALLS[: 1 if family.between is None else 2]
    good = family.calling(*calls, thought="Hm <b>.")
    bad = family.calling(("weather", CALLS[0][1] | {"days": 10}), thought="Hm.")
    prose, answer = (family.answering(text, thought="Hm.") for text in ("[1] <b>", '{"name": "b"}'))

    strict = parsing(**common, strict=SCHEMAS)
    assert [vocabulary.allows(strict, text) for text in (good, bad, prose)] == [True, False, True]
    assert calls_of(join(pieces(strict, good))) == calls
    required = parsing(**common, strict=SCHEMAS, required=True)
    assert [vocabulary.allows(required, text) for text in (good, prose)] == [True, False]
    beside = parsing(**common, answer=lark.json_grammar(ANSWER))
    assert [vocabulary.allows(beside, text) for text in (bad, answer, prose)] == [True, True, False]
    assert calls_of(join(pieces(beside, good))) == calls


@pytest.mark.parametrize(
    "text",
    [
        '{"type": "function", "name": "weather.now", "parameters": {}}',
        '{\n    "name": "weather.now",\n    "parameters": {}\n}',
    ],
)
def test_llama_may_spell_a_strict_call_in_its_other_ways(text):
    how = parsing("llama3", strict=SCHEMAS)
    assert Vocabulary([]).allows(how, text)
    assert not Vocabulary([]).allows(how, text.replace("{}", '{"a": 1}'))
    whole = join(pieces(how, text))
    assert (whole.text, calls_of(whole)) == ("", CALLS[1:])


def test_a_schema_that_tags_cannot_follow_is_refused_by_its_tool():
    schemas = {"odd": {"type": "object", "properties": {"a": {}}, "minProperties": 1}}
    with pytest.raises(Unenforceable, match="odd"):
        parsing("qwen3_coder", strict=schemas, schemas=schemas).grammar(lambda _: None)
