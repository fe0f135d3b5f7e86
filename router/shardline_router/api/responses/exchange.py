"""A body into a message of the gRPC API, and its refusals back into the body's words."""

from collections.abc import Iterator

from starlette.types import Send

from shardline_protos import inference_pb2 as api
from shardline_router.api.http.errors import ParamError
from shardline_router.api.http.generation import Choice
from shardline_router.api.http.turns import join_turns
from shardline_router.api.openai import bodies as chat
from shardline_router.api.openai import options
from shardline_router.api.responses import bodies
from shardline_router.api.responses.reply import ResponsesReply
from shardline_router.errors import FieldError

_LOGPROBS = "message.output_text.logprobs"
_NAMES = {
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


class ResponsesExchange:
    chat = True
    n = 1

    def __init__(self, body: bodies.ResponsesBody) -> None:
        if _LOGPROBS in body.include:
            raise ParamError("include", f"has {_LOGPROBS}, which only chat completions give")
        if not (body.input or body.instructions):
            raise ParamError("input", "is empty")
        self.model, self._body = body.model, body
        self._names = dict(_NAMES)
        self._namespaces: dict[str, str] = {}  # by the name that the model knows a function by
        tools: list[chat.Tool] = []
        for path, namespace, function in _functions(body):
            self._names[f"tools[{len(tools)}]"] = path
            tools.append(_tool(namespace, function))
            if namespace:
                self._namespaces[tools[-1].function.name] = namespace.name
        self._chat = options.chat_body(
            body,
            max_tokens=body.max_output_tokens,
            stop=body.stop,
            tools=tools,
            tool_choice=_tool_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=_response_format(body.text.format),
        )

    def requests(self) -> Iterator[api.GenerateRequest]:
        request = options.request_of(self._chat, self._names)
        request.messages.extend(join_turns(_pieces(self._body)))
        request.reasoning_effort = self._body.reasoning.effort or ""
        yield request

    def renamed(self, error: FieldError) -> FieldError:
        return options.renamed(error, self._chat, self._names)

    def reply(self, model: str, choices: list[Choice], send: Send) -> ResponsesReply:
        return ResponsesReply(self._body, model, self._namespaces, send)


def _pieces(body: bodies.ResponsesBody) -> Iterator[api.ChatMessage]:
    if body.instructions:
        yield api.ChatMessage(role="system", content=body.instructions)
    if isinstance(body.input, str):
        yield api.ChatMessage(role="user", content=body.input)
    else:
        yield from map(_piece, body.input)


def _piece(item: bodies.AnyItem) -> api.ChatMessage:
    match item:
        case bodies.MessageItem():
            role = "system" if item.role == "developer" else item.role
            return api.ChatMessage(role=role, content=_text(item.content))
        case bodies.ReasoningItem():
            return api.ChatMessage(role="assistant", reasoning=_text(item.content or item.summary))
        case bodies.CallItem():
            name = _qualified(item.namespace, item.name)
            call = api.ToolCall(id=item.call_id, name=name, arguments=item.arguments)
            return api.ChatMessage(role="assistant", tool_calls=[call])
        case bodies.CallOutputItem():
            return api.ChatMessage(
                role="tool",
                tool_call_id=item.call_id,
                name=item.name and _qualified(item.namespace, item.name),
                content=_text(item.output),
            )


def _text(content: str | list[bodies.ContentText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _functions(
    body: bodies.ResponsesBody,
) -> Iterator[tuple[str, bodies.Namespace | None, bodies.FunctionTool]]:
    """Each with its path in the body."""
    for index, tool in enumerate(body.tools):
        if isinstance(tool, bodies.Namespace):
            for inner, function in enumerate(tool.tools):
                yield f"tools[{index}].tools[{inner}]", tool, function
        else:
            yield f"tools[{index}]", None, tool


def _tool(namespace: bodies.Namespace | None, tool: bodies.FunctionTool) -> chat.Tool:
    name, description = tool.name, tool.description
    if namespace:
        name = _qualified(namespace.name, name)
        if tool is namespace.tools[0]:  # Once is enough for the model to read it.
            description = f"{namespace.description}\n{description}".strip()
    function = chat.Function(
        name=name, description=description, parameters=tool.parameters, strict=tool.strict
    )
    return chat.Tool(type="function", function=function)


def _tool_choice(choice: str | bodies.FunctionChoice) -> str | chat.NamedTool:
    if isinstance(choice, str):
        return choice
    return chat.NamedTool(type="function", function=chat.FunctionName(name=choice.name))


def _response_format(form: bodies.PlainFormat | bodies.SchemaFormat) -> chat.ResponseFormat:
    if isinstance(form, bodies.PlainFormat):
        return chat.ResponseFormat(type=form.type)
    return chat.ResponseFormat(type=form.type, json_schema=chat.JsonSchema(schema=form.definition))
