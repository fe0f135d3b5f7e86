"""The one internal request that every API is translated into."""

from dataclasses import dataclass
from typing import Protocol

from shardline_protos.inference_pb2 import Sampling
from shardline_router.adapters import LiveAdapter
from shardline_router.bias import Bias
from shardline_router.text.parsing import Parsing
from shardline_router.text.restriction import Restriction


class Grammar(Protocol):
    """Narrows each next token. It stays in the router, so its state outlives any shard.

    Once its request runs, only the masker's threads move it, one at a time.
    """

    @property
    def error(self) -> str:
        """Why it can go no further, if it cannot."""

    def mask(self) -> bytes:
        """The tokens allowed next: bit i % 8 of byte i // 8 allows token i."""

    def advance(self, token_id: int) -> None: ...

    def copy(self) -> "Grammar": ...


@dataclass(frozen=True, kw_only=True)
class Request:
    """Checked, tokenized, and with every default filled in."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling  # but for its logit_bias
    bias: Bias | None = None  # that, and the tokens that min_tokens holds off
    adapter: int = 0  # its number; 0 is the base model
    live_adapter: LiveAdapter | None = None  # in place of that: each group gives it a number
    cache_salt: str = ""  # Only requests with the same one share cached pages.
    priority: int = 0  # Lower numbers are admitted first, and preempted last.
    resumed: tuple[int, ...] = ()
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    include_stop: bool = False
    skip_special_tokens: bool = True
    strip_spaces: int = 0  # the most to take off its first token, if its output begins a new text
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    restriction: Restriction | None = None
    parsing: Parsing | None = None  # how its text divides into thought, answer and calls
