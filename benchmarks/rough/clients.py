"""What each rough client sends, at any size, and the plain request that it is compared with."""

import json
import random
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
_PROSE = "".join(topics.values()).encode("ascii", "ignore").decode()
_ANSWER = {"max_tokens": 32, "min_tokens": 32, "seed": 1}


class RoughClient(NamedTuple):
    title: str
    size: int
    fields: Callable[[int], dict]  # what makes a request of that size rough
    n: int = 1
    prompts: int = 1
    at_once: int = 1
    path: str = COMPLETE

    def rough(self, share=1):
        return json.dumps(self._plain() | self.fields(int(self.size * share))).encode()

    def plain(self):
        """As many bytes, choices and tokens of output, but its bytes ask for nothing."""
        return json.dumps(self._plain()).encode().ljust(len(self.rough()))

    def _plain(self):
        prompts = ["Once upon a time"] * self.prompts
        given = {"messages": turns(1)} if self.path == CHAT else {"prompt": prompts}
        return given | _ANSWER | {"n": self.n}


def prose(length):
    return (_PROSE * (1 + length // len(_PROSE)))[:length]


def letters(length):
    return random.randbytes(length // 2).hex()


def turns(count, content="Hello"):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n in range(count)]


def biases(count):
    return {"logit_bias": {str(token): token % 7 - 3 for token in range(count)}}


def schema(count):
    """Its names are new each time, or a cache could spare the work."""
    tag = letters(4)
    properties = {f"{tag}{n}": {"type": "integer"} for n in range(count)}
    return {"guided_json": {"type": "object", "properties": properties}, "min_tokens": 0}


def words(count, length):
    return [letters(length) for _ in range(count)]


PAST_A_LIMIT = {
    "prompt": RoughClient("A prompt of 2.6 MB", 2_600_000, lambda n: {"prompt": prose(n)}),
    "unbroken": RoughClient("2.6 MB with no space", 2_600_000, lambda n: {"prompt": letters(n)}),
    "chat": RoughClient(
        "A chat of 2.6 MB", 2600, lambda n: {"messages": turns(n, prose(1000))}, path=CHAT
    ),
    "turns": RoughClient("60,000 turns", 60_000, lambda n: {"messages": turns(n)}, path=CHAT),
    "ids": RoughClient("2 million token ids", 2_000_000, lambda n: {"prompt": [12345] * n}),
    "biases": RoughClient("490,000 biases", 490_000, biases),
    "batch": RoughClient("49,000 biases for 32 prompts", 49_000, biases, prompts=32),
    "schema": RoughClient("A schema of 5,000 optional properties", 5000, schema),
}
WITHIN_THE_LIMITS = {
    "bias": RoughClient("49,000 biases, `n` 16", 49_000, biases, n=16),
    "bias-8": RoughClient("Eight of those at once", 49_000, biases, n=16, at_once=8),
    "allowed": RoughClient(
        "49,000 allowed tokens, `n` 16", 49_000, lambda n: {"allowed_token_ids": [*range(n)]}, n=16
    ),
    "stop-ids": RoughClient(
        "49,000 stop tokens, `n` 16", 49_000, lambda n: {"stop_token_ids": [*range(n)]}, n=16
    ),
    "stops": RoughClient(
        "64 stop strings of 1,024, `n` 16", 1024, lambda n: {"stop": words(64, n)}, n=16
    ),
    "bad-words": RoughClient(
        "1,024 bad words, `n` 16", 1024, lambda n: {"bad_words": words(n, 16)}, n=16
    ),
    "batch-words": RoughClient(
        "The same for 64 prompts", 1024, lambda n: {"bad_words": words(n, 16)}, prompts=64
    ),
    "properties": RoughClient("A schema of 1,000 optional properties", 1000, schema),
    "choices": RoughClient(
        "A choice of 20,000 words",
        20_000,
        lambda n: {"guided_choice": words(n, 8), "min_tokens": 0},
    ),
    "truncated": RoughClient(
        "The last 4 tokens of 8 MB",
        8_000_000,
        lambda n: {"prompt": prose(n), "truncate_prompt_tokens": 4},
    ),
}
CROWDS = {
    "bodies": RoughClient(
        "300 bodies of 8 MB", 8_000_000, lambda n: {"prompt": prose(n)}, at_once=300
    ),
    "streams": RoughClient("3,000 streams", 1, lambda _: {"stream": True}, at_once=3000),
}
CLIENTS = PAST_A_LIMIT | WITHIN_THE_LIMITS | CROWDS
