"""The tokens that fit in each flagship's cache: python -m benchmarks.cache_sizes

It builds each model on the meta device, so it needs no weights.
"""

import json
import tempfile
from pathlib import Path

import torch

from shardline_kernels import reference
from shardline_protos import PAGE_TOKENS
from shardline_shard.layers.caches import Latent, PagedCache, SharedCache
from shardline_shard.layers.context import Context, Rank
from shardline_shard.layers.workspace import Workspace
from shardline_shard.models import FAMILIES
from shardline_shard.models.interface import Config
from shardline_shard.precision import Precision
from shardline_shard.runner.caches import CacheLayout, Counts
from shardline_shard.weights.checkpoint import RandomWeights
from shardline_shard.weights.loader import Source, WeightLoader
from tests.rig.checkpoints import byte_level_tokenizer
from tests.rig.local import served_model

PUBLISHED = Path(__file__).parents[1] / "tests/shard/published"
MODELS = (
    "gemma-3-27b-it",
    "gemma-4-e4b-it",
    "gpt-oss-120b",
    "llama-4-scout-17b-16e-instruct",
    "deepseek-v3",
    "qwen3.5-27b",
)
ROOM, LENGTH, DTYPE, META = 40 << 30, 32768, torch.bfloat16, torch.device("meta")


def build(name):
    with tempfile.TemporaryDirectory() as folder:
        stated = json.loads((PUBLISHED / f"{name}.json").read_text())["config"]
        Path(folder, "config.json").write_text(json.dumps(stated))
        byte_level_tokenizer().save_pretrained(folder)
        config = Config(**json.loads(served_model(folder).spec.config_json))
    source = Source(RandomWeights(DTYPE, lambda _: None, META))
    weights = WeightLoader(source, reference, META, Precision(None, DTYPE, DTYPE))
    context = Context(
        Rank(0, 1, reference, META, DTYPE), weights, Workspace(1, 1, DTYPE, META), LENGTH
    )
    return FAMILIES[config.model_type][1](config, context)


def held_bytes(model):
    """By one sequence as it decodes: each window's pages, a state and a snapshot."""
    layout = CacheLayout(model.cache_specs, LENGTH, model.rank, DTYPE)
    pages = sum((window or LENGTH) // PAGE_TOKENS + bool(window) for window in layout.windows)
    return layout.bytes(Counts(pages, 2))


def full_bytes(model):
    """If each layer kept every key and value. A recurrent one counts as an attention layer."""
    config, specs, width = model.config, model.cache_specs, 0
    for spec in specs:
        own = specs[spec.layer] if isinstance(spec, SharedCache) else spec
        entry = next(each for each in (own, *specs) if isinstance(each, PagedCache)).entry
        if isinstance(entry, Latent):
            width += config.num_attention_heads * (config.qk_head_dim + config.v_head_dim)
        else:
            width += entry.heads.total * entry.width
    return LENGTH * width * DTYPE.itemsize


if __name__ == "__main__":
    print(f"Tokens in {ROOM >> 30} GiB, in sequences of {LENGTH:,}: ours, and a full cache's")
    for name in MODELS:
        model = build(name)
        ours, full = (ROOM * LENGTH / size(model) for size in (held_bytes, full_bytes))
        print(f"| {name} | {ours:,.0f} | {full:,.0f} | {ours / full:.1f}x |")
