"""How each engine is started with each drafter, and the dialect that it is spoken to in."""

import json
import os
import shlex
import subprocess
import uuid
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import contenders
from benchmarks.speculation.workloads import MIX
from benchmarks.widths.peers import gguf_file
from tests.rig.checkpoints import SMOLLM
from tests.rig.gguf_files import Converter

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", SMOLLM
PLAIN = "plain"
DRAFTERS = {
    "ngram": {"method": "ngram"},
    "draft": {"method": "draft_model", "model": DRAFT},
    "draft-int4": {"method": "draft_model", "model": DRAFT, "quantization": "int4"},
}
CACHE_TOKENS = 512 * len(MIX)


class Shardline:
    name, path = "Shardline", "/v1/completions"

    def __init__(self):
        self._totals = {}

    def serve(self, drafter):
        flags = [] if drafter == PLAIN else ["--speculative-config", json.dumps(DRAFTERS[drafter])]
        return contenders.shardline(TARGET, "--kv-cache-tokens", CACHE_TOKENS, *flags)

    def options(self, request):
        # Neither the prefix cache nor the n-gram drafter sees a request under another salt.
        salt = uuid.uuid4().hex
        return {"max_tokens": request.max_tokens, "cache_salt": salt, "return_token_ids": True}

    def tokens_in(self, event):
        return event["choices"][0]["token_ids"]

    def drafts(self, server, last_events):
        """The tokens drafted and accepted since it was last asked."""
        metrics = server.process.metrics()
        totals = [metrics[f"{name}_tokens_total",] for name in ("draft", "accepted")]
        before, self._totals[server] = self._totals.get(server, (0, 0)), totals
        return [int(now - then) for now, then in zip(totals, before, strict=True)]


class LlamaCpp:
    name, path = "llama.cpp", "/completion"
    # Of its n-gram drafters, this one keeps nothing from one request to the next.
    NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7"
    DRAFT = (
        "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6 "
        "--spec-draft-sampling probabilistic"
    )

    def __init__(self, program):
        self._program = program

    @property
    def version(self):
        command = [self._program, "--version"]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).splitlines()[0]

    def serve(self, drafter):
        flags = [self._program, "--model", gguf_file(TARGET, "F16", None), "--offline", "--no-ui"]
        flags += ["--threads", len(os.sched_getaffinity(0)), "--parallel", len(MIX)]
        # Without a unified cache, it is far slower at streams whose drafts differ in length.
        flags += ["--ctx-size", CACHE_TOKENS, "--kv-unified", "--no-cache-prompt"]
        if drafter == "ngram":
            flags += self.NGRAM.split()
        elif drafter != PLAIN:
            file = four_bit_draft() if drafter == "draft-int4" else gguf_file(DRAFT, "F16", None)
            flags += [*self.DRAFT.split(), "--spec-draft-model", file]
        command = shlex.join(map(str, flags))
        return contenders.peer(TARGET, f"exec {command} --host 127.0.0.1 --port {{port}}")

    def options(self, request):
        # Its defaults would narrow the distribution, and so raise its acceptance.
        return {"n_predict": request.max_tokens, "top_k": 0, "min_p": 0}

    def tokens_in(self, event):
        return event["tokens"]

    def drafts(self, server, last_events):
        assert not any(event["timings"]["cache_n"] for event in last_events), "it reused a prompt"
        keys = "draft_n", "draft_n_accepted"
        return [sum(event["timings"].get(key, 0) for event in last_events) for key in keys]


def four_bit_draft():
    """Q4_0 as llama-quantize makes it, which keeps this model's embeddings at 8 bits."""
    path = Path("build/speculation", f"{Path(DRAFT).name}-Q4_0.gguf")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = snapshot_download(DRAFT, allow_patterns=["*.json", "model.safetensors"])
        Converter(folder).write(
            path, lambda name: "Q8_0" if "embd" in name else "Q4_0", pre="smollm"
        )
    return path
