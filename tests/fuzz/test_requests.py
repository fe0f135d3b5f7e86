"""The weighing of a gRPC request, which reads its bytes before protobuf does."""

from google.protobuf.message import DecodeError

from shardline_protos import inference_pb2 as api
from shardline_router.api.grpc_weight import weigh
from shardline_router.errors import RequestError

KIND = api.GenerateRequest.DESCRIPTOR


def any_request(dice):
    request = api.GenerateRequest(
        messages=[{"role": "user", "tool_calls": [{"name": "f"}]}],
        prompt_token_ids=[1, 300],
        sampling={"seed": 2**64 - 1, "logit_bias": {5: 1}},
    )
    for _ in range(dice.randrange(8)):
        dice.message(request)
    return request.SerializeToString()


def test_any_valid_request_has_a_weight(fuzz):
    def check(data):
        assert weigh(data + data, KIND) == 2 * weigh(data, KIND)

    fuzz(300, any_request, check)


def test_any_bytes_have_a_weight_or_are_refused(fuzz):
    def check(data):
        try:
            weigh(data, KIND)
        except RequestError:
            try:
                parsed = api.GenerateRequest.FromString(data)
            except DecodeError:
                return
            # Protobuf also takes groups, which no message of ours has.
            size = parsed.ByteSize()
            parsed.DiscardUnknownFields()
            assert parsed.ByteSize() < size

    fuzz(1000, lambda dice: dice.splice(any_request(dice), [dice.randbytes(2)]), check)
