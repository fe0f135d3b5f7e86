"""What the doctor knows about a machine. Sizes are in bytes, and a limit of None is unlimited."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    """Stands in for the answer of a probe that raised, crashed or hung."""

    error: str
    hung: bool = False


@dataclass(frozen=True)
class Software:
    versions: dict[str, str | None]  # None: not installed
    nccl_packages: dict[str, str]


@dataclass(frozen=True)
class Host:
    cpu_model: str
    allowed_cpus: int
    usable_cpus: float  # fewer than are allowed, under a container's limit
    huge_pages: str | None
    free_memory: int


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None  # None: a CPU build


@dataclass(frozen=True)
class Cuda:
    devices: int
    nccl: str | None = None
    complaint: str | None = None  # torch's reason for seeing no device


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: str
    capability: str
    driver: str


@dataclass(frozen=True)
class Peers:
    source: int
    target: int
    access: bool  # whether data really moved
    atomics: bool = True  # which the custom all-reduce needs, and NVLink has
    fault: str = ""


@dataclass(frozen=True)
class Room:
    size: int
    free: int


@dataclass(frozen=True)
class Limits:
    open_files: int | None
    processes: int | None
    locked_memory: int | None


@dataclass(frozen=True)
class Cache:
    folder: str
    writable: bool
    free: int


@dataclass(frozen=True)
class Facts:
    """A probe's field is None when it was not run, because one that it builds on had failed."""

    hf_token_set: bool = False
    software: Software | Failure | None = None
    host: Host | Failure | None = None
    torch: Torch | Failure | None = None
    instruction_sets: list[str] | Failure | None = None
    gpus: list[Gpu] | Failure | None = None
    topology: list[str] | Failure | None = None
    cuda: Cuda | Failure | None = None
    peers: list[Peers] | Failure | None = None
    dev_shm: Room | Failure | None = None
    memfd: bool | Failure | None = None
    abstract_sockets: bool | Failure | None = None
    limits: Limits | Failure | None = None
    cache: Cache | Failure | None = None


def in_units(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{round(size, 1):g} {unit}"
