"""Launches per step are held to their target. Host time is printed beside its own."""

import pytest

from standin.counts import CASES, HEADING, MOST_LAUNCHES, TARGETS, measure, row


@pytest.fixture(scope="module")
def costs(record_table):
    costs = {cost.case.name: cost for cost in measure(CASES)}
    record_table(HEADING, *map(row, costs.values()), TARGETS)
    return costs


@pytest.mark.parametrize("case", [case for case in CASES if not case.eager], ids=lambda c: c.name)
def test_a_step_replays_with_few_launches(costs, case):
    cost = costs[case.name]
    assert cost.step.graphs
    assert cost.step.launches < MOST_LAUNCHES


def test_after_start_up_nothing_is_compiled_captured_or_waited_for(costs):
    late = {name: (c.whole.modules, c.whole.captures, c.whole.waits) for name, c in costs.items()}
    assert late == dict.fromkeys(costs, (0, 0, 0))


def test_an_eager_step_launches_each_layers_kernels(costs):
    for cost in (costs[case.name] for case in CASES if case.eager):
        assert cost.step.graphs == 0
        assert cost.names.count("cuBLAS matmul") == 4 * 32 + 1  # four a layer, and the logits
