from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from shardline_protos.inference_pb2 import GenerateRequest
from shardline_protos.inference_pb2_grpc import InferenceServiceStub
from tests.rig.processes import Server

TRACE, CALLER = "ab" * 16, "cd" * 8


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for batch in request.resource_spans:
            (pid,) = (
                a.value.int_value for a in batch.resource.attributes if a.key == "process.pid"
            )
            self.spans += [(pid, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def named(self, name):
        return [(pid, span) for pid, span in self.spans if span.name == name]


def test_a_callers_trace_leads_through_each_step_into_each_ranks_process(llama):
    collector, receiver = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    url = f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}"
    receiver.start()
    flags = ("--tp", 2, "--otlp-traces-endpoint", url, "--trace-steps", 1)
    with Server(llama, *flags) as server, grpc.insecure_channel(server.address) as channel:
        pids = {shard.pid for shard in server.groups()["g0"].shards}
        request = GenerateRequest(prompt="a secret", max_tokens=3, ignore_eos=True)
        metadata = [("traceparent", f"00-{TRACE}-{CALLER}-01")]
        list(InferenceServiceStub(channel).Generate(request, metadata=metadata))
        assert server.stop() == 0  # which flushes
    receiver.stop(None)

    ((_, served),) = collector.named("shardline.request")
    assert (served.trace_id.hex(), served.parent_span_id.hex()) == (TRACE, CALLER)
    steps, on_shards = collector.named("shardline.step"), collector.named("shardline.shard.step")
    assert len(steps) == 3
    for _, step in steps:
        assert [link.span_id for link in step.links] == [served.span_id]
        assert {pid for pid, span in on_shards if span.parent_span_id == step.span_id} == pids
    assert "secret" not in str(collector.spans)
