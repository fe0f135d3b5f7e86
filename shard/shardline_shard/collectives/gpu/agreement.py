"""What GPU ranks tell each other, and the choices that each then derives alike."""

import json
from dataclasses import asdict, dataclass

from shardline_kernels.peers import MOST_RANKS
from shardline_shard.collectives.gpu.peer_access import Verdict
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.collectives.rendezvous.store import exchange


@dataclass(frozen=True)
class GpuInfo:
    gpu: str  # its UUID
    multiprocessors: int
    short_of_shm: bool
    refusal: str  # why this rank can use the custom all-reduce with nobody
    obstacles: dict[str, str]  # for each GPU that it sees, why not with that one, or ""


def obstacles(verdict: Verdict, gpus: list[str], own: int) -> dict[str, str]:
    return {
        gpus[link.target]: link.fault or ("" if link.atomics else "they are not joined by NVLink")
        for link in verdict.links
        if link.source == own
    }


def exchange_gpu_info(epoch: Epoch, info: GpuInfo) -> list[GpuInfo]:
    texts = exchange(epoch, "gpu", json.dumps(asdict(info)).encode())
    return [GpuInfo(**json.loads(text)) for text in texts]


def objection(infos: list[GpuInfo]) -> str:
    """Why the group cannot use the custom all-reduce, or "" if it can."""
    if len(infos) > MOST_RANKS:
        return f"it takes at most {MOST_RANKS} ranks"
    for rank, info in enumerate(infos):
        if info.refusal:
            return f"rank {rank}: {info.refusal}"
    for rank, info in enumerate(infos):
        for peer, other in enumerate(infos):
            unseen = "it is on another host, or hidden from this container"
            if obstacle := info.obstacles.get(other.gpu, unseen):
                return f"rank {rank} cannot use the GPU of rank {peer}: {obstacle}"
    return ""


def sharing_warning(infos: list[GpuInfo]) -> str:
    """What to tell the operator if some ranks share a GPU, or "" if none do."""
    by_gpu: dict[str, list[str]] = {}
    for rank, info in enumerate(infos):
        by_gpu.setdefault(info.gpu, []).append(str(rank))
    shared = [
        f"ranks {', '.join(others)} and {last} share {gpu}"
        for gpu, (*others, last) in by_gpu.items()
        if others
    ]
    if not shared:
        return ""
    return (
        f"more ranks than GPUs: {'; '.join(shared)}. They split its memory and take turns on it at "
        "every all-reduce, which is far slower than one rank to a GPU. "
        f"Lower --tp to {len(by_gpu)}, or give each rank its own (CUDA_VISIBLE_DEVICES, --gpu)"
    )


def first_complaint(epoch: Epoch, topic: str, complaint: str) -> str:
    """The same answer on every rank: the lowest rank's complaint, or "" if none has one."""
    complaints = exchange(epoch, topic, complaint.encode())
    return next(
        (f"rank {peer}: {text.decode()}" for peer, text in enumerate(complaints) if text), ""
    )
