"""Steps that sample several tokens for a sequence give the very bits of steps that sample one."""

import random

import pytest

from tests.rig.checkpoints import VOCABULARY, edit_weights, save_gpt2, save_llama
from tests.rig.families import FAMILIES
from tests.rig.local import LocalEngine
from tests.rig.oracle import random_prompt
from tests.rig.simulation import Guesser, Trusted

OPTIONS = [
    {"temperature": 0, "logprobs": 2, "prompt_logprobs": 1},
    {"seed": 1},
    {"seed": 2, "top_p": 0.8, "logprobs": 0},
    {"seed": 3, "repetition_penalty": 1.4, "frequency_penalty": 0.5, "logprobs": 1},
    {"seed": 4, "logit_bias": {7: 100}, "stop_token_ids": [7], "min_tokens": 22},
]
REGEX = {"structured_outputs": {"regex": "([a-e]{2} the router, ){30}"}, "ignore_eos": False}
MASKED = [
    {"seed": 5, "top_k": 4, **REGEX},
    {"seed": 6, "allowed_token_ids": [*range(60, 90)], "bad_words": ["ab", "c"], "logprobs": 1},
]


def run(engine, options, max_tokens, drafters=()):
    """Returns the outputs, and how many steps they took."""
    prompts = [random_prompt(3 + 7 * n) for n in range(len(options))]
    cases, before = zip(prompts, options, strict=True), engine.steps
    requests = [engine.request(p, **{"max_tokens": max_tokens} | o) for p, o in cases]
    return engine.run(requests, drafters), engine.steps - before


def check(engine, options, max_tokens, guesses):
    """Returns how many steps it took without drafts, and with each kind."""
    plain, steps = run(engine, options, max_tokens)
    wholes = [[*random_prompt(3 + 7 * n), *each.token_ids] for n, each in enumerate(plain)]
    counts = [steps]
    for guess in guesses:
        drafted, steps = run(engine, options, max_tokens, [Guesser(w, *guess) for w in wholes])
        assert drafted == plain
        counts.append(steps)
    return counts


def random_options(dice):
    some = {
        "temperature": dice.choice([0, 0.5, 1.3]),
        "top_k": dice.randint(1, 40),
        "top_p": dice.uniform(0.3, 1),
        "min_p": dice.uniform(0, 0.2),
        "repetition_penalty": dice.uniform(0.8, 1.5),
        "presence_penalty": dice.uniform(-1, 1),
        "frequency_penalty": dice.uniform(-1, 1),
        "logit_bias": {dice.randrange(VOCABULARY): dice.uniform(-5, 5) for _ in range(9)},
        "stop_token_ids": dice.sample(range(VOCABULARY), 20),
        "min_tokens": dice.randint(0, 8),
        "max_tokens": dice.randint(8, 30),
        "logprobs": dice.randint(0, 3),
        "prompt_logprobs": dice.randint(0, 1),
    }
    chosen = {name: value for name, value in some.items() if dice.random() < 0.4}
    if (masked := dice.choice([{}, {}, *MASKED])) is MASKED[0]:  # A grammar decides the end.
        chosen |= {"stop_token_ids": [], "min_tokens": 0}
    return masked | chosen | {"seed": dice.getrandbits(40)}


@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("gemma2", 2), ("qwen3.5", 2)])
def test_right_wrong_and_mixed_drafts_change_no_bit(tmp_path, family, ranks):
    engine = LocalEngine(FAMILIES[family](tmp_path), ranks=ranks)
    plain, right, mixed, wrong = check(engine, OPTIONS + MASKED, 40, [(4, 1000), (5, 7), (3, 1)])
    assert right < plain / 3
    assert right < mixed < wrong <= plain


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_change_no_bit_in_any_family(tmp_path, family):
    engine = LocalEngine(FAMILIES[family](tmp_path))
    plain, drafted = check(engine, [*OPTIONS, MASKED[1]], 70, [(5, 7)])
    assert drafted < plain


@pytest.fixture(scope="module")
def draft_models(llama, tmp_path_factory):
    def nudge(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] *= 0.8

    edit_weights(near := save_llama(tmp_path_factory.mktemp("near")), nudge)
    windowed = FAMILIES["gemma4, shared kv"](tmp_path_factory.mktemp("windowed"))
    return {
        "itself": {"model": llama},
        "near": {"model": near, "quantization": "int8"},
        "narrower": {"model": save_gpt2(tmp_path_factory.mktemp("other"), vocab_size=352)},
        "windowed": {"model": windowed},
    }


@pytest.mark.parametrize(
    ("kind", "ranks", "seeds"),
    [
        ("near", 1, range(4)),
        ("narrower", 2, range(1)),
        *(
            pytest.param(kind, ranks, range(4, 24), marks=pytest.mark.full)
            for kind in ("itself", "near", "narrower", "windowed")
            for ranks in (1, 3)
        ),
    ],
)
def test_no_drafter_changes_a_bit_under_any_options(llama, draft_models, kind, ranks, seeds):
    sizes = {"ranks": ranks, "max_num_batched_tokens": 40}
    plain = LocalEngine(llama, **sizes)
    engine = LocalEngine(llama, speculative_config=draft_models[kind], **sizes)
    for dice in map(random.Random, seeds):
        options = [random_options(dice) for _ in range(5)]
        expected, _ = run(plain, options, 24)
        noise = [dice.randrange(VOCABULARY) for _ in range(99)]
        drafters = [dice.choice([Trusted(1), Trusted(5), Guesser(noise)]) for _ in options]
        assert run(engine, options, 24, drafters)[0] == expected


def test_a_draft_model_samples_with_its_targets_noise_penalties_and_biases(llama, draft_models):
    """So the target's own twin is never wrong, however far behind it starts."""
    engine = LocalEngine(llama, speculative_config=draft_models["itself"])
    for options in [*OPTIONS[:4], {"seed": 9, "logit_bias": {7: 3}, "temperature": 2}]:
        _, steps = run(engine, [options], 41, [Trusted(3)])
        assert steps == 1 + 40 / 4


def test_tokens_that_a_grammar_forces_are_free_drafts(llama):
    engine, text = LocalEngine(llama), "[0-9] The router holds every request's tokens, and [0-9]"
    options = [{"seed": 1, "structured_outputs": {"regex": text}, "ignore_eos": False}]
    (plain, steps), (forced, fewer) = (run(engine, options, 99, d) for d in ([], [Guesser([], 8)]))
    assert forced == plain
    assert fewer < steps / 2


@pytest.mark.triton
@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_drafts_change_no_token_on_the_triton_kernels(tmp_path, family):
    options = [{"temperature": 0}, {"seed": 3, "frequency_penalty": 0.5}]
    engine = LocalEngine(FAMILIES[family](tmp_path), kernels="triton")
    plain, drafted = check(engine, options, 8, [(2, 6)])
    assert drafted < plain
