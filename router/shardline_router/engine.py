"""The thin loop that connects streams, schedulers and membership to the shard endpoint."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from grpc import StatusCode

from shardline_protos import HEARTBEAT_SECONDS
from shardline_protos import wire_pb2 as wire
from shardline_router.adapters import LiveAdapter
from shardline_router.cluster.checks import drafts_fit, is_measured, result_fits
from shardline_router.cluster.endpoint import ShardEndpoint
from shardline_router.cluster.group import Group, Member
from shardline_router.cluster.membership import Closed, Membership, Opened, Send
from shardline_router.cluster.relay import Relay
from shardline_router.errors import RequestError
from shardline_router.footprint import Footprints
from shardline_router.masker import Masker
from shardline_router.memory import MemoryBudget, current_claim
from shardline_router.model import ServedModel
from shardline_router.monitoring.calls import Call
from shardline_router.monitoring.metrics import Metrics
from shardline_router.monitoring.monitor import Monitor
from shardline_router.pacer import Pacer
from shardline_router.request import Request
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.scheduler import NO_TOKEN, Output, Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.settings import RouterSettings
from shardline_router.speculation.methods import method_of
from shardline_router.stream import Stream

_MASK_PATIENCE = 0.1  # seconds for which a step waits for a mask, before it goes on without


class Engine:
    def __init__(self, model: ServedModel, endpoint: ShardEndpoint, settings: RouterSettings):
        self.model = model
        welcome = wire.Welcome(
            model=model.spec,
            shard_timeout=settings.shard_timeout,
            shrink_patience=settings.shrink_patience,
        )
        self.membership = Membership(welcome, settings.recovery_timeout, settings.shrink_after)
        adapters = len(model.spec.adapters), model.spec.adapter_slots
        self.dispatcher = Dispatcher(settings.recovery_timeout, *adapters)
        metrics = Metrics(model, self.membership, self.dispatcher)
        self.monitor = Monitor(model, metrics, settings)
        self.memory = MemoryBudget(settings.request_memory_bytes)
        self.draining = self.reloading = False
        self.trials: list[LiveAdapter] = []  # that some group must load before they get a name
        self.open_streams = 0  # from their arrival until their clients have read the end
        self.changed = asyncio.Event()  # at each heartbeat, and when `serving` may have flipped
        self._endpoint, self._pacer, self._relay = endpoint, Pacer(), Relay()
        self._masker, self._method = Masker(self._take_masks), method_of(model.speculation)
        self._mask_deadlines: dict[str, asyncio.TimerHandle] = {}  # by group
        self._max_waiting = settings.max_waiting
        self._max_unread_bytes = settings.max_unread_bytes
        self._streams: dict[Sequence, Stream] = {}
        self._calls: dict[Sequence, Call] = {}
        self._footprints = Footprints(self.memory)

    @property
    def serving(self) -> bool:
        """Requests wait out a reload, so a load balancer should go on sending them."""
        return bool(self.dispatcher.schedulers or self.dispatcher.reloading) and not self.draining

    @property
    def health(self) -> str:
        return "ok" if self.serving else "draining" if self.draining else "no group is ready"

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Holds a request's place in the queue while it is tokenized, if there is one to have."""
        self._check_room()
        self.open_streams += 1
        try:
            yield
        finally:
            self.open_streams -= 1
            current_claim().until_queued.close()

    def _check_room(self, choices: int = 1) -> None:
        """A call with more choices than may wait is let in when nothing else is waiting."""
        if self.draining:
            raise RequestError("the router is draining", StatusCode.UNAVAILABLE)
        # A stream that has ended but is unread counts too: it still holds its output.
        waiting = self.open_streams - self.dispatcher.running
        if waiting > 0 and waiting + choices > self._max_waiting:
            more = f", and this one has {choices:,} choices" if choices > 1 else ""
            raise RequestError(
                f"{waiting:,} requests are waiting{more}; the limit is {self._max_waiting:,} "
                "(--max-waiting)",
                StatusCode.RESOURCE_EXHAUSTED,
            )

    def stream_for(self, request: Request) -> Stream:
        """It reads all the output that the request resumes from. Any thread may call it."""
        return Stream(request, self.model.tokenizer, self._max_unread_bytes)

    @contextmanager
    def generate(
        self, request: Request, call: Call, made: Stream | None = None
    ) -> Iterator[Stream]:
        """`made` is the request's stream, if it was made ahead."""
        self._admit([request])
        with self._run(made or self.stream_for(request), call) as stream:
            yield stream

    @contextmanager
    def generate_all(self, requests: list[Request], call: Call) -> Iterator[list[Stream]]:
        """Runs a call's choices. Leaving the block, for whatever reason, frees all they hold."""
        self._admit(requests)
        with ExitStack() as running:
            streams = map(self.stream_for, requests)
            yield [running.enter_context(self._run(stream, call)) for stream in streams]

    def _admit(self, requests: list[Request]) -> None:
        self._check_room(len(requests))
        self._footprints.admit(requests)

    @contextmanager
    def _run(self, stream: Stream, call: Call) -> Iterator[Stream]:
        request = stream.sequence.request
        self.open_streams += 1
        self._streams[stream.sequence], self._calls[stream.sequence] = stream, call
        call.streams.append(stream)
        try:
            if not stream.finished:
                stream.sequence.drafter = self._method(request) if self._method else None
                self._masker.add(stream.sequence)
                self.dispatcher.add(stream.sequence)
                self.act()
            with self._footprints.following(stream):
                yield stream
        finally:
            self.open_streams -= 1
            self._drop(stream.sequence)
            self.act()

    def drain(self) -> None:
        self.draining = self.membership.keep_leavers = True
        self.changed.set()

    def fail_all(self, error: RequestError) -> None:
        for sequence in list(self._streams):
            self._drop(sequence, error)

    async def run(self) -> None:
        try:
            await asyncio.gather(self._listen(), self._heartbeat())
        finally:
            self.monitor.recoveries.give_up()

    async def _listen(self) -> None:
        async for connection, message in self._endpoint.messages():
            outputs: list[Output] = []
            if message.HasField("report"):
                self.membership.hear(connection, message.epoch, message.report)
            elif member := self.membership.member(connection, message.epoch):
                if message.HasField("result"):
                    outputs = self._apply(member, message.result)
                elif message.HasField("drafts"):
                    self._take_drafts(member, message.drafts)
                elif message.HasField("entry"):
                    entry = wire.ToShard(entry=message.entry)
                    self._tell(member.group, member.group.connections, entry)
                elif message.HasField("timeline"):
                    self.monitor.timeline.relay(member, message.timeline.intervals)
            self.act()
            self._deliver(outputs)  # last, so that the shards never wait for clients

    async def _heartbeat(self) -> None:
        while True:
            schedulers = self.dispatcher.schedulers
            self.membership.heartbeat(busy=[name for name, s in schedulers.items() if s.in_flight])
            self.dispatcher.heartbeat()
            for failure in self._footprints.measure():
                self._drop(*failure)
            self.monitor.recoveries.give_up(but=self.membership.groups)
            self.act()
            self.changed.set()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _apply(self, member: Member, result: wire.StepResult) -> list[Output]:
        scheduler = self.dispatcher.schedulers.get(member.group.name)
        if not (scheduler and result_fits(result, scheduler, self.model.vocab_size)):
            self.membership.lose(member.connection, "sent a result that fits no step")
            return []
        if not is_measured(result.timing):  # A bad clock is no reason to lose good tokens.
            result.ClearField("timing")
        member.group.step_returned()
        self.monitor.steps.returned(member.group.name, scheduler.in_flight[0], result)
        outputs = self.dispatcher.apply(member.group.name, result)
        self._masker.advance(
            sequence
            for sequence, each in {output.sequence: output for output in outputs}.items()
            if not each.finish_reason and each.token_id != NO_TOKEN
        )
        return outputs

    def _take_drafts(self, member: Member, drafts: wire.Drafts) -> None:
        scheduler = self.dispatcher.schedulers.get(member.group.name)
        if not (scheduler and drafts_fit(drafts, scheduler, self.model.vocab_size)):
            self.membership.lose(member.connection, "sent drafts that fit no step")
            return
        scheduler.take_drafts(drafts)
        if delivery := self._relay.rest(member.group):
            self._tell(member.group, *delivery)

    def act(self) -> None:
        """Carries out decisions and plans steps, until neither leads to more."""
        decisions = self.membership.decisions
        while decisions or self._plan():
            match decisions.popleft():
                case Send(connection, message):
                    self._send([connection], message)
                case Opened(group, capacity, weights, kept_pages, kept_swap, checkpoint):
                    self.monitor.recoveries.end(group)
                    self.dispatcher.open(
                        group, capacity, weights, kept_pages, kept_swap, checkpoint
                    )
                    self.changed.set()
                case Closed() as closed:
                    self._close(closed)
                    self.changed.set()
        while self.dispatcher.failures:
            self._drop(*self.dispatcher.failures.pop())

    def _tell(self, group: Group, connections: list[bytes], message: wire.ToShard) -> None:
        message.epoch.CopyFrom(group.epoch)
        self._send(connections, message)

    def _send(self, connections: list[bytes], message: wire.ToShard) -> None:
        payload = message.SerializeToString()
        for connection in connections:
            if not self._endpoint.send(connection, payload):
                self.membership.lose(connection)

    def _close(self, closed: Closed) -> None:
        interrupted = (self._calls[s] for s in self.dispatcher.schedulers[closed.group].running)
        self.monitor.steps.abandon(closed.group)
        traceparent = self.monitor.recoveries.start(closed, interrupted)
        if group := self.membership.groups.get(closed.group):
            group.traceparent = traceparent
        self._clear_mask_deadline(closed.group)
        self._relay.forget(closed.group)
        self.dispatcher.close(closed.group, closed.crashed)

    def _plan(self) -> bool:
        """Sends each group its next steps. Returns whether that showed a shard to be gone."""
        for name, scheduler in self.dispatcher.schedulers.items():
            self._settle_adapters(self.membership.groups[name])
            self._send_masks(name, scheduler)
            while not self.membership.decisions and (step := scheduler.plan()):
                message = wire.ToShard(step=step.encode())
                calls = (self._calls[row.sequence] for row in step.rows)
                self.monitor.steps.start(name, message.step, calls)
                for row in step.rows if step.admissions else ():
                    self.monitor.scheduled(self._streams[row.sequence])
                group = self.membership.groups[name]
                self._tell(group, *self._relay.first(group, step, message))
                self.monitor.metrics.count_copies(step.copies)
                self._send_masks(name, scheduler)
            self.monitor.metrics.drain(scheduler)
        return bool(self.membership.decisions)

    def _settle_adapters(self, group: Group) -> None:
        residency = self.dispatcher.residencies[group.name]
        if not (group.ready and (residency.parked or self.trials or residency.is_closing)):
            return
        is_first = group.name == next(iter(self.dispatcher.schedulers))
        reports = [member.report for member in group.active]
        self.dispatcher.settle_adapters(group.name, reports, self.trials if is_first else [])
        if residency.changed:
            group.slots, residency.changed = residency.wanted(), False
            self.membership.ask(group)

    def _take_masks(self, overdue_group: str | None = None) -> None:
        """Never between a result and its delivery, or a dead end would cost the token before it."""
        for failure in self._masker.collect():
            self._drop(*failure)
        if overdue_group is not None:
            del self._mask_deadlines[overdue_group]
            self._send_masks(overdue_group, self.dispatcher.schedulers[overdue_group], overdue=True)
        self.act()

    def _send_masks(self, group: str, scheduler: Scheduler, overdue: bool = False) -> None:
        if not scheduler.owes_masks or self.membership.decisions:
            return
        if masks := scheduler.masks(overdue):
            self._clear_mask_deadline(group)
            ranks = self.membership.groups[group]
            self._tell(ranks, ranks.last_stage, wire.ToShard(masks=masks))
            return
        if drafts := scheduler.unmasked_drafts():
            self._masker.look_ahead(drafts)
        if group not in self._mask_deadlines and not scheduler.in_flight[0].awaits_drafts:
            self._mask_deadlines[group] = asyncio.get_running_loop().call_later(
                _MASK_PATIENCE, self._take_masks, group
            )

    def _clear_mask_deadline(self, group: str) -> None:
        if deadline := self._mask_deadlines.pop(group, None):
            deadline.cancel()

    def _deliver(self, outputs: list[Output]) -> None:
        delivered = 0  # A stop string may end a stream before the last of a step's tokens.
        for output in outputs:
            if (stream := self._streams.get(output.sequence)) is None:
                continue
            delivered += 1
            if not stream.times.first_token:
                self.monitor.first_token(stream, self._calls[output.sequence])
            stream.push(output)
            self._pacer.add(stream.wake)
            if stream.finished:
                self._drop(output.sequence)
        self.monitor.metrics.output_tokens.inc(delivered)
        self._pacer.release()

    def _drop(self, sequence: Sequence, error: RequestError | None = None) -> None:
        self.dispatcher.remove(sequence)
        self._masker.remove(sequence)
        if stream := self._streams.pop(sequence, None):
            if error:
                stream.fail(error)
            elif sequence.drafter:
                sequence.drafter.finish(sequence.tokens)
            self.monitor.ended(stream, self._calls.pop(sequence))
