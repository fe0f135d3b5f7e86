"""`make gpu-check`, tried as a GPU machine gets it: a bare export, with nothing installed."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from torch.nn.functional import scaled_dot_product_attention as attention

from benchmarks.gpu_check import packages
from benchmarks.gpu_check.families import CASES
from benchmarks.gpu_check.flashinfer_timings import time_both
from benchmarks.gpu_check.modes import REHEARSAL, SAMPLE
from benchmarks.gpu_check.report import LOG_BYTES, Record, Report
from benchmarks.gpu_check.schedule import STAGES
from benchmarks.gpu_check.stage import Stage
from benchmarks.gpu_check.suites import MOST_NAMED
from tests.rig.processes import is_alive, run, wait_for

ROOT = Path(__file__).parents[1]


def with_dependencies(names):
    found, waiting = {}, [*names]
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found[name] = metadata.distribution(name)
            needs = map(Requirement, found[name].requires or [])
            waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return found.values()


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An interpreter with only what the check says that it needs, linked from this one's."""
    folder = tmp_path_factory.mktemp("bare-python")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    names = [{"cuda": "cuda-bindings"}.get(name, name) for name in packages.NEEDED]
    for package in with_dependencies([*names, *packages.requirements()]):
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (entry.endswith(".pth") or (site / entry).exists()):
                (site / entry).symlink_to(package.locate_file(entry))
    return folder / "bin/python"


@pytest.fixture
def export(tmp_path):
    """What git has or would take, as the working tree has it."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path / "export"
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def bare_environment(**more):
    inherited = {"PYTHONPATH", "TRITON_INTERPRET", "OUT"}
    return {name: value for name, value in os.environ.items() if name not in inherited} | more


class Check:
    def __init__(self, python, export):
        self._python, self.export, self.out = python, export, export.with_name("out")

    @contextmanager
    def start(self, *arguments):
        command = [self._python, "-m", "benchmarks.gpu_check", *arguments]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        env = bare_environment(OUT=str(self.out))
        with subprocess.Popen(command, cwd=self.export, env=env, **options) as process:
            try:
                yield process
            finally:
                process.terminate()

    def run(self, *arguments):
        with self.start(*arguments) as process:
            self.printed = process.communicate()[0]
            return process.returncode

    def replace(self, module, source):
        (self.export / "benchmarks/gpu_check" / f"{module}.py").write_text(source)

    @property
    def log(self):
        path = self.out / "gpu-check.log"
        return path.read_text() if path.exists() else ""

    def rows(self):
        stages = json.loads((self.out / "gpu-check.json").read_text())["stages"]
        return {stage["stage"]: stage["rows"] for stage in stages}

    def verdicts(self, stage):
        return [(row["what"], row["verdict"]) for row in self.rows()[stage]]


@pytest.fixture
def check(python, export):
    return Check(python, export)


def test_the_bare_interpreter_has_no_shardline_and_the_export_no_extension(python, export):
    def error_of(code, cwd):
        command = [python, "-c", code]
        done = subprocess.run(command, cwd=cwd, env=bare_environment(), capture_output=True)
        return done.stderr.decode().splitlines()[-1]

    for name in ("", "_protos", "_router", "_shard", "_kernels"):
        error = error_of(f"import shardline{name}", export.parent)
        assert error == f"ModuleNotFoundError: No module named 'shardline{name}'"
    code = "import benchmarks.gpu_check.packages as p; p.use_the_checkout(1)\n"
    error = error_of(code + "import shardline_kernels.cpu._native", export)
    assert re.search("(ModuleNotFound|Import)Error: .*_native", error)


@pytest.mark.triton
@pytest.mark.timeout(900)
def test_a_sample_of_the_stages_passes_from_a_bare_export(check):
    stages = [name for name in STAGES if name not in ("drafters", "speculation")]  # a minute more
    assert check.run("--sample", *stages) == 0, check.printed + check.log
    assert {stage: len(rows) for stage, rows in check.rows().items()} == {
        "serving": 4,
        "kernels": 1,
        "families": 1,
        "compile": 1,
        "speeds": 11,
        "timings": 4,
        "ranks": 3,
        "recovery": 6,
        "collectives": 1,
        "flashinfer": 1,
    }
    assert {verdict for _, verdict in check.verdicts("ranks")} == {"ok"}
    assert {verdict for _, verdict in check.verdicts("speeds")} == {"not checked"}
    assert sorted(file.name for file in check.out.iterdir()) == ["gpu-check.json", "gpu-check.log"]


@pytest.mark.triton
@pytest.mark.full
@pytest.mark.timeout(3600)
def test_every_stage_passes_its_rehearsal(check):
    assert check.run("--rehearse") == 0, check.printed + check.log
    assert [*check.rows()] == STAGES
    assert len(check.rows()["families"]) == len(CASES)
    assert [verdict for _, verdict in check.verdicts("drafters")].count("ok") == 6
    assert len(check.rows()["speculation"]) == 1 + len(REHEARSAL.depths)


# In place of a stage: it starts a "server" in a session of its own, reports a row, and ends badly.
UNRULY = """
import os, signal, subprocess, sys, time

def timings(stage):
    with (stage.folder / "server.log").open("w") as log:
        code = "import os, time; print('server', os.getpid(), flush=True); time.sleep(300)"
        subprocess.Popen([sys.executable, "-c", code], stdout=log, start_new_session=True)
    while not (stage.folder / "server.log").read_text():
        time.sleep(0.01)
    stage.report("before the end", "")
    %s
"""
NEXT = "def flashinfer_timings(stage): stage.report('the next stage', '')"


@pytest.fixture
def unruly(check):
    def of(ending):
        check.replace("timings", UNRULY % ending)
        check.replace("flashinfer_timings", NEXT)
        # Such stages need no torch, whose import could take all of a short deadline.
        (check.export / "tests/rig/interpreter.py").write_text("interpret_without_a_gpu = int")
        return "--sample", "timings", "flashinfer"

    return of


def server_of(check):
    return int(wait_for(lambda: re.search(r"server (\d+)", check.log), "its server's log")[1])


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "exit code -11"),
        ("time.sleep(300)", "not done in"),
    ],
)
def test_a_stage_that_crashes_or_hangs_keeps_its_logs_and_stops_no_other(
    check, unruly, ending, cause
):
    assert check.run(*unruly(ending), "--deadline", "20") == 1
    assert check.verdicts("timings") == [("before the end", "ok"), ("the stage itself", "FAILED")]
    assert cause in check.printed
    assert re.search(r'timings.py", line \d+ in timings', check.log)
    assert not is_alive(server_of(check))
    assert check.verdicts("flashinfer") == [("the next stage", "ok")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_a_killed_check_has_already_written_its_rows_and_logs(check, unruly, number):
    with check.start(*unruly("time.sleep(300)")) as process:
        server = server_of(check)
        wait_for(lambda: "before the end" in check.log, "the row")
        left = psutil.Process(process.pid).children()
        process.send_signal(number)
        assert process.wait() in (1, -signal.SIGKILL)
    if number == signal.SIGKILL:
        os.kill(server, signal.SIGKILL)  # A real stage stops its own, as it is interrupted.
    wait_for(lambda: not any(map(is_alive, [server, *(p.pid for p in left)])), "the stage's end")
    assert check.verdicts("timings")[0] == ("before the end", "ok")


def test_a_crash_in_flashinfer_fails_nothing(check, unruly):
    unruly("pass")
    check.replace("flashinfer_timings", "import os; os.abort()")
    assert check.run("--sample", "flashinfer") == 0
    assert check.verdicts("flashinfer") == [("the stage itself", "skipped")]


SUITE = f"""
import pytest

@pytest.mark.parametrize("n", range({MOST_NAMED + 1}))
def test_captured_sums(n):
    assert n < 0

def test_captured_launch():
    raise RuntimeError("an illegal access")
"""


def test_over_the_stand_in_only_errors_fail_and_not_comparisons(check):
    shutil.rmtree(tests := check.export / "tests/gpu_kernels")
    tests.mkdir()
    (tests / "test_some.py").write_text(SUITE)
    assert check.run("--stand-in", "kernels") == 1
    results = [row["result"] for row in check.rows()["kernels"]]
    assert results[0] == "RuntimeError: an illegal access"
    assert results[1].startswith(f"1 failed, {MOST_NAMED + 1} not checked")


class PlainWrapper:
    """Either of FlashInfer's wrappers, as its docs describe them, in float64."""

    def __init__(self, workspace, kv_layout, use_tensor_cores=False):
        assert kv_layout == "HND"

    def plan(self, *operands, q_data_type, kv_data_type, causal=False):
        *starts, self.bounds, self.pages, self.last, _, _, _, self.page_tokens = operands
        self.starts = starts[0] if starts else range(len(self.bounds))
        assert causal == bool(starts)

    def run(self, q, cache):
        out = torch.empty_like(q)
        for n, (start, stop) in enumerate(pairwise(self.starts)):
            pages = self.pages[self.bounds[n] : self.bounds[n + 1]]
            length = int((len(pages) - 1) * self.page_tokens + self.last[n])
            k, v = cache[pages].double().permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length]
            seen = torch.ones(stop - start, length).tril(length - int(stop - start)).bool()
            queries = q[start:stop].double().transpose(0, 1)
            out[start:stop] = attention(queries, k, v, seen, enable_gqa=True).transpose(0, 1)
        return out


@pytest.mark.triton
@pytest.mark.parametrize("shape", SAMPLE.attention)
def test_flashinfer_is_given_the_same_problem_as_our_kernel(tmp_path, shape):
    wrappers = {
        f"Batch{phase}WithPagedKVCacheWrapper": PlainWrapper for phase in ("Decode", "Prefill")
    }
    record = Record("flashinfer", tmp_path)
    time_both(Stage(SAMPLE, record), SimpleNamespace(**wrappers), shape)
    assert record.rows()[0]["apart"] < 0.01


def test_a_long_log_keeps_its_start_and_its_end(tmp_path):
    report = Report(tmp_path / "out/report.json")
    report.records.append(Record("serving", tmp_path))
    (tmp_path / "server.log").write_text("first error" + "." * 20 * LOG_BYTES + "last words")
    report.save()
    log = report.log_path.read_text()
    assert re.search(r"first error\.+\n\[[\d,]+ bytes left out\]\n\.+last words$", log)
    assert len(log) < 1.01 * LOG_BYTES


def test_a_grpcio_or_protobuf_that_the_stubs_would_refuse_counts_as_missing(monkeypatch):
    stubs = ROOT / "protos/shardline_protos"
    grpcio = re.search(r"VERSION = '(\d+\.\d+)", (stubs / "inference_pb2_grpc.py").read_text())[1]
    protobuf = re.search(r"Python Version: (\d+\.\d+)", (stubs / "wire_pb2.py").read_text())[1]
    old, version = {"grpcio": "1.9.0", "protobuf": "4.25.3"}, metadata.version
    assert packages.missing_packages() == []
    monkeypatch.setattr(metadata, "version", lambda name: old.get(name) or version(name))
    assert packages.missing_packages() == [f"grpcio>={grpcio}", f"protobuf>={protobuf}"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_check_and_the_device_flag_say_so():
    command = [sys.executable, "-m", "benchmarks.gpu_check"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "There is no GPU" in done.stderr) == (1, True)
    done = run("shard", "--device", "cuda", "--router", "ipc://@nowhere")
    assert (done.returncode, "--device is cuda, but torch" in done.stderr) == (2, True)
