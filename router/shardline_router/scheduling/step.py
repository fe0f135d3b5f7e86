"""A sequence's row in a group, and a step over such rows as the wire carries it."""

from dataclasses import dataclass, field
from itertools import chain

from shardline_protos import wire_pb2 as wire
from shardline_router.request import Drafter
from shardline_router.scheduling.cache import Allocation
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.tiers import Copies


@dataclass(slots=True, eq=False)
class Row:
    """What one group holds of a sequence, from its admission until it ends or is preempted.

    `length` and `scheduled` count drafts in flight as accepted, so they are upper bounds.
    """

    sequence: Sequence
    index: int
    allocation: Allocation
    limit: int  # the length at which it ends, or outgrows this group
    length: int  # its tokens, counting those that steps in flight will sample
    scheduled: int  # tokens that have been sent to be computed
    computed: int  # tokens whose results are back
    drafter: Drafter | None
    announced: bool = False
    released: bool = False

    @property
    def backlog(self) -> int:
        return self.length - self.scheduled

    @property
    def next_mask(self) -> bytes | None:
        """For its next draw. It cannot be known while an earlier draw is in flight."""
        return self.sequence.mask if self.length == len(self.sequence.tokens) else None


@dataclass(slots=True)
class Step:
    number: int
    budget: int  # tokens still to spend
    spare_draws: int  # for drafts, once every running sequence has one
    rows: list[Row] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    draws: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    admissions: list[wire.Admission] = field(default_factory=list)
    new_pages: list[int] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)
    unmasked: list[Row] = field(default_factory=list)  # whose masks are still to follow
    states: list[int] = field(default_factory=list)
    copies: Copies = field(default_factory=Copies)
    state_copies: Copies = field(default_factory=Copies)

    def add(self, row: Row, count: int, drafts: list[int] | tuple[()] = ()) -> None:
        """Schedules the row's next `count` tokens, or a few less, and then any drafts."""
        if not row.announced:
            row.announced = True
            self.admissions.append(_admission(row))
        while row.allocation.unsent:
            self.new_pages += (row.index, *row.allocation.unsent.pop())
        if trail := row.allocation.trail:
            count = trail.shorten(row.scheduled, count, row.backlog)
            self.states += trail.take(row.scheduled, row.scheduled + count)
        draws = int(count == row.backlog)
        if drafts:
            self.drafts += drafts
            self.spare_draws -= len(drafts)
            count, draws = count + len(drafts), draws + len(drafts)
        self.rows.append(row)
        self.counts.append(count)
        self.draws.append(draws)
        self.budget -= count
        row.scheduled += count
        if draws and row.sequence.constrained:
            if mask := row.next_mask:
                self.masks[row.index] = mask
            else:
                self.unmasked.append(row)
        row.length += draws

    def encode(self) -> wire.Step:
        return wire.Step(
            number=self.number,
            admissions=self.admissions,
            rows=[row.index for row in self.rows],
            counts=self.counts,
            draws=self.draws,
            draft_token_ids=self.drafts,
            new_pages=self.new_pages,
            masks=self.masks,
            masks_follow=bool(self.unmasked),
            swap_out=_flat(self.copies.swap_out),
            swap_in=_flat(self.copies.swap_in),
            states=self.states,
            states_out=_flat(self.state_copies.swap_out),
            states_in=_flat(self.state_copies.swap_in),
        )


def _flat(pairs: dict[int, int]) -> list[int] | None:
    return [*chain(*pairs.items())] if pairs else None


def _admission(row: Row) -> wire.Admission:
    sequence, request = row.sequence, row.sequence.request
    return wire.Admission(
        row=row.index,
        token_ids=sequence.tokens,
        prompt_tokens=len(request.prompt),
        pages=[wire.Pages(first=t.first, pages=t.pages) for t in row.allocation.tables],
        cached_tokens=row.computed,
        adapter=request.adapter,
        sampling=request.sampling,
        banned_token_ids=request.stop_token_ids if request.min_tokens else (),
        banned_until=len(request.prompt) + request.min_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs if sequence.scoring_prompt else None,
    )
