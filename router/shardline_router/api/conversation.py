"""Checks what a chat template is given: messages, tools and variables."""

import json
import re
from typing import Any

from shardline_protos import inference_pb2 as api
from shardline_router import limits
from shardline_router.errors import FieldError
from shardline_router.limits import check_size
from shardline_router.model import ServedModel
from shardline_router.text.chat import EFFORTS, Chat, Json
from shardline_router.text.constraints.counts import check_counts

_NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'


def read_chat(given: api.GenerateRequest | api.TokenizeRequest, model: ServedModel) -> Chat:
    for field in ("tools", "chat_template_kwargs", "reasoning_effort"):
        if getattr(given, field) and not given.messages:
            raise FieldError(field, "needs messages")
    for index, message in enumerate(given.messages):
        if not message.role:
            raise FieldError(f"messages[{index}].role", "is empty; use system, user or assistant")
    variables = json_object("chat_template_kwargs", given.chat_template_kwargs or "{}")
    tools = _tools(given)
    variables = model.template_variables | _effort(given.reasoning_effort, model) | variables
    choice, total = _tool_choice(given, tools), 0
    for index, tool in enumerate(given.tools if choice != "none" else ()):
        if (tool.strict or choice == "required") and given.tool_name in ("", tool.name):
            total = check_counts(f"tools[{index}].parameters", tools[index]["parameters"], total)
    return Chat(given.messages, tools, choice, variables)


def _effort(effort: str, model: ServedModel) -> Json:
    if effort and effort not in EFFORTS:
        complaint = f"is {effort!r:.100}; it must be one of {', '.join(EFFORTS)}"
        raise FieldError("reasoning_effort", complaint)
    return model.tokenizer.template.effort_variables(effort) if effort else {}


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
        schema = json_object(f"tools[{index}].parameters", tool.parameters or _NO_ARGUMENTS)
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


def json_object(field: str, text: str) -> Json:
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
