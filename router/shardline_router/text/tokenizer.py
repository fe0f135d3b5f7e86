"""The model's tokenizer and chat template, kept off the event loop."""

import re
from collections.abc import Callable, Collection
from typing import Any

from shardline_router.text.chat import Chat, ChatTemplate
from shardline_router.text.encoder import Encoder, Lanes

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
        vocabulary = self._backend.get_vocab()
        self.longest_token: int = max(map(len, vocabulary))
        added = self._backend.get_added_tokens_decoder()
        self._bytes = {token_id: b"" for token_id, token in added.items() if token.special}
        self.added_tokens: dict[str, int] = {t.content: i for i, t in added.items()}
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._backend.decode(self._anchor, skip_special_tokens=False))
        self._lanes = Lanes()
        self._encoder = Encoder(self._backend, vocabulary, self._lanes)

    def difference(self, other: "Tokenizer") -> str:
        """What of the other's is not the same, if anything."""
        if self._backend.get_vocab() != other._backend.get_vocab():
            return "vocabulary"
        return "chat template" if self.template.source != other.template.source else ""

    async def encode(
        self, text: str, add_special_tokens: bool = True, most: int | None = None
    ) -> list[int]:
        """With `most`, a text that has more tokens may raise TooManyTokensError."""
        return await self._encoder.encode(text, add_special_tokens, most)

    async def encode_chat(
        self, chat: Chat, size: int, add_special_tokens: bool, most: int | None = None
    ) -> list[int]:
        return await self.encode(await self.render(chat, size), add_special_tokens, most)

    async def render(self, chat: Chat, size: int) -> str:
        """`size` is its length in bytes. A turn takes as long as a few hundred of those."""
        return await self._lanes.run(size + 200 * len(chat.messages), self.template.render, chat)

    async def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        texts: list[str] = await self._lanes.run(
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
