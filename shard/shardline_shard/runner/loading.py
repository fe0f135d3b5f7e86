"""From the router's description of a model to a runner: check, fetch, read, size the cache."""

import json
import logging

import torch

from shardline_kernels import Kernels, reference
from shardline_protos import PAGE_TOKENS, cache_tokens
from shardline_protos import wire_pb2 as wire
from shardline_shard import host
from shardline_shard.devices.interface import Device
from shardline_shard.errors import StartError
from shardline_shard.layers.context import Context, Rank
from shardline_shard.layers.workspace import Workspace
from shardline_shard.models import architecture_of
from shardline_shard.models.interface import Config, Model
from shardline_shard.progress import Progress
from shardline_shard.runner.caches import CacheLayout
from shardline_shard.runner.runner import Runner
from shardline_shard.runner.warm_up import warm_up_steps
from shardline_shard.settings import ShardSettings
from shardline_shard.weights.adapters import Adapter, adapter_config
from shardline_shard.weights.checkpoint import Checkpoint, RandomWeights, Stored
from shardline_shard.weights.files import weight_files
from shardline_shard.weights.fp8 import FP8, quantization_of
from shardline_shard.weights.loader import Source, WeightLoader

log = logging.getLogger(__name__)


def load(
    spec: wire.Model, rank: wire.Rank, settings: ShardSettings, device: Device, progress: Progress
) -> Runner:
    torch.set_num_threads(1)  # The kernels have their own threads, and torch's would fight them.
    host.return_large_frees()
    rows = settings.max_num_seqs or device.rows
    step_tokens = settings.max_num_batched_tokens or device.step_tokens
    capacity = wire.Capacity(
        rows=rows,
        step_tokens=step_tokens,
        sequence_tokens=spec.max_model_len,
        draws=min(max(rows, device.rows), step_tokens),  # Prompts are scored so many at a time.
    )
    try:
        model = _load_model(spec, rank, settings, device, capacity, progress)
        progress.enter(wire.PHASE_WARMING_UP)
        specs = [layer.attention.cache_spec for layer in model.layers]
        dtype = FP8 if settings.kv_cache_dtype == "fp8" else model.rank.dtype
        layout = CacheLayout(specs, spec.max_model_len, rows + 1, model.rank, dtype)
        capacity.windows[:], capacity.recurrent = layout.windows, layout.recurrent
        capacity.pages = _cache_pages(model, layout, settings, device, capacity)
        runner = Runner(model, layout, device, capacity, settings.enforce_eager)
    except torch.OutOfMemoryError as error:
        raise StartError(
            f"rank {settings.rank} ran out of memory; lower --max-num-batched-tokens or "
            f"--max-num-seqs, or --gpu-memory-utilization if the GPU is shared: {error!s:.200}"
        ) from None
    log.info("loaded on %s, with room for %d tokens", device.place, cache_tokens(capacity))
    return runner


def _load_model(
    spec: wire.Model,
    rank: wire.Rank,
    settings: ShardSettings,
    device: Device,
    capacity: wire.Capacity,
    progress: Progress,
) -> Model:
    config = Config(**json.loads(spec.config_json))
    architecture = architecture_of(config)
    fp8 = quantization_of(getattr(config, "quantization_config", None))
    for adapter in spec.adapters:
        adapter_config(adapter)
    stored = getattr(torch, config.dtype or "float32")
    matrix_dtype, dtype = device.dtypes(stored)
    checkpoint: Checkpoint = RandomWeights(matrix_dtype or stored, fp8, device.place)

    def build(source: Source, kernels: Kernels, place: torch.device) -> Model:
        context = Context(
            Rank(rank.index, rank.size, kernels, place, dtype),
            WeightLoader(source, kernels, place, matrix_dtype, dtype),
            Workspace(capacity.step_tokens, capacity.draws, dtype, place),
            capacity.sequence_tokens,
        )
        return architecture(config, context)

    # Built first with no memory, so that a model that cannot work is refused before its download.
    progress.enter(wire.PHASE_PROBING)
    sketch = build(Source(checkpoint), reference, torch.device("meta"))
    device.prepare(sketch.context.weights.bytes, dtype, sketch.width, rank.size)

    progress.enter(wire.PHASE_DOWNLOADING)
    prefix, advance = architecture.prefix, progress.advance
    adapters = [Adapter(each, weight_files(each, advance), prefix) for each in spec.adapters]
    if settings.load_format != "dummy":
        checkpoint = Stored(weight_files(spec, advance), prefix, fp8)
    progress.enter(wire.PHASE_LOADING)
    source = Source(checkpoint, adapters)
    model = build(source, device.kernels, device.place)
    model.context.weights.fill(source, architecture.ignorable, advance)
    return model


def _cache_pages(
    model: Model,
    layout: CacheLayout,
    settings: ShardSettings,
    device: Device,
    capacity: wire.Capacity,
) -> int:
    def warm_up() -> None:
        runner = Runner(model, layout, device, capacity, eager=True)  # It has just the spare page.
        for step in warm_up_steps(capacity):
            runner.launch(step)

    room, page_bytes = max(0, device.cache_room(warm_up)), layout.page_bytes
    fitting = room // page_bytes - 1 if page_bytes else 2**24
    tables = max(len(layout.windows), 1)  # Tokens take a page in each.
    if wanted := settings.kv_cache_tokens:
        if (pages := wanted // PAGE_TOKENS * tables) > fitting:
            what = f"a KV cache of {wanted:,} tokens (--kv-cache-tokens)"
            raise device.lacks_room(what, (pages + 1) * page_bytes, room)
        return pages
    if fitting < tables:
        raise device.lacks_room("the least KV cache", (tables + 1) * page_bytes, room)
    context = -(-capacity.sequence_tokens // PAGE_TOKENS)
    useful = capacity.rows * context  # every row full
    usual = max(context, device.cache_tokens // PAGE_TOKENS) if device.cache_tokens else useful
    return min(fitting, usual * tables)
