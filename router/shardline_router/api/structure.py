"""Checks what shapes a request's output: schemas, patterns and tools."""

import json
import re
from typing import Any

from shardline_protos import inference_pb2 as api
from shardline_router import limits
from shardline_router.errors import FieldError
from shardline_router.limits import check_size
from shardline_router.model import ServedModel
from shardline_router.request import Grammar
from shardline_router.text.chat import Chat, Json
from shardline_router.text.grammars import calls_grammar, json_grammar, regex_grammar
from shardline_router.text.tool_calls import ENFORCED, ToolUse

_NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'


def read_chat(given: api.GenerateRequest | api.TokenizeRequest, model: ServedModel) -> Chat:
    for field in ("tools", "chat_template_kwargs"):
        if getattr(given, field) and not given.messages:
            raise FieldError(field, "needs messages")
    for index, message in enumerate(given.messages):
        if not message.role:
            raise FieldError(f"messages[{index}].role", "is empty; use system, user or assistant")
    variables = _json_object("chat_template_kwargs", given.chat_template_kwargs or "{}")
    tools = _tools(given)
    return Chat(
        given.messages, tools, _tool_choice(given, tools), model.template_variables | variables
    )


async def shape_output(
    given: api.GenerateRequest, chat: Chat, prompt: list[int], model: ServedModel
) -> tuple[ToolUse | None, Grammar | None]:
    use = tool_use(given, chat, model)
    return use, await compile_grammar(given, chat, use, model)


def tool_use(given: api.GenerateRequest, chat: Chat, model: ServedModel) -> ToolUse | None:
    if not chat.tools or chat.tool_choice == "none":
        return None
    call_format = ENFORCED if chat.tool_choice == "required" else model.output_format.calls
    if call_format is None:
        raise FieldError(
            "tool_choice",
            "is auto, but how this model writes calls is not known. Require a call, "
            "or start the server with --chat-template or --tool-call-parser",
        )
    names = [given.tool_name] if given.tool_name else [tool["name"] for tool in chat.tools]
    several = given.parallel_tool_calls or not given.HasField("parallel_tool_calls")
    return ToolUse(call_format, frozenset(names), several and not given.tool_name)


async def compile_grammar(
    given: api.GenerateRequest, chat: Chat, use: ToolUse | None, model: ServedModel
) -> Grammar | None:
    asked = {
        "json_schema": given.HasField("json_schema"),
        "json_object": given.json_object,
        "regex": given.HasField("regex"),
        "tools": bool(use),
    }
    fields = [field for field, is_set in asked.items() if is_set]
    if len(fields) > 1:
        raise FieldError(fields[0], f"and {' and '.join(fields[1:])} cannot be used together")
    match fields:
        case ["json_schema"]:
            grammar = json_grammar(_json_object("json_schema", given.json_schema))
        case ["json_object"]:
            grammar = json_grammar({"type": "object"})
        case ["regex"]:
            check_size("the length of regex", len(given.regex), 0, limits.MAX_SCHEMA_LENGTH)
            grammar = regex_grammar(given.regex)
        case ["tools"] if use and use.format is ENFORCED:
            grammar = calls_grammar([t for t in chat.tools if t["name"] in use.names], use.several)
        case _:
            return None
    for field in ("ignore_eos", "min_tokens"):
        if getattr(given, field):
            raise FieldError(field, f"cannot be used with {fields[0]}, which decides the end")
    return await model.grammars.compile(fields[0], grammar, given.resume_token_ids)


def _tools(given: api.GenerateRequest | api.TokenizeRequest) -> list[Json]:
    check_size("the number of tools", len(given.tools), 0, limits.MAX_TOOLS)
    size = sum(len(tool.description) + len(tool.parameters) for tool in given.tools)
    check_size("the total length of tools", size, 0, limits.MAX_SCHEMA_LENGTH)
    tools: dict[str, Json] = {}
    for index, tool in enumerate(given.tools):
        if not re.fullmatch(r"[\w.-]{1,64}", tool.name, re.ASCII) or tool.name in tools:
            raise FieldError(
                f"tools[{index}].name",
                f"is {tool.name!r:.100}; it must be unique, and 1 to 64 "
                "letters, digits, dots, dashes or underscores",
            )
        schema = _json_object(f"tools[{index}].parameters", tool.parameters or _NO_ARGUMENTS)
        if schema.get("type", "object") != "object":
            raise FieldError(f"tools[{index}].parameters", "must be the schema of an object")
        tools[tool.name] = {
            "name": tool.name,
            "description": tool.description,
            "parameters": schema,
        }
    return list(tools.values())


def _tool_choice(given: api.GenerateRequest | api.TokenizeRequest, tools: list[Json]) -> str:
    choice = given.tool_choice or ("required" if given.tool_name else "auto")
    if choice not in ("auto", "none", "required"):
        raise FieldError("tool_choice", f"is {choice!r:.100}; it must be auto, none or required")
    if given.tool_name and choice != "required":
        raise FieldError("tool_choice", f"is {choice}, but tool_name requires a call")
    if given.tool_name and all(tool["name"] != given.tool_name for tool in tools):
        raise FieldError("tool_choice", f"names {given.tool_name!r:.100}, which is not in tools")
    if choice == "required" and not tools:
        raise FieldError("tool_choice", "is required, but there are no tools")
    return choice


def _json_object(field: str, text: str) -> Json:
    check_size(f"the length of {field}", len(text), 0, limits.MAX_SCHEMA_LENGTH)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FieldError(field, f"is not valid JSON: {error!s:.200}") from None
    if not isinstance(value, dict):
        raise FieldError(field, "must be a JSON object")
    check_size(f"the depth of {field}", _depth(value), 0, limits.MAX_SCHEMA_DEPTH)
    return value


def _depth(value: Json) -> int:
    level: list[Any] = [value]
    depth = 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [
            item for each in level for item in (each.values() if isinstance(each, dict) else each)
        ]
        depth += 1
    return depth
