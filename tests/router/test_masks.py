"""Masks that follow their steps: in the scheduler, and on the masker's threads."""

import asyncio
import random
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_router import masker as masker_module
from shardline_router.masker import Masker
from shardline_router.scheduling.sequence import Lookahead
from shardline_router.text.grammars import Matcher
from tests.rig.bench import PROMPTS, WINDOWS, Bench, assert_all_right, drafted
from tests.rig.checkpoints import END, VOCABULARY
from tests.rig.local import served_model
from tests.rig.processes import PATIENCE
from tests.rig.simulation import mask_after, sequence

SEQUENCES = st.builds(
    drafted,
    PROMPTS,
    st.none() | st.tuples(st.integers(1, 6), st.integers(1, 30)),
    max_tokens=st.integers(1, 30),
    grammar=st.sampled_from([None, "any", "any"]),
    priority=st.integers(0, 1),
    prompt_logprobs=st.sampled_from([None, None, 0]),
)


class MaskedBench(Bench):
    """Does the engine's part. `is_late` says whether a sequence's mask has yet to come."""

    def __init__(self, is_late=lambda _: False, **sizes):
        super().__init__(**sizes)
        self.is_late = is_late

    def turn(self, times=1):
        for _ in range(times):
            self.plan()
            self.give_masks(self.is_late)
            super().turn()

    def late_masks(self):
        if not self.scheduler.owes_masks:
            return {}
        if self.scheduler.in_flight[0].awaits_drafts:
            self.scheduler.take_drafts(self.group.drafts)
        for each, drafts in self.scheduler.unmasked_drafts().items():
            masks = [mask_after(each.tokens + drafts[: n + 1]) for n in range(len(drafts))]
            if not self.is_late(each):  # Some stop short, as they do at a dead end.
                each.lookahead = Lookahead(drafts, masks[: 1 if self.is_late(each) else None])
        return self.scheduler.masks(overdue=True).masks

    def give_masks(self, is_late):
        for each in [*self.scheduler.running, *self.scheduler.waiting]:
            if each.constrained and not each.mask and not is_late(each):
                each.mask, each.lagging = mask_after(each.tokens), each.lagging and is_late(each)

    def finish(self):
        for _ in range(20_000):
            if not (self.scheduler.waiting or self.scheduler.running or self.sent):
                break
            self.turn()
        self.run()


def constrained(*prompt, max_tokens=8):
    return sequence(prompt, max_tokens, grammar="any")


@settings(max_examples=60)
@given(
    st.lists(SEQUENCES | st.sampled_from(["turn", "turn", "kill", 0, 1]), min_size=8, max_size=30),
    WINDOWS,
    st.integers(4, 12),
    st.integers(1, 5),
    st.integers(1, 48),
    st.integers(0, 99),
)
def test_late_masks_kills_and_cancellations_change_no_token(
    moves, windows, pages, rows, budget, seed
):
    sizes = {"pages": pages * len(windows), "windows": windows, "states": 0 if windows else pages}
    dice, live = random.Random(seed), []
    bench = MaskedBench(lambda _: dice.random() < 0.3, rows=rows, step_tokens=budget, **sizes)
    for move in moves:
        if move == "turn":
            bench.turn(3)
        elif move == "kill":
            bench.kill(kept_pages=dice.random() < 0.5)
        elif not isinstance(move, int):
            live.append(move)
            bench.scheduler.add(move)
        elif live and live[-move] not in bench.finished:
            bench.scheduler.remove(live.pop(-move))
    bench.finish()
    assert_all_right(bench, live)


@pytest.mark.parametrize("lateness", [0, 0.2])
def test_the_shards_drafts_are_masked_too(lateness):
    dice = random.Random(0)
    bench = MaskedBench(lambda _: dice.random() < lateness)
    live = [drafted([n], 3, max_tokens=40, grammar="any" if n else None) for n in range(3)]
    for each in live:
        bench.scheduler.add(each)
    bench.finish()
    assert_all_right(bench, live)
    assert any(step.drafting.reported for step in bench.steps)


def test_constrained_sequences_take_the_same_steps_as_free_ones():
    def steps(grammar):
        bench = MaskedBench()
        for n in range(6):
            bench.scheduler.add(sequence([n], max_tokens=12, grammar=grammar))
            bench.turn()
        bench.finish()
        return [step.counts for step in bench.steps]

    assert steps("any") == steps(None)


def test_a_step_waits_for_its_masks_until_they_are_overdue_and_only_once():
    slow, quick = constrained(1), constrained(2)
    bench = MaskedBench(lambda each: each is slow and len(each.tokens) > 1)
    bench.scheduler.add(slow)
    bench.scheduler.add(quick)
    bench.turn()
    bench.give_masks(bench.is_late)
    assert (bench.scheduler.owes_masks, bench.scheduler.masks()) == (True, None)
    bench.turn()
    while quick not in bench.finished:
        bench.plan()
        bench.give_masks(bench.is_late)
        bench.sent[0].masks.update(bench.scheduler.masks().masks)
        bench.turn()
    assert (len(slow.tokens), slow.lagging, len(bench.steps)) == (2, True, 8)
    bench.is_late = lambda _: False
    bench.finish()
    assert_all_right(bench, [slow, quick])


class Masking:
    """A masker, with the wait for its threads."""

    def __init__(self, *sequences):
        self._ready = asyncio.Event()
        self.masker, self.failures = Masker(self._ready.set), {}
        for each in sequences:
            self.masker.add(each)

    async def wait(self, *sequences):
        async with asyncio.timeout(PATIENCE):
            while not all(each.mask or each in self.failures for each in sequences):
                await self._ready.wait()
                self._ready.clear()
                self.failures |= self.masker.collect()

    def give(self, tokens):
        for each, token_id in tokens.items():
            each.append(token_id)
        self.masker.advance(tokens)

    async def step(self, *sequences):
        self.give(dict.fromkeys(sequences, 0))
        await self.wait(*sequences)


class Costly:
    """A grammar that spends so many seconds of its thread on a token, once it is let through."""

    error = ""

    def __init__(self, seconds=0.0):
        self.seconds, self.gate, self.threads = seconds, threading.Event(), set()
        self.gate.set()

    def mask(self):
        self.threads.add(threading.current_thread())
        return b"\1"

    def advance(self, _):
        assert self.gate.wait(PATIENCE)
        end = time.thread_time() + self.seconds
        while time.thread_time() < end:
            pass


def allowed(mask):
    return [n for n in range(VOCABULARY) if mask[n // 8] >> n % 8 & 1]


def test_a_batch_gives_each_grammar_the_masks_that_it_gives_alone(llama, monkeypatch):
    batches, advance_all = [], Matcher.advance_all
    monkeypatch.setattr(Matcher, "advance_all", lambda m: batches.append(m) or advance_all(m))
    monkeypatch.setattr(masker_module, "_MOST_ON_TRIAL", 0)

    async def walk():
        grammars, dice = served_model(llama).grammars, random.Random(0)
        rules = ["/[a-z ]{99}/", '"a"+ /[0-9]{99}/', "/(the|é|🙂){99}/", '"b"']
        alone = [await grammars.compile("grammar", f"start: {rule}", ()) for rule in rules]
        twins = {sequence([1], grammar=each.copy()): each for each in alone}
        *going, failing = twins
        masking = Masking(*twins)
        for _ in range(12):
            await masking.wait(*twins)
            assert [allowed(s.mask) for s in going] == [allowed(twins[s].mask()) for s in going]
            tokens = {s: dice.choice(allowed(s.mask)) for s in going}
            for each, token_id in tokens.items():
                twins[each].advance(token_id)
            masking.give(tokens | ({} if masking.failures else {failing: END}))
        assert list(masking.failures) == [failing]
        assert "the grammar cannot be enforced further" in str(masking.failures[failing])

    asyncio.run(walk())
    assert batches


@pytest.fixture
def fixed_thresholds(monkeypatch):
    """So that a busy machine's pace decides nothing."""
    for name, value in {"_SLOW_SHARE": 0, "_SLOW_BATCH_SHARE": 0, "_SLOW_SECONDS": 5e-3}.items():
        monkeypatch.setattr(masker_module, name, value)


def test_a_grammar_that_turns_slow_is_singled_out_and_forgiven_later(fixed_thresholds):
    async def run():
        sequences = culprit, *others = [sequence([1], grammar=Costly()) for _ in range(3)]
        masking, grammar = Masking(*sequences), culprit.request.grammar
        await masking.wait(*sequences)
        for seconds in [0] * 6 + [0.01] * 2:
            grammar.seconds = seconds
            await masking.step(*sequences)
        assert [each.lagging for each in sequences] == [True, False, False]

        grammar.seconds = 0
        grammar.gate.clear()
        masking.give({culprit: 0})
        for _ in range(10):
            await masking.step(*others)
        assert culprit.mask is None
        grammar.gate.set()
        await masking.wait(culprit)
        for _ in range(16):
            await masking.step(*sequences)
        assert not culprit.lagging
        assert threading.current_thread() not in grammar.threads

    asyncio.run(run())


def test_a_grammar_with_one_costly_mask_does_not_queue_behind_the_slowest(fixed_thresholds):
    async def run():
        sequences = healthy, *worst = [sequence([1], grammar=Costly()) for _ in range(3)]
        masking = Masking(*sequences)
        await masking.wait(*sequences)
        for each, seconds in zip(sequences, (0.006, 0.02, 0.02), strict=True):
            each.request.grammar.seconds = seconds
        await masking.step(*sequences)
        assert all(each.lagging for each in sequences)

        for each in worst:
            each.request.grammar.gate.clear()
        masking.give(dict.fromkeys(worst, 0))
        await masking.step(healthy)
        assert [each.mask for each in worst] == [None, None]
        for each in worst:
            each.request.grammar.gate.set()
        await masking.wait(*worst)

    asyncio.run(run())


def test_a_grammar_whose_mask_was_overdue_is_not_waited_for_again_at_once():
    async def run():
        masking = Masking(late := sequence([1], grammar=Costly()))
        await masking.wait(late)
        masking.give({late: 0})
        late.lagging = True  # as the scheduler marks it
        await masking.wait(late)
        await masking.step(late)
        assert late.lagging

    asyncio.run(run())


def test_the_mask_of_a_sequence_that_has_left_is_dropped():
    async def run():
        gone, staying = (sequence([1], grammar=Costly()) for _ in range(2))
        masking = Masking(gone, staying)
        await masking.wait(gone, staying)
        masking.give({gone: 0})
        masking.masker.remove(gone)
        for _ in range(8):
            await masking.step(staying)
        assert (gone.mask, masking.failures) == (None, {})

    asyncio.run(run())
