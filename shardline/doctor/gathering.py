"""Gathers this machine's facts."""

import os

from pydantic import TypeAdapter

from shardline.doctor import probes
from shardline.doctor.children import Chain, ask
from shardline.doctor.facts import Facts

_CHAINS: list[Chain] = [
    [probes.torch, probes.cuda, probes.peers],
    [probes.instruction_sets],
    [probes.gpus, probes.topology],
    [probes.software],
    [probes.host],
    [probes.dev_shm],
    [probes.memfd],
    [probes.abstract_sockets],
    [probes.limits],
    [probes.cache],
]


def gather(timeout: float) -> Facts:
    answers = ask(_CHAINS, timeout) | {"hf_token_set": bool(os.environ.get("HF_TOKEN"))}
    return TypeAdapter(Facts).validate_python(answers)
