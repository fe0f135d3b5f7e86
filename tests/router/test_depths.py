"""How deep the real drafters go, on a simulated device whose steps have a made-up cost."""

import pytest

from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.speculation.costs import Costs
from shardline_router.speculation.ngram import Ngram
from shardline_router.speculation.on_shards import OnShards
from tests.rig.bench import Bench, assert_all_right
from tests.rig.simulation import WEIGHTS, sequence


def roofline(tokens):
    """Bound by memory up to five tokens, and by arithmetic past that."""
    return max(25, 5 * tokens)


class Timed(Bench):
    slowness = 1

    def __init__(self, drafter_cost=0.3, pause=0.5, wrong_every=10**9):
        super().__init__(pages=256, rows=16, step_tokens=128, draws=128)
        self.scheduler, self.clock, run = Scheduler(self.capacity, WEIGHTS), 0, self.group.run
        self.group.wrong_every, self.pauses, self._was_sent = wrong_every, 0, False

        def timed(step, late_masks):
            result, plan = run(step, late_masks), step.drafting
            later = [
                sum(each > n for each in plan.depths) for n in range(1, max([0, *plan.depths]))
            ]
            timing, passes = result.timing, [sum(plan.counts), *later] if plan.rows else []
            timing.idle = pause * (not self._was_sent)
            timing.verifying = self.slowness * roofline(sum(step.counts))
            timing.drafting = self.slowness * drafter_cost * sum(map(roofline, passes))
            self.clock += timing.idle + timing.drafting + timing.verifying
            self.pauses += not self._was_sent
            self._was_sent = bool(self.sent)
            return result

        self.group.run = timed

    def audit(self):
        """Other tests do that, and it is slow."""

    def serve(self, method, prompts, max_tokens=100):
        """Returns how long they took together."""
        began, sequences = self.clock, [sequence(each, max_tokens) for each in prompts]
        self.finished.clear()
        for each in sequences:
            each.drafter = method and method(each.request)
        self.run(*sequences)
        assert_all_right(self, sequences)
        for each in sequences if method else ():
            each.drafter.finish(each.tokens)
        return self.clock - began


def speed_up(method, batches, max_tokens=100, **device):
    plain, drafting = Timed(**device), Timed(**device)
    times = [
        (plain.serve(None, b, max_tokens), drafting.serve(method, b, max_tokens)) for b in batches
    ]
    return sum(before for before, _ in times) / sum(after for _, after in times)


@pytest.mark.parametrize(("wrong_every", "least"), [(10**9, 2), (3, 1.3), (1, 0.97)])
def test_a_draft_model_gains_what_it_can_and_a_useless_one_costs_little(wrong_every, least):
    batches = [[[n] * 20] for n in range(3)]
    assert speed_up(OnShards(8, True), batches, wrong_every=wrong_every) > least


def test_a_busy_device_gets_no_drafts():
    batch = [[n] * 20 for n in range(16)]
    assert speed_up(OnShards(8, True), [batch], max_tokens=30) > 0.98


def test_a_draft_model_does_not_catch_up_with_a_long_prompt_for_a_short_answer():
    bench = Timed()
    bench.serve(method := OnShards(8, True), [[1] * 60], max_tokens=30)
    before = bench.group.drafter_tokens
    bench.serve(method, [[2] * 400], max_tokens=10)
    assert 0 < before == bench.group.drafter_tokens


def test_the_ceiling_holds():
    bench = Timed()
    bench.serve(OnShards(2, True), [[1]])
    assert max(draws for step in bench.steps for draws in step.draws) == 3


def test_ngram_costs_little_on_new_text_and_gains_on_text_that_it_has_seen():
    assert speed_up(Ngram(16), [[[n] * 20] for n in range(3)]) > 0.97
    assert speed_up(Ngram(16), [[[1] * 20]] * 4) > 2


def test_it_waits_for_a_result_only_where_that_costs_less_than_it_gains():
    def pauses(pause):
        bench, method = Timed(pause=pause), Ngram(4)
        for _ in range(3):
            bench.serve(method, [[1]])
        return bench.pauses

    assert pauses(0.01) > 4 * pauses(100)


def costs_after(*steps):
    costs = Costs()
    for step in steps:
        (costs.add_decodes if len(step) == 3 else costs.add_prompts)(*step)
    return costs


def test_costs_survive_one_slow_pass_and_forget_old_ones():
    costs = costs_after((101, 426), (1, 0, 26), (1, 0, 90), (1, 0, 26), (1, 3, 900))
    assert [costs.verifying(1, drafts) for drafts in (0, 3, 50, 200)] == [26, 38, 226, 426]
    for _ in range(1100):
        costs.add_decodes(1, 3, 30)
    assert (costs.knows(1), costs.verifying(1, 3)) == (False, 30)


def test_a_machine_that_slows_down_makes_no_size_look_cheap():
    costs = costs_after(*[(1, 0, 25)] * 2, *[(1, 7, 40)] * 2, *[(1, 0, 25)] * 2, *[(1, 0, 50)] * 9)
    assert (costs.verifying(1, 0), costs.verifying(1, 7)) == (50, 80)


def test_one_sequences_cheap_drafts_say_nothing_of_many_sequences():
    one = [*[(1, 0, 25)] * 2, *[(1, 16, 60)] * 2]
    costs = costs_after((116, 490), *one, *[(16, 0, 90)] * 2)
    assert costs.verifying(16, 1) == 94


def test_a_slow_spell_does_not_turn_the_drafter_off():
    bench, method = Timed(wrong_every=5), OnShards(8, True)
    usual = [bench.serve(method, [[n] * 20]) for n in range(2)][-1]
    bench.slowness = 4
    bench.serve(method, [[2] * 20])
    bench.slowness = 1
    bench.serve(method, [[3] * 200], max_tokens=8)
    assert bench.serve(method, [[4] * 20]) < 1.2 * usual
