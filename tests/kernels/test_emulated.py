"""The kernels of instruction sets that this processor may lack, with their intrinsics emulated."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
import pytest

from shardline_kernels import cpu

HERE, PACKAGE = Path(__file__).parent, Path(cpu.__file__).parents[1]
CLAIMS = {
    "avx2": [],
    "avx_vnni": ["AVXVNNI"],
    "avx512": ["AVX512F"],
    "avx512_vnni": ["AVX512F", "AVX512VNNI"],
    "avx512_bf16": ["AVX512F", "AVX512BF16"],
}
FLAGS = "-std=c++17 -O1 -w -Wno-psabi -fPIC -pthread -ffp-contract=off -mavx2 -mfma -mf16c"


@pytest.mark.full
@pytest.mark.timeout(1500)
@pytest.mark.skipif("avx2" not in cpu.instruction_sets(), reason="needs AVX2")
def test_avx512_vnni_and_bfloat16_kernels_pass_when_emulated(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("*.so"))
    sources = copy / "cpu/csrc"
    shutil.copy(HERE / "emulated/instruction_sets.cpp", sources)
    (sources / "portable.cpp").unlink()

    def compile_unit(unit):
        # The real header is read first, while the compiler still knows what it has.
        claims = "".join(f"#define __{name}__ 1\n" for name in CLAIMS.get(unit.stem, []))
        header = f'#include "{HERE}/emulated/intrinsics.h"\n{claims}' * bool(claims)
        unit.write_text(header + unit.read_text())
        includes = f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"
        subprocess.run(["g++", "-c", *FLAGS.split(), *includes, unit], cwd=sources, check=True)
        return unit.with_suffix(".o")

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_unit, sources.glob("*.cpp")))
    subprocess.run(
        ["g++", "-shared", "-pthread", *objects, "-o", copy / "cpu/_native.so"], check=True
    )

    tests = [HERE / f"test_{name}.py" for name in ("ops", "integers", "attention")]
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-xv", "-k", "test_ops or integers or float16", *tests],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout[-4000:]
    assert all(f"[{name}-" in ran.stdout for name in ("avx512_bf16", "avx512", "avx_vnni"))
