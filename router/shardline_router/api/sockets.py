"""Binding a port, with an error that names the flag to change."""

import errno
import os
import socket

from shardline_router.errors import StartError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return _bind(host, port)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartError(
            f"cannot listen on {join_address(host, port)} (--host, {flag}): {cause}"
        ) from None


def _bind(host: str, port: int) -> socket.socket:
    """`::` is every address, as it is to gRPC. A name is the first of its addresses here."""
    if host == "::":
        if socket.has_dualstack_ipv6():
            return socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)
        host = "0.0.0.0"
    *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, address in others:
        try:
            return socket.create_server(address, family=family)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    family, *_, address = last
    return socket.create_server(address, family=family)
