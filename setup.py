"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/shardline_kernels/cpu/csrc")

# Without contraction, a multiply-add is fused where the source says so and nowhere else.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]

# Narrowest first. The linker keeps the first copy of an inline function that it meets, so in this
# order no code ends up calling a copy that was compiled for a wider instruction set than its own.
UNITS = {
    "module.cpp": ["-O1"],  # slow to compile, and only glue
    "group.cpp": [],
    "instruction_sets.cpp": [],
    "indices.cpp": [],
    "pool.cpp": [],
    "portable.cpp": [],
}
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-mf16c"]
    AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
    UNITS |= {
        "avx2.cpp": AVX2,
        "avx_vnni.cpp": [*AVX2, "-mavxvnni"],
        "avx512.cpp": AVX512,
        "avx512_vnni.cpp": [*AVX512, "-mavx512vnni"],
        "avx512_bf16.cpp": [*AVX512, "-mavx512bf16"],
    }
# GCC knows these from versions 11 and 10. Without one, its unit is still right, only slower.
RECENT = {"-mavxvnni", "-mavx512bf16"}


class BuildKernels(build_ext):
    """Compiles each unit with its own flags, which setuptools cannot be told to do."""

    def build_extension(self, extension: Extension) -> None:
        def is_known(flag: str) -> bool:
            probe = [*self.compiler.compiler_so, flag, "-E", "-xc", os.devnull]
            return flag not in RECENT or not subprocess.run(probe, capture_output=True).returncode

        def compile_unit(name: str) -> str:
            [built] = self.compiler.compile(
                [str(SOURCES / name)],
                output_dir=self.build_temp,
                include_dirs=[pybind11.get_include()],
                extra_postargs=[*FLAGS, *filter(is_known, UNITS[name])],
            )
            return built

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_unit, UNITS))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(extension.name),
            extra_postargs=["-pthread"],
            target_lang="c++",
        )


setup(
    ext_modules=[
        Extension("shardline_kernels.cpu._native", [str(SOURCES / name) for name in UNITS])
    ],
    cmdclass={"build_ext": BuildKernels},
)
