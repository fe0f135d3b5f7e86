"""`make gpu-check` gets through every stage, so a GPU's few minutes are not lost to a typo."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu_check.schedule import OPTIONAL, STAGES

pytestmark = pytest.mark.timeout(1800)  # The first test waits for all of the stages.


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu-check") / "gpu-check.json"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--stand-in", "--output", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert path.exists(), done.stdout + done.stderr
    stages = {stage["stage"]: stage for stage in json.loads(path.read_text())["stages"]}
    return done, stages, path.with_suffix(".log")


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_runs_to_its_end(report, name):
    _, stages, log = report
    rows = stages[name]["rows"]
    assert stages[name]["done"]
    allowed = {"ok", "not checked"} | ({"skipped"} if name in OPTIONAL else set())
    assert rows
    assert not [row for row in rows if row["verdict"] not in allowed], f"see {log}"


def test_it_succeeds_and_says_that_it_checked_no_number(report):
    done, _, log = report
    assert done.returncode == 0, done.stdout + done.stderr
    assert "no number is checked" in done.stdout
    assert "stand-in driver: error" not in log.read_text()
