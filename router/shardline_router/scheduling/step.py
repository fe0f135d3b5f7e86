"""A sequence's row in a group, and a step over such rows as the wire carries it."""

from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from shardline_protos import wire_pb2 as wire
from shardline_router.scheduling.biases import BiasSlots
from shardline_router.scheduling.cache import Allocation
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.tiers import Copies


@dataclass(slots=True, eq=False)
class Row:
    """What one group holds of a sequence, from its admission until it ends or is preempted.

    `length`, `scheduled` and `unseen` count drafts in flight as accepted, so they are upper bounds.
    """

    sequence: Sequence
    index: int
    allocation: Allocation
    limit: int  # the length at which it ends, or outgrows this group
    length: int  # its tokens, counting those that steps in flight will sample
    scheduled: int  # tokens that have been sent to be computed
    computed: int  # tokens whose results are back
    unseen: int = (
        0  # of the scheduled tokens, the last so many that a draft model has not been sent
    )
    announced: bool = False
    released: bool = False

    @property
    def backlog(self) -> int:
        return self.length - self.scheduled

    @property
    def most_drafts(self) -> int:
        most, trail = self.limit - self.length - 1, self.allocation.trail
        return min(most, trail.most_drafts(self.scheduled)) if trail else most

    @property
    def next_mask(self) -> bytes | None:
        """For its next draw. It cannot be known while an earlier draw is in flight."""
        return self.sequence.mask if self.length == len(self.sequence.tokens) else None

    def reject(self, drafts: int) -> None:
        """Before `computed` moves on past the step that had them."""
        self.scheduled, self.length = self.scheduled - drafts, self.length - drafts
        if self.allocation.trail:
            self.allocation.trail.reject(self.computed)


class Draft(NamedTuple):
    """A row's drafts in one step: the router's, or those that the shards are to make."""

    depth: int
    token_ids: list[int] | None = None  # as soon as the router knows them
    unseen: int = 0  # as in wire.Drafting
    intake: int = 0  # what that calls a count. It is 0 for the router's drafts.

    @property
    def left_unseen(self) -> int:
        """By the shards' drafter, after the step. It does not take in its own last draft."""
        return self.unseen - self.intake + 1 + bool(self.depth)

    def cut(self, depth: int) -> "Draft":
        return self._replace(depth=depth, token_ids=self.token_ids and self.token_ids[:depth])


@dataclass(slots=True)
class Step:
    number: int
    budget: int  # tokens still to spend
    bias_slots: BiasSlots  # of its group
    pipelined: bool = False
    rows: list[Row] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    draws: list[int] = field(default_factory=list)
    drafts: dict[Row, Draft] = field(default_factory=dict)
    admissions: list[wire.Admission] = field(default_factory=list)
    biases: dict[int, wire.Bias] = field(default_factory=dict)  # by slot
    new_pages: list[int] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)  # by draw
    unmasked: dict[Row, int] = field(default_factory=dict)  # whose masks follow: its first draw
    masked: dict[Row, int] = field(default_factory=dict)  # how many did follow
    states: list[int] = field(default_factory=list)
    draft_states: dict[Row, list[int]] = field(default_factory=dict)  # and then its own slot
    state_moves: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)
    copies: Copies = field(default_factory=Copies)
    state_copies: Copies = field(default_factory=Copies)
    _drawn: int = 0

    def add(self, row: Row, count: int, draft: Draft | None = None) -> None:
        """Schedules the row's next `count` tokens, or a few less, and then any drafts."""
        if not row.announced:
            row.announced = True
            slot = self.bias_slots.assign(row.index, row.sequence.request.bias, self.biases)
            self.admissions.append(_admission(row, slot))
        while row.allocation.unsent:
            self.new_pages += (row.index, *row.allocation.unsent.pop())
        if trail := row.allocation.trail:
            count = trail.shorten(row.scheduled, count, row.backlog)
        draws = int(count == row.backlog)
        if self.pipelined and row.backlog == 1:
            self.sampled += row.index, row.scheduled, row.sequence.tokens[-1]
        if draft:
            self.drafts[row] = draft
            count, draws = count + draft.depth, draws + draft.depth
        if trail:
            self.states += trail.take(row.scheduled, row.scheduled + count)
        self.rows.append(row)
        self.counts.append(count)
        self.draws.append(draws)
        self.budget -= count
        row.scheduled += count
        row.unseen = draft.left_unseen if draft and draft.intake else row.unseen + count
        if draws and row.sequence.constrained:
            if draws == 1 and (mask := row.next_mask):
                self.masks[self._drawn] = mask
            else:
                self.unmasked[row] = self._drawn
        row.length += draws
        self._drawn += draws

    @property
    def awaits_drafts(self) -> bool:
        """Whether the shards have yet to report drafts that masks or earlier stages need."""
        return any(
            draft.depth and draft.token_ids is None and (self.pipelined or row in self.unmasked)
            for row, draft in self.drafts.items()
        )

    def take_drafts(self, drafts: wire.Drafts) -> None:
        token_ids = iter(drafts.token_ids)
        for row, draft in self._drafted_by_shards():
            self.drafts[row] = draft._replace(token_ids=[*islice(token_ids, draft.depth)])

    def known_masks(self, row: Row) -> list[bytes]:
        """Those of its draws, or none until all are known. Every earlier step must be back."""
        mask, ahead, draft = row.sequence.mask, row.sequence.lookahead, self.drafts.get(row)
        if mask and draft and draft.depth:
            return [mask, *ahead.masks] if ahead and ahead.drafts == draft.token_ids else []
        return [mask] if mask else []

    def encode(self) -> wire.Step:
        return wire.Step(
            number=self.number,
            admissions=self.admissions,
            biases=self.biases,
            rows=[row.index for row in self.rows],
            counts=self.counts,
            draws=self.draws,
            draft_token_ids=[
                n for each in self.drafts.values() if not each.intake for n in each.token_ids or ()
            ],
            drafting=self._drafting() if self.drafts else None,
            draft_states=[n for slots in self.draft_states.values() for n in slots[:-1]],
            state_moves=self.state_moves,
            sampled=self.sampled,
            new_pages=self.new_pages,
            masks=self.masks,
            masks_follow=bool(self.unmasked),
            swap_out=_flat(self.copies.swap_out),
            swap_in=_flat(self.copies.swap_in),
            states=self.states,
            states_out=_flat(self.state_copies.swap_out),
            states_in=_flat(self.state_copies.swap_in),
        )

    def _drafting(self) -> wire.Drafting | None:
        if not (drafted := self._drafted_by_shards()):
            return None
        return wire.Drafting(
            rows=[row.index for row, _ in drafted],
            unseen=[draft.unseen for _, draft in drafted],
            counts=[draft.intake for _, draft in drafted],
            depths=[draft.depth for _, draft in drafted],
            reported=self.awaits_drafts,
        )

    def _drafted_by_shards(self) -> list[tuple[Row, Draft]]:
        drafted = [(row, draft) for row, draft in self.drafts.items() if draft.intake]
        return sorted(drafted, key=lambda each: -each[1].depth)


def _flat(pairs: dict[int, int]) -> list[int] | None:
    return [*chain(*pairs.items())] if pairs else None


def _admission(row: Row, bias_slot: int | None) -> wire.Admission:
    sequence, request = row.sequence, row.sequence.request
    return wire.Admission(
        row=row.index,
        token_ids=sequence.tokens,
        prompt_tokens=len(request.prompt),
        pages=[wire.Pages(first=t.first, pages=t.pages) for t in row.allocation.tables],
        cached_tokens=row.computed,
        adapter=sequence.adapter,
        sampling=request.sampling,
        bias=bias_slot,
        banned_until=len(request.prompt) + request.min_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs if sequence.scoring_prompt else None,
    )
