"""What prompt lookup proposes, and what `--speculative-config` takes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from shardline_router.settings import RouterSettings
from shardline_router.speculation.ngram import Ngram
from tests.rig.simulation import sequence


def drafter_for(method, prompt=(0,), **options):
    return method(sequence(prompt, **options).request)


def shared_end(tokens, end):
    """How many tokens before `end` are also the last."""
    return next((n for n in range(end) if tokens[end - 1 - n] != tokens[-1 - n]), end)


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4), min_size=1, max_size=7))
def test_it_proposes_what_followed_a_longest_match(arrivals):
    drafter, tokens = drafter_for(Ngram(4)), []
    for new in arrivals:
        tokens += new
        chances, token_ids, _ = drafter.propose(tokens, 4)
        lengths = {end: shared_end(tokens, end) for end in range(1, len(tokens))}
        longest = max(lengths.values(), default=0)
        fitting = [(tokens[end:] * 4)[:4] for end, n in lengths.items() if n == longest > 0]
        assert token_ids in (fitting or [[]])
        assert len(chances) == len(token_ids)


def test_an_edit_goes_on_from_where_it_broke_off():
    source = [10, 11, 12, 13, 14, 15, 1, 20, 21, 1, 30, 31]
    drafter, tokens = drafter_for(Ngram(2)), [*source, 99]
    for token_id in 10, 11, 12, 13, 14, 77, 1:
        tokens.append(token_id)
        proposal = drafter.propose(tokens, 2)
    assert proposal.token_ids == [20, 21]


def test_outputs_are_remembered_under_their_salt_alone():
    method = Ngram(8)
    drafter_for(method, [1, 2], cache_salt="ours").finish([1, 2, 5, 6, 7])
    proposals = [
        drafter_for(method, cache_salt=salt).propose(tokens, 8).token_ids
        for salt, tokens in [("ours", [9, 5]), ("theirs", [9, 5]), ("ours", [9, 1]), ("ours", [7])]
    ]
    assert proposals == [[6, 7], [], [], []]


def test_what_it_remembers_is_bounded():
    method = Ngram(8)
    for salt in range(300):
        method.remember(str(salt), [1])
    method.remember("299", [2] * 50_000)
    assert [len(method.recall(salt)) for salt in ("0", "298", "299")] == [0, 2, 32_768]


def test_its_chances_follow_what_the_sequence_goes_on_to_write():
    def chance(token_after):
        drafter, tokens = drafter_for(Ngram(1)), []
        for n in range(40):
            for token_id in 1000 + n, 1, token_after(n):
                tokens.append(token_id)
                drafter.propose(tokens, 1)
        return drafter.propose([*tokens, 5, 1], 1).chances[0]

    assert chance(lambda n: 100 + n) < 0.05 < 0.8 < chance(lambda _: 2)


def speculation(given):
    return RouterSettings(model="m", speculative_config=given).speculative_config


def test_vllms_spellings_are_understood():
    lookup = '{"model": "[ngram]", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'
    assert speculation(lookup) == {"method": "ngram", "num_speculative_tokens": 5}
    assert speculation({"method": "deepseek_mtp", "model": None}) == {"method": "mtp"}
    assert speculation({"model": "d", "draft_tensor_parallel_size": 1}) == {"model": "d"}


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ("{", "it is not JSON"),
        ({"method": "medusa"}, "method: input should be 'ngram', 'draft_model', 'eagle3' or 'mtp'"),
        ({"method": "eagle3"}, "the method eagle3 needs a model"),
        ({"num_speculative_tokens": 3}, "it needs a method: ngram, draft_model, eagle3, mtp"),
        ({"method": "ngram", "model": "d"}, "the method ngram takes no model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens: input should"),
        ({"method": "ngram", "depth": 1}, "depth: there is no such key; these are: method, model"),
    ],
)
def test_a_bad_config_is_refused_by_name(config, fault):
    with pytest.raises(ValidationError, match=fault):
        speculation(config)
