"""The partition that a shard has loaded, and how it changes to another, or to other weights."""

import gc
import logging
from collections.abc import Callable

from shardline_protos import rank_among
from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.rendezvous.epoch import LOADING_SECONDS, Epoch
from shardline_shard.collectives.rendezvous.store import exchange
from shardline_shard.devices.interface import Device
from shardline_shard.errors import StartError
from shardline_shard.holdings import Holdings
from shardline_shard.progress import Progress
from shardline_shard.runner.loading import Loading, weight_bytes
from shardline_shard.runner.runner import Runner
from shardline_shard.service.adapter_slots import AdapterSlots
from shardline_shard.service.kept_cache import KeptCache
from shardline_shard.settings import ShardSettings
from shardline_shard.weights.identity import named

log = logging.getLogger(__name__)


class LoadedPartition:
    """Its methods run on the compute thread."""

    def __init__(
        self,
        settings: ShardSettings,
        holdings: Holdings,
        progress: Progress,
        slots: AdapterSlots,
        on_change: Callable[[], None],
    ) -> None:
        self.report: wire.Report | None = None  # the fields that describe it, for any thread
        self.runner: Runner
        self.cache: KeptCache
        self._settings, self._holdings, self._progress = settings, holdings, progress
        self._slots, self._on_change = slots, on_change
        self._device: Device
        self._model: wire.Model  # with the files that it has, to know them again

    def load_first(self, device: Device, welcome: wire.Welcome) -> None:
        self._device, settings, model = device, self._settings, welcome.model
        self._holdings.borrow(welcome.neighbours)
        whole = rank_among(settings.rank, settings.ranks, settings.pipeline_parallel_size)
        if welcome.rank == whole:
            self._load(self._loading(model, whole))
        else:  # Its group has shrunk, or wants to. If that cannot be, it may yet be whole again.
            self._load_or(lambda: self._loading(model, welcome.rank), model, whole)

    def change(self, epoch: Epoch, wanted: wire.Model | None) -> bool:
        """Loads this epoch's partition and weights, if it holds others and all ranks can."""
        held, rank, old = self.runner.partition, epoch.place, self._model
        model = wanted if wanted and wanted.files != old.files else old
        loading, obstacle, agreed = None, "", False
        if rank != held or model is not old:
            try:
                held_bytes = weight_bytes(self.runner.model, self.runner.drafter)
                loading = self._loading(model, rank, held_bytes)
                loading.open_files()
            except StartError as error:
                obstacle = str(error)
        try:
            agreed = self._agree(epoch, "can load", obstacle)
        finally:
            if not agreed:
                self._holdings.prefer(old.files)
        if agreed and loading:
            log.info("loading the partition of rank %d of %d", rank.index, rank.size)
            self.cache.close()
            self._slots.attach(None)
            del self.runner, self.cache  # first, so that two partitions are never held
            gc.unfreeze()
            gc.collect()
            obstacle = self._load_or(lambda: loading, old, held)
        return agreed and self._agree(epoch, "has loaded", obstacle)

    def describe(self) -> None:
        runner, model = self.runner, named(self._model)
        model.files.extend(self._model.files)
        self.report = wire.Report(
            capacity=runner.capacity,
            weights=runner.weights,
            padding=runner.padding,
            partition=runner.partition,
            model=model,
        )

    def _loading(self, model: wire.Model, rank: wire.Rank, held_bytes: int = 0) -> Loading:
        self._holdings.prefer(model.files)
        context = self._settings, self._device, self._progress, self._holdings
        return Loading(model, rank, *context, held_bytes)

    def _load_or(self, start: Callable[[], Loading], model: wire.Model, rank: wire.Rank) -> str:
        """Returns why it had to fall back on that model and partition, if it did."""
        try:
            self._load(start())
            return ""
        except StartError as error:
            obstacle = str(error)
        gc.collect()
        self._load(self._loading(model, rank))
        return obstacle

    def _load(self, loading: Loading) -> None:
        self.runner, self._model = loading.finish(), wire.Model()
        self._model.CopyFrom(loading.spec)
        del self._model.files[:]
        self._model.files.extend(held.file for held in self._holdings.weights)
        self.cache = KeptCache(self.runner, self._device, self._holdings, self._settings)
        self._slots.attach(self.runner.model)
        gc.freeze()  # so that no collection walks all of torch in the middle of a step
        self.describe()
        self._progress.enter(wire.PHASE_WAITING)
        self._on_change()

    def _agree(self, epoch: Epoch, topic: str, obstacle: str) -> bool:
        """Whether no rank has an obstacle."""
        self._progress.enter(wire.PHASE_FORMING)
        self._on_change()
        obstacles = exchange(epoch, topic, obstacle.encode(errors="replace"), LOADING_SECONDS)
        if any(obstacles):
            epoch.cannot_resize = max(obstacles).decode()
            self._on_change()
        return not any(obstacles)
