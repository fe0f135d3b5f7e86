"""One group's scheduler for one epoch: it turns state into a step, and a result into state.

This is continuous batching with chunked prefill. Each step spends one budget of tokens on the
sequences that have tokens left to compute: first on decodes, which have one, then on prompts. A
sequence that is new, was preempted or has outlived a shard takes the same path, since all that
marks any of them is those uncomputed tokens.

A constrained sequence needs a mask for each draw, which its caller works out from its last token.
A step does not wait for that: the masks that it lacks follow it, and are needed only to sample.

A step that only decodes may add drafts to any sequence. They reach the scheduler as numbers of
tokens, and it reserves pages for the case that all are accepted.

In a pipeline a sequence's next decode waits for its last, and the sequences are dealt out over as
many steps as there are stages. A prompt's chunks need no result, so they follow each other.
"""

from collections import deque
from dataclasses import dataclass

from shardline_protos import PAGE_TOKENS, steps_in_flight
from shardline_protos import wire_pb2 as wire
from shardline_protos.inference_pb2 import FinishReason, TokenLogprobs
from shardline_router.scheduling.biases import BiasSlots
from shardline_router.scheduling.cache import Allocation, KvCache
from shardline_router.scheduling.queue import WaitingQueue
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.step import Draft, Row, Step
from shardline_router.scheduling.tiers import Stores, open_stores
from shardline_router.speculation.depths import Depths

NO_TOKEN = -1  # what a shard samples when no logit is finite


@dataclass(slots=True)
class Output:
    sequence: Sequence
    token_id: int
    scores: TokenLogprobs | None
    finish_reason: FinishReason.ValueType


class Scheduler:
    def __init__(
        self, capacity: wire.Capacity, weights: tuple[str, ...], kept: Stores | None = None
    ) -> None:
        self.cache = KvCache(capacity, weights, kept or open_stores(capacity))
        self.limit = self.cache.limit
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, Row] = {}  # by priority, and then oldest first
        self.in_flight: deque[Step] = deque()
        self.outgrown: list[Sequence] = []  # that began on a larger group, and need one again
        self.preemptions = self.recomputed = 0  # for the caller to drain
        self.budget, self._draws = capacity.step_tokens, capacity.draws
        self._stages, self._most_in_flight = capacity.stages, steps_in_flight(capacity)
        self._depths = Depths(capacity.step_tokens, pipelined=bool(capacity.stages))
        self._state_moves: list[int] = []  # for the next step
        self._short_tokens = capacity.short_tokens or self.limit
        self._free_rows = list(reversed(range(capacity.rows)))
        self._bias_slots = BiasSlots()
        self._steps = 0

    def add(self, sequence: Sequence, ahead: bool = False) -> None:
        sequence.is_long = len(sequence.tokens) > self._short_tokens
        self.waiting.add(sequence, ahead)

    def remove(self, sequence: Sequence) -> None:
        """Frees its pages at once. Steps run in order, so a late one harms no new owner."""
        self.waiting.discard(sequence)
        if row := self.running.pop(sequence, None):
            row.released = True
            self.cache.release(row.allocation)
            self._free_rows.append(row.index)

    def interrupt(self) -> list[Sequence]:
        """Ends the epoch. The cache keeps just what steps that have returned put there."""
        running = list(self.running.items())
        for sequence, row in reversed(running):  # so that the oldest is the last to be evicted
            self.cache.set_aside(row.allocation, sequence, row.computed)
            self.remove(sequence)
        for step in self.in_flight:
            self._release_draft_states(step)
        for tiers in self.cache.stores:
            tiers.abandon_steps()
        return [*dict(running), *self.waiting]

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to do until a result or a request arrives."""
        if len(self.in_flight) == self._most_in_flight:
            return None
        if self._stages and self.in_flight and self.in_flight[-1].awaits_drafts:
            return None  # It has yet to be sent to the earlier stages.
        if self.owes_masks and any(row.sequence.drafter for row in self.in_flight[0].unmasked):
            return None  # That step cannot end without them, and they may force the next tokens.
        self._admit()
        quarantined = [
            row for each, row in self.running.items() if each.crashes and each.quarantined
        ]
        if quarantined and self.in_flight:
            return None

        rows = quarantined[:1] or list(self.running.values())
        rows = [row for row in rows if not row.sequence.lagging or row.next_mask]
        prompts = [row for row in rows if row.length > row.scheduled + 1]
        decodes = self._this_steps_share(self._find_pages(rows))
        spare = 0 if prompts else min(self._draws, self.budget) - len(decodes)
        drafts = self._depths.choose(decodes, spare, self.in_flight[0] if self.in_flight else None)
        if drafts is None:
            return None
        step = Step(self._steps + 1, self.budget, self._bias_slots, pipelined=bool(self._stages))
        self._add_decodes(step, decodes, drafts)
        self._add_prompts(step, [row for row in prompts if not row.released])
        stores, tokens = self.cache.stores, self.budget - step.budget
        if not step.rows and (self.in_flight or not any(tiers.has_idle_work for tiers in stores)):
            return None
        step.copies, step.state_copies = (tiers.start_step(tokens) for tiers in stores)
        step.state_moves, self._state_moves = self._state_moves, []
        self._steps += 1
        self.in_flight.append(step)
        return step

    @property
    def owes_masks(self) -> bool:
        """Whether the oldest step in flight cannot end until `masks` has been sent."""
        return bool(self.in_flight and self.in_flight[0].unmasked)

    def unmasked_drafts(self) -> dict[Sequence, list[int]]:
        """The drafts for which it owes masks, of the sequences that have their next one."""
        step = self.in_flight[0]
        return {
            row.sequence: draft.token_ids
            for row, draft in step.drafts.items()
            if row in step.unmasked and not row.released and draft.token_ids
            if row.sequence.mask and not step.known_masks(row)
        }

    def masks(self, overdue: bool = False) -> wire.Masks | None:
        """The masks that it owes, once all are known or, if they are overdue, those that are.

        A sequence without one would draw any token at all. So it leaves its row, which discards
        its draws in flight, and is admitted again like any other.
        """
        if not self.owes_masks:
            return None
        step = self.in_flight[0]
        known = {row: step.known_masks(row) for row in step.unmasked if not row.released}
        if not (overdue or all(known.values())):
            return None
        masks: dict[int, bytes] = {}
        for row, own in reversed(known.items()):
            masks.update(enumerate(own, step.unmasked[row]))
            step.masked[row] = len(own)
            if not own:
                self.remove(row.sequence)
                row.sequence.lagging = True
                self.add(row.sequence, ahead=True)
        step.unmasked = {}
        return wire.Masks(masks=masks)

    def take_drafts(self, drafts: wire.Drafts) -> None:
        for step in self.in_flight:
            if step.number == drafts.number:
                step.take_drafts(drafts)

    def expects(self, result: wire.StepResult) -> bool:
        step = self.in_flight[0] if self.in_flight and not self.owes_masks else None
        return bool(step and (step.number, len(step.rows)) == (result.number, len(result.counts)))

    def apply(self, result: wire.StepResult) -> list[Output]:
        """Takes in the result of the oldest step in flight."""
        step, outputs, end = self.in_flight.popleft(), list[Output](), 0
        for tiers in self.cache.stores:
            tiers.end_step()
        self._depths.learn(step, result)
        self._release_draft_states(step)
        token_ids, scores = result.token_ids[:], dict(result.scores)
        chunks = zip(step.rows, step.counts, step.draws, result.counts[:], strict=True)
        for row, count, draws, sampled in chunks:
            first, end = end, end + sampled
            if row.released:
                continue
            sequence, entries, ended = row.sequence, None, False
            if rejected := draws - sampled:
                row.reject(rejected)
                count -= rejected
                if self._stages and (slots := step.draft_states.get(row)):
                    self._state_moves += slots[sampled - 1], slots[-1]
            row.computed += count
            if row.computed > sequence.high_water_mark:
                sequence.high_water_mark, sequence.crashes = row.computed, 0
            if scores and (scored := scores.get(row.index)):
                sequence.prompt_scores += scored.prompt
                entries = iter(scored.output)
            # Past a draft that left its grammar no way on, tokens were drawn without a mask.
            valid = min(sampled, step.masked.get(row, sampled))
            for token_id in token_ids[first : first + valid]:
                sequence.append(token_id)
                reason = sequence.finish_reason()
                entry = next(entries, None) if entries else None
                outputs.append(Output(sequence, token_id, entry, reason))
                if ended := bool(reason) or token_id == NO_TOKEN:
                    break
            if row.computed % PAGE_TOKENS < count:
                # Accepted drafts may have been computed past the token that ends it.
                known = min(row.computed, len(sequence.tokens))
                self.cache.advance(row.allocation, sequence, row.computed - count, known)
            if (draft := step.drafts.get(row)) and draft.intake:
                self.cache.mark_drafted(row.allocation, row.computed - draft.left_unseen)
            if ended or valid < sampled or len(sequence.tokens) >= row.limit:
                self.remove(sequence)
                if not ended and len(sequence.tokens) < self.limit:
                    self.add(sequence, ahead=True)  # If it has become long, it is computed anew.
                elif not ended:
                    self.outgrown.append(sequence)
        return outputs

    def _find_pages(self, rows: list[Row]) -> list[Row]:
        """In order, so that no row in the step is preempted. Returns those that are to decode."""
        decodes = []
        for row in rows:
            if row.released or row.length >= row.limit:
                continue
            if self._stages and row.length > len(row.sequence.tokens):
                continue
            if row.length > row.allocation.room and not self._grow(row):
                break
            if row.length == row.scheduled + 1:
                decodes.append(row)
        return decodes

    def _this_steps_share(self, decodes: list[Row]) -> list[Row]:
        if not self._stages:
            return decodes[: self.budget]
        streams = sum(row.backlog == 1 for row in self.running.values())
        return decodes[: min(-(-streams // self._stages), self.budget)]

    def _add_decodes(self, step: Step, rows: list[Row], drafts: dict[Row, Draft]) -> None:
        """Drafts take only the pages and states that others do not need."""
        states = self.cache.stores.states
        for row in rows:
            spare = []
            if draft := drafts.get(row):
                self.cache.grow(row.allocation, row.length + draft.depth, len(self.running))
                depth = min(draft.depth, row.allocation.room - row.length)
                if row.allocation.trail:  # One slot is left, for a snapshot.
                    depth = min(depth, max(states.pages.available - 1, 0))
                    spare = [states.allocate() for _ in range(depth)]
                draft = draft.cut(depth) if depth or draft.intake else None
            step.add(row, 1, draft)
            if spare:
                step.draft_states[row] = [*spare, step.states[-1]]

    def _release_draft_states(self, step: Step) -> None:
        for slots in step.draft_states.values():
            self.cache.stores.states.release(slots[:-1])

    @staticmethod
    def _add_prompts(step: Step, rows: list[Row]) -> None:
        """In order, but short ones may overtake with half the budget. Their pages are ready."""
        reserved, longer = step.budget - step.budget // 2, []
        for row in rows:
            if row.backlog <= step.budget - reserved:
                step.add(row, row.backlog)
            else:
                longer.append(row)
        for row in longer:
            if step.budget:
                step.add(row, min(row.backlog, step.budget))

    def _admit(self) -> None:
        """Admits waiting sequences in order, for as long as the next step has tokens to spare.

        Less urgent sequences stand in nobody's way: they give up tokens, rows and pages.
        """
        # The most that one prompt counts for, so as not to bar all others.
        half = -(-self.budget // 2)
        priority, backlog = None, 0
        while self.waiting:
            sequence = self.waiting.first
            if not (self._free_rows or self._outranks_any(sequence)):
                return
            if priority != sequence.priority:
                priority = sequence.priority
                backlog = sum(min(row.backlog, half) for row in self._as_urgent_as(sequence))
            if backlog >= self.budget:
                return
            pages = self.cache.cached_pages(sequence)
            if self._about_to_be_cached(sequence, pages):
                return
            if self._free_rows and (got := self.cache.allocate(sequence, pages, len(self.running))):
                backlog += min(self._start(sequence, got).backlog, half)
            elif self._outranks_any(sequence) and self.cache.fits_beside(
                sequence, pages, [row.allocation for row in self._as_urgent_as(sequence)]
            ):
                self._preempt_last()
            else:
                return

    def _start(self, sequence: Sequence, allocation: Allocation) -> Row:
        self.waiting.discard(sequence)
        cached, request = allocation.cached, sequence.request
        reach = self.limit if sequence.is_long else self._short_tokens + 1
        overtakes = self._outranks_any(sequence)
        row = self.running[sequence] = Row(
            sequence,
            index=self._free_rows.pop(),
            allocation=allocation,
            limit=min(sequence.max_length, self.limit, reach),
            length=len(sequence.tokens),
            scheduled=cached,
            computed=cached,
            unseen=cached - self.cache.find_drafted(allocation),
        )
        if overtakes:
            self.running = dict(sorted(self.running.items(), key=lambda each: each[0].priority))
        if not sequence.high_water_mark:
            sequence.max_length = min(sequence.max_length, self.limit)
            sequence.cached_tokens = min(cached, len(request.prompt))
        if sequence.scoring_prompt:
            del sequence.prompt_scores[cached:]
        self.recomputed += max(sequence.high_water_mark - cached, 0)
        return row

    def _outranks_any(self, sequence: Sequence) -> bool:
        return bool(self.running) and sequence.priority < next(reversed(self.running)).priority

    def _as_urgent_as(self, sequence: Sequence) -> list[Row]:
        return [row for other, row in self.running.items() if other.priority <= sequence.priority]

    def _about_to_be_cached(self, sequence: Sequence, page: int) -> bool:
        """Whether another sequence is computing the first page that this one lacks."""
        end = (page + 1) * PAGE_TOKENS
        return page < sequence.reusable_pages and any(
            row.computed < end <= len(other.tokens) and self.cache.same_page(other, sequence, page)
            for other, row in self.running.items()
        )

    def _grow(self, row: Row) -> bool:
        """Finds pages for the row's next chunk, preempting the last sequences if need be."""
        while not self.cache.grow(row.allocation, min(row.length, row.scheduled + self.budget)):
            if self._preempt_last() is row.sequence:
                return False
        return True

    def _preempt_last(self) -> Sequence:
        """Of the least urgent, the youngest."""
        last = next(reversed(self.running))
        self.remove(last)
        last.preemptions += 1
        self.preemptions += 1
        self.add(last, ahead=True)
        return last
