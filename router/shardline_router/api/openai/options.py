"""The fields that responses and messages share with chat completions, where they are defined."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import create_model

from shardline_protos import inference_pb2 as api
from shardline_router.api.openai import translation
from shardline_router.api.openai.bodies import ChatBody
from shardline_router.api.openai.errors import ParamError
from shardline_router.api.openai.parsing import Shape
from shardline_router.errors import FieldError

_SHARED = {
    "allowed_token_ids",
    "bad_words",
    "cache_salt",
    "chat_template_kwargs",
    "frequency_penalty",
    "ignore_eos",
    "include_stop_str_in_output",
    "logit_bias",
    "min_p",
    "min_tokens",
    "presence_penalty",
    "priority",
    "repetition_penalty",
    "seed",
    "skip_special_tokens",
    "stop_token_ids",
    "structured_outputs",
    "temperature",
    "top_k",
    "top_p",
    "truncate_prompt_tokens",
}
_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in ChatBody.model_fields.items()
    if name in _SHARED
}

if TYPE_CHECKING:
    _Shared = Shape
else:
    _Shared = create_model("Shared", __base__=Shape, **_FIELDS)


class Options(_Shared):
    model: str = ""
    stream: bool = False


def chat_body(options: Options, **fields: Any) -> ChatBody:
    """With no messages. `fields` are the chat completion's own, and have been checked."""
    shared = {name: getattr(options, name) for name in _FIELDS}
    return ChatBody.model_construct(model=options.model, messages=[], **shared, **fields)


def request_of(chat: ChatBody, names: Mapping[str, str]) -> api.GenerateRequest:
    try:
        return translation.chat_request(chat)
    except FieldError as error:
        raise _respelled(error, names) from None


def renamed(error: FieldError, chat: ChatBody, names: Mapping[str, str]) -> FieldError:
    """The same refusal, by `names`: a body's own path for each of a chat completion's."""
    return _respelled(translation.renamed(error, chat), names)


def _respelled(error: FieldError, names: Mapping[str, str]) -> FieldError:
    # Turns were joined and split, so their numbers would mislead.
    path = re.sub(r"^messages\[.*", "messages", error.field).replace(".function.", ".")
    for old, new in names.items():
        if path == old or path.startswith((f"{old}.", f"{old}[")):
            path = new + path.removeprefix(old)
            break
    return ParamError(path, error.complaint, error.code, error.reason)
