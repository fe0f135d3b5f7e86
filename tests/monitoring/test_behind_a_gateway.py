"""One server, set up as for a cluster: JSON logs, a key, adapters, and another kind of tracing."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import grpc
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import save_file

from shardline import Client
from shardline.outputs import join
from shardline_protos.inference_pb2 import GenerateRequest, GetStatusRequest
from shardline_protos.inference_pb2_grpc import InferenceServiceStub
from tests.rig.collector import Collector
from tests.rig.faults import frozen
from tests.rig.processes import NEVER_FROZEN, Router, Server, wait_for

KEY, CALLER = "sk-damson", "cd" * 8
BEARER = {"authorization": f"Bearer {KEY}"}
BODY = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("lora"), {"r": 4, "lora_alpha": 4}
    config |= {"peft_type": "LORA", "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    sizes = json.loads((llama / "config.json").read_text())
    shapes = {
        "A": (4, sizes["num_attention_heads"] * sizes["head_dim"]),
        "B": (sizes["hidden_size"], 4),
    }
    tensors = {
        f"base_model.model.model.layers.{n}.self_attn.o_proj.lora_{part}.weight": torch.zeros(shape)
        for n in range(sizes["num_hidden_layers"])
        for part, shape in shapes.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def served(llama, adapter, collector):
    flags = ["--log-format", "json", "--http-keep-alive", 1, "--max-num-seqs", 1, *NEVER_FROZEN]
    flags += ["--otlp-traces-endpoint", collector.url, "--trace-steps", 1]
    flags += [f"--lora={name}={adapter}" for name in ("idle", "first", "second")]
    env = {"OTEL_PROPAGATORS": "b3, B3multi,smoke-signals,jaeger", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    with Server(llama, *flags, env=env | {"SHARDLINE_API_KEY": KEY}) as server:
        server.client.close()
        server.client = Client(server.address, api_key=KEY)
        yield server
        assert "Traceback" not in server.output


def records(server, **wanted):
    def found():
        whole_lines = server.output.split("\n")[:-1]
        parsed = [json.loads(line) for line in whole_lines if line.startswith("{")]
        return [record for record in parsed if wanted.items() <= record.items()]

    return wait_for(found, str(wanted))


def test_requests_without_the_key_have_records_with_typed_fields(served):
    with pytest.raises(HTTPError) as refusal:
        served.http("/v1/completions", BODY, authorization="Bearer sk-wrong")
    (record,) = records(served, request_id=refusal.value.headers["x-request-id"])
    assert (record["status"], record["route"], record["role"]) == (401, "/v1/completions", "router")
    assert isinstance(record["total_ms"], float)

    with grpc.insecure_channel(served.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        InferenceServiceStub(channel).GetStatus(GetStatusRequest())
    (record,) = records(served, request_id=dict(refusal.value.trailing_metadata())["x-request-id"])
    assert record["status"] == "UNAUTHENTICATED"
    assert "sk-" not in served.output


@pytest.mark.parametrize(
    ("trace", "headers"),
    [
        ("01" * 16, {"b3": "{trace}-{span}-1"}),
        ("02" * 16, {"x-b3-traceid": "{trace}", "x-b3-spanid": "{span}", "x-b3-sampled": "1"}),
        ("03" * 16, {"uber-trace-id": "{trace}:{span}:0:1", "uberctx-user": "a"}),
    ],
)
def test_the_named_propagators_lead_a_callers_trace_in(served, collector, trace, headers):
    headers = {name: text.format(trace=trace, span=CALLER) for name, text in headers.items()}
    served.http("/v1/completions", BODY, **headers, **BEARER)
    with grpc.insecure_channel(served.address) as channel:
        metadata = [*headers.items(), *BEARER.items(), ("other-bin", b"\xff")]
        list(InferenceServiceStub(channel).Generate(GenerateRequest(**BODY), metadata=metadata))

    def requests():
        return [span for span in collector.named("shardline.request") if span.trace == trace]

    wait_for(lambda: len(requests()) == len(records(served, trace_id=trace)) == 2)
    assert [span.parent for span in requests()] == [CALLER] * 2
    (step, *_) = wait_for(lambda: collector.linked(requests()[0], "shardline.step"))
    assert wait_for(lambda: collector.children(step))[0].name == "shardline.shard.step"


def test_other_and_malformed_headers_start_a_new_trace(served):
    trace = "04" * 16
    headers = {"traceparent": f"00-{trace}-{CALLER}-01", "b3": "-z-", "uber-trace-id": "-1:z"}
    served.http("/v1/completions", BODY, **headers, **BEARER, **{"x-request-id": "unnamed"})
    assert records(served, request_id="unnamed", status=200)[0]["trace_id"] != trace


def test_an_unknown_propagator_costs_one_line(served):
    (record,) = records(served, level="error")
    assert "OTEL_PROPAGATORS has 'smoke-signals'" in record["message"]


def test_an_idle_connection_is_closed_after_the_keep_alive(served):
    host, port = served.http_address.split(":")
    with socket.create_connection((host, int(port)), timeout=4.5) as connection:  # Uvicorn's is 5.
        start = time.monotonic()
        connection.sendall(b"GET /live HTTP/1.1\r\nhost: a\r\n\r\n")
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")
    assert time.monotonic() - start > 0.9


def test_the_adapters_of_running_and_waiting_requests_are_named(served):
    def adapters():
        families = text_string_to_metric_families(served.http("/metrics"))
        (sample,) = next(f for f in families if f.name == "vllm:lora_requests_info").samples
        assert sample.value == pytest.approx(time.time(), abs=60)
        assert sample.labels["max_lora"] == "3"
        return [sample.labels[f"{state}_lora_adapters"] for state in ("running", "waiting")]

    with ThreadPoolExecutor() as pool, frozen(served.groups()["g0"].shards[0].pid):
        for count, model in enumerate(["second", "", "first", "second"], 1):
            pool.submit(join, served.client.generate("a", model=model, max_tokens=9))
            wait_for(lambda: (s := served.client.status()).running + s.waiting == count)  # noqa: B023
        assert adapters() == ["second", "first,second"]
    assert adapters() == ["", ""]
    assert records(served, model="first", status="OK")


@pytest.mark.full
def test_the_log_and_propagation_can_be_turned_off(llama, collector):
    trace, env = "05" * 16, {"OTEL_PROPAGATORS": "none", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    flags = "--no-access-log", "--otlp-traces-endpoint", collector.url
    with Router(llama, *flags, env=env) as router:
        body = {"prompt": "a", "model": "other"}
        with pytest.raises(HTTPError) as refusal:
            router.http("/v1/completions", body, traceparent=f"00-{trace}-{CALLER}-01")
        assert router.stop() == 0
        assert refusal.value.headers["x-request-id"] not in router.output
    (span,) = (span for span in collector.named("shardline.request") if span.error)
    assert span.trace != trace
