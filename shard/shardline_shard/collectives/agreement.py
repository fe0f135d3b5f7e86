"""What GPU ranks tell each other, and the choices that each then derives alike."""

import json
from dataclasses import asdict, dataclass

from shardline_kernels.peers import MOST_RANKS
from shardline_shard.collectives.epoch import Epoch
from shardline_shard.collectives.peer_access import Verdict
from shardline_shard.collectives.store import exchange


@dataclass(frozen=True)
class Card:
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


def exchange_cards(epoch: Epoch, rank: int, size: int, card: Card) -> list[Card]:
    texts = exchange(epoch, "card", rank, size, json.dumps(asdict(card)).encode())
    return [Card(**json.loads(text)) for text in texts]


def objection(cards: list[Card]) -> str:
    """Why the group cannot use the custom all-reduce, or "" if it can."""
    if len(cards) > MOST_RANKS:
        return f"it takes at most {MOST_RANKS} ranks"
    for rank, card in enumerate(cards):
        if card.refusal:
            return f"rank {rank}: {card.refusal}"
    for rank, card in enumerate(cards):
        for peer, other in enumerate(cards):
            unseen = "it is on another host, or hidden from this container"
            if obstacle := card.obstacles.get(other.gpu, unseen):
                return f"rank {rank} cannot use the GPU of rank {peer}: {obstacle}"
    return ""


def sharing_warning(cards: list[Card]) -> str:
    """What to tell the operator if some ranks share a GPU, or "" if none do."""
    by_gpu: dict[str, list[str]] = {}
    for rank, card in enumerate(cards):
        by_gpu.setdefault(card.gpu, []).append(str(rank))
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


def first_complaint(epoch: Epoch, topic: str, rank: int, size: int, complaint: str) -> str:
    """The same answer on every rank: the lowest rank's complaint, or "" if none has one."""
    complaints = exchange(epoch, topic, rank, size, complaint.encode())
    return next(
        (f"rank {peer}: {text.decode()}" for peer, text in enumerate(complaints) if text), ""
    )
