"""The model's tokenizer and chat template, kept off the event loop."""

import asyncio
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from shardline_router.errors import RequestError
from shardline_router.text.chat import Chat, ChatTemplate

T = TypeVar("T")

_LONG = 16_384  # characters or tokens: about 10 ms of work

# A byte-level vocabulary spells the printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.template = ChatTemplate(pretrained)
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.longest_token: int = max(map(len, self._backend.get_vocab()))
        added = self._backend.get_added_tokens_decoder()
        self._bytes = {token_id: b"" for token_id, token in added.items() if token.special}
        self.added_tokens: dict[str, int] = {t.content: i for i, t in added.items()}
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._backend.decode(self._anchor, skip_special_tokens=False))
        # Two lanes, so that a short prompt never queues behind a long one.
        self._short_lane = ThreadPoolExecutor(1, "tokenize-short")
        self._long_lane = ThreadPoolExecutor(1, "tokenize-long")

    def difference(self, other: "Tokenizer") -> str:
        """What of the other's is not the same, if anything."""
        if self._backend.get_vocab() != other._backend.get_vocab():
            return "vocabulary"
        return "chat template" if self.template.source != other.template.source else ""

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return await self._run(len(text), lambda: self._encode(text, add_special_tokens))

    async def encode_chat(self, chat: Chat, size: int, add_special_tokens: bool) -> list[int]:
        return await self._run(
            size, lambda: self._encode(self.template.render(chat), add_special_tokens)
        )

    async def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        texts: list[str] = await self._run(
            len(token_ids), lambda: self._backend.decode_batch([token_ids], skip_special_tokens)
        )
        return texts[0]

    def added_token_ids(self, names: Collection[str]) -> frozenset[int]:
        return frozenset(self.added_tokens[name] for name in names if name in self.added_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text. It may be part of a character; special ones add nothing."""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._spell(token_id)
        return known

    def token_bytes_showing(self, names: Collection[str]) -> Callable[[int], bytes]:
        """The same, but these special tokens show."""
        ids = self.added_tokens
        shown = {ids[name]: name.encode() for name in names if name in ids}
        return (lambda i: shown.get(i) or self.token_bytes(i)) if shown else self.token_bytes

    def token_bytes_verbatim(self, token_id: int) -> bytes:
        """The same, but all special tokens show."""
        return self.token_bytes(token_id) or self._spell(token_id)

    def _spell(self, token_id: int) -> bytes:
        # Decoders strip a space from the start of a text, so the token is decoded after another.
        text: str = self._backend.decode([*self._anchor, token_id], skip_special_tokens=False)
        text = text[self._anchor_length :]
        if "\ufffd" in text:
            name = self._backend.id_to_token(token_id)
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(fallback[1])
            if _BYTE_OF.keys() >= set(name):
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if re.search("[\ud800-\udfff]", text):  # which an escape in a JSON field can bring in
            raise RequestError("the prompt is not valid Unicode: it has half of a surrogate pair")
        # Only the batch methods release the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    async def _run(self, size: int, work: Callable[[], T]) -> T:
        lane = self._long_lane if size > _LONG else self._short_lane
        return await asyncio.get_running_loop().run_in_executor(lane, work)
