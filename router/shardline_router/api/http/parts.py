"""An answer as a row of parts, each a thought, a text or a call, for the APIs that list them."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import to_json
from starlette.types import Send

from shardline_protos import inference_pb2 as api
from shardline_router.api.http.generation import Choice
from shardline_router.api.http.outlet import Outlet, named_event
from shardline_router.errors import RequestError

Json = dict[str, Any]
Kind = Literal["reasoning", "text", "call"]

QUIET_SECONDS = 5  # after which a stream that is holding a call back shows that it is alive


@dataclass
class Part:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class PartsReply(ABC):
    """One part is open at a time. A whole answer takes the same steps as a stream, and only its
    events go unsent, so the two cannot disagree."""

    def __init__(self, stream: bool, send: Send) -> None:
        self._stream, self._outlet = stream, Outlet(send)
        self._events: list[bytes] = []
        self._part: Part | None = None
        self._begun = False
        self._sent = time.monotonic()

    async def add(self, choice: Choice, response: api.GenerateResponse) -> None:
        if not self._begun:
            self._begin(response.usage)
            self._begun = True
        for piece in response.tool_calls:
            if not piece.name:
                self._write("call", piece.arguments)
        self._write("reasoning", response.reasoning)
        self._write("text", response.text)
        for piece in response.tool_calls:
            if piece.name:
                self._start("call", piece.id, piece.name)
                self._write("call", piece.arguments)
        if response.finish_reason:
            last = self._part or self._start("text")  # Clients look for at least one.
            last.cut_short = response.finish_reason == api.FINISH_REASON_LENGTH
            self._close(last)
            self._end(response)
        elif self._events:
            await self._flush(last=False)
        elif self._stream and time.monotonic() - self._sent >= QUIET_SECONDS:
            self._events.append(b": generating\n\n")
            await self._flush(last=False)

    async def finish(self) -> None:
        if self._stream:
            await self._flush(last=True)
        else:
            await self._outlet.send_whole(to_json(self._whole()))

    async def fail(self, error: RequestError) -> None:
        if not self._outlet.started:
            raise error
        self._break_off(error)
        await self._flush(last=True)

    def _emit(self, payload: Json) -> None:
        if self._stream:
            self._events.append(named_event(payload))

    async def _flush(self, last: bool) -> None:
        events, self._events, self._sent = self._events, [], time.monotonic()
        await self._outlet.send_events(b"".join(events), last)

    def _start(self, kind: Kind, call_id: str = "", name: str = "") -> Part:
        if self._part:
            self._close(self._part)
        self._part = Part(self._part.index + 1 if self._part else 0, kind, call_id, name)
        self._open(self._part)
        return self._part

    def _write(self, kind: Kind, text: str) -> None:
        if text:
            part = self._part if self._part and self._part.kind == kind else self._start(kind)
            part.pieces.append(text)
            self._extend(part, text)

    @abstractmethod
    def _begin(self, usage: api.Usage) -> None: ...

    @abstractmethod
    def _open(self, part: Part) -> None: ...

    @abstractmethod
    def _extend(self, part: Part, text: str) -> None: ...

    @abstractmethod
    def _close(self, part: Part) -> None: ...

    @abstractmethod
    def _end(self, last: api.GenerateResponse) -> None: ...

    @abstractmethod
    def _break_off(self, error: RequestError) -> None: ...

    @abstractmethod
    def _whole(self) -> Json: ...
