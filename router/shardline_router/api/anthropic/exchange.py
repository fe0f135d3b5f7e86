"""A body into a message of the gRPC API, and its refusals back into the body's words."""

import json
from collections.abc import Iterator

from starlette.types import Send

from shardline_protos import inference_pb2 as api
from shardline_router.api.anthropic import bodies
from shardline_router.api.anthropic.conversation import turns_of
from shardline_router.api.anthropic.reply import MessagesReply
from shardline_router.api.http.errors import ParamError
from shardline_router.api.http.generation import Choice
from shardline_router.api.openai import bodies as chat
from shardline_router.api.openai import options
from shardline_router.errors import FieldError

_LOW_BUDGET, _MEDIUM_BUDGET = 4096, 16384  # tokens of thought, below which the effort is so


class MessagesExchange:
    chat = True
    n = 1

    def __init__(self, body: bodies.CountBody) -> None:
        if body.output_format and body.output_config.format:
            raise ParamError("output_format", "is set along with output_config.format; set one")
        self.model, self._body = body.model, body
        self._turns = turns_of(body)
        self._names = {
            "reasoning_effort": "output_config.effort" if body.output_config.effort else "thinking",
            "response_format": "output_format" if body.output_format else "output_config.format",
            "stop": "stop_sequences",
        }
        for index in range(len(body.tools)):
            self._names[f"tools[{index}].parameters"] = f"tools[{index}].input_schema"
        self._chat = options.chat_body(
            body,
            max_tokens=body.max_tokens,
            stop=body.stop_sequences,
            tools=[_tool(tool) for tool in body.tools],
            tool_choice=_tool_choice(body.tool_choice),
            parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
            response_format=_response_format(body.output_format or body.output_config.format),
            continue_final_message=self._turns[-1].role == "assistant" or None,
        )

    def requests(self) -> Iterator[api.GenerateRequest]:
        request = options.request_of(self._chat, self._names)
        request.messages.extend(self._turns)
        request.reasoning_effort = _effort(self._body)
        yield request

    def tokenize_request(self) -> api.TokenizeRequest:
        """All of the request that shapes its prompt."""
        (request,) = self.requests()
        wanted = api.TokenizeRequest.DESCRIPTOR.fields_by_name
        given = {field.name: value for field, value in request.ListFields() if field.name in wanted}
        return api.TokenizeRequest(**given)

    def renamed(self, error: FieldError) -> FieldError:
        return options.renamed(error, self._chat, self._names)

    def reply(self, model: str, choices: list[Choice], send: Send) -> MessagesReply:
        return MessagesReply(self._body, model, len(choices[0].prompt), send)


def _effort(body: bodies.CountBody) -> str:
    if body.thinking.type == "disabled":
        return "none"
    if body.output_config.effort or body.thinking.type == "adaptive":
        return body.output_config.effort
    if (budget := body.thinking.budget_tokens) is None:
        return "medium"
    return "low" if budget < _LOW_BUDGET else "medium" if budget < _MEDIUM_BUDGET else "high"


def _tool(tool: bodies.CustomTool) -> chat.Tool:
    description = tool.description
    if tool.input_examples:
        description += f"\nExample inputs: {json.dumps(tool.input_examples, ensure_ascii=False)}"
    function = chat.Function(
        name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
    )
    return chat.Tool(type="function", function=function)


def _tool_choice(choice: bodies.FreeChoice | bodies.NamedChoice) -> str | chat.NamedTool:
    if isinstance(choice, bodies.NamedChoice):
        return chat.NamedTool(type="function", function=chat.FunctionName(name=choice.name))
    return "required" if choice.type == "any" else choice.type


def _response_format(form: bodies.OutputFormat | None) -> chat.ResponseFormat | None:
    if form is None:
        return None
    return chat.ResponseFormat(type=form.type, json_schema=chat.JsonSchema(schema=form.definition))
