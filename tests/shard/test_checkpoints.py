"""Weight files in the forms that they are published in, and in forms that must be refused."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardline_shard.errors import StartError
from tests.rig import oracle
from tests.rig.checkpoints import edit_config, edit_weights, save_llama
from tests.rig.families import FAMILIES, FP8, compressed_config, fp8_config, save_opt
from tests.rig.local import LocalEngine, served_model

SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 2}


def pickle(folder, files=1, zipped=True, prefix="model."):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    tensors = {prefix + name.removeprefix("model."): x for name, x in tensors.items()}
    names = [f"pytorch_model-{n}-of-{files}.bin" for n in range(files)]
    places = {name: names[n % files] for n, name in enumerate(tensors)}
    for file in names:
        own = {name: x for name, x in tensors.items() if places[name] == file}
        torch.save(own, folder / file, _use_new_zipfile_serialization=zipped)
    if files == 1:
        (folder / names[0]).rename(folder / "pytorch_model.bin")
    else:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("form", [{}, {"files": 3, "prefix": ""}, {"zipped": False}])
def test_pickled_weights_agree_with_transformers(tmp_path, form):
    original, prompt = save_opt(tmp_path / "original", dtype=torch.float16), [5, 6, 7, 8]
    pickle(folder := shutil.copytree(original, tmp_path / "with spaces"), **form)
    oracle.assert_agrees(original, prompt, LocalEngine(folder, ranks=2).generate(prompt, **SCORED))


HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("change", "shared"),
    [
        pytest.param(lambda t: t.update({HEAD: t[TABLE].clone()}), True, id="stored too"),
        pytest.param(lambda t: t.pop(TABLE), True, id="stored alone"),
        pytest.param(lambda t: None, False, id="trained apart"),
    ],
)
def test_a_tied_head_that_is_stored_agrees_with_transformers(llama, tmp_path, change, shared):
    folder, prompt = shutil.copytree(llama, tmp_path / "model"), oracle.random_prompt(9)
    edit_config(folder, tie_word_embeddings=True)
    edit_weights(folder, change)
    engine = LocalEngine(folder, ranks=2)
    oracle.assert_agrees(folder, prompt, engine.generate(prompt, **SCORED))
    model = engine.runner.model
    assert (model.output._table is model.tokens.table) == shared


def test_the_first_llamas_name_is_understood(llama, tmp_path):
    folder, prompt = shutil.copytree(llama, tmp_path / "model"), oracle.random_prompt(9)
    edit_config(folder, architectures=["LLaMAForCausalLM"])
    oracle.assert_agrees(llama, prompt, LocalEngine(folder).generate(prompt, **SCORED))


def test_a_sliding_layer_with_no_window_is_refused(tmp_path):
    edit_config(FAMILIES["qwen2"](tmp_path), use_sliding_window=False)
    with pytest.raises(StartError, match="no sliding_window"):
        LocalEngine(tmp_path)


def test_a_pickle_that_would_run_code_is_refused_and_runs_none(llama, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("model.*"))
    torch.save({"model.norm.weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(StartError, match="holds more than tensors"):
        LocalEngine(folder)
    assert not (tmp_path / "ran").exists()


def list_a_missing_file(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def truncate_a_pickle(folder):
    pickle(folder)
    path = folder / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:5000])


def config(**changes):
    return partial(edit_config, **changes)


def quantization(settings):
    return config(quantization_config=settings)


def weights(change):
    return partial(edit_weights, change=change)


K = "model.layers.0.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b""), "truncated or damaged"),
        (truncate_a_pickle, "pytorch_model.bin is .*damaged"),
        (list_a_missing_file, "lacks the weight file b.safetensors"),
        (weights(lambda t: t.pop("model.norm.weight")), "no tensor norm.weight"),
        (weights(lambda t: t.update(stray=torch.ones(1))), "no use for, such as stray"),
        (weights(lambda t: t.update({K: t[K].to(FP8)})), "k_proj.weight in .* is torch.float8"),
        (config(intermediate_size=100), r"has shape \[101, 72\].* calls for \[100, 72\]"),
        (config(num_key_value_heads=2), "9 attention heads .* 2 KV heads"),
        (config(hidden_act="mish"), "activation 'mish' is not supported"),
        (config(architectures=["LlamaForTokenClassification"]), "LlamaForTokenClassification"),
        (config(num_key_value_heads=0), "num_key_value_heads is 0"),
        (config(model_type="mistral", architectures=[], sliding_window=0), "sliding_window is 0"),
        (config(is_causal=False), "is_causal"),
        (quantization({"load_in_4bit": True}), "load_in_4bit"),
        (quantization(fp8_config(fmt="e5m2")), "fmt 'e5m2'"),
        (quantization(compressed_config("group")), "strategy 'group'"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(llama, tmp_path, damage, message):
    damage(folder := shutil.copytree(llama, tmp_path / "model"))
    with pytest.raises(StartError, match=message):
        LocalEngine(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{K}_scale"), "no tensor layers.0.self_attn.k_proj.weight_scale"),
        (lambda t: t.update({f"{K}_scale": torch.ones(3, 8)}), r"shape \[3, 8\].* for \[24, 1\]"),
        (lambda t: t.update({K: t[K].float()}), "no use for, such as .*k_proj.weight_scale"),
    ],
)
def test_fp8_weights_that_do_not_fit_are_refused_by_name(tmp_path, change, message):
    edit_weights(folder := FAMILIES["llama fp8, channels"](tmp_path), change)
    with pytest.raises(StartError, match=message):
        LocalEngine(folder)


def test_an_fp8_cache_is_refused_on_the_cpu(llama):
    with pytest.raises(StartError, match="--kv-cache-dtype fp8 needs a GPU"):
        LocalEngine(llama, kv_cache_dtype="fp8")


LOAD = """
import re, sys
from pathlib import Path
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.cpu import CpuDevice
from shardline_shard.runner.loading import Loading
from shardline_shard.holdings import Holdings
from shardline_shard.settings import ShardSettings
from shardline_shard.progress import Progress

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

settings = ShardSettings(tp=2, rank=1)
small, large = (wire.Model.FromString(bytes.fromhex(spec)) for spec in sys.argv[1:])

def load(spec):
    rank = wire.Rank(index=1, size=2)
    Loading(spec, rank, settings, CpuDevice(settings), Progress(), Holdings()).finish()

load(small)  # so that all the code has been paged in
Path("/proc/self/clear_refs").write_text("5")
before = resident("VmRSS")
load(large)
print(resident("VmHWM") - before, "torch._dynamo" in sys.modules)
"""


@pytest.mark.full
@pytest.mark.parametrize("form", ["mixtral fp8, static", "pickle"])
def test_loading_holds_a_partition_and_one_tensor(tmp_path, form):
    save = FAMILIES.get(form, partial(save_llama, num_hidden_layers=4))
    shape = {"hidden_size": 1152, "intermediate_size": 4096, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    small, large = save(tmp_path / "small"), save(tmp_path / "large", **shape)
    sizes = [tensor.nbytes for tensor in load_file(large / "model.safetensors").values()]
    if form == "pickle":
        pickle(small), pickle(large)
    specs = [served_model(folder).spec.SerializeToString().hex() for folder in (small, large)]
    peak, compiler = subprocess.check_output([sys.executable, "-c", LOAD, *specs]).split()
    slack = 8 << 20  # huge pages that are partly filled, and the rotary table
    assert sum(sizes) / 2 < int(peak) < sum(sizes) / 2 + max(sizes) + slack
    assert compiler == b"False"
