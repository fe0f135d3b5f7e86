"""Every causal model that transformers has is answered rightly, or refused by name."""

import re
from pathlib import Path

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardline_router.errors import StartError as RouterError
from shardline_shard.errors import StartError
from tests.rig import oracle
from tests.rig.checkpoints import byte_level_tokenizer
from tests.rig.local import LocalEngine
from tests.rig.tiny import default_config, save_tiny

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 2, "max_tokens": 4}


def listed():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    return set(
        re.findall(r"`([\w-]+)`", page.split("### The sweep")[1].split("\n#")[0].split("\n\n")[2])
    )


def outcome(folder, kind):
    try:
        save_tiny(folder, kind)
    except Exception:  # A refusal needs no weights.
        default_config(kind).save_pretrained(folder)
        byte_level_tokenizer().save_pretrained(folder)
    try:
        engine = LocalEngine(folder, ranks=2, max_num_batched_tokens=19, kv_cache_tokens=256)
    except (StartError, RouterError) as error:
        return str(error)
    prompts = [oracle.random_prompt(length) for length in (3, 40)]
    wholes = engine.run([engine.request(prompt, **SCORED) for prompt in prompts])
    for prompt, whole in zip(prompts, wholes, strict=True):
        oracle.assert_agrees(folder, prompt, whole)
    return "matches"


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_matches_if_the_docs_list_it_and_is_otherwise_refused(tmp_path, kind):
    found = outcome(tmp_path, kind)
    assert (found == "matches") == (kind in listed()), found
    assert found == "matches" or "model_type" in found


def test_the_docs_list_at_least_sixty():
    assert len(listed().intersection(KINDS)) >= 60
