"""Judges facts, without touching the machine. A problem stops a start; a warning does not."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from shardline.doctor.facts import (
    Cache,
    Cuda,
    Facts,
    Failure,
    Host,
    Limits,
    Room,
    Software,
    Torch,
    in_units,
)
from shardline_shard.collectives.gpu import dev_shm

Severity = Literal["problem", "warning"]

_LOW_LOCKED_MEMORY = 1 << 30
_LOW_MEMORY = 2 << 30
_LOW_DISK = 5 << 30
_FEW_FILES = 1024
_FEW_PROCESSES = 512

_REINSTALL = "Reinstall Shardline in a fresh virtual environment."
_DRIVER = "Look for NVRM or Xid in `dmesg`; reload the NVIDIA driver or reboot."
_SANDBOX = "Allow {} in the seccomp, AppArmor or SELinux profile."

# For each probe: what a report calls it, how grave its failure is, and the remedy.
_PROBES: dict[str, tuple[str, Severity, str]] = {
    "software": ("Reading versions", "warning", _REINSTALL),
    "host": ("Reading CPUs and memory", "problem", "Mount /proc and /sys/fs/cgroup readable."),
    "torch": ("Importing torch", "problem", "Run `pip install --force-reinstall torch`."),
    "instruction_sets": (
        "Importing the CPU kernels",
        "problem",
        "Reinstall Shardline with a C++ compiler present, which rebuilds them.",
    ),
    "gpus": ("nvidia-smi", "warning", _DRIVER),
    "topology": ("nvidia-smi topo", "warning", _DRIVER),
    "cuda": ("Starting CUDA", "problem", f"{_DRIVER} Or serve with --device cpu."),
    "peers": ("Checking peer access", "warning", "Serve with --disable-custom-all-reduce."),
    "dev_shm": ("Measuring /dev/shm", "warning", "For NCCL, mount a tmpfs of 1 GiB there."),
    "memfd": ("Sharing memory by memfd", "warning", _SANDBOX.format("memfd_create")),
    "abstract_sockets": ("Using an abstract socket", "problem", _SANDBOX.format("Unix sockets")),
    "limits": ("Reading limits", "warning", "Check them with `ulimit -a`."),
    "cache": ("Reading the model cache", "warning", "Check its mount, or set HF_HOME elsewhere."),
}


@dataclass(frozen=True)
class Finding:
    severity: Severity
    subject: str  # the field of Facts that it is about, or "nccl"
    message: str
    remedy: str


def judge(facts: Facts) -> list[Finding]:
    rules = (_failures, _cpu, _gpus, _nccl, _dev_shm, _limits, _cache)
    findings = [finding for rule in rules for finding in rule(facts)]
    return sorted(findings, key=lambda finding: finding.severity != "problem")


def stops_a_start(findings: list[Finding]) -> bool:
    return any(finding.severity == "problem" for finding in findings)


def _failures(facts: Facts) -> Iterator[Finding]:
    for subject, (action, severity, remedy) in _PROBES.items():
        failure = getattr(facts, subject)
        if subject == "instruction_sets" and isinstance(facts.torch, Failure):
            continue  # The kernels import torch, so this is the same fault.
        if isinstance(failure, Failure):
            if failure.hung:
                remedy = f"If the machine is only slow, raise --timeout. {remedy}"
            yield Finding(severity, subject, f"{action} failed: {failure.error}", remedy)


def _cpu(facts: Facts) -> Iterator[Finding]:
    if facts.instruction_sets == ["portable"]:
        yield Finding(
            "warning",
            "instruction_sets",
            "Only the portable CPU kernels run here, which are the slowest.",
            "Use a processor with AVX2 or AVX-512; in a virtual machine, pass the host's through.",
        )
    if not isinstance(host := facts.host, Host):
        return
    if host.usable_cpus < 1:
        yield Finding(
            "warning",
            "host",
            f"The container's limit of {host.usable_cpus:g} CPUs will throttle every step.",
            "Allow at least a CPU a shard (Docker: --cpus; Kubernetes: resources.limits.cpu).",
        )
    if host.huge_pages == "never":
        yield Finding(
            "warning",
            "host",
            "Transparent huge pages are off, which slows reading weights on the CPU.",
            "As root, run `echo madvise > /sys/kernel/mm/transparent_hugepage/enabled`.",
        )
    if host.free_memory < _LOW_MEMORY:
        yield Finding(
            "warning",
            "host",
            f"Only {in_units(host.free_memory)} of memory is free; few models will fit.",
            "Free some, or allow more (Docker: --memory; Kubernetes: resources.limits.memory).",
        )


def _gpus(facts: Facts) -> Iterator[Finding]:
    if isinstance(facts.gpus, list) and facts.gpus and isinstance(facts.torch, Torch):
        if not facts.torch.cuda:
            yield Finding(
                "warning",
                "torch",
                f"This machine has a GPU, but torch {facts.torch.version} is a CPU build.",
                "Install a CUDA build: https://pytorch.org/get-started/locally/",
            )
        elif isinstance(facts.cuda, Cuda) and not facts.cuda.devices:
            yield Finding(
                "warning",
                "cuda",
                f"nvidia-smi sees a GPU, but torch does not. {facts.cuda.complaint or ''}".strip(),
                f"Check CUDA_VISIBLE_DEVICES, and that driver {facts.gpus[0].driver} "
                f"supports CUDA {facts.torch.cuda}; if not, upgrade it.",
            )
    peers = facts.peers if isinstance(facts.peers, list) else []
    if apart := sorted({tuple(sorted((p.source, p.target))) for p in peers if not p.access}):
        faults = "; ".join(sorted({p.fault for p in peers if p.fault}))
        yield Finding(
            "warning",
            "peers",
            f"No peer access between GPUs {', '.join(f'{a}-{b}' for a, b in apart)}: "
            "a group that spans such a pair sums through host memory, which is slower."
            + (f" The probe found: {faults}." if faults else ""),
            "Choose connected GPUs with CUDA_VISIBLE_DEVICES, or use --replicas rather than --tp.",
        )


def _nccl(facts: Facts) -> Iterator[Finding]:
    installed = list(facts.software.nccl_packages) if isinstance(facts.software, Software) else []
    cuda = facts.torch.cuda if isinstance(facts.torch, Torch) else None
    wanted = f"nvidia-nccl-cu{cuda.partition('.')[0]}" if cuda else None
    if len(installed) > 1:
        message = (
            f"{' and '.join(installed)} are both installed; one overwrote the other's library."
        )
    elif wanted and installed and installed != [wanted]:
        message = f"{installed[0]} is installed, but torch is built for CUDA {cuda}."
    else:
        return
    yield Finding(
        "problem" if _uses_nccl(facts) else "warning",
        "nccl",
        message,
        f"Run `pip uninstall {' '.join(installed)}`, then install only "
        f"{wanted or 'the one for its CUDA'}, at the version that torch requires.",
    )


def _dev_shm(facts: Facts) -> Iterator[Finding]:
    if _uses_nccl(facts) and isinstance(shm := facts.dev_shm, Room) and dev_shm.is_short(shm.free):
        yield Finding("warning", "dev_shm", dev_shm.complaint(shm.size, shm.free), dev_shm.REMEDY)


def _limits(facts: Facts) -> Iterator[Finding]:
    if not isinstance(limits := facts.limits, Limits):
        return
    if limits.open_files is not None and limits.open_files < _FEW_FILES:
        yield Finding(
            "warning",
            "limits",
            f"The limit on open files is {limits.open_files}, and each connection takes one.",
            "Run `ulimit -n 65536` (Docker: --ulimit nofile=65536).",
        )
    if limits.processes is not None and limits.processes < _FEW_PROCESSES:
        yield Finding(
            "warning",
            "limits",
            f"The limit on processes is {limits.processes}, and each thread counts as one.",
            "Run `ulimit -u 4096` (Docker: --pids-limit=4096; Kubernetes: podPidsLimit).",
        )
    if (
        _uses_nccl(facts)
        and limits.locked_memory is not None
        and limits.locked_memory < _LOW_LOCKED_MEMORY
    ):
        yield Finding(
            "warning",
            "limits",
            f"Locked memory is limited to {in_units(limits.locked_memory)}; NCCL advises no limit.",
            "Run `ulimit -l unlimited` (Docker: --ulimit memlock=-1).",
        )


def _cache(facts: Facts) -> Iterator[Finding]:
    if not isinstance(cache := facts.cache, Cache):
        return
    if not cache.writable:
        yield Finding(
            "warning",
            "cache",
            f"{cache.folder} is not writable, so only models already on disk can be served.",
            "Fix its permissions, or set HF_HOME to a writable folder.",
        )
    elif cache.free < _LOW_DISK:
        yield Finding(
            "warning",
            "cache",
            f"{cache.folder} has only {in_units(cache.free)} free for downloads.",
            "Free some room, or set HF_HOME to a larger disk.",
        )


def _uses_nccl(facts: Facts) -> bool:
    return isinstance(facts.cuda, Cuda) and facts.cuda.devices > 1
