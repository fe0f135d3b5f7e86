"""The ranges that a request's numbers must lie in."""

from shardline_protos.inference_pb2 import Sampling
from shardline_router.errors import CONTEXT_LENGTH_EXCEEDED, FieldError, RequestError

MAX_N = 16  # samples of one prompt, on the APIs that have `n`
MAX_HELD_LOGPROBS = 2_000_000  # in an answer that is sent whole, alternatives included
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORDS_LENGTH = 16 << 10  # of them all
MAX_SALT_LENGTH = 1024
MAX_TOOLS = 128
MAX_SCHEMA_LENGTH = 256 << 10
MAX_SCHEMA_DEPTH = 64
MAX_MESSAGE_BYTES = 16 << 20
MAX_SECONDS_STALLED = 60  # for which a request may stop arriving
MAX_TOOL_CALLS = 50_000  # in a conversation
MAX_DETOKENIZED = 1 << 20  # tokens, unless the context is longer
MAX_TRACE_SECONDS = 600
UNBOUNDED = 2**31 - 1

_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, UNBOUNDED),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


def check_sampling(sampling: Sampling) -> None:
    for field, (low, high) in _SAMPLING_RANGES.items():
        check_range(f"sampling.{field}", getattr(sampling, field), low, high)


def check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # also true of NaN
        raise FieldError(field, _out_of_range(value, low, high))


def check_size(measure: str, size: int, low: int, high: int) -> None:
    """For a measure of a field, such as "the length of regex", and not its value."""
    if not low <= size <= high:
        raise RequestError(f"{measure} {_out_of_range(size, low, high)}")


def overlong(field: str, complaint: str, limit: int) -> FieldError:
    """LiteLLM knows this refusal only by OpenAI's words, and LangChain by its code among them."""
    words = f"This model's maximum context length is {limit} tokens ({CONTEXT_LENGTH_EXCEEDED})"
    return FieldError(field, f"{complaint}. {words}", reason=CONTEXT_LENGTH_EXCEEDED)


def _out_of_range(value: float, low: float, high: float) -> str:
    bounds = f"at least {low}" if high == UNBOUNDED else f"from {low} to {high}"
    return f"is {value}; it must be {bounds}"
