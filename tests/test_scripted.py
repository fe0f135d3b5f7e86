"""The scripted checkpoints say their texts, and the families write as their templates do."""

import json
import os
import signal

import pytest
import torch
import transformers

from shardline.outputs import join
from tests.rig.oracle import load_reference, reference_tokenizer
from tests.rig.processes import Server
from tests.rig.scripted import CUE, save_scripted
from tests.rig.templates import FAMILIES, published

ARGUMENTS = {"code": "007", "days": 3, "where": {"cities": ["東京", "Oslo"]}}
TOOL = {"name": "look_up", "description": "Finds an agent.", "parameters": {"type": "object"}}
QUESTION = [{"role": "user", "content": "Where is he?"}]
THOUGHT = "I should look him up."
COUNTING = json.dumps({"café": list(range(120))}, ensure_ascii=False)


def history(family):
    arguments = json.dumps(ARGUMENTS, ensure_ascii=False) if "deepseek" in family else ARGUMENTS
    call = {"name": "look_up", "arguments": arguments}
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abcdefghi", "type": "function", "function": call}],
    }
    turn |= dict.fromkeys(("reasoning_content", "thinking"), THOUGHT)
    return [*QUESTION, turn, {"role": "tool", "tool_call_id": "abcdefghi", "content": CUE}]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_writes_a_call_as_its_template_does(name):
    family = FAMILIES[name]
    (prompt,), (whole,) = (
        transformers.utils.chat_template_utils.render_jinja_template(
            [messages],
            chat_template=published(family.template),
            add_generation_prompt=True,
            bos_token="<s>",
            eos_token=family.end,
        )[0]
        for messages in (QUESTION, history(name))
    )
    thought = None if name == "deepseek_r1" else THOUGHT  # Its template drops thoughts.
    turn = family.calling(("look_up", ARGUMENTS), thought=thought)
    assert whole.startswith(prompt + turn + (family.call_end or family.end))


@pytest.mark.parametrize("name", ["gemma4", "gptoss"])
def test_transformers_samples_the_text_that_the_prompt_cues(name, tmp_path):
    family = FAMILIES[name]
    first = family.calling(("look_up", ARGUMENTS), thought=THOUGHT)
    second = family.answering("In Oslo 🙂", thought="Found.")
    family.save(tmp_path, first, second, more=[("Hush", "Yes.", family.end)])
    model, tokenizer = load_reference(tmp_path, torch.float32), reference_tokenizer(tmp_path)

    def answer(messages):
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        whole = model.generate(**prompt, do_sample=True, top_k=0, max_new_tokens=300)
        return tokenizer.decode(whole[0, prompt["input_ids"].shape[1] :])

    assert answer(QUESTION) == first + (family.call_end or family.end)
    assert answer(history(name)) == second + family.end
    assert answer([{"role": "user", "content": "Hush!"}]) == "Yes." + family.end


def test_a_text_in_which_the_model_would_lose_its_place_is_refused(tmp_path):
    with pytest.raises(ValueError, match="repeats itself"):
        save_scripted(tmp_path, published("qwen2_5"), "la " * 20)


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    folder = save_scripted(tmp_path_factory.mktemp("scripted"), published("qwen2_5"), COUNTING, "!")
    with Server(folder, "--tp", 2) as server:
        yield server


@pytest.mark.parametrize(("opening", "text"), [("", COUNTING), (CUE, "!")], ids=["first", "second"])
def test_a_server_says_the_text_after_a_long_prompt(counting, opening, text):
    messages = [{"role": "user", "content": opening + COUNTING * 10}]
    assert join(counting.client.chat(messages, temperature=1, max_tokens=999)).text == text


def test_a_server_says_the_text_under_a_grammar(counting):
    schema = {"properties": {"café": {"type": "array"}}, "required": ["café"], "type": "object"}
    shape = {"type": "json_schema", "json_schema": {"name": "counting", "schema": schema}}
    body = {"messages": QUESTION, "response_format": shape, "max_tokens": 999}
    (choice,) = json.loads(counting.http("/v1/chat/completions", body))["choices"]
    assert choice["message"]["content"] == COUNTING


def test_a_server_says_the_text_across_a_kill(counting):
    group = counting.wait_until_ready()
    stream = counting.client.chat(QUESTION, temperature=1, max_tokens=999)
    opening = next(stream)
    os.kill(group.shards[0].pid, signal.SIGKILL)
    assert join([opening, *stream]).text == COUNTING
    counting.wait_until_ready(after_epoch=group.epoch)
