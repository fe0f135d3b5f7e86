"""The sequences that a shard has been told of. The router can rebuild all of it."""

import torch
from torch import Tensor

from shardline_protos import PAGE_TOKENS
from shardline_protos import wire_pb2 as wire


class Row:
    """One admission, unpacked once so that steps need not read protobuf."""

    def __init__(self, admission: wire.Admission, tokens: Tensor) -> None:
        sampling, device = admission.sampling, tokens.device
        self.index = admission.row
        self.tokens = tokens  # its line of the table, where sampled tokens are written
        self.prompt_tokens = admission.prompt_tokens
        self.admitted_tokens = len(admission.token_ids)

        self.temperature, self.top_k = sampling.temperature, sampling.top_k
        self.top_p, self.min_p = sampling.top_p, sampling.min_p
        self.seed = (sampling.seed + 2**63) % 2**64 - 2**63  # the same bits, signed
        self.repetition_penalty = sampling.repetition_penalty
        self.presence_penalty = sampling.presence_penalty
        self.frequency_penalty = sampling.frequency_penalty
        biased = sorted(sampling.logit_bias)
        self.biased_ids = torch.tensor(biased, dtype=torch.long, device=device)
        self.biases = torch.tensor([sampling.logit_bias[i] for i in biased], device=device)
        self.banned_ids = torch.tensor(admission.banned_token_ids, dtype=torch.long, device=device)
        self.banned_until = admission.banned_until
        self.logprobs = admission.logprobs if admission.HasField("logprobs") else None
        self.prompt_logprobs = (
            admission.prompt_logprobs if admission.HasField("prompt_logprobs") else None
        )

        penalties = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        truncated = self.temperature and (self.top_k or self.top_p < 1 or self.min_p)
        self.needs_all_logits = bool(
            penalties or truncated or biased or len(self.banned_ids) or self.logprobs is not None
        )


class RowTable:
    def __init__(self, capacity: wire.Capacity, device: torch.device) -> None:
        rows, length = capacity.rows, capacity.sequence_tokens
        self.tokens = torch.empty(rows, length, dtype=torch.int32, device=device)
        self.pages = torch.zeros(rows, -(-length // PAGE_TOKENS), dtype=torch.int32, device=device)
        self._rows: dict[int, Row] = {}

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def update(self, step: wire.Step) -> None:
        for admission in step.admissions:
            row = admission.row
            self.tokens[row, : len(admission.token_ids)] = torch.tensor(admission.token_ids[:])
            self.pages[row, : len(admission.pages)] = torch.tensor(admission.pages[:])
            self._rows[row] = Row(admission, self.tokens[row])
        if step.new_pages:
            triples = torch.tensor(step.new_pages[:], dtype=torch.int32, device=self.pages.device)
            rows, indices, pages = triples.view(-1, 3).T
            self.pages[rows, indices] = pages
