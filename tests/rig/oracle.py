"""What transformers says, in float32."""

import functools
import json
import random
from pathlib import Path

import pytest
import torch
import transformers

from tests.rig.checkpoints import VOCABULARY, auto_class


@functools.lru_cache(maxsize=2)
def reference_model(source):
    return load_reference(source, torch.float32)


def load_reference(source, dtype):
    """Of a model, an adapter, or the plain twin of a model that transformers cannot run."""
    if (adapter := Path(source, "adapter_config.json")).exists():
        import peft

        base = load_reference(json.loads(adapter.read_text())["base_model_name_or_path"], dtype)
        return peft.PeftModel.from_pretrained(base, str(source)).eval()
    source = twin if (twin := Path(source, "twin")).exists() else source
    model = auto_class(transformers.AutoConfig.from_pretrained(source)).from_pretrained(
        source,
        dtype=dtype,
        experts_implementation="eager",  # which alone takes any shape
    )
    if model.config.model_type == "gemma2":
        model.set_attn_implementation("eager")  # The default leaves out the soft cap.
    return model.eval()


@functools.cache
def reference_tokenizer(source):
    return transformers.AutoTokenizer.from_pretrained(source)


@torch.no_grad()
def reference_logits(source, token_ids, keep=0):
    """Row i predicts token i + 1. With `keep`, only that many last rows."""
    return reference_model(source)(torch.tensor([token_ids]), logits_to_keep=keep).logits[0]


def assert_greedy_matches(source, prompt, whole, tolerance):
    """By induction, a run whose every token is transformers' best is transformers' greedy run."""
    output = list(whole.token_ids)
    expected = reference_logits(source, prompt + output[:-1], keep=len(output)).log_softmax(-1)
    assert output == expected.argmax(-1).tolist()
    assert_scores_match(whole.logprobs, output, expected, tolerance)


def assert_agrees(source, prompt, whole, tolerance=1e-3):
    """For a greedy run with both kinds of logprobs."""
    assert_greedy_matches(source, prompt, whole, tolerance)
    expected = reference_logits(source, prompt)[:-1].log_softmax(-1)
    assert_scores_match(whole.prompt_logprobs, prompt[1:], expected, tolerance)


def assert_scores_match(entries, token_ids, expected, tolerance):
    assert [entry.token_id for entry in entries] == token_ids
    for entry, row in zip(entries, expected, strict=True):
        for scored in (entry, *entry.top):
            assert scored.logprob == pytest.approx(row[scored.token_id].item(), abs=tolerance)
        best = row.topk(len(entry.top)).values.tolist()
        assert [other.logprob for other in entry.top] == pytest.approx(best, abs=tolerance)


def random_prompt(length, seed=0):
    return random.Random(f"{seed}/{length}").choices(range(2, VOCABULARY), k=length)
