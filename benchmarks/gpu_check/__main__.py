"""Checks and times the GPU path, in at most 8 minutes. See docs/gpu-check.md."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu_check.modes import GPU, MODES
from benchmarks.gpu_check.packages import missing_packages, use_the_checkout
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.schedule import STAGES, STOP_SECONDS, run_stages


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; default: all")
    modes = parser.add_mutually_exclusive_group()
    for name, text in {
        "rehearse": "run on CPU, at tiny sizes",
        "sample": "rehearse only a few cases of each stage",
        "stand-in": "run over a stand-in for the CUDA driver, and check no number",
    }.items():
        modes.add_argument(f"--{name}", action="store_const", dest="mode", const=name, help=text)
    parser.add_argument("--deadline", type=float, help="in seconds; default on a GPU: 480")
    parser.add_argument("--output", type=Path, help="default: gpu-check.json in $OUT, or in build")
    parser.set_defaults(mode="gpu", output=Path(os.environ.get("OUT") or "build", "gpu-check.json"))
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}")
    if options.deadline is not None and not 10 <= options.deadline <= 86_400:
        parser.error("--deadline must be from 10 to 86,400 seconds")
    if "speeds" in options.stages:
        options.stages.append("compile")  # or its first start would not find the caches warm
    if "speculation" in options.stages:
        options.stages.append("drafters")  # A speed means little if the answers are wrong.
    return options


def find_gpus():
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=30).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def exit_after(seconds):
    """The last resort, for a wait that no time-out ends: a process stuck in the driver, say."""
    timer = threading.Timer(seconds, os._exit, [1])
    timer.daemon = True
    timer.start()


def main():
    options = parse_arguments()
    mode = MODES[options.mode]
    deadline = options.deadline or mode.deadline
    end = time.monotonic() + deadline - 2 * STOP_SECONDS - 3
    exit_after(deadline - 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    gpus = find_gpus() if mode is GPU else []
    if mode is GPU and not gpus:
        sys.exit("There is no GPU here: nvidia-smi lists none. Try `make test-gpu-offline`.")
    try:
        use_the_checkout(timeout=deadline / 4)
    except subprocess.SubprocessError as error:
        sys.exit(f"pip could not install build/wheels: {type(error).__name__}")
    if missing := ", ".join(missing_packages()):
        sys.exit(f"{sys.executable} lacks {missing}; see `make gpu-wheels` in docs/gpu-check.md.")
    os.environ.update(mode.environment)

    report = Report(options.output, gpus=gpus, rehearsal=mode is not GPU, mode=options.mode)
    with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as scratch:
        finished = False
        with suppress(KeyboardInterrupt):
            run_stages(options.stages or STAGES, options.mode, report, Path(scratch), end)
            finished = True
        print(f"\n{mode.caveat or f'{len(gpus)} x {gpus[0]}'}\n{report.table()}", end="")
        print(f"Written to {report.path}, and the logs to {report.log_path}", flush=True)
        sys.exit(not finished or any(record.failed for record in report.records))


if __name__ == "__main__":
    main()
