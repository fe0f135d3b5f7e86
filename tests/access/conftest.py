"""One server with every lock on, shared by these tests, and what opens it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from shardline import Client
from tests.rig.processes import Server


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """Paths: an authority, a server and a client that it signed, and a stranger."""
    folder, ours, theirs = tmp_path_factory.mktemp("pem"), trustme.CA(), trustme.CA()
    blobs = {"ca": ours.cert_pem, "stranger_ca": theirs.cert_pem}
    for name, issued in {
        "server": ours.issue_cert("127.0.0.1", "shardline.test"),
        "client": ours.issue_cert("client.test"),
        "stranger": theirs.issue_cert("client.test"),
    }.items():
        blobs |= {name: issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return SimpleNamespace(**{name: folder / name for name in blobs})


@pytest.fixture(scope="session")
def secrets():
    return SimpleNamespace(api_key="sk-marmalade", shard_secret="quince-jelly")


@pytest.fixture(scope="session")
def access(pem, secrets):
    """The options of a client that gets in."""
    identity = {"tls_client_cert": pem.client, "tls_client_key": pem.client_key}
    return {"api_key": secrets.api_key, "tls_ca": pem.ca, **identity}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.received, self._lock = b"", threading.Lock()

    def Export(self, request, _):
        with self._lock:
            self.received += request.SerializeToString()
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="session")
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(None)


@pytest.fixture(scope="session")
def locked(llama, pem, secrets, access, collector):
    tls = "--tls-cert", pem.server, "--tls-key", pem.server_key, "--tls-client-ca", pem.ca
    telemetry = "--log-level", "debug", "--otlp-traces-endpoint", collector.url, "--trace-steps", 1
    env = {
        "SHARDLINE_API_KEY": f"{secrets.api_key}\n",
        "SHARDLINE_SHARD_SECRET": f"{secrets.shard_secret}\n",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
    }
    flags = "--served-model-name", "tiny", "--shard-endpoint", "tcp://127.0.0.1:0"
    with Server(llama, *flags, *tls, *telemetry, env=env, cold=True) as server:
        server.client.close()
        server.client = Client(server.address, **access)
        yield server
        assert server.stop() == 0
        assert "Traceback" not in server.output
