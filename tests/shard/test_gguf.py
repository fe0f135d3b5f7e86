"""GGUF files against transformers, on weights that the format's own library has dequantized."""

import itertools
import random
import subprocess
from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shardline_kernels.integers import dequantize
from shardline_protos.gguf_header import BLOCK_TYPES
from shardline_router.checkpoint.gguf.files import find
from shardline_router.errors import StartError as RouterError
from shardline_shard.errors import StartError
from shardline_shard.weights.quantized import ggml
from tests.rig import oracle
from tests.rig.checkpoints import save_gpt2, save_llama
from tests.rig.families import save_adapter
from tests.rig.gguf_files import Converter, encode, llama_quantize, needs_llama_cpp
from tests.rig.local import LocalEngine

SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 2}
EXACT = {"activation_dtype": "float32"}
PROMPT = oracle.random_prompt(40)
WIDE = {"hidden_size": 256, "num_attention_heads": 16, "num_key_value_heads": 4}
wide = partial(save_llama, **WIDE, intermediate_size=512, spread=0.08)
small = partial(save_llama, hidden_size=96, num_attention_heads=6, intermediate_size=64, spread=0.1)
FAMILIES = {
    "llama": partial(small, attention_bias=True),
    "llama, tied": partial(small, tie_word_embeddings=True, head_dim=32),
    "mixtral": partial(small, kind="mixtral", num_local_experts=3),
    "qwen2": partial(small, kind="qwen2"),
    "qwen3": partial(small, kind="qwen3", head_dim=32),
    "qwen3 moe": partial(
        small,
        kind="qwen3_moe",
        num_experts=11,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
    ),
    "gemma2": partial(
        small,
        kind="gemma2",
        head_dim=32,
        query_pre_attn_scalar=32,
        sliding_window=11,
        attn_logit_softcapping=3.0,
        tie_word_embeddings=True,
    ),
    "gpt2": partial(save_gpt2, n_embd=96),
}


def in_turn(*kinds):
    each = itertools.cycle(kinds)
    return lambda name: next(each)


def assert_serves_its_weights(converter, path, tmp_path, ranks, served=None):
    twin = converter.twin_of(path, tmp_path / "twin")
    engine = LocalEngine(served or path, ranks=ranks, **EXACT)
    oracle.assert_agrees(twin, PROMPT, engine.generate(PROMPT, **SCORED))


@pytest.fixture(scope="module")
def converter(tmp_path_factory):
    return Converter(small(tmp_path_factory.mktemp("llama")))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_each_type_decodes_to_exactly_what_its_library_gives(kind):
    stored = encode(np.random.default_rng(0).standard_normal((5, 512), np.float32), kind)
    rows = ggml.decode(kind, torch.tensor(stored), 512)
    expected = gguf.dequantize(stored, gguf.GGMLQuantizationType[kind])
    assert torch.equal(dequantize(ggml.TYPES[kind][0], rows, 512), torch.tensor(expected))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.full), 2])
def test_each_family_agrees_with_transformers(tmp_path, family, ranks):
    converter = Converter(FAMILIES[family](tmp_path / "source"))
    kinds = in_turn("Q4_0", "Q8_0", "F16", "Q5_1", "Q4_1", "BF16", "Q5_0", "MXFP4", "F32")
    assert_serves_its_weights(
        converter, converter.write(tmp_path / "m.gguf", kinds), tmp_path, ranks
    )


@pytest.mark.parametrize("ranks", [1, 3, pytest.param(5, marks=pytest.mark.full)])
def test_k_quants_are_split_within_their_blocks(tmp_path, ranks):
    converter = Converter(wide(tmp_path / "source"))
    path = converter.write(tmp_path / "m.gguf", in_turn("Q4_K", "Q6_K", "Q5_K"))
    assert_serves_its_weights(converter, path, tmp_path, ranks)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q6_K", "Q4_0", "Q5_1"])
def test_files_from_llama_cpps_own_tools_agree_with_transformers(tmp_path, kind):
    converter = Converter(wide(tmp_path / "source"))
    path = llama_quantize(converter.write(tmp_path / "f16.gguf", "F16"), tmp_path / "m.gguf", kind)
    split = ["llama-gguf-split", "--split-max-tensors", "8", path, tmp_path / "part"]
    subprocess.run(split, check=True, capture_output=True)
    assert_serves_its_weights(converter, path, tmp_path, 2, tmp_path / "part-00001-of-00003.gguf")


@pytest.mark.full
def test_transformers_reads_the_same_model_from_the_file(converter, tmp_path):
    path = converter.write(tmp_path / "m.gguf", "Q4_0")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32
    )
    expected = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    whole = LocalEngine(path, **EXACT).generate(PROMPT, **SCORED)
    oracle.assert_scores_match(whole.prompt_logprobs, PROMPT[1:], expected, 1e-3)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn"},
        {"rope_type": "linear"},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_is_scaled_as_the_file_says(tmp_path, rope):
    kind, original = rope["rope_type"], {"original_max_position_embeddings": 32}
    rope = rope | {"factor": 8.0, "rope_theta": 100.0} | ({} if kind == "linear" else original)
    converter = Converter(small(tmp_path / "source", rope_parameters=rope))

    def add_scaling(writer):
        if kind == "llama3":
            scaled, _ = ROPE_INIT_FUNCTIONS[kind](converter.config)
            plain = 100 ** -(torch.arange(len(scaled)) / len(scaled))
            writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
        else:
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(8.0)
            writer.add_rope_scaling_orig_ctx_len(32)

    assert_serves_its_weights(
        converter, converter.write(tmp_path / "m.gguf", "F32", add_scaling), tmp_path, 1
    )


def test_a_split_set_is_found_from_any_part_and_needs_them_all(converter, tmp_path):
    whole = LocalEngine(converter.write(tmp_path / "whole.gguf", "Q4_0")).generate(PROMPT, **SCORED)
    converter.write(tmp_path / "m-Q4_0.gguf", "Q4_0", split_max_tensors=8)
    for name in tmp_path / "m-Q4_0-00002-of-00003.gguf", f"{tmp_path}:q4_0":
        assert LocalEngine(name).generate(PROMPT, **SCORED) == whole
    (tmp_path / "m-Q4_0-00003-of-00003.gguf").unlink()
    with pytest.raises(RouterError, match=r"cannot read .*m-Q4_0-00003-of-00003\.gguf"):
        LocalEngine(tmp_path / "m-Q4_0-00001-of-00003.gguf")
    with pytest.raises(RouterError, match="is one of 3 parts"):
        LocalEngine((tmp_path / "m-Q4_0-00001-of-00003.gguf").rename(tmp_path / "renamed.gguf"))


def test_an_adapter_of_the_original_model_fits_its_gguf(converter, tmp_path):
    path = converter.write(tmp_path / "m.gguf", "Q5_0")
    adapter = save_adapter(tmp_path / "adapter", converter.twin_of(path, tmp_path / "twin"))
    engine = LocalEngine(path, ranks=2, lora=[f"a={adapter}"], **EXACT)
    oracle.assert_agrees(adapter, PROMPT, engine.generate(PROMPT, model="a", **SCORED))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_of_the_head_fits_a_file_that_ties_it(tmp_path):
    converter = Converter(FAMILIES["llama, tied"](tmp_path / "source"))
    adapter = save_adapter(tmp_path / "a", converter.folder, target_modules=["q_proj", "lm_head"])
    engine = LocalEngine(converter.write(tmp_path / "m.gguf", "F32"), lora=[f"a={adapter}"])
    oracle.assert_agrees(adapter, PROMPT, engine.generate(PROMPT, model="a", **SCORED))


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("q4_k_m", "m-Q4_K_M"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M"),
        ("F16", "m-fp16"),
        ("x/m-Q8_0.gguf", "x/m-Q8_0"),
    ],
)
def test_a_tag_picks_the_plainest_file(tmp_path, tag, expected):
    (tmp_path / "x").mkdir()
    for name in [
        "m-Q4_K_M",
        "m-UD-Q4_K_M",
        "x/m-Q4_K_M-00001-of-00002",
        "m-fp16",
        "m-bf16",
        "mmproj-f16",
        "x/m-Q8_0",
    ]:
        (tmp_path / f"{name}.gguf").touch()
    assert find(tmp_path, None, tag) == f"{expected}.gguf"


def test_a_16_bit_file_can_be_quantized_as_it_loads(converter, tmp_path):
    file, folder = (
        LocalEngine(model, quantization="int4").generate(PROMPT, **SCORED)
        for model in (converter.write(tmp_path / "m.gguf"), converter.folder)
    )
    assert file.token_ids == folder.token_ids


def adding(name, values, kind="F32"):
    return lambda writer: writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[kind])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (adding("x.weight", np.zeros((1, 84), np.uint8), "Q2_K"), r"x.weight in .*m\.gguf is Q2_K"),
        (adding("blk.0.extra", np.zeros(3, np.float32)), "no use for, such as blk.0.extra"),
        (lambda w: w.add_string("general.architecture", "mamba"), "the architecture 'mamba'"),
        (lambda w: w.add_block_count(3), r"m\.gguf has no tensor blk\.2\."),
        (lambda w: w.add_feed_forward_length(32), r"ffn_gate.weight in .*m\.gguf has shape"),
        (lambda w: w.add_rope_dimension_count(8), "rotates only part of each head"),
        (lambda w: w.kv_data[0].pop("tokenizer.ggml.tokens"), "--tokenizer.*no vocabulary"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(converter, tmp_path, change, message):
    with pytest.raises((RouterError, StartError), match=message):
        LocalEngine(converter.write(tmp_path / "m.gguf", "Q4_0", change))


def test_a_cut_or_corrupt_file_is_named(converter, tmp_path):
    path = converter.write(tmp_path / "m.gguf", "Q4_0")
    whole, dice, reader = path.read_bytes(), random.Random(0), gguf.GGUFReader(path)
    start, scale = (
        reader.data_offset,
        next(t.data_offset for t in reader.tensors if "attn_q" in t.name),
    )
    damaged = [whole[:end] for end in (0, 3, 20, 900, start - 40, start + 5, len(whole) - 40)]
    damaged += [b"<html>" + whole, whole[:scale] + b"\xff\xff" + whole[scale + 2 :]]
    damaged += [
        whole[:at] + dice.randbytes(start) + whole[at + start :] for at in (8, 24, 300, 2000)
    ]
    for n, data in enumerate(damaged):
        (tmp_path / f"{n}.gguf").write_bytes(data)
        with pytest.raises((RouterError, StartError), match=rf"{n}\.gguf is (truncated|damaged)"):
            LocalEngine(tmp_path / f"{n}.gguf")
