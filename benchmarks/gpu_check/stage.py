"""What a stage is given: its mode, a folder, servers, and ways to give a verdict."""

import ctypes
import faulthandler
import multiprocessing
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from benchmarks.gpu_check.modes import Mode
from benchmarks.gpu_check.report import Record

NOT_CHECKED = "not checked"
_PR_SET_PDEATHSIG = 1


def prepare_process(mode):
    """An interrupt logs every thread's stack, even while a call into CUDA never returns."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    faulthandler.register(signal.SIGINT, chain=True)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGINT)  # so that an orphan stops its servers
    if mode.interprets:
        from tests.rig.interpreter import interpret_without_a_gpu

        interpret_without_a_gpu()


@dataclass
class Stage:
    mode: Mode
    record: Record

    @property
    def folder(self):
        return self.record.folder

    def report(self, what, result, verdict="ok", **figures):
        self.record.add(what, result, verdict, **figures)

    def check(self, what, result, is_right, **figures):
        """A verdict on numbers that the device computed."""
        verdict = "ok" if is_right else "FAILED"
        self.report(what, result, verdict if self.mode.computes else NOT_CHECKED, **figures)

    def time(self, what, result, is_met=True, **figures):
        """A verdict on a speed. To miss a target is no failure."""
        verdict = "ok" if is_met else "missed"
        self.report(what, result, verdict if self.mode.is_timed else NOT_CHECKED, **figures)

    @contextmanager
    def attempt(self, what, verdict="FAILED"):
        """A failure in the block becomes a row, and the stage carries on."""
        try:
            yield
        except Exception as error:
            print(f"-- {what}\n{traceback.format_exc()}")
            self.report(what, repr(error)[:120], verdict)

    def each(self, function, cases):
        """Calls `function(stage, case)` in several processes, since Triton compiles on one core."""
        call = partial(function, self)
        if (workers := min(self.mode.workers, 4, len(cases))) == 1:
            return [*map(call, cases)]
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(workers, spawn, prepare_process, [self.mode]) as pool:
            return [*pool.map(call, cases)]

    def settings(self, **settings):
        return {"device": self.mode.device} | settings | self.mode.settings

    def flags(self, **settings):
        flags = []
        for name, value in self.settings(**settings).items():
            flag = f"--{name.replace('_', '-')}"
            flags += [flag] * value if isinstance(value, bool) else [flag, value]
        return flags

    @contextmanager
    def serve(self, what, model, watched=False, **settings):
        """A server whose log is kept under the name `what`."""
        from tests.rig.processes import NEVER_FROZEN, Server

        # Other stages may be taking every core, or turns on the GPU.
        flags = *NEVER_FROZEN, *self.flags(**settings)
        module = "benchmarks.gpu_check.watched" if watched else self.mode.launcher
        log = self.folder / f"server, {what}.log"
        with Server(model, *flags, command=[sys.executable, "-m", module], log=log) as server:
            yield server
            server.stop()  # which waits until the GPU's memory is free
