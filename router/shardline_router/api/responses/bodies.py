"""What clients may send, which includes every item that they were sent."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field
from pydantic_core import PydanticCustomError

from shardline_router.api.http.parsing import ByType, Neutral, Shape
from shardline_router.api.openai.bodies import Int32, List, Object
from shardline_router.api.openai.options import Options

_DIRECT: Neutral = {"async": (False,), "async_": (False,), "caller": ({"type": "direct"},)}


def _check_labels(given: Object) -> Object:
    if not all(isinstance(value, str) for value in given.values()):
        raise PydanticCustomError("metadata", "Input should map strings to strings")
    return given


class ContentText(Shape):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    # None of these could change the output.
    annotations: list[Any] | None = None
    logprobs: list[Any] | None = None
    prompt_cache_breakpoint: Object | None = None
    parsed: Any = None
    """A copy of `text`, which the `openai` package adds."""


Texts = List[Annotated[ContentText, ByType()]]


class Item(Shape):
    id: str = ""
    status: str = ""


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Texts
    phase: str = ""


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Texts = Field(default_factory=list)
    summary: Texts = Field(default_factory=list)
    """Stands in for `content`, if that is empty."""
    encrypted_content: str = ""
    """Another server's thought, which only that server can read."""


class CallItem(Item):
    neutral: ClassVar[Neutral] = _DIRECT

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str
    parsed_arguments: Any = None
    """A copy of `arguments`, which the `openai` package adds."""


class CallOutputItem(Item):
    neutral: ClassVar[Neutral] = _DIRECT

    type: Literal["function_call_output"]
    call_id: str
    name: str = ""
    namespace: str = ""
    output: str | Texts


AnyItem = MessageItem | ReasoningItem | CallItem | CallOutputItem


class FunctionTool(Shape):
    neutral: ClassVar[Neutral] = {
        **_DIRECT,
        "allowed_callers": (["direct"],),
        "defer_loading": (False,),
    }

    type: Literal["function"]
    name: str
    description: str = ""
    parameters: Object | None = None
    strict: bool = False
    output_schema: Object | None = None
    """Describes what the client will send back, which the model sees for itself."""


class Namespace(Shape):
    """The model knows each of its functions as `namespace.function`."""

    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=62)  # It is repeated in each name, of up to 64.
    description: str = ""
    tools: List[Annotated[FunctionTool, ByType()]]


class FunctionChoice(Shape):
    type: Literal["function"]
    name: str = Field(min_length=1)


class PlainFormat(Shape):
    type: Literal["text", "json_object"]


class SchemaFormat(Shape):
    type: Literal["json_schema"]
    name: str = ""
    description: str = ""
    definition: Object = Field(alias="schema")
    strict: bool = True
    """The schema is enforced either way."""


class TextOptions(Shape):
    neutral: ClassVar[Neutral] = {"verbosity": ("medium",)}

    format: Annotated[PlainFormat | SchemaFormat, ByType()] = PlainFormat(type="text")


class ReasoningOptions(Shape):
    neutral: ClassVar[Neutral] = {"context": ("auto",), "mode": ("standard",)}

    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    """With any of these, the whole thought is its own summary."""
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesBody(Options):
    neutral: ClassVar[Neutral] = {
        "background": (False,),
        "context_management": ([],),
        "service_tier": ("auto", "default"),
        "stream_options": ({}, {"include_obfuscation": False}, {"include_usage": True}),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: str | List[Annotated[AnyItem, ByType("message")]]
    instructions: str | None = None
    max_output_tokens: Int32 | None = None
    """The thought counts too. Without it, the end of the context ends the output."""
    stop: str | List[str] = Field(default_factory=list)
    tools: List[Annotated[FunctionTool | Namespace, ByType()]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Annotated[FunctionChoice, ByType()] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)

    # None of these could change the output.
    include: List[str] = Field(default_factory=list)
    max_tool_calls: int | None = None
    """Limits only hosted tools."""
    metadata: Annotated[Object, AfterValidator(_check_labels)] = Field(default_factory=dict)
    client_metadata: Object | None = None
    store: bool = False
    """Nothing is stored either way."""
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
