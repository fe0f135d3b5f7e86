"""NCCL's need for /dev/shm. Without room there it fails late, with an opaque system error."""

import shutil

NEED = 1 << 30  # NCCL's guide gives no minimum, but advises --shm-size=1g
REMEDY = (
    "Docker: --shm-size=1g. Kubernetes: mount an emptyDir with `medium: Memory` and "
    "`sizeLimit: 1Gi` at /dev/shm."
)


def measure() -> tuple[int, int]:
    """Its size, and how much of that is free."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return 0, 0
    return usage.total, usage.free


def is_short(room: int) -> bool:
    return room < NEED / 2  # half, so that one of just the advised size passes while it is in use


def complaint(size: int, free: int) -> str:
    return (
        f"/dev/shm has {free >> 20:,} MiB free of {size >> 20:,} MiB. NCCL advises "
        f"{NEED >> 30} GiB and fails to start if it runs out. "
        "Shardline's own all-reduce needs none."
    )
