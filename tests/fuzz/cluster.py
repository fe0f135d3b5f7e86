"""A router's engine, whose endpoint is a sound group of shards and one that sends junk."""

import asyncio
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import replace

from google.protobuf.message import DecodeError
from prometheus_client import generate_latest

from shardline_protos import PROTOCOL_VERSION
from shardline_protos import wire_pb2 as wire
from shardline_router.engine import Engine
from shardline_router.monitoring.calls import Call
from shardline_router.settings import RouterSettings
from shardline_router.speculation.config import SpeculativeConfig
from shardline_router.status import status_of
from tests.fuzz.mutator import Mutator
from tests.rig.simulation import (
    TIMING,
    SimulatedGroup,
    capacity,
    expected_tokens,
    having_measured,
    sequence,
)

VOCABULARY = 256  # The simulation takes tokens for bytes.


class Shard:
    """It follows the protocol. In the sound group it also computes tokens from its pages."""

    def __init__(self, group, rank=0, stages=1):
        self.inbox, self._epoch, self._simulation = deque(), None, SimulatedGroup()
        self.report = wire.Report(
            protocol=PROTOCOL_VERSION,
            instance=rank,
            group=group,
            rank=rank,
            tp=1,
            stages=stages,
            capacity=capacity(stages=stages * (stages > 1)),
            partition=wire.Rank(index=rank, size=stages, stages=stages),
            weights=["w"],
            model=wire.Model(files=[wire.WeightFile(name="w")]),
        )

    def messages(self):
        """Its answers to all that has come, and a report."""
        for message in [self.inbox.popleft() for _ in range(len(self.inbox))]:
            if message.HasField("form"):
                self._epoch, self.report.all_reduce = message.epoch, "shm"
            elif message.HasField("step") and self.report.rank == self.report.stages - 1:
                yield from self._answer(message.step)
        yield wire.ToRouter(epoch=self._epoch, report=self.report)

    def _answer(self, step):
        if step.drafting.reported:
            drafts = wire.Drafts(number=step.number, token_ids=[1] * sum(step.drafting.depths))
            yield wire.ToRouter(epoch=self._epoch, drafts=drafts)
        result = wire.StepResult(
            number=step.number, counts=step.draws, token_ids=[1] * sum(step.draws), timing=TIMING
        )
        is_sound = self.report.group == "sound"
        yield wire.ToRouter(
            epoch=self._epoch, result=self._simulation.run(step) if is_sound else result
        )


class Cluster:
    def __init__(self, model, stages, spoil):
        """`spoil` is given each message of the odd group, and returns the bytes to send."""
        drafter = SpeculativeConfig(method="draft_model", model="m", num_speculative_tokens=2)
        model = replace(model, vocab_size=VOCABULARY, speculation=drafter)
        self.engine = Engine(model, self, RouterSettings(model="m"))
        self.shards, self.refusals = {b"sound": Shard("sound")}, []
        self._stages, self._spoil = stages, spoil

    def run(self, turns):
        """Fails if the router does, or if the sound group or any of its streams is disturbed."""
        self._turns = turns
        with ExitStack() as self._streams:
            asyncio.run(self.engine._listen())

    def send(self, connection, payload):
        if shard := self.shards.get(connection):
            shard.inbox.append(message := wire.ToShard.FromString(payload))
            if message.HasField("shutdown"):
                self.refusals.append(message.shutdown.reason)
        return bool(shard)

    async def messages(self):
        for _ in range(2):
            for message in self._turn():
                yield message
        bystander = self._generate([9], 20)
        self.shards |= {b"%d" % n: Shard("odd", n, self._stages) for n in range(self._stages)}
        streams = []
        for turn in range(self._turns):
            for message in self._turn():
                yield message
            if turn == 1 and (scheduler := self.engine.dispatcher.schedulers.get("odd")):
                having_measured(scheduler)
            if turn in (1, 2):
                streams.append(self._generate([turn] * 20, 12))
            self._heartbeat()
        generate_latest(self.engine.monitor.metrics.registry)

        self.shards = {b"sound": self.shards[b"sound"]}
        for _ in range(100):
            self._heartbeat()
            if all(stream.finished for stream in [bystander, *streams]):
                break
            for message in self._turn():
                yield message
        assert all(stream.finished for stream in streams)
        assert bystander.sequence.tokens == expected_tokens(bystander.sequence.request, 4096)
        assert self.engine.membership.groups["sound"].epoch.number == 1

    def _turn(self):
        sent = []
        for connection, shard in self.shards.items():
            for message in shard.messages():
                data = (
                    message.SerializeToString() if connection == b"sound" else self._spoil(message)
                )
                with suppress(DecodeError):  # as the endpoint does
                    sent.append((connection, wire.ToRouter.FromString(data)))
        return sent

    def _generate(self, prompt, tokens):
        request = sequence(prompt, tokens).request
        return self._streams.enter_context(self.engine.generate(request, Call({}, False)))

    def _heartbeat(self):
        """Just one, where the engine would sleep and go on."""
        beating = self.engine._heartbeat()
        beating.send(None)
        beating.close()
        status_of(self.engine)


def any_junk(dice, kinds):
    """The stages of the odd group, and what it does to its messages of these kinds."""
    return dice.choice([1, 2]), dice.choice(kinds), dice.choice([0.2, 1]), dice.getrandbits(32)


def check_junk(model, stages, kind, chance, seed):
    """A shard that always lies tells the same lie each time."""
    dice = Mutator(seed)

    def spoil(message):
        lie = Mutator(seed) if chance == 1 else dice
        if kind == "bytes" and lie.random() < chance:
            return lie.overwrite(message.SerializeToString())
        body = "report" if kind == "capacity" else kind
        if (kind == "any" or message.WhichOneof("body") == body) and lie.random() < chance:
            part = message if kind == "any" else getattr(message, body)
            for _ in lie.few():
                lie.message(part.capacity if kind == "capacity" else part)
        return message.SerializeToString()

    Cluster(model, stages, spoil).run(turns=8)
