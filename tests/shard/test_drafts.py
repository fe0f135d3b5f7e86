"""Steps that sample several tokens for a sequence give the very bits of steps that sample one."""

import pytest

from tests.rig.families import FAMILIES
from tests.rig.local import LocalEngine
from tests.rig.oracle import random_prompt
from tests.rig.simulation import Guesser

OPTIONS = [
    {"temperature": 0, "logprobs": 2, "prompt_logprobs": 1},
    {"seed": 1},
    {"seed": 2, "top_p": 0.8, "logprobs": 0},
    {"seed": 3, "repetition_penalty": 1.4, "frequency_penalty": 0.5, "logprobs": 1},
    {"seed": 4, "logit_bias": {7: 100}, "stop_token_ids": [7], "min_tokens": 22},
]


def check(engine, options, max_tokens, guesses):
    """Returns how many steps it took without drafts, and with each kind."""
    prompts = [random_prompt(3 + 7 * n) for n in range(len(options))]

    def run(drafters):
        before, cases = engine.steps, zip(prompts, drafters, options, strict=True)
        requests = [engine.request(p, drafter=d, max_tokens=max_tokens, **o) for p, d, o in cases]
        return engine.run(requests), engine.steps - before

    plain, steps = run([None] * len(prompts))
    counts = [steps]
    for depth, wrong_every in guesses:
        wholes = [[*prompt, *whole.token_ids] for prompt, whole in zip(prompts, plain, strict=True)]
        drafted, steps = run([Guesser(tokens, depth, wrong_every) for tokens in wholes])
        assert drafted == plain
        counts.append(steps)
    return counts


@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("gemma2", 2)])
def test_right_wrong_and_mixed_drafts_change_no_bit(tmp_path, family, ranks):
    engine = LocalEngine(FAMILIES[family](tmp_path), ranks=ranks)
    plain, right, mixed, wrong = check(engine, OPTIONS, 40, [(4, 1000), (5, 7), (3, 1)])
    assert right < plain / 3
    assert right < mixed < wrong == plain


@pytest.mark.triton
@pytest.mark.full
def test_drafts_change_no_token_on_the_triton_kernels(llama):
    options = [{"temperature": 0}, {"seed": 3, "frequency_penalty": 0.5}]
    plain, drafted = check(LocalEngine(llama, kernels="triton"), options, 8, [(2, 6)])
    assert drafted < plain
