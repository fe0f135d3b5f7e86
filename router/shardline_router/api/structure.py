"""Checks what shapes a request's output, and works out how to parse it and how to enforce it."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from shardline_protos import inference_pb2 as api
from shardline_router import limits
from shardline_router.api.conversation import json_object
from shardline_router.errors import FieldError
from shardline_router.limits import check_size
from shardline_router.model import ServedModel
from shardline_router.request import Grammar
from shardline_router.text.chat import Chat
from shardline_router.text.constraints import Unenforceable
from shardline_router.text.constraints.counts import MAX_CHOICE_TEXTS, check_counts
from shardline_router.text.grammars import TooCostlyError
from shardline_router.text.parsing import Expected, Parsing, Tool, lark
from shardline_router.text.parsing.schemas import Schema

_PROMPT_END = 32  # tokens, which is enough to see a template open or close a thought


async def shape_output(
    given: api.GenerateRequest, chat: Chat, prompt: list[int], model: ServedModel
) -> tuple[Parsing | None, Grammar | None]:
    parsing = await _parsing(given, chat, prompt, model)
    field = _answer_field(given)
    if parsing and parsing.expected.constrained and (parsing.expected.required or not field):
        field = "tools"
    if not field:
        return parsing, None
    for name in ("ignore_eos", "min_tokens"):
        if getattr(given, name):
            raise FieldError(name, f"cannot be used with {field}, which decides the end")
    try:
        parsing, grammar = await asyncio.to_thread(_with_grammar, given, field, parsing, model)
    except Unenforceable as error:
        raise FieldError(field, f"cannot be enforced: {error}") from None
    try:
        return parsing, await model.grammars.compile(field, grammar, given.resume_token_ids)
    except FieldError as error:
        if parsing and error.field == field and not isinstance(error, TooCostlyError):
            await _blame_a_tool(chat, parsing.expected, model)
        raise


async def _blame_a_tool(chat: Chat, expected: Expected, model: ServedModel) -> None:
    """The grammar of them all does not say whose schema it could not take."""
    for index, tool in enumerate(chat.tools):
        if (offered := expected.tools.get(tool["name"])) and offered.strict:
            grammar = lark.json_grammar(tool["parameters"])
            await model.grammars.compile(f"tools[{index}].parameters", grammar, ())


async def _parsing(
    given: api.GenerateRequest, chat: Chat, prompt: list[int], model: ServedModel
) -> Parsing | None:
    """Raw prompts are never parsed."""
    written, required = model.output_format, chat.tool_choice == "required"
    tools = {
        tool["name"]: Tool(tool["name"], Schema(schema, schema), required or asked.strict)
        for tool, asked in zip(chat.tools, given.tools, strict=True)
        if chat.tool_choice != "none" and given.tool_name in ("", tool["name"])
        for schema in [tool["parameters"]]
    }
    if not (tools or (chat.messages and written.thinks)):
        return None
    if not tools:
        written = written.without_tools()
    elif required and not written.calls_tools:
        written = written.with_listed_calls()
    elif not written.calls_tools:
        raise FieldError(
            "tool_choice",
            "is auto, but how this model writes calls is not known. Require a call, "
            "or start the server with --chat-template or --tool-call-parser",
        )
    prompt_end = await model.tokenizer.decode(prompt[-_PROMPT_END:], False)
    thought = written.thought_after(prompt_end, chat.prefill)
    several = given.parallel_tool_calls or not given.HasField("parallel_tool_calls")
    return Parsing(written, Expected(thought, tools, required, several and not given.tool_name))


def _with_grammar(
    given: api.GenerateRequest, field: str, parsing: Parsing | None, model: ServedModel
) -> tuple[Parsing | None, str]:
    answer = _ANSWERS[field](given) if field in _ANSWERS else ""
    if not parsing:
        return None, answer

    def special_token(name: str) -> int | None:
        token_id = model.tokenizer.added_tokens.get(name)
        return token_id if token_id is not None and model.grammars.is_special(token_id) else None

    parsing = replace(parsing, expected=replace(parsing.expected, answer=answer))
    try:
        return parsing, parsing.grammar(special_token)
    except Unenforceable:
        if not parsing.expected.required:
            raise
    parsing = replace(parsing, format=parsing.format.with_listed_calls())
    return parsing, parsing.grammar(special_token)


def _schema_grammar(given: api.GenerateRequest) -> str:
    check_counts("json_schema", schema := json_object("json_schema", given.json_schema))
    return lark.json_grammar(schema)


_ANSWERS: dict[str, Callable[[api.GenerateRequest], str]] = {
    "json_schema": _schema_grammar,
    "json_object": lambda _: lark.json_grammar({"type": "object"}),
    "regex": lambda given: lark.regex_grammar(given.regex),
    "choice": lambda given: lark.choice_grammar(given.choice),
    "grammar": lambda given: lark.given_grammar(given.grammar),
}


def _answer_field(given: api.GenerateRequest) -> str:
    """The one that constrains the answer's text, if any does."""
    fields = [field.name for field, _ in given.ListFields() if field.name in _ANSWERS]
    if len(fields) > 1:
        raise FieldError(fields[0], f"and {' and '.join(fields[1:])} cannot be used together")
    check_size("the number of texts in choice", len(given.choice), 0, MAX_CHOICE_TEXTS)
    choices = len(given.choice) + sum(map(len, given.choice))
    sizes = {"regex": len(given.regex), "grammar": len(given.grammar), "choice": choices}
    for field, size in sizes.items():
        check_size(f"the length of {field}", size, 0, limits.MAX_SCHEMA_LENGTH)
    return fields[0] if fields else ""
