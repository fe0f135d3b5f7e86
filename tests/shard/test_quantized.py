"""Quantized safetensors, and `--quantization`, against transformers on the dequantized weights."""

import functools
import json
import math
import shutil

import pytest
import torch

from shardline_shard.errors import StartError
from tests.rig import oracle
from tests.rig.checkpoints import edit_config, edit_weights, save_gpt2, save_llama
from tests.rig.families import FAMILIES, compressed_config, save_adapter, save_fp8
from tests.rig.local import LocalEngine
from tests.rig.quantized import QUANTIZED, dense, save_gptq, sparse

SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 2}
EXACT = {"activation_dtype": "float32"}
PROMPT = oracle.random_prompt(40)
FULL = pytest.mark.full


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: QUANTIZED[kind](tmp_path_factory.mktemp("quantized")))


def assert_serves(folder, **settings):
    engine = LocalEngine(folder, **EXACT, **settings)
    oracle.assert_agrees(folder, PROMPT, engine.generate(PROMPT, **SCORED))


def scores(engine, **options):
    whole = engine.generate(PROMPT, max_tokens=1, prompt_logprobs=0, **options)
    return torch.tensor([entry.logprob for entry in whole.prompt_logprobs])


def distance(one, other):
    """Not the worst token's, since a near tie between experts may go either way."""
    return (one - other).abs().quantile(0.8).item()


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=FULL), pytest.param(2, marks=FULL), 3])
def test_no_weight_changes_at_any_rank_count(saved, kind, ranks):
    engine = LocalEngine(saved(kind), ranks=ranks, **EXACT)
    oracle.assert_agrees(saved(kind), PROMPT, engine.generate(PROMPT, **SCORED))


@pytest.mark.parametrize("kind", ["awq", "gptq, act-order", "nvfp4"])
def test_ranks_that_hold_no_head_agree_too(tmp_path, kind):
    folder = QUANTIZED[kind](tmp_path, num_attention_heads=2, num_key_value_heads=1)
    oracle.assert_agrees(
        folder, PROMPT, LocalEngine(folder, ranks=3, **EXACT).generate(PROMPT, **SCORED)
    )


@pytest.mark.triton
@pytest.mark.parametrize(
    "kind", [k if k == "gptq, act-order" else pytest.param(k, marks=FULL) for k in QUANTIZED]
)
def test_the_triton_kernels_agree_with_transformers(saved, kind):
    engine, prompt = LocalEngine(saved(kind), kernels="triton"), PROMPT[:3]
    oracle.assert_agrees(saved(kind), prompt, engine.generate(prompt, max_tokens=1, **SCORED))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("awq", "auto"), ("gptq experts, act-order", "int8"), ("w8a16", "bfloat16"), ("", "bfloat16")],
)
def test_rounded_activations_stay_close_and_keep_their_bits_in_any_batch(
    saved, tmp_path, kind, mode
):
    folder = saved(kind) if kind else dense(tmp_path, dtype=torch.bfloat16)
    alone = LocalEngine(folder, ranks=2, activation_dtype=mode)
    assert 1e-4 < distance(scores(alone), scores(LocalEngine(folder, **EXACT))) < 0.15
    assert alone.runner.layout._dtype == torch.float16

    prompts = [oracle.random_prompt(length) for length in (3, 40, 300)]
    chunked = {"max_num_batched_tokens": 7, "enforce_eager": True, "activation_dtype": mode}
    together = LocalEngine(folder, ranks=2, **chunked)
    wholes = together.run([together.request(prompt, **SCORED) for prompt in prompts])
    assert wholes == [alone.generate(prompt, **SCORED) for prompt in prompts]


def test_an_adapter_adds_to_quantized_weights(saved, tmp_path):
    adapter = save_adapter(tmp_path, saved("gptq, act-order"))
    engine = LocalEngine(saved("gptq, act-order"), ranks=2, lora=[f"a={adapter}"], **EXACT)
    oracle.assert_agrees(adapter, PROMPT, engine.generate(PROMPT, model="a", **SCORED))


@pytest.mark.parametrize(("method", "most"), [("int8", 0.1), ("fp8", 0.3), ("int4", 0.5)])
@pytest.mark.parametrize("save", [save_llama, sparse, save_gpt2], ids=["odd", "experts", "gpt2"])
def test_quantizing_at_load_gives_the_same_weights_at_any_rank_count(tmp_path, save, method, most):
    folder = save(tmp_path, dtype=torch.bfloat16, spread=0.08)
    plain, one, three = (
        LocalEngine(folder, ranks=ranks, quantization=quantization, **EXACT)
        for ranks, quantization in [(1, None), (1, method), (3, method)]
    )
    assert distance(scores(one), scores(three)) < 1e-5 < distance(scores(one), scores(plain)) < most
    held, before = (each.runner.model.context.weights.bytes for each in (one, plain))
    assert held < 0.85 * before
    assert one.runner.weights != plain.runner.weights


def test_an_adapter_of_the_vocabulary_fits_a_quantized_one_even_if_it_was_retrained(tmp_path):
    base = dense(tmp_path / "base")
    adapter = save_adapter(tmp_path / "a", base, target_modules=["embed_tokens", "lm_head"])
    plain, narrow = (
        LocalEngine(base, lora=[f"a={adapter}"], quantization=method) for method in (None, "int8")
    )
    assert distance(scores(plain, model="a"), scores(narrow, model="a")) < 0.15

    def retrain(tensors):
        next(tensor for name, tensor in tensors.items() if "lm_head.base" in name)[7] *= -20

    edit_weights(adapter, retrain, "adapter_model.safetensors")
    wide, narrow = (
        scores(LocalEngine(base, lora=[f"a={adapter}"], quantization=method), model="a")
        for method in (None, "int8")
    )
    assert distance(wide, narrow) < distance(wide, scores(plain, model="a")) / 5


@pytest.mark.parametrize("kind", ["awq", "nvfp4"])
def test_made_up_weights_take_the_room_of_real_ones(saved, kind):
    real, dummy = (LocalEngine(saved(kind), load_format=each) for each in ("auto", "dummy"))
    assert len({each.runner.model.context.weights.bytes for each in (real, dummy)}) == 1
    assert scores(dummy).isfinite().all()


@pytest.mark.parametrize(
    ("config", "tile", "shape"),
    [
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (1, None), None),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, (None, None), ()),
    ],
)
def test_other_makers_fp8_agrees_with_its_dequantized_weights(tmp_path, config, tile, shape):
    folder = save_fp8(
        tmp_path, save_llama, config | {"activation_scheme": "static"}, tile, shape=shape
    )
    oracle.assert_agrees(folder, PROMPT, LocalEngine(folder, ranks=2).generate(PROMPT, **SCORED))


def test_a_layer_that_was_left_in_16_bits_may_stand_beside_quantized_ones(tmp_path):
    folder, name = QUANTIZED["awq"](tmp_path), "model.layers.0.self_attn.k_proj"
    kept = {}
    edit_weights(folder / "twin", kept.update)

    def restore(tensors):
        for part in "qweight", "qzeros", "scales":
            del tensors[f"{name}.{part}"]
        tensors[f"{name}.weight"] = kept[f"{name}.weight"]

    edit_weights(folder, restore)
    oracle.assert_agrees(folder, PROMPT, LocalEngine(folder, **EXACT).generate(PROMPT, **SCORED))


@pytest.mark.triton
@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")])
def test_an_fp8_cache_uses_the_checkpoints_scales(tmp_path, names):
    """Its values are far too large for FP8, and its keys far too small."""
    folder = FAMILIES["llama fp8, channels"](tmp_path, spread=0.1, num_hidden_layers=1)
    attention, prompt = "model.layers.0.self_attn", PROMPT[:9]

    def stretch(tensors):
        for part, factor in {"q": 2**14, "k": 2**-14, "v": 2**13, "o": 2**-13}.items():
            tensors[f"{attention}.{part}_proj.weight_scale"] *= factor
        for name, scale in zip(names, (2**-14, 2**13), strict=True):
            tensors[f"{attention}.{name}"] = torch.tensor(float(scale))

    edit_weights(folder, stretch)
    engine = LocalEngine(folder, kernels="triton", kv_cache_dtype="fp8")
    whole = engine.generate(prompt, max_tokens=2, temperature=0, logprobs=0)
    expected = oracle.reference_logits(folder, prompt + whole.token_ids[:1], keep=2).log_softmax(-1)
    oracle.assert_scores_match(whole.logprobs, list(whole.token_ids), expected, tolerance=0.05)
    oracle.assert_agrees(folder, prompt, LocalEngine(folder).generate(prompt, **SCORED))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported; these are: awq"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 24}, "group_size 24"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "version 'gemv'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        (compressed_config("group", type="int", num_bits=2), "num_bits 2"),
        (compressed_config("channel") | {"format": "marlin-24"}, "'marlin-24'"),
    ],
)
def test_another_format_is_refused_by_name_before_any_weight_is_sought(
    llama, tmp_path, config, message
):
    folder = shutil.copytree(
        llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    edit_config(folder, quantization_config=config)
    with pytest.raises(StartError, match=message):
        LocalEngine(folder)


DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[f"{DOWN}.scales"][0].fill_(math.nan), r"scales in .*safetensors is damaged"),
        (lambda t: t[f"{DOWN}.g_idx"].fill_(99), r"g_idx in .*safetensors is damaged"),
        (
            lambda t: t.update({f"{DOWN}.scales": t[f"{DOWN}.scales"][:3]}),
            "3 groups for 256 inputs",
        ),
        (lambda t: t.pop(f"{DOWN}.qzeros"), "no tensor layers.1.mlp.down_proj.qzeros"),
        (lambda t: t[f"{DOWN}.bias"].fill_(1), "no use for, such as layers.1.mlp.down_proj.bias"),
    ],
)
def test_damaged_weights_are_refused_by_name(saved, tmp_path, change, message):
    edit_weights(folder := shutil.copytree(saved("gptq"), tmp_path / "model"), change)
    with pytest.raises(StartError, match=message):
        LocalEngine(folder)


def test_an_older_gptq_file_has_its_config_beside_it(saved, tmp_path):
    folder = shutil.copytree(saved("gptq"), tmp_path / "model")
    edit_config(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text(
        json.dumps({"bits": 4, "group_size": 32}), "utf-8-sig"
    )
    assert torch.equal(scores(LocalEngine(folder)), scores(LocalEngine(saved("gptq"))))


def test_a_quantized_checkpoint_is_not_quantized_again(saved):
    with pytest.raises(StartError, match=r"already quantized \(awq\); leave the flag out"):
        LocalEngine(saved("awq"), quantization="int8")


def test_the_flag_may_name_the_checkpoints_own_method_but_not_invent_one(saved, tmp_path):
    assert_serves(saved("awq"), quantization="awq")
    with pytest.raises(StartError, match="is gptq, and the checkpoint is not quantized"):
        LocalEngine(dense(tmp_path), quantization="gptq")


@pytest.mark.parametrize("quantizer", ["autogptq:0.7.1", "gptqmodel:5.8.0"])
def test_a_zero_point_of_zero_is_read_as_its_tool_wrote_it(tmp_path, quantizer):
    def save_with_a_positive_row(folder):
        name = "model.layers.0.mlp.down_proj.weight"
        edit_weights(dense(folder), lambda tensors: tensors[name][2].abs_().mul_(0.2))
        return folder

    def borrow(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            fields = [((tensors[name] >> shift) + 1 & 15) << shift for shift in range(0, 32, 4)]
            tensors[name] = sum(fields) - 0x11111111

    folder = save_gptq(tmp_path, save_with_a_positive_row, sym=False)
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=stated | {"meta": {"quantizer": [quantizer]}})
    if quantizer.startswith("gptqmodel"):
        edit_weights(folder, borrow)
    assert_serves(folder)


def test_the_older_places_of_weights_and_configs_are_found(tmp_path):
    gptq, w8a16 = (QUANTIZED[kind](tmp_path / kind) for kind in ("gptq", "w8a16"))
    stated = [
        json.loads((f / "config.json").read_text())["quantization_config"] for f in (gptq, w8a16)
    ]
    edit_config(gptq, quantization_config=None)
    (gptq / "quantize_config.json").write_text(json.dumps(stated[0]))
    (gptq / "model.safetensors").rename(gptq / "gptq_model-4bit-32g.safetensors")
    edit_config(w8a16, quantization_config=None, compression_config=stated[1])
    assert_serves(gptq)
    assert_serves(w8a16)


def test_a_stray_config_changes_no_bit_of_a_plain_model(tmp_path):
    plain = scores(LocalEngine(dense(tmp_path / "plain")))
    for file, given in ("quant_config", {"other": 1}), ("quantize_config", {"bits": 4}):
        folder = shutil.copytree(tmp_path / "plain", tmp_path / file)
        (folder / f"{file}.json").write_text(json.dumps(given))
        assert torch.equal(scores(LocalEngine(folder)), plain)
