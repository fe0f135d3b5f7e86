"""A stand-in for a group of shards, whose every token depends on all that its pages hold."""

import zlib
from itertools import accumulate, chain, islice

from shardline_protos import PAGE_TOKENS
from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire
from shardline_router.request import Request
from shardline_router.scheduling.sequence import Sequence
from shardline_router.speculation.interface import Proposal

WEIGHTS = "the model", "an adapter", "another"
# Drafts are nearly free, and waiting for a result is not.
TIMING = wire.Timing(idle=100, drafting=1e-6, verifying=1)


def capacity(pages=64, rows=8, step_tokens=32, sequence_tokens=4096, windows=(0,), **more):
    sizes = {"step_tokens": step_tokens, "draws": min(rows + 6, step_tokens), **more}
    return wire.Capacity(
        pages=pages, rows=rows, sequence_tokens=sequence_tokens, windows=windows, **sizes
    )


class Guesser:
    """A drafter that knows the sequence's real tokens, and gets some of them wrong."""

    def __init__(self, tokens, depth=3, wrong_every=4):
        self.tokens, self.depth, self.wrong_every = tokens, depth, wrong_every

    def propose(self, tokens, most):
        ahead = enumerate(self.tokens[len(tokens) : len(tokens) + most], len(tokens))
        token_ids = [abs(token_id - (n % self.wrong_every == 0)) for n, token_id in ahead]
        return Proposal([1] * len(token_ids), token_ids)

    def observe(self, drafted, accepted):
        pass


class Trusted:
    """Has the shards draft as deep as they may, however they do."""

    def __init__(self, depth, catches_up=True):
        self.depth, self.horizon = depth, 10**9 if catches_up else None

    def propose(self, tokens, most):
        return Proposal([1] * most, horizon=self.horizon)

    def observe(self, drafted, accepted):
        pass


def having_measured(scheduler):
    """As if it had timed a step of each size, so that it drafts from the first."""
    for sequences in 2 * [*range(1, 9)]:
        scheduler._depths._costs.add_decodes(sequences, 0, TIMING.verifying)
    scheduler._depths._costs.add_drafting(1, TIMING.drafting)
    scheduler._depths._pauses.extend([TIMING.idle] * 9)
    return scheduler


def sequence(prompt, max_tokens=4, drafter=None, **options):
    made = Sequence(
        Request(prompt=list(prompt), max_tokens=max_tokens, sampling=api.Sampling(), **options)
    )
    made.drafter = drafter
    return made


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


def _digests(tokens):
    return [*accumulate(tokens, lambda x, t: hash((x, t)), initial=0)]


def _copy(pairs, source, target):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        target |= {(new, n): source.get((old, n)) for n in range(PAGE_TOKENS)}


class SimulatedGroup:
    def __init__(self, windows=(0,), volatile=False, pipelined=False):
        self.pipelined = pipelined
        self.windows, self.rows, self.lengths, self.pages, self.slots = windows, {}, {}, {}, {}
        self.volatile, self.swap, self.states, self.swapped_states = volatile, {}, {}, {}
        self.drafted = {}  # a draft model's layers, of the first table without a window
        self.wrong_every, self.drafter_tokens, self.drafts = 5, 0, None

    def run(self, step, late_masks=dict):
        """Volatile pages are copied beside the forward pass, so perhaps after it."""
        for source, target in zip(step.state_moves[::2], step.state_moves[1::2], strict=True):
            self.states[target, 0] = self.states[source, 0]
        if not self.volatile:
            self._swap_out(step, self.slots, self.states)
        self._swap_in(step, self.swap, self.swapped_states)
        before = dict(self.slots) if step.swap_in else self.slots
        result = self._compute(step, late_masks)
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
            self.states |= {(slot, 0): None for slot in [*step.states[1::2], *step.draft_states]}

    def _swap_out(self, step, pages, states):
        _copy(step.swap_out, pages, self.swap)
        _copy(step.states_out, states, self.swapped_states)

    def _swap_in(self, step, pages, states):
        _copy(step.swap_in[::-1], pages, self.slots)
        _copy(step.swap_in[::-1], {}, self.drafted)
        _copy(step.states_in[::-1], states, self.states)

    def _recur(self, step):
        """A state is just the tokens that were applied to it."""
        sources, targets = step.states[::2], step.states[1::2]
        spare = set(step.draft_states)
        assert len(set(targets)) == len(targets)
        assert len(spare - {*sources, *targets}) == sum(max(n - 1, 0) for n in step.draws)
        spare = iter(step.draft_states)
        for index, count, draws, source, target in zip(
            step.rows, step.counts, step.draws, sources, targets, strict=True
        ):
            assert source == target or source not in targets
            tokens = self.rows[index].token_ids[: self.lengths[index]]
            assert len(tokens) == count or self.states[source, 0] == tokens[:-count]
            self.states[target, 0] = tokens
            self.states |= {(next(spare), 0): tokens[:-n] for n in range(draws - 1, 0, -1)}

    def _draft(self, index, unseen, count, depth):
        """It must find that it has seen all that came before, whoever has had its pages since."""
        tokens, start = self.rows[index].token_ids, max(self.lengths[index] - unseen, 0)
        drafts = []
        for position in range(len(tokens), len(tokens) + depth):
            drafts.append(next_token([*tokens, *drafts]) ^ (position % self.wrong_every == 0))
        assert start + count >= len(tokens) or not depth
        self.drafter_tokens += count + len(drafts[1:])
        pages, seen = self.pages[index][self.windows[:].index(0)], [*tokens, *drafts[:-1]]
        for n, digest in enumerate(_digests(seen if depth else seen[: start + count])[1:]):
            place = pages[n // PAGE_TOKENS], n % PAGE_TOKENS
            assert n >= start or self.drafted[place] == digest
            self.drafted[place] = digest
        return drafts

    def _compute(self, step, late_masks):
        for admission in step.admissions:
            row = admission.row
            self.rows[row], self.lengths[row] = admission, admission.cached_tokens
            self.pages[row] = [dict(enumerate(run.pages, run.first)) for run in admission.pages]
        for row, table, index, page in zip(*[iter(step.new_pages)] * 4, strict=True):
            self.pages[row][table][index] = page
        for row, length, token_id in zip(*[iter(step.sampled)] * 3, strict=True):
            assert (self.lengths[row], self.rows[row].token_ids[-1]) == (length, token_id)

        result, plan = wire.StepResult(number=step.number, timing=TIMING), step.drafting
        work = zip(plan.rows, plan.unseen, plan.counts, plan.depths, strict=True)
        own, drafts = {each[0]: self._draft(*each) for each in work}, iter(step.draft_token_ids)
        self.drafts = wire.Drafts(number=step.number, token_ids=chain(*own.values()))
        masks, first_draw = {**step.masks, **late_masks()}, 0
        chunks = list(zip(step.rows, step.counts, step.draws, strict=True))
        for index, count, draws in chunks:  # As on a device, all write before any reads.
            self.rows[index].token_ids.extend(own.get(index, islice(drafts, max(draws - 1, 0))))
            self.lengths[index] += count
            assert bool(draws) == (self.lengths[index] == len(self.rows[index].token_ids))
            self.slots.update(self._entries(index, count, with_context=False))
        if step.states:
            self._recur(step)
        for number, (index, count, draws) in enumerate(chunks):
            assert self._entries(index, count, with_context=True).items() <= self.slots.items()
            row, end = self.rows[index], self.lengths[index]
            if row.HasField("prompt_logprobs"):
                for token_id in row.token_ids[end - count + 1 : min(end + 1, row.prompt_tokens)]:
                    result.scores[index].prompt.add(token_id=token_id)
            before = len(result.token_ids)
            for draw, position in enumerate(range(end - draws + 1, end + 1), first_draw):
                token_id = next_token(row.token_ids[:position], masks.get(draw))
                result.token_ids.append(token_id)
                if row.token_ids[position : position + 1] != [token_id]:
                    row.token_ids[position:], self.lengths[index] = [token_id], position
                    break
            result.counts.append(len(result.token_ids) - before)
            first_draw += draws
            if step.states and not self.pipelined:
                self.states[step.states[2 * number + 1], 0] = row.token_ids[: self.lengths[index]]
        return result

    def _entries(self, index, count, with_context):
        """What a chunk writes, or all that it reads. A slot's digest covers its whole prefix."""
        end, entries = self.lengths[index], {}
        digests = _digests(self.rows[index].token_ids)
        for table, window in enumerate(self.windows):
            seen = max(end - count + 1 - window, 0) if window else 0
            for n in range(seen if with_context else end - count, end):
                page = self.pages[index][table][n // PAGE_TOKENS]
                entries[page, n % PAGE_TOKENS] = table, digests[n + 1]
        return entries
