"""What a request adds to its logits, packed once in the form that shards read."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np

from shardline_protos import wire_pb2 as wire
from shardline_router.limits import check_range

_MOST = 100


@dataclass(frozen=True)
class Bias:
    """Equal to any other with the same contents, whichever request that came with."""

    digest: bytes
    packed: wire.Bias = field(compare=False, repr=False)


def pack_bias(logit_bias: Mapping[int, float], banned: Collection[int]) -> Bias | None:
    """`banned` may not come before `min_tokens`. All ids are known to be in the vocabulary."""
    if not (logit_bias or banned):
        return None
    token_ids = np.sort(np.fromiter(logit_bias, "<i4"))
    values = np.fromiter(map(logit_bias.__getitem__, token_ids.tolist()), np.float64)
    for token_id in token_ids[~(abs(values) <= _MOST)][:1].tolist():
        check_range(f"sampling.logit_bias[{token_id}]", logit_bias[token_id], -_MOST, _MOST)
    packed = wire.Bias(
        token_ids=token_ids.tobytes(),
        values=values.astype("<f4").tobytes(),
        banned_token_ids=np.sort(np.fromiter(banned, "<i4")).tobytes(),
    )
    return Bias(_digest(packed.SerializeToString()), packed)


def with_mask(bias: Bias | None, mask: bytes) -> Bias:
    """A mask that never changes costs less as a bias, for which no step has to wait."""
    bias, packed = bias or Bias(b"", wire.Bias()), wire.Bias(mask=mask)
    packed.MergeFrom(bias.packed)
    return Bias(_digest(bias.digest + mask, b"masked"), packed)


def _digest(data: bytes, kind: bytes = b"") -> bytes:
    return blake2b(data, digest_size=16, person=kind).digest()
