"""How much of this machine the process may use. A container's limits count too."""

import ctypes
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class CpuPool:
    name: str  # equal for processes that draw on the same processors
    cpus: float

    def threads(self, sharers: int) -> int:
        return max(1, int(self.cpus / max(1, sharers)))


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def cpu_pool(root: Path = Path("/")) -> CpuPool:
    allowed = sorted(os.sched_getaffinity(0))
    pools = [CpuPool(f"{boot_id()}/{hash(tuple(allowed)):x}", len(allowed))]
    for folder in _cgroups("cpu", root):
        limit = _read(folder, "cpu.max") or _read(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if limit and limit[0].isdigit():
            name = f"{pools[0].name}/{folder.stat().st_ino}"
            pools.append(CpuPool(name, int(limit[0]) / int(limit[1])))
    return min(pools, key=lambda pool: pool.cpus)


def free_memory(root: Path = Path("/")) -> int:
    free = [psutil.virtual_memory().available]
    for folder in _cgroups("memory", root):
        limit = _read(folder, "memory.max") or _read(folder, "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # Not the cgroup's own count, which includes the checkpoint in the page cache.
            free.append(int(limit[0]) - psutil.Process().memory_info().rss)
    return max(0, min(free))


def return_large_frees() -> None:
    """Pins glibc's mmap threshold.

    Left to adapt, it moves loading's temporaries onto the heap, where small lasting tensors trap
    them: half as much memory again as the weights of a small model.
    """
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 19)


def keep_large_frees() -> None:
    """For steps that allocate their activations, and would else fault every page in again."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 25)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 28)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The process's cgroups and their ancestors, in both versions of the hierarchy."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _read(folder: Path, *names: str) -> list[str]:
    paths = [folder / name for name in names]
    return [word for path in paths if path.exists() for word in path.read_text().split()]
