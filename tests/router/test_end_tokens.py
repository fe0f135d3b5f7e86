"""Which tokens end a text, where a checkpoint's files disagree."""

import json

import pytest
from tokenizers import Tokenizer

from shardline_router.checkpoint.successor import resolve_successor
from shardline_router.errors import StartError
from shardline_router.settings import RouterSettings
from tests.rig.checkpoints import END
from tests.router.folders import edit, resolve, write

TURN = 1
CONFIGS = "config.json", "generation_config.json"


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("config.json", {"eos_token_id": TURN}),
        ("generation_config.json", {"eos_token_id": [TURN]}),
        ("tokenizer_config.json", {"eos_token": "<|turn|>"}),
        ("tokenizer_config.json", {"eot_token": "<|turn|>"}),
        ("special_tokens_map.json", {"eos_token": {"content": "<|turn|>"}}),
    ],
)
def test_a_token_that_only_one_file_names_ends_the_text_too(folder, caplog, file, fields):
    (edit if (folder / file).exists() else write)(folder / file, **fields)
    assert resolve(folder).end_token_ids == {END, TURN}
    assert caplog.text == ""


def test_a_multimodal_config_may_name_one_at_each_level_but_not_for_its_eyes(folder):
    text = json.loads((folder / "config.json").read_text()) | {"eos_token_id": 9}
    parts = {"text_config": text, "vision_config": {"eos_token_id": 5}}
    write(folder / "config.json", model_type="llava", eos_token_id=TURN, **parts)
    assert resolve(folder).end_token_ids == {END, TURN, 9}


def test_a_default_that_no_file_states_is_only_a_last_resort(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["eos_token_id"]
    write(folder / "config.json", **config)
    (folder / "generation_config.json").unlink()
    assert resolve(folder).end_token_ids == {END}
    edit(folder / "tokenizer_config.json", eos_token=None)
    assert resolve(folder).end_token_ids == {2}  # Llama's


@pytest.mark.parametrize("file", CONFIGS)
@pytest.mark.parametrize("written", ["2", 2.0, ["2.0", END]], ids=repr)
def test_an_id_of_another_type_is_that_id(folder, file, written):
    edit(folder / file, eos_token_id=written)
    assert [*map(repr, sorted(resolve(folder).end_token_ids))] == [repr(END), "2"]


@pytest.mark.parametrize("file", CONFIGS)
@pytest.mark.parametrize("written", ["<|end|>", 2.5, True, [2, {}]], ids=repr)
def test_what_is_no_id_is_refused_by_name(folder, file, written):
    edit(folder / file, eos_token_id=written)
    with pytest.raises(StartError, match=f"(?s)/{file}.*eos_token_id"):
        resolve(folder)


def test_doubtful_end_tokens_are_warned_of(folder, caplog):
    edit(folder / "generation_config.json", eos_token_id=[-1, 4, 9000])
    assert resolve(folder).end_token_ids == {END, 4}
    assert "eos_token_id has [-1, 9000], which is ignored" in caplog.text
    assert "the end token 4 is the plain text '#'" in caplog.text


def test_having_none_is_warned_of(folder, caplog):
    for file in CONFIGS:
        edit(folder / file, eos_token_id=None)
    edit(folder / "tokenizer_config.json", eos_token=None)
    assert resolve(folder).end_token_ids == set()
    assert "names no end token" in caplog.text


def test_a_reload_refuses_a_tokenizer_with_an_end_token_of_its_own(folder, llama):
    edit(folder / "tokenizer_config.json", eos_token="<|turn|>")
    with pytest.raises(StartError, match="has other end tokens"):
        resolve_successor(str(folder), None, resolve(llama), RouterSettings(model=str(llama)))


def test_an_end_of_a_call_that_the_model_lacks_is_left_out(folder):
    """min_tokens would have a shard ban it, outside its logits."""
    tokenizer = Tokenizer.from_file(file := str(folder / "tokenizer.json"))
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    tokenizer.add_special_tokens([*(f"<{n}>" for n in range(size)), "<|observation|>"])
    tokenizer.save(file)
    assert resolve(folder, tool_call_parser="glm45").end_token_ids == {END}
