"""How responses and messages borrow the translation of a chat completion."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from shardline_protos import inference_pb2 as api
from shardline_router.api.http.errors import ParamError
from shardline_router.api.openai import translation
from shardline_router.api.openai.bodies import ChatBody, Object, SharedFields
from shardline_router.errors import FieldError


class Options(SharedFields):
    chat_template_kwargs: Object = Field(default_factory=dict)


def chat_body(options: Options, **fields: Any) -> ChatBody:
    """With no messages. `fields` are the chat completion's own, and have been checked."""
    shared = {name: getattr(options, name) for name in Options.model_fields}
    return ChatBody.model_construct(messages=[], **shared, **fields)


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
