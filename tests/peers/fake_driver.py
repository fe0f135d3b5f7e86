"""A libcuda whose GPUs are host memory, for child processes to load behind cuda-bindings."""

import subprocess
from pathlib import Path


def environment(folder, fault=""):
    library = folder / "libcuda.so.1"
    if not library.exists():
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "DRIVER_FAULT": fault,
        "DRIVER_LOG": str(folder / "probes"),
        "XDG_CACHE_HOME": str(folder / "cache"),
    }


def probes(folder):
    """The process ids of the probes that have run."""
    log = folder / "probes"
    return [int(line) for line in log.read_text().split()] if log.exists() else []
