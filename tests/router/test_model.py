import json

import pytest

from shardline_protos.inference_pb2 import ChatMessage
from shardline_router.errors import StartError
from shardline_router.text.chat import Chat
from tests.rig.checkpoints import END
from tests.router.folders import edit, resolve, write


def test_generation_config_gives_the_end_tokens_and_sampling_defaults(folder):
    edit(folder / "generation_config.json", eos_token_id=[5, 7], temperature=0.6, top_k=None)
    model = resolve(folder)
    assert model.end_token_ids == {END, 5, 7}
    assert (model.default_sampling.temperature, model.default_sampling.top_k) == (0.6, 0)


def test_null_and_loosely_typed_generation_settings_mean_what_they_say(folder):
    edit(folder / "config.json", eos_token_id=9)
    for top_k, meant in ((50.0, 50), (-1, 0)):
        edit(folder / "generation_config.json", eos_token_id=None, top_k=top_k)
        assert (resolve(folder).end_token_ids, resolve(folder).default_sampling.top_k) == (
            {END, 9},
            meant,
        )


def test_without_a_generation_config_the_config_gives_the_end_token(folder):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", eos_token_id=9)
    assert resolve(folder).end_token_ids == {END, 9}


def test_a_multimodal_model_ends_with_its_tokenizers_turn_and_finds_text_among_parts(folder):
    text = json.loads((folder / "config.json").read_text()) | {"eos_token_id": 9}
    write(folder / "config.json", model_type="llava", text_config=text)
    parts = "{% for p in messages[0].content | selectattr('type', 'eq', 'text') %}"
    write(folder / "chat_template.json", chat_template=parts + "[{{ p.text }}]{% endfor %}")
    for name in "generation_config.json", "chat_template.jinja":
        (folder / name).unlink()
    model, chat = resolve(folder), Chat([ChatMessage(role="user", content="hello")])
    assert (model.end_token_ids, model.tokenizer.template.render(chat)) == ({9, END}, "[hello]")


def test_a_mistral_with_kinds_of_layer_is_a_ministral(folder):
    edit(folder / "config.json", model_type="mistral", layer_types=["full_attention"] * 2)
    assert json.loads(resolve(folder).spec.config_json)["model_type"] == "ministral"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows_read_the_same(folder, encoding):
    clean = resolve(folder)
    for name in ("config.json", "generation_config.json"):
        path = folder / name
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert resolve(folder).spec == clean.spec


@pytest.mark.parametrize(
    ("scaling", "longest"),
    [
        ({"type": "dynamic", "factor": 4.0}, 2048),
        ({"type": "linear", "factor": 2.0}, 4096),
        ({"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 1024}, 8192),
    ],
)
def test_the_context_can_be_raised_only_as_far_as_its_scaling_goes(folder, scaling, longest):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
    assert resolve(folder).spec.max_model_len == 2048
    assert resolve(folder, max_model_len=longest).spec.max_model_len == longest
    with pytest.raises(StartError, match=f"--max-model-len is {longest + 1:,}.* is {longest:,}"):
        resolve(folder, max_model_len=longest + 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read .*config.json"),
        (lambda f: edit(f / "config.json", model_type="zebra"), "unknown architecture.*'zebra'"),
        (lambda f: edit(f / "config.json", hidden_size="wide"), "config.json is not valid"),
        (lambda f: edit(f / "generation_config.json", top_p=7), "generation_config.*top_p is 7"),
        (lambda f: (f / "tokenizer.json").unlink(), "cannot load the tokenizer"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(folder, damage, message):
    damage(folder)
    with pytest.raises(StartError, match=message):
        resolve(folder)
