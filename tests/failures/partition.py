"""Two hosts, and the cable between them pulled twice. Run it in a network namespace of its own."""

import os
import subprocess
import sys

from shardline_protos import inference_pb2 as api
from tests.rig.faults import Load
from tests.rig.processes import SHARDLINE, Process, Router, wait_for

NEAR, FAR = "10.77.0.1", "10.77.0.2"


def ip(arguments, on=()):
    subprocess.run([*on, "ip", *arguments.split()], check=True)


with Process("--net", "sh", "-c", "echo made; exec sleep 300", command=["unshare"]) as holder:
    holder.expect("made")
    far_host = ["nsenter", "--net", "--target", str(holder.pid)]
    ip(f"link add near type veth peer name far netns {holder.pid}")
    for device, address, host in (("near", NEAR, ()), ("far", FAR, far_host)):
        ip(f"address add {address}/24 dev {device}", host)
        ip(f"link set {device} up", host)
        ip("link set lo up", host)

    os.environ["SHARDLINE_SHARD_SECRET"] = "between two hosts"
    with Router(sys.argv[1], "--shard-endpoint", f"tcp://{NEAR}:0", "--shard-timeout", 2) as router:
        flags = ("shard", "--router", router.endpoint, "--group", "g0", "--tp", 2, "--rank")
        with Process(*flags, 0) as near, Process(*flags, 1, command=[*far_host, *SHARDLINE]) as far:
            assert {shard.all_reduce for shard in router.wait_until_ready().shards} == {"gloo"}
            with Load(router.client, streams=4) as load:
                for _ in range(2):
                    ip("link set far down", far_host)
                    wait_for(lambda: router.groups()["g0"].state == api.GROUP_STATE_RECOVERING)
                    ip("link set far up", far_host)
                    group = router.wait_until_ready()
                    assert [shard.pid for shard in group.shards] == [near.pid, far.pid]
                    load.wait_for_progress()
