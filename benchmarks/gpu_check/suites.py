"""The stages that run part of the test suite."""

import os
from collections import Counter
from importlib.util import find_spec

import pytest

from benchmarks.gpu_check.stage import NOT_CHECKED

MOST_NAMED = 5  # failures, in the table; the log has them all


def kernels(stage):
    what = "Triton kernels against float64"
    run_tests(stage, what, "tests/gpu_kernels", stage.mode.kernel_tests, stage.mode.workers)


def collectives(stage):
    what, workers = "the all-reduces' tests", min(stage.mode.workers, 2)
    run_tests(stage, what, "tests/peers", stage.mode.collective_tests, workers)


def run_tests(stage, what, folder, selection, workers):
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's own may import anything.
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", "--confcutdir", folder]
    arguments += ["--basetemp", str(stage.folder / "tmp"), "--durations", "10"]
    arguments += ["--ignore-glob", "*/test_compiling.py"]  # which needs no GPU, and takes minutes
    if workers > 1 and find_spec("xdist"):  # Compiling takes far longer than running.
        arguments += ["-p", "xdist.plugin", "-n", str(workers), "--dist", "worksteal"]
    tally = Tally(stage)
    code = pytest.main([*arguments, *selection, folder], [tally])
    counts = tally.counts
    ended = code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    if not ended or counts["failed"] or not (counts["passed"] or counts[NOT_CHECKED]):
        stage.report(what, f"{tally}; pytest's exit code is {code:d}", "FAILED")
    else:
        stage.check(what, str(tally), is_right=True)


class Tally:
    """Logs each failure at once. Pytest would wait for the end, which may never come."""

    def __init__(self, stage):
        self.counts, self._stage = Counter(), stage

    def __str__(self):
        return (
            ", ".join(f"{n} {outcome}" for outcome, n in sorted(self.counts.items())) or "none ran"
        )

    def pytest_keyboard_interrupt(self):
        self._stage.report("the tests that had ended", str(self), "missed")

    def pytest_runtest_logreport(self, report):
        if not report.failed:
            if report.when == "call" or report.skipped:
                self.counts[report.outcome] += 1
            return
        crash = getattr(report.longrepr, "reprcrash", None)
        message = crash.message if crash else report.longreprtext
        if message.startswith(("AssertionError", "assert ")) and not self._stage.mode.computes:
            self.counts[NOT_CHECKED] += 1
            return
        self.counts["failed"] += 1
        print(f"\n-- {report.nodeid}\n{report.longreprtext}\n{report.capstderr}")
        if self.counts["failed"] <= MOST_NAMED:
            name = report.nodeid.partition("::")[2]
            self._stage.report(name, message.partition("\n")[0][:120], "FAILED")
