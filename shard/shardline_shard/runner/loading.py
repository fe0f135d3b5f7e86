"""From the router's description of a model to a runner: check, fetch, read, size the cache."""

import json
import logging
from dataclasses import replace

import torch

from shardline_kernels import reference
from shardline_protos import PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_shard import host
from shardline_shard.devices.interface import Device
from shardline_shard.errors import StartError
from shardline_shard.layers.rank import Rank
from shardline_shard.models import architecture_of
from shardline_shard.models.interface import Config, Model
from shardline_shard.progress import Progress
from shardline_shard.runner.runner import Runner
from shardline_shard.runner.warm_up import warm_up_steps
from shardline_shard.settings import ShardSettings
from shardline_shard.weights.adapters import Adapter, adapter_config
from shardline_shard.weights.checkpoint import RandomWeights, Stored, Tally
from shardline_shard.weights.files import weight_files
from shardline_shard.weights.fp8 import FP8, quantization_of

log = logging.getLogger(__name__)

_LEAST_LOGIT_ROWS = 32  # A prompt is scored in parts, and each part reads all of the head.


def load(spec: wire.Model, settings: ShardSettings, device: Device, progress: Progress) -> Runner:
    torch.set_num_threads(1)  # The kernels have their own threads, and torch's would fight them.
    host.return_large_frees()
    capacity = wire.Capacity(
        rows=settings.max_num_seqs or device.rows,
        step_tokens=settings.max_num_batched_tokens or device.step_tokens,
        sequence_tokens=spec.max_model_len,
    )
    try:
        model, rank = _load_model(spec, settings, device, capacity, progress)
        progress.enter(wire.PHASE_WARMING_UP)
        capacity.pages = _cache_pages(model, rank, settings, device, capacity)
        runner = Runner(model, rank, device, capacity, settings.enforce_eager)
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"rank {settings.rank} ran out of memory; lower --max-num-batched-tokens or "
            f"--max-num-seqs, or --gpu-memory-utilization if the GPU is shared: {error!s:.200}"
        ) from None
    log.info("loaded on %s, with room for %d tokens", device.place, capacity.pages * PAGE_TOKENS)
    return runner


def _load_model(
    spec: wire.Model,
    settings: ShardSettings,
    device: Device,
    capacity: wire.Capacity,
    progress: Progress,
) -> tuple[Model, Rank]:
    config = Config(**json.loads(spec.config_json))
    architecture = architecture_of(config)
    fp8 = quantization_of(getattr(config, "quantization_config", None))
    for adapter in spec.adapters:
        adapter_config(adapter)
    stored = getattr(torch, config.dtype or "float32")
    weight_dtype, dtype = device.dtypes(stored)

    # Built first with no data, so that a model that cannot work is refused before its download.
    progress.enter(wire.PHASE_PROBING)
    tally = Tally(weight_dtype or stored, fp8)
    sketch = Rank(
        index=settings.rank,
        size=settings.tp,
        kernels=reference,
        checkpoint=tally,
        step_tokens=capacity.step_tokens,
        logit_rows=max(capacity.rows, _LEAST_LOGIT_ROWS),
        sequence_tokens=capacity.sequence_tokens,
        weight_dtype=weight_dtype,
        dtype=dtype,
        cache_dtype=FP8 if settings.kv_cache_dtype == "fp8" else dtype,
        place=torch.device("meta"),
    )
    width = architecture(config, sketch).width
    device.prepare(tally.bytes, dtype, width)

    rank = replace(sketch, kernels=device.kernels, place=device.place)
    progress.enter(wire.PHASE_DOWNLOADING)
    prefix, advance = architecture.prefix, progress.advance
    rank.adapters = [Adapter(each, weight_files(each, advance), prefix) for each in spec.adapters]
    if settings.load_format == "dummy":
        rank.checkpoint = RandomWeights(weight_dtype or stored, fp8, device.place, advance)
    else:
        rank.checkpoint = Stored(weight_files(spec, advance), prefix, advance, fp8)
    progress.enter(wire.PHASE_LOADING)
    model = architecture(config, rank)
    rank.checkpoint.check_all_read(architecture.ignorable)
    for each in rank.adapters:
        each.checkpoint.check_all_read("")
    return model, rank


def _cache_pages(
    model: Model, rank: Rank, settings: ShardSettings, device: Device, capacity: wire.Capacity
) -> int:
    def warm_up() -> None:
        runner = Runner(model, rank, device, capacity, eager=True)  # It has just the spare page.
        for step in warm_up_steps(capacity):
            runner.launch(step)

    room = max(0, device.cache_room(warm_up))
    token_bytes = 2 * len(model.layers) * len(model.heads.kv) * rank.cache_dtype.itemsize
    page_bytes = PAGE_TOKENS * token_bytes
    fitting = room // page_bytes - 1 if page_bytes else 2**24
    if wanted := settings.kv_cache_tokens:
        if wanted // PAGE_TOKENS > fitting:
            what = f"a KV cache of {wanted:,} tokens (--kv-cache-tokens)"
            raise device.lacks_room(what, (wanted // PAGE_TOKENS + 1) * page_bytes, room)
        return wanted // PAGE_TOKENS
    if fitting < 1:
        raise device.lacks_room("the least KV cache", 2 * page_bytes, room)
    context = -(-capacity.sequence_tokens // PAGE_TOKENS)
    useful = capacity.rows * context  # every row full
    usual = max(context, device.cache_tokens // PAGE_TOKENS) if device.cache_tokens else useful
    return min(fitting, usual)
