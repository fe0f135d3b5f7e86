"""One group's scheduler for one epoch: it turns state into a step, and a result into state.

There is no prefill or decode phase. Each step spends one budget of tokens on the sequences that
have tokens left to compute, those with only one first. A sequence that is new, was preempted or has
outlived a shard takes the same path: all that marks any of them is those uncomputed tokens.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass

from shardline_protos import PAGE_TOKENS, STEPS_IN_FLIGHT
from shardline_protos import wire_pb2 as wire
from shardline_protos.inference_pb2 import FinishReason, TokenLogprobs
from shardline_router.scheduling.pages import PagePool
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.step import Row, Step

NO_TOKEN = -1  # what a shard samples when no logit is finite


@dataclass(slots=True)
class Output:
    sequence: Sequence
    token_id: int
    scores: TokenLogprobs | None
    finish_reason: FinishReason.ValueType


class Scheduler:
    def __init__(self, capacity: wire.Capacity) -> None:
        self.pool = PagePool(capacity.pages)
        self.limit = min(capacity.sequence_tokens, capacity.pages * PAGE_TOKENS)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, Row] = {}  # oldest first
        self.in_flight: deque[Step] = deque()
        self.outgrown: list[Sequence] = []  # that began on a larger group, and need one again
        self.preemptions = 0  # for the caller to drain
        self._budget = capacity.step_tokens
        self._free_rows = list(reversed(range(capacity.rows)))
        self._steps = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Frees its pages at once. Steps run in order, so a late one harms no new owner."""
        self.waiting.pop(sequence, None)
        if row := self.running.pop(sequence, None):
            row.released = True
            self.pool.release(row.pages)
            self._free_rows.append(row.index)

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to do until a result or a request arrives."""
        if len(self.in_flight) == STEPS_IN_FLIGHT:
            return None
        self._admit()
        crashed = [row for row in self.running.values() if row.sequence.crashes]
        quarantined = [row for row in crashed if row.sequence.quarantined]
        if quarantined and self.in_flight:
            return None

        step = Step(self._steps + 1, self._budget)
        rows = quarantined[:1] or list(self.running.values())
        prompts = [row for row in rows if row.length > row.scheduled + 1]
        self._add_single_tokens(step, rows)
        self._add_prompts(step, [row for row in prompts if not row.released])
        if not step.rows:
            return None
        self._steps += 1
        self.in_flight.append(step)
        return step

    def expects(self, result: wire.StepResult) -> bool:
        step = self.in_flight[0] if self.in_flight else None
        return bool(step and (step.number, len(step.rows)) == (result.number, len(result.counts)))

    def apply(self, result: wire.StepResult) -> list[Output]:
        """Takes in the result of the oldest step in flight."""
        step, outputs, end = self.in_flight.popleft(), list[Output](), 0
        token_ids, scores = result.token_ids[:], dict(result.scores)
        for row, count, sampled in zip(step.rows, step.counts, result.counts[:], strict=True):
            end += sampled
            if row.released:
                continue
            sequence, entries = row.sequence, None
            row.computed += count
            if row.computed % PAGE_TOKENS < count:
                self._publish(row, row.computed - count)
            if row.computed > sequence.high_water_mark:
                sequence.high_water_mark, sequence.crashes = row.computed, 0
            if scores and (scored := scores.get(row.index)):
                sequence.prompt_scores += scored.prompt
                entries = iter(scored.output)
            for token_id in token_ids[end - sampled : end]:
                sequence.tokens.append(token_id)
                reason = sequence.finish_reason()
                entry = next(entries, None) if entries else None
                outputs.append(Output(sequence, token_id, entry, reason))
                if reason or token_id == NO_TOKEN:
                    self.remove(sequence)
                    break
                if row.grammar:
                    row.grammar.advance(token_id)
            if len(sequence.tokens) >= row.limit and not row.released:
                self.remove(sequence)
                self.outgrown.append(sequence)
        return outputs

    def _add_single_tokens(self, step: Step, rows: list[Row]) -> None:
        for row in rows:
            if row.length > row.scheduled + 1 or row.released or row.length >= row.limit:
                continue
            if row.grammar and row.length > len(row.sequence.tokens):
                continue  # Its next mask depends on a token that is still in flight.
            full = row.scheduled == len(row.pages) * PAGE_TOKENS
            if not step.budget or (full and not self._grow(row, step)):
                return
            step.add(row, 1)

    @staticmethod
    def _add_prompts(step: Step, rows: list[Row]) -> None:
        """Oldest first, but short ones may overtake with half the budget. Their pages are ready."""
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
        """Admits waiting sequences in order, for as long as the next step has tokens to spare."""
        if not self.waiting or not self._free_rows:
            return
        # The most that one prompt counts for, so as not to bar all others.
        half = -(-self._budget // 2)
        backlog = sum(min(row.backlog, half) for row in self.running.values())
        while self.waiting and self._free_rows and backlog < self._budget:
            sequence = next(iter(self.waiting))
            found = self.pool.find(sequence.reusable_keys())
            fresh = -(-len(sequence.tokens) // PAGE_TOKENS) - len(found)
            # Each running sequence keeps a page to grow into, or it would preempt the newcomer.
            if fresh + self.pool.cost(found) + len(self.running) > self.pool.available:
                return
            if self._about_to_be_cached(sequence, len(found)):
                return
            del self.waiting[sequence]
            self.pool.share(found)
            cached = len(found) * PAGE_TOKENS
            self.running[sequence] = Row(
                sequence,
                index=self._free_rows.pop(),
                pages=found + [self.pool.allocate() for _ in range(fresh)],
                limit=min(sequence.max_length, self.limit),
                length=len(sequence.tokens),
                scheduled=cached,
                computed=cached,
                grammar=sequence.request.grammar,
            )
            if not sequence.high_water_mark:
                sequence.max_length = min(sequence.max_length, self.limit)
                sequence.cached_tokens = min(cached, len(sequence.request.prompt))
            if sequence.scoring_prompt:
                sequence.prompt_scores.clear()
            backlog += min(len(sequence.tokens) - cached, half)

    def _about_to_be_cached(self, sequence: Sequence, page: int) -> bool:
        """Whether another sequence is computing the first page that this one lacks."""
        end = (page + 1) * PAGE_TOKENS
        return page < sequence.reusable_pages and any(
            row.computed < end <= len(other.tokens)
            and other.page_key(page) == sequence.page_key(page)
            for other, row in self.running.items()
        )

    def _grow(self, row: Row, step: Step) -> bool:
        """Gives the row one more page, preempting the youngest sequences if need be."""
        while not self.pool.available:
            youngest = next(reversed(self.running))
            self.remove(youngest)
            youngest.preemptions += 1
            self.preemptions += 1
            self.waiting[youngest] = None
            self.waiting.move_to_end(youngest, last=False)
            if youngest is row.sequence:
                return False
        page = self.pool.allocate()
        step.new_pages += (row.index, len(row.pages), page)
        row.pages.append(page)
        return True

    def _publish(self, row: Row, start: int) -> None:
        """Offers the cache the pages that it has filled since `start`."""
        for index in range(start // PAGE_TOKENS, row.computed // PAGE_TOKENS):
            self.pool.publish(row.pages[index], row.sequence.page_key(index))
