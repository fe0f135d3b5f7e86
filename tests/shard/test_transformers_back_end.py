"""Models that run on transformers' own code. test_sweep.py has the breadth."""

import inspect
import logging

import pytest
import torch
from transformers.models.olmo import configuration_olmo, modeling_olmo

from shardline_router.errors import StartError as RouterError
from shardline_router.model import resolve_model
from shardline_router.settings import RouterSettings
from shardline_shard.errors import StartError
from tests.rig import local, oracle
from tests.rig.checkpoints import edit_config, edit_weights, save_llama
from tests.rig.families import FAMILIES, save_adapter
from tests.rig.local import LocalEngine
from tests.rig.quantized import QUANTIZED
from tests.rig.tiny import save_tiny

SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 2, "max_tokens": 4}
FORCED = {"model_impl": "transformers", "max_num_batched_tokens": 19}
FULL = pytest.mark.full


def assert_serves(folder, **settings):
    engine, prompts = LocalEngine(folder, **settings), [*map(oracle.random_prompt, (1, 40))]
    wholes = engine.run([engine.request(prompt, **SCORED) for prompt in prompts])
    for prompt, whole in zip(prompts, wholes, strict=True):
        oracle.assert_agrees(folder, prompt, whole)
    return engine


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("llama", 1),
        ("gemma2", 3),
        ("qwen3 moe fp8, blocks", 2),
        pytest.param("gpt2", 4, marks=FULL),
    ],
)
def test_a_native_family_gives_the_same_answers_there(tmp_path, family, ranks):
    assert_serves(FAMILIES[family](tmp_path), ranks=ranks, **FORCED)


@pytest.mark.triton
@pytest.mark.full
def test_it_runs_on_the_triton_kernels(tmp_path):
    assert_serves(save_tiny(tmp_path, "olmoe"), ranks=2, kernels="triton")


def test_auto_takes_it_and_says_so_and_the_prefix_cache_works(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        engine = assert_serves(save_tiny(tmp_path, "gpt_neox"), max_num_batched_tokens=19)
    assert caplog.text.count("gpt_neox has no native family") == 1
    before, prompt = engine.steps, [*oracle.random_prompt(40), 7]
    whole = engine.generate(prompt, max_tokens=1, temperature=0, logprobs=0)
    assert engine.steps - before == 1
    oracle.assert_greedy_matches(tmp_path, prompt, whole, 1e-3)


def test_it_takes_integer_weights(tmp_path):
    assert_serves(QUANTIZED["awq"](tmp_path), ranks=2, activation_dtype="float32", **FORCED)


def test_it_takes_adapters(tmp_path):
    base, prompt = save_tiny(tmp_path / "base", "olmo2"), oracle.random_prompt(20)
    adapter = save_adapter(tmp_path / "adapter", base)
    engine = LocalEngine(base, ranks=2, lora=[f"a={adapter}"])
    wholes = engine.run([engine.request(prompt, model=name, **SCORED) for name in ("a", "")])
    for source, whole in zip((adapter, base), wholes, strict=True):
        oracle.assert_agrees(source, prompt, whole)


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("bert", "not causal"),
        ("jamba", "recurrent layers"),
        ("pegasus", "depends on more than its id and position_ids"),
    ],
)
def test_what_it_cannot_run_is_refused_before_any_weight_is_sought(tmp_path, kind, why):
    (save_tiny(tmp_path, kind) / "model.safetensors").unlink()
    with pytest.raises(StartError, match=f"model_type '{kind}' is not supported.*{why}"):
        LocalEngine(tmp_path)


def test_long_rope_is_served_only_within_the_original_context(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 1.0, 1.0, 1.001]}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 256, **factors}
    with pytest.raises(StartError, match="LongRoPE needs --max-model-len 256"):
        LocalEngine(save_llama(tmp_path, kind="olmo", rope_parameters=rope))


def test_native_refuses_what_has_no_family(tmp_path):
    with pytest.raises(StartError, match="OlmoForCausalLM is not supported"):
        LocalEngine(save_llama(tmp_path, kind="olmo"), model_impl="native")


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "norm.weight"),
        (lambda tensors: tensors.update(stray=torch.ones(3)), "stray"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), "norm.weight"),
    ],
)
def test_a_missing_stray_or_misshapen_tensor_is_named(tmp_path, change, name):
    edit_weights(save_llama(tmp_path), change)
    with pytest.raises(StartError, match=name):
        LocalEngine(tmp_path, **FORCED)


def test_a_repositorys_own_model_runs_only_where_it_is_trusted(tmp_path, monkeypatch):
    plain, own = (save_llama(tmp_path / name, kind="olmo") for name in ("plain", "own"))
    for module, name in (configuration_olmo, "configuration_olmo"), (modeling_olmo, "modeling"):
        code = inspect.getsource(module).replace("from ...", "from transformers.")
        (own / f"{name}.py").write_text(code.replace('"olmo"', '"own"'))
    classes = {
        "AutoConfig": "configuration_olmo.OlmoConfig",
        "AutoModelForCausalLM": "modeling.OlmoForCausalLM",
    }
    edit_config(own, model_type="own", auto_map=classes)
    with pytest.raises(RouterError, match="--trust-remote-code"):
        LocalEngine(own)

    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    trusted = resolve_model(RouterSettings(model=str(own), trust_remote_code=True))
    monkeypatch.setattr(local, "served_model", lambda *_: trusted)
    with pytest.raises(StartError, match="--trust-remote-code to the shards"):
        LocalEngine(own)
    prompt = oracle.random_prompt(20)
    whole = LocalEngine(own, ranks=2, trust_remote_code=True).generate(prompt, **SCORED)
    oracle.assert_agrees(plain, prompt, whole)
