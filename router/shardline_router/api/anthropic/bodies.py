"""What clients may send, which includes every block that they were sent."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from shardline_router.api.http.parsing import ByType, Neutral, Shape
from shardline_router.api.openai.bodies import Int32, List, Object
from shardline_router.api.openai.options import Options


class Cacheable(Shape):
    cache_control: Object | None = None
    """Every prefix is cached, marked or not."""


class TextBlock(Cacheable):
    neutral: ClassVar[Neutral] = {"citations": ([],)}

    type: Literal["text"]
    text: str
    parsed_output: Any = None
    """A copy of `text`, which the `anthropic` package adds."""


TextBlocks = List[Annotated[TextBlock, ByType()]]


class ThinkingBlock(Cacheable):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class RedactedBlock(Cacheable):
    """Another server's thought, which only that server can read."""

    type: Literal["redacted_thinking"]
    data: str


class ToolUseBlock(Cacheable):
    neutral: ClassVar[Neutral] = {"caller": ({"type": "direct"},)}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ToolResultBlock(Cacheable):
    neutral: ClassVar[Neutral] = {"status": ("completed",)}

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | TextBlocks = ""
    is_error: bool = False


Block = TextBlock | ThinkingBlock | RedactedBlock | ToolUseBlock | ToolResultBlock


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: str | List[Annotated[Block, ByType()]]


class CustomTool(Cacheable):
    neutral: ClassVar[Neutral] = {"allowed_callers": (["direct"],), "defer_loading": (False,)}

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Object
    input_examples: List[Object] = Field(default_factory=list)
    """The model reads them after the description."""
    strict: bool = False
    eager_input_streaming: bool = False
    """Stream the input as it is written, before it is known to be valid JSON."""


class FreeChoice(Shape):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedChoice(Shape):
    type: Literal["tool"]
    name: str = Field(min_length=1)
    disable_parallel_tool_use: bool = False


class Thinking(Shape):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=1)
    """Chooses an effort. Only `max_tokens` cuts a thought off."""
    display: Literal["summarized", "omitted"] = "summarized"
    """A thought that is shown is shown in full."""


class OutputFormat(Shape):
    type: Literal["json_schema"]
    definition: Object = Field(alias="schema")


class OutputConfig(Shape):
    effort: str = ""
    format: OutputFormat | None = None


class CountBody(Options, Cacheable):
    """A body that was made for generating can be counted as it is."""

    neutral: ClassVar[Neutral] = {
        "context_management": (
            {},
            {"edits": []},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            {"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "all"}}]},
        ),
        "mcp_servers": ([],),
        "service_tier": ("auto", "standard_only"),
        "speed": ("standard",),
    }

    messages: List[Turn] = Field(min_length=1)
    system: str | TextBlocks = ""
    max_tokens: Int32 | None = None
    stop_sequences: List[str] = Field(default_factory=list)
    tools: List[Annotated[CustomTool, ByType("custom")]] = Field(default_factory=list)
    tool_choice: Annotated[FreeChoice | NamedChoice, ByType()] = FreeChoice(type="auto")
    thinking: Thinking = Thinking(type="adaptive")
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    metadata: Object | None = None


class MessagesBody(CountBody):
    max_tokens: Int32
    """The thought counts too."""
