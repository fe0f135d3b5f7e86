"""How to continue a prompt. The names, and the default length, are vLLM's."""

import copy
import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from shardline.structured_outputs import GuidedDecodingParams as GuidedDecodingParams
from shardline.structured_outputs import Schema
from shardline.structured_outputs import StructuredOutputsParams as StructuredOutputsParams
from shardline_protos import inference_pb2 as api

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


@dataclass(kw_only=True)
class SamplingParams:
    """inference.proto describes each field. None leaves one to the model's own default."""

    model: str = ""  # a LoRA adapter's name
    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Sequence[int] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    priority: int = 0
    cache_salt: str | None = None
    # At most one of these five.
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    guided_decoding: GuidedDecodingParams | Mapping[str, Any] | None = None
    json_schema: Schema | None = None
    json_object: bool = False
    regex: str | None = None
    # For conversations only. Tools and tool_choice have OpenAI's shapes.
    tools: Sequence[Mapping[str, Any]] | None = ()
    tool_choice: str | Mapping[str, Any] | None = ""
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    # vLLM's, with no field in the proto.
    detokenize: bool = True  # False leaves the texts of LLM's outputs empty.
    spaces_between_special_tokens: bool = True  # Text is always as the tokenizer decodes it.
    best_of: int | None = None  # only `n`
    logits_processors: Sequence[Any] | None = None  # only none
    extra_args: Mapping[str, Any] | None = None  # only none

    def __post_init__(self) -> None:
        if self.best_of not in (None, self.n):
            raise ValueError(f"best_of is {self.best_of}; it must equal n, which is {self.n}")
        if self.stop and not self.detokenize:
            raise ValueError("stop needs detokenize=True; without text, use stop_token_ids")
        for name in "logits_processors", "extra_args":
            if getattr(self, name):
                raise TypeError(f"{name} is not supported: vLLM's plugins do not run here")

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def request(
        self, prompt: Prompt | None = None, messages: Conversation = ()
    ) -> api.GenerateRequest:
        if self.n != 1:
            raise ValueError(f"n is {self.n}, but a stream is one completion; LLM can make several")
        if self.allowed_token_ids is not None and not len(self.allowed_token_ids):
            raise ValueError("allowed_token_ids is empty; give None to allow every token")
        choice = self.tool_choice or ""
        functions = [tool.get("function", tool) for tool in self.tools or ()]
        return api.GenerateRequest(
            prompt=prompt if isinstance(prompt, str) else None,
            prompt_token_ids=None
            if prompt is None or isinstance(prompt, str)
            else token_ids(prompt),
            messages=chat_messages(messages),
            model=self.model,
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            bad_words=[self.bad_words] if isinstance(self.bad_words, str) else self.bad_words,
            allowed_token_ids=self.allowed_token_ids,
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            skip_special_tokens=None if self.skip_special_tokens else False,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt or "",
            **self._forms(),
            tools=map(_tool, functions),
            tool_choice=choice if isinstance(choice, str) else "",
            tool_name="" if isinstance(choice, str) else choice["function"]["name"],
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=_as_json(self.chat_template_kwargs) or "",
            reasoning_effort=self.reasoning_effort or "",
            sampling=api.Sampling(
                temperature=self.temperature,
                top_k=0 if self.top_k == -1 else self.top_k,  # vLLM's older way to say "all"
                top_p=self.top_p,
                min_p=self.min_p,
                seed=None if self.seed is None else self.seed % 2**64,
                repetition_penalty=self.repetition_penalty,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                logit_bias=self.logit_bias,
            ),
        )

    def _forms(self) -> dict[str, Any]:
        """The server refuses two forms of different kinds, but could not see two of one kind."""
        own = {
            "json_schema": self.json_schema,
            "json_object": self.json_object,
            "regex": self.regex,
        }
        forms: dict[str, Any] = {k: v for k, v in own.items() if v not in (None, False)}
        for name in ("structured_outputs", "guided_decoding"):
            if (given := getattr(self, name)) is None:
                continue
            given = GuidedDecodingParams(**given) if isinstance(given, Mapping) else given
            if not isinstance(given, StructuredOutputsParams):
                raise TypeError(f"{name} is a StructuredOutputsParams, not {given!r:.100}")
            if forms:
                raise ValueError(f"{name} cannot be used beside another form ({', '.join(forms)})")
            forms.update([given.form()])
        return forms | {"json_schema": _as_json(forms.get("json_schema"))}


def chat_messages(conversation: Conversation) -> list[api.ChatMessage]:
    try:
        return [_turn(**turn) for turn in conversation]
    except (TypeError, ValueError, KeyError, AttributeError):
        raise TypeError(
            'a conversation is a list like [{"role": "user", "content": "Hello"}], '
            f"not {conversation!r:.100}"
        ) from None


def token_ids(prompt: Sequence[int]) -> list[int]:
    """Takes arrays and tensors too."""
    try:
        return [operator.index(token_id) for token_id in prompt]
    except TypeError:
        raise TypeError(
            f"a prompt is a string or a list of token ids, not {prompt!r:.100}"
        ) from None


def _turn(tool_calls: Sequence[Any] | None = None, **given: Any) -> api.ChatMessage:
    fields = {name: value for name, value in given.items() if value not in (None, [])}
    if thought := fields.pop("reasoning_content", None):
        fields["reasoning"] = fields.get("reasoning") or thought
    if isinstance(parts := fields.get("content"), list):
        fields["content"] = "\n".join(part["text"] for part in parts)
    message = api.ChatMessage(**fields)
    for call in tool_calls or ():
        if isinstance(call, api.ToolCall):  # as an earlier answer had it
            message.tool_calls.append(call)
            continue
        function = call.get("function", call)
        arguments = _as_json(function.get("arguments"))
        message.tool_calls.add(id=call.get("id"), name=function["name"], arguments=arguments)
    return message


def _tool(function: Mapping[str, Any]) -> api.Tool:
    return api.Tool(
        name=function["name"],
        description=function.get("description") or "",
        parameters=_as_json(function.get("parameters")) or "",
        strict=bool(function.get("strict")),
    )


def _as_json(value: Schema | None) -> str | None:
    if isinstance(value, type):
        if not hasattr(value, "model_json_schema"):
            raise TypeError(f"a schema is a dict, JSON or a pydantic class, not {value!r:.100}")
        value = value.model_json_schema()
    return value if value is None or isinstance(value, str) else json.dumps(value)
