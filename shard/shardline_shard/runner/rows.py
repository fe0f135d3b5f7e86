"""The sequences that a shard has been told of. The router can rebuild all of it."""

from typing import NamedTuple, Self

import numpy as np
import torch

from shardline_protos import PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Array, Device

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
        ("seed", np.int64),
        ("repetition", np.float32),
        ("presence", np.float32),
        ("frequency", np.float32),
        ("penalized", np.bool_),
        ("biased", np.bool_),
        ("adjusted", np.bool_),
        ("needs_all_logits", np.bool_),
    ]
)


class Bias(NamedTuple):
    token_ids: Array
    values: Array
    banned_until: Array


class HostChunks(NamedTuple):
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
        pages = -(-length // PAGE_TOKENS)
        # One allocation, so that one launch can write to both tables.
        self._both = torch.empty(rows * (length + pages), dtype=torch.int32, device=device.place)
        self.tokens, self.pages = (
            table.view(rows, -1) for table in self._both.split([rows * length, rows * pages])
        )
        self.pages.zero_()
        self.tokens[self.spare].zero_()
        self.pages[self.spare].fill_(capacity.pages)
        self.options = np.zeros(capacity.rows, _OPTIONS)
        self.biases: dict[int, Bias] = {}  # of the rows that have any
        self.admissions = 0  # so far
        self._device = device

    def update(self, step: wire.Step) -> None:
        """One upload and one launch, however many sequences come."""
        first_page, length, pages = self.tokens.numel(), self.tokens.shape[1], self.pages.shape[1]
        places, values = [], []
        for admission in step.admissions:
            self._admit(admission)
            firsts = admission.row * length, first_page + admission.row * pages
            for first, run in zip(firsts, (admission.token_ids, admission.pages), strict=True):
                places.append(np.arange(first, first + len(run)))
                values.append(np.array(run, np.int32))
        if step.new_pages:
            rows, indices, new_pages = np.array(step.new_pages, np.int32).reshape(-1, 3).T
            places.append(first_page + rows.astype(np.int64) * pages + indices)
            values.append(new_pages)
        if places:
            self._both.put_(*self._device.upload(places, values))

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
            (sampling.seed + 2**63) % 2**64 - 2**63,  # the same bits, signed
            *penalties,
            penalized,
            biased,
            penalized or biased,
            bool(truncated or logprobs != NO_LOGPROBS),
        )
        self.biases.pop(admission.row, None)
        if biased:
            self.biases[admission.row] = _bias(admission)
        self.admissions += 1


def _bias(admission: wire.Admission) -> Bias:
    values = dict(admission.sampling.logit_bias)
    bans = dict.fromkeys(admission.banned_token_ids, admission.banned_until)
    ids = [*(values | bans)]
    return Bias(
        np.array(ids, np.int32),
        np.array([values.get(token_id, 0) for token_id in ids], np.float32),
        np.array([bans.get(token_id, 0) for token_id in ids], np.int32),
    )
