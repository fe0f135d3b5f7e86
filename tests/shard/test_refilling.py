"""Weights are allocated once, and may be filled again from other files."""

import shutil

import pytest
import torch

from shardline_router.scheduling.scheduler import Scheduler
from shardline_shard.errors import StartError
from shardline_shard.holdings import Holdings
from shardline_shard.weights.adapters import Adapter
from shardline_shard.weights.checkpoint import Stored
from shardline_shard.weights.identity import WeightFiles
from shardline_shard.weights.loader import Source
from shardline_shard.weights.quantized.fp8 import Fp8
from tests.rig import oracle
from tests.rig.checkpoints import edit_weights
from tests.rig.families import FAMILIES, save_adapter
from tests.rig.local import LocalEngine, served_model

PROMPT, SCORED = oracle.random_prompt(40), {"temperature": 0, "logprobs": 2}


def refill(engine, folder, adapters=(), encodings=()):
    model, spec = engine.runner.model, served_model(folder, tuple(adapters)).spec
    files = WeightFiles(spec, Holdings(), False, lambda _: None)
    files.open()
    adapters = [Adapter(each, files.of(n), model.prefix) for n, each in enumerate(spec.adapters, 1)]
    source = Source(Stored(files.of(0), model.prefix, encodings), adapters)
    model.context.weights.fill(source, model.ignorable, lambda _: None)
    engine.scheduler = Scheduler(engine.runner.capacity, tuple(engine.runner.weights))


def shuffle(tensors):
    for name, tensor in tensors.items():
        tensors[name] = tensor.view(torch.uint8).roll(1, 0).view(tensor.dtype)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "qwen3 moe fp8, blocks"])
def test_recorded_steps_serve_the_weights_that_were_filled_last(tmp_path, family):
    old = FAMILIES[family](tmp_path / "old")
    new = shutil.copytree(old, tmp_path / "new")
    edit_weights(new, shuffle)
    engine = LocalEngine(old)
    before, names = engine.generate(PROMPT, **SCORED), engine.runner.weights
    refill(engine, new, encodings=[Fp8((16, 32))] if "fp8" in family else [])
    assert (
        before != engine.generate(PROMPT, **SCORED) == LocalEngine(new).generate(PROMPT, **SCORED)
    )
    assert engine.runner.weights != names


def test_an_adapter_takes_the_place_of_a_wider_one_but_not_of_a_narrower(tmp_path, llama):
    targets = {"first": "all-linear", "second": ["v_proj", "down_proj"], "wide": "all-linear"}
    first, second, wide = (
        save_adapter(tmp_path / name, llama, seed, r=r, target_modules=targets[name])
        for seed, (name, r) in enumerate(zip(targets, (8, 4, 32), strict=True))
    )
    engine = LocalEngine(llama, lora=[f"a={first}"])
    refill(engine, llama, [f"a={second}"])
    oracle.assert_greedy_matches(second, PROMPT, engine.generate(PROMPT, model="a", **SCORED), 1e-3)
    with pytest.raises(StartError, match=r"need more room at layers\.0\.self_attn"):
        refill(engine, llama, [f"a={wide}"])
