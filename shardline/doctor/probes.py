"""Each probe is named after the field of `Facts` that it fills, and runs only in a child."""

import mmap
import os
import platform
import re
import resource
import secrets
import shutil
import socket
import subprocess
import warnings
from importlib import metadata
from pathlib import Path

from shardline.doctor.facts import Cache, Cuda, Gpu, Host, Limits, Peers, Room, Software, Torch
from shardline.doctor.privacy import redact
from shardline_shard.collectives.gpu.peer_access import peer_access, visible_gpus
from shardline_shard.host import cpu_pool, free_memory


def software() -> Software:
    import zmq

    packages = ("torch", "triton", "transformers", "grpcio", "protobuf", "pyzmq")
    versions = {
        "shardline": _installed("shardline"),
        "python": platform.python_version(),
        "kernel": f"{platform.release()} {platform.machine()}",
        **{name: _installed(name) for name in packages},
        "libzmq": zmq.zmq_version(),
    }
    nccl = {name: _installed(name) for name in ("nvidia-nccl-cu12", "nvidia-nccl-cu13")}
    return Software(versions, {name: version for name, version in nccl.items() if version})


def host() -> Host:
    return Host(
        cpu_model=_find(r"model name\s*: (.+)", "/proc/cpuinfo") or platform.machine(),
        allowed_cpus=len(os.sched_getaffinity(0)),
        usable_cpus=cpu_pool().cpus,
        huge_pages=_find(r"\[(\w+)\]", "/sys/kernel/mm/transparent_hugepage/enabled"),
        free_memory=free_memory(),
    )


def torch() -> Torch:
    from torch import version

    return Torch(version.__version__, version.cuda)


def instruction_sets() -> list[str]:
    from shardline_kernels import cpu

    return cpu.instruction_sets()


def gpus() -> list[Gpu]:
    query = "--query-gpu=name,memory.total,compute_cap,driver_version"
    rows = [line.rsplit(", ", 3) for line in _nvidia_smi(query, "--format=csv,noheader")]
    return [Gpu(*row) for row in rows if len(row) == 4]  # Warnings come among the rows.


def topology() -> list[str]:
    table = "\n".join(_nvidia_smi("topo", "-m")).partition("Legend:")[0]
    plain = re.sub(r"\x1b\[[\d;]*m", "", table)  # It underlines its header even into a pipe.
    return [line.expandtabs().rstrip() for line in plain.splitlines() if line.strip()]


def cuda() -> Cuda:
    import torch

    with warnings.catch_warnings(record=True, action="always") as caught:
        if not torch.cuda.is_available():
            return Cuda(0, complaint=redact(str(caught[0].message)) if caught else None)
    torch.cuda.init()
    nccl = torch.cuda.nccl.version() if torch.distributed.is_nccl_available() else ()
    return Cuda(torch.cuda.device_count(), ".".join(map(str, nccl)) or None)


def peers() -> list[Peers]:
    """Moves data between every pair, and replaces the verdict that shards have cached."""
    from torch import cuda

    if not cuda.is_available() or cuda.device_count() < 2:
        return []
    verdict = peer_access(visible_gpus(), afresh=True)
    if verdict.failure:
        raise OSError(verdict.failure)
    links = [link for link in verdict.links if link.source != link.target]
    return [Peers(it.source, it.target, not it.fault, it.atomics, it.fault) for it in links]


def dev_shm() -> Room:
    usage = shutil.disk_usage("/dev/shm")
    return Room(usage.total, usage.free)


def memfd() -> bool:
    with os.fdopen(os.memfd_create("shardline-doctor"), "wb") as file:
        file.truncate(mmap.PAGESIZE)
        with mmap.mmap(file.fileno(), mmap.PAGESIZE) as memory:
            memory[0] = 1
    return True


def abstract_sockets() -> bool:
    name = f"\0shardline-doctor-{secrets.token_hex(8)}"
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind(name)
        server.listen()
        client.connect(name)
    return True


def limits() -> Limits:
    def soft(kind: int) -> int | None:
        limit, _ = resource.getrlimit(kind)
        return None if limit == resource.RLIM_INFINITY else limit

    container = [
        _find(r"(\d+)", f"/sys/fs/cgroup/{file}") for file in ("pids.max", "pids/pids.max")
    ]
    processes = [int(limit) for limit in (soft(resource.RLIMIT_NPROC), *container) if limit]
    return Limits(
        open_files=soft(resource.RLIMIT_NOFILE),
        processes=min(processes, default=None),
        locked_memory=soft(resource.RLIMIT_MEMLOCK),
    )


def cache() -> Cache:
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE).absolute()
    # The first download creates the folder, so until then its nearest ancestor decides.
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    return Cache(redact(str(folder)), writable, shutil.disk_usage(nearest).free)


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _find(pattern: str, path: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None


def _nvidia_smi(*arguments: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True)
    if "No devices were found" in done.stdout:
        return []
    if done.returncode:
        raise OSError(f"exit code {done.returncode}: {done.stdout} {done.stderr}")
    return done.stdout.splitlines()
