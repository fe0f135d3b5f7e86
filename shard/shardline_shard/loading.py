"""From the router's description of a model to a runner: download, read, size the cache."""

import json

import torch

from shardline_kernels import cpu
from shardline_protos import PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_shard import host
from shardline_shard.errors import StartError
from shardline_shard.layers.rank import Rank
from shardline_shard.models import architecture_of
from shardline_shard.models.interface import Config, Model
from shardline_shard.runner import Runner
from shardline_shard.settings import ShardSettings
from shardline_shard.vitals import Vitals
from shardline_shard.weights.checkpoint import Checkpoint, RandomWeights, Safetensors
from shardline_shard.weights.files import weight_files

_DEFAULT_CACHE_TOKENS = 65_536


def choose_device(settings: ShardSettings) -> str:
    if settings.device == "cuda":
        raise StartError("--device cuda is not available: this version has CPU kernels only")
    if settings.instruction_set != "auto":
        if settings.instruction_set not in cpu.instruction_sets():
            raise StartError(
                f"--instruction-set is {settings.instruction_set}; "
                f"this processor runs {', '.join(cpu.instruction_sets())}"
            )
        cpu.use_instruction_set(settings.instruction_set)
    return "cpu"


def load(spec: wire.Model, settings: ShardSettings, vitals: Vitals) -> Runner:
    torch.set_num_threads(1)  # The kernels have their own threads, and torch's would fight them.
    host.return_large_frees()
    config = Config(**json.loads(spec.config_json))
    architecture = architecture_of(config)

    checkpoint: Checkpoint
    if settings.load_format == "dummy":
        checkpoint = RandomWeights(getattr(torch, config.dtype or "float32"), vitals.advance)
    else:
        vitals.enter(wire.PHASE_DOWNLOADING)
        paths = weight_files(spec, vitals.advance)
        checkpoint = Safetensors(paths, architecture.prefix, vitals.advance)

    vitals.enter(wire.PHASE_LOADING)
    rank = Rank(
        index=settings.rank,
        size=settings.tp,
        kernels=cpu,
        checkpoint=checkpoint,
        step_tokens=settings.max_num_batched_tokens,
        sequence_tokens=spec.max_model_len,
        weight_dtype=None if settings.dtype == "auto" else getattr(torch, settings.dtype),
    )
    model = architecture(config, rank)
    checkpoint.check_all_read(architecture.ignorable)

    capacity = wire.Capacity(
        pages=_cache_tokens(model, rank, settings) // PAGE_TOKENS,
        rows=settings.max_num_seqs,
        step_tokens=rank.step_tokens,
        sequence_tokens=rank.sequence_tokens,
    )
    return Runner(model, rank, capacity, record=None if settings.enforce_eager else cpu.record)


def _cache_tokens(model: Model, rank: Rank, settings: ShardSettings) -> int:
    token_bytes = max(1, 2 * len(model.layers) * len(model.heads.kv) * rank.dtype.itemsize)
    free = host.free_memory()
    tokens = settings.kv_cache_tokens or max(
        PAGE_TOKENS,
        min(
            max(_DEFAULT_CACHE_TOKENS, rank.sequence_tokens + PAGE_TOKENS - 1),
            free // (2 * rank.size * token_bytes),  # The other ranks may be on this host too.
        ),
    )
    # Pages are only committed when first written, so without this the shard would die under load.
    if tokens * token_bytes > free:
        raise StartError(
            f"a KV cache of {tokens:,} tokens (--kv-cache-tokens) needs "
            f"{tokens * token_bytes / 2**30:.1f} GiB on rank {rank.index}; {free / 2**30:.1f} GiB "
            "is free"
        )
    return tokens
