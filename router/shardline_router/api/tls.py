"""Reads certificates and keys, so that a bad file is named now rather than in every handshake."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import grpc

from shardline_router.errors import StartError
from shardline_router.settings import RouterSettings


@dataclass(frozen=True)
class ServerTls:
    for_grpc: grpc.ServerCredentials
    for_http: ssl.SSLContext


def load_server_tls(settings: RouterSettings) -> ServerTls | None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    identity = read_identity(
        settings.tls_cert, "--tls-cert", settings.tls_key, "--tls-key", context
    )
    if identity is None:
        if settings.tls_client_ca:
            raise StartError("--tls-client-ca needs --tls-cert and --tls-key")
        return None
    authorities = None
    if settings.tls_client_ca:
        authorities = read_certificates(settings.tls_client_ca, "--tls-client-ca")
        context.load_verify_locations(settings.tls_client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    credentials = grpc.ssl_server_credentials([identity], authorities, bool(authorities))
    return ServerTls(credentials, context)


def read_certificates(path: Path, flag: str) -> bytes:
    pem = _read(path, flag)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise StartError(f"{path} ({flag}) is not a PEM certificate") from None
    return pem


def read_identity(
    cert: Path | None, cert_flag: str, key: Path | None, key_flag: str, into: ssl.SSLContext
) -> tuple[bytes, bytes] | None:
    """The key and its certificate chain, which are also loaded `into` a context."""
    if not (cert and key):
        if cert or key:
            raise StartError(f"{cert_flag} and {key_flag} go together; give both")
        return None
    chain, private = read_certificates(cert, cert_flag), _read(key, key_flag)

    def refuse_to_prompt() -> NoReturn:
        raise StartError(f"{key} ({key_flag}) is encrypted; give a key with no passphrase")

    try:
        into.load_cert_chain(cert, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason == "EE_KEY_TOO_SMALL":
            raise StartError(f"{cert} ({cert_flag}) has too short a key to be safe") from None
        raise StartError(
            f"{key} ({key_flag}) is not the PEM private key of {cert} ({cert_flag})"
        ) from None
    return private, chain


def _read(path: Path, flag: str) -> bytes:
    if "-----BEGIN" in str(path):  # The error below would print it.
        raise StartError(f"{flag} takes the path of a file, not its contents")
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartError(f"cannot read {path} ({flag}): {error.strerror}") from None
