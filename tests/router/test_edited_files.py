"""Checkpoints' small files, as editors and scripts leave them."""

import asyncio
import json

import pytest
import transformers
from tokenizers import Tokenizer

from shardline_router.checkpoint.adapters import resolve_adapter
from shardline_router.checkpoint.config import _check_rope
from shardline_router.checkpoint.values import retyped
from shardline_router.errors import StartError
from tests.rig.checkpoints import PROSE
from tests.rig.tiny import default_config
from tests.router.folders import edit, resolve, with_own_code, write


def as_read(folder, **settings):
    model = resolve(folder, **settings)
    tokens, template = asyncio.run(model.tokenizer.encode(PROSE)), model.tokenizer.template.source
    return model.spec.config_json, model.end_token_ids, model.default_sampling, tokens, template


def quoted(value):
    if isinstance(value, dict):
        return {name: quoted(each) for name, each in value.items()}
    return str(value) if isinstance(value, int | float) else value


def test_configs_with_every_number_and_boolean_in_quotes_read_the_same(folder):
    edit(folder / "generation_config.json", temperature=0.6, top_k=20, eos_token_id=1)
    plain = as_read(folder)
    for path in folder.glob("*config.json"):
        write(path, **quoted(json.loads(path.read_text())))
    assert as_read(folder) == plain


def test_sizes_that_were_saved_as_floats_read_the_same(folder):
    plain, path = as_read(folder), folder / "config.json"
    write(path, **json.loads(path.read_text(), parse_int=float))
    assert as_read(folder) == plain


def test_text_that_looks_like_a_number_stays_text():
    fields = {"version": "4.0", "_name_or_path": "7", "id2label": {"0": "1"}, "revision": "1e10"}
    assert retyped(fields) == fields


@pytest.mark.full
def test_no_config_that_transformers_writes_is_changed_or_refused():
    for kind in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if not kind.startswith("musicgen"):  # which has no defaults
            config = default_config(kind)
            assert repr(retyped(config.to_dict())) == repr(config.to_dict()), kind
            _check_rope(getattr(config.get_text_config(), "rope_parameters", None) or {})


@pytest.mark.parametrize(
    ("file", "fields", "named"),
    [
        ("config.json", {"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ("config.json", {"num_hidden_layers": 2.5}, "num_hidden_layers"),
        ("config.json", {"model_type": ["llama"]}, "model_type"),
        ("config.json", {"max_position_embeddings": 0}, "max_position_embeddings"),
        ("config.json", {"rope_parameters": {"rope_theta": "big"}}, "rope_theta"),
        ("generation_config.json", {"temperature": True}, "temperature"),
        ("generation_config.json", {"top_p": [0.9]}, "top_p"),
        ("generation_config.json", {"top_k": "all"}, "top_k"),
    ],
)
def test_a_value_that_means_nothing_is_refused_by_name(folder, file, fields, named):
    edit(folder / file, **fields)
    with pytest.raises(StartError, match=named):
        resolve(folder)


def test_a_file_that_holds_no_object_is_refused_by_name(folder):
    (folder / "generation_config.json").write_text("[]")
    with pytest.raises(StartError, match=r"generation_config.json: it holds \[\], not a JSON"):
        resolve(folder)


def test_an_adapters_config_is_read_as_a_models_is(tmp_path):
    fields = {"r": 4, "lora_alpha": 0.5, "use_rslora": False, "target_modules": ["0"]}
    write(tmp_path / "adapter_config.json", **quoted(fields))
    assert json.loads(resolve_adapter("a", str(tmp_path)).config_json) == fields


def with_vocabulary_and_merges(folder):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")


def with_named_templates(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("é\n{{ tools }}")


def test_a_tokenizers_option_in_quotes_means_what_it_says(folder):
    with_vocabulary_and_merges(folder)
    plain = as_read(folder)
    edit(folder / "tokenizer_config.json", add_bos_token="false", add_prefix_space="False")
    assert as_read(folder) == plain


@pytest.mark.parametrize(
    "layout", [with_vocabulary_and_merges, with_named_templates, with_own_code]
)
def test_files_saved_on_windows_read_the_same(folder, layout):
    layout(folder)
    plain = as_read(folder, trust_remote_code=True)
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".txt", ".jinja"):
            path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert as_read(folder, trust_remote_code=True) == plain


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_template_in_another_encoding_is_refused_by_name(folder, encoding):
    (folder / "chat_template.jinja").write_text("Café {{ messages }}", encoding)
    with pytest.raises(StartError, match=r"chat_template\.jinja is not UTF-8"):
        resolve(folder)
