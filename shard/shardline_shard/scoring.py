"""Log-probabilities, from the device to the wire."""

from collections.abc import Iterator

from torch import Tensor

from shardline_protos import MAX_LOGPROBS
from shardline_protos.inference_pb2 import TokenLogprobs
from shardline_shard.devices.interface import Device


class Scores:
    """Of one token at each of several positions, with each position's best `alternatives`."""

    def __init__(
        self, logprobs: Tensor, token_ids: Tensor, alternatives: list[int], device: Device
    ) -> None:
        # Always as many, because the order of ties depends on it, and must not on batch mates.
        count = min(MAX_LOGPROBS, logprobs.shape[1]) if any(alternatives) else 0
        own = logprobs.gather(1, token_ids[:, None].long())[:, 0]
        self._columns = [
            device.download(x) for x in (token_ids.clone(), own, *logprobs.topk(count))
        ]
        self._alternatives = alternatives

    def __iter__(self) -> Iterator[TokenLogprobs]:
        """Only once the step is done."""
        columns = (column.tolist() for column in self._columns)
        for count, token_id, logprob, values, ids in zip(self._alternatives, *columns, strict=True):
            entry = TokenLogprobs(token_id=token_id, logprob=logprob)
            for value, other in zip(values[:count], ids, strict=False):
                entry.top.add(token_id=other, logprob=value)
            yield entry
