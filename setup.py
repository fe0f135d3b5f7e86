"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
import platform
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
    UNITS["avx2.cpp"] = ["-mavx2", "-mfma", "-mf16c"]
    UNITS["avx512.cpp"] = ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma", "-mf16c"]


class BuildKernels(build_ext):
    """Compiles each unit with its own flags, which setuptools cannot be told to do."""

    def build_extension(self, extension: Extension) -> None:
        def compile_unit(name: str) -> str:
            [built] = self.compiler.compile(
                [str(SOURCES / name)],
                output_dir=self.build_temp,
                include_dirs=[pybind11.get_include()],
                extra_postargs=FLAGS + UNITS[name],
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
