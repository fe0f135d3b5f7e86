"""Keeps a proxy that the environment names from being used to reach this machine.

gRPC, httpx and requests all send even 127.0.0.1 to the proxy, where it means the proxy's own host.
"""

import ipaddress
import os
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

_SOCKETS = "unix:", "unix-abstract:", "vsock:"
_RESOLVER = re.compile(r"(dns:(//[^/]*/)?|ipv[46]:/*)")  # that may begin a gRPC target


def is_local(address: str) -> bool:
    """Of a URL, a host with or without a port, or any other target that gRPC takes."""
    if address.startswith(_SOCKETS):
        return True
    if resolver := _RESOLVER.match(address):
        return all(map(is_local, address[resolver.end() :].split(",")))
    host = _host(address).removesuffix(".")
    try:
        number = ipaddress.ip_address(host)
    except ValueError:
        return host.rpartition(".")[2] == "localhost"
    number = getattr(number, "ipv4_mapped", None) or number
    return number.is_loopback or number.is_unspecified  # A server on 0.0.0.0 is dialled by that.


def exemptions(urls: Iterable[str]) -> dict[str, str]:
    """The variables that exempt those which are local, for a library that cannot be told."""
    hosts = [_host(url) for url in urls if is_local(url)]
    # Libraries read only the first of these that is set, so what is there must be carried over.
    listed = {"no_proxy": os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")}
    listed |= {name: os.environ[name] for name in os.environ.keys() & {"no_grpc_proxy"}}
    return {
        name: ",".join(dict.fromkeys(filter(None, [*given.split(","), *hosts])))
        for name, given in listed.items()
        if hosts and given != "*"
    }


def _host(address: str) -> str:
    try:
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    except ValueError:  # Whoever dials it will say what is wrong.
        return ""
