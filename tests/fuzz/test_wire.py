"""Junk from a shard harms neither the router nor any other group's streams."""

import math
from collections import Counter

import pytest

from tests.fuzz.cluster import VOCABULARY, Cluster, any_junk, check_junk
from tests.rig.local import served_model


@pytest.fixture
def model(llama):
    return served_model(llama)


def test_any_report(fuzz, model):
    kinds = ["report", "capacity"]
    fuzz(20, lambda dice: any_junk(dice, kinds), lambda given: check_junk(model, *given))


def test_any_result(fuzz, model):
    kinds = ["result", "result", "drafts", "any", "bytes"]
    fuzz(20, lambda dice: any_junk(dice, kinds), lambda given: check_junk(model, *given))


def run_with(model, body, stages=2, **fields):
    """With those fields in each such message of the odd group. Counts the messages that it sent."""
    sent = Counter()

    def spoil(message):
        sent[kind := message.WhichOneof("body")] += 1
        for name, change in fields.items() if kind == body else ():
            part = getattr(message, body)
            value = change(getattr(part, name))
            part.ClearField(name)
            part.MergeFrom(type(part)(**{name: value}))
        return message.SerializeToString()

    Cluster(model, stages, spoil).run(turns=8)
    return sent


def test_a_group_that_only_has_a_bad_clock_goes_on(model, caplog):
    sent = run_with(model, "result", timing=lambda _: {"idle": -1, "verifying": math.nan})
    assert sent["drafts"]
    assert sent["result"] > 2
    assert "no step" not in caplog.text


@pytest.mark.parametrize(
    ("body", "field", "change"),
    [
        ("result", "token_ids", lambda ids: [-2] * len(ids)),
        ("result", "token_ids", lambda ids: [VOCABULARY] * len(ids)),
        ("result", "token_ids", lambda ids: ids[1:]),
        ("result", "counts", lambda counts: [-count for count in counts]),
        ("drafts", "token_ids", lambda ids: [-1] * len(ids)),
        ("drafts", "token_ids", lambda ids: [*ids, 1]),
        ("drafts", "number", lambda number: number + 9),
    ],
)
def test_a_shard_whose_tokens_fit_no_step_is_dropped(model, caplog, body, field, change):
    run_with(model, body, **{field: change})
    assert f"sent {'drafts that fit' if body == 'drafts' else 'a result that fits'}" in caplog.text
