"""Triton kernels compiled for a GPU that is not there, just as their wrappers would launch them."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, compute_cache_key, create_function_from_signature

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most for one program


@dataclass(frozen=True)
class Launch:
    kernel: JITFunction
    grid: tuple
    args: tuple = field(repr=False)
    kwargs: dict = field(repr=False)

    @property
    def name(self):
        return self.kernel.__name__


@dataclass(frozen=True)
class Compiled:
    name: str
    constants: dict  # its keyword arguments
    registers: int  # of each thread
    spill_bytes: int
    shared_bytes: int
    ptx: str = field(repr=False)


@contextmanager
def captured_launches():
    """Yields a list that collects every launch in place of running it. Meta tensors will do."""
    launches = []

    def capture(kernel, *args, grid, warmup, **kwargs):
        launches.append(Launch(_uninterpreted(kernel), grid, args, kwargs))

    with (
        mock.patch.object(JITFunction, "run", capture),
        mock.patch.object(InterpretedFunction, "run", capture),
    ):
        yield launches


def variant(launch):
    """The key under which Triton looks up a launch's binary. A new key means a compilation."""
    _, specialization, options = _binder(launch.kernel, 90)(*launch.args, **launch.kwargs)
    return launch.name, compute_cache_key({}, specialization, options)


def compile_launch(launch, capability):
    """Compiles for sm_80, sm_89 or sm_90. Call it under `without_interpreter`."""
    kernel, backend = launch.kernel, _backend(capability)
    bound = _binder(kernel, capability)(*launch.args, **launch.kwargs)
    options, signature, constexprs, attrs = kernel._pack_args(backend, launch.kwargs, *bound)
    source = ASTSource(kernel, signature, constexprs, attrs)
    binary = triton.compile(source, target=backend.target, options=options.__dict__)
    usage = _resource_usage(binary.asm["cubin"])
    spilled = usage["STACK"] + usage["LOCAL"]
    shared, ptx = binary.metadata.shared, binary.asm["ptx"]
    return Compiled(launch.name, launch.kwargs, usage["REG"], spilled, shared, ptx)


def without_interpreter(function, *args):
    """`function(*args)` in a new process: one that has imported the interpreter cannot compile.

    The function must stand at the top level of its module, and its result must pickle.
    """
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    child = subprocess.run(
        [sys.executable, "-c", f"import {__name__} as rig; rig._answer()"],
        input=pickle.dumps((function, args)),
        stdout=subprocess.PIPE,
        env=environment,
        cwd=Path(__file__).parents[2],
        check=True,
    )
    return pickle.loads(child.stdout)


def _answer():
    with os.fdopen(os.dup(1), "wb") as parent:
        os.dup2(2, 1)  # so that nothing printed gets into the answer
        function, args = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*args), parent)


def _uninterpreted(kernel):
    return _jit(kernel) if isinstance(kernel, InterpretedFunction) else kernel


@cache
def _jit(interpreted):
    return JITFunction(interpreted.fn, **interpreted.kwargs)


@cache
def _backend(capability):
    return make_backend(GPUTarget("cuda", capability, 32))


def _binder(kernel, capability):
    return create_function_from_signature(kernel.signature, kernel.params, _backend(capability))


def _resource_usage(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(amount) for name, amount in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
