"""Conversations as agents send them, through the families' published templates."""

import json
import re

import pytest

from shardline.sampling_params import chat_messages
from shardline_router.errors import FieldError
from shardline_router.text.chat import Chat, ChatTemplate
from tests.rig.checkpoints import byte_level_tokenizer
from tests.rig.templates import FAMILIES, published

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"name": "weather", "description": "Forecasts.", "parameters": SCHEMA}]
USER = {"role": "user", "content": "Rain?"}
CITIES = "Paris", "Tokyo"
TEMPLATES = [
    *(family.template for family in FAMILIES.values()),
    *("deepseekv3", "glm4_7", "llama3_2", "phi4_mini"),
]
# These two insist on what the templates of Mistral Nemo and of Kimi K2 do.
CALLS = "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
SHORT_IDS = (
    CALLS + "{% if c.id | length != 9 %}{{ raise_exception('9') }}{% endif %}"
    "<{{ c.id }}>{{ c.function.arguments }}{% endfor %}({{ m.tool_call_id }}){% endfor %}"
)
NUMBERED_IDS = (
    CALLS + "<{{ c.id }}><|tool_call_argument_begin|>{{ c.function.arguments }}{% endfor %}"
    "({{ m.tool_call_id }}){% endfor %}"
)


def tokenizer_with(template):
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = template, "<s>"
    return tokenizer


def render(template, messages, tools=TOOLS, **variables):
    chat = Chat(chat_messages(messages), tools, variables=variables)
    return ChatTemplate(tokenizer_with(template)).render(chat)


def round_of(*cities, **said):
    calls = [
        {"id": f"toolu_01{city}", "function": {"name": "weather", "arguments": {"city": city}}}
        for city in cities
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {n}"}
        for n, call in enumerate(calls)
    ]
    return [{"role": "assistant", "tool_calls": calls, **said}, *results]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_shows_tools_rules_parallel_calls_and_their_results(name):
    rules = [{"role": "system", "content": rule} for rule in ("Be brief.", "Be kind.")]
    calling = round_of(*CITIES, content="One moment.", reasoning="I should ask.")
    text = render(published(name), [*rules, USER, *calling])
    for kept in ("Forecasts.", "Be brief.", "Be kind.", "Rain?", *CITIES, "Result 0", "Result 1"):
        assert kept in text


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "glm4moe", "gemma4", "mistral_medium_3_5"]
)
def test_a_template_that_takes_a_conversation_as_it_is_gets_it_so(name):
    messages = [USER, *round_of(*CITIES, content="", reasoning_content="I should ask.")]
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    expected = tokenizer_with(published(name)).apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=True
    )
    assert "I should ask." in expected
    assert render(published(name), messages) == expected


def test_parallel_calls_become_rounds_for_llama_with_each_result_after_its_call():
    calling, *results = round_of(*CITIES)
    template = published("llama3_1")
    text = render(template, [USER, calling, *reversed(results)])
    assert re.findall(r"Paris|Tokyo|Result \d", text) == ["Paris", "Result 0", "Tokyo", "Result 1"]


@pytest.mark.parametrize(
    ("template", "pattern"), [(SHORT_IDS, "[0-9a-f]{9}"), (NUMBERED_IDS, r"functions\.weather:\d")]
)
def test_ids_are_made_to_fit_and_still_pair_up(template, pattern):
    text = render(template, [USER, *round_of(*CITIES)])
    ids = re.findall(f"<({pattern})>", text)
    assert len(set(ids)) == 2
    assert re.findall(rf"\(({pattern})\)", text) == ids


def test_a_template_as_strict_as_mistral_nemos_gets_a_whole_agent_loop():
    template = (
        "{% set ns = namespace(spoken=0) %}{{ tools }}{% for m in messages if m.role != 'system' %}"
        "{% if m.role != 'tool' and not m.tool_calls %}"
        "{% if (m.role == 'user') != (ns.spoken is even) %}{{ raise_exception('no') }}{% endif %}"
        "{% set ns.spoken = ns.spoken + 1 %}{% endif %}"
        "{{ messages[0].content if loop.last and m.role == 'user' }}"
        "{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    )
    loop = [{"role": "system", "content": "Be brief."}, USER, *round_of("Paris")]
    for messages in (loop, [*loop, {"role": "user", "content": "And?"}]):
        assert render(template, messages).count("Be brief.") == 1


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v4", "gemma4_v10"])
def test_text_beside_a_call_leaves_gemma_in_its_own_turn(name):
    text = render(published(name), [USER, *round_of("Paris", content="One moment.")])
    assert text.index("One moment.") < text.index("Paris")
    assert not text.endswith("<turn|>\n")


def test_an_empty_answer_can_be_sent_back_to_mistral():
    messages = [USER, {"role": "assistant", "content": ""}, {"role": "user", "content": "Well?"}]
    assert "Well?" in render(published("mistral_medium_3_5"), messages)


def test_gpt_oss_takes_an_enum_with_a_number_for_its_default():
    schema = {"type": "object", "properties": {"days": {"enum": [1, 7], "default": 7}}}
    assert "default: 7" in render(published("gptoss"), [USER], [TOOLS[0] | {"parameters": schema}])


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("gptoss", "high", "high"),
        ("gptoss", "none", "low"),
        ("mistral_medium_3_5", "minimal", "high"),
        ("mistral_medium_3_5", "none", "none"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(name, asked, given):
    variables = ChatTemplate(tokenizer_with(published(name))).effort_variables(asked)
    assert variables["reasoning_effort"] == given
    assert given in render(published(name), [USER], **variables)


def test_calls_that_a_template_would_drop_are_written_as_text():
    assert '{"city": "Paris"}' in render(published("deepseekv3_v3"), [USER, *round_of("Paris")], [])


def test_deepseek_is_shown_how_its_template_writes_a_call():
    text = render(published("deepseekv3_v5"), [USER])
    assert json.dumps(TOOLS) in text
    assert FAMILIES["deepseek"].calling(("first_function", {"parameter": "its_value"})) in text


@pytest.mark.parametrize(
    ("name", "role"), [("qwen3", "critic"), ("gptoss", "system"), ("phi3", "tool")]
)
def test_a_role_that_the_template_would_drop_is_refused(name, role):
    messages = [USER, {"role": role, "content": "Rain?"}]
    with pytest.raises(FieldError, match=f"role '{role}'"):
        render(published(name), messages, tools=[])
