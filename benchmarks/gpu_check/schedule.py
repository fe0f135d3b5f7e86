"""Runs each stage in a process of its own and under a deadline, so that none can stop the rest."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from benchmarks.gpu_check.packages import ROOT
from benchmarks.gpu_check.report import Record

# Each wave has its stages, which run at once, and its share of the time that is left.
WAVES = [
    # Does it run, and is it right? These mostly compile, so they wait for cores and not the GPU.
    (("serving", "kernels", "families", "compile", "drafters"), 190),
    # Nothing may run beside a timing.
    (("speeds",), 125),
    (("speculation",), 35),
    (("timings",), 30),
    # These kill ranks whose peers spin on the GPU. If that wedges it, the rest is already known.
    (("ranks", "recovery", "collectives"), 80),
    (("flashinfer",), 10),
]
STAGES = [name for names, _ in WAVES for name in names]
OPTIONAL = {"flashinfer"}  # It compiles for minutes at first, and its faults are not ours.
STOP_SECONDS = 2  # for a stage to say where it was, and again for the killed to free the GPU

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OMP_NUM_THREADS": "1",  # or each of twenty processes starts a thread for every core
    "PYTHONUNBUFFERED": "1",
}
_PR_SET_CHILD_SUBREAPER = 36


def run_stages(names, mode_name, report, scratch, end):
    # The servers of a stage that crashes become our children, so they can still be found.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    waves = [([name for name in wave if name in names], share) for wave, share in WAVES]
    waves = [(wave, share) for wave, share in waves if wave]
    for number, (wave, share) in enumerate(waves):
        left = end - time.monotonic()
        seconds = max(0, left * share / sum(share for _, share in waves[number:]))
        print(f"== {', '.join(wave)}: up to {seconds:.0f} s", flush=True)
        _run_wave([Record(name, scratch / name) for name in wave], mode_name, report, seconds)


def _run_wave(records, mode_name, report, seconds):
    end, running, cause = time.monotonic() + seconds, [], "interrupted"
    try:
        for record in records:
            running.append((record, _start(record, mode_name)))
            report.records.append(record)
        while running and time.monotonic() < end:
            time.sleep(0.5)
            for record, child in [*running]:
                if (code := child.poll()) is not None:
                    running.remove((record, child))
                    _finish(record, code and f"exit code {code}")
            report.save()
        cause = f"not done in {seconds:.0f} s"
    finally:
        _stop([child for _, child in running])
        for record, _ in running:
            _finish(record, cause)
        report.save()


def _start(record, mode_name):
    record.folder.mkdir()
    command = [sys.executable, "-m", "benchmarks.gpu_check.stages"]
    with (record.folder / "output.log").open("a") as log:
        return subprocess.Popen(
            [*command, record.name, mode_name, record.folder],
            cwd=ROOT,
            env=os.environ | _ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _finish(record, failure):
    record.end = time.monotonic()
    if failure:
        record.add("the stage itself", failure, "skipped" if record.name in OPTIONAL else "FAILED")
    outcome = "FAILED" if record.failed else "ended"
    print(f"   {record.name} {outcome} after {record.end - record.start:.0f} s", flush=True)


def _stop(children):
    """Interrupts them first, so that they log where they were. Nothing may keep the GPU."""
    import psutil  # perhaps from the wheels

    for child in children:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGINT)
    end = time.monotonic() + STOP_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(end - time.monotonic())
    end = time.monotonic() + STOP_SECONDS
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < end:
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=0.1)
