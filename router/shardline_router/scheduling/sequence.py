"""A request's tokens so far: all that is needed to carry on with it, on any group."""

import json
from array import array
from hashlib import blake2b
from typing import NamedTuple

from shardline_protos import PAGE_TOKENS
from shardline_protos.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
    TokenLogprobs,
)
from shardline_router.request import Request
from shardline_router.speculation.interface import Drafter

# A crash counts against all that were running, so the first ones say little about any of them.
_CRASHES_TO_QUARANTINE = 2
_CRASHES_TO_BLAME = 4
_CRASH_WHILE_RECOMPUTING = 0.25  # Those tokens have been computed before, and did no harm then.


class Lookahead(NamedTuple):
    """The mask that follows each draft, for as far as the sequence could go on with them."""

    drafts: list[int]
    masks: list[bytes]


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request, self.priority = request, request.priority
        self.tokens = [*request.prompt, *request.resumed]
        self.max_length = len(request.prompt) + request.max_tokens  # or its first group's limit
        self.adapter = request.adapter  # its number in the group that has the sequence
        self.checkpoint = ""  # of that group. Once it has begun, it stays with those weights.
        self.cached_tokens = 0
        self.preemptions = 0
        self.is_long = False  # whether it was past its model's `short_tokens` when it last waited
        self.prompt_scores: list[TokenLogprobs] = []
        self.high_water_mark = 0  # the most tokens that any group has computed without dying
        self.crashes = 0.0  # for failures of its group, since that number last grew
        self.constrained = bool(request.grammar or request.restriction)  # Each draw needs a mask.
        self.mask: bytes | None = None  # for the token after those that it has, once that is known
        self.masked_length = len(self.tokens)  # how many of those its grammar has been given
        self.forced: list[int] = []  # its next tokens, while each mask allows only one
        self.lookahead: Lookahead | None = None  # from its next token on
        self.drafter: Drafter | None = None
        self.lagging = False  # Its masks are slow, so it joins a step only once it has one.
        self._keys: list[bytes] = []  # of what comes before any page, then of each page
        self._keys_for: tuple[str, ...] = ()

    @property
    def quarantined(self) -> bool:
        """It may be what crashes shards, so it runs alone until it makes progress."""
        return self.crashes >= _CRASHES_TO_QUARANTINE

    @property
    def blamed(self) -> bool:
        """Shards have crashed while it ran alone, so it fails."""
        return self.crashes >= _CRASHES_TO_BLAME

    @property
    def scoring_prompt(self) -> bool:
        request = self.request
        wanted = request.prompt_logprobs is not None
        return wanted and len(self.prompt_scores) < len(request.prompt) - 1

    @property
    def reusable_pages(self) -> int:
        """How many pages may come from the cache. A cached token gives no logits."""
        tokens = len(self.prompt_scores) if self.scoring_prompt else len(self.tokens) - 1
        return tokens // PAGE_TOKENS

    def append(self, token_id: int) -> None:
        self.tokens.append(token_id)
        if self.constrained:
            self.mask = self.lookahead = None
            self.forced = self.forced[1:] if self.forced[:1] == [token_id] else []

    def count_crash(self, scheduled: int) -> None:
        """Its group failed while computing it up to this length."""
        self.crashes += 1 if scheduled > self.high_water_mark else _CRASH_WHILE_RECOMPUTING

    def page_key(self, index: int, weights: tuple[str, ...]) -> bytes:
        """Names a full page by all that its contents depend on, and by who may share it.

        `weights` has a digest of the model, then one of each adapter.
        """
        if weights != self._keys_for:
            request = self.request
            live = request.live_adapter
            names = [
                weights[0],
                live.digest if live else weights[request.adapter],
                request.cache_salt,
            ]
            self._keys_for, self._keys = weights, [_digest(json.dumps(names).encode())]
        keys = self._keys
        while len(keys) <= index + 1:
            start = (len(keys) - 1) * PAGE_TOKENS
            page = array("i", self.tokens[start : start + PAGE_TOKENS])
            keys.append(_digest(keys[-1] + page.tobytes(), b"page"))
        return keys[index + 1]

    def tail_key(self, weights: tuple[str, ...]) -> bytes:
        """Names the partly filled page that ends just before its last token."""
        full = (len(self.tokens) - 1) // PAGE_TOKENS
        tail = array("i", self.tokens[full * PAGE_TOKENS : -1])
        return _digest(self.page_key(full - 1, weights) + tail.tobytes(), b"tail")

    def finish_reason(self) -> FinishReason.ValueType:
        """Whether its last output token ends it."""
        if self.tokens[-1] in self.request.stop_token_ids:
            return FINISH_REASON_STOP
        full = len(self.tokens) >= self.max_length
        return FINISH_REASON_LENGTH if full else FINISH_REASON_UNSPECIFIED


def _digest(data: bytes, kind: bytes = b"") -> bytes:
    return blake2b(data, digest_size=16, person=kind).digest()
