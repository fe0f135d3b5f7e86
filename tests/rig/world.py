"""Membership, and shards that do as they are told."""

from shardline_protos import PROTOCOL_VERSION
from shardline_protos import wire_pb2 as wire
from shardline_router.cluster.membership import Membership, Send
from tests.rig.simulation import capacity

MODEL = wire.Model(source="acme/model", revision="abc")
TIMEOUT = 1


class World:
    def __init__(self, shrink_after=0, timeout=TIMEOUT):
        welcome = wire.Welcome(model=MODEL, shard_timeout=timeout)
        self.membership = Membership(welcome, 100, shrink_after)
        self.shards, self.epochs, self.refusals, self.events = {}, {}, {}, []
        self.connections, self.ranks, self.welcomes = 0, {}, {}

    def start(self, rank, **fields):
        self.connections += 1
        given = {"protocol": PROTOCOL_VERSION, "group": "g", "tp": 2, "capacity": capacity()}
        given["weights"] = ["w"]
        connection = b"%d" % self.connections
        self.shards[connection] = wire.Report(
            instance=self.connections, rank=rank, **given | fields
        )
        return connection

    def report(self, connection):
        report = wire.Report()
        report.CopyFrom(self.shards[connection])
        report.all_reduce = "shm" if connection in self.epochs else ""
        self.membership.hear(connection, self.epochs.get(connection, wire.Epoch()), report)
        self.deliver()

    def heartbeat(self, times=1, silent=(), busy=()):
        for _ in range(times):
            for connection in [c for c in self.shards if c not in silent]:
                self.report(connection)
            self.membership.heartbeat(busy)
            self.deliver()

    def deliver(self):
        while self.membership.decisions:
            decision = self.membership.decisions.popleft()
            if not isinstance(decision, Send):
                self.events.append(decision)
                continue
            connection = decision.connection
            if connection not in self.shards:
                self.membership.lose(connection)
            elif decision.message.HasField("welcome"):
                self.welcomes[connection] = decision.message.welcome
            elif decision.message.HasField("form"):
                self.epochs[connection] = decision.message.epoch
                self.ranks[connection] = decision.message.form.rank
            elif decision.message.HasField("shutdown"):
                self.refusals[connection] = decision.message.shutdown.reason
                del self.shards[connection]
