"""A request's tokens so far: all that is needed to carry on with it, on any group."""

from array import array
from collections.abc import Iterator
from hashlib import blake2b

from shardline_protos import PAGE_TOKENS
from shardline_protos.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
    TokenLogprobs,
)
from shardline_router.request import Request

# A crash counts against all that were running, so the first ones say little about any of them.
_CRASHES_TO_QUARANTINE = 2
_CRASHES_TO_BLAME = 4
_CRASH_WHILE_RECOMPUTING = 0.25  # Those tokens have been computed before, and did no harm then.


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = [*request.prompt, *request.resumed]
        self.max_length = len(request.prompt) + request.max_tokens  # or its first group's limit
        self.cached_tokens = 0
        self.preemptions = 0
        self.prompt_scores: list[TokenLogprobs] = []
        self.high_water_mark = 0  # the most tokens that any group has computed without dying
        self.crashes = 0.0  # for failures of its group, since that number last grew
        self._keys: list[bytes] = []

    @property
    def quarantined(self) -> bool:
        """It may be what kills shards, so it runs alone until it makes progress."""
        return self.crashes >= _CRASHES_TO_QUARANTINE

    @property
    def blamed(self) -> bool:
        return self.crashes >= _CRASHES_TO_BLAME

    @property
    def scoring_prompt(self) -> bool:
        request = self.request
        wanted = request.prompt_logprobs is not None
        return wanted and len(self.prompt_scores) < len(request.prompt) - 1

    @property
    def reusable_pages(self) -> int:
        """How many pages may come from the cache. A cached token gives no logits."""
        return 0 if self.scoring_prompt else (len(self.tokens) - 1) // PAGE_TOKENS

    def count_crash(self, scheduled: int) -> None:
        """Its group failed while computing it up to this length."""
        self.crashes += 1 if scheduled > self.high_water_mark else _CRASH_WHILE_RECOMPUTING

    def page_key(self, index: int) -> bytes:
        """Names a full page by its adapter, its tokens and all before them."""
        keys = self._keys
        while len(keys) <= index:
            start = len(keys) * PAGE_TOKENS
            page = array("i", self.tokens[start : start + PAGE_TOKENS]).tobytes()
            before = keys[-1] if keys else self.request.adapter.to_bytes(16)
            keys.append(blake2b(before + page, digest_size=16).digest())
        return keys[index]

    def reusable_keys(self) -> Iterator[bytes]:
        return map(self.page_key, range(self.reusable_pages))

    def finish_reason(self) -> FinishReason.ValueType:
        """Whether its last output token ends it."""
        if self.tokens[-1] in self.request.stop_token_ids:
            return FINISH_REASON_STOP
        full = len(self.tokens) >= self.max_length
        return FINISH_REASON_LENGTH if full else FINISH_REASON_UNSPECIFIED
