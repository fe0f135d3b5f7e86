"""Each peer's files, made by its own tools, and a process of it that takes turns with the rest.

A peer is timed in process, on token ids. So it pays for no HTTP, tokenizer or client, as we do.
"""

import json
import os
import random
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.rig.gguf_files import Converter

HERE, FILES = Path(__file__).parent, Path("build/widths")
QUIET = os.environ | {"CI": "true"}  # which turns OpenVINO's usage reports off


def gguf_file(model, kind, python):
    path = FILES / f"{Path(model).name}-{kind}.gguf"
    if not path.exists() and kind in ("F16", "BF16"):
        FILES.mkdir(parents=True, exist_ok=True)
        folder = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
        Converter(folder).write(path, kind, pre="smollm")
    elif not path.exists():
        source = gguf_file(model, "F16", python)
        subprocess.run([python, HERE / "llama_cpp_peer.py", source, kind, path], check=True)
    return path


def openvino_folder(model, kind, python):
    folder = FILES / f"{Path(model).name}-{kind}"
    if not folder.exists():
        export = [Path(python).with_name("optimum-cli"), "export", "openvino", "--model", model]
        flags = ["--weight-format", kind, *["--group-size", "64"] * (kind == "int4")]
        subprocess.run([*export, *flags, folder], check=True, env=QUIET)
    return folder


class Peer:
    def __init__(self, process):
        self._process, self._variants = process, {}

    def tune(self, workload):
        """Each has a setting that helps on some workloads and harms on others."""
        brief = replace(workload, requests=workload.concurrency)
        brief = replace(brief, output_tokens=-(-workload.output_tokens // 2))
        self._variants[workload] = min((0, 1), key=lambda variant: self._time(brief, variant))

    def seconds(self, workload):
        return self._time(workload, self._variants[workload])

    def ask(self, verb, **arguments):
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps([verb, arguments]), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        self._process.send_signal(signal.SIGSTOP)
        return answer

    def _time(self, workload, variant):
        def tokens(count):
            return random.choices(range(200, 20_000), k=count)

        return self.ask(
            "generate",
            shared=tokens(workload.shared_tokens),
            prompts=[tokens(workload.input_tokens) for _ in range(workload.requests)],
            output=workload.output_tokens,
            at_once=workload.concurrency,
            variant=variant,
        )


@contextmanager
def running(python, script, model):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, HERE / script, model], env=QUIET, **pipes) as process:
        try:
            yield Peer(process)
        finally:
            process.kill()
