"""One stage, in this process: python -m benchmarks.gpu_check.stages NAME MODE FOLDER"""

import sys
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.gpu_check.modes import MODES
from benchmarks.gpu_check.report import Record
from benchmarks.gpu_check.stage import Stage, prepare_process

# By name, so that a stage neither waits for the imports of another nor dies of them.
ENTRY_POINTS = {
    "serving": "serving:serving",
    "kernels": "suites:kernels",
    "families": "families:families",
    "compile": "speeds:compile_ahead",
    "drafters": "drafters:drafters",
    "speeds": "speeds:speeds",
    "speculation": "speculation:speculation",
    "timings": "timings:timings",
    "ranks": "serving:ranks",
    "recovery": "recovery:recovery",
    "collectives": "suites:collectives",
    "flashinfer": "flashinfer_timings:flashinfer_timings",
}

if __name__ == "__main__":
    name, mode, folder = sys.argv[1], MODES[sys.argv[2]], Path(sys.argv[3])
    prepare_process(mode)
    resolve_name(f"benchmarks.gpu_check.{ENTRY_POINTS[name]}")(Stage(mode, Record(name, folder)))
