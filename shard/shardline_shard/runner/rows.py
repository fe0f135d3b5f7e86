"""The sequences that a shard has been told of. The router can rebuild all of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_protos import PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Array, Device
from shardline_shard.runner.biases import BiasTable

NO_LOGPROBS = NO_BIAS = -1
# What an admission says, as a row of an array: a step takes whole columns, with no loop in Python.
_OPTIONS = np.dtype(
    [
        ("sent_tokens", np.int32),  # in steps so far; exact for as long as it is in its prompt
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
        ("bias", np.int32),  # its slot
        ("banned_until", np.int32),
        ("penalized", np.bool_),
        ("needs_all_logits", np.bool_),
    ]
)


class HostChunks(NamedTuple):
    """A step's chunks on the host. Each array has an entry for each."""

    rows: Array
    counts: Array
    draws: Array
    ends: Array  # where in the step its tokens end
    options: Array  # of its row, as it stood before the step
    states: Array  # pairs of slots, if the model has recurrent states
    draft_states: Array | None = None  # then also a slot or -1 for each token, if any is a draft


class RowTable:
    """Each row's tokens, length and pages, on the device. A spare row and page are for padding."""

    def __init__(self, capacity: wire.Capacity, device: Device, vocabulary: int | None) -> None:
        """A pipeline stage that does not sample has no `vocabulary`."""
        self.spare = capacity.rows
        rows, length, tables = capacity.rows + 1, capacity.sequence_tokens, len(capacity.windows)
        shapes = (rows, length), (rows,), (max(tables, 1), rows, -(-length // PAGE_TOKENS)), (rows,)
        sizes = [*map(math.prod, shapes)]
        # One allocation, so that one launch can write to them all.
        self._all = torch.empty(sum(sizes), dtype=torch.int32, device=device.place)
        self.tokens, self.lengths, self.pages, offsets = map(
            Tensor.view, self._all.split(sizes), shapes
        )
        self._short_tokens = capacity.short_tokens
        self.rope_offsets = offsets if capacity.short_tokens else None
        self._all[sizes[0] - length :].zero_()
        self.pad_with(capacity.pages)
        self.options = np.zeros(capacity.rows, _OPTIONS)
        self.biases = BiasTable(device, capacity.rows, vocabulary) if vocabulary else None
        self.admissions = 0  # so far
        self._device = device
        self._decodes: tuple[object, HostChunks] | None = None  # the last step, if it only decoded

    def pad_with(self, spare_page: int) -> None:
        self.pages[:, self.spare].fill_(spare_page)

    def update(self, step: wire.Step) -> HostChunks:
        """Takes in a step's sequences, pages and drafts, in a few launches however many come.

        Most steps decode the same rows as the last. They get the same object back, so that whatever
        was worked out from it can be used again.
        """
        if step.admissions or step.new_pages or step.sampled:
            places, values = self._device.upload(*self._writes(step))
            self._all.put_(places, values)
        if step.biases and self.biases:
            for slot, bias in step.biases.items():
                self.biases.write(slot, bias)
        shape = step.rows[:], step.counts[:], step.draws[:], step.states[:]
        if self._decodes and self._decodes[0] == shape and not step.admissions:
            return self._decodes[1]
        rows, counts, draws = np.array(shape[:3], np.int32)
        states = np.array(shape[3], np.int32).reshape(-1, 2)
        chunks = HostChunks(rows, counts, draws, counts.cumsum(), self.options.take(rows), states)
        self.options["sent_tokens"][rows] += counts
        if step.draft_token_ids:
            self._write_drafts(chunks, step)
        if step.draft_states:
            chunk, later = ends_of(np.maximum(draws - 1, 0))
            slots = np.full(chunks.ends[chunk[-1]], -1, np.int32)
            slots[chunks.ends[chunk] - 2 - later] = step.draft_states
            chunks = chunks._replace(draft_states=slots)
        self._decodes = (shape, chunks) if shape[1] == shape[2] == [1] * len(rows) else None
        return chunks

    def _writes(self, step: wire.Step) -> tuple[list[Array], list[Array]]:
        """Places in the allocation, and their values."""
        (rows, length), width = self.tokens.shape, self.pages.shape[2]
        first_length, first_page = rows * length, rows * (length + 1)
        runs: list[tuple[int, Sequence[int]]] = []
        for admission in step.admissions:
            self._admit(admission)
            row = admission.row
            runs += (
                (row * length, admission.token_ids),
                (first_length + row, [admission.cached_tokens]),
            )
            if short := self._short_tokens:
                is_long = len(admission.token_ids) > short
                runs.append((len(self._all) - rows + row, [short * is_long]))
            for table, run in enumerate(admission.pages):
                runs.append((first_page + (table * rows + row) * width + run.first, run.pages))
        places: list[Array] = [np.arange(first, first + len(run)) for first, run in runs]
        values: list[Array] = [np.array(run, np.int32) for _, run in runs]
        if step.new_pages:
            owners, tables, indices, pages = np.array(step.new_pages, np.int64).reshape(-1, 4).T
            places.append(first_page + (tables * rows + owners) * width + indices)
            values.append(pages.astype(np.int32))
        if step.sampled:
            owners, lengths, token_ids = np.array(step.sampled, np.int64).reshape(-1, 3).T
            places += owners * length + lengths, first_length + owners
            values += token_ids.astype(np.int32), lengths.astype(np.int32)
        return places, values

    def _write_drafts(self, chunks: HostChunks, step: wire.Step) -> None:
        drafts, token_ids = (
            np.maximum(chunks.draws - 1, 0),
            np.array(step.draft_token_ids, np.int32),
        )
        if step.drafting.rows:
            drafts[np.isin(chunks.rows, step.drafting.rows)] = 0
        chunk, later = ends_of(drafts)
        rows = chunks.rows[chunk].astype(np.int64)
        past_length = rows * self.tokens.shape[1] + chunks.counts[chunk] - 1 - later
        indices, places, values = self._device.upload(rows, past_length, token_ids)
        self.tokens.put_(places + self.lengths.take(indices), values)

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
        self.options[admission.row] = (
            admission.cached_tokens,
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
            admission.bias if admission.HasField("bias") else NO_BIAS,
            admission.banned_until,
            penalized,
            bool(truncated or logprobs != NO_LOGPROBS),
        )
        self.admissions += 1


def ends_of(counts: Array) -> tuple[Array, Array]:
    """For the last `counts` tokens of each chunk: their chunk, and how many follow each there."""
    chunk = np.repeat(np.arange(len(counts)), counts)
    return chunk, counts.cumsum()[chunk] - np.arange(1, len(chunk) + 1)
