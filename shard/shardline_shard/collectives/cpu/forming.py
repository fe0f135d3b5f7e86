"""Picks a group's collective. All ranks reach the same choice."""

import socket
from urllib.parse import urlsplit

from torch import Tensor

from shardline_shard.collectives.cpu.gloo import Gloo
from shardline_shard.collectives.cpu.links import GlooLink, form_shared_link
from shardline_shard.collectives.cpu.shared_memory import form_shared_memory
from shardline_shard.collectives.interface import Alone, Collective
from shardline_shard.collectives.pipeline import Link
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.settings import ShardSettings


def form_collective(epoch: Epoch, settings: ShardSettings, can_share_memory: bool) -> Collective:
    if epoch.size == 1:
        return Alone()
    wanted = can_share_memory and not settings.disable_custom_all_reduce
    shared = form_shared_memory(epoch, wanted)
    return shared or Gloo(epoch, _own_address(settings))


def form_link(pair: Epoch, settings: ShardSettings, like: Tensor, in_flight: int) -> Link:
    if shared := form_shared_link(pair, not settings.disable_custom_all_reduce, like, in_flight):
        return shared
    return GlooLink(pair, _own_address(settings), like, in_flight)


def _own_address(settings: ShardSettings) -> str:
    """Unless it is given, this host's address on its route to the router, in either family."""
    if settings.advertise_host:
        return settings.advertise_host.strip("[]")
    url = urlsplit(settings.router)
    failure = None
    for host in [url.hostname] if url.scheme == "tcp" else ["127.0.0.1", "::1"]:
        try:
            return _towards(host, url.port or 1)
        except OSError as error:
            failure = error
    raise ConnectionError(f"found no route to {settings.router}; set --advertise-host: {failure}")


def _towards(host: str | None, port: int) -> str:
    # The resolver sorts last the addresses that there is no route to.
    family, *_, address = socket.getaddrinfo(host, port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # sends nothing
        return str(probe.getsockname()[0])
