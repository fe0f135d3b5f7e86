"""The settings that change what a checkpoint says of itself."""

import json

import pytest
import transformers

from shardline_router.errors import RequestError, StartError
from tests.rig.checkpoints import END
from tests.router.folders import edit, resolve, with_own_code, write

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LINEAR = {"rope_type": "linear", "factor": 2.0}
THETA = {"rope_theta": 5e5}
OLD_YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64, "beta_fast": 9}


def config_of(folder, **settings):
    return json.loads(resolve(folder, **settings).spec.config_json)


def restate(folder, **fields):
    """Gives the config these fields in place of its RoPE, and returns it."""
    config = json.loads((folder / "config.json").read_text())
    config = {name: value for name, value in config.items() if "rope" not in name} | fields
    write(folder / "config.json", **config)
    return config


@pytest.mark.parametrize(
    ("stated", "overrides", "by_hand"),
    [
        (THETA, {"rope_scaling": YARN}, YARN | THETA),
        ({"rope_parameters": THETA}, {"rope_scaling": YARN}, YARN | THETA),
        (THETA | {"rope_scaling": OLD_YARN}, {"rope_parameters": YARN}, YARN | THETA),
        (THETA | {"rope_scaling": LINEAR}, {"rope_scaling": None}, THETA),
        ({"rope_parameters": YARN | THETA}, {"rope_theta": 7.0}, YARN | {"rope_theta": 7.0}),
        (THETA | {"rope_scaling": LINEAR}, {"rope_theta": 7.0}, LINEAR | {"rope_theta": 7.0}),
        (
            {"rope_parameters": YARN | THETA},
            {"rope_parameters": {"factor": 8.0}},
            YARN | THETA | {"factor": 8.0},
        ),
    ],
)
def test_rope_is_overridden_in_either_spelling(folder, stated, overrides, by_hand):
    restate(folder, **stated)
    expected = transformers.LlamaConfig(rope_parameters=dict(by_hand)).rope_parameters
    assert config_of(folder, hf_overrides=overrides)["rope_parameters"] == expected


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("is_older", [True, False])
def test_scaling_leaves_the_layers_with_a_window_alone(folder, spelling, is_older):
    older = {"rope_theta": 5e5, "rope_local_base_freq": 100.0}
    newer = {"rope_parameters": transformers.Gemma3TextConfig(**older).rope_parameters}
    sizes = {"num_hidden_layers": 6, "num_attention_heads": 3}
    restate(folder, model_type="gemma3_text", **sizes, **older if is_older else newer)
    expected = transformers.Gemma3TextConfig(**older, rope_scaling=dict(LINEAR)).rope_parameters
    assert config_of(folder, hf_overrides={spelling: LINEAR})["rope_parameters"] == expected


@pytest.mark.parametrize("nest", [lambda fields: {"text_config": fields}, dict])
def test_overrides_reach_the_text_part_of_a_multimodal_model(folder, nest):
    write(folder / "config.json", model_type="llava", text_config=restate(folder, **THETA))
    changed = config_of(folder, hf_overrides=nest({"rope_parameters": YARN, "rms_norm_eps": 0.5}))
    assert changed == config_of(folder) | {"rope_parameters": YARN | THETA, "rms_norm_eps": 0.5}


def test_overrides_of_a_text_part_reach_a_model_that_is_all_text(folder):
    restate(folder, **THETA)
    overrides = {"text_config": {"rope_parameters": YARN}, "rms_norm_eps": 0.5}
    changed = config_of(folder, hf_overrides=overrides)
    assert changed == config_of(folder) | {"rope_parameters": YARN | THETA, "rms_norm_eps": 0.5}


@pytest.mark.parametrize("wrong", ["x", -1, 10**9, True, 2.0, [], [2, "x"]])
def test_end_tokens_must_be_tokens(llama, wrong):
    with pytest.raises(StartError, match="--override-generation-config: eos_token_id is"):
        resolve(llama, override_generation_config={"eos_token_id": wrong})


def test_end_tokens_can_be_overridden(llama):
    model = resolve(llama, override_generation_config={"eos_token_id": [3, 4]})
    assert model.end_token_ids == {3, 4}


def test_overrides_reach_a_config_that_is_the_models_own_code(folder):
    settings = {"trust_remote_code": True, "hf_overrides": {"rms_norm_eps": 0.5}}
    config = config_of(with_own_code(folder), **settings)
    assert (config["rms_norm_eps"], config["max_position_embeddings"]) == (0.5, 77)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (0.6, 20, 0, None)),
        ({"generation_config": "vllm"}, (1, 0, 0, None)),
        ({"generation_config": "other"}, (0.3, 0, 0, 9)),
        ({"override_generation_config": {"top_k": None, "presence_penalty": 1}}, (0.6, 0, 1, None)),
        (
            {"generation_config": "vllm", "override_generation_config": '{"max_new_tokens": 4}'},
            (1, 0, 0, 4),
        ),
    ],
)
def test_sampling_defaults_come_from_where_they_are_told_to(
    folder, monkeypatch, settings, expected
):
    own = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 2, "eos_token_id": [5, 7]}
    edit(folder / "generation_config.json", **own)
    write(folder / "other/generation_config.json", temperature=0.3, max_new_tokens=9)
    monkeypatch.chdir(folder)
    model = resolve(folder, **settings)
    got = model.default_sampling
    assert (got.temperature, got.top_k, got.presence_penalty, model.max_new_tokens) == expected
    assert model.end_token_ids == {END, 5, 7}


def test_an_override_that_nothing_reads_is_named(llama, caplog):
    resolve(llama, override_generation_config={"temprature": 0.5, "top_p": 0.5})
    assert "--override-generation-config: temprature has no effect" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hf_overrides": {"hidden_size": "wide"}}, "with --hf-overrides is not valid"),
        ({"hf_overrides": {"rope_scaling": "yarn"}}, "--hf-overrides: .* must be an object"),
        ({"hf_overrides": {"rope_scaling": YARN | {"factor": "4"}}}, "factor is '4'"),
        ({"hf_overrides": {"rope_scaling": {"rope_type": "yarn"}}}, "--hf-overrides.*factor"),
        ({"override_generation_config": {"top_p": 7}}, "--override-gen.*top_p is 7"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "max_new_tokens is 0"),
        ({"generation_config": "/"}, "--generation-config: / has no generation_config.json"),
    ],
)
def test_a_bad_override_is_refused_by_name(llama, settings, message):
    with pytest.raises(StartError, match=message):
        resolve(llama, **settings)


def test_every_served_name_is_the_base_model(llama):
    model = resolve(llama, served_model_name=["a", "b"])
    assert (model.name, model.adapter("a"), model.adapter("b")) == ("a", 0, 0)
    with pytest.raises(RequestError, match="'c' is not served here; 'a', 'b' are"):
        model.adapter("c")
    with pytest.raises(ValueError, match="'b' is the name of the base model"):
        resolve(llama, served_model_name=["a", "b"], lora={"b": "x"})
