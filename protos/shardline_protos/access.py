"""Who may use the shard endpoint. The router and its shards must work this out alike."""

import hashlib
import ipaddress
from dataclasses import dataclass, field
from typing import Annotated, Self

import zmq
from pydantic import AfterValidator, Field, SecretStr
from zmq.utils import z85


def _trimmed(secret: SecretStr) -> SecretStr:
    # A secret made from a file, as Kubernetes' often are, ends in a newline.
    if not (text := secret.get_secret_value().strip()):
        raise ValueError("it is empty")
    return SecretStr(text)


Secret = Annotated[SecretStr, AfterValidator(_trimmed)]

ShardSecret = Annotated[
    Secret | None,
    Field(
        description="A secret that the router and its shards share. It authenticates both ends of "
        "the shard endpoint and encrypts it. Required off loopback."
    ),
]
MeshProtected = Annotated[
    bool,
    Field(
        description="A service mesh protects the shard endpoint, so it needs no --shard-secret "
        "off loopback."
    ),
]
TrustRemoteCode = Annotated[
    bool,
    Field(
        description="Run a repository's own code: its config and tokenizer in the router, and in "
        "the shards a model that transformers lacks."
    ),
]


@dataclass(frozen=True)
class KeyPair:
    """ZeroMQ CURVE keys, in Z85. The public one is as confidential as the secret it came from."""

    public: bytes = field(repr=False)
    secret: bytes = field(repr=False)

    @classmethod
    def of(cls, seed: bytes) -> Self:
        secret = z85.encode(seed)
        return cls(zmq.curve_public(secret), secret)


def derive_keys(secret: SecretStr) -> tuple[KeyPair, KeyPair]:
    """The router's keys, and those of every shard."""
    # A recorded handshake lets guesses be tested offline, so each is made to cost.
    seed = hashlib.scrypt(
        secret.get_secret_value().encode(), salt=b"shardline/curve/1", n=1 << 14, r=8, p=1, dklen=64
    )
    return KeyPair.of(seed[:32]), KeyPair.of(seed[32:])


def exposure(endpoint: str, flag: str) -> str | None:
    """Why an endpoint may not go unprotected, or None if it stays on this machine."""
    transport, _, address = endpoint.partition("://")
    if not address or transport in ("ipc", "inproc") or _is_loopback(address.rsplit(":", 1)[0]):
        return None
    return (
        f"{endpoint} ({flag}) is not on loopback; give the router and its shards one "
        "--shard-secret, or pass --mesh-protected if a service mesh protects it"
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host in ("localhost", "lo")  # What any other name resolves to can change.
