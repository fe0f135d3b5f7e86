"""What a schema's grammar allows is valid, by jsonschema and by the type that the schema is of."""

import datetime
import enum
import ipaddress
import json
import random
import re
from collections import Counter, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, TypeAdapter
from tokenizers import Tokenizer

from shardline.outputs import join
from shardline_router.errors import FieldError
from shardline_router.text.constraints import Unenforceable
from shardline_router.text.constraints.counts import check_counts
from shardline_router.text.constraints.document import ENFORCED
from shardline_router.text.constraints.lowering import lower
from shardline_router.text.grammars import Grammars
from tests.router.outputs import calls_of, parsing, pieces
from tests.structured.walks import BYTES, END, allows, compiled, walks


class Colour(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]


class Sum(BaseModel):
    kind: Literal["sum"]
    terms: list[Annotated["Sum | Cat", Field(discriminator="kind")]] = Field(max_length=2)


class Point(NamedTuple):
    x: int
    y: int = 0


class Named(BaseModel, extra="forbid"):
    """Its fields are called as keywords are."""

    propertyNames: dict[Colour, bool] = Field(description="Beside a reference", examples=[{}])
    contains: Colour = Field(Colour.RED, deprecated=True)


def text(**limits):
    return Annotated[str, Field(**limits)]


ID = "123e4567-e89b-42d3-a456-426614174000"
PYDANTIC = {
    "dict": (dict[str, int], {"a": 1, "b c": 2}),
    "dict of anything": (dict[str, Any], {"a": [None]}),
    "dict by enum": (dict[Colour, int], {"red": 1, "blue": 2}),
    "dict by int enum": (dict[Level, int], {"2": 1}),
    "dict by literal": (dict[Literal["a", "b.c"], Cat], {"b.c": {"lives": 9}}),
    "dict by length": (dict[text(min_length=2, max_length=3), int], {"ab": 1, "é\n": 2}),
    "dict by long length": (dict[text(min_length=1, max_length=5000), int], {"ab": 1}),
    "dict by pattern": (dict[text(pattern="^x[0-9]+$"), int], {"x1": 1}),
    "dict by both": (dict[text(pattern="^[a-c]+$", max_length=2), int], {"ab": 1}),
    "dict by both, long": (dict[text(pattern=r"^[a-z]\w*$", max_length=100), int], {"ab": 1}),
    "dict by uuid": (dict[UUID, int], {ID: 1}),
    "dict by date": (dict[datetime.date, int], {"2024-02-29": 1}),
    "dict by address": (dict[ipaddress.IPv4Address, int], {"10.0.0.1": 1}),
    "dict of dicts": (dict[Colour, dict[Colour, int]], {"red": {"blue": 1}}),
    "small dict": (Annotated[dict[Colour, int], Field(max_length=2)], {"red": 1, "blue": 2}),
    "full dict": (Annotated[dict[Colour, int], Field(min_length=1)], {"green": 1}),
    "counter": (Counter[Colour], {"red": 1}),
    "set of enum": (set[Colour], ["blue", "red"]),
    "set of literals": (frozenset[Literal[*"abcdefgh"]], ["a", "c", "h"]),
    "set of integers": (set[Annotated[int, Field(ge=1, le=7)]], [1, 7]),
    "deque": (deque[int], [1, 1]),
    "tuple": (tuple[int, str], [1, "a"]),
    "named tuple": (Point, [1]),
    "tagged union": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "puppy"}),
    "recursive union": (Sum, {"kind": "sum", "terms": [{"kind": "cat", "lives": 1}]}),
    "keywords as names": (Named, {"propertyNames": {"red": True}, "contains": "blue"}),
    "decimal": (Decimal, "-1.50"),
    "money": (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], "123.45"),
    "fraction": (Fraction, "1/3"),
    "bounded float": (Annotated[float, Field(gt=0, le=1)], 0.25),
    "multiple": (Annotated[int, Field(multiple_of=5, lt=100)], -15),
    "date": (datetime.date, "2024-02-29"),
    "time": (datetime.time, "12:30:00Z"),
    "datetime": (datetime.datetime, "2024-02-29T12:30:00+01:00"),
    "timedelta": (datetime.timedelta, "P1DT2H"),
    "uuid4": (pydantic.UUID4, ID),
    "url": (pydantic.AnyUrl, "https://a.org/b?c=d"),
    "http url": (pydantic.HttpUrl, "https://a.org/b?c=d"),
    "any address": (pydantic.IPvAnyAddress, "fe80::1"),
    "interface": (ipaddress.IPv4Interface, "10.0.0.1/8"),
    "path": (Path, "/a/b"),
    "bytes": (bytes, "ab"),
    "base64": (pydantic.Base64Bytes, "YWI="),
    "secret": (pydantic.SecretStr, "a"),
    "byte size": (pydantic.ByteSize, "1 KB"),
}
# These types ask for more than their schemas say.
UNSAID = {"fraction", "money", "decimal", "timedelta", "url", "http url", "byte size"}
ZOD = json.loads((Path(__file__).parent / "zod.json").read_text())
WALKS = [3, pytest.param(60, marks=pytest.mark.full)]


@pytest.mark.parametrize("count", WALKS)
@pytest.mark.parametrize("name", PYDANTIC)
def test_the_schema_of_a_pydantic_type_is_enforced(name, count):
    kind, example = PYDANTIC[name]
    adapter = TypeAdapter(kind)
    matcher = compiled(schema := adapter.json_schema())
    adapter.validate_json(json.dumps(example))
    assert allows(matcher, example)
    for written in walks(matcher, count):
        if name != "dict by int enum":  # Its schema says that names are numbers.
            Draft202012Validator(schema).validate(json.loads(written))
        if name not in UNSAID:
            adapter.validate_json(written)


@pytest.mark.parametrize("count", WALKS)
@pytest.mark.parametrize("name", ZOD)
def test_the_schema_of_a_zod_type_is_enforced(name, count):
    schema, example = ZOD[name]
    matcher = compiled(schema)
    assert allows(matcher, example)
    if name == "emoji":  # Python's re has no \p.
        assert not allows(matcher, "1")
        return
    for written in walks(matcher, count):
        Draft202012Validator(schema).validate(json.loads(written))


NAMES = ["", "a", "b", "ab", "ba", "abc", "1"]
RULES = [
    *(True, False, {"enum": ["a", "ab"]}, {"const": "b"}, {"maxLength": 1}, {"minLength": 2}),
    *({"pattern": "^a"}, {"pattern": "b", "maxLength": 2}, {"not": {"const": "a"}}),
    {"anyOf": [{"const": "1"}, {"pattern": "a$"}]},
    {"allOf": [{"pattern": "a"}, {"pattern": "b"}]},
]


@pytest.mark.parametrize("count", [12, pytest.param(500, marks=pytest.mark.full)])
def test_property_names_hold_beside_any_other_keywords(count):
    dice, enforced = random.Random(0), 0
    for _ in range(count):
        beside = {
            "properties": {dice.choice(NAMES): {"enum": [1, 2]}},
            "patternProperties": {dice.choice(["^a", "b$"]): {"enum": [2, 3]}},
            "required": [dice.choice(NAMES)],
        }
        schema = {"type": "object", "propertyNames": dice.choice(RULES)}
        schema |= dict(dice.sample([*beside.items()], dice.randint(0, 3)))
        schema["additionalProperties"] = dice.choice([True, False, {"const": 3}])
        values = [{}, *({name: value} for name in NAMES for value in (1, 2, 3))]
        valid = [*filter(Draft202012Validator(schema).is_valid, values)]
        try:
            matcher = compiled(schema)
        except FieldError:
            assert not valid, schema
            continue
        enforced += 1
        assert [value for value in values if allows(matcher, value)] == valid, schema
    assert enforced > count / 2


def random_pattern(dice, depth=3):
    if not depth:
        return dice.choice(["a", "b", ".", "[^a]", r"\d", "[ab]"])
    one, other = (random_pattern(dice, dice.randrange(depth)) for _ in range(2))
    shapes = ["{}{}", "(?:{}|{})", "(?:{})*{}", "(?:{}){{1,2}}{}", "(?={}){}", "(?!{}){}"]
    return dice.choice([*shapes, "(?!{}$){}", "(?:{})?{}"]).format(one, other)


@pytest.mark.parametrize("count", [6, pytest.param(100, marks=pytest.mark.full)])
def test_a_pattern_that_looks_ahead_allows_just_what_it_matches(count):
    dice = random.Random(0)
    texts = ["".join(dice.choices("ab1", k=dice.randrange(5))) for _ in range(40)]
    for _ in range(count):
        parts = ["^", ""], ["(?=", "(?!"], [random_pattern(dice)], ")", [random_pattern(dice)]
        pattern = "".join(map(dice.choice, [*parts, ["$", ""]]))
        matcher = compiled({"anyOf": [{"type": "null"}, {"type": "string", "pattern": pattern}]})
        matching = [each for each in texts if re.search(pattern, each)]
        assert [each for each in texts if allows(matcher, each)] == matching, pattern


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        (TypeAdapter(set[str]).json_schema(), "uniqueItems at #/items: its items must come from"),
        (TypeAdapter(set[Literal[*range(20)]]).json_schema(), "uniqueItems .* lower maxItems"),
        (TypeAdapter(pydantic.Json[int]).json_schema(), "contentSchema at #/items"),
        (TypeAdapter(ipaddress.IPv4Network).json_schema(), "format .* 'ipv4network'"),
        ({"if": {}, "then": {}}, "if at #/items"),
        ({"contains": {"const": 1}}, "contains at #/items"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired at #/items"),
        ({"unevaluatedProperties": False}, "unevaluatedProperties at #/items"),
        ({"not": {"const": 1}}, "not at #/items"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"pattern": "(?<=a)b"}, "pattern|look"),
        ({"pattern": r"(a)\1"}, "pattern|backreference"),
        ({"propertyNames": {"type": "integer"}}, "propertyNames at #/items: .* is a string"),
        ({"propertyNames": {"$ref": "#/items/propertyNames"}}, "circle"),
        ({"$ref": "#/$defs/gone"}, r"\$ref at #/items leads nowhere"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, complaint):
    with pytest.raises(FieldError, match=f"cannot be enforced: .*({complaint})"):
        compiled({"type": "array", "items": schema})


def test_a_schema_inside_a_lark_grammar_is_enforced_alike():
    schema = {"type": "object", "propertyNames": {"const": "a"}}
    matcher = compiled(f'// %json "\nstart: "\\"%json" /x%json"/ | %json {json.dumps(schema)}')
    values = ["%jsonx%json", {"a": 1}, {"b": 1}]
    assert [allows(matcher, value) for value in values] == [True, True, False]


@pytest.mark.parametrize("count", [300, pytest.param(20_000, marks=pytest.mark.full)])
def test_any_keyword_may_hold_anything(count):
    dice, names = random.Random(0), sorted(ENFORCED)
    leaves = [None, True, False, 0, 2, -1.5, 1e300, "", "#", "#/items", "(?!a)", "(", "[b-a]"]
    leaves += ["string", "object", "array", "integer", "date", "a{2,1}", r"(?=\x{FFFFFF})"]

    def value(depth):
        match dice.randrange(3) if depth else 0:
            case 0:
                return dice.choice(leaves)
            case 1:
                return [value(depth - 1) for _ in range(dice.randrange(3))]
        return schema(depth - 1)

    def schema(depth):
        return {name: value(depth) for name in dice.sample(names, dice.randrange(5))}

    outcomes = Counter()
    for _ in range(count):
        check_counts("it", given := schema(3))
        try:
            outcomes[type(lower(given))] += 1
        except Unenforceable:
            outcomes[Unenforceable] += 1
    assert outcomes.keys() == {dict, Unenforceable}


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "llama4_pythonic", "gemma4"])
def test_a_tools_parameters_are_enforced_alike(parser):
    class Order(BaseModel):
        counts: dict[Colour, Level]
        colours: set[Colour]
        pet: Annotated[Cat | Dog, Field(discriminator="kind")]

    schemas = {"order": Order.model_json_schema()}
    how = parsing(parser, "none", strict=schemas, schemas=schemas, required=True, several=False)
    for written in walks(compiled(how.grammar(lambda _: None)), 4):
        ((_, arguments),) = calls_of(join(pieces(how, written)))
        Draft202012Validator(schemas["order"]).validate(arguments)
        Order.model_validate(arguments)


def test_a_schema_in_lark_is_found_after_a_special_token_with_a_slash():
    tokenizer = Tokenizer.from_str(BYTES.to_str())
    tokenizer.add_special_tokens(["</think>"])
    grammars = Grammars(tokenizer.to_str(), END + 2, frozenset([END]))
    schema = json.dumps({"type": "object", "propertyNames": {"enum": ["a"]}})
    matcher = compiled(f"start: </think> answer\nanswer: %json {schema}\nSPACE: / /", grammars)
    assert matcher.resume([END + 1])
    assert [allows(matcher, {name: 1}) for name in "ab"] == [True, False]
