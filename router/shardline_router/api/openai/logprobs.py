"""Log-probabilities in OpenAI's two shapes, which know tokens by their text."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple

from shardline_protos.inference_pb2 import Alternative, TokenLogprobs
from shardline_router.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot say
_TURN = 64  # positions rendered before other streams get a turn


class Token(NamedTuple):
    name: str
    data: bytes


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._known: dict[int, Token] = {}

    async def token(self, token_id: int) -> Token:
        if (known := self._known.get(token_id)) is None:
            data = self.tokenizer.token_bytes(token_id)
            if not data:  # A special token adds nothing to a text, but it does have a name.
                data = (await self.tokenizer.decode([token_id], False)).encode()
            known = self._known[token_id] = Token(_name(data), data)
        return known


async def chat_logprobs(entries: Iterable[TokenLogprobs], vocabulary: Vocabulary) -> dict[str, Any]:
    async def render(scored: TokenLogprobs | Alternative) -> dict[str, Any]:
        name, data = await vocabulary.token(scored.token_id)
        return {"token": name, "logprob": _finite(scored.logprob), "bytes": list(data)}

    content = [
        await render(entry) | {"top_logprobs": [await render(other) for other in entry.top]}
        async for entry in _in_turns(entries)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """One choice's columns. Offsets count characters of its text, and run on across chunks."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._cursor = _Cursor()
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    async def add_prompt(self, text: str, first: int, rest: Iterable[TokenLogprobs]) -> None:
        encoded, position = text.encode(), 0

        async def part_of_text(token_id: int) -> bytes:
            nonlocal position
            data = (await self._vocabulary.token(token_id)).data
            if not encoded.startswith(data, position):  # The tokenizer added it, or a space to it.
                data = self._vocabulary.tokenizer.token_bytes(token_id).removeprefix(b" ")
            position += len(data)
            return data

        name = (await self._vocabulary.token(first)).name  # Nothing predicts it.
        self._rows.append((name, None, None, self._cursor.advance(await part_of_text(first))))
        async for entry in _in_turns(rest):
            await self._add(entry, await part_of_text(entry.token_id))
        self._cursor = _Cursor(len(text))

    async def add_output(self, entries: Iterable[TokenLogprobs]) -> None:
        async for entry in _in_turns(entries):
            await self._add(entry, self._vocabulary.tokenizer.token_bytes(entry.token_id))

    def take(self) -> dict[str, Any]:
        rows, self._rows = self._rows, []
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {column: [row[index] for row in rows] for index, column in enumerate(columns)}

    async def _add(self, entry: TokenLogprobs, data: bytes) -> None:
        top: dict[str, float] = {}
        for other in entry.top:  # Two tokens can read the same, and the likelier comes first.
            name = (await self._vocabulary.token(other.token_id)).name
            top.setdefault(name, _finite(other.logprob))
        name, logprob = (await self._vocabulary.token(entry.token_id)).name, _finite(entry.logprob)
        top.setdefault(name, logprob)
        self._rows.append((name, logprob, top, self._cursor.advance(data)))


class _Cursor:
    def __init__(self, characters: int = 0) -> None:
        self._characters = characters
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> int:
        """Returns the offset of the character that the first byte is part of."""
        self._characters += len(self._decoder.decode(data[:1]))
        unfinished, _ = self._decoder.getstate()
        offset = self._characters + bool(unfinished) - bool(data)
        self._characters += len(self._decoder.decode(data[1:]))
        return offset


async def _in_turns(entries: Iterable[TokenLogprobs]) -> AsyncIterator[TokenLogprobs]:
    for count, entry in enumerate(entries, 1):
        yield entry
        if count % _TURN == 0:
            await asyncio.sleep(0)


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR
