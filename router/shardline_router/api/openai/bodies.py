"""What clients may send. These check types; `validation` checks values, for every API at once."""

import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

from shardline_router.api.http.parsing import Neutral, Shape
from shardline_router.api.validation import check_one_for_each_token, check_prompt_length
from shardline_router.limits import MAX_N
from shardline_router.model import ServedModel

MAX_CHOICES = 256  # prompts times n

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # or a million bad items make a million errors
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Object = dict[str, Any]


def _check_biases(given: Any) -> Any:
    is_token_id = re.compile("-?[0-9]{1,9}").fullmatch
    # A loop, since all() and map() would keep the GIL from other streams until they were done.
    for key, bias in given.items() if isinstance(given, dict) else ():
        if not (is_token_id(key) and type(bias) in (int, float)):
            raise PydanticCustomError("logit_bias", "Input should map token ids to numbers")
    return given


class TextPart(Shape):
    type: Literal["text"]
    text: str


class CalledFunction(Shape):
    name: str
    arguments: str
    parsed_arguments: Any = None
    """A copy of `arguments`, which the `openai` package adds."""


class ToolCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None
    """Left over from joining a stream's pieces. The order of the list is what counts."""
    provider_specific_fields: Object | None = None


class Message(Shape):
    neutral: ClassVar[Neutral] = {"annotations": ([],), "refusal": ("",)}

    role: str
    content: str | List[TextPart] = ""
    name: str = ""
    tool_calls: List[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    """The same, by its older name."""
    parsed: Any = None
    """A copy of `content`, which the `openai` package adds."""
    provider_specific_fields: Object | None = None
    """Where LiteLLM keeps copies of the fields that it does not know."""


class Function(Shape):
    name: str
    description: str = ""
    parameters: Object | None = None
    strict: bool = False
    """Enforce the arguments' schema. That is always so when a call is named or required."""


class Tool(Shape):
    type: Literal["function"]
    function: Function


class FunctionName(Shape):
    name: str


class NamedTool(Shape):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Shape):
    name: str = ""
    description: str = ""
    definition: Object = Field(alias="schema")
    strict: bool = True
    """The schema is enforced either way."""


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Shape):
    definition: Object | str | None = Field(None, alias="json")
    regex: str | None = None
    json_object: bool = False
    choice: List[str] | None = Field(None, min_length=1)
    grammar: str | None = None


class StreamOptions(Shape):
    neutral: ClassVar[Neutral] = {"include_obfuscation": (False,)}

    include_usage: bool = False
    """End with a chunk that has the usage, and no choices."""
    continuous_usage_stats: bool = False
    """Put the usage so far in every chunk."""


class Conversation(Shape):
    """What a chat template is given, besides the messages."""

    tools: List[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | None = None
    chat_template_kwargs: Object = Field(default_factory=dict)
    reasoning_effort: str = ""
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class SharedFields(Shape):
    """What every API that generates takes: sampling, and vLLM's additions."""

    model: str = ""
    stream: bool = False
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: Int32 | None = None
    """Keep only this many of the prompt's last tokens, or with -1 as many as fit."""
    priority: Int32 = 0
    """Lower numbers go first."""
    cache_salt: str = ""
    """Only requests with the same salt share the prefix cache."""

    min_tokens: Int32 = 0
    stop_token_ids: List[Int32] = Field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False

    temperature: float | None = None
    top_k: Int32 | None = None
    """0 and -1 keep all tokens."""
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    """Choice i of each prompt uses seed + i."""
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], BeforeValidator(_check_biases)] = Field(
        default_factory=dict
    )

    bad_words: List[str] = Field(default_factory=list)
    allowed_token_ids: List[Int32] | None = Field(None, min_length=1)
    structured_outputs: StructuredOutputs | None = None

    @classmethod
    def check_sizes(cls, given: Object, model: ServedModel) -> None:
        for field in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            if isinstance(entries := given.get(field), dict | list):
                check_one_for_each_token(field, entries, model)


class GenerationBody(SharedFields):
    """What both kinds of completion take."""

    neutral: ClassVar[Neutral] = {
        "best_of": (1,),
        "function_call": ("none",),
        "functions": ([],),
        "length_penalty": (1,),
        "modalities": (["text"],),
        "return_tokens_as_token_ids": (False,),
        "service_tier": ("auto", "default"),
        "spaces_between_special_tokens": (True,),
        "suffix": ("",),
        "use_beam_search": (False,),
        "verbosity": ("medium",),
    }

    n: int = Field(1, ge=1, le=MAX_N)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False
    add_special_tokens: bool | None = None
    max_tokens: Int32 | None = None
    stop: str | List[str] = Field(default_factory=list)

    response_format: ResponseFormat | None = None
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = Field(None, min_length=1)
    guided_grammar: str | None = None

    # None of these could change the output.
    user: str = ""
    metadata: Object | None = None
    store: bool = False
    safety_identifier: str = ""
    prompt_cache_key: str = ""


class ChatBody(GenerationBody, Conversation):
    neutral: ClassVar[Neutral] = {
        **GenerationBody.neutral,
        "echo": (False,),
        "include_reasoning": (True,),
    }

    messages: List[Message] = Field(min_length=1)
    max_completion_tokens: Int32 | None = None
    """Takes the place of max_tokens. With neither, the end of the context ends the output."""
    logprobs: bool = False
    top_logprobs: Int32 = 0
    parallel_tool_calls: bool | None = None


class CompletionBody(GenerationBody):
    prompt: str | List[Int32] | List[str] | List[List[Int32]]
    max_tokens: Int32 = 16
    """With echo it may be 0, to score the prompt alone."""
    logprobs: Int32 | None = None
    echo: bool = False

    @classmethod
    def check_sizes(cls, given: Object, model: ServedModel) -> None:
        super().check_sizes(given, model)
        prompt = given.get("prompt")
        if isinstance(prompt, list) and prompt and given.get("truncate_prompt_tokens") is None:
            for each in [prompt] if isinstance(prompt[0], int) else prompt[:MAX_CHOICES]:
                if isinstance(each, list):
                    check_prompt_length("prompt", each, model)


class TokenizeBody(Conversation):
    model: str = ""
    prompt: str | None = None
    messages: List[Message] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Shape):
    model: str = ""
    tokens: List[Int32]
