"""The stage that checks that right drafts are accepted, and that drafts change no answer."""

import json

from benchmarks.gpu_check import accuracy
from benchmarks.gpu_check.accuracy import FACTORS, SCORED
from benchmarks.gpu_check.serving import SHARED_GPU, save_checkpoint
from benchmarks.gpu_check.speculation import compile_ahead, draft_counts
from shardline.outputs import join
from tests.rig.oracle import random_prompt

PLAIN = "no drafter"
# A random model has many near ties. One that rounds the other way loses every draft after it.
LEAST_ACCEPTED = 0.5


def drafters(stage):
    save_checkpoint(stage)
    cases = [PLAIN, "ngram", "draft_model", "eagle3"]
    outputs = dict(zip(cases, stage.each(try_out, cases), strict=True))
    for method in "ngram", "draft_model":
        if outputs[method] and outputs[PLAIN]:
            compare(stage, method, outputs[method], outputs[PLAIN])


def prompts_of(mode):
    return [random_prompt(length) for length in mode.family_prompts[::-3]]


def try_out(stage, method):
    with stage.attempt(method):
        return compile_ahead(stage) if method == "eagle3" else serve(stage, method)
    return None


def serve(stage, method):
    """The draft model is the target itself. The n-gram drafter has seen each answer once."""
    model, settings = stage.folder / "model", SHARED_GPU | {"max_num_seqs": 8}
    if method != PLAIN:
        own = {"model": str(model)} if method == "draft_model" else {}
        settings["speculative_config"] = json.dumps({"method": method} | own)

    def answers():
        """One at a time, which is when drafts pay most."""
        options = SCORED | {"max_tokens": stage.mode.drafted_output}
        return [join(server.client.generate(each, **options)) for each in prompts_of(stage.mode)]

    with stage.serve(method, model, **settings) as server:
        if method == "ngram":
            answers()
        before, wholes = draft_counts(server), answers()
        drafted, accepted = draft_counts(server, since=before)
    if method != PLAIN:
        result, is_high = f"{accepted} of {drafted} drafts", accepted > LEAST_ACCEPTED * drafted
        stage.check(f"{method}, accepted", result, is_high, drafted=drafted, accepted=accepted)
    return wholes


def compare(stage, method, wholes, plain):
    found = accuracy.compare(stage.folder / "model", prompts_of(stage.mode), wholes)
    stage.check(method, str(found), found.is_right, errors=found.errors)
    # Each of two tokens' logprobs may be off by the bound.
    tolerance = 2 * FACTORS["max"] * found.errors["max"][1]
    gaps = [gap for pair in zip(wholes, plain, strict=True) if (gap := parting(*pair)) is not None]
    result = f"{len(wholes) - len(gaps)} of {len(wholes)} answers are the same"
    if gaps:
        result += f"; the rest part at ties within {max(gaps):.3f} (at most {tolerance:.3f})"
    stage.check(f"{method}, against no drafter", result, all(gap <= tolerance for gap in gaps))


def parting(whole, plain):
    """Where they first differ, how much less likely the plain run found the other's token."""
    for token_id, entry in zip(whole.token_ids, plain.logprobs, strict=True):
        if token_id != entry.token_id:
            scores = {each.token_id: each.logprob for each in entry.top}
            return entry.logprob - scores.get(token_id, float("-inf"))
    return None
