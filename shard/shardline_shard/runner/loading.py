"""From the router's description of a model to a runner: check, fetch, read, size the cache."""

import json
import logging

import torch

from shardline_kernels import Kernels, reference
from shardline_protos import cache_tokens, stage_of
from shardline_protos import wire_pb2 as wire
from shardline_shard import host
from shardline_shard.devices.interface import Device
from shardline_shard.drafters import loading as drafters
from shardline_shard.errors import StartError
from shardline_shard.holdings import Holdings
from shardline_shard.layers.caches import CacheSpec, SharedCache
from shardline_shard.layers.context import Context, Rank
from shardline_shard.layers.stage import Stage, divide
from shardline_shard.layers.workspace import Workspace
from shardline_shard.models import TOWERS, architecture_of, blaming
from shardline_shard.models.interface import Config, Model, Origin
from shardline_shard.progress import Progress
from shardline_shard.runner.caches import CacheLayout, Counts
from shardline_shard.runner.runner import Runner
from shardline_shard.runner.sizing import count_pages, count_slots, count_states, fit_on_host
from shardline_shard.runner.warm_up import warm_up_steps
from shardline_shard.settings import ShardSettings
from shardline_shard.weights.adapters import Adapter, adapter_config
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.identity import DRAFTER, WeightFiles
from shardline_shard.weights.loader import Source, WeightLoader
from shardline_shard.weights.readers import Readers

log = logging.getLogger(__name__)


class Loading:
    """One rank's partition. All that can refuse it comes first, so that a shard which changes
    rank need not let go of its old partition until the new one is sure to load."""

    def __init__(
        self,
        spec: wire.Model,
        rank: wire.Rank,
        settings: ShardSettings,
        device: Device,
        progress: Progress,
        holdings: Holdings,
        held_bytes: int = 0,
    ) -> None:
        """`held_bytes` of weights will be freed before `finish`."""
        torch.set_num_threads(1)  # Its threads would fight the kernels' own.
        host.return_large_frees()
        self.spec, self.rank, self._settings = spec, rank, settings
        self._device, self._progress, self._holdings = device, progress, holdings
        rows = settings.max_num_seqs or device.rows
        step_tokens = settings.max_num_batched_tokens or device.step_tokens
        self._capacity = wire.Capacity(
            rows=rows,
            step_tokens=step_tokens,
            sequence_tokens=spec.max_model_len,
            draws=min(max(rows, device.rows), step_tokens),  # Prompts are scored so many at a time.
            volatile=device.volatile,
            stages=rank.stages,
        )
        self._config = config = Config(**json.loads(spec.config_json))
        origin = Origin(spec.source, spec.revision, settings.trust_remote_code, spec.max_model_len)
        self._architecture = architecture_of(config, settings.model_impl, origin)
        self._readers = readers = Readers(spec, config, settings.quantization)
        for adapter in spec.adapters:
            adapter_config(adapter)
        self._drafter = (
            drafters.DrafterLoading(spec.drafter, settings, spec.max_model_len)
            if spec.HasField("drafter")
            else None
        )
        self._stored = stored = getattr(torch, config.dtype or "float32")
        self._precision = precision = device.precision(stored, readers.integers)
        self._random = readers.made_up(precision.matrices or stored, device.kernels, device.place)

        # Built first with no memory, to refuse a model that cannot work before its download.
        progress.enter(wire.PHASE_PROBING)
        number, self._tensor_rank = stage_of(rank)
        stages = self._choose_stages() if rank.stages else [Stage()]
        self._stage = stages[number]
        sketch, drafter = self._sketch(self._tensor_rank, self._stage)
        needed = weight_bytes(sketch, drafter)
        room = device.weight_room(self._tensor_rank.size, held_bytes)
        if needed > room:
            raise device.lacks_room("the weights", needed, room)
        # Once a cache exists, even unwritten, free memory already lacks what other shards hold.
        is_first = not holdings.memory and rank.size == settings.ranks
        if (tokens := settings.kv_cache_tokens) and is_first and not device.volatile:
            layouts = self._layouts(sketch, drafter, stages)
            self._capacity.states = fit_on_host(
                layouts[number], layouts, settings, self._capacity, tokens, needed
            )
        self._width, self._dummy = sketch.width, settings.load_format == "dummy"
        self._files = WeightFiles(spec, holdings, self._dummy, progress.advance)

    def open_files(self) -> None:
        self._progress.enter(wire.PHASE_DOWNLOADING)
        self._files.open()

    def finish(self) -> Runner:
        self._progress.enter(wire.PHASE_PROBING)
        self._device.prepare(self._precision.activations, self._width, self._tensor_rank.size)
        self.open_files()
        try:
            runner = self._size_cache(*self._read())
        except torch.OutOfMemoryError as error:
            raise StartError(
                f"rank {self._settings.rank} ran out of memory; lower --max-num-batched-tokens or "
                f"--max-num-seqs, or --gpu-memory-utilization if the GPU is shared: {error!s:.200}"
            ) from None
        room = cache_tokens(runner.capacity)
        log.info("loaded on %s, with room for %d tokens", self._device.place, room)
        return runner

    def _choose_stages(self) -> list[Stage]:
        """By the undivided model, so that all ranks agree. A layer costs what its weights do."""
        if not self._architecture.recordable:
            raise StartError(
                "--pipeline-parallel-size needs a native family, not transformers' code"
            )
        model, _ = self._sketch(wire.Rank(size=1), Stage())
        count, output, stages = len(model.layers), model.output.bytes, self.rank.stages
        ends = output * (1 if getattr(self._config, "tie_word_embeddings", False) else 2)
        output_cost = output * count / max(model.context.weights.bytes - ends, 1)
        # Layers that read another's cache stay in one stage with it.
        sources = [spec.layer for spec in model.cache_specs if isinstance(spec, SharedCache)]
        division = divide(count, stages, output_cost, min(sources, default=count - 1))
        embedding = {0, stages - 1} if self._drafter and self._drafter.is_head else {0}
        return [Stage(n, stages, layers, n in embedding) for n, layers in enumerate(division)]

    def _layouts(
        self, model: Model, drafter: Model | None, stages: list[Stage]
    ) -> list[CacheLayout]:
        """Of the cache in each of those stages. The models are this rank's own."""
        whole = self._sketch(self._tensor_rank, Stage()) if self.rank.stages else (model, drafter)
        form = self._capacity.sequence_tokens, model.rank, self._precision.cache
        own = [slice(each.layers.start, None) if each.is_last else each.layers for each in stages]
        return [CacheLayout(_cache_specs(*whole), *form, layers) for layers in own]

    def _sketch(self, rank: wire.Rank, stage: Stage) -> tuple[Model, Model | None]:
        with blaming(self._config):
            source = self._source(self._random, [])
            model = self._build(source, rank, stage, reference, torch.device("meta"))
        return model, self._drafter.build(model, []) if self._drafter else None

    def _source(self, checkpoint: Checkpoint, adapters: list[Adapter]) -> Source:
        return Source(checkpoint, adapters, self.spec.adapter_slots, self.spec.adapter_rank)

    def _build(
        self, source: Source, rank: wire.Rank, stage: Stage, kernels: Kernels, place: torch.device
    ) -> Model:
        capacity, dtype = self._capacity, self._precision.activations
        context = Context(
            Rank(rank.index, rank.size, kernels, place, dtype),
            WeightLoader(source, kernels, place, self._precision),
            Workspace(capacity.step_tokens, capacity.draws, dtype, place),
            capacity.sequence_tokens,
            stage,
        )
        return self._architecture(self._config, context)

    def _read(self) -> tuple[Model, Model | None]:
        self._progress.enter(wire.PHASE_LOADING)
        files, prefix = self._files, self._architecture.prefix
        adapters = [
            Adapter(each, files.of(n), prefix) for n, each in enumerate(self.spec.adapters, 1)
        ]
        device, checkpoint = self._device, self._random
        if not self._dummy:
            arrange = self._architecture.arrange
            checkpoint = self._readers.stored(
                files.of(0), prefix, arrange, device.kernels, device.place
            )
            if self._readers.integers and not checkpoint.has_integers:  # A stray file said so.
                self._precision = device.precision(self._stored, integers=False)
        source = self._source(checkpoint, adapters)
        model = self._build(source, self._tensor_rank, self._stage, device.kernels, device.place)
        drafter = self._drafter.build(model, files.of(DRAFTER)) if self._drafter else None
        towers = TOWERS if hasattr(self._config, "wrapper_type") else ""
        model.context.weights.fill(source, f"{model.ignorable}|{towers}", self._progress.advance)
        if self._drafter and drafter:
            self._drafter.fill(drafter, self._progress.advance)
        files.check()
        return model, drafter

    def _size_cache(self, model: Model, drafter: Model | None) -> Runner:
        def warm_up() -> None:
            # It has just a spare page.
            runner = Runner(model, layout, device, capacity, True, drafter)
            for step in warm_up_steps(capacity, drafts=bool(drafter)):
                runner.launch(step)

        self._progress.enter(wire.PHASE_WARMING_UP)
        settings, device, capacity = self._settings, self._device, self._capacity
        [layout] = self._layouts(model, drafter, [self._stage])
        capacity.windows[:], capacity.short_tokens = layout.windows, model.short_tokens
        kept, shrunk = self._holdings.memory_bytes, self.rank.size < settings.ranks
        room = max(0, device.cache_room(warm_up)) + (0 if device.volatile else kept)
        capacity.states = capacity.states or count_states(layout, device, capacity, room)
        room -= layout.bytes(Counts(0, capacity.states))
        capacity.pages = count_pages(layout, settings, device, capacity, room, shrunk)
        # A container's free memory does not show what its other shards hold, or are yet to load.
        others = (settings.local_shards - 1) * weight_bytes(model, drafter)
        free = max(0, host.free_memory() + kept - (0 if device.volatile else others))
        resident = Counts(capacity.pages, capacity.states)
        slots = count_slots(layout, settings, device, resident, free, shrunk)
        capacity.slots, capacity.state_slots = slots
        if not (model.recordable and (not drafter or drafter.recordable)):
            host.keep_large_frees()
        eager = settings.enforce_eager or not model.recordable
        runner = Runner(model, layout, device, capacity, eager, drafter)
        if self._drafter:
            runner.drafter_fingerprint = self._drafter.fingerprint(self._files.of(DRAFTER))
        return runner


def _cache_specs(model: Model, drafter: Model | None) -> list[CacheSpec]:
    specs = model.cache_specs
    return specs + drafters.cache_specs(drafter, len(specs)) if drafter else specs


def weight_bytes(model: Model, drafter: Model | None) -> int:
    return sum(each.context.weights.bytes for each in (model, drafter) if each)
