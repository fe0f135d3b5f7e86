"""Chooses how many drafts each sequence gets: as many as give the step most tokens a second.

A draft is worth the chance that it and all before it are accepted. Drafts are added in order of
worth, and the step stops where its expected tokens over its measured cost are highest. That is at
none if the device is already busy or the drafts are poor.

The router's drafts follow from tokens that a step in flight may still be sampling. They can be sent
at once, if they guess those too, or after its result, which leaves the group idle for a moment.
Whichever promises more is done.
"""

from collections import Counter, deque
from itertools import accumulate, takewhile
from math import prod
from operator import mul
from statistics import median_low
from typing import NamedTuple

from shardline_protos import wire_pb2 as wire
from shardline_router.scheduling.step import Draft, Row, Step
from shardline_router.speculation.costs import Costs
from shardline_router.speculation.interface import Drafter, Proposal

_LEAST_GAIN = 1.02  # Any less is within the error of the costs.
_LEAST_WORTH = 0.1
_LEAST_RETURN = 2  # on catching up, which is paid at once for a gain that is only expected
_TRIAL_TOKENS = 128  # that a drafter takes in before it is known what they cost
_MOST_SEQUENCES = 128  # Past that a step has little to gain, and the router no time to look for it.
_SEQUENCES_PER_REST = 3  # The more there are, the longer it waits to look again after a miss.


class _Offer(NamedTuple):
    worths: list[float]  # of each draft
    token_ids: list[int] | None
    unseen: int = 0
    horizon: int = 0


class _Choice(NamedTuple):
    rate: float  # expected tokens a second
    depths: dict[Row, int]


class Depths:
    """One group's, for one epoch. Either all of its sequences have a drafter, or none has."""

    def __init__(self, step_tokens: int, pipelined: bool) -> None:
        self._step_tokens, self._pipelined = step_tokens, pipelined
        self._costs = Costs()
        self._pauses = deque([0.0], maxlen=9)  # that waiting for a result has caused
        self._waited_for = -1  # the number of the last step that it did wait for
        self._resting = 0  # steps for which it is not to look for drafts

    def choose(self, rows: list[Row], spare: int, ahead: Step | None) -> dict[Row, Draft] | None:
        """At most `spare` drafts for these decodes. None if it would wait for the step `ahead`."""
        if not (rows and rows[0].sequence.drafter and self._may_draft(len(rows), spare)):
            return {}
        now, later = dict[Row, _Offer](), dict[Row, _Offer]()
        for row in rows:
            # After a crash it goes without, in case the drafts were the cause.
            sequence = row.sequence
            if sequence.drafter and row.most_drafts and not (sequence.lagging or sequence.crashes):
                now[row], later[row] = _offers(row, sequence.drafter, ahead)
        if self._pipelined and ahead:  # Its first stage would idle until its last had drafted.
            now = later = {row: each for row, each in now.items() if each.token_ids is not None}
        choice = self._affordable(len(rows), now, spare, 0)
        if ahead and later != now:
            patient = self._affordable(len(rows), later, spare, median_low(self._pauses))
            if patient.rate > choice.rate:
                self._waited_for = ahead.number
                return None
        self._resting = 0 if choice.depths else len(rows) // _SEQUENCES_PER_REST
        return self._drafts(choice, now)

    def learn(self, step: Step, result: wire.StepResult) -> None:
        if not (step.rows and step.rows[0].sequence.drafter):
            return
        self._resting = max(self._resting - 1, 0)
        timing, only_decodes = result.timing, step.counts == step.draws
        if only_decodes:
            sequences = len(step.rows)
            self._costs.add_decodes(sequences, sum(step.counts) - sequences, timing.verifying)
        else:
            self._costs.add_prompts(sum(step.counts), timing.verifying)
        if step.number == self._waited_for + 1 and only_decodes:
            self._pauses.append(timing.idle)
        if made := [draft for draft in step.drafts.values() if draft.intake]:
            passes = max(1, *(draft.depth for draft in made))
            tokens = sum(draft.intake + max(draft.depth - 1, 0) for draft in made)
            self._costs.add_drafting(-(-tokens // passes), timing.drafting / passes)
        for row, sampled in zip(step.rows, result.counts, strict=True):
            if sampled and row.sequence.drafter and not row.released:
                draft = step.drafts.get(row)
                drafted = draft.depth if draft and draft.intake else 0
                row.sequence.drafter.observe(drafted, min(drafted, sampled - 1))

    def _may_draft(self, sequences: int, spare: int) -> bool:
        """It first lets a step of this size run without drafts, to have a cost to compare with."""
        has_room = spare > 0 and sequences <= _MOST_SEQUENCES
        return has_room and not self._resting and self._costs.knows(sequences)

    def _affordable(
        self, sequences: int, offers: dict[Row, _Offer], spare: int, pause: float
    ) -> _Choice:
        """Leaves out the sequences that would end before catching up with them had paid."""
        plain = sequences / self._costs.verifying(sequences, 0)
        while True:
            choice = self._best(sequences, offers, spare, pause)
            if choice.rate < plain * _LEAST_GAIN:
                return _Choice(plain, {})
            # What each of them saves the group, for each token of its own.
            saving = (1 / plain - 1 / choice.rate) * sequences / len(choice.depths)
            dear = [
                row
                for row in choice.depths
                if (offers[row].unseen - 1) * self._costs.catching_up * _LEAST_RETURN
                > offers[row].horizon * saving
            ]
            if not dear:
                return choice
            offers = {row: offer for row, offer in offers.items() if row not in dear}

    def _best(self, sequences: int, offers: dict[Row, _Offer], spare: int, pause: float) -> _Choice:
        each = [(worth, row) for row, offer in offers.items() for worth in offer.worths]
        each = sorted(each, key=lambda draft: -draft[0])[:spare]
        depths, tokens, passes, drafter_tokens = Counter[Row](), float(sequences), 0, 0
        best, verifying = (0.0, 0), self._costs.verifying(sequences, 0)
        for count, (worth, row) in enumerate(each, 1):
            depths[row] += 1
            tokens += worth
            verifying = max(verifying, self._costs.verifying(sequences, count))  # despite noise
            seconds = pause + verifying
            if offers[row].token_ids is None:
                passes = max(passes, depths[row])
                drafter_tokens += 1 + (depths[row] == 1 and offers[row].horizon > 0)
            if passes > 1 and not self._costs.catching_up:
                break  # Its first trial is a cheap one.
            if passes:
                seconds += passes * self._costs.drafting(-(-drafter_tokens // passes))
            if tokens / seconds > best[0]:
                best = tokens / seconds, count
        return _Choice(best[0], Counter(row for _, row in each[: best[1]]))

    def _drafts(self, choice: _Choice, offers: dict[Row, _Offer]) -> dict[Row, Draft]:
        """A drafter's first pass has a step's budget. Those far behind take several to catch up."""
        drafts, budget = {}, self._step_tokens
        budget = budget if self._costs.catching_up else min(budget, _TRIAL_TOKENS)
        for row, depth in sorted(choice.depths.items(), key=lambda each: offers[each[0]].unseen):
            _, token_ids, unseen, _ = offers[row]
            if token_ids is not None:
                drafts[row] = Draft(depth, token_ids[:depth])
            elif intake := min(unseen + 1, budget):
                drafts[row] = Draft(depth if intake > unseen else 0, None, unseen, intake)
                budget -= intake
        return drafts


def _offers(row: Row, drafter: Drafter, ahead: Step | None) -> tuple[_Offer, _Offer]:
    """Its best for a step that is sent now, and what it can expect once the one ahead is back."""
    sequence, most = row.sequence, min(drafter.depth, row.most_drafts)
    unknown = row.length - len(sequence.tokens)
    proposals = [drafter.propose(sequence.tokens, unknown + most)]
    if sequence.forced:
        proposals.append(Proposal([1] * len(sequence.forced), sequence.forced))
    in_flight = ahead.drafts[row].token_ids if ahead and row in ahead.drafts else []
    now, later = [], []
    for chances, token_ids, horizon in proposals:
        if token_ids is None:
            unseen = 0 if horizon is None else min(row.unseen, row.scheduled)
            has_begun = row.scheduled > row.allocation.cached  # A head needs its last hidden state.
            now.append(_Offer(_worths(chances[: most * has_begun]), None, unseen, horizon or 0))
            later.append(now[-1])
            continue
        drafts = token_ids[unknown : unknown + most]
        agrees = unknown < 2 or in_flight == token_ids[: unknown - 1]
        lead = prod(chances[:unknown]) * agrees
        now.append(_Offer(_worths(chances[unknown : unknown + most], lead), drafts))
        later.append(_Offer(_worths(chances[: len(drafts)]), drafts))
    return max(now, key=_total), max(later, key=_total)


def _worths(chances: list[float], lead: float = 1) -> list[float]:
    products = accumulate(chances, mul)
    return [*takewhile(_LEAST_WORTH.__le__, (lead * each for each in products))]


def _total(offer: _Offer) -> float:
    return sum(offer.worths)
