"""The sequences that a shard has been told of. The router can rebuild all of it."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_protos import PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Device

Array = NDArray[Any]

NO_LOGPROBS = -1
# What an admission says, as a row of an array: a step takes whole columns, with no loop in Python.
_OPTIONS = np.dtype(
    [
        ("admitted_tokens", np.int32),
        ("prompt_tokens", np.int32),
        ("adapter", np.int32),  # its index, or -1
        ("logprobs", np.int32),
        ("prompt_logprobs", np.int32),
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("seed", np.uint64),
        ("repetition", np.float32),
        ("presence", np.float32),
        ("frequency", np.float32),
        ("penalized", np.bool_),
        ("biased", np.bool_),
        ("needs_all_logits", np.bool_),
    ]
)
_BIAS = np.dtype([("token_id", np.int32), ("value", np.float32), ("banned_until", np.int32)])


class Batch(NamedTuple):
    """A step's chunks on the host. Each array has an entry for each."""

    rows: Array
    positions: Array  # of its first token
    counts: Array
    ends: Array  # where in the step its tokens end
    options: Array  # of its row

    @classmethod
    def of(cls, step: wire.Step, table: "RowTable") -> Self:
        rows, counts = np.array(step.rows, np.int32), np.array(step.counts, np.int32)
        positions = np.array(step.starts, np.int32)
        return cls(rows, positions, counts, counts.cumsum(), table.options.take(rows))


class RowTable:
    """Each row's tokens and pages, on the device. One spare row and page are there for padding."""

    def __init__(self, capacity: wire.Capacity, device: Device) -> None:
        self.spare = capacity.rows
        rows, length = capacity.rows + 1, capacity.sequence_tokens
        self.tokens = torch.empty(rows, length, dtype=torch.int32, device=device.place)
        self.pages = self.tokens.new_zeros(rows, -(-length // PAGE_TOKENS))
        self.tokens[self.spare].zero_()
        self.pages[self.spare].fill_(capacity.pages)
        self.options = np.zeros(capacity.rows, _OPTIONS)
        self.biases: dict[int, Array] = {}  # of the rows that have any
        self.admissions = 0  # so far
        self._device = device

    def update(self, step: wire.Step) -> None:
        """A few launches, however many sequences come."""
        tokens, pages = _Scatter(self.tokens), _Scatter(self.pages)
        for admission in step.admissions:
            self._admit(admission)
            tokens.add_row(admission.row, np.array(admission.token_ids, np.int32))
            pages.add_row(admission.row, np.array(admission.pages, np.int32))
        if step.new_pages:
            pages.add(*np.array(step.new_pages, np.int32).reshape(-1, 3).T)
        tokens.apply(self._device)
        pages.apply(self._device)

    def _admit(self, admission: wire.Admission) -> None:
        sampling = admission.sampling
        temperature, top_k = sampling.temperature, sampling.top_k
        top_p, min_p = sampling.top_p, sampling.min_p
        penalties = (
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        logprobs = admission.logprobs if admission.HasField("logprobs") else NO_LOGPROBS
        truncated = temperature and (top_k or top_p < 1 or min_p)
        penalized = penalties != (1, 0, 0)
        biased = bool(sampling.logit_bias or admission.banned_token_ids)
        self.options[admission.row] = (
            len(admission.token_ids),
            admission.prompt_tokens,
            admission.adapter - 1,
            logprobs,
            admission.prompt_logprobs if admission.HasField("prompt_logprobs") else NO_LOGPROBS,
            temperature,
            top_k,
            top_p,
            min_p,
            sampling.seed % 2**64,
            *penalties,
            penalized,
            biased,
            bool(truncated or penalized or biased or logprobs != NO_LOGPROBS),
        )
        self.biases.pop(admission.row, None)
        if biased:
            self.biases[admission.row] = _biases(admission)
        self.admissions += 1


def _biases(admission: wire.Admission) -> Array:
    values = dict(admission.sampling.logit_bias)
    bans = dict.fromkeys(admission.banned_token_ids, admission.banned_until)
    return np.array([(t, values.get(t, 0), bans.get(t, 0)) for t in values | bans], _BIAS)


class _Scatter:
    """Writes to a table on the device, gathered so that they take one upload and one launch."""

    def __init__(self, table: Tensor) -> None:
        self._table, self._width = table, table.shape[1]
        self._places: list[Array] = []
        self._values: list[Array] = []

    def add(self, rows: Array, columns: Array, values: Array) -> None:
        self._places.append(rows.astype(np.int64) * self._width + columns)
        self._values.append(values)

    def add_row(self, row: int, values: Array) -> None:
        self._places.append(np.arange(row * self._width, row * self._width + len(values)))
        self._values.append(values)

    def apply(self, device: Device) -> None:
        if self._places:
            places, values = map(np.concatenate, (self._places, self._values))
            self._table.put_(*device.upload(places, values))
