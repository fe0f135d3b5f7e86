"""Triton's interpreter, mended so that it gives a GPU's answers in bfloat16 and FP8.

It holds bfloat16 as raw 16-bit integers. Left alone, it adds and multiplies those, and truncates
where a GPU rounds. Rounding to FP8, it loses the carry into the exponent. It has no clock.
"""

import os
import sys
import time
from dataclasses import replace
from functools import cache

import numpy as np
import torch


@cache
def interpret_without_a_gpu():
    """Call this before anything imports Triton, which reads the setting as it defines kernels."""
    if torch.cuda.device_count() and os.environ.get("TRITON_INTERPRET") != "1":
        return
    if "triton.language" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("Triton was imported before its interpreter was turned on")
    os.environ["TRITON_INTERPRET"] = "1"

    import triton.language as tl
    from triton.runtime import interpreter

    _mend_bfloat16(interpreter, tl)
    _mend_fp8(interpreter, tl)
    _mend_loop_bounds(interpreter)
    _mend_clock(interpreter, tl)
    _drop_overheads(interpreter)


def _mend_bfloat16(interpreter, tl):
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary_op, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrowed(x):
        rounded = torch.tensor(x.data.astype(np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def cast_through_float32(self, x, to):
        return narrowed(widened(x)) if to.scalar == tl.bfloat16 else cast(self, widened(x), to)

    def binary_op_through_float32(self, a, b, op):
        result = binary_op(self, widened(a), widened(b), op)
        is_bfloat16 = a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return narrowed(result) if is_bfloat16 else result

    builder.cast_impl = cast_through_float32
    builder.binary_op = binary_op_through_float32
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    builder.get_bf16 = lambda self, value: narrowed(handle(np.float32([value]), tl.float32))


def _mend_fp8(interpreter, tl):
    """Conversions to and from FP8 become torch's."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    convert, dot = builder.create_fp_to_fp, builder.create_dot

    def widened(x):
        if x.dtype.scalar != tl.float8e4nv:
            return x
        return handle(torch.tensor(x.data).view(torch.float8_e4m3fn).float().numpy(), tl.float32)

    def convert_with_torch(self, x, to, rounding):
        if to.scalar == tl.float8e4nv:
            rounded = torch.tensor(self.cast_impl(x, tl.float32).data).to(torch.float8_e4m3fn)
            return handle(rounded.view(torch.uint8).numpy(), tl.float8e4nv)
        if x.dtype.scalar == tl.float8e4nv:
            return self.cast_impl(widened(x), to)
        return convert(self, x, to, rounding)

    builder.create_fp_to_fp = convert_with_torch
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)


def _mend_loop_bounds(interpreter):
    """A scalar is held as an array of one, which numpy 2.4 no longer takes for an integer."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too


def _mend_clock(interpreter, tl):
    """A GPU's is read by inline assembly, which the interpreter cannot run."""

    def globaltimer():
        now = interpreter.TensorHandle(np.int64([time.monotonic_ns()]), tl.int64)
        return tl.tensor(now, tl.int64)

    tl.extra.cuda.globaltimer = globaltimer


def _drop_overheads(interpreter):
    """Work that changes no result, and takes most of the time."""
    builder = interpreter.interpreter_builder
    # Integer overflow is computed at every operation, but only reported in debug mode.
    builder.options = replace(builder.options, sanitize_overflow=False)
    # The language is patched afresh at every call of one kernel function from another. The launch
    # has done that already, but for `tl.core`, which the standard library's functions go through.
    call, launch = interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__
    patched = set()

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        with np.errstate(all="ignore"):  # a GPU makes infinities and NaN in silence
            return launch(self, *args, **kwargs)

    def call_patching_once(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_patching_once
