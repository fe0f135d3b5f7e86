"""Two routers and their shards behind HAProxy, disturbed under load. test_mesh.py starts it.

client --TLS--> proxy --> router-a <-- groups a1, then a2, by the router's name
                      --> router-b <-- proxy, as opaque TCP <-- group b1, on two hosts

Group a3 is a pipeline, with a stage on each of two hosts.
"""

import os
import shutil
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import trustme

from shardline import Client
from tests.mesh.hosts import Network
from tests.rig.checkpoints import edit_weights, save_llama
from tests.rig.faults import Load, frozen, outcome
from tests.rig.processes import Process, Router, is_serving, run, wait_for


class Mesh(ExitStack):
    def __init__(self):
        super().__init__()
        self._network = Network()
        self.model = save_llama(Path("/run/model"))
        authority = trustme.CA()
        authority.cert_pem.write_to_path("/run/ca.pem")
        authority.issue_cert("proxy").private_key_and_cert_chain_pem.write_to_path("/run/proxy.pem")
        self._proxy_host, self._proxy = self._network.host("proxy"), None

    def start_proxy(self):
        """Takes over from the last, which sends its clients a GOAWAY."""
        flags = ["-f", Path(__file__).with_name("haproxy.cfg")]
        flags += ["-sf", self._proxy.pid] if self._proxy else []
        command = [*self._proxy_host.enter, "haproxy"]
        self._proxy = self.enter_context(Process(*flags, command=command))

    def client(self):
        access = {"tls_ca": "/run/ca.pem", "tls_server_name": "proxy"}
        return self.enter_context(Client(f"{self._proxy_host.address}:443", **access))

    def router(self, name):
        host = self._network.host(name)
        flags = ["--host", host.address, "--port", 50051, "--http-port", 8000]
        flags += ["--shard-endpoint", f"tcp://{host.address}:5560", "--shard-timeout", 3]
        router = self.enter_context(
            Router(self.model, *flags, "--allow-runtime-updates", command=host.shardline)
        )
        router.host = host
        return router

    def shards(self, group, router, ranks=2, node=0, stages=1):
        host = self._network.host(f"{group}-{node}")
        flags = ["--router", f"tcp://{router}:5560", "--group", group, "--tp", 2]
        flags += ["--local-ranks", ranks, "--node", node, "-pp", stages]
        flags += ["--host", host.address, "--health-port", 9000]
        process = self.enter_context(Process("shard", *flags, command=host.shardline))
        process.health = f"{host.address}:9000"
        return process


def say(news, began=time.monotonic()):  # noqa: B008
    print(f"{time.monotonic() - began:5.1f} s  {news}", flush=True)


def pids(router, group):
    return {shard.rank: shard.pid for shard in router.wait_until_ready(group).shards}


def wait_for_work(router, group):
    steps = router.wait_until_ready(group).steps
    wait_for(lambda: router.groups()[group].steps > steps, f"group {group} to be given work")


def replace_router(mesh, load, router, name, group, silently):
    ranks = pids(router, group)
    with frozen(ranks[0]):  # so that there are streams to cut
        streams = wait_for(lambda: (now := router.client.status()).running + now.waiting)
        if silently:
            router.host.unplug()
        router.popen.kill()
    load.wait_for_progress()
    successor = mesh.router(name)
    mesh.start_proxy()
    wait_for_work(successor, group)
    assert pids(successor, group) == ranks
    say(
        f"{'unplugged' if silently else 'killed'} {name} under {streams} stream(s); {group} found "
        f"it again, moved from {router.host.address} to {successor.host.address}"
    )
    return successor


def reload(router, folder):
    done = run("reload", folder, "--address", router.address)
    assert done.returncode == 0, done.stderr
    groups = [group for group in router.groups().values() if group.shards]
    assert {group.weights.source for group in groups} == {str(folder)}
    return len(groups)


os.environ["SHARDLINE_SHARD_SECRET"] = "between the hosts of a mesh"
with Mesh() as mesh:
    mesh.start_proxy()
    a1 = mesh.shards("a1", "router-a")
    b1 = [mesh.shards("b1", "proxy", ranks=1, node=node) for node in (0, 1)]
    for host in (a1, *b1):
        host.expect("no router answers")
        assert is_serving(host.health, "liveness")
        assert not is_serving(host.health)
    say("the shards are up, and their routers' names do not resolve")

    a, b = mesh.router("router-a"), mesh.router("router-b")
    mesh.start_proxy()
    wait_for(lambda: all(is_serving(host.health) for host in (a1, *b1)), "the groups to serve")
    say("a1 reached router-a by name, and b1 reached router-b through the proxy")

    with Load(mesh.client(), streams=6) as load:
        wait_for_work(a, "a1")
        wait_for_work(b, "b1")
        say("6 streams run over TLS, on both routers")

        a2 = mesh.shards("a2", "router-a")
        wait_for_work(a, "a2")
        say("added group a2")

        assert a1.stop() == 0
        load.wait_for_progress()
        say("removed group a1")

        before = pids(b, "b1")
        os.kill(before[1], signal.SIGKILL)
        wait_for(lambda: pids(b, "b1")[1] != before[1], "rank 1 to be replaced")
        wait_for_work(b, "b1")
        assert pids(b, "b1")[0] == before[0]
        say("killed rank 1 of b1; its host restarted it")

        a3 = [mesh.shards("a3", "router-a", node=node, stages=2) for node in (0, 1)]
        wait_for_work(a, "a3")
        assert [shard.link for shard in a.groups()["a3"].shards] == ["", "", "gloo", "gloo"]
        for rank in 0, 3:
            before = pids(a, "a3")
            os.kill(before[rank], signal.SIGKILL)
            wait_for(lambda: pids(a, "a3")[rank] != before[rank], "a replacement")  # noqa: B023
            wait_for_work(a, "a3")
        say("added group a3, and killed a rank of each of its two stages")

        a = replace_router(mesh, load, a, "router-a", "a2", silently=False)
        b = replace_router(mesh, load, b, "router-b", "b1", silently=True)
        load.wait_for_progress()

        # The same numbers in other files, so that every stream can still be checked.
        copy = shutil.copytree(mesh.model, Path("/run/copy"))
        wait_for_work(a, "a3")
        say(f"reloaded {reload(a, copy) + reload(b, copy)} groups, one at a time")
        load.wait_for_progress()

    def answer():
        return outcome(a.client.generate([1, 2, 3], seed=1, max_tokens=20, ignore_eos=True))

    before, retrained = answer(), shutil.copytree(copy, Path("/run/retrained"))
    edit_weights(retrained, lambda tensors: tensors["lm_head.weight"].neg_())
    reload(a, retrained)
    assert answer() != before
    say("reloaded router-a with other weights, and its answers changed")
    assert [process.stop() for process in (a2, *a3, *b1, a, b)] == [0] * 7
    say(f"{load.completed} streams, none failed, all equal to their undisturbed runs")
