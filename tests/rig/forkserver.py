"""Processes that are forked from one that has done their imports, which are most of a start.

The launcher makes its shards in the same way. A fork misses any variable that a library reads as
it loads, so tests that set one, and tests of the start itself, execute a new interpreter.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_context = None


def enable():
    """For pytest alone: the benchmarks share this rig, and they time real starts."""
    global _context
    _context = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload(["tests.rig.preloaded"])


def is_enabled():
    return _context is not None


class Fork:
    """`python -m module arguments` in a session of its own. It has the methods of a `Popen`."""

    def __init__(self, module, arguments, env, cwd=None, log=None):
        self.args = [module, *arguments]
        self._process = _context.Process(target=_run, args=(self.args, env, cwd, log))
        self._process.daemon = True
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run(argv, env, cwd, log):
    os.setsid()
    os.chdir(cwd or ".")
    if log:
        with Path(log).open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    run_module(argv, env)


def run_module(argv, env):
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
