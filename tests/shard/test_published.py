"""Published models at full size, from files that are all holes, onto the meta device.

Each file in published/ names its public sources, and says what was derived from them.
"""

import json
import math
import struct
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from shardline_kernels import reference
from shardline_shard.devices.cpu import CpuDevice
from shardline_shard.precision import Precision
from shardline_shard.weights import checkpoint, identity
from shardline_shard.weights.checkpoint import Stored
from shardline_shard.weights.mapping import MappedFiles
from shardline_shard.weights.partitions import Slice
from tests.rig.checkpoints import byte_level_tokenizer
from tests.rig.local import LocalEngine

CODES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float8_e4m3fn": "F8_E4M3",
    "uint8": "U8",
}


def published(name):
    return json.loads((Path(__file__).parent / "published" / f"{name}.json").read_text())


def tensors_of(model, config, used_only=False):
    """By name: its layer, shape and dtype."""
    config = config.get("text_config", config)
    every, experts = (
        range(config["num_hidden_layers"]),
        model.get("experts") or config.get("num_local_experts", 1),
    )
    return {
        pattern.format(layer=layer, expert=expert): (layer, form["shape"], form["dtype"])
        for pattern, forms in model["tensors"].items()
        for form in (forms if isinstance(forms, list) else [forms])
        if not (used_only and form.get("unused"))
        for layer in form.get("layers", every)
        for expert in range(experts if "{expert}" in pattern else 1)
    }


def save_hollow(folder, model):
    tensors = tensors_of(model, model["config"])
    total = sum(size_of(*form) for _, *form in tensors.values())
    elements = sum(math.prod(shape) for _, shape, _ in tensors.values())
    assert (model.get("total_bytes", total), model.get("parameters", elements)) == (total, elements)
    write_hollow(folder, "model", tensors)
    byte_level_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(model["config"]))
    return tensors, total


def size_of(shape, dtype):
    return math.prod(shape) * getattr(torch, dtype).itemsize


def write_hollow(folder, name, tensors):
    files, weight_map, written = defaultdict(dict), {}, 0
    for tensor, (_, *form) in sorted(tensors.items()):
        weight_map[tensor] = f"{written >> 32}.safetensors"
        written += size_of(*form)
        files[weight_map[tensor]][tensor] = form
    folder.mkdir()
    for file, forms in files.items():
        header, end = {}, 0
        for tensor, (shape, dtype) in forms.items():
            offsets = [end, end := end + size_of(shape, dtype)]
            header[tensor] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as out:
            out.write(struct.pack("<Q", len(text)) + text)
            out.truncate(8 + len(text) + end)
    (folder / f"{name}.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture(autouse=True)
def _skip_the_holes(monkeypatch):
    """Hashing or unpacking a terabyte of zeros would take hours."""
    view = MappedFiles.view

    def sized(self, name, slices):
        if "experts" not in name:
            return view(self, name, slices)
        shape = [len(range(n)[part]) for n, part in zip(self.shapes[name], slices, strict=True)]
        return torch.empty(shape, dtype=self.dtypes[name], device="meta")

    monkeypatch.setattr(MappedFiles, "view", sized)
    monkeypatch.setattr(identity, "_digest", lambda file, tick: "holes")
    monkeypatch.setattr(checkpoint, "check_finite", lambda rows, _: rows)
    monkeypatch.setattr(Slice, "in_parts", lambda self: [self])


class Hollow(CpuDevice):
    place = torch.device("meta")

    def __init__(self, settings):
        super().__init__(settings)
        self.kernels = reference

    def precision(self, stored, integers):
        return Precision(None, stored, stored)

    def weight_room(self, ranks, held):
        return 1 << 40

    def cache_room(self, warm_up):
        return 1 << 36


@pytest.mark.parametrize(
    ("name", "ranks", "adapters"),
    [
        pytest.param("mixtral-8x7b-instruct-fp8", 4, [], marks=pytest.mark.full),
        pytest.param("mixtral-8x7b-instruct-autofp8", 4, [], marks=pytest.mark.full),
        pytest.param("opt-30b", 2, [], marks=pytest.mark.full),
        pytest.param("opt-30b", 4, [], marks=pytest.mark.full),
        pytest.param(
            "llama-2-7b-chat",
            4,
            ["llama-2-7b-chat-lora", "llama-2-7b-sql-lora"],
            marks=pytest.mark.full,
        ),
        ("internlm2_5-7b-chat", 2, []),
        ("gemma-2-27b-it", 2, []),
    ],
)
def test_a_published_model_maps_completely_and_evenly(tmp_path, monkeypatch, name, ranks, adapters):
    model, folder = published(name), tmp_path / name
    tensors, total = save_hollow(folder, model)
    for each in adapters:
        adapter = published(each)
        write_hollow(tmp_path / each, "adapter_model", tensors_of(adapter, model["config"]))
        (tmp_path / each / "adapter_config.json").write_text(json.dumps(adapter["config"]))

    read, seen, held = Stored.read, defaultdict(dict), [0] * ranks

    def watched(self, name, *shares, **options):
        tensor = read(self, name, *shares, **options)
        seen[self.names[name]][shares] = tensor.numel()
        held[rank] += tensor.nbytes
        return tensor

    monkeypatch.setattr(Stored, "read", watched)
    lora = [f"{each}={tmp_path / each}" for each in adapters]
    for rank in range(ranks):  # Loading itself refuses a missing, extra or misshapen tensor.
        engine = LocalEngine(folder, Hollow, lora=lora, tp=ranks, rank=rank, enforce_eager=True)
        assert held[rank] == pytest.approx(total / ranks, rel=0.1)
        allocated = engine.runner.model.context.weights.bytes
        assert allocated == pytest.approx(total / ranks, rel=0.06 if adapters else 0.02)
    for tensor, (_, shape, _) in tensors.items():
        if not tensor.endswith(("input_scale", "inv_freq")):
            assert sum(seen[tensor].values()) == math.prod(shape), tensor


FLAGSHIPS = {
    "deepseek-v3": 8,
    "gemma-3-27b-it": 2,
    "gemma-4-26b-a4b-it": 2,
    "gemma-4-31b-it": 2,
    "gemma-4-e4b-it": 1,
    "glm-4.5": 8,
    "gpt-oss-120b": 2,
    "kimi-k2-instruct": 16,
    "llama-4-scout-17b-16e-instruct": 8,
    "ministral-3-8b-instruct": 1,
    "mistral-small-3.2-24b-instruct": 2,
    "phi-4-mini-instruct": 2,
    "qwen3-next-80b-a3b-instruct": 4,
    "qwen3.5-27b": 2,
    "qwen3.5-397b-a17b": 8,
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n == "qwen3.5-27b" else pytest.mark.full) for n in FLAGSHIPS],
)
def test_a_flagship_loads_with_a_fair_share_on_its_last_rank(tmp_path, name):
    """Loading refuses a missing, extra or misshapen tensor."""
    model, ranks = published(name), FLAGSHIPS[name]
    save_hollow(tmp_path / name, model)
    engine = LocalEngine(tmp_path / name, Hollow, tp=ranks, rank=ranks - 1, enforce_eager=True)
    used = tensors_of(model, model["config"], used_only=True).values()
    share = sum(size_of(*form) for _, *form in used) / ranks
    assert 0.97 * share < engine.runner.model.context.weights.bytes < 1.2 * share
