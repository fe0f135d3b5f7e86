"""The thin loop that connects streams, schedulers and membership to the shard endpoint."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from grpc import StatusCode

from shardline_protos import BEAT_SECONDS
from shardline_protos import wire_pb2 as wire
from shardline_router.cluster.endpoint import ShardEndpoint
from shardline_router.cluster.group import Member
from shardline_router.cluster.membership import Closed, Membership, Opened, Send
from shardline_router.errors import RequestError
from shardline_router.model import ServedModel
from shardline_router.request import Request
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.scheduler import Output
from shardline_router.scheduling.sequence import Sequence
from shardline_router.settings import RouterSettings
from shardline_router.stream import Stream
from shardline_router.tracing import StepSpans


class Engine:
    def __init__(self, model: ServedModel, endpoint: ShardEndpoint, settings: RouterSettings):
        self.model = model
        welcome = wire.Welcome(model=model.spec, shard_timeout=settings.shard_timeout)
        self.membership = Membership(welcome, forget_after=settings.recovery_timeout)
        self.dispatcher = Dispatcher(settings.recovery_timeout)
        self.draining = False
        self.open_streams = 0  # from their arrival until their clients have read the end
        self.cancelled = 0
        self.changed = asyncio.Event()  # set each beat, and whenever `serving` may have flipped
        self._endpoint = endpoint
        self._max_waiting = settings.max_waiting
        self._max_unread_bytes = settings.max_unread_bytes
        self._streams: dict[Sequence, Stream] = {}
        self._spans = StepSpans(settings.trace_steps)

    @property
    def serving(self) -> bool:
        return bool(self.dispatcher.schedulers) and not self.draining

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Holds a request's place in the queue while it is tokenized, if there is one to have."""
        self._check_room()
        self.open_streams += 1
        try:
            yield
        finally:
            self.open_streams -= 1

    def _check_room(self) -> None:
        if self.draining:
            raise RequestError("the router is draining", StatusCode.UNAVAILABLE)
        # A stream that has ended but is unread counts too: it still holds its output.
        if (waiting := self.open_streams - self.dispatcher.running) >= self._max_waiting:
            raise RequestError(
                f"{waiting:,} requests are waiting; the limit is {self._max_waiting:,} "
                "(--max-waiting)",
                StatusCode.RESOURCE_EXHAUSTED,
            )

    @contextmanager
    def generate(self, request: Request) -> Iterator[Stream]:
        """Runs a request. Leaving the block, for whatever reason, frees all that it holds."""
        self._check_room()
        stream = Stream(request, self.model.tokenizer, self._max_unread_bytes)
        self.open_streams += 1
        try:
            if not stream.finished:
                self._streams[stream.sequence] = stream
                self.dispatcher.add(stream.sequence)
                self._act()
            yield stream
        finally:
            self.open_streams -= 1
            self.cancelled += not stream.finished
            self._drop(stream.sequence)
            self._act()

    def drain(self) -> None:
        self.draining = self.membership.keep_leavers = True
        self.changed.set()

    def fail_all(self, error: RequestError) -> None:
        for sequence in list(self._streams):
            self._drop(sequence, error)

    async def run(self) -> None:
        await asyncio.gather(self._listen(), self._beat())

    async def _listen(self) -> None:
        while True:
            connection, message = await self._endpoint.receive()
            outputs: list[Output] = []
            if message.HasField("report"):
                self.membership.hear(connection, message.epoch, message.report)
            elif member := self.membership.member(connection, message.epoch):
                if message.HasField("result"):
                    outputs = self._apply(member, message.result)
                elif message.HasField("entry"):
                    self.membership.broadcast(member.group, wire.ToShard(entry=message.entry))
            self._act()
            self._deliver(outputs)  # last, so that the shards never wait for clients

    async def _beat(self) -> None:
        while True:
            self.membership.beat()
            self.dispatcher.beat()
            self._act()
            self.changed.set()
            await asyncio.sleep(BEAT_SECONDS)

    def _apply(self, member: Member, result: wire.StepResult) -> list[Output]:
        scheduler = self.dispatcher.schedulers.get(member.group.name)
        if not (scheduler and scheduler.expects(result)):
            self.membership.lose(member.connection, "sent a result that fits no step")
            return []
        member.group.steps += 1
        member.group.failed_epochs = 0
        self._spans.end(member.group.name, result.number)
        return self.dispatcher.apply(member.group.name, result)

    def _act(self) -> None:
        """Carries out decisions and plans steps, until neither leads to more."""
        decisions = self.membership.decisions
        while decisions or self._plan():
            match decisions.popleft():
                case Send(connections, message):
                    payload = message.SerializeToString()
                    for connection in connections:
                        if not self._endpoint.send(connection, payload):
                            self.membership.lose(connection)
                case Opened(group, capacity):
                    self.dispatcher.open(group, capacity)
                    self.changed.set()
                case Closed(group, crashed):
                    self.dispatcher.close(group, crashed)
                    self._spans.abandon(group)
                    self.changed.set()
        while self.dispatcher.failures:
            self._drop(*self.dispatcher.failures.pop())

    def _plan(self) -> bool:
        for name, scheduler in self.dispatcher.schedulers.items():
            while step := scheduler.plan():
                requests = (self._streams[row.sequence].span for row in step.rows)
                message = step.encode(self._spans.start(name, step.number, requests))
                self.membership.broadcast(self.membership.groups[name], wire.ToShard(step=message))
        return bool(self.membership.decisions)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if (stream := self._streams.get(output.sequence)) is None:
                continue
            stream.push(output)
            if stream.finished:
                self._drop(output.sequence)

    def _drop(self, sequence: Sequence, error: RequestError | None = None) -> None:
        self.dispatcher.remove(sequence)
        if (stream := self._streams.pop(sequence, None)) and error:
            stream.fail(error)
