"""A stand-in for a group of shards, whose every token depends on all that its pages hold."""

import zlib
from itertools import accumulate, islice

from shardline_protos import PAGE_TOKENS
from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire
from shardline_router.request import Request
from shardline_router.scheduling.sequence import Sequence

WEIGHTS = "the model", "an adapter", "another"


def capacity(pages=64, rows=8, step_tokens=32, sequence_tokens=4096, windows=(0,), **more):
    sizes = {"step_tokens": step_tokens, "draws": min(rows + 6, step_tokens), **more}
    return wire.Capacity(
        pages=pages, rows=rows, sequence_tokens=sequence_tokens, windows=windows, **sizes
    )


class Guesser:
    """A drafter that knows the sequence's real tokens, and gets some of them wrong."""

    def __init__(self, tokens, depth=3, wrong_every=4):
        self.tokens, self.depth, self.wrong_every = tokens, depth, wrong_every

    def propose(self, tokens, position, most):
        ahead = enumerate(self.tokens[position : position + self.depth], position)
        return [abs(token_id - (n % self.wrong_every == 0)) for n, token_id in ahead]


def sequence(prompt, max_tokens=4, **options):
    return Sequence(
        Request(prompt=list(prompt), max_tokens=max_tokens, sampling=api.Sampling(), **options)
    )


def next_token(context, mask=None):
    allowed = [n for n in range(50) if mask[n // 8] >> n % 8 & 1] if mask else range(50)
    return allowed[zlib.crc32(bytes(context)) % len(allowed)]


def mask_after(context):
    """A grammar's, which depends on every token so far. It always allows the first."""
    return (zlib.crc32(bytes(context), 1) | 1).to_bytes(7, "little")


def expected_tokens(request, limit):
    tokens = list(request.prompt)
    while len(tokens) < min(limit, len(request.prompt) + request.max_tokens):
        tokens.append(next_token(tokens, request.grammar and mask_after(tokens)))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens


def _copy(pairs, source, target):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        target |= {(new, n): source.get((old, n)) for n in range(PAGE_TOKENS)}


class SimulatedGroup:
    def __init__(self, windows=(0,), volatile=False):
        self.windows, self.rows, self.lengths, self.pages, self.slots = windows, {}, {}, {}, {}
        self.volatile, self.swap, self.states, self.swapped_states = volatile, {}, {}, {}

    def run(self, step):
        """Volatile pages are copied beside the forward pass, so perhaps after it."""
        if not self.volatile:
            self._swap_out(step, self.slots, self.states)
        self._swap_in(step, self.swap, self.swapped_states)
        before = dict(self.slots) if step.swap_in else self.slots
        result = self._compute(step)
        written = {page for (page, _), _ in self.slots.items() - before.items()}
        assert written.isdisjoint(step.swap_in[::2]), "a peer may still be filling it"
        assert set(step.states_in[::2]).isdisjoint(step.states[1::2])
        if self.volatile:
            self._swap_out(step, self.slots, self.states)
        return result

    def die(self, steps):
        """Leaves garbage wherever these steps would have written."""
        before = dict(self.slots)
        for step in steps:
            self.run(step)
        self.slots |= dict.fromkeys(place for place, _ in self.slots.items() - before.items())
        for step in steps:
            self._swap_out(step, {}, {})
            self._swap_in(step, {}, {})
            self.states |= {(slot, 0): None for slot in step.states[1::2]}

    def _swap_out(self, step, pages, states):
        _copy(step.swap_out, pages, self.swap)
        _copy(step.states_out, states, self.swapped_states)

    def _swap_in(self, step, pages, states):
        _copy(step.swap_in[::-1], pages, self.slots)
        _copy(step.states_in[::-1], states, self.states)

    def _recur(self, step):
        """A state is just the tokens that were applied to it."""
        sources, targets = step.states[::2], step.states[1::2]
        assert len(set(targets)) == len(targets)
        for index, count, source, target in zip(
            step.rows, step.counts, sources, targets, strict=True
        ):
            assert source == target or source not in targets
            tokens = self.rows[index].token_ids[: self.lengths[index]]
            assert len(tokens) == count or self.states[source, 0] == tokens[:-count]
            self.states[target, 0] = tokens

    def _compute(self, step):
        for admission in step.admissions:
            row = admission.row
            self.rows[row], self.lengths[row] = admission, admission.cached_tokens
            self.pages[row] = [dict(enumerate(run.pages, run.first)) for run in admission.pages]
        for row, table, index, page in zip(*[iter(step.new_pages)] * 4, strict=True):
            self.pages[row][table][index] = page

        result, drafts = wire.StepResult(number=step.number), iter(step.draft_token_ids)
        chunks = list(zip(step.rows, step.counts, step.draws, strict=True))
        for index, count, draws in chunks:  # As on a device, all write before any reads.
            self.rows[index].token_ids.extend(islice(drafts, max(draws - 1, 0)))
            self.lengths[index] += count
            assert bool(draws) == (self.lengths[index] == len(self.rows[index].token_ids))
            self.slots.update(self._entries(index, count, with_context=False))
        if step.states:
            self._recur(step)
        for index, count, draws in chunks:
            assert self._entries(index, count, with_context=True).items() <= self.slots.items()
            row, end = self.rows[index], self.lengths[index]
            if row.HasField("prompt_logprobs"):
                for token_id in row.token_ids[end - count + 1 : min(end + 1, row.prompt_tokens)]:
                    result.scores[index].prompt.add(token_id=token_id)
            before = len(result.token_ids)
            for position in range(end - draws + 1, end + 1):
                token_id = next_token(row.token_ids[:position], step.masks.get(index))
                result.token_ids.append(token_id)
                if row.token_ids[position : position + 1] != [token_id]:
                    row.token_ids[position:], self.lengths[index] = [token_id], position
                    break
            result.counts.append(len(result.token_ids) - before)
        return result

    def _entries(self, index, count, with_context):
        """What a chunk writes, or all that it reads. A slot's digest covers its whole prefix."""
        end, entries = self.lengths[index], {}
        digests = [*accumulate(self.rows[index].token_ids, lambda x, t: hash((x, t)), initial=0)]
        for table, window in enumerate(self.windows):
            seen = max(end - count + 1 - window, 0) if window else 0
            for n in range(seen if with_context else end - count, end):
                page = self.pages[index][table][n // PAGE_TOKENS]
                entries[page, n % PAGE_TOKENS] = table, digests[n + 1]
        return entries
