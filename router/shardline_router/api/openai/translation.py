"""Bodies into the messages of the gRPC API, and its refusals back into the body's words."""

import json
import re
from collections.abc import Iterator
from typing import Any, cast

from shardline_protos import inference_pb2 as api
from shardline_router.api.http.errors import ParamError
from shardline_router.api.openai import bodies
from shardline_router.errors import FieldError

Prompt = str | list[int]


def chat_request(body: bodies.ChatBody) -> api.GenerateRequest:
    if body.top_logprobs and not body.logprobs:
        raise ParamError("top_logprobs", "needs logprobs to be true")
    request = _request(
        body,
        **_conversation(body),
        logprobs=body.top_logprobs if body.logprobs else None,
        parallel_tool_calls=body.parallel_tool_calls,
    )
    if body.max_completion_tokens is not None:
        request.max_tokens = body.max_completion_tokens
    return request


def prompts(body: bodies.CompletionBody) -> list[Prompt]:
    if not body.prompt:
        raise ParamError("prompt", "is empty")
    is_single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    batch = cast(list[Prompt], [body.prompt] if is_single else body.prompt)
    if len(batch) * body.n > bodies.MAX_CHOICES:
        raise ParamError(
            "prompt",
            f"has {len(batch):,} prompts and n is {body.n}; "
            f"the limit is {bodies.MAX_CHOICES} choices in all",
        )
    return batch


def completion_request(body: bodies.CompletionBody, prompt: Prompt) -> api.GenerateRequest:
    request = _request(
        body,
        **{"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt},
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
    )
    if only_echoes(body):
        request.max_tokens = 1  # The step that reads a prompt samples a token in any case.
    return request


def completion_requests(
    body: bodies.CompletionBody, batch: list[Prompt]
) -> Iterator[api.GenerateRequest]:
    options = completion_request(body, [])  # which are far quicker to copy than to translate
    for prompt in batch:
        request = api.GenerateRequest()
        request.CopyFrom(options)
        if isinstance(prompt, str):
            request.prompt = prompt
        else:
            request.prompt_token_ids.extend(prompt)
        yield request


def only_echoes(body: bodies.CompletionBody) -> bool:
    return body.echo and body.max_tokens == body.min_tokens == 0


def tokenize_request(body: bodies.TokenizeBody) -> api.TokenizeRequest:
    return api.TokenizeRequest(
        prompt=body.prompt, add_special_tokens=body.add_special_tokens, **_conversation(body)
    )


def renamed(error: FieldError, body: bodies.GenerationBody) -> FieldError:
    """The same refusal, of the field in the body that the refused one came from, if any did."""
    names = {"prompt_token_ids": "prompt", "prompt_logprobs": "logprobs"}
    names |= {field: name.partition(".")[0] for name, field, value in _constraints(body) if value}
    if isinstance(body, bodies.ChatBody):
        names["logprobs"] = "top_logprobs"
        names["tool_name"] = "tool_choice"
        if body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
    path = error.field.removeprefix("sampling.")
    root = re.split(r"[.\[]", path)[0]
    if (name := names.get(root, root)) in type(body).model_fields:
        return ParamError(name + path.removeprefix(root), error.complaint, error.code, error.reason)
    return error


def _request(body: bodies.GenerationBody, **fields: Any) -> api.GenerateRequest:
    return api.GenerateRequest(
        model=body.model,
        add_special_tokens=body.add_special_tokens,
        skip_special_tokens=body.skip_special_tokens,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        priority=body.priority,
        cache_salt=body.cache_salt,
        max_tokens=body.max_tokens,
        min_tokens=body.min_tokens,
        stop=[body.stop] if body.stop and isinstance(body.stop, str) else list(body.stop),
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        include_stop_str_in_output=body.include_stop_str_in_output,
        bad_words=body.bad_words,
        allowed_token_ids=body.allowed_token_ids,
        sampling=api.Sampling(
            temperature=body.temperature,
            top_k=0 if body.top_k == -1 else body.top_k,
            top_p=body.top_p,
            min_p=body.min_p,
            seed=None if body.seed is None else body.seed % 2**64,
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias={int(token_id): bias for token_id, bias in body.logit_bias.items()},
        ),
        **_constraint(body),
        **fields,
    )


def _constraint(body: bodies.GenerationBody) -> dict[str, Any]:
    asked = {
        name: (field, value)
        for name, field, value in _constraints(body)
        if value is not None and value is not False
    }
    if len(asked) > 1:
        first, second, *_ = asked
        raise ParamError(second, f"is set along with {first}; set at most one")
    return {
        field: _json(name, value) if isinstance(value, dict) else value
        for name, (field, value) in asked.items()
    }


def _constraints(body: bodies.GenerationBody) -> Iterator[tuple[str, str, object]]:
    """Each way to spell one: its name here, its name in GenerateRequest, and its value."""
    if form := body.response_format:
        if (form.type == "json_schema") != (form.json_schema is not None):
            complaint = 'must be set if the type is "json_schema", and only then'
            raise ParamError("response_format.json_schema", complaint)
        if form.json_schema:
            yield "response_format", "json_schema", form.json_schema.definition
        else:
            yield "response_format", "json_object", form.type == "json_object"
    if outputs := body.structured_outputs:
        yield "structured_outputs.json", "json_schema", outputs.definition
        yield "structured_outputs.regex", "regex", outputs.regex
        yield "structured_outputs.json_object", "json_object", outputs.json_object
        yield "structured_outputs.choice", "choice", outputs.choice
        yield "structured_outputs.grammar", "grammar", outputs.grammar
    yield "guided_json", "json_schema", body.guided_json
    yield "guided_regex", "regex", body.guided_regex
    yield "guided_choice", "choice", body.guided_choice
    yield "guided_grammar", "grammar", body.guided_grammar


def _conversation(body: bodies.ChatBody | bodies.TokenizeBody) -> dict[str, Any]:
    switches = {"add_generation_prompt", "continue_final_message"}
    variables = body.model_dump(include=switches, exclude_none=True) | body.chat_template_kwargs
    choice = body.tool_choice
    if isinstance(choice, bodies.NamedTool) and not choice.function.name:
        raise ParamError("tool_choice.function.name", "is empty")
    return {
        "tool_name": choice.function.name if isinstance(choice, bodies.NamedTool) else "",
        "tool_choice": choice if choice in ("none", "required") else "",
        "messages": [_message(message) for message in body.messages],
        "tools": [_tool(tool.function) for tool in body.tools],
        "chat_template_kwargs": _json("chat_template_kwargs", variables) if variables else "",
        "reasoning_effort": body.reasoning_effort,
    }


def _message(message: bodies.Message) -> api.ChatMessage:
    content = message.content
    return api.ChatMessage(
        # OpenAI's newer name for the same role, which few templates know.
        role="system" if message.role == "developer" else message.role,
        content=content if isinstance(content, str) else "\n".join(part.text for part in content),
        name=message.name,
        reasoning=message.reasoning or message.reasoning_content,
        tool_call_id=message.tool_call_id,
        tool_calls=[
            api.ToolCall(
                index=index, id=call.id, name=call.function.name, arguments=call.function.arguments
            )
            for index, call in enumerate(message.tool_calls)
        ],
    )


def _tool(function: bodies.Function) -> api.Tool:
    parameters = _json("tools", function.parameters) if function.parameters else ""
    return api.Tool(
        name=function.name,
        description=function.description,
        parameters=parameters,
        strict=function.strict,
    )


def _json(field: str, value: dict[str, Any]) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise ParamError(field, "has a number that is out of range") from None
