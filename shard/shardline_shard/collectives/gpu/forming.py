"""Picks a GPU group's collective. All ranks reach the same choice."""

import logging

import torch

from shardline_kernels.peers import MOST_PROGRAMS, MOST_RANKS, Layout, precompile
from shardline_shard.collectives.gpu import agreement, dev_shm, nccl
from shardline_shard.collectives.gpu.agreement import GpuInfo
from shardline_shard.collectives.gpu.custom import Custom, Unavailable
from shardline_shard.collectives.gpu.peer_access import peer_access, visible_gpus
from shardline_shard.collectives.interface import Collective
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.settings import ShardSettings

log = logging.getLogger(__name__)


class CudaCollectives:
    """Make it once, before weights load and before any use of NCCL. `device` must be current."""

    def __init__(self, settings: ShardSettings, device: torch.device, layout: Layout) -> None:
        self._device, self._layout = device, layout
        self._last_reason = self._last_sharing = ""

        size, free = dev_shm.measure()
        self._shm_advice = ""
        if dev_shm.is_short(free):
            self._shm_advice = f"{dev_shm.complaint(size, free)} {dev_shm.REMEDY}"
            if settings.rank == 0:
                log.warning("%s", self._shm_advice)
        # By its size, not by what is free: ranks that start at different times must choose alike.
        nccl.prepare_environment(spare_dev_shm=dev_shm.is_short(size))

        self._info = self._examine(wanted=not settings.disable_custom_all_reduce)
        if layout.ranks <= MOST_RANKS and "" in self._info.obstacles.values():
            precompile(self._layout, device)

    def form(self, epoch: Epoch) -> Collective:
        infos = agreement.exchange_gpu_info(epoch, self._info)
        if sharing := agreement.sharing_warning(infos):
            nccl.pose_as_another_host()
            if epoch.rank == 0 and sharing != self._last_sharing:
                log.warning("%s", sharing)
        self._last_sharing = sharing
        try:
            custom = self._custom(epoch, infos)
        except Unavailable as reason:
            if epoch.rank == 0 and str(reason) != self._last_reason:
                log.info("using NCCL rather than the custom all-reduce: %s", reason)
            self._last_reason = str(reason)
            return self._nccl(epoch)
        # On a shared GPU NCCL is only slower, and with little /dev/shm it might not start at all.
        if not (sharing or any(info.short_of_shm for info in infos)):
            try:
                custom.bulk = self._nccl(epoch)
            except ConnectionError:
                custom.close()
                raise
        return custom

    def _examine(self, wanted: bool) -> GpuInfo:
        gpus, own = visible_gpus(), torch.cuda.current_device()
        refusal, obstacles = "--disable-custom-all-reduce is set", {}
        if wanted:
            verdict = peer_access(gpus)
            refusal = verdict.failure and f"peer access is unknown, since {verdict.failure}"
            obstacles = agreement.obstacles(verdict, gpus, own)
        multiprocessors = torch.cuda.get_device_properties(own).multi_processor_count
        return GpuInfo(gpus[own], multiprocessors, bool(self._shm_advice), refusal, obstacles)

    def _custom(self, epoch: Epoch, infos: list[GpuInfo]) -> Custom:
        if objection := agreement.objection(infos):
            raise Unavailable(objection)
        programs = min(MOST_PROGRAMS, *(info.multiprocessors for info in infos))
        return Custom(epoch, self._layout, self._device, programs)

    def _nccl(self, epoch: Epoch) -> Collective:
        try:
            return nccl.Nccl(epoch, self._device)
        except ConnectionError as error:
            raise ConnectionError(f"{error} {self._shm_advice}".strip()) from None
