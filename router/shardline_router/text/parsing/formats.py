"""Each family's format, by vLLM's names, and how a chat template gives its own away."""

import re

from shardline_router.text.parsing.calls import CallFormat, Run, Syntax
from shardline_router.text.parsing.expected import OutputFormat
from shardline_router.text.parsing.harmony import Harmony
from shardline_router.text.parsing.json_calls import CallObject, NameThenJson
from shardline_router.text.parsing.keyed_calls import Gemma, Python, Tags
from shardline_router.text.parsing.tagged import Tagged, ThoughtTags


def _each(syntax: Syntax, opening: tuple[str, ...], closing: tuple[str, ...] = ()) -> Run:
    """Every call has the same words around it."""
    return Run(syntax, opening, (*closing, "\n", *opening), closing)


def _section(syntax: Syntax, outer: tuple[str, str], opening: str, *closing: str) -> Run:
    return Run(syntax, (outer[0], opening), (*closing, "\n", opening), (*closing, outer[1]))


def _list(syntax: Syntax, opening: tuple[str, ...] = (), closing: tuple[str, ...] = ()) -> Run:
    return Run(syntax, (*opening, "["), (",", " "), ("]", *closing))


def _format(*runs: Run, end_tokens: tuple[str, ...] = ()) -> CallFormat:
    return CallFormat(runs, end_tokens)


_OBJECT, _PYTHON = CallObject(), Python()
_XML = Tags(">", ("<parameter=", ">"), ("", "</parameter>"), "</function>", padding="\n")
_ARG_TAGS = Tags("", ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>"), "</tool_call>")
_ARGS = NameThenJson((), ("[ARGS]",), also_after=r"(\[CALL_ID\]\w*)?(\[ARGS\])?")

_HERMES = _format(_each(_OBJECT, ("<tool_call>", "\n"), ("\n", "</tool_call>")))
_QWEN_XML = _format(
    _each(_XML, ("<tool_call>", "\n", "<function="), ("\n", "</tool_call>")),
    _each(_XML, ("<function=",)),
)
_GLM = _format(_each(_ARG_TAGS, ("<tool_call>",)), end_tokens=("<|observation|>",))
_GEMMA = _format(_each(Gemma(), ("<|tool_call>",)), end_tokens=("<|tool_response>",))
_MISTRAL = _format(_list(_OBJECT, ("[TOOL_CALLS]", " ")), _each(_ARGS, ("[TOOL_CALLS]",)))
_LLAMA3 = _format(
    Run(_OBJECT, (), (";", " ")), Run(_OBJECT, ("<|python_tag|>",), (";", " ")), _list(_PYTHON)
)
_LLAMA4 = _format(
    Run(_OBJECT, (), (" ",)),
    Run(_OBJECT, ("<|python_start|>", "<|python_end|>"), (" ",)),
    _list(_PYTHON),
    _list(_PYTHON, ("<|python_start|>",), ("<|python_end|>",)),
)
_PHI4 = _format(
    _list(_OBJECT, ("<|tool_call|>",), ("<|/tool_call|>",)), _list(_OBJECT, ("functools",))
)

# DeepSeek's tokens have a wide bar, and a block for a space.
_CALLS, _CALLS_END, _CALL, _CALL_END, _SEP = (
    f"<\uff5c{name}\uff5c>".replace(" ", "\u2581")
    for name in (
        "tool calls begin",
        "tool calls end",
        "tool call begin",
        "tool call end",
        "tool sep",
    )
)
_FENCED = NameThenJson(("function", _SEP), ("\n", "```json", "\n"))
_DEEPSEEK_V3 = _format(_section(_FENCED, (_CALLS, _CALLS_END), _CALL, "\n", "```", _CALL_END))
_DEEPSEEK_V31 = _format(_section(NameThenJson((), (_SEP,)), (_CALLS, _CALLS_END), _CALL, _CALL_END))
_KIMI = _format(
    _section(
        NameThenJson(("functions.",), (re.compile(":[0-9]{1,4}"), "<|tool_call_argument_begin|>")),
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        "<|tool_call_begin|>",
        "<|tool_call_end|>",
    )
)

_CALL_FORMATS = {
    "hermes": _HERMES,
    "granite4": _HERMES,
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "llama3": _LLAMA3,
    "llama3_json": _LLAMA3,
    "llama4_json": _LLAMA4,
    "llama4_pythonic": _LLAMA4,
    "pythonic": _format(_list(_PYTHON)),
    "mistral": _MISTRAL,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v31": _DEEPSEEK_V31,
    "kimi_k2": _KIMI,
    "glm45": _GLM,
    "glm47": _GLM,
    "gemma4": _GEMMA,
    "phi4_mini_json": _PHI4,
}
_THINK = ThoughtTags("<think>", "</think>")
_THOUGHT_TAGS = {
    **dict.fromkeys(["qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2"], _THINK),
    **dict.fromkeys(["minimax_m2", "nemotron_v3", "olmo3"], _THINK),
    "mistral": ThoughtTags("[THINK]", "[/THINK]"),
    "gemma4": ThoughtTags("<|channel>", "<channel|>", label="thought"),
    "seed_oss": ThoughtTags("<seed:think>", "</seed:think>"),
}
TOOL_CALL_PARSERS = ("auto", *_CALL_FORMATS, "openai")
REASONING_PARSERS = ("auto", "none", *_THOUGHT_TAGS, "openai_gptoss")

# Templates write past turns as the model does. The first whose signs are all there is taken.
_CALL_SIGNS = {
    "openai": ["<|channel|>"],
    "qwen3_coder": ["<tool_call>", "<function="],
    "glm45": ["<arg_key>"],
    "hermes": ["<tool_call>"],
    "gemma4": ["<|tool_call>"],
    "mistral": ["[TOOL_CALLS]"],
    "deepseek_v3": [_CALL, "```json"],
    "deepseek_v31": [_CALL],
    "kimi_k2": ["<|tool_call_argument_begin|>"],
    "llama4_pythonic": ["<|header_start|>", "ipython"],
    "llama3": ["ipython"],
    "phi4_mini_json": ["<|/tool|>"],
}
_THOUGHT_SIGNS = {
    "openai_gptoss": ["<|channel|>"],
    "gemma4": ["<|channel>"],
    "mistral": ["[THINK]"],
    "seed_oss": ["<seed:think>"],
    "qwen3": ["<think>"],
    "deepseek_r1": ["</think>"],
}


def output_format(tool_call_parser: str, reasoning_parser: str, template: str) -> OutputFormat:
    calls = _named(tool_call_parser, _CALL_SIGNS, template)
    thoughts = _named(reasoning_parser, _THOUGHT_SIGNS, template)
    if calls == "openai" or thoughts == "openai_gptoss":
        return Harmony(thinks=thoughts != "none")
    return Tagged(_THOUGHT_TAGS.get(thoughts), _CALL_FORMATS.get(calls))


def _named(given: str, signs: dict[str, list[str]], template: str) -> str:
    if given != "auto":
        return given
    return next((name for name in signs if all(sign in template for sign in signs[name])), "")
