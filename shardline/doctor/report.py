"""Prints facts and findings, as plain text that survives pasting or as JSON."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TypeVar

from shardline.doctor.facts import Cache, Facts, Failure, Gpu, Host, Peers, Software, in_units
from shardline.doctor.findings import Finding, stops_a_start

T = TypeVar("T")

_INDENT = 20


def as_json(facts: Facts, findings: list[Finding]) -> str:
    report = {
        "ok": not stops_a_start(findings),
        "facts": asdict(facts),
        "findings": [asdict(finding) for finding in findings],
    }
    return json.dumps(report, indent=2)


def as_text(facts: Facts, findings: list[Finding]) -> str:
    rows = [
        label.ljust(_INDENT) + value.replace("\n", "\n" + " " * _INDENT)
        for label, value in _rows(facts)
    ]
    advice = [f"{each.severity}: {each.message}\n  remedy: {each.remedy}" for each in findings]
    verdict = "A start would fail." if stops_a_start(findings) else "Nothing here stops a start."
    return "\n\n".join(["\n".join(rows), *advice, verdict])


def _rows(facts: Facts) -> Iterator[tuple[str, str]]:
    if isinstance(facts.software, Software):
        for name, version in facts.software.versions.items():
            yield name, version or "not installed"
    yield "torch's CUDA", _show(facts.torch, lambda torch: torch.cuda or "none (a CPU build)")
    yield "CPU", _show(facts.host, _cpus)
    yield "instruction sets", _show(facts.instruction_sets, ", ".join)
    yield "huge pages", _show(facts.host, lambda host: host.huge_pages)
    yield "free memory", _show(facts.host, lambda host: in_units(host.free_memory))
    yield "GPUs", _show(facts.gpus, _gpus)
    yield "GPUs torch sees", _show(facts.cuda, lambda cuda: str(cuda.devices))
    yield "topology", _show(facts.topology, "\n".join)
    yield "peer access", _show(facts.peers, _peers)
    yield "NCCL", _show(facts.cuda, lambda cuda: cuda.nccl)
    if isinstance(facts.software, Software):
        yield from facts.software.nccl_packages.items()
    yield (
        "/dev/shm",
        _show(facts.dev_shm, lambda shm: f"{in_units(shm.free)} free of {in_units(shm.size)}"),
    )
    yield "memfd", _show(facts.memfd, lambda _: "works")
    yield "abstract sockets", _show(facts.abstract_sockets, lambda _: "work")
    yield "open files", _show(facts.limits, lambda limits: _limit(limits.open_files))
    yield "processes", _show(facts.limits, lambda limits: _limit(limits.processes))
    yield "locked memory", _show(facts.limits, lambda it: _limit(it.locked_memory, in_units))
    yield "model cache", _show(facts.cache, _cache)
    yield "HF_TOKEN", "set" if facts.hf_token_set else "not set"


def _show(fact: T | Failure | None, describe: Callable[[T], str | None]) -> str:
    if fact is None or isinstance(fact, Failure):
        return "unknown"
    return describe(fact) or "none"


def _cpus(host: Host) -> str:
    limited = host.usable_cpus < host.allowed_cpus
    limit = f"the container's limit, of {host.allowed_cpus}" if limited else "no container limit"
    return f"{host.cpu_model}, {host.usable_cpus:g} usable ({limit})"


def _gpus(gpus: list[Gpu]) -> str:
    return "\n".join(
        f"{index}: {gpu.name}, {gpu.memory}, compute {gpu.capability}, driver {gpu.driver}"
        for index, gpu in enumerate(gpus)
    )


def _peers(peers: list[Peers]) -> str:
    def reached(source: int) -> str:
        pairs = [p for p in peers if p.source == source and p.access]
        return (
            ", ".join(f"{p.target}{'' if p.atomics else ' (NCCL only)'}" for p in pairs) or "none"
        )

    sources = sorted({pair.source for pair in peers})
    return "\n".join(f"{source} reaches {reached(source)}" for source in sources)


def _limit(limit: int | None, describe: Callable[[int], str] = str) -> str:
    return "unlimited" if limit is None else describe(limit)


def _cache(cache: Cache) -> str:
    access = "writable" if cache.writable else "not writable"
    return f"{cache.folder}, {access}, {in_units(cache.free)} free"
